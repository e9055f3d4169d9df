//! Finding out whether a load would fail, before it writes anything.

use super::plan::Plan;
use super::route::{Request, Routed, Routes};
use super::{cpu, frames, hct, views};
use crate::checkpoint::base::base_refs;
use crate::io::grow_to;
use crate::{HostBuffer, Options, Result, Tensor, workers};

/// Reads what a load of these tensors would read, checks it, and keeps nothing. A load that fails leaves nothing of use
/// in its targets, so call this first where those hold weights that must survive a damaged file.
///
/// An archive's chunks are checked by their checksums and layout, and the options' base, if there is one, by its digests. Other
/// compressed tensors are decoded on the CPU. A plain file is only checked for not having changed since it was opened.
pub fn check_stored<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, options: &Options) -> Result<()> {
    options.refuse_gpu("checking stored tensors")?;
    let routes = Routes::new(tensors.into_iter().map(|tensor| (tensor, tensor.byte_len())))?;
    options.progress.scope(|| check(routes, options))
}

/// The same for an update, whose base is in its targets.
pub(super) fn check_update(tensors: &[&Tensor], options: &Options) -> Result<()> {
    check_stored(tensors.iter().copied(), &options.with_base(None).on_cpu())
}

fn check(routes: Routes<'_, usize>, options: &Options) -> Result<()> {
    let Routes { mut content, frames, views, hct, totals } = routes;
    content.retain(|request| request.store.index.is_some());
    check_chunks(content, options)?;

    frames::check(frames, options)?;
    for Routed { via, request: Request { store, start, target: len } } in views::in_file_order(views) {
        options.progress.expect(len as u64);
        let request = Request { store, start, target: &mut HostBuffer::new(len)?[..] };
        views::load_on_cpu(vec![Routed { via, request }], options)?;
    }
    for Routed { via, request: Request { store, start, target: len } } in hct {
        options.progress.expect(len as u64);
        let request = Request { store, start, target: &mut HostBuffer::new(len)?[..] };
        hct::load_on_cpu(vec![Routed { via, request }], options)?;
    }
    totals.check_unchanged()
}

fn check_chunks(requests: Vec<Request<'_, usize>>, options: &Options) -> Result<()> {
    options.progress.expect(requests.iter().map(|request| request.target as u64).sum());
    let plan = Plan::new(requests, options, cpu::STAGING);
    workers::run(plan.parallelism.threads, plan, |batches| {
        let mut staging = Vec::new();
        for batch in batches {
            batch.read_more(grow_to(&mut staging, batch.staged), 0..batch.staged)?;
            for item in &batch.items {
                let base_ref = base_refs(batch.store, item.span.range()).next();
                item.payload(&staging)
                    .and_then(|payload| {
                        item.span.codec().check_layout(payload, item.span.len(), base_ref.is_some())
                    })
                    .map_err(|error| batch.store.name_tensor_at(error, item.position()))?;
                if let (Some(base), Some(base_ref)) = (options.base.as_deref(), base_ref) {
                    base_ref.read(Some(base), options.isa)?;
                }
            }
            options.progress.advance(batch.output)?;
        }
        Ok(())
    })
}
