//! Tests of a worker's copies beside a busy GPU and a blocked driver.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{scope, sleep};

use fastrand::Rng;

use super::*;
use crate::copy::kernel::{DEFAULT_BLOCKS, Flush};
use crate::copy::random_ops::noise;
use crate::copy::test_jobs::{FROM, TO, endings, job};
use crate::copy::{Addresses, GpuJobs, GpuThreads, WorkerCopier};
use crate::error::ErrorKind::*;
use crate::memory::CallerMemory;
use crate::proto::io::{Copier, CopyId, CopyJob};
use crate::types::Priority::{self, *};
use crate::types::RegionId;

/// A kernel that does nothing until a time has passed, or a word is set.
const SPIN_PTX: &std::ffi::CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 word, .param .u64 nanos) {
    .reg .pred p; .reg .u32 r; .reg .u64 w, end, now;
    mov.u32 r, %tid.x; setp.ne.u32 p, r, 0; @p bra over;
    ld.param.u64 w, [word]; ld.param.u64 end, [nanos];
    mov.u64 now, %globaltimer; add.u64 end, end, now;
again:
    setp.ne.u64 p, w, 0; @p ld.volatile.u32 r, [w];
    mov.u64 now, %globaltimer; setp.lt.u64 p, now, end; setp.eq.and.u32 p, r, 0, p; @p bra again;
over:
    bar.sync 0; ret;
}";

/// Stands in for a model, with kernels that fill every SM.
pub struct Hog {
    function: usize,
    blocks: u32,
    pub stream: Stream,
    word: &'static AtomicU32,
}

impl Hog {
    pub fn new() -> Self {
        use sys::CUdevice_attribute::*;
        let (mut module, mut function) = (null_mut(), null_mut());
        let ask = |which| driver::attribute(0, which).unwrap() as u32;
        let blocks = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            * (ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / 1024);
        // SAFETY: a context is current, and pinned memory is never freed.
        let word = unsafe {
            ok(sys::cuModuleLoadData(&mut module, SPIN_PTX.as_ptr().cast()));
            ok(sys::cuModuleGetFunction(&mut function, module, c"spin".as_ptr()));
            &*(pinned::allocate(8).unwrap() as *const AtomicU32)
        };
        Self { function: function as usize, blocks, stream: new_stream(), word }
    }

    fn launch(&self, mut word: u64, length: Duration) {
        let mut nanos = length.as_nanos() as u64;
        let mut arguments = [(&raw mut word).cast(), (&raw mut nanos).cast()];
        let (function, stream, at) =
            (self.function as _, self.stream.raw(), arguments.as_mut_ptr());
        // SAFETY: these are the kernel's arguments.
        ok(unsafe {
            sys::cuLaunchKernel(function, self.blocks, 1, 1, 1024, 1, 1, 0, stream, at, null_mut())
        });
    }

    pub fn enqueue(&self, length: Duration) {
        self.launch(0, length);
    }

    /// Keeps the GPU full during `body`. That lasts longer than any test waits for a copy.
    fn during<T>(&self, body: impl FnOnce() -> T) -> T {
        self.word.store(0, Ordering::SeqCst);
        self.launch(self.word.as_ptr() as u64, Duration::from_secs(15));
        sleep(SETTLE_TIME);
        let result = body();
        self.word.store(1, Ordering::SeqCst);
        self.stream.synchronize().unwrap();
        result
    }
}

/// A copier from one buffer to another.
pub struct Rig {
    pub copier: WorkerCopier,
    threads: Option<GpuThreads>,
    pub from: Buffer,
    pub to: Buffer,
}

impl Rig {
    pub fn new(to: Device, len: usize, blocks: u32) -> Self {
        Self::with_flush(to, len, blocks, Box::new(|| panic!("no copy needs a flush")))
    }

