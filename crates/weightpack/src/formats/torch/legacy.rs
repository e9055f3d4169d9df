//! PyTorch's form from before version 1.6. Five pickles hold a magic number, a version, facts about the system, the
//! object and the keys of its storages. Each storage then follows its count of values.

use std::collections::{BTreeMap, HashMap};

use super::FORMAT;
use super::tensor::{StorageRef, Storages};
use super::walk::Walk;
use crate::Result;
use crate::formats::invalid;
use crate::formats::listing::{Listing, StoredValues};
use crate::formats::pickle::Pickle;
use crate::formats::reader::Reader;
use crate::formats::store::Store;
use crate::formats::view::Unloadable;
use crate::formats::zip::HEAD_LEN;

const VERSION: u64 = 1001;
const COUNT_LEN: u64 = 8;

/// The start of the magic number's pickle. From protocol 4 on, the length of a frame comes first.
pub(in crate::formats) fn recognise(start: &[u8]) -> bool {
    matches!(
        start,
        [0x80, 2 | 3, 0x8a, 0x0a, 0x6c, 0xfc, 0x9c, 0x46, ..] | [0x80, 4 | 5, 0x95, 13, 0, 0, 0, 0, ..]
    )
}

pub(in crate::formats) fn list(store: &Store<'_>) -> Result<Listing> {
    let reader = &mut Reader::new(store);
    let _magic = Pickle::parse(reader)?;
    let version = Pickle::parse(reader)?;
    if version.count(version.root) != Some(VERSION) {
        return Err(invalid(FORMAT, "its version is unknown"));
    }
    let _system = Pickle::parse(reader)?;
    let object = Pickle::parse(reader)?;
    let keys = Pickle::parse(reader)?;
    // The values are little-endian whatever the system was.
    let storages = Storages { by_key: locate(store, reader, &object, &keys)?, is_little_endian: true };
    let mut listing = Listing::new(FORMAT);
    let end = storages.by_key.values().map(|storage| storage.range.end).max().unwrap_or(reader.position);
    if store.len() - end >= 8 && recognise(reader.at(end).bytes(8)?) {
        let what = Unloadable::new("a further PyTorch file", "it was saved after the first, and has no name");
        listing.add_unloadable_rest("<rest>", end..store.len(), what)?;
    }
    Walk::new(&object, Some(0), &storages, &mut listing).run(None)?;
    Ok(listing)
}

/// Finds the storages, from the reader's position on. Only the object's pickle says how wide their values are.
fn locate(
    store: &Store<'_>,
    reader: &mut Reader<'_>,
    object: &Pickle,
    keys: &Pickle,
) -> Result<BTreeMap<String, StoredValues>> {
    let mismatch = || invalid(FORMAT, "its storages do not match its pickle");
    let mut references: HashMap<_, _> = object
        .persistent_ids()
        .filter_map(|id| StorageRef::parse(object, id))
        .map(|reference| (reference.key, reference))
        .collect();
    let mut storages = BTreeMap::new();
    let mut counts = Vec::new();
    for &key in keys.list(keys.root).ok_or_else(mismatch)? {
        let reference = keys.text(key).and_then(|key| references.remove(key)).ok_or_else(mismatch)?;
        counts.push((reader.position, reference.count));
        reader.skip(COUNT_LEN)?;
        let start = reader.position;
        reader.skip(reference.byte_len().ok_or_else(mismatch)?)?;
        storages.insert(reference.key.to_owned(), StoredValues::raw(start..reader.position));
    }
    // On a server each count would cost a request, and lengths that add up to the file's are proof enough.
    if !(store.is_remote() && reader.position == store.len()) {
        store.expect_reads(counts.iter().map(|&(position, _)| position..position + HEAD_LEN));
        for (position, count) in counts {
            if reader.at(position).number(COUNT_LEN as usize)? != count {
                return Err(mismatch());
            }
        }
    }
    Ok(storages)
}
