//! Buckets of S3. `object_store` finds the credentials, signs and lists; the retries are ours.

use std::error::Error as StdError;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path as Key;
use object_store::{ClientOptions, GetOptions, ObjectStore, RetryConfig};

use super::client::Client;
use super::file::RemoteFile;
use super::reply::{Body, Endpoint, Reply, Version};
use super::retry::{Attempt, Failure, Timeouts, header, innermost};
use crate::io::source::Opened;
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(super) struct Bucket {
    client: Arc<Client>,
    store: AmazonS3,
}

impl Bucket {
    pub(super) fn open(name: &str) -> Result<Self> {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
            return Err(Error::bad_address(
                "write it as s3://bucket/key, with credentials in the AWS_* variables",
            ));
        }
        let client = Client::new(Timeouts::default())?;
        let builder = AmazonS3Builder::from_env().with_bucket_name(name);
        if let Some(endpoint) = builder.get_config_value(&AmazonS3ConfigKey::Endpoint) {
            // The store would panic on it.
            let parsed = reqwest::Url::parse(&endpoint);
            parsed.map_err(|error| Error::bad_address(format_args!("AWS_ENDPOINT_URL: {error}")))?;
        }
        let is_anonymous =
            builder.get_config_value(&AmazonS3ConfigKey::SkipSignature).is_some_and(|skip| skip != "false");
        let store = builder
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Transport { http: client.http.clone(), is_anonymous })
            .build()
            .map_err(|error| failure(error).error)?;
        Ok(Self { client, store })
    }

    /// The keys of the files under a prefix.
    pub(super) fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let prefix = Key::parse(prefix).map_err(|_| bad_key())?;
        self.client.retry(|| {
            let mut objects = self.store.list(Some(&prefix));
            let mut keys = Vec::new();
            while let Some(object) =
                self.client.wait(self.client.timeouts.stall, objects.try_next())?.map_err(failure)?
            {
                keys.push(object.location.into());
            }
            Ok(keys)
        })
    }

    pub(super) fn open_file(&self, key: &str) -> Result<Opened> {
        let object = Object { bucket: self.clone(), key: Key::parse(key).map_err(|_| bad_key())? };
        RemoteFile::request(Arc::new(object))?.open(false)
    }
}

/// The store's own message would repeat the key, with any query that was left on it.
fn bad_key() -> Error {
    Error::bad_address("its key has a control code, or a part that is empty, `.` or `..`")
}

struct Object {
    bucket: Bucket,
    key: Key,
}

impl Endpoint for Object {
    fn client(&self) -> &Client {
        &self.bucket.client
    }

    fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply> {
        let is_partial = range.is_some();
        let request = self.bucket.store.get_opts(&self.key, GetOptions::new().with_range(range));
        let answer = self.client().wait(self.client().timeouts.stall, request)?.map_err(failure)?;
        let version = Version {
            size: Some(answer.meta.size),
            entity_tag: answer.meta.e_tag.clone(),
            modified: Some(answer.meta.last_modified.into()),
        };
        let range = answer.range.clone();
        let body = Body::new(answer.into_stream().map_err(failure), Some(range.end - range.start));
        Ok(Reply { range: is_partial.then_some(range), version, date: None, body })
    }
}

/// Finds what [`Transport`] or the connection reported, under the store's layers, which repeat the URL.
fn failure(error: object_store::Error) -> Failure {
    let outermost: &(dyn StdError + 'static) = &error;
    let causes = || std::iter::successors(Some(outermost), |&error| error.source());
    if let Some(failure) = causes().find_map(|cause| cause.downcast_ref::<Failure>()) {
        failure.clone()
    } else if causes().any(|cause| cause.is::<HttpError>()) {
        Failure::transport(outermost)
    } else {
        Error::new(ErrorKind::Io(io::ErrorKind::Other), innermost(outermost)).into()
    }
}

/// Sends the store's requests, and reports a refusal as a [`Failure`]: the store keeps neither status nor headers.
/// Redirects are refusals too, since following one would carry the session token along.
#[derive(Clone, Debug)]
struct Transport {
    http: reqwest::Client,
    is_anonymous: bool,
}

impl Transport {
    async fn send(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        // The other requests are for credentials.
        let is_for_bucket = self.is_anonymous || request.headers().contains_key("x-amz-content-sha256");
        let fail = |mut failure: Failure| {
            if !is_for_bucket {
                failure.error = Error::new(
                    ErrorKind::Io(io::ErrorKind::Other),
                    format_args!("no AWS credentials could be had: {}", failure.error),
                );
            }
            HttpError::new(HttpErrorKind::Unknown, failure)
        };
        // The store tries the older protocol of the metadata service when a token is forbidden.
        let asks_for_token = request.method() == reqwest::Method::PUT;
        let response = self.http.call(request).await.map_err(|error| fail(Failure::transport(&error)))?;
        let status = response.status();
        if status.is_success() || (asks_for_token && status == reqwest::StatusCode::FORBIDDEN) {
            return Ok(response);
        }
        let mut failure = Failure::refusal(status, response.headers());
        if let Some(region) = header(response.headers(), "x-amz-bucket-region")
            && matches!(status.as_u16(), 301 | 307 | 400)
        {
            failure.error =
                failure.error.and(format_args!("set AWS_REGION to the bucket's region, {region}"));
        }
        if let Some(code) = error_code(response).await {
            failure.error = failure.error.and(format_args!("S3 says {code}"));
        }
        Err(fail(failure))
    }
}

/// The code in a refusal, such as `SignatureDoesNotMatch`. The rest of the body repeats the request's secrets.
async fn error_code(response: HttpResponse) -> Option<String> {
    let start = response.into_body().bytes_stream().try_next().await.ok()??;
    let text = String::from_utf8_lossy(&start);
    let (code, _) = text.split_once("<Code>")?.1.split_once("</Code>")?;
    (code.len() < 64 && code.chars().all(|c| c.is_ascii_alphabetic())).then(|| code.to_owned())
}

impl HttpService for Transport {
    fn call<'transport: 'future, 'future>(
        &'transport self,
        request: HttpRequest,
    ) -> BoxFuture<'future, std::result::Result<HttpResponse, HttpError>> {
        Box::pin(self.send(request))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
