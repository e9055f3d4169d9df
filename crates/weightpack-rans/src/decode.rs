//! Decoding a parsed chunk on the CPU.

use crate::chunk::{self, Block, Chunk, Coded, GROUP, LANES, Part, ROW};
use crate::coder::{DecodeTable, Readers, Upcoming, prefetch};
use crate::rows::{MAX_RAW_ROWS, Row, Symbols};
use crate::{Error, Isa};

impl Chunk<'_> {
    /// Decodes the chunk into `out`. After an error, `out` holds nothing of use.
    ///
    /// # Panics
    ///
    /// If `out` is not as long as the length given to [`Chunk::parse`].
    pub fn decode(&self, isa: Isa, out: &mut [u8]) -> Result<(), Error> {
        assert_eq!(out.len(), self.len, "the output must have the chunk's length");
        if let [part] = &self.parts[..] {
            return self.decode_part(isa, part, out);
        }
        let mut planes = vec![0; self.len];
        let plane_len = self.len / self.parts.len();
        for (index, part) in self.parts.iter().enumerate() {
            self.decode_part(isa, part, &mut planes[index * plane_len..][..plane_len])?;
        }
        isa.vectorise(
            #[inline(always)]
            || match self.parts.len() {
                2 => interleave::<2>(&planes, out),
                4 => interleave::<4>(&planes, out),
                _ => interleave::<8>(&planes, out),
            },
        );
        Ok(())
    }

    fn decode_part(&self, isa: Isa, part: &Part, out: &mut [u8]) -> Result<(), Error> {
        match part {
            Part::Stored(bytes) => out.copy_from_slice(&self.payload[bytes.clone()]),
            Part::Constant(value) => {
                let value = &self.payload[value.clone()];
                let pattern: Row = std::array::from_fn(|i| value[i % value.len()]);
                let (rows, rest) = out.as_chunks_mut();
                rows.fill(pattern);
                rest.copy_from_slice(&pattern[..rest.len()]);
            }
            Part::Coded(coded) => PartDecoder::new(isa, self.payload, coded).decode(out)?,
        }
        Ok(())
    }
}

#[inline(always)]
fn interleave<const WIDTH: usize>(planes: &[u8], out: &mut [u8]) {
    let values = out.as_chunks_mut::<WIDTH>().0;
    let len = values.len();
    let planes: [&[u8]; WIDTH] = std::array::from_fn(|plane| &planes[plane * len..][..len]);
    for (index, value) in values.iter_mut().enumerate() {
        *value = std::array::from_fn(|plane| planes[plane][index]);
    }
}

/// The most blocks that are decoded side by side. A step is one long dependency chain, so one block would leave the
/// processor waiting.
const SIDE_BY_SIDE: usize = 4;

/// What a group passes through. The alignment keeps vector accesses within cache lines.
#[repr(C, align(64))]
struct Scratch {
    symbols: [Symbols; SIDE_BY_SIDE],
    last_rows: [Row; MAX_RAW_ROWS],
}

struct PartDecoder<'a> {
    payload: &'a [u8],
    part: &'a Coded,
    table: DecodeTable,
}

impl<'a> PartDecoder<'a> {
    fn new(isa: Isa, payload: &'a [u8], part: &'a Coded) -> Self {
        Self { payload, part, table: DecodeTable::new(isa, part) }
    }

    fn decode(&self, out: &mut [u8]) -> Result<(), Error> {
        let (mut out, tail) = out.split_at_mut(out.len() - self.part.tail.len());
        if let (Some(first), Some(fourth)) = (self.part.blocks.first(), self.part.blocks.get(3)) {
            prefetch(
                self.payload[first.words.start..].as_ptr(),
                (fourth.words.end - first.words.start).min(16 << 10),
            );
        }
        tail.copy_from_slice(&self.payload[self.part.tail.clone()]);
        let mut scratch = Scratch {
            symbols: [[[0; LANES]; GROUP / LANES]; SIDE_BY_SIDE],
            last_rows: [[0; ROW]; MAX_RAW_ROWS],
        };
        for alike in self.part.blocks.chunk_by(|a, b| a.groups == b.groups) {
            let (sets, rest) = alike.as_chunks::<SIDE_BY_SIDE>();
            for blocks in sets {
                out = self.decode_blocks(blocks, &mut scratch, out)?;
            }
            for block in rest.as_chunks::<1>().0 {
                out = self.decode_blocks(block, &mut scratch, out)?;
            }
        }
        Ok(())
    }

