//! Making requests from ordinary threads, and keeping secrets out of their errors.

use std::error::Error as StdError;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::client::{HttpClient, HttpConnector};
use object_store::http::HttpBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Url, redirect};
use tokio::runtime::{Builder, Runtime};

use crate::{Error, ErrorKind, Result};

const AWS_SECRETS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

pub(super) struct Client {
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) http: reqwest::Client,
    /// Our own, so that callers may be on another runtime's threads or on none. `None` only while dropping.
    runtime: Option<Runtime>,
    process: u32,
    secrets: Vec<String>,
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

fn retries() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(120), ..RetryConfig::default() }
}

fn http_client(headers: HeaderMap, redirects: redirect::Policy) -> Result<reqwest::Client> {
    // This fails only if the program has chosen a provider already. ring has no post-quantum key exchange, for
    // which rustls frowns on it, and builds in a tenth of the alternative's time.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
        .user_agent(concat!("weightpack/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(redirects)
        // Parallel requests are fast only on separate connections.
        .http1_only()
        .no_gzip()
        .connect_timeout(Duration::from_secs(5))
        .read_timeout(Duration::from_secs(60))
        .build()
        .map_err(|error| describe(&error, &[]))
}

impl Client {
    /// A client for the files under a web address. A redirect to another host does not get the token.
    pub(super) fn for_web(base: Url, token: Option<String>) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(token) = &token {
            let value = HeaderValue::try_from(format!("Bearer {token}"));
            headers.insert(
                AUTHORIZATION,
                value.map_err(|_| Error::new(ErrorKind::BadArgument, "the token is malformed"))?,
            );
        }
        let in_url = base.query_pairs().map(|(_, value)| value.into_owned()).filter(|value| value.len() >= 8);
        let secrets = in_url
            .chain(token)
            .chain([base.username(), base.password().unwrap_or_default()].map(str::to_owned))
            .collect();
        let http = http_client(headers, redirect::Policy::default())?;
        Self::new(web_store(&http, base), http, secrets)
    }

    /// Redirects are not followed, since they would carry the session token along.
    pub(super) fn for_s3(builder: AmazonS3Builder) -> Result<Self> {
        let secrets = AWS_SECRETS.iter().filter_map(|name| std::env::var(name).ok()).collect();
        let http = http_client(HeaderMap::new(), redirect::Policy::none())?;
        let store = builder.with_retry(retries()).with_http_connector(Connector(http.clone())).build();
        Self::new(store.map(|store| Arc::new(store) as _), http, secrets)
    }

    fn new(
        store: object_store::Result<Arc<dyn ObjectStore>>,
        http: reqwest::Client,
        secrets: Vec<String>,
    ) -> Result<Self> {
        let store = store.map_err(|error| describe(&error, &secrets))?;
        let threads = std::thread::available_parallelism().map_or(2, |count| count.get().min(8));
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
        Ok(Self { store, http, runtime: Some(runtime), process: std::process::id(), secrets })
    }

    /// Moves a web client to another folder.
    pub(super) fn rebase(&mut self, base: Url) -> Result<()> {
        self.store = web_store(&self.http, base).map_err(|error| describe(&error, &self.secrets))?;
        Ok(())
    }

    /// Waits for a request.
    pub(super) fn run<T: Send + 'static, E: StdError + Send + 'static>(
        &self,
        request: impl Future<Output = std::result::Result<T, E>> + Send + 'static,
    ) -> Result<T> {
        let Some(runtime) = self.runtime.as_ref().filter(|_| self.process == std::process::id()) else {
            return Err(Error::new(ErrorKind::BadArgument, "a forked process must open the address again"));
        };
        let (sender, receiver) = mpsc::channel();
        runtime.spawn(async move { sender.send(request.await).is_ok() });
        let answer = receiver.recv().map_err(|_| io::Error::other("the request was dropped"))?;
        answer.map_err(|error| describe(&error, &self.secrets))
    }
}

/// The pieces of an answer's body, or `None` as soon as they make more than `limit` bytes.
pub(super) async fn receive<P: AsRef<[u8]>, E>(
    mut body: impl Stream<Item = std::result::Result<P, E>> + Unpin,
    limit: u64,
) -> std::result::Result<Option<Vec<P>>, E> {
    let (mut pieces, mut len) = (Vec::new(), 0);
    while let Some(piece) = body.try_next().await? {
        len += piece.as_ref().len() as u64;
        if len > limit {
            return Ok(None);
        }
        pieces.push(piece);
    }
    Ok(Some(pieces))
}

fn web_store(http: &reqwest::Client, base: Url) -> object_store::Result<Arc<dyn ObjectStore>> {
    let builder = HttpBuilder::new().with_url(base).with_retry(retries());
    Ok(Arc::new(builder.with_http_connector(Connector(http.clone())).build()?))
}

impl Drop for Client {
    fn drop(&mut self) {
        match self.runtime.take() {
            Some(runtime) if self.process == std::process::id() => runtime.shutdown_background(),
            // Its threads exist only in the parent.
            inherited => std::mem::forget(inherited),
        }
    }
}

fn describe(error: &(dyn StdError + 'static), secrets: &[String]) -> Error {
    let mut text = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = if text.is_empty() { cause } else { format!("{text}: {cause}") };
        }
    }
    // The store gives a status only in its text.
    let status = error.downcast_ref().and_then(reqwest::Error::status);
    let has_status = |code: u16| {
        status.is_some_and(|status| status == code) || text.contains(&format!("status code: {code}"))
    };
    let (kind, text) = match error.downcast_ref() {
        Some(object_store::Error::NotFound { .. }) => {
            (io::ErrorKind::NotFound, "the server has no such file".into())
        }
        Some(object_store::Error::NotSupported { .. }) => {
            (io::ErrorKind::Unsupported, "the server ignores range requests".into())
        }
        _ if has_status(416) => (io::ErrorKind::UnexpectedEof, "it is shorter than it was".into()),
        _ if has_status(404) => (io::ErrorKind::NotFound, text),
        _ if has_status(401) || has_status(403) => (io::ErrorKind::PermissionDenied, text),
        _ => (io::ErrorKind::Other, text),
    };
    let hidden = secrets
        .iter()
        .filter(|secret| !secret.is_empty())
        .fold(text, |text, secret| text.replace(secret, "***"));
    // A signed address, which a redirect may have supplied, keeps its secret in its query.
    let words: Vec<_> =
        hidden.split_whitespace().map(|word| word.split('?').next().unwrap_or_default()).take(80).collect();
    Error::new(ErrorKind::Io(kind), words.join(" "))
}
