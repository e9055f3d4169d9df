//! Files at `https://`, `s3://` and `hf://` addresses.

mod client;
mod download;
mod file;
mod http;
mod hub;
mod ranges;
mod reply;
mod retry;
mod s3;
mod web;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::hub::{Hub, Repository};
use self::s3::Bucket;
use self::web::WebFolder;
use super::names::is_contained;
use super::source::Opened;
use crate::address::Url;
use crate::{Error, ErrorKind, Result};

/// What an address is within. All the paths that come from one address share it, and its connections.
enum Root {
    Hub(Hub),
    Bucket(Bucket),
    Web(WebFolder),
}

/// A file or folder in a repository, a bucket or a web folder.
#[derive(Clone)]
pub(crate) struct RemotePath {
    root: Arc<Root>,
    /// The path from the root, with no slash at either end.
    key: String,
}

impl RemotePath {
    pub(crate) fn new(url: &Url) -> Result<Self> {
        let in_hub = |(repository, key)| Ok::<_, Error>((Root::Hub(Hub::open(repository)?), key));
        let (root, key) = match &*url.scheme {
            "hf" => in_hub(Repository::parse(&url.rest)?)?,
            "s3" => {
                let (bucket, key) = url.rest.split_once('/').unwrap_or((&url.rest, ""));
                (Root::Bucket(Bucket::open(bucket)?), key.to_owned())
            }
            "http" | "https" => {
                let url = format!("{}://{}", url.scheme, url.rest).parse().map_err(Error::bad_address)?;
                if let Some(found) = Repository::from_page(&url) {
                    in_hub(found)?
                } else {
                    let folder = WebFolder::open(url)?;
                    let key = folder.named_file().to_owned();
                    (Root::Web(folder), key)
                }
            }
            scheme => {
                let cause =
                    format_args!("{scheme}:// cannot be read; hf://, s3://, https:// and http:// can");
                return Err(Error::new(ErrorKind::BadArgument, cause));
            }
        };
        Ok(Self { root: Arc::new(root), key: key.trim_matches('/').to_owned() })
    }

    pub(crate) fn is_on_hub(&self) -> bool {
        matches!(*self.root, Root::Hub(_))
    }

    pub(crate) fn is_on_web(&self) -> bool {
        matches!(*self.root, Root::Web(_))
    }

    pub(crate) fn join(&self, relative: &Path) -> Self {
        let mut parts = vec![self.key.as_str()];
        parts.extend(relative.iter().filter_map(|part| part.to_str()));
        parts.retain(|part| !matches!(*part, "" | "."));
        Self { root: self.root.clone(), key: parts.join("/") }
    }

    pub(crate) fn parent(&self) -> Self {
        let (parent, _) = self.key.rsplit_once('/').unwrap_or_default();
        Self { root: self.root.clone(), key: parent.to_owned() }
    }

    pub(crate) fn open(&self) -> Result<Opened> {
        if !is_contained(&self.key) {
            return Err(Error::bad_address("its path leads outside its folder"));
        }
        match &*self.root {
            Root::Hub(hub) => hub.open_file(&self.key),
            Root::Bucket(bucket) => bucket.open_file(&self.key),
            Root::Web(folder) => folder.open_file(&self.key),
        }
    }

    pub(crate) fn exists(&self) -> Result<bool> {
        use std::io::ErrorKind::{NotFound, PermissionDenied};
        if let Root::Hub(hub) = &*self.root {
            return Ok(hub.files().contains_key(&self.key));
        }
        match self.open() {
            Ok(_) => Ok(true),
            // Object stores answer "forbidden" for an absent file, to those who may not list the others.
            Err(error) if matches!(error.kind(), ErrorKind::Io(NotFound | PermissionDenied)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// On a web server, which has no lists, the folders are the addresses that end with a slash.
    pub(crate) fn is_folder(&self) -> Result<bool> {
        if self.key.is_empty() {
            return Ok(true);
        }
        Ok(!self.is_on_web() && !self.exists()? && !self.files()?.is_empty())
    }

    /// The files in this folder and below, by relative path.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        let keys = match &*self.root {
            Root::Hub(hub) => hub.files().keys().cloned().collect(),
            Root::Bucket(bucket) => bucket.list(&self.key)?,
            Root::Web(_) => {
                let cause = "a web folder cannot be listed; name a file in it";
                return Err(Error::new(ErrorKind::BadArgument, cause));
            }
        };
        let prefix = if self.key.is_empty() { String::new() } else { format!("{}/", self.key) };
        let mut files = Vec::new();
        for file in keys.iter().filter_map(|key| key.strip_prefix(&prefix)) {
            if !is_contained(file) {
                let cause = format_args!("the server lists a file outside it: {file}");
                return Err(Error::new(ErrorKind::WrongFormat, cause));
            }
            files.push(file.into());
        }
        Ok(files)
    }
}