    pub fn with_flush(to: Device, len: usize, blocks: u32, flush: Flush) -> Self {
        let (from, to) = (Buffer::new(GPU, len), Buffer::new(to, len));
        let (jobs, threads) = GpuJobs::new(Kernels::new(0, blocks).unwrap(), flush).unwrap();
        let mut copier = WorkerCopier::new(Some(jobs));
        add(&mut copier, FROM, &from);
        add(&mut copier, TO, &to);
        Self { copier, threads: Some(threads), from, to }
    }

    fn filled(to: Device, len: usize, blocks: u32) -> Self {
        let rig = Self::new(to, len, blocks);
        rig.from.write(&vec![1; len]);
        rig
    }

    /// Returns once the GPU has dealt with every earlier launch.
    pub fn drain(&mut self) {
        let ids = (1 << 32..).zip(Priority::BY_CLASS);
        ids.for_each(|(id, priority)| self.copier.start(job(id, priority, 0, 0)));
        assert!(endings(&mut self.copier, 3).iter().all(|it| it.0 >= 1 << 32 && it.1.is_none()));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.copier = WorkerCopier::new(None);
        self.threads.take().into_iter().for_each(GpuThreads::join);
    }
}

fn add(copier: &mut WorkerCopier, region: RegionId, buffer: &Buffer) {
    let span = *buffer.memory.span();
    let cpu = (span.device == Device::Host).then_some(span.address);
    let caller_memory = CallerMemory::new(span).unwrap();
    let gpu = Some(buffer.address());
    copier.add_region(region, Addresses { cpu, gpu, caller_memory, needs_flush: false });
}

#[test]
fn copies_that_are_cancelled_behind_a_full_gpu_end_at_once_and_never_write() {
    const COPIES: usize = 10 * LAUNCHES_MAX;
    let Some(_gpu) = take_gpu() else { return };
    let (mut rig, hog) = (Rig::filled(GPU, 1 << 20, DEFAULT_BLOCKS), Hog::new());
    let (last, copier) = (COPIES as u64, &mut rig.copier);
    hog.during(|| {
        copier.start(job(0, Normal, 0, 16));
        for id in 1..last {
            copier.start(job(id, Priority::BY_CLASS[id as usize % 3], 32, 1 << 19));
            sleep(Duration::from_micros(100));
            copier.cancel(CopyId(id));
            assert_eq!(endings(copier, 1), [(id, Some(Cancelled))]);
        }
        copier.start(job(last, Normal, 16, 16));
        assert!(copier.gpu_wait() > 0);
    });
    assert_eq!(endings(copier, 2), [(0, None), (last, None)]);
    rig.drain();
    assert!(rig.to.read(1 << 20) == [vec![1; 32], vec![0; (1 << 20) - 32]].concat());
}

#[test]
fn a_cancelled_copy_writes_nothing_after_it_has_ended() {
    const LEN: usize = 8 << 20;
    let Some(_gpu) = take_gpu() else { return };
    let (mut rig, mut half_done) = (Rig::filled(Device::Host, LEN, 2), 0);
    let (zeroes, ones) = (vec![0; LEN], vec![1; LEN]);
    for id in 0..500 {
        rig.to.write(&zeroes);
        rig.copier.start(job(id, Normal, 0, LEN));
        within(Duration::from_micros(fastrand::u64(..300 >> (id % 5))), || false);
        rig.copier.cancel(CopyId(id));
        let error = endings(&mut rig.copier, 1)[0].1;
        // The end of each block's slices is written last, so it is looked at first.
        let ends = |rig: &Rig| {
            let mut bytes = [0; 8];
            for (nth, byte) in bytes.chunks_mut(1).enumerate() {
                // SAFETY: the buffer is alive.
                unsafe { rig.to.memory.span().copy_out((nth + 1) * LEN / 8 - 1, byte) }.unwrap();
            }
            bytes
        };
        let (first_ends, bytes) = (ends(&rig), rig.to.read(LEN));
        rig.drain();
        assert!(ends(&rig) == first_ends && rig.to.read(LEN) == bytes, "copy {id} wrote late");
        assert!(error == Some(Cancelled) || error.is_none() && bytes == ones);
        half_done += usize::from(bytes != zeroes && bytes != ones);
    }
    assert!(half_done > 0, "no copy was stopped while it ran");
}

