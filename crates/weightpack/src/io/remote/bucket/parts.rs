//! A multipart upload: its parts are sent on threads of their own, and nothing shows until it is completed.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use bytes::Bytes;
use object_store::multipart::PartId;
use object_store::{Attribute, Attributes};
use serde::{Deserialize, Serialize};

use super::{Connection, Object};
use crate::io::output::exists_already;
use crate::io::remote::client::POLL;
use crate::io::remote::grace::{TIDYING, with_grace};
use crate::io::remote::random_text;
use crate::workers::lock;
use crate::{Progress, Result};

/// The parts that are being sent to a bucket hold this much, unless they are only two.
const MAX_BYTES_IN_FLIGHT: usize = 192 << 20;
const MAX_PARTS_IN_FLIGHT: usize = 24;

/// Holds writers back while the link is the slower.
#[derive(Default)]
pub(super) struct Window {
    in_flight: Mutex<InFlight>,
    changed: Condvar,
}

#[derive(Default)]
struct InFlight {
    parts: usize,
    bytes: usize,
}

impl Window {
    fn enter(&self, len: usize) -> Result<()> {
        let mut now = lock(&self.in_flight);
        while now.parts >= MAX_PARTS_IN_FLIGHT || (now.parts >= 2 && now.bytes + len > MAX_BYTES_IN_FLIGHT) {
            Progress::check_current()?;
            now = self.changed.wait_timeout(now, POLL).unwrap_or_else(PoisonError::into_inner).0;
        }
        now.parts += 1;
        now.bytes += len;
        Ok(())
    }

    fn leave(&self, len: usize) {
        let mut now = lock(&self.in_flight);
        now.parts -= 1;
        now.bytes -= len;
        self.changed.notify_all();
    }
}

/// All that another process needs to complete an upload.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::io::remote) struct SentParts {
    id: String,
    parts: Vec<String>,
    token: Option<String>,
}

/// The metadata in which an object has its upload's token.
fn token_attribute() -> Attribute {
    Attribute::Metadata("weightpack-upload".into())
}

impl SentParts {
    /// Whether an object is the one that this upload made. In Azure, which takes no token, that cannot be told.
    pub(in crate::io::remote) fn has_made(&self, object: &Object) -> Option<bool> {
        let token = self.token.as_deref()?;
        Some(
            object.head().is_ok_and(|found| {
                found.attributes.get(&token_attribute()).map(AsRef::as_ref) == Some(token)
            }),
        )
    }
}

/// Dropped before it is completed, it removes its parts from the store.
pub(super) struct Multipart {
    object: Object,
    id: String,
    /// Random text that the object will have. Versions of a model may be alike in their length and first bytes.
    token: Option<String>,
    /// Cancels the threads.
    threads: Progress,
    /// `None` once the last part has been handed over, so that the channel ends with the threads.
    sender: Option<Sender<(usize, Result<PartId>)>>,
    results: Receiver<(usize, Result<PartId>)>,
    handed_over: usize,
    finished: BTreeMap<usize, PartId>,
    /// Set once it is complete, and for an upload that is another process's.
    keeps_parts: bool,
    /// Whether that process may have completed it.
    may_be_complete: bool,
}

impl Multipart {
    pub(super) fn begin(object: &Object) -> Result<Self> {
        let Object { bucket, key } = object;
        let token = lock(&bucket.connection).container.is_none().then(random_text);
        let attributes = Attributes::from_iter(token.clone().map(|token| (token_attribute(), token)));
        let request =
            async |to: &Connection| to.service.create_multipart_opts(key, attributes.clone().into()).await;
        Ok(Self::new(object, bucket.client.retry(|| bucket.attempt(request))?, token))
    }

    fn new(object: &Object, id: String, token: Option<String>) -> Self {
        let (sender, results) = mpsc::channel();
        Self {
            object: object.clone(),
            id,
            token,
            threads: Progress::default(),
            sender: Some(sender),
            results,
            handed_over: 0,
            finished: BTreeMap::new(),
            keeps_parts: false,
            may_be_complete: false,
        }
    }

    /// Takes over the upload of a process that has stopped.
    pub(super) fn resume(object: &Object, sent: SentParts, may_be_complete: bool) -> Self {
        let mut upload = Self::new(object, sent.id, sent.token);
        upload.finished =
            sent.parts.into_iter().map(|content_id| PartId { content_id }).enumerate().collect();
        upload.keeps_parts = true;
        upload.may_be_complete = may_be_complete;
        upload
    }

