//! Encoding safetensors files as HCT model files.

use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use half::{bf16, f16};
use weightpack_cuda::dct::{self, Dct};
use weightpack_dct::hct::{self, V3_DTYPE, WriteOptions};

use super::groups;
use crate::error::InFile;
use crate::formats::hct::LOSSY_NOTE;
use crate::formats::safetensors::{HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::formats::{LOSSY_KEY, Metadata};
use crate::report::TensorLoss;
use crate::{Checkpoint, Device, Dtype, Error, ErrorKind, Options, Report, Result, Tensor, cuda, workers};

/// Fails unless HCT can be written with these settings.
pub(in crate::commands) fn check_for_encoding(retention: f32, options: &Options) -> Result<()> {
    if !(retention > 0.0 && retention <= 1.0) {
        let cause = format!("retention {retention} is not above 0 and at most 1");
        return Err(Error::new(ErrorKind::BadArgument, cause));
    }
    Options { hct_retention: None, ..options.clone() }.refuse_packing("HCT")
}

/// Encodes with the DCT on the device that the options name.
pub(in crate::commands) struct Encoder<'a> {
    options: &'a Options,
    writing: WriteOptions,
    gpu: Option<cuda::Gpu>,
    /// While one plan exists, the usual kernels stay loaded from one tensor to the next.
    _plan: Option<Dct<f32>>,
    /// The DCT shares out a large matrix through the current rayon pool.
    pool: rayon::ThreadPool,
}

enum Outcome {
    Encoded {
        bytes: Vec<u8>,
        loss: TensorLoss,
    },
    /// It is not floating-point, or not a matrix.
    Unsuited,
    /// The reason why HCT cannot hold it.
    Refused(Error),
}

impl<'a> Encoder<'a> {
    pub(in crate::commands) fn new(options: &'a Options) -> Result<Self> {
        let retention = options.hct_retention.expect("only options with a retention ask for HCT");
        let gpu = match options.device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(cuda::Gpu::open(ordinal)?),
        };
        let plan = gpu.as_ref().map(|gpu| Dct::new(gpu, 3, 256)).transpose()?;
        Ok(Self {
            options,
            writing: WriteOptions::new(retention),
            gpu,
            _plan: plan,
            pool: options.rayon_pool()?,
        })
    }

    /// `name` is what the output will be called.
    pub(in crate::commands) fn encode(
        &self,
        source: Store<'static>,
        mut output: crate::Sink<'_>,
        name: &Path,
    ) -> Result<Report> {
        let mut report = Report { files: 1, hct_files: 1, bytes: source.len(), ..Report::default() };
        let checkpoint = Checkpoint::from_store(source)?;
        let marked = marked_as_lossy(&checkpoint);

        // The header is written last, into room for the longest dtypes and for streams that outgrow their tensors.
        let longest = checkpoint.tensors().iter().map(|tensor| HeaderEntry {
            dtype: std::cmp::max_by_key(tensor.dtype().name(), V3_DTYPE, |name| name.len()),
            len: 2 * tensor.byte_len() as u64 + 256,
            ..HeaderEntry::from(&*tensor.entry)
        });
        let room = write_header(longest, Some(&marked), 0).in_file(name)?.len();
        output.seek(SeekFrom::Start(room as u64)).in_file(name)?;

        let mut listed = Vec::new();
        for group in groups(checkpoint.tensors()) {
            let (buffers, _) = crate::load(group, &self.options.on_cpu().without_hct_reading())?;
            let Self { writing, gpu, pool, .. } = self;
            workers::run_in_order(
                pool.current_num_threads().min(group.len()),
                group.iter().zip(&buffers),
                (&mut listed, &mut report),
                || None,
                |done, (tensor, plain)| {
                    let outcome = pool.install(|| encode_tensor(tensor, plain, writing, gpu.as_ref()))?;
                    *done = Some((tensor, plain, outcome));
                    Ok(())
                },
                |(listed, report), done| {
                    let (tensor, plain, outcome) = done.take().expect("a job is prepared before its turn");
                    let mut entry = HeaderEntry::from(&*tensor.entry);
                    let mut stored = &plain[..];
                    match &outcome {
                        Outcome::Encoded { bytes, loss } => {
                            entry = HeaderEntry { dtype: V3_DTYPE, len: bytes.len() as u64, ..entry };
                            stored = bytes;
                            report.bytes_encoded_on_gpu += if gpu.is_some() { plain.len() as u64 } else { 0 };
                            report.tensor_losses.push(loss.clone());
                        }
                        Outcome::Refused(cause) => report.warnings.push(cause.to_string()),
                        Outcome::Unsuited => {}
                    }
                    listed.push(entry);
                    { output }.write_all(stored).in_file(name)
                },
            )?;
        }
        report.stored_bytes = output.stream_position().in_file(name)?;
        let metadata = if report.tensor_losses.is_empty() { checkpoint.metadata() } else { Some(&marked) };
        let header = write_header(listed, metadata, room).in_file(name)?;
        assert_eq!(header.len(), room, "a stream is at most 2.2 bytes a value, and some fields");
        output.rewind().in_file(name)?;
        output.write_all(&header).in_file(name)?;
        Ok(report)
    }
}

/// The source's metadata, with HCT's loss added to any that the source has had.
fn marked_as_lossy(source: &Checkpoint) -> Metadata {
    let mark = match source.lossy() {
        Some(earlier) => format!("{earlier}; then {LOSSY_NOTE}"),
        None => LOSSY_NOTE.to_owned(),
    };
    let mut metadata = source.metadata().cloned().unwrap_or_default();
    metadata.insert(LOSSY_KEY.to_owned(), mark);
    metadata
}

fn encode_tensor(
    tensor: &Tensor,
    bytes: &[u8],
    writing: &WriteOptions,
    gpu: Option<&cuda::Gpu>,
) -> Result<Outcome> {
    if tensor.shape().len() < 2 || bytes.is_empty() {
        return Ok(Outcome::Unsuited);
    }
    let Some(values) = floats(tensor.dtype(), bytes) else { return Ok(Outcome::Unsuited) };
    let shape: Vec<_> = tensor.shape().iter().map(|&side| side as usize).collect();
    let encoded = match gpu {
        Some(gpu) => cuda::hct::encode(gpu, &values, &shape, writing),
        None => hct::encode(&values, &shape, writing).map_err(Into::into),
    };
    let named = |error: dct::Error| Error::from(error).in_tensor(tensor.name()).in_file(tensor.file());
    match encoded {
        Ok(hct::Encoded { bytes, relative_error, cosine, .. }) => {
            let norm = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            let loss = TensorLoss { tensor: tensor.name().into(), norm, relative_error, cosine };
            Ok(Outcome::Encoded { bytes, loss })
        }
        Err(error @ dct::Error::Data(_)) => Ok(Outcome::Refused(named(error).and("it is stored as it is"))),
        Err(error) => Err(named(error)),
    }
}

fn floats(dtype: Dtype, bytes: &[u8]) -> Option<Vec<f32>> {
    fn convert<const N: usize>(bytes: &[u8], to_f32: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().map(|&value| to_f32(value)).collect())
    }
    match dtype {
        Dtype::F16 => convert(bytes, |value| f16::from_le_bytes(value).to_f32()),
        Dtype::Bf16 => convert(bytes, |value| bf16::from_le_bytes(value).to_f32()),
        Dtype::F32 => convert(bytes, f32::from_le_bytes),
        Dtype::F64 => convert(bytes, |value| f64::from_le_bytes(value) as f32),
        _ => None,
    }
}
