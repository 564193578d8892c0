//! The network: it delays, reorders, drops, fails, and delivers what it said had failed.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::connections::{Connections, QueuePair};
use super::ledger::{Ledger, PAGE_BYTES};
use crate::os::clock::{MILLISECOND, Nanos};
use crate::proto::io::{Arrival, Capabilities, Completion, Fault, FenceScope};
use crate::types::{Direction, RegionId};

pub type Shared = Rc<RefCell<Net>>;

/// The machines that work with each other. Those after them make up the crowd, which works only with
/// machine 1.
pub const MACHINES: usize = 3;
pub const ALL_MACHINES: usize = MACHINES + 20;
pub const NICS: usize = 4;

/// Where frames get lost, some also come up to this much too late.
pub const LONGEST_DELAY: Nanos = 500 * MILLISECOND;

pub const GONE: Fault = Fault { errno: libc::ENOTCONN, provider_errno: 9 };
const BAD_KEY: Fault = Fault { errno: libc::EINVAL, provider_errno: 7 };
pub const NO_ANSWER: Fault = Fault { errno: libc::ECONNABORTED, provider_errno: 13 };

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Up,
    Failing,
    Silent,
}

/// A machine, a NIC of it, and a number there.
pub type Name = (u8, u8, u16);

/// Which thread of which machine: 0 is the control, and the rest are workers.
pub type Thread = (usize, usize);

#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// As on tcp: addresses come back, keys change, and a frozen target holds operations up.
    pub is_software: bool,
    /// As on verbs: each peer has its own connections, and can be fenced alone. One error ends all
    /// that is on a connection, and one that has been shut answers nothing.
    pub is_connected: bool,
    pub has_immediates: bool,
    /// No rail's queue is shorter.
    pub least_depth: usize,
    pub frame_bytes: usize,
    /// How long it takes to register a worker's regions again.
    pub registration: Nanos,
    /// A flight takes the latency, and up to the jitter more.
    pub latency: Nanos,
    pub jitter: Nanos,
    /// As when a switch's MTU is too small: every operation fails, except for probes.
    pub drops_payloads: bool,
    /// Chances in a thousand.
    pub busy: u32,
    pub op_loss: u32,
    pub frame_loss: u32,
}

impl Conditions {
    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            fence: if self.is_connected { FenceScope::Peer } else { FenceScope::Worker },
            frame_bytes: self.frame_bytes,
            has_devices: true,
            has_immediates: self.has_immediates,
            ..Capabilities::default()
        }
    }
}

pub struct Endpoint {
    pub name: Name,
    pub thread: Thread,
    /// The protection domain, which keys belong to.
    pub domain: usize,
    pub is_open: bool,
    pub completions: VecDeque<Completion>,
    /// Each with the token of the connection that it came by, or 0.
    pub arrivals: VecDeque<(u64, Arrival)>,
    pub frames: Vec<Vec<u8>>,
    /// By slot: the claim of each operation that has not been reaped.
    pub live: BTreeMap<u32, Option<usize>>,
    /// By slot: the serial number of each operation that has not completed.
    pub pending: BTreeMap<u32, u64>,
}

pub struct Operation {
    pub from: usize,
    pub to: Name,
    /// `None` where all peers share an endpoint.
    pub queue_pair: Option<QueuePair>,
    pub serial: u64,
    pub slot: u32,
    pub key: u64,
    pub direction: Direction,
    /// `None` for a probe, and between rings.
    pub claim: Option<usize>,
    pub local: Option<(RegionId, usize)>,
    pub remote: usize,
    pub stamps: Vec<u64>,
    pub immediate: Option<u32>,
    /// Its sender has been told that it failed, or never will hear.
    pub is_late: bool,
}

enum Event {
    Arrive(Operation),
    Complete(Operation, Option<Fault>),
    Frame(Name, Vec<u8>),
}

