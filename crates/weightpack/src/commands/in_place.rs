//! Compressing and decompressing a file or folder where it lies.

use std::path::Path;

use super::folder::in_place as folder;
use super::swap::{Direction, FolderDate, Swap, Swapper, check_for_packing, refuse_patterns};
use super::{cache, refuse_folder_options};
use crate::checkpoint::folder::names::is_archive_name;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::output::folder_of;
use crate::io::tree::{resolve, resolve_parent};
use crate::load::unpack::Unpacker;
use crate::{Address, Error, ErrorKind, Options, Report, Result};

/// Replaces a file by its archive, or each weight file of a folder, which becomes a packed folder under its own name.
///
/// It needs room for one archive more. A file is removed only when its archive is on the disk, and has been decoded
/// and compared with it. After a failure or a kill, each file is whole in one form or both, and the same call finishes.
pub fn compress_in_place(source: impl AsRef<Path>, options: &Options) -> Result<Report> {
    check_for_packing(options)?;
    convert(source.as_ref(), Direction::Pack, options)
}

/// Replaces an archive by its source, or each archive of a folder, with the care of [`compress_in_place`]. An archive
/// whose name does not end in `.wpk` keeps its name.
pub fn decompress_in_place(source: impl AsRef<Path>, options: &Options) -> Result<Report> {
    if options.hct_reading.is_some() {
        return Err(Error::new(ErrorKind::BadArgument, "HCT cannot be decoded in place"));
    }
    convert(source.as_ref(), Direction::Unpack, options)
}

fn convert(source: &Path, direction: Direction, options: &Options) -> Result<Report> {
    Address::new(source).local()?;
    refuse_patterns(options)?;
    cache::refuse_part_of_cache(&if source.is_dir() { resolve(source) } else { resolve_parent(source) })?;
    options.progress.scope(|| {
        if source.is_dir() {
            folder::convert(source, direction, options)
        } else {
            convert_file(source, direction, options)
        }
    })
}

fn convert_file(source: &Path, direction: Direction, options: &Options) -> Result<Report> {
    let refuse = |cause: &str| Err(Error::new(ErrorKind::BadArgument, cause).in_file(source));
    let location = Location::new(source)?;
    refuse_folder_options(&location.name, options)?;
    let output = direction.renamed(source);
    let _date = FolderDate::keep(folder_of(source));
    let mut swapper = Swapper::new(direction);
    match direction {
        Direction::Pack if is_archive_name(source) => {
            return refuse("its name is that of an archive already");
        }
        _ if source.is_symlink() => {
            return refuse("it is a link; name the folder that it and its file are in");
        }
        _ if !source.exists() && output.is_file() => {
            // A run that was killed after its last step has left only its work folder.
            swapper.tidy(folder_of(source));
            return finished_earlier(source, &output, direction, options);
        }
        _ => {}
    }
    folder::refuse_listed_file(source)?;
    let mut swap = Swap { files: vec![source.to_owned()], outputs: vec![output], ..Swap::default() };
    let len = match direction {
        Direction::Pack => {
            let file = Store::open_plain(&location)?;
            swap.regions = super::onnx_data::regions_from_neighbours(&location, &file)?;
            file.len()
        }
        Direction::Unpack => {
            let archive = Store::open(&location)?;
            if archive.index.is_none() && !is_archive_name(source) {
                return refuse("it is not a .wpk archive, and only those are restored in place");
            }
            Unpacker::new(options)?.measure(&archive)?
        }
    };
    folder::refuse_to_replace_base([source], options)?;
    Swapper::expect(len, &options.progress);
    swapper.run(&swap, options)
}

fn finished_earlier(source: &Path, output: &Path, direction: Direction, options: &Options) -> Result<Report> {
    let mut report = match direction {
        Direction::Pack => super::verify(output, options)?,
        Direction::Unpack => Report::of(&Store::open_plain(&Location::new(output)?)?),
    };
    report.files_resumed = 1;
    report
        .warnings
        .push(super::warning(source, format_args!("it is gone, and {} is there already", output.display())));
    Ok(report)
}
