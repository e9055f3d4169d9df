//! A parsed tensor.

use std::borrow::Cow;
use std::fmt;

use half::{bf16, f16};

use super::{Dtype, Plain, Spectrum};
use crate::error::{Result, ensure, error, zeroed};

/// The layout that a tensor was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// The V3 envelope with one bitmap and f16 values: what encoders write.
    V3A,
    /// The V3 envelope with a bitmap in each fragment, and no shape.
    V3B,
    /// The V3 envelope with one bitmap and f32 values.
    V2,
    /// The V3 envelope with a list of positions and f32 values.
    V1,
    /// HCTN version 1: compressed blocks, and no DCT.
    Hctn1,
    /// HCTN version 2, which adds checksums.
    Hctn2,
    /// Spectral HTNS: every coefficient, as f32.
    Htns,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V3A => "HCT V3-A",
            Self::V3B => "HCT V3-B",
            Self::V2 => "HCT V2",
            Self::V1 => "HCT V1",
            Self::Hctn1 => "HCTN v1",
            Self::Hctn2 => "HCTN v2",
            Self::Htns => "spectral HTNS",
        })
    }
}

/// What a file holds.
#[derive(Clone, Debug)]
pub enum Content<'a> {
    /// DCT coefficients.
    Spectrum(Spectrum<'a>),
    /// The values themselves.
    Plain(Plain),
}

/// A tensor whose file has passed every check.
// One from `parse_unchecked` has yet to pass the `Checks` that came with it.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    pub(super) shape: Vec<usize>,
    pub(super) layout: Layout,
    pub(super) zstd: bool,
    pub(super) fragments: usize,
    pub(super) content: Content<'a>,
}

impl<'a> Tensor<'a> {
    /// The shape. A V3 stream stores only a matrix, and one of a single row is reported as 1-D.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The layout of the file.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Whether the file uses Zstandard, around the stream or inside it.
    pub fn uses_zstd(&self) -> bool {
        self.zstd
    }

    /// How many fragments were read, or for HCTN how many blocks.
    pub fn fragments(&self) -> usize {
        self.fragments
    }

    /// The kept coefficients. HCTN has none.
    pub fn spectrum(&self) -> Option<&Spectrum<'a>> {
        if let Content::Spectrum(spectrum) = &self.content { Some(spectrum) } else { None }
    }

    /// The coefficients or the values.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn content(&self) -> &Content<'a> {
        &self.content
    }

    /// Decodes the tensor on the CPU, in row-major order.
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let mut output = zeroed(self.shape.iter().product())?;
        self.decode_into(&mut output)?;
        Ok(output)
    }

    /// The type that the tensor decodes to with no rounding: HCTN's own, and otherwise F32.
    pub fn dtype(&self) -> Dtype {
        match &self.content {
            Content::Spectrum(_) => Dtype::F32,
            Content::Plain(plain) => plain.dtype,
        }
    }

    /// As [`decode`](Self::decode), to the little-endian bytes of the nearest values of a type.
    ///
    /// # Errors
    /// If there is not enough memory, or the type is I8 and the tensor's is not.
    pub fn decode_as(&self, dtype: Dtype) -> Result<Cow<'_, [u8]>> {
        fn convert<const N: usize>(values: &[f32], convert: impl Fn(f32) -> [u8; N]) -> Result<Vec<u8>> {
            let mut bytes = zeroed(N * values.len())?;
            bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(slot, &value)| *slot = convert(value));
            Ok(bytes)
        }
        let bytes = match (&self.content, dtype) {
            (Content::Plain(plain), _) if plain.dtype == dtype => return Ok(plain.bytes().into()),
            (_, Dtype::I8) => Err(error!(InvalidArgument, "this tensor does not decode to I8")),
            (_, Dtype::F32) => convert(&self.decode()?, f32::to_le_bytes),
            (_, Dtype::F16) => convert(&self.decode()?, |value| f16::from_f32(value).to_le_bytes()),
            (_, Dtype::Bf16) => convert(&self.decode()?, |value| bf16::from_f32(value).to_le_bytes()),
        };
        bytes.map(Cow::Owned)
    }

    /// The memory that its Zstandard frame was decoded into, for [`parse_with_buffer`](super::parse_with_buffer).
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn into_buffer(self) -> Option<Vec<u8>> {
        match self.content {
            Content::Spectrum(spectrum) if self.zstd => Some(spectrum.into_bytes().into_owned()),
            _ => None,
        }
    }

    /// As [`decode`](Self::decode), into the caller's memory.
    ///
    /// # Errors
    /// If `output` is not the size of the tensor.
    pub fn decode_into(&self, output: &mut [f32]) -> Result<()> {
        let (len, shape) = (output.len(), &self.shape);
        ensure!(
            len == shape.iter().product::<usize>(),
            WrongShape,
            "an output of {len} values does not fit shape {shape:?}"
        );
        match &self.content {
            Content::Spectrum(spectrum) => spectrum.decode_into(output)?,
            Content::Plain(plain) => plain.decode_into(output),
        }
        Ok(())
    }
}
