//! Encoding a chunk: choosing between its forms and writing the payload.

use std::fmt;

use crate::Isa;
use crate::chunk::{ALIGNMENT, CODED, CONSTANT, GROUP, LANES, ROW, STORED};
use crate::coder::{EncodeTable, Writer, prefetch};
use crate::model::{self, Census, Model, widen};
use crate::rows::{Fit, Row, Symbols};

/// Encodes chunks, reusing its buffers. The bytes do not depend on the instruction set.
pub struct Encoder {
    parts: PartEncoder,
    payload: Vec<u8>,
    rival: Vec<u8>,
    /// A sample of the chunk, and later one of its byte planes.
    scratch: Vec<u8>,
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("isa", &self.parts.isa).finish_non_exhaustive()
    }
}

/// What a filter knows of the values that it made.
#[derive(Clone, Copy)]
pub(crate) enum Hint {
    None,
    /// They are small numbers, around [`model::residual_bias`].
    Residuals,
    /// They need 256 symbols, from this bit up.
    Wide {
        shift: u8,
    },
}

/// Whether `size` is enough below `other` to pay for a form that decodes more slowly.
fn clearly_smaller(size: usize, other: usize) -> bool {
    size + other / 100 < other
}

/// Several times faster than extending by a flattened iterator.
fn append<const N: usize>(out: &mut Vec<u8>, items: impl ExactSizeIterator<Item = [u8; N]>) {
    let start = out.len();
    out.resize(start + N * items.len(), 0);
    out[start..].as_chunks_mut().0.iter_mut().zip(items).for_each(|(place, item)| *place = item);
}

/// Fills `plane` with one byte of each value. Taking it by a shift lets the loop be vectorised.
fn take_plane<const WIDTH: usize>(data: &[u8], index: usize, plane: &mut Vec<u8>) {
    plane.clear();
    plane.extend(data.as_chunks::<WIDTH>().0.iter().map(|value| {
        let mut word = [0; 8];
        word[..WIDTH].copy_from_slice(value);
        (u64::from_le_bytes(word) >> (8 * (index % WIDTH))) as u8
    }));
}

fn is_constant(data: &[u8], width: usize) -> bool {
    data[width..] == data[..data.len() - width]
}

impl Encoder {
    /// An encoder that uses this instruction set.
    pub fn new(isa: Isa) -> Self {
        let parts = PartEncoder { isa, is_thorough: false, fixed: Vec::new(), blocks: Default::default() };
        Self { parts, payload: Vec::new(), rival: Vec::new(), scratch: Vec::new() }
    }

    /// An encoder that puts size before the speed of decoding one layer on a GPU.
    pub(crate) fn thorough(isa: Isa) -> Self {
        let mut encoder = Self::new(isa);
        encoder.parts.is_thorough = true;
        encoder
    }

    /// Returns the payload for `data`, or `None` if the data is best stored as it is.
    ///
    /// `width` is the size of a value in bytes. Unless it is 1, 2, 4 or 8 and divides the length, the data
    /// is taken as single bytes. Chunks of 128 to 512 KiB work best.
    ///
    /// # Panics
    ///
    /// If `data` is longer than 256 MiB.
    pub fn encode(&mut self, data: &[u8], width: usize) -> Option<&[u8]> {
        self.encode_as(data, width, Hint::None)
    }

