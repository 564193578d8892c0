//! The calls that the applications make, at random.

use super::ledger::Right;
use super::net::MACHINES;
use super::node::text;
use super::workload::{Handover, PlannedTransfer, Pool, Stage, Ticket, Wishes};
use super::world::{Host, OPEN, OWN, Profile, TICKETED, World};
use crate::os::clock::{MILLISECOND, NEVER};
use crate::os::outcome;
use crate::proto::events::{ToControl, ToWorker};
use crate::types::{Direction, PeerId, PeerState, WorkerId};

impl World {
    /// The engine, if that very one still runs.
    pub fn host(&mut self, (machine, serial): (usize, u64)) -> Option<&mut Host> {
        self.hosts[machine].as_mut().filter(|host| host.node.serial == serial)
    }

    pub fn act(&mut self) {
        let (machine, other) = (self.rng.usize(..MACHINES), self.rng.usize(..MACHINES));
        let pick = self.rng.usize(..1 << 16);
        match self.rng.usize(..112) {
            100..106 => self.request(machine, other),
            106..109 => self.renew(pick),
            109.. => self.give_back(pick),
            0..45 => self.hand_over(machine, other, Wishes::default()),
            45..57 => self.inject_fault(),
            57..69 => self.revoke(pick),
            69..75 => self.cancel(pick),
            75..81 => self.withdraw(machine, pick),
            81..88 => self.send_messages(machine, pick),
            88..92 => self.connect(machine, other),
            92..96 => self.add_worker(machine),
            96..98 => self.release_own_pool(pick),
            _ if self.profile == Profile::Chaos => {
                let peers = self.hosts[machine].iter().flat_map(|host| host.node.peers.keys());
                peers
                    .copied()
                    .nth(pick % 4)
                    .into_iter()
                    .for_each(|peer| self.remove(machine, peer));
            }
            _ => {}
        }
    }

    pub fn hand_over(&mut self, owner: usize, initiator: usize, wishes: Wishes) {
        let Some(initiator) = self.hosts[initiator].as_ref().map(|it| (initiator, it.node.serial))
        else {
            return;
        };
        let Some(Host { node, pools, .. }) = &mut self.hosts[owner] else { return };
        let (worker, by_ticket) =
            (self.rng.usize(..pools.len()), self.is_calm || self.rng.u8(..4) > 0);
        let pool = &mut pools[worker][if by_ticket { TICKETED } else { OPEN }];
        let most = if self.rng.u8(..8) == 0 { 60 } else { 20 };
        let count = wishes.pages.unwrap_or_else(|| self.rng.usize(2..most)).min(pool.free.len());
        let now = self.net.borrow().now;
        let (Some(peer), Some((export, withdrawal)), 2..) =
            (node.session_with(initiator.1), pool.export, count)
        else {
            return assert!(!self.is_calm, "nothing can be lent in the calm");
        };
        let pages = pool.take(count, &mut self.rng);
        let shares: Vec<_> = pages
            .chunks(if self.rng.bool() || wishes.pages.is_some() {
                count
            } else {
                count.div_ceil(3)
            })
            .collect();
        let direction = [Direction::Write, Direction::Write, Direction::Read][self.rng.usize(..3)];
        let direction = wishes.direction.unwrap_or(direction);
        let ticket = by_ticket.then(|| {
            Ticket::grant(&self.net, node, peer, (shares.len() as u32, direction), self.is_calm)
        });
        let mut rights = vec![Right::Revocation(withdrawal)];
        rights.extend(ticket.as_ref().map(|ticket| Right::Ticket(ticket.outcome.clone())));
        let mut net = self.net.borrow_mut();
        let stamp = net.fresh() << 8;
        for &page in pages.iter().filter(|_| direction == Direction::Read) {
            net.ledger.memory.get_mut(&pool.region).unwrap()[page as usize] =
                stamp + u64::from(page);
        }
        for share in shares {
            let delay = [0, 0, MILLISECOND, 100 * MILLISECOND][self.rng.usize(..4)];
            let stage =
                Stage::Waiting(now + if wishes.is_prompt { 0 } else { self.rng.u64(..=delay) });
            self.planned_transfers.push_back(PlannedTransfer {
                initiator,
                handover: self.handovers.len(),
                pages: share.to_vec(),
                stage,
            });
        }
        self.open_handovers.push(self.handovers.len());
        self.handovers.push(Handover {
            owner: (owner, node.serial),
            initiator: initiator.0,
            worker: worker as WorkerId,
            region: pool.region,
            export,
            pages,
            direction,
            wishes,
            stamp,
            rights,
            is_undisturbed: ticket.as_ref().is_none_or(|ticket| ticket.due_at == NEVER),
            is_given_back: false,
            ticket,
        });
    }

