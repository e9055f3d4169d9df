//! Writing an archive, chunk by chunk.

use std::io::{self, BufWriter, Seek, SeekFrom, Write};

use super::index::{CHUNKS_TAG, DUPLICATE};
use super::sections::{BASE_TAG, LOSS_TAG};
use super::{ChunkCodec, Index, Links, Loss, MAGIC, VERSION, checksum, source_hash};
use crate::Result;

pub(crate) struct Writer<W: Write> {
    sink: BufWriter<W>,
    /// Where the archive starts in the sink.
    origin: u64,
    file_len: u64,
    source_len: u64,
    entries: Vec<u8>,
    chunk_hashes: Vec<u64>,
}

impl<W: Write + Seek> Writer<W> {
    /// The header stays blank until the end, so an unfinished archive never opens.
    pub(crate) fn new(mut sink: W) -> io::Result<Self> {
        let origin = sink.stream_position()?;
        let mut sink = BufWriter::with_capacity(64 << 10, sink);
        sink.write_all(&[0; Index::HEADER_LEN])?;
        let (entries, chunk_hashes) = Default::default();
        Ok(Self { sink, origin, file_len: Index::HEADER_LEN as u64, source_len: 0, entries, chunk_hashes })
    }

    /// The number that the next chunk gets.
    pub(crate) fn next_number(&self) -> usize {
        self.chunk_hashes.len()
    }

    /// Adds a chunk of `len` bytes whose checksum is `hash`.
    pub(crate) fn add(
        &mut self,
        (len, hash): (usize, u64),
        codec: ChunkCodec,
        payload_len: usize,
        padded: &[u8],
        padded_checksum: u64,
    ) -> io::Result<()> {
        self.add_entry(codec as u8, (len, hash), payload_len, padded_checksum);
        self.file_len += padded.len() as u64;
        self.sink.write_all(padded)
    }

    pub(crate) fn add_duplicate(&mut self, len: usize, original: usize) {
        self.add_entry(DUPLICATE, (len, self.chunk_hashes[original]), 0, original as u64);
    }

    fn add_entry(&mut self, codec: u8, (len, hash): (usize, u64), payload_len: usize, last: u64) {
        self.entries.push(codec);
        self.entries.extend((len as u32).to_le_bytes());
        self.entries.extend((payload_len as u32).to_le_bytes());
        self.entries.extend(last.to_le_bytes());
        self.chunk_hashes.push(hash);
        self.source_len += len as u64;
    }

    /// Writes the index and the header, and returns the archive's length.
    pub(crate) fn finish(mut self, base: &Links, loss: Option<Loss>) -> Result<u64> {
        let base = (!base.links.is_empty()).then(|| (BASE_TAG, base.to_bytes()));
        let sections = [Some((CHUNKS_TAG, self.entries)), base, loss.map(|loss| (LOSS_TAG, loss.to_bytes()))];
        let mut index = Vec::new();
        for (tag, body) in sections.into_iter().flatten() {
            index.extend([&tag[..], &(body.len() as u64).to_le_bytes(), &body].concat());
        }
        Index::check_len(index.len() as u64)?;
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
