//! What the caller's threads, the control plane and the data planes say to each other.

use std::net::SocketAddr;
use std::sync::Arc;

use super::grants::{Check, Grants, Unclaimed};
use super::incidents::Incident;
use super::io::{CopyId, HeaderMemory};
use super::rights::{Resource, RetiredTags, TicketTerms};
use super::submission::Submission;
use super::wire::{
    Address, Cause, ChunkMessage, Endpoints, IpRoute, Key, PublicAddress, Query, RailTest,
    RegionDescriptor, Trouble,
};
use crate::error::{Error, Result};
use crate::os::clock::Nanos;
use crate::os::outcome::Promise;
use crate::os::sync::Permit;
use crate::types::*;

/// Events for the control plane, from the callers' threads and from the workers.
pub enum ToControl {
    FromWorker(WorkerId, FromWorker),
    Connect(Dial, Promise<PeerId>),
    /// The answer to [`FromControl::Redial`].
    Redialled(PeerId, Result<Dial>),
    Remove(PeerId, Promise<()>),
    /// Takes no new work, and waits until a deadline for the old work to end.
    Drain(Nanos, Promise<()>),
    Send(PeerId, Vec<u8>),
    /// Sends a message that starts with a topic of this length, and waits until a deadline for the
    /// reply.
    Request(PeerId, Vec<u8>, u8, Nanos, Promise<Reply>),
    /// Answers a request, or refuses it with a reason. Each request gets exactly one.
    Reply(PeerId, u64, Result<Vec<u8>, String>),
    /// The application has read this many bytes of a peer's messages.
    MessagesRead(PeerId, usize),

    Publish(RegionId, RegionDescriptor, Promise<()>),
    Withdraw(ExportId, Promise<()>),
    /// The region has been withdrawn and released.
    Forget(RegionId),
    Grant(PeerId, TicketId, TicketTerms, Promise<Report>),
    Revoke(PeerId, TicketId),
    /// Cuts the grace period of a revoked ticket short, because its caller holds up an event loop.
    Hurry(PeerId, TicketId),
    /// Gives an open ticket another deadline.
    Renew(PeerId, TicketId, Nanos, Promise<()>),

    /// Looks a region up, and waits until a deadline for the answer.
    Find(PeerId, Query, Nanos, Promise<Option<ExportId>>),
    /// A transfer that its ticket has not let through. The others go straight to their data plane.
    Unclaimed(Submission, Unclaimed),
    /// The answer to [`FromControl::Check`].
    Checked(PeerId, u64, Result<(), Unclaimed>),
    Cancel(PeerId, WorkerId, TransferId),
    Decline(PeerId, TicketId, Cause),
    GiveBack(PeerId, TicketId),

    /// A part of a ring, which peers learn of when they are lent a slot.
    AddRing(RegionId, RegionDescriptor),
    /// Waits, until a deadline, for both sides to arrive.
    Barrier(PeerId, Round, Nanos, Permit, Promise<()>),
    BarrierReached(PeerId, Round, Result<()>),
}

/// Events that the control thread acts on, in order, before it calls `ControlPlane::flush`.
pub enum FromControl {
    ToWorker(WorkerId, ToWorker),
    Peer(PeerId, PeerEvent),
    Connected(Promise<PeerId>, PeerId),
    Found(Promise<Option<ExportId>>, Option<ExportId>),
    /// Asks the listener at a `host:port` for its address, within this time, on behalf of a peer
    /// that has fallen silent or left.
    Redial(PeerId, String, Nanos),
    /// A transfer was submitted before its ticket's grant came, and is held under this number.
    Check(PeerId, u64, Check),
    /// Gives a caller its result. It is an event so that the caller sees the earlier events' effect
    /// on the peer's state.
    Outcome(Box<dyn FnOnce() + Send>),
}

/// News of one peer, for the handle that the caller has on it.
pub enum PeerEvent {
    /// The last field is the `host:port` by which we dialled the peer, if we did.
    Admitted(Address, Grants, Option<Arc<str>>),
    /// We have dialled a peer that was admitted already.
    Dialled(Arc<str>),
    Draining,
    /// The peer's state has changed. The error is what calls get while the peer is lost or gone.
    State(PeerState, Option<Error>),
    /// A message of the peer's application, with its id and its topic's length if it is a request.
    Message(Vec<u8>, Option<(u64, u8)>),
    /// A reply of this length has come, and counts as read.
    Replied(usize),
    /// The peer has read this many bytes of our messages.
    Credit(usize),
    /// A lookup has found this region.
    RegionFound(RegionDescriptor),
    RegionWithdrawn(ExportId),
}

impl FromControl {
    pub fn outcome<T: Clone + Send + Sync + 'static>(
        promise: Promise<T>,
        result: Result<T>,
    ) -> Self {
        Self::Outcome(Box::new(move || promise.keep(result)))
    }
}

/// Events for a data plane, from the control plane or from a caller's thread.
pub enum ToWorker {
    Start(Submission),
    Abort(TransferId, Error),
    /// This region has been registered with the worker's NICs. Answered by [`FromWorker::Keys`].
    Adopt(RegionId, Promise<()>),
    /// Fails the transfers that use this local region, then releases it from the transport.
    Release(RegionId, Promise<()>),
    /// Shuts the peer out of this epoch, unless it is shut out already. Answered by
    /// [`FromWorker::Closed`] or [`FromWorker::Fenced`], whichever the transport can do.
    Fence(PeerId, Epoch),

