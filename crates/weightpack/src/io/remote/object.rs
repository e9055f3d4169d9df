//! One remote file.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt};

use super::Root;
use super::client::receive;
use crate::io::version::Version;
use crate::{Error, ErrorKind, Result, Source};

/// Opening fetches this much, which usually holds the header.
const START_LEN: u64 = 128 << 10;
/// The store resumes a broken transfer itself only if the server gives an entity tag.
const ATTEMPTS: usize = 4;

pub(crate) struct Object {
    root: Arc<Root>,
    /// What the server said when it was opened. Every later answer must agree.
    meta: ObjectMeta,
    start: Vec<u8>,
}

/// Hands `take` the bytes of as much of the range as exists.
fn get(root: &Root, key: &Key, range: Range<u64>, mut take: impl FnMut(&[u8])) -> Result<ObjectMeta> {
    let (store, key) = (root.client.store.clone(), key.clone());
    let (meta, wanted, pieces) = root.client.run(async move {
        let mut attempts = 1..ATTEMPTS;
        loop {
            let answer = store.get_opts(&key, GetOptions::new().with_range(Some(range.clone()))).await?;
            let (meta, wanted) = (answer.meta.clone(), answer.range.end - answer.range.start);
            let pieces = receive(answer.into_stream(), wanted).await;
            if pieces.is_ok() || attempts.next().is_none() {
                return pieces.map(|pieces| (meta, wanted, pieces));
            }
        }
    })?;
    let Some(pieces) = pieces else {
        return Err(io::Error::other(format!("the server sent more than the range of {wanted} bytes")).into());
    };
    let received: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
    if received < wanted {
        return Err(
            io::Error::other(format!("the server sent {received} bytes of a range of {wanted}")).into()
        );
    }
    pieces.iter().for_each(|piece| take(piece));
    Ok(meta)
}

impl Object {
    pub(super) fn open(root: Arc<Root>, key: Key) -> Result<Self> {
        use io::ErrorKind::{UnexpectedEof, Unsupported};
        let mut start = Vec::new();
        let meta = match get(&root, &key, 0..START_LEN, |piece| start.extend(piece)) {
            // An empty file has no ranges.
            Err(error) if matches!(error.kind(), ErrorKind::Io(UnexpectedEof | Unsupported)) => {
                let store = root.client.store.clone();
                let head = root.client.run(async move { store.head(&key).await });
                head.ok().filter(|meta| meta.size == 0).ok_or(error)?
            }
            meta => meta?,
        };
        Ok(Self { root, meta, start })
    }

    /// A weak entity tag does not promise the same bytes.
    pub(crate) fn into_source(self) -> (Box<dyn Source>, Version) {
        let tag = self.meta.e_tag.as_ref().filter(|tag| !tag.starts_with("W/"));
        let version = tag.map(|tag| Version::Remote(format!("{} {tag}", self.meta.size)));
        (Box::new(self), version.unwrap_or_default())
    }

    fn fetch(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let meta = get(&self.root, &self.meta.location, offset..offset + buffer.len() as u64, |piece| {
            if let Some(room) = buffer.split_off_mut(..piece.len()) {
                room.copy_from_slice(piece);
            }
        })?;
        // Mirrors of one file may differ in their dates, so an entity tag has the last word.
        let is_same = match &self.meta.e_tag {
            Some(_) => meta.e_tag == self.meta.e_tag,
            None => meta.last_modified == self.meta.last_modified,
        };
        if !is_same || meta.size != self.meta.size {
            return Err(io::Error::other("it changed while being read").into());
        }
        if !buffer.is_empty() {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(())
    }
}

impl Source for Object {
    fn size(&self) -> io::Result<u64> {
        Ok(self.meta.size)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.is_empty() || self.start.read_at(offset, buffer).is_ok() {
            return Ok(());
        }
        self.fetch(offset, buffer).map_err(io::Error::other::<Error>)
    }

    fn is_distant(&self) -> bool {
        true
    }
}
