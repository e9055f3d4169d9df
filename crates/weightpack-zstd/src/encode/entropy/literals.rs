//! Writing the literals section.
#![allow(unsafe_code)]

use super::huffman::HuffmanCode;
use super::writer::BitWriter;
use crate::cpu::{Cpu, dispatch};
use crate::format::{HuffmanWeights, LiteralsKind};

/// From this many literals on, four streams decode enough faster to be worth their jump table.
const FOUR_STREAMS_FROM: usize = 256;

/// The least that coding must save on `len` bytes to be worth the decoder's time.
pub(super) fn least_gain(len: usize) -> usize {
    len / 64 + 2
}

/// Appends the section for `literals`, which are stored raw unless their `counts` are given. Returns
/// true if it brings a new code, which is then in `fresh`.
pub(super) fn write(
    cpu: Cpu,
    literals: &[u8],
    counts: Option<&[u32; 256]>,
    (previous, fresh): (&HuffmanCode, &mut HuffmanCode),
    out: &mut Vec<u8>,
) -> bool {
    let (len, start) = (literals.len(), out.len());
    if let Some(counts) = counts.filter(|_| len > 1) {
        if counts[usize::from(literals[0])] as usize == len {
            plain_header(LiteralsKind::Run, len, out);
            out.push(literals[0]);
            return false;
        }
        let four = len >= FOUR_STREAMS_FROM;
        let (layout, header_len, size_bits) = match len {
            ..1024 => (u64::from(four), 3, 10),
            1024..16384 => (2, 4, 14),
            _ => (3, 5, 18),
        };
        out.extend_from_slice(&[0; 5][..header_len]);
        let budget = len.saturating_sub(least_gain(len) + if four { 8 } else { 0 });
        if let Some(kind) = dispatch!(cpu, |_| choose(counts, len, budget, previous, fresh, out)) {
            let code = if kind == LiteralsKind::Huffman { &*fresh } else { previous };
            if four {
                write_four(cpu, code, literals, out);
            } else {
                dispatch!(cpu, |_| write_stream(code, literals, out));
            }
            let stored = (out.len() - start - header_len) as u64;
            let header = kind as u64 | layout << 2 | (len as u64) << 4 | stored << (4 + size_bits);
            out[start..][..header_len].copy_from_slice(&header.to_le_bytes()[..header_len]);
            return kind == LiteralsKind::Huffman;
        }
        out.truncate(start);
    }
    plain_header(LiteralsKind::Raw, len, out);
    out.extend_from_slice(literals);
    false
}

fn plain_header(kind: LiteralsKind, len: usize, out: &mut Vec<u8>) {
    match len {
        ..32 => out.push(kind as u8 | (len as u8) << 3),
        32..4096 => out.extend_from_slice(&(kind as u16 | 1 << 2 | (len as u16) << 4).to_le_bytes()),
        _ => out.extend_from_slice(&(kind as u32 | 3 << 2 | (len as u32) << 4).to_le_bytes()[..3]),
    }
}

/// Picks the cheaper of the previous code and a fresh one, if either takes under `budget` bytes. A fresh
/// one is described in `out`.
#[inline(always)]
fn choose(
    counts: &[u32; 256],
    len: usize,
    budget: usize,
    previous: &HuffmanCode,
    fresh: &mut HuffmanCode,
    out: &mut Vec<u8>,
) -> Option<LiteralsKind> {
    let reused = previous.cost(counts).map(|bits| bits / 8 + 1).filter(|&bytes| bytes < budget);
    let to_beat = reused.unwrap_or(budget);
    let spread = super::histogram::Spread::of(counts);
    // No code beats the entropy, and no description is much under two bits a literal.
    if ((spread.entropy + (spread.symbols * 2.0).min(160.0)) as usize / 8) < to_beat {
        let start = out.len();
        fresh.choose_lengths(counts, len);
        if fresh.describe(out)
            && fresh.cost(counts).is_some_and(|bits| out.len() - start + bits / 8 + 1 < to_beat)
        {
            fresh.assign_words();
            return Some(LiteralsKind::Huffman);
        }
        out.truncate(start);
    }
    reused.map(|_| LiteralsKind::Treeless)
}

fn write_four(cpu: Cpu, code: &HuffmanCode, literals: &[u8], out: &mut Vec<u8>) {
    let jump_table = out.len();
    out.extend_from_slice(&[0; 6]);
    for (i, quarter) in literals.chunks(literals.len().div_ceil(4)).enumerate() {
        let start = out.len();
        dispatch!(cpu, |_| write_stream(code, quarter, out));
        if i < 3 {
            let size = (out.len() - start) as u16;
            out[jump_table + 2 * i..][..2].copy_from_slice(&size.to_le_bytes());
        }
    }
}

#[inline(always)]
fn write_stream(code: &HuffmanCode, literals: &[u8], out: &mut Vec<u8>) {
    let words = code.words();
    let mut writer = BitWriter::new(out, literals.len() * HuffmanWeights::MAX_BITS as usize);
    // A group is joined apart from the stream, so that groups do not wait for each other. The lengths
    // gather under the codes, in bits that the last shift drops.
    let mut put = |group: &[u8]| {
        let (mut joined, mut lengths) = (0u64, 0u64);
        for &literal in group.iter().rev() {
            let word = words[usize::from(literal)];
            joined = joined.wrapping_shr(word as u32) | word;
            lengths = lengths.wrapping_add(word);
        }
        writer.put(joined.wrapping_shr(lengths.wrapping_neg() as u32), lengths as u32);
        // SAFETY: no code is over 11 bits, and five of them with the 7 left pending make 62.
        unsafe { writer.flush_unchecked() };
    };
    let (rest, groups) = literals.as_rchunks::<5>();
    for group in groups.iter().rev() {
        put(group);
    }
    put(rest);
    writer.mark();
}
