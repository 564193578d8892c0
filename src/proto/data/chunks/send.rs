//! Sends chunks: gathers each into a slot of ours, and has it carried into a slot that the peer has
//! lent.
//!
//! A *carrier* is a direct transfer from slot to slot. So a chunk has the same windows and routes as
//! any write, and takes its transfer's place in the link's queue.

use super::copies::{Purpose, verdict};
use super::cut::{Cut, End, Fetch, Portion};
use super::{Halt, Remote};
use crate::error::{ErrorKind, Result, err};
use crate::layout::Layout;
use crate::metrics::Wait;
use crate::os::clock::{NEVER, Nanos};
use crate::os::outcome;
use crate::proto::data::op_table::Piece;
use crate::proto::data::post::piece_bytes;
use crate::proto::data::ring::{Role, Slot};
use crate::proto::data::transfer::{Carried, Parent};
use crate::proto::data::{ActiveTransfer, DataPlane};
use crate::proto::io::{Copier, CopyId, DataTransport, Source, Step};
use crate::proto::path_choice::PathPlan;
use crate::proto::submission::{Part, Submission};
use crate::proto::wire::{
    CHUNK_WRITES, Cause, Chunk, ChunkKey, ChunkMessage, Loan, LoanId, RING_SLOTS, Subject, Verdict,
    header_bytes,
};
use crate::types::{Direction, Path, Priority, RingKind, TransferId};

/// A carrier's id is its chunk's plus this. The callers' transfers have lower ids.
const CARRIERS: u64 = 1 << 63;

/// The count of route failures for a transfer that has had too many. If the transfer is a peer's read,
/// the answer to its next chunk says so.
const GIVEN_UP: u8 = u8::MAX;

pub enum Stage {
    /// The copy has the slot.
    Gathering,
    Gathered(Slot),
    /// The carrier has the slot.
    Sending,
    /// Our slot is free again, and the chunk waits for the lender's verdict.
    Sent,
}

pub struct Outbound {
    pub id: u64,
    pub priority: Priority,
    path: Path,
    parent: Parent,
    /// When its transfer was submitted, and when it was cut.
    age: Nanos,
    pub cut_at: Nanos,
    /// The kinds of our ring and of the lender's. The second is `None` for a peer's read.
    pub ours: RingKind,
    pub theirs: Option<RingKind>,
    /// `None` for a peer's read.
    pub portion: Option<Portion>,
    /// A peer's read brings its loan. Our own chunk gets one when it has been gathered.
    pub loan: Option<Loan>,
    header_bytes: usize,
    payload_bytes: usize,
    pub stage: Stage,
    pub(super) halt: Halt,
}

impl Outbound {
    pub fn wait(&self) -> Wait {
        match self.stage {
            Stage::Gathering => Wait::Copy,
            Stage::Gathered(_) => Wait::RingSlot,
            Stage::Sending | Stage::Sent => Wait::Peer,
        }
    }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Starts a chunk of our own write.
    pub(super) fn gather(
        &mut self,
        link: usize,
        theirs: RingKind,
        slot: Slot,
        cut: Cut,
        now: Nanos,
    ) {
        let Cut { portion, steps, chunk, payload_bytes } = cut;
        let (id, ours, at) =
            (self.chunks.next_id(), slot.kind, self.chunks.ring_of(&slot).header_at(&slot));
        self.start_copy(
            CopyId(id),
            Purpose::Gather(self.remote(link), slot),
            chunk.priority,
            steps,
        );

        // A header is its length, and then the chunk.
        let mut header = std::mem::take(&mut self.chunks.header);
        header.clear();
        header.extend([0; size_of::<u32>()]);
        header = postcard::to_extend(&chunk, header).expect("chunks always encode");
        let header_len = header.len().next_multiple_of(size_of::<u64>());
        header.resize(header_len, 0);
        header[..size_of::<u32>()].copy_from_slice(&(header_len as u32).to_le_bytes());
        let ring = self.chunks.rings[ours as usize].as_mut().expect("the slot has a ring");
        assert!(header_len <= header_bytes(ring.memory.slot_bytes), "a chunk's lists are bounded");
        ring.memory.header_memory.write(at, &header);
        self.chunks.header = header;

        self.links[link].chunks.outbound.push(Outbound {
            id,
            priority: chunk.priority,
            path: chunk.path,
            parent: Parent::OurWrite(self.transfers[portion.transfer].submission.id),
            age: self.transfers[portion.transfer].submission.submitted_at,
            cut_at: now,
            ours,
            theirs: Some(theirs),
            portion: Some(portion),
            loan: None,
            header_bytes: header_len,
            payload_bytes,
            stage: Stage::Gathering,
            halt: Halt::No,
        });
    }

