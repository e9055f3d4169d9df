//! Where a file or folder is: on this machine or, with the `remote` feature, at an address.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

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

    pub(crate) fn is_local(&self) -> bool {
        address_in(&self.name).is_none()
    }

    /// Whether it is on a web server, whose folders cannot be listed.
    pub(crate) fn is_web(&self) -> bool {
        address_in(&self.name).is_some_and(|address| address.starts_with("http"))
    }

    /// Whether it is in one commit of a hub's repository, where nothing changes.
    pub(crate) fn is_pinned(&self) -> bool {
        address_in(&self.name).is_some_and(|address| address.starts_with("hf:"))
    }

    /// The files in this remote folder and below, by relative path.
    pub(crate) fn remote_files(&self) -> Result<Vec<PathBuf>> {
        if_remote!(self, remote => remote.files().map(|files| files.into_iter().map(PathBuf::from).collect()));
        Ok(Vec::new())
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
