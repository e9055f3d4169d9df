//! Zip files, as PyTorch and NumPy write them.

use std::io::{self, Read};

use flate2::Crc;
use flate2::bufread::DeflateDecoder;

use super::listing::{MOST_TENSORS, Storage};
use super::reader::{Reader, little_endian};
use super::view::Coding;
use super::{at_most, invalid};
use crate::formats::store::Store;
use crate::{Error, ErrorKind, HostBuffer, Result};

pub(super) const MAGIC: [u8; 4] = *b"PK\x03\x04";
const FORMAT: &str = "zip";
const END_LEN: u64 = 22;
const LOCATOR_LEN: u64 = 20;
const MOST_DIRECTORY: usize = 32 << 20;
/// A field of this value is continued in 64 bits.
const SATURATED: u64 = u32::MAX as u64;
/// Two bits of deflate can give 258 bytes.
const MOST_EXPANSION: u64 = 1032;
const ENCRYPTED: u64 = 1;
const HAS_DESCRIPTOR: u64 = 8;

/// What deflated bytes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Deflated {
    pub(super) len: u64,
    crc: u32,
}

pub(super) struct Member {
    pub(super) name: String,
    pub(super) storage: Storage,
    crc: u32,
}

/// A member, as the directory has it.
struct Listed {
    name: Vec<u8>,
    flags: u64,
    method: u64,
    crc: u32,
    len: u64,
    stored_len: u64,
    offset: u64,
}

fn check(holds: bool, fault: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid(FORMAT, fault)) }
}

/// All the members, in the order of their bytes. They must follow each other up to the directory.
pub(super) fn members(store: &Store<'_>) -> Result<Vec<Member>> {
    let reader = &mut Reader::new(store);
    let [count, len, start] = find_directory(reader, store.len())?;
    let count = at_most(count, MOST_TENSORS, "zip members")?;
    let mut directory = reader.at(start).bytes(at_most(len, MOST_DIRECTORY, "bytes of zip directory")?)?;
    let listed: Option<Vec<_>> = (0..count).map(|_| parse_entry(&mut directory)).collect();
    let mut listed = listed
        .filter(|_| directory.is_empty())
        .ok_or_else(|| invalid(FORMAT, "its directory is malformed"))?;
    listed.sort_by_key(|entry| entry.offset);
    let ends: Vec<_> = listed.iter().skip(1).map(|next| next.offset).chain([start]).collect();
    listed.into_iter().zip(ends).map(|(entry, end)| locate(reader, entry, end)).collect()
}

/// The directory's number of entries, length and start.
fn find_directory(reader: &mut Reader<'_>, file_len: u64) -> Result<[u64; 3]> {
    let mut find = |most: u64| -> Result<Option<u64>> {
        let start = file_len.saturating_sub(most);
        let tail = reader.at(start).bytes((file_len - start) as usize)?;
        let is_end = |&at: &usize| {
            let record = &tail[at..];
            record.starts_with(b"PK\x05\x06")
                && END_LEN + little_endian(&record[20..22]) == record.len() as u64
        };
        Ok((0..(tail.len() + 1).saturating_sub(END_LEN as usize)).rfind(is_end).map(|at| start + at as u64))
    };
    // A comment may follow the last record, but seldom does.
    let end = find(END_LEN)?.map_or_else(|| find(END_LEN + 0xffff), |end| Ok(Some(end)))?;
    let end = end.ok_or_else(|| Error::truncated("the directory at the end of the zip file is"))?;
    if end >= LOCATOR_LEN && reader.at(end - LOCATOR_LEN).bytes(4)? == b"PK\x06\x07" {
        let long_end = reader.at(end - 12).number(8)?;
        check(
            long_end < end && reader.at(long_end).bytes(4)? == b"PK\x06\x06",
            "its 64-bit record is missing",
        )?;
        return Ok([reader.at(long_end + 32).number(8)?, reader.number(8)?, reader.number(8)?]);
    }
    Ok([reader.at(end + 10).number(2)?, reader.number(4)?, reader.number(4)?])
}

