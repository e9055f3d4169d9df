//! Loading the tensors of a container whose bytes are not in the file as they are. The CPU makes them, one at a time.

use std::sync::Arc;

use weightpack_cuda::{DeviceSlice, Event, Gpu};

use super::cpu;
use super::route::{BaseLocation, Request, Routed};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{Backing, Fetch, View};
use crate::{HostBuffer, Options, Result, Stats};

/// Fills `target` with a view's bytes from `start` on.
fn make(view: &View, store: &Store<'_>, start: u64, target: &mut [u8], options: &Options) -> Result<Stats> {
    let mut stats = Stats { bytes_out: target.len() as u64, ..Stats::default() };
    let mut read = |backing: &Backing| -> Result<Arc<HostBuffer>> {
        let mut stored = HostBuffer::new((backing.stored.end - backing.stored.start) as usize)?;
        let request = Request { store, start: backing.stored.start, target: &mut stored[..] };
        let check_cancelled = |_| options.progress.advance(0);
        stats.bytes_in =
            cpu::load_content(vec![request], BaseLocation::InOptions, options, check_cancelled)?.bytes_in;
        Ok(Arc::new(view.decode(stored)?))
    };
    let mut make = || -> Result<()> {
        let own = view.own_backing();
        let shared = view.shared_backing();
        let (backing, values) = match store.kept_values.plan(&shared, own.len, target.len() as u64) {
            Fetch::Kept(values) => (&shared, values),
            Fetch::Own => (&own, read(&own)?),
            Fetch::Shared => {
                let values = read(&shared)?;
                store.kept_values.keep(&shared, values.clone());
                (&shared, values)
            }
        };
        let threads = options.parallelism(false, View::GATHER_LEN, target.len() as u64).threads;
        view.fill(backing, &values, start as usize, target, threads, &options.progress)
    };
    make().map_err(|error| error.in_tensor(&view.name)).in_file(&store.name)?;
    options.progress.advance(target.len())?;
    Ok(stats)
}

/// Puts the views that are made from the same bytes next to each other, so that those need be kept only briefly.
pub(super) fn in_file_order<T>(mut requests: Vec<Routed<'_, View, T>>) -> Vec<Routed<'_, View, T>> {
    requests.sort_by_key(|routed| (std::ptr::from_ref(routed.request.store), routed.via.stored.start));
    requests
}

pub(super) fn load_on_cpu(requests: Vec<Routed<'_, View, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let mut stats = Stats::default();
    for Routed { via: view, request: Request { store, start, target } } in in_file_order(requests) {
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
    for Routed { via: view, request: Request { store, start, target } } in in_file_order(requests) {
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