    /// Guesses from a sample how long [`Encoder::encode`]'s payload would be, for values of 1, 2 or 4 bytes. For a
    /// chunk of the usual size it is seldom a thousandth too high.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn estimate(&mut self, data: &[u8], width: usize) -> Option<usize> {
        let values =
            Some(width).filter(|width| matches!(width, 1 | 2 | 4)).map(|width| data.len() / width)?;
        (values >= GROUP).then_some(())?;
        model::take_sample(data, width, &mut self.scratch);
        let (size, planes) = (
            Census::new(&self.scratch, width, values).narrow().size,
            model::planes_size(&self.scratch, width, values),
        );
        Some(if planes + size / 200 < size { planes } else { size }.min(data.len()))
    }

    pub(crate) fn encode_as(&mut self, data: &[u8], width: usize, hint: Hint) -> Option<&[u8]> {
        assert!(data.len() <= 256 << 20, "a chunk holds at most 256 MiB");
        let width = if matches!(width, 2 | 4 | 8) && data.len().is_multiple_of(width) { width } else { 1 };
        self.payload.clear();
        self.payload.push(1);
        if !data.is_empty() && is_constant(data, width) {
            self.payload.extend([CONSTANT, width as u8]);
            self.payload.extend(&data[..width]);
        } else if data.len() / width >= GROUP {
            let values = data.len() / width;
            match hint {
                Hint::Wide { shift } => {
                    let mut census = Census::new(data, width, values);
                    model::take_sample(data, width, &mut self.scratch);
                    census.overlook_low_bits(&self.scratch);
                    self.parts.encode(data, census.wide(shift), &mut self.payload);
                }
                Hint::Residuals if width > 1 => {
                    model::take_sample(data, width, &mut self.scratch);
                    self.parts.encode(
                        data,
                        Census::residuals(&self.scratch, width, values),
                        &mut self.payload,
                    );
                }
                _ => self.encode_varied(data, width)?,
            }
        } else {
            return None;
        }
        (self.payload.len() < data.len()).then_some(&self.payload)
    }

    fn encode_varied(&mut self, data: &[u8], width: usize) -> Option<()> {
        let values = data.len() / width;
        model::take_sample(data, width, &mut self.scratch);
        let planes_size = model::planes_size(&self.scratch, width, values);
        let mut size = data.len();
        let mut sample_misled = false;
        if width <= 4 {
            let mut census = Census::new(&self.scratch, width, values);
            if self.parts.is_thorough {
                census.overlook_low_bits(&self.scratch);
            }
            let model = census.narrow();
            if model.size < size && !clearly_smaller(planes_size + size / 50, model.size) {
                let expected = model.size;
                self.parts.encode(data, model, &mut self.payload);
                size = size.min(self.payload.len());
                sample_misled = clearly_smaller(expected, self.payload.len());
            }
        }
        if sample_misled || clearly_smaller(planes_size, size) {
            self.encode_planes(data, width);
            if clearly_smaller(self.rival.len(), size) {
                std::mem::swap(&mut self.payload, &mut self.rival);
                return Some(());
            }
        }
        (size < data.len()).then_some(())
    }

    fn encode_planes(&mut self, data: &[u8], width: usize) {
        let (out, plane) = (&mut self.rival, &mut self.scratch);
        out.clear();
        out.push(width as u8);
        for index in 0..width {
            match width {
                1 => take_plane::<1>(data, index, plane),
                2 => take_plane::<2>(data, index, plane),
                4 => take_plane::<4>(data, index, plane),
                _ => take_plane::<8>(data, index, plane),
            }
            if is_constant(plane, 1) {
                out.extend([CONSTANT, 1, plane[0]]);
                continue;
            }
            let census = Census::new(plane, 1, plane.len());
            let (narrow, wide) = (census.narrow(), census.wide(0));
            let model = if clearly_smaller(wide.size, narrow.size) { wide } else { narrow };
            if clearly_smaller(model.size, plane.len()) {
                self.parts.encode(plane, model, out);
            } else {
                out.push(STORED);
                out.extend_from_slice(plane);
            }
        }
    }
}

/// Writes coded parts.
struct PartEncoder {
    isa: Isa,
    is_thorough: bool,
    /// The states and raw rows of the part so far. They follow all of its streams.
    fixed: Vec<u8>,
    blocks: [BlockBuffers; 4],
}

#[derive(Default)]
struct BlockBuffers {
    symbols: Vec<Symbols>,
    raw: Vec<Row>,
    patches: Vec<u8>,
    words: Vec<u16>,
}

/// What all the blocks of a part share.
struct PartCoding {
    table: EncodeTable,
    fit: Fit,
    width: usize,
    raw_rows: usize,
    /// The symbol that stands in for a patched value.
    commonest: u8,
}

