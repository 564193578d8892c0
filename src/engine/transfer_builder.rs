//! Checking a transfer, and handing it to a worker.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::counter::{Conditions, Counter, Pace};
use super::transfer::{Carrier, Transfer};
use super::{Peer, Region, RemoteRegion};
#[cfg(doc)]
use crate::error::ErrorKind::*;
use crate::error::{Error, Result, err};
#[cfg(feature = "files")]
use crate::files::{self, TransferTracker};
use crate::gpu;
use crate::layout::{Extent, Layout};
use crate::limits::{PIECES, TRANSFERS};
use crate::os::process::ForkGuard;
use crate::os::{clock, heap, outcome};
use crate::proto::directory::Entry;
use crate::proto::events::{ToControl, ToWorker};
use crate::proto::path_choice::{PathChoice, SidePaths};
use crate::proto::submission::{Part, Submission};
use crate::runtime::Runtime;
use crate::types::{Access, Device, Direction, Path, Priority, TicketId, TransferId, WorkerId};

/// How many of a transfer's parts are sampled to estimate how well its pieces merge.
const SAMPLED_PARTS: usize = 4;

/// A transfer that has not been submitted. [`Peer::write`] and [`Peer::read`] make one, and so do
/// the same methods of a [`File`](crate::File).
///
/// The methods keep the first error that they meet, and `submit` returns it.
#[must_use = "nothing moves until `submit` is called"]
pub struct TransferBuilder<'a, Target = Peer> {
    pub(super) target: &'a Target,
    fork_guard: ForkGuard,
    pub(super) direction: Direction,
    parts: Vec<Part>,
    /// The parts of a transfer with a file, which leaves `parts` empty.
    #[cfg(feature = "files")]
    pub(super) file_parts: FileParts,
    pub(super) bytes: usize,
    pieces: usize,
    /// Masks of the workers that all the regions so far are registered with: ours, and the peer's.
    workers: (u64, u64),
    pub(super) merged_pieces: usize,
    /// The paths that our regions allow, and those that the peer's allow.
    ends: (SidePaths, SidePaths),
    required: Option<Path>,
    forbidden: u8,
    pub(super) conditions: Conditions,
    needs_ticket: bool,
    ticket: Option<TicketId>,
    pub(super) deadline: Option<Duration>,
    pub(super) priority: Priority,
    pub(super) error: Option<Error>,
}

/// The parts and options that only a transfer with a file has.
#[cfg(feature = "files")]
#[derive(Default)]
pub struct FileParts {
    pub parts: Vec<files::FilePart>,
    pub device: Option<Device>,
    pub regions: Vec<Arc<TransferTracker>>,
    pub engines: Vec<Arc<Runtime>>,
    /// The file offset at which the furthest piece ends.
    pub end: usize,
    pub is_durable: bool,
}

impl Peer {
    /// Prepares a one-sided write from our memory into the peer's. Nothing moves until
    /// [`submit`](TransferBuilder::submit), which also reports any error.
    ///
    /// ```
    /// use fanrail::{Access, Device, Engine, Pages, Priority};
    ///
    /// let engine = Engine::builder().provider("tcp").build()?;
    /// let (from, to) = (engine.alloc(Device::Host, 1 << 20)?, engine.alloc(Device::Host, 1 << 20)?);
    /// to.publish("kv", Access::Write)?;
    ///
    /// let peer = engine.connect(engine.address())?;
    /// let write = peer.write(&from, &peer.region("kv")?, Pages::new(4096, [7, 2], [0, 1]));
    /// let transfer = write.priority(Priority::Urgent).submit()?;
    /// assert_eq!(transfer.wait()?.bytes, 8192);
    /// # Ok::<(), fanrail::Error>(())
    /// ```
    pub fn write(
        &self,
        src: &Region,
        dst: &RemoteRegion,
        layout: impl Into<Layout>,
    ) -> TransferBuilder<'_> {
        TransferBuilder::new(self, self.runtime().fork_guard, Direction::Write)
            .and(src, dst, layout)
    }

    /// Prepares a one-sided read from the peer's memory into ours. As for a write, our region comes
    /// first; the layout's source is the peer's.
    pub fn read(
        &self,
        dst: &Region,
        src: &RemoteRegion,
        layout: impl Into<Layout>,
    ) -> TransferBuilder<'_> {
        TransferBuilder::new(self, self.runtime().fork_guard, Direction::Read).and(dst, src, layout)
    }
}

