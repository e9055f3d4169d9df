//! A decoded copy of a file of frames, for a caller that loads its tensors a few at a time.
//!
//! Frames can only be decoded from their start, so each such load would decode the whole file.

use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::formats::store::Store;
use crate::io::Spool;

/// The second load of a small part of the content makes the copy, in a temporary file that goes when the file is closed.
/// No thread waits for another: until the copy is whole, loads decode for themselves.
#[derive(Default)]
pub(crate) struct DecodedCopy {
    has_had_partial_load: AtomicBool,
    /// Whether a load is making the copy, has made it, or has found no room for it.
    is_claimed: AtomicBool,
    content: OnceLock<Box<Store<'static>>>,
}

impl DecodedCopy {
    /// The content, which has passed the file's checksums.
    pub(crate) fn get(&self) -> Option<&Store<'static>> {
        self.content.get().map(Box::as_ref)
    }

    /// Notes a load of a small part, and gives it a writer if it is the one to make the copy.
    pub(crate) fn note_partial_load(&self) -> Option<CopyWriter<'_>> {
        if !self.has_had_partial_load.swap(true, Relaxed) || self.is_claimed.swap(true, Relaxed) {
            return None;
        }
        Some(CopyWriter { copy: self, spool: Some(Spool::new().ok()?) })
    }
}

/// Takes the content in order. If there is no room for it, the load goes on without a copy.
pub(crate) struct CopyWriter<'a> {
    copy: &'a DecodedCopy,
    spool: Option<Spool>,
}

impl CopyWriter<'_> {
    pub(crate) fn write(&mut self, content: &[u8]) {
        self.spool.take_if(|spool| spool.write_all(content).is_err());
    }

    /// The whole content has been written, and has passed its checks. `name` is that of the file of frames.
    pub(crate) fn finish(mut self, name: &Path) {
        if let Some(spool) = self.spool.take()
            && let Ok(file) = spool.into_file()
            && let Ok(content) = Store::plain(name, file)
        {
            self.copy.content.get_or_init(|| Box::new(content));
        }
    }
}

impl Drop for CopyWriter<'_> {
    /// A load that is cancelled or fails leaves the making of the copy to a later one.
    fn drop(&mut self) {
        if self.spool.is_some() {
            self.copy.is_claimed.store(false, Relaxed);
        }
    }
}
