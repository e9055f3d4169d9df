//! Copying a file's bytes as they are, with several reads in flight.

use std::io::Write;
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
    let pace = options.pace(store.is_remote(), 1 << 20, store.len());
    let starts = (0..store.len()).step_by(pace.batch_len);
    workers::run_in_order(
        pace.threads,
        starts,
        output,
        Vec::new,
        |bytes, start| {
            bytes.resize(pace.batch_len.min((store.len() - start) as usize), 0);
            store.read_at(start, bytes)?;
            options.progress.advance(bytes.len())
        },
        |output, bytes| output.write_all(bytes).in_file(name),
    )?;
    Ok(Report::of(store))
}
