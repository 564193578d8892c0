//! One engine: its control plane and its data planes, each on a thread that runs when the scheduler
//! lets it.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashSet;

use super::control::ControlEndpoints;
use super::copier::SlowCopier;
use super::ledger::{PAGE_BYTES, PAGES, SLOT_BYTES, SLOTS};
use super::net::{NICS, Net, Shared};
use super::rails::Rails;
use crate::os::clock::{MICROSECOND, NEVER, Nanos};
use crate::os::outcome::{self, Outcome, Promise};
use crate::proto::Tuning;
use crate::proto::control::{ControlPlane, Identity};
use crate::proto::data::DataPlane;
use crate::proto::events::FromWorker;
use crate::proto::events::{FromControl, NewRing, PeerEvent, ToControl, ToWorker};
use crate::proto::grants::Grants;
use crate::proto::io::{ControlTransport, HeaderMemory};
use crate::proto::rights::Rights;
use crate::proto::submission::Submission;
use crate::proto::wire::{
    Address, ChunkMessage, Credential, Key, PublicAddress, RegionDescriptor, RegionPaths, VERSION,
    Verdict, header_bytes,
};
use crate::types::{Access, Device, ExportId, PeerId, PeerState, RegionId, RingKind, WorkerId};

/// A region whose stamps are the bytes of headers.
struct Headers(Shared, RegionId);

// SAFETY: a simulation runs on one thread.
unsafe impl Send for Headers {}

impl HeaderMemory for Headers {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let ledger = &mut self.0.borrow_mut().ledger;
        let memory = bytemuck::cast_slice_mut(ledger.memory.get_mut(&self.1).unwrap());
        memory[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        let memory = &self.0.borrow().ledger.memory[&self.1];
        bytes.copy_from_slice(&bytemuck::cast_slice(memory)[offset..][..bytes.len()]);
    }
}

pub fn export(
    id: ExportId,
    region: RegionId,
    worker: WorkerId,
    len: usize,
    paths: RegionPaths,
) -> RegionDescriptor {
    let (name, address, workers) = (region.0.to_string(), region.0 << 20, 1 << worker);
    let (device, access) = (Device::Host, Access::ReadWrite);
    RegionDescriptor {
        id,
        name,
        address,
        len,
        base: 0,
        device,
        access,
        needs_ticket: false,
        workers,
        paths,
    }
}

/// An engine as one of its peers sees it.
pub struct KnownPeer {
    /// Which engine it is.
    pub serial: u64,
    pub state: PeerState,
    /// The removal of this session, as an index into the ledger's revocations.
    pub revocation: usize,
    pub messages_sent: u8,
    messages_received: u8,
    grants: Grants,
    /// Its regions that have been looked up.
    pub found: FxHashSet<ExportId>,
}

pub struct Node {
    pub machine: usize,
    pub serial: u64,
    pub public_address: PublicAddress,
    pub peers: BTreeMap<PeerId, KnownPeer>,
    /// When each thread next runs.
    pub wake: Vec<Nanos>,
    /// A thread that has lost its core, and until when.
    pub stalled: (usize, Nanos),
    /// Set once it is shutting down.
    pub stop_at: Nanos,
    /// The listeners that the control plane wants asked, each on behalf of a peer.
    pub redials: Vec<(PeerId, String)>,
    /// Dropped before the control, as in the real engine.
    pub data_planes: Vec<DataPlane<Rails, SlowCopier>>,
    pub control: ControlPlane<ControlEndpoints>,
    events: Vec<VecDeque<ToWorker>>,
    turned_at: Vec<Nanos>,
    commands: VecDeque<ToControl>,
    /// The regions whose release a worker has begun.
    released: FxHashSet<RegionId>,
    rights: Rights,
    net: Shared,
    tuning: Tuning,
    rails_per_worker: usize,
}

