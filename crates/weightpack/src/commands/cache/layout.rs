//! Finding the repositories of a cache, their weight files, and the links to those.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use walkdir::WalkDir;

use super::shared::Payload;
use crate::checkpoint::folder::names::{ModelName, has_extension, is_archive_name, original_name};
use crate::checkpoint::folder::split;
use crate::commands::swap::{Direction, FileId, Link, Links, is_there};
use crate::commands::warning;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{Format, sniff};
use crate::io::HUB_CACHE_MARKS;
use crate::io::location::Location;
use crate::io::tree::{is_work_name, resolve};
use crate::{Error, ErrorKind, Result};

const MODEL_PREFIX: &str = "models--";
const TORCH_EXTENSIONS: [&str; 4] = ["bin", "ckpt", "pt", "pth"];

pub(super) struct Layout {
    pub(super) root: PathBuf,
    /// The models to work on, by id.
    pub(super) chosen: Vec<Repository>,
    /// Those in the snapshots of all repositories.
    pub(super) links: Links,
}

pub(super) struct Repository {
    pub(super) id: String,
    /// The name of its folder in the cache.
    pub(super) name: String,
    /// These have their links resolved.
    pub(super) blobs: PathBuf,
    pub(super) snapshots: PathBuf,
    pub(super) marks: PathBuf,
    /// The files in its snapshots that are not links, as all are where the system has no links.
    unlinked: Vec<PathBuf>,
}

/// A file of one repository: an entry of its `blobs`, or an unlinked file of a snapshot.
pub(super) struct Blob {
    /// A position in [`Layout::chosen`].
    pub(super) repository: usize,
    pub(super) path: PathBuf,
    /// What it leads to, if it is a link into the store that all repositories share.
    pub(super) payload: Option<Payload>,
    pub(super) links: Vec<Link>,
}

/// Fails for a path in a cached repository. Only the client's locks make it safe to change one.
pub(in crate::commands) fn refuse_part_of_cache(path: &Path) -> Result<()> {
    let is_repository = |folder: &Path| {
        let name = split(folder).1.to_string_lossy();
        let is_named_so = [MODEL_PREFIX, "datasets--", "spaces--"].iter().any(|kind| name.starts_with(kind));
        is_named_so && folder.join("snapshots").is_dir()
    };
    if path.ancestors().any(is_repository) {
        let cause = "it is part of a Hugging Face cache, which `weightpack cache` converts in place";
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(path));
    }
    Ok(())
}

/// The paths in a folder, in order. One that is absent holds none.
pub(super) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        listed => listed.in_file(folder)?,
    };
    let mut paths: Vec<_> =
        listed.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>().in_file(folder)?;
    paths.sort();
    Ok(paths)
}

impl Layout {
    pub(super) fn read(root: &Path, only: &[String]) -> Result<Self> {
        let mut layout = Self { root: root.to_owned(), chosen: Vec::new(), links: Links::default() };
        let mut has_repository = false;
        for folder in entries(root)?.into_iter().filter(|folder| folder.join("snapshots").is_dir()) {
            has_repository = true;
            let mut repository = Repository::new(&folder);
            let is_chosen = repository.name.starts_with(MODEL_PREFIX)
                && (only.is_empty() || only.contains(&repository.id));
            for entry in WalkDir::new(&repository.snapshots)
                .into_iter()
                .filter_entry(|entry| !is_work_name(entry.file_name()))
            {
                match entry {
                    Ok(entry) if entry.file_type().is_file() => repository.unlinked.push(entry.into_path()),
                    Ok(entry) => Link::at(entry.path()).into_iter().for_each(|link| layout.links.add(link)),
                    // A link that is not seen would be left leading nowhere.
                    Err(error)
                        if is_chosen
                            && error.io_error().map(io::Error::kind) != Some(io::ErrorKind::NotFound) =>
                    {
                        return Err(io::Error::from(error)).in_file(&folder);
                    }
                    Err(_) => {}
                }
            }
            if is_chosen {
                layout.chosen.push(repository);
            }
        }
        let refuse = |cause: String| Err(Error::new(ErrorKind::BadArgument, cause).in_file(root));
        if !has_repository
            && !root.join("CACHEDIR.TAG").exists()
            && !root.join(".locks").exists()
            && !entries(root)?.is_empty()
        {
            return refuse(
                "it is not a Hugging Face cache, which has folders such as models--OWNER--NAME".into(),
            );
        }
        match only.iter().find(|&id| !layout.chosen.iter().any(|repository| repository.id == *id)) {
            Some(id) => refuse(format!("it holds no model {id}")),
            None => Ok(layout),
        }
    }

