//! Repositories and buckets on the Hugging Face Hub.

mod cache;
mod listing;
mod login;
mod repository;
pub(super) mod settings;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use reqwest::Url;

use self::cache::Cache;
pub(super) use self::repository::Repository;
use self::repository::Snapshot;
use super::byte_ranges::ByteRanges;
use super::client::Client;
use super::file::RemoteFile;
use super::http::{self, Resolved, Server};
use super::reply::{Endpoint, Reply};
use super::retry::{Attempt, SingleFlight, Timeouts};
use crate::io::source::Opened;
use crate::workers::lock;
use crate::{Error, ErrorKind, Result};

/// A repository, pinned to one commit so that all its files are of the same moment. A bucket's files are pinned
/// to the hashes in its list.
pub(super) struct Hub {
    repository: Repository,
    snapshot: Snapshot,
    cache: Option<Cache>,
    /// `None` in offline mode.
    online: Option<Online>,
}

struct Online {
    server: Arc<Server>,
    endpoint: Url,
    /// A command opens a file several times, and should call the resolver once: the Hub has a quota for that.
    files: Mutex<HashMap<String, Arc<HubFile>>>,
}

fn not_cached() -> Error {
    let cause =
        "it is not in the Hub's cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids the network";
    Error::new(ErrorKind::Io(io::ErrorKind::NotFound), cause)
}

/// The Hub gives the same answers for a repository that does not exist and for one that is private.
fn with_advice(error: Error) -> Error {
    match error.http_status() {
        Some(401 | 403 | 404) => {
            error.and("check the name and revision, and set HF_TOKEN if the model is private or gated")
        }
        _ => error,
    }
}

impl Hub {
    pub(super) fn open(repository: Repository) -> Result<Self> {
        let cache = Cache::of(&repository).filter(|_| !repository.is_bucket());
        if settings::is_offline() {
            let snapshot = cache.as_ref().and_then(|cache| cache.snapshot(&repository.revision));
            return Ok(Self { repository, snapshot: snapshot.ok_or_else(not_cached)?, cache, online: None });
        }
        let endpoint = settings::endpoint()?;
        let client = Client::new(Timeouts::default())?;
        let server = Server::new(endpoint.clone(), login::token(&client, &endpoint)?, client)?;
        let snapshot = listing::fetch(&server, &endpoint, &repository).map_err(with_advice)?;
        let online = Online { server, endpoint, files: Mutex::default() };
        Ok(Self { repository, snapshot, cache, online: Some(online) })
    }

    pub(super) fn is_bucket(&self) -> bool {
        self.repository.is_bucket()
    }

    /// Each file's path and, if it is known, its size.
    pub(super) fn files(&self) -> &BTreeMap<String, Option<u64>> {
        &self.snapshot.files
    }

    pub(super) fn packed_in_cache(&self, path: &str) -> Option<std::path::PathBuf> {
        self.cache.as_ref()?.packed_file(&self.snapshot.commit, path)
    }

    pub(super) fn open_file(&self, path: &str) -> Result<Opened> {
        let Snapshot { commit, files, hashes } = &self.snapshot;
        let size = files.get(path).copied().flatten();
        if let Some(file) = self.cache.as_ref().and_then(|cache| cache.file(commit, path, size)) {
            return Opened::file(&file);
        }
        let online = self.online.as_ref().ok_or_else(not_cached)?;
        let new_file = || {
            let resolver = self.repository.resolver_url(&online.endpoint, commit, path);
            Arc::new(HubFile {
                server: online.server.clone(),
                resolver,
                hash: hashes.get(path).cloned(),
                resolved: SingleFlight::new(None),
            })
        };
        let file = lock(&online.files).entry(path.to_owned()).or_insert_with(new_file).clone();
        RemoteFile::request(file)?.open(!self.is_bucket())
    }
}

struct HubFile {
    server: Arc<Server>,
    resolver: Url,
    /// What its content must be, if it is in a bucket.
    hash: Option<String>,
    /// The signed URL that the resolver last gave.
    resolved: SingleFlight<Option<Arc<Url>>>,
}

impl HubFile {
    /// The URL of the file's bytes. The resolver is called if there is none yet, or only the one that has `lapsed`.
    fn resolve(&self, lapsed: Option<&Arc<Url>>) -> Result<Arc<Url>> {
        self.client().runtime()?;
        self.resolved.run(|resolved| {
            if let Some(url) = resolved
                && lapsed.is_none_or(|lapsed| !Arc::ptr_eq(url, lapsed))
            {
                return Ok(url.clone());
            }
            let Resolved { url, hash } =
                self.client().retry(|| self.server.resolve(&self.resolver)).map_err(with_advice)?;
            if self.hash.as_ref().zip(hash).is_some_and(|(listed, now)| *listed != now) {
                return Err(Error::changed());
            }
            Ok(resolved.insert(Arc::new(url)).clone())
        })
    }
}

impl Endpoint for HubFile {
    fn client(&self) -> &Client {
        &self.server.client
    }

    fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply> {
        /// The first new URL may be another thread's, and have lapsed in its turn.
        const MAX_RENEWALS: usize = 3;
        let mut url = self.resolve(None)?;
        let mut renewals = 0;
        loop {
            match self.server.get(&url, range.as_slice()) {
                Err(failure) if http::may_have_lapsed(&failure) && renewals < MAX_RENEWALS => {
                    url = self.resolve(Some(&url))?;
                    renewals += 1;
                }
                response => return Ok(http::reply(response?)?),
            }
        }
    }

    fn get_together(&self, ranges: &[Range<u64>]) -> Attempt<Option<ByteRanges>> {
        Ok(ByteRanges::of(self.server.get(&*self.resolve(None)?, ranges)?))
    }
}
