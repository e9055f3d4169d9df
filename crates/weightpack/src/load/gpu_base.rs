//! Getting a base's bytes into the targets, where the GPU then adds the differences.

use weightpack_cuda::{DeviceSlice, Event};

use super::plan::{Request, Target};
use crate::archive::MAX_CHUNK_LEN;
use crate::checkpoint::base::{Base, Need, needs};
use crate::error::InFile;
use crate::{GpuLoader, Options, Result, Stats};

/// How many chunks that are wanted in part are decoded at a time.
const MOST_EDGES: usize = 16;

/// Serves, and takes out of the requests, all that is only part of a difference. The rest of the targets that need
/// the base then hold it, checked.
pub(super) fn prepare(
    loader: &GpuLoader,
    requests: &mut Vec<Request<'_, DeviceSlice<'_>>>,
    base: Base,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let (mut edges, mut whole) = (Vec::new(), Vec::new());
    for Request { store, start, target } in requests {
        for need in needs(store, *start..*start + target.len() as u64) {
            let (range, end) = (&need.link.range, *start + target.len() as u64);
            let (from, len) =
                (range.start.saturating_sub(*start) as usize, (range.end.min(end) - *start) as usize);
            if range.start < *start {
                let (edge, rest) = target.split(len);
                edges.push((need, (*start - range.start) as usize, edge));
                (*start, *target) = (*start + len as u64, rest);
            } else if range.end > end {
                let (rest, edge) = target.split(from);
                edges.push((need, 0, edge));
                *target = rest;
            } else {
                whole.push((need, target.slice(from..len)));
            }
        }
    }
    let mut stats = Stats::default();
    if whole.is_empty() && edges.is_empty() {
        return Ok(stats);
    }
    edges.iter().try_for_each(|(need, ..)| need.locate(options).map(drop))?;
    if base == Base::InOptions {
        let locate = |&(need, target): &(Need<'_>, _)| {
            need.locate(options).map(|(store, start)| Request { store, start, target })
        };
        let requests = whole.iter().map(locate).collect::<Result<_>>()?;
        options.progress.expect(whole.iter().map(|(need, _)| need.len() as u64).sum());
        stats.bytes_in = loader.run(requests, after, &Options { base: None, ..options.clone() })?.bytes_in;
    }

    let (needs, targets): (Vec<_>, Vec<_>) = whole.into_iter().unzip();
    let stream = loader.gpu().new_stream()?;
    after.map_or(Ok(()), |event| stream.wait(event))?;
    let digests = loader.filters()?.digests(&targets, &stream)?;
    needs.into_iter().zip(digests).try_for_each(|(need, digest)| need.confirm(digest))?;

    let spare = loader.gpu().allocate(edges.len().min(MOST_EDGES) * MAX_CHUNK_LEN as usize)?;
    for edges in edges.chunks(MOST_EDGES) {
        let place =
            |index: usize| spare.slice(index * MAX_CHUNK_LEN as usize..).slice(..edges[index].0.len());
        let request = |index: usize| Request {
            store: edges[index].0.store,
            start: edges[index].0.link.range.start,
            target: place(index),
        };
        options.progress.expect(edges.iter().map(|(need, _, to)| (need.len() - to.len()) as u64).sum());
        stats.bytes_in += loader.run((0..edges.len()).map(request).collect(), None, options)?.bytes_in;
        for (index, &(need, at, to)) in edges.iter().enumerate() {
            stream
                .copy(place(index).slice(at..at + to.len()), to)
                .and_then(|()| stream.synchronize())
                .in_file(&need.store.name)?;
            stats.bytes_out += to.len() as u64;
        }
    }
    Ok(stats)
}
