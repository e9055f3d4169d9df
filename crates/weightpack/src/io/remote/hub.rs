//! Repositories on the Hugging Face Hub: `hf://owner/name[@revision][/path]`.

use std::env;
use std::path::PathBuf;

use reqwest::{Response, Url};
use serde::Deserialize;

use super::client::receive;
use super::{Client, Listing, Root, bad_address};
use crate::{Error, ErrorKind, Result};

const MOST_LISTING: u64 = 64 << 20;

#[derive(Deserialize)]
struct Revision {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The token from wherever the Hub's own clients look for it.
fn token() -> Option<String> {
    let path = |name| env::var_os(name).map(PathBuf::from);
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let file = path("HF_TOKEN_PATH")
        .or_else(|| Some(path("HF_HOME").or(cache.map(|cache| cache.join("huggingface")))?.join("token")));
    let token = env::var("HF_TOKEN").ok().or_else(|| std::fs::read_to_string(file?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Pins the revision to a commit, so that all files come from the same one. Returns the path within it too.
pub(super) fn open(address: &str) -> Result<(Root, String)> {
    let mut parts = address.splitn(3, '/');
    let (Some(owner), Some(name)) = (parts.next(), parts.next().filter(|name| !name.is_empty())) else {
        return Err(bad_address("write it as hf://owner/name[@revision][/path]"));
    };
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let revision = percent_encoding::percent_decode_str(revision).decode_utf8_lossy();
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let endpoint =
        Url::parse(&endpoint).map_err(|error| bad_address(format_args!("HF_ENDPOINT: {error}")))?;
    let url = |segments: &[&str]| {
        let mut url = endpoint.clone();
        url.path_segments_mut()
            .map_err(|()| bad_address("HF_ENDPOINT has no host"))?
            .pop_if_empty()
            .extend(segments);
        Ok::<_, Error>(url)
    };

    let mut client = Client::for_web(endpoint.clone(), token())?;
    let (http, listing) = (client.http.clone(), url(&["api", "models", owner, name, "revision", &revision])?);
    let json = client.run(async move {
        let mut pauses = [200, 1000, 3000].into_iter();
        loop {
            let answer = match http.get(listing.clone()).send().await.and_then(Response::error_for_status) {
                Ok(answer) => receive(answer.bytes_stream(), MOST_LISTING).await,
                Err(error) => Err(error),
            };
            let may_pass = |error: &reqwest::Error| {
                error.status().is_none_or(|code| code.is_server_error() || code == 429)
            };
            match pauses.next().filter(|_| answer.as_ref().is_err_and(may_pass)) {
                Some(pause) => tokio::time::sleep(std::time::Duration::from_millis(pause)).await,
                None => return answer,
            }
        }
    });
    let json = json.map_err(|error| match error.kind() {
        ErrorKind::Io(std::io::ErrorKind::Other) => error,
        _ => error.and("check the name and revision, and set HF_TOKEN if the model is private or gated"),
    })?;
    let json = json.ok_or_else(|| {
        let cause = format_args!("the hub's list of files is over the limit of {MOST_LISTING} bytes");
        Error::new(ErrorKind::OverLimit, cause)
    })?;
    let Revision { sha, siblings } = serde_json::from_slice(&json.concat()).map_err(|error| {
        Error::new(ErrorKind::WrongFormat, format_args!("the hub's list of files is malformed: {error}"))
    })?;
    client.rebase(url(&[owner, name, "resolve", &sha])?)?;
    let listing = Listing::Known(siblings.into_iter().map(|sibling| sibling.rfilename).collect());
    Ok((Root { client, listing }, parts.next().unwrap_or_default().to_owned()))
}