impl PartEncoder {
    fn encode(&mut self, data: &[u8], mut model: Model, out: &mut Vec<u8>) {
        if self.is_thorough {
            model.lengthen();
        }
        let (split, table) = (model.split, model.table());
        let buckets = table.buckets();
        let coding = PartCoding {
            table: EncodeTable::new(self.isa, &table, split),
            fit: Fit::new(split, buckets.len()),
            width: split.width.into(),
            raw_rows: split.raw_rows(),
            commonest: (0..buckets.len()).max_by_key(|&s| buckets[s].frequency).unwrap_or(0) as u8,
        };
        out.extend([CODED, split.width, (buckets.len() - 1) as u8, split.shift, split.low]);
        out.extend([split.sign.into(), model.block_groups as u8]);
        out.extend(split.base.to_le_bytes());
        out.extend(split.flip.to_le_bytes());
        table.write(out);

        let group_len = GROUP * coding.width;
        let (grouped, tail) = data.split_at(data.len() / group_len * group_len);
        let blocks: Vec<&[u8]> = grouped.chunks(model.block_groups * group_len).collect();
        let mut entry = out.len();
        out.resize(entry + 4 * blocks.len(), 0);
        self.fixed.clear();
        for alike in blocks.chunk_by(|a, b| a.len() == b.len()) {
            let (fours, rest) = alike.as_chunks::<4>();
            let (pairs, odd) = rest.as_chunks::<2>();
            fours.iter().for_each(|four| self.encode_blocks(&coding, four, &mut entry, out));
            pairs.iter().for_each(|pair| self.encode_blocks(&coding, pair, &mut entry, out));
            odd.iter().for_each(|&block| self.encode_blocks(&coding, &[block], &mut entry, out));
        }
        out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
        out.extend_from_slice(&self.fixed);
        out.extend_from_slice(tail);
    }

    /// Encodes blocks of equal length side by side. `entry` is the place of their entries in the directory.
    fn encode_blocks<const N: usize>(
        &mut self,
        coding: &PartCoding,
        values: &[&[u8]; N],
        entry: &mut usize,
        out: &mut Vec<u8>,
    ) {
        let blocks: &mut [BlockBuffers; N] = self.blocks.first_chunk_mut().expect("at most four at once");
        for (block, values) in blocks.iter_mut().zip(values) {
            block.separate(coding, values);
        }
        let mut writers = blocks.each_mut().map(|block| {
            let seed = |row: &Row, lane: usize| u16::from_le_bytes([row[4 * lane + 2], row[4 * lane + 3]]);
            let seeds = std::array::from_fn(|lane| block.raw.last().map_or(0, |row| seed(row, lane)));
            Writer::new(seeds, &block.symbols, &mut block.words)
        });
        coding.table.encode(&mut writers);
        let ends = writers.map(Writer::finish);
        for (block, (states, start)) in blocks.iter().zip(ends) {
            let words = &block.words[start..];
            let patches = block.patches.len() / (2 + coding.width);
            out[*entry..][..2].copy_from_slice(&(words.len() as u16).to_le_bytes());
            out[*entry + 2..][..2].copy_from_slice(&(patches as u16).to_le_bytes());
            *entry += 4;
            out.resize(out.len().next_multiple_of(2), 0);
            append(out, words.iter().map(|word| word.to_le_bytes()));
            out.extend_from_slice(&block.patches);
            append(&mut self.fixed, states.iter().map(|state| state.to_le_bytes()));
            if let Some((last, whole)) = block.raw.split_last() {
                self.fixed.extend_from_slice(whole.as_flattened());
                append(&mut self.fixed, last.as_chunks().0.iter().map(|&[a, b, _, _]| [a, b]));
            }
        }
    }
}

impl BlockBuffers {
    /// Splits a block's values into symbols, raw rows and patches.
    fn separate(&mut self, coding: &PartCoding, values: &[u8]) {
        let width = coding.width;
        let groups = values.len() / (GROUP * width);
        self.symbols.resize(groups, [[0; LANES]; GROUP / LANES]);
        self.raw.clear();
        self.raw.resize(groups * coding.raw_rows, [0; ROW]);
        self.patches.clear();
        for (group, values) in values.chunks_exact(GROUP * width).enumerate() {
            let rows = values.as_chunks().0;
            prefetch(values.as_ptr_range().end, values.len());
            let symbols = &mut self.symbols[group];
            let raw = &mut self.raw[group * coding.raw_rows..][..coding.raw_rows];
            let mut misfit_rows = coding.table.separate(rows, symbols, raw);
            while misfit_rows != 0 {
                let row = misfit_rows.trailing_zeros() as usize;
                misfit_rows &= misfit_rows - 1;
                match width {
                    1 => self.patch_row::<1>(coding, &rows[row], group, row),
                    2 => self.patch_row::<2>(coding, &rows[row], group, row),
                    _ => self.patch_row::<4>(coding, &rows[row], group, row),
                }
            }
        }
    }

