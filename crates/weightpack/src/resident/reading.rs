//! Reading a tensor from a file, and keeping its chunks compressed.

use std::ops::Range;

use weightpack_cuda::bundle::{ChunkRun, Form};
use weightpack_rans::filter::{Filter, Filtered};

use super::packed::{self, Packed};
use crate::archive::ChunkCodec;
use crate::error::InFile;
use crate::load::{DecodedChunk, fold_chunks};
use crate::pack::ChunkEncoder;
use crate::{Dtype, Options, Result, Tensor};

impl Packed {
    /// Reads a tensor. Chunks in the tensor codec are kept as they are, and so are lossy ones. Anything else is
    /// loaded and compressed again.
    pub fn from_tensor(tensor: &Tensor, options: &Options) -> Result<Self> {
        options.refuse_gpu("reading a tensor to keep it compressed")?;
        let width = tensor.dtype().value_width();
        let packed = match range_of_own_chunks(tensor) {
            Some(range) => {
                fold_chunks(&tensor.store, range, options, |run, chunk| keep(run, chunk, width, options))
                    .map(|runs| Self::from_runs(Dtype::U8, runs))
            }
            None => Self::from_bytes(&crate::load([tensor], options)?.0[0], width, options),
        };
        let packed = packed.and_then(|packed| packed.with_shape(tensor.dtype(), tensor.shape()));
        packed.map_err(|error| error.in_tensor(tensor.name())).in_file(tensor.file())
    }
}

/// The tensor's bytes in its archive's source, if it shares no chunk with another and needs no base.
fn range_of_own_chunks(tensor: &Tensor) -> Option<Range<u64>> {
    let range = tensor.content_range()?;
    let index = tensor.store.index.as_ref().filter(|index| index.base.is_none())?;
    let entries = index.covering(&range);
    let are_its_own = range == (entries.first()?.start..entries.last()?.end());
    (are_its_own && entries.iter().all(|entry| (entry.start - range.start).is_multiple_of(8)))
        .then_some(range)
}

fn keep(run: &mut ChunkRun, chunk: DecodedChunk<'_>, width: usize, options: &Options) -> Result<()> {
    let DecodedChunk { codec, payload, bytes, .. } = chunk;
    let len = bytes.len();
    match codec {
        ChunkCodec::Rans => run.push(Form::Coded, payload, len),
        ChunkCodec::Filtered if matches!(Filtered::parse(payload, len)?.filter(), Filter::Lossy(_)) => {
            run.push(Form::Lossy, payload, len);
        }
        _ => {
            let mut encoder = ChunkEncoder::tensor_codec_only(options.isa);
            packed::append_encoded(run, len, |out| encoder.encode(bytes, Some(width), out))?;
        }
    }
    Ok(())
}
