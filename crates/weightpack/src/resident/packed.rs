//! One compressed tensor in host memory.

use std::ops::Range;
use std::sync::Mutex;

use weightpack_cuda::rans::{Bundle, Piece, Run};
use weightpack_rans::layout::ALIGNMENT;
use weightpack_rans::{Chunk, Encoder};

use crate::error::InFile;
use crate::format::{ChunkCodec, Entry};
use crate::store::Store;
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Isa, Options, Result, Tensor};

pub(super) const CHUNK_LEN: usize = 256 << 10;
/// What a thread takes at a time.
pub(super) const RUN_LEN: usize = 8 * CHUNK_LEN;

/// A tensor's bytes in the tensor codec. Each chunk has been decoded once, so none is damaged.
#[derive(Clone, Debug)]
pub struct Packed {
    runs: Vec<Run>,
}

impl Packed {
    /// Compresses values of `width` bytes each.
    pub fn from_bytes(bytes: &[u8], width: usize, options: &Options) -> Result<Self> {
        check_width(bytes.len(), width)?;
        Self::build(bytes.chunks(RUN_LEN), threads(options, bytes.len()), |data| {
            let (mut run, mut encoder) = (Run::default(), Encoder::new(options.isa));
            run.bytes.reserve_exact(data.len());
            data.chunks(CHUNK_LEN)
                .try_for_each(|chunk| encode(&mut run, &mut encoder, chunk, width, options.isa))?;
            options.progress.advance(data.len())?;
            Ok(run)
        })
    }

    /// Holds bytes as they are, to show what compression gains.
    pub fn uncoded(bytes: &[u8], options: &Options) -> Result<Self> {
        Self::build(bytes.chunks(RUN_LEN), threads(options, bytes.len()), |data| {
            Ok(Run { bytes: data.to_vec(), pieces: vec![Piece { payload: 0..data.len(), len: data.len() }] })
        })
    }

    /// Reads a tensor. Its chunks are kept as they are if all are in the tensor codec. Otherwise the
    /// tensor is loaded and compressed again.
    pub fn from_tensor(tensor: &Tensor, options: &Options) -> Result<Self> {
        let Some(entries) = chunks_to_keep(tensor) else {
            let (loaded, _) = crate::load([tensor], options)?;
            return Self::from_bytes(&loaded[0], tensor.dtype().value_width(), options)
                .map_err(|error| error.in_tensor(tensor.name()))
                .in_file(tensor.file());
        };
        Self::build(entries.chunks(RUN_LEN / CHUNK_LEN), threads(options, tensor.byte_len()), |entries| {
            let run = read_run(&tensor.store, entries, options.isa)?;
            options.progress.advance(decoded_len(&run))?;
            Ok(run)
        })
        .map_err(|error| error.in_tensor(tensor.name()))
        .in_file(tensor.file())
    }

    /// Makes a run of each job, on several threads.
    pub(super) fn build<Job>(
        jobs: impl Iterator<Item = Job> + Send,
        threads: usize,
        make: impl Fn(Job) -> Result<Run> + Sync,
    ) -> Result<Self> {
        let made = Mutex::new(Vec::new());
        workers::run(threads, jobs.enumerate(), |jobs| {
            for (number, job) in jobs {
                let mut run = make(job)?;
                run.bytes.shrink_to_fit();
                lock(&made).push((number, run));
            }
            Ok(())
        })?;
        let mut runs = std::mem::take(&mut *lock(&made));
        runs.sort_by_key(|&(number, _)| number);
        Ok(Self { runs: runs.into_iter().map(|(_, run)| run).collect() })
    }

    /// Its size once decoded.
    pub fn byte_len(&self) -> usize {
        self.runs.iter().map(decoded_len).sum()
    }

    /// The size of its payloads.
    pub fn stored_len(&self) -> usize {
        self.runs.iter().map(|run| run.bytes.len().next_multiple_of(ALIGNMENT)).sum()
    }

