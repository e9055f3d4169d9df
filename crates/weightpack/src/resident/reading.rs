//! Taking a tensor from a file without decoding it for good.

use weightpack_cuda::rans::{Form, Run};
use weightpack_rans::Encoder;
use weightpack_rans::filter::{Filter, Filtered};

use super::packed::{self, CHUNK_LEN, Packed, RUN_LEN};
use crate::archive::{ChunkCodec, Entry};
use crate::error::InFile;
use crate::{Options, Result, Tensor};

impl Packed {
    /// Reads a tensor. Chunks in the tensor codec are kept as they are, and so are lossy ones. Anything else is
    /// loaded and compressed again.
    pub fn from_tensor(tensor: &Tensor, options: &Options) -> Result<Self> {
        let packed = match own_chunks(tensor) {
            Some(entries) => {
                let threads = packed::threads(options, tensor.byte_len());
                Self::build(entries.chunks(RUN_LEN / CHUNK_LEN), threads, |entries| {
                    read_run(tensor, entries, options)
                })
            }
            None => {
                Self::from_bytes(&crate::load([tensor], options)?.0[0], tensor.dtype().value_width(), options)
            }
        };
        packed.map_err(|error| error.in_tensor(tensor.name())).in_file(tensor.file())
    }
}

/// The tensor's chunks, if it shares none and needs no base. A distant source is left to the loader, which knows
/// how to read it quickly.
fn own_chunks(tensor @ Tensor { store, entry, .. }: &Tensor) -> Option<&[Entry]> {
    let suits = tensor.content_range().is_some() && !store.is_remote() && !entry.range.is_empty();
    let entries = store.index.as_ref().filter(|index| suits && index.base.is_none())?.covering(&entry.range);
    let are_aligned =
        entries.iter().all(|chunk| chunk.start.wrapping_sub(entry.range.start).is_multiple_of(8));
    (are_aligned && entry.range == (entries.first()?.start..entries.last()?.end())).then_some(entries)
}

fn read_run(tensor: &Tensor, entries: &[Entry], options: &Options) -> Result<Run> {
    let (mut run, mut padded, mut decoded) = (Run::default(), Vec::new(), Vec::new());
    run.bytes.reserve_exact(entries.iter().map(Entry::padded_len).sum());
    for entry in entries {
        let len = entry.len as usize;
        padded.resize(entry.padded_len(), 0);
        decoded.resize(len, 0);
        tensor.store.read_at(entry.offset, &mut padded)?;
        let payload = entry.check(&padded)?;
        entry.codec.decode(options.isa, payload, &mut decoded)?;
        match entry.codec {
            ChunkCodec::Rans => packed::append(&mut run, Form::Coded, payload, len),
            ChunkCodec::Filtered if matches!(Filtered::parse(payload, len)?.filter(), Filter::Lossy(_)) => {
                packed::append(&mut run, Form::Lossy, payload, len);
            }
            _ => {
                let width = tensor.dtype().value_width();
                packed::encode(&mut run, &mut Encoder::new(options.isa), &decoded, width, options.isa)?;
            }
        }
        options.progress.advance(len)?;
    }
    Ok(run)
}
