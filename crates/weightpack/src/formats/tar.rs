//! Tar files, such as NeMo's `.nemo` and a model's folder made into one file. Nothing is extracted, and no link is
//! followed: each member that is a checkpoint is listed where it lies.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::listing::{Listing, MAX_TENSORS, MAX_TEXT, Purpose, StoredValues};
use super::naming::has_weight_extension;
use super::reader::Reader;
use super::safetensors::{Header, starts_with_header};
use super::sniff::{Container, read_magic};
use super::store::Store;
use super::view::Unloadable;
use super::zip::TAIL_LEN;
use super::{at_most, invalid};
use crate::error::bytes_are;
use crate::io::{is_contained, without_dots};
use crate::{Error, ErrorKind, Progress, Result};

pub(crate) const FORMAT: &str = "tar";
pub(super) const MAGIC_AT: Range<usize> = 257..262;
const BLOCK_LEN: u64 = 512;
/// For one member's header, with its long name and its extended attributes.
const MAX_HEADER: usize = 1 << 20;
const MAX_DEPTH: usize = 2;
/// A member of up to this size is read whole. In an archive, each read of its own would decode a chunk.
const SMALL_MEMBER: u64 = 16 << 10;
/// Both ends of a member of over this size are fetched ahead from a server, since its header is at one of them.
const LARGE_MEMBER: u64 = 4 << 20;

pub(super) fn recognise(start: &[u8]) -> bool {
    start.get(MAGIC_AT) == Some(b"ustar")
}

/// Lists the members' tensors, if any member holds weights.
pub(super) fn list(store: &Store<'_>, purpose: Purpose) -> Result<Option<Listing>> {
    list_within(store, 1, purpose)
}

/// A regular file.
struct Member {
    path: PathBuf,
    range: Range<u64>,
}

/// `depth` counts this tar file and those that it is in.
fn list_within(store: &Store<'_>, depth: usize, purpose: Purpose) -> Result<Option<Listing>> {
    let members = read_members(store)?;
    let large =
        members.iter().map(|member| &member.range).filter(|range| range.end - range.start > LARGE_MEMBER);
    store.expect_reads(
        large.flat_map(|range| [range.start..range.start + TAIL_LEN, range.end - TAIL_LEN..range.end]),
    );
    let reader = &mut Reader::new(store);
    let mut listing = Listing::new(FORMAT);
    let mut checkpoints = Vec::new();
    let mut others = BTreeMap::new();
    let mut unread = Vec::new();
    for member in &members {
        Progress::current().unwrap_or_default().advance(0)?;
        match list_member(store, reader, member, depth, purpose) {
            Ok(Some(inner)) => {
                checkpoints.extend((!inner.is_empty()).then_some(member));
                listing.absorb(inner, &member.path, member.range.start)?;
                continue;
            }
            Err(error) if error.kind() == ErrorKind::OverLimit || !error.is_about_content() => {
                return Err(error);
            }
            Err(error) if is_named_as_weights(member) => unread.push((member, error.cause().to_owned())),
            Ok(None) if is_named_as_weights(member) => {
                unread.push((member, "its format is not read here".into()))
            }
            _ => {}
        }
        others.insert(&*member.path, member.range.clone());
    }
    let mut data_files = HashSet::new();
    listing.locate_external_data(|file| {
        let (&path, range) = others.get_key_value(file)?;
        data_files.insert(path);
        Some(range.clone())
    });
    unread.retain(|(member, _)| !data_files.contains(&*member.path));

    match checkpoints[..] {
        [sole] => listing.drop_prefix(&sole.path),
        _ => listing.drop_members_metadata(),
    }
    // A load of the whole file must not leave out weights without a word.
    for (Member { path, range }, cause) in unread {
        let name = path.to_string_lossy();
        listing.warnings.push(format!("its member {name} is archived as plain bytes: {cause}"));
        let what = Unloadable::new("a file", "its tensors cannot be listed; take it out of the tar file");
        listing.add_unloadable_rest(&name, range.clone(), what)?;
    }
    Ok((!listing.is_empty()).then_some(listing))
}

