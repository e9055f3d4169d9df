//! Writing a file's other form, and comparing the two.

use std::fs::{File, FileTimes};
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Direction, FileId, Swap};
use crate::checkpoint::base::Chain;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::tree::resolve_parent;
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
        Direction::Pack => {
            let mut plain = Store::open_plain(&source)?;
            plain.described_regions = swap.regions.clone();
            pack_store(&plain, None, &file, name, &options.clone().destination(name))?
        }
        Direction::Unpack => Unpacker::new(options)?
            .unpack(&Store::open(&source)?, |offset, bytes| write_at(&file, offset, bytes).in_file(name))?,
    };
    copy_attributes(old, &file, swap.mode).in_file(name)?;
    file.sync_all().in_file(name)?;
    if compare(direction, old, scratch, name, options)?.is_none() {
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
/// error, and damage to the new one is a mismatch. `name` is what the file `new` is to be called.
pub(super) fn compare(
    direction: Direction,
    old: &Path,
    new: &Path,
    name: &Path,
    options: &Options,
) -> Result<Option<Report>> {
    if direction == Direction::Unpack {
        return decode_and_compare(&Store::open(&Location::new(old)?)?, new, options);
    }
    let compared = Store::open(&Location::new(new)?).and_then(|mut archive| {
        archive.place = Some(resolve_parent(name));
        refuse_to_need(&archive, old)?;
        decode_and_compare(&archive, old, options)
    });
    match compared {
        Err(error) if error.is_about_content() || error.kind() == ErrorKind::WrongBase => Ok(None),
        compared => compared,
    }
}

/// An archive that is a difference from its own source, however far down its chain, decodes only while that is there.
fn refuse_to_need(archive: &Store<'_>, source: &Path) -> Result<()> {
    let source_id = FileId::of(source)?;
    if Chain::of(archive).files.iter().any(|file| FileId::of(file).is_ok_and(|id| id == source_id)) {
        let cause =
            "its archive could not be read without it, since it is in the chain of that archive's bases";
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(source));
    }
    Ok(())
}

fn decode_and_compare(archive: &Store<'_>, plain: &Path, options: &Options) -> Result<Option<Report>> {
    let plain = Store::open_plain(&Location::new(plain)?)?;
    let differs = AtomicBool::new(false);
    let report = Unpacker::new(options)?.unpack(archive, |offset, bytes| {
        let end = offset + bytes.len() as u64;
        if end > plain.len() || plain.read(offset..end)? != bytes {
            differs.store(true, Relaxed);
        }
        Ok(())
    })?;
    Ok((!differs.into_inner() && report.bytes == plain.len()).then_some(report))
}
