//! Maps peers' GPU memory into this process, and checks that our GPU can really read it.
//!
//! Drivers sometimes report peer access that does not work. So before a peer's GPU is trusted, our
//! kernel reads a known pattern from it. Mapping and unmapping can block, so a background thread
//! for each peer does them.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender};
use rustc_hash::FxHashMap;

use super::CopyOp;
use super::address_book::{AddressBook, out_of_reach};
use super::descriptor_socket::{self, DescriptorServer};
use super::kernel::{Cancellation, Launch, LaunchThread};
use crate::error::{Error, Result, err};
use crate::gpu::{self, Handle, Import, Pinned};
use crate::layout::Segment;
use crate::limits::{REGIONS, WORKERS};
use crate::memory::Allocation;
use crate::os::process;
use crate::proto::wire::{GpuHandle, GpuIpc, IpcHandle, SharedMemory};
use crate::types::{Device, PeerId, Priority};

const PATTERN_BYTES: usize = 64 << 10;

fn pattern_bytes(seed: u64) -> Vec<u8> {
    let word = |at: u64| (seed ^ at).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    (0..PATTERN_BYTES as u64 / 8).flat_map(word).collect()
}

fn ipc_handle(device: Device, address: u64, len: usize) -> Option<IpcHandle> {
    gpu::share(device, address, len).map(|Handle { bytes, offset }| IpcHandle { bytes, offset })
}

fn open(gpu: u32, &IpcHandle { bytes, offset }: &IpcHandle, len: usize) -> Result<Import> {
    Import::open(Device::Cuda(gpu), &Handle { bytes, offset }, len)
}

/// Known bytes on one of our GPUs, for peers to read.
pub struct TestPattern {
    memory: Allocation,
    handle: IpcHandle,
    seed: u64,
    /// Started by the first region of virtual memory.
    server: OnceLock<Result<DescriptorServer>>,
}

impl TestPattern {
    pub fn new(device: Device, seed: u64) -> Option<Self> {
        let memory = Allocation::new(device, PATTERN_BYTES, None).ok()?;
        // SAFETY: the memory is new, and ours alone.
        unsafe { memory.span().copy_in(0, &pattern_bytes(seed)) }.ok()?;
        Some(Self {
            handle: ipc_handle(device, memory.span().address, PATTERN_BYTES)?,
            memory,
            seed,
            server: OnceLock::new(),
        })
    }

    /// Describes a range of this GPU's memory for a peer to map. `None` if the memory's allocator
    /// does not let it be shared.
    pub fn share(&self, address: u64, len: usize) -> Option<GpuIpc> {
        let device = self.memory.span().device;
        let as_virtual = || {
            gpu::virtual_memory::export(device, address)?;
            let server = self.server.get_or_init(|| DescriptorServer::start(device));
            server.as_ref().map_err(Error::clone)?.share(address, len)
        };
        let explain = |why: &Error| tracing::info!("local peers cannot read {address:#x}: {why}");
        let memory = match ipc_handle(device, address, len) {
            Some(handle) => GpuHandle::Ipc(handle),
            None => GpuHandle::Virtual(as_virtual().inspect_err(explain).ok()?),
        };
        Some(GpuIpc { memory, sample: self.handle.clone(), seed: self.seed })
    }
}

type Closure = Box<dyn FnOnce() + Send>;

/// A value that a background thread makes and drops, because both can block.
pub struct BackgroundValue<T: Send + Sync + 'static> {
    cell: Option<Arc<OnceLock<Result<T>>>>,
    thread: Sender<Closure>,
}

impl<T: Send + Sync + 'static> BackgroundValue<T> {
    fn new(thread: &Sender<Closure>, make: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let cell = Arc::new(OnceLock::new());
        let theirs = cell.clone();
        let _ = thread.send(Box::new(move || _ = theirs.set(make())));
        Self { cell: Some(cell), thread: thread.clone() }
    }

    fn get(&self) -> Result<Option<&T>> {
        let made = self.cell.as_ref().and_then(|cell| cell.get());
        made.map(|made| made.as_ref().map_err(|why| err!(Unavailable, "{why}"))).transpose()
    }
}

impl<T: Send + Sync + 'static> Drop for BackgroundValue<T> {
    fn drop(&mut self) {
        let cell = self.cell.take();
        let _ = self.thread.send(Box::new(move || drop(cell)));
    }
}

/// The address of a peer's region in this process, and what keeps it mapped.
pub type Mapping = BackgroundValue<(u64, Box<dyn Send + Sync>)>;

fn map(gpu: u32, share: &SharedMemory) -> Result<(u64, Box<dyn Send + Sync>)> {
    match &share.gpu.as_ref().ok_or_else(out_of_reach)?.memory {
        GpuHandle::Ipc(handle) => {
            open(gpu, handle, share.len).map(|it| (it.address(), Box::new(it) as _))
        }
        GpuHandle::Virtual(handle) => {
            descriptor_socket::import(gpu, share, handle).map(|it| (it.0, Box::new(it.1) as _))
        }
    }
}

/// Runs each peer's closures on a thread of its own, because mapping can wait for that peer. The
/// worker does not start those threads, since they would be pinned to its core.
fn run(peers: &Receiver<Receiver<Closure>>) {
    let drain = |closures: Receiver<Closure>| closures.into_iter().for_each(|closure| closure());
    std::thread::scope(|scope| {
        for closures in peers {
            let theirs = closures.clone();
            if std::thread::Builder::new().spawn_scoped(scope, move || drain(theirs)).is_err() {
                drain(closures);
            }
        }
    });
}

/// A peer's test pattern, and the pinned memory that our kernel copies it to.
struct CheckBuffers {
    pattern: Import,
    pinned: Pinned,
    copy: Allocation,
}

