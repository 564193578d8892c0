//! Starts the kernels that work through a launch queue. Any call here can block in the driver: see
//! [`hold_stream`](crate::gpu::hold_stream).

use std::mem::ManuallyDrop;
use std::sync::Mutex;

use super::launch_plan::BLOCKS_MAX;
use super::launch_queue::{LANES, Launch, QueueMemory};
use crate::error::{Error, Result};
use crate::gpu::driver::{attribute, check};
use crate::gpu::module::Module;
use crate::gpu::stream::{Stream, StreamPriority};
use crate::gpu::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use crate::gpu::sys::{self, CUresult};
use crate::gpu::{hold, memory, pinned};
use crate::os::clock::{self, MILLISECOND, Nanos};
use crate::os::sync::lock;
use crate::types::Device;

/// A kernel that faults reports nothing, so we query the stream when it has run for this long.
const QUERY_INTERVAL: Nanos = MILLISECOND;

/// Three words for each block and lane, in which a kernel leaves its place for the next one.
const CURSOR_BYTES: usize = size_of::<[[[u64; 3]; LANES]; BLOCKS_MAX]>();

/// The stream and the memory of one launch queue. Freeing memory waits for every stream, even one
/// that is waiting for us, so these are never freed. The next [`Launcher`] reuses them.
struct Resources {
    ordinal: u32,
    blocks: u32,
    stream: Stream,
    pinned: u64,
    cursors: u64,
}

static SPARE: Mutex<Vec<Resources>> = Mutex::new(Vec::new());

impl Resources {
    /// The GPU's context must be current.
    fn take(ordinal: u32, blocks: u32) -> Result<Self> {
        let mut spare = lock(&SPARE);
        let at = spare.iter().position(|it| (it.ordinal, it.blocks) == (ordinal, blocks));
        let reused = at.map(|at| spare.swap_remove(at));
        drop(spare);
        if let Some(it) = reused {
            // SAFETY: the cursors are that long, and the stream runs this before any new kernel.
            let result =
                unsafe { sys::cuMemsetD8Async(it.cursors, 0, CURSOR_BYTES, it.stream.raw()) };
            return check("cuMemsetD8Async", result).map(|()| it);
        }
        let stream = Stream::new(StreamPriority::Highest)?;
        let cursors = memory::allocate(Device::Cuda(ordinal), CURSOR_BYTES)?;
        let pinned = pinned::allocate(QueueMemory::bytes(blocks))
            // SAFETY: nothing has used the cursors.
            .inspect_err(|_| unsafe { memory::free(Device::Cuda(ordinal), cursors) })?;
        Ok(Self { ordinal, blocks, stream, pinned, cursors })
    }
}

/// Dropping it waits for the launches that it has published, and gives the queue's memory away.
pub struct Launcher {
    pub module: Module,
    pub memory: QueueMemory,
    resources: ManuallyDrop<Resources>,
    /// For each lane, the last launch that was published, and that a kernel was started for.
    published: [u64; LANES],
    promised: [u64; LANES],
    /// How many kernels were started.
    kernels: u64,
    query_at: Nanos,
    /// The driver's first error. No kernel starts after it, so a launch that was reported as failed
    /// cannot run later.
    failure: Option<Error>,
}

