//! Writing any checkpoint's tensors as one safetensors file, plain or packed.

use std::cmp::Reverse;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use glob::Pattern;

use super::output::would_touch_source;
use super::pipes::{self, STDOUT, Stdout};
use super::{pieces, warning};
use crate::error::InFile;
use crate::formats::safetensors::{HeaderEntry, METADATA_NAME, write_header};
use crate::formats::store::Store;
use crate::formats::{FileKind, Format, Metadata, Storage, TensorEntry, name_of, says_packed, sniff};
use crate::io::Spool;
use crate::io::access::Access;
use crate::pack::pack_store;
use crate::{Address, Checkpoint, Error, ErrorKind, Options, Output, Report, Result, Source, Tensor};

/// Writes the tensors of anything that [`Checkpoint::open`] reads as one safetensors file, which is packed if its name
/// ends in `.wpk`. With patterns in `only`, such as `model.layers.0.*`, it takes the tensors whose whole names match any.
///
/// The options' base is the one that the source needs. The output never needs one.
pub fn convert(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    only: &[&str],
    options: &Options,
) -> Result<Report> {
    let source = source.as_ref();
    let output = output.as_ref();
    options.progress.scope(|| {
        let patterns = only.iter().copied().map(parse_pattern).collect::<Result<Vec<_>>>()?;
        let is_packed = says_packed(output).unwrap_or(false);
        let packing = options.with_base(None);
        if is_packed {
            FileKind::ARCHIVE.check_name(output)?;
            FileKind::SAFETENSORS.check_name(&name_of(output).with_extension(""))?;
            packing.check_for_packing()?;
        } else {
            FileKind::SAFETENSORS.check_name(output)?;
            packing.refuse_packing("a plain safetensors file").in_file(output)?;
            packing.refuse_gpu("converting a file")?;
        }
        if pipes::is_stream(source, options) {
            pipes::check_before_reading(output, options)?;
        }
        let checkpoint = pipes::open_checkpoint(source, options)?;
        let contents = Contents::of(&checkpoint, &patterns)?;

        let mut report = if pipes::is_stream(output, options) {
            checkpoint.stores().try_for_each(|file| pipes::check_stdout(&file.name, options))?;
            contents.write_plain(Stdout::open(&options.progress)?, Path::new(STDOUT), options)?
        } else {
            refuse_to_overwrite_source(&checkpoint, output)?;
            let access = Access::to_read_all(checkpoint.stores().filter_map(|file| Access::of(&file.name)));
            Output::write_with(output, access, options, |sink| {
                if !is_packed {
                    return contents.write_plain(BufWriter::new(sink), output, options);
                }
                let file = Store::plain(output, contents.by_position(options)?)?;
                options.progress.expect(file.len());
                pack_store(&file, None, sink, output, &packing)
            })?
        };
        report.warnings.extend(contents.warnings(&checkpoint, is_packed));
        Ok(report)
    })
}

fn parse_pattern(text: &str) -> Result<Pattern> {
    Pattern::new(text).map_err(|error| {
        Error::new(ErrorKind::BadArgument, format_args!("\"{text}\" is not a pattern: {}", error.msg))
    })
}

fn refuse_to_overwrite_source(checkpoint: &Checkpoint, output: &Path) -> Result<()> {
    let address = Address::new(output);
    let is_output = |file: &Store<'_>| {
        file.name == address.name()
            || (output.is_file() && same_file::is_same_file(&file.name, output).unwrap_or(false))
    };
    if checkpoint.stores().any(is_output) {
        return Err(would_touch_source(output, "is the source, or part of it"));
    }
    Ok(())
}

/// The file that is to be written.
struct Contents {
    header: Vec<u8>,
    /// In the order of their bytes.
    tensors: Vec<Tensor>,
}

