//! Where an array's elements lie, whichever protocol described them.

mod buffer;
mod dlpack;
pub mod scan;

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyMemoryView};

use crate::error::{Result, fail};
use crate::interpreter::{ForeignRef, PyFunction};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Signed,
    Unsigned,
    /// Also integers of the other byte order.
    Other,
}

pub struct Shape {
    /// Of the element whose indices are all 0.
    pub address: u64,
    pub element: Element,
    pub element_bytes: usize,
    /// Each dimension's length, and its stride in bytes.
    pub axes: Vec<(usize, isize)>,
    pub is_read_only: bool,
    pub is_on_host: bool,
}

pub struct Array<'py> {
    pub shape: Shape,
    /// The memory stays where it is for as long as this lives.
    pub owner: ForeignRef<'py>,
}

/// Without strides, the last dimension varies fastest and there are no gaps.
fn axes(lengths: &[usize], strides: Option<&[isize]>, element_bytes: usize) -> Vec<(usize, isize)> {
    let (mut axes, mut packed) = (vec![(0, 0); lengths.len()], element_bytes as isize);
    for (axis, &length) in lengths.iter().enumerate().rev() {
        axes[axis] = (length, strides.and_then(|it| it.get(axis).copied()).unwrap_or(packed));
        packed = packed.saturating_mul(length as isize);
    }
    axes
}

/// The size, if each axis steps over exactly the ones before it.
fn packed_bytes<'a>(
    axes: impl Iterator<Item = &'a (usize, isize)>,
    element_bytes: usize,
) -> Option<usize> {
    axes.filter(|(length, _)| *length != 1).try_fold(element_bytes, |bytes, &(length, stride)| {
        bytes.checked_mul(length).filter(|_| usize::try_from(stride) == Ok(bytes))
    })
}

impl Shape {
    pub fn is_empty(&self) -> bool {
        self.element_bytes == 0 || self.axes.iter().any(|(length, _)| *length == 0)
    }

    /// The size of an array that fills one range of memory, with its dimensions in any order.
    pub fn dense_bytes(&self) -> Result<usize> {
        if self.is_empty() {
            return Err(fail!(InvalidArgument, "cannot register an empty array"));
        }
        let mut axes = self.axes.clone();
        axes.sort_by_key(|(_, stride)| *stride);
        packed_bytes(axes.iter(), self.element_bytes).ok_or_else(|| {
            let (lengths, strides): (Vec<usize>, Vec<isize>) = self.axes.iter().copied().unzip();
            fail!(
                InvalidArgument,
                "the array is not contiguous: it has shape {lengths:?} and byte strides \
                 {strides:?}. Register the array that it is a view of, and give the strides in \
                 the layout"
            )
        })
    }
}

impl<'py> Array<'py> {
    pub fn new(object: &Bound<'py, PyAny>) -> Result<Self> {
        static EXPORT: PyFunction = PyFunction::new("fanrail._convert", "export");
        Self::from_export(EXPORT.call(object.py(), (object,))?.into())
    }

    /// For registering: even a resize of the array then leaves its host memory allocated.
    pub fn kept(object: &Bound<'py, PyAny>) -> Result<Self> {
        static EXPORT: PyFunction = PyFunction::new("fanrail._convert", "export_kept");
        Self::from_export(EXPORT.call(object.py(), (object,))?.into())
    }

    /// Refuses raw bytes. `name` says in that error which argument it is.
    pub fn of_integers(object: &Bound<'py, PyAny>, name: &str) -> Result<Self> {
        static EXPORT: PyFunction = PyFunction::new("fanrail._convert", "export_integers");
        Self::from_export(EXPORT.call(object.py(), (object, name))?.into())
    }

    fn from_export(owner: ForeignRef<'py>) -> Result<Self> {
        let description = owner.get_item(0)?;
        let shape = if let Ok(view) = description.cast::<PyMemoryView>() {
            buffer::shape(view)?
        } else if let Ok(capsule) = description.cast::<PyCapsule>() {
            dlpack::shape(capsule)?
        } else {
            type Interface = (u64, usize, Vec<usize>, Option<Vec<isize>>, bool, bool);
            let (address, element_bytes, lengths, strides, is_read_only, is_on_host): Interface =
                description.extract()?;
            let axes = axes(&lengths, strides.as_deref(), element_bytes);
            Shape {
                address,
                element: Element::Other,
                element_bytes,
                axes,
                is_read_only,
                is_on_host,
            }
        };
        Ok(Self { shape, owner })
    }

    /// The contents, for copying at once. Python code can change them meanwhile, as it can under
    /// any C function that takes a buffer.
    pub fn bytes(&self) -> Result<&[u8]> {
        let shape = &self.shape;
        if shape.is_empty() {
            return Ok(&[]);
        }
        let len = packed_bytes(shape.axes.iter().rev(), shape.element_bytes);
        let len = len.filter(|_| shape.is_on_host).ok_or_else(|| {
            fail!(InvalidArgument, "the bytes must be in host memory, and C-contiguous")
        })?;
        // SAFETY: the exporter vouches for this range of host memory while `owner` lives.
        Ok(unsafe { std::slice::from_raw_parts(shape.address as *const u8, len) })
    }
}
