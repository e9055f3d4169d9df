//! Turning tiles back into raw values, whole or in part.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::bytes_of;

use super::kernels::{TileKernels, grid_of_warps};
use super::layout::{TILE_ROWS, Tiles, expect_memory};
use crate::module::Launch;
use crate::{DeviceSlice, Result, Stream};

/// What a lookup does with an index that is out of range. Only the GPU sees the indices, so no call can return an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Bounds {
    /// It gives a row of NaNs, or leaves a matrix's place unwritten.
    Lenient,
    /// An assertion fails on the GPU, and with it all later work in the process, as in PyTorch.
    Checked,
    /// The same, but a negative index counts from the end.
    CheckedFromEitherEnd,
}

/// Which matrices of a stack are unpacked.
enum Matrices<'a> {
    All,
    Routed { ends: DeviceSlice<'a> },
    Picked { indices: DeviceSlice<'a>, bounds: Bounds },
}

impl TileKernels {
    /// Queues the unpacking of all the values.
    pub fn unpack(&self, tiles: Tiles<'_>, out: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        self.unpack_rows(tiles, 0..tiles.layout.shape.rows, out, stream)
    }

    /// Queues the unpacking of these rows of each matrix. The first must be a multiple of 16.
    pub fn unpack_rows(
        &self,
        tiles: Tiles<'_>,
        rows: Range<usize>,
        out: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let is_inside = rows.start <= rows.end && rows.end <= tiles.layout.shape.rows;
        assert!(is_inside && rows.start.is_multiple_of(TILE_ROWS), "rows {rows:?} cannot be unpacked");
        self.unpack_part(tiles, Matrices::All, rows, out, stream)
    }

    /// As [`TileKernels::unpack`], but a matrix that has no tokens is neither read nor written. `ends` has an `i32`
    /// for each matrix: the number of tokens for it and all before it.
    pub fn unpack_routed(
        &self,
        tiles: Tiles<'_>,
        ends: DeviceSlice<'_>,
        out: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.unpack_part(tiles, Matrices::Routed { ends }, 0..tiles.layout.shape.rows, out, stream)
    }

    /// Queues the unpacking of a matrix for each `i64` index.
    pub fn gather_matrices(
        &self,
        tiles: Tiles<'_>,
        indices: DeviceSlice<'_>,
        bounds: Bounds,
        out: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.unpack_part(tiles, Matrices::Picked { indices, bounds }, 0..tiles.layout.shape.rows, out, stream)
    }

    /// Queues the unpacking of a row for each `i64` index, as for an embedding. Rows are numbered through all the
    /// matrices.
    pub fn gather(
        &self,
        tiles: Tiles<'_>,
        indices: DeviceSlice<'_>,
        bounds: Bounds,
        out: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let shape = tiles.layout.shape;
        let count = self.count_indices(indices)?;
        expect_memory(&self.0.gpu, "the output", out, 2 * count * shape.columns, 2)?;
        let launch = Launch::of(grid_of_warps(count * shape.segments()));
        let tiles = tiles.parameter(&self.0.gpu)?;
        let [indices, count, out] = [indices.address(), count as u64, out.address()];
        let bounds = bounds as u32;
        let arguments =
            [bytes_of(&tiles), bytes_of(&indices), bytes_of(&count), bytes_of(&out), bytes_of(&bounds)];
        // SAFETY: the lengths have been checked, and the kernel checks each index.
        unsafe { self.0.gather.launch_bytes(stream, launch, arguments) }
    }

    fn unpack_part(
        &self,
        tiles: Tiles<'_>,
        matrices: Matrices<'_>,
        rows: Range<usize>,
        out: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let shape = tiles.layout.shape;
        let (mut count, mut ends, mut picks, mut bounds) = (shape.matrices, 0, 0, Bounds::Lenient as u32);
        match matrices {
            Matrices::All => {}
            Matrices::Routed { ends: list } => {
                expect_memory(&self.0.gpu, "the list of ends", list, 4 * shape.matrices, 4)?;
                ends = list.address();
            }
            Matrices::Picked { indices, bounds: wanted } => {
                count = self.count_indices(indices)?;
                picks = indices.address();
                bounds = wanted as u32;
            }
        }
        expect_memory(&self.0.gpu, "the output", out, 2 * count * rows.len() * shape.columns, 2)?;
        let launch = Launch::of(grid_of_warps(count * rows.len().div_ceil(TILE_ROWS) * shape.segments()));
        let tiles = tiles.parameter(&self.0.gpu)?;
        let [out, count] = [out.address(), count as u64];
        let [first_row, end_row] = [rows.start as u32, rows.end as u32];
        let arguments = [
            bytes_of(&tiles),
            bytes_of(&out),
            bytes_of(&first_row),
            bytes_of(&end_row),
            bytes_of(&ends),
            bytes_of(&picks),
            bytes_of(&count),
            bytes_of(&bounds),
        ];
        // SAFETY: the lengths and the rows have been checked, and the kernel checks each index.
        unsafe { self.0.unpack.launch_bytes(stream, launch, arguments) }
    }

    fn count_indices(&self, indices: DeviceSlice<'_>) -> Result<usize> {
        let count = indices.len() / size_of::<i64>();
        expect_memory(&self.0.gpu, "the list of indices", indices, count * size_of::<i64>(), 8)?;
        Ok(count)
    }
}