impl Contents {
    fn of(checkpoint: &Checkpoint, patterns: &[Pattern]) -> Result<Self> {
        let all = checkpoint.tensors();
        for pattern in patterns {
            if !all.iter().any(|tensor| pattern.matches(tensor.name())) {
                let cause = format_args!(
                    "no tensor's whole name matches \"{pattern}\", in which * stands for any text"
                );
                return Err(Error::new(ErrorKind::NoSuchTensor, cause).in_file(checkpoint.name()));
            }
        }
        let is_chosen =
            |tensor: &&Tensor| patterns.is_empty() || patterns.iter().any(|only| only.matches(tensor.name()));
        let mut tensors: Vec<_> = all.iter().filter(is_chosen).cloned().collect();
        for tensor in &tensors {
            if let Storage::Unloadable(unloadable) = &tensor.entry.storage {
                return Err(unloadable.refusal().in_tensor(tensor.name()).in_file(tensor.file()));
            }
            if tensor.name() == METADATA_NAME {
                return Err(tensor.bad_argument("safetensors keeps that name for its metadata"));
            }
        }
        // With the widest first, every tensor is aligned.
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype().bits()));
        let entries = tensors.iter().map(|tensor| HeaderEntry::from(&*tensor.entry));
        let header =
            write_header(entries, metadata(checkpoint, &tensors)?.as_ref(), 0).in_file(checkpoint.name())?;
        Ok(Self { header, tensors })
    }

    fn warnings(&self, source: &Checkpoint, is_packed: bool) -> Vec<String> {
        let mut causes = Vec::new();
        if self.tensors.is_empty() {
            causes.push("it holds no tensors".to_owned());
        }
        let quantised = self.tensors.iter().filter(|tensor| tensor.blocks().is_some()).count();
        if quantised > 0 {
            causes.push(format!("safetensors has no type for its quantised tensors, so {quantised} are the bytes of their blocks"));
        }
        // The packer has said so already.
        if let Some(mark) = source.lossy().filter(|_| !is_packed) {
            causes.push(format!("its weights are lossy already, and stay marked so: {mark}"));
        }
        causes.into_iter().map(|cause| warning(source.name(), cause)).collect()
    }

    fn write_plain(&self, mut sink: impl Write, name: &Path, options: &Options) -> Result<Report> {
        sink.write_all(&self.header).in_file(name)?;
        let bytes = self.header.len() as u64 + write_values(&self.tensors, &mut sink, name, options)?;
        sink.flush().in_file(name)?;
        Ok(Report { files: 1, bytes, stored_bytes: bytes, ..Report::default() })
    }

    /// The file, for the packer to read. The tensors of which it could not read any part alone are first written to a
    /// temporary file.
    fn by_position(&self, options: &Options) -> Result<ByPosition<'_>> {
        let mut tensors = self.tensors.clone();
        let is_awkward = |tensor: &Tensor| tensor.content_range().is_none();
        let awkward: Vec<_> = tensors.iter().filter(|tensor| is_awkward(tensor)).cloned().collect();
        if let Some(first) = awkward.first() {
            let mut spool = Spool::new().in_file(first.file())?;
            write_values(&awkward, &mut spool, first.file(), options)?;
            let store = Arc::new(Store::plain(first.file(), spool.into_file().in_file(first.file())?)?);
            let mut start = 0;
            for tensor in tensors.iter_mut().filter(|tensor| is_awkward(tensor)) {
                let range = start..start + tensor.byte_len() as u64;
                start = range.end;
                tensor.entry =
                    Arc::new(TensorEntry { storage: Storage::Content, range, ..(*tensor.entry).clone() });
                tensor.store = store.clone();
            }
        }
        let mut starts = vec![self.header.len() as u64];
        for tensor in &tensors {
            starts.push(starts[starts.len() - 1] + tensor.byte_len() as u64);
        }
        let is_remote = tensors.iter().any(|tensor| tensor.store.is_remote());
        Ok(ByPosition {
            header: &self.header,
            tensors,
            starts,
            is_remote,
            options: for_loading(options).threads(1),
        })
    }
}

/// The source's metadata, with what a reader of safetensors could not otherwise know.
fn metadata(source: &Checkpoint, tensors: &[Tensor]) -> Result<Option<Metadata>> {
    let mut metadata = source.metadata().cloned();
    if let Some(file) = source.stores().next()
        && matches!(sniff(file)?, Format::Container(_))
    {
        // Older versions of transformers refuse a file without it.
        metadata.get_or_insert_default().entry("format".into()).or_insert("pt".into());
    }
    for tensor in tensors {
        if let Some((kind, shape)) = tensor.blocks() {
            let key = format!("weightpack.blocks.{}", tensor.name());
            metadata.get_or_insert_default().insert(key, format!("{kind} {shape:?}"));
        }
    }
    Ok(metadata)
}

/// The loads are steps of a longer job, which keeps the count.
fn for_loading(options: &Options) -> Options {
    options.clone().progress(&options.progress.uncounted())
}

/// Writes the tensors' bytes in order, and returns how many there are. `name` is the sink's.
fn write_values(tensors: &[Tensor], sink: &mut impl Write, name: &Path, options: &Options) -> Result<u64> {
    let len = tensors.iter().map(|tensor| tensor.byte_len() as u64).sum();
    options.progress.expect(len);
    let loading = for_loading(options);
    let all = tensors.iter().flat_map(|tensor| pieces::cut(&[tensor]).map(|range| tensor.values(range)));
    for group in pieces::groups(all, Tensor::byte_len) {
        for bytes in crate::load(&group, &loading)?.0 {
            sink.write_all(&bytes).in_file(name)?;
            options.progress.advance(bytes.len())?;
        }
    }
    Ok(len)
}

struct ByPosition<'a> {
    header: &'a [u8],
    tensors: Vec<Tensor>,
    /// Where each tensor starts, and then where the file ends.
    starts: Vec<u64>,
    is_remote: bool,
    options: Options,
}

impl Source for ByPosition<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.starts[self.tensors.len()])
    }

    fn read_at(&self, mut offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset + buffer.len() as u64 > self.size()? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let header = self.header.get(offset as usize..).unwrap_or_default();
        let (start, mut rest) = buffer.split_at_mut(header.len().min(buffer.len()));
        start.copy_from_slice(&header[..start.len()]);
        offset += start.len() as u64;

        let mut parts = Vec::new();
        let mut targets = Vec::new();
        while !rest.is_empty() {
            let number = self.starts.partition_point(|&start| start <= offset) - 1;
            let end = self.starts[number + 1].min(offset + rest.len() as u64);
            parts.push(self.tensors[number].bytes(offset - self.starts[number]..end - self.starts[number]));
            targets.extend(rest.split_off_mut(..(end - offset) as usize));
            offset = end;
        }
        crate::load_into(parts.iter().zip(targets), &self.options).map_err(io::Error::other)?;
        Ok(())
    }

    fn is_remote(&self) -> bool {
        self.is_remote
    }
}
