//! Decoding HCT files to safetensors.

use std::cmp::Reverse;
use std::io::Write;
use std::path::Path;

use super::{EXTENSION, groups};
use crate::checkpoint::folder::names::has_extension;
use crate::error::InFile;
use crate::formats::safetensors::{HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::formats::{Storage, hct};
use crate::{Checkpoint, Device, Error, ErrorKind, GpuLoader, Options, Report, Result};

/// Lists a file as HCT, whatever it seems to be.
pub(in crate::commands) fn open(file: Store<'static>, options: &Options) -> Result<Checkpoint> {
    let listing = hct::list(&file, &options.hct_reading.clone().unwrap_or_default())?;
    let has_hct = listing.tensors.iter().any(|tensor| matches!(tensor.storage, Storage::Hct(_)));
    if !has_hct && !has_extension(&file.name, EXTENSION) {
        return Err(Error::new(ErrorKind::WrongFormat, "it holds no HCT tensor").in_file(&file.name));
    }
    Checkpoint::listed(file, listing)
}

/// Decodes on the device that the options name.
pub(in crate::commands) struct Decoder<'a> {
    options: &'a Options,
    loader: Option<GpuLoader>,
}

impl<'a> Decoder<'a> {
    pub(in crate::commands) fn new(options: &'a Options) -> Result<Self> {
        let loader = match options.device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(GpuLoader::new(ordinal)?),
        };
        Ok(Self { options, loader })
    }

    /// `name` is what the output will be called.
    pub(in crate::commands) fn decode(
        &self,
        source: Store<'static>,
        mut output: impl Write,
        name: &Path,
    ) -> Result<Report> {
        let mut report =
            Report { files: 1, hct_files: 1, stored_bytes: source.file_len, ..Report::default() };
        let checkpoint = open(source, self.options)?;
        let mut tensors = checkpoint.tensors().to_vec();
        // With the widest first, every tensor is aligned.
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype().bits()));
        let listed = tensors.iter().map(|tensor| HeaderEntry::from(&*tensor.entry));
        let header = write_header(listed, checkpoint.metadata(), 0).in_file(name)?;
        output.write_all(&header).in_file(name)?;
        report.bytes = header.len() as u64;

        for group in groups(&tensors) {
            if let Some(loader) = &self.loader {
                let (buffers, stats) = loader.load(group, &self.options.without_hct_reading())?;
                for buffer in buffers {
                    output.write_all(&buffer.to_vec().in_file(checkpoint.name())?).in_file(name)?;
                }
                report.bytes_decoded_on_cpu += stats.bytes_decoded_on_cpu;
            } else {
                for buffer in crate::load(group, &self.options.without_hct_reading())?.0 {
                    output.write_all(&buffer).in_file(name)?;
                }
            }
            report.bytes += group.iter().map(|tensor| tensor.byte_len() as u64).sum::<u64>();
        }
        Ok(report)
    }
}
