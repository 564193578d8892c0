//! Tickets, by which the owner of memory permits transfers and learns that they have ended.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::queue::{Event, Queue};
use super::region_life::SharedListing;
use super::transfer::wait_timeout;
use super::{Peer, Region};
#[cfg(doc)]
use crate::error::ErrorKind::*;
use crate::error::{Error, Result, err};
use crate::layout::PageSet;
use crate::limits::{TICKET_BYTES_PER_PEER, TICKETS};
use crate::os::clock::{self, NEVER};
use crate::os::heap;
use crate::os::outcome::{self, Outcome};
use crate::os::sync::lock;
use crate::proto::events::ToControl;
use crate::proto::rights::TicketTerms;
use crate::proto::wire::TicketScope;
use crate::runtime::Runtime;
use crate::types::{Access, Direction, PeerId, Report, TicketId};

const PURPOSE: &str = "a ticket's sets of pages";

/// Choices for [`Peer::ticket_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TicketOptions {
    transfers: usize,
    deadline: Option<Duration>,
    access: Access,
    sets: Vec<(SharedListing, PageSet)>,
    /// Set if there was no memory for one of `sets`.
    error: Option<Error>,
}

impl Default for TicketOptions {
    fn default() -> Self {
        Self {
            transfers: 1,
            deadline: None,
            access: Access::ReadWrite,
            sets: Vec::new(),
            error: None,
        }
    }
}

impl TicketOptions {
    /// The defaults: one transfer, in either direction, with any pages, and no deadline.
    pub fn new() -> Self {
        Self::default()
    }

    /// The ticket arrives when this many transfers have succeeded, and fails if any fails.
    pub fn transfers(mut self, count: usize) -> Self {
        self.transfers = count;
        self
    }

    /// The ticket revokes itself after this long, and ends as timed out.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = Some(limit);
        self
    }

    /// Lets the peer only read our memory, or only write it. A transfer in the other direction
    /// fails as [`Refused`] before it moves a byte, and so does the ticket.
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Confines the ticket to these pages of a published region, and to those of further calls. It
    /// needs an [`access`](Self::access) of `Read` or `Write`.
    ///
    /// The peer may read any of the bytes, but must write each exactly once, by all its transfers
    /// together. A transfer that strays or repeats, or a last one that would leave bytes unwritten,
    /// fails as [`Refused`] before it moves a byte, and so does the ticket.
    ///
    /// The check takes microseconds if the transfers have the set's page size, stride and list.
    pub fn pages(mut self, region: &Region, pages: PageSet) -> Self {
        let added = heap::push(&mut self.sets, (region.listing().clone(), pages), PURPOSE);
        self.error = self.error.or(added.err());
        self
    }

    fn scope(&self, runtime: &Runtime) -> Result<TicketScope> {
        self.error.clone().map_or(Ok(()), Err)?;
        let direction = match self.access {
            Access::Read => Direction::Read,
            Access::Write => Direction::Write,
            Access::ReadWrite if self.sets.is_empty() => return Ok(TicketScope::default()),
            Access::ReadWrite => {
                return Err(err!(
                    InvalidArgument,
                    "a ticket that names pages is for reading or for writing; set its access"
                ));
            }
        };
        if self.sets.is_empty() {
            return Ok(TicketScope::of_direction(direction));
        }
        let export_of = |listing: &SharedListing, set: &PageSet| match *lock(listing) {
            None => Err(err!(InvalidArgument, "the region is not published")),
            Some(it) if it.engine != runtime.serial => {
                Err(err!(InvalidArgument, "the region belongs to another engine"))
            }
            Some(it) if ![self.access, Access::ReadWrite].contains(&it.access) => {
                Err(err!(Refused, "the region is not published for the ticket's access"))
            }
            Some(it) => set.check(it.len).map(|()| it.id),
        };
        let mut sets = heap::with_capacity(self.sets.len(), PURPOSE)?;
        for (number, (listing, set)) in self.sets.iter().enumerate() {
            let in_set =
                |it: Error| Error::new(it.kind(), format!("in the ticket's set {number}: {it}"));
            sets.push((export_of(listing, set).map_err(in_set)?, set));
        }
        TicketScope::of_pages(direction, &sets)
    }
}

