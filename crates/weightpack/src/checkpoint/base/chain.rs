//! Chains: finding a base's files by the relative paths that an archive recorded, and theirs in turn.
//!
//! Only an archive that was opened by a local path has a place to count from, and only local files are opened.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Component, Path, PathBuf};
use std::ptr;

use crate::archive::Links;
use crate::checkpoint::folder::inner_file;
use crate::checkpoint::folder::names::is_archive_name;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::packed_name;
use crate::io::tree::{resolve, resolve_parent};
use crate::{Checkpoint, Error, ErrorKind, Result};

/// The most differences that may lie on top of one another.
pub(crate) const MAX_LINKS: usize = 256;

/// What a store keeps once its recorded files have been looked for: one checkpoint for each.
struct Recorded(Result<Vec<Checkpoint>>);

/// The files that an archive of differences needs, as far as they are found from its own place.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chain {
    /// Its base's files, then those of their bases, and so on.
    pub files: Vec<PathBuf>,
    /// Why the chain goes no further, if it does not end in a whole model.
    pub error: Option<Error>,
    /// The most differences on one way down it, with the archive itself.
    pub(crate) links: usize,
}

impl Chain {
    pub(crate) fn of(store: &Store<'_>) -> Self {
        let mut chain = Self::default();
        let mut seen = HashSet::new();
        let mut waiting = VecDeque::from([(store, 1)]);
        while let Some((store, links)) = waiting.pop_front() {
            if store.links().is_none() {
                continue;
            }
            chain.links = links;
            match recorded(store) {
                Ok(parts) => {
                    for file in parts.iter().flat_map(Checkpoint::stores) {
                        if seen.insert(ptr::from_ref(file)) {
                            chain.files.push(file.name.clone());
                            waiting.push_back((file, links + 1));
                        }
                    }
                }
                Err(error) => chain.error = chain.error.or(Some(error)),
            }
        }
        chain
    }
}

pub(super) fn too_long() -> Error {
    let cause =
        format_args!("its chain is over the limit of {MAX_LINKS} differences; start anew from a whole model");
    Error::new(ErrorKind::OverLimit, cause)
}

/// The files that an archive of differences recorded, of which there is at least one. The first call opens the whole
/// chain. A link that is missing further on is an error only for the archive that names it.
pub(super) fn recorded<'a>(store: &'a Store<'_>) -> Result<&'a [Checkpoint]> {
    let kept = store.recorded_base.get_or_init(|| Box::new(Opener::default().follow(store)));
    let Recorded(parts) = kept.downcast_ref().expect("nothing else is kept there");
    parts.as_deref().map_err(Clone::clone)
}

#[derive(Default)]
struct Opener {
    /// The archives whose bases are being opened, with their links resolved.
    trail: Vec<PathBuf>,
    opened: HashMap<PathBuf, Checkpoint>,
}

impl Opener {
    fn follow(&mut self, store: &Store<'_>) -> Recorded {
        let links = store.links().expect("only a difference has a base");
        let Some(place) = store.place.as_deref().filter(|_| !links.paths.is_empty()) else {
            return Recorded(Err(links.missing().in_file(&store.name)));
        };
        self.trail.push(resolve(place));
        let parts: Result<_> = links.paths.iter().map(|path| self.open(links, place, path)).collect();
        self.trail.pop();
        Recorded(parts.map_err(|error| error.in_file(&store.name)))
    }

    fn open(&mut self, links: &Links, archive: &Path, recorded: &str) -> Result<Checkpoint> {
        let places = places_of(archive, recorded);
        // An archive may have the name that its base would get by being packed.
        let is_base = |(number, path): &(usize, &PathBuf)| {
            path.is_file() && (*number == 0 || Some(&resolve(path)) != self.trail.last())
        };
        let Some((_, path)) = places.iter().enumerate().find(is_base) else {
            let cause = format!("and no base was given, and {} is missing", places[0].display());
            return Err(links.wrong_base(cause));
        };
        let resolved = resolve(path);
        if let Some(first) = self.trail.iter().position(|earlier| *earlier == resolved) {
            let circle = self.trail[first..].iter().chain([&resolved]).map(|file| file.display().to_string());
            let circle = circle.collect::<Vec<_>>().join(" needs ");
            return Err(links.wrong_base(format_args!("and its chain is a loop: {circle}")));
        }
        if let Some(known) = self.opened.get(&resolved) {
            return Ok(known.clone());
        }
        if self.trail.len() > MAX_LINKS {
            return Err(too_long());
        }
        let part = open_link(path, path)?;
        for store in part.stores().filter(|store| store.links().is_some()) {
            store.recorded_base.get_or_init(|| Box::new(self.follow(store)));
        }
        self.opened.insert(resolved, part.clone());
        Ok(part)
    }
}

/// Opens one local file of a base, which finds its own base as if it lay at `place`.
pub(crate) fn open_link(file: &Path, place: &Path) -> Result<Checkpoint> {
    // A base that was packed already becomes an archive within an archive when its folder is packed.
    let mut store = inner_file(Store::open(&Location::new(file)?)?)?;
    store.place = Some(resolve_parent(place));
    Checkpoint::from_store(store)
}

/// The names that a file may have come to have: its own, and that of its packed or restored form.
pub(crate) fn spellings(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let restored = is_archive_name(path).then(|| path.with_extension(""));
    [path.to_owned(), packed_name(path)].into_iter().chain(restored)
}

/// Where to look for a file that an archive recorded, in order. All are absolute, so none can be taken for an address.
///
/// The archive may be a link to its real place, as `latest` is. Or its real place may say nothing, as in a hub's cache.
pub(crate) fn places_of(archive: &Path, recorded: &str) -> Vec<PathBuf> {
    let mut places = Vec::new();
    for origin in [resolve(archive), archive.to_owned()] {
        places.extend(spellings(&resolve_parent(&origin.with_file_name(recorded))));
    }
    places
}

/// What an archive at one place records of a file at another. Both are absolute, with their folders resolved.
pub(crate) fn relative_path(archive: &Path, file: &Path) -> Option<String> {
    let from: Vec<_> = archive.parent()?.components().collect();
    let to: Vec<_> = file.components().collect();
    let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
    let mut parts = vec![".."; from.len() - shared];
    for part in &to[shared..] {
        // There is no way from one drive to another.
        let Component::Normal(name) = part else { return None };
        parts.push(name.to_str()?);
    }
    Some(parts.join("/"))
}
