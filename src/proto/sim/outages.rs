//! Set pieces in which NICs fail and recover.

use super::net::{Link, NICS};
use super::scenarios::{INITIATOR, OWNER, WIDE, worlds, write};
use super::workload::Wishes;
use super::world::{Profile, World};
use crate::metrics::Blame;
use crate::os::clock::{MILLISECOND, Nanos, SECOND};
use crate::types::{Direction, Path};

impl World {
    /// Returns how long the transfer took to fail as `NicDown`.
    fn fail_a_transfer(&mut self, wishes: Wishes) -> Nanos {
        let (failures, give_up_at) = (self.count("transfer NicDown"), self.now() + 5 * SECOND);
        (self.profile, self.is_calm) = (Profile::DataFaults, false);
        // Some transfers and tickets get a short deadline.
        loop {
            let started_at = self.now();
            assert!(started_at < give_up_at, "no transfer failed as NicDown");
            self.hand_over(OWNER, INITIATOR, wishes);
            self.pass_until("the transfer", 10 * SECOND, |it| it.planned_transfers.is_empty());
            let time = self.now() - started_at;
            (0..self.open_handovers.len()).for_each(|handover| self.revoke(handover));
            self.finish();
            if self.count("transfer NicDown") > failures {
                return time;
            }
        }
    }

    fn complete_a_transfer(&mut self, wishes: Wishes) {
        self.is_calm = true;
        self.start_from(INITIATOR, wishes);
        self.finish();
    }
}

#[test]
fn a_write_fails_while_every_nic_is_dead_and_succeeds_once_they_are_back() {
    let wishes = write(Path::Direct, 8);
    for (step, mut world) in (0..).zip(worlds(MILLISECOND / 10, WIDE)) {
        let (nic_timeout, fault) = (world.tuning.nic_timeout, step as usize / 2 % 2);
        world.net.borrow_mut().data_links[OWNER] = [[Link::Failing, Link::Silent][fault]; NICS];
        let broken_at = world.now();
        world.fail_a_transfer(wishes);
        assert!(world.now() > broken_at + world.tuning.peer_timeout, "step {step}");
        // Two tries. Silent NICs fill these short queues, and then each try waits for a rotation too.
        let bound = [5 * nic_timeout / 2, 5 * nic_timeout][fault];
        assert!(world.fail_a_transfer(wishes) < bound + nic_timeout / 4, "step {step}");

        world.pass(step * nic_timeout / 7);
        world.net.borrow_mut().data_links[OWNER] = [Link::Up; NICS];
        world.complete_a_transfer(wishes);
    }
}

#[test]
fn a_write_that_follows_the_recovery_is_not_failed_by_an_earlier_try() {
    let wishes = write(Path::Direct, 8);
    for (step, mut world) in (1..).zip(worlds(MILLISECOND / 10, WIDE)) {
        world.net.borrow_mut().data_links[OWNER] = [Link::Silent; NICS];
        world.fail_a_transfer(wishes);
        // This write starts tries whose probes are lost. It may fail, but the next one must not.
        world.hand_over(OWNER, INITIATOR, wishes);
        world.pass(step * world.tuning.nic_timeout / 8);

        world.net.borrow_mut().data_links[OWNER] = [Link::Up; NICS];
        world.is_calm = true;
        world.start_from(INITIATOR, wishes);
        // The calm gave that write no deadline, but it would also forbid the earlier one to fail.
        world.is_calm = false;
        let failures = world.count("transfer NicDown");
        world.pass_until("the transfers", 10 * SECOND, |it| it.planned_transfers.is_empty());
        assert!(world.count("transfer Ok") > 0, "step {step}");
        assert!(world.count("transfer NicDown") <= failures + 1, "step {step}");
    }
}

#[test]
fn a_worker_that_stands_still_does_not_count_that_time_against_its_nics() {
    for mut world in worlds(MILLISECOND / 10, WIDE) {
        world.net.borrow_mut().data_links[OWNER] = [Link::Failing; NICS];
        world.start_from(INITIATOR, write(Path::Direct, 8));
        world.pass(2 * world.tuning.nic_timeout);
        let until = world.now() + 2 * world.tuning.peer_timeout;
        world.hosts[INITIATOR].as_mut().unwrap().node.stalled = (1, until);
        world.pass(world.tuning.peer_timeout);
        world.net.borrow_mut().data_links[OWNER] = [Link::Up; NICS];
        world.finish();
        assert_eq!(world.count("transfer Ok"), 1);
    }
}