    /// The parts must have been waited for.
    pub(super) fn sent(&self) -> SentParts {
        SentParts {
            id: self.id.clone(),
            parts: self.finished.values().map(|part| part.content_id.clone()).collect(),
            token: self.token.clone(),
        }
    }

    /// Starts to send a part, once there is room. It fails if an earlier part has.
    pub(super) fn send(&mut self, number: usize, bytes: Bytes) -> Result<()> {
        let (object, id, progress) = (self.object.clone(), self.id.clone(), self.threads.clone());
        let sender = self.sender.clone().expect("parts are sent before they are waited for");
        let len = bytes.len();
        self.object.bucket.window.enter(len)?;
        let work = move || {
            let Object { bucket, key } = &object;
            let request =
                async |to: &Connection| to.service.put_part(key, &id, number, bytes.clone().into()).await;
            let result =
                progress.scope(|| bucket.client.retry_from_first_failure(|| bucket.attempt(request)));
            let _ = sender.send((number, result));
            bucket.window.leave(len);
        };
        if let Err(error) = thread::Builder::new().name("weightpack".into()).spawn(work) {
            self.object.bucket.window.leave(len);
            return Err(error.into());
        }
        self.handed_over += 1;
        while let Ok((number, result)) = self.results.try_recv() {
            self.finished.insert(number, result?);
        }
        Ok(())
    }

    /// Waits until the store has all the parts.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.sender = None;
        while self.finished.len() < self.handed_over {
            Progress::check_current()?;
            match self.results.recv_timeout(POLL) {
                Ok((number, result)) => drop(self.finished.insert(number, result?)),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(error) => return Err(std::io::Error::other(error).into()),
            }
        }
        Ok(())
    }

    /// Makes the object appear. With no token, its length and first bytes serve to recognise it if the store's answer is lost.
    pub(super) fn complete(&mut self, overwrite: bool, len: u64, start: &[u8]) -> Result<()> {
        self.wait()?;
        let Object { bucket, key } = &self.object;
        // Only some stores can make the completion itself conditional.
        if !overwrite && matches!(self.object.size(), Ok(Some(_))) {
            return Err(exists_already());
        }
        let request = async |to: &Connection| {
            let service = to.exclusive.as_ref().filter(|_| !overwrite).unwrap_or(&to.service);
            service.complete_multipart(key, &self.id, self.finished.values().cloned().collect()).await
        };
        let mut attempts = 0;
        let result = bucket.client.retry_from_first_failure(|| {
            attempts += 1;
            bucket.attempt(request)
        });
        if let Err(error) = result {
            let status = error.http_status();
            // Azure answers 400 for blocks that have been committed.
            let seems_done = || (attempts > 1 || self.may_be_complete) && self.object.has(len, start);
            let is_done = matches!(status, Some(400 | 404 | 412))
                && self.sent().has_made(&self.object).unwrap_or_else(seems_done);
            if !is_done {
                return Err(if status == Some(412) { exists_already() } else { error });
            }
        }
        self.keeps_parts = true;
        Ok(())
    }

    fn abort(&self) -> Result<()> {
        let Object { bucket, key } = &self.object;
        let request = async |to: &Connection| to.service.abort_multipart(key, &self.id).await;
        let limit = bucket.client.timeouts.first_contact;
        let connection = lock(&bucket.connection).clone();
        let result = with_grace(TIDYING, limit, || match &connection.container {
            Some(container) => container.discard(&self.object, self.finished.values().collect()),
            None => bucket.client.retry(|| bucket.attempt(request)),
        });
        match result {
            Err(error) if error.http_status() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        if self.keeps_parts {
            return;
        }
        // A part that arrived after the abort might stay.
        self.threads.cancel();
        self.sender = None;
        self.finished.extend(self.results.iter().filter_map(|(number, part)| Some((number, part.ok()?))));
        let has_failed = &self.object.bucket.has_failed_to_abort;
        if has_failed.load(Relaxed) || self.abort().is_err() {
            has_failed.store(true, Relaxed);
            let key = crate::printable(crate::Address::new(self.object.key.as_ref()));
            log::warn!("the parts of the unfinished upload of {key} could not be removed");
        }
    }
}
