//! One thread's encoding of a run of chunks.

use std::ops::Range;

use sha2::{Digest, Sha256};
use weightpack_rans::filter::{FilterEncoder, Number, squared_error};

use super::cut::{ChunkSpan, covered_by};
use super::delta::{ChangeEncoder, MIN_FILTERED_LEN, Old, Outcome};
use super::encoder::ChunkEncoder;
use super::filter_choice::{FilterChoice, grid};
use super::input::Input;
use crate::archive::{ChunkCodec, ENTRY_LEN, PAYLOAD_ALIGNMENT, checksum};
use crate::formats::Region;
use crate::{Checkpoint, InMemory, Isa, Options, Result, Tensor};

/// About what a link to a base adds to the index.
const LINK_LEN: usize = 64;
/// The same, in the packed index of an archive with sparse chunks.
const PACKED_LINK_LEN: usize = 16;
/// A payload under this size is cheaper to repeat than to fetch from elsewhere in the file.
pub(super) const MIN_DUPLICATE_LEN: usize = 1024;

pub(super) type Sha256Digest = [u8; 32];

/// What is being packed.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) regions: &'a [Region],
    pub(super) base: Option<&'a Checkpoint>,
    /// One for each region.
    pub(super) choices: &'a [FilterChoice],
    /// Whether duplicates are told by a cryptographic digest, which spares reading a remote source's original again.
    pub(super) takes_digests: bool,
}

/// What a chunk decodes from, and to.
#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    Exact,
    Delta { base: &'a Tensor, offset: u64, digest: u64 },
    Lossy { number: Number, weights: u64, errors: f64, squares: f64 },
}

pub(super) struct Encoded<'a> {
    /// Its place in the source.
    pub(super) start: u64,
    pub(super) len: usize,
    /// The checksum of what it decodes to.
    pub(super) hash: u64,
    /// That of its bytes in the source, if the job takes digests and it may be a duplicate.
    pub(super) digest: Option<Sha256Digest>,
    pub(super) codec: ChunkCodec,
    pub(super) form: Form<'a>,
    pub(super) payload_len: usize,
    /// Its place in the worker's `payloads`.
    pub(super) padded: Range<usize>,
    pub(super) checksum: u64,
    is_confirmed: bool,
    has_hash: bool,
}

/// A filtered or sparse form of a group of spans.
struct Candidate<'a> {
    /// What it adds to the archive. A lossy one counts as its whole allowance, so that an exact form within that wins.
    size: usize,
    form: Form<'a>,
    codec: ChunkCodec,
}

