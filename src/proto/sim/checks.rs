//! Follows each transfer and ticket to its end, and holds it to the promises.

use super::ledger::{PAGE_BYTES, PAGES, Right};
use super::net::{LONGEST_DELAY, MACHINES};
use super::workload::{PlannedTransfer, Running, Stage};
use super::world::{Host, OPEN, OWN, Profile, TICKETED, World};
use crate::error::{ErrorKind, Result};
use crate::os::clock::{MILLISECOND, Nanos, SECOND};
use crate::proto::Tuning;
use crate::types::{Direction, PeerId, WorkerId};

/// The stated bound beyond the grace period, which the simulated scheduler's delays fit in.
const SLACK: Nanos = 50 * MILLISECOND;

/// How long a transfer between two healthy engines may take, whatever the other engines do.
/// It covers the rotations of both, and is far less than a slow registration or the peer timeout.
const ISOLATION_BOUND: Nanos = 500 * MILLISECOND;

pub fn ending<T>(result: &Result<T>) -> String {
    result.as_ref().map_or_else(|error| format!("{:?}", error.kind()), |_| "Ok".into())
}

impl World {
    pub fn check(&mut self) {
        // The others stay listed meanwhile, since a submission may close a region that they use.
        for _ in 0..self.planned_transfers.len() {
            let mut planned = self.planned_transfers.pop_front().unwrap();
            if self.advance(&mut planned) {
                self.planned_transfers.push_back(planned);
            }
        }
        let mut handovers = std::mem::take(&mut self.open_handovers);
        handovers.retain(|&handover| self.check_handover(handover));
        self.open_handovers = handovers;

        let mut revocations = std::mem::take(&mut self.revocations);
        let before = revocations.len();
        revocations.retain(|(_, _, done)| done.poll().is_none());
        if revocations.len() < before {
            self.net.borrow().check_writes_under_way();
        }
        for &(engine, since, _) in &revocations {
            // A removal also waits for our own transfers, which may need a rotation of their own.
            self.check_in_time("taking memory back", engine, None, since + SLACK);
        }
        self.revocations = revocations;

        let (is_calm, net) = (self.is_calm, &self.net);
        // A delayed greeting can open a session that only one side remembers. A connect that meets
        // such a session fails when the session ends.
        let may_be_stale = self.now() < net.borrow().delayed_until + self.tuning.peer_timeout / 2;
        self.connects.retain(|connect| match connect.poll() {
            Some(Err(error)) if may_be_stale && error.kind() == ErrorKind::PeerLost => false,
            Some(Err(error)) if is_calm => panic!("connecting failed in the calm: {error}"),
            Some(Err(error)) if error.to_string().ends_with("peers already") => {
                net.borrow_mut().ledger.totals.count("connection refused at the limit");
                false
            }
            result => result.is_none(),
        });
        self.check_requests();
        self.publish_ready_pools();
    }

    fn publish_ready_pools(&mut self) {
        for Host { node, pools, .. } in self.hosts.iter_mut().flatten() {
            for (worker, pools) in pools.iter_mut().enumerate() {
                for kind in [TICKETED, OPEN] {
                    let pool = &mut pools[kind];
                    if pool.export.is_none() && pool.ready.poll().is_some() {
                        // The owner reuses every page at once.
                        self.net.borrow_mut().ledger.memory.insert(pool.region, vec![1; PAGES]);
                        pool.free = (0..PAGES as u32).collect();
                        pool.publish(&self.net, node, worker as WorkerId);
                    }
                }
            }
        }
    }

    /// The bound grows by the time for which the engine was stopped, or its fence had to wait for a
    /// registration. A transfer comes with its peer and the time of its submission. If the peer has said
    /// that its own fence is waiting, the bound grows by that time too.
    fn check_in_time(
        &mut self,
        what: &str,
        engine: (usize, u64),
        transfer: Option<(usize, Nanos)>,
        due_at: Nanos,
    ) {
        let (now, Tuning { grace, peer_timeout, .. }) = (self.now(), self.tuning);
        if now <= due_at {
            return;
        }
        let (peer, submitted_at) = transfer.unzip();
        let registering = self.net.borrow().registering_until;
        let thawed_at = |peer: usize| {
            self.dead_thawed_at[peer].max(self.hosts[peer].as_ref().map_or(0, |it| it.thawed_at))
        };
        // A peer's silence is counted only while this engine runs, and a late frame interrupts it.
        let delay = if self.profile == Profile::Chaos { LONGEST_DELAY } else { 0 };
        let lost_at = |silent_at: Nanos| silent_at.max(thawed_at(engine.0)) + delay + peer_timeout;
        // The peer may fall silent after it has said so.
        let theirs = peer
            .filter(|&peer| registering[peer] > 0)
            .map_or(0, |peer| lost_at(registering[peer].max(thawed_at(peer))));
        // An owner that has said that it is stopping a copy is waited for until it is lost.
        let promised_at = self.net.borrow().ledger.promised_at.get(&engine.0).copied();
        let stopping =
            peer.zip(promised_at.filter(|&at| Some(at) >= submitted_at)).map_or(0, |(peer, at)| {
                let at = at.max(thawed_at(peer));
                if self.net.borrow().ledger.is_control_sound { at } else { lost_at(at) }
            });
        let theirs = theirs.max(stopping);
        if let Some(host) = self.host(engine) {
            let since = due_at.max(host.thawed_at).max(registering[engine.0]).max(theirs);
            assert!(now <= since + grace + SLACK, "{what} is overdue");
        }
    }

