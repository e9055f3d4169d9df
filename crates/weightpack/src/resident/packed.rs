//! One compressed tensor in host memory.

use std::sync::Mutex;

use weightpack_cuda::rans::{Bundle, Form, Piece, Run};
use weightpack_rans::layout::ALIGNMENT;

use crate::archive::ChunkCodec;
use crate::pack::ChunkEncoder;
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Isa, Options, Result};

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
            let mut run = Run::default();
            let mut encoder = ChunkEncoder::tensor_codec_only(options.isa);
            run.bytes.reserve_exact(data.len());
            for chunk in data.chunks(CHUNK_LEN) {
                append_encoded(&mut run, chunk.len(), |out| encoder.encode(chunk, Some(width), out))?;
            }
            options.progress.advance(data.len())?;
            Ok(run)
        })
    }

    /// Holds bytes as they are, to show what compression gains.
    #[doc(hidden)]
    pub fn uncoded(bytes: &[u8], options: &Options) -> Result<Self> {
        Self::build(bytes.chunks(RUN_LEN), threads(options, bytes.len()), |data| {
            Ok(Run {
                bytes: data.to_vec(),
                pieces: vec![Piece { form: Form::Raw, payload: 0..data.len(), len: data.len() }],
            })
        })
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

    pub(super) fn from_runs(mut runs: Vec<Run>) -> Self {
        runs.iter_mut().for_each(|run| run.bytes.shrink_to_fit());
        Self { runs }
    }

    /// Its size once decoded.
    pub fn byte_len(&self) -> usize {
        self.runs.iter().flat_map(|run| &run.pieces).map(|piece| piece.len).sum()
    }

    /// The size of its payloads.
    pub fn stored_len(&self) -> usize {
        self.runs.iter().map(|run| run.bytes.len().next_multiple_of(ALIGNMENT)).sum()
    }

    /// The tensors as a [`Bundle`] takes them. It fails if they are too large for one.
    #[doc(hidden)]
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
                jobs.push((piece.form, &run.bytes[piece.payload.clone()], target));
            }
        }
        workers::run(threads(options, total), jobs.into_iter(), |mut jobs| {
            jobs.try_for_each(|(form, payload, out)| decode(options.isa, form, payload, out))
        })
    }
}

pub(super) fn threads(options: &Options, len: usize) -> usize {
    options.parallelism(false, RUN_LEN, len as u64).threads.min(len.div_ceil(RUN_LEN))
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

pub(super) fn decode(isa: Isa, form: Form, payload: &[u8], out: &mut [u8]) -> Result<()> {
    let codec = match form {
        Form::Raw => ChunkCodec::Stored,
        Form::Coded => ChunkCodec::Rans,
        Form::Lossy => ChunkCodec::Filtered,
    };
    codec.decode(isa, payload, out)
}

pub(super) fn append(run: &mut Run, form: Form, payload: &[u8], len: usize) {
    let start = run.bytes.len().next_multiple_of(ALIGNMENT);
    run.bytes.resize(start, 0);
    run.bytes.extend_from_slice(payload);
    run.pieces.push(Piece { form, payload: start..run.bytes.len(), len });
}

/// Appends a chunk of `len` bytes. `write` adds its payload, which a [`ChunkEncoder`] has confirmed, and gives the codec.
pub(super) fn append_encoded(
    run: &mut Run,
    len: usize,
    write: impl FnOnce(&mut Vec<u8>) -> Result<ChunkCodec>,
) -> Result<()> {
    let start = run.bytes.len().next_multiple_of(ALIGNMENT);
    run.bytes.resize(start, 0);
    let form = if write(&mut run.bytes)? == ChunkCodec::Stored { Form::Raw } else { Form::Coded };
    run.pieces.push(Piece { form, payload: start..run.bytes.len(), len });
    Ok(())
}