pub(super) struct Worker<'a> {
    job: Job<'a>,
    isa: Isa,
    encoder: ChunkEncoder,
    filters: FilterEncoder,
    filtered: Vec<u8>,
    changes: ChangeEncoder,
    /// Whether an update that is decisively small is taken without trying anything else.
    is_hasty: bool,
    pub(super) encoded_on_gpu: u64,
    /// The regions with values that could not be rounded, and take more than their allowance.
    pub(super) unrounded: Vec<usize>,
    /// Where `data` starts in the source.
    origin: u64,
    data: Vec<u8>,
    pub(super) payloads: Vec<u8>,
    pub(super) chunks: Vec<Encoded<'a>>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(job: Job<'a>, options: &Options) -> Self {
        Self {
            job,
            isa: options.isa,
            encoder: ChunkEncoder::new(options.isa, options.codec),
            filters: FilterEncoder::new(options.isa),
            filtered: Vec::new(),
            changes: ChangeEncoder::new(options.isa),
            is_hasty: !options.best,
            encoded_on_gpu: 0,
            unrounded: Vec::new(),
            origin: 0,
            data: Vec::new(),
            payloads: Vec::new(),
            chunks: Vec::new(),
        }
    }

    /// Forgets the chunks of the last run.
    pub(super) fn clear(&mut self) {
        self.payloads.clear();
        self.chunks.clear();
    }

    /// Adds a chunk that a GPU has encoded, and confirms. `hash` is the checksum of what it decodes to.
    pub(super) fn add_from_gpu(
        &mut self,
        range: &Range<u64>,
        codec: ChunkCodec,
        form: Form<'a>,
        hash: u64,
        payload: &[u8],
    ) {
        self.encoded_on_gpu += range.end - range.start;
        self.payloads.extend_from_slice(payload);
        self.add_confirmed(range, codec, form, hash);
    }

    /// Each group becomes a chunk for each of its spans, or one filtered chunk if that is smaller.
    pub(super) fn encode(&mut self, groups: &[Vec<ChunkSpan>]) -> Result<()> {
        let spans = groups.concat();
        self.origin = spans[0].range.start;
        self.data.resize((covered_by(&spans).end - self.origin) as usize, 0);
        let first = self.chunks.len();
        self.add_groups(groups)?;
        for chunk in &mut self.chunks[first..] {
            let data = &self.data[(chunk.start - self.origin) as usize..][..chunk.len];
            let padded = &self.payloads[chunk.padded.clone()];
            if !chunk.is_confirmed {
                self.encoder.confirm(chunk.codec, &padded[..chunk.payload_len], &[], data)?;
            }
            if !chunk.has_hash {
                chunk.hash = checksum(data);
            }
            if self.job.takes_digests && chunk.payload_len >= MIN_DUPLICATE_LEN {
                chunk.digest = Some(Sha256::digest(data).into());
            }
        }
        Ok(())
    }

    fn add_groups(&mut self, groups: &[Vec<ChunkSpan>]) -> Result<()> {
        // A source in memory is taken a group at a time, since the sparse codec needs no copy of it.
        let is_in_memory = self.job.input.in_memory(self.origin..self.origin).is_some();
        if !is_in_memory {
            self.job.input.read_at(self.origin, &mut self.data)?;
        }
        for group in groups {
            let start = self.payloads.len();
            let range = covered_by(group);
            if let Some(region) = group[0].region
                && let Some(base) = &self.job.choices[region].base
            {
                self.add_difference(group, region, base, is_in_memory)?;
                continue;
            }
            if is_in_memory {
                self.fetch(&range)?;
            }
            let parts = self.by_precision(group);
            if parts.len() > 1 {
                for part in parts.chunks(1) {
                    self.add_group(part, None)?;
                }
            } else {
                self.add_group(group, None)?;
            }
            self.note_if_unrounded(group, self.payloads.len() - start);
        }
        Ok(())
    }

    /// Where these bytes of the source are in `data`.
    fn place(&self, range: &Range<u64>) -> Range<usize> {
        (range.start - self.origin) as usize..(range.end - self.origin) as usize
    }

    /// Copies these bytes of the source to their place in `data`.
    fn fetch(&mut self, range: &Range<u64>) -> Result<()> {
        let place = self.place(range);
        self.job.input.read_at(range.start, &mut self.data[place])
    }

    /// Adds the chunk whose payload has just been appended.
    fn add(&mut self, range: &Range<u64>, codec: ChunkCodec) -> &mut Encoded<'a> {
        let at = self.chunks.last().map_or(0, |last| last.padded.end);
        let payload_len = self.payloads.len() - at;
        let padded = at..self.payloads.len().next_multiple_of(PAYLOAD_ALIGNMENT);
        self.payloads.resize(padded.end, 0);
        self.chunks.push(Encoded {
            start: range.start,
            len: (range.end - range.start) as usize,
            hash: 0,
            digest: None,
            codec,
            form: Form::Exact,
            payload_len,
            checksum: checksum(&self.payloads[padded.clone()]),
            padded,
            is_confirmed: false,
            has_hash: false,
        });
        self.chunks.last_mut().expect("one was added")
    }

    /// Adds a chunk with no filter for each span.
    fn add_plain(&mut self, spans: &[ChunkSpan]) {
        for span in spans {
            let data = &self.data[self.place(&span.range)];
            let codec = self.encoder.encode_unconfirmed(data, span.width, &mut self.payloads);
            self.add(&span.range, codec);
        }
    }

    /// In the best mode, the group cut anew where its f32 values change between short and full mantissas.
    fn by_precision(&self, spans: &[ChunkSpan]) -> Vec<ChunkSpan> {
        let whole = ChunkSpan { range: covered_by(spans), ..spans[0] };
        match whole.region.map(|region| &self.job.choices[region]) {
            Some(FilterChoice { offsets: true, base: None, bits: None, .. }) if whole.width == Some(4) => {
                whole.by_precision(&self.data[self.place(&whole.range)])
            }
            _ => Vec::new(),
        }
    }

    /// The bytes that a group may take, if it is to be rounded.
    fn allowance(&self, region: usize, range: &Range<u64>) -> Option<usize> {
        let weights = (range.end - range.start) / self.job.regions[region].dtype.value_width() as u64;
        self.job.choices[region].bits.map(|bits| (bits * weights as f64 / 8.0) as usize)
    }

    /// Notes a group that was to be rounded, and takes more than its allowance.
    fn note_if_unrounded(&mut self, spans: &[ChunkSpan], size: usize) {
        if let Some(region) = spans[0].region
            && let Some(allowance) = self.allowance(region, &covered_by(spans))
            && size > allowance + allowance / 100
        {
            self.unrounded.push(region);
        }
    }

    /// Adds a group whose region has a base. If `is_in_memory`, its bytes are not yet in `data`.
    fn add_difference(
        &mut self,
        spans: &[ChunkSpan],
        region: usize,
        base: &'a Tensor,
        is_in_memory: bool,
    ) -> Result<()> {
        let range = covered_by(spans);
        let place = self.place(&range);
        let region = &self.job.regions[region];
        let whole_base = self.job.base.expect("a region's base is part of the job's");
        let old = Old::read(base, range.start - region.range.start, place.len(), whole_base, self.isa)?;
        let borrowed = match self.job.input.in_memory(range.clone()) {
            Some(InMemory::Host(bytes)) => Some(bytes),
            _ => None,
        };
        if is_in_memory && borrowed.is_none() {
            self.fetch(&range)?;
        }
        let new = borrowed.unwrap_or(&self.data[place.clone()]);
        let outcome = self.changes.encode(region.dtype, &old, new);
        if outcome == Outcome::Decisive && self.is_hasty {
            self.changes.confirm(&old, new, &mut self.encoder)?;
            let hash = checksum(new);
            let form = Form::Delta { base, offset: old.offset, digest: old.digest(self.isa) };
            self.payloads.extend_from_slice(&self.changes.payload);
            self.add_confirmed(&range, ChunkCodec::Sparse, form, hash);
            return Ok(());
        }
        if let Some(bytes) = borrowed {
            self.data[place].copy_from_slice(bytes);
        }
        self.add_group(spans, Some((&old, outcome)))
    }

    fn add_confirmed(&mut self, range: &Range<u64>, codec: ChunkCodec, form: Form<'a>, hash: u64) {
        let chunk = self.add(range, codec);
        chunk.form = form;
        chunk.hash = hash;
        chunk.has_hash = true;
        chunk.is_confirmed = true;
    }

    /// Adds one filtered or sparse chunk for the spans, or a plain one for each, whichever is smaller. With a base, the
    /// sparse codec has had its turn.
    fn add_group(&mut self, spans: &[ChunkSpan], base: Option<(&Old<'a>, Outcome)>) -> Result<()> {
        let range = covered_by(spans);
        let candidate = spans[0].region.and_then(|region| self.filter(region, &range, base));
        let Some(candidate) = candidate else {
            self.add_plain(spans);
            return Ok(());
        };
        let mut plain_lower_bound = 0;
        for span in spans {
            let data = &self.data[self.place(&span.range)];
            plain_lower_bound += self.encoder.lower_bound(data, span.width);
        }
        if candidate.size >= plain_lower_bound {
            let first_chunk = self.chunks.len();
            let start = self.payloads.len();
            self.add_plain(spans);
            if candidate.size >= self.payloads.len() - start + (spans.len() - 1) * ENTRY_LEN {
                return Ok(());
            }
            self.chunks.truncate(first_chunk);
            self.payloads.truncate(start);
        }
        self.add_filtered(&range, candidate, base.map_or(&[], |(old, _)| &old.bytes))
    }

    /// Adds the payload in `filtered`. An exact one is confirmed, and a lossy one is decoded to measure its error.
    fn add_filtered(&mut self, range: &Range<u64>, mut candidate: Candidate<'a>, base: &[u8]) -> Result<()> {
        let data = &self.data[self.place(range)];
        let hash = if let Form::Lossy { number, errors, squares, .. } = &mut candidate.form {
            let rounded = self.encoder.decode(ChunkCodec::Filtered, &self.filtered, &[], data.len())?;
            (*errors, *squares) = squared_error(self.isa, *number, data, rounded);
            checksum(rounded)
        } else {
            let base = if matches!(candidate.form, Form::Delta { .. }) { base } else { &[] };
            self.encoder.confirm(candidate.codec, &self.filtered, base, data)?;
            checksum(data)
        };
        if self.payloads.is_empty() {
            std::mem::swap(&mut self.payloads, &mut self.filtered);
        } else {
            self.payloads.extend_from_slice(&self.filtered);
        }
        self.add_confirmed(range, candidate.codec, candidate.form, hash);
        Ok(())
    }

    /// Tries a region's filters on this range of it, and leaves the smallest payload in `filtered`.
    fn filter(
        &mut self,
        region: usize,
        range: &Range<u64>,
        base: Option<(&Old<'a>, Outcome)>,
    ) -> Option<Candidate<'a>> {
        let allowance = self.allowance(region, range);
        let choice = &self.job.choices[region];
        let region = &self.job.regions[region];
        let data = &self.data[self.place(range)];
        let grid = grid(region, range);
        let mut best: Option<Candidate<'a>> = None;
        let mut offer = |payload: Option<&[u8]>, extra: usize, form, codec| {
            let Some(payload) = payload else { return false };
            let size = payload.len().next_multiple_of(PAYLOAD_ALIGNMENT) + extra;
            if size < best.as_ref().map_or(data.len(), |best| best.size) {
                payload.clone_into(&mut self.filtered);
                best = Some(Candidate { size, form, codec });
            }
            best.is_some()
        };
        if let Some(allowance) = allowance {
            let weights = (data.len() / grid.number().width()) as u64;
            // The rate covers the chunk's line in the index, and its padding.
            let len = allowance - ENTRY_LEN - PAYLOAD_ALIGNMENT / 2;
            let form = Form::Lossy { number: grid.number(), weights, errors: 0.0, squares: 0.0 };
            if offer(self.filters.lossy(data, grid, len), 0, form, ChunkCodec::Filtered) {
                return best.map(|best| Candidate { size: best.size.max(allowance), ..best });
            }
        }
        if let Some(records) = &choice.records {
            offer(self.filters.records(data, records), 0, Form::Exact, ChunkCodec::Filtered);
        }
        if choice.offsets && data.len() >= MIN_FILTERED_LEN {
            offer(Some(self.filters.offsets(data, grid)), 0, Form::Exact, ChunkCodec::Filtered);
        }
        if let Some((old, outcome)) = base {
            let form = Form::Delta { base: old.tensor, offset: old.offset, digest: old.digest(self.isa) };
            if outcome != Outcome::Dense {
                offer(Some(&self.changes.payload), PACKED_LINK_LEN, form, ChunkCodec::Sparse);
            }
            if data.len() >= MIN_FILTERED_LEN {
                let payload = self.filters.difference(data, &old.bytes, grid);
                offer(Some(payload), LINK_LEN + old.tensor.name().len(), form, ChunkCodec::Filtered);
            }
        }
        best
    }
}
