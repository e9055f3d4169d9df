//! One compressed tensor that has no home yet.

use std::sync::Mutex;

use weightpack_cuda::bundle::{Bundle, ChunkRef, ChunkRun, Form, Run};
use weightpack_rans::layout::ALIGNMENT;

use crate::archive::ChunkCodec;
use crate::pack::ChunkEncoder;
use crate::workers::{self, lock};
use crate::{Dtype, Error, ErrorKind, Isa, Options, Result};

pub(super) const CHUNK_LEN: usize = 256 << 10;
/// What a thread takes at a time.
pub(super) const RUN_LEN: usize = 8 * CHUNK_LEN;

/// A tensor's bytes in the tensor codec. Each chunk has been decoded once, so none is damaged.
///
/// They are in ordinary memory, unless [`GpuPacker::pack_on_gpu`](super::GpuPacker::pack_on_gpu) left them on a GPU.
#[derive(Clone, Debug)]
pub struct Packed {
    dtype: Dtype,
    shape: Vec<u64>,
    pub(super) runs: Vec<Run>,
}

impl Packed {
    /// Compresses values of `width` bytes each, as a vector of unsigned integers. [`with_shape`](Self::with_shape) can
    /// then say what they are.
    pub fn from_bytes(bytes: &[u8], width: usize, options: &Options) -> Result<Self> {
        let dtype = unsigned_dtype(bytes.len(), width)?;
        Self::build(dtype, bytes.chunks(RUN_LEN), threads(options, bytes.len()), |data| {
            let mut run = ChunkRun::default();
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
        Self::build(Dtype::U8, bytes.chunks(RUN_LEN), threads(options, bytes.len()), |data| {
            Ok(ChunkRun {
                bytes: data.to_vec(),
                chunks: vec![ChunkRef { form: Form::Raw, payload: 0..data.len(), len: data.len() }],
            })
        })
    }

    /// Makes a run of each job, on several threads.
    pub(super) fn build<Job>(
        dtype: Dtype,
        jobs: impl Iterator<Item = Job> + Send,
        threads: usize,
        make: impl Fn(Job) -> Result<ChunkRun> + Sync,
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
        Ok(Self::from_runs(dtype, runs.into_iter().map(|(_, run)| run).collect()))
    }

    /// A vector of `dtype`, which has whole bytes.
    pub(super) fn from_runs(dtype: Dtype, mut runs: Vec<ChunkRun>) -> Self {
        runs.iter_mut().for_each(|run| run.bytes.shrink_to_fit());
        Self::vector(dtype, runs.into_iter().map(Run::Host).collect())
    }

    /// The same, from runs that may be on a GPU.
    pub(super) fn vector(dtype: Dtype, runs: Vec<Run>) -> Self {
        let len: usize = runs.iter().flat_map(Run::chunks).map(|chunk| chunk.len).sum();
        Self { dtype, shape: vec![(len / dtype.value_width()) as u64], runs }
    }

    /// The same bytes as a tensor of this type and shape.
    pub fn with_shape(self, dtype: Dtype, shape: &[u64]) -> Result<Self> {
        if dtype.byte_len(shape) != Some(self.byte_len() as u64) {
            let cause = format!("{} bytes are not a {dtype} tensor of shape {shape:?}", self.byte_len());
            return Err(Error::new(ErrorKind::BadArgument, cause));
        }
        Ok(Self { dtype, shape: shape.to_vec(), ..self })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its extent along each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Its size once decoded.
    pub fn byte_len(&self) -> usize {
        self.chunks().map(|chunk| chunk.len).sum()
    }

    /// Whether it holds weights that were rounded to save space.
    pub fn is_lossy(&self) -> bool {
        self.chunks().any(|chunk| chunk.form == Form::Lossy)
    }

    fn chunks(&self) -> impl Iterator<Item = &ChunkRef> {
        self.runs.iter().flat_map(Run::chunks)
    }

    /// The size of its payloads.
    pub fn stored_len(&self) -> usize {
        self.runs.iter().map(Run::stored_len).sum()
    }

    /// The size of those that are in a GPU's memory.
    pub fn len_on_gpu(&self) -> usize {
        self.runs.iter().filter(|run| matches!(run, Run::Device(_))).map(Run::stored_len).sum()
    }

    /// A copy that is all in ordinary memory.
    pub fn to_host(&self) -> Result<Self> {
        let runs = self.runs.iter().map(|run| Ok(Run::Host(run.on_host()?.into_owned())));
        Ok(Self { dtype: self.dtype, shape: self.shape.clone(), runs: runs.collect::<Result<_>>()? })
    }

    /// The tensors as a [`Bundle`] takes them. It fails if they are too large for one.
    pub(super) fn for_bundle<'a>(tensors: &[&'a Self]) -> Result<Vec<&'a [Run]>> {
        let len: usize = tensors.iter().map(|tensor| tensor.stored_len()).sum();
        if len > Bundle::MAX_PAYLOADS {
            let cause = format!("it has {len} bytes when compressed, and a GPU decodes under 4 GiB at once");
            return Err(Error::new(ErrorKind::OverLimit, cause));
        }
        Ok(tensors.iter().map(|tensor| &tensor.runs[..]).collect())
    }

    /// Decodes each tensor on the CPU, into a slice of its size.
    pub fn decode<'a>(
        pairs: impl IntoIterator<Item = (&'a Self, &'a mut [u8])>,
        options: &Options,
    ) -> Result<()> {
        let mut tensors = Vec::new();
        let mut targets = Vec::new();
        for (tensor, out) in pairs {
            check_target(tensor.byte_len(), out.len())?;
            tensors.push(tensor.runs.iter().map(Run::on_host).collect::<std::result::Result<Vec<_>, _>>()?);
            targets.push(out);
        }
        let mut jobs = Vec::new();
        let mut total = 0;
        for (runs, mut out) in tensors.iter().zip(targets) {
            total += out.len();
            for run in runs {
                for chunk in &run.chunks {
                    let target = out.split_off_mut(..chunk.len).expect("the lengths agree");
                    jobs.push((chunk.form, &run.bytes[chunk.payload.clone()], target));
                }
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

/// The unsigned integers of this width, if `len` bytes are a whole number of them.
pub(super) fn unsigned_dtype(len: usize, width: usize) -> Result<Dtype> {
    let unsigned = [Dtype::U8, Dtype::U16, Dtype::U32, Dtype::U64];
    if let Some(dtype) = unsigned.into_iter().find(|dtype| dtype.value_width() == width)
        && len.is_multiple_of(width)
    {
        return Ok(dtype);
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

fn decode(isa: Isa, form: Form, payload: &[u8], out: &mut [u8]) -> Result<()> {
    let codec = match form {
        Form::Raw => ChunkCodec::Stored,
        Form::Coded => ChunkCodec::Rans,
        Form::Lossy => ChunkCodec::Filtered,
    };
    codec.decode(isa, payload, out)
}

/// Appends a chunk of `len` bytes. `write` adds its payload, which a [`ChunkEncoder`] has confirmed, and gives the codec.
pub(super) fn append_encoded(
    run: &mut ChunkRun,
    len: usize,
    write: impl FnOnce(&mut Vec<u8>) -> Result<ChunkCodec>,
) -> Result<()> {
    let start = run.bytes.len().next_multiple_of(ALIGNMENT);
    run.bytes.resize(start, 0);
    let form = if write(&mut run.bytes)? == ChunkCodec::Stored { Form::Raw } else { Form::Coded };
    run.chunks.push(ChunkRef { form, payload: start..run.bytes.len(), len });
    Ok(())
}
