//! The pinned thread that drives one [`DataPlane`] over its rails.

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::copy::{Addresses, GpuJobs, WorkerCopier};
use crate::error::{Result, err};
use crate::net::{Backend, NicInfo, Rails, Registrar, Sleeper};
use crate::os::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::os::outcome::{self, Outcome, Promise};
use crate::os::sync::Mailbox;
use crate::os::{process, spin};
use crate::proto::Tuning;
use crate::proto::counters::DataSnapshot;
use crate::proto::data::DataPlane;
use crate::proto::events::{FromWorker, ToWorker};
use crate::proto::in_flight::InFlightList;
use crate::proto::rights::Rights;
use crate::topology::CoreClaim;
use crate::types::{RegionId, WorkerId};

/// The most requests taken in one turn, so that a flood of them does not hold up the NICs.
const ADMIT_BUDGET: usize = 64;

/// How long to keep polling after the last progress: with operations in flight, and without.
const BUSY_SPIN: Nanos = 2 * MILLISECOND;
const IDLE_SPIN: Nanos = 200 * MICROSECOND;

/// For this long after the last progress, an empty turn does not even offer the core to another
/// thread. A pinned worker then offers it only this often, since a system call delays its next turn.
const HOT_SPIN: Nanos = 10 * MICROSECOND;

/// Where an endpoint cannot wake us, naps grow with the time since the last progress.
const LONGEST_NAP: Nanos = 10 * MILLISECOND;

pub enum WorkerRequest {
    ToWorker(ToWorker),
    Adopt(NewRegion),
    Snapshot(Promise<DataSnapshot>),
    InFlightList(Promise<InFlightList>),
    Stop,
}

pub struct NewRegion {
    pub region: RegionId,
    pub addresses: Addresses,
    /// A ring's registration and memory, which the worker keeps until it stops.
    pub owned: Option<Box<dyn Send>>,
    pub done: Promise<()>,
}

/// Where a worker's reports go.
pub trait Supervisor: Send + 'static {
    /// Queues an event, which may not be seen until [`wake`](Self::wake).
    fn event(&self, event: FromWorker);
    fn wake(&self);
    /// The thread is ending without having been told to. Its endpoints are closed.
    fn crashed(&self);
}

pub struct WorkerConfig {
    pub index: usize,
    pub backend: Arc<dyn Backend>,
    pub nics: Vec<NicInfo>,
    pub core: Option<CoreClaim>,
    pub tuning: Tuning,
    pub rights: Rights,
    pub kernels: Option<GpuJobs>,
}

pub struct Starting {
    pub mailbox: Arc<Mailbox<WorkerRequest>>,
    /// The thread returns its rings, because the CUDA driver can block whoever frees them.
    pub thread: JoinHandle<Vec<Box<dyn Send>>>,
    /// Ready once the rails are open.
    pub registrar: Outcome<Arc<dyn Registrar>>,
}

pub fn start(plan: WorkerConfig, supervisor: impl Supervisor) -> Result<Starting> {
    let mailbox = Mailbox::new()?;
    let (opened, registrar) = outcome::promise();
    let inbox = mailbox.clone();
    let thread = process::spawn(format!("fanrail-w{}", plan.index), move || {
        // Pinned first, so that the rails' queues are allocated on this NUMA node.
        if let Some(id) = plan.core.as_ref().map(CoreClaim::cpu)
            && !core_affinity::set_for_current(core_affinity::CoreId { id })
        {
            tracing::warn!("worker {} could not be pinned to CPU {id}", plan.index);
        }
        let _pinned = plan.core.as_ref().map(|core| spin::PinnedCore::new(core.cpu()));
        // Outside `work`, so that it outlives the endpoints and the copies even after a panic.
        let mut owned = Vec::new();
        let work = std::panic::AssertUnwindSafe(|| match plan.backend.open_rails(&plan.nics) {
            Ok((rails, registrar)) => {
                let (id, copier) = (plan.index as WorkerId, WorkerCopier::new(plan.kernels));
                let mut data_plane = DataPlane::new(id, rails, copier, plan.rights, plan.tuning);
                data_plane.clock = Some(clock::now);
                // The control plane must hear of this worker before anyone can give it work.
                data_plane.turn(clock::now());
                report(&mut data_plane, &supervisor);
                opened.keep(Ok(registrar));
                run(data_plane, &mut owned, &inbox, &supervisor, plan.core.is_some());
            }
            Err(error) => {
                opened.keep(Err(err!(Fabric, "cannot start worker {}: {error}", plan.index)))
            }
        });
        let has_crashed = std::panic::catch_unwind(work).is_err();
        inbox.close();
        if has_crashed {
            supervisor.crashed();
        }
        owned
    })?;
    Ok(Starting { mailbox, thread, registrar })
}

