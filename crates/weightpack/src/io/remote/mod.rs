//! Files at `https://`, `s3://` and `hf://` addresses, read by range requests.

mod client;
mod hub;
mod object;

use std::path::Path;
use std::sync::Arc;

use client::Client;
use futures_util::TryStreamExt;
use object::Object;
use object_store::aws::AmazonS3Builder;
use object_store::path::Path as Key;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::io::place::is_contained;
use crate::{Error, ErrorKind, Result};

/// An address without its user, password and query.
pub(crate) fn public_name(address: &str) -> String {
    let Some((scheme @ ("http" | "https"), rest)) = address.split_once("://") else {
        return address.to_owned();
    };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let host_start = rest.split('/').next().and_then(|authority| authority.rfind('@')).map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host_start..])
}

fn bad_address(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("not a valid address: {cause}"))
}

/// How the files under a root are found.
enum Listing {
    Known(Vec<String>),
    ByPrefix,
    /// A web server has no list. Its folders are the addresses that end with a slash.
    None,
}

struct Root {
    client: Client,
    listing: Listing,
}

/// A file or folder under a bucket, a repository or a web folder.
#[derive(Clone)]
pub(crate) struct Location {
    root: Arc<Root>,
    /// The path from the root, with no slash at either end.
    key: String,
}

impl Location {
    pub(crate) fn new(address: &str) -> Result<Self> {
        let (root, key) = match address.split_once("://") {
            Some(("hf", rest)) => hub::open(rest)?,
            Some(("s3", rest)) => {
                let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
                let client = Client::for_s3(AmazonS3Builder::from_env().with_bucket_name(bucket))?;
                (Root { client, listing: Listing::ByPrefix }, key.to_owned())
            }
            _ => {
                let mut url = Url::parse(address).map_err(bad_address)?;
                let last = url.path_segments().and_then(Iterator::last).unwrap_or_default();
                let key = percent_decode_str(last).decode_utf8().map_err(bad_address)?.into_owned();
                url.path_segments_mut().map_err(|()| bad_address("it has no path"))?.pop();
                (Root { client: Client::for_web(url, None)?, listing: Listing::None }, key)
            }
        };
        Ok(Self { root: Arc::new(root), key: key.trim_matches('/').to_owned() })
    }

    pub(crate) fn join(&self, relative: &Path) -> Self {
        let parts = relative.iter().filter_map(|part| part.to_str());
        let parts: Vec<_> =
            [&*self.key].into_iter().chain(parts).filter(|part| !matches!(*part, "" | ".")).collect();
        Self { root: self.root.clone(), key: parts.join("/") }
    }

    pub(crate) fn parent(&self) -> Self {
        Self { root: self.root.clone(), key: self.key.rsplit_once('/').unwrap_or_default().0.to_owned() }
    }

    pub(crate) fn open(&self) -> Result<Object> {
        Object::open(self.root.clone(), Key::parse(&self.key).map_err(bad_address)?)
    }

    pub(crate) fn exists(&self) -> Result<bool> {
        if let Listing::Known(files) = &self.root.listing {
            return Ok(files.contains(&self.key));
        }
        use std::io::ErrorKind::{NotFound, PermissionDenied};
        match self.open() {
            // Object stores answer "forbidden" for an absent file, to those who may not list the others.
            Err(error) if matches!(error.kind(), ErrorKind::Io(NotFound | PermissionDenied)) => Ok(false),
            opened => opened.map(|_| true),
        }
    }

    pub(crate) fn is_folder(&self) -> Result<bool> {
        Ok(match self.root.listing {
            _ if self.key.is_empty() => true,
            Listing::None => false,
            _ => !self.exists()? && !self.files()?.is_empty(),
        })
    }

    /// The files in this folder and below, by relative path.
    pub(crate) fn files(&self) -> Result<Vec<String>> {
        let keys = match &self.root.listing {
            Listing::Known(files) => files.clone(),
            Listing::ByPrefix => {
                let found = self.root.client.store.list(Some(&Key::parse(&self.key).map_err(bad_address)?));
                let objects: Vec<_> = self.root.client.run(found.try_collect())?;
                objects.into_iter().map(|object| object.location.into()).collect()
            }
            Listing::None => {
                return Err(Error::new(
                    ErrorKind::BadArgument,
                    "a web folder cannot be listed; name a file in it",
                ));
            }
        };
        let prefix = if self.key.is_empty() { String::new() } else { format!("{}/", self.key) };
        let files: Vec<_> =
            keys.iter().filter_map(|key| key.strip_prefix(&prefix)).map(str::to_owned).collect();
        match files.iter().find(|file| !is_contained(file)) {
            Some(file) => Err(Error::new(
                ErrorKind::WrongFormat,
                format_args!("the server lists a file outside it: {file}"),
            )),
            None => Ok(files),
        }
    }
}
