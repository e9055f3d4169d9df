//! Tensors that HCTN stores without a DCT.

use std::fmt;

use half::{bf16, f16};

use crate::error::{Result, zeroed};

/// Weights that share one scale in a 4-bit tensor.
pub(super) const I4_GROUP: usize = 32;

/// The type of a decoded tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// bfloat16.
    Bf16,
    /// Signed bytes.
    I8,
}

impl Dtype {
    /// The bytes in one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 => 1,
        }
    }

    /// The name that safetensors uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::I8 => "I8",
        }
    }
}

/// Decompressed values, bit for bit as they were stored.
///
/// Quantised tensors, which are 4-bit ones and 8-bit ones with a scale, are multiplied out to f32.
#[derive(Clone)]
pub struct Plain {
    pub(super) dtype: Dtype,
    pub(super) bytes: Vec<u8>,
}

impl Plain {
    /// The type of the values.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The values, little-endian and in row-major order.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// `len` weights from an f16 scale per group, followed by nibbles, the low one first.
    pub(super) fn from_i4(packed: &[u8], len: usize) -> Result<Self> {
        let (scales, nibbles) = packed.split_at(2 * len.div_ceil(I4_GROUP));
        let groups = scales.as_chunks().0.iter().zip(nibbles.chunks(I4_GROUP / 2));
        let weights = groups.flat_map(|(&scale, nibbles)| {
            let scale = f16::from_le_bytes(scale).to_f32();
            nibbles
                .iter()
                .flat_map(move |byte| [byte & 15, byte >> 4].map(|code| (f32::from(code) - 8.0) * scale))
        });
        Self::from_f32(weights, len)
    }

    pub(super) fn from_scaled_i8(codes: &[u8], scale: f32, zero_point: i8) -> Result<Self> {
        let weights =
            codes.iter().map(|code| (f32::from(code.cast_signed()) - f32::from(zero_point)) * scale);
        Self::from_f32(weights, codes.len())
    }

    fn from_f32(values: impl Iterator<Item = f32>, len: usize) -> Result<Self> {
        let mut bytes = zeroed::<[u8; 4]>(len)?;
        bytes.iter_mut().zip(values).for_each(|(slot, value)| *slot = value.to_le_bytes());
        Ok(Self { dtype: Dtype::F32, bytes: bytes.into_flattened() })
    }

    pub(super) fn decode_into(&self, output: &mut [f32]) {
        match self.dtype {
            Dtype::F32 => self.widen(output, f32::from_le_bytes),
            Dtype::F16 => self.widen(output, |value| f16::from_le_bytes(value).to_f32()),
            Dtype::Bf16 => self.widen(output, |value| bf16::from_le_bytes(value).to_f32()),
            Dtype::I8 => self.widen(output, |value| i8::from_le_bytes(value).into()),
        }
    }

    fn widen<const N: usize>(&self, output: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
        output.iter_mut().zip(self.bytes.as_chunks().0).for_each(|(slot, &value)| *slot = widen(value));
    }
}

impl fmt::Debug for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plain({} bytes of {})", self.bytes.len(), self.dtype.name())
    }
}
