//! What a real device does and Soft-RoCE cannot be made to do, on an imitation of libibverbs.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use super::library::Library;
use super::objects::{Context, Srq};
use super::port::{Nic, Port};
use super::port_facts::PortFacts;
use super::registry::Registry;
use super::sys::*;
use crate::memory::Allocation;
use crate::net::backend::{PathOptions, Registrar};
use crate::os::clock::SECOND;
use crate::types::{Device, GpuRegistration, RegionId};

/// A ConnectX whose switch is in `switchdev` mode has a port for each function.
const PORTS: u8 = 255;

const KEY: u32 = 7;

thread_local! {
    static EVENT: Cell<Option<c_uint>> = const { Cell::new(None) };
    static QUERIES_FAIL: Cell<bool> = const { Cell::new(false) };
    /// Bit `n` makes the `n`th registration from now fail.
    static REFUSALS: Cell<u32> = const { Cell::new(0) };
    /// The receives that the shared queue has room for.
    static ROOM: Cell<u32> = const { Cell::new(0) };
}

/// It is never freed.
fn zeroed<T>() -> *mut T {
    // SAFETY: the call takes only numbers.
    unsafe { libc::calloc(1, size_of::<T>()).cast() }
}

fn descriptor() -> c_int {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap().into_raw_fd()
}

extern "C" fn destroy<T>(_: *mut T) -> c_int {
    0
}

extern "C" fn forget<T>(_: *mut T) {}

unsafe extern "C" fn list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the caller's pointer is valid.
    unsafe { *count = 1 };
    Box::leak(Box::new(zeroed()))
}

extern "C" fn open(_: *mut ibv_device) -> *mut ibv_context {
    let context = zeroed::<ibv_context>();
    // SAFETY: it has just been allocated.
    unsafe { ((*context).async_fd, (*context).ops.post_srq_recv) = (descriptor(), post_receive) };
    context
}

extern "C" fn channel(_: *mut ibv_context) -> *mut ibv_comp_channel {
    Box::leak(Box::new(ibv_comp_channel { context: null_mut(), fd: descriptor() }))
}

extern "C" fn domain(_: *mut ibv_context) -> *mut ibv_pd {
    zeroed()
}

unsafe extern "C" fn query_device(_: *mut ibv_context, facts: *mut ibv_device_attr) -> c_int {
    // SAFETY: the caller's pointer is valid.
    unsafe { (*facts).phys_port_cnt = PORTS };
    0
}

unsafe extern "C" fn query_port(_: *mut ibv_context, _: u8, facts: *mut ibv_port_attr) -> c_int {
    // SAFETY: the caller's pointer is valid.
    unsafe { ((*facts).state, (*facts).gid_tbl_len) = (IBV_PORT_ACTIVE, 256) };
    if QUERIES_FAIL.get() { libc::EMFILE } else { 0 }
}

unsafe extern "C" fn gids(
    _: *mut ibv_context,
    table: *mut ibv_gid_entry,
    room: usize,
    _: u32,
    size: usize,
) -> isize {
    // As in rdma-core's `fill_attr_out`.
    if room * size > usize::from(u16::MAX) {
        return -libc::EINVAL as isize;
    }
    // SAFETY: the caller's table has an entry.
    unsafe { ((*table).gid.0[15], (*table).port_num) = (1, 1) };
    1
}

unsafe extern "C" fn event(_: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    let Some(kind) = EVENT.take() else { return -1 };
    // SAFETY: the caller's pointer is valid.
    unsafe { (*event).event_type = kind };
    0
}

extern "C" fn register(_: *mut ibv_pd, _: *mut c_void, _: usize, _: u64, _: c_uint) -> *mut ibv_mr {
    if REFUSALS.replace(REFUSALS.get() >> 1) & 1 == 1 {
        return null_mut();
    }
    let mr = zeroed::<ibv_mr>();
    // SAFETY: it has just been allocated.
    unsafe { (*mr).rkey = KEY };
    mr
}

