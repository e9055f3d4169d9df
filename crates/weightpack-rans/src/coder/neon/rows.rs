//! Putting a group's values together, and taking them apart.

use std::arch::aarch64::*;

use super::{insert, opaque, opaque_number};
use crate::chunk::{LANES, Split};
use crate::coder::moves::Moves;
use crate::coder::vectors::cast;
use crate::rows::{Fit, Row, Symbols};

type Vectors = [uint32x4_t; 8];

/// The symbols of one row's steps, each widened to its value's place and added to `base`.
#[inline]
#[target_feature(enable = "neon")]
fn widen<const WIDTH: usize>(steps: &[[u8; LANES]], base: uint32x4_t) -> Vectors {
    let zip = |a, b| [opaque(vzip1q_u8(a, b)), opaque(vzip2q_u8(a, b))];
    let add = |bytes| [vaddw_u8(cast(base), vget_low_u8(bytes)), vaddw_high_u8(cast(base), bytes)];
    cast([0, 1].map(|half| -> [uint32x4_t; 4] {
        let step = |number: usize| cast::<_, [uint8x16_t; 2]>(steps[number])[half];
        match WIDTH {
            1 => {
                let (even, odd) = (zip(step(0), step(2)), zip(step(1), step(3)));
                let bytes: [uint8x16_t; 4] = cast([zip(even[0], odd[0]), zip(even[1], odd[1])]);
                cast(bytes.map(|bytes| vaddq_u8(bytes, cast(base))))
            }
            2 => cast(zip(step(0), step(1)).map(add)),
            _ => cast(
                [opaque(vmovl_u8(vget_low_u8(step(0)))), opaque(vmovl_high_u8(step(0)))]
                    .map(|words| [vaddw_u16(base, vget_low_u16(words)), vaddw_high_u16(base, words)]),
            ),
        }
    }))
}

/// Builds a group's values in `out`.
#[target_feature(enable = "neon")]
pub(super) fn merge<const WIDTH: usize>(moves: &Moves, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
    let (base, out) = (vdupq_n_u32(moves.split.spread(moves.split.base.into())), &mut out[..8 * WIDTH]);
    moves.for_each_row::<WIDTH>(
        #[inline(always)]
        |row, split, moves| {
            let raw = &raw[..split.raw_rows()];
            let mut values = widen::<WIDTH>(&symbols[row * (4 / WIDTH)..], base);
            for values in &mut values {
                *values = vshlq_u32(opaque(*values), vdupq_n_s32(split.shift.into()));
            }
            for bits in moves {
                if bits.mask == 0 {
                    continue;
                }
                let (lift, mask) = (vdupq_n_s32(bits.lift), vdupq_n_u32(bits.mask));
                for (values, raw) in values.iter_mut().zip(cast::<_, Vectors>(raw[bits.raw_row])) {
                    *values = insert(*values, vshlq_u32(raw, lift), mask);
                }
            }
            flip(&mut values, split);
            out[row] = cast(values);
        },
    );
}

#[inline]
#[target_feature(enable = "neon")]
fn flip(values: &mut Vectors, split: Split) {
    if split.flip != 0 {
        let flip = vdupq_n_u32(split.spread(split.flip));
        values.iter_mut().for_each(|values| *values = veorq_u32(*values, flip));
    }
}

/// The lowest byte of each value of a row, step by step. Only the first `4 / WIDTH` steps mean anything.
#[inline]
#[target_feature(enable = "neon")]
fn narrow<const WIDTH: usize>(values: Vectors) -> [[uint8x16_t; 2]; 4] {
    let halves = cast::<_, [[uint8x16_t; 4]; 2]>(values).map(|[a, b, c, d]| {
        let (even, odd) = ([vuzp1q_u8(a, b), vuzp1q_u8(c, d)], [vuzp2q_u8(a, b), vuzp2q_u8(c, d)]);
        [
            vuzp1q_u8(even[0], even[1]),
            vuzp1q_u8(odd[0], odd[1]),
            vuzp2q_u8(even[0], even[1]),
            vuzp2q_u8(odd[0], odd[1]),
        ]
    });
    std::array::from_fn(|step| [halves[0][step * WIDTH % 4], halves[1][step * WIDTH % 4]])
}

/// Fills a group's symbols and raw rows, and returns a bit for each row of values that holds a misfit.
#[target_feature(enable = "neon")]
pub(super) fn separate<const WIDTH: usize>(
    moves: &Moves,
    values: &[Row],
    symbol_count: usize,
    symbols: &mut Symbols,
    raw: &mut [Row],
) -> u32 {
    let (split, values) = (moves.split, &values[..8 * WIDTH]);
    let fit = Fit::new(split, symbol_count);
    let (least, must_be_zero) =
        (vdupq_n_u32(split.spread(fit.least)), vdupq_n_u32(split.spread(fit.must_be_zero)));
    let symbol_mask = vdupq_n_u8((symbol_count - 1) as u8);
    let mut misfit_rows = 0;
    moves.for_each_row::<WIDTH>(
        #[inline(always)]
        |row, split, moves| {
            let raw = &mut raw[..split.raw_rows()];
            let mut values: Vectors = cast(values[row]);
            flip(&mut values, split);
            let (mut keys, mut seen) = (values, vdupq_n_u32(0));
            for keys in &mut keys {
                *keys = match WIDTH {
                    1 => cast(vsubq_u8(cast(*keys), cast(least))),
                    2 => cast(vsubq_u16(cast(*keys), cast(least))),
                    _ => vsubq_u32(*keys, least),
                };
                seen = vorrq_u32(seen, *keys);
                *keys = opaque(vshlq_u32(*keys, vdupq_n_s32(-i32::from(split.shift))));
            }
            misfit_rows |=
                opaque_number(vmaxvq_u32(opaque(vtstq_u32(seen, must_be_zero))) as usize) & 1 << row;
            let steps = &mut symbols[row * (4 / WIDTH)..][..4 / WIDTH];
            let key_fills_byte = split.bits() - u32::from(split.sign) - u32::from(split.shift) >= 8;
            for (step, mut halves) in steps.iter_mut().zip(narrow::<WIDTH>(keys)) {
                if !key_fills_byte {
                    halves = halves.map(|half| vandq_u8(half, symbol_mask));
                }
                *step = cast(halves);
            }
            for bits in moves {
                if bits.mask == 0 {
                    continue;
                }
                let mask = vdupq_n_u32(bits.mask.rotate_right(bits.lift as u32));
                let mut words: Vectors = cast(raw[bits.raw_row]);
                for (words, values) in words.iter_mut().zip(values) {
                    *words = insert(*words, vshlq_u32(values, vdupq_n_s32(-bits.lift)), mask);
                }
                raw[bits.raw_row] = cast(words);
            }
        },
    );
    misfit_rows as u32
}