    /// Whether this seed has no fault that may make the handover fail.
    fn must_succeed(&self, handover: usize, initiator: usize) -> bool {
        let handover = &self.handovers[handover];
        handover.is_undisturbed && self.is_spared(handover.owner.0, initiator)
    }

    /// Whether this seed has no fault that may make work between two machines fail.
    pub fn is_spared(&self, one: usize, other: usize) -> bool {
        match self.profile {
            _ if self.is_calm => true,
            Profile::OneBadPeer => one != 0 && other != 0,
            Profile::ManyBadPeers => one.max(other) < MACHINES,
            profile => matches!(profile, Profile::OneBadNic | Profile::BusyMachines),
        }
    }

    /// Returns whether the planned transfer goes on.
    fn advance(&mut self, planned: &mut PlannedTransfer) -> bool {
        let (now, must_succeed) =
            (self.now(), self.must_succeed(planned.handover, planned.initiator.0));
        let is_alive = self.host(planned.initiator).is_some();
        let next = match &planned.stage {
            _ if !is_alive => None,
            Stage::Waiting(at) if now < *at => return true,
            Stage::Waiting(_) => {
                let node = &mut self.hosts[planned.initiator.0].as_mut().unwrap().node;
                let handover = &self.handovers[planned.handover];
                let has_found = |peer: &PeerId| node.peers[peer].found.contains(&handover.export);
                // A caller that keeps what it has looked up can overtake the ticket's grant.
                match node.session_with(handover.owner.1).filter(has_found) {
                    Some(peer) if !handover.wishes.is_prompt && self.rng.bool() => {
                        self.submit(planned, peer).map(Stage::Running)
                    }
                    _ => PlannedTransfer::find(node, handover),
                }
            }
            Stage::Finding(peer, found) => match found.poll() {
                None => return true,
                Some(Ok(Some(export))) if export == self.handovers[planned.handover].export => {
                    let node = &mut self.hosts[planned.initiator.0].as_mut().unwrap().node;
                    node.peers.get_mut(peer).unwrap().found.insert(export);
                    self.submit(planned, *peer).map(Stage::Running)
                }
                Some(other) => {
                    assert!(!must_succeed, "a lookup between healthy engines gave {other:?}");
                    None
                }
            },
            Stage::Running(running) => return self.check_transfer(planned, running, must_succeed),
        };
        // The calm's handovers together can need more pages than their initiator has.
        let is_short =
            |host: &Host| host.pools.iter().all(|it| it[OWN].free.len() < planned.pages.len());
        let waits = self.is_calm && self.hosts[planned.initiator.0].as_ref().is_some_and(is_short);
        let next = next.or(waits.then_some(Stage::Waiting(now + MILLISECOND)));
        assert!(next.is_some() || !self.is_calm, "a transfer could not start in the calm");
        next.map(|stage| planned.stage = stage).is_some()
    }

    fn submit(&mut self, planned: &PlannedTransfer, peer: PeerId) -> Option<Running> {
        // Finds the owner's session that gave out the keys, if there is only one that it can have
        // been.
        let owner = self.host(self.handovers[planned.handover].owner);
        let sessions = owner.iter().flat_map(|host| host.node.peers.values());
        let sessions: Vec<_> = sessions
            .filter(|it| it.serial == planned.initiator.1)
            .map(|it| it.revocation)
            .collect();

        let Host { pools, .. } = self.hosts[planned.initiator.0].as_ref()?;
        let fits = |pool: &super::workload::Pool| {
            pool.ready.poll().is_some() && pool.free.len() >= planned.pages.len()
        };
        let worker = (0..pools.len())
            .cycle()
            .skip(self.rng.usize(..2))
            .take(2)
            .find(|&it| fits(&pools[it][OWN]))?;
        let is_hurried = !self.is_calm && self.rng.u8(..8) == 0;
        // Another thread may close the region between the caller's check and its submission.
        let is_overtaken = !self.is_calm && self.rng.u8(..100) == 0;
        let mut closed = is_overtaken.then(|| self.release_pool(planned.initiator.0, worker));
        let handover = &mut self.handovers[planned.handover];
        let Host { node, pools, .. } = self.hosts[planned.initiator.0].as_mut()?;
        handover.is_undisturbed &= !is_hurried && !is_overtaken;
        let time_allowed = if is_hurried {
            self.rng.u64(..300 * MILLISECOND) >> self.rng.u32(..12)
        } else {
            6 * SECOND
        };
        let local = (node, worker as WorkerId, closed.as_mut().unwrap_or(&mut pools[worker][OWN]));
        let running = planned.submit(&self.net, local, (peer, handover), time_allowed);
        if let [only] = sessions[..] {
            self.net.borrow_mut().ledger.claims[running.claim].rights.push(Right::Revocation(only));
        }
        Some(running)
    }