    pub(super) fn on_fetch(
        &mut self,
        link: usize,
        ring: RingKind,
        loan: Loan,
        chunk: Chunk,
        now: Nanos,
    ) {
        let (priority, chunks) = (chunk.priority, &mut self.links[link].chunks);
        let serving = chunks.outbound.iter().filter(|it| it.portion.is_none()).count();
        let fetches = &mut chunks.lanes[priority.class()].fetches;
        let is_bad =
            self.chunks.rings[ring as usize].is_none() || serving + fetches.len() >= 4 * RING_SLOTS;
        if is_bad
            || chunks.route_failures.get(&Parent::PeersRead(chunk.transfer)) == Some(&GIVEN_UP)
        {
            let cause = if is_bad { Cause::Refused } else { Cause::NicDown };
            return self.tell(self.remote(link), ChunkMessage::Return(loan.id, Some(cause)));
        }
        fetches.push_back(Fetch { ring, loan, chunk, came_at: now });
        self.list_lane(link, priority);
    }

    /// Starts to gather the first chunk that the peer has asked to read.
    pub(super) fn serve_fetch(
        &mut self,
        link: usize,
        priority: Priority,
        now: Nanos,
    ) -> Option<bool> {
        let kind = self.links[link].chunks.lanes[priority.class()].fetches.front()?.ring;
        let Some(slot) = self.take_slot(link, (kind, Role::Serve, priority), Some(now)) else {
            return Some(false);
        };
        let Fetch { loan, chunk, came_at, .. } =
            self.links[link].chunks.lanes[priority.class()].fetches.pop_front()?;
        let (id, path, remote) = (self.chunks.next_id(), chunk.path, self.remote(link));
        let (parent, ring) = (Parent::PeersRead(chunk.transfer), self.chunks.ring_of(&slot));
        let (to, slot_bytes) =
            ((ring.memory.payloads.0, ring.payload_at(&slot)), ring.memory.slot_bytes);
        let steps = self.plan_peers_copy(
            remote,
            CopyId(id),
            Direction::Read,
            chunk,
            slot_bytes,
            |run, export| {
                let fits =
                    export.has_ring[kind as usize] && run.sg_list.fits(export.len, slot_bytes);
                fits.then_some(Step {
                    from: Source::Region(export.region, 0),
                    to,
                    sg_list: run.sg_list,
                })
            },
        );
        match steps {
            Ok(steps) => {
                self.links[link].chunks.outbound.push(Outbound {
                    id,
                    priority,
                    path,
                    parent,
                    age: came_at,
                    cut_at: now,
                    ours: kind,
                    theirs: None,
                    portion: None,
                    loan: Some(loan),
                    header_bytes: 0,
                    payload_bytes: steps.iter().map(|it| it.sg_list.dst_end()).max().unwrap_or(0),
                    stage: Stage::Gathering,
                    halt: Halt::No,
                });
                self.start_copy(CopyId(id), Purpose::Gather(remote, slot), priority, steps);
            }
            Err(cause) => {
                self.chunks.give_back(slot);
                self.tell(remote, ChunkMessage::Return(loan.id, Some(cause)));
            }
        }
        Some(true)
    }

    fn find_outbound(&self, link: usize, id: u64) -> Option<usize> {
        self.links.get(link)?.chunks.outbound.iter().position(|chunk| chunk.id == id)
    }

    pub(super) fn carrier_of(&self, chunk: &Outbound) -> Option<usize> {
        self.by_id.get(&TransferId(CARRIERS + chunk.id)).copied()
    }