    /// A peer has joined or returned. Its name is already quoted for error messages.
    Join(PeerId, Arc<str>, Arc<PublicAddress>, MetricsRow),
    /// Fails the peer's transfers, now and until it joins again.
    Suspend(PeerId, Error),
    Endpoints(PeerId, WorkerId, Endpoints),
    Closed(PeerId, WorkerId, Epoch),
    FenceDelayed(PeerId, WorkerId, Epoch),
    Keys(PeerId, ExportId, WorkerId, RemoteKeys),
    /// Fails the transfers that use one region of the peer or any, and forgets that region or the
    /// peer. Answered by [`FromWorker::Stopped`].
    Stop(PeerId, Scope, Error),
    /// Waits for the present transfers, with one peer or with all. Answered by
    /// [`FromWorker::TransfersEnded`].
    AwaitTransfers(Option<PeerId>),
    /// Tries one of our NICs with other NICs. Answered by [`FromWorker::RailTested`].
    TestRail(u8, Trouble),

    /// A ticket has been granted, by us or to us, so a transfer is likely soon.
    ExpectTransfer,
    /// The owner has all the bytes of this write, and may have reused the pages.
    Arrived(TransferId),
    /// Reads every arrival that waits, and then drops the tags.
    ReadArrivals(Arc<RetiredTags>),

    Ring(RingKind, NewRing),
    /// A message from one of a peer's workers.
    Chunks(PeerId, WorkerId, ChunkMessage),
    /// Stops a copy that holds up a revocation. Answered by [`FromWorker::CopyEnded`].
    CancelCopy(CopyId),
    /// The control thread has stood still, so peers may have given up the chunks that wait here.
    VoidChunks,
    Unshare(PeerId, u64),
}

#[derive(Clone, Debug)]
pub struct RemoteKeys {
    pub base: u64,
    pub keys: Vec<u64>,
}

/// One region of a peer, or the whole peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Export(ExportId),
    Peer,
}

/// Events for the control plane, from a data plane.
pub enum FromWorker {
    Opened(Endpoints),
    /// The endpoints of this epoch and all before it are closed to every peer.
    Closed(Epoch),
    /// A rotation is waiting for a registration.
    RotationDelayed,
    /// These endpoints are for one peer alone, which is shut out of every epoch before theirs.
    Fenced(PeerId, Endpoints),
    /// A local region's keys. The promise is kept once they can be handed out.
    Keys(RegionId, Vec<u64>, Option<Promise<()>>),
    /// How many pairs of NICs reach one of a peer's workers.
    Reachability(PeerId, WorkerId, Reachability),
    /// Writes to this epoch of a peer's worker were given up, and may still arrive.
    FenceNeeded(PeerId, WorkerId, Epoch),
    /// A ticket's `Released` will soon be received.
    ExpectMessage,
    /// A ticket's `Released` will soon be sent to this peer.
    Underway(PeerId),
    /// A transfer under a ticket has succeeded, and the worker tells its caller.
    Succeeded(PeerId, TicketId, TransferId, Report),
    /// A transfer under a ticket has failed. Its caller is told once the ticket has failed too.
    Failed(Box<Submission>, Error),
    /// A ticket of ours has arrived, and the worker tells its caller.
    Arrived(PeerId, TicketId, Report),
    Stopped(PeerId, Scope),
    /// A message for one of a peer's workers.
    Chunks(PeerId, WorkerId, ChunkMessage),
    /// A copy has ended that held up these revocations.
    CopyEnded(PeerId, Vec<Resource>),
    TransfersEnded(Option<PeerId>),
    Route(PeerId, RouteChange),
    RailTested(u8, RailTest),
    /// Something to count and to log, which may concern a peer.
    Incident(Option<PeerId>, Incident, String),
}

/// A route has stayed in trouble, or has come out of it.
pub struct RouteChange {
    pub their_worker: WorkerId,
    /// Our rail and the peer's.
    pub rails: (u8, u8),
    pub trouble: Trouble,
    pub has_begun: bool,
    /// For the end of an outage, the line to log if no NIC has been blamed for it.
    pub failure: Option<String>,
}

/// The bytes of a reply, which each reader of its outcome shares.
pub type Reply = Arc<Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Reachability {
    pub working: usize,
    /// A description of each pair of NICs that does not work, and of its failure.
    pub broken: Vec<String>,
}

/// An engine to connect to, whose address has passed the checks of our identity.
pub struct Dial {
    pub public_address: PublicAddress,
    /// The key to prove to that engine. Without a key, only a session that is already open will do.
    pub key: Option<Key>,
    /// The IP addresses to use. It is set on tcp, unless a session is already open.
    pub ip_route: Option<IpRoute>,
    pub listener: Option<Listener>,
    /// When to give up.
    pub deadline: Nanos,
}

/// The listener that handed out an engine's address.
#[derive(Clone)]
pub struct Listener {
    /// The `host:port` that the caller gave.
    pub name: Arc<str>,
    /// The one of that name's addresses that answered.
    pub socket: SocketAddr,
}

/// A ring whose two regions its worker has adopted, and the control plane knows.
pub struct NewRing {
    pub slots: usize,
    pub slot_bytes: usize,
    pub payloads: (RegionId, ExportId),
    /// This region is in host memory, and has [`header_bytes`](super::wire::header_bytes) for each
    /// slot.
    pub headers: (RegionId, ExportId),
    pub header_memory: Box<dyn HeaderMemory>,
}

/// A group's name, hashed, and the number of barriers that it has had with this peer before.
pub type Round = (u64, u64);

/// The row of the metrics in which the peers of one name are counted. The default row is shared by
/// the peers that have none of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MetricsRow {
    pub index: usize,
    /// Tells the row from earlier ones at its index.
    pub serial: u64,
}