    /// The blobs that are to change their form, with those that are one file together.
    ///
    /// A library that misses a file turns to another: from safetensors to a pickle, and from a variant to the main
    /// weights. So what it would turn to is packed first and restored last, and a job that stops half-way leaves it
    /// its first choice or none.
    pub(super) fn blobs(&self, direction: Direction, warnings: &mut Vec<String>) -> Result<Vec<Vec<Blob>>> {
        let mut files = BTreeMap::<FileId, Vec<Blob>>::new();
        for (number, repository) in self.chosen.iter().enumerate() {
            for path in entries(&repository.blobs)?.into_iter().chain(repository.unlinked.iter().cloned()) {
                let links = self.links.leading_to(&path);
                let blob =
                    Blob { repository: number, payload: Payload::behind(&path, &self.root), path, links };
                if !blob.path.is_file() || !blob.is_to_convert(repository, direction) {
                    continue;
                }
                if let Some(obstacle) = blob.obstacle(repository, direction) {
                    warnings.push(obstacle);
                } else if let Ok(id) = FileId::of(&blob.path) {
                    files.entry(id).or_default().push(blob);
                }
            }
        }
        let mut files = Vec::from_iter(files.into_values());
        files.sort_by_cached_key(|blobs| (preference(blobs), blobs[0].path.clone()));
        if direction == Direction::Unpack {
            files.reverse();
        }
        Ok(files)
    }
}

/// A library that is asked for a file of a greater one turns to those of a lesser.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Preference {
    is_variant: bool,
    is_safetensors: bool,
}

/// That of a file, by the names that these blobs give it.
pub(super) fn preference(blobs: &[Blob]) -> Preference {
    let of_name = |name: &OsStr| Preference {
        is_variant: ModelName::of(name).is_some_and(|model| model.stem != model.family()),
        is_safetensors: has_extension(name, "safetensors"),
    };
    blobs.iter().flat_map(Blob::names).map(original_name).map(of_name).max().unwrap_or_default()
}

impl Repository {
    fn new(folder: &Path) -> Self {
        let name = split(folder).1.to_string_lossy().into_owned();
        Self {
            id: name.strip_prefix(MODEL_PREFIX).unwrap_or(&name).replace("--", "/"),
            name,
            blobs: resolve(&folder.join("blobs")),
            snapshots: resolve(&folder.join("snapshots")),
            marks: folder.join(HUB_CACHE_MARKS),
            unlinked: Vec::new(),
        }
    }

    /// The path of the mark for an unlinked file of a snapshot, plain or packed.
    pub(super) fn mark(&self, file: &Path) -> Option<PathBuf> {
        let mark = self.marks.join(file.strip_prefix(&self.snapshots).ok()?);
        Some(if is_archive_name(file) { mark.with_extension("") } else { mark })
    }

    /// The folders in which a job may have worked.
    pub(super) fn work_places(&self) -> impl Iterator<Item = &Path> {
        let mut places = Vec::from_iter(self.unlinked.iter().filter_map(|file| file.parent()));
        places.sort();
        places.dedup();
        places.into_iter().chain([&*self.blobs])
    }
}

impl Blob {
    /// Its own name, and those of its links.
    fn names(&self) -> impl Iterator<Item = &OsStr> {
        [&self.path].into_iter().chain(self.links.iter().map(|link| &link.path)).map(|path| split(path).1)
    }

    fn is_to_convert(&self, repository: &Repository, direction: Direction) -> bool {
        let is_marked = repository.mark(&self.path).is_none_or(|mark| mark.exists());
        match direction {
            Direction::Unpack => is_archive_name(&self.path) && is_marked,
            Direction::Pack if is_archive_name(&self.path) => false,
            Direction::Pack if direction.renamed(&self.path).exists() => is_marked,
            // Native code opens other formats, such as GGUF and ONNX, and could not be shown a packed file.
            Direction::Pack => {
                let is_named = |extension| self.names().any(|name| has_extension(name, extension));
                is_named("safetensors") || (TORCH_EXTENSIONS.into_iter().any(is_named) && self.may_be_torch())
            }
        }
    }

    /// A file that cannot be read counts, so that packing it fails with the cause.
    fn may_be_torch(&self) -> bool {
        match Location::new(&self.path).and_then(|file| Store::open_plain(&file)) {
            Ok(file) => matches!(sniff(&file), Ok(Format::Container(_))),
            Err(_) => true,
        }
    }

    /// A warning, if it must stay as it is.
    fn obstacle(&self, repository: &Repository, direction: Direction) -> Option<String> {
        if self.path.is_symlink() && self.payload.is_none() {
            return Some(warning(&self.path, "it is a link out of the cache, and is left as it is"));
        }
        for link in &self.links {
            let new = direction.renamed(&link.path);
            let is_taken =
                is_there(&new) && fs::read_link(&new).ok() != Some(direction.renamed(&link.target));
            if is_taken || (direction == Direction::Unpack && !is_archive_name(&link.path)) {
                let cause =
                    format_args!("it is left as it is, since its new name in {} is taken", repository.id);
                return Some(warning(&link.path, cause));
            }
        }
        None
    }
}
