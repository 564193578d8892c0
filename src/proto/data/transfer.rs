//! A transfer from its admission to its end, and how far it has got.

use std::collections::VecDeque;

use slab::Slab;

use super::op_table::Piece;
use super::ring::Slot;
use crate::error::Error;
use crate::layout::Cursor;
use crate::os::clock::Nanos;
use crate::proto::submission::Submission;
use crate::proto::wire::{Immediate, LoanId, Subject};
use crate::types::{Epoch, Path, TransferId};

/// A transfer's index, and its id, which tells whether the index has been reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TransferRef(pub usize, pub TransferId);

impl TransferRef {
    pub fn is_live(&self, transfers: &Slab<ActiveTransfer>) -> bool {
        transfers.get(self.0).is_some_and(|transfer| transfer.submission.id == self.1)
    }
}

/// Transfers in the order of their submission. One that comes back, from its gate or as a chunk, thus
/// regains its place. Those that have ended are dropped when they are met.
#[derive(Default)]
pub struct Queue(VecDeque<(Nanos, TransferRef)>);

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, index: usize, submission: &Submission) {
        let entry = (submission.submitted_at, TransferRef(index, submission.id));
        match self.0.back().is_none_or(|last| last.0 <= entry.0) {
            true => self.0.push_back(entry),
            false => self.0.insert(self.0.partition_point(|it| it.0 <= entry.0), entry),
        }
    }

    #[inline]
    pub fn first(&mut self, transfers: &Slab<ActiveTransfer>) -> Option<usize> {
        while self.0.front().is_some_and(|entry| !entry.1.is_live(transfers)) {
            self.0.pop_front();
        }
        self.0.front().map(|entry| entry.1.0)
    }

    pub fn pop(&mut self) {
        self.0.pop_front();
    }

    /// The transfers among the first `most` entries.
    pub fn live<'a>(
        &'a self,
        transfers: &'a Slab<ActiveTransfer>,
        most: usize,
    ) -> impl Iterator<Item = &'a ActiveTransfer> {
        self.0.iter().take(most).filter(|it| it.1.is_live(transfers)).map(|it| &transfers[it.1.0])
    }

    /// Drops the ended transfers of a queue that may not be served.
    pub fn prune(&mut self, transfers: &Slab<ActiveTransfer>) {
        // Over half of the entries have ended by then, which keeps the cost for each transfer
        // constant.
        if self.0.len() > 2 * transfers.len() {
            self.0.retain(|entry| entry.1.is_live(transfers));
        }
    }
}

/// Where a transfer's next new piece comes from.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub part: usize,
    pub cursor: Cursor,
    /// The layers of the earlier parts.
    pub layers_before: usize,
    /// How many layers its gate has let through.
    pub open_layers: usize,
}

impl Position {
    #[inline]
    pub fn open_layers_of_part(&self) -> usize {
        self.open_layers.saturating_sub(self.layers_before)
    }
}

pub struct ActiveTransfer {
    pub submission: Submission,
    pub link: usize,
    pub position: Position,
    pub is_queued: bool,
    pub undelivered_bytes: usize,
    /// A piece that is posted again counts twice, so this can reach 0 early.
    pub unposted_bytes: usize,
    /// The operations that the NICs have completed for this transfer.
    pub operations: u64,
    pub failure: Option<Failure>,
    pub drains: Vec<usize>,

    /// Pieces that were taken from the cursor and must be posted, or posted again. The last goes
    /// first.
    pub retry: Vec<Piece>,
    pub in_flight: usize,
    /// The newest remote epoch at which one of its writes may still arrive.
    pub needs_fence: Epoch,
    /// Failures of its route, in a row, with none of its pieces delivered between.
    pub route_failures: u8,
    /// The immediate data of its next write, and the remote epoch of its first.
    pub immediate: Option<(Immediate, Option<Epoch>)>,
    /// One of its last writes is yet to carry a [heads-up](Immediate::heads_up) with this tag.
    pub heads_up: Option<u32>,
    /// The owner has all its bytes, so a write that fails has only lost its acknowledgement.
    pub has_arrived: bool,
    /// Set if it carries a chunk.
    pub carried: Option<Box<Carried>>,

    /// Its chunks that have not ended, and the bytes of those and of the ones that were copied.
    pub portions: usize,
    pub cut_bytes: usize,
    pub usual_chunk_bytes: usize,
    pub to_cut_again: Vec<Position>,
    /// Its layers, if it has a gate. Otherwise they are not counted.
    pub layers: usize,
    /// The local path has not worked, and its chunks are draining.
    pub is_changing_plan: bool,
}

