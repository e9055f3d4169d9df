//! Waiting for the commit that a reader has met, and finishing it if its writer has stopped.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::journal::{Unfinished, WorkFiles};
use super::marks::{Mark, Marks};
use super::{FINISHING, MAX_WAIT, Versions, delete, pause, random_text, versions};
use crate::io::location::Location;
use crate::io::remote::grace::{TIDYING, with_grace};
use crate::io::tree::REPLACING;
use crate::{Error, ErrorKind, Progress, Result};

/// A writer that shows no sign of life for this long has stopped.
const SILENCE: Duration = Duration::from_secs(5);

/// Has these folders below `root` lose their marks, but for those that no journal can finish. Says whether there were any.
pub(crate) fn settle_all<'a>(root: &Location, marked: impl Iterator<Item = &'a Path>) -> Result<bool> {
    let mut outermost = Vec::<&Path>::new();
    for folder in marked.collect::<BTreeSet<_>>() {
        if outermost.last().is_none_or(|outer| !folder.starts_with(outer)) {
            outermost.push(folder);
        }
    }
    for &folder in &outermost {
        if folder.file_name().is_none() {
            settle(root)?;
        } else if settle(&root.join(folder)).is_err() {
            // It keeps its mark, which stops only a reader that goes into it.
            Progress::check_current()?;
        }
    }
    Ok(!outermost.is_empty())
}

fn settle(marked: &Location) -> Result<()> {
    let Some(Mark { commit: Some(id), depth, .. }) = Mark::read(marked)? else { return Ok(()) };
    if !id.chars().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(());
    }
    let top = (0..depth).fold(marked.clone(), |folder, _| folder.parent());
    let work = WorkFiles::new(&top, id);
    let started = Instant::now();
    let mut signs = Versions::new();
    let mut last_change = started;
    while started.elapsed() < MAX_WAIT {
        let mut now = versions(&top, false)?;
        now.retain(|name, _| name == Path::new(REPLACING) || WorkFiles::is_name_of_one(name));
        if !now.contains_key(Path::new(REPLACING)) || !now.contains_key(&work.journal_name()) {
            break;
        }
        if now != signs {
            (signs, last_change) = (now, Instant::now());
        } else if last_change.elapsed() >= SILENCE {
            match take_over(&top, &work, &signs) {
                // Another reader came first.
                Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::AlreadyExists) => {}
                finished => return finished.map_err(|error| not_finished(error, &top)),
            }
        }
        pause()?;
    }
    Ok(())
}

fn not_finished(error: Error, folder: &Location) -> Error {
    if error.kind() == ErrorKind::Cancelled {
        return error;
    }
    let cause = format_args!(
        "a write was stopped while its files were being replaced, and could not be finished ({error}); \
         open it with the right to write there, or write it again"
    );
    Error::new(ErrorKind::Io(io::ErrorKind::ResourceBusy), cause).in_file(&folder.name)
}

/// Of the readers that have seen the same `signs`, only one can make the next claim.
fn take_over(top: &Location, work: &WorkFiles<'_>, signs: &Versions) -> Result<()> {
    let claim_name = |number: usize| work.name(&format!("claim-{number}"));
    let number = (0..).take_while(|&number| signs.contains_key(&claim_name(number))).count();
    let claim = top.join(claim_name(number));
    claim.object()?.put(random_text().into(), false)?;
    let finished = with_grace(FINISHING, Duration::MAX, || work.showing_life(|| finish(top, work)));
    match finished {
        Ok(true) => work.remove((0..=number).map(|number| top.join(claim_name(number))).collect()),
        _ => drop(with_grace(TIDYING, SILENCE, || delete(&claim))),
    }
    finished.map(drop)
}

/// Gives `false` if the commit is no longer the folder's to finish.
fn finish(top: &Location, work: &WorkFiles<'_>) -> Result<bool> {
    let unfinished = Unfinished::read(work);
    // A writer that has finished meanwhile has taken its journal away, so the mark has the last word.
    if Mark::read(top)?.is_none_or(|mark| mark.commit.as_ref() != Some(&work.id)) {
        return Ok(false);
    }
    let unfinished = unfinished?;
    let marks = Marks::take_over(top, unfinished.folders(), &work.id)?;
    unfinished.finish(top, marks)?;
    log::warn!("{}: a write that had been stopped is now finished", crate::printable(top.name.display()));
    Ok(true)
}
