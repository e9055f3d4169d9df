//! Writing the sequences section.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use super::codes::Coded;
use super::fse::{self, COST_SCALE, FseEncoder};
use super::writer::BitWriter;
use crate::cpu::{Cpu, Simd, dispatch};
use crate::format::{Distribution, Field, TableMode};
use crate::hint::unlikely;

static PREDEFINED: LazyLock<[FseEncoder; 3]> = LazyLock::new(|| {
    Field::ALL.map(|field| {
        let mut table = FseEncoder::EMPTY;
        table.build(field.predefined());
        table
    })
});

/// Appends the section for `sequences`. Returns the mode of each field, or `None` if the section has a
/// shape that old decoders refuse. Tables that are new are left in `fresh`.
pub(super) fn write(
    cpu: Cpu,
    sequences: &[Coded],
    counts: &[[u32; 64]; 3],
    (previous, fresh): ([&FseEncoder; 3], [&mut FseEncoder; 3]),
    out: &mut Vec<u8>,
) -> Option<[TableMode; 3]> {
    let mut modes = [TableMode::Repeat; 3];
    match sequences.len() {
        len @ ..0x80 => out.push(len as u8),
        len @ 0x80..0x7f00 => out.extend_from_slice(&(len as u16 | 0x8000).to_be_bytes()),
        len => out.extend_from_slice(&[0xff, len as u8, ((len - 0x7f00) >> 8) as u8]),
    }
    if sequences.is_empty() {
        return Some(modes);
    }
    let modes_at = out.len();
    out.push(0);
    let mut tables = previous;
    let mut last_description = None;
    for (i, fresh) in fresh.into_iter().enumerate() {
        let start = out.len();
        let total = sequences.len() as u32;
        modes[i] = dispatch!(cpu, |_| choose(Field::ALL[i], &counts[i], total, previous[i], fresh, out));
        out[modes_at] |= (modes[i] as u8) << (6 - 2 * i);
        if modes[i] != TableMode::Repeat {
            tables[i] = fresh;
        }
        if modes[i] == TableMode::Described {
            last_description = Some(start);
        }
    }
    dispatch!(cpu, |simd| write_stream(simd, sequences, tables, out));
    // libzstd up to 1.3.4 reads a description as a four-byte word.
    last_description.is_none_or(|start| out.len() - start >= 4).then_some(modes)
}

/// Picks the cheapest mode, appends its description and, unless it repeats, builds its table in `fresh`.
#[inline(always)]
fn choose(
    field: Field,
    counts: &[u32; 64],
    total: u32,
    previous: &FseEncoder,
    fresh: &mut FseEncoder,
    out: &mut Vec<u8>,
) -> TableMode {
    let present = counts.iter().enumerate().fold(0u64, |set, (i, &count)| set | u64::from(count != 0) << i);
    let counts = &counts[..=present.ilog2() as usize];
    let [repeat, predefined] = fse::costs([&previous.distribution, field.predefined()], counts, present);
    let to_beat = repeat.min(predefined);

    let symbols = present.count_ones();
    if symbols == 1 {
        let symbol = counts.len() as u8 - 1;
        if let (true, Ok(single)) = (8 * COST_SCALE < to_beat, Distribution::single(symbol, field)) {
            out.push(symbol);
            fresh.build(&single);
            return TableMode::Single;
        }
    } else if fse::least_fresh_cost(counts, present, total) < to_beat {
        let start = out.len();
        let log = total.ilog2().saturating_sub(2).max(symbols.ilog2() + 2).clamp(5, field.max_log());
        let distribution = fse::normalise(counts, total, log);
        fse::describe(&distribution, out);
        let description = (out.len() - start) as u32 * 8 * COST_SCALE;
        if fse::costs([&distribution], counts, present)[0].saturating_add(description) < to_beat {
            fresh.build(&distribution);
            return TableMode::Described;
        }
        out.truncate(start);
    }
    if repeat <= predefined {
        return TableMode::Repeat;
    }
    fresh.clone_from(&PREDEFINED[field as usize]);
    TableMode::Predefined
}

/// Writes the sequences last to first, so that the decoder reads them first to last.
#[inline(always)]
fn write_stream(simd: impl Simd, sequences: &[Coded], [ll, of, ml]: [&FseEncoder; 3], out: &mut Vec<u8>) {
    const BATCH: usize = 256;
    const MAX_BITS: usize = 26 + 63;
    let Some((last, others)) = sequences.split_last() else { return };
    let mut writer = BitWriter::new(out, MAX_BITS);
    let [mut ll_state, mut of_state, mut ml_state] =
        [ll.start(last.bytes[0]), of.start(last.bytes[1]), ml.start(last.bytes[2])];
    put_long(&mut writer, last);
    for batch in others.rchunks(BATCH) {
        writer.extend((batch.len() + 1) * MAX_BITS);
        for sequence in batch.iter().rev() {
            let (bits, count) = of.step(simd, &mut of_state, sequence.bytes[1]);
            writer.put(bits, count);
            let (bits, count) = ml.step(simd, &mut ml_state, sequence.bytes[2]);
            writer.put(bits, count);
            let (bits, count) = ll.step(simd, &mut ll_state, sequence.bytes[0]);
            writer.put(bits, count);
            if writer.pending() + sequence.extra_bits() < 64 {
                writer.put(sequence.extra, sequence.extra_bits());
                // SAFETY: there is room for the batch, and the pending bits were just checked.
                unsafe { writer.flush_unchecked() };
            } else {
                unlikely();
                put_long(&mut writer, sequence);
            }
        }
    }
    ml.finish(ml_state, &mut writer);
    of.finish(of_state, &mut writer);
    ll.finish(ll_state, &mut writer);
    writer.mark();
}

/// Puts extra bits however many there are.
#[inline(always)]
fn put_long(writer: &mut BitWriter, sequence: &Coded) {
    let low_bits = sequence.extra_bits().min(32);
    writer.flush();
    writer.put(sequence.extra & 0xffff_ffff, low_bits);
    writer.flush();
    writer.put(sequence.extra >> 32, sequence.extra_bits() - low_bits);
    writer.flush();
}
