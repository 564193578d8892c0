//! A worker's copies by its GPU. Nothing here calls the driver.

use std::collections::VecDeque;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::address_book::{AddressBook, out_of_reach, to_copy_op};
use super::ipc::{IpcImports, Mapping};
use super::kernel::{
    Cancellation, Flush, Kernels, LIST_BYTES_MAX, Launch, LaunchThread, LaunchWaker, OPS_MAX,
};
use crate::error::{Error, Result, err};
use crate::gpu::stall::StallTimer;

use crate::memory::CallerMemory;
use crate::os::clock::Nanos;
use crate::proto::io::{CopyId, CopyJob, CopyQueue, Source};
use crate::proto::wire::{CHUNK_ENTRIES, CHUNK_RUNS};
use crate::types::{PeerId, Priority};

// Any chunk fits in one launch. An entry is an index on each side, or a part of a segment.
const _: () =
    assert!(CHUNK_RUNS <= OPS_MAX && CHUNK_ENTRIES * 2 * size_of::<u32>() <= LIST_BYTES_MAX);

/// A priority launches no more while more than this is unfinished, because peers take turns only
/// until launch. It is a whole ring, and keeps a second chunk of the local path behind the first.
const LANE_BYTES: usize = 256 << 20;

/// The most launches in one poll. Encoding one takes up to 10 µs for pages, and 40 for segments.
const LAUNCH_BUDGET: usize = 4;

pub fn cancelled() -> Error {
    err!(Cancelled, "the copy was cancelled")
}

struct Launched {
    id: CopyId,
    launch: Launch,
    bytes: usize,
    memories: Arc<[Arc<CallerMemory>]>,
    /// The peers' memory that it reads.
    _mappings: Vec<Arc<Mapping>>,
}

#[derive(Default)]
struct Lane {
    launched: VecDeque<Launched>,
    bytes: usize,
}

/// `thread` comes first so that it is dropped first, which stops the launches that use the rest.
pub struct GpuJobs {
    thread: LaunchThread,
    imports: IpcImports,
    queue: CopyQueue,
    /// The copies whose sources are still being mapped.
    unmapped: CopyQueue,
    lanes: [Lane; 3],
    /// Launches that were cancelled, and that a block may still be copying. Oldest first.
    stopping: VecDeque<(Cancellation, Launched)>,
    ended: Vec<(CopyId, Result<()>)>,
    /// How many copies have started, and have not been reported.
    unreported: usize,
    /// It runs while launches wait for the GPU. Mapping may rightly take seconds, so it does not count.
    stall_timer: StallTimer,
    is_timed: bool,
}

/// The threads that call the driver for a [`GpuJobs`]. They end after that has been dropped, once
/// the driver and the GPU let them.
pub struct GpuThreads([JoinHandle<()>; 2]);

impl GpuThreads {
    /// Keeps the launching thread off the worker's CPU, if that leaves it a choice. Linux likes to
    /// wake a thread on its waker's CPU, where the two would then take turns.
    pub fn avoid(&self, cpu: usize) {
        let (thread, len) = (self.0[0].as_pthread_t(), size_of::<libc::cpu_set_t>());
        // SAFETY: the thread has not been joined, and all zeroes is an empty set of that length.
        unsafe {
            let mut cpus: libc::cpu_set_t = std::mem::zeroed();
            libc::pthread_getaffinity_np(thread, len, &mut cpus);
            if cpu < 8 * len && libc::CPU_COUNT(&cpus) > 2 {
                libc::CPU_CLR(cpu, &mut cpus);
                libc::pthread_setaffinity_np(thread, len, &cpus);
            }
        }
    }

