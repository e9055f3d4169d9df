//! Reading what a DLPack capsule says. The capsule is not consumed, so it still owns its tensor.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`, which is also how the unversioned `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

#[pyclass(frozen, get_all, module = "weightpack._native")]
pub(crate) struct Exported {
    address: u64,
    /// Its code, bits and lanes.
    dtype: (u8, u8, u16),
    shape: Vec<i64>,
    /// In elements.
    strides: Option<Vec<i64>>,
    /// Whether writing to the memory is allowed, and reaches the array.
    is_writable: bool,
}

#[pyfunction]
pub(crate) fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Exported> {
    // SAFETY: a capsule of either name points to the structure of that name until it is consumed or dropped,
    // every version starts with its number, and `shape` and any `strides` have `rank` elements.
    unsafe {
        let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == 1 => {
                let versioned = pointer.cast::<Versioned>().as_ref();
                (&versioned.tensor, versioned.flags)
            }
            Ok(_) => return Err(PyBufferError::new_err("its DLPack version is not 1")),
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        };
        let list = |start: *const i64| {
            (!start.is_null() && tensor.rank > 0)
                .then(|| std::slice::from_raw_parts(start, tensor.rank as usize).to_vec())
        };
        Ok(Exported {
            address: tensor.data as u64 + tensor.byte_offset,
            dtype: (tensor.code, tensor.bits, tensor.lanes),
            shape: list(tensor.shape).unwrap_or_default(),
            strides: list(tensor.strides),
            is_writable: flags & (READ_ONLY | IS_COPY) == 0,
        })
    }
}