    fn check_transfer(
        &mut self,
        planned: &PlannedTransfer,
        running: &Running,
        must_succeed: bool,
    ) -> bool {
        let result = self.net.borrow().ledger.claims[running.claim].outcome.poll();
        let Some(result) = result else {
            let owner = self.handovers[planned.handover].owner.0;
            self.check_in_time(
                "a transfer",
                planned.initiator,
                Some((owner, running.submitted_at)),
                running.due_at,
            );
            let is_bystander =
                must_succeed && matches!(self.profile, Profile::OneBadPeer | Profile::ManyBadPeers);
            // A ring that sick peers hold is free after a fence, which may wait for a registration.
            if is_bystander {
                let registering = self.net.borrow().registering_until;
                let fenced_at = registering[owner].max(registering[planned.initiator.0]);
                let since = running.submitted_at.max(if running.is_direct { 0 } else { fenced_at });
                assert!(
                    self.now() <= since + ISOLATION_BOUND,
                    "a transfer between healthy engines waits for a sick one"
                );
            }
            return true;
        };
        if let Some(host) = self.host(planned.initiator) {
            host.audit.saw("transfer", &result);
        }
        let is_owner_alive = self.host(self.handovers[planned.handover].owner).is_some();
        let (handover, shared) = (&self.handovers[planned.handover], self.net.clone());
        let ledger = &mut shared.borrow_mut().ledger;
        ledger.totals.count(&format!("transfer {}", ending(&result)));
        assert_eq!(
            ledger.claims[running.claim].live_ops, 0,
            "a transfer ended while a NIC had its memory"
        );
        assert!(
            result.is_ok() || !must_succeed,
            "a transfer between healthy engines gave {result:?}"
        );
        assert!(
            !ledger.started_too_late.contains(&running.id)
                || result.as_ref().is_err_and(|it| it.kind() == ErrorKind::StaleRegion),
            "a transfer of a region that was being closed gave {result:?}"
        );
        if let Ok(report) = result {
            ledger.totals.count(&format!("{} {:?}", report.path, handover.direction));
            assert_eq!(report.bytes, planned.pages.len() * PAGE_BYTES);
            let is_kept =
                is_owner_alive && !handover.rights.iter().any(|right| ledger.has_ended(right));
            for (&ours, &theirs) in running.pages.iter().zip(&planned.pages) {
                let found = match handover.direction {
                    Direction::Read => ledger.memory[&running.region][ours as usize],
                    Direction::Write if is_kept => ledger.memory[&handover.region][theirs as usize],
                    Direction::Write => continue,
                };
                assert_eq!(
                    found,
                    handover.stamp + u64::from(theirs),
                    "a transfer succeeded with the wrong bytes"
                );
            }
        }
        let pools = self.host(planned.initiator).into_iter().flat_map(|host| &mut host.pools);
        for pools in pools.filter(|pools| pools[OWN].region == running.region) {
            pools[OWN].free.extend(&running.pages);
        }
        false
    }

    /// Returns whether the handover is still open.
    fn check_handover(&mut self, index: usize) -> bool {
        let handover = &self.handovers[index];
        let Some(ticket) = &handover.ticket else { return false };
        let (owner, due_at) = (handover.owner, ticket.due_at);
        let Some(result) = ticket.outcome.poll() else {
            self.check_in_time("a revocation", owner, None, due_at);
            return true;
        };
        let must_succeed = self.must_succeed(index, handover.initiator);
        assert!(
            result.is_ok() || !must_succeed,
            "a ticket between healthy engines gave {result:?}"
        );
        self.net.borrow().check_writes_under_way();
        let ledger = &mut self.net.borrow_mut().ledger;
        ledger.totals.count(&format!("ticket {}", ending(&result)));
        // A ticket for reading succeeds when it is given back, whatever has been read.
        let is_whole = result.is_ok() && !handover.is_given_back;
        for &page in &handover.pages {
            // The owner reuses the page at once.
            let found = std::mem::replace(
                &mut ledger.memory.get_mut(&handover.region).unwrap()[page as usize],
                1,
            );
            assert!(
                result.is_err() || found == handover.stamp + u64::from(page),
                "a ticket arrived before its bytes"
            );
        }
        assert!(
            !is_whole
                || result.as_ref().is_ok_and(|it| it.bytes == handover.pages.len() * PAGE_BYTES)
        );
        if let Some(host) = self.hosts[owner.0].as_mut().filter(|host| host.node.serial == owner.1)
        {
            host.audit.saw("ticket", &result);
            host.pools[usize::from(handover.worker)][TICKETED].free.extend(&handover.pages);
        }
        false
    }
}