    pub fn revoke(&mut self, pick: usize) {
        let Some(&index) = self.open_handovers.get(pick % self.open_handovers.len().max(1)) else {
            return;
        };
        let (now, handover) = (self.now(), &mut self.handovers[index]);
        let Some(ticket) = &mut handover.ticket else { return };
        (ticket.due_at, handover.is_undisturbed) = (ticket.due_at.min(now), false);
        let (owner, peer, id, is_hurried) = (handover.owner, ticket.peer, ticket.id, pick % 5 == 4);
        let Some(Host { node, .. }) = self.host(owner) else { return };
        node.command(ToControl::Revoke(peer, id));
        if is_hurried {
            node.command(ToControl::Hurry(peer, id));
        }
    }

    pub fn cancel(&mut self, pick: usize) {
        let (now, count) = (self.now(), self.planned_transfers.len().max(1));
        let Some(PlannedTransfer { initiator, handover, stage: Stage::Running(running), .. }) =
            self.planned_transfers.get_mut(pick % count)
        else {
            return;
        };
        (running.due_at, self.handovers[*handover].is_undisturbed) =
            (running.due_at.min(now), false);
        let (initiator, command) =
            (*initiator, ToControl::Cancel(running.peer, running.worker, running.id));
        self.host(initiator)
            .into_iter()
            .zip([command])
            .for_each(|(host, it)| host.node.command(it));
    }

    fn withdraw(&mut self, machine: usize, pick: usize) {
        let now = self.now();
        let Some(Host { node, pools, .. }) = &mut self.hosts[machine] else { return };
        let count = pools.len();
        let pool = &mut pools[pick % count][OPEN];
        let Some((export, revocation)) = pool.export.take() else { return };
        let done = node.call(|done| ToControl::Withdraw(export, done));
        self.net.borrow_mut().ledger.revocations[revocation] = Some(done.clone());
        pool.ready = done.clone();
        self.revocations.push(((machine, node.serial), now, done));
        self.handovers
            .iter_mut()
            .filter(|it| it.export == export)
            .for_each(|it| it.is_undisturbed = false);
    }

    pub fn remove(&mut self, machine: usize, peer: PeerId) {
        let now = self.now();
        let Some(Host { node, .. }) = &mut self.hosts[machine] else { return };
        let done = node.call(|done| ToControl::Remove(peer, done));
        self.net.borrow_mut().ledger.revocations[node.peers[&peer].revocation]
            .get_or_insert(done.clone());
        self.revocations.push(((machine, node.serial), now, done));
    }

    fn send_messages(&mut self, machine: usize, pick: usize) {
        let Some(Host { node, .. }) = &mut self.hosts[machine] else { return };
        let mut open = node.peers.iter_mut().filter(|(_, it)| it.state != PeerState::Gone);
        let Some((&peer, it)) = open.nth(pick % MACHINES) else { return };
        let numbers = it.messages_sent + 1..=it.messages_sent + 1 + (pick >> 8) as u8 % 3;
        it.messages_sent = *numbers.end();
        numbers.for_each(|number| node.command(ToControl::Send(peer, text(number))));
    }

    /// Prefers an engine that has transfers under way, since those are what a release can meet.
    fn release_own_pool(&mut self, pick: usize) {
        let busy = self.planned_transfers.back().map(|planned| planned.initiator.0);
        let machine = busy.unwrap_or(pick / 2 % MACHINES);
        let Some(Host { pools, .. }) = &self.hosts[machine] else { return };
        let worker = pick % pools.len();
        if pools[worker][OWN].ready.poll().is_some() {
            self.release_pool(machine, worker);
        }
    }

    /// Closes a worker's own pool, and returns it.
    pub fn release_pool(&mut self, machine: usize, worker: usize) -> Pool {
        let Host { node, pools, .. } = self.hosts[machine].as_mut().unwrap();
        let old = std::mem::replace(&mut pools[worker][OWN], Pool::new(node, worker as WorkerId));
        node.send_to_worker(
            worker as WorkerId,
            ToWorker::Release(old.region, outcome::promise().0),
        );
        for planned in &self.planned_transfers {
            if matches!(&planned.stage, Stage::Running(running) if running.region == old.region) {
                self.handovers[planned.handover].is_undisturbed = false;
            }
        }
        old
    }
}
