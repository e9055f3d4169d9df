//! Copying a file's bytes as they are, with several reads in flight.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use crate::error::InFile;
use crate::formats::store::Store;
use crate::{Options, Report, Result, workers};

pub(crate) fn copy_store(
    store: &Store<'_>,
    output: impl Write + Send,
    name: &Path,
    options: &Options,
) -> Result<Report> {
    copy_range(store, 0..store.len(), output, name, options)?;
    Ok(Report::of(store))
}

/// `name` is the output's, for errors.
pub(super) fn copy_range(
    store: &Store<'_>,
    range: Range<u64>,
    output: impl Write + Send,
    name: &Path,
    options: &Options,
) -> Result<()> {
    let parallelism = options.parallelism(store.is_remote(), 1 << 20, range.end - range.start);
    workers::run_in_order(
        parallelism.threads,
        range.clone().step_by(parallelism.batch_len),
        output,
        Vec::new,
        |bytes, start| {
            bytes.resize(parallelism.batch_len.min((range.end - start) as usize), 0);
            store.read_at(start, bytes)?;
            options.progress.advance(bytes.len())
        },
        |output, bytes| output.write_all(bytes).in_file(name),
    )?;
    Ok(())
}
