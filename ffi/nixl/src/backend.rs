//! One agent's back end: its engine, and what NIXL has registered, loaded and prepared with it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fanrail::bindings::{ForkGuard, lock};
use fanrail::{Address, Engine, Result};

use crate::agent::Agent;
use crate::call::{Answer, Call, Descriptor, Direction, Handle, Kind, Range, Serve};
use crate::memory::{self, Import, Registration, Target};
use crate::request::{self, Part, Parts, Request};
use crate::storage::{self, Storage};
use crate::table::{EMPTY, Table, new_handle};
use crate::{fail, formats, layouts, settings};

/// A call takes at most this many notifications, so that busy senders cannot keep it from returning.
const NOTIFICATIONS_PER_CALL: usize = 1 << 16;

pub struct Backend {
    fork_guard: ForkGuard,
    /// A forked child must not drop it, since its locks may be held by threads that the child lacks.
    state: ManuallyDrop<State>,
}

struct State {
    name: OsString,
    engine: Arc<Engine>,
    /// It has our own agent too.
    agents: Mutex<HashMap<OsString, Arc<Agent>>>,
    registrations: Table<Registration>,
    /// By address and length: the registration of that memory, and how many times NIXL holds it. NIXL
    /// refuses metadata that describes one range in two ways, so a repeated range shares its handle.
    ranges: Mutex<HashMap<(u64, usize), (Handle, usize)>>,
    targets: Table<Target>,
    requests: Table<Arc<Request>>,
}

impl Backend {
    pub fn new(backend: &OsStr, name: &OsStr, parameters: &[(&OsStr, &OsStr)]) -> Result<Self> {
        settings::start_logging()?;
        let engine = Arc::new(settings::builder(backend, parameters)?.build()?);
        let ourselves = Agent::new(name.into(), engine.address().clone(), engine.clone());
        let agents = Mutex::new(HashMap::from([(name.into(), ourselves)]));
        let (name, (registrations, ranges, targets, requests)) = (name.into(), Default::default());
        let state = State { name, engine, agents, registrations, ranges, targets, requests };
        Ok(Self { fork_guard: ForkGuard::new(), state: ManuallyDrop::new(state) })
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if !self.fork_guard.is_inherited() {
            // SAFETY: nothing uses the field after this.
            let state = unsafe { ManuallyDrop::take(&mut self.state) };
            request::stop(&state.requests.select(|_| true));
            lock(&state.agents).values().for_each(|agent| agent.retire());
            state.engine.close();
        }
    }
}

impl Serve for Backend {
    fn serve(&self, call: Call<'_>) -> Result<Answer> {
        self.fork_guard.check()?;
        let (state, done) = (&*self.state, |()| Answer::Done);
        let encode = |text| formats::encode_notification(&state.name, text);
        match call {
            Call::DescribeAgent => {
                Ok(Answer::Text(formats::describe_agent(state.engine.address())))
            }
            Call::AddAgent { agent, description } => {
                state.add_agent(agent, formats::read_agent(agent, description)?).map(done)
            }
            // NIXL asks that of every new back end, and most never need it.
            Call::Connect(agent) if agent == state.name => Ok(Answer::Done),
            Call::Connect(agent) => state.agent(agent)?.connect().map(|_| Answer::Done),
            Call::RemoveAgent(agent) => state.remove_agent(agent).map(done),
            Call::Register { kind, range, info } => {
                state.register(kind, range, info).map(Answer::Made)
            }
            Call::Deregister(handle) => state.deregister(handle).map(done),
            Call::DescribeMemory(handle) => Ok(Answer::Text(memory::name_of(handle))),
            Call::LoadRemote { agent, kind, range, description } => {
                state.load_remote(agent, kind, range, description).map(Answer::Made)
            }
            Call::LoadLocal(handle) => state.load_local(handle).map(Answer::Made),
            Call::Unload(handle) => {
                state.targets.remove(handle);
                Ok(Answer::Done)
            }
            Call::Prepare { agent, direction, ours, theirs } => {
                state.prepare(agent, direction, ours, theirs).map(Answer::Made)
            }
            Call::Post(handle, text) => state.request(handle)?.post(text.map(encode).transpose()?),
            Call::Check(handle) => Ok(state.request(handle)?.check()),
            Call::Release(handle) => {
                request::stop(state.requests.remove(handle).as_slice());
                Ok(Answer::Done)
            }
            Call::Notify { agent, text } => state.agent(agent)?.notify(encode(text)?).map(done),
            Call::TakeNotifications => state.take_notifications().map(Answer::Pairs),
            Call::QueryFile(Kind::File, path) => Ok(Answer::Pairs(storage::query(path))),
            Call::QueryFile(..) => Err(fail!(InvalidArgument, "only files can be queried")),
        }
    }
}

impl State {
    fn agent(&self, name: &OsStr) -> Result<Arc<Agent>> {
        let agent = lock(&self.agents).get(name).cloned();
        agent.ok_or_else(|| fail!(NotFound, "the connection info of agent {name:?} is not loaded"))
    }

    fn request(&self, handle: Handle) -> Result<Arc<Request>> {
        self.requests.get(handle).ok_or_else(|| fail!(NotFound, "the request has been released"))
    }

    fn add_agent(&self, name: &OsStr, address: Address) -> Result<()> {
        // After bad metadata, NIXL forgets an agent without telling us.
        if self.agent(name).is_ok_and(|known| known.address == address) {
            return Ok(());
        }
        self.remove_agent(name)?;
        let agent = Agent::new(name.into(), address, self.engine.clone());
        lock(&self.agents).insert(name.into(), agent.clone());
        agent.prepare(|_| ())
    }

