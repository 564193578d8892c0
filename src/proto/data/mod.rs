//! The data plane: what one worker posts on which NIC, and when a transfer has ended.
//!
//! A *rail* is one of the worker's NICs. A *link* leads to one worker of one peer, over several
//! *routes*, each a pair of NICs. A *class* is a priority, as an index. A *piece* is a contiguous
//! range of a layout. The worker merges neighbouring pieces and splits large ones, and posts each
//! result as one [`Op`](super::io::Op).
//!
//! A direct transfer is admitted here, [`post`] turns it into operations, [`complete`] accounts for
//! them, and [`finish`] ends it. [`health`] finds the routes that fail, and [`rotation`] fences.
//! [`outages`] helps to tell which NIC is at fault. [`arrivals`] tells an owner by immediate data,
//! and [`chunks`] has the other paths.

mod arrivals;
mod chunks;
mod complete;
mod finish;
mod health;
mod links;
mod op_table;
mod outages;
mod post;
mod ring;
mod rotation;
mod route;
mod snapshot;
mod transfer;
mod users;

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;
use slab::Slab;

use self::chunks::Chunks;
use self::finish::Drain;
use self::links::{Link, PeerView};
use self::op_table::OpTable;
use self::outages::RailHealth;
use self::rotation::Phase;
use self::route::{CLASSES, Route};
use self::transfer::{ActiveTransfer, TransferRef};
use self::users::Users;
use super::Tuning;
use super::counters::Counters;
use super::events::{FromWorker, MetricsRow, ToWorker};
use super::io::{Arrival, Capabilities, Completion, Copier, DataTransport};
use super::path_choice::PathPlan;
use super::rights::Rights;
use super::submission::Submission;
use crate::error::err;
use crate::metrics::NicMetrics;
use crate::os::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos, SECOND};
use crate::os::outcome::Promise;
use crate::types::{Epoch, PeerId, RegionId, Report, TransferId, WorkerId};

/// How soon to try again when the transport is busy, or is opening new endpoints.
const TICK: Nanos = MILLISECOND;

/// How often gates are polled while the worker spins, and how many at a time. A gate is a word in
/// memory.
const GATE_PERIOD: Nanos = 2 * MICROSECOND;
const GATE_BUDGET: usize = 256;

/// The longest sleep while a gate or a copy is awaited, since neither can wake us.
const GPU_NAP: Nanos = 100 * MICROSECOND;

/// A worker stays awake after a grant only if it has moved bytes within this time.
const IN_USE: Nanos = 5 * SECOND;

/// The copier and the transport are dropped first, so that no transfer ends while they touch memory.
pub struct DataPlane<T: ?Sized, C> {
    pub copier: C,
    pub transport: Box<T>,
    capabilities: Capabilities,
    /// Events that the worker's thread passes on to the control plane, in order.
    pub outputs: Vec<FromWorker>,
    /// The reports that the thread gives to callers once it has passed those events on.
    pub successes: Vec<(Promise<Report>, Report)>,
    /// Set where time can pass within a turn.
    pub clock: Option<fn() -> Nanos>,
    id: WorkerId,
    rights: Rights,
    tuning: Tuning,
    rail_names: Vec<String>,
    op_tables: Vec<OpTable>,
    /// Which rails opened in this epoch.
    rail_is_open: Vec<bool>,
    /// The newest epoch, and the one in which the endpoints last opened. They differ after a fence
    /// for one peer.
    epoch: Epoch,
    opened: Epoch,
    rotations: u64,
    /// The rotations that changed the keys.
    rekeyings: u64,
    phase: Phase,

    /// The local regions that new transfers may use.
    regions: FxHashMap<RegionId, Users>,
    peers: FxHashMap<PeerId, PeerView>,
    links: Slab<Link>,
    /// The new links that have pairs of NICs left to resolve, and when to begin.
    unresolved: VecDeque<(Nanos, usize)>,
    routes: Slab<Route>,
    /// For each class, the links that have something to post.
    ready: [VecDeque<usize>; CLASSES],

    transfers: Slab<ActiveTransfer>,
    by_id: FxHashMap<TransferId, usize>,
    deadlines: BTreeSet<(Nanos, usize)>,
    /// Transfers that have failed but cannot end yet, by the time at which we stop waiting.
    failing: BTreeSet<(Nanos, usize)>,
    drains: Slab<Drain>,

