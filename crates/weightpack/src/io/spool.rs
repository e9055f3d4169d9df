//! Temporary files for what is too large for memory.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;

use crate::Error;

/// A file with no name, which the system removes however the process ends. Its errors name its folder.
pub(crate) struct Spool {
    file: File,
    folder: PathBuf,
}

impl Spool {
    /// Makes it in `TMPDIR` if that is set, and otherwise in `/var/tmp`, since `/tmp` is often in memory.
    pub(crate) fn new() -> io::Result<Self> {
        let on_disk = PathBuf::from("/var/tmp");
        if std::env::var_os("TMPDIR").is_none()
            && let Ok(file) = tempfile::tempfile_in(&on_disk)
        {
            return Ok(Self { file, folder: on_disk });
        }
        let folder = std::env::temp_dir();
        match tempfile::tempfile_in(&folder) {
            Ok(file) => Ok(Self { file, folder }),
            Err(error) => Err(no_room(&error, &folder)),
        }
    }

    /// The file, to be read from its start.
    pub(crate) fn into_file(mut self) -> io::Result<File> {
        self.file.rewind()?;
        Ok(self.file)
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| no_room(&error, &self.folder))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Spool {
    fn seek(&mut self, position: io::SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

fn no_room(error: &io::Error, folder: &std::path::Path) -> io::Error {
    let cause = format_args!("cannot write a temporary file in {}: {}", folder.display(), error.kind());
    let ours = Error::new(crate::ErrorKind::Io(error.kind()), cause).and("TMPDIR names another folder");
    io::Error::new(error.kind(), ours)
}
