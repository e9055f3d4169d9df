//! One thread's encoding of a run of chunks.

use std::ops::Range;

use weightpack_rans::filter::{FilterEncoder, Number, digest, squared_error};

use super::choose::ChunkEncoder;
use super::cut::{Cut, span};
use super::gpu::{GpuPart, GpuWorker};
use super::treatment::{Treatment, grid};
use crate::archive::{ChunkCodec, ENTRY_LEN, PAYLOAD_ALIGNMENT, checksum};
use crate::formats::Region;
use crate::formats::store::Store;
use crate::{Isa, Options, Result, Tensor};

/// About what a link to a base adds to the index.
const LINK_LEN: usize = 64;

/// What is being packed.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) store: &'a Store<'a>,
    pub(super) regions: &'a [Region],
    pub(super) treatments: &'a [Treatment],
}

/// What a chunk decodes from, and to.
#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    Exact,
    Difference { base: &'a Tensor, offset: u64, digest: u64 },
    Lossy { number: Number, weights: u64, errors: f64, squares: f64 },
}

pub(super) struct Encoded<'a> {
    /// Its place in the source, and in the worker's `data`.
    pub(super) start: u64,
    pub(super) data: Range<usize>,
    /// The checksum of what it decodes to.
    pub(super) hash: u64,
    pub(super) codec: ChunkCodec,
    pub(super) form: Form<'a>,
    pub(super) payload_len: usize,
    /// Its place in the worker's `payloads`.
    pub(super) padded: Range<usize>,
    pub(super) checksum: u64,
    is_confirmed: bool,
}

/// A filtered form of a group of cuts.
struct Candidate<'a> {
    /// What it adds to the archive. A lossy one counts as its whole allowance, so that an exact form within that wins.
    size: usize,
    form: Form<'a>,
    /// The bytes that it is a difference from, if any.
    base: Vec<u8>,
}

pub(super) struct Worker<'a, 'g> {
    job: Job<'a>,
    isa: Isa,
    gpu_part: Option<&'g GpuPart<'g>>,
    gpu: Option<GpuWorker<'g>>,
    encoder: ChunkEncoder,
    filters: FilterEncoder,
    filtered: Vec<u8>,
    pub(super) encoded_on_gpu: u64,
    /// The regions with values that could not be rounded, and take more than their allowance.
    pub(super) unrounded: Vec<usize>,
    /// Where `data` starts in the source.
    origin: u64,
    pub(super) data: Vec<u8>,
    pub(super) payloads: Vec<u8>,
    pub(super) chunks: Vec<Encoded<'a>>,
}

impl<'a, 'g> Worker<'a, 'g> {
    pub(super) fn new(job: Job<'a>, gpu_part: Option<&'g GpuPart<'g>>, options: &Options) -> Self {
        let (encoder, filters) =
            (ChunkEncoder::new(options.isa, options.codec), FilterEncoder::new(options.isa));
        let (filtered, data, payloads, chunks) = Default::default();
        Self {
            job,
            isa: options.isa,
            gpu_part,
            gpu: None,
            encoder,
            filters,
            filtered,
            encoded_on_gpu: 0,
            unrounded: Vec::new(),
            origin: 0,
            data,
            payloads,
            chunks,
        }
    }