/// Permission for one peer to write or read our memory for one hand-over.
///
/// A ticket ends exactly once. Whatever the outcome, no transfer under it touches our memory
/// afterwards, so the pages can be reused. Success means that all its bytes have arrived.
///
/// Dropping a ticket that has not ended revokes it, and waits until it has ended.
///
/// ```
/// use fanrail::{Access, Device, Engine, PageSet, Pages, TicketOptions};
///
/// let owner = Engine::builder().provider("tcp").build()?;
/// let cache = owner.alloc(Device::Host, 1 << 20)?;
/// cache.publish_ticketed("kv", Access::Write)?;
/// let sender = Engine::builder().provider("tcp").build()?;
/// let options = TicketOptions::new().access(Access::Write).pages(&cache, PageSet::new(4096, [7]));
/// let ticket = owner.connect(sender.address())?.ticket_with(&options)?;
///
/// // The sender learns the ticket's id by any means, such as `Peer::send`.
/// let (peer, pages) = (sender.connect(owner.address())?, sender.alloc(Device::Host, 4096)?);
/// let write = peer.write(&pages, &peer.region("kv")?, Pages::new(4096, [0], [7]));
/// write.ticket(ticket.id()).submit()?.wait()?;
///
/// assert_eq!(ticket.wait()?.bytes, 4096);
/// # Ok::<(), fanrail::Error>(())
/// ```
#[must_use = "dropping a ticket revokes it"]
pub struct Ticket {
    runtime: Arc<Runtime>,
    peer: PeerId,
    id: TicketId,
    outcome: Outcome<Report>,
}

impl Peer {
    /// Permits the peer one transfer with our memory. Send the peer the ticket's
    /// [`id`](Ticket::id).
    ///
    /// # Errors
    ///
    /// - [`QueueFull`]: too many tickets to this peer are open.
    /// - [`Draining`]: the peer is draining.
    /// - [`PeerLost`], [`PeerRestarted`]: the peer is lost or gone.
    /// - [`Closed`]: the engine has shut down.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn ticket(&self) -> Result<Ticket> {
        self.ticket_with(&TicketOptions::new())
    }

    /// Like [`ticket`](Self::ticket), with a direction, pages, several transfers or a deadline.
    ///
    /// # Errors
    ///
    /// - [`InvalidArgument`]: the number of transfers is 0, a byte is named twice, a region is not
    ///   published by this engine, or there are pages and no single direction.
    /// - [`OutOfRange`]: a page leaves its region.
    /// - [`Refused`]: a region's rights forbid the ticket's direction.
    /// - [`LimitExceeded`]: there are too many transfers or pages.
    /// - [`QueueFull`]: too many tickets to this peer are open, or they name too many pages.
    /// - [`Memory`]: there is no memory to hold or check the pages.
    /// - [`Draining`]: the peer is draining.
    /// - [`PeerLost`], [`PeerRestarted`]: the peer is lost or gone.
    /// - [`Closed`]: the engine has shut down.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn ticket_with(&self, options: &TicketOptions) -> Result<Ticket> {
        Ticket::new(self, options)
    }
}

impl Ticket {
    fn new(peer: &Peer, options: &TicketOptions) -> Result<Self> {
        peer.check_takes_work()?;
        let transfers = match options.transfers {
            0 => return Err(err!(InvalidArgument, "a ticket is for at least one transfer")),
            count @ ..=TICKETS => count as u32,
            _ => return Err(err!(LimitExceeded, "a ticket is for at most {TICKETS} transfers")),
        };
        let scope = options.scope(peer.runtime())?;
        let bytes = peer.ticket_bytes().permit_for(scope.size(), TICKET_BYTES_PER_PEER);
        let bytes = bytes.ok_or_else(|| {
            err!(QueueFull, "the open tickets to this peer may take only {TICKET_BYTES_PER_PEER} bytes to name their pages")
        })?;
        let permit = peer.open_tickets().permit(TICKETS);
        let permit =
            permit.ok_or_else(|| err!(QueueFull, "{TICKETS} tickets to this peer are open"))?;
        let (runtime, (promise, outcome)) = (peer.runtime().clone(), outcome::promise());
        outcome.then(|_| drop((permit, bytes)));
        // A region whose GPU memory was freed is withdrawn first, so that the peer cannot use the
        // ticket with it.
        runtime.withdraw_unmapped();
        runtime.gpu_flush.flush_before_arrival(&outcome, transfers);
        let (id, made_at) = (runtime.next_ticket(), clock::now());
        let deadline = options.deadline.map_or(NEVER, |limit| made_at + clock::nanos(limit));
        runtime.command(ToControl::Grant(
            peer.key(),
            id,
            TicketTerms { transfers, scope, made_at, deadline },
            promise,
        ));
        Ok(Self { runtime, peer: peer.key(), id, outcome })
    }

