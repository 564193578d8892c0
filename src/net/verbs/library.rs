//! Loads the host's libibverbs. It is never unloaded.
//!
//! No published binding does this: each links the library, or links stubs that export its symbols
//! and would take the calls of libfabric and NCCL in the same process.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Mutex;

use super::sys::*;
use crate::error::{Result, err};
use crate::os::fork;
use crate::os::sync::lock;

type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Added in rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
            _handle: libloading::Library,
        }

        impl Library {
            /// Each call panics, until a test has replaced it.
            #[cfg(test)]
            pub fn stub() -> Self {
                $(extern "C" fn $name($(_: $argument),*) $(-> $result)? {
                    panic!("{} is not imitated", stringify!($name))
                })*
                let _handle = libloading::os::unix::Library::this().into();
                Self { $($name,)* ibv_reg_dmabuf_mr: None, _handle }
            }

            fn bind(handle: libloading::Library) -> Result<Self> {
                let lacks = |name| {
                    err!(Unavailable, "libibverbs lacks {name}. It must be from rdma-core 32 or later")
                };
                // SAFETY: each type is the C prototype, and the handle is kept with the pointers.
                unsafe {
                    Ok(Self {
                        $($name: *handle.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                        ibv_reg_dmabuf_mr: handle.get("ibv_reg_dmabuf_mr").ok().map(|it| *it),
                        _handle: handle,
                    })
                }
            }
        }
    };
}

library! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

impl Library {
    pub fn load() -> Result<&'static Self> {
        static LOADED: Mutex<Option<&'static Library>> = Mutex::new(None);
        let _deferral = fork::enter_libraries()?;
        let mut loaded = lock(&LOADED);
        if let Some(library) = *loaded {
            return Ok(library);
        }
        // SAFETY: we trust the library's initialisers as we trust the rest of it.
        let handle = unsafe { libloading::Library::new("libibverbs.so.1") }.map_err(|why| {
            let why = std::error::Error::source(&why).unwrap_or(&why);
            err!(
                Unavailable,
                "cannot load libibverbs ({why}). Install rdma-core: the packages libibverbs1 and \
                 ibverbs-providers on Debian and Ubuntu, or libibverbs on RHEL"
            )
        })?;
        let library = Self::bind(handle)?;
        // Before Linux 5.12, a fork could take registered pages away from the parent unless this had
        // been called. On later kernels it does nothing.
        // SAFETY: the call takes no arguments.
        if unsafe { (library.ibv_fork_init)() } != 0 {
            tracing::warn!(
                "this process registered RDMA memory before fanrail started, so on this kernel a \
                 fork may spoil transfers. Set RDMAV_FORK_SAFE=1"
            );
        }
        Ok(loaded.insert(Box::leak(Box::new(library))))
    }
}
