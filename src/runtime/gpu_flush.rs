//! Makes the NICs' writes visible to a GPU's kernels before anyone sees an outcome.
//!
//! The driver can block a flush, so a thread of its own flushes and then sets the outcome. The
//! flushes before the packed path's copies are made by each worker's launching thread instead.

use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_channel::{Receiver, SendError, Sender};

use crate::error::Result;
use crate::gpu;
use crate::os::clock::{self, MILLISECOND, Nanos};
use crate::os::outcome::{Outcome, Resume};
use crate::os::sync::lock;
use crate::os::{process, spin};
use crate::types::{Device, Path, Report};

/// How long the thread spins after hearing that an outcome is near. Waking it can take 90 µs, and a
/// flush takes about 3.
const SPIN: Nanos = MILLISECOND;

enum Request {
    Flush(Resume),
    Expect,
}

/// The GPUs that need flushing, among those whose memory is registered with the NICs.
#[derive(Default)]
pub struct GpuFlush {
    gpus: Arc<Mutex<Vec<Device>>>,
    /// Set with the first GPU. The thread ends after the engine and its last outcome.
    thread: Arc<OnceLock<Sender<Request>>>,
}

/// Flushes each, and returns the first error.
fn flush(gpus: &Mutex<Vec<Device>>) -> Result<()> {
    let gpus = lock(gpus).clone();
    let results: Vec<_> = gpus.into_iter().map(gpu::flush).collect();
    results.into_iter().collect()
}

/// One flush serves all the outcomes that came before it began.
fn run(gpus: &Mutex<Vec<Device>>, inbox: &Receiver<Request>) {
    let mut waiting = Vec::new();
    for first in inbox {
        for request in [first].into_iter().chain(inbox.try_iter().take(inbox.len())) {
            if let Request::Flush(resume) = request {
                waiting.push(resume);
            }
        }
        if waiting.is_empty() {
            spin::avoid_pinned_cores();
            let until = clock::now() + SPIN;
            while inbox.is_empty() && clock::now() < until && spin::try_yield() {}
        } else {
            let result = process::unless_exiting(|| flush(gpus)).unwrap_or(Ok(()));
            waiting.drain(..).for_each(|resume| resume(result.clone()));
        }
    }
}

impl GpuFlush {
    /// Fails if the GPU needs flushing and cannot flush.
    pub fn add(&self, device: Device, is_forced: bool) -> Result<()> {
        if device != Device::Host && !self.has(device) && (is_forced || gpu::needs_flush(device)?) {
            gpu::flush(device)?;
            if self.is_empty() {
                let ((sender, inbox), gpus) = (crossbeam_channel::unbounded(), self.gpus.clone());
                process::spawn("fanrail-flush".into(), move || run(&gpus, &inbox))?;
                // The loser of a race drops its sender, which ends its thread.
                let _ = self.thread.set(sender);
            }
            lock(&self.gpus).push(device);
        }
        Ok(())
    }

    pub fn has(&self, device: Device) -> bool {
        lock(&self.gpus).contains(&device)
    }

    pub fn is_empty(&self) -> bool {
        self.thread.get().is_none()
    }

    /// Flushes on this thread.
    pub fn flush(&self) -> Result<()> {
        flush(&self.gpus)
    }

    /// Flushes before the outcome is set. A failure is flushed too, so that none of its bytes
    /// appears after it.
    pub fn flush_before<T: Clone + Send + 'static>(&self, outcome: &Outcome<T>) {
        outcome.before_set(self.step());
    }

    /// The same for the outcome of this many transfers. One packed transfer that has succeeded needs
    /// no flush, because our kernels wrote its pages. The report of several names only one's path.
    pub fn flush_before_arrival(&self, outcome: &Outcome<Report>, transfers: u32) {
        let is_needed = move |result: &Result<Report>| {
            transfers > 1 || !matches!(result, Ok(Report { path: Path::Packed, .. }))
        };
        outcome.before_set_if(is_needed, self.step());
    }

    /// Wakes the thread ahead of an outcome.
    pub fn expect_outcome(&self) {
        if let Some(thread) = self.thread.get().filter(|thread| thread.is_empty()) {
            let _ = thread.send(Request::Expect);
        }
    }

    fn step(&self) -> impl FnOnce(Resume) + Send + 'static {
        let thread = self.thread.clone();
        move |resume| {
            let Some(thread) = thread.get() else { return resume(Ok(())) };
            if let Err(SendError(Request::Flush(resume))) = thread.send(Request::Flush(resume)) {
                resume(Ok(()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::outcome;

    #[test]
    fn an_outcome_is_set_at_once_without_a_gpu_to_flush_and_otherwise_by_the_thread() {
        let gpu_flush = GpuFlush::default();
        let setter = || {
            let ((promise, outcome), (say, said)) =
                (outcome::promise(), std::sync::mpsc::channel());
            gpu_flush.flush_before(&outcome);
            outcome.then(move |result| say.send((result.is_ok(), std::thread::current())).unwrap());
            promise.keep(Ok(()));
            said.recv().map(|(is_ok, thread)| (is_ok, thread.name() == Some("fanrail-flush")))
        };
        assert_eq!(setter(), Ok((true, false)));
        if gpu::count() == 0 {
            return process::print_line("skipped: flushing needs a GPU");
        }
        gpu_flush.add(Device::Cuda(0), true).unwrap();
        assert_eq!(setter(), Ok((true, true)));
    }

    #[test]
    fn only_one_packed_transfer_that_has_succeeded_ends_without_a_flush() {
        let (gpu_flush, (thread, inbox)) = (GpuFlush::default(), crossbeam_channel::unbounded());
        gpu_flush.thread.set(thread).unwrap();
        let by = |path| Ok(Report { bytes: 1, elapsed: Default::default(), path, emulated: false });
        for (result, transfers, is_flushed) in [
            (by(Path::Packed), 1, false),
            (by(Path::Packed), 2, true),
            (by(Path::Direct), 1, true),
            (Err(crate::error::err!(Revoked, "it was revoked")), 1, true),
        ] {
            let (promise, outcome) = outcome::promise();
            gpu_flush.flush_before_arrival(&outcome, transfers);
            promise.keep(result);
            assert_eq!(outcome.poll().is_none(), is_flushed);
            assert_eq!(matches!(inbox.try_recv(), Ok(Request::Flush(_))), is_flushed);
        }
    }
}
