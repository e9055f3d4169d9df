//! Files on web servers, on the Hub and in object stores.

mod bucket;
mod byte_ranges;
mod client;
pub(crate) mod commit;
mod download;
mod file;
pub(crate) mod grace;
mod http;
mod hub;
mod local_copy;
mod output;
mod prefix;
mod ranges;
mod reply;
mod retry;
mod scan;
mod web;

pub(crate) use hub::settings::cache as hub_cache_folder;

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::bucket::Bucket;
pub(crate) use self::bucket::{MAX_REQUESTS, Object, Staged, Upload};
use self::hub::{Hub, Repository};
pub(crate) use self::output::{ObjectOutput, send_file};
pub use self::prefix::{Listed, Prefix};
pub(crate) use self::scan::{expect_reads, opening, scanning};
use self::web::WebFolder;
#[cfg(fuzzing)]
pub use self::{byte_ranges::check_byte_ranges, commit::check_journal};
use super::names::is_contained;
use super::source::Opened;
use crate::address::Url;
use crate::{Error, ErrorKind, Result};

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn random_text() -> String {
    let random = || RandomState::new().hash_one(std::process::id());
    format!("{:016x}{:016x}", random(), random())
}

/// What an address is within. All the paths that come from one address share it, and its connections.
enum Root {
    Hub(Hub),
    Bucket(Arc<Bucket>),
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
            scheme if url.is_store() => {
                let (bucket, key) = url.rest.split_once('/').unwrap_or((&url.rest, ""));
                (Root::Bucket(Bucket::open(scheme, bucket)?), key.to_owned())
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
                let cause = format_args!(
                    "{scheme}:// cannot be read; hf://, s3://, gs://, az://, https:// and http:// can"
                );
                return Err(Error::new(ErrorKind::BadArgument, cause));
            }
        };
        Ok(Self { root: Arc::new(root), key: key.trim_matches('/').to_owned() })
    }

    pub(crate) fn is_on_hub(&self) -> bool {
        matches!(*self.root, Root::Hub(_))
    }

    /// Whether it is in a repository on the Hub, and not in one of its buckets.
    pub(crate) fn is_in_repository(&self) -> bool {
        matches!(&*self.root, Root::Hub(hub) if !hub.is_bucket())
    }

    pub(crate) fn is_on_web(&self) -> bool {
        matches!(*self.root, Root::Web(_))
    }

    pub(crate) fn is_root(&self) -> bool {
        self.key.is_empty()
    }

    /// `None` unless it is in a store.
    pub(crate) fn object(&self) -> Option<Result<Object>> {
        match &*self.root {
            Root::Bucket(bucket) => Some(bucket.object(&self.key)),
            Root::Hub(_) | Root::Web(_) => None,
        }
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
            Root::Bucket(bucket) => bucket.object(&self.key)?.open(),
            Root::Web(folder) => folder.open_file(&self.key),
        }
    }

    pub(crate) fn packed_in_cache(&self) -> Option<PathBuf> {
        match &*self.root {
            Root::Hub(hub) if is_contained(&self.key) => hub.packed_in_cache(&self.key),
            _ => None,
        }
    }

    pub(crate) fn exists(&self) -> Result<bool> {
        use std::io::ErrorKind::{NotFound, PermissionDenied};
        if let Root::Hub(hub) = &*self.root {
            return Ok(hub.files().contains_key(&self.key));
        }
        let found = match self.object() {
            Some(object) => object?.size().map(|size| size.is_some()),
            None => self.open().map(|_| true),
        };
        match found {
            // Object stores answer "forbidden" for an absent file, to those who may not list the others.
            Err(error) if matches!(error.kind(), ErrorKind::Io(NotFound | PermissionDenied)) => Ok(false),
            found => found,
        }
    }

    /// On a web server, which has no lists, the folders are the addresses that end with a slash.
    pub(crate) fn is_folder(&self) -> Result<bool> {
        if self.key.is_empty() {
            return Ok(true);
        }
        if let Some(object) = self.object().transpose()? {
            // An empty object may be a folder's marker.
            return match object.size() {
                Ok(Some(1..)) => Ok(false),
                Ok(Some(0)) => Ok(object.is_folder().unwrap_or(false)),
                Err(error) if !matches!(error.http_status(), Some(400 | 401 | 403)) => Err(error),
                // A refused `HEAD` has no body to say why, and a refused list has.
                _ => object.is_folder(),
            };
        }
        Ok(!self.is_on_web() && !self.exists()? && !self.files()?.is_empty())
    }

    /// The files in this folder and below, by relative path.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        let keys: Vec<String> = match &*self.root {
            Root::Hub(hub) => hub.files().keys().cloned().collect(),
            Root::Bucket(bucket) => {
                bucket.list(&self.key, true)?.into_iter().map(|object| object.location.into()).collect()
            }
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
