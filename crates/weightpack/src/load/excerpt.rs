//! The bytes that some tensors take in their files, so that they can be carried somewhere and loaded from there.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::formats::store::Store;
use crate::{Error, ErrorKind, Options, Result, Source, Tensor, workers};

const READ_LEN: usize = 2 << 20;

/// The stored bytes of some tensors, laid end to end and still compressed.
///
/// Processes that have opened the same checkpoint make the same excerpt of the same tensors. So each can
/// [read](Excerpt::read) a part, get the rest from the others, and [load from that copy](Excerpt::tensors_in).
///
/// It leaves out tensors that are not ranges of a file's content: strided and deflated ones, HCT, and those of a file
/// that `zstd` or `lz4` wrote. They, and a base, still load from their files.
pub struct Excerpt {
    tensors: Vec<Tensor>,
    files: Vec<FilePart>,
    len: u64,
}

/// What an excerpt has of one file. The runs are in the file's order, and do not touch.
#[derive(Clone)]
struct FilePart {
    store: Arc<Store<'static>>,
    runs: Vec<Run>,
}

#[derive(Clone)]
struct Run {
    in_file: Range<u64>,
    /// Where it starts in the excerpt.
    position: u64,
}

fn stored_ranges(tensor: &Tensor) -> Vec<Range<u64>> {
    match (tensor.content_range(), &tensor.store.index) {
        (None, _) => Vec::new(),
        (Some(content), None) => vec![content],
        (Some(content), Some(index)) => {
            let chunks = index.covering(&content).iter();
            chunks.map(|chunk| chunk.offset..chunk.offset + chunk.padded_len() as u64).collect()
        }
    }
}

impl Excerpt {
    /// Reads nothing.
    pub fn new<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let tensors: Vec<Tensor> = tensors.into_iter().cloned().collect();
        let mut files = Vec::new();
        let mut ranges = HashMap::<_, Vec<_>>::new();
        for tensor in &tensors {
            let of_file = ranges.entry(Arc::as_ptr(&tensor.store)).or_insert_with(|| {
                files.push(FilePart { store: tensor.store.clone(), runs: Vec::new() });
                Vec::new()
            });
            of_file.extend(stored_ranges(tensor).into_iter().filter(|range| !range.is_empty()));
        }

        let mut len = 0;
        for FilePart { store, runs } in &mut files {
            let mut ranges = ranges.remove(&Arc::as_ptr(store)).expect("each file has its ranges");
            ranges.sort_by_key(|range| range.start);
            for range in ranges {
                match runs.last_mut() {
                    Some(last) if range.start <= last.in_file.end => {
                        len += range.end.saturating_sub(last.in_file.end);
                        last.in_file.end = last.in_file.end.max(range.end);
                    }
                    _ => {
                        runs.push(Run { in_file: range.clone(), position: len });
                        len += range.end - range.start;
                    }
                }
            }
        }
        Self { tensors, files, len }
    }

    /// Its size.
    pub fn byte_len(&self) -> u64 {
        self.len
    }

    /// Fills `buffer` with its bytes from `offset` on. Their checksums are compared when they are loaded.
    pub fn read(&self, offset: u64, mut buffer: &mut [u8], options: &Options) -> Result<()> {
        let len = buffer.len() as u64;
        if offset.saturating_add(len) > self.len {
            return Err(Error::new(ErrorKind::BadArgument, "the read goes past the end of the excerpt"));
        }
        let is_remote = self.files.iter().any(|file| file.store.is_remote());
        let parallelism = options.parallelism(is_remote, READ_LEN, len);
        let mut reads = Vec::new();
        for FilePart { store, runs } in &self.files {
            for Run { in_file, position } in runs {
                let skipped = offset.saturating_sub(*position);
                let available = (in_file.end - in_file.start).saturating_sub(skipped);
                let (share, rest) = buffer.split_at_mut(available.min(buffer.len() as u64) as usize);
                buffer = rest;
                let starts = (in_file.start + skipped..).step_by(parallelism.batch_len);
                for (start, piece) in starts.zip(share.chunks_mut(parallelism.batch_len)) {
                    reads.push((store, start, piece));
                }
            }
        }
        options.progress.expect(len);
        options.progress.scope(|| {
            workers::run(parallelism.threads, reads.into_iter(), |reads| {
                for (store, start, piece) in reads {
                    store.read_at(start, piece)?;
                    options.progress.advance(piece.len())?;
                }
                Ok(())
            })
        })?;
        self.files.iter().try_for_each(|file| file.store.check_unchanged())
    }

    /// The same tensors, in the same order, which now load from a copy of the excerpt's bytes.
    pub fn tensors_in(&self, copy: impl Source + 'static) -> Result<Vec<Tensor>> {
        let copy: Arc<dyn Source> = Arc::new(copy);
        let mut stores = HashMap::new();
        for part in &self.files {
            let file = CopiedFile { part: part.clone(), copy: copy.clone() };
            let mut store = Store::plain(&part.store.name, file)?;
            store.index.clone_from(&part.store.index);
            store.place.clone_from(&part.store.place);
            stores.insert(Arc::as_ptr(&part.store), Arc::new(store));
        }
        let mut tensors = self.tensors.clone();
        for tensor in tensors.iter_mut().filter(|tensor| tensor.content_range().is_some()) {
            tensor.store = stores[&Arc::as_ptr(&tensor.store)].clone();
        }
        Ok(tensors)
    }
}

/// A file whose runs are read from a copy of an excerpt. The loaders also read the short gaps between runs, and those
/// come from the file itself. No tensor needs them, so a failure there does not stop a load.
struct CopiedFile {
    part: FilePart,
    copy: Arc<dyn Source>,
}

impl Source for CopiedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.part.store.file_len)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let FilePart { store, runs } = &self.part;
        while !buffer.is_empty() {
            let next = runs.get(runs.partition_point(|run| run.in_file.end <= offset));
            let holder = next.filter(|run| run.in_file.start <= offset);
            let end = match (holder, next) {
                (Some(run), _) => run.in_file.end,
                (None, Some(run)) => run.in_file.start,
                (None, None) => u64::MAX,
            };
            let (piece, rest) = buffer.split_at_mut((end - offset).min(buffer.len() as u64) as usize);
            match holder {
                Some(run) => self.copy.read_at(run.position + (offset - run.in_file.start), piece)?,
                None => store.read_at(offset, piece).unwrap_or_else(|_| piece.fill(0)),
            }
            offset += piece.len() as u64;
            buffer = rest;
        }
        Ok(())
    }
}
