//! The packed, staged and local paths, which carry a transfer as chunks.
//!
//! A packed or staged chunk is gathered into a slot of the sender's [ring](super::ring), written into a slot
//! that the receiver has lent, and scattered there. [`cut`] makes the chunks, [`send`] and
//! [`borrow`] are the sender's side, and [`lend`] and [`receive`] are the receiver's. A read is the
//! same in reverse: the reader lends a slot, and the owner sends.
//!
//! A loan is good for one chunk, in one epoch of the lender. So no write of a chunk is ever posted
//! twice: a failed write leads to a fence, the fence voids the loan, and the chunk is cut again.
//!
//! [`local`] has the path that needs no ring, and [`relief`] takes slots back from stalled peers.

mod borrow;
mod copies;
mod cut;
mod lend;
mod local;
mod receive;
mod relief;
mod send;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use self::borrow::Borrowed;
use self::copies::Purpose;
use self::cut::{End, Lane};
use self::lend::{Borrower, Lent};
use self::local::LocalChunk;
use self::send::Outbound;
use super::DataPlane;
use super::ring::{Remote, Ring, Slot};
use super::route::CLASSES;
use super::transfer::Parent;
use crate::metrics::Wait;
use crate::os::clock::{MILLISECOND, NEVER, Nanos};
use crate::proto::events::{FromWorker, NewRing};
use crate::proto::io::{Copier, CopyId, DataTransport};
use crate::proto::path_choice::PathPlan;
use crate::proto::wire::{ChunkKey, ChunkMessage, RING_SLOTS};
use crate::types::RingKind;

/// A peer is asked this often at most how busy its GPU is.
const GPU_WAIT_PERIOD: Nanos = MILLISECOND;

pub struct Chunks {
    rings: [Option<Ring>; 2],
    /// For each kind of ring, the loan of each slot.
    loans: [Vec<Option<Lent>>; 2],
    copies: FxHashMap<CopyId, Purpose>,
    /// Chunks, loans and copies are numbered from this one series.
    ids_made: u64,
    /// For each class, the links whose lane has something to do, in the order of their turns.
    /// `may_serve` says whether any of them may be able to do it now.
    lanes: [VecDeque<usize>; CLASSES],
    may_serve: bool,
    /// The links whose loans are to be looked at.
    touched: Vec<usize>,
    /// When to look for loans that are no longer used.
    sweep_at: Nanos,
    /// The chunks of our own transfers that have not ended.
    portions: usize,
    header: Vec<u8>,
}

/// The chunks of one link.
#[derive(Default)]
pub struct LinkChunks {
    lanes: [Lane; CLASSES],
    outbound: Vec<Outbound>,
    local: Vec<LocalChunk>,
    /// The copies that we make for the peer's local writes, by the peer's numbers.
    pulls: FxHashMap<u64, CopyId>,
    /// By the kind of the peer's ring, and by the kind of ours.
    borrowed: [Borrowed; 2],
    borrowers: [Borrower; 2],
    /// When we sent a `Recall` that has not been answered. Until then the link gets no slot.
    recalled_at: Option<Nanos>,
    /// For each transfer, how often a route has failed under its chunks since the link last carried one.
    route_failures: FxHashMap<Parent, u8>,
    is_touched: bool,
    gpu_wait: Nanos,
    asked_at: Nanos,
}

impl Chunks {
    pub fn new() -> Self {
        let (rings, copies, lanes, touched, header) = Default::default();
        Self {
            rings,
            loans: [(); 2].map(|()| (0..RING_SLOTS).map(|_| None).collect()),
            copies,
            ids_made: 0,
            lanes,
            may_serve: false,
            touched,
            sweep_at: NEVER,
            portions: 0,
            header,
        }
    }

    fn next_id(&mut self) -> u64 {
        self.ids_made += 1;
        self.ids_made
    }

    pub fn add_ring(&mut self, kind: RingKind, ring: NewRing) {
        self.rings[kind as usize] = Some(Ring::new(kind, ring));
    }

