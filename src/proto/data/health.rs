//! Finds routes that have stopped working, and tries them until they work again.

use std::collections::{BTreeMap, BTreeSet};

use super::op_table::{OpOwner, OpTable};
use super::rotation::Phase;
use super::route::{Health, Route};
use super::{DataPlane, TICK};
use crate::error::err;
use crate::limits::RAILS;
use crate::os::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos, SECOND, backoff};
use crate::proto::events::{FromWorker, Reachability};
use crate::proto::incidents::Incident;
use crate::proto::io::{Batch, Copier, DataTransport, Fault, Op, PostError};
use crate::types::{Direction, Path};

/// A probe often fails at first only because the peer has yet to learn our address.
const FIRST_RETRY: Nanos = 250 * MICROSECOND;
const SLOWEST_RETRY: Nanos = SECOND;

/// A link's try ends after the NIC timeout, or when each of its routes has failed this many probes.
const PROBES_PER_TRY: u32 = 12;

/// A rail that fails again within this time is left unused for a while, and for longer after each
/// failure.
const PROBATION: Nanos = 10 * SECOND;
const FIRST_REST: Nanos = 50 * MILLISECOND;

const HEALTH_CHECK_PERIOD: Nanos = 50 * MILLISECOND;

/// A pass over the routes is followed by this much rest for each route, which bounds its share of
/// the worker's time however many peers are sick.
const PROBE_REST: Nanos = 200;

/// The lowest rate at which a byte stream counts as slow, and not as dead.
const SLOWEST_BYTES_PER_SECOND: u64 = 16 << 10;

/// The rail's scratch memory has at least this many bytes.
const PROBE_BYTES: u32 = 8;

