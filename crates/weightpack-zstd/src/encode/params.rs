//! What each level means.

use super::{CompressOptions, effective_level};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Strategy {
    Fast { step: usize },
    DoubleFast,
}

/// Everything that shapes the output, fixed for a frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Params {
    pub strategy: Strategy,
    pub window_log: u32,
    /// The logarithm of the entries in the main table, and the bytes that it hashes.
    pub table_log: u32,
    pub hash_bytes: u32,
    /// The same for the table of eight-byte strings; 0 if there is none.
    pub long_log: u32,
    /// Whether literals may be Huffman coded.
    pub huffman: bool,
    /// How many symbols, roughly, lie between the places where a block may be split.
    pub split_every: usize,
}

impl Params {
    /// The parameters for `size` bytes, if that is known.
    pub fn new(options: &CompressOptions, size: Option<u64>) -> Self {
        let level = effective_level(options.level);
        let (strategy, window_log, table_log, hash_bytes, long_log) = match level {
            ..0 => (Strategy::Fast { step: 1 + level.unsigned_abs() as usize }, 19, 14, 6, 0),
            1 => (Strategy::Fast { step: 2 }, 19, 15, 6, 0),
            2 => (Strategy::Fast { step: 2 }, 20, 16, 6, 0),
            _ => (Strategy::DoubleFast, 21, 16, 5, 17),
        };
        let dictionary_len = options.dictionary.as_ref().map_or(0, |dictionary| dictionary.content().len());
        let span = size.map_or(u64::MAX, |size| size.saturating_add(dictionary_len as u64));
        let span_log = (span.max(1 << 10) - 1).ilog2() + 1;
        let window_log = options.window_log.unwrap_or(window_log).min(span_log);
        Self {
            strategy,
            window_log,
            table_log: table_log.min(window_log + 1),
            hash_bytes,
            long_log: long_log.min(window_log + 1),
            huffman: level > 0,
            split_every: 8192,
        }
    }

    pub fn window(&self) -> usize {
        1 << self.window_log
    }

    pub fn block_size(&self) -> usize {
        self.window().min(crate::format::MAX_BLOCK_SIZE)
    }

    /// A frame is cut into jobs of this size, which share nothing but the text. The cut does not depend on
    /// the number of threads, so neither does the output.
    pub fn job_size(&self) -> usize {
        (self.window().min(4 << 20) * 8).max(self.window() * 2).max(4 << 20)
    }

    /// The part of a dictionary that the window reaches.
    pub fn usable<'a>(&self, dictionary: &'a crate::Dictionary) -> &'a [u8] {
        let content = dictionary.content();
        &content[content.len().saturating_sub(self.window())..]
    }

    pub fn tables(&self) -> usize {
        1 + usize::from(self.long_log > 0)
    }
}