    /// The tensors as a [`Bundle`] takes them. It fails if they are too large for one.
    pub fn for_bundle<'a>(tensors: impl IntoIterator<Item = &'a Self> + Clone) -> Result<Vec<&'a [Run]>> {
        let len: usize = tensors.clone().into_iter().map(Self::stored_len).sum();
        if len > Bundle::MAX_PAYLOADS {
            let cause = format!("it has {len} bytes when compressed, and a GPU decodes under 4 GiB at once");
            return Err(Error::new(ErrorKind::OverLimit, cause));
        }
        Ok(tensors.into_iter().map(|tensor| &tensor.runs[..]).collect())
    }

    /// Decodes each tensor on the CPU, into a slice of its size.
    pub fn decode<'a>(
        pairs: impl IntoIterator<Item = (&'a Self, &'a mut [u8])>,
        options: &Options,
    ) -> Result<()> {
        let (mut jobs, mut total) = (Vec::new(), 0);
        for (tensor, mut out) in pairs {
            check_target(tensor.byte_len(), out.len())?;
            total += out.len();
            for (run, piece) in
                tensor.runs.iter().flat_map(|run| run.pieces.iter().map(move |piece| (run, piece)))
            {
                let target = out.split_off_mut(..piece.len).expect("the lengths agree");
                jobs.push((&run.bytes[piece.payload.clone()], target));
            }
        }
        workers::run(threads(options, total), jobs.into_iter(), |mut jobs| {
            jobs.try_for_each(|(payload, out)| decode(options.isa, payload, out))
        })
    }
}

pub(super) fn threads(options: &Options, len: usize) -> usize {
    options.pace(false, RUN_LEN, len as u64).threads.min(len.div_ceil(RUN_LEN))
}

pub(super) fn check_width(len: usize, width: usize) -> Result<()> {
    if matches!(width, 1 | 2 | 4 | 8) && len.is_multiple_of(width) {
        return Ok(());
    }
    let cause = format!("{len} bytes cannot be coded as values of {width}; the width is 1, 2, 4 or 8");
    Err(Error::new(ErrorKind::BadArgument, cause))
}

pub(super) fn check_target(len: usize, target_len: usize) -> Result<()> {
    if len == target_len {
        return Ok(());
    }
    Err(Error::new(ErrorKind::BadArgument, format_args!("it has {len} bytes, and its target {target_len}")))
}

fn decoded_len(run: &Run) -> usize {
    run.pieces.iter().map(|piece| piece.len).sum()
}

pub(super) fn decode(isa: Isa, payload: &[u8], out: &mut [u8]) -> Result<()> {
    if payload.len() == out.len() {
        out.copy_from_slice(payload);
        return Ok(());
    }
    Ok(Chunk::parse(payload, out.len())?.decode(isa, out)?)
}

pub(super) fn append(run: &mut Run, payload: &[u8], len: usize) {
    let start = run.bytes.len().next_multiple_of(ALIGNMENT);
    run.bytes.resize(start, 0);
    run.bytes.extend_from_slice(payload);
    run.pieces.push(Piece { payload: start..run.bytes.len(), len });
}

/// Appends a chunk, and decodes it again, since its source is about to be freed.
pub(super) fn encode(
    run: &mut Run,
    encoder: &mut Encoder,
    data: &[u8],
    width: usize,
    isa: Isa,
) -> Result<()> {
    let payload = encoder.encode(data, width).filter(|payload| payload.len() < data.len()).unwrap_or(data);
    let mut decoded = vec![0; data.len()];
    if decode(isa, payload, &mut decoded).is_err() || decoded != data {
        return Err(mismatch());
    }
    append(run, payload, data.len());
    Ok(())
}

pub(super) fn mismatch() -> Error {
    Error::new(ErrorKind::Corrupt, "a chunk did not decode to its source: faulty memory, or a bug")
}

/// The tensor's chunks, if it shares none and all are in the tensor codec. A distant source is left to
/// the loader, which knows how to read it quickly.
fn chunks_to_keep(Tensor { store, entry }: &Tensor) -> Option<&[Entry]> {
    let suits = store.hct.is_empty() && !store.is_distant() && !entry.range.is_empty();
    let entries = store.index.as_ref().filter(|_| suits)?.covering(&entry.range);
    let span: Range<u64> = entries.first()?.start..entries.last()?.end();
    let can_keep = |entry: &Entry| entry.codec == ChunkCodec::Rans && entry.payload_len < entry.len;
    (span == entry.range && entries.iter().all(can_keep)).then_some(entries)
}

fn read_run(store: &Store<'_>, entries: &[Entry], isa: Isa) -> Result<Run> {
    let mut run = Run { bytes: vec![0; entries.iter().map(Entry::padded_len).sum()], pieces: Vec::new() };
    let (mut start, mut decoded) = (0, Vec::new());
    for entry in entries {
        let padded = &mut run.bytes[start..][..entry.padded_len()];
        store.read_at(entry.offset, padded)?;
        decoded.resize(entry.len as usize, 0);
        decode(isa, entry.check(padded)?, &mut decoded)?;
        run.pieces.push(Piece { payload: start..start + entry.payload_len as usize, len: decoded.len() });
        start += entry.padded_len();
    }
    Ok(run)
}
