//! Owners for libibverbs' objects. Each keeps alive the objects that it was made from.

use std::ffi::{CStr, c_int, c_uint};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{OFlags, fcntl_setfl};

use super::library::Library;
use super::sys::*;
use crate::error::{Error, Result, err};
use crate::gpu::DmaBuf;
use crate::memory::{Allocation, Span};
use crate::net::registering::{how_to_raise_memlock, refused, remedy};
use crate::os::fork;
use crate::types::Device;

/// An object, and the call that destroys it.
pub struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs' calls may come from any thread, and lock what they share.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `made` is what a call has just returned: null, or an object that `destroy` takes.
    pub unsafe fn new(
        made: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        NonNull::new(made).map(|it| Self(it, destroy)).ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`. What was made from the object holds it, and so has gone.
        if let Err(cause) = check(unsafe { (self.1)(self.raw()) }) {
            tracing::warn!("cannot destroy an {}: {cause}", std::any::type_name::<T>());
        }
    }
}

/// Most calls return an `errno`. Some providers return -1 and set it.
#[inline]
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The error of a NIC that would not open.
pub fn cannot_open(nic: &str, cause: &io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::ENOMEM) => {
            err!(Fabric, "cannot open {nic}: {cause}. {}", how_to_raise_memlock())
        }
        _ => err!(Fabric, "cannot open {nic}: {cause}"),
    }
}

/// An open device. Each has its own queue of events.
pub struct Context {
    raw: Owned<ibv_context>,
    pub library: &'static Library,
    pub name: String,
    pub limits: ibv_device_attr,
    is_dead: AtomicBool,
}

impl Context {
    /// Opens each InfiniBand or RoCE device whose name is wanted.
    pub fn open_all(
        library: &'static Library,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Vec<(String, io::Result<Arc<Self>>)> {
        let (_deferral, mut count, mut all) = (fork::defer(), 0, Vec::new());
        // SAFETY: the list has `count` devices, which are valid until it is freed.
        unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            // A kernel without RDMA has no list.
            if list.is_null() {
                return all;
            }
            for &device in std::slice::from_raw_parts(list, count as usize) {
                let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
                if (*device).transport_type == IBV_TRANSPORT_IB && is_wanted(&name) {
                    all.push((name.clone(), Self::open(library, device, name)));
                }
            }
            (library.ibv_free_device_list)(list);
        }
        all
    }

    /// # Safety
    ///
    /// The device is in a list that has not been freed.
    unsafe fn open(
        library: &'static Library,
        device: *mut ibv_device,
        name: String,
    ) -> io::Result<Arc<Self>> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: the caller's promise.
        let raw =
            unsafe { Owned::new((library.ibv_open_device)(device), library.ibv_close_device) }?;
        // SAFETY: the context is open.
        check(unsafe { (library.ibv_query_device)(raw.raw(), &mut limits) })?;
        let context = Self { raw, library, name, limits, is_dead: false.into() };
        fcntl_setfl(context.events(), OFlags::NONBLOCK)?;
        Ok(Arc::new(context))
    }

    #[inline]
    pub fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.raw.raw()).ops }
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // The room after the struct is for the fields of newer releases.
        let mut room: [ibv_port_attr; 2] = Default::default();
        // SAFETY: the context is open.
        check(unsafe { (self.library.ibv_query_port)(self.raw.raw(), number, room.as_mut_ptr()) })?;
        let [attributes, _] = room;
        Ok(attributes)
    }

    /// The GIDs that are in use, on all ports.
    pub fn gids(&self) -> io::Result<Vec<ibv_gid_entry>> {
        let (query, size) = (self.library._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        let mut table = Vec::new();
        // The library refuses a table whose size does not fit the kernel's 16 bits.
        table.resize_with(usize::from(u16::MAX) / size, ibv_gid_entry::default);
        // SAFETY: the context is open, and the table has that many entries of that size.
        let count = unsafe { query(self.raw.raw(), table.as_mut_ptr(), table.len(), 0, size) };
        table.truncate(count.try_into().map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        Ok(table)
    }

    pub fn partition_key(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        check(unsafe {
            (self.library.ibv_query_pkey)(self.raw.raw(), port, index.into(), &mut key)
        })?;
        Ok(u16::from_be(key))
    }

    /// Readable while there is an event.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.raw()).async_fd) }
    }

    /// Takes the next event, and returns its type.
    pub fn next_event(&self) -> Option<c_uint> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open. The event is acknowledged at once, because destroying its
        // object waits for that.
        unsafe {
            check((self.library.ibv_get_async_event)(self.raw.raw(), &mut event)).ok()?;
            (self.library.ibv_ack_async_event)(&mut event);
        }
        self.is_dead.fetch_or(event.event_type == IBV_EVENT_DEVICE_FATAL, Ordering::Relaxed);
        Some(event.event_type)
    }

    /// Whether an event has said that the device has failed. Every call on this context then fails.
    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }
}

/// A protection domain. A key is good only on the queue pairs of its own domain.
pub struct Domain {
    pub raw: Owned<ibv_pd>,
    pub context: Arc<Context>,
}

impl Domain {
    pub fn new(context: Arc<Context>) -> io::Result<Arc<Self>> {
        let library = context.library;
        // SAFETY: the context is open.
        let raw = unsafe {
            Owned::new((library.ibv_alloc_pd)(context.raw.raw()), library.ibv_dealloc_pd)
        };
        Ok(Arc::new(Self { raw: raw?, context }))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// Registered memory, which peers name by its own addresses.
pub struct Mr {
    _raw: Owned<ibv_mr>,
    pub keys: Keys,
    _domain: Arc<Domain>,
}

impl Mr {
    /// # Safety
    ///
    /// The memory must stay valid until the result is dropped.
    pub unsafe fn new(
        domain: &Arc<Domain>,
        span: &Span,
        dmabuf: Option<&DmaBuf>,
        access: c_uint,
    ) -> Result<Self> {
        let (library, pd, Span { address, len, .. }) =
            (domain.context.library, domain.raw.raw(), *span);
        let _deferral = fork::defer_in_turn();
        // SAFETY: the domain is open, and the rest is the caller's promise.
        let raw = unsafe {
            let made = match (dmabuf, library.ibv_reg_dmabuf_mr) {
                (None, _) => (library.ibv_reg_mr_iova2)(pd, address as _, len, address, access),
                (Some(it), Some(register)) => {
                    register(pd, address - it.address, len, address, it.fd.as_raw_fd(), access)
                }
                (Some(_), None) => Err(err!(Unavailable, "dma-buf needs rdma-core 34 or later"))?,
            };
            Owned::new(made, library.ibv_dereg_mr)
        };
        let raw = raw.map_err(|cause| {
            let remedy = remedy(span, cause.raw_os_error().unwrap_or(0));
            refused(&domain.context.name, span, dmabuf, &format!("{cause}. {remedy}"))
        })?;
        // SAFETY: the registration exists.
        let keys = unsafe { Keys { local: (*raw.raw()).lkey, remote: (*raw.raw()).rkey } };
        Ok(Self { _raw: raw, keys, _domain: domain.clone() })
    }
}

/// A host buffer of our own, registered in one domain. It is reached only through raw pointers.
pub struct Buffer {
    pub mr: Mr,
    memory: Allocation,
}

impl Buffer {
    pub fn new(domain: &Arc<Domain>, len: usize, remote_access: c_uint) -> Result<Self> {
        let memory = Allocation::new(Device::Host, len, None)?;
        // SAFETY: the fields' order closes the registration before the memory goes.
        let mr =
            unsafe { Mr::new(domain, memory.span(), None, IBV_ACCESS_LOCAL_WRITE | remote_access) };
        Ok(Self { mr: mr?, memory })
    }

    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> ibv_sge {
        let span = self.memory.span();
        assert!(offset + len <= span.len);
        ibv_sge { addr: span.address + offset as u64, length: len as u32, lkey: self.mr.keys.local }
    }
}

/// Wakes a thread for the completion queues that were made with it.
pub struct Channel {
    raw: Owned<ibv_comp_channel>,
    context: Arc<Context>,
}

impl Channel {
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        let (create, destroy) =
            (context.library.ibv_create_comp_channel, context.library.ibv_destroy_comp_channel);
        // SAFETY: the context is open.
        let raw = unsafe { Owned::new(create(context.raw.raw()), destroy) }?;
        let channel = Self { raw, context: context.clone() };
        fcntl_setfl(channel.fd(), OFlags::NONBLOCK)?;
        Ok(Arc::new(channel))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.raw()).fd) }
    }

    /// Takes every event. The queues that had one must be armed again.
    pub fn clear(&self) {
        let (library, mut cq, mut unused) = (self.context.library, null_mut(), null_mut());
        // SAFETY: the channel is open. A queue is not destroyed until its events are acknowledged.
        unsafe {
            while (library.ibv_get_cq_event)(self.raw.raw(), &mut cq, &mut unused) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
        }
    }
}

/// The most entries that one poll takes.
pub const POLL_ENTRIES: usize = 64;

/// A completion queue.
pub struct Cq {
    pub raw: Owned<ibv_cq>,
    _channel: Option<Arc<Channel>>,
    context: Arc<Context>,
}

impl Cq {
    pub fn new(
        context: &Arc<Context>,
        entries: usize,
        channel: Option<&Arc<Channel>>,
    ) -> io::Result<Arc<Self>> {
        let (library, wakes) = (context.library, channel.map_or(null_mut(), |it| it.raw.raw()));
        // SAFETY: the context and the channel are open.
        let raw = unsafe {
            let made =
                (library.ibv_create_cq)(context.raw.raw(), entries as _, null_mut(), wakes, 0);
            Owned::new(made, library.ibv_destroy_cq)
        };
        Ok(Arc::new(Self { raw: raw?, _channel: channel.cloned(), context: context.clone() }))
    }

    /// Passes some entries to `take`, and returns how many. A broken queue has none.
    #[inline]
    pub fn poll(&self, take: impl FnMut(&ibv_wc)) -> usize {
        let mut entries = MaybeUninit::<[ibv_wc; POLL_ENTRIES]>::uninit();
        let first = entries.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue exists, and the call fills in as many entries as it returns.
        let entries = unsafe {
            let count = (self.context.ops().poll_cq)(self.raw.raw(), POLL_ENTRIES as _, first);
            std::slice::from_raw_parts(first, count.max(0) as usize)
        };
        entries.iter().for_each(take);
        entries.len()
    }

    /// Has the next entry wake the channel. An entry that is already there does not.
    pub fn arm(&self) {
        // SAFETY: the queue exists.
        unsafe { (self.context.ops().req_notify_cq)(self.raw.raw(), 0) };
    }
}

/// A shared receive queue whose receives have no buffers. Each write with immediate data uses one up.
pub struct Srq {
    pub raw: Owned<ibv_srq>,
    domain: Arc<Domain>,
    most_receives: usize,
}

impl Srq {
    /// The `wr_id` of its receives.
    pub const RECEIVE: u64 = u64::MAX;

    /// A device rounds the queue's size up, so it holds up to twice this many receives.
    pub fn new(domain: &Arc<Domain>, receives: usize) -> io::Result<Arc<Self>> {
        let (library, mut wanted) = (domain.context.library, ibv_srq_init_attr::default());
        (wanted.attr.max_wr, wanted.attr.max_sge) = (receives as u32, 1);
        // SAFETY: the domain is open.
        let raw = unsafe {
            let made = (library.ibv_create_srq)(domain.raw.raw(), &mut wanted);
            Owned::new(made, library.ibv_destroy_srq)
        };
        let srq = Self { raw: raw?, domain: domain.clone(), most_receives: 2 * receives };
        (0..receives).try_for_each(|_| srq.post())?;
        srq.fill();
        Ok(Arc::new(srq))
    }

    /// Posts receives until the queue refuses one. That replaces those whose entries were dropped.
    pub fn fill(&self) {
        _ = (0..self.most_receives).try_for_each(|_| self.post());
    }

    #[inline]
    pub fn post(&self) -> io::Result<()> {
        let mut request = ibv_recv_wr { wr_id: Self::RECEIVE, ..Default::default() };
        let post = self.domain.context.ops().post_srq_recv;
        // SAFETY: the queue exists, and the request names no memory.
        check(unsafe { post(self.raw.raw(), &mut request, &mut null_mut()) })
    }
}

/// An address handle: the way to one remote port, for datagrams.
pub struct Ah {
    pub raw: Owned<ibv_ah>,
    _domain: Arc<Domain>,
}

impl Ah {
    /// On RoCE this asks for the next hop's Ethernet address, and can wait a second for it.
    pub fn new(domain: &Arc<Domain>, mut path: ibv_ah_attr) -> io::Result<Arc<Self>> {
        let library = domain.context.library;
        // SAFETY: the domain is open.
        let raw = unsafe {
            Owned::new((library.ibv_create_ah)(domain.raw.raw(), &mut path), library.ibv_destroy_ah)
        };
        Ok(Arc::new(Self { raw: raw?, _domain: domain.clone() }))
    }
}
