//! Zip files, as PyTorch and NumPy write them.

use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::{Range, RangeInclusive};

use flate2::Crc;
use flate2::bufread::DeflateDecoder;

use super::listing::{MAX_TENSORS, StoredValues};
use super::reader::{Reader, little_endian};
use super::view::Coding;
use super::{at_most, invalid};
use crate::formats::store::Store;
use crate::{Error, ErrorKind, HostBuffer, Result};

pub(super) const MAGIC: [u8; 4] = *b"PK\x03\x04";
const FORMAT: &str = "zip";
const END_LEN: u64 = 22;
const LOCATOR_LEN: u64 = 20;
const LONG_END_LEN: u64 = 56;
const MAX_DIRECTORY: usize = 32 << 20;
/// A field of this value is continued in 64 bits.
const SATURATED: u64 = u32::MAX as u64;
/// Two bits of deflate can give 258 bytes.
const MAX_EXPANSION: u64 = 1032;
const LOCAL_HEADER_LEN: u64 = 30;
const MAX_DESCRIPTOR_LEN: u64 = 24;
/// The end of a file usually has its whole directory within this.
pub(super) const TAIL_LEN: u64 = 64 << 10;
/// What is read at a member's header, and at the start of its content, lies within this.
pub(super) const HEAD_LEN: u64 = 3 << 10;
/// PyTorch pads each member's header so that its bytes start at a multiple of 64, or of a higher power of two if told so.
const PYTORCH_ALIGNMENT_LOGS: RangeInclusive<u32> = 6..=16;
/// With this many members, another writer's layout cannot fit PyTorch's by chance.
const MIN_PREDICTED: usize = 8;
const ENCRYPTED: u64 = 1;
const HAS_DESCRIPTOR: u64 = 8;

/// What deflated bytes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Deflated {
    pub(super) len: u64,
    crc: u32,
}

