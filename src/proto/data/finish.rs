//! Ends transfers. Each ends once, and only when no NIC touches its local memory any more.

use std::time::Duration;

use super::transfer::Failure;
use super::{ActiveTransfer, DataPlane};
use crate::error::{Error, ErrorKind, Result, err};
use crate::os::clock::{MILLISECOND, Nanos};
use crate::os::outcome::Promise;
use crate::proto::events::{FromWorker, MetricsRow, Scope};
use crate::proto::incidents::Incident;
use crate::proto::io::{Copier, DataTransport};
use crate::proto::path_choice::PathPlan;
use crate::proto::submission::Submission;
use crate::types::{Direction, Path, PeerId, RegionId, Report};

/// A timer that is late by less than this is no sign of a stall.
const LEAST_STALL: Nanos = 10 * MILLISECOND;

/// Something to do once a set of transfers has ended.
pub struct Drain {
    waiting: usize,
    then: Then,
}

enum Then {
    Release(RegionId, Promise<()>),
    Stopped(PeerId, Scope),
    TransfersEnded(Option<PeerId>),
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Stops posting for a transfer. The first error is the one reported.
    pub(super) fn fail(&mut self, index: usize, error: Error, now: Nanos) {
        let Some(transfer) = self.transfers.get_mut(index) else { return };
        if transfer.failure.is_none() {
            let (grace, grace_ends) = (self.tuning.grace, now + self.tuning.grace);
            let failure = Failure { error, grace_ends, is_grace_over: false, review_at: now };
            let review_at = transfer.failure.insert(failure).plan_review(grace, now);
            self.deadlines.remove(&(transfer.submission.deadline, index));
            self.failing.insert((review_at, index));
        }
        self.halt_transfer(index, now);
        self.try_finish(index, now);
    }

    pub(super) fn fail_all(&mut self, transfers: Vec<usize>, error: &Error, now: Nanos) {
        transfers.into_iter().for_each(|index| self.fail(index, error.clone(), now));
    }

    /// Ends a transfer if it can end.
    pub(super) fn try_finish(&mut self, index: usize, now: Nanos) {
        let Some(transfer) = self.transfers.get(index) else { return };
        let link = &self.links[transfer.link];
        // A carrier's late write can reach only a lent slot, which waits for the fence by itself.
        let is_fenced = transfer.needs_fence <= link.closed || transfer.carried.is_some();
        let can_end = match &transfer.failure {
            None => transfer.undelivered_bytes == 0,
            Some(failure) => {
                is_fenced || (failure.is_grace_over && transfer.needs_fence > link.fence_delayed)
            }
        };
        if transfer.in_flight > 0 || transfer.portions > 0 || !can_end {
            return;
        }

        let ActiveTransfer {
            submission,
            link,
            failure,
            drains,
            is_queued,
            operations,
            carried,
            route_failures,
            undelivered_bytes,
            ..
        } = self.transfers.remove(index);
        self.by_id.remove(&submission.id);
        if let Some(failure) = &failure {
            self.failing.remove(&(failure.review_at, index));
            self.forget_withdrawn(&submission);
        }
        // The owner may have ended the ticket by its own count, and both sides should agree.
        let has_all_landed = undelivered_bytes == 0
            && submission.ticket.is_some()
            && submission.direction == Direction::Write
            && submission.plan.path() != Path::Local;
        let result = if let Some(failure) = failure.filter(|_| !has_all_landed) {
            Err(failure.error)
        } else {
            self.deadlines.remove(&(submission.deadline, index));
            Ok(Report {
                bytes: submission.bytes,
                elapsed: Duration::from_nanos(now.saturating_sub(submission.submitted_at)),
                path: submission.plan.path(),
                emulated: submission.plan.path() != Path::Local
                    && self.capabilities.emulates(submission.direction),
            })
        };
        if is_queued {
            self.links[link].queues.iter_mut().for_each(|queue| queue.prune(&self.transfers));
            if submission.plan != PathPlan::Direct {
                self.prune_lanes(link);
            }
        }
        let row = self.links[link].row;
        match carried {
            Some(carried) => {
                self.counters.add_operations(row, carried.path, operations);
                let end = (result.map(drop), route_failures);
                self.on_carried((link, submission.id), *carried, end, now);
            }
            None => self.report(submission, row, operations, result),
        }
        for drain in drains {
            self.release_drain(drain, now);
        }
    }

    /// A transfer can arrive after its remote region was withdrawn, and must not leave a list behind.
    fn forget_withdrawn(&mut self, submission: &Submission) {
        let Some(view) = self.peers.get_mut(&submission.peer) else { return };
        for part in &submission.parts {
            if !view.keys.contains_key(&(part.remote, submission.remote_worker))
                && view.users.get(&part.remote).is_some_and(|it| it.are_over(&self.transfers))
            {
                view.users.remove(&part.remote);
            }
        }
    }