    /// Each group becomes a chunk for each of its cuts, or one filtered chunk if that is smaller.
    pub(super) fn encode(&mut self, groups: &[Vec<Cut>]) -> Result<()> {
        let cuts = groups.concat();
        self.origin = cuts[0].range.start;
        self.data.resize((span(&cuts).end - self.origin) as usize, 0);
        self.payloads.clear();
        self.chunks.clear();
        if let Some(part) = self.gpu_part {
            let mut gpu = self.gpu.take().map_or_else(|| GpuWorker::new(part), Ok)?;
            self.encode_on_gpu(&mut gpu, &cuts)?;
            self.gpu = Some(gpu);
        } else {
            self.job.store.read_at(self.origin, &mut self.data)?;
            for group in groups {
                let (parts, at) = (self.by_precision(group), self.payloads.len());
                if parts.len() > 1 {
                    parts.chunks(1).try_for_each(|part| self.add_group(part))
                } else {
                    self.add_group(group)
                }?;
                self.note_excess(group, self.payloads.len() - at);
            }
        }
        for chunk in &mut self.chunks {
            let (data, padded) = (&self.data[chunk.data.clone()], &self.payloads[chunk.padded.clone()]);
            if !chunk.is_confirmed {
                self.encoder.confirm(chunk.codec, &padded[..chunk.payload_len], &[], data)?;
            }
            if !matches!(chunk.form, Form::Lossy { .. }) {
                chunk.hash = checksum(data);
            }
            chunk.checksum = checksum(padded);
        }
        Ok(())
    }

    fn place(&self, range: &Range<u64>) -> Range<usize> {
        (range.start - self.origin) as usize..(range.end - self.origin) as usize
    }

