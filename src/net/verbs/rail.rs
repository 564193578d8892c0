//! One port of a worker: its queues, which all its connections share, and the fence.

use std::sync::Arc;

use super::address::{LocalPort, Name};
use super::connection::Local;
use super::datagrams::Datagrams;
use super::flush::Flusher;
use super::handshake::{self, Connector, Message, Step, Token};
use super::helpers::{Helpers, Pools};
use super::inbound::Inbound;
use super::objects::{Buffer, Cq, Domain, POLL_ENTRIES, Srq, cannot_open};
use super::outbound::{Ended, Outbound, fault};
use super::port::{Nic, Port};
use super::queue_pair::{QueuePair, Queues};
use super::sys::*;
use crate::error::{Result, err};
use crate::net::sleep::Wait;
use crate::os::clock::{self, NEVER, Nanos};
use crate::proto::io::{Arrival, Batch, Completion, Dest, PostError, UNREAD_ARRIVALS};
use crate::proto::wire::RailEndpoint;
use crate::types::PeerId;

/// The most operations in flight, over all connections.
pub const DEPTH: usize = 4096;

/// A failed queue pair reports every request, and each operation can have a read behind it. The
/// shared receive queue can be up to twice as long as was asked for.
pub const CQ_ENTRIES: usize = 2 * DEPTH + 2 * UNREAD_ARRIVALS;

/// A worker that does not sleep looks after the handshakes at one poll in this many.
const SERVICE_PERIOD: u32 = 16;

/// The scratch memory has a part that probes land in, one that they are sent from, and one for the
/// bytes that are read only to flush.
const SCRATCH_PART: usize = 1024;

/// The order of the fields destroys the queue pairs before the scratch memory.
pub struct Rail {
    outbound: Outbound,
    inbound: Inbound,
    flusher: Flusher,
    connector: Connector,
    scratch: Buffer,
    /// Each with the number of the queue pair that it came by.
    arrivals: Vec<(u32, Arrival)>,
    messages: Vec<Message>,
    polls_to_service: u32,
    /// The time of the last service.
    now: Nanos,
    /// Peers must be given new names for this rail, or arrivals have been lost.
    pub needs_rotation: bool,
}

impl Rail {
    pub fn open(nic: &Nic, pools: &Pools) -> Result<Self> {
        let failed = |cause| cannot_open(&nic.name, &cause);
        let port = Port::open(nic, false).map_err(failed)?;
        let queues = Queues {
            domain: port.domain.clone(),
            cq: Cq::new(&port.domain.context, CQ_ENTRIES, Some(&port.channel)).map_err(failed)?,
            srq: Some(Srq::new(&port.domain, UNREAD_ARRIVALS).map_err(failed)?),
        };
        let random = getrandom::u64().map_err(|cause| err!(Io, "no random numbers: {cause}"))?;
        Ok(Self {
            outbound: Outbound::new(random >> 1),
            inbound: Inbound::default(),
            flusher: Flusher::default(),
            scratch: Buffer::new(&port.domain, 4 * SCRATCH_PART, IBV_ACCESS_REMOTE_WRITE)?,
            connector: Connector {
                datagrams: Datagrams::open(&port, handshake::SIZES)?,
                helpers: Helpers::new(pools).map_err(failed)?,
                queues,
                port,
            },
            arrivals: Vec::with_capacity(POLL_ENTRIES),
            messages: Vec::new(),
            polls_to_service: 0,
            now: clock::now(),
            needs_rotation: false,
        })
    }

    pub fn name(&self) -> &str {
        &self.connector.port.name
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.connector.port.domain
    }

    /// What the holder of a token needs in order to reach this rail.
    pub fn endpoint(&self, token: Token) -> RailEndpoint {
        RailEndpoint {
            endpoint: handshake::encode_name(&self.connector.datagrams.name(), token),
            scratch_base: self.scratch.part(0, SCRATCH_PART).addr,
            scratch_key: self.scratch.mr.keys.remote.into(),
            key_mask: 0,
        }
    }

    fn probe_source(&self) -> Local {
        let ibv_sge { addr, lkey, .. } = self.scratch.part(SCRATCH_PART, SCRATCH_PART);
        Local { address: addr, key: lkey, sink: None }
    }

    #[inline]
    fn sink(&self) -> ibv_sge {
        self.scratch.part(2 * SCRATCH_PART, 1)
    }

    pub fn set_flush_targets(&mut self, targets: Vec<RdmaTarget>) {
        self.flusher.targets = targets;
        // The first flush tries again, and reports a failure.
        let _ = self.flusher.prepare(&self.connector.port);
    }