pub struct Net {
    pub now: Nanos,
    pub rng: fastrand::Rng,
    pub conditions: Conditions,
    pub ledger: Ledger,
    pub links: [[Link; NICS]; ALL_MACHINES],
    /// These apply to one-sided operations only.
    pub data_links: [[Link; NICS]; ALL_MACHINES],
    pub is_cut: [[bool; ALL_MACHINES]; ALL_MACHINES],
    pub frozen_until: [Nanos; ALL_MACHINES],
    /// Until when a model's kernel keeps each machine's copies from beginning.
    pub gpu_busy_until: [Nanos; ALL_MACHINES],
    /// Until when each machine has made a rotation wait for a registration.
    pub registering_until: [Nanos; ALL_MACHINES],
    /// When the last of the delayed frames arrives.
    pub delayed_until: Nanos,
    pub connections: Connections,
    pub endpoints: Vec<Endpoint>,
    open: FxHashMap<Name, usize>,
    /// The region behind each key of each domain. Scratch memory has none.
    pub keys: FxHashMap<(usize, u64), Option<RegionId>>,
    pub serial: u64,
    events: BTreeMap<(Nanos, u64), Event>,
    /// Threads that have something to reap.
    pub woken: Vec<Thread>,
    /// References to destinations, by machine.
    pub dests: [isize; ALL_MACHINES],
}

impl Net {
    pub fn new(rng: fastrand::Rng, conditions: Conditions) -> Self {
        Self {
            now: MILLISECOND,
            rng,
            conditions,
            ledger: Ledger::default(),
            links: Default::default(),
            data_links: Default::default(),
            is_cut: Default::default(),
            frozen_until: Default::default(),
            gpu_busy_until: Default::default(),
            registering_until: Default::default(),
            delayed_until: 0,
            connections: Connections::default(),
            endpoints: Vec::new(),
            open: FxHashMap::default(),
            keys: FxHashMap::default(),
            serial: 0,
            events: BTreeMap::new(),
            woken: Vec::new(),
            dests: Default::default(),
        }
    }