impl Node {
    pub fn new(net: &Shared, machine: usize, tuning: Tuning) -> Self {
        let (serial, now, rails_per_worker) = {
            let mut net = net.borrow_mut();
            net.dests[machine] = 0;
            (net.fresh(), net.now, net.rng.usize(2..=NICS))
        };
        let transport = Box::new(ControlEndpoints::new(net, machine, rails_per_worker));
        let mut endpoints = transport.endpoint_names();
        let public_address = PublicAddress {
            extra: Vec::new(),
            hosts: None,
            versions: (VERSION, VERSION),
            engine: u128::from(serial).to_le_bytes(),
            fabric: "sim".into(),
            standby_endpoints: endpoints.split_off(2),
            endpoints,
            name: format!("{machine}.{serial}"),
            listen_address: machine.to_string(),
        };
        let key = Key(public_address.engine.into());
        let me = Identity {
            public_address: public_address.clone(),
            nics: String::new(),
            tag: String::new(),
            credential: Credential::AddressKey(key.clone()),
            seed: key,
        };
        let rights = Rights::default();
        Self {
            machine,
            serial,
            public_address,
            peers: BTreeMap::new(),
            wake: vec![NEVER],
            stalled: (0, 0),
            stop_at: NEVER,
            redials: Vec::new(),
            data_planes: Vec::new(),
            control: ControlPlane::new(transport, me, tuning, now).sharing(rights.clone()),
            events: Vec::new(),
            turned_at: Vec::new(),
            commands: VecDeque::new(),
            released: FxHashSet::default(),
            rights,
            net: net.clone(),
            tuning,
            rails_per_worker,
        }
    }

    pub fn add_worker(&mut self) -> WorkerId {
        let index = self.data_planes.len();
        let rails = Rails::new(&self.net, (self.machine, index + 1), 0..self.rails_per_worker);
        self.data_planes.push(DataPlane::new(
            index as WorkerId,
            Box::new(rails),
            SlowCopier::new(&self.net, self.machine),
            self.rights.clone(),
            self.tuning,
        ));
        self.events.push(VecDeque::new());
        self.turned_at.push(0);
        self.wake.push(NEVER);
        self.run(index + 1);

        let worker = index as WorkerId;
        // A ring's exports have its regions' ids.
        let [payloads, headers] = [SLOT_BYTES, header_bytes(SLOT_BYTES)].map(|bytes| {
            let ((region, _), len) = (self.add_region(worker), SLOTS * bytes);
            self.net.borrow_mut().ledger.memory.insert(region, vec![0; len / PAGE_BYTES]);
            let id = ExportId(region.0);
            self.command(ToControl::AddRing(
                region,
                export(id, region, worker, len, RegionPaths::default()),
            ));
            (region, id)
        });
        let header_memory = Box::new(Headers(self.net.clone(), headers.0));
        let ring =
            NewRing { slots: SLOTS, slot_bytes: SLOT_BYTES, payloads, headers, header_memory };
        self.send_to_worker(worker, ToWorker::Ring(RingKind::Host, ring));
        worker
    }

    pub fn submit(&mut self, submission: Submission) {
        let (grants, has_ticket) =
            (self.peers[&submission.peer].grants.clone(), submission.ticket.is_some());
        let mut start = |it: Submission| self.send_to_worker(it.worker, ToWorker::Start(it));
        if !has_ticket {
            start(submission);
        } else if let Some((submission, why)) = grants.claim(submission, start) {
            self.command(ToControl::Unclaimed(submission, why));
        }
    }

    /// The region can be used once the outcome is there.
    pub fn add_region(&mut self, worker: WorkerId) -> (RegionId, Outcome<()>) {
        let region = RegionId(self.net.borrow_mut().fresh());
        self.net.borrow_mut().ledger.memory.insert(region, vec![0; PAGES]);
        self.data_planes[usize::from(worker)].transport.register(region);
        let (done, adopted) = outcome::promise();
        self.send_to_worker(worker, ToWorker::Adopt(region, done));
        (region, adopted)
    }

    /// A thread takes a while to get to its mailbox, and now and then a long while.
    pub fn wake_soon(&mut self, thread: usize) {
        let mut net = self.net.borrow_mut();
        let most = if net.chance(30) { 3000 } else { 30 } * MICROSECOND;
        self.wake[thread] = self.wake[thread].min(net.now + net.rng.u64(1..most));
    }