    gated: VecDeque<TransferRef>,
    gates_at: Nanos,

    chunks: Chunks,

    /// Pieces in flight. Probes are not counted, since one may never come back.
    in_flight: usize,
    /// When bytes last moved.
    used_at: Nanos,
    pub awake_until: Nanos,
    probe_at: Nanos,
    health_check_at: Nanos,
    rails: Vec<RailHealth>,
    /// A rail is being tested, or a route is down that has yet to be reported.
    is_reviewing: bool,
    /// When to rotate again, for a rail that would not open or for new registrations. `reopens`
    /// counts the tries for such a rail.
    reopen_at: Nanos,
    reopens: u32,
    completions: Vec<Completion>,
    arrivals: Vec<Arrival>,

    /// By rail.
    nics: Vec<NicMetrics>,
    counters: Counters,
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    pub fn new(id: WorkerId, transport: Box<T>, copier: C, rights: Rights, tuning: Tuning) -> Self {
        let rail_names = transport.rail_names();
        Self {
            op_tables: (0..rail_names.len())
                .map(|rail| OpTable::new(transport.depth(rail)))
                .collect(),
            rail_is_open: vec![false; rail_names.len()],
            nics: rail_names.iter().map(|name| snapshot::nic_counters(name)).collect(),
            counters: Counters::default(),
            rails: rail_names.iter().map(|_| RailHealth::default()).collect(),
            is_reviewing: false,
            rail_names,
            capabilities: transport.capabilities(),
            transport,
            copier,
            outputs: Vec::new(),
            successes: Vec::new(),
            clock: None,
            id,
            rights,
            arrivals: Vec::new(),
            tuning,
            epoch: 0,
            opened: 0,
            rotations: 0,
            rekeyings: 0,
            phase: Phase::Closed,
            regions: FxHashMap::default(),
            peers: FxHashMap::default(),
            links: Slab::new(),
            unresolved: VecDeque::new(),
            routes: Slab::new(),
            ready: Default::default(),
            transfers: Slab::new(),
            by_id: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            failing: BTreeSet::new(),
            drains: Slab::new(),
            gated: VecDeque::new(),
            gates_at: 0,
            chunks: Chunks::new(),
            in_flight: 0,
            used_at: 0,
            awake_until: 0,
            probe_at: NEVER,
            health_check_at: NEVER,
            reopen_at: NEVER,
            reopens: 0,
            completions: Vec::with_capacity(256),
        }
    }

    pub fn handle(&mut self, event: ToWorker, now: Nanos) {
        match event {
            ToWorker::Start(submission) => self.admit(submission, now),
            ToWorker::Abort(id, error) => {
                if let Some(&index) = self.by_id.get(&id) {
                    self.fail(index, error, now);
                }
            }
            ToWorker::Adopt(region, done) => {
                self.regions.insert(region, Users::default());
                self.outputs.push(FromWorker::Keys(
                    region,
                    self.transport.keys(region),
                    Some(done),
                ));
            }
            ToWorker::Release(region, done) => self.release_region(region, done, now),
            ToWorker::Fence(peer, epoch) => self.fence(peer, epoch, now),
            ToWorker::FenceDelayed(peer, worker, epoch) => {
                self.on_fence_delayed(peer, worker, epoch)
            }
            ToWorker::Join(peer, name, public_address, row) => {
                self.copier.join(peer, &public_address);
                self.join(peer, name, public_address, row, now);
            }
            ToWorker::Suspend(peer, error) => self.suspend(peer, error, now),
            ToWorker::Endpoints(peer, worker, endpoints) => {
                self.on_endpoints(peer, worker, endpoints, now)
            }
            ToWorker::Closed(peer, worker, epoch) => self.on_closed(peer, worker, epoch, now),
            ToWorker::Keys(peer, export, worker, keys) => {
                if let Some(view) = self.peers.get_mut(&peer) {
                    view.keys.insert((export, worker), keys);
                }
            }
            ToWorker::Stop(peer, scope, error) => self.stop(peer, scope, &error, now),
            ToWorker::AwaitTransfers(peer) => self.await_transfers(peer, now),
            ToWorker::TestRail(rail, trouble) => self.test_rail(rail.into(), trouble, now),
            ToWorker::ExpectTransfer if now < self.used_at + IN_USE => {
                self.awake_until = now + self.tuning.ticket_spin;
                self.copier.expect_gpu_copy();
            }
            ToWorker::ExpectTransfer => {}
            ToWorker::Arrived(id) => self.on_arrived(id, now),
            ToWorker::ReadArrivals(_tags) => self.reap_all(now),
            ToWorker::Ring(kind, ring) => self.chunks.add_ring(kind, ring),
            ToWorker::Chunks(peer, worker, message) => {
                self.on_chunk_message((peer, worker), message, now)
            }
            ToWorker::CancelCopy(id) => self.cancel_copy(id),
            ToWorker::VoidChunks => self.void_chunks(now),
            ToWorker::Unshare(peer, share) => self.copier.forget(peer, Some(share)),
        }
    }