fn parse_entry(directory: &mut &[u8]) -> Option<Listed> {
    let fixed = directory.split_off(..46).filter(|fixed| fixed.starts_with(b"PK\x01\x02"))?;
    let field = |at: usize, len: usize| little_endian(&fixed[at..at + len]);
    let [name, extra, comment] = [28, 30, 32].map(|at| directory.split_off(..field(at, 2) as usize));
    let (name, mut extra, _) = (name?, extra?, comment?);
    let mut long_fields = [24, 20, 42].map(|at| field(at, 4));
    while let Some(head) = extra.split_off(..4) {
        let mut body = extra.split_off(..little_endian(&head[2..]) as usize)?;
        for value in long_fields.iter_mut().filter(|value| head[..2] == [1, 0] && **value == SATURATED) {
            *value = little_endian(body.split_off(..8)?);
        }
    }
    let ([len, stored_len, offset], crc) = (long_fields, field(16, 4) as u32);
    Some(Listed {
        name: name.to_vec(),
        flags: field(8, 2),
        method: field(10, 2),
        crc,
        len,
        stored_len,
        offset,
    })
}

/// Finds a member's bytes, given where the next member starts.
fn locate(reader: &mut Reader<'_>, entry: Listed, next: u64) -> Result<Member> {
    let Listed { name, flags, method, crc, len, stored_len, offset } = entry;
    let fixed = reader.at(offset).bytes(30)?;
    let (has_magic, name_len, extra_len) =
        (fixed[..4] == MAGIC, little_endian(&fixed[26..28]), little_endian(&fixed[28..]));
    let is_same = has_magic && name_len == name.len() as u64 && reader.bytes(name.len())? == name;
    check(is_same, "a member is not where the directory says")?;
    let start = reader.position + extra_len;
    let end = start.saturating_add(stored_len);
    // Nothing else vouches for the start, and a start that is wrong would shift every value.
    let fits = match next.checked_sub(end) {
        Some(0) => flags & HAS_DESCRIPTOR == 0,
        Some(12..=24) if flags & HAS_DESCRIPTOR != 0 => {
            [0x0807_4b50, crc.into()].contains(&reader.at(end).number(4)?)
        }
        _ => false,
    };
    check(fits, "a member does not end where the next starts")?;
    check(flags & ENCRYPTED == 0, "it is encrypted")?;
    let coding = match method {
        0 => check(len == stored_len, "a member's sizes disagree").map(|()| Coding::Raw)?,
        8 => check(len / MOST_EXPANSION <= stored_len, "a member's sizes disagree")
            .map(|()| Coding::Deflated(Deflated { len, crc }, 0))?,
        _ => {
            let cause = format_args!("the zip file uses compression method {method}, which is not supported");
            return Err(Error::new(ErrorKind::WrongFormat, cause));
        }
    };
    Ok(Member {
        name: String::from_utf8_lossy(&name).into_owned(),
        storage: Storage { range: start..end, coding },
        crc,
    })
}

impl Member {
    /// Its content, unchecked, to be read from the start.
    pub(super) fn open<'a>(&self, store: &'a Store<'a>) -> Box<dyn Read + 'a> {
        let (mut reader, range) = (Reader::new(store), &self.storage.range);
        reader.at(range.start);
        let stored = reader.take(range.end - range.start);
        match self.storage.coding {
            Coding::Deflated(..) => Box::new(DeflateDecoder::new(io::BufReader::with_capacity(512, stored))),
            _ => Box::new(stored),
        }
    }

    /// All of its content, which may have up to `limit` bytes.
    pub(super) fn read(&self, store: &Store<'_>, limit: usize) -> Result<Vec<u8>> {
        let mut content = vec![0; at_most(self.storage.len(), limit, &format!("bytes in {}", self.name))?];
        self.open(store).read_exact(&mut content).map_err(unreadable)?;
        // PyTorch can be told to write zeros for checksums.
        check(self.crc == 0 || self.crc == crc_of(&content), &format!("{} fails its checksum", self.name))?;
        Ok(content)
    }
}

fn crc_of(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// Tells a failure to get at a member's bytes from a fault in them.
pub(super) fn unreadable(error: io::Error) -> Error {
    error
        .downcast()
        .unwrap_or_else(|_| Error::new(ErrorKind::WrongFormat, "the content is cut short or damaged"))
}

pub(super) fn inflate(stored: &[u8], Deflated { len, crc }: Deflated) -> Result<HostBuffer> {
    let mut content = HostBuffer::new(len as usize)?;
    DeflateDecoder::new(stored).read_exact(&mut content).map_err(Error::corrupt)?;
    if crc_of(&content) == crc { Ok(content) } else { Err(Error::corrupt("it fails its checksum")) }
}
