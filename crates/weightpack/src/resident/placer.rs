//! Putting compressed tensors where a GPU can read them, in either layout.

use std::sync::Arc;

use once_cell::sync::OnceCell;
use weightpack_cuda::bundle::{self, Bundle, Bundler};
use weightpack_cuda::tiles::{self, Shape, TileKernels};
use weightpack_cuda::{self as cuda, DeviceBuffer, DeviceSlice, Gpu, Home, Stream};

use super::packed::Packed;
use super::tensor::{Bytes, ResidentTensor, TiledBytes, bad_argument, check_values};
use crate::{Dtype, Result};

/// What each tensor's tiles are aligned to in the memory that they share.
const TILES_ALIGNMENT: usize = 256;

/// Supplies GPU memory of a given length that no queued work uses, as [`Gpu::allocate`] does. A framework's own
/// allocator can do it through [`Gpu::adopt_memory`].
pub type Allocate<'a> = &'a mut dyn FnMut(usize) -> std::result::Result<DeviceBuffer, cuda::Error>;

/// Makes resident tensors for one GPU. Threads may share it.
#[derive(Debug)]
pub struct Placer {
    gpu: Gpu,
    bundler: Bundler,
    /// Loaded for the first tensor that is tiled.
    tile_kernels: OnceCell<TileKernels>,
}

/// Tensors in [rANS](super::Layout::Rans) that share their memory, and that one launch can decode together.
#[derive(Debug)]
pub struct ResidentGroup {
    bundle: Arc<Bundle>,
    tensors: Vec<ResidentTensor>,
}

impl Placer {
    /// Loads the decode kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), bundler: Bundler::new(gpu)?, tile_kernels: OnceCell::new() })
    }

    /// The bytes that [`place`](Self::place) would take for these tensors.
    pub fn rans_len(tensors: &[&Packed]) -> Result<usize> {
        Ok(Bundle::measure(&Packed::for_bundle(tensors)?))
    }

    /// The fewest bytes that a bf16 tensor of this shape takes in tiles, if the shape has two or three axes.
    pub fn least_tiled_len(shape: &[u64]) -> Option<usize> {
        Some(tile_shape(shape)?.least_len())
    }

    /// Copies tensors to their home as they are, in rANS.
    pub fn place(&self, tensors: &[&Packed], home: Home, allocate: Allocate<'_>) -> Result<ResidentGroup> {
        let bundle = Arc::new(self.bundler.bundle(&Packed::for_bundle(tensors)?, home, allocate)?);
        let tensors = tensors.iter().enumerate().map(|(member, tensor)| ResidentTensor {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            home,
            bytes: Bytes::Rans { bundle: bundle.clone(), member },
        });
        Ok(ResidentGroup { tensors: tensors.collect(), bundle })
    }

    /// Makes tiles of a bf16 matrix or stack of matrices, after the work queued on `stream`, and waits. They get an
    /// allocation of their own. It is `None` if the tensor has too many outliers, or a shape that wastes room.
    pub fn tile(
        &self,
        raw: DeviceSlice<'_>,
        shape: &[u64],
        stream: &Stream,
    ) -> Result<Option<ResidentTensor>> {
        let Some(matrices) = tile_shape(shape) else {
            return Err(bad_argument(format_args!(
                "a tensor of shape {shape:?} is no matrix or stack of them"
            )));
        };
        check_values("the tensor", raw, matrices.raw_len() / 2, 2)?;
        let kernels = self.tile_kernels()?;
        let scratch = self.gpu.allocate(matrices.scratch_len())?;
        let measured = kernels.measure(raw, matrices, scratch.slice(..), stream)?;
        let Some(layout) = measured.filter(tiles::Layout::is_compact) else { return Ok(None) };
        let memory = self.gpu.allocate(layout.byte_len())?;
        kernels.pack(raw, layout, scratch.slice(..), memory.slice(..), stream)?;
        let bytes = Bytes::Tiles(TiledBytes { kernels, layout, memory: Arc::new(memory), start: 0 });
        Ok(Some(ResidentTensor { dtype: Dtype::Bf16, shape: shape.to_vec(), home: Home::Gpu, bytes }))
    }

    /// Copies tensors that [`tile`](Self::tile) made into one piece of memory in their home, and waits. An allocation
    /// for each would waste up to 2 MiB.
    pub fn join_tiles(
        &self,
        tensors: &[&ResidentTensor],
        home: Home,
        allocate: Allocate<'_>,
    ) -> Result<Vec<ResidentTensor>> {
        let mut places = Vec::new();
        let mut len = 0usize;
        for tensor in tensors {
            let start = len.next_multiple_of(TILES_ALIGNMENT);
            let tiled = tensor.tiled()?;
            len = start + tiled.layout.byte_len();
            places.push((tiled, start..len));
        }
        let memory = if home == Home::Gpu {
            let memory = allocate(len)?;
            let stream = self.gpu.default_stream();
            for (tiled, place) in &places {
                stream.copy(tiled.tiles().memory, memory.slice(place.clone()))?;
            }
            stream.synchronize()?;
            memory
        } else {
            let mut pinned = self.gpu.allocate_pinned(len)?;
            for (tiled, place) in &places {
                pinned.receive(place.start, tiled.tiles().memory)?;
            }
            pinned.into_mapped()?
        };
        let memory = Arc::new(memory);
        let moved = tensors.iter().zip(places).map(|(&tensor, (tiled, place))| {
            let bytes =
                Bytes::Tiles(TiledBytes { memory: memory.clone(), start: place.start, ..tiled.clone() });
            ResidentTensor { home, bytes, ..tensor.clone() }
        });
        Ok(moved.collect())
    }

    fn tile_kernels(&self) -> Result<TileKernels> {
        Ok(self.tile_kernels.get_or_try_init(|| TileKernels::new(&self.gpu))?.clone())
    }
}