    /// When a thread next runs, followed by its machine and its number.
    pub fn next_run(&self, thread: usize) -> (Nanos, usize, usize) {
        let stalled_until = if thread == self.stalled.0 { self.stalled.1 } else { 0 };
        let frozen_until = self.net.borrow().frozen_until[self.machine];
        (self.wake[thread].max(stalled_until).max(frozen_until), self.machine, thread)
    }

    pub fn send_to_worker(&mut self, worker: WorkerId, event: ToWorker) {
        self.events[usize::from(worker)].push_back(event);
        self.wake_soon(usize::from(worker) + 1);
    }

    pub fn command(&mut self, command: ToControl) {
        self.commands.push_back(command);
        self.wake_soon(0);
    }

    pub fn call<T: Clone>(&mut self, command: impl FnOnce(Promise<T>) -> ToControl) -> Outcome<T> {
        let (promise, outcome) = outcome::promise();
        self.command(command(promise));
        outcome
    }

    /// The newest session with another engine, unless it is gone.
    pub fn session_with(&self, serial: u64) -> Option<PeerId> {
        let is_it =
            |it: &(&PeerId, &KnownPeer)| it.1.serial == serial && it.1.state != PeerState::Gone;
        self.peers.iter().rfind(is_it).map(|(&peer, _)| peer)
    }

    pub fn run(&mut self, thread: usize) {
        let now = self.net.borrow().now;
        let Some(worker) = thread.checked_sub(1) else { return self.run_control(now) };
        let data_plane = &mut self.data_planes[worker];
        if now - std::mem::replace(&mut self.turned_at[worker], now) > data_plane.stall_limit() {
            data_plane.discard_arrivals(now);
        }
        let budget = self.net.borrow_mut().rng.usize(1..6).min(self.events[worker].len());
        for event in self.events[worker].drain(..budget).collect::<Vec<_>>() {
            self.record(&event);
            self.data_planes[worker].handle(event, now);
        }
        let (data_plane, events) = (&mut self.data_planes[worker], &self.events[worker]);
        let has_more =
            data_plane.turn(now) || !events.is_empty() || data_plane.transport.has_completions();
        self.wake[thread] =
            data_plane.wake_at(now).clamp(now + 1, now + data_plane.stall_limit() / 4);
        data_plane.successes.drain(..).for_each(|(promise, report)| promise.keep(Ok(report)));
        for event in std::mem::take(&mut data_plane.outputs) {
            self.record_output(&event);
            self.command(ToControl::FromWorker(worker as WorkerId, event));
        }
        if has_more {
            self.wake_soon(thread);
        }
    }

    /// Tells the ledger what a worker knows from now on.
    fn record(&mut self, event: &ToWorker) {
        let Net { ledger, now, .. } = &mut *self.net.borrow_mut();
        match event {
            ToWorker::Release(region, _) => _ = self.released.insert(*region),
            ToWorker::Start(it) if self.released.contains(&it.parts[0].local) => {
                ledger.started_too_late.insert(it.id);
                ledger.totals.count("transfer started during a release");
            }
            ToWorker::Arrived(_) => ledger.totals.count("writer told of an arrival"),
            ToWorker::Chunks(.., ChunkMessage::Recall) => ledger.totals.count("loan recalled"),
            ToWorker::Chunks(.., ChunkMessage::Done(_, Verdict::Void)) => {
                ledger.totals.count("loan void")
            }
            ToWorker::Chunks(.., ChunkMessage::Stopping(_)) => {
                ledger.promised_at.insert(self.machine, *now);
                ledger.totals.count("owner promises to stop a copy");
            }
            _ => {}
        }
    }

