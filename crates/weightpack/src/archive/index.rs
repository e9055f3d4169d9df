//! Reading and checking an archive's header and index.

use std::ops::Range;

use twox_hash::XxHash3_128;

use super::fields::Fields;
use super::headers::HEADERS_TAG;
use super::sections::{BASE_TAG, LOSS_TAG, PATHS_TAG};
use super::{ChunkCodec, Entry, HeaderCopies, Links, Loss, checksum};
use crate::error::bytes_are;
use crate::{Error, ErrorKind, Result};

pub(crate) const MAGIC: [u8; 4] = *b"\x89WPK";
pub(crate) const VERSION: u32 = 1;
pub(super) const CHUNKS_TAG: [u8; 4] = *b"CHNK";
pub(super) const PACKED_TAG: [u8; 4] = *b"PACK";
/// A packed index decodes to at most this many times its length, so that a small file needs little memory.
pub(super) const MAX_PACKED_RATIO: usize = 64;
pub(super) const DUPLICATE: u8 = 4;
pub(crate) const ENTRY_LEN: usize = 17;
pub(crate) const MAX_CHUNK_LEN: u32 = 1 << 20;
const MAX_SOURCE_LEN: u64 = 8 << 40;
/// The longest source, in chunks of the usual size, takes about half of this.
const MAX_INDEX_LEN: u64 = 1 << 30;

/// The hash of a whole source, from the checksums of its chunks' decoded bytes.
pub(crate) fn source_hash(chunk_hashes: impl Iterator<Item = u64>) -> u128 {
    XxHash3_128::oneshot(&chunk_hashes.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
}

/// A valid index: the entries tile the source, and their payloads the file.
#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub(crate) source_len: u64,
    pub(crate) source_hash: u128,
    pub(crate) entries: Vec<Entry>,
    pub(crate) base: Option<Links>,
    pub(crate) loss: Option<Loss>,
    pub(crate) headers: HeaderCopies,
}

impl Index {
    pub(crate) const HEADER_LEN: usize = 64;

    pub(crate) fn check_source_len(len: u64) -> Result<()> {
        within(len, MAX_SOURCE_LEN, "its content", "8 TiB")
    }

    pub(super) fn check_len(len: u64) -> Result<()> {
        within(len, MAX_INDEX_LEN, "its index", "1 GiB")
    }

    /// The source's length and hash, from the header of an archive that has just been written.
    #[cfg(feature = "remote")]
    pub(crate) fn source_in_header(header: &[u8]) -> Result<(u64, u128)> {
        let mut fields = Fields(header);
        // The magic number, the version, the archive's length and the index's offset come first.
        fields.array::<24>()?;
        Ok((fields.u64()?, u128::from_le_bytes(fields.array()?)))
    }

    /// `header` is as much of the header as the file has, and `read` fetches other bytes of the file.
    pub(crate) fn from_file(
        header: &[u8],
        file_len: u64,
        read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        if header.len() < Self::HEADER_LEN {
            return Err(Error::truncated(format_args!(
                "at least {}",
                bytes_are(Self::HEADER_LEN as u64 - file_len)
            )));
        }
        let (covered, stated) = header.split_at(Self::HEADER_LEN - 8);
        if checksum(covered).to_le_bytes() != stated {
            return Err(Error::corrupt("its header fails its checksum"));
        }
        let mut fields = Fields(&covered[MAGIC.len()..]);
        let version = fields.u32()?;
        if version != VERSION {
            return Err(Error::too_new(format_args!("format version {version}")));
        }
        let stated_len = fields.u64()?;
        let index_offset = fields.u64()?;
        let source_len = fields.u64()?;
        let source_hash = u128::from_le_bytes(fields.array()?);
        let index_checksum = fields.u64()?;
        if stated_len > file_len {
            return Err(Error::truncated(bytes_are(stated_len - file_len)));
        }
        if stated_len < file_len {
            return Err(Error::corrupt(format_args!(
                "{} left over at its end",
                bytes_are(file_len - stated_len)
            )));
        }
        if index_offset > file_len {
            return Err(Error::corrupt("its index lies outside it"));
        }
        Self::check_source_len(source_len)?;
        Self::check_len(file_len - index_offset)?;
        let sections = read(index_offset..file_len)?;
        if checksum(&sections) != index_checksum {
            return Err(Error::corrupt("its index fails its checksum"));
        }
        let sections = unpacked(sections)?;
        let [chunks, base, paths, loss, headers] = known_sections(Fields(&sections))?;
        let (entries, payloads_end) =
            read_entries(chunks.ok_or_else(|| Error::corrupt("its index has no list of chunks"))?)?;
        if payloads_end != index_offset || entries.last().map_or(0, Entry::end) != source_len {
            return Err(Error::corrupt("its chunks do not add up"));
        }
        let base = base.map(|fields| Links::read(fields, paths, &entries)).transpose()?;
        let is_sparse = |entry: &Entry| entry.codec == ChunkCodec::Sparse;
        let linked = base.iter().flat_map(|base| &base.links).map(|link| &entries[link.chunk as usize]);
        if linked.filter(|entry| is_sparse(entry)).count()
            != entries.iter().filter(|entry| is_sparse(entry)).count()
        {
            return Err(Error::corrupt("a sparse chunk has no link to a base"));
        }
        let headers = HeaderCopies::read(headers.unwrap_or(Fields(&[])), source_len)?;
        Ok(Self { source_len, source_hash, entries, base, loss: loss.map(Loss::read).transpose()?, headers })
    }

