//! An open file, packed or plain, seen as the bytes that it stands for.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::frames::DecodedCopy;
use super::kept_values::KeptValues;
use super::{Checksum, Region};
use crate::archive::{HeaderCopies, Index, Links, MAGIC};
use crate::error::InFile;
use crate::io::fingerprint::Fingerprint;
use crate::io::location::Location;
use crate::io::tree::resolve_parent;
use crate::io::{Opened, expect_reads, last_write};
use crate::{Address, Error, ErrorKind, InMemory, Loss, Result, Source};

pub(crate) struct Store<'a> {
    pub(crate) name: PathBuf,
    source: Box<dyn Source + 'a>,
    pub(crate) file_len: u64,
    pub(crate) fingerprint: Fingerprint,
    /// The archive's index, unless the file is plain.
    pub(crate) index: Option<Index>,
    /// If it is a part of an archive's source, where that archive's chunks end within it.
    chunk_ends: Vec<u64>,
    /// Where its own bytes start in a remote file, if they lie in one as they are.
    pub(super) remote_offset: Option<u64>,
    /// The values that another file says it holds, as an ONNX model does of its external data.
    pub(crate) described_regions: Vec<Region>,
    /// In the order of their bytes. Listing the file finds them.
    pub(super) checksums: OnceLock<Vec<Checksum>>,
    pub(crate) kept_values: KeptValues,
    pub(crate) decoded_copy: DecodedCopy,
    /// Its absolute path with its folder resolved, if it was opened by a local path.
    pub(crate) place: Option<PathBuf>,
    /// Where `checkpoint::base` keeps the files that an archive of differences recorded, once it has opened them.
    pub(crate) recorded_base: OnceLock<Box<dyn Any + Send + Sync>>,
}

fn place_of(file: &Location) -> Option<PathBuf> {
    file.is_local().then(|| resolve_parent(&file.name))
}

impl<'a> Store<'a> {
    /// Takes the bytes as they are, even if they are an archive.
    pub(crate) fn plain(name: &Path, source: impl Source + 'a) -> Result<Self> {
        let fingerprint = Fingerprint::of_source(last_write(&source).in_file(name)?);
        let file_len = source.size().in_file(name)?;
        Ok(Self {
            name: Address::new(name).name().to_owned(),
            remote_offset: source.is_remote().then_some(0),
            source: Box::new(source),
            file_len,
            fingerprint,
            index: None,
            chunk_ends: Vec::new(),
            described_regions: Vec::new(),
            checksums: OnceLock::new(),
            kept_values: KeptValues::default(),
            decoded_copy: DecodedCopy::default(),
            place: None,
            recorded_base: OnceLock::new(),
        })
    }

    /// Reads the index if the bytes are an archive.
    pub(crate) fn new(name: &Path, source: impl Source + 'a) -> Result<Self> {
        let mut store = Self::plain(name, source)?;
        let start = store.read_file(0..store.file_len.min(Index::HEADER_LEN as u64))?;
        if !start.is_empty() && (start.starts_with(&MAGIC) || MAGIC.starts_with(&start)) {
            store.index =
                Some(Index::from_file(&start, store.file_len, |range| store.read_file(range)).in_file(name)?);
        }
        Ok(store)
    }

    pub(crate) fn open(file: &Location) -> Result<Self> {
        let Opened { source, fingerprint } = match file.packed_in_cache() {
            Some(archive) => Opened::file(&archive)?,
            None => file.open()?,
        };
        Ok(Self { fingerprint, place: place_of(file), ..Self::new(&file.name, source)? })
    }

    pub(crate) fn open_plain(file: &Location) -> Result<Self> {
        let Opened { source, fingerprint } = file.open()?;
        Ok(Self { fingerprint, place: place_of(file), ..Self::plain(&file.name, source)? })
    }