    fn record_output(&self, event: &FromWorker) {
        let ledger = &mut self.net.borrow_mut().ledger;
        match event {
            FromWorker::Arrived(..) => ledger.totals.count("ticket ended by its worker"),
            FromWorker::Chunks(
                ..,
                ChunkMessage::Lend { loan, .. } | ChunkMessage::Fetch(_, loan, _),
            ) => {
                ledger.loans.insert((RegionId(loan.payload.0.0), loan.payload.1), loan.id);
            }
            _ => {}
        }
    }

    fn run_control(&mut self, now: Nanos) {
        let frames = self.control.transport.receive();
        while let Some(command) = self.commands.pop_front() {
            self.control.handle(command, now);
            self.dispatch();
        }
        for frame in frames {
            self.control.receive(&frame, now);
        }
        self.dispatch();
        self.control.flush(now);
        self.wake[0] = self.control.wake_at().min(self.stop_at).max(now + 1);
        self.dispatch();
        if !self.commands.is_empty() {
            self.wake_soon(0);
        }
    }

    fn mark_read(&mut self, peer: PeerId, len: usize) {
        self.command(ToControl::MessagesRead(peer, len + crate::limits::MESSAGE_OVERHEAD_BYTES));
    }

    fn dispatch(&mut self) {
        for output in std::mem::take(&mut self.control.outputs) {
            match output {
                FromControl::ToWorker(worker, event) => self.send_to_worker(worker, event),
                FromControl::Peer(
                    peer,
                    PeerEvent::Admitted(Address { public_address, .. }, grants, _),
                ) => {
                    let revocations = &mut self.net.borrow_mut().ledger.revocations;
                    let (serial, state) =
                        (u128::from_le_bytes(public_address.engine) as u64, PeerState::Up);
                    let revocation = revocations.len();
                    revocations.push(None);
                    self.peers.insert(
                        peer,
                        KnownPeer {
                            serial,
                            state,
                            revocation,
                            messages_sent: 0,
                            messages_received: 0,
                            grants,
                            found: FxHashSet::default(),
                        },
                    );
                }
                FromControl::Peer(peer, PeerEvent::State(state, _)) => {
                    let before =
                        std::mem::replace(&mut self.peers.get_mut(&peer).unwrap().state, state);
                    assert!(before != PeerState::Gone, "a peer that was gone became {state:?}");
                }
                FromControl::Connected(promise, peer) => promise.keep(Ok(peer)),
                FromControl::Found(promise, export) => promise.keep(Ok(export)),
                FromControl::Outcome(tell) => tell(),
                FromControl::Check(peer, ask, check) => {
                    self.net.borrow_mut().ledger.totals.count("transfer checked after its grant");
                    self.command(ToControl::Checked(peer, ask, check.run()))
                }
                FromControl::Redial(peer, target, _) => self.redials.push((peer, target)),
                FromControl::Peer(peer, PeerEvent::Replied(len)) => self.mark_read(peer, len),
                FromControl::Peer(peer, PeerEvent::Message(bytes, Some((id, _)))) => {
                    self.mark_read(peer, bytes.len());
                    if let Some(answer) = answer(bytes[0]) {
                        self.command(ToControl::Reply(peer, id, answer));
                    }
                }
                FromControl::Peer(peer, PeerEvent::Message(bytes, None)) => {
                    let count = &mut self.peers.get_mut(&peer).unwrap().messages_received;
                    *count = count.wrapping_add(1);
                    assert_eq!(
                        bytes,
                        text(*count),
                        "a message was lost, repeated, reordered or changed"
                    );
                    self.net.borrow_mut().ledger.totals.count("message");
                    self.mark_read(peer, bytes.len());
                }
                FromControl::Peer(..) => {}
            }
        }
    }
}

/// A session's `number`th message. Some need many frames.
pub fn text(number: u8) -> Vec<u8> {
    vec![number; [1, 0, 300, 9000, 2, 5, 70_000, 40][usize::from(number) % 8]]
}

/// What an application does with a request that starts with this number. Some it never answers.
pub fn answer(number: u8) -> Option<Result<Vec<u8>, String>> {
    match number % 7 {
        0 => None,
        1 => Some(Err(format!("not {number}"))),
        _ => Some(Ok(text(number))),
    }
}
