//! What each level means.

use super::{CompressOptions, effective_level};

/// The window of [`CompressOptions::long_matches`], unless one is set.
const LONG_WINDOW_LOG: u32 = 27;
/// The farthest that a hash table's stamps are trusted: one unlike candidate in 256 then passes for a like one.
const MAX_REACH_LOG: u32 = 24;
/// From this level on, the window is over the 8 MiB that RFC 8878 asks every decoder to accept.
const FIRST_ULTRA_LEVEL: i32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Strategy {
    Fast { step: usize },
    DoubleFast,
    Greedy { ways: usize },
    Lazy { ways: usize, patience: usize, good: usize },
    Optimal(Effort),
}

/// How hard the optimal strategy tries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Effort {
    /// The most nodes that the search at one position visits.
    pub depth: u32,
    /// A match of this length is taken without weighing others. It is at most [`Self::MAX_SUFFICIENT`].
    pub sufficient: usize,
    /// The bytes between updates of the prices.
    pub interval: usize,
    /// One block in this many is also parsed with other prices.
    pub trial_every: usize,
}

impl Effort {
    pub const MAX_SUFFICIENT: usize = 1024;

    fn new(level: i32, depth: u32, sufficient: usize) -> Self {
        let (interval, trial_every) = match level {
            ..=15 => (2048, 12),
            16..=17 => (1024, 8),
            18..=19 => (1024, 5),
            _ => (1024, 1),
        };
        Self { depth, sufficient, interval, trial_every }
    }

    /// The bytes by which the search tells positions apart.
    pub fn compared(&self) -> usize {
        2 * self.sufficient
    }
}

/// Everything that shapes the output, fixed for a frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Params {
    pub strategy: Strategy,
    pub window_log: u32,
    /// How far back the strategy looks. Only long matches come from the rest of the window.
    pub reach: usize,
    pub long_matches: bool,
    /// The logarithm of the entries in the main table, and the bytes that it hashes.
    pub table_log: u32,
    pub hash_bytes: u32,
    /// The same for the table of eight-byte strings; 0 if there is none.
    pub long_log: u32,
    /// Whether literals may be Huffman coded.
    pub huffman: bool,
    /// How many symbols, roughly, lie between the places where a block may be split.
    pub split_every: usize,
    /// What a split must save, in bits. It pays for the headers and for the decoder's time with new tables.
    pub split_price: f32,
}

impl Params {
    /// The parameters for `size` bytes, if that is known.
    pub fn new(options: &CompressOptions, size: Option<u64>) -> Self {
        use Strategy::*;
        let level = effective_level(options.level);
        let dictionary_len = options.dictionary.as_ref().map_or(0, |dictionary| dictionary.content().len());
        let span = size.map_or(u64::MAX, |size| size.saturating_add(dictionary_len as u64));
        let span_log = (span.max(1 << 10) - 1).ilog2() + 1;

        // Rows of a small input stay in the cache, so it can afford longer ones.
        let ways = |ways: usize| if span_log <= 18 { 2 * ways } else { ways };
        let lazy = |ways, patience, good| Lazy { ways, patience, good };
        let optimal = |depth, sufficient| Optimal(Effort::new(level, depth, sufficient));
        let (strategy, usual_window_log, table_log, long_log) = match level {
            ..=0 => (Fast { step: 1 + level.unsigned_abs() as usize }, 19, 14, 0),
            1 => (Fast { step: 2 }, 19, if dictionary_len > 0 { 15 } else { 14 }, 0),
            2 if span_log == 18 => (DoubleFast, 20, 14, 14),
            2 => (Fast { step: 2 }, 20, 16, 0),
            3 if span_log <= 17 => (DoubleFast, 21, span_log.clamp(12, 15), 16),
            3 => (DoubleFast, 21, 16, 17),
            4 => (Greedy { ways: ways(8) }, 21, 19, 0),
            5 if span_log <= 14 => (lazy(16, 1, 64), 21, 19, 0),
            5 => (lazy(ways(8), 1, 6), 21, 19, 0),
            6 => (lazy(ways(8), 1, 32), 21, 19, 0),
            7 => (lazy(ways(16), 1, 64), 21, 20, 0),
            8 => (lazy(ways(16), 2, 128), 21, 20, 0),
            9 => (lazy(ways(16), 2, 512), 22, 21, 0),
            10 => (lazy(ways(32), 2, 1024), 22, 22, 0),
            11 => (lazy(64, 2, 1024), 22, 22, 0),
            12 => (lazy(64, 3, 1024), 22, 23, 0),
            13 => (optimal(16, 48), 22, 22, 0),
            14 => (optimal(20, 64), 22, 22, 0),
            15 => (optimal(24, 96), 22, 22, 0),
            16 => (optimal(32, 128), 22, 22, 0),
            17 => (optimal(32, 192), 23, 22, 0),
            18 => (optimal(48, 256), 23, 22, 0),
            19 => (optimal(64, 512), 23, 22, 0),
            20 => (optimal(128, 512), 25, 23, 0),
            21 => (optimal(256, 768), 26, 24, 0),
            _ => (optimal(512, 1024), 27, 24, 0),
        };
        // Short matches pay where offsets are short, or where literals are not coded.
        let hash_bytes = match (level, span_log) {
            (1, 19..) => 7,
            (..=2, 19..) | (1, 15..) => 6,
            (..=1, _) | (2, 15..) | (_, 19..) | (3, 15..=17) | (4..=6, 18) => 5,
            _ => 4,
        };
        let default_log = if options.long_matches { LONG_WINDOW_LOG } else { usual_window_log };
        let window_log = options.window_log.unwrap_or(default_log).min(span_log);
        // Trees take eight bytes for each that they reach, so the largest windows leave their far half to long matches.
        let is_ultra = level >= FIRST_ULTRA_LEVEL;
        let reach_log = window_log.min(match options.long_matches {
            _ if is_ultra => usual_window_log - 1,
            true => usual_window_log,
            false => MAX_REACH_LOG,
        });
        Self {
            strategy,
            window_log,
            reach: 1 << reach_log,
            long_matches: options.long_matches || is_ultra && window_log > reach_log,
            table_log: table_log.min(window_log + 1),
            hash_bytes,
            long_log: long_log.min(window_log + 1),
            huffman: level > 0,
            split_every: match level {
                ..4 => 8192,
                4..13 => 2048,
                _ => 1024,
            },
            split_price: if level < 13 { 400.0 } else { 200.0 },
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
        let usual = (8 * self.reach).clamp(8 << 20, 32 << 20);
        // A job first enters all the text within reach, which with trees takes half as long as to compress it.
        if matches!(self.strategy, Strategy::Optimal(_)) { usual.max(4 * self.reach) } else { usual }
    }

    /// The part of a dictionary that the strategy reaches.
    pub fn usable<'a>(&self, dictionary: &'a crate::Dictionary) -> &'a [u8] {
        let content = dictionary.content();
        &content[content.len().saturating_sub(self.reach)..]
    }

    pub fn tables(&self) -> usize {
        1 + usize::from(self.long_log > 0)
    }
}