impl<'a, Target> TransferBuilder<'a, Target> {
    pub(super) fn new(target: &'a Target, fork_guard: ForkGuard, direction: Direction) -> Self {
        Self {
            target,
            fork_guard,
            #[cfg(feature = "files")]
            file_parts: FileParts::default(),
            direction,
            parts: Vec::new(),
            bytes: 0,
            pieces: 0,
            workers: (u64::MAX, u64::MAX),
            merged_pieces: 0,
            ends: Default::default(),
            required: None,
            forbidden: 0,
            conditions: Conditions::default(),
            needs_ticket: false,
            ticket: None,
            deadline: None,
            priority: Priority::default(),
            error: None,
        }
    }

    /// Fails the transfer this long after it is submitted, instead of after the engine's default.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = Some(limit);
        self
    }

    /// Sets how the transfer shares the NICs, or the disk, with other transfers.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Takes this path or fails, instead of letting the engine choose.
    pub fn path(mut self, path: Path) -> Self {
        self.required = Some(path);
        self
    }

    /// Never takes this path.
    pub fn forbid(mut self, path: Path) -> Self {
        self.forbidden |= 1 << path as u8;
        self
    }

    /// Moves nothing until a CUDA event has happened. The deadline runs meanwhile.
    ///
    /// # Safety
    ///
    /// `event` is a `CUevent` or `cudaEvent_t` that stays alive until the transfer has ended.
    /// Recording it again before then makes the transfer wait for that instead.
    pub unsafe fn after_event(self, event: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        self.after(|| unsafe { gpu::Event::borrow(event) })
    }

    /// Moves nothing until the work that is on a CUDA stream now has finished.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` or `cudaStream_t`.
    pub unsafe fn after_stream(self, stream: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        self.after(|| unsafe { gpu::Event::record(stream) })
    }

    fn after(mut self, event: impl FnOnce() -> Result<gpu::Event>) -> Self {
        let add =
            |event| heap::push(&mut self.conditions.events, event, "the events of a transfer");
        let added = self.fork_guard.check().and_then(|()| event()).and_then(add);
        self.error = self.error.or(added.err());
        self
    }

    /// Holds the layers back, and releases `layers_per_step` more for each step that the counter
    /// rises past `start`.
    ///
    /// Layers are counted through the parts in order, and a part without layers counts as one. So
    /// with a K region and a V region for each layer of the model, `layers_per_step` is 2.
    pub fn layer_by_layer(mut self, counter: &Counter, start: u32, layers_per_step: usize) -> Self {
        if layers_per_step == 0 {
            self.error =
                self.error.or(Some(err!(InvalidArgument, "a step lets at least one layer go")));
        }
        self.conditions.pace = Some(Pace { counter: counter.clone(), start, layers_per_step });
        self
    }

    /// Runs `add` unless there is an error already. An error is kept, with the number of its part.
    ///
    /// The builder is large, and each call that is not inlined would move it twice.
    #[inline(always)]
    pub(super) fn adding(mut self, part: usize, add: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        if self.error.is_none() {
            self.error = add(&mut self).err().map(|error| match part {
                0 => error,
                part => Error::new(error.kind(), format!("in part {part}: {error}")),
            });
        }
        self
    }

    /// Adds a part to the transfer's totals, and checks the limits and the part's pieces.
    pub(super) fn count(&mut self, layout: &Layout, extent: Extent, part: usize) -> Result<()> {
        self.pieces = self.pieces.saturating_add(extent.pieces.max(1));
        if self.pieces > PIECES {
            return Err(err!(
                LimitExceeded,
                "{} pieces are over the limit of {PIECES} in a transfer",
                self.pieces
            ));
        }
        self.bytes = self.bytes.saturating_add(extent.bytes);
        if self.bytes == usize::MAX {
            return Err(err!(OutOfRange, "the transfer's length overflows"));
        }
        layout.check_pieces()?;
        // Parts of one transfer are much alike, so the first few stand for the rest.
        self.merged_pieces += match part {
            0..SAMPLED_PARTS => layout.merged_pieces(),
            _ => {
                (self.merged_pieces * extent.pieces).div_ceil((self.pieces - extent.pieces).max(1))
            }
        };
        self.conditions.layers = self.conditions.layers.saturating_add(layout.layers());
        Ok(())
    }

    pub(super) fn allows(&self, path: Path) -> bool {
        self.required.is_none_or(|it| it == path) && self.forbidden >> path as u8 & 1 == 0
    }
}

