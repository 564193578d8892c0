//! Plain values on their way in and out: numbers, times, names of variants, and records.

use std::fmt::Debug;
use std::time::Duration;

use fanrail::bindings::heap;
use fanrail::{Access, Device, EngineInfo, NicInfo, Priority, Report, WorkerInfo};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};

use crate::error::{Failure, Result, fail, wrong_type};
use crate::interpreter::{PyFunction, Record};

pub const TYPES: &str = "fanrail._types";

/// An integer from 0 to 2^64 - 1. A bool is not one.
#[derive(Clone, Copy)]
pub struct Unsigned(pub u64);

impl Unsigned {
    pub fn size(self) -> usize {
        self.0 as usize
    }
}

impl FromPyObject<'_, '_> for Unsigned {
    type Error = Failure;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
        static INTEGER: PyFunction = PyFunction::new("fanrail._convert", "integer");
        let convert = |int: &Bound<'_, PyAny>| {
            int.extract().map(Self).map_err(|_| match int.extract::<i128>() {
                Ok(value @ ..0) => fail!(OutOfRange, "{value} is negative"),
                _ => fail!(OutOfRange, "the number does not fit in 64 bits"),
            })
        };
        match object.is_exact_instance_of::<PyInt>() {
            true => convert(&object),
            false => convert(&INTEGER.call(object.py(), (object,))?),
        }
    }
}

/// A time of zero or more, in seconds. Infinity is for ever.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = Failure;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
        match object.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => Err(fail!(InvalidArgument, "a time is 0 or more seconds, not {other}")),
        }
    }
}

/// The items of a sequence. Extracting a `Vec` instead would trust the sequence's length, and abort
/// if that much memory could not be had.
pub struct List<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for List<T> {
    type Error = Failure;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Result<Self> {
        // SAFETY: the GIL is held, and the call takes any object.
        let is_sequence = unsafe { pyo3::ffi::PySequence_Check(object.as_ptr()) } != 0;
        if !is_sequence || object.is_instance_of::<PyString>() {
            return Err(wrong_type(format!("expected a list, not {}", object.get_type().name()?)));
        }
        let mut items = Vec::new();
        for item in object.try_iter()? {
            heap::push(&mut items, item?.extract().map_err(Into::<PyErr>::into)?, "a list")?;
        }
        Ok(Self(items))
    }
}

/// A variant as Python spells it: `ReadWrite` is `read_write`.
pub fn word(variant: impl Debug) -> String {
    let mut word = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !word.is_empty() {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}

pub fn access(text: &str) -> Result<Access> {
    match text {
        "read" => Ok(Access::Read),
        "write" => Ok(Access::Write),
        "read_write" => Ok(Access::ReadWrite),
        _ => Err(fail!(InvalidArgument, "access is read, write or read_write, not {text:?}")),
    }
}

pub fn priority(text: &str) -> Result<Priority> {
    match text {
        "urgent" => Ok(Priority::Urgent),
        "normal" => Ok(Priority::Normal),
        "bulk" => Ok(Priority::Bulk),
        _ => Err(fail!(InvalidArgument, "priority is urgent, normal or bulk, not {text:?}")),
    }
}

pub fn device(text: &str) -> Result<Device> {
    match text.strip_prefix("cuda:").map(str::parse) {
        Some(Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        None if text == "host" => Ok(Device::Host),
        _ => Err(fail!(InvalidArgument, "a device is host, or a GPU such as cuda:0, not {text:?}")),
    }
}

pub fn report<'py>(py: Python<'py>, report: &Report) -> PyResult<Bound<'py, PyAny>> {
    static REPORT: Record<4> =
        Record::new(TYPES, "Report", ["bytes", "elapsed", "path", "emulated"]);
    let Report { bytes, elapsed, path, emulated, .. } = *report;
    let (bytes, elapsed) = (PyInt::new(py, bytes), PyFloat::new(py, elapsed.as_secs_f64()));
    let (path, emulated) = (PyString::new(py, &path.to_string()), PyBool::new(py, emulated));
    REPORT.make(py, [&bytes, &elapsed, &path, &emulated])
}

pub fn engine_info<'py>(py: Python<'py>, info: &EngineInfo) -> PyResult<Bound<'py, PyAny>> {
    static ENGINE: PyFunction = PyFunction::new(TYPES, "EngineInfo");
    static WORKER: PyFunction = PyFunction::new(TYPES, "WorkerInfo");
    static NIC: PyFunction = PyFunction::new(TYPES, "NicInfo");
    let nic = |it: &NicInfo| NIC.call(py, (&it.name, it.pci.map(|pci| pci.to_string()), it.gbps));
    let worker = |it: &WorkerInfo| {
        let nics = it.nics.iter().map(nic).collect::<PyResult<Vec<_>>>()?;
        WORKER.call(py, (it.gpu, it.cpu, it.numa, PyTuple::new(py, nics)?))
    };
    let workers = info.workers.iter().map(worker).collect::<PyResult<Vec<_>>>()?;
    ENGINE.call(py, (&info.provider, &info.fabric, &info.libfabric, PyTuple::new(py, workers)?))
}
