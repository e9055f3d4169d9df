//! Sending `object_store`'s requests, and making a [`Failure`] of each refusal.

use std::error::Error as StdError;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, CredentialProvider};
use reqwest::header::CONTENT_LENGTH;

use crate::io::remote::client::Client;
use crate::io::remote::retry::{Failure, MIN_PROGRESS, Retry, header, innermost};
use crate::workers::lock;
use crate::{Error, ErrorKind, Result};

/// A machine outside a cloud has no metadata service, and often no way to learn that but silence.
pub(super) const METADATA_TIMEOUT: Duration = Duration::from_secs(2);

/// The store itself keeps neither a refusal's status nor its headers. Redirects are refusals too, since following one
/// would carry the credentials along.
#[derive(Clone, Debug)]
pub(super) struct Transport {
    http: reqwest::Client,
    seen: Arc<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    bytes_sent: AtomicU64,
    region: Mutex<Option<String>>,
    metadata_requests: AtomicU64,
}

impl Transport {
    pub(super) fn new(http: reqwest::Client) -> Self {
        Self { http, seen: Arc::default() }
    }

    /// The bytes of all requests' bodies that connections have taken. An upload is alive while this grows.
    pub(super) fn bytes_sent(&self) -> u64 {
        self.seen.bytes_sent.load(Relaxed)
    }

    /// The bucket's region, if S3 has refused a request for being sent to another.
    pub(super) fn stated_region(&self) -> Option<String> {
        lock(&self.seen.region).clone()
    }

    /// Whether Google's or Azure's provider has any credentials. With none configured, it asks the machine's metadata
    /// service, and that may well not exist. Any other failure is an error.
    pub(super) fn has_credentials<T>(
        &self,
        client: &Client,
        provider: &dyn CredentialProvider<Credential = T>,
    ) -> Result<bool> {
        let found = client.retry(|| match client.wait(client.timeouts.stall, provider.get_credential())? {
            Ok(_) => Ok(true),
            Err(_) if self.seen.metadata_requests.load(Relaxed) > 0 => Ok(false),
            Err(error) => Err(failure(error)),
        });
        found.map_err(no_credentials)
    }

    async fn send(&self, request: HttpRequest) -> std::result::Result<HttpResponse, Failure> {
        let (parts, body) = request.into_parts();
        let is_for_metadata =
            ["metadata", "metadata-flavor"].iter().any(|name| parts.headers.contains_key(*name));
        let mut request =
            self.http.request(parts.method, parts.uri.to_string()).headers(parts.headers).build()?;
        if is_for_metadata {
            self.seen.metadata_requests.fetch_add(1, Relaxed);
            *request.timeout_mut() = Some(METADATA_TIMEOUT);
        }
        if !body.is_empty() || matches!(request.method().as_str(), "PUT" | "POST") {
            request.headers_mut().insert(CONTENT_LENGTH, body.content_length().into());
            *request.body_mut() = Some(self.counted(body));
        }
        let response = self.http.execute(request).await?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let broken = |error| HttpError::new(HttpErrorKind::Unknown, Failure::from(error));
        Ok(http::Response::from(response).map(|body| HttpResponseBody::new(body.map_err(broken))))
    }

    /// A body that is handed to its connection in small pieces, each of which is counted.
    fn counted(&self, body: HttpRequestBody) -> reqwest::Body {
        let pieces = |bytes: Bytes| {
            let starts = (0..bytes.len()).step_by(4 * MIN_PROGRESS);
            let piece = move |start: usize| Ok(bytes.slice(start..bytes.len().min(start + 4 * MIN_PROGRESS)));
            stream::iter(starts).map(piece)
        };
        let seen = self.seen.clone();
        let count = move |piece: &Bytes| {
            seen.bytes_sent.fetch_add(piece.len() as u64, Relaxed);
        };
        let stream = body.into_data_stream().map_ok(pieces).try_flatten().inspect_ok(count);
        reqwest::Body::wrap_stream(stream.map_err(|error: HttpError| error))
    }

    async fn refusal(&self, mut response: reqwest::Response) -> Failure {
        let status = response.status();
        let mut failure = Failure::refusal(status, response.headers());
        let start = response.chunk().await.ok().flatten().unwrap_or_default();
        let body = String::from_utf8_lossy(&start);
        let headers = response.headers();
        if matches!(status.as_u16(), 301 | 307 | 400)
            && let Some(region) = header(headers, "x-amz-bucket-region").or_else(|| element(&body, "Region"))
            && is_word(region)
        {
            *lock(&self.seen.region) = Some(region.to_owned());
        }
        let code = header(headers, "x-ms-error-code").filter(|code| is_word(code));
        if let Some(code) = code.or_else(|| element(&body, "Code")) {
            failure.error = failure.error.and(format_args!("the store says {code}"));
            // S3 gives these as 400 and 409.
            if matches!(code, "RequestTimeout" | "ConditionalRequestConflict" | "OperationAborted") {
                failure.retry = Retry::WithBackoff;
            }
        }
        failure
    }
}

pub(super) fn no_credentials(error: Error) -> Error {
    if error.kind() == ErrorKind::Cancelled {
        return error;
    }
    // With its own kind or status, it could pass for the bucket's answer about a file.
    Error::new(ErrorKind::Io(io::ErrorKind::Other), format_args!("no credentials could be had: {error}"))
}

pub(super) fn is_word(text: &str) -> bool {
    (1..64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

/// One word from the XML of a refusal, such as `SignatureDoesNotMatch`. The rest repeats the request's secrets.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (text, _) = xml.split_once(&format!("<{name}>"))?.1.split_once('<')?;
    is_word(text).then_some(text)
}

/// Finds what [`Transport`] reported, under the store's layers, which repeat the URL.
pub(super) fn failure(error: object_store::Error) -> Failure {
    let outermost: &(dyn StdError + 'static) = &error;
    let mut causes = std::iter::successors(Some(outermost), |&error| error.source());
    if let Some(failure) = causes.find_map(|cause| cause.downcast_ref::<Failure>()) {
        return failure.clone();
    }
    // Azure deletes by a batch, whose answers are within a successful reply.
    if matches!(error, object_store::Error::NotFound { .. }) {
        return Failure::refusal(http::StatusCode::NOT_FOUND, &http::HeaderMap::new());
    }
    let cause = innermost(outermost).to_string();
    match element(&cause, "Code") {
        // S3 may fail to complete an upload after it has sent the status of a success.
        Some(code) => Failure::transient(io::ErrorKind::Other, format_args!("the store says {code}")),
        None => Error::new(ErrorKind::Io(io::ErrorKind::Other), cause).into(),
    }
}

impl HttpService for Transport {
    fn call<'transport: 'future, 'future>(
        &'transport self,
        request: HttpRequest,
    ) -> BoxFuture<'future, std::result::Result<HttpResponse, HttpError>> {
        Box::pin(async {
            self.send(request).await.map_err(|failure| HttpError::new(HttpErrorKind::Unknown, failure))
        })
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
