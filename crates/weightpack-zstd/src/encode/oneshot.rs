//! Compression of input that is all in memory.

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use twox_hash::XxHash64;

use super::job::JobEncoder;
use super::matchers::{LongMatch, LongMatcher};
use super::params::Params;
use super::parse::Parse;
use super::{CompressOptions, header};
use crate::Dictionary;
use crate::cpu::Cpu;
use crate::error::Result;

/// Compresses `input` into one frame that declares its size and has no checksum.
///
/// See [`effective_level`](crate::effective_level) for the levels.
pub fn compress(input: &[u8], level: i32) -> Vec<u8> {
    Compressor::new(level).compress(input)
}

/// A reusable context for compression. Its output does not depend on what it compressed before.
pub struct Compressor {
    options: CompressOptions,
    encoder: JobEncoder,
    /// The usable part of the dictionary, which the first job is copied behind.
    prefixed: Vec<u8>,
}

impl Compressor {
    /// A context for [`CompressOptions::new`].
    pub fn new(level: i32) -> Self {
        Self::of_valid(CompressOptions::new(level))
    }

    /// A context with the given options, unless one is out of range.
    pub fn with_options(options: CompressOptions) -> Result<Self> {
        options.validate()?;
        Ok(Self::of_valid(options))
    }

    pub(super) fn of_valid(options: CompressOptions) -> Self {
        let encoder = JobEncoder::new(Cpu::select(options.portable), Params::new(&options, None));
        Self { options, encoder, prefixed: Vec::new() }
    }

    pub(super) fn last_parse(&self) -> &Parse {
        self.encoder.last_parse()
    }

    /// Compresses `input` into one frame.
    pub fn compress(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len() + input.len() / 128 + 256);
        self.compress_append(input, &mut output);
        output.shrink_to_fit();
        output
    }

    /// Compresses `input` into one frame at the end of `output`.
    pub fn compress_append(&mut self, input: &[u8], output: &mut Vec<u8>) {
        let size = Some(input.len() as u64);
        let params = Params::new(&self.options, size);
        header::write(&self.options, &params, size, output);
        self.encoder.set_params(params);

        let count = input.len().div_ceil(params.job_size()).max(1);
        let threads = self.options.threads.min(count);
        let checksum = || self.options.checksum.then(|| XxHash64::oneshot(0, input) as u32);
        let queue = Mutex::new((0..count, LongMatcher::new(&params)));
        let jobs = Jobs { input, params, dictionary: self.options.dictionary.as_ref(), queue };
        let checksum = if threads == 1 {
            while let Some(job) = jobs.claim() {
                jobs.encode(&job, &mut self.encoder, &mut self.prefixed, output);
            }
            checksum()
        } else {
            let cpu = Cpu::select(self.options.portable);
            let work = |encoder: &mut JobEncoder, prefixed: &mut Vec<u8>| {
                let encoded = std::iter::from_fn(|| jobs.claim()).map(|job| {
                    let mut blocks = Vec::new();
                    jobs.encode(&job, encoder, prefixed, &mut blocks);
                    (job.range.start, blocks)
                });
                encoded.collect::<Vec<_>>()
            };
            std::thread::scope(|scope| {
                // The work of a thread that cannot be started falls to the others.
                let spawn = |_| {
                    let task = || work(&mut JobEncoder::new(cpu, params), &mut Vec::new());
                    std::thread::Builder::new().spawn_scoped(scope, task).ok()
                };
                let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
                let checksum = checksum();
                let mut parts = work(&mut self.encoder, &mut self.prefixed);
                for helper in helpers {
                    parts.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
                }
                parts.sort_unstable_by_key(|&(job, _)| job);
                parts.into_iter().for_each(|(_, blocks)| output.extend_from_slice(&blocks));
                checksum
            })
        };
        if let Some(checksum) = checksum {
            output.extend_from_slice(&checksum.to_le_bytes());
        }
    }
}

/// The jobs of one frame.
struct Jobs<'a> {
    input: &'a [u8],
    params: Params,
    dictionary: Option<&'a Dictionary>,
    /// The jobs not yet claimed, and the matcher that must see them in order.
    queue: Mutex<(Range<usize>, Option<LongMatcher>)>,
}

struct Job {
    range: Range<usize>,
    long_matches: Vec<LongMatch>,
}

impl Jobs<'_> {
    fn claim(&self) -> Option<Job> {
        let (numbers, long) = &mut *self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let start = numbers.next()? * self.params.job_size();
        let end = self.input.len().min(start + self.params.job_size());
        let mut long_matches = Vec::new();
        if let Some(long) = long {
            long.find(&self.input[..end], start, &mut long_matches);
        }
        Some(Job { range: start..end, long_matches })
    }

    fn encode(&self, job: &Job, encoder: &mut JobEncoder, prefixed: &mut Vec<u8>, output: &mut Vec<u8>) {
        let (text, start, long) = (&self.input[..job.range.end], job.range.start, &job.long_matches);
        let last = text.len() == self.input.len();
        if start > 0 {
            encoder.start_job(&text[..start]);
            return encoder.encode(text, start, long, last, output);
        }
        encoder.start_frame(self.dictionary);
        let Some(prefix) = self.dictionary.map(|dictionary| self.params.usable(dictionary)) else {
            return encoder.encode(text, 0, long, last, output);
        };
        if prefixed.len() != prefix.len() {
            prefixed.clear();
            prefixed.extend_from_slice(prefix);
        }
        prefixed.extend_from_slice(text);
        encoder.encode(prefixed, prefix.len(), long, last, output);

        prefixed.truncate(prefix.len());
    }
}

impl fmt::Debug for Compressor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compressor").field("options", &self.options).finish_non_exhaustive()
    }
}