pub(super) struct Member {
    pub(super) name: String,
    pub(super) storage: StoredValues,
    pub(super) crc: u32,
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

pub(super) struct Zip {
    /// Where it starts in its file. That is past zero if several lie end to end.
    pub(super) origin: u64,
    /// In the order of their bytes.
    pub(super) members: Vec<Member>,
}

/// Reads the zip file that ends at `end`. Its members must follow each other up to the directory.
pub(super) fn read(store: &Store<'_>, end: u64) -> Result<Zip> {
    let reader = &mut Reader::new(store);
    store.expect_reads(std::iter::once(end.saturating_sub(TAIL_LEN)..end));
    let directory = find_directory(reader, end)?;
    let origin = directory.origin().ok_or_else(|| invalid(FORMAT, "its directory is malformed"))?;
    let Directory { count, len, .. } = directory;
    let start = origin + directory.start;
    let count = at_most(count, MAX_TENSORS, "zip members")?;
    let mut directory = reader.at(start).bytes(at_most(len, MAX_DIRECTORY, "bytes of zip directory")?)?;
    let listed: Option<Vec<_>> = (0..count).map(|_| parse_entry(&mut directory)).collect();
    let mut listed = listed
        .filter(|_| directory.is_empty())
        .ok_or_else(|| invalid(FORMAT, "its directory is malformed"))?;
    listed.sort_by_key(|entry| entry.offset);
    for entry in &mut listed {
        entry.offset = entry.offset.saturating_add(origin);
    }
    let ends: Vec<_> = listed.iter().skip(1).map(|next| next.offset).chain([start]).collect();

    // Reading each member's own header would cost a server one request for each tensor.
    let starts = if store.is_remote() && origin == 0 && count >= MIN_PREDICTED {
        predict_starts(store, reader, &listed, &ends)?
    } else {
        store.expect_reads(listed.iter().zip(&ends).flat_map(|(entry, &end)| entry.surroundings(end)));
        listed.iter().zip(ends).map(|(entry, end)| entry.read_start(reader, end)).collect::<Result<_>>()?
    };
    let members = listed.into_iter().zip(starts).map(|(entry, start)| entry.into_member(start));
    Ok(Zip { origin, members: members.collect::<Result<_>>()? })
}

/// What the directory shows of the bytes around a member's own, which are its extra fields and its descriptor.
#[derive(PartialEq, Eq, Hash)]
struct Wrapping {
    len: u64,
    has_descriptor: bool,
    /// Which of its sizes and its offset need 64 bits.
    is_long: [bool; 3],
}

/// Where the members' bytes start, from few of their headers or none. `ends` is where the next member starts, for each.
fn predict_starts(
    store: &Store<'_>,
    reader: &mut Reader<'_>,
    listed: &[Listed],
    ends: &[u64],
) -> Result<Vec<u64>> {
    let members = || listed.iter().zip(ends.iter().copied());
    for log in PYTORCH_ALIGNMENT_LOGS {
        if let Some(starts) = members().map(|(entry, end)| entry.start_by_pytorch(end, 1 << log)).collect() {
            return Ok(starts);
        }
    }
    // One writer gives members that are wrapped alike the same extra fields, so the first such header speaks for all.
    let mut samples = HashMap::new();
    for (entry, end) in members() {
        samples.entry(entry.wrapping(end)).or_insert(entry.surroundings(end));
    }
    store.expect_reads(samples.into_values().flatten());
    let mut extra_lens = HashMap::new();
    let mut starts = Vec::new();
    for (entry, end) in members() {
        // A member with no room for its bytes has no wrapping, and reading its header fails.
        let wrapping = entry.wrapping(end);
        let start = match extra_lens.get(&wrapping) {
            Some(extra_len) => entry.name_end() + extra_len,
            None => entry.read_start(reader, end)?,
        };
        extra_lens.insert(wrapping, start - entry.name_end());
        starts.push(start);
    }
    Ok(starts)
}

struct Directory {
    count: u64,
    len: u64,
    /// As the zip file states it, from its own first byte.
    start: u64,
    /// Where it is found to end in the file.
    end: u64,
}

impl Directory {
    fn origin(&self) -> Option<u64> {
        self.end.checked_sub(self.len)?.checked_sub(self.start)
    }
}

/// Looks for the record that ends a zip file within the last `reach` bytes.
fn find_end(reader: &mut Reader<'_>, file_len: u64, reach: u64) -> Result<Option<u64>> {
    let start = file_len.saturating_sub(reach);
    let tail = reader.at(start).bytes((file_len - start) as usize)?;
    let is_end = |&at: &usize| {
        let record = &tail[at..];
        record.starts_with(b"PK\x05\x06") && END_LEN + little_endian(&record[20..22]) == record.len() as u64
    };
    Ok((0..(tail.len() + 1).saturating_sub(END_LEN as usize)).rfind(is_end).map(|at| start + at as u64))
}

fn find_directory(reader: &mut Reader<'_>, file_len: u64) -> Result<Directory> {
    // A comment may follow the last record, but seldom does.
    let mut end = find_end(reader, file_len, END_LEN)?;
    if end.is_none() {
        end = find_end(reader, file_len, END_LEN + 0xffff)?;
    }
    let end = end.ok_or_else(|| Error::truncated("the directory at the end of the zip file is"))?;
    if end >= LOCATOR_LEN && reader.at(end - LOCATOR_LEN).bytes(4)? == b"PK\x06\x07" {
        // The locator counts from the zip file's first byte, whose place is not known yet.
        let long_end = end.saturating_sub(LOCATOR_LEN + LONG_END_LEN);
        check(reader.at(long_end).bytes(4)? == b"PK\x06\x06", "its 64-bit record is missing")?;
        reader.at(long_end + 32);
        return Ok(Directory {
            count: reader.number(8)?,
            len: reader.number(8)?,
            start: reader.number(8)?,
            end: long_end,
        });
    }
    reader.at(end + 10);
    Ok(Directory { count: reader.number(2)?, len: reader.number(4)?, start: reader.number(4)?, end })
}

fn parse_entry(directory: &mut &[u8]) -> Option<Listed> {
    let fixed = directory.split_off(..46).filter(|fixed| fixed.starts_with(b"PK\x01\x02"))?;
    let field = |at: usize, len: usize| little_endian(&fixed[at..at + len]);
    let name = directory.split_off(..field(28, 2) as usize)?;
    let mut extra = directory.split_off(..field(30, 2) as usize)?;
    let _comment = directory.split_off(..field(32, 2) as usize)?;
    let mut long_fields = [24, 20, 42].map(|at| field(at, 4));
    while let Some(head) = extra.split_off(..4) {
        let mut body = extra.split_off(..little_endian(&head[2..]) as usize)?;
        for value in long_fields.iter_mut().filter(|value| head[..2] == [1, 0] && **value == SATURATED) {
            *value = little_endian(body.split_off(..8)?);
        }
    }
    let [len, stored_len, offset] = long_fields;
    Some(Listed {
        name: name.to_vec(),
        flags: field(8, 2),
        method: field(10, 2),
        crc: field(16, 4) as u32,
        len,
        stored_len,
        offset,
    })
}

impl Listed {
    /// What [`Listed::read_start`] reads.
    fn surroundings(&self, next: u64) -> [Range<u64>; 2] {
        let descriptor = if self.flags & HAS_DESCRIPTOR == 0 {
            0..0
        } else {
            next.saturating_sub(MAX_DESCRIPTOR_LEN)..next.saturating_add(HEAD_LEN)
        };
        [self.offset..self.offset.saturating_add(HEAD_LEN), descriptor]
    }

