//! Files that are frames of standard Zstandard or LZ4: what those tools write, and layer blobs.
//!
//! Frames have no index, so their content can only be had in order, from its start.

mod blob;
mod cpu;
mod gpu;
mod lz4;

use weightpack_cuda::blob::{self as layer, Header as BlobHeader};

pub(crate) use gpu::GpuFrames;

use crate::error::{InFile, bytes_are};
use crate::formats::safetensors::Header;
use crate::formats::store::Store;
use crate::{CodecUse, Error, Result};

/// The most content for each byte of a file: a Zstandard block of four bytes can give 128 KiB.
const MOST_EXPANSION: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Zstd,
    Lz4,
    Blob(BlobHeader),
}

/// What is known of a file's frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frames {
    kind: Kind,
    /// The length that a header gives the content.
    pub(crate) content_len: Option<u64>,
}

fn is_skippable(magic: u32) -> bool {
    magic & !15 == 0x184d_2a50
}

impl Frames {
    /// Goes by a file's first frame. Skippable frames are the same in both formats, and are passed over.
    pub(crate) fn of(store: &Store<'_>) -> Result<Option<Self>> {
        let (mut offset, bare) = (0, |kind| Self { kind, content_len: None });
        // A file may hold any number of them, and each costs a read.
        for _ in 0..100 {
            let start = store.read_file(offset.min(store.file_len)..store.file_len.min(offset + 8))?;
            let words: Vec<_> = start.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
            match words[..] {
                [0xfd2f_b528, ..] => return Ok(Some(bare(Kind::Zstd))),
                [lz4::MAGIC | lz4::LEGACY_MAGIC, ..] => return Ok(Some(bare(Kind::Lz4))),
                [magic, len] if is_skippable(magic) => offset += 8 + u64::from(len),
                _ if offset == 0 && layer::is_blob(&start) => return blob::open(store).map(Some),
                _ => break,
            }
        }
        Ok((offset > 0).then_some(bare(Kind::Zstd)))
    }

    /// Where the first frame is in the file.
    fn start(self) -> u64 {
        if let Kind::Blob(header) = self.kind { header.header_len as u64 } else { 0 }
    }

    /// The name of the file's format.
    pub(crate) fn format(self) -> &'static str {
        match self.kind {
            Kind::Zstd => "Zstandard",
            Kind::Lz4 => "LZ4",
            Kind::Blob(_) => "layer blob",
        }
    }

    /// What a restored file has before the content.
    pub(crate) fn preamble(self) -> Vec<u8> {
        if let Kind::Blob(header) = self.kind { blob::safetensors_header(&header) } else { Vec::new() }
    }

    /// How this many bytes of content are stored, taking the file to be compressed evenly.
    pub(crate) fn codec_use(self, store: &Store<'_>, bytes: u64) -> CodecUse {
        let all = self.content_len.unwrap_or(0).max(1);
        let stored_bytes = (u128::from(store.file_len) * u128::from(bytes) / u128::from(all)) as u64;
        CodecUse { codec: if self.kind == Kind::Lz4 { "lz4" } else { "zstd" }, bytes, stored_bytes }
    }

    /// Checks the content's length, or its length so far, against its header.
    fn check_len(self, len: u64, is_final: bool) -> Result<()> {
        match (self.content_len, self.kind) {
            (None, _) => Ok(()),
            (Some(stated), _) if len == stated || (len < stated && !is_final) => Ok(()),
            (_, Kind::Blob(header)) => Err(blob::wrong_len(&header, len)),
            (Some(stated), _) if len < stated => Err(Error::truncated(bytes_are(stated - len))),
            _ => Err(Error::corrupt("its content goes on after the last tensor")),
        }
    }
}

/// Lists a file that failed to open as safetensors, if it is frames, and tells the store of them. The ranges of the
/// tensors are within the content.
pub(crate) fn open(store: &mut Store<'_>, failure: Error) -> Result<Header> {
    let frames = if failure.is_about_content() { Frames::of(store)? } else { None };
    let frames = frames.ok_or(failure)?;
    let header = match frames.kind {
        Kind::Blob(header) => blob::listing(&header),
        _ => Header::from_start(|len| frames.start_of_content(store, len)).in_file(&store.name)?,
    };
    // A loader allocates by the header.
    if header.end() / MOST_EXPANSION > store.file_len {
        return Err(Error::corrupt("it is too short for the tensors that it lists").in_file(&store.name));
    }
    store.frames = Some(Frames { content_len: Some(header.end()), ..frames });
    Ok(header)
}
