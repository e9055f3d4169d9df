//! Reading values of any type as `f64`.

use half::f16;

use crate::Dtype;

/// Safetensors does not say how 6-bit floats lie in their bytes.
pub(super) fn can_read(dtype: Dtype) -> bool {
    dtype.bits() != 6
}

/// A complex value gives its two parts. A type that cannot be read gives nothing.
pub(super) fn read(dtype: Dtype, bytes: &[u8]) -> Vec<f64> {
    fn each<const WIDTH: usize>(bytes: &[u8], value: impl Fn([u8; WIDTH]) -> f64) -> Vec<f64> {
        bytes.as_chunks().0.iter().map(|&bytes| value(bytes)).collect()
    }
    let by_table = |value: &dyn Fn(u8) -> f64| {
        let table: [f64; 256] = std::array::from_fn(|byte| value(byte as u8));
        each(bytes, |[byte]| table[usize::from(byte)])
    };
    match dtype {
        Dtype::Bool | Dtype::U8 => each(bytes, |[byte]| byte.into()),
        Dtype::I8 => each(bytes, |value| i8::from_le_bytes(value).into()),
        Dtype::I16 => each(bytes, |value| i16::from_le_bytes(value).into()),
        Dtype::U16 => each(bytes, |value| u16::from_le_bytes(value).into()),
        Dtype::I32 => each(bytes, |value| i32::from_le_bytes(value).into()),
        Dtype::U32 => each(bytes, |value| u32::from_le_bytes(value).into()),
        Dtype::I64 => each(bytes, |value| i64::from_le_bytes(value) as f64),
        Dtype::U64 => each(bytes, |value| u64::from_le_bytes(value) as f64),
        Dtype::F16 => each(bytes, |value| f16::from_le_bytes(value).to_f64()),
        Dtype::Bf16 => each(bytes, |[low, high]| f32::from_le_bytes([0, 0, low, high]).into()),
        Dtype::F32 | Dtype::C64 => each(bytes, |value| f32::from_le_bytes(value).into()),
        Dtype::F64 => each(bytes, f64::from_le_bytes),
        Dtype::F8E5M2 => by_table(&|byte| f16::from_le_bytes([0, byte]).to_f64()),
        Dtype::F8E4M3 => {
            by_table(&|byte| if byte & 0x7f == 0x7f { f64::NAN } else { small_float(byte, 4, 3, 7) })
        }
        Dtype::F8E4M3Fnuz => {
            by_table(&|byte| if byte == 0x80 { f64::NAN } else { small_float(byte, 4, 3, 8) })
        }
        Dtype::F8E5M2Fnuz => {
            by_table(&|byte| if byte == 0x80 { f64::NAN } else { small_float(byte, 5, 2, 16) })
        }
        Dtype::F8E8M0 => {
            by_table(&|byte| if byte == 0xff { f64::NAN } else { 2f64.powi(i32::from(byte) - 127) })
        }
        Dtype::F4 => {
            let table: [f64; 16] = std::array::from_fn(|bits| small_float(bits as u8, 2, 1, 1));
            bytes
                .iter()
                .flat_map(|byte| [byte & 15, byte >> 4])
                .map(|bits| table[usize::from(bits)])
                .collect()
        }
        Dtype::F6E2M3 | Dtype::F6E3M2 => Vec::new(),
    }
}

/// A float with a sign and subnormal values, and no infinities.
fn small_float(bits: u8, exponent_bits: u32, mantissa_bits: u32, bias: i32) -> f64 {
    let mantissa = f64::from(bits & ((1 << mantissa_bits) - 1)) / f64::from(1 << mantissa_bits);
    let exponent = i32::from((bits >> mantissa_bits) & ((1 << exponent_bits) - 1));
    let size = match exponent {
        0 => mantissa * 2f64.powi(1 - bias),
        _ => (1.0 + mantissa) * 2f64.powi(exponent - bias),
    };
    if bits >> (exponent_bits + mantissa_bits) == 1 { -size } else { size }
}
