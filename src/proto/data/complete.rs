//! Accounts for operations that have completed, failed or been discarded.

use super::op_table::{Delivered, PostedOp};
use super::route::{Health, Route};
use super::snapshot::cause;
use super::{DataPlane, Phase};
use crate::error::err;
use crate::metrics::count;
use crate::os::clock::Nanos;
use crate::proto::events::FromWorker;
use crate::proto::io::{Copier, DataTransport, Fault, UNREAD_ARRIVALS};
use crate::types::Direction;

/// A transfer fails once this many routes in a row have answered probes and then failed its pieces.
const MOST_ROUTE_FAILURES: u8 = 16;

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Reaps until every arrival that was waiting has been read.
    pub(super) fn reap_all(&mut self, now: Nanos) {
        _ = (0..UNREAD_ARRIVALS).all(|_| self.reap(now).is_some());
    }

    /// Returns `None` if the rails had nothing, and otherwise whether any bytes made progress.
    pub(super) fn reap(&mut self, now: Nanos) -> Option<bool> {
        if self.phase == Phase::Closed {
            return None;
        }
        let mut completions = std::mem::take(&mut self.completions);
        let (mut any, mut is_empty) = (false, true);
        for rail in 0..self.op_tables.len() {
            self.transport.reap(rail, &mut completions, &mut self.arrivals);
            is_empty &= completions.is_empty();
            // Neighbouring completions mostly come from one batch, and are accounted for together.
            let mut rest = &completions[..];
            while let Some(first) = rest.first() {
                let run = self.op_tables[rail].remove_delivered(rest);
                rest = &rest[run.ops.max(1)..];
                if run.ops > 0 {
                    any = true;
                    self.delivered(run, now);
                } else if let Some(&op) = self.op_tables[rail].remove(first.slot) {
                    any |= op.owner.transfer.is_some();
                    self.complete_one(&op, first.fault.map_or(Ok(()), |it| Err(Some(it))), now);
                }
            }
            completions.clear();
        }
        self.completions = completions;
        if !self.arrivals.is_empty() {
            // The process may have been stopped since this turn began.
            if self.clock.is_some_and(|clock| clock() - now > self.tuning.stall_limit()) {
                self.void_chunks(now);
            }
            let mut arrivals = std::mem::take(&mut self.arrivals);
            arrivals.drain(..).for_each(|arrival| self.on_arrival(arrival, now));
            self.arrivals = arrivals;
            return Some(true);
        }
        (!is_empty).then_some(any)
    }

    /// A probe has ended, or a piece has failed. `Err(None)` means that it was discarded.
    pub(super) fn complete_one(
        &mut self,
        slot: &PostedOp,
        end: Result<(), Option<Fault>>,
        now: Nanos,
    ) {
        match slot.owner.transfer {
            Some(transfer) => self.piece_failed(transfer as usize, slot, end.err().flatten(), now),
            None => self.probe_ended(slot.owner.route as usize, end, now),
        }
    }

    fn delivered(&mut self, Delivered { owner, ops, bytes, cost }: Delivered, now: Nanos) {
        let Some(index) = owner.transfer.map(|index| index as usize) else { return };
        let (transfer, route) =
            (&mut self.transfers[index], &mut self.routes[owner.route as usize]);
        let class = transfer.class();
        route.refund(class, ops, cost);
        route.learn(class, cost, owner.posted_at, now);
        let (traffic, latency) =
            (&mut self.nics[route.rail].traffic, now.saturating_sub(owner.posted_at));
        route.carried.add(bytes, ops, latency);
        traffic.add_bytes(transfer.submission.direction, bytes);
        traffic.latency.record(latency, ops as u64);
        transfer.operations += ops as u64;
        self.in_flight -= ops;
        transfer.in_flight -= ops;
        transfer.undelivered_bytes -= bytes;
        // A chunk whose header always lands and whose payload never does makes no progress.
        if transfer.carried.is_none() {
            transfer.route_failures = 0;
        }
        let is_drained = transfer.in_flight == 0;
        if route.link.is_none() {
            self.free_route_if_idle(owner.route as usize);
        }
        if is_drained {
            self.try_finish(index, now);
        }
    }

    /// A piece failed, or was discarded with its endpoint. It will be posted again, unless it is a
    /// chunk's.
    ///
    /// A write may still be on its way, and would land after the transfer had ended. So the link
    /// carries nothing more until the peer has closed the endpoints that the write was aimed at.
    fn piece_failed(&mut self, index: usize, slot: &PostedOp, fault: Option<Fault>, now: Nanos) {
        let route_index = slot.owner.route as usize;
        let (transfer, route) = (&mut self.transfers[index], &mut self.routes[route_index]);
        route.refund(transfer.class(), 1, Route::cost(slot.piece.len));
        count(&mut self.nics[route.rail].traffic.errors, cause(fault), 1);
        self.in_flight -= 1;
        transfer.in_flight -= 1;
        transfer.immediate = None;
        match transfer.has_arrived {
            true => transfer.undelivered_bytes -= slot.piece.len as usize,
            false => transfer.retry.push(slot.piece),
        }
        let is_carrier = transfer.carried.as_mut().map(|it| it.is_dirty = true).is_some();

        let link = &mut self.links[transfer.link];
        let may_land = transfer.submission.direction == Direction::Write && !transfer.has_arrived;
        if may_land && route.epoch > link.closed {
            transfer.needs_fence = transfer.needs_fence.max(route.epoch);
            // If our own rotation came late, the peer must still get its half of the grace period.
            let answer_by = now + self.tuning.grace / 2;
            if let Some(failure) = transfer.failure.as_mut().filter(|it| it.grace_ends < answer_by)
            {
                self.failing.remove(&(failure.review_at, index));
                (failure.grace_ends, failure.is_grace_over) = (answer_by, false);
                self.failing.insert((failure.plan_review(self.tuning.grace, now), index));
            }
            if route.epoch > link.fence_requested {
                link.fence_requested = route.epoch;
                self.outputs.push(FromWorker::FenceNeeded(link.peer, link.worker, route.epoch));
            }
        }
        self.enqueue(index);
        self.count_route_failure(index, route_index, fault, now);
        if is_carrier {
            self.fail(index, err!(Cancelled, "a write of the chunk failed"), now);
        }
        self.free_route_if_idle(route_index);
        self.try_finish(index, now);
    }

    /// Takes a route out of service, and fails the transfer if that keeps happening to it.
    pub(super) fn count_route_failure(
        &mut self,
        index: usize,
        route: usize,
        fault: Option<Fault>,
        now: Nanos,
    ) {
        if self.routes[route].health != Health::Up || !self.mark_down(route, fault, now) {
            return;
        }
        let transfer = &mut self.transfers[index];
        transfer.route_failures = transfer.route_failures.saturating_add(1);
        let routes = self.links[transfer.link].routes.len();
        if usize::from(transfer.route_failures) >= usize::from(MOST_ROUTE_FAILURES).max(2 * routes)
        {
            let failure = self.describe(route);
            self.fail(
                index,
                err!(NicDown, "a piece failed again and again, last on {failure}"),
                now,
            );
        }
    }
}