    /// Decodes blocks of equal length into the start of `out`, and returns the rest of it.
    fn decode_blocks<'o, const N: usize>(
        &self,
        blocks: &[Block; N],
        scratch: &mut Scratch,
        out: &'o mut [u8],
    ) -> Result<&'o mut [u8], Error> {
        let (groups, width) = (blocks[0].groups, usize::from(self.part.split.width));
        let (raw_len, group_len) = (self.part.split.raw_rows() * ROW, GROUP * width);
        let (out, rest) = out.split_at_mut(N * groups * group_len);
        blocks.iter().for_each(|block| prefetch(self.payload[block.fixed.clone()].as_ptr(), ROW));
        let mut readers = Readers::new(self.payload, blocks);
        let symbols = scratch.symbols.first_chunk_mut::<N>().expect("no more are side by side");
        // The streams are too short for the processor to see them coming. The next ones are about as long.
        let (words, later_words) = self.payload.split_at(blocks[N - 1].words.end);
        let words_share = (words.len() - blocks[0].words.start) / (N * groups);
        for group in 0..groups {
            let raw_rows = self.payload.as_ptr().wrapping_add(blocks[0].fixed.start + ROW + group * raw_len);
            let later_words = later_words.as_ptr().wrapping_add(group * N * words_share);
            readers.upcoming = [
                Upcoming::new(raw_rows, blocks[0].fixed.len(), raw_len),
                Upcoming::new(out[group * group_len..].as_ptr(), groups * group_len, group_len),
                Upcoming::new(later_words, words_share, words_share),
            ];
            self.table.decode_group(&mut readers, symbols)?;
            for (index, block) in blocks.iter().enumerate() {
                let stored = &self.payload[block.fixed.start + ROW + group * raw_len..block.fixed.end];
                let raw = if group + 1 < groups {
                    stored[..raw_len].as_chunks().0
                } else {
                    complete_rows(stored, readers.finish(index, block)?, &mut scratch.last_rows)?
                };
                let out = &mut out[(index * groups + group) * group_len..][..group_len];
                self.table.merge(&symbols[index], raw, out.as_chunks_mut().0);
            }
        }
        for (block, out) in blocks.iter().zip(out.chunks_exact_mut(groups * group_len)) {
            for (position, value) in chunk::patches(&self.payload[block.patches.clone()], width) {
                out[position * width..][..width].copy_from_slice(value);
            }
        }
        Ok(rest)
    }
}

/// The raw rows of a block's last group. The upper halves of the last row's words were the encoder's first
/// states, and so are the decoder's last.
fn complete_rows<'r>(
    stored: &[u8],
    seeds: [u16; LANES],
    rows: &'r mut [Row; MAX_RAW_ROWS],
) -> Result<&'r [Row], Error> {
    let (whole, halves) = stored.as_chunks::<ROW>();
    if halves.is_empty() {
        return if seeds == [0; LANES] { Ok(&[]) } else { Err(Error::BAD_STREAM) };
    }
    rows[..whole.len()].copy_from_slice(whole);
    let words = rows[whole.len()].as_chunks_mut::<4>().0;
    for ((word, &[a, b]), seed) in words.iter_mut().zip(halves.as_chunks().0).zip(seeds) {
        let [c, d] = seed.to_le_bytes();
        *word = [a, b, c, d];
    }
    Ok(&rows[..=whole.len()])
}
