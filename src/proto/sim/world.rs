//! The state of one seed. The files beside this one add the steps that act on it and check it.

use std::collections::{BTreeMap, VecDeque};

use super::net::{ALL_MACHINES, Conditions, Shared};
use super::node::Node;
use super::workload::{Handover, PlannedTransfer, Pool};
use crate::error::{ErrorKind, Result};
use crate::metrics::count;
use crate::os::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::os::outcome::Outcome;
use crate::proto::Tuning;
use crate::proto::events::Reply;
use crate::types::{PeerId, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Anything can happen to anyone.
    Chaos,
    /// Only machine 0 freezes, dies and is cut off. Work between the others must succeed.
    OneBadPeer,
    /// A crowd of engines connects to machine 1, and freezes while it holds ring slots. All other work must succeed.
    ManyBadPeers,
    /// Only NIC 0 of any machine fails. All work must succeed.
    OneBadNic,
    /// Only one-sided operations fail. Messages get through.
    DataFaults,
    /// Models keep the GPUs for long, and workers lose their cores. All work must succeed.
    BusyMachines,
}

pub enum Repair {
    Boot(usize),
    Nic(usize, usize),
    Cable(usize, usize),
}

impl Profile {
    pub fn draw(rng: &mut fastrand::Rng) -> (Self, Conditions) {
        use Profile::*;
        let usual = [Chaos, Chaos, OneBadPeer, OneBadNic, DataFaults, BusyMachines];
        // A seed with a crowd takes many times as long.
        let profile = if rng.u8(..40) == 0 { Self::ManyBadPeers } else { usual[rng.usize(..6)] };
        let has_immediates = rng.u8(..5) > 0;
        let registration = [MILLISECOND, 30 * MILLISECOND, 3 * SECOND / 2][rng.usize(..3)];
        let (is_connected, frame_bytes) =
            if rng.u8(..4) == 0 { (true, 4096) } else { (false, 8192) };
        let mut sometimes = |is_allowed: bool, most: u32| {
            if is_allowed && rng.bool() { rng.u32(..most) } else { 0 }
        };
        let conditions = Conditions {
            is_software: profile == Self::ManyBadPeers || sometimes(!is_connected, 1000) > 0,
            is_connected,
            has_immediates,
            // As on a real NIC, the last eighth of a queue has a place for each sick route.
            least_depth: if profile == Self::ManyBadPeers { 256 } else { 0 },
            latency: 10 * MICROSECOND,
            frame_bytes,
            registration,
            jitter: 20 * MICROSECOND + u64::from(sometimes(true, 2000)) * MICROSECOND,
            drops_payloads: false,
            busy: sometimes(true, 300),
            op_loss: sometimes(matches!(profile, Self::Chaos | Self::DataFaults), 60),
            frame_loss: sometimes(profile == Self::Chaos, 200),
        };
        (profile, conditions)
    }
}

/// Totals by name. None is zero.
pub type Figures = BTreeMap<String, u64>;

/// The outcomes that an application has seen, and its engine's figures at the last look.
#[derive(Default)]
pub struct Audit {
    pub seen: Figures,
    pub last: Figures,
}

impl Audit {
    /// A ticket that was given back is no error.
    pub fn saw(&mut self, what: &str, result: &Result<Report>) {
        match result {
            Err(error) if what == "ticket" && error.kind() == ErrorKind::GivenBack => {
                count(&mut self.seen, "ticket Ok", 1)
            }
            Ok(report) => {
                count(&mut self.seen, &format!("{what} Ok"), 1);
                count(&mut self.seen, &format!("{what} bytes"), report.bytes as u64);
            }
            Err(error) => count(&mut self.seen, &format!("{what} {:?}", error.kind()), 1),
        }
    }
}

/// An engine and its application's memory. For each worker there is a pool of its own, one lent by
/// ticket and one lent until it is withdrawn.
pub struct Host {
    pub node: Node,
    pub pools: Vec<[Pool; 3]>,
    /// The last time at which its process, or one of its threads, was stopped.
    pub thawed_at: Nanos,
    pub audit: Audit,
}

pub const OWN: usize = 0;
pub const TICKETED: usize = 1;
pub const OPEN: usize = 2;

/// A request that waits for its reply.
pub struct Request {
    pub engine: (usize, u64),
    /// Decides what it says, and how it is answered.
    pub number: u8,
    pub deadline: Nanos,
    pub must_be_answered: bool,
    pub reply: Outcome<Reply>,
}

pub struct World {
    pub net: Shared,
    pub rng: fastrand::Rng,
    pub profile: Profile,
    pub tuning: Tuning,
    pub hosts: [Option<Host>; ALL_MACHINES],
    /// The same as [`Host::thawed_at`], for the engines that have died on each machine.
    pub dead_thawed_at: [Nanos; ALL_MACHINES],
    pub handovers: Vec<Handover>,
    pub open_handovers: Vec<usize>,
    pub planned_transfers: VecDeque<PlannedTransfer>,
    /// Withdrawals and removals: on which engine, since when.
    pub revocations: Vec<((usize, u64), Nanos, Outcome<()>)>,
    pub connects: Vec<Outcome<PeerId>>,
    pub requests: Vec<Request>,
    pub repairs: Vec<(Nanos, Repair)>,
    /// The faults are over, and nothing may fail any more.
    pub is_calm: bool,
}
