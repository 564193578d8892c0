//! What a worker knows of its peers, and which routes lead to each.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::DataPlane;
use super::chunks::LinkChunks;
use super::outages::LinkOutages;
use super::route::{CLASSES, Route};
use super::transfer::Queue;
use super::users::Users;
use crate::error::Error;
use crate::limits::WORKERS;
use crate::os::clock::{MILLISECOND, NEVER, Nanos};
use crate::proto::events::{MetricsRow, RemoteKeys};
use crate::proto::io::{Copier, DataTransport, Dest};
use crate::proto::wire::{Endpoints, PublicAddress};
use crate::types::{Direction, Epoch, ExportId, PeerId, WorkerId};

/// Resolving a NIC's address is a firmware command. A new link resolves the pairs of NICs that it
/// does not use only after this time, so that its first transfer does not wait for them. A peer tries
/// those pairs much later, when all the usual ones have failed again and again.
const SPARE_PAIRS_DELAY: Nanos = 20 * MILLISECOND;

pub struct PeerView {
    pub name: Arc<str>,
    pub public_address: Arc<PublicAddress>,
    pub row: MetricsRow,
    /// While this is set, the peer's transfers fail with it.
    pub failure: Option<Error>,
    pub keys: FxHashMap<(ExportId, WorkerId), RemoteKeys>,
    /// The transfers that use each of the peer's regions.
    pub users: FxHashMap<ExportId, Users>,
    /// The epoch that began when this peer alone was last fenced.
    pub epoch: Epoch,
    links: FxHashMap<WorkerId, usize>,
}

impl PeerView {
    pub fn forget_export(&mut self, export: ExportId) -> Users {
        for worker in 0..WORKERS as WorkerId {
            self.keys.remove(&(export, worker));
        }
        self.users.remove(&export).unwrap_or_default()
    }
}

pub struct Link {
    pub peer: PeerId,
    pub row: MetricsRow,
    pub worker: WorkerId,
    pub endpoints: Endpoints,
    /// The newest epoch that the peer has closed.
    pub closed: Epoch,
    /// The newest epoch that we have asked it to close.
    pub fence_requested: Epoch,
    /// The newest epoch that it has promised to close later. Failed writes wait for that.
    pub fence_delayed: Epoch,
    /// Each of our rails resolves every rail of the peer's worker, because EFA refuses RDMA from an
    /// address that it does not know.
    dests: Vec<(usize, Dest)>,
    /// The pairs of a local and a remote rail that are not in `dests` yet.
    unresolved: Vec<(usize, usize)>,
    pub routes: Vec<usize>,
    pub next_route: usize,
    /// Local rail `i` is paired with remote rail `i + shift`.
    pub shift: usize,
    /// None of those pairs worked, so the link has a route for every pair, to probe them all.
    pub is_searching: bool,
    pub users: Users,
    /// Since when no route has been up. New endpoints do not reset it, because a peer whose NICs are
    /// dead may rotate again and again.
    pub down_since: Nanos,
    /// When the present try began: when the last of its routes was first probed.
    pub tried_at: Nanos,
    /// For each local rail, how often it has failed lately, and when last.
    pub rail_failures: Vec<(u32, Nanos)>,
    pub outages: LinkOutages,
    pub queues: [Queue; CLASSES],
    pub is_ready: [bool; CLASSES],
    pub chunks: LinkChunks,
    /// When the peer was last told that a transfer is under way.
    pub announced_at: Nanos,
    /// The sources for which the local path has been tried and has failed.
    pub unreachable_sources: FxHashSet<(Direction, u64)>,
}

impl Link {
    pub fn is_open(&self) -> bool {
        self.endpoints.epoch > self.closed.max(self.fence_requested)
    }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    pub(super) fn join(
        &mut self,
        peer: PeerId,
        name: Arc<str>,
        public_address: Arc<PublicAddress>,
        row: MetricsRow,
        now: Nanos,
    ) {
        let (keys, users, links) = Default::default();
        let new =
            PeerView { name, public_address, row, failure: None, keys, users, epoch: 0, links };
        let Some(view) = self.peers.get_mut(&peer) else {
            self.peers.insert(peer, new);
            return self.renew_peer(peer, now);
        };
        view.failure = None;
        for link in view.links.values().copied().collect::<Vec<_>>() {
            self.links[link].down_since = NEVER;
            self.probe_afresh(link, now);
        }
    }

