//! Where a file or folder is: on this machine or, with the `remote` feature, at an address.

use std::path::{Path, PathBuf};

#[cfg(feature = "remote")]
use crate::error::InFile;
#[cfg(feature = "remote")]
use crate::io::remote::{Object, RemotePath};
use crate::io::source::Opened;
use crate::{Address, Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) struct Location {
    /// The path, or the address without its secrets.
    pub(crate) name: PathBuf,
    #[cfg(feature = "remote")]
    remote: Option<RemotePath>,
}

/// Returns early with the result for a remote location. Without the `remote` feature there are none.
macro_rules! if_remote {
    ($self:ident, $remote:ident => $result:expr) => {
        #[cfg(feature = "remote")]
        if let Some($remote) = &$self.remote {
            return $result;
        }
    };
}

impl Address {
    /// The path on this machine, for a file that may be yet to be made. A URL is refused.
    pub fn local(&self) -> Result<&Path> {
        self.new_path().ok_or_else(|| not_local(self))
    }

    /// Fails unless it is a path or, with the `remote` feature, in an object store.
    pub fn check_output(&self) -> Result<()> {
        if !self.is_remote() {
            return self.local().map(drop);
        }
        let cause = match self.is_in_store() {
            true if cfg!(feature = "remote") => return Ok(()),
            true => "URLs need weightpack's `remote` feature",
            false => "an output must be a local path, or an s3://, gs:// or az:// address",
        };
        Err(Error::new(ErrorKind::BadArgument, cause).in_file(self.name()))
    }
}

fn not_local(address: &Address) -> Error {
    let error = if address.is_remote() {
        Error::new(ErrorKind::BadArgument, "a local path is needed here, and not a URL")
    } else {
        let cause = "there is no such file or folder, and a URL must start with its scheme, such as https://";
        Error::new(ErrorKind::Io(std::io::ErrorKind::NotFound), cause)
    };
    error.in_file(address.name())
}

impl Location {
    /// For an address on the Hub, this fetches the list of files.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let address = Address::new(path);
        let name = address.name().to_owned();
        match address.url() {
            #[cfg(feature = "remote")]
            Some(url) => Ok(Self { remote: Some(RemotePath::new(url).in_file(&name)?), name }),
            #[cfg(not(feature = "remote"))]
            Some(_) => {
                Err(Error::new(ErrorKind::BadArgument, "URLs need weightpack's `remote` feature")
                    .in_file(name))
            }
            None if address.path().is_none() => Err(not_local(&address)),
            None => Ok(Self {
                name,
                #[cfg(feature = "remote")]
                remote: None,
            }),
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
            remote: self.remote.as_ref().map(RemotePath::parent),
        }
    }

    pub(crate) fn is_folder(&self) -> Result<bool> {
        if_remote!(self, remote => remote.is_folder().in_file(&self.name));
        Ok(self.name.is_dir())
    }

    /// Whether a file, or even a broken link, has this name.
    pub(crate) fn exists(&self) -> Result<bool> {
        if_remote!(self, remote => remote.exists().in_file(&self.name));
        Ok(self.name.symlink_metadata().is_ok())
    }

    pub(crate) fn is_local(&self) -> bool {
        if_remote!(self, _remote => false);
        true
    }

    /// Whether it is on a web server, whose folders cannot be listed.
    pub(crate) fn is_web(&self) -> bool {
        if_remote!(self, remote => remote.is_on_web());
        false
    }

    /// Whether it is in a repository on the Hub.
    pub(crate) fn is_repository(&self) -> bool {
        if_remote!(self, remote => remote.is_in_repository());
        false
    }

    /// Whether it is on the Hub, where each file is read as it was when all were listed.
    pub(crate) fn is_pinned(&self) -> bool {
        if_remote!(self, remote => remote.is_on_hub());
        false
    }

    /// The files in this remote folder and below, by relative path.
    pub(crate) fn remote_files(&self) -> Result<Vec<PathBuf>> {
        if_remote!(self, remote => remote.files().in_file(&self.name));
        Ok(Vec::new())
    }

    /// Whether it is a whole bucket or repository.
    #[cfg(feature = "remote")]
    pub(crate) fn is_root(&self) -> bool {
        self.remote.as_ref().is_some_and(RemotePath::is_root)
    }

    /// The object of this name, which need not exist. It fails unless the location is in a store.
    #[cfg(feature = "remote")]
    pub(crate) fn object(&self) -> Result<Object> {
        let object = self.remote.as_ref().and_then(RemotePath::object);
        let not_in_store = || Err(Error::new(ErrorKind::BadArgument, "it is not in an object store"));
        object.unwrap_or_else(not_in_store).in_file(&self.name)
    }

    /// For a file on the Hub, the archive that its cache holds in its place.
    pub(crate) fn packed_in_cache(&self) -> Option<PathBuf> {
        if_remote!(self, remote => remote.packed_in_cache());
        None
    }

    pub(crate) fn open(&self) -> Result<Opened> {
        if_remote!(self, remote => remote.open().in_file(&self.name));
        Opened::file(&self.name)
    }
}
