//! Turning one file into another.

use std::cell::OnceCell;
use std::io;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_128;

use super::output::would_touch_source;
use super::{hct, pipes};
use crate::checkpoint::base::refuse_to_overwrite_base;
use crate::checkpoint::folder::names::is_archive_name;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{self, FileKind, has_extension, has_weight_extension};
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::packed_name;
use crate::io::tree::resolve;
use crate::load::unpack::Unpacker;
use crate::options::Destination;
use crate::pack::{copy_store, pack_store};
use crate::{Address, EXTENSION, Options, Output, Report, Result, Sink};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Conversion {
    Copy,
    Pack,
    Unpack,
    EncodeHct,
    DecodeHct,
}

impl Conversion {
    /// How `compress` treats a weight file.
    pub(super) fn for_compressing(options: &Options) -> Self {
        if options.hct_retention.is_some() { Self::EncodeHct } else { Self::Pack }
    }

    /// How `decompress` and `verify` treat a file that is named alone.
    pub(super) fn for_restoring(file: &Store<'_>, options: &Options) -> Result<Self> {
        let is_hct =
            options.hct_reading.is_some() || (!is_archive_name(&file.name) && hct::is_bare_hct(file)?);
        Ok(if is_hct { Self::DecodeHct } else { Self::Unpack })
    }

    pub(super) fn output_name(self, source: &Path) -> PathBuf {
        match self {
            Self::Copy | Self::EncodeHct => source.to_owned(),
            Self::Pack => packed_name(source),
            Self::Unpack if has_extension(source, EXTENSION) => source.with_extension(""),
            Self::Unpack => source.to_owned(),
            Self::DecodeHct => hct::decoded_name(source),
        }
    }

    /// Fails if the name of a file that is written alone says that it is another format than it will be.
    /// What is restored is not known without the source.
    pub(super) fn check_output_name(self, source: Option<&Store<'_>>, output: &Path) -> Result<()> {
        match self {
            Self::Copy => Ok(()),
            Self::Pack => FileKind::ARCHIVE.check_name(output),
            Self::EncodeHct => FileKind::HCT.check_name(output),
            Self::DecodeHct => FileKind::SAFETENSORS.check_name(output),
            Self::Unpack => {
                let Some(source) = source else { return Ok(()) };
                // A file gets back the name that it had, true or not. And `.bin` is said of any bytes.
                let had_the_name = output.file_name() == source.name.file_stem();
                if had_the_name || has_extension(output, "bin") || has_extension(output, hct::EXTENSION) {
                    return Ok(());
                }
                match formats::restored_kind(source)? {
                    Some(kind) if has_extension(output, "safetensors") => kind
                        .check_name(output)
                        .map_err(|error| error.and("`weightpack convert` makes safetensors")),
                    Some(kind) => kind.check_name(output),
                    None => Ok(()),
                }
            }
        }
    }

    /// Opens a source: as the bytes that it has, or as those that it stands for if it is an archive.
    pub(super) fn open(self, source: &Location) -> Result<Store<'static>> {
        match self {
            Self::Copy | Self::Pack => Store::open_plain(source),
            Self::Unpack | Self::EncodeHct | Self::DecodeHct => Store::open(source),
        }
    }
}

/// Whether a folder's file is one to pack: it has a weight format's extension, or weights in a format that is known.
pub(super) fn is_weights(file: &Location) -> Result<bool> {
    Ok(has_weight_extension(&file.name) || formats::holds_weights(&Store::open_plain(file)?)?)
}

/// Converts files with one set of options. It starts each codec, and with it the GPU, when that is first needed.
pub(super) struct Converter<'a> {
    pub(super) options: &'a Options,
    unpacker: OnceCell<Result<Unpacker<'a>>>,
    hct_encoder: OnceCell<Result<hct::Encoder<'a>>>,
    hct_decoder: OnceCell<Result<hct::Decoder<'a>>>,
    base_stamp: OnceCell<Option<u128>>,
}

fn started<T>(codec: &OnceCell<Result<T>>, start: impl FnOnce() -> Result<T>) -> Result<&T> {
    codec.get_or_init(start).as_ref().map_err(Clone::clone)
}

