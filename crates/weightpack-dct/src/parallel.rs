//! Spreads work over the current rayon pool, and leaves small jobs on the calling thread.

use rayon::prelude::*;

/// Values per task: enough work to outweigh waking a thread.
pub(crate) const GRAIN: usize = 1 << 15;

/// How many tasks a job over `values` values is worth.
pub(crate) fn tasks(values: usize) -> usize {
    if values < 2 * GRAIN {
        return 1;
    }
    match rayon::current_num_threads() {
        1 => 1,
        threads => (4 * threads).min(values / GRAIN),
    }
}

/// Applies `work` to each item and keeps the order.
pub(crate) fn map<I: Send, O: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync + Send,
) -> Vec<O> {
    let items: Vec<I> = items.into_iter().collect();
    if items.len() < 2 || rayon::current_num_threads() == 1 {
        items.into_iter().map(work).collect()
    } else {
        items.into_par_iter().map(work).collect()
    }
}

/// Splits `data` into tasks, each a whole number of `unit`s long.
pub(crate) fn for_each_part<T: Send>(data: &mut [T], unit: usize, work: impl Fn(&mut [T]) + Sync + Send) {
    let units = (data.len() / unit).div_ceil(tasks(data.len())).max(1);
    map(data.chunks_mut(units * unit), work);
}