    pub fn fresh(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn chance(&mut self, per_thousand: u32) -> bool {
        per_thousand > 0 && self.rng.u32(..1000) < per_thousand
    }

    pub fn open_endpoint(&mut self, thread: Thread, nic: usize, domain: usize) -> usize {
        let name = |number| (thread.0 as u8, nic as u8, number);
        let first = if self.conditions.is_software { 0 } else { self.endpoints.len() as u16 };
        let name = (first..).map(name).find(|name| !self.open.contains_key(name)).unwrap();
        let (completions, frames, live) = Default::default();
        self.open.insert(name, self.endpoints.len());
        self.endpoints.push(Endpoint {
            name,
            thread,
            domain,
            is_open: true,
            completions,
            arrivals: VecDeque::new(),
            frames,
            live,
            pending: BTreeMap::new(),
        });
        self.endpoints.len() - 1
    }

    pub fn close_endpoint(&mut self, index: usize) {
        let endpoint = &mut self.endpoints[index];
        endpoint.is_open = false;
        self.open.remove(&endpoint.name);
        for claim in std::mem::take(&mut endpoint.live).into_values().flatten() {
            self.ledger.claims[claim].live_ops -= 1;
        }
    }

    /// Whether a send to this endpoint stays incomplete, as it does on tcp once a socket is full.
    pub fn holds_frames_for(&self, to: Name) -> bool {
        self.conditions.is_software && self.frozen_until[usize::from(to.0)] > self.now
    }

    /// Makes a connection in no time. A token that has been revoked gets no answer.
    pub fn connect(&mut self, to: Name, token: u64) -> Option<QueuePair> {
        let (domain, id) = (self.endpoints[*self.open.get(&to)?].domain, self.fresh());
        let (queue_pair, has_come_back) = self.connections.accept(domain, token, id)?;
        if has_come_back {
            self.ledger.totals.count("queue-pair number comes back");
        }
        Some(queue_pair)
    }

    /// The region that an operation would reach now. Scratch memory has none.
    fn target(&self, op: &Operation) -> Result<Option<RegionId>, Fault> {
        let is_taken = op.queue_pair.is_none_or(|it| self.connections.holder(it).is_some());
        let endpoint = self.open.get(&op.to).filter(|_| is_taken);
        let domain = self.endpoints[*endpoint.ok_or(GONE)?].domain;
        self.keys.get(&(domain, op.key)).copied().ok_or(BAD_KEY)
    }

    /// A write to a page that has been taken back must be shut out by then, whenever it arrives.
    pub fn check_writes_under_way(&self) {
        for event in self.events.values() {
            if let Event::Arrive(op @ Operation { claim: Some(claim), .. }) = event
                && op.direction == Direction::Write
                && self.target(op).is_ok()
            {
                let rights = &self.ledger.claims[*claim].rights;
                assert!(
                    !rights.iter().any(|it| self.ledger.has_ended(it)),
                    "a page was taken back under a write"
                );
            }
        }
    }

    /// Completes an operation with a fault now. It may still arrive.
    pub fn flush(&mut self, from: usize, slot: u32, fault: Fault) {
        let endpoint = &mut self.endpoints[from];
        if endpoint.pending.remove(&slot).is_some() {
            endpoint.completions.push_back(Completion { slot, fault: Some(fault) });
        }
    }

    fn schedule(&mut self, at: Nanos, event: Event) {
        let order = self.fresh();
        self.events.insert((at, order), event);
    }

    fn after_flight(&mut self) -> Nanos {
        self.now + self.conditions.latency + self.rng.u64(..=self.conditions.jitter)
    }

    fn link(&self, from: Name, to: Name, is_data: bool) -> Link {
        let of = |(machine, nic, _): Name| {
            let (machine, nic) = (machine as usize, nic as usize);
            [
                self.links[machine][nic],
                if is_data { self.data_links[machine][nic] } else { Link::Up },
            ]
        };
        let cut = if self.is_cut[from.0 as usize][to.0 as usize] { Link::Silent } else { Link::Up };
        of(from).into_iter().chain(of(to)).find(|&link| link != Link::Up).unwrap_or(cut)
    }

    pub fn send_frame(&mut self, from: usize, to: Name, frame: &[u8]) {
        if self.link(self.endpoints[from].name, to, false) != Link::Up {
            return;
        }
        let loss = self.conditions.frame_loss;
        for _ in 0..usize::from(!self.chance(loss)) + usize::from(self.chance(loss)) {
            let delay = if self.chance(loss) { self.rng.u64(..LONGEST_DELAY) } else { 0 };
            let at = self.after_flight() + delay;
            self.delayed_until = self.delayed_until.max(if delay > 0 { at } else { 0 });
            self.schedule(at, Event::Frame(to, frame.to_vec()));
        }
    }

    pub fn launch(&mut self, mut op: Operation) {
        let mut link = self.link(self.endpoints[op.from].name, op.to, true);
        if link == Link::Up && self.chance(self.conditions.op_loss) {
            link = if self.rng.u8(..4) == 0 { Link::Silent } else { Link::Failing };
        }
        let at = self.after_flight();
        if self.conditions.drops_payloads && op.local.is_some() {
            return self.schedule(at, Event::Complete(op, Some(NO_ANSWER)));
        }
        if link == Link::Up {
            return self.schedule(at, Event::Arrive(op));
        }
        if op.direction == Direction::Write && self.rng.bool() {
            let lateness = [0, 30 * MILLISECOND, 2000 * MILLISECOND][self.rng.usize(..3)];
            let straggler =
                Operation { stamps: std::mem::take(&mut op.stamps), is_late: true, ..op };
            let at = at + self.rng.u64(..=lateness);
            self.schedule(at, Event::Arrive(straggler));
        }
        if link == Link::Failing {
            let at = at + self.rng.u64(..40 * MILLISECOND);
            self.schedule(at, Event::Complete(op, Some(NO_ANSWER)));
        }
    }

    pub fn next_event_at(&self) -> Option<Nanos> {
        self.events.first_key_value().map(|(key, _)| key.0)
    }

    pub fn step(&mut self) {
        match self.events.pop_first().map(|(_, event)| event) {
            Some(Event::Arrive(op)) => self.arrive(op),
            Some(Event::Complete(op, fault)) => self.complete(&op, fault),
            Some(Event::Frame(to, frame)) => {
                if let Some(endpoint) = self.open.get(&to).map(|&index| &mut self.endpoints[index])
                {
                    endpoint.frames.push(frame);
                    self.woken.push(endpoint.thread);
                }
            }
            None => {}
        }
    }

    fn arrive(&mut self, mut op: Operation) {
        // Software moves the bytes only while both processes run.
        let machines = [self.endpoints[op.from].thread.0, op.to.0 as usize];
        let thaw =
            machines.map(|machine| self.frozen_until[machine]).into_iter().max().unwrap_or(0);
        if self.conditions.is_software && thaw > self.now {
            let at = thaw + self.rng.u64(..MILLISECOND);
            return self.schedule(at, Event::Arrive(op));
        }
        let target = self.target(&op);
        if let Ok(Some(region)) = target {
            let range = op.remote / PAGE_BYTES..op.remote / PAGE_BYTES + op.stamps.len();
            let is_write = op.direction == Direction::Write;
            if let Some(claim) = op.claim.filter(|_| is_write) {
                self.ledger.check_remote_touch(claim);
            }
            if let Some(immediate) = op.immediate {
                self.ledger.check_slot(region, op.remote, immediate);
                let token = op.queue_pair.and_then(|it| self.connections.holder(it)).unwrap_or(0);
                let (len, endpoint) =
                    (range.len() * PAGE_BYTES, &mut self.endpoints[self.open[&op.to]]);
                endpoint.arrivals.push_back((token, Arrival { immediate, len: len as u32 }));
                self.woken.push(endpoint.thread);
            }
            let pages =
                &mut self.ledger.memory.get_mut(&region).expect("the region is registered")[range];
            if is_write {
                pages.copy_from_slice(&op.stamps)
            } else {
                op.stamps.copy_from_slice(pages)
            }
        }
        if op.is_late && op.local.is_some() {
            self.ledger.totals.count(if target.is_ok() {
                "late write landed in time"
            } else {
                "late write shut out"
            });
        }
        if target == Err(GONE) && op.queue_pair.is_some() && !op.is_late {
            // The sender's NIC gives up in the end. Soft-RoCE never does.
            if self.rng.bool() {
                let at = self.now + self.rng.u64(..150 * MILLISECOND);
                self.schedule(at, Event::Complete(op, Some(NO_ANSWER)));
            }
        } else if !op.is_late {
            let at = self.after_flight();
            self.schedule(at, Event::Complete(op, target.err()));
        }
    }

    fn complete(&mut self, op: &Operation, fault: Option<Fault>) {
        let endpoint = &mut self.endpoints[op.from];
        if !endpoint.is_open || endpoint.pending.get(&op.slot) != Some(&op.serial) {
            return;
        }
        endpoint.pending.remove(&op.slot);
        endpoint.completions.push_back(Completion { slot: op.slot, fault });
        self.woken.push(endpoint.thread);
        if let (Some((region, offset)), Direction::Read, None) = (op.local, op.direction, fault) {
            op.claim.inspect(|&claim| self.ledger.check_local_touch(claim));
            let pages = self.ledger.memory.get_mut(&region).expect("the region is registered");
            pages[offset / PAGE_BYTES..][..op.stamps.len()].copy_from_slice(&op.stamps);
        }
    }
}