    pub(super) fn transfers_with(&self, peer: PeerId) -> Vec<usize> {
        let links = self.peers.get(&peer).into_iter().flat_map(|view| view.links.values());
        links.flat_map(|&link| self.links[link].users.live(&self.transfers)).collect()
    }

    /// Makes the peer's new transfers fail, and stops waiting for any fence that it has promised.
    /// Returns its transfers.
    pub(super) fn give_up_on(&mut self, peer: PeerId, error: &Error, now: Nanos) -> Vec<usize> {
        let Some(view) = self.peers.get_mut(&peer) else { return Vec::new() };
        view.failure = Some(error.clone());
        let links: Vec<usize> = view.links.values().copied().collect();
        for link in links {
            self.links[link].fence_delayed = 0;
            self.abandon_rings(link, now);
        }
        self.transfers_with(peer)
    }

    pub(super) fn suspend(&mut self, peer: PeerId, error: Error, now: Nanos) {
        let transfers = self.give_up_on(peer, &error, now);
        self.fail_all(transfers, &error, now);
    }

    pub(super) fn on_fence_delayed(&mut self, peer: PeerId, worker: WorkerId, epoch: Epoch) {
        let view = self.peers.get(&peer).filter(|view| view.failure.is_none());
        if let Some(&link) = view.and_then(|view| view.links.get(&worker)) {
            self.links[link].fence_delayed = epoch;
        }
    }

    /// Forgets a peer that has no transfer left.
    pub(super) fn forget(&mut self, peer: PeerId, now: Nanos) {
        self.copier.forget(peer, None);
        let links = self.peers.remove(&peer).map(|view| view.links).unwrap_or_default();
        for index in links.into_values() {
            self.retire_routes(index);
            for (rail, dest) in self.links.remove(index).dests {
                self.transport.release(rail, dest);
            }
            self.ready.iter_mut().for_each(|ready| ready.retain(|&listed| listed != index));
            self.chunks.forget_link(index);
        }
        self.renew_peer(peer, now);
    }

    pub(super) fn known_link(&self, (peer, worker): (PeerId, WorkerId)) -> Option<usize> {
        self.peers.get(&peer)?.links.get(&worker).copied()
    }

    /// Finds or makes the link to one worker of a peer that has joined. A link whose remote
    /// endpoints are not known yet is closed, and queues its transfers.
    pub(super) fn link(&mut self, peer: PeerId, worker: WorkerId) -> usize {
        let view = self.peers.get_mut(&peer).expect("the peer has joined");
        *view.links.entry(worker).or_insert_with(|| {
            self.links.insert(Link {
                peer,
                row: view.row,
                worker,
                endpoints: Endpoints { epoch: 0, rails: Vec::new() },
                closed: 0,
                fence_requested: 0,
                fence_delayed: 0,
                dests: Vec::new(),
                unresolved: Vec::new(),
                routes: Vec::new(),
                next_route: 0,
                shift: 0,
                is_searching: false,
                users: Users::default(),
                down_since: NEVER,
                tried_at: 0,
                rail_failures: vec![(0, 0); self.op_tables.len()],
                outages: LinkOutages::default(),
                queues: Default::default(),
                is_ready: [false; CLASSES],
                chunks: LinkChunks::default(),
                announced_at: 0,
                unreachable_sources: FxHashSet::default(),
            })
        })
    }

    pub(super) fn on_closed(&mut self, peer: PeerId, worker: WorkerId, epoch: Epoch, now: Nanos) {
        if !self.peers.contains_key(&peer) {
            return;
        }
        let index = self.link(peer, worker);
        self.links[index].closed = self.links[index].closed.max(epoch);
        let link = &self.links[index];
        if link.endpoints.epoch <= link.closed {
            link.dests.iter().for_each(|&(rail, dest)| self.transport.abandon(rail, dest));
        }
        for transfer in self.links[index].users.live(&self.transfers) {
            self.try_finish(transfer, now);
        }
    }

