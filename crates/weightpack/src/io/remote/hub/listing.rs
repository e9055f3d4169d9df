//! Asking the Hub for a revision's commit and its files.

use std::collections::{BTreeMap, HashSet};

use reqwest::Url;
use reqwest::header::LINK;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::repository::{Repository, Snapshot, is_plain_name};
use crate::io::remote::http::Server;
use crate::io::remote::reply::Body;
use crate::io::remote::retry::header;
use crate::{Error, ErrorKind, Result};

/// For all the pages of a list together.
const MAX_LISTING: usize = 64 << 20;
const MAX_PAGES: usize = 10_000;

#[derive(Deserialize)]
struct Revision {
    sha: String,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: Option<u64>,
    #[serde(rename = "xetHash")]
    hash: Option<String>,
}

struct Page<T> {
    content: T,
    len: usize,
    next: Option<Url>,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::WrongFormat, format_args!("the hub's list of files is malformed: {cause}"))
}

pub(super) fn fetch(server: &Server, endpoint: &Url, repository: &Repository) -> Result<Snapshot> {
    if repository.is_bucket() {
        return fetch_bucket(server, repository.bucket_tree_url(endpoint));
    }
    let url = repository.api_url(endpoint, "revision", &repository.revision);
    let Revision { sha: commit, siblings } = get_page(server, &url, MAX_LISTING)?.content;
    if !is_plain_name(&commit) {
        return Err(malformed("its commit is not a hash"));
    }
    let mut url = repository.api_url(endpoint, "tree", &commit);
    url.query_pairs_mut().append_pair("recursive", "true");
    let files = match (get_page(server, &url, MAX_LISTING), siblings) {
        // The list that comes with a revision is cut short for a large repository, but is all that some mirrors have.
        (Err(error), Some(siblings)) if matches!(error.http_status(), Some(401 | 403 | 404)) => {
            siblings.into_iter().map(|sibling| (sibling.rfilename, None)).collect()
        }
        (first_page, _) => {
            read_tree(server, first_page?)?.into_iter().map(|file| (file.path, file.size)).collect()
        }
    };
    Ok(Snapshot { commit, files, hashes: BTreeMap::new() })
}

fn fetch_bucket(server: &Server, mut url: Url) -> Result<Snapshot> {
    url.query_pairs_mut().append_pair("recursive", "true");
    let mut snapshot = Snapshot { commit: String::new(), files: BTreeMap::new(), hashes: BTreeMap::new() };
    for TreeEntry { path, size, hash, .. } in read_tree(server, get_page(server, &url, MAX_LISTING)?)? {
        snapshot.hashes.extend(hash.map(|hash| (path.clone(), hash)));
        snapshot.files.insert(path, size);
    }
    Ok(snapshot)
}

fn read_tree(server: &Server, mut page: Page<Vec<TreeEntry>>) -> Result<Vec<TreeEntry>> {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    let mut bytes_left = MAX_LISTING;
    loop {
        files.extend(page.content.into_iter().filter(|entry| entry.kind == "file"));
        bytes_left -= page.len;
        let Some(next) = page.next else { return Ok(files) };
        if !seen.insert(next.clone()) || seen.len() >= MAX_PAGES {
            return Err(malformed("its pages never end"));
        }
        page = get_page(server, &next, bytes_left)?;
    }
}

fn get_page<T: DeserializeOwned>(server: &Server, url: &Url, limit: usize) -> Result<Page<T>> {
    let (json, next) = server.client.retry(|| {
        let response = server.get(url, &[])?;
        let next = header(response.headers(), LINK).and_then(next_link).map(|link| response.url().join(link));
        Ok((Body::of(response, None).read_up_to(&server.client, limit)?, next))
    })?;
    if json.len() > limit {
        let cause = format_args!("the hub's list of files is over the limit of {MAX_LISTING} bytes");
        return Err(Error::new(ErrorKind::OverLimit, cause));
    }
    let content = serde_json::from_slice(&json).map_err(malformed)?;
    Ok(Page { content, len: json.len(), next: next.transpose().map_err(malformed)? })
}

/// The target of `<target>; rel="next"`, among the links of a header.
fn next_link(links: &str) -> Option<&str> {
    links.split('<').find_map(|link| {
        let (target, parameters) = link.split_once('>')?;
        let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
        parameters.split([';', ',']).any(is_next).then_some(target)
    })
}
