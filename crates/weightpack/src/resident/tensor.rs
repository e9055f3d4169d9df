//! One compressed tensor that a GPU can read.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use weightpack_cuda::bundle::Bundle;
use weightpack_cuda::tiles::{self, Bounds, Product, TileKernels, Tiles};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Home, Stream};

use super::packed::{Packed, check_target};
use crate::{Dtype, Error, ErrorKind, Result};

/// How a resident tensor's bytes are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// The tensor codec, as in files. It is the smaller, suits any dtype, and decodes only whole.
    Rans,
    /// Twelve bits for each bf16 weight. Products read it directly, and any part decodes by itself.
    Tiles,
}

/// A tensor that stays compressed, on a GPU or in pinned memory. It never changes, and clones share its bytes.
///
/// The methods that take a stream only queue work. They allocate nothing and never wait, so a CUDA graph can capture
/// them. All but [`decode`](Self::decode) need [`Layout::Tiles`].
#[derive(Clone, Debug)]
pub struct ResidentTensor {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<u64>,
    pub(super) home: Home,
    pub(super) bytes: Bytes,
}

#[derive(Clone, Debug)]
pub(super) enum Bytes {
    Rans { bundle: Arc<Bundle>, member: usize },
    Tiles(TiledBytes),
}

#[derive(Clone, Debug)]
pub(super) struct TiledBytes {
    pub(super) kernels: TileKernels,
    pub(super) layout: tiles::Layout,
    /// Memory that other tensors may share, and where this one starts in it.
    pub(super) memory: Arc<DeviceBuffer>,
    pub(super) start: usize,
}

impl TiledBytes {
    pub(super) fn tiles(&self) -> Tiles<'_> {
        Tiles {
            layout: self.layout,
            memory: self.memory.slice(self.start..self.start + self.layout.byte_len()),
        }
    }
}

pub(super) fn bad_argument(cause: impl Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause)
}

