//! Finding each tensor's counterpart in a base model.

use std::collections::HashMap;

use crate::formats::Region;
use crate::{Address, Checkpoint, Dtype, Tensor};

/// A name may gain or lose this many leading parts, as in `base_model.model.`.
const MAX_PREFIX_PARTS: usize = 4;

/// A name, and what is left as its leading parts are dropped.
fn endings(name: &str) -> impl Iterator<Item = &str> {
    let shorter = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    std::iter::once(name).chain(shorter.take(MAX_PREFIX_PARTS))
}

pub(crate) struct Matcher<'a> {
    /// Where several tensors end alike, the one with the shortest name.
    by_ending: HashMap<(&'a str, Dtype, &'a [u64]), &'a Tensor>,
}

impl<'a> Matcher<'a> {
    pub(crate) fn new(base: &'a Checkpoint) -> Self {
        let mut by_ending = HashMap::new();
        for tensor in base.tensors() {
            for ending in endings(tensor.name()) {
                let found = by_ending.entry((ending, tensor.dtype(), tensor.shape())).or_insert(tensor);
                *found = std::cmp::min_by_key(*found, tensor, |tensor| (tensor.name().len(), tensor.name()));
            }
        }
        Self { by_ending }
    }

    /// The tensor of the same type and shape whose name has the longest ending in common. It may prove unrelated.
    pub(crate) fn find(&self, region: &Region) -> Option<Tensor> {
        let found = endings(&region.name)
            .find_map(|ending| self.by_ending.get(&(ending, region.dtype, &region.shape)));
        found.map(|&tensor| tensor.clone())
    }
}

/// What an archive calls its base. That is no more of a path than tells models apart, and none of an address's query,
/// since archives travel.
pub(crate) fn display_name(base: &Checkpoint) -> String {
    let address = Address::new(base.name());
    let whole = address.to_string();
    let path = match address.scheme() {
        Some("hf") => return whole,
        // What follows the scheme's two slashes and the host.
        Some(_) => whole.splitn(4, '/').nth(3).unwrap_or_default(),
        None => &whole,
    };
    let parts: Vec<_> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | "." | "..")).collect();
    match parts.iter().find_map(|part| part.strip_prefix("models--")) {
        Some(cached) => format!("hf://{}", cached.replace("--", "/")),
        None => parts[parts.len().saturating_sub(2)..].join("/"),
    }
}