    /// Makes patches of a row's misfits.
    fn patch_row<const WIDTH: usize>(&mut self, coding: &PartCoding, values: &Row, group: usize, row: usize) {
        let (per_word, fit) = (4 / WIDTH, coding.fit);
        for (column, &value) in values.as_chunks::<WIDTH>().0.iter().enumerate() {
            if !fit.holds(widen(value)) {
                self.symbols[group][row * per_word + column % per_word][column / per_word] = coding.commonest;
                let position = group * GROUP + row * LANES * per_word + column;
                self.patches.extend((position as u16).to_le_bytes());
                self.patches.extend(value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::reference;
    use weightpack_testkit::samples::Rng;

    use super::*;
    use crate::Chunk;
    use crate::chunk::Split;
    use crate::table::{NARROW, WIDE};

    fn any_split(rng: &mut Rng, symbols: usize) -> Split {
        let width = 1 << rng.below(3);
        let (bits, symbol_bits) = (8 * width, symbols.ilog2() as usize);
        let sign = bits > symbol_bits && rng.below(2) == 0;
        let shift = rng.below(bits - usize::from(sign) - symbol_bits + 1);
        let keys = 1 << (bits - usize::from(sign) - shift).min(16);
        Split {
            width: width as u8,
            shift: shift as u8,
            low: (rng.below(2) * rng.below(shift + 1)) as u8,
            sign,
            base: rng.below(keys - symbols + 1) as u16,
            flip: (rng.bits() >> (64 - bits)) as u32 * rng.below(2) as u32,
        }
    }

    /// The samples' own models reach only a few of the splits and tables that the format allows.
    #[test]
    fn every_instruction_set_codes_any_split_and_table_alike() {
        let mut rng = Rng(3);
        for case in 0..300 {
            let symbols = [NARROW, NARROW, WIDE][case % 3];
            let split = any_split(&mut rng, symbols);
            // From even to one symbol with nearly every slot. Where some have none, every value must fit.
            let (spread, has_gaps) = (1 + rng.below(28), case % 2 == 0);
            let mut counts = Vec::from_iter((0..symbols).map(|_| 1 << rng.below(spread)));
            if has_gaps {
                let kept = 2 + rng.below(symbols - 1) * rng.below(2);
                counts[kept..].fill(0);
                counts.rotate_right(rng.below(symbols));
            }
            let used = Vec::from_iter((0..symbols as u32).filter(|&symbol| counts[symbol as usize] > 0));
            let raw_mask =
                ((1 << split.shift) - (1 << split.low)) | u32::from(split.sign) << (split.bits() - 1);
            let mut data = Vec::new();
            for _ in 0..GROUP * (1 + rng.below(11)) {
                let key = (u32::from(split.base) + used[rng.below(used.len())]) << split.shift;
                let value = (key | rng.bits() as u32 & raw_mask) ^ split.flip;
                let value = if !has_gaps && rng.below(300) == 0 { rng.bits() as u32 } else { value };
                data.extend(&value.to_le_bytes()[..split.width.into()]);
            }

            let mut first = None;
            for isa in Isa::available() {
                let model = Model { split, counts: counts.clone(), block_groups: 1 + case % 2, size: 0 };
                let (mut payload, mut decoded) = (vec![1], vec![0xa5; data.len()]);
                Encoder::new(isa).parts.encode(&data, model, &mut payload);
                Chunk::parse(&payload, data.len()).unwrap().decode(isa, &mut decoded).unwrap();
                assert!(decoded == data, "{isa}, case {case}: {split:?}");
                assert!(*first.get_or_insert(payload.clone()) == payload, "{isa}, case {case}: {split:?}");
            }
            assert!(reference::chunk(&first.unwrap(), data.len()) == Some(data), "case {case}: {split:?}");
        }
    }
}
