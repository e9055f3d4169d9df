//! Making tiles from raw values.
#![allow(unsafe_code)]

use bytemuck::bytes_of;

use super::kernels::{TileKernels, grid_of_warps};
use super::layout::{Layout, Shape, TILE_ROWS, Tiles, expect_memory};
use crate::module::Launch;
use crate::{DeviceSlice, Result, Stream};

impl TileKernels {
    /// Chooses each row's scale and counts the outliers, and waits. It leaves both in the scratch, which has
    /// [`Shape::scratch_len`] bytes aligned to 4, for [`TileKernels::pack`].
    ///
    /// There is no layout for a shape with no values, or with over 2²³ columns or 2³⁰ rows in all, nor for over
    /// 2³¹ outliers.
    pub fn measure(
        &self,
        raw: DeviceSlice<'_>,
        shape: Shape,
        scratch: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<Option<Layout>> {
        if !shape.is_within_limits() {
            return Ok(None);
        }
        self.expect_source(raw, shape, scratch)?;
        let (tiles, raw) = (shape.parameter(scratch.address()), raw.address());
        let arguments = [bytes_of(&tiles), bytes_of(&raw)];
        let rows = Launch::of(grid_of_warps(shape.matrices * shape.strips() * TILE_ROWS));
        let segments = Launch::of(grid_of_warps(shape.total_segments()));
        // SAFETY: these kernels read the raw values and touch only the index, and both lengths have been checked.
        unsafe {
            self.0.choose_bases.launch_bytes(stream, rows, arguments)?;
            self.0.count_outliers.launch_bytes(stream, segments, arguments)?;
        }
        stream.synchronize()?;

        let mut starts = vec![0u32; shape.total_segments() + 1];
        let counts = &mut starts[1..];
        scratch.slice(..size_of_val(counts)).read(bytemuck::cast_slice_mut(counts))?;
        let mut outliers = 0;
        for entry in counts {
            outliers += *entry as usize;
            *entry = outliers as u32;
        }
        if outliers > 1 << 31 {
            return Ok(None);
        }
        scratch.slice(..shape.starts_len()).write(bytemuck::cast_slice(&starts))?;
        Ok(Some(Layout { shape, outliers }))
    }

    /// Writes the tiles to memory of [`Layout::byte_len`] bytes, and waits. The raw values and the scratch must be as
    /// [`TileKernels::measure`] left them.
    pub fn pack(
        &self,
        raw: DeviceSlice<'_>,
        layout: Layout,
        scratch: DeviceSlice<'_>,
        memory: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.expect_source(raw, layout.shape, scratch)?;
        let (tiles, raw) = (Tiles { layout, memory }.parameter(&self.0.gpu)?, raw.address());
        stream.fill(memory.slice(layout.index().end..), 0xff)?;
        stream.copy(scratch, memory.slice(layout.index()))?;
        let segments = Launch::of(grid_of_warps(layout.shape.total_segments()));
        // SAFETY: the lengths have been checked, and a segment writes no more outliers than were counted for it.
        unsafe { self.0.pack.launch_bytes(stream, segments, [bytes_of(&tiles), bytes_of(&raw)]) }?;
        stream.synchronize()
    }

    fn expect_source(&self, raw: DeviceSlice<'_>, shape: Shape, scratch: DeviceSlice<'_>) -> Result<()> {
        expect_memory(&self.0.gpu, "the raw matrix", raw, shape.raw_len(), 2)?;
        expect_memory(&self.0.gpu, "the scratch", scratch, shape.scratch_len(), 4)
    }
}
