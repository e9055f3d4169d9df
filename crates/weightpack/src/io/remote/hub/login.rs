//! The Hub's short-lived tokens: those of a browser's login, which are refreshed, and those for a CI job's identity.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ini::{EscapePolicy, Ini, ParseOption};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::repository::below;
use super::settings;
use crate::error::InFile;
use crate::io::output::folder_of;
use crate::io::remote::client::Client;
use crate::io::remote::reply::{Body, bad_reply};
use crate::io::remote::retry::Failure;
use crate::io::remote::variable;
use crate::io::tree::resolve;
use crate::{Error, ErrorKind, Result};

/// The public name of `huggingface_hub`'s login, for which alone its refresh tokens hold.
const CLIENT_ID: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";
/// A token is refreshed this long before it expires, so that it outlasts a download.
const MARGIN: Duration = Duration::from_secs(24 * 3600);
const MAX_ANSWER: usize = 1 << 20;

#[derive(Deserialize)]
struct Grant {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: Option<u64>,
}

/// The token that `huggingface_hub` would send.
pub(super) fn token(client: &Client, endpoint: &Url) -> Result<Option<String>> {
    if settings::forbids_token() {
        return Ok(None);
    }
    if let Some(resource) = variable("HF_OIDC_RESOURCE") {
        let failed = |error: Error| error.and("no token could be had for HF_OIDC_RESOURCE");
        return exchange_identity(client, endpoint, &resource).map(Some).map_err(failed);
    }
    if let Some(token) = settings::token_variable() {
        return Ok(Some(token));
    }
    let Some(file) = settings::token_file() else { return Ok(None) };
    let Some(token) = settings::read_token(&file)? else { return Ok(None) };
    match refresh(client, endpoint, &file, &token) {
        Ok(fresh) => Ok(Some(fresh)),
        Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
        // It may hold for some hours yet, and a public model needs none.
        Err(error) => {
            log::warn!("the Hub's token could not be refreshed: {error}; run `hf auth login`");
            Ok(Some(token))
        }
    }
}

/// No redirect is followed, and no part of the answer is shown.
fn ask<T: DeserializeOwned>(client: &Client, request: impl Fn() -> RequestBuilder) -> Result<T> {
    let json = client.retry(|| {
        let response = client.wait(client.timeouts.stall, async { request().send().await })??;
        if !response.status().is_success() {
            return Err(Failure::refusal(response.status(), response.headers()));
        }
        Body::of(response, None).read_up_to(client, MAX_ANSWER)
    })?;
    serde_json::from_slice(&json).map_err(|_| bad_reply("the server's answer holds no token"))
}

fn exchange_identity(client: &Client, endpoint: &Url, resource: &str) -> Result<String> {
    let request = serde_json::json!({
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": identity(client, endpoint)?,
        "resource": resource,
    });
    let url = below(endpoint, ["oauth", "token"]);
    let post =
        || client.http.post(url.clone()).header(CONTENT_TYPE, "application/json").body(request.to_string());
    Ok(ask::<Grant>(client, post)?.access_token)
}

/// What proves who a CI job is. GitHub Actions gives that on request.
fn identity(client: &Client, endpoint: &Url) -> Result<String> {
    #[derive(Deserialize)]
    struct Identity {
        value: String,
    }

    if let Some(token) = variable("HF_OIDC_ID_TOKEN") {
        return Ok(token);
    }
    let url = variable("ACTIONS_ID_TOKEN_REQUEST_URL").and_then(|url| Url::parse(&url).ok());
    let (Some(mut url), Some(bearer)) = (url, variable("ACTIONS_ID_TOKEN_REQUEST_TOKEN")) else {
        let cause = "HF_OIDC_ID_TOKEN is not set, and this is no GitHub job with `id-token: write`";
        return Err(Error::new(ErrorKind::BadArgument, cause));
    };
    url.query_pairs_mut().append_pair("audience", endpoint.as_str().trim_end_matches('/'));
    Ok(ask::<Identity>(client, || client.http.get(url.clone()).bearer_auth(&bearer))?.value)
}

fn read_stored(path: &Path) -> Ini {
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    Ini::load_from_file_opt(path, options).unwrap_or_default()
}

/// Gives the token back as it is, unless it is one that expires soon. The Hub may then change the refresh token too, so
/// both are saved where `huggingface_hub` keeps them, under its lock.
fn refresh(client: &Client, endpoint: &Url, token_file: &Path, token: &str) -> Result<String> {
    let path = token_file.with_file_name("stored_tokens");
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let stored = read_stored(&path);
    let Some((name, fields)) = stored.iter().find(|(_, fields)| fields.get("hf_token") == Some(token)) else {
        return Ok(token.to_owned());
    };
    let expiry = fields.get("expires_at").and_then(|time| time.parse::<u64>().ok());
    let is_due = expiry.is_some_and(|expiry| expiry <= now + MARGIN.as_secs());
    let Some(refresh_token) = fields.get("refresh_token").filter(|_| is_due) else {
        return Ok(token.to_owned());
    };

    let lock_path = token_file.with_file_name("stored_tokens.lock");
    let lock = File::options().append(true).create(true).open(&lock_path).in_file(&lock_path)?;
    client.retry(|| match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(Failure::transient(io::ErrorKind::ResourceBusy, "another process is refreshing it"))
        }
        // Not every file system has locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    })?;
    let mut stored = read_stored(&path);
    if let Some(theirs) = stored.get_from(name, "hf_token").filter(|&theirs| theirs != token) {
        return Ok(theirs.to_owned());
    }

    let url = below(endpoint, ["oauth", "token"]);
    let id = variable("HF_DEVICE_CODE_OAUTH_CLIENT_ID").unwrap_or_else(|| CLIENT_ID.into());
    let form = [("grant_type", "refresh_token"), ("refresh_token", refresh_token), ("client_id", &id)];
    let encode = |(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    let form = form.map(encode).join("&");
    let kind = "application/x-www-form-urlencoded";
    let grant: Grant =
        ask(client, || client.http.post(url.clone()).header(CONTENT_TYPE, kind).body(form.clone()))?;
    stored.set_to(name, "hf_token".into(), grant.access_token.clone());
    if let Some(rotated) = grant.refresh_token {
        stored.set_to(name, "refresh_token".into(), rotated);
    }
    match grant.expires_in {
        Some(seconds) => stored.set_to(name, "expires_at".into(), now.saturating_add(seconds).to_string()),
        None => drop(stored.delete_from(name, "expires_at")),
    }
    let mut text = Vec::new();
    stored.write_to_policy(&mut text, EscapePolicy::Nothing)?;
    write_secret(&path, &text).in_file(&path)?;
    // The user may have switched to another token meanwhile.
    if fs::read_to_string(token_file).is_ok_and(|current| current.trim() == token) {
        write_secret(token_file, grant.access_token.as_bytes()).in_file(token_file)?;
    }
    Ok(grant.access_token)
}

/// Replaces a file with one that only its owner may read.
fn write_secret(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = resolve(path);
    let mut file = tempfile::NamedTempFile::new_in(folder_of(&path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