    /// A range of the bytes that the file stands for, as a file of its own.
    pub(super) fn part(&self, range: Range<u64>) -> Result<Store<'_>> {
        let mut chunk_ends = Vec::new();
        let mut position = range.start;
        while position < range.end
            && let Some(end) = self.chunk_end(position)
        {
            chunk_ends.push(end - range.start);
            position = end;
        }
        let remote_offset = self.remote_offset.filter(|_| self.index.is_none()).map(|own| own + range.start);
        Ok(Store { chunk_ends, remote_offset, ..Store::plain(&self.name, Part { whole: self, range })? })
    }

    /// Says that a parser will read these of the bytes that the file stands for, so that a server is asked for all at once.
    pub(super) fn expect_reads(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let Some(offset) = self.remote_offset else { return };
        let ranges =
            ranges.map(|range| range.start..range.end.min(self.len())).filter(|range| !range.is_empty());
        match &self.index {
            None => expect_reads(ranges.map(|range| offset + range.start..offset + range.end)),
            // The copies have what is worth fetching ahead.
            Some(index) if !index.headers.0.is_empty() => {}
            Some(index) => {
                let chunks = ranges.flat_map(|range| index.covering(&range));
                expect_reads(chunks.map(|chunk| chunk.offset..chunk.offset + chunk.padded_len() as u64));
            }
        }
    }

    /// An archive's copies of its source's headers, which are used where each read would be a request.
    fn header_copies(&self) -> Option<&HeaderCopies> {
        self.index.as_ref().filter(|_| self.is_remote()).map(|index| &index.headers)
    }

    /// The end of the archive's chunk that holds this byte, or of a copied header before that. A plain file has neither.
    pub(super) fn chunk_end(&self, position: u64) -> Option<u64> {
        match &self.index {
            Some(index) => {
                let end = index.entries[index.find(position)].end();
                let copy_end = self.header_copies().and_then(|copies| copies.next_end(position));
                Some(copy_end.map_or(end, |copy_end| copy_end.min(end)))
            }
            None => self.chunk_ends.get(self.chunk_ends.partition_point(|&end| end <= position)).copied(),
        }
    }

    /// Fails if the file has been written to since it was opened, unless checksums would show that.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if self.index.is_some() {
            return Ok(());
        }
        self.fingerprint.check(last_write(&self.source).in_file(&self.name)?).in_file(&self.name)
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.source.is_remote()
    }

    /// The number of bytes that the file stands for.
    pub(crate) fn len(&self) -> u64 {
        self.index.as_ref().map_or(self.file_len, |index| index.source_len)
    }

    /// Its place if it has one, and otherwise its name.
    pub(crate) fn path(&self) -> &Path {
        self.place.as_deref().unwrap_or(&self.name)
    }

    /// What it needs of its base, if it is an archive of differences.
    pub(crate) fn links(&self) -> Option<&Links> {
        self.index.as_ref()?.base.as_ref()
    }

    /// Where these of the file's own bytes are, if they lie in one piece in memory.
    pub(crate) fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        self.source.in_memory(range)
    }

    pub(crate) fn loss(&self) -> Option<Loss> {
        self.index.as_ref().and_then(|index| index.loss)
    }

    /// Reads the file's own bytes.
    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        self.source
            .read_at(offset, buffer)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Error::new(ErrorKind::Io(error.kind()), "it shrank while being read")
                }
                _ => error.into(),
            })
            .in_file(&self.name)
    }

    pub(crate) fn read_file(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads bytes that the file stands for.
    pub(crate) fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        if let Some(copied) = self.header_copies().and_then(|copies| copies.get(&range)) {
            return Ok(copied.to_vec());
        }
        match &self.index {
            Some(index) => {
                index.read(range, |offset, buffer| self.read_at(offset, buffer)).in_file(&self.name)
            }
            None => self.read_file(range),
        }
    }

    /// Reads the first `len` bytes that the file stands for, or all if there are fewer.
    pub(crate) fn read_start(&self, len: u64) -> Result<Vec<u8>> {
        self.read(0..self.len().min(len))
    }

    /// Names the file and, if its header can be read, the tensor that holds this byte of its content.
    pub(crate) fn name_tensor_at(&self, mut error: Error, position: u64) -> Error {
        if error.is_about_content()
            && let Ok(layout) = super::regions(self)
            && let Some(region) = layout.regions.iter().find(|region| region.range.contains(&position))
        {
            error = error.in_tensor(&region.name);
        }
        error.in_file(&self.name)
    }
}

struct Part<'a> {
    whole: &'a Store<'a>,
    range: Range<u64>,
}

impl Source for Part<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.range.end - self.range.start)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.size()? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let start = self.range.start + offset;
        buffer
            .copy_from_slice(&self.whole.read(start..start + buffer.len() as u64).map_err(io::Error::other)?);
        Ok(())
    }

    fn is_remote(&self) -> bool {
        self.whole.is_remote()
    }
}
