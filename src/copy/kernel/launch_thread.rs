//! The thread that makes a worker's kernel launches, so that a blocked driver cannot stop the worker.
//!
//! The worker fills the launch queue, cancels launches and reads their progress by itself. The
//! thread checks the application's memory, publishes launches, starts kernels and times their waits.
//!
//! No kernel reads a launch before it is published, not even a kernel that is already running. So
//! the thread flushes the NICs' writes first, for the launches that need that.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::launch_queue::{Cancellation, Launch, LaunchQueue};
use super::launcher::Launcher;
use super::wait_estimate::{IDLE_LATENCY, WaitEstimate};
use crate::copy::CopyOp;
use crate::error::{Error, Result};
use crate::memory::CallerMemory;
use crate::os::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::os::{process, spin};
use crate::types::Priority;

/// How long the thread spins after a launch, or after hearing that one is likely. Waking it would
/// take longer than the copy.
const COPY_SPIN: Nanos = 5 * MILLISECOND;

/// On a GPU with SMs to spare, a kernel waits this long for a launch that is expected. Starting it
/// afterwards would take a third of the time of a chunk's copy.
const LINGER: Nanos = 250 * MICROSECOND;

/// How long the thread spins after launching a probe, and before one is due. Naps are too coarse for that.
const PROBE_SPIN: Nanos = 300 * MICROSECOND;

/// While a kernel is unfinished, naps are this fraction of the time since the last launch.
const NAP_DIVISOR: Nanos = 16;
const LONGEST_NAP: Nanos = 2 * MILLISECOND;

/// Makes the writes that the NICs have completed visible to the GPU's kernels.
pub type Flush = Box<dyn FnMut() -> Result<()> + Send>;

/// A launch that has been filled, and not yet published.
struct Filled {
    launch: Launch,
    /// The application's memory that it touches.
    memories: Arc<[Arc<CallerMemory>]>,
    needs_flush: bool,
}

enum Request {
    Publish(Filled),
    Expect,
    Measure,
    Stop,
}

#[derive(Default)]
struct Shared {
    failure: OnceLock<Error>,
    mean_wait: AtomicU64,
    /// When a launch was last said to be likely, or 0 if one has come since.
    expected_at: AtomicU64,
    /// Since when a kernel has been waiting for the driver or the GPU, or 0.
    waiting_since: AtomicU64,
    /// Set while such a request is in the channel, so that they do not pile up behind the driver.
    is_expect_sent: AtomicBool,
    is_measure_sent: AtomicBool,
}

/// Tells the thread that a launch is likely. Any thread may use it.
#[derive(Clone)]
pub struct LaunchWaker {
    requests: Sender<Request>,
    shared: Arc<Shared>,
}

impl LaunchWaker {
    pub fn expect_launch(&self) {
        self.shared.expected_at.store(clock::now(), Relaxed);
        self.send_once(&self.shared.is_expect_sent, Request::Expect);
    }

    fn send_once(&self, is_sent: &AtomicBool, request: Request) {
        if !is_sent.swap(true, Relaxed) {
            let _ = self.requests.send(request);
        }
    }
}

/// The worker's end. No call waits for the driver or for the application's kernels. Dropping it
/// cancels every launch, and waits only for blocks that are running.
pub struct LaunchThread {
    queue: LaunchQueue,
    pub waker: LaunchWaker,
}

impl LaunchThread {
    pub(super) fn spawn(
        queue: LaunchQueue,
        launcher: Launcher,
        flush: Flush,
    ) -> Result<(Self, JoinHandle<()>)> {
        let ((requests, inbox), shared) =
            (crossbeam_channel::unbounded(), Arc::<Shared>::default());
        let waker = LaunchWaker { requests, shared: shared.clone() };
        let thread = process::spawn(format!("fanrail-gpu{}", launcher.ordinal()), move || {
            let (estimate, (waiting, is_lingering, spin_until, launched_at)) =
                (WaitEstimate::new(), Default::default());
            let mut it =
                Loop { launcher, shared, estimate, waiting, is_lingering, spin_until, launched_at };
            if let Err(error) = it.run(&inbox, flush) {
                let _ = it.shared.failure.set(error);
            }
        })?;
        Ok((Self { queue, waker }, thread))
    }