    pub(super) fn on_gathered(
        &mut self,
        remote: Remote,
        CopyId(id): CopyId,
        slot: Slot,
        result: Result<()>,
        now: Nanos,
    ) {
        let link = self.known_link(remote);
        let Some((link, at)) = link.and_then(|link| Some((link, self.find_outbound(link, id)?)))
        else {
            return self.chunks.give_back(slot);
        };
        let chunk = &mut self.links[link].chunks.outbound[at];
        chunk.stage = Stage::Gathered(slot);
        match result {
            Ok(()) if chunk.halt == Halt::No => self.touch(link),
            result => {
                self.drop_unsent(link, at, result.and(Err(err!(Cancelled, "it was stopped"))), now)
            }
        }
    }

    /// Ends a chunk that has no carrier and no copy.
    fn drop_unsent(&mut self, link: usize, at: usize, result: Result<()>, now: Nanos) {
        let Outbound { stage, loan, portion, .. } = self.links[link].chunks.outbound.remove(at);
        if let Stage::Gathered(slot) = stage {
            self.chunks.give_back(slot);
        }
        if let Some(loan) = loan {
            let cause =
                if let Verdict::Failed(cause) = verdict(&result) { Some(cause) } else { None };
            self.tell(self.remote(link), ChunkMessage::Return(loan.id, cause));
        }
        if let Some(portion) = portion {
            self.end_portion(portion, result.into(), now);
        }
    }

    /// Stops a chunk. If its transfer goes on, the chunk is cut again.
    pub(super) fn halt(&mut self, link: usize, id: u64, now: Nanos) {
        let Some(at) = self.find_outbound(link, id) else { return };
        let (remote, chunk) = (self.remote(link), &mut self.links[link].chunks.outbound[at]);
        if chunk.halt != Halt::No {
            return;
        }
        chunk.halt = Halt::Asked;
        match chunk.stage {
            Stage::Gathering => self.copier.cancel(CopyId(id)),
            Stage::Gathered(_) => {
                self.drop_unsent(link, at, Err(err!(Cancelled, "it was stopped")), now)
            }
            Stage::Sending | Stage::Sent => {
                if let Some(loan) = chunk.loan.filter(|_| chunk.portion.is_some()) {
                    self.tell(remote, ChunkMessage::Cancel(ChunkKey::Loan(loan.id)));
                }
                self.stop_carrier(id, now);
            }
        }
    }

    fn stop_carrier(&mut self, chunk: u64, now: Nanos) {
        if let Some(&carrier) = self.by_id.get(&TransferId(CARRIERS + chunk)) {
            self.fail(carrier, err!(Cancelled, "its chunk was stopped"), now);
        }
    }

    /// The lender has finished with a loan.
    pub(super) fn on_done(&mut self, link: usize, id: LoanId, verdict: Verdict, now: Nanos) {
        if verdict == Verdict::Void {
            self.on_void(link, id);
        }
        let outbound = &mut self.links[link].chunks.outbound;
        let Some(at) = outbound.iter().position(|it| it.loan.is_some_and(|it| it.id == id)) else {
            return;
        };
        let Some(portion) = outbound[at].portion else {
            let id = outbound[at].id;
            return self.halt(link, id, now);
        };
        // The carrier touches only the rings, so the transfer need not wait for it.
        let id = outbound.remove(at).id;
        let end = self.explain(link, verdict);
        if !matches!(end, End::Copied) {
            self.stop_carrier(id, now);
        }
        self.end_portion(portion, end, now);
    }

    /// Starts a carrier for each gathered chunk that has a loan, or can get one.
    pub(super) fn send_gathered(&mut self, link: usize, now: Nanos) {
        while self.links[link].is_open() && self.is_present(link) {
            let epoch = self.links[link].endpoints.epoch;
            let Some(at) = self.links[link].chunks.next_to_send(epoch) else { return };
            self.start_carrier(link, at, now);
        }
    }

