//! Choosing where blocks end with all of a parse in view, which also finds changes that come slowly.

use super::histogram::Histogram;

/// A stretch of a parse.
pub(super) struct Part {
    /// In the source.
    pub end: usize,
    pub histogram: Histogram,
}

/// Joins neighbours, those that lose least by it first, until each split that is left saves more than `price`.
/// Returns where the parts then end.
pub(super) fn block_ends(mut parts: Vec<Part>, price: f32, cost: impl Fn(&Histogram) -> f32) -> Vec<usize> {
    let joined_cost = |parts: &[Part], i: usize| cost(&parts[i].histogram.plus(&parts[i + 1].histogram));
    let mut alone = Vec::from_iter(parts.iter().map(|part| cost(&part.histogram)));
    let mut with_next = Vec::from_iter((1..parts.len()).map(|i| joined_cost(&parts, i - 1)));
    loop {
        let loss = |i: usize| with_next[i] - alone[i] - alone[i + 1];
        let cheapest = (0..with_next.len()).min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        let Some(i) = cheapest.filter(|&i| loss(i) <= price) else {
            return parts.iter().map(|part| part.end).collect();
        };
        let next = parts.remove(i + 1);
        parts[i] = Part { end: next.end, histogram: parts[i].histogram.plus(&next.histogram) };
        alone.remove(i + 1);
        alone[i] = with_next.remove(i);
        for changed in i.saturating_sub(1)..with_next.len().min(i + 1) {
            with_next[changed] = joined_cost(&parts, changed);
        }
    }
}