    /// Whether a file may be an archive that records its base's paths. It reads a few dozen bytes, and checks none.
    pub(crate) fn may_have_paths(
        file_len: u64,
        read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<bool> {
        const SECTION_HEAD_LEN: u64 = 12;
        if file_len < Self::HEADER_LEN as u64 {
            return Ok(false);
        }
        // The magic number, the version and the archive's length come first.
        let mut section = Fields(&read(16..24)?).u64()?;
        // An archive with no base has no more sections than these, unless a later version wrote it.
        for _ in [CHUNKS_TAG, LOSS_TAG] {
            if section > file_len - SECTION_HEAD_LEN {
                break;
            }
            let head = read(section..section + SECTION_HEAD_LEN)?;
            let mut head = Fields(&head);
            if ![CHUNKS_TAG, LOSS_TAG].contains(&head.array()?) {
                return Ok(true);
            }
            section = (section + SECTION_HEAD_LEN).saturating_add(head.u64()?);
        }
        Ok(section < file_len)
    }

    /// The number of the chunk that holds this byte of the source.
    pub(crate) fn find(&self, position: u64) -> usize {
        self.entries.partition_point(|entry| entry.end() <= position)
    }

    /// The chunks that hold any of these bytes.
    pub(crate) fn covering(&self, range: &Range<u64>) -> &[Entry] {
        if range.is_empty() { &[] } else { &self.entries[self.find(range.start)..=self.find(range.end - 1)] }
    }
}

fn within(len: u64, limit: u64, what: &str, limit_in_words: &str) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    let cause = format_args!("{what} of {len} bytes is over the limit of {limit_in_words}");
    Err(Error::new(ErrorKind::OverLimit, cause))
}

/// The sections that an index holds compressed, if it does, and otherwise the index itself.
fn unpacked(index: Vec<u8>) -> Result<Vec<u8>> {
    let mut fields = Fields(&index);
    if fields.array().ok() != Some(PACKED_TAG) {
        return Ok(index);
    }
    if fields.u64()? != fields.0.len() as u64 {
        return Err(Error::corrupt("its packed index does not stand alone"));
    }
    let limit = (MAX_PACKED_RATIO * fields.0.len()).min(MAX_INDEX_LEN as usize);
    weightpack_zstd::decompress(fields.0, limit)
        .map_err(|error| Error::corrupt(format_args!("its packed index is invalid: {error}")))
}

fn known_sections(mut sections: Fields<'_>) -> Result<[Option<Fields<'_>>; 5]> {
    let mut found = [None, None, None, None, None];
    while !sections.is_empty() {
        let tag = sections.array()?;
        let len = sections.u64()?;
        let body = Fields(sections.bytes(len as usize)?);
        match [CHUNKS_TAG, BASE_TAG, PATHS_TAG, LOSS_TAG, HEADERS_TAG].iter().position(|&known| known == tag)
        {
            Some(place) if found[place].is_none() => found[place] = Some(body),
            Some(_) => return Err(Error::corrupt("its index repeats a section")),
            None if tag == PACKED_TAG => return Err(Error::corrupt("its packed index does not stand alone")),
            None if tag[0].is_ascii_lowercase() => {}
            None => return Err(Error::too_new(format_args!("section {}", tag.escape_ascii()))),
        }
    }
    Ok(found)
}

/// The entries, and where their payloads end.
fn read_entries(mut fields: Fields<'_>) -> Result<(Vec<Entry>, u64)> {
    let mut entries: Vec<Entry> = Vec::with_capacity(fields.0.len() / ENTRY_LEN);
    let mut start = 0;
    let mut offset = Index::HEADER_LEN as u64;
    while !fields.is_empty() {
        let [codec] = fields.array()?;
        let len = fields.u32()?;
        let payload_len = fields.u32()?;
        let checksum = fields.u64()?;
        let entry = if codec == DUPLICATE {
            let original =
                entries.get(checksum as usize).filter(|original| original.len == len && payload_len == 0);
            original.map(|&original| Entry { is_duplicate: true, start, ..original })
        } else {
            let codec = ChunkCodec::from_number(codec)
                .ok_or_else(|| Error::too_new(format_args!("codec {codec}")))?;
            let fits = if codec == ChunkCodec::Stored { payload_len == len } else { payload_len <= len };
            let entry = Entry { codec, is_duplicate: false, start, len, offset, payload_len, checksum };
            (fits && (1..=MAX_CHUNK_LEN).contains(&len)).then_some(entry)
        };
        let entry =
            entry.ok_or_else(|| Error::corrupt(format_args!("chunk {} is invalid", entries.len())))?;
        start = entry.end();
        offset += entry.footprint();
        entries.push(entry);
    }
    Ok((entries, offset))
}
