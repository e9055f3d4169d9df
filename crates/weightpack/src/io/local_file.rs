//! Reading more local files than the process may hold open.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Error, Source};

#[cfg(unix)]
fn device_and_inode(metadata: &Metadata) -> (u64, u64) {
    use std::os::unix::fs::MetadataExt;
    (metadata.dev(), metadata.ino())
}

/// Makes a source of a file that has just been opened. It stays open, and so outlives its name, unless the process has
/// used half of the files that it may have open.
pub(super) fn keep_or_close(file: File, path: &Path) -> io::Result<Box<dyn Source>> {
    if has_room_for(&file) {
        return Ok(Box::new(file));
    }
    Ok(Box::new(ClosedFile { path: path.canonicalize()?, version: Version::of(&file.metadata()?) }))
}

/// A new descriptor is the lowest that is free, so its number says how many are in use.
#[cfg(unix)]
pub(super) fn has_room_for(file: &File) -> bool {
    let limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    (std::os::fd::AsRawFd::as_raw_fd(file) as u64) < limit / 2
}

#[cfg(not(unix))]
pub(super) fn has_room_for(_: &File) -> bool {
    true
}

/// One file with one content. The time of its making is in it because a new file may get the inode of a deleted one.
#[derive(PartialEq)]
struct Version {
    #[cfg(unix)]
    device_and_inode: (u64, u64),
    created: Option<SystemTime>,
    modified: Option<SystemTime>,
    size: u64,
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        Self {
            #[cfg(unix)]
            device_and_inode: device_and_inode(metadata),
            created: metadata.created().ok(),
            modified: metadata.modified().ok(),
            size: metadata.len(),
        }
    }
}

/// A file that is opened for each read, which fails if its path no longer leads to the same version.
struct ClosedFile {
    path: PathBuf,
    version: Version,
}

impl ClosedFile {
    fn check(&self, now: &Metadata) -> io::Result<()> {
        if Version::of(now) == self.version { Ok(()) } else { Err(io::Error::other(Error::changed())) }
    }
}

impl Source for ClosedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.version.size)
    }

    fn modified(&self) -> io::Result<Option<SystemTime>> {
        self.check(&self.path.metadata()?)?;
        Ok(self.version.modified)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let file = File::open(&self.path)?;
        self.check(&file.metadata()?)?;
        file.read_at(offset, buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_file_is_read_only_while_it_is_the_same_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let other = folder.path().join("other");
        std::fs::write(&path, b"old").unwrap();
        let metadata = path.metadata().unwrap();
        let closed = ClosedFile { path: path.clone(), version: Version::of(&metadata) };
        let mut bytes = [0; 3];
        closed.read_at(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"old");

        std::fs::write(&other, b"new").unwrap();
        File::options().write(true).open(&other).unwrap().set_modified(metadata.modified().unwrap()).unwrap();
        std::fs::rename(&other, &path).unwrap();
        assert!(closed.read_at(0, &mut bytes).unwrap_err().to_string().contains("it changed"));
    }
}
