//! Finding each tensor's counterpart in a base model.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::OnceLock;

use crate::formats::Region;
use crate::{Address, Checkpoint, Dtype, Result, Tensor};

/// A name may gain or lose this many leading parts, as in `base_model.model.`.
const MAX_PREFIX_PARTS: usize = 4;

/// A name, and what is left as its leading parts are dropped.
fn endings(name: &str) -> impl Iterator<Item = &str> {
    let shorter = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    std::iter::once(name).chain(shorter.take(MAX_PREFIX_PARTS))
}

/// A checkpoint's tensors by the endings of their names. It is made when a name first lacks an exact match.
#[derive(Debug, Default)]
pub(crate) struct Endings(OnceLock<HashMap<Ending, usize>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Ending {
    text: String,
    dtype: Dtype,
    shape: Vec<u64>,
}

impl Checkpoint {
    /// Of the tensors of a region's type and shape whose names have this ending, the one with the shortest name.
    fn ending_alike(&self, ending: &str, region: &Region) -> Option<&Tensor> {
        let tensors = self.tensors();
        let by_ending = self.endings.0.get_or_init(|| {
            let mut by_ending = HashMap::new();
            for (number, tensor) in tensors.iter().enumerate() {
                for text in endings(tensor.name()) {
                    let key =
                        Ending { text: text.into(), dtype: tensor.dtype(), shape: tensor.shape().into() };
                    let found = by_ending.entry(key).or_insert(number);
                    *found = std::cmp::min_by_key(*found, number, |&at| {
                        (tensors[at].name().len(), tensors[at].name())
                    });
                }
            }
            by_ending
        });
        let key = Ending { text: ending.into(), dtype: region.dtype, shape: region.shape.clone() };
        by_ending.get(&key).map(|&number| &tensors[number])
    }
}

pub(crate) struct Matcher<'a> {
    /// The likeliest first.
    parts: Vec<&'a Checkpoint>,
    /// The names of the file's own tensors.
    own_names: HashSet<&'a str>,
}

impl<'a> Matcher<'a> {
    /// For the regions of the file at this place.
    pub(crate) fn new(base: &'a Checkpoint, file: &Path, regions: &'a [Region]) -> Result<Self> {
        let parts = if regions.is_empty() { Vec::new() } else { base.parts_for_writing(file)? };
        Ok(Self { parts, own_names: regions.iter().map(|region| region.name.as_str()).collect() })
    }

    /// The tensor of the same type and shape whose name has the longest ending in common. It may prove unrelated.
    pub(crate) fn find(&self, region: &Region) -> Option<&'a Tensor> {
        let mut namesakes = self.parts.iter().filter_map(|part| part.find(&region.name));
        if let Some(found) =
            namesakes.find(|found| found.dtype() == region.dtype && found.shape() == region.shape)
        {
            return Some(found);
        }
        let found = endings(&region.name)
            .find_map(|ending| self.parts.iter().find_map(|part| part.ending_alike(ending, region)))?;
        // An update is applied in place, where a new tensor cannot start from another that has its own successor.
        let is_in_memory = found.store.index.is_none() && found.store.in_memory(0..0).is_some();
        (!is_in_memory || !self.own_names.contains(found.name())).then_some(found)
    }
}

/// What an archive calls its base. That is no more of a path than tells models apart, and none of an address's query,
/// since archives travel.
pub(crate) fn display_name(base: &Path) -> String {
    let address = Address::new(base);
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