    /// The end of the name in its own header.
    fn name_end(&self) -> u64 {
        self.offset.saturating_add(LOCAL_HEADER_LEN + self.name.len() as u64)
    }

    fn wrapping(&self, next: u64) -> Option<Wrapping> {
        Some(Wrapping {
            len: next.checked_sub(self.name_end())?.checked_sub(self.stored_len)?,
            has_descriptor: self.flags & HAS_DESCRIPTOR != 0,
            is_long: [self.len, self.stored_len, self.offset].map(|field| field >= SATURATED),
        })
    }

    /// Where its bytes start, by its own header. `next` is where the next member starts.
    fn read_start(&self, reader: &mut Reader<'_>, next: u64) -> Result<u64> {
        let header = reader.at(self.offset).bytes(LOCAL_HEADER_LEN as usize)?;
        let has_magic = header[..4] == MAGIC;
        let name_len = little_endian(&header[26..28]);
        let extra_len = little_endian(&header[28..]);
        let is_same =
            has_magic && name_len == self.name.len() as u64 && reader.bytes(self.name.len())? == self.name;
        check(is_same, "a member is not where the directory says")?;
        let start = reader.position + extra_len;
        let end = start.saturating_add(self.stored_len);
        // Nothing else vouches for the start, and a start that is wrong would shift every value.
        let has_descriptor = self.flags & HAS_DESCRIPTOR != 0;
        let fits = match next.checked_sub(end) {
            Some(0) => !has_descriptor,
            Some(12..=MAX_DESCRIPTOR_LEN) if has_descriptor => {
                [0x0807_4b50, self.crc.into()].contains(&reader.at(end).number(4)?)
            }
            _ => false,
        };
        check(fits, "a member does not end where the next starts")?;
        Ok(start)
    }

    /// Where PyTorch would have put its bytes, if they then end exactly at `next`.
    fn start_by_pytorch(&self, next: u64, alignment: u64) -> Option<u64> {
        let long_fields_len = 16 * u64::from(self.len >= SATURATED) + 8 * u64::from(self.offset >= SATURATED);
        // The 64-bit fields and the padding each follow a tag of four bytes.
        let extra_len = if long_fields_len > 0 { 4 + long_fields_len + 4 } else { 4 };
        let header_end = self.offset.checked_add(LOCAL_HEADER_LEN + self.name.len() as u64 + extra_len)?;
        let start = header_end.checked_next_multiple_of(alignment)?;
        let descriptor_len = match (self.flags & HAS_DESCRIPTOR, long_fields_len) {
            (0, _) => 0,
            (_, 0) => 16,
            _ => 24,
        };
        (next.checked_sub(start)?.checked_sub(self.stored_len)? == descriptor_len).then_some(start)
    }

    fn into_member(self, start: u64) -> Result<Member> {
        let Self { name, flags, method, crc, len, stored_len, .. } = self;
        check(flags & ENCRYPTED == 0, "it is encrypted")?;
        let (coding, sizes_agree) = match method {
            0 => (Coding::Raw, len == stored_len),
            8 => (Coding::Deflated(Deflated { len, crc }, 0), len / MAX_EXPANSION <= stored_len),
            _ => {
                let cause =
                    format_args!("the zip file uses compression method {method}, which is not supported");
                return Err(Error::new(ErrorKind::WrongFormat, cause));
            }
        };
        check(sizes_agree, "a member's sizes disagree")?;
        let storage = StoredValues { range: start..start + stored_len, coding };
        Ok(Member { name: String::from_utf8_lossy(&name).into_owned(), storage, crc })
    }
}

impl Member {
    /// Its content, unchecked, to be read from the start.
    pub(super) fn open<'a>(&self, store: &'a Store<'a>) -> Box<dyn Read + 'a> {
        let range = &self.storage.range;
        let mut reader = Reader::new(store);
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
