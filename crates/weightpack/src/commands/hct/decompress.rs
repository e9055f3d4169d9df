//! Decoding HCT files to safetensors.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{EXTENSION, ReadOptions, has_extension, hct_files_of, is_hct};
use crate::commands::{Action, Conversion, convert};
use crate::error::InFile;
use crate::formats::safetensors::{HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::formats::{Storage, hct};
use crate::io::location::Location;
use crate::{Checkpoint, Device, Error, ErrorKind, GpuLoader, Options, Report, Result, Tensor};

/// Tensors are decoded in groups of about this many bytes.
const GROUP: usize = 256 << 20;

/// Decodes an HCT file to a safetensors file, or makes a folder in which each one is decoded and the other files
/// are copied. A file of one tensor names it after itself.
pub fn decompress(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    reading: &ReadOptions,
    options: &Options,
) -> Result<Report> {
    let decoding = Decoding::new(reading, options)?;
    let decode = Action::Other(&decoding);
    let in_folder = |file: &Location| Ok(if is_hct(file)? { decode } else { Action::Copy });
    convert(source.as_ref(), output.as_ref(), decode, in_folder, options)
}

/// Decodes and checks an HCT file, or all those in a folder and below, and writes nothing.
pub fn verify(source: impl AsRef<Path>, reading: &ReadOptions, options: &Options) -> Result<Report> {
    let (decoding, mut report) = (Decoding::new(reading, options)?, Report::default());
    for file in hct_files_of(&Location::new(source.as_ref())?)? {
        report.add(decoding.decode(&file, io::sink(), &file.name, options)?);
    }
    Ok(report)
}

pub(super) fn open(file: &Location, reading: &ReadOptions) -> Result<Checkpoint> {
    let store = Store::open_plain(file)?;
    let listing = hct::list(&store, reading)?;
    let has_hct = listing.tensors.iter().any(|tensor| matches!(tensor.storage, Storage::Hct(_)));
    if !has_hct && !has_extension(&file.name, EXTENSION) {
        return Err(Error::new(ErrorKind::WrongFormat, "it holds no HCT tensor").in_file(&file.name));
    }
    Checkpoint::listed(store, listing)
}

/// Cuts tensors into runs that each load to about [`GROUP`] bytes, or are one tensor.
pub(super) fn groups(mut tensors: &[Tensor]) -> impl Iterator<Item = &[Tensor]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = tensors.iter().take_while(|tensor| {
            bytes += tensor.byte_len();
            bytes <= GROUP
        });
        let count = fitting.count().max(1);
        tensors.split_off(..count)
    })
}

struct Decoding<'a> {
    reading: &'a ReadOptions,
    loader: Option<GpuLoader>,
}

impl<'a> Decoding<'a> {
    fn new(reading: &'a ReadOptions, options: &Options) -> Result<Self> {
        let loader = match options.device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(GpuLoader::new(ordinal)?),
        };
        Ok(Self { reading, loader })
    }

    fn decode(
        &self,
        source: &Location,
        mut output: impl Write,
        name: &Path,
        options: &Options,
    ) -> Result<Report> {
        let checkpoint = open(source, self.reading)?;
        let mut tensors = checkpoint.tensors().to_vec();
        // With the widest first, every tensor is aligned.
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype().bits()));
        let listed = tensors.iter().map(|tensor| HeaderEntry::from(&*tensor.entry));
        let header = write_header(listed, checkpoint.metadata(), 0).in_file(name)?;
        output.write_all(&header).in_file(name)?;

        let stored_bytes = Store::open_plain(source)?.file_len;
        let mut report = Report { files: 1, bytes: header.len() as u64, stored_bytes, ..Report::default() };
        for group in groups(&tensors) {
            if let Some(loader) = &self.loader {
                let (buffers, stats) = loader.load(group, options)?;
                for buffer in buffers {
                    output.write_all(&buffer.to_vec().in_file(&source.name)?).in_file(name)?;
                }
                report.bytes_decoded_on_cpu += stats.bytes_decoded_on_cpu;
            } else {
                let (buffers, _) = crate::load(group, options)?;
                buffers.iter().try_for_each(|buffer| output.write_all(buffer)).in_file(name)?;
            }
            report.bytes += group.iter().map(|tensor| tensor.byte_len() as u64).sum::<u64>();
        }
        Ok(report)
    }
}

impl Conversion for Decoding<'_> {
    fn rename(&self, path: &Path) -> PathBuf {
        let stem = path.with_extension("");
        match has_extension(path, EXTENSION) {
            true if has_extension(&stem, "safetensors") => stem,
            true => path.with_extension("safetensors"),
            false => path.to_owned(),
        }
    }

    fn run(&self, source: &Location, output: &File, name: &Path, options: &Options) -> Result<Report> {
        self.decode(source, output, name, options)
    }
}