    fn check(&self) -> Result<()> {
        self.waker.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether [`launch`](Self::launch) would give a launch or an error.
    pub fn has_room(&mut self, priority: Priority) -> bool {
        self.queue.has_room(priority) || self.check().is_err()
    }

    /// Queues the operations as one launch, unless there is no room. If some of `memories` turn out
    /// to be gone, the launch finishes without copying, and their `last_check` fails. With
    /// `needs_flush`, the launch waits for a flush that begins after this call.
    ///
    /// # Safety
    ///
    /// Every piece is memory that this GPU can reach, or lies in `memories`. It stays so until the
    /// launch has finished, its cancellation has been heeded, the driver has reported an error, or
    /// this is dropped.
    pub unsafe fn launch(
        &mut self,
        priority: Priority,
        ops: &[CopyOp<'_>],
        memories: Arc<[Arc<CallerMemory>]>,
        needs_flush: bool,
    ) -> Result<Option<Launch>> {
        self.check()?;
        let Some(launch) = self.queue.fill(priority, ops)? else { return Ok(None) };
        let _ =
            self.waker.requests.send(Request::Publish(Filled { launch, memories, needs_flush }));
        self.waker.shared.expected_at.store(0, Release);
        Ok(Some(launch))
    }

    /// A driver's error ends every launch, and fails all later ones.
    pub fn is_finished(&mut self, launch: Launch) -> Result<bool> {
        let is_finished = self.queue.done(launch.priority) >= launch.number;
        if is_finished { Ok(true) } else { self.check().map(|()| false) }
    }

    /// Returns `None` if the launch has finished.
    pub fn cancel(&mut self, launch: Launch) -> Option<Cancellation> {
        self.queue.cancel(launch)
    }

    /// Whether the launch that was cancelled has stopped touching memory, for good.
    pub fn is_heeded(&self, cancellation: Cancellation) -> bool {
        self.queue.is_heeded(cancellation) || self.check().is_err()
    }

    /// The mean time that a launch waits for the application. This also has it measured again.
    pub fn mean_wait(&self) -> Nanos {
        let shared = &*self.waker.shared;
        self.waker.send_once(&shared.is_measure_sent, Request::Measure);
        // A very long kernel, or a blocked driver, counts before it has ended.
        let so_far = match shared.waiting_since.load(Relaxed) {
            0 => 0,
            since => clock::now().saturating_sub(since + PROBE_SPIN),
        };
        shared.mean_wait.load(Relaxed).max(so_far / 2)
    }
}

impl Drop for LaunchThread {
    fn drop(&mut self) {
        let last = self.queue.cancel_all();
        while !self.is_heeded(last) {
            std::thread::yield_now();
        }
        let _ = self.waker.requests.send(Request::Stop);
    }
}

/// A kernel that has not been seen to start.
struct Waiting {
    since: Nanos,
    /// The last time that it had not started. A look that comes late so adds nothing to its wait.
    seen_at: Nanos,
}

struct Loop {
    launcher: Launcher,
    shared: Arc<Shared>,
    estimate: WaitEstimate,
    waiting: Option<Waiting>,
    is_lingering: bool,
    spin_until: Nanos,
    launched_at: Nanos,
}

impl Loop {
    fn run(&mut self, inbox: &Receiver<Request>, mut flush: Flush) -> Result<()> {
        // Publishing a launch also publishes the earlier ones of its lane. So the launches that come
        // after one that needs a flush wait here too.
        let mut unflushed = Vec::new();
        loop {
            let first = inbox.try_recv().ok().or_else(|| self.pause(inbox));
            // Read before the requests, so that no kernel is let go before its launch is published.
            let expected_at = self.shared.expected_at.load(Acquire);
            for request in first.into_iter().chain(inbox.try_iter().take(inbox.len())) {
                match request {
                    Request::Publish(it) if it.needs_flush || !unflushed.is_empty() => {
                        unflushed.push(it)
                    }
                    Request::Publish(it) => self.publish(it),
                    Request::Expect => {
                        self.shared.is_expect_sent.store(false, Relaxed);
                        self.spin_until = clock::now() + COPY_SPIN;
                    }
                    Request::Measure => {
                        self.shared.is_measure_sent.store(false, Relaxed);
                        self.estimate.ask(clock::now());
                    }
                    Request::Stop => return Ok(()),
                }
            }
            if !unflushed.is_empty() {
                self.launcher.call(|_| flush())?;
                unflushed.drain(..).for_each(|it| self.publish(it));
            }
            self.watch_kernel();
            let lingers = clock::now() < expected_at + LINGER && self.estimate.is_gpu_free();
            if std::mem::replace(&mut self.is_lingering, lingers) != lingers {
                self.launcher.memory.set_launch_expected(lingers);
            }
            self.start_kernel()?;
        }
    }

    fn publish(&mut self, Filled { launch, memories, .. }: Filled) {
        // A kernel that touches unmapped memory would ruin the CUDA context.
        let is_lost = memories.iter().any(|memory| memory.check().is_err());
        // SAFETY: the slot is not filled again before the launch is published, and the caller of
        // `launch` vouches for the memory that has not been lost.
        unsafe {
            if is_lost {
                self.launcher.memory.flag_cancelled(launch);
            }
            self.launcher.publish(launch);
        }
        self.spin_until = clock::now() + COPY_SPIN;
    }

    fn watch_kernel(&mut self) {
        let Some(waiting) = &mut self.waiting else { return };
        let (now, is_ours_running) = (clock::now(), self.launcher.memory.is_running());
        if !self.launcher.is_kernel_waiting() {
            self.estimate.record(now, waiting.seen_at - waiting.since);
            self.shared.mean_wait.store(self.estimate.mean(), Relaxed);
            self.shared.waiting_since.store(0, Relaxed);
            self.waiting = None;
            return;
        }
        waiting.seen_at = now;
        if is_ours_running {
            waiting.since = now;
            self.shared.waiting_since.store(now, Relaxed);
        }
    }

    fn start_kernel(&mut self) -> Result<()> {
        if self.waiting.is_some() {
            // If the kernel has started just now, this can start the next, and the two count as one.
            return self.launcher.poll().map(drop);
        }
        let before = clock::now();
        self.shared.waiting_since.store(before, Relaxed);
        if !self.launcher.poll()? {
            let needs_lingerer = self.is_lingering && !self.launcher.memory.is_running();
            if before < self.estimate.probe_at() && !needs_lingerer {
                self.shared.waiting_since.store(0, Relaxed);
                return Ok(());
            }
            self.launcher.start_kernel()?;
        }
        let now = clock::now();
        (self.waiting, self.launched_at) = (Some(Waiting { since: now, seen_at: now }), now);
        self.spin_until = self.spin_until.max(now + PROBE_SPIN);
        Ok(())
    }

    /// Yields or sleeps. Returns the request that ended the sleep, if one did.
    fn pause(&mut self, inbox: &Receiver<Request>) -> Option<Request> {
        spin::avoid_pinned_cores();
        let now = clock::now();
        let probe_in = match self.waiting {
            Some(_) => NEVER,
            None => self.estimate.probe_at().saturating_sub(now),
        };
        if (now < self.spin_until || probe_in < PROBE_SPIN / 4) && spin::try_yield() {
            return None;
        }
        let nap = match self.waiting.is_some() || self.launcher.has_unfinished() {
            _ if self.is_lingering => IDLE_LATENCY,
            true => ((now - self.launched_at) / NAP_DIVISOR).clamp(IDLE_LATENCY, LONGEST_NAP),
            false => NEVER,
        };
        inbox.recv_timeout(Duration::from_nanos(nap.min(probe_in))).ok()
    }
}