    pub(super) fn on_endpoints(
        &mut self,
        peer: PeerId,
        worker: WorkerId,
        endpoints: Endpoints,
        now: Nanos,
    ) {
        if !self.peers.contains_key(&peer) {
            return;
        }
        let index = self.link(peer, worker);
        let (link, ours) = (&mut self.links[index], self.op_tables.len());
        let (old, theirs) = (std::mem::take(&mut link.dests), endpoints.rails.len());
        (link.endpoints, link.is_searching) = (endpoints, false);
        // The pairs that both sides begin with come last, and so are resolved first.
        let is_usual =
            |&(our, their): &(usize, usize)| our % theirs == their || their % ours == our;
        link.unresolved = (0..ours * theirs).map(|pair| (pair % ours, pair / ours)).collect();
        link.unresolved.sort_by_key(is_usual);
        if old.is_empty() && link.shift == 0 {
            self.resolve_pairs(index, ours.max(theirs));
            self.unresolved.push_back((now + SPARE_PAIRS_DELAY, index));
        } else {
            self.resolve_pairs(index, usize::MAX);
        }
        self.build_routes(index, now);
        // The old destinations are released last, so that the NIC keeps its address handles for the
        // peer's NICs.
        old.into_iter().for_each(|(rail, dest)| self.transport.release(rail, dest));
        self.touch(index);
    }

    fn resolve_pairs(&mut self, index: usize, most: usize) {
        let Link { peer, endpoints, dests, unresolved, .. } = &mut self.links[index];
        for (ours, theirs) in std::iter::from_fn(|| unresolved.pop()).take(most) {
            let remote = endpoints.rails[theirs].as_ref();
            let dest = remote.and_then(|it| self.transport.resolve(ours, *peer, &it.endpoint));
            dests.extend(dest.map(|dest| (ours, dest)));
        }
    }

    /// Resolves one more pair of a new link, so that a turn waits for one command of a NIC at most.
    pub(super) fn resolve_spare_pair(&mut self, now: Nanos) {
        let Some(&(_, index)) = self.unresolved.front().filter(|it| now >= it.0) else { return };
        match self.links.get(index).is_some_and(|link| !link.unresolved.is_empty()) {
            true => self.resolve_pairs(index, 1),
            false => _ = self.unresolved.pop_front(),
        }
    }

    /// Replaces a link's routes. The side with fewer rails uses some of them twice.
    pub(super) fn build_routes(&mut self, index: usize, now: Nanos) {
        self.retire_routes(index);
        if self.links[index].is_searching {
            self.resolve_pairs(index, usize::MAX);
        }
        let link = &mut self.links[index];
        link.tried_at = now;
        let (ours, theirs) = (self.op_tables.len(), link.endpoints.rails.len());
        for pair in 0..if link.is_searching { ours * theirs } else { ours.max(theirs) } {
            let remote_rail = if link.is_searching { pair / ours } else { pair + link.shift };
            let rails = (pair % ours, remote_rail % theirs);
            let Some(remote) = &link.endpoints.rails[rails.1] else { continue };
            let Some(dest) = self.transport.resolve(rails.0, link.peer, &remote.endpoint) else {
                continue;
            };
            let (epoch, target) = (link.endpoints.epoch, (dest, remote.key_mask));
            let route = Route::new(index, epoch, rails, target, self.tuning.window_bytes);
            link.routes.push(self.routes.insert(route));
        }
        self.probe_at = now;
        self.report_reachability(index);
    }

    fn retire_routes(&mut self, index: usize) {
        for route in std::mem::take(&mut self.links[index].routes) {
            self.routes[route].link = None;
            self.free_route_if_idle(route);
        }
    }

    /// Frees a route that has been replaced, once nothing is in flight on it.
    pub(super) fn free_route_if_idle(&mut self, index: usize) {
        if self.routes.get(index).is_some_and(|it| it.link.is_none() && it.in_flight == 0) {
            let route = self.routes.remove(index);
            self.transport.release(route.rail, route.dest);
        }
    }
}
