//! Finding a base's bytes by their digest, when its checkpoint has no tensor of the name that an archive records.
//!
//! In a container such as a pickle, the names are ours and not the file's. An archive must outlive the rules by which
//! its writer named them: it may refer to a module's attribute, for one, which is not listed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use weightpack_rans::filter::digest;

use super::{BaseBytes, BaseRef};
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{Checkpoint, Isa, Result, formats};

#[derive(Default)]
pub(crate) struct Search {
    candidates: OnceLock<Result<Vec<Candidate>>>,
    /// The candidate that last served each recorded name, which is tried first.
    last_found: Mutex<HashMap<String, usize>>,
    /// The candidate that was found last of all. The next name is most likely served by one just after it.
    latest: AtomicUsize,
}

/// A run of values in one of the base's files.
struct Candidate {
    store: Arc<Store<'static>>,
    range: Range<u64>,
}

impl std::fmt::Debug for Search {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Search").finish_non_exhaustive()
    }
}

fn candidates(base: &Checkpoint) -> Result<Vec<Candidate>> {
    let mut candidates = Vec::new();
    for tensor in crate::checkpoint::first_of_each_file(base.tensors()) {
        let store = &tensor.store;
        if store.links().is_some() {
            continue;
        }
        match formats::regions(store) {
            Ok(layout) if !layout.is_safetensors => {
                let regions = layout.regions.into_iter();
                candidates
                    .extend(regions.map(|region| Candidate { store: store.clone(), range: region.range }));
            }
            Err(error) if !error.is_about_content() => return Err(error),
            _ => {}
        }
    }
    Ok(candidates)
}

pub(super) fn find<'b>(base: &'b Checkpoint, wanted: BaseRef<'_>) -> Result<Option<BaseBytes<'b>>> {
    let search = &base.search;
    let candidates = search.candidates.get_or_init(|| candidates(base)).as_ref().map_err(Clone::clone)?;
    let likely = lock(&search.last_found).get(wanted.tensor_name()).copied();
    let latest = search.latest.load(Relaxed);
    for number in likely.into_iter().chain(latest..candidates.len()).chain(0..latest) {
        let Candidate { store, range } = &candidates[number];
        let start = range.start.saturating_add(wanted.link.offset);
        let end = start.saturating_add(wanted.len() as u64);
        if end <= range.end && digest(Isa::best(), &store.read(start..end)?) == wanted.link.digest {
            lock(&search.last_found).insert(wanted.tensor_name().to_owned(), number);
            search.latest.store(number, Relaxed);
            return Ok(Some(BaseBytes { store, start, base: None }));
        }
    }
    Ok(None)
}
