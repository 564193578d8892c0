//! Running Python code from Rust without crashing at exit.
//!
//! Before 3.14, a daemon thread that wants the GIL after finalization has begun is ended with
//! `pthread_exit`, and unwinding that through Rust frames aborts the process. Any Python code may
//! let go of the GIL, so calls and finalizers go through here, where such a thread parks instead.

use std::hint::black_box;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple, PyType};
use pyo3::{BoundObject, IntoPyObject};

type Call = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
type DecRef = unsafe extern "C-unwind" fn(*mut PyObject);

fn parking_at_exit<R>(run: impl FnOnce() -> R) -> R {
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

    /// `PyOnceLock::get_or_init` releases the GIL while it holds its lock, so a child that is forked
    /// meanwhile would wait for ever. Here, threads that race each look the function up.
    fn function(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        loop {
            if let Some(function) = self.found.get(py) {
                return Ok(function);
            }
            _ = self.found.set(py, py.import(self.module)?.getattr(self.name)?.unbind());
        }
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
        let names = loop {
            match self.names.get(py) {
                Some(names) => break names,
                None => {
                    _ = self.names.set(py, self.fields.map(|it| PyString::intern(py, it).into()))
                }
            }
        };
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
    fn drop(&mut self) {
        // SAFETY: the prototype as in `PyFunction::call`. The GIL is held, and the reference is ours.
        unsafe {
            let release: DecRef = mem::transmute(black_box(ffi::Py_DecRef as *const ()));
            parking_at_exit(|| release(self.0.as_ptr()));
        }
    }
}
