//! Running Python code from Rust without crashing at exit.
//!
//! Before 3.14, a daemon thread that wants the GIL after finalization has begun is ended with
//! `pthread_exit`, and unwinding that through Rust frames aborts the process. Any Python code may
//! let go of the GIL, so calls and finalizers go through here, where such a thread parks instead.

use std::hint::black_box;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::ptr;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple, PyType};
use pyo3::{BoundObject, IntoPyObject};

type Call = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
type CallWith = unsafe extern "C-unwind" fn(*mut PyObject, ...) -> *mut PyObject;
type DecRef = unsafe extern "C-unwind" fn(*mut PyObject);

/// `run` must reach Python through a "C-unwind" function.
#[inline]
pub fn parking_at_exit<R>(run: impl FnOnce() -> R) -> R {
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let park = Park;
    let result = run();
    mem::forget(park);
    result
}

/// `PyOnceLock::get_or_init`, which `intern!` uses too, releases the GIL while it holds its lock. So
/// a child that is forked meanwhile would wait for ever. Here, threads that race each make the value.
#[inline]
fn get_or_make<'a, T>(
    cell: &'a PyOnceLock<T>,
    py: Python<'_>,
    make: impl Fn() -> PyResult<T>,
) -> PyResult<&'a T> {
    loop {
        if let Some(value) = cell.get(py) {
            return Ok(value);
        }
        _ = cell.set(py, make()?);
    }
}

/// Calls `PyObject_CallFunctionObjArgs` or `PyObject_CallMethodObjArgs` with two objects. With the
/// stable ABI of 3.10, PyO3's own calls would make a tuple or a bound method each time.
///
/// # Safety
///
/// `function` is one of those two.
#[inline]
unsafe fn call_with<'py>(
    function: *const (),
    first: &Bound<'py, PyAny>,
    second: &Bound<'py, PyAny>,
) -> PyResult<ForeignRef<'py>> {
    // SAFETY: the prototype as in `PyFunction::call`. Both objects are alive, and a null ends the
    // arguments. The result is a new reference, or null with an exception.
    unsafe {
        let (call, end): (CallWith, *mut PyObject) =
            (mem::transmute::<*const (), CallWith>(black_box(function)), ptr::null_mut());
        let result = parking_at_exit(|| call(first.as_ptr(), second.as_ptr(), end));
        Bound::from_owned_ptr_or_err(first.py(), result).map(ForeignRef::from)
    }
}

/// Calls the caller's function with one argument.
#[inline]
pub fn call_one<'py>(
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<ForeignRef<'py>> {
    // SAFETY: it is one of the two.
    unsafe { call_with(ffi::PyObject_CallFunctionObjArgs as *const (), function, argument) }
}

/// A method of the caller's objects that takes no arguments.
pub struct Method {
    name: &'static str,
    interned: PyOnceLock<Py<PyString>>,
}

impl Method {
    pub const fn new(name: &'static str) -> Self {
        Self { name, interned: PyOnceLock::new() }
    }

    #[inline]
    pub fn call<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<ForeignRef<'py>> {
        let py = object.py();
        let name = get_or_make(&self.interned, py, || Ok(PyString::intern(py, self.name).into()))?;
        // SAFETY: it is one of the two.
        unsafe { call_with(ffi::PyObject_CallMethodObjArgs as *const (), object, name.bind(py)) }
    }
}

/// A function or class in the Python half of the package.
pub struct PyFunction {
    module: &'static str,
    name: &'static str,
    found: PyOnceLock<Py<PyAny>>,
}

impl PyFunction {
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        Self { module, name, found: PyOnceLock::new() }
    }

    fn function(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        get_or_make(&self.found, py, || Ok(py.import(self.module)?.getattr(self.name)?.unbind()))
    }

    pub fn call<'py>(
        &self,
        py: Python<'py>,
        arguments: impl IntoPyObject<'py, Target = PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let function = self.function(py)?;
        let arguments = arguments.into_pyobject(py).map_err(Into::into)?.into_bound();
        // SAFETY: this is the function's prototype, apart from admitting that it may unwind, and
        // `black_box` keeps the compiler from seeing the other. The GIL is held, and the result is
        // a new reference or null.
        unsafe {
            let call: Call = mem::transmute(black_box(ffi::PyObject_CallObject as *const ()));
            let result = parking_at_exit(|| call(function.as_ptr(), arguments.as_ptr()));
            Bound::from_owned_ptr_or_err(py, result)
        }
    }
}

/// A frozen dataclass in the Python half of the package, for results that a caller is waiting for.
/// Running its `__init__` would take tens of microseconds after a wait, when the caches are cold.
pub struct Record<const FIELDS: usize> {
    class: PyFunction,
    fields: [&'static str; FIELDS],
    names: PyOnceLock<[Py<PyString>; FIELDS]>,
}

impl<const FIELDS: usize> Record<FIELDS> {
    pub const fn new(
        module: &'static str,
        name: &'static str,
        fields: [&'static str; FIELDS],
    ) -> Self {
        Self { class: PyFunction::new(module, name), fields, names: PyOnceLock::new() }
    }

    pub fn make<'py>(
        &self,
        py: Python<'py>,
        values: [&Bound<'py, PyAny>; FIELDS],
    ) -> PyResult<Bound<'py, PyAny>> {
        let class = self.class.function(py)?.bind(py).cast::<PyType>()?;
        let intern = || Ok(self.fields.map(|it| PyString::intern(py, it).into()));
        let names = get_or_make(&self.names, py, intern)?;
        // SAFETY: the GIL is held, and the class derives from `object` alone. These calls are what
        // `object.__new__` and the dataclass's own `__init__` make.
        unsafe {
            let record = ffi::PyType_GenericAlloc(class.as_type_ptr(), 0);
            let record = Bound::from_owned_ptr_or_err(py, record)?;
            for (name, value) in names.iter().zip(values) {
                if ffi::PyObject_GenericSetAttr(record.as_ptr(), name.as_ptr(), value.as_ptr()) < 0
                {
                    return Err(PyErr::fetch(py));
                }
            }
            Ok(record)
        }
    }
}

/// A reference that may be the last to someone else's object, whose finalizer may run any code.
pub struct ForeignRef<'py>(ManuallyDrop<Bound<'py, PyAny>>);

impl<'py> From<Bound<'py, PyAny>> for ForeignRef<'py> {
    fn from(object: Bound<'py, PyAny>) -> Self {
        Self(ManuallyDrop::new(object))
    }
}

impl<'py> Deref for ForeignRef<'py> {
    type Target = Bound<'py, PyAny>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for ForeignRef<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the prototype as in `PyFunction::call`. The GIL is held, and the reference is ours.
        unsafe {
            let release: DecRef = mem::transmute(black_box(ffi::Py_DecRef as *const ()));
            parking_at_exit(|| release(self.0.as_ptr()));
        }
    }
}
