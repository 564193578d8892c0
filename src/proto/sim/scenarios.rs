//! Set pieces on a sound network, which count trips and check who goes first.

use super::net::{Conditions, MACHINES};
use super::run::WORKING_CROWD;
use super::workload::{Stage, Wishes};
use super::world::{Profile, World};
use crate::layout::{Segment, SgList};
use crate::os::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::proto::events::ToWorker;
use crate::proto::wire::{Chunk, ChunkKey, ChunkMessage, Loan, LoanId, Run, Verdict};
use crate::types::{Direction, ExportId, Path, Priority, RingKind};

pub const OWNER: usize = 0;
pub const INITIATOR: usize = 1;

/// Windows that take one operation at a time on each route, and any number.
const NARROW: usize = 1;
pub const WIDE: usize = 8 << 20;

/// Connected engines, on which every handover must succeed.
pub fn worlds(latency: Nanos, window_bytes: usize) -> impl Iterator<Item = World> {
    (0..20).map(move |seed| {
        let (frame_bytes, is_connected, has_immediates) = (8192, seed % 2 == 0, true);
        let conditions = Conditions {
            frame_bytes,
            is_connected,
            has_immediates,
            latency,
            ..Conditions::default()
        };
        let mut world =
            World::with(fastrand::Rng::with_seed(seed), Profile::BusyMachines, conditions);
        world.tuning.window_bytes = window_bytes;
        (0..MACHINES).for_each(|machine| world.boot(machine));
        world.connect_all();
        world.pass(SECOND);
        world.is_calm = true;
        world
    })
}

pub fn write(path: Path, pages: usize) -> Wishes {
    let (direction, priority) = (Some(Direction::Write), Some(Priority::Normal));
    Wishes { path: Some(path), direction, priority, pages: Some(pages), is_prompt: true }
}

impl World {
    fn start(&mut self, wishes: Wishes) -> (usize, Nanos) {
        self.start_from(INITIATOR, wishes)
    }

    /// Returns the handover's index and the time of its submission.
    pub fn start_from(&mut self, initiator: usize, wishes: Wishes) -> (usize, Nanos) {
        let handover = self.handovers.len();
        self.hand_over(OWNER, initiator, wishes);
        loop {
            let planned = self.planned_transfers.iter().find(|it| it.handover == handover);
            if let Stage::Running(running) = &planned.unwrap().stage {
                return (handover, running.submitted_at);
            }
            self.pass(5 * MICROSECOND);
        }
    }

    fn has_arrived(&self, handover: usize) -> bool {
        !self.open_handovers.contains(&handover)
    }

    pub fn finish(&mut self) {
        self.pass_until("the handovers", 10 * SECOND, Self::is_quiet);
    }

    pub fn count(&self, what: &str) -> u64 {
        self.net.borrow().ledger.totals.get(what)
    }
}

#[test]
fn an_owner_knows_after_one_trip_or_after_three() {
    const LATENCY: Nanos = 30 * MILLISECOND;
    for mut world in worlds(LATENCY, WIDE) {
        let quiet = 2 * world.tuning.peer_timeout;
        let mut trips = |wishes, pause| {
            world.pass(pause);
            let (handover, submitted_at) = world.start(wishes);
            world.step_until("the hand-over", MILLISECOND, 10 * SECOND, |it| {
                it.has_arrived(handover)
            });
            let trips = (world.now() - submitted_at) / LATENCY;
            world.finish();
            trips
        };
        assert_eq!(trips(write(Path::Direct, 2), 0), 1);
        assert_eq!(trips(write(Path::Packed, 8), 0), 3, "to a new peer");
        assert_eq!(trips(write(Path::Packed, 8), 4 * LATENCY), 1, "to a peer that has just sent");
        assert_eq!(trips(write(Path::Packed, 8), quiet), 3, "to a peer that has been quiet");
    }
}

#[test]
fn later_direct_writes_do_not_overtake_a_packed_one() {
    for mut world in worlds(10 * MILLISECOND, NARROW) {
        let (packed, submitted_at) = world.start(write(Path::Packed, 64));
        let mut later = Vec::new();
        while !world.has_arrived(packed) {
            assert!(world.now() < submitted_at + 10 * SECOND, "the packed write never arrived");
            if later.iter().filter(|&&it| !world.has_arrived(it)).count() < 3 {
                later.push(world.start(write(Path::Direct, 30)).0);
            }
            world.pass(MILLISECOND);
        }
        assert!(later.iter().filter(|&&it| world.has_arrived(it)).count() <= 1);
        world.finish();
    }
}

#[test]
fn an_urgent_copy_goes_before_the_bulk_copies_that_wait() {
    for mut world in worlds(10 * MICROSECOND, WIDE) {
        let until = world.now() + 100 * MILLISECOND;
        world.net.borrow_mut().gpu_busy_until[OWNER] = until;
        for (priority, pages) in [(Priority::Bulk, 120), (Priority::Urgent, 8)] {
            world.start(Wishes { priority: Some(priority), ..write(Path::Local, pages) });
            world.pass(20 * MILLISECOND);
        }
        let launched_before = world.count("Bulk copy");
        while world.count("Urgent copy") == 0 {
            assert!(world.now() < until + SECOND, "no copy was launched as urgent");
            world.pass(5 * MICROSECOND);
        }
        assert!(world.count("Bulk copy") <= launched_before + 4);
        world.finish();
    }
}

