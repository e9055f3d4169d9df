//! The steps in plain Rust.

use std::hint::select_unpredictable;

use super::{Readers, SlotList, Writer, prefetch_share, window};
use crate::chunk::LANES;
use crate::rows::Symbols;
use crate::table::{PRECISION, SLOTS, WIDE};

pub(super) fn decode<const N: usize>(
    slots: &[u32; SLOTS],
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    for (block, (reader, symbols)) in readers.blocks.iter_mut().zip(symbols).enumerate() {
        let mut states: [u32; LANES] =
            std::array::from_fn(|lane| u32::from(reader.high[lane]) << 16 | u32::from(reader.low[lane]));
        for (number, step) in symbols.iter_mut().enumerate() {
            prefetch_share(&readers.upcoming, block, number);
            let words = window(readers.payload, reader.at)?.as_chunks::<2>().0;
            let mut used = 0;
            for (state, symbol) in states.iter_mut().zip(step) {
                let entry = slots[*state as usize % SLOTS];
                *symbol = entry as u8;
                let next = (entry >> 20) * (*state >> PRECISION) + (entry >> 8 & 4095);
                let refilled = next << 16 | u32::from(u16::from_le_bytes(words[used % LANES]));
                *state = select_unpredictable(next < 1 << 16, refilled, next);
                used += usize::from(next < 1 << 16);
            }
            reader.at += 2 * used;
        }
        reader.low = states.map(|state| state as u16);
        reader.high = states.map(|state| (state >> 16) as u16);
    }
    Some(())
}

pub(super) fn encode(table: &SlotList, writer: &mut Writer<'_>) {
    // With a state under frequency * 2^20, multiplying by this and dropping 44 bits divides exactly, and
    // the product fits 64 bits.
    let reciprocals: [u64; WIDE] =
        table.entries.map(|entry| (1u64 << 44).div_ceil(u64::from(entry & 0xffff).max(1)));
    let mut start = writer.start;
    for step in writer.symbols.iter().rev() {
        for (state, &symbol) in writer.states.iter_mut().zip(step).rev() {
            let entry = table.entries[usize::from(symbol)];
            let (first, frequency) = (entry >> 16, entry & 0xffff);
            let full = *state >> 20 >= frequency;
            writer.words[start - 1] = *state as u16;
            start -= usize::from(full);
            let rest = select_unpredictable(full, *state >> 16, *state);
            let quotient = ((u64::from(rest) * reciprocals[usize::from(symbol)]) >> 44) as u32;
            let slot = table.slots[(rest - quotient * frequency + first) as usize % SLOTS];
            *state = quotient << PRECISION | u32::from(slot);
        }
    }
    writer.start = start;
}
