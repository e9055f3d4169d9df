//! Files that are frames of standard Zstandard or LZ4: what those tools write, and layer blobs.
//!
//! Frames have no index, so their content can only be had in order, from its start.

mod blob;
mod copy;
mod cpu;
mod lz4;

use weightpack_cuda::blob::{self as layer, Header as BlobHeader};

pub(crate) use copy::{CopyWriter, DecodedCopy};
pub(crate) use cpu::MAX_WINDOW;

use crate::error::{InFile, bytes_are};
use crate::formats::safetensors::Header;
use crate::formats::store::Store;
use crate::formats::{FileListing, Storage};
use crate::{Error, Result};

/// The most content for each byte of a file: a Zstandard block of four bytes can give 128 KiB.
const MAX_EXPANSION: u64 = 32 << 10;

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
        let bare = |kind| Self { kind, content_len: None };
        let mut offset = 0;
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
    pub(crate) fn start(self) -> u64 {
        if let Kind::Blob(header) = self.kind { header.header_len as u64 } else { 0 }
    }

    pub(crate) fn is_blob(self) -> bool {
        matches!(self.kind, Kind::Blob(_))
    }

    /// The name of the file's format.
    fn format(self) -> &'static str {
        match self.kind {
            Kind::Zstd => "Zstandard",
            Kind::Lz4 => "LZ4",
            Kind::Blob(_) => "layer blob",
        }
    }

    /// What a restored file has before the content.
    pub(crate) fn preamble(self) -> Result<Vec<u8>> {
        match self.kind {
            Kind::Blob(header) => blob::safetensors_header(&header),
            Kind::Zstd | Kind::Lz4 => Ok(Vec::new()),
        }
    }

    pub(crate) fn is_lz4(self) -> bool {
        self.kind == Kind::Lz4
    }

    /// Checks the content's length, or its length so far, against its header.
    pub(crate) fn check_len(self, len: u64, is_final: bool) -> Result<()> {
        match (self.content_len, self.kind) {
            (None, _) => Ok(()),
            (Some(stated), _) if len == stated || (len < stated && !is_final) => Ok(()),
            (_, Kind::Blob(header)) => Err(blob::wrong_len(&header, len)),
            (Some(stated), _) if len < stated => Err(Error::truncated(bytes_are(stated - len))),
            _ => Err(Error::corrupt("its content goes on after the last tensor")),
        }
    }

    /// Lists the tensors of the safetensors file that is the content, or the one of a layer blob.
    pub(super) fn list(self, store: &Store<'_>) -> Result<FileListing> {
        let mut header = match self.kind {
            Kind::Blob(header) => Header { len: 0, tensors: vec![blob::tensor(&header)], metadata: None },
            Kind::Zstd | Kind::Lz4 => {
                Header::from_start(|len| self.start_of_content(store, len)).in_file(&store.name)?
            }
        };
        // A loader allocates by the header.
        if header.end() / MAX_EXPANSION > store.file_len {
            return Err(Error::corrupt("it is too short for the tensors that it lists").in_file(&store.name));
        }
        let frames = Self { content_len: Some(header.end()), ..self };
        for tensor in &mut header.tensors {
            tensor.storage = Storage::Frames(frames);
        }
        let Header { tensors, metadata, .. } = header;
        Ok(FileListing { format: Some(self.format()), tensors, metadata, frames: Some(frames) })
    }
}
