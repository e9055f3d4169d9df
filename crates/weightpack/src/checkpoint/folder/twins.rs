//! Comparing files that stand for the same name, such as `model.safetensors` and `model.safetensors.wpk`.

use std::hash::Hasher;
use std::io;

use twox_hash::XxHash3_64;

use super::manifest::{Digest, Hash};
use crate::archive::{MAGIC, source_hash};
use crate::formats::frames::Frames;
use crate::formats::store::Store;
use crate::{Error, ErrorKind, Result, Source, workers};

const READ_LEN: u64 = 4 << 20;
const READ_THREADS: usize = 8;

/// Fails unless the two files stand for the same bytes. An archive is not decoded, since it has their hash.
pub(crate) fn check_same_content(first: &Store<'_>, second: &Store<'_>) -> Result<()> {
    let chunk_ends: Vec<u64> = match first.index.as_ref().or(second.index.as_ref()) {
        Some(index) => index.entries.iter().map(|entry| entry.end()).collect(),
        None => Vec::new(),
    };
    if digest(first, &chunk_ends)? == digest(second, &chunk_ends)? {
        return Ok(());
    }
    let cause = format!(
        "it and {} stand for the same file, and their contents differ; remove one, or open one by its name",
        second.name.display()
    );
    Err(Error::new(ErrorKind::BadArgument, cause).in_file(&first.name))
}

/// The archive that an archive holds, or the file itself if it holds none.
pub(crate) fn inner_file(file: Store<'static>) -> Result<Store<'static>> {
    struct Content(Store<'static>);

    impl Source for Content {
        fn size(&self) -> io::Result<u64> {
            Ok(self.0.len())
        }

        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
            buffer.copy_from_slice(
                &self.0.read(offset..offset + buffer.len() as u64).map_err(io::Error::other)?,
            );
            Ok(())
        }
    }

    if file.read_start(MAGIC.len() as u64)? != MAGIC {
        return Ok(file);
    }
    Store::new(&file.name.clone(), Content(file))
}

/// The digest that an archive of the file's content would have, if its chunks ended at these offsets.
fn digest(store: &Store<'_>, chunk_ends: &[u64]) -> Result<Digest> {
    if let Some(digest) = Digest::of_archive(store) {
        return Ok(digest);
    }
    let mut hasher = SourceHasher { chunk_ends, size: 0, chunk: XxHash3_64::new(), checksums: Vec::new() };
    if let Some(frames) = Frames::of(store)? {
        let take = |_, bytes: &[u8]| {
            hasher.update(bytes);
            Ok(())
        };
        frames.decode(store, |_| Ok(()), take)?;
    } else {
        workers::run_in_order(
            READ_THREADS.min(store.file_len.div_ceil(READ_LEN) as usize),
            (0..store.file_len).step_by(READ_LEN as usize),
            &mut hasher,
            Vec::new,
            |bytes, start| {
                bytes.resize(READ_LEN.min(store.file_len - start) as usize, 0);
                store.read_at(start, bytes)
            },
            |hasher, bytes| {
                hasher.update(bytes);
                Ok(())
            },
        )?;
    }
    Ok(hasher.finish())
}

/// Computes an archive's source hash from the source's bytes, in order. What follows the last end is one more chunk.
struct SourceHasher<'a> {
    chunk_ends: &'a [u64],
    size: u64,
    chunk: XxHash3_64,
    checksums: Vec<u64>,
}

impl SourceHasher<'_> {
    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let end = self.chunk_ends.get(self.checksums.len()).copied().unwrap_or(u64::MAX);
            let (within, rest) = bytes.split_at(bytes.len().min((end - self.size) as usize));
            self.chunk.write(within);
            self.size += within.len() as u64;
            if self.size == end {
                self.checksums.push(std::mem::take(&mut self.chunk).finish());
            }
            bytes = rest;
        }
    }

    fn finish(mut self) -> Digest {
        if self.size > self.chunk_ends.last().copied().unwrap_or(0) {
            self.checksums.push(self.chunk.finish());
        }
        Digest { size: self.size, hash: Hash(source_hash(self.checksums.into_iter())) }
    }
}