#[test]
fn a_transfer_whose_every_piece_fails_ends_and_leaves_the_next_one_unharmed() {
    for mut world in worlds(MILLISECOND / 10, WIDE) {
        for path in [Path::Packed, Path::Direct] {
            for direction in [Direction::Read, Direction::Write] {
                let wishes = Wishes { direction: Some(direction), ..write(path, 24) };
                world.net.borrow_mut().conditions.drops_payloads = true;
                world.fail_a_transfer(wishes);
                world.net.borrow_mut().conditions.drops_payloads = false;
                world.complete_a_transfer(wishes);
            }
        }
    }
}

#[test]
fn probes_of_a_silent_peer_leave_room_while_a_rotation_waits() {
    const SICK: usize = 2;
    for mut world in worlds(MILLISECOND / 10, WIDE) {
        world.profile = Profile::OneBadNic;
        {
            let net = &mut *world.net.borrow_mut();
            (net.conditions.is_software, net.conditions.registration) = (true, 60 * SECOND);
            net.data_links[SICK] = [Link::Silent; NICS];
        }
        world.add_worker(SICK);
        for _ in 0..40 {
            world.pass(world.tuning.nic_timeout);
            world.complete_a_transfer(write(Path::Direct, 8));
        }
        assert!(world.count("rotation waits for a registration") > 0);
    }
}

#[test]
fn a_failure_of_any_length_leaves_an_incident() {
    for (step, mut world) in (1..).zip(worlds(MILLISECOND / 10, WIDE)) {
        world.profile = Profile::OneBadNic;
        let work = |world: &mut World| {
            world.start_from(INITIATOR, write(Path::Direct, 40));
            world.finish();
        };
        work(&mut world);
        world.net.borrow_mut().data_links[OWNER][0] = Link::Failing;
        let until = world.now() + step * world.tuning.nic_timeout / 8;
        while world.now() < until {
            work(&mut world);
        }
        world.net.borrow_mut().data_links[OWNER][0] = Link::Up;
        for _ in 0..10 {
            work(&mut world);
            world.pass(world.tuning.nic_timeout);
        }
        let now = world.now();
        let incidents =
            world.hosts[INITIATOR].as_ref().unwrap().node.control.snapshot(now).incidents;
        let failovers: u64 =
            world.audit(INITIATOR).unwrap().nics.iter().map(|it| it.failovers).sum();
        let logged = incidents["Failover"] + incidents["PeerNicDown"];
        assert!(failovers > 0 && logged > 0, "step {step}: {failovers} failovers, {incidents:?}");
    }
}

#[test]
fn both_ends_blame_the_broken_nic_and_clear_it_when_it_is_back() {
    for (seed, mut world) in worlds(MILLISECOND / 10, WIDE).enumerate() {
        world.profile = Profile::OneBadNic;
        let (broken, healthy) = [(OWNER, INITIATOR), (INITIATOR, OWNER)][seed / 2 % 2];
        let mut blames = |link| {
            world.net.borrow_mut().links[broken][0] = link;
            for _ in 0..30 {
                world.start_from(INITIATOR, write(Path::Direct, 40));
                world.finish();
                world.pass(world.tuning.nic_timeout / 2);
            }
            [broken, healthy].map(|machine| {
                let sum = world.audit(machine).unwrap();
                let mut blames: Vec<_> = sum.outages.iter().map(|it| it.blame).collect();
                blames.dedup();
                (blames, sum.nics.iter().filter(|nic| nic.is_down).count())
            })
        };
        let fault = [Link::Failing, Link::Silent][seed / 4 % 2];
        assert_eq!(
            blames(fault),
            [(vec![Blame::Nic], 1), (vec![Blame::PeerNic], 0)],
            "seed {seed}"
        );
        assert_eq!(blames(Link::Up), [(vec![], 0), (vec![], 0)], "{seed}");
    }
}
