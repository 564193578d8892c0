//! What services do beside transfers: requests, leases, dialling again and draining. Also the set
//! pieces for those.

use std::net::SocketAddr;

use super::checks::ending;
use super::net::MACHINES;
use super::node::{answer, text};
use super::scenarios::{INITIATOR, OWNER, WIDE, worlds, write};
use super::workload::{Ticket, Wishes};
use super::world::{Host, Request, World};
use crate::error::{ErrorKind, err};
use crate::os::clock::{MILLISECOND, NEVER, SECOND};
use crate::proto::events::{Dial, Listener, ToControl};
use crate::proto::wire::Key;
use crate::types::{Direction, Path, PeerState};

impl World {
    /// What a machine's listener hands out. Its port is the machine's number, and its key is its
    /// engine id.
    pub fn dial(&self, machine: usize) -> Option<Dial> {
        let public_address = self.hosts[machine].as_ref()?.node.public_address.clone();
        let socket = SocketAddr::from(([127, 0, 0, 1], machine as u16));
        Some(Dial {
            key: Some(Key(public_address.engine.into())),
            public_address,
            ip_route: None,
            listener: Some(Listener { name: socket.to_string().into(), socket }),
            deadline: self.now() + self.tuning.connect_timeout,
        })
    }

    pub fn answer_redials(&mut self, machine: usize) {
        while let Some((peer, target)) =
            self.hosts[machine].as_mut().and_then(|host| host.node.redials.pop())
        {
            let target = usize::from(target.parse::<SocketAddr>().unwrap().port());
            let runs = self.net.borrow().frozen_until[target] <= self.now();
            let dial = self.dial(target).filter(|_| runs).ok_or(err!(Unreachable, "no answer"));
            self.net.borrow_mut().ledger.totals.count("redial");
            self.hosts[machine].as_mut().unwrap().node.command(ToControl::Redialled(peer, dial));
        }
    }

    pub fn request(&mut self, from: usize, to: usize) {
        let (number, is_patient) = (self.rng.u8(..), self.is_calm || self.rng.bool());
        let allowed = if is_patient { 2 * SECOND } else { self.rng.u64(..5 * MILLISECOND) };
        let (deadline, is_spared) = (self.now() + allowed, self.is_spared(from, to));
        let Some(serial) = self.hosts[to].as_ref().map(|host| host.node.serial) else { return };
        let Some(Host { node, .. }) = &mut self.hosts[from] else { return };
        let Some(peer) = node.session_with(serial) else { return };
        let bytes = [vec![number], text(number / 8)].concat();
        self.requests.push(Request {
            engine: (from, node.serial),
            number,
            deadline,
            must_be_answered: is_spared && is_patient && answer(number).is_some(),
            reply: node.call(|promise| ToControl::Request(peer, bytes, 1, deadline, promise)),
        });
    }

    /// Each request ends by its deadline, and never with the answer to another.
    pub fn check_requests(&mut self) {
        let (now, mut requests) = (self.now(), std::mem::take(&mut self.requests));
        requests.retain(|Request { engine, number, deadline, must_be_answered, reply }| {
            let Some(host) = self.host(*engine) else { return false };
            let Some(result) = reply.poll() else {
                let due_at = host.thawed_at.max(*deadline) + 10 * MILLISECOND;
                assert!(now <= due_at, "a request is overdue");
                return true;
            };
            match (&result, answer(*number)) {
                (Ok(bytes), expected) => assert_eq!(Some(Ok(bytes.to_vec())), expected),
                (Err(error), Some(Err(why))) if error.to_string().contains(&why) => {}
                (Err(error), _) => assert!(!must_be_answered, "a request gave {error}"),
            }
            self.net.borrow_mut().ledger.totals.count(&format!("request {}", ending(&result)));
            false
        });
        self.requests = requests;
    }

    fn pick_handover(&self, pick: usize) -> Option<usize> {
        self.open_handovers.get(pick % self.open_handovers.len().max(1)).copied()
    }

    pub fn renew(&mut self, pick: usize) {
        let Some(index) = self.pick_handover(pick) else { return };
        let deadline = self.now() + self.rng.u64(..100 * MILLISECOND);
        let handover = &mut self.handovers[index];
        let Some(Ticket { peer, id, due_at, .. }) = &mut handover.ticket else { return };
        // The call fails if the old deadline passes first.
        *due_at = if *due_at == NEVER { deadline } else { deadline.max(*due_at) };
        handover.is_undisturbed = false;
        let (owner, peer, id) = (handover.owner, *peer, *id);
        if let Some(host) = self.host(owner) {
            host.node.call(|done| ToControl::Renew(peer, id, deadline, done));
        }
    }

    pub fn give_back(&mut self, pick: usize) {
        let Some(index) = self.pick_handover(pick) else { return };
        let handover = &mut self.handovers[index];
        let Some((ticket, host)) =
            handover.ticket.as_ref().zip(self.hosts[handover.initiator].as_mut())
        else {
            return;
        };
        let Some(peer) = host.node.session_with(handover.owner.1) else { return };
        handover.is_undisturbed = false;
        handover.is_given_back = handover.direction == Direction::Read;
        host.node.command(ToControl::GiveBack(peer, ticket.id));
    }

