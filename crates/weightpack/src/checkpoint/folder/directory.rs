//! One level of a folder: which stored files stand for each original name.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use super::manifest::{self, Entry, MANIFEST, Manifest};
use super::names::{ModelName, PACKED_EXTENSIONS, has_weight_extension, is_index, original_name};
use crate::io::location::Location;
use crate::io::tree::{Children, Node};
use crate::{EXTENSION, Error, ErrorKind, Result};

pub(crate) struct Directory {
    pub(crate) location: Location,
    /// `None` if the folder cannot be listed.
    pub(crate) children: Option<Children>,
    pub(crate) manifest: Option<Manifest>,
}

/// The stored names that could stand for this original name, the most preferred first.
fn possible_forms(name: &OsStr) -> impl Iterator<Item = OsString> {
    let plain = (original_name(name) == name).then(|| name.to_owned());
    let extensions = if has_weight_extension(name) { &PACKED_EXTENSIONS[..] } else { &[EXTENSION] };
    plain
        .into_iter()
        .chain(extensions.iter().map(move |extension| [name, extension.as_ref()].join(OsStr::new("."))))
}

impl Directory {
    /// A manifest is dropped if each of its archives has been unpacked where it lay: that is a plain folder again.
    pub(super) fn new(
        location: Location,
        children: Option<Children>,
        mut manifest: Option<Manifest>,
    ) -> Self {
        if let (Some(children), Some(Manifest { entries, .. })) = (&children, &manifest) {
            let mut archives =
                entries.iter().filter(|(_, entry)| matches!(entry, Entry::Archive(_))).peekable();
            let is_unpacked = |stored: &OsStr| {
                !children.contains_key(stored) && children.contains_key(original_name(stored))
            };
            if archives.peek().is_some() && archives.all(|(stored, _)| is_unpacked(stored)) {
                manifest = None;
            }
        }
        Self { location, children, manifest }
    }

    /// The original names of its files. Weights and shard indexes that the manifest lists count even if they are
    /// missing, so that no other model is taken in their place. Any other file may have been removed on purpose.
    pub(crate) fn names(&self) -> BTreeSet<&OsStr> {
        let mut stored = Vec::new();
        for (name, node) in self.children.iter().flatten() {
            if *node != Node::Folder {
                stored.push(name);
            }
        }
        for (name, entry) in self.manifest.iter().flat_map(|manifest| &manifest.entries) {
            if is_required(name, entry) {
                stored.push(name);
            }
        }
        stored.into_iter().map(|name| original_name(name)).filter(|&name| name != MANIFEST).collect()
    }

    pub(crate) fn entry(&self, stored: &OsStr) -> Option<&Entry> {
        self.manifest.as_ref()?.entries.get(stored)
    }

    /// The stored files that stand for an original name, the most preferred first.
    pub(crate) fn forms(&self, name: &OsStr) -> Result<Vec<OsString>> {
        let mut forms = Vec::new();
        for stored in possible_forms(name) {
            let is_required = self.entry(&stored).is_some_and(|entry| is_required(&stored, entry));
            let is_present = match &self.children {
                Some(children) => children.get(&stored).is_some_and(|node| *node != Node::Folder),
                // Each question to a server costs a request, so it is asked only until one form is found.
                None if self.manifest.is_some() && is_required => true,
                None => {
                    forms.is_empty()
                        && !self.is_listed(name, &stored)
                        && self.location.join(&stored).exists()?
                }
            };
            if is_present {
                forms.push(stored);
            } else if is_required {
                return Err(manifest::missing(&self.location.name.join(stored)));
            }
        }
        Ok(forms)
    }

    /// Whether the manifest lists this original name in another form than `except`.
    fn is_listed(&self, name: &OsStr, except: &OsStr) -> bool {
        possible_forms(name).any(|stored| stored != except && self.entry(&stored).is_some())
    }

    /// Fails for a file that was added after packing and could load in place of those that were packed, as an older
    /// `model.safetensors.wpk` would beside newer shards.
    pub(crate) fn check_is_no_rival(&self, name: &OsStr) -> Result<()> {
        let Some(manifest) = self.manifest.as_ref().filter(|_| !self.is_listed(name, OsStr::new(""))) else {
            return Ok(());
        };
        let Some(model) = ModelName::of(name) else { return Ok(()) };
        let is_same_model = |stored: &&OsString| {
            ModelName::of(original_name(stored)).is_some_and(|listed| listed.stem == model.stem)
        };
        let Some(listed) = manifest.entries.keys().find(is_same_model) else { return Ok(()) };
        let cause = format_args!(
            "it is not in the folder's {MANIFEST}, and would load in place of {}; remove one of them",
            Path::new(listed).display()
        );
        let stored = self.forms(name)?.into_iter().next().unwrap_or_else(|| name.to_owned());
        Err(Error::new(ErrorKind::BadArgument, cause).in_file(self.location.name.join(stored)))
    }

    pub(super) fn no_such_file(&self, name: &OsStr) -> Error {
        Error::new(ErrorKind::Io(io::ErrorKind::NotFound), "No such file, plain or packed")
            .in_file(self.location.name.join(name))
    }
}

fn is_required(stored: &OsStr, entry: &Entry) -> bool {
    match entry {
        Entry::Archive(_) | Entry::Hct(_) => true,
        Entry::Copy(_) => is_index(stored) || original_name(stored) != stored,
        Entry::Link { .. } | Entry::Folder { .. } => false,
    }
}
