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
            5 => ItemError::OutputTooSmall { len: task.output_len as usize },
            6 => corrupt("the content is not the size that the frame declares"),
            7 => corrupt("a block decodes to too many bytes"),
            8 => corrupt("the sequences do not match their block"),
            9 => corrupt("an FSE table is invalid"),
            10 => corrupt("a block repeats a table that was never given"),
            11 => corrupt("the sections of a block do not fit it"),
            12 => corrupt("a block is larger than its frame allows, or of no known type"),
            13 => corrupt("the frame header is invalid"),
            14 => corrupt("the input was written to while it was decoded"),
            15 => ItemError::NeedsDictionary { id: self.len as u32 },
            16 => ItemError::Truncated(format),
            _ => ItemError::UnknownMagic(format),
        })
    }
}