    pub fn resolve(&mut self, peer: PeerId, endpoint: &[u8]) -> Option<Dest> {
        Some(self.outbound.resolve(peer, handshake::decode_name(endpoint)?))
    }

    pub fn release(&mut self, dest: Dest) {
        let ended = self.outbound.release(dest);
        self.shut(Vec::new(), ended.into_iter().collect());
    }

    /// `region` is the address and the local key of the batch's region, if it has one.
    ///
    /// # Safety
    ///
    /// That memory stays registered until the operations have been reaped, or the rail has closed.
    #[inline]
    pub unsafe fn post(
        &mut self,
        batch: &Batch<'_>,
        region: Option<(u64, u32)>,
    ) -> Result<(), (usize, PostError)> {
        let local = match region {
            Some((address, key)) => Local { address, key, sink: Some(self.sink()) },
            None => self.probe_source(),
        };
        // SAFETY: the caller's promise, and the scratch memory outlives the queue pairs.
        unsafe { self.outbound.post(&mut self.connector, batch, &local, self.now) }
    }

    /// Returns how many entries the completion queue gave.
    #[inline]
    fn poll(&mut self) -> usize {
        let Queues { cq, srq, .. } = &self.connector.queues;
        cq.poll(|entry| {
            if entry.wr_id != Srq::RECEIVE {
                return self.outbound.on_entry(entry, self.now);
            }
            if (entry.status, entry.opcode) == (IBV_WC_SUCCESS, IBV_WC_RECV_RDMA_WITH_IMM) {
                let arrival =
                    Arrival { immediate: u32::from_be(entry.imm_data), len: entry.byte_len };
                self.arrivals.push((entry.qp_num, arrival));
            }
            // It fails only on a device that has failed, which its events report.
            srq.iter().for_each(|srq| _ = srq.post());
        })
    }

    /// Takes every entry that the completion queue has now.
    fn drain(&mut self) {
        _ = (0..=CQ_ENTRIES / POLL_ENTRIES).all(|_| self.poll() == POLL_ENTRIES);
    }

    #[inline]
    pub fn reap(&mut self, completions: &mut Vec<Completion>, arrivals: &mut Vec<Arrival>) {
        while self.poll() == POLL_ENTRIES && !self.has_results() {}
        if self.polls_to_service == 0 || !self.outbound.failed.is_empty() {
            self.service();
        }
        self.polls_to_service -= 1;
        if std::mem::take(&mut self.outbound.has_read) || !self.arrivals.is_empty() {
            self.flush();
        }
        completions.append(&mut self.outbound.completions);
        arrivals.extend(self.arrivals.drain(..).map(|(_, arrival)| arrival));
    }

    fn has_results(&self) -> bool {
        !self.outbound.completions.is_empty() || !self.arrivals.is_empty()
    }

    /// If the flush fails, nothing that has come can be vouched for. The rotation then has it all
    /// sent again.
    fn flush(&mut self) {
        if self.flusher.targets.is_empty() {
            return;
        }
        // SAFETY: nothing reads the sink.
        if let Err(cause) = unsafe { self.flusher.flush(&self.connector.port, self.sink()) } {
            tracing::warn!("{} cannot flush what it has received: {cause}", self.name());
            self.needs_rotation |= !std::mem::take(&mut self.arrivals).is_empty();
            for completion in &mut self.outbound.completions {
                completion.fault.get_or_insert(fault(libc::EIO));
            }
        }
    }

    /// Does all that is not a completion: the port's events, handshakes, and failed connections.
    fn service(&mut self) {
        (self.now, self.polls_to_service) = (clock::now(), SERVICE_PERIOD);
        let now = self.now;
        if let Some(before) = self.connector.port.watch(now) {
            self.reconfigure(before);
        }
        self.receive_messages();
        let (scratch, mut replaced) = (self.probe_source(), Vec::new());
        let Self { inbound, outbound, connector, .. } = self;
        for message in self.messages.drain(..) {
            match message {
                Message::Connect { token, id, from, end } => {
                    let caller = Name::decode(&from).map(|name| (name, end));
                    replaced.extend(
                        caller.and_then(|it| inbound.on_connect(connector, (token, id), it, now)),
                    );
                }
                Message::Accept { id, end } => outbound.on_accept(connector, id, end),
                Message::Disconnect { token, id } => {
                    replaced.extend(inbound.on_disconnect(token, id, now))
                }
            }
        }
        while let Some(step) = connector.helpers.take() {
            match step {
                Step::Prepared(id, made) => outbound.on_prepared(connector, (id, made), now),
                // SAFETY: the scratch memory outlives the queue pairs.
                Step::Started(id, made) => unsafe {
                    outbound.on_started(connector, (id, made), &scratch, now)
                },
                Step::Accepted(token, id, made) => {
                    inbound.on_accepted(connector, (token, id), made)
                }
            }
        }
        outbound.expire_probes(now);
        let failed = std::mem::take(&mut outbound.failed);
        let ended =
            failed.into_iter().map(|dest| outbound.end(dest, fault(libc::ETIMEDOUT))).collect();
        self.shut(replaced, ended);
    }

