//! Moves scattered GPU memory between machines by RDMA over AWS EFA, InfiniBand or RoCE.
//!
//! An [`Engine`] owns NICs and threads. Memory becomes a [`Region`], which its owner publishes.
//! A [`Peer`] looks it up, and writes or reads it by a [`Layout`]. A [`Ticket`] tells the owner that
//! the bytes have arrived, or gets its pages back safely if they have not.
//!
//! ```
//! use fanrail::{Access, Device, Engine, Pages};
//!
//! let decode = Engine::builder().provider("tcp").build()?;
//! let cache = decode.alloc(Device::Host, 1 << 20)?;
//! cache.publish("kv", Access::Write)?;
//!
//! let prefill = Engine::builder().provider("tcp").build()?;
//! let pages = prefill.alloc(Device::Host, 1 << 20)?;
//! pages.copy_in(7 << 13, b"page seven")?;
//! let peer = prefill.connect(decode.address())?;
//! let layout = Pages::new(8 << 10, [7, 2, 9], [0, 5, 1]);
//! let report = peer.write(&pages, &peer.region("kv")?, layout).submit()?.wait()?;
//!
//! let mut first = [0; 10];
//! cache.copy_out(0, &mut first)?;
//! assert_eq!((&first, report.bytes), (b"page seven", 24 << 10));
//! # Ok::<(), fanrail::Error>(())
//! ```
//!
//! A [`File`] is read and written by the same layouts, with or without an engine.
//!
//! The Cargo features `doctor`, `files` and `metrics-server` are on by default. A server that needs
//! only the engine can turn them off.
//!
//! Every type can be used from any thread, and no call needs an async runtime.

#![warn(clippy::missing_errors_doc)]
// Without one of its features, the crate has helpers that nothing calls.
#![cfg_attr(not(all(feature = "doctor", feature = "metrics-server")), allow(unused))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("fanrail runs on 64-bit little-endian Linux");

mod copy;
#[cfg(feature = "doctor")]
pub mod doctor;
mod engine;
mod error;
#[cfg(feature = "files")]
mod files;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gpu;
mod layout;
pub mod limits;
mod memory;
pub mod metrics;
mod net;
mod os;
mod proto;
mod runtime;
mod settings;
pub mod topology;
mod types;

#[cfg(feature = "files")]
pub use engine::File;
pub use engine::{
    Barrier, Builder, Counter, Engine, Event, Group, Message, Peer, Pending, Queue, Region,
    RegionOptions, RemoteRegion, Ticket, TicketOptions, Transfer, TransferBuilder, gpu_count,
};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "files")]
pub use files::Tensor;
pub use layout::{Indices, Layout, PageSet, Pages, Segment};
pub use net::NicInfo;
pub use proto::wire::Address;
pub use runtime::{EngineInfo, WorkerInfo};
pub use settings::parse_size;
pub use types::{Access, Device, GpuRegistration, Path, PeerState, Priority, Report, TicketId};

/// What the bindings share with the crate. It is not part of the public API.
#[doc(hidden)]
pub mod bindings {
    pub use crate::copy::prefetch;
    pub use crate::layout::{RangeMap, distinct_segments};
    pub use crate::os::fork::{ForkGuard, PerProcess, defer_in_turn, get_or_init};
    pub use crate::os::process::{finish_writes, print_line, spawn};
    pub use crate::os::sync::{lock, wait_until};
    pub use crate::settings::NAMES as SETTINGS;

    pub mod log {
        pub use crate::os::log::*;
    }

    pub mod heap {
        pub use crate::os::heap::*;
    }
}

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/paths.md")]
#[doc = include_str!("../docs/files.md")]
struct Manual;
