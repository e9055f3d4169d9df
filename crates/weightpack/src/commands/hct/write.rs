//! Encoding safetensors files as HCT model files.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use half::{bf16, f16};
use rayon::ThreadPool;
use rayon::prelude::*;
use weightpack_cuda::dct::{self, Dct};
use weightpack_dct::hct::{self, Encoded, V3_DTYPE, WriteOptions};

use super::decompress::groups;
use super::{has_extension, pool};
use crate::commands::{Action, Conversion, convert};
use crate::error::InFile;
use crate::formats::safetensors::{HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::workers::lock;
use crate::{Checkpoint, Device, Dtype, Error, ErrorKind, Options, Report, Result, Tensor, cuda};

/// What encoding did to one tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorLoss {
    /// The tensor's name.
    pub tensor: String,
    /// The square root of the sum of its squares.
    pub norm: f64,
    /// The RMS of the change over the RMS of the tensor.
    pub relative_error: f64,
    /// The cosine between the tensor and its decoded form.
    pub cosine: f64,
}

impl TensorLoss {
    /// The relative error of several tensors, taken together.
    pub fn overall(losses: &[Self]) -> f64 {
        let sum = |part: fn(&Self) -> f64| losses.iter().map(|loss| part(loss).powi(2)).sum::<f64>();
        let (change, whole) = (sum(|loss| loss.norm * loss.relative_error), sum(|loss| loss.norm));
        if whole > 0.0 { (change / whole).sqrt() } else { 0.0 }
    }
}

/// Encodes a safetensors file as an HCT model file, or makes a folder in which each is encoded under its own name
/// and the other files are copied. The DCT runs on the options' device.
///
/// Floating-point tensors of two or more dimensions keep the share `retention` of their coefficients. The others are
/// stored as they are. So, with a warning, is one that HCT's f16 cannot hold.
pub fn compress(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    retention: f32,
    options: &Options,
) -> Result<(Report, Vec<TensorLoss>)> {
    if !(retention > 0.0 && retention <= 1.0) {
        let cause = format!("retention {retention} is not above 0 and at most 1");
        return Err(Error::new(ErrorKind::BadArgument, cause));
    }
    options.refuse_packing("HCT")?;
    let gpu = match options.device {
        Device::Cpu => None,
        Device::Cuda(ordinal) => Some(cuda::Gpu::open(ordinal)?),
    };
    // A plan that stays keeps the usual kernels loaded from one tensor to the next.
    let _kernels = gpu.as_ref().map(|gpu| Dct::<f32>::new(gpu, 3, 256)).transpose()?;
    let encoding = Encoding {
        writing: WriteOptions::new(retention),
        gpu,
        pool: pool(options)?,
        losses: Mutex::default(),
    };
    let encode = Action::Other(&encoding);
    let in_folder =
        |file: &Location| Ok(if has_extension(&file.name, "safetensors") { encode } else { Action::Copy });
    let mut report = convert(source.as_ref(), output.as_ref(), encode, in_folder, options)?;
    let losses = std::mem::take(&mut *lock(&encoding.losses));
    if losses.is_empty() {
        report.warnings.push("no tensor was encoded: HCT takes floats of two or more dimensions".into());
    }
    Ok((report, losses))
}

struct Encoding {
    writing: WriteOptions,
    gpu: Option<cuda::Gpu>,
    pool: ThreadPool,
    losses: Mutex<Vec<TensorLoss>>,
}

enum Outcome {
    Encoded(Encoded, TensorLoss),
    Unsuited,
    /// The reason why HCT cannot hold it.
    Refused(Error),
}