    /// Adds the chunk whose payload has just been appended.
    fn add(&mut self, range: &Range<u64>, codec: ChunkCodec) -> &mut Encoded<'a> {
        let at = self.chunks.last().map_or(0, |last| last.padded.end);
        let (payload_len, padded) =
            (self.payloads.len() - at, at..self.payloads.len().next_multiple_of(PAYLOAD_ALIGNMENT));
        self.payloads.resize(padded.end, 0);
        let (start, data, form) = (range.start, self.place(range), Form::Exact);
        self.chunks.push(Encoded {
            start,
            data,
            hash: 0,
            codec,
            form,
            payload_len,
            padded,
            checksum: 0,
            is_confirmed: false,
        });
        self.chunks.last_mut().expect("one was added")
    }

    fn add_plain(&mut self, cut: &Cut) {
        let place = self.place(&cut.range);
        let codec = self.encoder.encode(&self.data[place], cut.width, &mut self.payloads);
        self.add(&cut.range, codec);
    }

    fn encode_on_gpu(&mut self, gpu: &mut GpuWorker<'_>, cuts: &[Cut]) -> Result<()> {
        for (cut, draft) in cuts.iter().zip(gpu.encode(cuts)?) {
            let place = self.place(&cut.range);
            let stands = match draft {
                Some(draft) => self.encoder.adopt(draft, &mut self.data[place], &mut self.payloads)?,
                None => self.job.store.read_at(cut.range.start, &mut self.data[place]).map(|()| false)?,
            };
            if stands {
                self.encoded_on_gpu += cut.len();
                self.add(&cut.range, ChunkCodec::Rans).is_confirmed = true;
            } else {
                self.add_plain(cut);
            }
        }
        Ok(())
    }

    /// In the best mode, the group cut anew where its f32 values change between short and full mantissas.
    fn by_precision(&self, cuts: &[Cut]) -> Vec<Cut> {
        let whole = Cut { range: span(cuts), ..cuts[0] };
        match whole.region.map(|region| &self.job.treatments[region]) {
            Some(Treatment { offsets: true, base: None, bits: None, .. }) if whole.width == Some(4) => {
                whole.by_precision(&self.data[self.place(&whole.range)])
            }
            _ => Vec::new(),
        }
    }

    /// The bytes that a group may take, if it is to be rounded.
    fn allowance(&self, region: usize, range: &Range<u64>) -> Option<usize> {
        let weights = (range.end - range.start) / self.job.regions[region].dtype.value_width() as u64;
        self.job.treatments[region].bits.map(|bits| (bits * weights as f64 / 8.0) as usize)
    }

    fn note_excess(&mut self, cuts: &[Cut], size: usize) {
        let is_over = |&region: &usize| {
            self.allowance(region, &span(cuts)).is_some_and(|allowance| size > allowance + allowance / 100)
        };
        self.unrounded.extend(cuts[0].region.filter(is_over));
    }

    fn add_group(&mut self, cuts: &[Cut]) -> Result<()> {
        let (first, at, range) = (self.chunks.len(), self.payloads.len(), span(cuts));
        let Some(mut candidate) = cuts[0].region.map_or(Ok(None), |region| self.filter(region, &range))?
        else {
            cuts.iter().for_each(|cut| self.add_plain(cut));
            return Ok(());
        };
        let place =
            |range: &Range<u64>| (range.start - self.origin) as usize..(range.end - self.origin) as usize;
        if candidate.size
            >= cuts.iter().map(|cut| self.encoder.floor(&self.data[place(&cut.range)], cut.width)).sum()
        {
            cuts.iter().for_each(|cut| self.add_plain(cut));
            if candidate.size >= self.payloads.len() - at + (cuts.len() - 1) * ENTRY_LEN {
                return Ok(());
            }
            self.chunks.truncate(first);
            self.payloads.truncate(at);
        }

        let (data, mut hash) = (&self.data[self.place(&range)], 0);
        if let Form::Lossy { number, errors, squares, .. } = &mut candidate.form {
            let rounded = self.encoder.decode(ChunkCodec::Filtered, &self.filtered, &[], data.len())?;
            ((*errors, *squares), hash) =
                (squared_error(self.isa, *number, data, rounded), checksum(rounded));
        } else {
            self.encoder.confirm(ChunkCodec::Filtered, &self.filtered, &candidate.base, data)?;
        }
        if self.payloads.is_empty() {
            std::mem::swap(&mut self.payloads, &mut self.filtered);
        } else {
            self.payloads.extend_from_slice(&self.filtered);
        }
        let chunk = self.add(&range, ChunkCodec::Filtered);
        (chunk.form, chunk.hash, chunk.is_confirmed) = (candidate.form, hash, true);
        Ok(())
    }

    /// Tries a region's filters on this range of it, and leaves the smallest payload in `filtered`.
    fn filter(&mut self, region: usize, range: &Range<u64>) -> Result<Option<Candidate<'a>>> {
        let allowance = self.allowance(region, range);
        let (treatment, region) = (&self.job.treatments[region], &self.job.regions[region]);
        let (data, grid) = (&self.data[self.place(range)], grid(region, range));
        let mut best: Option<Candidate<'a>> = None;
        let mut offer = |payload: Option<&[u8]>, extra: usize, form, base| {
            let Some(payload) = payload else { return false };
            let size = payload.len().next_multiple_of(PAYLOAD_ALIGNMENT) + extra;
            if size < best.as_ref().map_or(data.len(), |best| best.size) {
                payload.clone_into(&mut self.filtered);
                best = Some(Candidate { size, form, base });
            }
            best.is_some()
        };
        if let Some(allowance) = allowance {
            let weights = (data.len() / grid.number().width()) as u64;
            // The rate covers the chunk's line in the index, and its padding.
            let len = allowance - ENTRY_LEN - PAYLOAD_ALIGNMENT / 2;
            let form = Form::Lossy { number: grid.number(), weights, errors: 0.0, squares: 0.0 };
            if offer(self.filters.lossy(data, grid, len), 0, form, Vec::new()) {
                return Ok(best.map(|best| Candidate { size: best.size.max(allowance), ..best }));
            }
        }
        if let Some(records) = &treatment.records {
            offer(self.filters.records(data, records), 0, Form::Exact, Vec::new());
        }
        if treatment.offsets {
            offer(Some(self.filters.offsets(data, grid)), 0, Form::Exact, Vec::new());
        }
        if let Some(base) = &treatment.base {
            let offset = range.start - region.range.start;
            let start = base.entry.range.start + offset;
            let bytes = base.store.read(start..start + data.len() as u64)?;
            let form = Form::Difference { base, offset, digest: digest(self.isa, &bytes) };
            let payload = self.filters.difference(data, &bytes, grid);
            offer(Some(payload), LINK_LEN + base.name().len(), form, bytes);
        }
        Ok(best)
    }
}