#[test]
fn launches_run_by_priority_and_all_in_one_gap() {
    const CHUNK: usize = 4 << 20;
    let Some(_gpu) = take_gpu() else { return };
    let (mut rig, hog) = (Rig::new(GPU, 52 * CHUNK, DEFAULT_BLOCKS), Hog::new());
    let (bytes, copier) = (noise(&mut Rng::new(), 52 * CHUNK), &mut rig.copier);
    rig.from.write(&bytes);
    let order = hog.during(|| {
        // This one follows the first at once, and lasts until a second word is set.
        let second = AtomicU32::as_ptr(hog.word) as u64 + 4;
        hog.launch(second, Duration::from_secs(15));
        let priority = |id| if id < 51 { Bulk } else { Urgent };
        (0..52).for_each(|id| copier.start(job(id as u64, priority(id), id * CHUNK, CHUNK)));
        sleep(SETTLE_TIME);
        hog.word.store(1, Ordering::SeqCst);
        let order = endings(copier, 52);
        // SAFETY: the word's allocation has room for this one.
        unsafe { (second as *mut u32).write_volatile(1) };
        order
    });
    assert!(order.iter().position(|it| it.0 == 51) < Some(25), "{order:?}");
    assert!(order.iter().all(|it| it.1.is_none()) && rig.to.read(bytes.len()) == bytes);
}

#[test]
fn an_urgent_copy_interrupts_a_long_one_which_then_goes_on() {
    const LEN: usize = 256 << 20;
    let Some(_gpu) = take_gpu() else { return };
    let (mut rig, bytes) = (Rig::new(Device::Host, LEN, 1), noise(&mut Rng::new(), LEN));
    rig.from.write(&bytes);
    // Misaligned, over PCIe and on one SM, it is slow.
    rig.copier.start(job(0, Bulk, 201, LEN - 201));
    // More than one kernel takes.
    for id in 1..=201 {
        rig.copier.start(job(id, Urgent, id as usize - 1, 1));
        if id % 67 == 0 {
            assert!(endings(&mut rig.copier, 67).iter().all(|it| it.0 != 0 && it.1.is_none()));
        }
    }
    assert_eq!(endings(&mut rig.copier, 1), [(0, None)]);
    assert!(rig.to.read(LEN) == bytes);
}

#[test]
fn a_blocked_driver_stops_no_call_of_the_worker() {
    let Some(_gpu) = take_gpu() else { return };
    let (mut rig, stream) = (Rig::filled(GPU, 4096, DEFAULT_BLOCKS), new_stream());
    let (spare, host) = (Buffer::new(GPU, 64 << 20), [0, 1].map(|_| Buffer::new(Device::Host, 16)));
    let release = hold(stream.raw().cast());
    let watch = EventWatch::start(vec![record(stream.raw().cast())]).unwrap();
    scope(|scope| {
        // This waits for the held stream, and keeps a lock that launches need.
        let freeing = scope.spawn(|| drop(spare));
        sleep(SETTLE_TIME);
        rig.copier.expect_gpu_copy();
        rig.copier.start(job(1, Normal, 0, 16));
        rig.copier.start(job(2, Normal, 16, 16));
        sleep(SETTLE_TIME);
        rig.copier.cancel(CopyId(1));
        assert_eq!(
            endings(&mut rig.copier, 1),
            [(1, Some(Cancelled))],
            "the launch was not blocked"
        );
        assert!(rig.copier.gpu_wait() > 0 && !watch.is_done().unwrap());

        let [from, to] = [RegionId(3), RegionId(4)];
        add(&mut rig.copier, from, &host[0]);
        add(&mut rig.copier, to, &host[1]);
        let mut on_cpu: CopyJob = job(3, Normal, 0, 16);
        (on_cpu.steps[0].from, on_cpu.steps[0].to) =
            (crate::proto::io::Source::Region(from, 0), (to, 0));
        rig.copier.start(on_cpu);
        assert_eq!(endings(&mut rig.copier, 1), [(3, None)]);
        assert!(!freeing.is_finished());
        drop(release);
    });
    assert_eq!(endings(&mut rig.copier, 1), [(2, None)]);
    assert_eq!(rig.to.read(32), [[0; 16], [1; 16]].concat());
    eventually(|| watch.is_done().unwrap());
}

