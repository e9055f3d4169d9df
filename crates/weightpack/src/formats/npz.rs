//! NumPy's `.npz`: a zip file of `.npy` files.

use super::listing::Listing;
use super::npy;
use super::zip::Member;
use crate::Result;
use crate::formats::store::Store;

/// Lists the arrays, if there are any.
pub(super) fn list(store: &Store<'_>, members: &[Member]) -> Result<Option<Listing>> {
    let mut listing = None;
    for member in members {
        if let Some(name) = member.name.strip_suffix(".npy") {
            let listing = listing.get_or_insert_with(|| Listing::new("NumPy .npz"));
            npy::add(listing, name, member.open(store), &member.storage)
                .map_err(|error| error.in_tensor(name))?;
        }
    }
    Ok(listing)
}
