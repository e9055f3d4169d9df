//! The sizes and places of the parts of a tiled matrix. `kernels/tile_layout.cuh` has the bits.

use std::ops::Range;

use crate::{DeviceSlice, Gpu, Result};

// These mirror the kernels' source.
pub(super) const TILE_ROWS: usize = 16;
pub(super) const TILE_COLUMNS: usize = 64;
pub(super) const TILE_BYTES: usize = 1536;
pub(super) const PANEL_STRIPS: usize = 4;
const SEGMENT_TILES: usize = 8;
const OUTLIER_BYTES: usize = 8;
/// A warp reads 32 outliers at once, so the list ends with that many that belong to no tile.
const END_MARKS: usize = 32;

const MAX_COLUMNS: usize = 1 << 23;
const MAX_PADDED_ROWS: usize = 1 << 30;
const MAX_TILES: usize = 1 << 31;

/// The shape of one bf16 matrix or of a stack of them, such as experts. Raw values lie row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The number of matrices.
    pub matrices: usize,
    /// The rows of each: the outputs of a linear layer.
    pub rows: usize,
    /// The columns of each: the inputs of a linear layer.
    pub columns: usize,
}

/// A shape with the number of its outliers, which together fix the size of its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(super) shape: Shape,
    pub(super) outliers: usize,
}

/// A tiled matrix. Its bytes hold no addresses, so they may be copied to other memory that the GPU can read.
#[derive(Clone, Copy, Debug)]
pub struct Tiles<'a> {
    /// What [`measure`](super::TileKernels::measure) found.
    pub layout: Layout,
    /// What [`pack`](super::TileKernels::pack) wrote, aligned to 16 bytes. A product may read it while earlier
    /// kernels still run, so whatever writes it must have ended before one is queued.
    pub memory: DeviceSlice<'a>,
}

/// `Tiles` in the kernels' source.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct TileParameter {
    pub(super) codes: u64,
    bases: u64,
    starts: u64,
    outliers: u64,
    matrices: u32,
    rows: u32,
    columns: u32,
    strips: u32,
    width: u32,
    segments: u32,
}

impl Shape {
    /// The bytes of the raw values.
    pub fn raw_len(self) -> usize {
        2 * self.matrices * self.rows * self.columns
    }

    /// The bytes of scratch for measuring and packing it. They hold the index: each segment's first outlier, and each
    /// row's base.
    pub fn scratch_len(self) -> usize {
        self.starts_len() + self.matrices * self.strips() * TILE_ROWS
    }

    /// The bytes that its tiles would take with no outliers.
    pub fn least_len(self) -> usize {
        Layout { shape: self, outliers: 0 }.byte_len()
    }

    /// Whether it has values, and few enough for the kernels' 32-bit counts.
    pub(super) fn is_within_limits(self) -> bool {
        (1..=MAX_COLUMNS).contains(&self.columns)
            && (1..=MAX_PADDED_ROWS).contains(&self.rows)
            && (1..=MAX_PADDED_ROWS / (self.strips() * TILE_ROWS)).contains(&self.matrices)
            && self.matrices * self.strips() * self.width() <= MAX_TILES
    }

    /// The strips of one matrix, in whole panels.
    pub(super) fn strips(self) -> usize {
        self.rows.div_ceil(TILE_ROWS).next_multiple_of(PANEL_STRIPS)
    }

    /// The tiles of one strip.
    pub(super) fn width(self) -> usize {
        self.columns.div_ceil(TILE_COLUMNS)
    }

    /// The segments of one strip.
    pub(super) fn segments(self) -> usize {
        self.width().div_ceil(SEGMENT_TILES)
    }

    pub(super) fn total_segments(self) -> usize {
        self.matrices * self.strips() * self.segments()
    }

    pub(super) fn starts_len(self) -> usize {
        size_of::<u32>() * (self.total_segments() + 1)
    }

    pub(super) fn codes_len(self) -> usize {
        self.matrices * self.strips() * self.width() * TILE_BYTES
    }

    /// The kernels' view of an index at this address, with no codes or outliers yet.
    pub(super) fn parameter(self, index: u64) -> TileParameter {
        TileParameter {
            codes: 0,
            bases: index + self.starts_len() as u64,
            starts: index,
            outliers: 0,
            matrices: self.matrices as u32,
            rows: self.rows as u32,
            columns: self.columns as u32,
            strips: self.strips() as u32,
            width: self.width() as u32,
            segments: self.segments() as u32,
        }
    }
}

impl Layout {
    /// The shape of the matrix.
    pub fn shape(self) -> Shape {
        self.shape
    }

    /// The bytes of its tiles, with their outliers and index. It is a multiple of 16.
    pub fn byte_len(self) -> usize {
        self.outlier_list().end.next_multiple_of(16)
    }

    /// Whether tiles suit the matrix: at most one weight in 128 is an outlier, and with the padding they take at
    /// most 85% of the raw bytes. Any other is still exact, but slower or larger.
    pub fn is_compact(&self) -> bool {
        let raw_len = self.shape.raw_len();
        self.outliers <= raw_len / 2 / 128 && self.byte_len() * 100 <= raw_len * 85
    }

    pub(super) fn index(self) -> Range<usize> {
        let start = self.shape.codes_len();
        start..start + self.shape.scratch_len()
    }

    /// It comes last, so that a launch depends on the shape alone. A CUDA graph then stays right if other weights
    /// are packed into the same memory.
    pub(super) fn outlier_list(self) -> Range<usize> {
        let start = self.index().end.next_multiple_of(OUTLIER_BYTES);
        start..start + OUTLIER_BYTES * (self.outliers + END_MARKS)
    }
}

impl Tiles<'_> {
    pub(super) fn parameter(self, gpu: &Gpu) -> Result<TileParameter> {
        expect_memory(gpu, "the tiles' memory", self.memory, self.layout.byte_len(), 16)?;
        let codes = self.memory.address();
        let index = self.layout.shape.parameter(codes + self.layout.index().start as u64);
        Ok(TileParameter { codes, outliers: codes + self.layout.outlier_list().start as u64, ..index })
    }
}

/// Fails if the memory is another GPU's, and panics if it has the wrong length or alignment.
pub(super) fn expect_memory(
    gpu: &Gpu,
    what: &str,
    memory: DeviceSlice<'_>,
    len: usize,
    alignment: u64,
) -> Result<()> {
    assert_eq!(memory.len(), len, "{what} has the wrong length");
    assert!(
        len == 0 || memory.address().is_multiple_of(alignment),
        "{what} is not aligned to {alignment} bytes"
    );
    gpu.expect_same(memory.gpu)
}
