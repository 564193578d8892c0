//! Passes over all the PyTorch tensors of a model, which `fanrail.weights` makes for each version.
//!
//! A tensor's Python object points to a native one, and those lie all over the heap. In a plain
//! `map`, cache misses take two thirds of the time. So these passes prefetch.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::slice;

use fanrail::bindings::prefetch;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyCapsule, PyInt, PyList, PyType};

use super::dlpack::{COMPLEX, Tensor};
use crate::interpreter::{ForeignRef, Method, PyFunction, call_one, parking_at_exit};

/// How many items ahead a native object is prefetched. Its Python object comes twice as early.
const AHEAD: usize = 8;

/// The words after a Python object's header that may point to the native object.
const WORDS: usize = 2;

/// What is read of the native objects, in cache lines of 64 bytes.
const TENSOR_LINES: u64 = 4;
const STORAGE_LINES: u64 = 2;

static IS_CONJ: Method = Method::new("is_conj");
static IS_NEG: Method = Method::new("is_neg");
static STORAGE: Method = Method::new("untyped_storage");

/// For a subclass, it may run Python code.
type Describe = unsafe extern "C-unwind" fn(*mut ffi::PyObject, *mut Tensor) -> c_int;

/// `DLPackExchangeAPI`, as far as we use it. Only `major` is sure to be there in another version.
#[repr(C)]
struct ExchangeApi {
    major: u32,
    minor: u32,
    previous: *const c_void,
    managed: [*const c_void; 3],
    describe: Option<Describe>,
}

/// What holds for every object of one type.
#[derive(Clone, Copy)]
struct Class {
    has_words: bool,
    describe: Option<Describe>,
}

impl Class {
    fn of(class: &Bound<'_, PyType>) -> PyResult<Self> {
        static INSPECT: PyFunction = PyFunction::new("fanrail._convert", "inspect_class");
        let (size, capsule): (usize, Option<Bound<'_, PyAny>>) =
            INSPECT.call(class.py(), (class,))?.extract()?;
        let needed = size_of::<ffi::PyObject>() + size_of::<[u64; WORDS]>();
        let describe = capsule.and_then(|capsule| {
            let name = Some(c"dlpack_exchange_api");
            let api = capsule.cast::<PyCapsule>().ok()?.pointer_checked(name).ok()?;
            // SAFETY: a capsule of this name points to that table, which lasts as the process does.
            unsafe { (api.cast::<u32>().read() == 1).then(|| api.cast::<ExchangeApi>().read()) }?
                .describe
        });
        Ok(Self { has_words: size >= needed, describe })
    }
}

/// A walk along a list.
struct Scan<'a, 'py> {
    list: &'a Bound<'py, PyList>,
    /// How many cache lines to prefetch of each native object.
    lines: u64,
    classes: Vec<(Bound<'py, PyType>, Class)>,
}

impl<'a, 'py> Scan<'a, 'py> {
    fn new(list: &'a Bound<'py, PyList>, lines: u64) -> Self {
        Self { list, lines, classes: Vec::new() }
    }

    fn known(&self, class: *mut ffi::PyTypeObject) -> Option<Class> {
        self.classes.iter().rfind(|(it, _)| it.as_type_ptr() == class).map(|it| it.1)
    }

    /// Returns the item at this position, and prefetches for those that follow.
    #[inline]
    fn take(&mut self, at: usize) -> PyResult<(Bound<'py, PyAny>, Class)> {
        self.look_ahead(at);
        let item = self.list.get_item(at)?;
        let class = match self.known(item.get_type_ptr()) {
            Some(class) => class,
            None => {
                let class = Class::of(&item.get_type())?;
                self.classes.push((item.get_type(), class));
                class
            }
        };
        Ok((item, class))
    }

    #[inline]
    fn look_ahead(&self, at: usize) {
        if at + 2 * AHEAD >= self.list.len() {
            return;
        }
        // SAFETY: both positions are in the list, which keeps its items alive since no Python runs
        // here. The words lie inside the object. They are read as numbers, and a prefetch of any
        // number is harmless.
        let words = unsafe {
            let item = |ahead| ffi::PyList_GetItem(self.list.as_ptr(), (at + ahead) as isize);
            prefetch(item(2 * AHEAD) as u64);
            let near = item(AHEAD);
            if !self.known(ffi::Py_TYPE(near)).is_some_and(|it| it.has_words) {
                return;
            }
            near.add(1).cast::<[u64; WORDS]>().read_volatile()
        };
        if let Some(native) = words.into_iter().find(|&word| word > u64::from(u16::MAX)) {
            (0..self.lines).for_each(|line| prefetch(native.wrapping_add(64 * line)));
        }
    }

