//! Fetching many small ranges of a file in as few round trips as its server allows.

use std::ops::Range;
use std::sync::Mutex;

use super::allowance::Allowance;
use super::stream::Stream;
use super::{MAX_GAP, Piece};
use crate::Result;
use crate::io::remote::MAX_REQUESTS;
use crate::io::remote::ranges::Ranges;
use crate::workers::{self, lock};

/// Fewer ranges than this are not worth a request that the server may not understand.
const MIN_TOGETHER: usize = 4;
/// Apache takes 200 ranges in a request, and nginx a header of 8 KiB.
const MAX_TOGETHER: usize = 200;

/// The ranges must be in order, apart, and within the file. It gives none if the file is downloaded instead.
pub(super) fn fetch(
    file: &Ranges,
    mut ranges: &[Range<u64>],
    allowance: &mut Allowance,
) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    while ranges.len() >= MIN_TOGETHER && !file.wants_single_ranges() {
        if !allowance.grants(file, 1)? {
            return Ok(Vec::new());
        }
        let (batch, rest) = ranges.split_at(ranges.len().min(MAX_TOGETHER));
        let Some(sent) = file.request_together(batch) else { break };
        pieces.extend(sent);
        ranges = rest;
    }
    let runs: Vec<_> = ranges.chunk_by(|first, second| second.start - first.end <= MAX_GAP).collect();
    if !allowance.grants(file, runs.len())? {
        return Ok(Vec::new());
    }
    let pieces = Mutex::new(pieces);
    workers::run(runs.len().min(MAX_REQUESTS), runs.into_iter(), |runs| {
        for run in runs {
            let mut stream = Stream::default();
            for range in run {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                stream.read(file, range.start..run[run.len() - 1].end, &mut bytes)?;
                lock(&pieces).push(Piece { start: range.start, bytes });
            }
        }
        Ok(())
    })?;
    Ok(std::mem::take(&mut lock(&pieces)))
}
