//! Admission. Both sides do the same, so it does not matter who connects, or whether both do.
//!
//! Each side names the session with a random nonce. It admits the other once a greeting echoes that
//! nonce with a proof of the secret, and it greets again until the other has said the same.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::lanes::Lanes;
use super::session::{Connecting, Phase, Session};
use super::{Control, Output};
use crate::clock::Nanos;
use crate::error::{Error, Result, err};
use crate::limits::{PEERS, UNREAD_BYTES};
use crate::outcome::Promise;
use crate::shard::Order;
use crate::transport::Messenger;
use crate::types::{PeerId, PeerState};
use crate::wire::{Contact, Frame, Hello, Lane, Message, Refusal};

/// Strangers that may be in mid-greeting at once. More are ignored, and try again.
const GREETINGS: usize = 512;

const SILENT_FABRIC: &str = "On AWS, check that the security group allows all traffic to and from \
    itself, outbound included, and that both machines are in one availability zone";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spread {
    OneLane,
    AllLanes,
}

pub struct Identity {
    pub contact: Contact,
    /// The control NICs, for messages.
    pub nics: String,
    pub tag: String,
    pub secret: Option<Vec<u8>>,
    /// Random. Nonces are derived from it.
    pub seed: [u8; 32],
}

fn keyed(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl Identity {
    /// Covers the prover's endpoints, so that a proof cannot be replayed from somewhere else.
    fn proof(&self, prover: (&Contact, u64), checker: (&Contact, u64)) -> Hmac<Sha256> {
        let claim = ("fanrail hello", prover.0, prover.1, checker.0.engine, checker.1, &self.tag);
        let claim = postcard::to_stdvec(&claim).expect("claims always encode");
        keyed(self.secret.as_deref().unwrap_or_default()).chain_update(claim)
    }

    fn nonce(&self, peer: PeerId) -> u64 {
        let digest = keyed(&self.seed).chain_update(peer.0.to_le_bytes()).finalize().into_bytes();
        u64::from_le_bytes(std::array::from_fn(|at| digest[at]))
    }

    fn objection(&self, theirs: &Contact) -> Option<Refusal> {
        let ours = &self.contact;
        if theirs.versions.1 < ours.versions.0 || theirs.versions.0 > ours.versions.1 {
            return Some(Refusal::Versions(ours.versions.0, ours.versions.1));
        }
        (theirs.fabric != ours.fabric).then(|| Refusal::Fabric(ours.fabric.clone()))
    }

    /// The refusal holds the peer's value.
    fn explain(&self, peer: &str, why: &Refusal) -> Error {
        let ours = &self.contact;
        let versions = |(oldest, newest)| match oldest == newest {
            true => format!("version {oldest}"),
            false => format!("versions {oldest} to {newest}"),
        };
        let reason = match why {
            Refusal::Restarted => return err!(PeerRestarted, "{peer} has restarted"),
            Refusal::Forgotten(_) => return err!(PeerLost, "{peer} has forgotten us"),
            Refusal::Versions(oldest, newest) => {
                let (theirs, ours) = (versions((*oldest, *newest)), versions(ours.versions));
                format!("it speaks wire {theirs}, and we speak {ours}")
            }
            Refusal::Fabric(theirs) => {
                format!("it uses fabric {theirs:?}, and we use {:?}", ours.fabric)
            }
            Refusal::Tag(theirs) => format!("its tag is {theirs:?}, and ours is {:?}", self.tag),
            Refusal::Secret(theirs) => match (theirs, self.secret.is_some()) {
                (true, false) => "it requires a secret, and we have none".to_owned(),
                (false, true) => "it has no secret, and we require one".to_owned(),
                _ => "its secret differs from ours".to_owned(),
            },
            Refusal::TooManyPeers => format!("it has {PEERS} peers already"),
            Refusal::TooManyUnread => "its application is not reading its messages".to_owned(),
        };
        err!(Refused, "cannot pair with {peer}: {reason}")
    }
}

impl<M: Messenger> Control<M> {
    pub(super) fn connect(&mut self, contact: Contact, promise: Promise<PeerId>, now: Nanos) {
        let deadline = now + self.tuning.connect_timeout;
        match self.session_for(contact, now) {
            Ok(peer) => {
                let Some(session) = self.touch(peer) else { return };
                if let Phase::Greeting { expires_at } = &mut session.phase {
                    *expires_at = deadline;
                }
                session.connects.push(Connecting { deadline, promise });
            }
            Err(error) => promise.keep(Err(error)),
        }
    }

    fn session_for(&mut self, contact: Contact, now: Nanos) -> Result<PeerId> {
        let name = format!("peer {:?}", contact.name);
        if self.is_closing {
            return Err(err!(Closed, "the engine is shutting down"));
        }
        match self.me.objection(&contact) {
            Some(Refusal::Fabric(_)) => Err(Refusal::Fabric(contact.fabric.clone())),
            Some(_) => Err(Refusal::Versions(contact.versions.0, contact.versions.1)),
            None => Ok(()),
        }
        .map_err(|why| self.me.explain(&name, &why))?;
        if let Some(&peer) = self.open.get(&contact.engine) {
            return Ok(peer);
        }
        let greeting = self.greeting.get(&contact.engine).copied();
        match self.fullness() {
            Some(Refusal::TooManyPeers) => {
                Err(err!(LimitExceeded, "this engine has {PEERS} peers"))
            }
            Some(_) => Err(err!(QueueFull, "over {UNREAD_BYTES} bytes of messages are unread")),
            None => greeting.or_else(|| self.add_session(contact, now)).ok_or_else(|| {
                err!(
                    Unreachable,
                    "the fabric does not accept the address of {name}. {SILENT_FABRIC}"
                )
            }),
        }
    }

    fn fullness(&self) -> Option<Refusal> {
        let alive = || self.open.values().filter(|id| self.sessions[id].trouble.is_none()).count();
        if self.open.len() >= PEERS && alive() >= PEERS {
            return Some(Refusal::TooManyPeers);
        }
        (self.unread_bytes > UNREAD_BYTES).then_some(Refusal::TooManyUnread)
    }

    fn add_session(&mut self, contact: Contact, now: Nanos) -> Option<PeerId> {
        let lanes = Lanes::resolve(&mut self.messenger, self.me.contact.endpoints.len(), &contact);
        if lanes.count() == 0 {
            return None;
        }
        self.sessions_made += 1;
        let peer = PeerId(self.sessions_made);
        let (nonce, expires_at) = (self.me.nonce(peer), now + self.tuning.connect_timeout);
        self.by_nonce.insert(nonce, peer);
        self.greeting.insert(contact.engine, peer);
        self.sessions.insert(peer, Session::new(peer, contact, nonce, lanes, expires_at));
        self.touch(peer);
        Some(peer)
    }

    pub(super) fn greet(&mut self, peer: PeerId, spread: Spread) {
        let (session, me) = (&self.sessions[&peer], &self.me);
        let answer = session.their_nonce.map(|theirs| {
            let proof = me.proof((&me.contact, session.nonce), (&session.contact, theirs));
            (theirs, proof.finalize().into_bytes().into())
        });
        let hello = Box::new(Hello {
            from: me.contact.clone(),
            to: session.contact.engine,
            tag: me.tag.clone(),
            has_secret: me.secret.is_some(),
            nonce: session.nonce,
            answer,
            settled: !session.is_greeting(),
        });
        for attempts in 0..if spread == Spread::AllLanes { session.lanes.count() } else { 1 } {
            session
                .lanes
                .send(&mut self.messenger, attempts, |lane| Frame::Hello(lane, hello.clone()));
        }
    }

    pub(super) fn take_hello(&mut self, lane: Lane, hello: Hello, now: Nanos) {
        let is_theirs =
            |it: &&Session| it.their_nonce == Some(hello.nonce) && *it.contact == hello.from;
        let echoed = hello.answer.and_then(|(nonce, _)| self.by_nonce.get(&nonce));
        let known = echoed.or(self.open.get(&hello.from.engine)).map(|peer| &self.sessions[peer]);
        if let Some(session) = known.filter(is_theirs).filter(|it| !it.is_greeting()) {
            let peer = session.id;
            self.heard(peer, lane, now);
            if !hello.settled {
                self.greet(peer, Spread::OneLane);
            } else if let Some(session) = self.touch(peer) {
                session.stream.acknowledge_now();
            }
            return;
        }
        if self.is_closing {
            return;
        }

        // Even a refusal goes through a session, which holds the address until it has been sent.
        let peer = match self.greeting.get(&hello.from.engine) {
            Some(&peer) => Some(peer),
            None if self.greeting.len() < GREETINGS => self.add_session(hello.from.clone(), now),
            None => None,
        };
        let Some(peer) = peer.filter(|peer| *self.sessions[peer].contact == hello.from) else {
            return;
        };
        let verdict = self.judge(&self.sessions[&peer], &hello);
        let session = self.sessions.get_mut(&peer).expect("it was just looked up");
        session.lanes.heard_on(lane);
        match verdict {
            Ok(is_proven) => {
                session.their_nonce = Some(hello.nonce);
                if is_proven {
                    self.admit(peer, now);
                }
                if !hello.settled {
                    self.greet(peer, Spread::OneLane);
                }
            }
            Err(why) => {
                let theirs = match &why {
                    Refusal::Tag(_) => Some(Refusal::Tag(hello.tag)),
                    Refusal::Secret(_) => Some(Refusal::Secret(hello.has_secret)),
                    _ => None,
                };
                let nonce = hello.nonce;
                session.lanes.send(&mut self.messenger, 0, |_| Frame::Refuse { nonce, why });
                if let Some(theirs) = theirs {
                    let error = self.me.explain(&session.name, &theirs);
                    if session.trouble.replace(error.clone()).is_none() {
                        tracing::warn!("{error}");
                    }
                    self.fail_connects(peer, &error);
                }
            }
        }
    }

    /// Returns whether the greeting proves its sender. One that does not is answered all the same.
    fn judge(&self, session: &Session, hello: &Hello) -> Result<bool, Refusal> {
        let me = &self.me;
        let is_ourself = hello.from.engine == me.contact.engine;
        if hello.to != me.contact.engine || (is_ourself && hello.from != me.contact) {
            return Err(Refusal::Restarted);
        }
        if let Some(why) = me.objection(&hello.from).or_else(|| self.fullness()) {
            return Err(why);
        }
        if hello.tag != me.tag {
            return Err(Refusal::Tag(me.tag.clone()));
        }
        let wrong_secret = Refusal::Secret(me.secret.is_some());
        match hello.answer {
            _ if hello.has_secret != me.secret.is_some() => Err(wrong_secret),
            Some((echo, proof)) if echo == session.nonce => {
                let expected = me.proof((&hello.from, hello.nonce), (&me.contact, echo));
                expected.verify_slice(&proof).map(|()| true).map_err(|_| wrong_secret)
            }
            // Answering a stale greeting would bring about a session that neither side has asked for.
            Some((echo, _)) if hello.settled || session.connects.is_empty() => {
                Err(Refusal::Forgotten(echo))
            }
            _ => Ok(false),
        }
    }

    fn admit(&mut self, peer: PeerId, now: Nanos) {
        let contact = self.sessions[&peer].contact.clone();
        self.greeting.remove(&contact.engine);
        if let Some(&earlier) = self.open.get(&contact.engine) {
            self.leave(earlier, err!(PeerLost, "{} has connected anew", self.name_of(peer)), now);
        }
        let same_seat = |it: &Session| it.is_open() && it.contact.seat == contact.seat;
        for earlier in if contact.seat.is_empty() { Vec::new() } else { self.peers(same_seat) } {
            if let Some(session) = self.touch(earlier) {
                session.has_successor = true;
            }
        }
        self.open.insert(contact.engine, peer);

        let row = self.books.enter(&contact.name, now);
        let Some(session) = self.touch(peer) else { return };
        (session.phase, session.row) = (Phase::Open { since: now }, row);
        (session.trouble, session.heard_at, session.pings) = (None, now, 0);
        let name = session.name.clone();
        tracing::info!("{name} has joined");
        self.order_all(|| Order::Join(peer, name.clone(), contact.clone(), row));
        self.outputs.push(Output::Admitted(peer, Contact::clone(&contact)));
        self.announce(peer);
        if let Some(session) = self.touch(peer) {
            session.send(&Message::Introduced);
        }
    }

    pub(super) fn take_refusal(&mut self, nonce: u64, why: Refusal, now: Nanos) {
        let Some(&peer) = self.by_nonce.get(&nonce) else { return };
        let error = self.me.explain(&self.sessions[&peer].name, &why);
        let Some(session) = self.touch(peer) else { return };
        match why {
            Refusal::Forgotten(theirs) if session.their_nonce != Some(theirs) => {}
            Refusal::Forgotten(_) if session.is_greeting() => session.their_nonce = None,
            _ if session.is_greeting() => self.fail_connects(peer, &error),
            _ => self.leave(peer, error, now),
        }
    }

    pub(super) fn fail_connects(&mut self, peer: PeerId, error: &Error) {
        let connects = self.touch(peer).map(|session| std::mem::take(&mut session.connects));
        for connect in connects.into_iter().flatten() {
            connect.promise.keep(Err(error.clone()));
        }
    }

    /// A connection is ready when every pair of NICs has carried a write. After the NIC timeout,
    /// one working pair between each two workers will do.
    pub(super) fn settle_connects(&mut self, peer: PeerId, now: Nanos) {
        let Some(session) = self.sessions.get_mut(&peer).filter(|it| !it.connects.is_empty())
        else {
            return;
        };
        let ours = self.workers.iter().filter(|view| view.is_running()).count();
        let is_known = session.reach.len() >= ours * session.borrowed.worker_count();
        let is_ready = match session.phase {
            Phase::Open { since } if session.state == PeerState::Up && session.is_introduced => {
                let is_patient = now < since + self.tuning.nic_timeout;
                let mut reach = session.reach.values();
                is_known && reach.all(|it| it.working > 0 && (it.broken.is_empty() || !is_patient))
            }
            _ => false,
        };
        let broken = || {
            let pairs = session.reach.values().flat_map(|reach| &reach.broken);
            pairs.take(8).cloned().collect::<Vec<_>>().join("; ")
        };
        if is_ready && !broken().is_empty() {
            tracing::warn!("some NICs do not reach {}: {}", session.name, broken());
        }
        let (name, nics) = (&session.name, &self.me.nics);
        for connect in session.connects.extract_if(.., |it| is_ready || now >= it.deadline) {
            match (is_ready, session.is_introduced && session.state == PeerState::Up) {
                (true, _) => self.outputs.push(Output::Connected(connect.promise, peer)),
                (_, true) => connect.promise.keep(Err(err!(
                    Unreachable,
                    "{name} answers messages, but no write reaches it: {}. {SILENT_FABRIC}",
                    broken()
                ))),
                _ => connect.promise.keep(Err(err!(
                    Unreachable,
                    "{name} does not answer over {nics}. It may have stopped. {SILENT_FABRIC}"
                ))),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::recorded;

    #[test]
    fn the_proof_of_version_1_stays_the_same() {
        let (contact, secret) = (recorded::contact(), Some(b"secret".to_vec()));
        let me =
            Identity { contact, nics: String::new(), tag: "tag".into(), secret, seed: [0; 32] };
        let proof = me.proof((&me.contact, 1), (&me.contact, 2));
        proof.verify_slice(&recorded::entries("proof")[0].0).unwrap();
    }
}