    /// Appends all that says where a tensor's values are. Returns false if DLPack cannot say it.
    fn describe(&mut self, at: usize, words: &mut Vec<u64>) -> PyResult<bool> {
        let (py, (item, class)) = (self.list.py(), self.take(at)?);
        let Some(describe) = class.describe else { return Ok(false) };
        let mut tensor = MaybeUninit::<Tensor>::zeroed();
        // SAFETY: the function is that of the item's type. On success it has filled the tensor,
        // whose lists have `ndim` entries and last until Python runs again.
        let is_complex = unsafe {
            if parking_at_exit(|| describe(item.as_ptr(), tensor.as_mut_ptr())) != 0 {
                drop(PyErr::take(py));
                return Ok(false);
            }
            let it = tensor.assume_init_ref();
            let kind = u64::from(it.code) << 24 | u64::from(it.bits) << 16 | u64::from(it.lanes);
            let device = u64::from(it.device_type as u32) << 32 | u64::from(it.device_id as u32);
            let address = (it.data as u64).wrapping_add(it.byte_offset);
            words.extend([address, device, (it.ndim as u64) << 32 | kind]);
            for list in [it.shape.cast::<u64>(), it.strides.cast()] {
                if it.ndim > 0 && !list.is_null() {
                    words.extend_from_slice(slice::from_raw_parts(list, it.ndim as usize));
                }
            }
            it.code == COMPLEX
        };
        // DLPack leaves out a view's flags.
        let is_set = |flag: &Method| flag.call(&item).map(|it| !it.is(&*PyBool::new(py, false)));
        if is_set(&IS_NEG)? || is_complex && is_set(&IS_CONJ)? {
            return Ok(false);
        }
        words.push(STORAGE.call(&item)?.as_ptr() as u64);
        Ok(true)
    }
}

/// The storage, address, type, shape and strides of some PyTorch tensors.
#[pyclass(frozen, module = "fanrail._fanrail")]
pub struct TensorLayouts {
    words: Option<Vec<u64>>,
    /// Their identities are among the words, so they must stay alive.
    storages: Py<PyList>,
}

impl Drop for TensorLayouts {
    /// Freeing a storage may let go of the GIL.
    fn drop(&mut self) {
        Python::attach(|py| {
            let storages = mem::replace(&mut self.storages, PyList::empty(py).unbind());
            drop(ForeignRef::from(storages.into_bound(py).into_any()));
        });
    }
}

#[pymethods]
impl TensorLayouts {
    #[new]
    fn new(tensors: &Bound<'_, PyList>) -> PyResult<Self> {
        let (py, mut scan, mut words) =
            (tensors.py(), Scan::new(tensors, TENSOR_LINES), Vec::new());
        let storages = PyList::empty(py);
        for (at, tensor) in tensors.iter().enumerate() {
            storages.append(&*STORAGE.call(&tensor)?)?;
            if !scan.describe(at, &mut words)? {
                return Ok(Self { words: None, storages: storages.unbind() });
            }
        }
        Ok(Self { words: Some(words), storages: storages.unbind() })
    }

    /// Whether these tensors have the same. It is also false where DLPack's C interface cannot
    /// tell, as with an old PyTorch or a type that DLPack lacks.
    fn surely_match(&self, tensors: &Bound<'_, PyList>) -> PyResult<bool> {
        let Some(mut rest) = self.words.as_deref() else { return Ok(false) };
        let (mut scan, mut words) = (Scan::new(tensors, TENSOR_LINES), Vec::new());
        let mut storages = Scan::new(self.storages.bind(tensors.py()), STORAGE_LINES);
        if !storages.list.is_empty() {
            storages.take(0)?; // Only objects of a known type are prefetched for.
        }
        for at in 0..tensors.len() {
            storages.look_ahead(at);
            words.clear();
            if !(scan.describe(at, &mut words)? && rest.starts_with(&words)) {
                return Ok(false);
            }
            rest = &rest[words.len()..];
        }
        Ok(rest.is_empty())
    }
}

/// The number that the function gives for each item, in 8 bytes each.
#[pyfunction]
pub fn scan_numbers<'py>(
    function: &Bound<'py, PyAny>,
    items: &Bound<'py, PyList>,
) -> PyResult<Bound<'py, PyBytes>> {
    let (py, mut scan) = (function.py(), Scan::new(items, TENSOR_LINES));
    PyBytes::new_with(py, items.len() * size_of::<u64>(), |bytes| {
        for (at, room) in bytes.chunks_exact_mut(size_of::<u64>()).enumerate() {
            let (item, _) = scan.take(at)?;
            let number = call_one(function, &item)?;
            room.copy_from_slice(&number.cast::<PyInt>()?.extract::<u64>()?.to_ne_bytes());
        }
        Ok(())
    })
}
