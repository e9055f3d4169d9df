//! Writing an archive, chunk by chunk.

use std::io::{self, BufWriter, Seek, SeekFrom, Write};

use super::headers::HEADERS_TAG;
use super::index::{CHUNKS_TAG, DUPLICATE, MAX_PACKED_RATIO, PACKED_TAG};
use super::sections::{BASE_TAG, LOSS_TAG, PATHS_TAG};
use super::{ChunkCodec, HeaderCopies, Index, Links, Loss, MAGIC, VERSION, checksum, source_hash};
use crate::Result;

/// The Zstandard level of a packed index.
const INDEX_LEVEL: i32 = 3;

/// A chunk to be written.
pub(crate) struct NewChunk<'a> {
    /// The length of what it decodes to.
    pub(crate) len: usize,
    /// The checksum of what it decodes to.
    pub(crate) hash: u64,
    pub(crate) codec: ChunkCodec,
    pub(crate) payload_len: usize,
    /// The payload with its padding.
    pub(crate) padded: &'a [u8],
    pub(crate) padded_checksum: u64,
}

pub(crate) struct Writer<W: Write> {
    sink: BufWriter<W>,
    /// Where the archive starts in the sink.
    origin: u64,
    file_len: u64,
    source_len: u64,
    entries: Vec<u8>,
    chunk_hashes: Vec<u64>,
    /// An update can be smaller than a plain index, and older readers cannot open it in any case.
    packs_index: bool,
}

impl<W: Write + Seek> Writer<W> {
    /// The header stays blank until the end, so an unfinished archive never opens.
    pub(crate) fn new(mut sink: W) -> io::Result<Self> {
        let origin = sink.stream_position()?;
        let mut sink = BufWriter::with_capacity(64 << 10, sink);
        sink.write_all(&[0; Index::HEADER_LEN])?;
        Ok(Self {
            sink,
            origin,
            file_len: Index::HEADER_LEN as u64,
            source_len: 0,
            entries: Vec::new(),
            chunk_hashes: Vec::new(),
            packs_index: false,
        })
    }

    /// The number that the next chunk gets.
    pub(crate) fn next_number(&self) -> usize {
        self.chunk_hashes.len()
    }

    pub(crate) fn add(&mut self, chunk: NewChunk<'_>) -> io::Result<()> {
        self.add_entry(chunk.codec as u8, chunk.len, chunk.hash, chunk.payload_len, chunk.padded_checksum);
        self.packs_index |= chunk.codec == ChunkCodec::Sparse;
        self.file_len += chunk.padded.len() as u64;
        self.sink.write_all(chunk.padded)
    }

    pub(crate) fn add_duplicate(&mut self, len: usize, original: usize) {
        self.add_entry(DUPLICATE, len, self.chunk_hashes[original], 0, original as u64);
    }

    /// `last` is the entry's last field: the payload's checksum, or the number of a duplicate's original.
    fn add_entry(&mut self, codec: u8, len: usize, hash: u64, payload_len: usize, last: u64) {
        self.entries.push(codec);
        self.entries.extend((len as u32).to_le_bytes());
        self.entries.extend((payload_len as u32).to_le_bytes());
        self.entries.extend(last.to_le_bytes());
        self.chunk_hashes.push(hash);
        self.source_len += len as u64;
    }

    /// Writes the index and the header, and returns the archive's length.
    pub(crate) fn finish(mut self, base: &Links, loss: Option<Loss>, headers: &HeaderCopies) -> Result<u64> {
        let mut sections = vec![(CHUNKS_TAG, self.entries)];
        if !base.links.is_empty() {
            sections.push((BASE_TAG, base.to_bytes()));
        }
        if !base.paths.is_empty() {
            sections.push((PATHS_TAG, base.paths_to_bytes()));
        }
        if let Some(loss) = loss {
            sections.push((LOSS_TAG, loss.to_bytes()));
        }
        if !headers.0.is_empty() {
            sections.push((HEADERS_TAG, headers.to_bytes()));
        }
        let mut index = Vec::new();
        for (tag, body) in sections {
            index.extend(section(tag, &body));
        }
        Index::check_len(index.len() as u64)?;
        if self.packs_index {
            let frame = weightpack_zstd::compress(&index, INDEX_LEVEL);
            let packed = section(PACKED_TAG, &frame);
            if packed.len() < index.len() && index.len() <= MAX_PACKED_RATIO * frame.len() {
                index = packed;
            }
        }
        let file_len = self.file_len + index.len() as u64;
        let mut header = [MAGIC, VERSION.to_le_bytes()].concat();
        header.extend([file_len, self.file_len, self.source_len].into_iter().flat_map(u64::to_le_bytes));
        header.extend(source_hash(self.chunk_hashes.into_iter()).to_le_bytes());
        header.extend(checksum(&index).to_le_bytes());
        header.extend(checksum(&header).to_le_bytes());
        self.sink.write_all(&index)?;
        self.sink.seek(SeekFrom::Start(self.origin))?;
        self.sink.write_all(&header)?;
        self.sink.seek(SeekFrom::Start(self.origin + file_len))?;
        self.sink.flush()?;
        Ok(file_len)
    }
}

fn section(tag: [u8; 4], body: &[u8]) -> Vec<u8> {
    [&tag[..], &(body.len() as u64).to_le_bytes(), body].concat()
}
