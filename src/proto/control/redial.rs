//! Dials a peer's `host:port` again when the peer falls silent or leaves, to find its successor.
//!
//! A name can lead to many engines, as a service's does. So while the peer may only have stalled, we
//! ask the very port that it answered on, and accept only an engine that has taken its place. Once the
//! peer is lost or gone, any engine of that name will do.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ControlPlane;
use crate::error::{Error, Result};
use crate::os::clock::{NEVER, Nanos, SECOND};
use crate::os::outcome::{self, Outcome};
use crate::proto::events::{Dial, FromControl, Listener};
use crate::proto::incidents::Incident;
use crate::proto::io::ControlTransport;
use crate::proto::wire::PublicAddress;
use crate::types::{PeerId, PeerState};

const SLOWEST_REDIAL: Nanos = 10 * SECOND;

/// By the peer that is being replaced.
pub type Redials = BTreeMap<PeerId, Redial>;

pub struct Redial {
    listener: Listener,
    engine: Arc<PublicAddress>,
    /// False once that engine has sent us away, or we have it. Only a successor will then do.
    may_rejoin: bool,
    since: Nanos,
    /// `NEVER` while the listener is being asked.
    due_at: Nanos,
    connecting: Option<Outcome<PeerId>>,
    /// The engine that was last connected to in the peer's place.
    successor: Option<PublicAddress>,
    /// How many times in a row the listener has answered for the silent engine itself.
    own_answers: u32,
    /// Why the last try failed. Only a change is logged.
    failure: Option<String>,
}

impl<M: ControlTransport + ?Sized> ControlPlane<M> {
    pub(super) fn start_redial(&mut self, peer: PeerId, may_rejoin: bool, now: Nanos) {
        let session = &self.sessions[&peer];
        let is_wanted = self.tuning.redial > 0 && !self.is_closing && self.drain.is_none();
        let Some(listener) = session.listener.clone().filter(|_| is_wanted) else { return };
        let new = Redial {
            listener,
            engine: session.public_address.clone(),
            may_rejoin,
            since: now,
            due_at: now,
            connecting: None,
            successor: None,
            own_answers: 0,
            failure: None,
        };
        self.redials.entry(peer).or_insert(new).may_rejoin &= may_rejoin;
        if self.redials.len() > self.tuning.limits.peers {
            self.redials.pop_first();
        }
        self.tick_at = self.tick_at.min(now);
    }

    /// This peer has joined, and is dialled again from now on. The peers that it replaces no longer
    /// are, or they would bring back a name that the application has removed.
    pub(super) fn take_over_redials(&mut self, peer: PeerId) {
        let address = self.sessions[&peer].public_address.clone();
        self.redials.retain(|earlier, redial| {
            let is_replaced = redial.successor.as_ref() == Some(&*address);
            if is_replaced && let Some(session) = self.sessions.get_mut(earlier) {
                session.listener = None;
            }
            !is_replaced
        });
    }

    /// Asks the listeners that are due, and returns when the next one is.
    pub(super) fn run_redials(&mut self, now: Nanos) -> Nanos {
        let tuning = self.tuning;
        let due = self.redials.iter().filter(|it| it.1.due_at <= now).map(|it| *it.0);
        for peer in due.collect::<Vec<_>>() {
            let is_suspect = self.is_suspect(peer);
            let Some(redial) = self.redials.get_mut(&peer) else { continue };
            match redial.connecting.as_ref().map(Outcome::poll) {
                Some(None) => self.postpone_redial(peer, now),
                Some(Some(Err(error))) => self.redial_failed(peer, &error, now),
                Some(Some(Ok(_))) => _ = self.redials.remove(&peer),
                None if now >= redial.since + tuning.redial => {
                    tracing::info!("no longer dialling {:?} again", redial.listener.name);
                    self.redials.remove(&peer);
                }
                None => {
                    let (target, patience) = match is_suspect {
                        true => (redial.listener.socket.to_string(), tuning.peer_timeout / 2),
                        false => (redial.listener.name.to_string(), tuning.connect_timeout),
                    };
                    redial.due_at = NEVER;
                    self.outputs.push(FromControl::Redial(peer, target, patience));
                }
            }
        }
        self.redials.values().map(|redial| redial.due_at).min().unwrap_or(NEVER)
    }

    fn is_suspect(&self, peer: PeerId) -> bool {
        self.sessions.get(&peer).is_some_and(|session| session.state == PeerState::Suspect)
    }

    /// The wait is an eighth of the time so far, so a quick restart is found quickly.
    fn postpone_redial(&mut self, peer: PeerId, now: Nanos) {
        if let Some(redial) = self.redials.get_mut(&peer) {
            let wait = ((now - redial.since) / 8).max(self.tuning.peer_timeout / 32);
            redial.due_at = now + wait.min(SLOWEST_REDIAL);
            self.tick_at = self.tick_at.min(redial.due_at);
        }
    }

    fn redial_failed(&mut self, peer: PeerId, error: &Error, now: Nanos) {
        let Some(redial) = self.redials.get_mut(&peer) else { return };
        (redial.connecting, redial.own_answers) = (None, 0);
        if redial.failure.replace(error.to_string()) != redial.failure {
            let name = redial.engine.name.clone();
            let text = format_args!("dialling peer {name:?} again has failed: {error}");
            self.incident(Some(peer), Incident::RedialFailed, text, now);
        }
        self.postpone_redial(peer, now);
    }

    /// What dialling a silent peer has shown, as a sentence to follow another.
    pub(super) fn redial_finding(&self, peer: PeerId) -> String {
        let failure = self.redials.get(&peer).and_then(|redial| redial.failure.as_ref());
        failure.map_or(String::new(), |why| format!(". Dialling it again has failed: {why}"))
    }

    pub(super) fn on_redialled(&mut self, peer: PeerId, answer: Result<Dial>, now: Nanos) {
        let is_open = self.sessions.get(&peer).is_some_and(|session| session.is_open());
        let is_suspect = self.is_suspect(peer);
        let Some(redial) = self.redials.get_mut(&peer).filter(|it| it.due_at == NEVER) else {
            return;
        };
        let mut dial = match answer {
            Ok(dial) => dial,
            Err(error) => return self.redial_failed(peer, &error, now),
        };
        redial.failure.take_if(|_| dial.public_address == *redial.engine);
        match dial.public_address == *redial.engine {
            true if is_open => {
                // A process that has just thawed can answer here before it answers a ping.
                redial.own_answers += 1;
                if redial.own_answers == 2 {
                    let name = self.name_of(peer);
                    let text = format_args!(
                        "{name} answers on its TCP port and not over the fabric, so it runs. Its \
                         NICs, ours or the network between them are at fault"
                    );
                    self.incident(Some(peer), Incident::FabricSilent, text, now);
                }
            }
            true if !redial.may_rejoin => _ = self.redials.remove(&peer),
            false
                if is_suspect
                    && dial.public_address.listen_address != redial.engine.listen_address => {}
            _ => {
                dial.listener.iter_mut().for_each(|it| it.name = redial.listener.name.clone());
                dial.deadline = now + self.tuning.connect_timeout;
                let (promise, connecting) = outcome::promise();
                redial.connecting = Some(connecting);
                redial.successor = Some(dial.public_address.clone());
                self.connect(dial, promise, now);
            }
        }
        self.postpone_redial(peer, now);
    }
}