impl ResidentTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its extent along each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// How its bytes are arranged.
    pub fn layout(&self) -> Layout {
        match self.bytes {
            Bytes::Rans { .. } => Layout::Rans,
            Bytes::Tiles(_) => Layout::Tiles,
        }
    }

    /// Where its bytes are.
    pub fn home(&self) -> Home {
        self.home
    }

    /// Its size once decoded.
    pub fn byte_len(&self) -> usize {
        self.dtype.byte_len(&self.shape).expect("the shape was checked") as usize
    }

    /// The bytes that its tiles take, if it is in tiles.
    pub fn tiled_len(&self) -> Option<usize> {
        Some(self.tiled().ok()?.layout.byte_len())
    }

    /// Copies it to ordinary memory as it is. It must be in [`Layout::Rans`].
    pub fn to_packed(&self) -> Result<Packed> {
        let Bytes::Rans { bundle, member } = &self.bytes else {
            return Err(bad_argument("it is in tiles, which only a GPU reads"));
        };
        Packed::from_runs(Dtype::U8, bundle.fetch(*member)?).with_shape(self.dtype, &self.shape)
    }

    pub(super) fn tiled(&self) -> Result<&TiledBytes> {
        match &self.bytes {
            Bytes::Tiles(tiled) => Ok(tiled),
            Bytes::Rans { .. } => Err(bad_argument("it is not in tiles, and so can only be decoded whole")),
        }
    }

    /// Decodes it into memory of its size. For tiles that must be aligned to 2 bytes, and for a lossy tensor to 4.
    pub fn decode(&self, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        check_target(self.byte_len(), to.len())?;
        match &self.bytes {
            Bytes::Rans { bundle, member } => {
                check_alignment("its target", to, bundle.alignment(*member))?;
                Ok(bundle.decode(*member, to, stream)?)
            }
            Bytes::Tiles(tiled) => {
                check_alignment("its target", to, 2)?;
                Ok(tiled.kernels.unpack(tiled.tiles(), to, stream)?)
            }
        }
    }

    /// Decodes a range of a matrix's rows, which starts at a multiple of 16.
    pub fn decode_rows(&self, rows: Range<usize>, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        let tiled = self.tiled()?;
        let shape = self.matrix_shape()?;
        if !rows.start.is_multiple_of(16) || rows.start > rows.end || rows.end > shape.rows {
            let cause =
                format!("rows {rows:?} of {} are out of range, or start at no multiple of 16", shape.rows);
            return Err(bad_argument(cause));
        }
        check_values("its target", to, rows.len() * shape.columns, 2)?;
        Ok(tiled.kernels.unpack_rows(tiled.tiles(), rows, to, stream)?)
    }

    /// Decodes the matrices of a stack that have tokens, each to its own place in memory of the stack's size. `ends`
    /// has an `i32` for each matrix: the number of tokens that it and those before it have.
    pub fn decode_routed(&self, ends: DeviceSlice<'_>, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        let tiled = self.tiled()?;
        check_values("the list of ends", ends, tiled.layout.shape().matrices, 4)?;
        check_values("its target", to, self.byte_len() / 2, 2)?;
        Ok(tiled.kernels.unpack_routed(tiled.tiles(), ends, to, stream)?)
    }

    /// Decodes the items along the first axis that `i64` indices name: rows of a matrix, or matrices of a stack.
    pub fn gather(
        &self,
        indices: DeviceSlice<'_>,
        bounds: Bounds,
        to: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let tiled = self.tiled()?;
        let count = indices.len() / 8;
        check_values("the list of indices", indices, count, 8)?;
        check_values("its target", to, count * self.shape[1..].iter().product::<u64>() as usize, 2)?;
        if self.shape.len() == 2 {
            Ok(tiled.kernels.gather(tiled.tiles(), indices, bounds, to, stream)?)
        } else {
            Ok(tiled.kernels.gather_matrices(tiled.tiles(), indices, bounds, to, stream)?)
        }
    }

    /// The bytes of scratch memory that a product with this input needs. It is zero if each token is aligned to 16
    /// bytes, as is usual.
    pub fn scratch_len(&self, input: DeviceSlice<'_>) -> Result<usize> {
        Ok(self.tiled()?.layout.scratch_len(input))
    }

    /// Whether to decode it and multiply with another library. That is the faster for many tokens, and the only way
    /// for a tensor that is not in tiles or a GPU before compute capability 8.0.
    pub fn prefers_decoding(&self, tokens: usize) -> bool {
        let Bytes::Tiles(tiled) = &self.bytes else { return true };
        tiled.kernels.prefers_unpacking(tokens / tiled.layout.shape().matrices)
    }

    /// Computes `out = input · matrixᵀ + bias`, all in bf16. Sums are in `f32`, in an order that is always the same.
    pub fn multiply(&self, product: Product<'_>, stream: &Stream) -> Result<()> {
        let tiled = self.check_product(&product)?;
        self.matrix_shape()?;
        Ok(tiled.kernels.multiply(tiled.tiles(), product, stream)?)
    }

    /// As [`multiply`](Self::multiply) for a stack, with tokens that are sorted by matrix. `ends` is as for
    /// [`decode_routed`](Self::decode_routed).
    pub fn multiply_grouped(
        &self,
        ends: DeviceSlice<'_>,
        product: Product<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let tiled = self.check_product(&product)?;
        check_values("the list of ends", ends, tiled.layout.shape().matrices, 4)?;
        Ok(tiled.kernels.multiply_grouped(tiled.tiles(), ends, product, stream)?)
    }

    /// As [`multiply`](Self::multiply) for a stack, where `picks` has each token's matrix as an `i64`.
    pub fn multiply_picked(
        &self,
        picks: DeviceSlice<'_>,
        product: Product<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let tiled = self.check_product(&product)?;
        check_values(
            "the list of picks",
            picks,
            product.input.len() / (2 * tiled.layout.shape().columns),
            8,
        )?;
        Ok(tiled.kernels.multiply_picked(tiled.tiles(), picks, product, stream)?)
    }

    fn matrix_shape(&self) -> Result<tiles::Shape> {
        let shape = self.tiled()?.layout.shape();
        if shape.matrices > 1 {
            return Err(bad_argument(format_args!(
                "it is a stack of {} matrices, and not one",
                shape.matrices
            )));
        }
        Ok(shape)
    }

    fn check_product(&self, product: &Product<'_>) -> Result<&TiledBytes> {
        let tiled = self.tiled()?;
        if !tiled.kernels.can_multiply() {
            return Err(bad_argument(
                "a product with tiles needs compute capability 8.0; decode the tensor first",
            ));
        }
        let shape = tiled.layout.shape();
        let tokens = product.input.len() / (2 * shape.columns);
        check_values("the input", product.input, tokens * shape.columns, 2)?;
        check_values("the output", product.out, tokens * shape.rows, 2)?;
        if let Some(bias) = product.bias {
            check_values("the bias", bias, shape.matrices * shape.rows, 2)?;
        }
        let needed = tiled.layout.scratch_len(product.input);
        if product.scratch.len() < needed {
            let cause = format!("the scratch memory has {} bytes, and needs {needed}", product.scratch.len());
            return Err(bad_argument(cause));
        }
        if needed > 0 {
            check_alignment("the scratch memory", product.scratch, 16)?;
        }
        Ok(tiled)
    }
}

/// Fails unless the memory holds exactly `count` aligned values of `width` bytes.
pub(super) fn check_values(what: &str, memory: DeviceSlice<'_>, count: usize, width: usize) -> Result<()> {
    if memory.len() != count * width {
        return Err(bad_argument(format_args!(
            "{what} has {} bytes, and needs {}",
            memory.len(),
            count * width
        )));
    }
    check_alignment(what, memory, width as u64)
}

fn check_alignment(what: &str, memory: DeviceSlice<'_>, alignment: u64) -> Result<()> {
    if memory.address().is_multiple_of(alignment) {
        return Ok(());
    }
    Err(bad_argument(format_args!("{what} is not aligned to {alignment} bytes")))
}
