//! Scattered copies by a kernel that runs on a few of the GPU's SMs.
//!
//! Launches are queued in pinned memory, and a kernel that gets its SMs works through every launch
//! that it finds there. A model's kernel can occupy every SM until it ends, whatever our priority.
//! With one kernel for each launch, only one launch would run in each gap between two of the
//! model's kernels.
//!
//! [`Kernels`] calls the driver on its caller's thread. A worker must not, so it turns that into a
//! [`LaunchThread`].

mod independence;
mod launch_plan;
mod launch_queue;
mod launch_thread;
mod launcher;
#[cfg(test)]
mod tests;
mod wait_estimate;

pub use self::independence::{check_independent, most_held_streams};
pub use self::launch_plan::{LIST_BYTES_MAX, OPS_MAX};
use self::launch_queue::LaunchQueue;
pub use self::launch_queue::{Cancellation, Launch, sure_launches};
pub use self::launch_thread::{Flush, LaunchThread, LaunchWaker};
use self::launcher::Launcher;
use super::CopyOp;
use crate::error::Result;
use crate::gpu::stall::StallTimer;
use crate::types::Priority;

/// How many SMs the copies use by default. On an H200, 16 SMs copy 700 GB/s, and at 50 GB/s they
/// slow large matrix products by 2 to 12%.
pub const DEFAULT_BLOCKS: u32 = 16;

/// A queue of copy launches on one GPU. Only making and dropping it wait for the GPU, but the
/// driver can block any call while a stream is held: see [`hold_stream`](crate::gpu::hold_stream).
pub struct Kernels {
    queue: LaunchQueue,
    launcher: Launcher,
    /// The last launch that was queued, and that is known to have finished.
    submitted: u64,
    done: u64,
    stall_timer: StallTimer,
}

impl Kernels {
    /// Loads the kernels and sets up the queue, which may block. `blocks` is the most SMs to use,
    /// and zero means as many as make copies faster.
    pub fn new(ordinal: u32, blocks: u32) -> Result<Self> {
        let launcher = Launcher::new(ordinal, blocks)?;
        let queue = LaunchQueue::new(launcher.memory);
        Ok(Self { queue, launcher, submitted: 0, done: 0, stall_timer: StallTimer::new() })
    }

    pub fn ordinal(&self) -> u32 {
        self.launcher.ordinal()
    }

    /// Queues the operations as one launch, copying their lists. Returns the launch's number,
    /// counting from 1, or `None` while the queue is full: see [`sure_launches`]. Launches may
    /// overlap, so none may depend on one that has not finished. Keep calling
    /// [`finished`](Self::finished) until it reaches the number.
    ///
    /// # Safety
    ///
    /// Every piece is memory that this GPU can reach, and stays so until the launch has finished,
    /// the driver has reported an error, or this is dropped.
    pub unsafe fn launch(&mut self, ops: &[CopyOp<'_>]) -> Result<Option<u64>> {
        self.finished()?;
        let Some(launch) = self.queue.fill(Priority::Normal, ops)? else { return Ok(None) };
        if self.done == self.submitted {
            self.stall_timer.begin();
        }
        self.submitted = launch.number;
        // SAFETY: the caller's promise.
        unsafe { self.launcher.publish(launch) };
        self.finished().map(|_| Some(launch.number))
    }

    /// The highest number up to which all launches are complete, with their bytes visible to NICs
    /// and CPUs. A driver's error, here or in `launch`, ends every launch, and fails all later ones.
    pub fn finished(&mut self) -> Result<u64> {
        self.launcher.poll().inspect_err(|_| self.stall_timer.end())?;
        let done = self.queue.done(Priority::Normal);
        if std::mem::replace(&mut self.done, done) != done {
            if done == self.submitted { self.stall_timer.end() } else { self.stall_timer.begin() }
        }
        Ok(done)
    }

    /// Leaves all further calls of the driver to a new thread, which may run on the caller's CPUs.
    /// The thread ends after the `LaunchThread` has been dropped.
    pub fn spawn(self, flush: Flush) -> Result<(LaunchThread, std::thread::JoinHandle<()>)> {
        LaunchThread::spawn(self.queue, self.launcher, flush)
    }
}