    pub fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }

    /// The copies and the chunks of our own that are under way.
    pub fn work(&self) -> usize {
        self.copies.len() + self.portions
    }

    pub fn has_loans(&self) -> bool {
        self.rings.iter().flatten().any(Ring::has_loans)
    }

    /// Something has changed that a lane may have waited for.
    pub fn wake_lanes(&mut self) {
        self.may_serve = true;
    }

    pub fn forget_link(&mut self, link: usize) {
        self.lanes.iter_mut().for_each(|lanes| lanes.retain(|&listed| listed != link));
    }

    /// The ring that a slot was taken from.
    fn ring_of(&mut self, slot: &Slot) -> &mut Ring {
        self.rings[slot.kind as usize].as_mut().expect("a ring is never removed")
    }

    fn give_back(&mut self, slot: Slot) {
        self.ring_of(&slot).give_back(slot);
        self.may_serve = true;
    }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Moves chunks on, and returns whether any moved. Carriers are admitted only here, so never in
    /// the middle of a walk over the older transfers.
    pub(super) fn advance_chunks(&mut self, now: Nanos) -> bool {
        let served = self.chunks.may_serve && self.serve_lanes(now);
        let copied = self.chunks.is_copying() && self.poll_copies(now);
        let is_touched = !self.chunks.touched.is_empty();
        while let Some(index) = self.chunks.touched.pop() {
            if let Some(link) = self.links.get_mut(index) {
                link.chunks.is_touched = false;
                self.send_gathered(index, now);
                self.review_loans(index);
            }
        }
        served || copied || is_touched
    }

    /// Whether the next turn has chunks to move on, though no event has come.
    pub(super) fn has_chunk_work(&self) -> bool {
        !self.chunks.touched.is_empty()
            || self.chunks.is_copying() && self.copier.has_work()
            || self.chunks.may_serve && self.chunks.lanes.iter().any(|it| !it.is_empty())
    }

    /// Has a link's chunks and loans looked at in this turn or the next.
    pub(super) fn touch(&mut self, link: usize) {
        self.chunks.may_serve = true;
        if !std::mem::replace(&mut self.links[link].chunks.is_touched, true) {
            self.chunks.touched.push(link);
        }
    }

    fn remote(&self, link: usize) -> Remote {
        (self.links[link].peer, self.links[link].worker)
    }

    fn tell(&mut self, (peer, worker): Remote, message: ChunkMessage) {
        self.outputs.push(FromWorker::Chunks(peer, worker, message));
    }

    /// Whether a link's peer is neither lost nor leaving.
    fn is_present(&self, link: usize) -> bool {
        self.peers[&self.links[link].peer].failure.is_none()
    }

    pub(super) fn on_chunk_message(&mut self, from: Remote, message: ChunkMessage, now: Nanos) {
        use ChunkMessage::*;
        let link = self.peers.contains_key(&from.0).then(|| self.link(from.0, from.1));
        match (message, link) {
            // A peer that we have forgotten still returns its loans, and waits for our answers.
            (Filled(id), _) => self.on_filled(from, id, now),
            (Return(id, cause), _) => self.on_return(from, id, cause, now),
            (Cancel(ChunkKey::Loan(id)), _) => self.cancel_scatter(from, id, now),
            (Cancel(ChunkKey::Local(number)), _) => self.cancel_pull(from, number),
            (Lend { loan, .. } | Fetch(_, loan, _), _)
                if !link.is_some_and(|link| self.is_present(link)) =>
            {
                self.tell(from, Return(loan.id, None))
            }
            (_, None) | (Unknown, _) => {}

            (Want { ring, slots, priority }, Some(link)) => {
                self.on_want(link, ring, (slots.into(), priority), now)
            }
            (Lend { ring, loan, standing }, Some(link)) => self.on_lend(link, ring, loan, standing),
            (Recall, Some(link)) => {
                self.give_back_loans(link, now);
                self.tell(from, Recalled);
            }
            (Recalled, Some(link)) => {
                self.links[link].chunks.recalled_at = None;
                self.chunks.may_serve = true;
            }
            (Fetch(ring, loan, chunk), Some(link)) => self.on_fetch(link, ring, loan, chunk, now),
            (Pull(number, chunk), Some(link)) => self.on_pull(link, number, chunk),
            (Confirm(number, chunk), Some(_)) => self.on_confirm(from, number, chunk),
            (Stopping(key), Some(link)) => self.links[link].chunks.await_answer(key),
            (Done(ChunkKey::Loan(id), verdict), Some(link)) => self.on_done(link, id, verdict, now),
            (Done(ChunkKey::Local(number), verdict), Some(link)) => {
                self.on_local_done(link, number, verdict, now)
            }
            (AskGpuWait, Some(_)) => {
                let wait = self.copier.gpu_wait();
                self.tell(from, GpuWait(wait));
            }
            (GpuWait(wait), Some(link)) => self.links[link].chunks.gpu_wait = wait,
        }
    }

    /// Takes the direct path instead of the rings while the copies would wait for the models'
    /// kernels for longer than packing saves.
    pub(super) fn avoid_busy_gpus(&mut self, link: usize, plan: PathPlan, now: Nanos) -> PathPlan {
        let PathPlan::Rings { ours, theirs, gain: Some(gain), .. } = plan else { return plan };
        let mut wait = if ours == RingKind::Gpu { self.copier.gpu_wait() } else { 0 };
        let chunks = &mut self.links[link].chunks;
        if theirs == RingKind::Gpu {
            wait = wait.saturating_add(chunks.gpu_wait);
            if now >= chunks.asked_at + GPU_WAIT_PERIOD {
                chunks.asked_at = now;
                self.tell(self.remote(link), ChunkMessage::AskGpuWait);
            }
        }
        if wait > gain { PathPlan::Direct } else { plan }
    }

    /// Stops the chunks of a transfer that has failed.
    ///
    /// The transfer then waits for each copy that the owner may be making, so that nothing is written
    /// after the failure has been reported. It waits past its grace period only for an owner that has
    /// said that it is stopping the copy.
    pub(super) fn halt_transfer(&mut self, index: usize, now: Nanos) {
        let transfer = &mut self.transfers[index];
        let Some(failure) = transfer.failure.as_ref().filter(|_| transfer.portions > 0) else {
            return;
        };
        let (link, is_late) = (transfer.link, failure.is_grace_over);
        // The transfer, and so its link, must outlive this call.
        transfer.portions += 1;
        self.halt_reads(index, now);
        self.halt_local(link, index, now);
        let is_ours = |it: &&Outbound| it.portion.is_some_and(|it| it.transfer == index);
        let ids: Vec<u64> =
            self.links[link].chunks.outbound.iter().filter(is_ours).map(|it| it.id).collect();
        ids.into_iter().for_each(|id| self.halt(link, id, now));
        if is_late {
            let is_present = self.is_present(link);
            let is_given_up = |halt: Halt| halt == Halt::Asked || !is_present;
            let LinkChunks { outbound, local, .. } = &mut self.links[link].chunks;
            let sent = outbound
                .extract_if(.., |it| is_ours(&&*it) && it.loan.is_some() && is_given_up(it.halt));
            let mut portions: Vec<_> = sent.filter_map(|it| it.portion).collect();
            let asked = local.extract_if(.., |it| {
                it.portion.transfer == index && it.copy.is_none() && is_given_up(it.halt)
            });
            portions.extend(asked.map(|it| it.portion));
            portions.into_iter().for_each(|portion| self.end_portion(portion, End::Again, now));
        }
        self.transfers[index].portions -= 1;
    }

    /// What a transfer's oldest chunk waits for, or the index of the carrier that knows.
    pub(super) fn wait_of_chunks(&self, index: usize) -> Option<Result<Wait, usize>> {
        let chunks = &self.links[self.transfers[index].link].chunks;
        let is_ours = |it: &&Outbound| it.portion.is_some_and(|it| it.transfer == index);
        if let Some(chunk) = chunks.outbound.iter().find(is_ours) {
            return Some(self.carrier_of(chunk).map_or_else(|| Ok(chunk.wait()), Err));
        }
        let local = chunks.local.iter().find(|it| it.portion.transfer == index);
        let is_copying = local.map(|it| it.copy.is_some()).or_else(|| {
            let mut loans = self.chunks.loans.iter().flatten().flatten();
            loans.find(|it| it.reads_for(index)).map(Lent::is_copying)
        })?;
        Some(Ok(if is_copying { Wait::Copy } else { Wait::Peer }))
    }

    /// The slots that are taken, apart from those that wait for a fence because their borrower is
    /// gone.
    #[cfg(test)]
    pub fn slots_in_use(&self) -> usize {
        let loans = self.chunks.loans.iter().flatten().flatten();
        let set_aside = loans.filter(|it| !self.peers.contains_key(&it.remote.0)).count();
        self.chunks.rings.iter().flatten().map(Ring::taken).sum::<usize>() - set_aside
    }
}

/// How far the stopping of a chunk has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Halt {
    No,
    Asked,
    /// The owner has said that it is stopping its copy, and will answer.
    Promised,
}

impl LinkChunks {
    fn await_answer(&mut self, key: ChunkKey) {
        let sent = self
            .outbound
            .iter_mut()
            .filter_map(|it| Some((ChunkKey::Loan(it.loan?.id), &mut it.halt)));
        let local = self.local.iter_mut().map(|it| (ChunkKey::Local(it.number), &mut it.halt));
        if let Some((_, halt @ Halt::Asked)) = sent.chain(local).find(|it| it.0 == key) {
            *halt = Halt::Promised;
        }
    }
}
