//! Tells an owner that a ticket's bytes have come by the immediate data of the writes themselves.
//!
//! The `Released` message still follows. It is all that the owner gets of a transfer of many writes,
//! and of one whose immediate data a fence has discarded.

use std::ops::ControlFlow;

use super::DataPlane;
use super::links::Link;
use super::op_table::Piece;
use super::post::{piece_bytes, routes_to_fill};
use crate::layout::Cursor;
use crate::os::clock::{MILLISECOND, Nanos};
use crate::proto::events::FromWorker;
use crate::proto::io::{Arrival, Copier, DataTransport};
use crate::proto::path_choice::PathPlan;
use crate::proto::rights::Arrived;
use crate::proto::submission::Submission;
use crate::proto::wire::{Immediate, Subject, TICKET_WRITES};
use crate::types::{Direction, TransferId};

/// A control thread stays awake for longer than this after it has heard of a transfer.
const ANNOUNCEMENT_GAP: Nanos = MILLISECOND;

/// A write's pieces, if they are few enough to carry immediate data.
fn few_pieces(submission: &Submission, routes: usize) -> Option<Vec<Piece>> {
    let most = piece_bytes(submission.priority, submission.bytes.div_ceil(routes));
    (1..=TICKET_WRITES * most).contains(&submission.bytes).then_some(())?;
    let mut pieces = Vec::with_capacity(TICKET_WRITES + 1);
    for (part, layout) in (0..).zip(submission.parts.iter().map(|part| &part.layout)) {
        Cursor::default().walk(layout, usize::MAX, most, |next| {
            pieces.push(Piece { part, len: next.len as u32, local: next.src, remote: next.dst });
            if pieces.len() > TICKET_WRITES {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        (pieces.len() <= TICKET_WRITES).then_some(())?;
    }
    Some(pieces)
}

impl Link {
    /// Has a message go ahead of a ticket's `Released`. It wakes both control threads, and leaves the
    /// code that sends and receives in their caches.
    pub(super) fn announce(&mut self, now: Nanos) -> Option<FromWorker> {
        (now >= self.announced_at + ANNOUNCEMENT_GAP).then(|| {
            self.announced_at = now;
            FromWorker::Underway(self.peer)
        })
    }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Decides how the owner learns of a write whose last bytes may now go. `is_whole` says that its
    /// first bytes have not gone before.
    pub(super) fn plan_arrival(&mut self, index: usize, is_whole: bool, now: Nanos) {
        let transfer = &mut self.transfers[index];
        let (submission, link) = (&transfer.submission, &mut self.links[transfer.link]);
        if submission.ticket.is_none() || submission.direction == Direction::Read {
            return;
        }
        let is_tagged = self.capabilities.has_immediates && submission.plan == PathPlan::Direct;
        if let Some(tag) = submission.tag.filter(|_| is_tagged) {
            let class = submission.priority.class();
            let other_links = self.ready[class].len().saturating_sub(link.is_ready[class].into());
            let routes = routes_to_fill(link.routes.len(), other_links);
            match is_whole.then(|| few_pieces(submission, routes)).flatten() {
                Some(pieces) => transfer.set_pieces(pieces, Some(Subject::Ticket(tag))),
                None => transfer.heads_up = Some(tag),
            }
        } else if !matches!(submission.plan, PathPlan::Rings { .. }) {
            self.outputs.extend(link.announce(now));
        }
    }

    pub(super) fn on_arrival(&mut self, Arrival { immediate, len }: Arrival, now: Nanos) {
        let Some(write) = Immediate::decode(immediate) else { return };
        match write.subject {
            Subject::Loan(id) => self.on_slot_write(id, write, now),
            Subject::Ticket(tag) if write == Immediate::heads_up(tag) => {
                self.outputs.push(FromWorker::ExpectMessage);
                self.rights.expect_end(tag);
            }
            // The ticket's report needs the bytes.
            Subject::Ticket(_) if len == 0 => {}
            Subject::Ticket(tag) => {
                let emulated = self.capabilities.emulates_writes;
                if let Some(it) = self.rights.count_write((tag, write), len as usize, emulated, now)
                {
                    self.report_arrival(it);
                }
            }
        }
    }

    pub(super) fn report_arrival(&mut self, Arrived { peer, ticket, report, promise }: Arrived) {
        self.outputs.push(FromWorker::Arrived(peer, ticket, report.clone()));
        self.successes.push((promise, report));
    }

    /// The owner has ended a ticket by our immediate data, so nothing may be posted again.
    pub(super) fn on_arrived(&mut self, id: TransferId, now: Nanos) {
        let Some(&index) = self.by_id.get(&id) else { return };
        let transfer = &mut self.transfers[index];
        if (transfer.submission.plan, transfer.submission.direction)
            == (PathPlan::Direct, Direction::Write)
        {
            (transfer.has_arrived, transfer.needs_fence) = (true, 0);
            transfer.undelivered_bytes -=
                transfer.retry.drain(..).map(|it| it.len as usize).sum::<usize>();
            self.try_finish(index, now);
        }
    }
}
