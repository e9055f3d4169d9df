//! What the host and the decode kernels tell each other. `zstd_records.cuh` has the kernels' side.

use bytemuck::{Pod, Zeroable};

use crate::standard::{Format, ItemError};

/// The sizes of the records that only kernels look into.
pub const BLOCK_LEN: usize = 144;
pub const CARRY_LEN: usize = 1088;
pub const SEQUENCE_LEN: usize = 8;
pub const LINK_LEN: usize = 4;

pub const GOOD: u32 = 0;
pub const BAD_CHECKSUM: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    pub input: u64,
    pub input_len: u64,
    pub input_left: u64,
    pub output: u64,
    pub output_len: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Survey {
    pub consumed: u64,
    pub blocks: u32,
    pub sequences: u32,
    pub chained: u32,
    pub widest: u32,
    pub finished: u32,
    pub status: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    pub task: u32,
    pub first_block: u32,
    pub blocks: u32,
    pub first_sequence: u32,
    pub sequences: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Outcome {
    /// The bytes decoded so far, or the dictionary that is needed.
    pub len: u64,
    pub status: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LongFrame {
    pub content: u64,
    pub len: u64,
    pub piece: u32,
    pub checksum: u32,
}

/// The start of a `Carry`: the frame that a round ended in, and positions in the output.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CarryHead {
    declared: u64,
    most: u32,
    flags: u32,
    pub produced: u64,
    pub frame_start: u64,
}

impl CarryHead {
    const FIRST: u32 = 1;
    const CONTENT_CHECKSUM: u32 = 4;
    const OPEN: u32 = 64;
    const WINDOW_SHIFT: u32 = 8;
    const UNDECLARED: u64 = u64::MAX;

    /// Whether some blocks of a frame have been decoded, and more are to come.
    pub fn is_open(&self) -> bool {
        self.flags & (Self::OPEN | Self::FIRST) == Self::OPEN
    }

    pub fn has_checksum(&self) -> bool {
        self.flags & Self::CONTENT_CHECKSUM != 0
    }

    /// How far back the frame's matches may reach.
    pub fn window(&self, format: Format) -> u64 {
        let descriptor = self.flags >> Self::WINDOW_SHIFT;
        match format {
            Format::Zstd => (u64::from(8 + (descriptor & 7)) << (7 + (descriptor >> 3))).min(self.declared),
            _ => 64 << 10,
        }
    }

    /// Makes it seem that the output and the frame both started at most `len` bytes ago.
    pub fn keep(&mut self, len: u64) {
        let so_far = self.produced - self.frame_start;
        (self.produced, self.frame_start) = (so_far.min(len), 0);
        if self.is_open() && self.declared != Self::UNDECLARED {
            self.declared -= so_far - self.produced;
        }
    }
}

impl Survey {
    pub fn failure(&self) -> Option<Outcome> {
        (self.status != GOOD).then_some(Outcome { len: self.consumed, status: self.status, unused: 0 })
    }
}

impl Outcome {
    pub fn result(self, format: Format, task: &Task) -> Result<usize, ItemError> {
        let corrupt = |reason| ItemError::Corrupt(format, reason);
        Err(match self.status {
            GOOD => return Ok(self.len as usize),
            BAD_CHECKSUM => ItemError::ChecksumMismatch(format),
            2 => corrupt("a match starts before the content, or needs a dictionary"),
            3 => corrupt("a Huffman stream does not match its number of literals"),
            4 => corrupt("the Huffman weights do not make a prefix code"),
            5 => ItemError::OutputTooLarge { limit: task.output_len as usize },
            6 => corrupt("the content is not the size that the frame declares"),
            7 => corrupt("a block decodes to too many bytes"),
            8 => corrupt("the sequences do not match their block"),
            9 => corrupt("an FSE table is invalid"),
            10 => corrupt("a block repeats a table that was never given"),
            11 => corrupt("the sections of a block do not fit it"),
            12 => corrupt("a block is larger than its frame allows, or of no known type"),
            13 => corrupt("the frame header is invalid"),
            14 => corrupt("the input was written to while it was decoded"),
            15 => ItemError::MissingDictionary { needed: self.len as u32 },
            16 => ItemError::Truncated(format),
            _ => ItemError::UnknownMagic(format),
        })
    }
}
