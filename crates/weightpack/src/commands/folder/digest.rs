//! The digests of a folder's files that are not archives.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use twox_hash::XxHash3_128;

use crate::checkpoint::folder::manifest::{Digest, Hash};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::pack::copy_store;
use crate::{Options, Result};

#[derive(Default)]
struct Hasher {
    size: u64,
    hash: XxHash3_128,
}

impl Hasher {
    fn finish(self) -> Digest {
        Digest { size: self.size, hash: Hash(self.hash.finish_128()) }
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.size += bytes.len() as u64;
        self.hash.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// That of a file that has just been written.
pub(super) fn of_local_file(path: &Path) -> Result<Digest> {
    let mut hasher = Hasher::default();
    let file = File::open(path).in_file(path)?;
    io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut hasher).in_file(path)?;
    Ok(hasher.finish())
}

/// That of a source. Its bytes count as done in the progress.
pub(super) fn of_source(file: &Store<'_>, options: &Options) -> Result<Digest> {
    let mut hasher = Hasher::default();
    copy_store(file, &mut hasher, &file.name, options)?;
    Ok(hasher.finish())
}

/// Copies a source, and takes its digest on the way. `name` is the copy's.
#[cfg(feature = "remote")]
pub(super) fn of_copy(
    file: &Store<'_>,
    copy: crate::Sink<'_>,
    name: &Path,
    options: &Options,
) -> Result<(crate::Report, Digest)> {
    struct Both<'a>(Hasher, crate::Sink<'a>);

    impl Write for Both<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.write_all(bytes)?;
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            self.1.flush()
        }
    }

    let mut both = Both(Hasher::default(), copy);
    let report = copy_store(file, &mut both, name, options)?;
    file.check_unchanged()?;
    Ok((report, both.0.finish()))
}
