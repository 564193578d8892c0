//! The native part of the Python package: the engine's handles as Python classes.
//!
//! Whatever is easier to say in Python is in `../fanrail`, and is reached through
//! [`interpreter::PyFunction`]. `../fanrail/_fanrail.pyi` and `../fanrail/_stubs` have the types, and
//! must follow every change. `tools/api/stub_docs.py` copies the comments here into them.

mod address;
mod array;
mod background;
mod blocking;
mod column;
mod doctor;
mod engine;
mod error;
mod event;
mod file;
mod group;
mod interpreter;
mod layout;
mod metrics;
mod mooncake;
mod ordering;
mod peer;
mod pending;
mod program;
mod queue;
mod region;
mod remote_region;
mod responder;
mod ticket;
mod transfer;
mod transfer_builder;
mod values;

use pyo3::prelude::*;

/// Reads a size as people type it: `8192`, `8k`, `64 KiB`. Every unit is a power of 1024.
///
/// Raises:
/// - `InvalidArgumentError`: the text is not a size.
#[pyfunction]
fn parse_size(text: &str) -> error::Result<usize> {
    Ok(fanrail::parse_size(text)?)
}

/// The GPUs that this process can see: 0 without a CUDA driver. It starts the driver, but makes no
/// context.
#[pyfunction]
fn gpu_count(py: Python<'_>) -> error::Result<u32> {
    blocking::call_driver(py, || Ok(fanrail::gpu_count()))
}

/// Waits for the process's writes. Exit calls it while the arrays that they read are still alive.
#[pyfunction]
fn finish_writes(py: Python<'_>) -> error::Result<()> {
    blocking::interruptibly(py, || {
        fanrail::bindings::finish_writes();
        Ok(())
    })
}

#[pymodule]
mod _fanrail {
    use fanrail::limits;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        address::Address,
        array::scan::{TensorLayouts, scan_numbers},
        background::next_log_line,
        doctor::doctor,
        engine::Engine,
        file::{File, Tensor},
        finish_writes, gpu_count,
        group::{Barrier, Group},
        layout::{Indices, Layout, PageSet, Pages},
        metrics::Metrics,
        mooncake::{Batch, RawEngine},
        ordering::Counter,
        parse_size,
        peer::Peer,
        pending::Pending,
        program::run_program,
        queue::Queue,
        region::Region,
        remote_region::RemoteRegion,
        responder::Responder,
        ticket::Ticket,
        transfer::Transfer,
        transfer_builder::TransferBuilder,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::blocking::watch_exit();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        let limits = [
            ("BARRIERS", limits::BARRIERS),
            ("EVENTS", limits::EVENTS),
            ("LISTED", limits::LISTED),
            ("LOST_PEERS", limits::LOST_PEERS),
            ("MESSAGE_BYTES", limits::MESSAGE_BYTES),
            ("MESSAGE_OVERHEAD_BYTES", limits::MESSAGE_OVERHEAD_BYTES),
            ("METERED_PEERS", limits::METERED_PEERS),
            ("NAME_BYTES", limits::NAME_BYTES),
            ("PEERS", limits::PEERS),
            ("PIECES", limits::PIECES),
            ("RAILS", limits::RAILS),
            ("REGIONS", limits::REGIONS),
            ("REQUESTS", limits::REQUESTS),
            ("TICKET_BYTES", limits::TICKET_BYTES),
            ("TICKET_BYTES_PER_PEER", limits::TICKET_BYTES_PER_PEER),
            ("TICKET_LAYERS", limits::TICKET_LAYERS),
            ("TICKET_RANGES", limits::TICKET_RANGES),
            ("TICKETS", limits::TICKETS),
            ("TRANSFERS", limits::TRANSFERS),
            ("UNREAD_BYTES", limits::UNREAD_BYTES),
            ("UNREAD_BYTES_PER_PEER", limits::UNREAD_BYTES_PER_PEER),
            ("WORKERS", limits::WORKERS),
        ];
        module.add("LIMITS", pyo3::types::IntoPyDict::into_py_dict(limits, module.py())?)
    }
}