    /// One turn of the loop, each phase within a budget. Returns whether any bytes made progress.
    pub fn turn(&mut self, now: Nanos) -> bool {
        // With nothing in flight, reaping would only delay a new transfer's first post.
        let posts_first = self.in_flight == 0 && self.ready.iter().any(|it| !it.is_empty());
        let mut reaped = !posts_first && self.reap(now) == Some(true);
        if now >= self.timer_at() {
            self.run_timers(now);
        }
        let released = !self.gated.is_empty() && now >= self.gates_at && self.poll_gates(now);
        let chunked = self.advance_chunks(now);
        if self.transport.needs_rotation() {
            self.start_rotation(now);
        }
        let rotated = self.phase != Phase::Open && self.advance_rotation(now);
        let posted = self.phase.is_posting() && self.post(now);
        reaped |= posts_first && self.reap(now) == Some(true);
        if reaped || chunked {
            self.used_at = now;
        }
        rotated || reaped || released || chunked || posted || self.has_chunk_work()
    }

    /// The latest time for the next turn, if no completion or event comes first.
    pub fn wake_at(&self, now: Nanos) -> Nanos {
        let is_waiting = self.phase != Phase::Open || self.ready.iter().any(|r| !r.is_empty());
        let awaits_gpu = self.chunks.is_copying() || !self.gated.is_empty();
        let nap = if awaits_gpu {
            GPU_NAP
        } else if is_waiting {
            TICK
        } else {
            NEVER
        };
        self.timer_at().min(now.saturating_add(nap))
    }

    /// Whether a completion is expected soon enough to be worth spinning for.
    pub fn is_busy(&self) -> bool {
        self.in_flight + self.chunks.work() + self.gated.len() > 0
    }

    /// Whether any completion may come, a probe's included.
    pub fn expects_completions(&self) -> bool {
        self.op_tables.iter().any(|op_table| op_table.room() < op_table.depth())
    }

    fn timer_at(&self) -> Nanos {
        let first = |set: &BTreeSet<(Nanos, usize)>| set.first().map_or(NEVER, |entry| entry.0);
        let maintenance = self.probe_at.min(self.health_check_at).min(self.reopen_at);
        let maintenance = maintenance.min(self.chunks.wake_at(&self.tuning));
        let maintenance = maintenance.min(self.unresolved.front().map_or(NEVER, |it| it.0));
        first(&self.deadlines).min(first(&self.failing)).min(maintenance)
    }

    fn run_timers(&mut self, now: Nanos) {
        self.expire(now);
        self.run_chunk_timers(now);
        self.resolve_spare_pair(now);
        if now >= self.probe_at {
            self.probe(now);
        }
        if now >= self.health_check_at {
            self.check_health(now);
        }
        if now >= self.reopen_at {
            self.reopen(now);
        }
    }

