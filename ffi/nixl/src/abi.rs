//! The C interface to `../plugin/plugin.cpp`, which declares the same types. Both files ship in one
//! wheel, so it may change freely.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fanrail::bindings::{SETTINGS, print_line};
use fanrail::{ErrorKind, Result};

use crate::backend::Backend;
use crate::call::{Answer, Call, Descriptor, Direction, Handle, Kind, Range, Serve};
use crate::trial::Trial;
use crate::{acceptance, fail};

/// NIXL's statuses.
const IN_PROGRESS: i64 = 1;
const SUCCESS: i64 = 0;
const INVALID_PARAMETER: i64 = -2;
const BACKEND_ERROR: i64 = -3;
const NOT_FOUND: i64 = -4;
const NOT_ALLOWED: i64 = -6;
const REMOTE_DISCONNECT: i64 = -10;
const CANCELED: i64 = -11;

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    len: usize,
}

#[repr(C)]
struct Pair(Bytes, Bytes);

#[derive(Clone, Copy)]
#[repr(C)]
struct Output {
    context: *mut c_void,
    put: Option<unsafe extern "C" fn(*mut c_void, Pair) -> bool>,
}

#[derive(Clone, Copy)]
#[repr(u32)]
#[expect(dead_code, reason = "the C++ side makes them")]
enum Verb {
    DescribeAgent,
    AddAgent,
    Connect,
    RemoveAgent,
    Register,
    Deregister,
    DescribeMemory,
    LoadRemote,
    LoadLocal,
    Unload,
    PrepareRead,
    PrepareWrite,
    Post,
    PostAndNotify,
    Check,
    Release,
    Notify,
    TakeNotifications,
    QueryFile,
}

/// Each verb uses some of the fields. The other lists are empty.
#[repr(C)]
struct RawCall {
    verb: Verb,
    kind: u32,
    handle: Handle,
    range: Range,
    agent: Bytes,
    text: Bytes,
    ours: *const Descriptor,
    theirs: *const Descriptor,
    count: usize,
    output: Output,
}

type Server = Box<dyn Serve>;

/// The only symbol that this library exports.
#[repr(C)]
pub struct Library {
    version: &'static u8,
    accepts: unsafe extern "C" fn(*const c_char, *const c_char) -> bool,
    list_settings: unsafe extern "C" fn(Output),
    create: unsafe extern "C" fn(Bytes, Bytes, *const Pair, usize) -> Option<Box<Server>>,
    destroy: extern "C" fn(Box<Server>),
    call: unsafe extern "C" fn(&Server, &RawCall) -> i64,
}

#[unsafe(no_mangle)]
static FANRAIL_NIXL: Library = Library {
    version: &concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes()[0],
    accepts,
    list_settings,
    create,
    destroy,
    call,
};

/// # Safety
///
/// Unless `len` is 0, `start` points to that many items, which last for `'a`.
unsafe fn list<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

impl Bytes {
    /// # Safety
    ///
    /// As for [`list`].
    unsafe fn text<'a>(self) -> &'a OsStr {
        // SAFETY: the caller's promise.
        OsStr::from_bytes(unsafe { list(self.start, self.len) })
    }
}

impl Output {
    /// # Safety
    ///
    /// The call that gave us this output has not returned.
    unsafe fn put(self, key: &[u8], value: &[u8]) -> Result<()> {
        let [key, value] = [key, value].map(|it| Bytes { start: it.as_ptr(), len: it.len() });
        // SAFETY: the caller's promise, and the function copies the bytes.
        match self.put.is_some_and(|put| unsafe { put(self.context, Pair(key, value)) }) {
            true => Ok(()),
            false => Err(fail!(Memory, "there is no memory for the answer to NIXL")),
        }
    }
}

impl RawCall {
    /// # Safety
    ///
    /// Its pointers are valid.
    unsafe fn decode(&self) -> Call<'_> {
        let Self { handle, range, count, .. } = *self;
        // SAFETY: the caller's promise.
        let (agent, text, ours, theirs) = unsafe {
            (self.agent.text(), self.text.text(), list(self.ours, count), list(self.theirs, count))
        };
        let kind = match self.kind {
            0 => Kind::Host,
            1 => Kind::Gpu,
            4 => Kind::File,
            _ => Kind::Other,
        };
        match self.verb {
            Verb::DescribeAgent => Call::DescribeAgent,
            Verb::AddAgent => Call::AddAgent { agent, description: text },
            Verb::Connect => Call::Connect(agent),
            Verb::RemoveAgent => Call::RemoveAgent(agent),
            Verb::Register => Call::Register { kind, range, info: text },
            Verb::Deregister => Call::Deregister(handle),
            Verb::DescribeMemory => Call::DescribeMemory(handle),
            Verb::LoadRemote => Call::LoadRemote { agent, kind, range, description: text },
            Verb::LoadLocal => Call::LoadLocal(handle),
            Verb::Unload => Call::Unload(handle),
            Verb::PrepareRead => Call::Prepare { agent, direction: Direction::Read, ours, theirs },
            Verb::PrepareWrite => {
                Call::Prepare { agent, direction: Direction::Write, ours, theirs }
            }
            Verb::Post => Call::Post(handle, None),
            Verb::PostAndNotify => Call::Post(handle, Some(text)),
            Verb::Check => Call::Check(handle),
            Verb::Release => Call::Release(handle),
            Verb::Notify => Call::Notify { agent, text },
            Verb::TakeNotifications => Call::TakeNotifications,
            Verb::QueryFile => Call::QueryFile(kind, text),
        }
    }
}

