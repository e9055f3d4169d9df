//! Where a file or folder is: on this machine or, with the `remote` feature, at an address.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use walkdir::WalkDir;

use crate::error::InFile;
#[cfg(feature = "remote")]
use crate::io::remote::Location;
use crate::io::version::Version;
use crate::{EXTENSION, Error, ErrorKind, Result, Source};

#[derive(Clone)]
pub(crate) struct Place {
    /// The path, or the address without its secrets.
    pub(crate) name: PathBuf,
    #[cfg(feature = "remote")]
    remote: Option<Location>,
}

pub(crate) enum Node {
    Folder,
    /// A regular file, or a link to one.
    File,
    /// A link that leads nowhere, or round in a circle, and what it says.
    BrokenLink(PathBuf),
}

/// Returns early with the remote form of a method.
macro_rules! if_remote {
    ($self:ident, $remote:ident => $result:expr) => {
        #[cfg(feature = "remote")]
        if let Some($remote) = &$self.remote {
            return $result.in_file(&$self.name);
        }
    };
}

/// Whether a name from a shard index or a server stays within its folder.
pub(crate) fn is_contained(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// The usual name of a file's archive.
pub(crate) fn packed_name(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{EXTENSION}"));
    name.into()
}

fn address_in(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| {
        ["hf://", "s3://", "https://", "http://"].iter().any(|scheme| text.starts_with(scheme))
    })
}

impl Place {
    #[cfg(feature = "remote")]
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let Some(address) = address_in(path) else { return Ok(Self { name: path.to_owned(), remote: None }) };
        let name = PathBuf::from(crate::io::remote::public_name(address));
        Ok(Self { remote: Some(Location::new(address).in_file(&name)?), name })
    }

    #[cfg(not(feature = "remote"))]
    pub(crate) fn new(path: &Path) -> Result<Self> {
        match address_in(path) {
            Some(_) => {
                Err(Error::new(ErrorKind::BadArgument, "addresses need weightpack's `remote` feature"))
            }
            None => Ok(Self { name: path.to_owned() }),
        }
    }

    /// A file in this folder or below.
    pub(crate) fn join(&self, relative: impl AsRef<Path>) -> Self {
        Self {
            name: self.name.join(&relative),
            #[cfg(feature = "remote")]
            remote: self.remote.as_ref().map(|remote| remote.join(relative.as_ref())),
        }
    }

    /// The folder of this file.
    pub(crate) fn parent(&self) -> Self {
        Self {
            name: self.name.with_file_name(""),
            #[cfg(feature = "remote")]
            remote: self.remote.as_ref().map(Location::parent),
        }
    }

    pub(crate) fn is_folder(&self) -> Result<bool> {
        if_remote!(self, remote => remote.is_folder());
        Ok(self.name.is_dir())
    }

    /// Whether a file, or even a broken link, has this name.
    pub(crate) fn exists(&self) -> Result<bool> {
        if_remote!(self, remote => remote.exists());
        Ok(self.name.symlink_metadata().is_ok())
    }

    /// The names directly in this folder. Where they cannot be listed, the `likely` ones are tried.
    pub(crate) fn names(&self, likely: &[&str]) -> Result<Vec<String>> {
        if_remote!(self, remote => remote.names(likely));
        let _ = likely;
        let name =
            |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(&self.name).and_then(|entries| entries.map(name).collect()).in_file(&self.name)
    }

    /// All that is in this folder and below, by relative path, with links followed.
    pub(crate) fn walk(&self) -> Result<Vec<(PathBuf, Node)>> {
        if_remote!(self, remote => remote.files().map(|files| files.into_iter().map(|file| (file.into(), Node::File)).collect()));
        let root = &self.name;
        let relative =
            |path: &Path| path.strip_prefix(root).expect("the walk stays under its root").to_owned();
        let node = |entry: walkdir::Result<walkdir::DirEntry>| match entry {
            Ok(entry) if entry.file_type().is_dir() => Ok((relative(entry.path()), Node::Folder)),
            Ok(entry) => Ok((relative(entry.path()), Node::File)),
            Err(error) => {
                let path = error.path().unwrap_or(root).to_owned();
                let is_broken = error.loop_ancestor().is_some() || !path.exists();
                match fs::read_link(&path) {
                    Ok(target) if is_broken => Ok((relative(&path), Node::BrokenLink(target))),
                    _ => {
                        Err(error.into_io_error().unwrap_or_else(|| std::io::Error::other("a loop of links")))
                            .in_file(path)
                    }
                }
            }
        };
        WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter().map(node).collect()
    }

    /// Opens a regular file. Anything else could block, and cannot be read by position.
    pub(crate) fn open(&self) -> Result<(Box<dyn Source>, Version)> {
        if_remote!(self, remote => remote.open().map(|object| object.into_source()));
        let path = &self.name;
        let metadata = fs::metadata(path).map_err(|error| match fs::read_link(path) {
            Ok(target) => Error::from(error).and(format_args!("it is a link to {}", target.display())),
            Err(_) => error.into(),
        });
        if !metadata.in_file(path)?.is_file() {
            return Err(Error::new(ErrorKind::BadArgument, "it is not a regular file").in_file(path));
        }
        let file = Arc::new(File::open(path).in_file(path)?);
        let version = Version::of(&file).in_file(path)?;
        Ok((Box::new(file), version))
    }
}
