//! What a writer leaves in a folder so that another process can finish its commit.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::marks::Marks;
use super::{NewFile, Replacement, Versions, delete, in_parallel, versions};
use crate::error::InFile;
use crate::io::is_contained;
use crate::io::location::Location;
use crate::io::remote::Staged;
use crate::io::remote::bucket::SentParts;
use crate::io::remote::grace::{TIDYING, with_grace};
use crate::io::tree::{REPLACING, WORK_FILE_SUFFIX};
use crate::{Error, ErrorKind, Progress, Result};

const PREFIX: &str = ".weightpack-commit-";
/// How often a commit that is under way shows that its writer lives.
const BEAT: Duration = Duration::from_secs(1);
/// A writer adds 4 MiB of small files, and 16 KiB for each other one.
const MAX_JOURNAL_LEN: u64 = 1 << 30;
/// How long the removal of the work files may take. Any that stay are passed over by every reader.
const MAX_TIDYING: Duration = Duration::from_secs(5);

/// It is stored as one line of JSON, which each file's first bytes follow.
#[derive(Serialize, Deserialize)]
pub(super) struct Journal {
    folders: Vec<PathBuf>,
    files: Vec<Entry>,
    stale: Vec<PathBuf>,
    /// The versions of those of these files that were there before.
    earlier: Versions,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    relative: PathBuf,
    is_list: bool,
    len: u64,
    /// How many of its bytes the journal has. With no parts, that is all of them.
    start_len: usize,
    parts: Option<SentParts>,
    /// Those bytes, which are stored after the JSON.
    #[serde(skip)]
    start: Bytes,
}

impl Entry {
    /// Whether its object is the one that was uploaded. `None` if it has the same length and first bytes, and no more is known.
    fn is_in(&self, folder: &Location) -> Result<Option<bool>> {
        let object = folder.join(&self.relative).object()?;
        let verdict = match self.parts.as_ref().map(|parts| parts.has_made(&object)) {
            Some(Some(has_made)) => Some(has_made),
            Some(None) => (!object.has(self.len, &self.start)).then_some(false),
            None => Some(object.has(self.len, &self.start)),
        };
        Progress::check_current()?;
        Ok(verdict)
    }
}

fn unusable(cause: &str) -> Error {
    Error::new(ErrorKind::WrongFormat, cause)
}

impl Journal {
    pub(super) fn of(replacement: &Replacement, versions: &Versions) -> Self {
        let entry = |NewFile { relative, is_list, staged }: &NewFile| Entry {
            relative: relative.clone(),
            is_list: *is_list,
            len: staged.len(),
            start_len: staged.start().len(),
            parts: staged.parts(),
            start: staged.start().clone(),
        };
        let names = replacement.files.iter().map(|file| &file.relative).chain(&replacement.stale);
        Self {
            folders: replacement.folders.clone(),
            files: replacement.files.iter().map(entry).collect(),
            stale: replacement.stale.clone(),
            earlier: names.filter_map(|name| Some((name.clone(), versions.get(name)?.clone()))).collect(),
        }
    }

    fn parse(mut bytes: Bytes) -> Option<Self> {
        let line = bytes.split_to(bytes.iter().position(|&byte| byte == b'\n')? + 1);
        let mut journal: Self = serde_json::from_slice(&line).ok()?;
        for Entry { len, start_len, parts, start, .. } in &mut journal.files {
            if *start_len > bytes.len() || (parts.is_none() && *len != *start_len as u64) {
                return None;
            }
            *start = bytes.split_to(*start_len);
        }
        let is_inside = |path: &PathBuf| is_contained(&path.to_string_lossy());
        let names_a_file = |path: &PathBuf| is_inside(path) && path.file_name().is_some();
        let files = journal.files.iter().map(|file| &file.relative);
        let is_sound = journal.folders.iter().all(is_inside) && files.chain(&journal.stale).all(names_a_file);
        (is_sound && bytes.is_empty()).then_some(journal)
    }