impl<'a> Converter<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self {
            options,
            unpacker: OnceCell::new(),
            hct_encoder: OnceCell::new(),
            hct_decoder: OnceCell::new(),
            base_stamp: OnceCell::new(),
        }
    }

    /// A hash of the paths and change stamps of the base's files, unless one has no stamp.
    pub(super) fn base_stamp(&self) -> Option<u128> {
        *self.base_stamp.get_or_init(|| {
            let mut stamps = String::new();
            for file in self.options.base.iter().flat_map(|base| base.stores()) {
                stamps += &format!(" {:?} {}", resolve(&file.name), file.fingerprint.stamp()?);
            }
            Some(XxHash3_128::oneshot(stamps.as_bytes()))
        })
    }

    fn unpacker(&self) -> Result<&Unpacker<'a>> {
        started(&self.unpacker, || Unpacker::new(self.options))
    }

    fn hct_encoder(&self) -> Result<&hct::Encoder<'a>> {
        started(&self.hct_encoder, || hct::Encoder::new(self.options))
    }

    fn hct_decoder(&self) -> Result<&hct::Decoder<'a>> {
        started(&self.hct_decoder, || hct::Decoder::new(self.options))
    }

    /// The bytes that a file will count for in the progress. An archive that cannot be unpacked fails here.
    pub(super) fn measure(&self, conversion: Conversion, source: &Store<'_>) -> Result<u64> {
        match conversion {
            Conversion::Copy | Conversion::Pack => Ok(source.len()),
            Conversion::Unpack => self.unpacker()?.measure(source),
            // These load tensors, and each load adds its own bytes to the progress.
            Conversion::EncodeHct | Conversion::DecodeHct => Ok(0),
        }
    }

    /// `source` is as [`Conversion::open`] gives it, and `name` is what the output will be called.
    pub(super) fn convert(
        &self,
        conversion: Conversion,
        source: Store<'static>,
        output: Sink<'_>,
        name: &Path,
    ) -> Result<Report> {
        let report = match conversion {
            Conversion::Copy => copy_store(&source, output, name, self.options)?,
            Conversion::Pack => {
                // A folder of HCT has an archive too, if its source has a manifest.
                let mut options = Options { hct_retention: None, ..self.options.on_cpu() };
                if !matches!(options.destination, Some(Destination::AsSource)) {
                    options = options.destination(name);
                }
                pack_store(&source, None, output, name, &options)?
            }
            Conversion::Unpack => self
                .unpacker()?
                .unpack(&source, |offset, bytes| output.write_at(offset, bytes).in_file(name))?,
            Conversion::EncodeHct => return self.hct_encoder()?.encode(source, output, name),
            Conversion::DecodeHct => return self.hct_decoder()?.decode(source, output, name),
        };
        source.check_unchanged()?;
        Ok(report)
    }

    /// Decodes and checks an archive or an HCT file, and writes nothing.
    pub(super) fn verify(&self, conversion: Conversion, source: Store<'static>) -> Result<Report> {
        if conversion == Conversion::DecodeHct {
            let name = source.name.clone();
            return self.hct_decoder()?.decode(source, io::sink(), &name);
        }
        self.unpacker()?.unpack(&source, |_, _| Ok(()))
    }
}

/// Converts a file that is named alone. `file` is `source` as [`Conversion::open`] gives it.
pub(super) fn convert_file(
    conversion: Conversion,
    source: &Location,
    file: Store<'static>,
    output: &Path,
    options: &Options,
) -> Result<Report> {
    if pipes::is_stream(output, options) {
        pipes::check_stdout(&source.name, options)?;
        return pipes::convert_to_stdout(conversion, file, options);
    }
    let converter = Converter::new(options);
    options.progress.expect(converter.measure(conversion, &file)?);
    let is_same_object = !source.is_local() && source.name == Address::new(output).name();
    if is_same_object || (output.is_file() && same_file::is_same_file(&source.name, output).unwrap_or(false))
    {
        return Err(would_touch_source(output, "is the source"));
    }
    // That the output is the base says more than that its name is another format's.
    refuse_to_overwrite_base(output, options.base.as_deref())?;
    conversion.check_output_name(Some(&file), output)?;
    Output::write_with(output, Access::of(&source.name), options, |written| {
        converter.convert(conversion, file, written, output)
    })
}
