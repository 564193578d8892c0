//! Every decision, as state machines that are given the time and a transport.
//!
//! An engine has one [`Control`], which talks to peers, and one [`Mover`] for each worker, which
//! moves bytes. They exchange [`Order`]s and [`Notice`]s through first-in, first-out queues.
//! Nothing here starts a thread, reads a clock, or calls libfabric or CUDA.

pub mod backlog;
pub mod choice;
pub mod control;
pub mod meters;
pub mod mover;
mod ring_slots;

use std::sync::Arc;

pub use choice::Plan;
pub use control::Control;
pub use mover::Mover;
pub use ring_slots::RingSlots;

use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::copier::{Gate, Step};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::outcome::Promise;
use crate::sync::Permit;
use crate::types::{
    ChunkId, Direction, Epoch, JobId, ListingId, PeerId, Priority, RegionId, Report, RingKind,
    TicketId, WorkerId,
};
use crate::wire::{Card, Contact, Demand, Reply, Share};

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Tuning {
    /// How long a peer has to acknowledge a revocation, and a NIC to finish a failed transfer's
    /// operations, before the endpoints are rotated.
    pub grace: Nanos,
    /// How long a NIC may leave an operation unanswered.
    pub nic_timeout: Nanos,
    /// How long a peer may be silent before it is lost.
    pub peer_timeout: Nanos,
    /// How long a lost peer is remembered.
    pub forget_after: Nanos,
    pub connect_timeout: Nanos,
    /// The most bytes in flight, for each priority, between one pair of NICs.
    pub window_bytes: usize,
}

impl Tuning {
    /// A thread that has stood still for this long may have been given up on by its peers, and what
    /// they had sent it may belong to transfers that have failed.
    pub fn stall(&self) -> Nanos {
        self.peer_timeout / 4 * 3
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            grace: 500 * MILLISECOND,
            nic_timeout: SECOND,
            peer_timeout: 4 * SECOND,
            forget_after: 60 * SECOND,
            connect_timeout: 10 * SECOND,
            window_bytes: 8 << 20,
        }
    }
}

/// A transfer that has passed every check that can be made at submit.
pub struct Job {
    pub id: JobId,
    pub peer: PeerId,
    pub worker: WorkerId,
    pub remote_worker: WorkerId,
    pub direction: Direction,
    pub priority: Priority,
    pub parts: Vec<Part>,
    pub bytes: usize,
    pub plan: Plan,
    /// Taken if the plan is local and turns out not to work.
    pub fallback: Option<Plan>,
    pub gate: Option<Box<dyn Gate>>,
    pub ticket: Option<TicketId>,
    pub submitted_at: Nanos,
    pub deadline: Nanos,
    /// Declared before the promise, so that a caller who sees the outcome finds room to submit.
    pub permit: Option<Permit>,
    pub promise: Promise<Report>,
}

impl Job {
    /// Names each source for the local path, on whichever side it is.
    fn source_ids(&self) -> impl Iterator<Item = (Direction, u64)> {
        self.parts.iter().flat_map(|part| &part.source).map(|share| (self.direction, share.id))
    }

    pub fn finish(self, result: Result<Report>) {
        drop((self.permit, self.gate));
        self.promise.keep(result);
    }
}

pub struct Part {
    pub local: RegionId,
    pub remote: ListingId,
    pub layout: Layout,
    /// For the local path.
    pub source: Option<Arc<Share>>,
}

/// For a mover, from the control or from the caller's thread.
pub enum Order {
    Start(Job),
    Abort(JobId, Error),
    /// The transport has been handed this region. Answered by [`Notice::Keys`].
    Adopt(RegionId, Promise<()>),
    /// Fails the transfers that use this local region, then releases it from the transport.
    Release(RegionId),
    /// Closes the endpoints, unless this epoch is closed already.
    Rotate(Epoch),

    /// A peer has joined or returned. Its name is ready to be put in a message.
    Join(PeerId, Arc<str>, Arc<Contact>, meters::Row),
    /// Fails the peer's transfers, now and until it joins again.
    Suspend(PeerId, Error),
    Card(PeerId, WorkerId, Card),
    Closed(PeerId, WorkerId, Epoch),
    Keys(PeerId, ListingId, WorkerId, RemoteKeys),
    /// Fails the transfers in scope and forgets it. Answered by [`Notice::Stopped`].
    Stop(PeerId, Scope, Error),

    /// An adopted region is a ring, and these offsets are slots for the worker's own transfers.
    Ring(RingKind, RegionId, RingSlots),
    /// About one of the worker's own chunks.
    Reply(PeerId, ChunkId, Reply),
    /// For a peer's chunk. Answered by [`Notice::Copied`].
    Copy(PeerId, ChunkId, Vec<Step>),
    Unshare(PeerId, u64),
}

#[derive(Clone, Debug)]
pub struct RemoteKeys {
    pub base: u64,
    pub keys: Vec<u64>,
}

/// Part or all of what a peer has lent us.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Listing(ListingId),
    Peer,
}

/// For the control, from a mover.
pub enum Notice {
    Opened(Card),
    Closed(Epoch),
    /// A local region's keys. The promise is kept once they can be handed out.
    Keys(RegionId, Vec<u64>, Option<Promise<()>>),
    /// How many pairs of NICs reach one of a peer's workers.
    Reach(PeerId, WorkerId, Reach),
    /// Writes to this epoch of a peer's worker were given up, and may still arrive.
    Doubt(PeerId, WorkerId, Epoch),
    /// A transfer under a ticket has ended.
    Ended(Job, Result<Report>),
    Stopped(PeerId, Scope),
    Demand(PeerId, ChunkId, Demand),
    /// One that can wait to travel with the next.
    UnhurriedDemand(PeerId, ChunkId, Demand),
    Copied(PeerId, ChunkId, Result<()>),
}

#[derive(Clone, Debug)]
pub struct Reach {
    pub working: usize,
    /// The local NIC, and the trouble, of each pair that does not work.
    pub broken: Vec<String>,
}