/// An unanswered probe holds its place in the queue until a rotation. This many on one rail cause a
/// rotation.
fn most_stuck_probes(op_table: &OpTable) -> usize {
    (op_table.depth() / 2).min(256)
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Takes a route out of service. Returns false if the route has been replaced, or failed only
    /// because the peer has closed its epoch.
    pub(super) fn mark_down(&mut self, index: usize, fault: Option<Fault>, now: Nanos) -> bool {
        let route = &mut self.routes[index];
        route.health = Health::Down { probe_at: now, probes: 0, fault };
        route.busy_since = NEVER;
        let Some(link) = route.link.filter(|&link| route.epoch > self.links[link].closed) else {
            return false;
        };
        if !fault.is_some_and(Fault::is_endpoint_gone) {
            let (count, last) = &mut self.links[link].rail_failures[route.rail];
            (*count, *last) = (if now < *last + PROBATION { *count + 1 } else { 1 }, now);
            self.nics[route.rail].failovers += 1;
            self.counters.peer(self.links[link].row).failovers += 1;
            self.route_failed(link, index, now);
        }
        self.probe_at = now;
        let peer = &self.peers[&self.links[link].peer].name;
        tracing::debug!("lost a route to {peer}: {}", self.describe(index));
        self.report_reachability(link);
        true
    }

    /// Sends a small write, which harms nothing if it lands late, over each route that is down.
    pub(super) fn probe(&mut self, now: Nanos) {
        self.probe_at = NEVER;
        if !self.phase.is_posting() {
            return;
        }
        let is_down = |(_, route): &(usize, &Route)| route.health != Health::Up;
        let down: Vec<usize> = self.routes.iter().filter(is_down).map(|(index, _)| index).collect();
        for index in down {
            let route = &self.routes[index];
            let (Some(link), Health::Down { probe_at, .. }) = (route.link, route.health) else {
                continue;
            };
            let link = &self.links[link];
            if !link.is_open() || self.peers[&link.peer].failure.is_some() {
                continue;
            }
            let rest_until = |&(count, last): &(u32, Nanos)| match count {
                0 | 1 => 0,
                _ => last + backoff(FIRST_REST, count - 2, PROBATION / 2),
            };
            // A rail is left to rest only while another one is up or will be back sooner. So a lone
            // rail never rests.
            let rested_at = rest_until(&link.rail_failures[route.rail]);
            let is_best = link.is_searching
                || link.routes.iter().all(|&it| {
                    let other = &self.routes[it];
                    other.health != Health::Up
                        && rest_until(&link.rail_failures[other.rail]) >= rested_at
                });
            let due = if is_best { probe_at } else { probe_at.max(rested_at) };
            let next = if now >= due { self.send_probe(index, now) } else { due };
            self.probe_at = self.probe_at.min(next);
        }
        self.probe_at = self.probe_at.max(now + PROBE_REST * self.routes.len() as Nanos);
    }

    /// Returns when to probe again.
    fn send_probe(&mut self, index: usize, now: Nanos) -> Nanos {
        let route = &self.routes[index];
        let (Some(link), Health::Down { probes, mut fault, .. }) = (route.link, route.health)
        else {
            return NEVER;
        };
        if probes == 0 {
            self.links[link].tried_at = now;
        }
        // Probes of sick peers must leave room for the transfers of healthy ones. A full queue says
        // nothing about this route, so the probe only waits.
        let op_table = &self.op_tables[route.rail];
        let is_repeat = route.in_flight > 0
            || now.saturating_sub(self.links[link].down_since) >= self.tuning.nic_timeout;
        if op_table.room() <= if route.in_flight == 0 { 0 } else { op_table.depth() / 4 }
            || is_repeat && self.rails[route.rail].probes >= op_table.depth() / 2
        {
            self.schedule_health_check(now);
            return now + TICK;
        }
        let mut wait = backoff(FIRST_RETRY, probes, SLOWEST_RETRY);
        if let Some(remote) = &self.links[link].endpoints.rails[route.remote_rail]
            && self.rail_is_open[route.rail]
        {
            let swallowed = route.in_flight as u32;
            match self.post_probe(index, (remote.scratch_base, remote.scratch_key), now) {
                // Each probe that a silent NIC swallows keeps a place in the queue, so the probes
                // get rarer.
                Ok(()) => {
                    wait = backoff(self.tuning.nic_timeout, swallowed, 8 * self.tuning.nic_timeout)
                }
                Err(PostError::Failed(cause)) => fault = Some(cause),
                Err(_) => {}
            }
        }
        self.routes[index].health =
            Health::Down { probe_at: now + wait, probes: probes + 1, fault };
        self.schedule_health_check(now);
        now + wait
    }

    /// Writes to the remote rail's scratch memory. The rail's queue must have room.
    pub(super) fn post_probe(
        &mut self,
        index: usize,
        (remote_base, remote_key): (u64, u64),
        now: Nanos,
    ) -> Result<(), PostError> {
        let route = &mut self.routes[index];
        let op_table = &mut self.op_tables[route.rail];
        let owner = OpOwner { transfer: None, route: index as u32, posted_at: now };
        let mut op = Op { len: PROBE_BYTES, ..Op::default() };
        op_table.insert(owner, 0, std::slice::from_mut(&mut op));
        let posted = self.transport.post(&Batch {
            rail: route.rail,
            dest: route.dest,
            direction: Direction::Write,
            region: None,
            remote_base,
            remote_key,
            ops: &[op],
            immediates: &[],
        });
        match posted {
            Ok(()) => {
                route.in_flight += 1;
                self.rails[route.rail].probes += 1;
            }
            Err(_) => _ = op_table.remove(op.slot),
        }
        posted.map_err(|(_, error)| error)
    }

    pub(super) fn probe_ended(&mut self, index: usize, end: Result<(), Option<Fault>>, now: Nanos) {
        let route = &mut self.routes[index];
        route.in_flight -= 1;
        self.rails[route.rail].probes -= 1;
        if end.is_ok() {
            self.rails[route.rail].answered_at = now;
        }
        let (Some(link), Health::Down { probes, fault, .. }) = (route.link, route.health) else {
            return self.free_route_if_idle(index);
        };
        match end {
            Ok(()) if self.links[link].is_searching => {
                let found = &mut self.links[link];
                let theirs = found.endpoints.rails.len();
                found.shift = (route.remote_rail + theirs - route.rail % theirs) % theirs;
                (found.is_searching, found.down_since) = (false, NEVER);
                return self.build_routes(link, now);
            }
            Ok(()) => {
                (route.health, route.progress_at) = (Health::Up, now);
                self.links[link].down_since = NEVER;
                self.route_works(link, index);
                self.mark_ready(link);
            }
            Err(cause) => {
                let probe_at = now + backoff(FIRST_RETRY, probes, SLOWEST_RETRY);
                route.health = Health::Down { probe_at, probes, fault: cause.or(fault) };
                self.probe_at = self.probe_at.min(probe_at);
                if cause.or(fault) == fault || self.links[link].is_searching {
                    return;
                }
            }
        }
        self.report_reachability(link);
    }

    pub(super) fn schedule_health_check(&mut self, now: Nanos) {
        self.health_check_at =
            self.health_check_at.min(now + HEALTH_CHECK_PERIOD.min(self.tuning.nic_timeout / 4));
    }

    /// How long a route may leave an operation unanswered.
    ///
    /// On a byte stream, an operation waits for all the bytes before it, and no completion
    /// shows that those are moving. Such a connection also resends by itself until it breaks.
    fn timeout_of(&self, route: &Route) -> Nanos {
        let is_open = route.link.is_some_and(|link| route.epoch > self.links[link].closed);
        if !self.capabilities.is_byte_stream || route.total_load() == 0 || !is_open {
            return self.tuning.nic_timeout;
        }
        self.tuning.peer_timeout + route.total_load() as u64 * (SECOND / SLOWEST_BYTES_PER_SECOND)
    }

    /// Looks for failures that no completion reports.
    pub(super) fn check_health(&mut self, now: Nanos) {
        // If this worker has stood still, its links only seem to have been down for that long.
        let lateness = now - std::mem::replace(&mut self.health_check_at, NEVER);
        for (_, link) in &mut self.links {
            link.down_since = link.down_since.saturating_add(lateness);
        }
        // Probes stay in a queue even when their peer has been forgotten.
        let mut rails = self.rails.iter().zip(&self.op_tables);
        let may_clog = rails.any(|(rail, op_table)| rail.probes >= most_stuck_probes(op_table));
        if !self.transfers.is_empty() || self.is_reviewing || may_clog {
            self.schedule_health_check(now);
        }
        if !self.phase.is_posting() {
            return;
        }
        let is_stuck = |op: &&OpOwner| {
            let route = &self.routes[op.route as usize];
            let timeout = self.timeout_of(route);
            // It is only slow if the route still delivers, and nothing much younger has overtaken it.
            let is_overtaken = route.youngest_done >= op.posted_at + timeout / 2;
            now >= op.posted_at + timeout && (is_overtaken || now >= route.progress_at + timeout)
        };
        // For each peer, the rails that have its operations.
        let (mut stuck_peers, mut is_clogged) = (BTreeMap::<_, BTreeSet<usize>>::new(), false);
        for (rail, op_table) in self.op_tables.iter().enumerate() {
            let mut probes = 0;
            for op in op_table.owners().filter(is_stuck) {
                match op.transfer.map(|index| self.transfers[index as usize].submission.peer) {
                    Some(peer) => _ = stuck_peers.entry(peer).or_default().insert(rail),
                    None => probes += 1,
                }
            }
            // Enough sick peers can fill a queue with one operation each, long before the timeout.
            let is_old = |op: &OpOwner| now >= op.posted_at + self.tuning.nic_timeout / 4;
            is_clogged |= probes >= most_stuck_probes(op_table)
                || (op_table.room() == 0 && op_table.owners().all(is_old));
        }
        if self.phase == Phase::Open {
            for (peer, rails) in stuck_peers {
                let (name, rails) = (&self.peers[&peer].name, rails.len());
                let text = format!(
                    "operations with {name} on {rails} of our NICs got no answer; rotating the endpoints"
                );
                self.outputs.push(FromWorker::Incident(Some(peer), Incident::Unanswered, text));
                self.fence(peer, self.epoch, now);
            }
            if is_clogged {
                let text = "a NIC's queue is full of unanswered operations; rotating the endpoints";
                self.outputs.push(FromWorker::Incident(None, Incident::Unanswered, text.into()));
                self.start_rotation(now);
            }
        }

        let refuses =
            |(_, it): &(usize, &Route)| now.saturating_sub(it.busy_since) > self.timeout_of(it);
        let refusing: Vec<usize> = self.routes.iter().filter(refuses).map(|it| it.0).collect();
        for route in refusing {
            self.mark_down(route, None, now);
        }
        self.is_reviewing = self.advance_tests(now);
        for link in self.links.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.check_link(link, now);
            self.is_reviewing |= self.review_link(link, now);
        }
        if self.is_reviewing {
            self.schedule_health_check(now);
        }
    }

    /// While none of a link's routes is up, it makes one *try* after another. A transfer fails as
    /// `NicDown` only at the end of a try that began after its submission.
    fn check_link(&mut self, index: usize, now: Nanos) {
        let Some(link) = self.links.get_mut(index) else { return };
        let mut routes = link.routes.iter().map(|&route| &self.routes[route]);
        let view = &self.peers[&link.peer];
        if view.failure.is_some() || routes.clone().any(|it| it.health == Health::Up) {
            link.down_since = NEVER;
            return;
        }
        if !link.is_open() {
            return;
        }
        link.down_since = link.down_since.min(now);
        let is_hopeless = |it: &Route| matches!(it.health, Health::Down { probes, .. } if probes >= PROBES_PER_TRY);
        let ends_at = link.tried_at.max(link.down_since) + self.tuning.nic_timeout;
        if now < ends_at && !routes.all(is_hopeless) {
            return;
        }
        let has_other_pairs = self.op_tables.len().min(link.endpoints.rails.len()) > 1;
        let mut waiting = link.users.live(&self.transfers);
        waiting.retain(|&it| self.transfers[it].submission.plan.path() != Path::Local);
        let (is_needed, mut has_later) = (!waiting.is_empty(), false);
        // This is later than the peer timeout, so that a dead peer is not mistaken for dead NICs.
        if now >= link.down_since + self.tuning.peer_timeout + self.tuning.nic_timeout {
            // The NICs may have recovered since the try began, so later transfers get another.
            let count = waiting.len();
            waiting.retain(|&it| self.transfers[it].submission.submitted_at <= link.tried_at);
            has_later = waiting.len() < count;
            let name = view.name.clone();
            let failure = self.reach(index).broken.join("; ");
            let error = err!(NicDown, "{name} answers, but no NIC reaches it: {failure}");
            self.fail_all(waiting, &error, now);
        }
        let Some(link) = self.links.get_mut(index) else { return };
        // A link has no routes if the NIC would not resolve the peer's endpoints, which may pass.
        if link.routes.is_empty() {
            self.build_routes(index, now);
        } else if has_other_pairs {
            // Searches alternate with the usual pairs. New routes are probed promptly, so the link
            // comes back soon after its NICs do.
            link.is_searching = !link.is_searching || has_later;
            self.build_routes(index, now);
        } else if is_needed {
            self.probe_afresh(index, now);
        }
    }

    /// Begins a try with the present routes, so that a slow answer to an earlier probe still counts.
    pub(super) fn probe_afresh(&mut self, link: usize, now: Nanos) {
        self.links[link].tried_at = now;
        for &route in &self.links[link].routes {
            if let Health::Down { probe_at, probes, .. } = &mut self.routes[route].health {
                (*probe_at, *probes, self.probe_at) = (now, 0, now);
            }
        }
    }

    pub(super) fn describe(&self, index: usize) -> String {
        let route = &self.routes[index];
        let pair = format!("{} to its NIC {}", self.rail_names[route.rail], route.remote_rail);
        match route.health {
            Health::Down { fault: Some(fault), .. } => format!("{pair}: {fault}"),
            _ => format!("{pair}: no answer"),
        }
    }

    fn reach(&self, link: usize) -> Reachability {
        let routes = &self.links[link].routes;
        let down = routes.iter().filter(|&&route| self.routes[route].health != Health::Up);
        let working = routes.len() - down.clone().count();
        Reachability {
            working,
            broken: down.take(RAILS).map(|&route| self.describe(route)).collect(),
        }
    }

    pub(super) fn report_reachability(&mut self, index: usize) {
        let link = &self.links[index];
        self.outputs.push(FromWorker::Reachability(link.peer, link.worker, self.reach(index)));
    }
}
