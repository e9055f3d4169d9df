//! The loaders' requests for HCT tensors.

use std::sync::Mutex;

use rayon::prelude::*;
use weightpack_cuda::hct::{Decoder, Input};
use weightpack_cuda::{DeviceSlice, Event, Gpu, Stream, dct};
use weightpack_dct::hct::{self, Dtype};

use super::route::{Request, Routed, Target};
use crate::error::InFile;
use crate::formats::hct::HctTensor;
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{Error, Options, Result, Stats};

/// Tensors are read in groups that decode to about this many bytes.
const GROUP_LEN: usize = 1 << 30;

/// Some of a tensor's decoded bytes, from `offset` on.
struct Part<'a, T> {
    store: &'a Store<'a>,
    tensor: &'a HctTensor,
    offset: usize,
    target: T,
}

impl<T> Part<'_, T> {
    fn name_in(&self, error: impl Into<Error>) -> Error {
        self.tensor.name_in(self.store, error)
    }
}

fn into_groups<'a, T>(requests: Vec<Routed<'a, HctTensor, T>>) -> Vec<Vec<Part<'a, T>>> {
    let mut groups = Vec::<Vec<_>>::new();
    let mut free = 0;
    for Routed { via: tensor, request: Request { store, start, target } } in requests {
        if groups.is_empty() || tensor.len > free {
            groups.push(Vec::new());
            free = GROUP_LEN;
        }
        free = free.saturating_sub(tensor.len);
        groups.last_mut().expect("one was pushed").push(Part {
            store,
            tensor,
            offset: start as usize,
            target,
        });
    }
    groups
}

/// Adds a finished group to the statistics and the progress.
fn count<T: Target>(stats: &mut Stats, group: &[Part<'_, T>], options: &Options) -> Result<()> {
    for Part { tensor, target, .. } in group {
        stats.bytes_in += tensor.stored.end - tensor.stored.start;
        stats.bytes_out += target.len() as u64;
        options.progress.advance(target.len())?;
    }
    Ok(())
}

pub(super) fn load_on_cpu(
    requests: Vec<Routed<'_, HctTensor, &mut [u8]>>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    for mut group in into_groups(requests) {
        options.rayon_pool()?.install(|| {
            group.par_iter_mut().try_for_each(|part| {
                let bytes = part.tensor.read(part.store)?;
                decode_part(part.tensor, &bytes, part.offset, part.target)
                    .map_err(|error| part.name_in(error))
            })
        })?;
        count(&mut stats, &group, options)?;
    }
    Ok(stats)
}

fn decode_part(tensor: &HctTensor, bytes: &[u8], offset: usize, target: &mut [u8]) -> Result<()> {
    let parsed = hct::parse(bytes, &tensor.options)?;
    let len = target.len();
    match bytemuck::try_cast_slice_mut(target) {
        Ok(values) if tensor.dtype == Dtype::F32 && len == tensor.len => parsed.decode_into(values)?,
        _ => {
            let decoded = parsed.decode_as(tensor.dtype)?;
            if decoded.len() != tensor.len {
                return Err(std::io::Error::other("it changed while being read").into());
            }
            target.copy_from_slice(&decoded[offset..][..len]);
        }
    }
    Ok(())
}

/// The decoder of the last load, which the next one uses if it asks for as many threads.
#[derive(Debug)]
pub(super) struct IdleDecoder {
    threads: usize,
    decoder: Decoder,
}

/// Nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    gpu: &Gpu,
    idle: &Mutex<Option<IdleDecoder>>,
    requests: Vec<Routed<'_, HctTensor, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let groups = into_groups(requests);
    let Some(file) = groups.first().map(|group| &group[0].store.name) else { return Ok(stats) };
    let readers = options.rayon_pool()?;
    let stream = gpu.new_stream().in_file(file)?;
    let last = lock(idle).take().filter(|last| last.threads == options.threads);
    let mut decoder = match last {
        Some(last) => last.decoder,
        None => Decoder::new(gpu, options.threads).in_file(file)?,
    };
    if let Some(event) = after {
        stream.wait(event).in_file(file)?;
    }
    stream.synchronize().in_file(file)?;

    for group in &groups {
        let read = |part: &Part<'_, _>| part.tensor.read(part.store);
        let stored = readers.install(|| group.par_iter().map(read).collect::<Result<Vec<_>>>())?;
        // Whole tensors are decoded straight into their targets, in one batch.
        let mut whole = Vec::new();
        let mut inputs = Vec::new();
        for (part, bytes) in group.iter().zip(&stored) {
            let target = part.target;
            let input = Input::with_options(bytes, part.tensor.options.clone());
            if part.tensor.dtype != Dtype::F32 {
                // HCTN has no DCT, and its values come back bit for bit.
                let mut values = vec![0; target.len()];
                decode_part(part.tensor, bytes, part.offset, &mut values)
                    .map_err(|error| part.name_in(error))?;
                target.write(&values).map_err(|error| part.name_in(error))?;
                stats.bytes_decoded_on_cpu += target.len() as u64;
            } else if target.len() == part.tensor.len && target.address().is_multiple_of(4) {
                whole.push(part);
                inputs.push(input);
            } else {
                let on_cpu = decode_and_copy(&mut decoder, &stream, input, part);
                stats.bytes_decoded_on_cpu += on_cpu.map_err(|error| part.name_in(error))?;
            }
        }
        let outputs: Vec<_> = whole.iter().map(|part| part.target).collect();
        let done = decoder.decode_into(&inputs, Dtype::F32, &outputs).map_err(|error| match error {
            dct::Error::InBatch { index, .. } => whole[index].name_in(error),
            _ => Error::from(error).in_file(file),
        })?;
        stats.bytes_decoded_on_cpu += done.bytes_decoded_on_cpu;
        count(&mut stats, group, options)?;
    }
    decoder.trim();
    *lock(idle) = Some(IdleDecoder { threads: options.threads, decoder });
    Ok(stats)
}

/// Decodes all of a tensor into new memory, and copies the wanted part. Returns how much of that the CPU decoded.
fn decode_and_copy(
    decoder: &mut Decoder,
    stream: &Stream,
    input: Input<'_>,
    part: &Part<'_, DeviceSlice<'_>>,
) -> Result<u64> {
    let target = part.target;
    let all = stream.gpu().allocate(part.tensor.len)?;
    let done = decoder.decode_into(&[input], Dtype::F32, &[all.slice(..)])?;
    stream.copy(all.slice(part.offset..part.offset + target.len()), target)?;
    stream.synchronize()?;
    Ok(done.bytes_decoded_on_cpu.min(target.len() as u64))
}
