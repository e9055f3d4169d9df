//! `zstd`: what scripts give zstd(1), with its names, defaults and exit statuses.

mod coder;
mod errors;
mod frames;
mod job;
mod list;
mod paths;
mod progress;
mod train;

use std::io::{self, Write};

use weightpack::{ErrorKind, Result};

use crate::arguments::Zstd;
use crate::console::complain;
use job::Job;
use list::Listing;

/// A file that fails does not stop the others, and makes the status 1.
pub fn run(arguments: &Zstd) -> u8 {
    let mut status = 0;
    let mut report = |outcome: Result<()>| {
        if let Err(error) = outcome {
            let is_signal =
                matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Io(io::ErrorKind::BrokenPipe));
            status = status.max(if arguments.quiet < 2 || is_signal { complain(&error) } else { 1 });
        }
        status <= 1
    };
    let outcome = run_each(arguments, &mut report);
    report(outcome);
    status
}

/// Gives each file's outcome to `report`, which says whether to go on.
fn run_each(arguments: &Zstd, report: &mut dyn FnMut(Result<()>) -> bool) -> Result<()> {
    if arguments.version {
        let name = if arguments.quiet > 0 { "" } else { "Zstandard by weightpack v" };
        return Ok(writeln!(io::stdout(), "{name}{}", env!("CARGO_PKG_VERSION"))?);
    }
    let files = paths::sources(arguments)?;
    if arguments.training.is_wanted() {
        return train::run(&files, arguments);
    }
    if arguments.list {
        let mut listing = Listing::new(arguments.verbose > 0);
        for file in &files {
            if !report(listing.add(file)) {
                return Ok(());
            }
        }
        return listing.finish();
    }
    let mut job = Job::new(arguments)?;
    if let Some(output) = &arguments.output
        && !arguments.test
        && !files.is_empty()
    {
        return job.write(&files, output);
    }
    for file in &files {
        if !report(job.one(file)) {
            break;
        }
    }
    Ok(())
}