extern "C" fn shared_queue(_: *mut ibv_pd, _: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    Box::into_raw(Box::new(0u64)).cast()
}

extern "C" fn post_receive(
    _: *mut ibv_srq,
    _: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    if ROOM.replace(ROOM.get().saturating_sub(1)) == 0 { libc::ENOMEM } else { 0 }
}

/// The first port of a device.
fn port() -> Port {
    let mut library = Library::stub();
    (library.ibv_get_device_list, library.ibv_free_device_list) = (list, forget);
    (library.ibv_open_device, library.ibv_close_device) = (open, destroy);
    (library.ibv_create_comp_channel, library.ibv_destroy_comp_channel) = (channel, destroy);
    (library.ibv_alloc_pd, library.ibv_dealloc_pd) = (domain, destroy);
    (library.ibv_reg_mr_iova2, library.ibv_dereg_mr) = (register, destroy);
    (library.ibv_get_async_event, library.ibv_ack_async_event) = (event, forget);
    (library.ibv_query_device, library.ibv_query_port) = (query_device, query_port);
    (library.ibv_create_srq, library.ibv_destroy_srq) = (shared_queue, destroy);
    library._ibv_query_gid_table = gids;
    let (library, options) = (&*Box::leak(Box::new(library)), PathOptions::default());
    let (device, context) = Context::open_all(library, |_| true).remove(0);
    let facts = PortFacts::read(&context.unwrap(), 1, &options).unwrap();
    let local = facts.choose(&options).unwrap();
    let last_seen = Arc::new(Mutex::new((local.address, true)));
    Port::open(&Nic { library, name: "mlx5_0".into(), device, local, last_seen }, false).unwrap()
}

fn announce(port: &mut Port, event: c_uint) {
    EVENT.set(Some(event));
    port.read_events();
}

#[test]
fn a_device_with_hundreds_of_ports_is_used() {
    let port = port();
    assert_eq!(port.domain.context.limits.phys_port_cnt, PORTS);
    assert!(port.is_up);
}

#[test]
fn a_port_that_could_not_be_queried_comes_back_without_an_event() {
    let mut port = port();
    QUERIES_FAIL.set(true);
    announce(&mut port, IBV_EVENT_PORT_ACTIVE);
    port.watch(SECOND);
    assert!(!port.is_up);
    QUERIES_FAIL.set(false);
    port.watch(2 * SECOND);
    assert!(port.is_up);
}

#[test]
fn memory_is_registered_with_the_other_nics_once_one_has_failed() {
    let (mut ports, memory) = ([port(), port()], Allocation::new(Device::Host, 1, None).unwrap());
    let registry = Registry::new(ports.iter().map(|it| it.domain.clone()).collect());
    let keys = |refusals| {
        REFUSALS.set(refusals);
        let (id, how) = (RegionId(1), GpuRegistration::Auto);
        // SAFETY: the registration is dropped before the memory.
        let _held = unsafe { registry.clone().register(id, *memory.span(), how) }.ok()?;
        Some(Vec::from_iter(registry.get(id).unwrap().keys.iter().map(|it| it.remote)))
    };
    assert_eq!(keys(0b01), None, "a working NIC's refusal must be reported");
    announce(&mut ports[0], IBV_EVENT_DEVICE_FATAL);
    assert_eq!(keys(0b01), Some(vec![0, KEY]));
    announce(&mut ports[1], IBV_EVENT_DEVICE_FATAL);
    assert_eq!(keys(0b11), None);
}

#[test]
fn receives_that_were_used_up_without_an_entry_are_replaced() {
    let port = port();
    ROOM.set(7);
    let srq = Srq::new(&port.domain, 5).unwrap();
    assert_eq!(ROOM.replace(2), 0, "it starts full");
    srq.fill();
    assert_eq!(ROOM.replace(4), 0);
    assert!(Srq::new(&port.domain, 5).is_err());
}