#[test]
fn frozen_peers_that_hold_a_whole_ring_do_not_keep_it_from_another() {
    for mut world in worlds(MILLISECOND, WIDE) {
        let crowd = MACHINES..MACHINES + WORKING_CROWD;
        for member in crowd.clone() {
            world.boot(member);
            world.connect(member, OWNER);
        }
        world.pass(SECOND);
        let until = world.now() + world.tuning.peer_timeout / 8 * 7;
        for member in crowd {
            // It freezes when it has asked for slots, and before it gets them.
            world.start_from(member, write(Path::Packed, 16));
            world.pass(MILLISECOND);
            world.net.borrow_mut().frozen_until[member] = until;
        }
        let (healthy, _) = world.start(write(Path::Packed, 8));
        world.pass(10 * MILLISECOND);
        assert!(!world.has_arrived(healthy), "the frozen peers left a slot");
        world.pass(world.tuning.grace);
        assert!(world.has_arrived(healthy), "a healthy peer waits for the frozen ones");
        world.finish();
    }
}

#[test]
fn a_stall_below_the_peer_timeout_fails_nothing() {
    let mut voided = 0;
    for mut world in worlds(MILLISECOND, NARROW) {
        for direction in [Direction::Write, Direction::Read] {
            world.start(Wishes { direction: Some(direction), ..write(Path::Packed, 64) });
        }
        let (stalled, pause) = (world.rng.usize(..2), world.rng.u64(..4 * MILLISECOND));
        world.pass(pause);
        let until = world.now() + world.tuning.peer_timeout / 8 * 7;
        world.net.borrow_mut().frozen_until[stalled] = until;
        world.finish();
        voided += world.count("loan void");
    }
    assert!(voided > 0, "no stall met a loan");
}

#[test]
fn a_writer_that_stands_still_after_cancelling_still_waits_for_the_owner() {
    for mut world in worlds(MILLISECOND, WIDE) {
        let grace = world.tuning.grace;
        // The owner's copy has begun, and its worker loses its core before the copy can be stopped.
        world.start(write(Path::Local, 120));
        world.step_until("the wait for a copy", 5 * MICROSECOND, SECOND, |it| {
            it.count("Normal copy") > 0
        });
        let stall = |world: &mut World, machine: usize, time: Nanos| {
            let (until, host) = (world.now() + time, world.hosts[machine].as_mut().unwrap());
            (host.thawed_at, host.node.stalled) = (until, (1, until));
        };
        stall(&mut world, OWNER, 3 * grace / 2);
        world.cancel(0);
        world.pass(MILLISECOND);
        stall(&mut world, INITIATOR, 5 * grace / 4);
        // The owner's answer is not among the first events that the worker reads.
        let writer = &mut world.hosts[INITIATOR].as_mut().unwrap().node;
        (0..10).for_each(|_| writer.send_to_worker(0, ToWorker::ExpectTransfer));
        world.pass(4 * grace / 3);
        assert!(!world.planned_transfers.is_empty(), "the write ended before its copy");
        world.pass(grace);
        (0..world.open_handovers.len()).for_each(|handover| world.revoke(handover));
        world.finish();
    }
}

/// Any message, about the loans that exist and the regions that the owner has.
fn any_message(world: &mut World) -> ChunkMessage {
    let (net, rng) = (world.net.borrow(), &mut world.rng);
    let id = rng.choice(net.ledger.loans.values().copied()).unwrap_or(LoanId(0));
    let export = ExportId(rng.u64(..net.serial.min(200)));
    let (ring, priority) = (RingKind::ALL[rng.usize(..2)], Priority::BY_CLASS[rng.usize(..3)]);
    let mut size = || [0, 8, 64, 1 << 20, usize::MAX >> 1][rng.usize(..5)];
    let (payload, header) = ((ExportId(u64::MAX), size()), (ExportId(u64::MAX), size()));
    let sg_list = SgList::Segments(vec![Segment { src: size(), dst: size(), len: size() }]);
    let (runs, transfer_bytes) = (vec![Run { export, source: None, sg_list }], size());
    let chunk =
        Chunk { ticket: None, priority, path: Path::Packed, transfer: 0, transfer_bytes, runs };
    let loan = Loan { id, epoch: rng.u64(..4), payload, header, takes_immediates: rng.bool() };
    let key = if rng.bool() { ChunkKey::Loan(id) } else { ChunkKey::Local(id.0) };
    let messages = [
        ChunkMessage::Want { ring, slots: rng.u8(..), priority },
        ChunkMessage::Lend { ring, loan, standing: rng.u8(..) },
        ChunkMessage::Filled(id),
        ChunkMessage::Return(id, None),
        ChunkMessage::Recall,
        ChunkMessage::Recalled,
        ChunkMessage::Fetch(ring, loan, chunk.clone()),
        ChunkMessage::Pull(id.0, chunk.clone()),
        ChunkMessage::Confirm(id.0, chunk),
        ChunkMessage::Cancel(key),
        ChunkMessage::Stopping(key),
        ChunkMessage::Done(key, [Verdict::Copied, Verdict::Void][rng.usize(..2)]),
    ];
    rng.choice(messages).unwrap()
}

#[test]
fn a_peer_that_sends_any_messages_harms_no_other() {
    for mut world in worlds(10 * MICROSECOND, WIDE) {
        let serial = world.hosts[2].as_ref().unwrap().node.serial;
        let peer = world.hosts[OWNER].as_ref().unwrap().node.session_with(serial).unwrap();
        // It has looked the regions up.
        world.hand_over(OWNER, 2, write(Path::Direct, 2));
        world.finish();
        for _ in 0..10 {
            world.start(Wishes { direction: None, ..write(Path::Packed, 40) });
            for _ in 0..50 {
                let event = ToWorker::Chunks(peer, world.rng.u8(..3), any_message(&mut world));
                world.hosts[OWNER].as_mut().unwrap().node.send_to_worker(0, event);
                world.pass(10 * MICROSECOND);
            }
            world.finish();
        }
    }
}