fn status(kind: ErrorKind) -> i64 {
    use ErrorKind::*;
    match kind {
        PeerLost | PeerRestarted | Unreachable => REMOTE_DISCONNECT,
        InvalidArgument | InvalidAddress | OutOfRange | LimitExceeded => INVALID_PARAMETER,
        NotFound | StaleRegion => NOT_FOUND,
        Refused | PermissionDenied | Forked => NOT_ALLOWED,
        Cancelled => CANCELED,
        _ => BACKEND_ERROR,
    }
}

/// NIXL passes on only a status, so the cause goes to standard error. It is there before the call
/// returns, since a server may exit on the status.
fn reporting<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(body));
    result.unwrap_or_else(|_| Err(fail!(Io, "the back end for NIXL has panicked"))).inspect_err(
        |error| print_line(&format!("fanrail: error: {error}").replace(char::is_control, " ")),
    )
}

unsafe extern "C" fn accepts(nixl: *const c_char, link: *const c_char) -> bool {
    // SAFETY: both are the dynamic linker's names of loaded files.
    let [nixl, link] = [nixl, link].map(|it| unsafe { CStr::from_ptr(it) }.to_bytes());
    let [nixl, link] = [nixl, link].map(|it| Path::new(OsStr::from_bytes(it)));
    reporting(|| acceptance::check(nixl, link)).is_ok()
}

/// An empty value leaves a setting to its variable or its default.
unsafe extern "C" fn list_settings(output: Output) {
    // SAFETY: the output is this call's.
    _ = reporting(|| SETTINGS.iter().try_for_each(|it| unsafe { output.put(it.as_bytes(), &[]) }));
}

unsafe extern "C" fn create(
    backend: Bytes,
    agent: Bytes,
    parameters: *const Pair,
    count: usize,
) -> Option<Box<Server>> {
    let start = || {
        // SAFETY: the list and all the texts last until we return.
        let (backend, agent, parameters): (_, _, Vec<_>) = unsafe {
            let pairs = list(parameters, count).iter().map(|it| (it.0.text(), it.1.text()));
            (backend.text(), agent.text(), pairs.collect())
        };
        Ok(match Trial::if_asked(backend, agent, &parameters) {
            Some(trial) => Box::new(trial) as Server,
            None => Box::new(Backend::new(backend, agent, &parameters)?),
        })
    };
    reporting(start).ok().map(Box::new)
}

extern "C" fn destroy(server: Box<Server>) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(server)));
}

/// Returns a status, or the handle that the call has made.
unsafe extern "C" fn call(server: &Server, call: &RawCall) -> i64 {
    // SAFETY: the output is this call's.
    let put = |key: &[u8], value: &[u8]| unsafe { call.output.put(key, value) };
    // SAFETY: the call's lists last until we return.
    let answer = || match server.serve(unsafe { call.decode() })? {
        Answer::Done => Ok(SUCCESS),
        Answer::Running => Ok(IN_PROGRESS),
        Answer::Failed(kind) => Ok(status(kind)),
        Answer::Made(handle) => Ok(handle as i64),
        Answer::Text(text) => put(&[], text.as_bytes()).map(|()| SUCCESS),
        Answer::Pairs(pairs) => pairs.iter().try_for_each(|it| put(&it.0, &it.1)).map(|()| SUCCESS),
    };
    reporting(answer).unwrap_or_else(|error| status(error.kind()))
}

#[cfg(test)]
mod tests {
    /// The verbs cross the boundary as numbers, which each side takes from the order of its list.
    #[test]
    fn both_sides_list_the_same_verbs_in_the_same_order() {
        let verbs = |source: &'static str, start| {
            let (list, _) = source.split_once(start).unwrap().1.split_once('}').unwrap();
            Vec::from_iter(list.split_whitespace())
        };
        let ours = verbs(include_str!("abi.rs"), "enum Verb {");
        let plugin = include_str!("../plugin/plugin.cpp");
        assert!(ours.contains(&"Post,"));
        assert_eq!(ours, verbs(plugin, "enum class Verb : std::uint32_t {"));
    }
}
