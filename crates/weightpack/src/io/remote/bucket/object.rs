//! One key in a bucket.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, GetResult, ObjectMeta, PutMode};

use super::transport::failure;
use super::{Bucket, Connection};
use crate::io::is_contained;
use crate::io::output::exists_already;
use crate::io::remote::client::Client;
use crate::io::remote::file::RemoteFile;
use crate::io::remote::reply::{Body, Endpoint, Reply, Version, bad_reply};
use crate::io::remote::retry::Attempt;
use crate::io::source::Opened;
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) struct Object {
    pub(super) bucket: Arc<Bucket>,
    pub(super) key: Key,
}

impl Object {
    pub(super) fn new(bucket: Arc<Bucket>, key: Key) -> Self {
        Self { bucket, key }
    }

    pub(crate) fn open(&self) -> Result<Opened> {
        RemoteFile::request(Arc::new(self.clone()))?.open(false)
    }

    /// All its bytes, from one reply and so of one version.
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        self.read_at_most(u64::MAX)
    }

    /// The same, unless it is longer than `limit`.
    pub(crate) fn read_at_most(&self, limit: u64) -> Result<Vec<u8>> {
        self.client().retry(|| {
            let mut reply = self.get(None)?;
            if reply.version.size > Some(limit) {
                let cause = format_args!("it is over the limit of {limit} bytes");
                return Err(Error::new(ErrorKind::OverLimit, cause).into());
            }
            reply.body.read_up_to(self.client(), usize::MAX)
        })
    }

    pub(super) fn head(&self) -> Result<GetResult> {
        let request =
            async |to: &Connection| to.service.get_opts(&self.key, GetOptions::new().with_head(true)).await;
        self.client().retry(|| self.bucket.attempt(request))
    }

    /// `None` if there is no such object.
    pub(crate) fn size(&self) -> Result<Option<u64>> {
        match self.head() {
            Ok(answer) => Ok(Some(answer.meta.size)),
            Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether its key is also that of a folder with something in it.
    pub(crate) fn is_folder(&self) -> Result<bool> {
        self.bucket.has_keys_below(&self.key)
    }

    /// The objects in the folder of this key, with their paths within it.
    pub(crate) fn children(&self, is_recursive: bool) -> Result<Vec<(String, ObjectMeta)>> {
        let mut children = Vec::new();
        for object in self.bucket.list(self.key.as_ref(), is_recursive)? {
            let name =
                object.location.prefix_match(&self.key).map(|parts| String::from(Key::from_iter(parts)));
            match name {
                Some(name) if is_contained(&name) => children.push((name, object)),
                _ => return Err(bad_reply("the store lists a file outside the folder")),
            }
        }
        Ok(children)
    }

    /// Writes it in one request. Without `overwrite`, the store refuses if it exists.
    pub(crate) fn put(&self, bytes: Bytes, overwrite: bool) -> Result<()> {
        let mode = if overwrite { PutMode::Overwrite } else { PutMode::Create };
        let request = async |to: &Connection| {
            to.service.put_opts(&self.key, bytes.clone().into(), mode.clone().into()).await
        };
        let mut attempts = 0;
        let result = self.client().retry_from_first_failure(|| {
            attempts += 1;
            self.bucket.attempt(request)
        });
        match result {
            Ok(_) => Ok(()),
            Err(error) if !overwrite && matches!(error.http_status(), Some(304 | 409 | 412)) => {
                // An earlier attempt may have worked, and only its reply been lost.
                let is_ours = attempts > 1 && self.has(bytes.len() as u64, &bytes);
                if is_ours { Ok(()) } else { Err(exists_already()) }
            }
            Err(error) => Err(error),
        }
    }

    /// Whether it is known to have this length and these first bytes.
    pub(in crate::io::remote) fn has(&self, len: u64, start: &[u8]) -> bool {
        let Ok(Opened { source, .. }) = self.open() else { return false };
        let mut found = vec![0; start.len()];
        source.size().is_ok_and(|size| size == len) && source.read_at(0, &mut found).is_ok() && found == start
    }

    /// It is no error if there is no such object.
    pub(crate) fn delete(&self) -> Result<()> {
        self.delete_if(|| Ok(true))
    }

    /// The same, but it asks before each attempt, since a retry may come long after the first.
    pub(in crate::io::remote) fn delete_if(&self, is_wanted: impl Fn() -> Result<bool>) -> Result<()> {
        let request = async |to: &Connection| {
            let keys = futures_util::stream::iter([Ok(self.key.clone())]);
            to.service.delete_stream(Box::pin(keys)).try_collect::<Vec<_>>().await.map(drop)
        };
        match self.client().retry(|| if is_wanted()? { self.bucket.attempt(request) } else { Ok(()) }) {
            Err(error) if error.kind() != ErrorKind::Io(io::ErrorKind::NotFound) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Endpoint for Object {
    fn client(&self) -> &Client {
        &self.bucket.client
    }

    fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply> {
        let options = GetOptions::new().with_range(range.clone());
        let answer = self.bucket.attempt(async |to| to.service.get_opts(&self.key, options.clone()).await)?;
        let version = Version {
            size: Some(answer.meta.size),
            entity_tag: answer.meta.e_tag.clone(),
            modified: Some(answer.meta.last_modified.into()),
        };
        let sent = answer.range.clone();
        let body = Body::new(answer.into_stream().map_err(failure), Some(sent.end - sent.start));
        Ok(Reply { range: range.is_some().then_some(sent), version, date: None, body })
    }
}