    /// What the peer passes to [`TransferBuilder::ticket`](crate::TransferBuilder::ticket).
    pub fn id(&self) -> TicketId {
        self.id
    }

    /// Returns what [`wait`](Self::wait) would if the ticket has ended, and otherwise `None`.
    pub fn poll(&self) -> Option<Result<Report>> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits until the ticket ends, and returns the report of its arrival. After any error but
    /// [`Forked`], too, the pages can be reused.
    ///
    /// # Errors
    ///
    /// - [`Revoked`]: we revoked the ticket.
    /// - [`TimedOut`]: the ticket's deadline passed, or the deadline of one of its transfers.
    /// - [`Refused`]: the peer declined the ticket, or a transfer did not keep to its direction or
    ///   its pages.
    /// - [`GivenBack`]: the ticket allows writing, and the peer gave it back.
    /// - [`Draining`]: the peer began to drain before the ticket reached it.
    /// - [`Cancelled`], [`StaleRegion`], [`NicDown`], [`Unavailable`], [`Fabric`]: the peer's
    ///   transfer failed for that reason.
    /// - [`Cuda`]: a held stream had to be released early, or the GPU could not be flushed.
    /// - [`PeerLost`], [`PeerRestarted`]: the peer is lost or gone.
    /// - [`Closed`]: the engine has shut down.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn wait(&self) -> Result<Report> {
        self.runtime.fork_guard.check().and_then(|()| self.outcome.wait())
    }

    /// Like [`wait`](Self::wait), but returns `None` if the ticket has not ended in this time. The
    /// peer may then still touch the pages.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        wait_timeout(self.runtime.fork_guard, &self.outcome, timeout)
    }

    /// Puts an [`Event::Ticket`] with this token on the queue when the ticket ends. Keep the ticket
    /// until then, since dropping it revokes it.
    ///
    /// # Errors
    ///
    /// - [`QueueFull`]: the queue has too many events, counting those still to come.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn notify(&self, queue: &Queue, token: u64) -> Result<()> {
        self.runtime.fork_guard.check()?;
        queue.expect(&self.outcome, move |result| Event::Ticket { token, result })
    }

    /// Makes a CUDA stream wait until the ticket has ended, without blocking a thread. A failure
    /// releases the stream too, so check the outcome before trusting what the stream then computes.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`]: there is no CUDA driver, or fanrail's copy kernels would wait behind the
    ///   stream.
    /// - [`LimitExceeded`]: too many of the GPU's streams are held.
    /// - [`Cuda`], [`InvalidArgument`]: CUDA refused the stream, or the stream is being captured.
    /// - [`Forked`]: the handle was inherited through `fork`.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` or `cudaStream_t`.
    pub unsafe fn hold_stream(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.runtime.hold_stream(&self.outcome, stream) }
    }

    /// Replaces the ticket's deadline by one that is this long from now. It does not wait for the
    /// peer.
    ///
    /// # Errors
    ///
    /// - [`UnknownTicket`]: it is too late. The ticket has ended, or is being taken back.
    /// - [`Closed`]: the engine has shut down.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn renew(&self, deadline: Duration) -> Result<()> {
        let deadline = clock::now() + clock::nanos(deadline);
        self.runtime.call(|done| ToControl::Renew(self.peer, self.id, deadline, done))
    }

    /// Like [`revoke`](Self::revoke), with a grace period of milliseconds, for a binding that must
    /// wait for the end on an event loop's thread.
    #[doc(hidden)]
    pub fn revoke_quickly(&self) -> &Self {
        if self.revoke().poll().is_none() {
            self.runtime.command(ToControl::Hurry(self.peer, self.id));
        }
        self
    }

    /// Starts taking the pages back, without waiting. The pages are safe once the ticket has ended,
    /// so the usual call is `ticket.revoke().wait()`. The ticket ends as [`Revoked`], or succeeds
    /// if its bytes arrived first.
    pub fn revoke(&self) -> &Self {
        if self.poll().is_none() {
            self.runtime.command(ToControl::Revoke(self.peer, self.id));
        }
        self
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _ = self.revoke().wait();
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("id", &self.id)
            .field("outcome", &self.poll())
            .finish_non_exhaustive()
    }
}