    /// Whether the folder is sure to be what this commit makes of one that had the files `before`.
    pub(super) fn is_fulfilled(&self, folder: &Location, before: &Versions) -> Result<bool> {
        let mut others = versions(folder, true)?;
        others.retain(|name, _| !name.ends_with(REPLACING) && !WorkFiles::is_name_of_one(name));
        for entry in &self.files {
            others.remove(&entry.relative);
        }
        let is_in_doubt = AtomicBool::new(
            self.stale.iter().any(|name| others.contains_key(name))
                || others.keys().any(|name| !before.contains_key(name)),
        );
        in_parallel(self.files.iter().collect(), |entry| {
            is_in_doubt.fetch_or(entry.is_in(folder)? != Some(true), Relaxed);
            Ok(())
        })?;
        Ok(!is_in_doubt.into_inner())
    }
}

/// A journal that has been read back, with what its folder holds by then.
pub(super) struct Unfinished {
    journal: Journal,
    now: Versions,
}

impl Unfinished {
    /// It fails if someone else has put a file there since, which is then not replaced.
    pub(super) fn read(work: &WorkFiles<'_>) -> Result<Self> {
        let stored = work.folder.join(work.journal_name()).object()?.read_at_most(MAX_JOURNAL_LEN)?;
        let journal = Journal::parse(stored.into()).ok_or_else(|| unusable("its journal is malformed"))?;
        let unfinished = Self { journal, now: versions(work.folder, true)? };
        unfinished.check_files(work.folder, |entry| unfinished.is_new(&entry.relative))?;
        Ok(unfinished)
    }

    pub(super) fn folders(&self) -> &[PathBuf] {
        &self.journal.folders
    }

    /// Whether the file is still the one from before the commit.
    fn is_old(&self, relative: &Path) -> bool {
        self.now.get(relative).is_some_and(|now| Some(now) == self.journal.earlier.get(relative))
    }

    fn is_new(&self, relative: &Path) -> bool {
        self.now.contains_key(relative) && !self.is_old(relative)
    }

    /// Fails if any of the chosen files is not the one that was uploaded.
    fn check_files(&self, folder: &Location, is_chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        in_parallel(self.journal.files.iter().filter(|entry| is_chosen(entry)).collect(), |entry| {
            if entry.is_in(folder)? == Some(false) {
                return Err(unusable("it is not the file that was uploaded")
                    .in_file(folder.name.join(&entry.relative)));
            }
            Ok(())
        })
    }

    pub(super) fn finish(&self, folder: &Location, marks: Marks<'_>) -> Result<()> {
        let Journal { folders, files: entries, stale, .. } = &self.journal;
        let mut files = Vec::new();
        for Entry { relative, is_list, len, parts, start, .. } in entries {
            let object = folder.join(relative).object()?;
            let staged = Staged::resume(object, *len, start.clone(), parts.clone(), self.is_new(relative));
            files.push(NewFile { relative: relative.clone(), is_list: *is_list, staged });
        }
        let replacement = Replacement { folders: folders.clone(), files, stale: stale.clone() };
        let applied = replacement
            .apply(folder, &marks, |relative| self.is_old(relative))
            // Azure completes an upload even if a writer that failed has emptied its parts.
            .and_then(|()| self.check_files(folder, |entry| entry.parts.is_some()));
        marks.remove(applied, || self.journal.is_fulfilled(folder, &self.now))
    }
}

/// The objects that belong to one commit. Their names are those of work files, so no listing shows them.
pub(super) struct WorkFiles<'a> {
    folder: &'a Location,
    pub(super) id: String,
}

impl<'a> WorkFiles<'a> {
    pub(super) fn new(folder: &'a Location, id: String) -> Self {
        Self { folder, id }
    }

    /// Whether a name in a folder is that of any commit's work file.
    pub(super) fn is_name_of_one(name: &Path) -> bool {
        let name = name.to_string_lossy();
        name.starts_with(PREFIX) && name.ends_with(WORK_FILE_SUFFIX)
    }

    pub(super) fn name(&self, role: &str) -> PathBuf {
        format!("{PREFIX}{}-{role}{WORK_FILE_SUFFIX}", self.id).into()
    }