    pub fn join(self) {
        self.0.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl GpuJobs {
    /// The threads may run on the caller's CPUs, so do not call this on a pinned worker.
    pub fn new(kernels: Kernels, flush: Flush) -> Result<(Self, GpuThreads)> {
        let (imports, importing) = IpcImports::new(kernels.ordinal())?;
        let (thread, launching) = kernels.spawn(flush)?;
        let (queue, unmapped, lanes, stopping, ended, unreported) = Default::default();
        let stall_timer = StallTimer::new();
        Ok((
            Self {
                thread,
                imports,
                queue,
                unmapped,
                lanes,
                stopping,
                ended,
                unreported,
                stall_timer,
                is_timed: false,
            },
            GpuThreads([launching, importing]),
        ))
    }

    pub fn waker(&self) -> &LaunchWaker {
        &self.thread.waker
    }

    pub fn mean_wait(&self) -> Nanos {
        self.thread.mean_wait()
    }

    pub fn forget(&mut self, peer: PeerId, share: Option<u64>) {
        self.imports.forget(peer, share, &mut self.thread);
    }

    pub fn start(&mut self, book: &AddressBook, job: CopyJob) {
        if self.unreported == 0 {
            // The kernel starts while we encode its launch.
            self.waker().expect_launch();
        }
        self.unreported += 1;
        self.queue.push(job);
        self.launch_next(book);
    }

    pub fn cancel(&mut self, id: CopyId) {
        if self.queue.remove(id).or_else(|| self.unmapped.remove(id)).is_some() {
            return self.ended.push((id, Err(cancelled())));
        }
        for lane in &mut self.lanes {
            if let Some(at) = lane.launched.iter().position(|it| it.id == id)
                && let Some(cancellation) = self.thread.cancel(lane.launched[at].launch)
                && let Some(launched) = lane.launched.remove(at)
            {
                lane.bytes -= launched.bytes;
                self.stopping.push_back((cancellation, launched));
            }
        }
    }

    pub fn poll(&mut self, book: &AddressBook, ended: &mut Vec<(CopyId, Result<()>)>) {
        if self.unreported == 0 {
            return;
        }
        let has_finished = self.reap();
        if let Some(job) = self.unmapped.pop(|_| true) {
            self.queue.push(job);
        }
        let _ = (0..LAUNCH_BUDGET).all(|_| self.launch_next(book));
        self.unreported -= self.ended.len();
        ended.append(&mut self.ended);
        let waits = !self.queue.is_empty() || self.lanes.iter().any(|it| !it.launched.is_empty());
        if std::mem::replace(&mut self.is_timed, waits) != waits || has_finished {
            if waits { self.stall_timer.begin() } else { self.stall_timer.end() }
        }
    }

    /// Returns whether the GPU has finished a launch.
    fn reap(&mut self) -> bool {
        let before = self.ended.len();
        for lane in &mut self.lanes {
            while let Some(Launched { id, launch, bytes, memories, .. }) = lane.launched.front() {
                let result = match self.thread.is_finished(*launch) {
                    Ok(false) => break,
                    Ok(true) => memories.iter().try_for_each(|memory| memory.last_check()),
                    Err(error) => Err(error),
                };
                self.ended.push((*id, result));
                lane.bytes -= bytes;
                lane.launched.pop_front();
            }
        }
        let has_finished = self.ended.len() > before;
        while self.stopping.front().is_some_and(|it| self.thread.is_heeded(it.0)) {
            self.ended.extend(self.stopping.pop_front().map(|it| (it.1.id, Err(cancelled()))));
        }
        has_finished
    }

    /// Returns whether there was a copy that the GPU had room for.
    fn launch_next(&mut self, book: &AddressBook) -> bool {
        if self.queue.is_empty() {
            return false;
        }
        let has_room = Priority::BY_CLASS
            .map(|it| self.lanes[it.class()].bytes <= LANE_BYTES && self.thread.has_room(it));
        let Some(job) = self.queue.pop(|it| has_room[it.class()]) else { return false };
        match self.launch(book, &job) {
            Ok(Some(launched)) => {
                let lane = &mut self.lanes[job.priority.class()];
                lane.bytes += launched.bytes;
                lane.launched.push_back(launched);
            }
            Ok(None) => self.unmapped.push(job),
            Err(error) => self.ended.push((job.id, Err(error))),
        }
        true
    }

    /// Returns `None` while a peer's memory is still being mapped.
    fn launch(&mut self, book: &AddressBook, job: &CopyJob) -> Result<Option<Launched>> {
        let (mut ops, mut mappings) = (Vec::with_capacity(job.steps.len()), Vec::new());
        let mut memories: Vec<Arc<CallerMemory>> = Vec::new();
        let mut needs_flush = false;
        let mut locate = |region, offset: usize| -> Result<u64> {
            let it = book.region(region)?;
            needs_flush |= it.needs_flush;
            if let Some(memory) = &it.caller_memory
                && !memories.iter().any(|known| Arc::ptr_eq(known, memory))
            {
                memory.last_check()?;
                memories.push(memory.clone());
            }
            Ok(it.gpu.ok_or_else(out_of_reach)? + offset as u64)
        };
        for step in &job.steps {
            let from = match &step.from {
                &Source::Region(region, offset) => locate(region, offset)?,
                Source::Shared(peer, share) => {
                    let mapped = self.imports.map(book, *peer, share, &mut self.thread)?;
                    let Some((address, mapping)) = mapped else { return Ok(None) };
                    mappings.push(mapping);
                    address
                }
            };
            ops.push(to_copy_op(&step.sg_list, from, locate(step.to.0, step.to.1)?));
        }
        let memories: Arc<[_]> = memories.into();
        // SAFETY: each scatter-gather list was checked against both its ends, a region is released
        // only after its copies have ended, and the mappings are kept until then.
        let launch =
            unsafe { self.thread.launch(job.priority, &ops, memories.clone(), needs_flush) }?;
        let bytes = job.steps.iter().map(|step| step.sg_list.bytes()).sum();
        Ok(launch.map(|launch| Launched {
            id: job.id,
            launch,
            bytes,
            memories,
            _mappings: mappings,
        }))
    }
}