impl<'a> TransferBuilder<'a> {
    /// Adds another pair of regions to the same transfer, such as the next layer's.
    #[inline]
    pub fn and(self, local: &Region, remote: &RemoteRegion, layout: impl Into<Layout>) -> Self {
        let part = self.parts.len();
        self.adding(part, |this| this.add(local, remote, layout.into()))
    }

    fn add(&mut self, local: &Region, remote: &RemoteRegion, layout: Layout) -> Result<()> {
        let (runtime, export) = (self.target.runtime(), remote.export());
        let (id, workers, paths) =
            local.for_transfer(runtime, self.direction == Direction::Read)?;
        if remote.owner() != (runtime.serial, self.target.key()) {
            return Err(err!(
                StaleRegion,
                "{remote:?} belongs to another peer, or an earlier one at this address"
            ));
        }
        if remote.is_stale() {
            return Err(err!(StaleRegion, "the peer has withdrawn {remote:?}"));
        }
        let extent = match (self.direction, export.access) {
            (Direction::Write, Access::Read) => {
                return Err(err!(Refused, "{remote:?} may only be read"));
            }
            (Direction::Read, Access::Write) => {
                return Err(err!(Refused, "{remote:?} may only be written"));
            }
            (Direction::Write, _) => layout.check(local.size(), export.len)?,
            (Direction::Read, _) => layout.check(export.len, local.size())?,
        };
        self.count(&layout, extent, self.parts.len())?;
        self.workers = (self.workers.0 & workers, self.workers.1 & export.workers);
        if self.workers.0 == 0 || self.workers.1 == 0 {
            let side = if self.workers.0 == 0 { "local" } else { "remote" };
            return Err(err!(
                InvalidArgument,
                "the {side} regions share no worker; use a transfer for each GPU"
            ));
        }
        self.needs_ticket |= export.needs_ticket;
        self.ends.0.add(paths, local.device() != Device::Host);
        self.ends.1.add(&export.paths, export.device != Device::Host);
        let source = if self.direction == Direction::Write { paths } else { &export.paths };
        let source = self.ends.0.is_near(&self.ends.1).then(|| source.share.clone()).flatten();
        heap::push(
            &mut self.parts,
            Part { local: id, remote: export.id, layout, source },
            "the parts of a transfer",
        )
    }

    /// Runs the transfer under a ticket that the peer has made for us, so that the peer learns the
    /// outcome.
    pub fn ticket(mut self, id: TicketId) -> Self {
        self.ticket = Some(id);
        self
    }

