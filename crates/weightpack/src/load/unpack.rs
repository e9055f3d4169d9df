//! Decoding a whole archive and checking it against the hash of its source.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::cpu::fold_chunks;
use super::route::{BaseLocation, Request};
use crate::archive::{Entry, Index, checksum, source_hash};
use crate::checkpoint::base;
use crate::checkpoint::lossy::MarkedHeader;
use crate::error::InFile;
use crate::formats::frames::Frames;
use crate::formats::safetensors::{Header, diagnose};
use crate::formats::store::Store;
use crate::io::grow_to;
use crate::{Device, Error, ErrorKind, GpuLoader, HostBuffer, Options, Report, Result, workers};

/// The GPU decodes this much before it is copied back, and the CPU before it goes on, if it works in windows.
const WINDOW: u64 = 32 << 20;

/// Decodes archives on the device that the options name.
pub(crate) struct Unpacker<'a> {
    options: &'a Options,
    loader: Option<GpuLoader>,
    cpu_window: u64,
}

/// Fails unless the store is an archive.
fn index_of<'a>(store: &'a Store<'_>) -> Result<&'a Index> {
    let Some(index) = &store.index else {
        let hint = match Header::read(store) {
            Ok(_) => Some("it is a plain safetensors file, which has no checksums"),
            Err(_) => diagnose(&store.read_start(256)?),
        };
        let cause = format!(
            "not a weightpack archive: {}",
            hint.unwrap_or("it does not start with the magic number")
        );
        return Err(Error::new(ErrorKind::WrongFormat, cause).in_file(&store.name));
    };
    Ok(index)
}

impl<'a> Unpacker<'a> {
    pub(crate) fn new(options: &'a Options) -> Result<Self> {
        let loader = match options.device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(GpuLoader::new(ordinal)?),
        };
        Ok(Self { options, loader, cpu_window: u64::MAX })
    }

    /// Has it finish each window of an archive before it starts the next, so that its pieces can be put in order in
    /// little memory.
    pub(crate) fn in_windows(self) -> Self {
        Self { cpu_window: WINDOW, ..self }
    }

    /// The bytes that unpacking the file counts for in the progress. Fails if it is of no format that unpacks, or
    /// needs another base.
    pub(crate) fn measure(&self, store: &Store<'_>) -> Result<u64> {
        base::check(store, self.options.base.as_deref(), self.options.isa)?;
        Ok(if Frames::of(store)?.is_some() { store.file_len } else { index_of(store)?.source_len })
    }

    /// Hands `write` the content in pieces, with their offsets, in any order. A lossy archive's header gains
    /// the mark of that, so the report's `bytes` are then more than the archive's source has.
    pub(crate) fn unpack(
        &self,
        store: &Store<'_>,
        write: impl Fn(u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<Report> {
        let bytes = match Frames::of(store)? {
            Some(frames) => self.unpack_frames(frames, store, write)?,
            None => match MarkedHeader::of(store)? {
                Some(header) => self.unpack_lossy(store, &header, write)?,
                None => {
                    self.unpack_archive(store, write)?;
                    store.len()
                }
            },
        };
        Ok(Report { bytes, ..Report::of(store) })
    }

    /// Writes the marked header in place of the source's, and returns the length of what was written.
    fn unpack_lossy(
        &self,
        store: &Store<'_>,
        header: &MarkedHeader,
        write: impl Fn(u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<u64> {
        write(0, &header.bytes)?;
        let moved = |offset: u64| offset - header.replaced_len + header.bytes.len() as u64;
        self.unpack_archive(store, |offset, bytes| {
            let start = offset.max(header.replaced_len);
            match bytes.get((start - offset) as usize..) {
                None | Some([]) => Ok(()),
                Some(weights) => write(moved(start), weights),
            }
        })?;
        Ok(moved(store.len()))
    }

    /// Returns the length of what was written.
    fn unpack_frames(
        &self,
        frames: Frames,
        store: &Store<'_>,
        write: impl Fn(u64, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        let preamble = frames.preamble()?;
        write(0, &preamble)?;
        let start = preamble.len() as u64;
        let on_read = |len| self.options.progress.advance(len);
        let take = |offset, bytes: &[u8]| {
            self.options.progress.advance(0)?;
            write(start + offset, bytes)
        };
        let Some(loader) = &self.loader else { return Ok(start + frames.decode(store, on_read, take)?) };
        let mut decoder = loader.for_frames(self.options).in_file(&store.name)?;
        let mut host = Vec::new();
        let len = decoder.decode(frames, store, on_read, |offset, content, _| {
            let bytes = grow_to(&mut host, content.len());
            content.read(bytes)?;
            take(offset, bytes)
        })?;
        Ok(start + len)
    }

    fn unpack_archive(
        &self,
        store: &Store<'_>,
        write: impl Fn(u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let index = index_of(store)?;
        let hashes: Vec<_> = index.entries.iter().map(|_| AtomicU64::new(0)).collect();
        let take = |offset: u64, bytes: &[u8]| {
            hashes[index.find(offset)].store(checksum(bytes), Relaxed);
            write(offset, bytes)
        };
        match &self.loader {
            None => self.on_cpu(store, index, take),
            Some(loader) => self.through_gpu(loader, store, index, take),
        }
        .in_file(&store.name)?;
        if source_hash(hashes.into_iter().map(AtomicU64::into_inner)) != index.source_hash {
            return Err(Error::corrupt("what it decodes to does not match the hash of its source")
                .in_file(&store.name));
        }
        Ok(())
    }

    fn on_cpu(
        &self,
        store: &Store<'_>,
        index: &Index,
        take: impl Fn(u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        for entries in index.entries.chunk_by(|a, b| a.start / self.cpu_window == b.start / self.cpu_window) {
            let range = entries[0].start..entries[entries.len() - 1].end();
            fold_chunks(store, range, self.options, |(), chunk| take(chunk.start, chunk.bytes))?;
        }
        Ok(())
    }

    fn through_gpu(
        &self,
        loader: &GpuLoader,
        store: &Store<'_>,
        index: &Index,
        take: impl Fn(u64, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let windows = || index.entries.chunk_by(|a, b| a.start / WINDOW == b.start / WINDOW);
        let len_of = |entries: &[Entry]| entries.iter().map(|entry| entry.len as usize).sum();
        let longest = windows().map(len_of).max().unwrap_or(0);
        let device = loader.gpu().allocate(longest)?;
        let mut host = HostBuffer::new(longest)?;
        for entries in windows() {
            let start = entries[0].start;
            let target = device.slice(..len_of(entries));
            loader.load_content(
                vec![Request { store, start, target }],
                BaseLocation::InOptions,
                None,
                self.options,
            )?;
            target.read(&mut host[..target.len()])?;
            workers::run(
                self.options.parallelism(false, 2 << 20, target.len() as u64).threads,
                entries.iter(),
                |mut entries| {
                    entries.try_for_each(|entry| {
                        take(entry.start, &host[(entry.start - start) as usize..][..entry.len as usize])
                    })
                },
            )?;
        }
        Ok(())
    }
}