    fn receive_messages(&mut self) -> bool {
        let decode = |bytes: &[u8]| postcard::from_bytes::<Message>(bytes).ok();
        self.connector.datagrams.receive(|bytes| self.messages.extend(decode(bytes)))
    }

    fn reconfigure(&mut self, before: LocalPort) {
        let local = self.connector.port.local;
        if local.address != before.address {
            tracing::info!("{} has a new address or MTU, which peers will be told", self.name());
            self.needs_rotation = true;
        }
        self.connector.datagrams.reconfigure(local);
        self.flusher.close();
        let ended = self.outbound.forget_paths();
        self.shut(Vec::new(), ended);
    }

    /// When this returns, the queue pairs touch no memory, and have no entry in the completion queue.
    fn shut(&mut self, mut queue_pairs: Vec<QueuePair>, ended: Vec<Ended>) {
        let mut farewells = Vec::new();
        for Ended { queue_pair, farewell } in ended {
            queue_pairs.extend(queue_pair);
            farewells.extend(farewell);
        }
        if !queue_pairs.is_empty() {
            // One that was never connected may refuse the error state, and needs none.
            queue_pairs.iter().for_each(|it| _ = it.stop());
            // A reset can drop a queue pair's entries.
            self.drain();
            // One that will not reset is destroyed here, which stops it as surely.
            queue_pairs.retain(|it| it.reset().is_ok());
            self.drain();
            self.connector.queues.srq.iter().for_each(|srq| srq.fill());
            self.connector.helpers.destroy(queue_pairs);
            // No byte of theirs may appear in a GPU later.
            if self.connector.port.is_up {
                self.flush();
            }
        }
        farewells.iter().for_each(|(path, to, message)| self.connector.send(path, to, message));
    }

    pub fn admit(&mut self, token: Token) {
        self.inbound.admit(token);
    }

    /// Shuts out the holder of a token, and takes back our own operations to that peer.
    pub fn fence(&mut self, peer: PeerId, token: Token) {
        self.drain();
        let queue_pairs = self.inbound.revoke(token);
        let numbers: Vec<u32> = queue_pairs.iter().map(|it| it.end.number).collect();
        let patience = self.connector.port.local.options.nic_timeout / 4 * 3;
        let ended = self.outbound.end_busy(peer, clock::now().saturating_sub(patience));
        self.shut(queue_pairs, ended);
        self.arrivals.retain(|(number, _)| !numbers.contains(number));
    }

    pub fn abandon(&mut self, dest: Dest) {
        self.drain();
        let ended = self.outbound.end(dest, fault(libc::ENOTCONN));
        self.shut(Vec::new(), vec![ended]);
    }

    /// Shuts every connection, and forgets what has not been reaped.
    pub fn close(&mut self, tokens: impl Iterator<Item = Token>) {
        let queue_pairs = tokens.flat_map(|token| self.inbound.revoke(token)).collect();
        let ended = self.outbound.end_all();
        self.shut(queue_pairs, ended);
        self.outbound.completions.clear();
        self.arrivals.clear();
        self.needs_rotation = false;
    }

    pub fn prepare_to_wait(&mut self, wait: &mut dyn FnMut(Wait<'_>)) {
        self.polls_to_service = 0;
        let changed = self.connector.port.read_events().inspect(|&before| self.reconfigure(before));
        self.connector.port.channel.clear();
        self.connector.queues.cq.arm();
        self.connector.datagrams.arm();
        // What came before the queues were armed wakes nobody.
        let has_entries = (self.poll() > 0) | self.receive_messages();
        if has_entries
            || changed.is_some()
            || self.has_results()
            || !self.outbound.failed.is_empty()
        {
            return wait(Wait::No);
        }
        if self.outbound.wake_at() != NEVER {
            wait(Wait::For(self.outbound.wake_at().saturating_sub(clock::now())));
        }
        wait(self.connector.helpers.prepare_to_wait());
        self.connector.port.wait(wait);
    }
}
