//! The thread that drives the [`ControlPlane`]. It is not pinned. It spins briefly after each
//! message, and otherwise sleeps.

use std::sync::Arc;

use super::Runtime;
use super::ticket_checks::TicketChecks;
use crate::net::{ControlEndpoints, Sleeper};
use crate::os::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::os::outcome::Promise;
use crate::os::spin;
use crate::proto::control::ControlPlane;
use crate::proto::counters::ControlSnapshot;
use crate::proto::events::{FromControl, FromWorker, PeerEvent, ToControl};
use crate::proto::in_flight::InFlightList;
use crate::proto::wire::Address;
use crate::types::PeerId;

/// A message is often answered at once, so it pays to look for the answer before sleeping.
const SPIN: Nanos = 150 * MICROSECOND;

/// Where an endpoint cannot wake us, naps grow with the time since the last message.
const LONGEST_NAP: Nanos = 5 * MILLISECOND;

#[expect(clippy::large_enum_variant, reason = "nearly every request is the large one")]
pub enum ControlRequest {
    ToControl(ToControl),
    Snapshot(Promise<ControlSnapshot>),
    InFlightList(Promise<InFlightList>),
    Stop,
}

/// Keeps the handles that callers have on peers up to date. It is called on the control thread.
pub trait PeerObserver: std::panic::RefUnwindSafe + Send + Sync {
    fn observe(&self, runtime: &Arc<Runtime>, peer: PeerId, event: PeerEvent);

    /// Whether the engine with this address is a peer. Any thread may ask.
    fn has(&self, address: &Address) -> bool;

    /// The engine has stopped, and no event follows.
    fn close(&self);
}

pub fn run(runtime: &Arc<Runtime>, mut control: ControlPlane<dyn ControlEndpoints>) {
    let peers = &*runtime.peers;
    let work = std::panic::AssertUnwindSafe(|| serve(runtime, &mut control, peers));
    if std::panic::catch_unwind(work).is_err() {
        tracing::error!("the control thread has crashed; the engine is shutting down");
    }
    // The workers stop first. Dropping the control plane then ends every ticket, which tells
    // callers that their pages are safe.
    runtime.workers.stop();
    peers.close();
    drop(control);
    runtime.control.close();
}

fn serve(
    runtime: &Arc<Runtime>,
    control: &mut ControlPlane<dyn ControlEndpoints>,
    peers: &dyn PeerObserver,
) {
    let (mut frames, mut active_at, mut stop_at) = (Vec::new(), 0, NEVER);
    let (mut sleeper, mailbox) = (Sleeper::default(), runtime.control.clone());
    let mut checks = TicketChecks::new(move |it| mailbox.send(ControlRequest::ToControl(it)));
    loop {
        control.transport.receive(&mut frames);
        let now = clock::now();
        // Requests go before frames. A peer can know of a ticket only after its grant was put in
        // the mailbox, so the grant must be made before we answer the peer's question about it.
        for request in std::iter::from_fn(|| runtime.control.take()).take(runtime.control.len()) {
            active_at = now;
            match request {
                ControlRequest::ToControl(command) => {
                    if matches!(command, ToControl::FromWorker(_, FromWorker::ExpectMessage)) {
                        runtime.gpu_flush.expect_outcome();
                    }
                    control.handle(command, now)
                }
                ControlRequest::Snapshot(promise) => promise.keep(Ok(control.snapshot(now))),
                ControlRequest::InFlightList(promise) => {
                    promise.keep(Ok(control.in_flight_list(now)))
                }
                ControlRequest::Stop => {
                    control.close(now);
                    stop_at = stop_at.min(now + runtime.settings.tuning.grace + 100 * MILLISECOND);
                }
            }
            dispatch(runtime, control, peers, &mut checks);
        }
        let has_received = !frames.is_empty();
        for frame in frames.drain(..) {
            if control.receive(&frame, now) {
                active_at = now;
            }
        }
        dispatch(runtime, control, peers, &mut checks);
        control.flush(now);
        dispatch(runtime, control, peers, &mut checks);
        if stop_at != NEVER && (now >= stop_at || control.has_said_goodbye(now)) {
            return;
        }

        spin::avoid_pinned_cores();
        let quiet = now - active_at;
        let expects_more = quiet < SPIN || now < control.awake_until;
        if !(expects_more && spin::try_yield() || has_received) {
            let timeout = control.wake_at().min(stop_at).saturating_sub(now);
            runtime.control.sleep(|wakeup| {
                sleeper.sleep(
                    &mut *control.transport,
                    wakeup,
                    timeout,
                    (quiet / 8).min(LONGEST_NAP),
                )
            });
        }
    }
}

fn dispatch(
    runtime: &Arc<Runtime>,
    control: &mut ControlPlane<dyn ControlEndpoints>,
    peers: &dyn PeerObserver,
    checks: &mut TicketChecks,
) {
    for output in control.outputs.drain(..) {
        match output {
            FromControl::ToWorker(worker, event) => runtime.workers.send(worker, event),
            FromControl::Peer(peer, event) => peers.observe(runtime, peer, event),
            FromControl::Connected(promise, id) => promise.keep(Ok(id)),
            FromControl::Found(promise, export) => promise.keep(Ok(export)),
            FromControl::Check(peer, ask, check) => checks.start(peer, ask, check),
            FromControl::Redial(peer, target, patience) => {
                let mailbox = runtime.control.clone();
                let answer = move |dial| {
                    mailbox.send(ControlRequest::ToControl(ToControl::Redialled(peer, dial)))
                };
                let started = runtime.dial(&target, clock::now() + patience, answer.clone());
                started.unwrap_or_else(|error| answer(Err(error)));
            }
            FromControl::Outcome(tell) => tell(),
        }
    }
}