fn run(
    mut data_plane: DataPlane<dyn Rails, WorkerCopier>,
    owned: &mut Vec<Box<dyn Send>>,
    inbox: &Mailbox<WorkerRequest>,
    supervisor: &impl Supervisor,
    is_pinned: bool,
) {
    let (mut progress_at, mut yielded_at) = (clock::now(), 0);
    let (mut turned_at, mut sleeper) = (progress_at, Sleeper::default());
    loop {
        let now = clock::now();
        if now - std::mem::replace(&mut turned_at, now) > data_plane.stall_limit() {
            data_plane.discard_arrivals(now);
        }
        let mut progressed = false;
        // Only the requests that are already there. Following a caller that keeps submitting would
        // leave the NICs idle until it paused.
        for request in std::iter::from_fn(|| inbox.take()).take(inbox.len().min(ADMIT_BUDGET)) {
            progressed = true;
            match request {
                WorkerRequest::ToWorker(event) => data_plane.handle(event, now),
                WorkerRequest::Adopt(new) => {
                    owned.extend(new.owned);
                    data_plane.copier.add_region(new.region, new.addresses);
                    data_plane.handle(ToWorker::Adopt(new.region, new.done), now);
                }
                WorkerRequest::Snapshot(promise) => promise.keep(Ok(data_plane.snapshot())),
                WorkerRequest::InFlightList(promise) => {
                    promise.keep(Ok(data_plane.in_flight_list(clock::now())))
                }
                WorkerRequest::Stop => return report(&mut data_plane, supervisor),
            }
        }
        progressed |= data_plane.turn(now);
        report(&mut data_plane, supervisor);

        let quiet = now - progress_at;
        let may_spin = quiet < if data_plane.is_busy() { BUSY_SPIN } else { IDLE_SPIN }
            || now < data_plane.awake_until;
        if progressed {
            progress_at = now;
        } else if quiet < HOT_SPIN || is_pinned && now < yielded_at + HOT_SPIN {
            std::hint::spin_loop();
        } else if may_spin && spin::try_yield() {
            yielded_at = now;
        } else if sleep(&mut data_plane, &mut sleeper, inbox, now, quiet) {
            // On tcp, a peer's writes wake us and leave no completion. More are likely to follow.
            progress_at = clock::now();
        }
    }
}

/// A caller who sees a success finds the control plane told of it, but does not wait while that
/// thread is woken.
fn report(data_plane: &mut DataPlane<dyn Rails, WorkerCopier>, supervisor: &impl Supervisor) {
    if !data_plane.outputs.is_empty() {
        data_plane.outputs.drain(..).for_each(|event| supervisor.event(event));
        data_plane.successes.drain(..).for_each(|(promise, report)| promise.keep(Ok(report)));
        supervisor.wake();
    }
}

/// Returns whether an endpoint woke us.
fn sleep(
    data_plane: &mut DataPlane<dyn Rails, WorkerCopier>,
    sleeper: &mut Sleeper,
    inbox: &Mailbox<WorkerRequest>,
    now: Nanos,
    quiet: Nanos,
) -> bool {
    // The worker wakes now and then even when idle, so that it can tell a stall from a long sleep.
    let timeout = data_plane.wake_at(now).saturating_sub(now).min(data_plane.stall_limit() / 4);
    let must_poll = data_plane.expects_completions() || data_plane.transport.needs_polling();
    let nap = if must_poll { (quiet / 8).min(LONGEST_NAP) } else { NEVER };
    inbox
        .sleep(|wakeup| sleeper.sleep(&mut *data_plane.transport, wakeup, timeout, nap))
        .unwrap_or(false)
}