impl ActiveTransfer {
    pub fn new(submission: Submission, link: usize) -> Self {
        let (open_layers, layers) = match submission.gate {
            Some(_) => (0, submission.parts.iter().map(|part| part.layout.layers()).sum()),
            None => (usize::MAX, 0),
        };
        Self {
            link,
            position: Position { open_layers, ..Position::default() },
            is_queued: false,
            undelivered_bytes: submission.bytes,
            unposted_bytes: submission.bytes,
            operations: 0,
            failure: None,
            drains: Vec::new(),
            retry: Vec::new(),
            in_flight: 0,
            needs_fence: 0,
            route_failures: 0,
            immediate: None,
            heads_up: None,
            has_arrived: false,
            carried: None,
            portions: 0,
            cut_bytes: 0,
            usual_chunk_bytes: submission.plan.chunk_bytes(),
            to_cut_again: Vec::new(),
            layers,
            is_changing_plan: false,
            submission,
        }
    }

    /// Goes back to its first byte, on its fallback plan.
    pub fn start_again(&mut self) {
        self.submission.plan = self.submission.fallback.take().unwrap_or(self.submission.plan);
        self.position = Position { open_layers: self.position.open_layers, ..Position::default() };
        (self.undelivered_bytes, self.cut_bytes) = (self.submission.bytes, 0);
        (self.usual_chunk_bytes, self.is_changing_plan) =
            (self.submission.plan.chunk_bytes(), false);
        self.to_cut_again.clear();
    }

    /// Gives it all its pieces at once. With a subject, each says which of how many it is.
    pub fn set_pieces(&mut self, mut pieces: Vec<Piece>, subject: Option<Subject>) {
        let count = pieces.len() as u8;
        self.immediate = subject.map(|subject| (Immediate { subject, count, index: 0 }, None));
        pieces.reverse();
        (self.retry, self.position.part) = (pieces, self.submission.parts.len());
    }

    pub fn class(&self) -> usize {
        self.submission.priority.class()
    }

    /// Whether everything that the gate has let through has been posted or cut into chunks.
    pub fn is_held_by_gate(&self) -> bool {
        self.position.open_layers != usize::MAX && !self.is_queued && self.retry.is_empty()
            || self.position.open_layers == 0
    }

    /// Moves on to the first part that has something left. Returns whether its gate lets that go.
    #[inline]
    pub fn has_open_work(&mut self) -> bool {
        let at = &mut self.position;
        while let Some(part) = self.submission.parts.get(at.part) {
            if !at.cursor.has_passed(&part.layout, usize::MAX) {
                return !at.cursor.has_passed(&part.layout, at.open_layers_of_part());
            }
            at.layers_before = at.layers_before.saturating_add(part.layout.layers());
            (at.part, at.cursor) = (at.part + 1, Cursor::default());
        }
        false
    }
}

/// The transfer that a chunk belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Parent {
    OurWrite(TransferId),
    /// By the peer's id for it.
    PeersRead(u64),
}

/// What a transfer holds if it carries a chunk from our slot to a slot of the peer.
pub struct Carried {
    pub slot: Slot,
    pub loan: LoanId,
    pub path: Path,
    pub parent: Parent,
    /// The lender must be told when the slot is full.
    pub lacks_immediates: bool,
    /// One of its writes has failed, and may still land.
    pub is_dirty: bool,
}

pub struct Failure {
    pub error: Error,
    /// Until this time the transfer waits for its operations, and for the peer to fence any late
    /// write.
    pub grace_ends: Nanos,
    /// Set at the check at that time. The clock alone does not tell, since a stall extends the grace.
    pub is_grace_over: bool,
    pub review_at: Nanos,
}

impl Failure {
    /// Sets and returns the time of the next check. The checks are frequent, so that a late one
    /// reveals a stall. One comes at half of the grace period, and discards the operations that are
    /// still in flight. That leaves the peer time to fence them.
    pub fn plan_review(&mut self, grace: Nanos, now: Nanos) -> Nanos {
        let half = self.grace_ends - grace / 2;
        let latest = if now < half { half } else { self.grace_ends };
        self.review_at = latest.min(now + 1 + grace / 8);
        self.review_at
    }
}