/// The check that our GPU reads the right bytes from one GPU of a peer.
struct AccessCheck {
    buffers: BackgroundValue<CheckBuffers>,
    /// The launch that copies the pattern, once it has been made.
    launch: Option<Launch>,
    result: Option<Result<()>>,
}

/// A peer on this machine.
struct LocalPeer {
    thread: Sender<Closure>,
    /// By the id of the shared memory. Each keeps the description that it was mapped from.
    mappings: FxHashMap<u64, (Arc<SharedMemory>, Arc<Mapping>)>,
    /// By the seed of the test pattern, which identifies one of the peer's GPUs.
    access_checks: FxHashMap<u64, AccessCheck>,
}

/// One worker's mappings of its peers' GPU memory.
pub struct IpcImports {
    gpu: u32,
    new_threads: Sender<Receiver<Closure>>,
    peers: FxHashMap<PeerId, LocalPeer>,
    /// The checks of peers that have gone, kept until their launches have stopped.
    orphans: Vec<(Cancellation, AccessCheck)>,
}

impl IpcImports {
    /// Also returns the background thread, which ends after this and all its mappings are dropped.
    pub fn new(gpu: u32) -> Result<(Self, JoinHandle<()>)> {
        let (new_threads, inbox) = crossbeam_channel::unbounded();
        let handle = process::spawn("fanrail-import".into(), move || run(&inbox))?;
        let (peers, orphans) = Default::default();
        Ok((Self { gpu, new_threads, peers, orphans }, handle))
    }

    pub fn forget(&mut self, peer: PeerId, share: Option<u64>, kernels: &mut LaunchThread) {
        if let Some(share) = share {
            return drop(self.peers.get_mut(&peer).and_then(|it| it.mappings.remove(&share)));
        }
        let checks =
            self.peers.remove(&peer).into_iter().flat_map(|it| it.access_checks.into_values());
        self.orphans.extend(checks.filter_map(|it| Some((kernels.cancel(it.launch?)?, it))));
        self.orphans.retain(|it| !kernels.is_heeded(it.0));
    }

    /// Starts to map the memory, if that has not begun. Returns its address and its mapping, once it
    /// is mapped and its GPU has passed the access check.
    pub fn map(
        &mut self,
        book: &AddressBook,
        peer: PeerId,
        share: &Arc<SharedMemory>,
        kernels: &mut LaunchThread,
    ) -> Result<Option<(u64, Arc<Mapping>)>> {
        let gpu = share.gpu.as_ref().ok_or_else(out_of_reach)?;
        let ordinal = self.gpu;
        let it = match self.peers.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                book.verify_pid(peer, share)?;
                let ((thread, closures), (mappings, access_checks)) =
                    (crossbeam_channel::unbounded(), Default::default());
                let _ = self.new_threads.send(closures);
                new.insert(LocalPeer { thread, mappings, access_checks })
            }
        };
        if !it.mappings.get(&share.id).is_some_and(|(mapped, _)| mapped == share) {
            book.verify_pid(peer, share)?;
            if it.mappings.len() >= REGIONS || it.access_checks.len() > WORKERS {
                return Err(err!(Unavailable, "the peer has shared too much"));
            }
            let theirs = share.clone();
            let mapping = BackgroundValue::new(&it.thread, move || map(ordinal, &theirs));
            it.mappings.insert(share.id, (share.clone(), Arc::new(mapping)));
        }
        let access_check = it.access_checks.entry(gpu.seed).or_insert_with(|| {
            let (sample, device) = (gpu.sample.clone(), Device::Cuda(ordinal));
            let buffers = BackgroundValue::new(&it.thread, move || {
                let copy = Allocation::new(Device::Host, PATTERN_BYTES, None)?;
                Ok(CheckBuffers {
                    pattern: open(ordinal, &sample, PATTERN_BYTES)?,
                    pinned: Pinned::new(device, copy.span().address, PATTERN_BYTES)?,
                    copy,
                })
            });
            AccessCheck { buffers, launch: None, result: None }
        });
        let mapping = &it.mappings[&share.id].1;
        let is_trusted = access_check.poll(gpu.seed, kernels)?;
        Ok(mapping.get()?.filter(|_| is_trusted).map(|it| (it.0, mapping.clone())))
    }
}

impl AccessCheck {
    /// Advances the check. Returns false while it is under way, and an error if it has failed.
    fn poll(&mut self, seed: u64, kernels: &mut LaunchThread) -> Result<bool> {
        if let Some(result) = &self.result {
            return result.clone().map(|()| true);
        }
        let Some(CheckBuffers { pattern, pinned, copy }) = self.buffers.get()? else {
            return Ok(false);
        };
        match self.launch {
            None => {
                let list = &[Segment { src: 0, dst: 0, len: PATTERN_BYTES }];
                let all =
                    CopyOp::Segments { from: pattern.address(), to: pinned.device_address(), list };
                // SAFETY: both are that long, and are kept until the kernel has finished.
                self.launch =
                    unsafe { kernels.launch(Priority::Urgent, &[all], Arc::default(), false) }?;
            }
            Some(launch) if kernels.is_finished(launch)? => {
                let mut found = vec![0; PATTERN_BYTES];
                // SAFETY: the kernel has finished, and nothing else writes this memory.
                unsafe { copy.span().copy_out(0, &mut found) }?;
                let wrong = || {
                    err!(
                        Unavailable,
                        "the driver maps the peer's GPU, but reads wrong bytes from it"
                    )
                };
                self.result = Some((found == pattern_bytes(seed)).then_some(()).ok_or_else(wrong));
            }
            Some(_) => {}
        }
        Ok(false)
    }
}