    fn remove_agent(&self, name: &OsStr) -> Result<()> {
        let Some(agent) = lock(&self.agents).remove(name) else { return Ok(()) };
        request::stop(&self.requests.select(|it| Arc::ptr_eq(&it.agent, &agent)));
        agent.disconnect()
    }

    fn register(&self, kind: Kind, range: Range, info: &OsStr) -> Result<Handle> {
        match kind {
            Kind::Host | Kind::Gpu if range.len == 0 => Ok(EMPTY),
            Kind::Host | Kind::Gpu => self.register_memory(kind, range),
            Kind::File => {
                let storage = Arc::new(Storage::open(range.device, info)?);
                Ok(self.registrations.insert(new_handle(), Registration::File(storage)))
            }
            Kind::Other => {
                Err(fail!(InvalidArgument, "only DRAM, VRAM and FILE can be registered"))
            }
        }
    }

    fn register_memory(&self, kind: Kind, range: Range) -> Result<Handle> {
        let mut ranges = lock(&self.ranges);
        let (handle, holders) = match ranges.entry((range.address, range.len)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let handle = new_handle();
                let name = memory::name_of(handle);
                // SAFETY: NIXL's callers keep memory until they have deregistered it.
                let region = unsafe { memory::register(&self.engine, kind, range, &name) }?;
                self.registrations.insert(handle, Registration::Memory(Arc::new(region)));
                place.insert((handle, 0))
            }
        };
        *holders += 1;
        Ok(*handle)
    }

    fn deregister(&self, handle: Handle) -> Result<()> {
        let mut ranges = lock(&self.ranges);
        if let Some(Registration::Memory(region)) = self.registrations.get(handle)
            && let Entry::Occupied(mut known) = ranges.entry((region.address(), region.size()))
        {
            known.get_mut().1 -= 1;
            if known.get().1 > 0 {
                return Ok(());
            }
            known.remove();
        }
        let registration = self.registrations.remove(handle);
        drop(ranges);
        match registration {
            Some(Registration::Memory(region)) => region.close(),
            Some(Registration::File(storage)) => storage.file.close(),
            None => Ok(()),
        }
    }

    fn load_local(&self, handle: Handle) -> Result<Handle> {
        let target = match self.registrations.get(handle) {
            Some(Registration::Memory(region)) => Target::Memory(Import::new(
                self.agent(&self.name)?,
                region.address(),
                memory::name_of(handle),
            )),
            Some(Registration::File(storage)) => Target::File(storage),
            None if handle == EMPTY => return Ok(EMPTY),
            None => return Err(fail!(NotFound, "the memory has been deregistered")),
        };
        Ok(self.targets.insert(new_handle(), target))
    }

    fn load_remote(&self, agent: &OsStr, kind: Kind, range: Range, name: &OsStr) -> Result<Handle> {
        if kind == Kind::File {
            return Ok(self.targets.insert(new_handle(), Target::RemoteFile));
        }
        if range.len == 0 {
            return Ok(EMPTY);
        }
        let import = Import::new(self.agent(agent)?, range.address, name.to_string_lossy().into());
        let unless_unloaded = Arc::downgrade(&import);
        import
            .agent
            .prepare(move |peer| _ = unless_unloaded.upgrade().map(|it| it.look_up(peer)()))?;
        Ok(self.targets.insert(new_handle(), Target::Memory(import)))
    }

    fn prepare(
        &self,
        agent: &OsStr,
        direction: Direction,
        ours: &[Descriptor],
        theirs: &[Descriptor],
    ) -> Result<Handle> {
        let (agent, mut parts) = (self.agent(agent)?, Parts::default());
        let stale = |whose| {
            fail!(NotFound, "a descriptor names memory that {whose}. Prepare its list again")
        };
        for group in layouts::groups(direction, ours, theirs)? {
            let ours = match self.registrations.get(group.ours) {
                Some(Registration::Memory(region)) => region,
                Some(Registration::File(_)) => {
                    return Err(fail!(
                        InvalidArgument,
                        "a file must be on the remote side of a request"
                    ));
                }
                None => return Err(stale("we have deregistered")),
            };
            match self.targets.get(group.theirs) {
                Some(Target::Memory(theirs)) => {
                    let layout = group.into_layout(direction, ours.address(), theirs.address)?;
                    parts.memory.push(Part { ours, theirs, layout });
                }
                Some(Target::File(theirs)) => {
                    let layout = group.into_layout(direction, ours.address(), 0)?;
                    parts.files.push(Part { ours, theirs, layout });
                }
                Some(Target::RemoteFile) => {
                    return Err(fail!(InvalidArgument, "another agent's files cannot be reached"));
                }
                None => return Err(stale("is no longer loaded")),
            }
        }
        Ok(self.requests.insert(new_handle(), Arc::new(Request::new(agent, direction, parts))))
    }

    fn take_notifications(&self) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut notifications = Vec::new();
        for _ in 0..NOTIFICATIONS_PER_CALL {
            let Some(message) = self.engine.recv_timeout(Duration::ZERO)? else { break };
            match formats::decode_notification(message.bytes) {
                Some(notification) => notifications.push(notification),
                None => tracing::warn!("peer {:?} has sent no notification", message.peer.name()),
            }
        }
        // A notification says that its bytes can be used.
        if !notifications.is_empty() {
            self.engine.flush_gpus()?;
        }
        Ok(notifications)
    }
}
