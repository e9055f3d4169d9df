//! Plain HTTP: credentials, redirects, and the headers of a range.

use std::ops::Range;

use reqwest::header::{
    ACCEPT_ENCODING, CONTENT_RANGE, DATE, ETAG, HeaderMap, HeaderValue, LAST_MODIFIED, LOCATION, RANGE,
};
use reqwest::{Method, Response, StatusCode, Url};
use std::sync::Arc;

use super::client::Client;
use super::reply::{Body, Reply, Version, bad_reply};
use super::retry::{Attempt, Failure, date_header, header};
use crate::{Error, ErrorKind, Result};

const MAX_REDIRECTS: usize = 10;

/// A server, and what proves to it who we are. No other server is sent that, even after a redirect.
pub(super) struct Server {
    pub(super) client: Arc<Client>,
    /// It holds the user and the password, if there are such.
    home: Url,
    token: Option<String>,
}

/// Where a file's bytes are.
pub(super) struct Resolved {
    pub(super) url: Url,
    /// The hash by which the Hub knows its content, if the server gave that.
    pub(super) hash: Option<String>,
}

impl Server {
    pub(super) fn new(home: Url, token: Option<String>, client: Arc<Client>) -> Result<Arc<Self>> {
        if token.as_ref().is_some_and(|token| HeaderValue::from_str(token).is_err()) {
            return Err(Error::new(ErrorKind::BadArgument, "the token is malformed"));
        }
        Ok(Arc::new(Self { client, home, token }))
    }

    pub(super) fn is_home_of(&self, url: &Url) -> bool {
        url.origin() == self.home.origin()
    }

    /// Sends one request. The reply is a success or a redirect.
    pub(super) fn send(&self, method: Method, url: &Url, ranges: &[Range<u64>]) -> Attempt<Response> {
        let mut url = url.clone();
        let is_home = self.is_home_of(&url);
        if is_home {
            // These fail only for a URL with no host.
            let _ = url.set_username(self.home.username());
            let _ = url.set_password(self.home.password());
        }
        let mut request = self.client.http.request(method, url).header(ACCEPT_ENCODING, "identity");
        if is_home && let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if !ranges.is_empty() {
            let ranges =
                Vec::from_iter(ranges.iter().map(|range| format!("{}-{}", range.start, range.end - 1)));
            request = request.header(RANGE, format!("bytes={}", ranges.join(",")));
        }
        let response = self.client.wait(self.client.timeouts.stall, async { request.send().await })??;
        let status = response.status();
        if status.is_success() || (status.is_redirection() && response.headers().contains_key(LOCATION)) {
            return Ok(response);
        }
        Err(Failure::refusal(status, response.headers()))
    }

    /// Gets these ranges of a URL, or with none all of it, and follows its redirects.
    pub(super) fn get(&self, url: &Url, ranges: &[Range<u64>]) -> Attempt<Response> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(Method::GET, &url, ranges)?;
            match redirect_target(&response)? {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        Err(too_many_redirects().into())
    }

    /// Finds where a file's bytes are without asking for any, so that the URL is not signed for one range alone. It
    /// stops at the first redirect to another server, whose signature may not allow `HEAD`.
    pub(super) fn resolve(&self, url: &Url) -> Attempt<Resolved> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(Method::HEAD, &url, &[])?;
            let hash = header(response.headers(), "x-xet-hash").map(str::to_owned);
            let Some(target) = redirect_target(&response)? else { return Ok(Resolved { url, hash }) };
            // The Hub marks its redirect to storage with the file's own tag.
            if !self.is_home_of(&target) || response.headers().contains_key("x-linked-etag") {
                return Ok(Resolved { url: target, hash });
            }
            url = target;
        }
        Err(too_many_redirects().into())
    }
}

fn too_many_redirects() -> Error {
    bad_reply(format_args!("the server redirects more than {MAX_REDIRECTS} times"))
}

fn redirect_target(response: &Response) -> Result<Option<Url>> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
    let Some(location) = location else { return Ok(None) };
    match response.url().join(&String::from_utf8_lossy(location.as_bytes())) {
        Ok(target) if matches!(target.scheme(), "http" | "https") => Ok(Some(target)),
        _ => Err(bad_reply("the server redirects to something that is not a web address")),
    }
}

/// Reads the headers of a successful reply.
pub(super) fn reply(response: Response) -> Result<Reply> {
    let headers = response.headers();
    let (range, size) = match response.status() {
        StatusCode::OK => (None, response.content_length()),
        StatusCode::PARTIAL_CONTENT => {
            let stated = header(headers, CONTENT_RANGE).and_then(parse_content_range);
            let (range, size) = stated.ok_or_else(|| bad_reply("the server's Content-Range is malformed"))?;
            (Some(range), size)
        }
        status => return Err(bad_reply(format_args!("the server answers {status} in place of the file"))),
    };
    let version = version(headers, size);
    let date = date_header(headers, DATE);
    let len = range.as_ref().map(|range| range.end - range.start).or(size);
    Ok(Reply { range, version, date, body: Body::of(response, len) })
}

pub(super) fn version(headers: &HeaderMap, size: Option<u64>) -> Version {
    Version {
        size,
        entity_tag: header(headers, ETAG).map(str::to_owned),
        modified: date_header(headers, LAST_MODIFIED),
    }
}

/// The range and the file's size, from text such as `bytes 0-99/1000`. A size of `*` is unknown.
pub(super) fn parse_content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.trim().split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let size = if size == "*" { None } else { Some(size.parse().ok()?) };
    (range.start < range.end && size.is_none_or(|size| range.end <= size)).then_some((range, size))
}

/// Whether a URL that a redirect gave may have lapsed, so that it is worth asking for another.
pub(super) fn may_have_lapsed(failure: &Failure) -> bool {
    matches!(failure.error.http_status(), Some(400..=407 | 410))
}
