//! Loading the tensors of a container whose bytes are not in the file as they are. The CPU makes them, one at a time.

use weightpack_cuda::{DeviceSlice, Event, Gpu};

use super::cpu;
use super::route::{BaseLocation, Request, Routed};
use crate::error::InFile;
use crate::formats::View;
use crate::formats::store::Store;
use crate::{HostBuffer, Options, Result, Stats};

/// Fills `target` with a view's bytes from `start` on.
fn make(view: &View, store: &Store<'_>, start: u64, target: &mut [u8], options: &Options) -> Result<Stats> {
    let mut make = || -> Result<u64> {
        let mut stored = HostBuffer::new((view.stored.end - view.stored.start) as usize)?;
        let request = Request { store, start: view.stored.start, target: &mut stored[..] };
        let check_cancelled = |_| options.progress.advance(0);
        let read = cpu::load_content(vec![request], BaseLocation::InOptions, options, check_cancelled)?;
        let threads = options.parallelism(false, View::GATHER_LEN, target.len() as u64).threads;
        view.fill(stored, start as usize, target, threads, &options.progress)?;
        Ok(read.bytes_in)
    };
    let bytes_in = make().map_err(|error| error.in_tensor(&view.name)).in_file(&store.name)?;
    options.progress.advance(target.len())?;
    Ok(Stats { bytes_in, bytes_out: target.len() as u64, ..Stats::default() })
}

pub(super) fn load_on_cpu(requests: Vec<Routed<'_, View, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let mut stats = Stats::default();
    for Routed { via: view, request: Request { store, start, target } } in requests {
        if !target.is_empty() {
            stats.add_bytes(&make(view, store, start, target, options)?);
        }
    }
    Ok(stats)
}

/// Nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    gpu: &Gpu,
    requests: Vec<Routed<'_, View, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    for Routed { via: view, request: Request { store, start, target } } in requests {
        if target.is_empty() {
            continue;
        }
        let mut bytes = HostBuffer::new(target.len()).in_file(&store.name)?;
        stats.add_bytes(&make(view, store, start, &mut bytes, options)?);
        if let Some(event) = after {
            // The copy is on the default stream.
            gpu.default_stream().wait(event).in_file(&store.name)?;
        }
        target.write(&bytes).in_file(&store.name)?;
    }
    Ok(Stats { bytes_decoded_on_cpu: stats.bytes_out, ..stats })
}
