//! DLPack capsules, with and without a version.
//!
//! A capsule is read but not consumed, so its own destructor gives the tensor back.

use std::ffi::c_void;
use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{Element, Shape, axes};
use crate::error::{Result, fail};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// `kDLComplex`, the code of a type.
pub const COMPLEX: u8 = 5;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, which is also the start of the unversioned `DLManagedTensor`.
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const usize,
    pub strides: *const isize,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Only `major` is sure to be there in another major version.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager_ctx: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

pub fn shape(capsule: &Bound<'_, PyCapsule>) -> Result<Shape> {
    let name = Some(c"dltensor_versioned");
    // SAFETY: a capsule of either name points to that struct, which lives as long as it does.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(name) {
            let pointer = capsule.pointer_checked(name)?;
            let major = pointer.cast::<u32>().read();
            if major != 1 {
                return Err(fail!(InvalidArgument, "the array speaks DLPack {major}, not 1"));
            }
            let versioned = pointer.cast::<Versioned>().as_ref();
            (&versioned.tensor, versioned.flags)
        } else {
            (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0)
        }
    };
    if flags & IS_COPIED != 0 {
        return Err(fail!(InvalidArgument, "the array exported a copy instead of its own memory"));
    }
    let is_on_host = match tensor.device_type {
        CPU | CUDA_HOST => true,
        CUDA | CUDA_MANAGED => false,
        other => {
            let why = "which is neither host memory nor a CUDA GPU";
            return Err(fail!(
                InvalidArgument,
                "the array is on DLPack device type {other}, {why}"
            ));
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits % 8 != 0 {
        return Err(fail!(InvalidArgument, "the elements have {bits} bits; view them as bytes"));
    }
    let (element_bytes, rank) = (bits / 8, tensor.ndim.max(0) as usize);
    // SAFETY: the shape has `ndim` entries, and so have the strides unless they are null.
    let (lengths, strides) = unsafe {
        let is_strided = rank > 0 && !tensor.strides.is_null();
        let lengths = if rank > 0 { slice::from_raw_parts(tensor.shape, rank) } else { &[] };
        (lengths, is_strided.then(|| slice::from_raw_parts(tensor.strides, rank)))
    };
    let in_bytes = |stride: &isize| stride.saturating_mul(element_bytes as isize);
    let strides: Option<Vec<isize>> = strides.map(|it| it.iter().map(in_bytes).collect());
    Ok(Shape {
        address: (tensor.data as u64).wrapping_add(tensor.byte_offset),
        element: match (tensor.code, tensor.lanes) {
            (0, 1) => Element::Signed,
            (1, 1) => Element::Unsigned,
            _ => Element::Other,
        },
        element_bytes,
        axes: axes(lengths, strides.as_deref(), element_bytes),
        is_read_only: flags & READ_ONLY != 0,
        is_on_host,
    })
}
