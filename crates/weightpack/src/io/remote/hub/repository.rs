//! The forms of an address on the Hub.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::settings;
use crate::address::split_revision;
use crate::{Error, Result};

const MODELS: &str = "models";
const BUCKETS: &str = "buckets";
const KINDS: [&str; 5] = [MODELS, BUCKETS, "datasets", "spaces", "kernels"];

pub(in crate::io::remote) struct Repository {
    /// One of [`KINDS`].
    pub(super) kind: &'static str,
    pub(super) owner: String,
    pub(super) name: String,
    pub(super) revision: String,
}

/// The files of a repository at one commit, or those of a bucket, whose commit is empty.
pub(super) struct Snapshot {
    pub(super) commit: String,
    /// Each file's path and, if it is known, its size.
    pub(super) files: BTreeMap<String, Option<u64>>,
    /// The hash of each file's content, by its path. Only a bucket needs them, since its files can change.
    pub(super) hashes: BTreeMap<String, String>,
}

/// Whether this may be the name of an owner, a repository or a commit. These become parts of paths in the cache.
pub(super) fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Repository {
    /// Splits `[kind/]owner/name` from the front of the text. The revision is `main`.
    fn split_from(text: &str) -> Option<(Self, &str)> {
        let after_kind = |kind: &'static str| Some((kind, text.strip_prefix(kind)?.strip_prefix('/')?));
        let (kind, text) = KINDS.into_iter().find_map(after_kind).unwrap_or((MODELS, text));
        let (owner, text) = text.split_once('/')?;
        let (name, rest) = text.split_at(text.find(['/', '@']).unwrap_or(text.len()));
        let repository = Self { kind, owner: owner.into(), name: name.into(), revision: "main".into() };
        (is_plain_name(owner) && is_plain_name(name)).then_some((repository, rest))
    }

    /// Parses what follows `hf://`, and returns the path within the repository too.
    pub(in crate::io::remote) fn parse(text: &str) -> Result<(Self, String)> {
        let malformed = || Error::bad_address("write it as hf://[datasets/]owner/name[@revision][/path]");
        let (mut repository, mut path) = Self::split_from(text).ok_or_else(malformed)?;
        if let Some(rest) = path.strip_prefix('@') {
            let revision;
            (revision, path) = split_revision(rest);
            if revision.is_empty() || repository.is_bucket() {
                return Err(malformed());
            }
            repository.revision = decode(revision);
        }
        Ok((repository, path.to_owned()))
    }

    /// Recognises the web address of a repository's page, or of a file or folder in it, and returns the path too.
    pub(in crate::io::remote) fn from_page(url: &Url) -> Option<(Self, String)> {
        let has_credentials =
            !url.username().is_empty() || url.query_pairs().any(|(name, _)| name != "download");
        let is_the_hub = matches!(url.host_str(), Some("huggingface.co" | "hf.co"));
        if has_credentials || !(is_the_hub || settings::endpoint().ok()?.origin() == url.origin()) {
            return None;
        }
        let (mut repository, rest) = Self::split_from(url.path().trim_matches('/'))?;
        if rest.is_empty() {
            // On a mirror, two names may as well be a folder and a file.
            return is_the_hub.then(|| (repository, String::new()));
        }
        let pages = ["/tree/", "/blob/", "/resolve/", "/raw/", "/blame/"];
        let rest = pages.into_iter().find_map(|page| rest.strip_prefix(page))?;
        if repository.is_bucket() {
            return Some((repository, decode(rest)));
        }
        let (revision, path) = split_revision(rest);
        repository.revision = decode(revision);
        Some((repository, decode(path)))
    }

    /// A bucket has files as a repository does, but no commits.
    pub(super) fn is_bucket(&self) -> bool {
        self.kind == BUCKETS
    }

    /// The URL that lists a bucket's files.
    pub(super) fn bucket_tree_url(&self, endpoint: &Url) -> Url {
        below(endpoint, ["api", self.kind, &self.owner, &self.name, "tree"])
    }

    /// The URL of `endpoint/api/kind/owner/name/call/revision`.
    pub(super) fn api_url(&self, endpoint: &Url, call: &str, revision: &str) -> Url {
        below(endpoint, ["api", self.kind, &self.owner, &self.name, call, revision])
    }

    /// The URL that redirects to a file's bytes.
    pub(super) fn resolver_url(&self, endpoint: &Url, commit: &str, path: &str) -> Url {
        if self.is_bucket() {
            return below(endpoint, [self.kind, &self.owner, &self.name, "resolve", path]);
        }
        let kind = (self.kind != MODELS).then_some(self.kind);
        below(
            endpoint,
            kind.into_iter().chain([&*self.owner, &self.name, "resolve", commit]).chain(path.split('/')),
        )
    }
}

pub(super) fn below<'a>(endpoint: &Url, parts: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = endpoint.clone();
    url.path_segments_mut().expect("a web address has a path").pop_if_empty().extend(parts);
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hubs_own_pages_are_known_by_either_of_its_names() {
        let parse = |url: &str| {
            let (Repository { kind, owner, name, revision }, path) =
                Repository::from_page(&url.parse().ok()?)?;
            Some(format!("{kind} {owner}/{name} {revision} {path}"))
        };
        assert_eq!(parse("https://hf.co/o/n").unwrap(), "models o/n main ");
        assert_eq!(parse("https://huggingface.co/datasets/o/n/raw/v1/a%20b").unwrap(), "datasets o/n v1 a b");
        assert_eq!(parse("https://hf.co/o/n/discussions/1"), None);
        assert_eq!(parse("https://hf.co.example/o/n/blob/main/f"), None);
    }
}
