//! Writing a file's other form, and comparing the two.

use std::fs::{File, FileTimes};
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Direction, Swap};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::write_at;
use crate::load::unpack::Unpacker;
use crate::pack::pack_store;
use crate::{Error, ErrorKind, Options, Report, Result};

/// Writes the new form at `scratch`, waits for it to reach the disk, and reads it back.
pub(super) fn write(direction: Direction, swap: &Swap, scratch: &Path, options: &Options) -> Result<Report> {
    let (old, name) = (&swap.files[0], &swap.outputs[0]);
    let file = File::create_new(scratch).in_file(name)?;
    let source = Location::new(old)?;
    let report = match direction {
        Direction::Pack => pack_store(&Store::open_plain(&source)?, None, &file, name, options)?,
        Direction::Unpack => Unpacker::new(options)?
            .unpack(&Store::open(&source)?, |offset, bytes| write_at(&file, offset, bytes).in_file(name))?,
    };
    copy_attributes(old, &file, swap.mode).in_file(name)?;
    file.sync_all().in_file(name)?;
    if compare(direction, old, scratch, options)?.is_none() {
        let cause = "it changed while being read, or its new form did not read back the same";
        return Err(Error::new(ErrorKind::Io(io::ErrorKind::Other), cause).in_file(old));
    }
    Ok(report)
}

/// The new form keeps the owner, the permissions and the times, by which tools choose what to prune.
fn copy_attributes(old: &Path, new: &File, mode: Option<u32>) -> io::Result<()> {
    let metadata = old.metadata()?;
    // Not every user may give a file away, and not every file system keeps times.
    let _ =
        new.set_times(FileTimes::new().set_modified(metadata.modified()?).set_accessed(metadata.accessed()?));
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(new, None, Some(metadata.gid()));
        let _ = fchown(new, Some(metadata.uid()), None);
    }
    if let Some(access) = Access::restored(mode, Access::of(old)) {
        access.apply(new);
    }
    Ok(())
}

/// Decodes the archive, and gives its report if it has exactly the plain file's bytes. Damage to the old form is an
/// error, and damage to the new one is a difference.
pub(super) fn compare(
    direction: Direction,
    old: &Path,
    new: &Path,
    options: &Options,
) -> Result<Option<Report>> {
    match direction {
        Direction::Unpack => decode_and_compare(old, new, options),
        Direction::Pack => match decode_and_compare(new, old, options) {
            Err(error) if error.is_about_content() || error.kind() == ErrorKind::WrongBase => Ok(None),
            outcome => outcome,
        },
    }
}

fn decode_and_compare(archive: &Path, plain: &Path, options: &Options) -> Result<Option<Report>> {
    let archive = Store::open(&Location::new(archive)?)?;
    let plain = Store::open_plain(&Location::new(plain)?)?;
    let differs = AtomicBool::new(false);
    let report = Unpacker::new(options)?.unpack(&archive, |offset, bytes| {
        let end = offset + bytes.len() as u64;
        if end > plain.len() || plain.read(offset..end)? != bytes {
            differs.store(true, Relaxed);
        }
        Ok(())
    })?;
    Ok((!differs.into_inner() && report.bytes == plain.len()).then_some(report))
}