fn tile_shape(shape: &[u64]) -> Option<Shape> {
    Dtype::Bf16.byte_len(shape).filter(|&len| len > 0)?;
    match *shape {
        [rows, columns] => Some(Shape { matrices: 1, rows: rows as usize, columns: columns as usize }),
        [matrices, rows, columns] => {
            Some(Shape { matrices: matrices as usize, rows: rows as usize, columns: columns as usize })
        }
        _ => None,
    }
}

impl ResidentGroup {
    /// The tensors, in the order given.
    pub fn tensors(&self) -> &[ResidentTensor] {
        &self.tensors
    }

    /// Where each tensor starts in a [`Prefetcher`]'s buffer: at a multiple of 512.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        self.bundle.places().map(|place| place.start)
    }

    /// The bytes that the group takes in its home.
    pub fn stored_len(&self) -> usize {
        self.bundle.stored_len()
    }
}

/// Two buffers that take turns: while one group is in use, the one that followed it last time is decoded on another
/// stream. It allocates nothing after it is made, and never makes the host wait.
#[derive(Debug)]
pub struct Prefetcher(bundle::Prefetcher);

impl Prefetcher {
    /// Each buffer is the start of what one call of `allocate` gives.
    pub fn new(groups: &[&ResidentGroup], allocate: Allocate<'_>) -> Result<Self> {
        let bundles = groups.iter().map(|group| group.bundle.clone()).collect();
        Ok(Self(bundle::Prefetcher::new(bundles, allocate)?))
    }

    /// Returns the number of the buffer that holds a group, for work queued on `stream` from now until the next call.
    /// A stream other than the last call's must first wait for that one.
    ///
    /// # Panics
    ///
    /// If there is no such group.
    pub fn acquire(&mut self, group: usize, stream: &Stream) -> Result<usize> {
        Ok(self.0.acquire(group, stream)?)
    }

    /// The buffer of this number, 0 or 1.
    pub fn buffer(&self, number: usize) -> DeviceSlice<'_> {
        self.0.buffer(number)
    }
}
