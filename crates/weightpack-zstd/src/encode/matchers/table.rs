//! Hash tables of tagged positions.
//!
//! An entry is a *stamp*: the position plus 32 bits of hash that did not choose the slot, wrapping. The
//! difference of two stamps in a slot is their distance if the strings are the same, and a random word if not.
//! One comparison thus rejects nearly all candidates that are too far or unlike, without touching the text. A
//! distance is only a guess, to be checked against the text; in return no table ever overflows.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use crate::cpu::pinned;

/// The farthest that stamps are trusted: one unlike candidate in 256 then passes for a like one.
pub(in crate::encode) const MAX_REACH: usize = 1 << 24;

/// Turns the first few bytes of a word into a key.
#[derive(Clone, Copy, Default)]
struct Hash {
    multiplier: u64,
    shift: u32,
}

impl Hash {
    /// A hash of `bytes` bytes, from 4 to 8, for `1 << log` slots.
    fn new(bytes: u32, log: u32) -> Self {
        // Shifting the multiplier pushes the bytes that do not count out of the product.
        Self { multiplier: 0x9e37_79b9_7f4a_7c15 << (64 - 8 * bytes), shift: 32 - log }
    }

    /// The slot's number, and the hash for its stamp.
    #[inline(always)]
    fn key(self, word: u64) -> (usize, u32) {
        let key = word.wrapping_mul(self.multiplier) >> self.shift;
        ((key >> 32) as usize, key as u32)
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u32; 16]);

/// Slots of one or more entries, aligned to cache lines.
#[derive(Default)]
pub(super) struct Table {
    lines: Vec<CacheLine>,
    hash: Hash,
    ways: usize,
}

impl Table {
    /// Makes `1 << log` entries, in slots of `ways`, that know nothing before `position`.
    pub fn reset(&mut self, log: u32, ways: usize, hash_bytes: u32, position: usize) {
        assert!(ways.is_power_of_two() && log >= 6);
        (self.hash, self.ways) = (Hash::new(hash_bytes, log - ways.ilog2()), ways);
        self.lines.clear();
        self.lines.reserve_exact(1 << (log - 4));
        self.lines.resize(1 << (log - 4), CacheLine([position as u32; 16]));
    }

    pub fn ways(&self) -> usize {
        self.ways
    }

    pub fn entries(&self) -> usize {
        self.lines.len() * 16
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        for entry in self.lines.iter_mut().flat_map(|line| &mut line.0) {
            *entry = entry.wrapping_sub(dropped as u32);
        }
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.lines.clone_from(&other.lines);
        (self.hash, self.ways) = (other.hash, other.ways);
    }

    /// Undoes the entry of positions in `text` into what was a copy of `original`.
    pub fn restore(&mut self, original: &Self, text: &[u8]) {
        if text.len() * self.ways.max(8) >= self.entries() {
            return self.copy_from(original);
        }
        let slots = text.windows(8).map(|word| self.hash.key(crate::bits::little_endian(word)).0);
        if self.ways == 1 {
            slots
                .for_each(|slot| self.lines[slot / 16].0[slot % 16] = original.lines[slot / 16].0[slot % 16]);
        } else {
            let lines = slots.flat_map(|slot| (slot * self.ways / 16..).take(self.ways.div_ceil(16)));
            lines.for_each(|line| self.lines[line] = original.lines[line]);
        }
    }

    #[inline(always)]
    pub fn slots<const WAYS: usize>(&mut self) -> Slots<'_, WAYS> {
        assert_eq!(self.ways, WAYS);
        Slots { first: self.lines.as_mut_ptr().cast(), hash: self.hash, table: PhantomData }
    }
}

/// A [`Table`] with its shape held in registers.
pub(super) struct Slots<'a, const WAYS: usize> {
    first: *mut [u32; WAYS],
    hash: Hash,
    table: PhantomData<&'a mut Table>,
}

impl<const WAYS: usize> Slots<'_, WAYS> {
    /// The slot for the bytes that `word` starts with, and their stamp at `position`.
    #[inline(always)]
    pub fn find(&mut self, word: u64, position: usize) -> (&mut [u32; WAYS], u32) {
        let (slot, hash) = self.hash.key(word);
        // SAFETY: `Table::reset` made the hash for this number of slots.
        (unsafe { &mut *self.first.add(slot) }, hash.wrapping_add(position as u32))
    }

    #[inline(always)]
    pub fn prefetch(&self, word: u64) {
        let slot = self.first.wrapping_add(self.hash.key(word).0).cast::<u32>();
        for line in 0..WAYS.div_ceil(16) {
            crate::cpu::prefetch(slot.wrapping_add(16 * line));
        }
    }
}

impl Slots<'_, 1> {
    /// Enters `position`, and returns the likely distance to the last like it, or a random word.
    #[inline(always)]
    pub fn swap(&mut self, word: u64, position: usize) -> usize {
        let ([entry], stamp) = self.find(word, position);
        let distance = stamp.wrapping_sub(std::mem::replace(entry, stamp));
        pinned(distance as usize)
    }

    #[inline(always)]
    pub fn enter(&mut self, word: u64, position: usize) {
        let ([entry], stamp) = self.find(word, position);
        *entry = stamp;
    }
}
