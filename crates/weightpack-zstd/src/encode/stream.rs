//! Compression of content that arrives in pieces.

use std::hash::Hasher;

use twox_hash::XxHash64;

use super::job::JobEncoder;
use super::matchers::{LongMatch, LongMatcher, find_cut};
use super::params::Params;
use super::workers::Workers;
use super::{CompressOptions, Compressor, header};
use crate::cpu::Cpu;
use crate::error::{Error, Result};

/// Who encodes the blocks.
enum Engine {
    Inline(Box<JobEncoder>),
    Threads(Workers),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// All the content so far is to be put out.
    Flushing,
    /// The rest of the content is to be put out, as the last block.
    Closing,
    /// Only jobs that are under way and the checksum remain.
    Trailing,
    Finished,
}

/// Takes content into [`Self::space`], and gives a frame from [`Self::pending`].
pub(crate) struct StreamEncoder {
    options: CompressOptions,
    params: Params,
    engine: Engine,
    phase: Phase,
    declared: Option<u64>,
    given: u64,
    hasher: Option<XxHash64>,
    long: Option<LongMatcher>,
    long_matches: Vec<LongMatch>,
    /// What is left of the dictionary up to `prefix`, encoded content up to `start`, and new content up
    /// to `end`. A patch's reference counts as encoded content.
    text: Vec<u8>,
    prefix: usize,
    start: usize,
    end: usize,
    /// The content in the current job, or `None` before the frame's header.
    job_len: Option<usize>,
    out: Vec<u8>,
    taken: usize,
}

impl StreamEncoder {
    pub fn new(options: CompressOptions, size: Option<u64>) -> Result<Self> {
        options.validate()?;
        let (cpu, params) = (Cpu::select(options.portable), Params::new(&options, size));
        let is_patch = options.patch_reference().is_some();
        let text = match (options.patch_reference(), &options.dictionary) {
            (Some(reference), _) => reference[reference.len().saturating_sub(params.window())..].to_vec(),
            (None, Some(dictionary)) => params.usable(dictionary).to_vec(),
            (None, None) => Vec::new(),
        };
        let one_job = size.is_some_and(|size| size <= params.job_size() as u64);
        Ok(Self {
            engine: match options.threads == 1 || one_job {
                true => Engine::Inline(Box::new(JobEncoder::new(cpu, params))),
                false => Engine::Threads(Workers::new(cpu, params, options.threads, is_patch)),
            },
            phase: Phase::Open,
            declared: size,
            given: 0,
            hasher: options.checksum.then(|| XxHash64::with_seed(0)),
            long: None,
            long_matches: Vec::new(),
            prefix: if is_patch { 0 } else { text.len() },
            start: text.len(),
            end: text.len(),
            text,
            job_len: None,
            out: Vec::new(),
            taken: 0,
            options,
            params,
        })
    }

    /// Room for content, which is not empty. Only for when [`Self::advance`] has returned false.
    pub fn space(&mut self) -> &mut [u8] {
        // A byte more than a block shows that the block is not the last.
        let (window, wanted) = (self.params.window(), self.params.block_size() + 1);
        // The more slack, the less often the window is moved.
        let ceiling = window + (window / 2).min((window / 8 * 3).max(4 << 20)).max(64 << 10) + wanted;
        if self.start + wanted > ceiling {
            let dropped = self.start - window;
            self.text.copy_within(dropped..self.end, 0);
            (self.prefix, self.start, self.end) =
                (self.prefix.saturating_sub(dropped), window, self.end - dropped);
            if let Engine::Inline(encoder) = &mut self.engine {
                encoder.slide(dropped);
            }
        }
        let end = self.start + wanted;
        if end > self.text.capacity() {
            self.text.reserve_exact((2 * self.start + wanted).min(ceiling) - self.text.len());
        }
        if end > self.text.len() {
            self.text.resize(end, 0);
        }
        &mut self.text[self.end..end]
    }

    /// Counts `len` bytes of [`Self::space`] as content. After too many, the frame can never be finished.
    pub fn filled(&mut self, len: usize) -> Result<()> {
        self.given += len as u64;
        match self.declared {
            Some(declared) if self.given > declared => {
                Err(Error::SizeMismatch { declared, given: self.given })
            }
            _ => {
                self.end += len;
                Ok(())
            }
        }
    }

    /// Makes [`Self::advance`] put out all the content so far.
    pub fn flush(&mut self) {
        self.phase = Phase::Flushing;
    }

