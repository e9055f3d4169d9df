//! Taking back the blocks of an unfinished upload to Azure, which has no request to abort one.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Method;
use http::header::{CONTENT_LENGTH, IF_UNMODIFIED_SINCE};
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{HttpRequest, HttpService};
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use reqwest::Url;

use super::{Connection, MAX_REQUESTS, Object};
use crate::{Error, Result, workers};

/// No blob that anyone has committed is as old.
const BEFORE_AZURE: &str = "Sat, 01 Jan 2000 00:00:00 GMT";

/// What it takes to send a container the requests that `object_store` has no call for.
pub(super) struct Container {
    /// A web address, which can therefore take a path.
    pub(super) url: Url,
    pub(super) account: String,
    /// `None` if requests are anonymous.
    pub(super) credentials: Option<AzureCredentialProvider>,
}

impl Container {
    /// Deletes the blob if it has only uncommitted blocks. Those beside an earlier blob cannot go while that stays as it
    /// is, so each is replaced by one byte.
    pub(super) fn discard(&self, object: &Object, blocks: Vec<&PartId>) -> Result<()> {
        let request = http::Request::builder().method(Method::DELETE).uri(self.url_of(&object.key).as_str());
        let request = request.header(IF_UNMODIFIED_SINCE, BEFORE_AZURE).body(Vec::new().into());
        match self.send(object, request.map_err(Error::bad_address)?) {
            // One who may write need not be allowed to delete.
            Err(error) if matches!(error.http_status(), Some(403 | 412)) => {}
            deleted => return deleted,
        }
        workers::run(blocks.len().min(MAX_REQUESTS), blocks.into_iter(), |blocks| {
            for block in blocks {
                let mut url = self.url_of(&object.key);
                let id = BASE64_STANDARD.encode(&block.content_id);
                url.query_pairs_mut().append_pair("comp", "block").append_pair("blockid", &id);
                let request = http::Request::builder().method(Method::PUT).uri(url.as_str());
                let request = request.header(CONTENT_LENGTH, 1).body(vec![0].into());
                self.send(object, request.map_err(Error::bad_address)?)?;
            }
            Ok(())
        })
    }

    fn url_of(&self, key: &Key) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("a web address has a path").extend(key.parts());
        url
    }

    fn send(&self, Object { bucket, .. }: &Object, request: HttpRequest) -> Result<()> {
        let send = async |_: &Connection| {
            let mut request = request.clone();
            if let Some(credentials) = &self.credentials {
                let credential = credentials.get_credential().await?;
                AzureAuthorizer::new(&credential, &self.account).try_authorize(&mut request)?;
            }
            let failed = |error| object_store::Error::Generic { store: "Azure", source: Box::new(error) };
            bucket.transport.call(request).await.map(drop).map_err(failed)
        };
        bucket.client.retry(|| bucket.attempt(send))
    }
}
