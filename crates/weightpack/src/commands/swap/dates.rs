//! Keeping the dates of folders, by which trainers choose the checkpoints to resume from and to delete.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Gives a folder its date back when it is dropped, which must be after its work folder is.
pub(in crate::commands) struct FolderDate {
    folder: PathBuf,
    date: SystemTime,
}

impl FolderDate {
    pub(in crate::commands) fn keep(folder: &Path) -> Option<Self> {
        Some(Self { folder: folder.to_owned(), date: folder.metadata().ok()?.modified().ok()? })
    }
}

impl Drop for FolderDate {
    fn drop(&mut self) {
        // Only its owner may, and not every system opens a folder.
        let _ = File::open(&self.folder).and_then(|folder| folder.set_modified(self.date));
    }
}