    fn start_carrier(&mut self, link: usize, at: usize, now: Nanos) {
        let ((peer, remote_worker), routes) = (self.remote(link), self.links[link].routes.len());
        let chunk = &mut self.links[link].chunks.outbound[at];
        let (Stage::Gathered(slot), Some(loan)) =
            (std::mem::replace(&mut chunk.stage, Stage::Sending), chunk.loan)
        else {
            unreachable!("only a gathered chunk with a loan is sent");
        };
        let ring = self.chunks.ring_of(&slot);
        let ranges = [
            (ring.memory.headers.0, ring.header_at(&slot), loan.header, chunk.header_bytes),
            (ring.memory.payloads.0, ring.payload_at(&slot), loan.payload, chunk.payload_bytes),
        ];
        let most = piece_bytes(chunk.priority, chunk.payload_bytes.div_ceil(routes.max(1)));
        let most = most.max(chunk.payload_bytes.div_ceil(CHUNK_WRITES - 1).next_multiple_of(4096));
        let (mut parts, mut pieces) = (Vec::new(), Vec::new());
        for (local, ours, (remote, theirs), bytes) in ranges.into_iter().filter(|it| it.3 > 0) {
            pieces.extend((0..bytes).step_by(most).map(|done| Piece {
                part: parts.len() as u32,
                len: most.min(bytes - done) as u32,
                local: ours + done,
                remote: theirs + done,
            }));
            parts.push(Part {
                local,
                remote,
                layout: Layout::range(ours, theirs, bytes),
                source: None,
            });
        }
        let submission = Submission {
            id: TransferId(CARRIERS + chunk.id),
            peer,
            worker: self.id,
            remote_worker,
            direction: Direction::Write,
            priority: chunk.priority,
            parts,
            bytes: chunk.header_bytes + chunk.payload_bytes,
            plan: PathPlan::Direct,
            fallback: None,
            gate: None,
            ticket: None,
            tag: None,
            submitted_at: chunk.age,
            deadline: NEVER,
            permit: None,
            promise: outcome::promise().0,
        };
        let mut carrier = ActiveTransfer::new(submission, link);
        let has_immediates = loan.takes_immediates && self.capabilities.has_immediates;
        carrier.set_pieces(pieces, has_immediates.then_some(Subject::Loan(loan.id.0 as u32)));
        let (parent, path) = (chunk.parent, chunk.path);
        carrier.route_failures =
            self.links[link].chunks.route_failures.get(&parent).map_or(0, |&it| it);
        carrier.carried = Some(Box::new(Carried {
            slot,
            loan: loan.id,
            path,
            parent,
            lacks_immediates: !has_immediates,
            is_dirty: false,
        }));
        self.activate(carrier, now);
    }

    /// A carrier has no operation left. It ends as `Cancelled` if only its chunk has failed.
    pub(in crate::proto::data) fn on_carried(
        &mut self,
        (link, id): (usize, TransferId),
        carried: Carried,
        (result, route_failures): (Result<()>, u8),
        now: Nanos,
    ) {
        self.chunks.give_back(carried.slot);
        let error = result.as_ref().err().filter(|error| error.kind() != ErrorKind::Cancelled);
        let message = match result {
            Ok(()) => carried.lacks_immediates.then_some(ChunkMessage::Filled(carried.loan)),
            // The lender has been asked for a fence, which will void the loan.
            Err(_) if carried.is_dirty => None,
            Err(_) => {
                Some(ChunkMessage::Return(carried.loan, error.map(|it| Cause::of(it.kind()))))
            }
        };
        message.into_iter().for_each(|message| self.tell(self.remote(link), message));
        let failures = &mut self.links[link].chunks.route_failures;
        // The entries of transfers that have ended are dropped here too.
        if result.is_ok() || failures.len() > 4 * RING_SLOTS {
            failures.clear();
        } else if carried.is_dirty && error.is_some_and(|it| it.kind() == ErrorKind::NicDown) {
            failures.insert(carried.parent, GIVEN_UP);
        } else if route_failures > 0 {
            let count = failures.entry(carried.parent).or_default();
            *count = route_failures.max(*count);
        }
        let Some(at) = self.find_outbound(link, id.0 - CARRIERS) else { return };
        let outbound = &mut self.links[link].chunks.outbound;
        outbound[at].stage = Stage::Sent;
        let Some(portion) = outbound[at].portion else {
            outbound.remove(at);
            return;
        };

        if let Some(error) = error {
            self.fail(portion.transfer, error.clone(), now);
        }
    }
}
