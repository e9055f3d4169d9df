//! The environment variables and files that configure `huggingface_hub`, read as it reads them.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use reqwest::Url;

use crate::error::InFile;
use crate::io::remote::variable;
use crate::{Error, Result};

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| matches!(&*value.to_uppercase(), "1" | "ON" | "YES" | "TRUE"))
}

/// A path, with `~` and variables expanded.
fn path_variable(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok()).as_ref().into())
}

fn home() -> Option<PathBuf> {
    if let Some(home) = path_variable("HF_HOME") {
        return Some(home);
    }
    let cache = path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(cache.join("huggingface"))
}

pub(crate) fn cache() -> Option<PathBuf> {
    let stated = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    stated.or_else(|| Some(home()?.join("hub")))
}

pub(super) fn is_offline() -> bool {
    is_true(variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")))
}

pub(super) fn endpoint() -> Result<Url> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    match Url::parse(&endpoint) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(Error::bad_address("HF_ENDPOINT is not a web address")),
    }
}

pub(super) fn forbids_token() -> bool {
    is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

fn clean_token(text: String) -> Option<String> {
    Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) fn token_variable() -> Option<String> {
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).and_then(clean_token)
}

pub(super) fn token_file() -> Option<PathBuf> {
    path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
}

pub(super) fn read_token(file: &Path) -> Result<Option<String>> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read_to_string(file) {
        Ok(text) => Ok(clean_token(text)),
        // A service's home folder is often another user's, and public models need no token.
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied | NotADirectory) => Ok(None),
        Err(error) => Err(error).in_file(file),
    }
}