    /// Makes [`Self::advance`] end the frame.
    pub fn finish(&mut self) -> Result<()> {
        if let Some(declared) = self.declared.filter(|&declared| declared != self.given) {
            return Err(Error::SizeMismatch { declared, given: self.given });
        }
        self.phase = Phase::Closing;
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Finished
    }

    pub fn pending(&self) -> &[u8] {
        &self.out[self.taken..]
    }

    pub fn consume(&mut self, len: usize) {
        self.taken += len.min(self.pending().len());
    }

    /// Encodes until output is pending, or returns false if that takes more content.
    pub fn advance(&mut self) -> bool {
        while self.pending().is_empty() {
            self.out.clear();
            self.taken = 0;
            if !self.step() {
                return false;
            }
        }
        true
    }

    fn step(&mut self) -> bool {
        let (waiting, block) = (self.end - self.start, self.params.block_size());
        let wind_up = matches!(self.phase, Phase::Flushing | Phase::Trailing) && waiting == 0;
        if let Engine::Threads(workers) = &mut self.engine
            && workers.collect(wind_up, &mut self.out)
        {
            return true;
        }
        // The one-shot compressor would not reach all of a patch's reference.
        let suits_one_shot = waiting == 0 || self.options.patch_reference().is_none();
        match self.phase {
            _ if waiting > block => self.encode_full_block(),
            Phase::Flushing if waiting > 0 => self.encode(waiting, false),
            Phase::Flushing => self.phase = Phase::Open,
            // Content that ends within its first block gets the parameters for its size.
            Phase::Closing if self.job_len.is_none() && suits_one_shot => {
                Compressor::of_valid(self.options.clone())
                    .compress_append(&self.text[self.start..self.end], &mut self.out);
                self.phase = Phase::Finished;
            }
            Phase::Closing => {
                self.encode(waiting, true);
                self.phase = Phase::Trailing;
            }
            Phase::Trailing => {
                let checksum = self.hasher.as_ref().map(|hasher| hasher.finish() as u32);
                self.out.extend(checksum.into_iter().flat_map(u32::to_le_bytes));
                self.phase = Phase::Finished;
            }
            Phase::Open | Phase::Finished => return false,
        }
        true
    }

    /// Encodes a block. In an rsyncable frame the content may cut it short, and the job then ends there.
    fn encode_full_block(&mut self) {
        let block = self.params.block_size();
        // Each job first learns the text within reach, so jobs are longer than that on average, and never tiny.
        let rate_log = (2 * self.params.reach).max(1 << 20).ilog2();
        let may_cut = self.options.rsyncable && self.job_len.is_some_and(|len| len < self.params.job_size());
        if may_cut && let Some(cut) = find_cut(&self.text[..self.start + block], self.start, rate_log) {
            self.encode(cut - self.start, false);
            // The next block finds this job full.
            self.job_len = Some(self.params.job_size());
            if let Engine::Threads(workers) = &mut self.engine {
                workers.end_job();
            }
        } else {
            self.encode(block, false);
        }
    }

    /// Encodes the next `len` bytes, which are at most a block.
    fn encode(&mut self, len: usize, last: bool) {
        let (text, start) = (&self.text[..self.start + len], self.start);
        let first = self.job_len.is_none();
        let is_patch = self.options.patch_reference().is_some();
        if first {
            // Room for the largest block and for what its coding tries first.
            self.out.reserve_exact(self.params.block_size() / 8 * 9 + 4096);
            header::write(&self.options, &self.params, self.declared, &mut self.out);
            self.long = LongMatcher::new(&self.params);
            if is_patch && let Some(long) = &mut self.long {
                // This enters the reference in the table. Its matches with itself are cleared below.
                long.find(&text[..start], 0, &mut self.long_matches);
            }
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.write(&text[start..]);
        }
        self.long_matches.clear();
        if let Some(long) = &mut self.long {
            long.find(&text[self.prefix..], start - self.prefix, &mut self.long_matches);
        }
        let dictionary = self.options.dictionary.as_ref();
        let continued = self.job_len.filter(|&len| len < self.params.job_size());
        match &mut self.engine {
            Engine::Inline(encoder) => {
                if first && !is_patch {
                    encoder.start_frame(dictionary);
                } else if continued.is_none() {
                    encoder.start_job(&text[..start]);
                }
                encoder.encode(text, start, &self.long_matches, last, &mut self.out);
            }
            Engine::Threads(workers) => workers.add(text, start, &self.long_matches, dictionary, last),
        }
        self.job_len = Some(continued.unwrap_or(0) + len);
        self.start += len;
    }
}
