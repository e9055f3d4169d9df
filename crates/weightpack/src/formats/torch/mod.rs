//! PyTorch's files: a pickle that describes the tensors, and the storages that they are views of.

pub(super) mod legacy;
mod names;
mod numpy;
mod tensor;
mod walk;

use std::collections::BTreeMap;

use self::tensor::Storages;
use self::walk::Walk;
use super::listing::{Listing, MAX_TENSORS, Purpose};
use super::pickle::Pickle;
use super::reader::Reader;
use super::store::Store;
use super::view::{Coding, Unloadable};
use super::zip::{self, Member, Zip};
use super::{at_most, invalid};
use crate::Result;

pub(super) const FORMAT: &str = "PyTorch";
/// A pickle of up to this size is read whole, and its checksum is verified. A larger one holds NumPy arrays, which
/// are passed over.
const MAX_CHECKED_PICKLE: usize = 32 << 20;

/// Lists the tensors of a zip file, if it is PyTorch's.
pub(super) fn list(store: &Store<'_>, members: &[Member]) -> Result<Option<Listing>> {
    let mut listing = Listing::new(FORMAT);
    Ok(add(&mut listing, store, members)?.then_some(listing))
}

/// Lists PyTorch's files that lie end to end, as a distributed checkpoint has one for each tensor in a `.distcp` file.
/// The tensors are packed by their types. They do not load, since their names and places are in another file.
pub(super) fn list_joined(store: &Store<'_>, mut part: Zip, purpose: Purpose) -> Result<Listing> {
    let mut listing = Listing::new(FORMAT);
    for count in 1.. {
        at_most(count, MAX_TENSORS, "zip files in one file")?;
        // The limit on a deflated pickle is for a whole file, and PyTorch deflates nothing here.
        let is_stored = part.members.iter().all(|member| member.storage.coding == Coding::Raw);
        if !(is_stored && add(&mut listing, store, &part.members)?) {
            return Err(invalid("zip", "other data comes before it"));
        }
        // The last two show what the file is, and each of the others would cost a request.
        if part.origin == 0 || (count == 2 && purpose == Purpose::Loading) {
            break;
        }
        part = zip::read(store, part.origin)?;
    }
    listing.keep_only_for_packing();
    let why = "they lie end to end with no names; read them with torch.distributed.checkpoint";
    listing.add_unloadable_rest("<files>", 0..store.len(), Unloadable::new("several PyTorch files", why))?;
    Ok(listing)
}

/// Adds the tensors of a zip file, and says whether it is PyTorch's. Its members are then all in one folder.
fn add(listing: &mut Listing, store: &Store<'_>, members: &[Member]) -> Result<bool> {
    let Some((folder, _)) = members.first().and_then(|first| first.name.split_once('/')) else {
        return Ok(false);
    };
    let mut by_name = BTreeMap::new();
    for member in members {
        if let Some(name) = member.name.strip_prefix(folder).and_then(|rest| rest.strip_prefix('/'))
            && by_name.insert(name, member).is_some()
        {
            return Err(invalid(FORMAT, format_args!("it has {} twice", member.name)));
        }
    }
    if !by_name.contains_key("data.pkl") {
        return Ok(false);
    }
    let is_little_endian = match by_name.get("byteorder") {
        Some(member) => member.read(store, 16)? == b"little",
        None => true,
    };
    // TorchScript keeps the tensors that tracing or freezing made constant in a second pickle.
    for (stem, prefix) in [("data", None), ("constants", Some("constants"))] {
        let Some(member) = by_name.get(&*format!("{stem}.pkl")) else { continue };
        let in_folder = |(name, member): (&&str, &&Member)| {
            let key = name.strip_prefix(stem)?.strip_prefix('/').filter(|key| !key.is_empty())?;
            Some((key.to_owned(), member.storage.clone()))
        };
        let storages = Storages { by_key: by_name.iter().filter_map(in_folder).collect(), is_little_endian };
        let (pickle, origin) = parse_member(store, member)?;
        Walk::new(&pickle, origin, &storages, listing).run(prefix)?;
    }
    Ok(true)
}

/// Parses a pickle, and says from where in the file its positions count. A deflated one has no such place.
fn parse_member(store: &Store<'_>, member: &Member) -> Result<(Pickle, Option<u64>)> {
    let range = &member.storage.range;
    let is_raw = member.storage.coding == Coding::Raw;
    if is_raw && member.storage.len() > MAX_CHECKED_PICKLE as u64 {
        let mut reader = Reader::new(store);
        let pickle = Pickle::parse(reader.at(range.start))?;
        if reader.position > range.end {
            return Err(invalid(FORMAT, "its pickle is longer than its member"));
        }
        return Ok((pickle, Some(0)));
    }
    let content = Store::plain(&store.name, member.read(store, MAX_CHECKED_PICKLE)?)?;
    Ok((Pickle::parse(&mut Reader::new(&content))?, is_raw.then_some(range.start)))
}