impl Encoding {
    fn encode(&self, tensor: &Tensor, bytes: &[u8]) -> Result<Outcome> {
        let suits = tensor.shape().len() >= 2 && !bytes.is_empty();
        let Some(values) = suits.then(|| floats(tensor.dtype(), bytes)).flatten() else {
            return Ok(Outcome::Unsuited);
        };
        let shape = Vec::from_iter(tensor.shape().iter().map(|&side| side as usize));
        let encoded = match &self.gpu {
            Some(gpu) => cuda::hct::encode(gpu, &values, &shape, &self.writing),
            None => hct::encode(&values, &shape, &self.writing).map_err(Into::into),
        };
        let blame = |error: dct::Error| Error::from(error).in_tensor(tensor.name()).in_file(tensor.file());
        match encoded {
            Ok(encoded @ Encoded { relative_error, cosine, .. }) => {
                let norm = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                Ok(Outcome::Encoded(
                    encoded,
                    TensorLoss { tensor: tensor.name().into(), norm, relative_error, cosine },
                ))
            }
            Err(error @ dct::Error::Data(_)) => Ok(Outcome::Refused(blame(error))),
            Err(error) => Err(blame(error)),
        }
    }
}

fn floats(dtype: Dtype, bytes: &[u8]) -> Option<Vec<f32>> {
    fn widen<const N: usize>(bytes: &[u8], widen: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().map(|&value| widen(value)).collect())
    }
    match dtype {
        Dtype::F16 => widen(bytes, |value| f16::from_le_bytes(value).to_f32()),
        Dtype::Bf16 => widen(bytes, |value| bf16::from_le_bytes(value).to_f32()),
        Dtype::F32 => widen(bytes, f32::from_le_bytes),
        Dtype::F64 => widen(bytes, |value| f64::from_le_bytes(value) as f32),
        _ => None,
    }
}

impl Conversion for Encoding {
    fn rename(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }

    fn run(&self, source: &Location, mut output: &File, name: &Path, options: &Options) -> Result<Report> {
        let store = Store::open(source)?;
        let mut report = Report { files: 1, bytes: store.len(), ..Report::default() };
        let checkpoint = Checkpoint::from_store(store)?;
        let (tensors, metadata) = (checkpoint.tensors(), checkpoint.metadata());

        // The header is written last, into room for the longest dtypes and for streams that outgrow their tensors.
        let longest = tensors.iter().map(|tensor| {
            let dtype = std::cmp::max_by_key(tensor.dtype().name(), V3_DTYPE, |name| name.len());
            HeaderEntry {
                dtype,
                len: 2 * tensor.byte_len() as u64 + 256,
                ..HeaderEntry::from(&*tensor.entry)
            }
        });
        let room = write_header(longest, metadata, 0).in_file(name)?.len();
        output.seek(SeekFrom::Start(room as u64)).in_file(name)?;
        let mut listed = Vec::new();
        for group in groups(tensors) {
            let (buffers, _) = crate::load(group, &options.on_cpu())?;
            let encode = |(tensor, bytes): (_, &crate::HostBuffer)| self.encode(tensor, bytes);
            let outcomes = self
                .pool
                .install(|| group.par_iter().zip(&buffers).map(encode).collect::<Result<Vec<_>>>())?;
            for ((tensor, plain), outcome) in group.iter().zip(&buffers).zip(outcomes) {
                let (dtype, bytes) = match &outcome {
                    Outcome::Encoded(encoded, _) => (V3_DTYPE, &encoded.bytes[..]),
                    _ => (tensor.dtype().name(), &plain[..]),
                };
                output.write_all(bytes).in_file(name)?;
                listed.push(HeaderEntry {
                    dtype,
                    len: bytes.len() as u64,
                    ..HeaderEntry::from(&*tensor.entry)
                });
                match outcome {
                    Outcome::Encoded(_, loss) => {
                        report.bytes_encoded_on_gpu += self.gpu.as_ref().map_or(0, |_| plain.len() as u64);
                        lock(&self.losses).push(loss);
                    }
                    Outcome::Refused(cause) => {
                        report.warnings.push(cause.and("it is stored as it is").to_string())
                    }
                    Outcome::Unsuited => {}
                }
            }
        }
        report.stored_bytes = output.stream_position().in_file(name)?;
        let header = write_header(listed, metadata, room).in_file(name)?;
        assert_eq!(header.len(), room, "a stream is at most 2.2 bytes a value, and some fields");
        output.rewind().and_then(|()| output.write_all(&header)).in_file(name)?;
        Ok(report)
    }
}
