//! Compression.

mod entropy;
mod header;
mod job;
mod matchers;
mod oneshot;
mod optimal;
mod params;
mod parse;
mod parser;
mod stream;
mod train;
mod workers;

pub use oneshot::{Compressor, compress};
pub(crate) use stream::StreamEncoder;
pub use train::{TrainOptions, train_dictionary};

use std::ops::RangeInclusive;

use crate::Dictionary;
use crate::error::{Error, Result};

/// The fastest level. `zstd --fast=N` is level `-N`.
pub const MIN_LEVEL: i32 = -7;
/// The level that 0 stands for.
pub const DEFAULT_LEVEL: i32 = 3;
/// The strongest level. Higher ones act as this.
pub const MAX_LEVEL: i32 = 22;
/// The values that [`CompressOptions::window_log`] takes.
pub const WINDOW_LOGS: RangeInclusive<u32> = 10..=30;

/// The level that `level` acts as. Every level is accepted.
///
/// ```
/// assert_eq!([-50, 0, 5, 30].map(weightpack_zstd::effective_level), [-7, 3, 5, 22]);
/// ```
pub fn effective_level(level: i32) -> i32 {
    if level == 0 { DEFAULT_LEVEL } else { level.clamp(MIN_LEVEL, MAX_LEVEL) }
}

/// How to compress. Each setter returns the changed options.
#[derive(Clone, Debug)]
#[must_use]
pub struct CompressOptions {
    level: i32,
    window_log: Option<u32>,
    long_matches: bool,
    dictionary: Option<Dictionary>,
    checksum: bool,
    declare_size: bool,
    threads: usize,
    rsyncable: bool,
    is_patch: bool,
    portable: bool,
}

impl Default for CompressOptions {
    fn default() -> Self {
        Self::new(DEFAULT_LEVEL)
    }
}

impl CompressOptions {
    /// The given level (see [`effective_level`]), on one thread, with no dictionary and no checksum.
    pub fn new(level: i32) -> Self {
        Self {
            level,
            window_log: None,
            long_matches: false,
            dictionary: None,
            checksum: false,
            declare_size: true,
            threads: 1,
            rsyncable: false,
            is_patch: false,
            portable: false,
        }
    }

    /// Limits offsets to `1 << log` bytes instead of what the level would choose; see [`WINDOW_LOGS`].
    ///
    /// Decoders must be told to accept more than 27. Below level 20, only [`Self::long_matches`] looks farther than
    /// 16 MiB.
    pub fn window_log(self, log: u32) -> Self {
        Self { window_log: Some(log), ..self }
    }

    /// Whether to look for long repeats over the whole window too, as `zstd --long` does. The window is then
    /// 128 MiB unless it is set.
    pub fn long_matches(self, long_matches: bool) -> Self {
        Self { long_matches, ..self }
    }

    /// Compresses with a dictionary, which the decoder will need too.
    pub fn dictionary(self, dictionary: Dictionary) -> Self {
        Self { dictionary: Some(dictionary), ..self }
    }

    /// Whether frames end with a checksum of their content.
    pub fn checksum(self, checksum: bool) -> Self {
        Self { checksum, ..self }
    }

    /// Whether frames declare the size of their content when it is known, as they do by default.
    pub fn declare_size(self, declare_size: bool) -> Self {
        Self { declare_size, ..self }
    }

    /// Uses up to this many threads on a large input; 0 means one for each core. The output is the same.
    pub fn threads(self, threads: usize) -> Self {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        Self { threads: if threads == 0 { cores() } else { threads }, ..self }
    }

    /// Makes a stream a patch, as `zstd --patch-from` does: the reference is a raw dictionary, and long matches reach as
    /// much of it as the window holds.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn patch_from(self, reference: Vec<u8>) -> Self {
        Self { is_patch: true, ..self.long_matches(true).dictionary(Dictionary::raw(reference)) }
    }

    /// Whether a stream starts afresh at places that its content chooses, as with `zstd --rsyncable`. A change in
    /// the content then changes only the next few megabytes of the frame.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn rsyncable(self, rsyncable: bool) -> Self {
        Self { rsyncable, ..self }
    }

    /// Whether to keep to the target's baseline instructions even where the processor has more. The output
    /// is the same.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn portable(self, portable: bool) -> Self {
        Self { portable, ..self }
    }

    /// The dictionary's content, if a stream is to treat it as earlier content, which long matches can reach.
    fn patch_reference(&self) -> Option<&[u8]> {
        let content = self.dictionary.as_ref()?.content();
        (self.is_patch && !content.is_empty()).then_some(content)
    }

    fn validate(&self) -> Result<()> {
        match self.window_log {
            Some(log) if !WINDOW_LOGS.contains(&log) => {
                Err(Error::InvalidOption("the window log must be from 10 to 30"))
            }
            _ => Ok(()),
        }
    }
}
