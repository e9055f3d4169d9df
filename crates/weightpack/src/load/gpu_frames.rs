//! Decoding a file's frames on the GPU. Threads read one part of the file while the part before it is decoded.

use std::{panic, thread};

use weightpack_cuda::standard::{Codec, Format, ItemError, StreamDecoder};
use weightpack_cuda::{DeviceSlice, PinnedBuffer, Stream};

use crate::error::InFile;
use crate::formats::frames::{Frames, MAX_WINDOW};
use crate::formats::store::Store;
use crate::{Error, ErrorKind, Options, Result, workers};

const PART_LEN: usize = 24 << 20;
const READ_LEN: usize = 2 << 20;
const SCRATCH_LIMIT: usize = 96 << 20;

/// Decodes files one after another, on a stream of its own. Dropping it waits for that stream.
pub(super) struct GpuFrames<'a> {
    codec: Codec,
    stream: Stream,
    part: Option<PinnedBuffer>,
    options: &'a Options,
}

impl<'a> GpuFrames<'a> {
    pub(super) fn new(codec: &Codec, options: &'a Options) -> Result<Self> {
        let stream = codec.gpu().new_stream()?;
        Ok(Self { codec: codec.clone().scratch_limit(SCRATCH_LIMIT), stream, part: None, options })
    }

    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// As [`Frames::decode`]. What `take` does with the content must be finished, or queued on the stream.
    pub(super) fn decode(
        &mut self,
        frames: Frames,
        store: &Store<'_>,
        on_read: impl Fn(usize) -> Result<()>,
        mut take: impl FnMut(u64, DeviceSlice<'_>, &Stream) -> Result<()>,
    ) -> Result<u64> {
        let Self { codec, stream, part, options } = self;
        let format = if frames.is_lz4() { Format::Lz4Frame } else { Format::Zstd };
        let mut offset = frames.start();
        let mut len = 0;
        let mut decode = || -> Result<()> {
            on_read(offset as usize)?;
            let mut decoder =
                StreamDecoder::new(codec, format, store.file_len - offset)?.max_window(MAX_WINDOW);
            let part_len = PART_LEN.min(store.file_len as usize);
            let allocated = match part {
                Some(part) => part.bytes()?.len(),
                None => 0,
            };
            if allocated < part_len {
                *part = Some(codec.gpu().allocate_pinned(part_len)?);
            }
            let part = part.as_mut().expect("a file of frames is not empty").bytes()?;
            loop {
                let next = &mut part[..part_len.min((store.file_len - offset) as usize)];
                let drain = || -> Result<()> {
                    while let Some(content) = decoder.decode(stream)?? {
                        frames.check_len(len + content.len() as u64, false)?;
                        take(len, content, stream)?;
                        len += content.len() as u64;
                    }
                    Ok(())
                };
                side_by_side(|| read(store, offset, next, options), drain)?;
                if next.is_empty() {
                    return frames.check_len(len, true);
                }
                decoder.push(next, stream)?;
                offset += next.len() as u64;
                on_read(next.len())?;
            }
        };
        decode().in_file(&store.name)?;
        self.stream.synchronize().in_file(&store.name)?;
        Ok(len)
    }
}

impl Drop for GpuFrames<'_> {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        self.codec.release_scratch();
    }
}

fn read(store: &Store<'_>, offset: u64, part: &mut [u8], options: &Options) -> Result<()> {
    let parallelism = options.parallelism(store.is_remote(), READ_LEN, part.len() as u64);
    let pieces = (offset..).step_by(parallelism.batch_len).zip(part.chunks_mut(parallelism.batch_len));
    workers::run(parallelism.threads, pieces, |mut pieces| {
        pieces.try_for_each(|(at, piece)| store.read_at(at, piece))
    })
}

/// Runs `there` on another thread while `here` runs on this one.
fn side_by_side(there: impl FnOnce() -> Result<()> + Send, here: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let other = thread::Builder::new().name("weightpack".into()).spawn_scoped(scope, there)?;
        here().and(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

impl From<ItemError> for Error {
    fn from(error: ItemError) -> Self {
        let kind = match error {
            ItemError::UnknownMagic(_) => ErrorKind::WrongFormat,
            ItemError::Truncated(_) => ErrorKind::Truncated,
            ItemError::WindowTooLarge { .. } | ItemError::ScratchLimit { .. } => ErrorKind::OverLimit,
            ItemError::MissingDictionary { .. } => ErrorKind::BadArgument,
            _ => ErrorKind::Corrupt,
        };
        Self::new(kind, error)
    }
}