/// A stem counts too, as in `model.safetensors.zst`.
fn is_named_as_weights(member: &Member) -> bool {
    let is_compressed =
        ["zst", "lz4", "gz"].iter().any(|wrapper| super::has_extension(&member.path, wrapper));
    has_weight_extension(&member.path)
        || (is_compressed && has_weight_extension(member.path.with_extension("")))
}

/// Gives `None` if the member is of no format that is listed.
fn list_member(
    store: &Store<'_>,
    reader: &mut Reader<'_>,
    Member { range, .. }: &Member,
    depth: usize,
    purpose: Purpose,
) -> Result<Option<Listing>> {
    let len = range.end - range.start;
    let start = read_magic(len, |len| Ok(reader.at(range.start).bytes(len as usize)?.to_vec()))?;
    let container = Container::recognising(&start);
    if container.is_none() && !starts_with_header(&start) {
        return Ok(None);
    }
    // Its weights may be differences from a base, which cannot be read here.
    let needs_base = store.index.as_ref().is_some_and(|index| index.base.is_some());
    let content = if len <= SMALL_MEMBER && depth == 1 && !needs_base {
        Store::plain(&store.name, reader.at(range.start).bytes(len as usize)?.to_vec())?
    } else {
        store.part(range.clone())?
    };
    match container {
        _ if starts_with_header(&start) => list_safetensors(&content).map(Some),
        Some(_) if recognise(&start) => {
            at_most(depth as u64 + 1, MAX_DEPTH, "tar files within each other")?;
            list_within(&content, depth + 1, purpose)
        }
        Some(container) => container.try_list(&content, purpose),
        None => Ok(None),
    }
}

fn list_safetensors(store: &Store<'_>) -> Result<Listing> {
    let header = Header::read(store)?;
    let mut listing = Listing::new(FORMAT);
    for tensor in header.tensors {
        listing.add_whole(tensor.name, tensor.dtype, tensor.shape, StoredValues::raw(tensor.range))?;
    }
    for (key, value) in header.metadata.unwrap_or_default() {
        listing.add_metadata(key, value)?;
    }
    Ok(listing)
}

fn read_members(store: &Store<'_>) -> Result<Vec<Member>> {
    let header_len = &Cell::new(0);
    let mut archive = tar::Archive::new(Headers { reader: Reader::new(store), header_len });
    let mut members = Vec::new();
    let mut names_len = 0;
    let mut end = 0;
    for (count, entry) in (1..).zip(archive.entries_with_seek().map_err(malformed)?) {
        let entry = entry.map_err(malformed)?;
        header_len.set(0);
        at_most(count, MAX_TENSORS, "tar members")?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        names_len += name.len() as u64;
        at_most(names_len, MAX_TEXT, "bytes of members' names")?;
        if !is_contained(&name) {
            return Err(invalid(FORMAT, format_args!("it names a path outside its folder: {name}")));
        }
        let kind = entry.header().entry_type();
        let is_sparse = kind.is_gnu_sparse();
        let start = entry.raw_file_position();
        end = start.saturating_add(if is_sparse { 0 } else { entry.size() });
        if end > store.len() {
            return Err(Error::truncated(format_args!("at least {}", bytes_are(end - store.len()))));
        }
        // A sparse file's bytes are not in one run. It counts as empty, and so as one that is not read.
        if kind.is_file() || kind.is_contiguous() || is_sparse {
            members.push(Member { path: without_dots(Path::new(&name)), range: start..end });
        }
    }
    // A file that is cut between two members would otherwise pass for a whole one.
    if store.len() < end.next_multiple_of(BLOCK_LEN) + BLOCK_LEN {
        return Err(Error::truncated("the end of the tar file is"));
    }
    Ok(members)
}

/// Tells a failure to get at the file's bytes from a fault in them.
fn malformed(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| invalid(FORMAT, error))
}

/// The file as the tar crate reads it, which would take a header of any length into memory.
struct Headers<'a> {
    reader: Reader<'a>,
    /// What has been read since the last member.
    header_len: &'a Cell<u64>,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.header_len.set(self.header_len.get() + len as u64);
        at_most(self.header_len.get(), MAX_HEADER, "bytes in a tar header").map_err(io::Error::other)?;
        Ok(len)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.reader.position.checked_add_signed(step),
            SeekFrom::End(_) => None,
        };
        Ok(self.reader.at(position.ok_or(io::ErrorKind::InvalidInput)?).position)
    }
}
