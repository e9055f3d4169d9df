//! Buckets of S3, Google Cloud Storage and Azure. `object_store` signs and speaks to them; the retries are ours.

mod aws_credentials;
mod azure;
mod azure_blocks;
mod google;
mod object;
mod parts;
mod s3;
mod transport;
mod upload;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, RetryConfig};

pub(crate) use self::object::Object;
pub(super) use self::parts::SentParts;
use self::parts::Window;
use self::transport::{Transport, failure};
pub(crate) use self::upload::{Staged, Upload};
use super::client::Client;
use super::retry::{Attempt, Timeouts};
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Result};

/// How many small requests are made at once.
pub(crate) const MAX_REQUESTS: usize = 24;

/// All that we ask of a store.
trait Service: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Service for T {}

struct Connection {
    service: Arc<dyn Service>,
    /// The same, but its multipart uploads complete only if the object is absent. Only S3 has it.
    exclusive: Option<Arc<dyn Service>>,
    /// Only for Azure.
    container: Option<azure_blocks::Container>,
    /// Only for S3.
    region: Option<String>,
    /// Where credentials would come from, if none were found and so requests are anonymous.
    lacks_credentials: Option<&'static str>,
}

pub(super) struct Bucket {
    client: Arc<Client>,
    transport: Transport,
    /// Only for S3, whose connection is made again when the bucket proves to be in another region.
    s3: Option<s3::Settings>,
    connection: Mutex<Arc<Connection>>,
    window: Window,
    /// Set when an upload could not be aborted, so that a dead server is not waited for once for each file.
    has_failed_to_abort: AtomicBool,
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// The store would panic on an endpoint that is not a URL.
fn check_endpoint(endpoint: &str, setting: &str) -> Result<()> {
    match reqwest::Url::parse(endpoint) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && endpoint.parse::<http::Uri>().is_ok() => {
            Ok(())
        }
        _ => Err(Error::bad_address(format_args!("{setting} is not a web address"))),
    }
}

/// The store's own message would repeat the key, with any query that was left on it.
fn parse_key(key: &str) -> Result<Key> {
    Key::parse(key)
        .map_err(|_| Error::bad_address("its key has a control code, or a part that is empty, `.` or `..`"))
}

impl Bucket {
    /// `scheme` is one for which [`Url::is_store`](crate::address::Url::is_store) holds.
    pub(super) fn open(scheme: &str, name: &str) -> Result<Arc<Self>> {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-$".contains(c)) {
            return Err(Error::bad_address(format_args!(
                "write it as {scheme}://bucket/key, with the credentials in the environment"
            )));
        }
        let authorities = if scheme == "s3" { s3::extra_authorities()? } else { Vec::new() };
        let client = Client::trusting(Timeouts::default(), authorities)?;
        let transport = Transport::new(client.http.clone());
        let s3 = (scheme == "s3").then(|| s3::Settings::find(name, &client)).transpose()?;
        let connection = match &s3 {
            Some(settings) => settings.connect(&settings.region, &transport)?,
            None if scheme == "gs" => google::connect(name, &client, &transport)?,
            None => azure::connect(name, &client, &transport)?,
        };
        Ok(Arc::new(Self {
            client,
            transport,
            s3,
            connection: Mutex::new(Arc::new(connection)),
            window: Window::default(),
            has_failed_to_abort: AtomicBool::new(false),
        }))
    }

    pub(super) fn object(self: &Arc<Self>, key: &str) -> Result<Object> {
        Ok(Object::new(self.clone(), parse_key(key)?))
    }

    /// Makes one attempt at a request, in the bucket's own region.
    fn attempt<T>(&self, request: impl AsyncFn(&Connection) -> object_store::Result<T>) -> Attempt<T> {
        self.client.runtime()?;
        let send = |connection: &Connection| {
            self.client.wait_while(|| self.transport.bytes_sent(), request(connection))?.map_err(failure)
        };
        let mut connection = lock(&self.connection).clone();
        let mut result = send(&connection);
        if let (Err(_), Some(settings)) = (&result, &self.s3)
            && let Some(region) = self.transport.stated_region()
            && connection.region.as_ref() != Some(&region)
        {
            connection = Arc::new(settings.connect(&region, &self.transport)?);
            *lock(&self.connection) = connection.clone();
            result = send(&connection);
        }
        result.map_err(|mut failure| {
            if let (Some(401 | 403), Some(places)) =
                (failure.error.http_status(), connection.lacks_credentials)
            {
                failure.error = failure.error.and(format_args!("no credentials were found in {places}"));
            }
            failure
        })
    }

    /// The objects under a prefix, and with `is_recursive` those in its folders too. Folder markers are left out.
    pub(super) fn list(self: &Arc<Self>, prefix: &str, is_recursive: bool) -> Result<Vec<ObjectMeta>> {
        let folder = parse_key(prefix)?;
        let mut objects = Vec::new();
        let mut tokens = BTreeSet::new();
        let mut options =
            PaginatedListOptions { delimiter: (!is_recursive).then(|| "/".into()), ..Default::default() };
        loop {
            let page = self.list_page(&folder, &options)?;
            objects.extend(page.result.objects);
            // Azure ends a list with an empty token.
            let Some(token) = page.page_token.filter(|token| !token.is_empty()) else { break };
            if !tokens.insert(token.clone()) {
                return Err(Error::new(ErrorKind::WrongFormat, "the pages of the store's list never end"));
            }
            options.page_token = Some(token);
        }
        objects.retain(|object| object.location != folder);
        if is_recursive { self.without_markers(objects) } else { Ok(objects) }
    }

    fn list_page(
        &self,
        folder: &Key,
        options: &PaginatedListOptions,
    ) -> Result<object_store::list::PaginatedListResult> {
        let prefix = (!folder.as_ref().is_empty()).then(|| format!("{folder}/"));
        self.client.retry(|| {
            self.attempt(async |to| to.service.list_paginated(prefix.as_deref(), options.clone()).await)
        })
    }

    /// Whether any key starts with this one and a slash.
    fn has_keys_below(&self, folder: &Key) -> Result<bool> {
        let options = PaginatedListOptions { max_keys: Some(2), ..Default::default() };
        let objects = self.list_page(folder, &options)?.result.objects;
        Ok(objects.iter().any(|object| object.location != *folder))
    }

    /// Consoles and file systems mark a folder with an empty object named `folder/`, `folder` or `folder_$folder$`.
    fn without_markers(self: &Arc<Self>, objects: Vec<ObjectMeta>) -> Result<Vec<ObjectMeta>> {
        let mut folders = BTreeSet::new();
        for key in objects.iter().map(|object| object.location.as_ref()) {
            folders.extend(key.match_indices('/').map(|(slash, _)| key[..slash].to_owned()));
        }
        let (mut empty, files): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| object.size == 0);
        empty.retain(|ObjectMeta { location, .. }| {
            !folders.contains(location.as_ref()) && !location.as_ref().ends_with("_$folder$")
        });
        // The list has lost each key's last slash, so only asking tells an empty folder from an empty file.
        let files = Mutex::new(files);
        workers::run(empty.len().min(MAX_REQUESTS), empty.into_iter(), |objects| {
            for object in objects {
                if Object::new(self.clone(), object.location.clone()).size()?.is_some() {
                    lock(&files).push(object);
                }
            }
            Ok(())
        })?;
        Ok(lock(&files).drain(..).collect())
    }
}
