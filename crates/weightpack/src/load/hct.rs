//! The loaders' requests for HCT tensors.

use std::sync::Mutex;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use weightpack_cuda::hct::{Decoder, Input};
use weightpack_cuda::{DeviceSlice, Event, Gpu, dct};
use weightpack_dct::hct::{self, Dtype};

use crate::error::InFile;
use crate::formats::hct::Stream;
use crate::formats::store::Store;
use crate::load::Request;
use crate::workers::lock;
use crate::{Options, Result, Stats};

/// Tensors are read in groups that decode to about this many bytes.
const GROUP: usize = 1 << 30;

/// Threads for one call. The global pool would be dead in a forked child.
pub(crate) fn pool(options: &Options) -> Result<ThreadPool> {
    let threads = options.pace(false, 1, u64::MAX).threads;
    ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| std::io::Error::other(error).into())
}

/// Some of a tensor's decoded bytes, from `offset` on.
struct Part<'a, T> {
    store: &'a Store<'a>,
    stream: &'a Stream,
    offset: usize,
    target: T,
}

/// Takes the requests for HCT tensors out of the list, in groups.
fn take<'a, T>(requests: &mut Vec<Request<'a, T>>) -> Vec<Vec<Part<'a, T>>> {
    let (mut groups, mut room) = (Vec::<Vec<_>>::new(), 0);
    for Request { store, start, target } in
        requests.extract_if(.., |r| Stream::at(r.store, r.start).is_some())
    {
        let stream = Stream::at(store, start).expect("it was just found");
        if groups.is_empty() || stream.len() > room {
            groups.push(Vec::new());
            room = GROUP;
        }
        room = room.saturating_sub(stream.len());
        let offset = (start - stream.decoded.start) as usize;
        groups.last_mut().expect("one was pushed").push(Part { store, stream, offset, target });
    }
    groups
}

fn count<T>(stats: &mut Stats, group: &[Part<'_, T>], len: fn(&T) -> usize, options: &Options) -> Result<()> {
    for Part { stream, target, .. } in group {
        stats.bytes_in += stream.stored.end - stream.stored.start;
        stats.bytes_out += len(target) as u64;
        options.progress.advance(len(target))?;
    }
    Ok(())
}

/// Serves the requests for HCT tensors, and leaves the others. The statistics count all the tensors.
pub(crate) fn load_on_cpu(requests: &mut Vec<Request<'_, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let mut stats = Stats { tensors: requests.len(), ..Stats::default() };
    let groups = take(requests);
    options.progress.expect(groups.iter().flatten().map(|part| part.target.len() as u64).sum());
    for mut group in groups {
        pool(options)?.install(|| {
            group.par_iter_mut().try_for_each(|Part { store, stream, offset, target }| {
                let bytes = stream.read(store)?;
                decode_part(stream, &bytes, *offset, target).map_err(|error| stream.blame(store, error))
            })
        })?;
        count(&mut stats, &group, |target| target.len(), options)?;
    }
    Ok(stats)
}

fn decode_part(stream: &Stream, bytes: &[u8], offset: usize, target: &mut [u8]) -> Result<()> {
    let (tensor, len) = (hct::parse(bytes, &stream.options)?, target.len());
    match bytemuck::try_cast_slice_mut(target) {
        Ok(values) if stream.dtype == Dtype::F32 && len == stream.len() => tensor.decode_into(values)?,
        _ => {
            let decoded = tensor.decode_as(stream.dtype)?;
            if decoded.len() != stream.len() {
                return Err(std::io::Error::other("it changed while being read").into());
            }
            target.copy_from_slice(&decoded[offset..][..len]);
        }
    }
    Ok(())
}

/// The decoder of the last load, and the number of threads that was asked of it.
pub(crate) type KeptDecoder = Mutex<Option<(usize, Decoder)>>;

/// As [`load_on_cpu`], and nothing is written until `after` has passed.
pub(crate) fn load_on_gpu(
    gpu: &Gpu,
    kept: &KeptDecoder,
    requests: &mut Vec<Request<'_, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats { tensors: requests.len(), ..Stats::default() };
    let groups = take(requests);
    let Some(file) = groups.first().map(|group| &group[0].store.name) else { return Ok(stats) };
    let (readers, stream) = (pool(options)?, gpu.new_stream().in_file(file)?);
    let idle =
        lock(kept).take().filter(|(threads, _)| *threads == options.threads).map(|(_, decoder)| decoder);
    let mut decoder = idle.map_or_else(|| Decoder::new(gpu, options.threads), Ok).in_file(file)?;
    after.map_or(Ok(()), |event| stream.wait(event)).and_then(|()| stream.synchronize()).in_file(file)?;

    for group in &groups {
        let read = |part: &Part<'_, _>| part.stream.read(part.store);
        let stored = readers.install(|| group.par_iter().map(read).collect::<Result<Vec<_>>>())?;
        let (mut whole, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for (part, bytes) in group.iter().zip(&stored) {
            let (target, input) = (part.target, Input::with_options(bytes, part.stream.options.clone()));
            let blame = |error: crate::Error| part.stream.blame(part.store, error);
            if part.stream.dtype != Dtype::F32 {
                // HCTN has no DCT, and its values come back bit for bit.
                let mut values = vec![0; target.len()];
                decode_part(part.stream, bytes, part.offset, &mut values).map_err(blame)?;
                target.write(&values).map_err(|error| blame(error.into()))?;
                stats.bytes_decoded_on_cpu += target.len() as u64;
            } else if target.len() == part.stream.len() && target.address().is_multiple_of(4) {
                whole.push(part);
                inputs.push(input);
                outputs.push(target);
            } else {
                let mut through_copy = || -> std::result::Result<_, dct::Error> {
                    let all = gpu.allocate(part.stream.len())?;
                    let done =
                        decoder.decode_into(std::slice::from_ref(&input), Dtype::F32, &[all.slice(..)])?;
                    stream.copy(all.slice(part.offset..part.offset + target.len()), target)?;
                    stream.synchronize()?;
                    Ok(done.bytes_decoded_on_cpu.min(target.len() as u64))
                };
                stats.bytes_decoded_on_cpu += through_copy().map_err(|error| blame(error.into()))?;
            }
        }
        let done = decoder.decode_into(&inputs, Dtype::F32, &outputs).map_err(|error| match error {
            dct::Error::InBatch { index, .. } => whole[index].stream.blame(whole[index].store, error),
            _ => crate::Error::from(error).in_file(file),
        })?;
        stats.bytes_decoded_on_cpu += done.bytes_decoded_on_cpu;
        count(&mut stats, group, |target| target.len(), options)?;
    }
    decoder.trim();
    *lock(kept) = Some((options.threads, decoder));
    Ok(stats)
}