    pub(super) fn peer(&self) -> &'a Peer {
        self.target
    }

    /// Checks the transfer and hands it to a worker, without waiting. The local bytes belong to the
    /// transfer until it ends.
    ///
    /// If this call fails, no byte has moved and the transfer's ticket is still open. Submit again,
    /// or [`decline`](Peer::decline) the ticket.
    ///
    /// # Errors
    ///
    /// - [`OutOfRange`]: a piece leaves its region or its layer.
    /// - [`InvalidArgument`]: the layout is malformed or overlaps itself in the destination, a
    ///   region belongs to another engine, or the regions share no worker.
    /// - [`StaleRegion`]: a region has been withdrawn, closed or unmapped, or belongs to another
    ///   peer.
    /// - [`Refused`]: a region's rights forbid the transfer, or the region needs a ticket.
    /// - [`Unavailable`]: no allowed path can carry the transfer.
    /// - [`LimitExceeded`]: the transfer has too many pieces.
    /// - [`QueueFull`]: too many transfers are running. Try again later.
    /// - [`Memory`]: there is no memory to hold or check the layout.
    /// - [`Cuda`], [`InvalidArgument`]: CUDA refused the stream or the event, or the stream is
    ///   being captured.
    /// - [`Draining`]: the peer is draining, and the transfer has no ticket.
    /// - [`PeerLost`], [`PeerRestarted`]: the peer is lost or gone.
    /// - [`Closed`]: the engine has shut down.
    /// - [`Forked`]: the handle was inherited through `fork`.
    pub fn submit(self) -> Result<Transfer> {
        let runtime = self.target.runtime();
        if self.ticket.is_some() { self.target.check() } else { self.target.check_takes_work() }?;
        self.error.map_or(Ok(()), Err)?;
        if self.needs_ticket && self.ticket.is_none() {
            return Err(err!(Refused, "the peer's region takes only transfers with a ticket"));
        }
        let permit = runtime.transfers.permit(TRANSFERS);
        let permit =
            permit.ok_or_else(|| err!(QueueFull, "{TRANSFERS} transfers have yet to end"))?;
        let (id, now) = (TransferId(runtime.next_id()), clock::now());
        let turn = if self.workers.0.count_ones() + self.workers.1.count_ones() > 2 {
            runtime.next_turn()
        } else {
            0
        };
        let (worker, remote_worker) = (pick(self.workers.0, turn), pick(self.workers.1, turn));
        let (plan, fallback) = PathChoice {
            direction: self.direction,
            ours: &self.ends.0,
            theirs: &self.ends.1,
            bytes: self.bytes,
            pieces: self.pieces,
            merged_pieces: self.merged_pieces,
            steps: self
                .conditions
                .pace
                .as_ref()
                .map_or(1, |it| self.conditions.layers / it.layers_per_step),
            nic_rates: runtime
                .workers
                .get(worker.into())
                .expect("a region's workers exist")
                .nic_rates,
            may_stage: runtime.settings.may_stage(),
            required: self.required,
            forbidden: self.forbidden,
        }
        .decide()?;
        let (promise, outcome) = outcome::promise();
        let gate = self.conditions.into_gate(&outcome)?;
        let copies = matches!(plan.path(), Path::Packed | Path::Staged);
        if copies && self.ends.0.has_gpu && gate.is_none() {
            runtime.workers.get(worker.into()).inspect(|worker| worker.expect_gpu_copy());
        }
        if self.direction == Direction::Read && !runtime.gpu_flush.is_empty() {
            runtime.gpu_flush.flush_before_arrival(&outcome, 1);
        }
        let is_unwatched = self.direction == Direction::Write && self.ticket.is_none();
        let receipt = is_unwatched.then(|| runtime.peer_writes.add(runtime.fork_guard, &outcome));
        let job = Submission {
            id,
            peer: self.target.key(),
            worker,
            remote_worker,
            direction: self.direction,
            priority: self.priority,
            parts: self.parts,
            bytes: self.bytes,
            plan,
            fallback,
            gate,
            ticket: self.ticket,
            tag: None,
            submitted_at: now,
            deadline: now + self.deadline.map_or(runtime.settings.deadline, clock::nanos),
            permit: Some(permit),
            promise,
        };
        let start = |job| runtime.workers.send(worker, ToWorker::Start(job));
        if self.ticket.is_none() {
            start(job);
        } else if let Some((job, why)) = self.target.grants().claim(job, start) {
            runtime.command(ToControl::Unclaimed(job, why));
        }
        let carrier = Carrier::Network(runtime.clone(), self.target.key(), worker, id);
        Ok(Transfer { fork_guard: runtime.fork_guard, carrier, outcome, receipt })
    }
}

/// Picks one of the workers in the mask, in round-robin order.
fn pick(workers: u64, turn: u32) -> WorkerId {
    let rest = (0..turn % workers.count_ones()).fold(workers, |rest, _| rest & (rest - 1));
    rest.trailing_zeros() as WorkerId
}