    pub(super) fn report(
        &mut self,
        submission: Submission,
        row: MetricsRow,
        operations: u64,
        result: Result<Report>,
    ) {
        self.counters.ended(row, &submission, operations, &result);
        // The other causes are somebody's choice, or belong to an incident of their own.
        if let Err(error) = &result
            && matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::NicDown | ErrorKind::Fabric)
        {
            let (peer, text) = (Some(submission.peer), format!("a transfer failed: {error}"));
            self.outputs.push(FromWorker::Incident(peer, Incident::TransferFailed, text));
        }
        match (submission.ticket, result) {
            (None, result) => submission.finish(result),
            (Some(_), Err(error)) => {
                self.outputs.push(FromWorker::Failed(submission.into(), error))
            }
            (Some(ticket), Ok(report)) => {
                let Submission { peer, id, promise, .. } = submission;
                self.outputs.push(FromWorker::Succeeded(peer, ticket, id, report.clone()));
                self.successes.push((promise, report));
            }
        }
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        while let Some(&(_, index)) = self.deadlines.first().filter(|first| first.0 <= now) {
            let ActiveTransfer { submission, undelivered_bytes, link, .. } = &self.transfers[index];
            let allowed = Duration::from_nanos(submission.deadline - submission.submitted_at);
            let name = &self.peers[&self.links[*link].peer].name;
            let error = err!(
                TimedOut,
                "the transfer with {name} passed its deadline of {allowed:?}, \
                 with {undelivered_bytes} of {} bytes to go",
                submission.bytes
            );
            self.fail(index, error, now);
        }
        while let Some(&(review_at, index)) = self.failing.first().filter(|first| first.0 <= now) {
            self.failing.pop_first();
            self.review_failure(index, now - review_at, now);
        }
    }

    fn review_failure(&mut self, index: usize, lateness: Nanos, now: Nanos) {
        let (transfer, grace) = (&mut self.transfers[index], self.tuning.grace);
        let Some(failure) = &mut transfer.failure else { return };
        // The grace counts only the time in which this worker runs. After a stall, the peer's answer
        // may be waiting unread, and the peer may still be able to write the transfer's pages.
        if lateness > LEAST_STALL {
            failure.grace_ends += lateness;
        }
        if transfer.in_flight > 0 && now + grace / 2 >= failure.grace_ends {
            // Only a fence takes back a posted operation.
            let peer = transfer.submission.peer;
            self.fence(peer, self.epoch, now);
        }
        let Some(failure) = self.transfers.get_mut(index).and_then(|it| it.failure.as_mut()) else {
            return;
        };
        failure.is_grace_over = now >= failure.grace_ends;
        if failure.is_grace_over {
            self.halt_transfer(index, now);
            self.try_finish(index, now);
        } else {
            self.failing.insert((failure.plan_review(grace, now), index));
        }
    }

    pub(super) fn release_region(&mut self, region: RegionId, done: Promise<()>, now: Nanos) {
        let users = self.regions.remove(&region).unwrap_or_default().live(&self.transfers);
        let error = err!(Cancelled, "a region of the transfer was closed");
        self.fail_then(users, &error, now, Then::Release(region, done));
    }

    pub(super) fn stop(&mut self, peer: PeerId, scope: Scope, error: &Error, now: Nanos) {
        let users = match (self.peers.get_mut(&peer), scope) {
            (Some(view), Scope::Export(export)) => view.forget_export(export).live(&self.transfers),
            (Some(_), Scope::Peer) => self.give_up_on(peer, error, now),
            (None, _) => Vec::new(),
        };
        self.fail_then(users, error, now, Then::Stopped(peer, scope));
    }

    /// Reports when the present transfers have ended: those with one peer, or all.
    pub(super) fn await_transfers(&mut self, peer: Option<PeerId>, now: Nanos) {
        let all = || self.transfers.iter().map(|(index, _)| index).collect();
        let picked = peer.map_or_else(all, |peer| self.transfers_with(peer));
        let drain = self.add_drain(&picked, Then::TransfersEnded(peer));
        self.release_drain(drain, now);
    }

    /// The caller holds the drain too, and must release it.
    fn add_drain(&mut self, picked: &[usize], then: Then) -> usize {
        let drain = self.drains.insert(Drain { waiting: picked.len() + 1, then });
        picked.iter().for_each(|&index| self.transfers[index].drains.push(drain));
        drain
    }

    fn fail_then(&mut self, picked: Vec<usize>, error: &Error, now: Nanos, then: Then) {
        // The drain comes first, since failing one transfer can end another that carries its chunk.
        let drain = self.add_drain(&picked, then);
        self.fail_all(picked, error, now);
        self.release_drain(drain, now);
    }

    fn release_drain(&mut self, drain: usize, now: Nanos) {
        self.drains[drain].waiting -= 1;
        if self.drains[drain].waiting > 0 {
            return;
        }
        match self.drains.remove(drain).then {
            Then::Release(region, done) => {
                self.copier.release_region(region);

                self.transport.release_region(region);
                done.keep(Ok(()));
            }
            Then::Stopped(peer, scope) => {
                if scope == Scope::Peer {
                    self.forget(peer, now);
                }
                self.outputs.push(FromWorker::Stopped(peer, scope));
            }
            Then::TransfersEnded(peer) => self.outputs.push(FromWorker::TransfersEnded(peer)),
        }
    }
}
