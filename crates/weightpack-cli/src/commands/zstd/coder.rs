//! The codec, set up as the flags and the environment ask.

use std::io::Read;
use std::str::FromStr;

use weightpack::{Error, Result};
use weightpack_zstd::{
    CompressOptions, CompressReader, DEFAULT_LEVEL, DEFAULT_MAX_WINDOW, DecompressOptions, DecompressReader,
    Dictionary, WINDOW_LOGS, effective_level,
};

use super::errors::{about, refuse};
use super::frames::PassThrough;
use crate::arguments::Zstd;
use crate::console::{printable, warn};

/// The highest level without `--ultra`.
const MAX_USUAL_LEVEL: i32 = 19;

pub enum Coder {
    Compress(CompressOptions),
    Decompress(DecompressOptions),
}

impl Coder {
    pub fn new(arguments: &Zstd) -> Result<Self> {
        if arguments.decompress || arguments.test {
            Ok(Self::Decompress(decompress_options(arguments)?))
        } else {
            Ok(Self::Compress(compress_options(arguments)?))
        }
    }

    /// A reader of what the input becomes. `len` is the input's length, if that is known.
    pub fn reader<'a>(
        &self,
        input: impl Read + 'a,
        len: Option<u64>,
        pass_through: bool,
    ) -> Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Compress(options) => Box::new(CompressReader::new(input, options.clone(), len)?),
            Self::Decompress(options) if pass_through => Box::new(PassThrough::new(input, options.clone())),
            Self::Decompress(options) => Box::new(DecompressReader::with_options(input, options.clone())),
        })
    }
}

/// The level that the flags or the environment ask for, or the nearest that they allow.
pub fn level(arguments: &Zstd) -> i32 {
    let coding = &arguments.coding;
    let asked = match (coding.fast, coding.level) {
        (Some(fast), _) => -i32::from(fast.max(1)),
        (None, Some(level)) => i32::from(level),
        (None, None) => number_in_variable("ZSTD_CLEVEL", arguments).unwrap_or(DEFAULT_LEVEL),
    };
    let needs_ultra = asked > MAX_USUAL_LEVEL && !coding.ultra;
    let level = if needs_ultra { MAX_USUAL_LEVEL } else { effective_level(asked) };
    if arguments.quiet == 0 && level != asked && asked != 0 {
        warn(format_args!(
            "level {asked} acts as {level}{}",
            if needs_ultra { " without --ultra" } else { "" }
        ));
    }
    level
}

fn compress_options(arguments: &Zstd) -> Result<CompressOptions> {
    let (coding, level) = (&arguments.coding, level(arguments));
    if arguments.quiet == 0 && arguments.tuning.adapt.is_some() {
        warn(format_args!("--adapt does nothing here: the level stays {level}"));
    }
    let threads = match coding.threads {
        Some(threads) => threads,
        None if coding.single_thread => 1,
        None => number_in_variable("ZSTD_NBTHREADS", arguments).unwrap_or(1),
    };
    let mut options = CompressOptions::new(level)
        .threads(threads)
        .checksum(!coding.no_check)
        .declare_size(!coding.no_content_size)
        .rsyncable(coding.rsyncable);

    let max_window_log = *WINDOW_LOGS.end();
    let mut window_log = coding.long;
    if let Some(path) = &coding.patch_from {
        let len = std::fs::metadata(path).map_err(about(path))?.len();
        if len >= 1 << max_window_log {
            return Err(refuse(path, "the reference of a patch must be under 1 GiB"));
        }
        window_log = window_log.max(Some(patch_window(len).ilog2()));
        options = options.patch_from(std::fs::read(path).map_err(about(path))?);
    }
    if let Some(log) = window_log {
        options = options.long_matches(true).window_log(log.min(max_window_log));
    }
    if let Some(dictionary) = dictionary(arguments)? {
        options = options.dictionary(dictionary);
    }
    Ok(options)
}

fn decompress_options(arguments: &Zstd) -> Result<DecompressOptions> {
    let coding = &arguments.coding;
    let mut options = DecompressOptions::new().verify_checksums(!coding.no_check);
    let mut max_window = DEFAULT_MAX_WINDOW.max(1 << coding.long.unwrap_or(0));
    if let Some(dictionary) = dictionary(arguments)? {
        options = options.dictionary(dictionary);
    }
    if let Some(path) = &coding.patch_from {
        let reference = std::fs::read(path).map_err(about(path))?;
        max_window = max_window.max(patch_window(reference.len() as u64));
        options = options.dictionary(Dictionary::raw(reference));
    }
    // As in zstd(1), a limit of zero is none given.
    Ok(options.max_window(coding.memory.filter(|&limit| limit > 0).unwrap_or(max_window)))
}

/// A window from which a file up to as long as its reference can reach all of that.
fn patch_window(reference_len: u64) -> u64 {
    DEFAULT_MAX_WINDOW.max((2 * reference_len).next_power_of_two())
}

fn dictionary(arguments: &Zstd) -> Result<Option<Dictionary>> {
    let Some(path) = &arguments.coding.dictionary else { return Ok(None) };
    let bytes = std::fs::read(path).map_err(about(path))?;
    Ok(Some(Dictionary::new(&bytes).map_err(|error| Error::from(error).in_file(path))?))
}

/// As in zstd(1), a value that is not a number is passed over with a warning.
fn number_in_variable<T: FromStr>(name: &str, arguments: &Zstd) -> Option<T> {
    let text = std::env::var(name).ok()?;
    let number = text.parse().ok();
    if number.is_none() && arguments.quiet == 0 {
        warn(format_args!("{name}={} is not a valid number, and is ignored", printable(&text)));
    }
    number
}
