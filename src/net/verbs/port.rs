//! One thread's hold on a port: its own context and protection domain, and the port's events.

use std::io;
use std::sync::{Arc, Mutex};

use super::address::{LocalPort, PortAddress};
use super::library::Library;
use super::objects::{Channel, Context, Domain};
use super::port_facts::PortFacts;
use super::sys::*;
use crate::net::sleep::Wait;
use crate::os::clock::{MILLISECOND, Nanos};
use crate::os::sync::lock;

/// How often a thread that does not sleep looks for events, which takes a system call.
const EVENT_PERIOD: Nanos = 20 * MILLISECOND;

/// A port that an engine may use, as it was when the engine started.
pub struct Nic {
    pub library: &'static Library,
    pub name: String,
    pub device: String,
    pub local: LocalPort,
    /// Its address and whether it is up, as a worker last saw them.
    pub last_seen: Arc<Mutex<(PortAddress, bool)>>,
}

pub struct Port {
    pub name: String,
    pub domain: Arc<Domain>,
    pub channel: Arc<Channel>,
    /// The last configuration that worked.
    pub local: LocalPort,
    pub is_up: bool,
    /// Whether it keeps its address whatever else the port offers, because peers cannot be told of
    /// another.
    keeps_address: bool,
    last_seen: Arc<Mutex<(PortAddress, bool)>>,
    events_at: Nanos,
    /// The last query failed, as it does while the process has no descriptors. No event will follow.
    needs_query: bool,
}

impl Port {
    pub fn open(nic: &Nic, keeps_address: bool) -> io::Result<Self> {
        let opened = Context::open_all(nic.library, |name| name == nic.device).pop();
        let context = opened.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?.1?;
        let mut port = Self {
            name: nic.name.clone(),
            channel: Channel::new(&context)?,
            domain: Domain::new(context)?,
            local: nic.local,
            is_up: true,
            keeps_address,
            last_seen: nic.last_seen.clone(),
            events_at: 0,
            needs_query: false,
        };
        port.refresh();
        Ok(port)
    }

    fn configuration(&mut self) -> Result<LocalPort, String> {
        let LocalPort { number, address, options, .. } = &self.local;
        let facts = PortFacts::read(&self.domain.context, *number, options);
        self.needs_query = facts.is_err();
        let facts = facts.map_err(|cause| cause.to_string())?;
        let best = facts.choose(options)?;
        if !self.keeps_address {
            return Ok(best);
        }
        let mut same = facts.gids.iter().filter_map(|gid| facts.configure(gid, options).ok());
        let same = same.find(|it| {
            (it.address.network, it.address.gid, it.address.lid)
                == (address.network, address.gid, address.lid)
        });
        same.ok_or_else(|| "it has lost the address under which peers know this engine".into())
    }

    fn refresh(&mut self) {
        let purpose = if self.keeps_address { "messages" } else { "data" };
        let configuration = self.configuration();
        match (std::mem::replace(&mut self.is_up, configuration.is_ok()), &configuration) {
            (true, Err(why)) => tracing::warn!("{} carries no {purpose}: {why}", self.name),
            (false, Ok(_)) => tracing::info!("{} carries {purpose} again", self.name),
            _ => {}
        }
        self.local = configuration.unwrap_or(self.local);
        if !self.keeps_address {
            *lock(&self.last_seen) = (self.local.address, self.is_up);
        }
    }

    /// Reads the device's events if that is due. Returns the earlier configuration if it has changed.
    #[inline]
    pub fn watch(&mut self, now: Nanos) -> Option<LocalPort> {
        if now < self.events_at {
            return None;
        }
        self.events_at = now + EVENT_PERIOD;
        self.update(self.needs_query)
    }

    /// Like [`watch`](Self::watch), whether or not it is due.
    pub fn read_events(&mut self) -> Option<LocalPort> {
        self.update(false)
    }

    fn update(&mut self, mut may_have_changed: bool) -> Option<LocalPort> {
        let before = self.local;
        while let Some(event) = self.domain.context.next_event() {
            match event {
                IBV_EVENT_PORT_ACTIVE
                | IBV_EVENT_PORT_ERR
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                | IBV_EVENT_GID_CHANGE
                | IBV_EVENT_CLIENT_REREGISTER => may_have_changed = true,
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                    tracing::error!(
                        "{} has failed (verbs event {event}), for as long as this engine runs",
                        self.name
                    );
                    self.events_at = Nanos::MAX;
                    (self.is_up, lock(&self.last_seen).1) = (false, false);
                    return None;
                }
                // The failure of a queue pair also shows in its sender's completions.
                _ => {}
            }
        }
        if may_have_changed && !self.has_failed() {
            self.refresh();
        }
        (self.local != before).then_some(before)
    }

    fn has_failed(&self) -> bool {
        self.events_at == Nanos::MAX
    }

    /// The caller has read the events, cleared the channel and armed its queues.
    pub fn wait(&self, wait: &mut dyn FnMut(Wait<'_>)) {
        // The descriptors of a device that has been removed stay readable.
        if !self.has_failed() {
            wait(Wait::On(self.channel.fd()));
            wait(Wait::On(self.domain.context.events()));
        }
    }
}