#[test]
fn a_copy_to_memory_that_was_freed_fails_and_spares_the_context() {
    let Some(_gpu) = take_gpu() else { return };
    let mut rig = Rig::filled(GPU, 4096, DEFAULT_BLOCKS);
    add(&mut rig.copier, TO, &Buffer::new(GPU, 64 << 20));
    for id in 0..2 {
        rig.copier.start(job(id, Normal, 0, 4096));
        assert_eq!(endings(&mut rig.copier, 1), [(id, Some(StaleRegion))]);
    }
    add(&mut rig.copier, TO, &rig.to);
    rig.drain();
}

#[test]
fn a_kernel_that_waits_for_an_expected_copy_ends_without_one() {
    let Some(_gpu) = take_gpu() else { return };
    let mut rig = Rig::filled(GPU, 4096, DEFAULT_BLOCKS);
    for id in 0..2000 {
        rig.copier.expect_gpu_copy();
        within(Duration::from_micros(fastrand::u64(..400)), || false);
        if id % 2 == 0 {
            rig.copier.start(job(id, Normal, id as usize, 2));
            assert_eq!(endings(&mut rig.copier, 1), [(id, None)]);
        } else {
            // SAFETY: a context is current.
            ok(unsafe { sys::cuCtxSynchronize() });
        }
    }
    assert_eq!(rig.to.read(2001), [vec![1; 2000], vec![0]].concat());
}

#[test]
fn a_fault_ends_a_workers_copies() {
    let Some(_gpu) = take_gpu() else { return };
    if parent_argument().is_none() {
        return run_in_child("", &[]);
    }
    let mut rig = Rig::new(GPU, 4096, DEFAULT_BLOCKS);
    rig.copier.add_region(TO, Addresses { gpu: Some(4096), ..Addresses::default() });
    for id in 0..2 {
        rig.copier.start(job(id, Normal, 0, 4096));
        let error = endings(&mut rig.copier, 1)[0].1;
        assert!(matches!(error, Some(Cuda | StaleRegion)), "{error:?}");
    }
}

#[test]
fn an_event_is_noticed_among_thousands_that_are_pending() {
    let Some(_gpu) = take_gpu() else { return };
    let [slow, quick] = [(); 2].map(|()| new_stream());
    let watch = |stream: &Stream| EventWatch::start(vec![record(stream.raw().cast())]).unwrap();
    let [first, second] = [&slow, &quick].map(|stream| hold(stream.raw().cast()));
    let mut raw = null_mut();
    // SAFETY: the event is never destroyed.
    let mut pending = unsafe {
        ok(sys::cuEventCreate(&mut raw, 0));
        ok(sys::cuEventRecord(raw, slow.raw()));
        (0..).map(move |_| EventWatch::start(vec![Event::borrow(raw.cast()).unwrap()]).unwrap())
    };
    let mut others = Vec::from_iter(pending.by_ref().take(2000));
    let middle = watch(&quick);
    others.extend(pending.take(2000));
    drop(second);
    eventually(|| middle.is_done().unwrap());
    assert!(others.iter().all(|it| !it.is_done().unwrap()));
    drop(first);
    eventually(|| others.iter().all(|it| it.is_done().unwrap()));
}