impl Launcher {
    /// `blocks` is the most SMs to use, and zero means as many as make copies faster.
    pub fn new(ordinal: u32, blocks: u32) -> Result<Self> {
        let module = Module::get(ordinal)?;
        let _entered = module.context.enter()?;
        let all = attribute(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
        // About a third of the SMs fill the memory bus. On an H200, 48 copy 64 KiB pages at 1,556
        // to 1,795 GB/s, by the size of the launch, and all 132 at 1,318 to 1,717.
        let wanted = if blocks == 0 { all.div_ceil(3).next_multiple_of(8) } else { blocks };
        let blocks = wanted.min(all).min(BLOCKS_MAX as u32);
        hold::refill_pool()?;
        let resources = ManuallyDrop::new(Resources::take(ordinal, blocks)?);
        // SAFETY: pinned memory is never freed, and no kernel is left that uses spare resources.
        let memory = unsafe { QueueMemory::new(resources.pinned, blocks) };
        let (published, promised, kernels, query_at, failure) = Default::default();
        let mut launcher =
            Self { module, memory, resources, published, promised, kernels, query_at, failure };
        launcher.start_kernel()?;
        launcher.wait().map(|()| launcher)
    }

    pub fn ordinal(&self) -> u32 {
        self.resources.ordinal
    }

    /// Lets a launch run. Keep calling [`poll`](Self::poll) until it has finished.
    ///
    /// # Safety
    ///
    /// Every piece of this launch and of the earlier ones of its priority is memory that this GPU
    /// can reach. It stays so until the launch has finished, its cancellation has been heeded, the
    /// driver has reported an error, or this is dropped.
    pub unsafe fn publish(&mut self, launch: Launch) {
        self.published[launch.priority.class()] = launch.number;
        self.memory.publish(launch);
    }

    pub fn has_unfinished(&self) -> bool {
        (0..LANES).any(|lane| self.memory.done(lane) < self.published[lane])
    }

    /// Whether the last kernel has yet to begin.
    pub fn is_kernel_waiting(&self) -> bool {
        self.memory.started() != self.kernels
    }

    /// Starts a kernel for the published launches, unless an earlier kernel has yet to begin. That
    /// kernel will find them, or else a later call starts another. This keeps the driver's own queue
    /// from filling. Returns whether it started one.
    ///
    /// An error ends every launch, and every later call repeats it.
    pub fn poll(&mut self) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let is_waiting = self.is_kernel_waiting();
        if !is_waiting && self.promised != self.published && self.has_unfinished() {
            return self.start_kernel().map(|()| true);
        }
        let now = clock::now();
        if now >= self.query_at && (is_waiting || self.has_unfinished()) {
            self.query_at = now + QUERY_INTERVAL;
            // SAFETY: the stream is ours.
            self.call(|this| match unsafe { sys::cuStreamQuery(this.resources.stream.raw()) } {
                CUresult::CUDA_ERROR_NOT_READY => Ok(()),
                result => check("copying on the GPU", result),
            })?;
        }
        Ok(false)
    }

    /// Starts a kernel, even if it has nothing to do.
    pub fn start_kernel(&mut self) -> Result<()> {
        self.call(|this| {
            let (copy, Resources { blocks, stream, cursors, .. }) =
                (this.module.copy, &*this.resources);
            let [started, orders, progress, descriptors] = this.memory.addresses();
            let [urgent, normal, bulk] = this.published;
            let mut queue = [started, orders, progress, descriptors, *cursors];
            let mut start = [this.kernels + 1, urgent, normal, bulk];
            let mut arguments = [(&raw mut queue).cast(), (&raw mut start).cast()];
            // SAFETY: these are the kernel's arguments, and `publish`'s callers vouch for the launches.
            unsafe { copy.launch(*blocks, copy.threads_max, stream.raw(), &mut arguments) }
        })?;
        (self.kernels, self.promised) = (self.kernels + 1, self.published);
        self.query_at = clock::now() + QUERY_INTERVAL;
        Ok(())
    }

    /// Waits until every published launch has finished and no kernel is left.
    pub fn wait(&mut self) -> Result<()> {
        loop {
            self.call(|this| this.resources.stream.synchronize())?;
            if !self.poll()? {
                return Ok(());
            }
        }
    }

    /// Calls the driver in our context. After an error, no kernel is left running, and none starts.
    pub fn call(&mut self, call: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let result = self.module.context.enter().and_then(|_entered| {
            // If this fails too, the context runs nothing any more.
            call(self).inspect_err(|_| _ = self.resources.stream.synchronize())
        });
        result.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let is_sound = self.wait().is_ok();
        // SAFETY: the field is not used again.
        let resources = unsafe { ManuallyDrop::take(&mut self.resources) };
        if is_sound {
            lock(&SPARE).push(resources);
        }
    }
}
