//! Whole jobs on files and folders: compressing, decompressing, verifying, describing, converting and comparing them.

pub mod cache;
mod convert;
mod dependents;
mod diff;
mod folder;
pub mod hct;
mod in_place;
mod inspect;
#[cfg(all(feature = "mount", target_os = "linux"))]
pub(crate) mod mount;
mod nearby;
#[cfg(feature = "async")]
pub mod nonblocking;
mod onnx_data;
mod output;
mod pieces;
mod pipes;
mod swap;
mod to_safetensors;

use std::path::Path;

use convert::{Conversion, Converter, convert_file};
pub use dependents::check_removable;
pub use diff::{Diff, DiffKind, TensorDiff, ValueChange, diff};
use folder::Plan;
pub use folder::in_place::unlist;
pub use in_place::{compress_in_place, decompress_in_place};
pub use inspect::{FileInfo, inspect, inspect_with};
pub use to_safetensors::convert;

use crate::checkpoint::base::refuse_to_overwrite_base;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{resolve, resolve_parent};
use crate::{Address, Error, ErrorKind, Options, Report, Result};

/// Packs a file, or makes a folder in which weight files are packed, the others copied, and all listed in a manifest.
/// A file that is damaged or of no known format is archived exactly, with a warning.
///
/// The output appears only when it is complete, and the source is never changed. A folder that fails or is cancelled
/// keeps its finished files in a work folder, and the same call resumes from them.
pub fn compress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let output = output.as_ref();
    options.progress.scope(|| {
        Address::new(output).check_output()?;
        let conversion = Conversion::for_compressing(options);
        match options.hct_retention {
            Some(retention) => hct::check_for_encoding(retention, options)?,
            None => options.check_for_packing()?,
        }
        let mut report = match locate(source.as_ref(), options)? {
            None => pipes::compress_stdin(conversion, output, options)?,
            Some(source) if source.is_folder()? => {
                pipes::refuse_folder(&source, output, options)?;
                Plan::for_compressing(source, conversion, options)?.write(output, options)?
            }
            Some(source) => compress_file(conversion, &source, output, options)?,
        };
        if conversion == Conversion::EncodeHct && report.tensor_losses.is_empty() {
            report.warnings.push("no tensor was encoded: HCT takes floats of two or more dimensions".into());
        }
        Ok(report)
    })
}

fn compress_file(
    conversion: Conversion,
    source: &Location,
    output: &Path,
    options: &Options,
) -> Result<Report> {
    refuse_folder_options(&source.name, options)?;
    let mut file = conversion.open(source)?;
    let mut data_files = onnx_data::DataFiles::new();
    if conversion == Conversion::Pack {
        file.described_regions = onnx_data::regions_from_neighbours(source, &file)?;
        if onnx_data::may_be_model(&source.name) {
            data_files = onnx_data::data_files(&file)?;
        }
    }
    let own_path = resolve_parent(&source.name);
    let is_source =
        |base: &Store<'_>| own_path == resolve(&base.name) || own_path == resolve_parent(&base.name);
    let mut report;
    if options.base.as_ref().is_some_and(|base| base.stores().any(is_source)) {
        // An archive of differences from its own source could never be restored without that source.
        refuse_to_overwrite_base(output, options.base.as_deref())?;
        report = convert_file(conversion, source, file, output, &options.with_base(None))?;
        report.warnings.push(warning(&source.name, "it is the base itself, so it is packed with no base"));
    } else {
        report = convert_file(conversion, source, file, output, options)?;
    }
    onnx_data::warn_of_data_files(&source.name, &data_files, &mut report);
    Ok(report)
}

/// Undoes [`compress`], and checks the result against the hash of the source, and a folder against its manifest. It
/// also decodes HCT, and a single Zstandard or LZ4 file, and makes a layer blob a safetensors file of one tensor, named
/// `tensor`.
pub fn decompress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let output = output.as_ref();
    options.progress.scope(|| {
        Address::new(output).check_output()?;
        let Some(source) = locate(source.as_ref(), options)? else {
            return pipes::decompress_stdin(output, options);
        };
        if source.is_folder()? {
            pipes::refuse_folder(&source, output, options)?;
            return Plan::for_restoring(source, options)?.write(output, options);
        }
        refuse_folder_options(&source.name, options)?;
        let file = Store::open(&source)?;
        convert_file(Conversion::for_restoring(&file, options)?, &source, file, output, options)
    })
}

/// Copies a file or folder as it is, with the same care. Its use is to download from an address.
pub fn copy(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let output = output.as_ref();
    options.progress.scope(|| {
        Address::new(output).check_output()?;
        options.refuse_packing("a copy")?;
        options.refuse_gpu("a copy")?;
        let source = Location::new(source.as_ref())?;
        if source.is_folder()? {
            pipes::refuse_folder(&source, output, options)?;
            return Plan::for_compressing(source, Conversion::Copy, options)?.write(output, options);
        }
        refuse_folder_options(&source.name, options)?;
        convert_file(Conversion::Copy, &source, Store::open_plain(&source)?, output, options)
    })
}

/// Makes all the checks of [`decompress`], and writes nothing. In a folder, it also checks that each model has all its
/// shards, and that each shard index finds its tensors.
pub fn verify(source: impl AsRef<Path>, options: &Options) -> Result<Report> {
    options.progress.scope(|| {
        let file = match locate(source.as_ref(), options)? {
            None => pipes::open_stdin(options)?,
            Some(source) if source.is_folder()? => {
                // Nothing is written, so following a link can leak nothing.
                return Plan::for_restoring(source, &options.clone().follow_links(true))?.verify(options);
            }
            Some(source) => {
                refuse_folder_options(&source.name, options)?;
                Store::open(&source)?
            }
        };
        let conversion = Conversion::for_restoring(&file, options)?;
        let converter = Converter::new(options);
        options.progress.expect(converter.measure(conversion, &file)?);
        converter.verify(conversion, file)
    })
}

/// Gives `None` for standard input.
fn locate(source: &Path, options: &Options) -> Result<Option<Location>> {
    if pipes::is_stream(source, options) {
        refuse_folder_options(Path::new(pipes::STDIN), options)?;
        return Ok(None);
    }
    Location::new(source).map(Some)
}

fn refuse_folder_options(file: &Path, options: &Options) -> Result<()> {
    let cause = if !options.accepted.is_empty() {
        "changes can be accepted only in a folder, and this is not one"
    } else if !options.include.is_empty() || !options.exclude.is_empty() {
        "patterns choose among a folder's files, and this is not a folder"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::BadArgument, cause).in_file(file))
}

/// A line for a report's warnings, which names the file as an error would.
fn warning(file: &Path, cause: impl std::fmt::Display) -> String {
    Error::new(ErrorKind::BadArgument, cause).in_file(file).to_string()
}
