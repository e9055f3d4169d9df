//! PyTorch's files: a pickle that describes the tensors, and the storages that they are views of.

pub(super) mod legacy;
mod names;
mod numpy;
mod tensor;
mod walk;

use std::collections::BTreeMap;

use self::tensor::Storages;
use self::walk::Walk;
use super::invalid;
use super::listing::Listing;
use super::pickle::Pickle;
use super::reader::Reader;
use super::store::Store;
use super::view::Coding;
use super::zip::Member;
use crate::Result;

const FORMAT: &str = "PyTorch";
/// A pickle of up to this size is read whole, and its checksum is verified. A larger one holds NumPy arrays, which
/// are passed over.
const MAX_CHECKED_PICKLE: usize = 32 << 20;

/// Lists the tensors of a zip file, if it is PyTorch's. Its members are then all in one folder.
pub(super) fn list(store: &Store<'_>, members: &[Member]) -> Result<Option<Listing>> {
    let Some((folder, _)) = members.first().and_then(|first| first.name.split_once('/')) else {
        return Ok(None);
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
        return Ok(None);
    }
    let is_little_endian = match by_name.get("byteorder") {
        Some(member) => member.read(store, 16)? == b"little",
        None => true,
    };
    let mut listing = Listing::new(FORMAT);
    // TorchScript keeps the tensors that tracing or freezing made constant in a second pickle.
    for (stem, prefix) in [("data", None), ("constants", Some("constants"))] {
        let Some(member) = by_name.get(&*format!("{stem}.pkl")) else { continue };
        let in_folder = |(name, member): (&&str, &&Member)| {
            let key = name.strip_prefix(stem)?.strip_prefix('/').filter(|key| !key.is_empty())?;
            Some((key.to_owned(), member.storage.clone()))
        };
        let storages = Storages { by_key: by_name.iter().filter_map(in_folder).collect(), is_little_endian };
        let (pickle, origin) = parse_member(store, member)?;
        Walk::new(&pickle, origin, &storages, &mut listing).run(prefix)?;
    }
    Ok(Some(listing))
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