    fn state_of(&self, machine: usize, other: usize) -> Option<PeerState> {
        let [node, other] = [machine, other].map(|it| &self.hosts[it].as_ref().unwrap().node);
        node.session_with(other.serial).map(|peer| node.peers[&peer].state)
    }
}

#[test]
fn a_renewed_ticket_outlasts_its_first_deadline() {
    for mut world in worlds(MILLISECOND, WIDE) {
        let (net, now) = (world.net.clone(), world.now());
        let serial = world.hosts[INITIATOR].as_ref().unwrap().node.serial;
        let node = &mut world.hosts[OWNER].as_mut().unwrap().node;
        let peer = node.session_with(serial).unwrap();
        let Ticket { id, outcome, .. } =
            Ticket::grant(&net, node, peer, (1, Direction::Read), true);
        let renew = |world: &mut World, deadline| {
            let node = &mut world.hosts[OWNER].as_mut().unwrap().node;
            let done = node.call(|done| ToControl::Renew(peer, id, deadline, done));
            world.pass(SECOND / 2);
            done.poll().unwrap().map_err(|error| error.kind())
        };
        for second in 1..4 {
            assert_eq!(renew(&mut world, now + second * SECOND), Ok(()));
        }
        world.pass(SECOND);
        assert!(outcome.poll().is_none());
        world.pass(SECOND);
        assert_eq!(outcome.poll().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(renew(&mut world, NEVER), Err(ErrorKind::UnknownTicket));
    }
}

#[test]
fn a_drain_serves_all_that_had_begun_and_nothing_more() {
    for mut world in worlds(5 * MILLISECOND, WIDE) {
        for path in [Path::Direct, Path::Packed] {
            world.hand_over(OWNER, INITIATOR, Wishes::default());
            world.hand_over(2, OWNER, write(path, 8));
        }
        let pause = world.rng.u64(10 * MILLISECOND..20 * MILLISECOND);
        world.pass(pause);
        // Their numbers are such that they are answered.
        while world.requests.len() < 4 {
            world.rng = loop {
                let rng = world.rng.fork();
                if answer(rng.clone().u8(..)).is_some() {
                    break rng;
                }
            };
            world.request(INITIATOR, OWNER);
        }
        let node = &mut world.hosts[OWNER].as_mut().unwrap().node;
        let drained = node.call(|done| ToControl::Drain(NEVER, done));
        let give_up_at = world.now() + 5 * SECOND;
        while drained.poll().is_none() {
            assert!(world.now() < give_up_at, "the drain never ended");
            world.pass(MILLISECOND / 10);
        }
        drained.wait().unwrap();
        assert!(world.planned_transfers.iter().all(|it| it.initiator.0 != OWNER));
        assert!(world.open_handovers.iter().all(|&it| world.handovers[it].owner.0 != OWNER));
        assert!(world.requests.is_empty());

        world.request(INITIATOR, OWNER);
        let late = world.requests.pop().unwrap().reply;
        world.finish();
        world.pass(10 * MILLISECOND);
        assert_eq!(late.poll().unwrap().unwrap_err().kind(), ErrorKind::Draining);
    }
}

#[test]
fn a_restarted_engine_is_found_before_its_old_self_is_lost() {
    for mut world in worlds(MILLISECOND, WIDE) {
        // Only an engine that has dialled dials again.
        world.connect_all();
        world.finish();
        world.hosts[OWNER] = None;
        let downtime = world.rng.u64(..world.tuning.peer_timeout / 4);
        world.pass(downtime);
        world.boot(OWNER);
        world.pass(world.tuning.peer_timeout / 2);
        assert!((1..MACHINES).all(|other| world.state_of(other, OWNER) == Some(PeerState::Up)));
        world.hand_over(OWNER, INITIATOR, write(Path::Direct, 2));
        world.finish();
    }
}

#[test]
fn removing_a_successor_stops_the_dialling_of_its_name() {
    for mut world in worlds(MILLISECOND, WIDE) {
        world.connect_all();
        world.finish();
        world.hosts[OWNER] = None;
        world.boot(OWNER);
        let give_up_at = world.now() + world.tuning.peer_timeout;
        while world.state_of(INITIATOR, OWNER) != Some(PeerState::Up) {
            assert!(world.now() < give_up_at, "the successor never joined");
            world.pass(MILLISECOND / 2);
        }
        let serial = world.hosts[OWNER].as_ref().unwrap().node.serial;
        let node = &mut world.hosts[INITIATOR].as_mut().unwrap().node;
        let peer = node.session_with(serial).unwrap();
        let removed = node.call(|done| ToControl::Remove(peer, done));
        world.pass_until("the removal", 5 * SECOND, |_| removed.poll().is_some());

        world.hosts[OWNER] = None;
        world.boot(OWNER);
        world.pass(3 * world.tuning.peer_timeout);
        assert_eq!(world.state_of(INITIATOR, OWNER), None);
    }
}
