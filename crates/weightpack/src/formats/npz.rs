//! NumPy's `.npz`: a zip file of `.npy` files.

use std::io::Read;

use super::listing::Listing;
use super::store::Store;
use super::view::{Coding, Unloadable};
use super::zip::{HEAD_LEN, Member, unreadable};
use super::{Checksum, npy};
use crate::Result;

/// Members of these kinds hold weights. Any other that is no array, such as a note or a configuration, is not listed.
const CHECKPOINT_EXTENSIONS: [&str; 9] =
    ["bin", "ckpt", "gguf", "npz", "onnx", "pkl", "pt", "pth", "safetensors"];

/// Lists the arrays, if there are any.
pub(super) fn list(store: &Store<'_>, members: &[Member]) -> Result<Option<Listing>> {
    if !members.iter().any(|member| member.name.ends_with(".npy")) {
        return Ok(None);
    }
    // An array's type and shape are before its values, and not in the directory.
    let starts = members.iter().map(|member| member.storage.range.start);
    store.expect_reads(starts.map(|start| start..start + HEAD_LEN));
    let mut listing = Listing::new("NumPy .npz");
    for member in members {
        let name = member.name.strip_suffix(".npy").unwrap_or(&member.name);
        let extension = member.name.rsplit_once('.').unwrap_or_default().1.to_lowercase();
        if name != member.name || is_array(store, member)? {
            npy::add(&mut listing, name, member.open(store), &member.storage)
                .map_err(|error| error.in_tensor(name))?;
            // A deflated array is checked as it is inflated.
            if member.storage.coding == Coding::Raw {
                listing.checksums.push(Checksum::new(name, member.storage.range.clone(), member.crc));
            }
        } else if CHECKPOINT_EXTENSIONS.contains(&extension.as_str()) {
            let what = Unloadable::new("a file", "it is no NumPy array; take it out of the zip file");
            listing.add_unloadable(
                name.to_owned(),
                vec![member.storage.len()],
                member.storage.range.clone(),
                what,
            )?;
        }
    }
    Ok(Some(listing))
}

/// NumPy goes by a member's content, whatever its name.
fn is_array(store: &Store<'_>, member: &Member) -> Result<bool> {
    let mut start = Vec::new();
    member.open(store).take(npy::MAGIC.len() as u64).read_to_end(&mut start).map_err(unreadable)?;
    Ok(start == npy::MAGIC)
}
