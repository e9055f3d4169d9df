//! Hash tables of tagged positions.
//!
//! An entry is a *stamp*: the position plus 32 bits of hash that did not choose the slot, wrapping. The
//! difference of two stamps in a slot is their distance if the strings are the same, and a random word if not.
//! One comparison thus rejects nearly all candidates that are too far or unlike, without touching the text. A
//! distance is only a guess, to be checked against the text; in return no table ever overflows.
#![allow(unsafe_code)]

use crate::hint::opaque;

/// The writes to a copy of a table that are tracked, to be undone one by one.
const MAX_TRACKED: usize = 4096;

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
    /// The slots written since this became a copy of another table, while they are few and known.
    written: Vec<u32>,
    tracked: bool,
}

impl Table {
    /// Makes `1 << log` entries, in slots of `ways`, that know nothing before `position`.
    pub fn reset(&mut self, log: u32, ways: usize, hash_bytes: u32, position: usize) {
        assert!(ways.is_power_of_two() && log >= 6);
        (self.hash, self.ways) = (Hash::new(hash_bytes, log - ways.ilog2()), ways);
        self.tracked = false;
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
        self.tracked = false;
        for entry in self.lines.iter_mut().flat_map(|line| &mut line.0) {
            *entry = entry.wrapping_sub(dropped as u32);
        }
    }

    /// Becomes a copy of `original`, which must be the same table at every call.
    pub fn rewind(&mut self, original: &Self) {
        if self.tracked && self.written.len() < MAX_TRACKED {
            let (lines, slots) = (self.ways.div_ceil(16), self.written.iter().map(|&slot| slot as usize));
            for slot in slots {
                let first = slot * self.ways / 16;
                match self.ways {
                    1 => self.lines[first].0[slot % 16] = original.lines[first].0[slot % 16],
                    _ => (first..first + lines).for_each(|line| self.lines[line] = original.lines[line]),
                }
            }
        } else {
            self.lines.clone_from(&original.lines);
            (self.hash, self.ways) = (original.hash, original.ways);
        }
        self.written.clear();
        self.written.reserve_exact(MAX_TRACKED);
        self.tracked = true;
    }

    /// Whether it is worth tracking the writes for `len` more bytes.
    pub fn tracks(&self, len: usize) -> bool {
        self.tracked && len <= 2 * MAX_TRACKED
    }

    #[inline(always)]
    pub fn slots<const WAYS: usize, const TRACK: bool>(&mut self) -> Slots<'_, WAYS, TRACK> {
        assert_eq!(self.ways, WAYS);
        self.tracked &= TRACK;
        Slots { first: self.lines.as_mut_ptr().cast(), hash: self.hash, written: &mut self.written }
    }
}

/// A [`Table`] with its shape held in registers.
pub(super) struct Slots<'a, const WAYS: usize, const TRACK: bool> {
    first: *mut [u32; WAYS],
    hash: Hash,
    written: &'a mut Vec<u32>,
}

impl<const WAYS: usize, const TRACK: bool> Slots<'_, WAYS, TRACK> {
    /// The slot for the bytes that `word` starts with, and their stamp at `position`.
    #[inline(always)]
    pub fn find(&mut self, word: u64, position: usize) -> (&mut [u32; WAYS], u32) {
        let (slot, hash) = self.hash.key(word);
        if TRACK && self.written.len() < MAX_TRACKED.min(self.written.capacity()) {
            self.written.push(slot as u32);
        }
        // SAFETY: `Table::reset` made the hash for this number of slots.
        (unsafe { &mut *self.first.add(slot) }, hash.wrapping_add(position as u32))
    }

    #[inline(always)]
    pub fn prefetch(&self, word: u64) {
        let slot = self.first.wrapping_add(self.hash.key(word).0).cast::<u32>();
        for line in 0..WAYS.div_ceil(16) {
            crate::hint::prefetch(slot.wrapping_add(16 * line));
        }
    }
}

impl<const TRACK: bool> Slots<'_, 1, TRACK> {
    /// Enters `position`, and returns the likely distance to the last like it, or a random word.
    #[inline(always)]
    pub fn swap(&mut self, word: u64, position: usize) -> usize {
        let ([entry], stamp) = self.find(word, position);
        let distance = stamp.wrapping_sub(std::mem::replace(entry, stamp));
        opaque(distance as usize)
    }

    #[inline(always)]
    pub fn enter(&mut self, word: u64, position: usize) {
        let ([entry], stamp) = self.find(word, position);
        *entry = stamp;
    }
}