    fn admit(&mut self, mut submission: Submission, now: Nanos) {
        let refusal = match self.peers.get(&submission.peer) {
            // A region that is being released waits only for its older transfers, so it must get no
            // new one.
            _ if !submission.parts.iter().all(|part| self.regions.contains_key(&part.local)) => {
                Some(err!(StaleRegion, "the local region has been closed"))
            }
            Some(view) => view.failure.clone(),
            None => Some(err!(PeerLost, "the peer is gone")),
        };
        if let Some(error) = refusal {
            let row =
                self.peers.get(&submission.peer).map_or_else(MetricsRow::default, |view| view.row);
            return self.report(submission, row, 0, Err(error));
        }
        let link = self.link(submission.peer, submission.remote_worker);
        if submission.fallback.is_some()
            && submission.source_ids().any(|it| self.links[link].unreachable_sources.contains(&it))
        {
            submission.plan = submission.fallback.take().unwrap_or(submission.plan);
        }
        submission.plan = self.avoid_busy_gpus(link, submission.plan, now);
        self.activate(ActiveTransfer::new(submission, link), now);
    }

    fn activate(&mut self, transfer: ActiveTransfer, now: Nanos) {
        let Submission { id, deadline, .. } = transfer.submission;
        let is_gated = transfer.submission.gate.is_some();
        let index = self.transfers.insert(transfer);
        match is_gated {
            true => self.gated.push_back(TransferRef(index, id)),
            false => self.plan_arrival(index, true, now),
        }
        self.add_user(TransferRef(index, id));
        self.by_id.insert(id, index);
        self.deadlines.insert((deadline, index));
        self.enqueue(index);
        self.schedule_health_check(now);
        self.try_finish(index, now);
    }

    /// Lists a transfer under its link and under each of its regions.
    fn add_user(&mut self, user: TransferRef) {
        let (transfers, transfer) = (&self.transfers, &self.transfers[user.0]);
        self.links[transfer.link].users.add(user, transfers);
        let view = self.peers.get_mut(&transfer.submission.peer).expect("the peer has joined");
        for part in &transfer.submission.parts {
            self.regions.entry(part.local).and_modify(|users| users.add(user, transfers));
            view.users.entry(part.remote).or_default().add(user, transfers);
        }
    }

    fn enqueue(&mut self, index: usize) {
        let transfer = &mut self.transfers[index];
        if std::mem::replace(&mut transfer.is_queued, true) {
            return;
        }
        if transfer.submission.plan != PathPlan::Direct {
            return self.enqueue_for_cutting(index);
        }
        let link = transfer.link;
        self.links[link].queues[transfer.class()].add(index, &transfer.submission);
        self.mark_ready(link);
    }

    /// Asks a few of the gates, in turn, whether more of their transfers may go.
    fn poll_gates(&mut self, now: Nanos) -> bool {
        let mut any = false;
        self.gates_at = now + GATE_PERIOD;
        for _ in 0..self.gated.len().min(GATE_BUDGET) {
            let Some(TransferRef(index, id)) = self.gated.pop_front() else { break };
            let Some(transfer) = self.transfers.get_mut(index).filter(|it| it.submission.id == id)
            else {
                continue;
            };
            match transfer
                .submission
                .gate
                .as_mut()
                .map_or(Ok(usize::MAX), |gate| gate.open_layers())
            {
                Ok(layers) => {
                    if layers > transfer.position.open_layers {
                        let before = std::mem::replace(&mut transfer.position.open_layers, layers);
                        if layers == usize::MAX {
                            self.plan_arrival(index, before == 0, now);
                        }
                        any = true;
                        self.enqueue(index);
                    }
                    self.gated.extend((layers != usize::MAX).then_some(TransferRef(index, id)));
                }
                Err(error) => self.fail(index, error, now),
            }
        }
        any
    }

    /// Puts a link on the ready list of each class for which it has work.
    fn mark_ready(&mut self, index: usize) {
        let link = &mut self.links[index];
        for class in 0..CLASSES {
            if !link.is_ready[class] && !link.queues[class].is_empty() {
                link.is_ready[class] = true;
                self.ready[class].push_back(index);
            }
        }
    }

    /// What is still held, for tests to show that everything comes back.
    #[cfg(test)]
    pub fn resources_held(&self) -> [usize; 5] {
        let timers = self.deadlines.len() + self.failing.len();
        let transfers = self.transfers.len() + self.by_id.len() + timers + self.drains.len();
        let routes = self.routes.iter().filter(|(_, route)| route.link.is_some()).count();
        let work = self.in_flight + self.chunks.work() + self.gated.len() + self.slots_in_use();
        [transfers, work, self.peers.len(), self.links.len(), routes]
    }
}
