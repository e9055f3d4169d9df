//! Hash tables of tagged positions.
//!
//! An entry is a *stamp*: `(position << 8) + key`, wrapping, where the key is the slot's number followed
//! by eight more bits of hash. The difference of two stamps of one slot, rotated right by eight, is their
//! distance if those bits agree and at least 2^24 if not. One comparison thus rejects candidates that are
//! too far or unlike, without touching the text. Positions wrap at 2^24, so a distance is only a guess, to
//! be checked against the text; in return no table ever overflows.
#![allow(unsafe_code)]

use std::marker::PhantomData;

/// The farthest that a stamp can point.
pub(in crate::encode) const MAX_REACH: usize = (1 << 24) - 1;

/// Turns the first few bytes of a word into a key.
#[derive(Clone, Copy, Default)]
pub(super) struct Hash {
    multiplier: u64,
    shift: u32,
}

impl Hash {
    /// A hash of `bytes` bytes, from 4 to 8, for `1 << log` slots.
    fn new(bytes: u32, log: u32) -> Self {
        // Shifting the multiplier pushes the bytes that do not count out of the product.
        Self { multiplier: 0x9e37_79b9_7f4a_7c15 << (64 - 8 * bytes), shift: 64 - 8 - log }
    }

    #[inline(always)]
    pub fn key(self, word: u64) -> usize {
        (word.wrapping_mul(self.multiplier) >> self.shift) as usize
    }
}

#[inline(always)]
pub(super) fn stamp(position: usize, key: usize) -> u32 {
    (position << 8).wrapping_add(key) as u32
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
        self.lines.resize(1 << (log - 4), CacheLine([stamp(position, 0); 16]));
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
            *entry = entry.wrapping_sub(stamp(dropped, 0));
        }
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.lines.clone_from(&other.lines);
        (self.hash, self.ways) = (other.hash, other.ways);
    }

    /// Undoes the entry of positions in `text` into what was a copy of `original`.
    pub fn restore(&mut self, original: &Self, text: &[u8]) {
        let slot_lines = self.ways.div_ceil(16);
        if text.len() * slot_lines >= self.lines.len() {
            return self.copy_from(original);
        }
        for word in text.windows(8) {
            let first = (self.hash.key(crate::bits::little_endian(word)) >> 8) * self.ways / 16;
            for line in first..first + slot_lines {
                self.lines[line] = original.lines[line];
            }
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
        let key = self.hash.key(word);
        // SAFETY: `Table::reset` made the hash for this number of slots.
        (unsafe { &mut *self.first.add(key >> 8) }, stamp(position, key))
    }

    #[inline(always)]
    pub fn prefetch(&self, word: u64) {
        let slot = self.first.wrapping_add(self.hash.key(word) >> 8).cast::<u32>();
        for line in 0..WAYS.div_ceil(16) {
            crate::cpu::prefetch(slot.wrapping_add(16 * line));
        }
    }
}

impl Slots<'_, 1> {
    /// Enters `position`, and returns the likely distance to the last like it, or at least 2^24.
    #[inline(always)]
    pub fn swap(&mut self, word: u64, position: usize) -> usize {
        let ([entry], stamp) = self.find(word, position);
        stamp.wrapping_sub(std::mem::replace(entry, stamp)).rotate_right(8) as usize
    }
}
