//! One thread's encoding of a run of chunks.

use std::ops::Range;

use weightpack_rans::filter::{FilterEncoder, digest, squared_error};

use super::choose::ChunkEncoder;
use super::cut::{Cut, span};
use super::gpu::{GpuPart, GpuWorker};
use super::treatment::{Treatment, grid};
use crate::containers::Region;
use crate::error::InFile;
use crate::format::{ChunkCodec, ENTRY_LEN, PAYLOAD_ALIGNMENT, checksum};
use crate::store::Store;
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
    Lossy { weights: u64, errors: f64, squares: f64 },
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

pub(super) struct Worker<'a, 'g> {
    job: Job<'a>,
    isa: Isa,
    gpu_part: Option<&'g GpuPart<'g>>,
    gpu: Option<GpuWorker<'g>>,
    encoder: ChunkEncoder,
    filters: FilterEncoder,
    pub(super) encoded_on_gpu: u64,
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
        let (data, payloads, chunks) = Default::default();
        Self {
            job,
            isa: options.isa,
            gpu_part,
            gpu: None,
            encoder,
            filters,
            encoded_on_gpu: 0,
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
                let first = self.chunks.len();
                group.iter().for_each(|cut| self.add_plain(cut));
                group[0].region.map_or(Ok(()), |region| self.try_filters(region, span(group), first))?;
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

    /// Replaces the chunks from `first` on, which hold this range of a region, if a filter makes them smaller.
    fn try_filters(&mut self, region: usize, range: Range<u64>, first: usize) -> Result<()> {
        let (treatment, region) = (&self.job.treatments[region], &self.job.regions[region]);
        let (data, grid) = (&self.data[self.place(&range)], grid(region, &range));
        let at = self.chunks[first].padded.start;
        let mut least =
            (self.payloads.len() - at + (self.chunks.len() - first - 1) * ENTRY_LEN).min(data.len());
        let mut offer = |payload: Option<&[u8]>, extra: usize| {
            let size = |payload: &[u8]| payload.len().next_multiple_of(PAYLOAD_ALIGNMENT) + extra;
            let Some(payload) = payload.filter(|payload| size(payload) < least) else { return false };
            least = size(payload);
            self.payloads.truncate(at);
            self.payloads.extend_from_slice(payload);
            true
        };

        let (mut form, mut base_bytes, mut is_lossy) = (None, Vec::new(), false);
        let weights = (data.len() / grid.number().width()) as u64;
        if let Some(bits) = treatment.bits {
            // The rate covers the chunk's line in the index, and its padding.
            let len = (bits * weights as f64 / 8.0) as usize - ENTRY_LEN - PAYLOAD_ALIGNMENT / 2;
            is_lossy = offer(self.filters.lossy(data, grid, len), 0);
        }
        let records = treatment.records.as_ref().and_then(|records| self.filters.records(data, records));
        if is_lossy
            || offer(records, 0)
            || (treatment.offsets && offer(Some(self.filters.offsets(data, grid)), 0))
        {
            form = Some(Form::Exact);
        }
        if let Some(base) = &treatment.base {
            let offset = range.start - region.range.start;
            let start = base.entry.range.start + offset;
            let bytes = base.store.read(start..start + data.len() as u64)?;
            if offer(Some(self.filters.difference(data, &bytes, grid)), LINK_LEN + base.name().len()) {
                form = Some(Form::Difference { base, offset, digest: digest(self.isa, &bytes) });
                base_bytes = bytes;
            }
        }

        let (Some(mut form), mut hash) = (form, 0) else { return Ok(()) };
        let payload = &self.payloads[at..];
        if is_lossy {
            let rounded = self.encoder.decode(ChunkCodec::Filtered, payload, &[], data.len())?;
            let (errors, squares) = squared_error(self.isa, grid.number(), data, rounded);
            (form, hash) = (Form::Lossy { weights, errors, squares }, checksum(rounded));
        } else {
            self.encoder
                .confirm(ChunkCodec::Filtered, payload, &base_bytes, data)
                .in_file(&self.job.store.name)?;
        }
        self.chunks.truncate(first);
        let chunk = self.add(&range, ChunkCodec::Filtered);
        (chunk.form, chunk.hash, chunk.is_confirmed) = (form, hash, true);
        Ok(())
    }
}