    pub(super) fn journal_name(&self) -> PathBuf {
        self.name("journal")
    }

    pub(super) fn write_journal(&self, journal: &Journal) -> Result<()> {
        let mut bytes =
            serde_json::to_vec(journal).map_err(std::io::Error::from).in_file(&self.folder.name)?;
        bytes.push(b'\n');
        for file in &journal.files {
            bytes.extend_from_slice(&file.start);
        }
        self.folder.join(self.journal_name()).object()?.put(bytes.into(), true).in_file(&self.folder.name)
    }

    /// Runs `work`, and meanwhile keeps changing an object, by which a waiting reader knows not to take over.
    pub(super) fn showing_life<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let sign = self.folder.join(self.name("alive")).object()?;
        let progress = Progress::current().unwrap_or_default();
        let (running, finished) = mpsc::channel::<()>();
        thread::scope(|scope| {
            thread::Builder::new().name("weightpack".into()).spawn_scoped(scope, move || {
                while finished.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                    // A fault that lasts fails the work too.
                    let _ = progress.scope(|| sign.put(super::random_text().into(), true));
                }
            })?;
            let _running = running;
            work()
        })
    }

    /// Deletes them, and these others, as far as that is soon done.
    pub(super) fn remove(&self, mut others: Vec<Location>) {
        others.extend([self.journal_name(), self.name("alive")].map(|name| self.folder.join(name)));
        let _ = with_grace(TIDYING, MAX_TIDYING, || in_parallel(others.iter().collect(), delete));
    }
}

/// Whether any bytes parse as a journal. It panics if that names a path outside its folder, or misstates a file's bytes.
#[cfg(any(test, fuzzing))]
pub fn check_journal(bytes: &[u8]) -> bool {
    let Some(journal) = Journal::parse(Bytes::copy_from_slice(bytes)) else { return false };
    let files = journal.files.iter().map(|file| &file.relative);
    for path in files.chain(&journal.stale).chain(&journal.folders) {
        assert!(!path.has_root() && path.iter().all(|part| part != ".."), "{path:?}");
    }
    assert!(bytes.ends_with(&Vec::from_iter(journal.files.iter().flat_map(|entry| entry.start.clone()))));
    for entry in &journal.files {
        assert!(entry.parts.is_some() || entry.len == entry.start.len() as u64);
    }
    true
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::samples::Rng;

    use super::*;

    const SOUND: &str = r#"{"folders":["","sub"],"stale":["old"],"earlier":{"old":"1"},"files":[
        {"relative":"sub/a","is_list":true,"len":2,"start_len":2,"parts":null},
        {"relative":"b","is_list":false,"len":9,"start_len":1,"parts":{"id":"x","parts":["1"]}}]}"#;

    fn stored(line: &str) -> Bytes {
        format!("{}\naab", line.replace('\n', "")).into()
    }

    fn parse(line: &str) -> Option<Journal> {
        Journal::parse(stored(line))
    }

    #[test]
    fn a_journal_names_nothing_outside_its_folder() {
        assert!(parse(SOUND).unwrap().files.iter().map(|entry| &entry.start).eq(["aa", "b"]));
        for name in [r#""sub""#, r#""sub/a""#, r#""old"]"#] {
            for outside in ["../", "/", "x/../../"] {
                assert!(parse(&SOUND.replace(name, &format!("\"{outside}{}", &name[1..]))).is_none());
            }
        }
        assert!(parse(&SOUND.replace(r#""b""#, r#"".""#)).is_none());
    }

    #[test]
    fn damage_never_gives_a_file_other_bytes_than_it_states() {
        let mut rng = Rng(1);
        let mut parsed = 0;
        for _ in 0..5000 {
            let mut line = SOUND.to_owned();
            let (at, from) = (rng.below(SOUND.len()), rng.below(SOUND.len()));
            line.replace_range(at..at + rng.below(2), &SOUND[from..=from].repeat(rng.below(3)));
            parsed += usize::from(check_journal(&stored(&line)));
        }
        assert!(parsed > 100);
    }
}
