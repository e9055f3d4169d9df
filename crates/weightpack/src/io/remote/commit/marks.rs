//! The marks that make readers refuse a store's folders while their files are replaced.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{MAX_WAIT, delete, in_parallel, pause, random_text};
use crate::error::InFile;
use crate::io::location::Location;
use crate::io::tree::REPLACING;
use crate::workers::lock;
use crate::{Error, ErrorKind, Result};

const MAX_MARK_LEN: u64 = 4 << 10;

/// What a mark says, as JSON.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    /// No other process's marks have it.
    owner: String,
    /// The commit whose journal finishes the folder. There is none if two writers may have mixed their files.
    pub(super) commit: Option<String>,
    /// How many levels up the folder with the journal is.
    pub(super) depth: u8,
}

impl Mark {
    /// `None` if the folder has no mark, or one that says something else.
    pub(super) fn read(folder: &Location) -> Result<Option<Self>> {
        match folder.join(REPLACING).object()?.read_at_most(MAX_MARK_LEN) {
            Ok(text) => Ok(serde_json::from_slice(&text).ok()),
            Err(error)
                if matches!(error.kind(), ErrorKind::Io(io::ErrorKind::NotFound) | ErrorKind::OverLimit) =>
            {
                Ok(None)
            }
            Err(error) => Err(error.in_file(&folder.name)),
        }
    }

    fn write(&self, folder: &Location, overwrite: bool) -> Result<()> {
        let text = serde_json::to_vec(self).expect("its fields are plain");
        folder.join(REPLACING).object()?.put(text.into(), overwrite).in_file(&folder.name)
    }
}

/// One process's marks.
pub(super) struct Marks<'a> {
    top: &'a Location,
    subfolders: Vec<PathBuf>,
    mark: Mark,
}

impl<'a> Marks<'a> {
    /// Sets the marks of a new commit. The top folder's comes first, and from then on the commit counts.
    pub(super) fn set(top: &'a Location, folders: &[PathBuf], commit: &str) -> Result<Self> {
        let mut marks = Self::new(top, folders, commit);
        if marks.mark.write(top, false).is_ok() {
            marks.write_below()?;
        } else {
            // The writer whose mark is there may still be at work, and only this process would notice that.
            marks.mark.commit = None;
            marks.write()?;
        }
        Ok(marks)
    }

    /// Replaces the marks of a commit whose writer has stopped.
    pub(super) fn take_over(top: &'a Location, folders: &[PathBuf], commit: &str) -> Result<Self> {
        let marks = Self::new(top, folders, commit);
        marks.write()?;
        Ok(marks)
    }

    fn new(top: &'a Location, folders: &[PathBuf], commit: &str) -> Self {
        let subfolders = folders.iter().filter(|folder| folder.file_name().is_some()).cloned().collect();
        Self {
            top,
            subfolders,
            mark: Mark { owner: random_text(), commit: Some(commit.to_owned()), depth: 0 },
        }
    }

    fn write(&self) -> Result<()> {
        self.mark.write(self.top, true)?;
        self.write_below()
    }

    fn write_below(&self) -> Result<()> {
        in_parallel(self.subfolders.iter().collect(), |folder| {
            let depth = u8::try_from(folder.iter().count()).unwrap_or(u8::MAX);
            Mark { depth, ..self.mark.clone() }.write(&self.top.join(folder), true)
        })
    }

    /// Whether the top mark is still this process's. A reader that has taken the commit over is waited for.
    pub(super) fn are_held(&self) -> Result<bool> {
        let started = Instant::now();
        loop {
            match Mark::read(self.top)? {
                Some(found) if found.owner == self.mark.owner => return Ok(true),
                Some(found) if self.is_takeover(&found) && started.elapsed() < MAX_WAIT => pause()?,
                _ => return Ok(false),
            }
        }
    }

    fn is_takeover(&self, found: &Mark) -> bool {
        found.commit.is_some() && found.commit == self.mark.commit
    }

    /// Ends a commit whose changes have had this outcome. A store has no locks. If another process has touched a mark, its
    /// files may be mixed with ours, so the marks stay unless the folder proves to be just what the commit makes.
    pub(super) fn remove(
        mut self,
        applied: Result<()>,
        is_fulfilled: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        // A store may refuse what a reader has done already.
        if applied
            .as_ref()
            .is_err_and(|error| error.http_status().is_none() || self.are_held().unwrap_or(true))
        {
            return applied;
        }
        let subfolders = Vec::from_iter(self.subfolders.iter().map(|folder| self.top.join(folder)));
        let is_held = self.are_held()?;
        let others = Mutex::new(Vec::new());
        in_parallel(subfolders.iter().chain((!is_held).then_some(self.top)).collect(), |folder| {
            let found = Mark::read(folder)?;
            if found.as_ref().is_none_or(|found| found.owner != self.mark.owner) {
                lock(&others).push((folder, found));
            }
            Ok(())
        })?;
        let others = lock(&others);
        if let Some((folder, _)) = others.first()
            && (others.iter().any(|(_, found)| found.is_some()) || !is_fulfilled()?)
        {
            self.mark.commit = None;
            self.write()?;
            let cause = "another process wrote it at the same time";
            return Err(Error::new(ErrorKind::Io(io::ErrorKind::ResourceBusy), cause).in_file(&folder.name));
        }
        in_parallel(subfolders.iter().collect(), |folder| delete(&folder.join(REPLACING)))?;
        delete(&self.top.join(REPLACING))
    }
}
