//! Reads a worker's counters, and says what each of its transfers is waiting for.

use rustc_hash::FxHashMap;

use super::route::Health;
use super::transfer::Parent;
use super::{ActiveTransfer, DataPlane};
use crate::metrics::{NicMetrics, Traffic, Wait, WorkerMetrics};
use crate::os::clock::Nanos;
use crate::proto::counters::DataSnapshot;
use crate::proto::in_flight::{Entry, InFlightList, age, oldest};
use crate::proto::io::{Copier, DataTransport, Fault};
use crate::proto::path_choice::PathPlan;

const CAUSES: [&str; 6] =
    ["Unanswered", "EndpointGone", "TimedOut", "Unreachable", "Invalid", "Other"];

/// The label for why an operation failed. An operation without a fault was discarded at a rotation.
pub fn cause(fault: Option<Fault>) -> &'static str {
    use libc::*;
    let [unanswered, endpoint_gone, timed_out, unreachable, invalid, other] = CAUSES;
    let Some(fault) = fault else { return unanswered };
    match fault.errno {
        _ if fault.is_endpoint_gone() => endpoint_gone,
        // `ECONNABORTED` is how the `efa` provider reports a peer's NIC that has stopped answering.
        ETIMEDOUT | ECONNABORTED => timed_out,
        EHOSTUNREACH | EHOSTDOWN | ENETUNREACH | ECONNREFUSED | ECONNRESET | EPIPE => unreachable,
        EINVAL | EACCES | EMSGSIZE => invalid,
        _ => other,
    }
}

/// Every cause is there from the start, so that counting one allocates nothing.
pub fn nic_counters(name: &str) -> NicMetrics {
    let errors = CAUSES.map(|cause| (cause.into(), 0)).into();
    let traffic = Traffic { errors, ..Traffic::default() };
    NicMetrics { name: name.into(), traffic, ..NicMetrics::default() }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// Leaves out the transfers that carry chunks.
    fn callers_transfers(&self) -> impl Iterator<Item = (usize, &ActiveTransfer)> {
        self.transfers.iter().filter(|(_, transfer)| transfer.carried.is_none())
    }

    pub fn snapshot(&self) -> DataSnapshot {
        let (mut nics, mut counters) = (self.nics.clone(), self.counters.clone());
        for (nic, op_table) in nics.iter_mut().zip(&self.op_tables) {
            nic.traffic.operations = nic.traffic.latency.count();
            nic.traffic.in_flight = op_table.owners().filter_map(|it| it.transfer).count() as u64;
        }
        for (_, link) in self.links.iter().filter(|it| self.peers[&it.1.peer].failure.is_none()) {
            for route in link.routes.iter().map(|&route| &self.routes[route]) {
                match route.health {
                    Health::Up => nics[route.rail].routes_up += 1,
                    Health::Down { .. } => nics[route.rail].routes_down += 1,
                }
            }
        }
        let (rotations, rekeyings) = (self.rotations, self.rekeyings);
        let mut worker = WorkerMetrics { rotations, rekeyings, ..WorkerMetrics::default() };
        for (_, ActiveTransfer { submission, link, undelivered_bytes, .. }) in
            self.callers_transfers()
        {
            counters.in_flight(self.links[*link].row, submission);
            worker.queued_bytes = worker.queued_bytes.saturating_add(*undelivered_bytes as u64);
        }
        DataSnapshot { worker, nics, counters }
    }

    pub fn in_flight_list(&self, now: Nanos) -> InFlightList {
        // For each transfer, a bit for each rail that has operations of it.
        let mut rails = FxHashMap::<usize, u64>::default();
        for (rail, op_table) in self.op_tables.iter().enumerate() {
            for index in op_table.owners().filter_map(|owner| owner.transfer) {
                *rails.entry(self.parent(index as usize)).or_default() |= 1 << rail;
            }
        }
        let describe = |(index, transfer): (usize, &ActiveTransfer)| {
            let name = &self.peers[&transfer.submission.peer].public_address.name;
            let mut entry = Entry::new(&transfer.submission, name, self.wait_of(index), now);
            entry.transfer.delivered_bytes = transfer.submission.bytes - transfer.undelivered_bytes;
            let used = rails.get(&index).copied().unwrap_or(0);
            let names = self.rail_names.iter().enumerate().filter(|it| used >> it.0 & 1 == 1);
            entry.transfer.nics = names.map(|(_, name)| name.clone()).collect();
            entry.transfer.nics.dedup();
            entry
        };
        let listed = oldest(self.callers_transfers(), |(_, transfer)| age(&transfer.submission));
        InFlightList {
            transfers: listed.into_iter().map(describe).collect(),
            ..InFlightList::default()
        }
    }

    /// The caller's transfer: this one, or the one whose chunk it carries.
    fn parent(&self, index: usize) -> usize {
        match self.transfers[index].carried.as_ref().map(|carried| carried.parent) {
            Some(Parent::OurWrite(id)) => self.by_id.get(&id).copied().unwrap_or(index),
            _ => index,
        }
    }

    fn wait_of(&self, index: usize) -> Wait {
        let transfer = &self.transfers[index];
        if transfer.failure.is_some() || transfer.is_changing_plan {
            return Wait::Draining;
        }
        if let Some(wait) = self.wait_of_chunks(index) {
            return wait.unwrap_or_else(|carrier| self.wait_of(carrier));
        }
        let link = &self.links[transfer.link];
        let has_route = link.routes.iter().any(|&route| self.routes[route].health == Health::Up);
        match transfer.submission.plan {
            _ if transfer.in_flight > 0 => Wait::Nic,
            _ if transfer.is_held_by_gate() => Wait::Gate,
            PathPlan::Rings { .. } => Wait::RingSlot,
            PathPlan::Local { .. } => Wait::Window,
            PathPlan::Direct if !self.phase.is_posting() => Wait::Rotation,
            PathPlan::Direct if !link.is_open() => Wait::Peer,
            PathPlan::Direct if !has_route => Wait::Route,
            PathPlan::Direct => Wait::Window,
        }
    }
}
