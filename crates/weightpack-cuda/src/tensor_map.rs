//! Describing a matrix to Hopper's copy engine.
#![allow(unsafe_code)]

use std::ffi::c_int;

use crate::{Gpu, Result};

const BF16: c_int = 9;
const NOT_INTERLEAVED: c_int = 0;
const SWIZZLE_128_BYTES: c_int = 3;
const L2_PROMOTION_128_BYTES: c_int = 2;
const FILL_WITH_ZEROS: c_int = 0;
/// A row of a box is as long as the swizzle.
const BOX_COLUMNS: u32 = 64;

/// bf16 values in device memory, row by row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub(crate) address: u64,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The values from the start of one row to that of the next.
    pub(crate) stride: usize,
}

/// A `CUtensorMap`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(128))]
pub(crate) struct TensorMap([u64; 16]);

impl Matrix {
    /// Whether each row starts at a multiple of 16 bytes, as the copy engine requires.
    pub(crate) fn is_aligned(self) -> bool {
        self.address.is_multiple_of(16) && self.stride.is_multiple_of(8)
    }
}

impl TensorMap {
    /// For copying boxes of 64 columns and this many rows, which are swizzled in shared memory.
    pub(crate) fn new(gpu: &Gpu, matrix: Matrix, box_rows: usize) -> Result<Self> {
        let mut map = Self([0; 16]);
        let extents = [matrix.columns as u64, matrix.rows as u64];
        let strides = [2 * matrix.stride as u64];
        let box_extents = [BOX_COLUMNS, box_rows as u32];
        let steps = [1, 1];
        // SAFETY: each array has the length that a rank of two implies. The driver does not touch the matrix.
        gpu.with(|driver| unsafe {
            driver.cuTensorMapEncodeTiled(
                map.0.as_mut_ptr().cast(),
                BF16,
                2,
                matrix.address,
                extents.as_ptr(),
                strides.as_ptr(),
                box_extents.as_ptr(),
                steps.as_ptr(),
                NOT_INTERLEAVED,
                SWIZZLE_128_BYTES,
                L2_PROMOTION_128_BYTES,
                FILL_WITH_ZEROS,
            )
        })?;
        Ok(map)
    }
}
