//! Loading the tensors of a container whose bytes are not in the file as they are. The CPU makes them, one at a time.

use weightpack_cuda::{DeviceSlice, Event, Gpu};

use super::cpu;
use super::plan::{Request, Target};
use crate::checkpoint::base::Base;
use crate::error::InFile;
use crate::formats::View;
use crate::formats::store::Store;
use crate::{HostBuffer, Options, Progress, Result, Stats};

/// Takes the requests for views out of the list, each with its view.
fn take<'a, T: Target>(requests: &mut Vec<Request<'a, T>>) -> Vec<(&'a View, Request<'a, T>)> {
    let taken = requests.extract_if(.., |request| View::at(request.store, request.start).is_some());
    let wanted = taken.filter(|request| request.target.len() > 0);
    wanted.filter_map(|request| Some((View::at(request.store, request.start)?, request))).collect()
}

fn make(view: &View, store: &Store<'_>, start: u64, target: &mut [u8], options: &Options) -> Result<Stats> {
    let mut make = || -> Result<u64> {
        let mut stored = HostBuffer::new((view.stored.end - view.stored.start) as usize)?;
        let request = Request { store, start: view.stored.start, target: &mut stored[..] };
        let read = cpu::run(
            vec![request],
            Base::InOptions,
            &Options { progress: Progress::default(), ..options.clone() },
        )?;
        view.fill(stored, start, target, options).map(|()| read.bytes_in)
    };
    let bytes_in = make().map_err(|error| error.in_tensor(&view.name)).in_file(&store.name)?;
    options.progress.advance(target.len())?;
    Ok(Stats { bytes_in, bytes_out: target.len() as u64, ..Stats::default() })
}

/// Serves the requests for views, and leaves the others.
pub(super) fn load_on_cpu(requests: &mut Vec<Request<'_, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let (views, mut stats) = (take(requests), Stats::default());
    options.progress.expect(views.iter().map(|(_, request)| request.target.len() as u64).sum());
    for (view, Request { store, start, target }) in views {
        stats.add_bytes(&make(view, store, start, target, options)?);
    }
    Ok(stats)
}

/// As [`load_on_cpu`], and nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    gpu: &Gpu,
    requests: &mut Vec<Request<'_, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    for (view, Request { store, start, target }) in take(requests) {
        let mut bytes = HostBuffer::new(target.len()).in_file(&store.name)?;
        stats.add_bytes(&make(view, store, start, &mut bytes, options)?);
        // The copy is on the default stream.
        after.map_or(Ok(()), |event| gpu.default_stream().wait(event)).in_file(&store.name)?;
        target.write(&bytes).in_file(&store.name)?;
    }
    Ok(Stats { bytes_decoded_on_cpu: stats.bytes_out, ..stats })
}
