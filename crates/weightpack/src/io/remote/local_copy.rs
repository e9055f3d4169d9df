//! All of a remote file in a temporary one, by a few long requests side by side.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::ranges::Ranges;
use crate::io::local_file::has_room_for;
use crate::io::{Spool, write_at};
use crate::{Result, Source, workers};

const MAX_REQUESTS: u64 = 8;
const MIN_REQUEST_LEN: u64 = 32 << 20;

/// The lengths of all the copies that this process has, as of a model's shards.
static HELD: AtomicU64 = AtomicU64::new(0);

pub(super) struct LocalCopy {
    file: File,
    len: u64,
}

impl LocalCopy {
    /// An empty one, unless it cannot be made, or the copies would together take over half of the room that is left.
    pub(super) fn with_room_for(len: u64) -> Option<Self> {
        let file = Spool::new().and_then(Spool::into_file).ok().filter(has_room_for)?;
        let room = free_space(&file) / 2;
        HELD.fetch_update(Relaxed, Relaxed, |held| held.checked_add(len).filter(|&all| all <= room)).ok()?;
        Some(Self { file, len })
    }

    /// Says whether it could all be written. Only a fault of the download is an error.
    pub(super) fn fill(&self, from: &Ranges) -> Result<bool> {
        let requests = self.len.div_ceil(MIN_REQUEST_LEN).clamp(1, MAX_REQUESTS);
        let part_len = self.len.div_ceil(requests);
        let (has_failed, is_unwritable) = (AtomicBool::new(false), AtomicBool::new(false));
        let write = |offset, piece: &[u8]| {
            if has_failed.load(Relaxed) {
                return Err(io::Error::from(io::ErrorKind::Interrupted).into());
            }
            Ok(write_at(&self.file, offset, piece).inspect_err(|_| is_unwritable.store(true, Relaxed))?)
        };
        let filled = workers::run(requests as usize, 0..requests, |parts| {
            for start in parts.map(|part| part * part_len) {
                // The first failure stops the other parts, and is the one that is told.
                if let Err(error) = from.receive(start..self.len.min(start + part_len), write)
                    && !has_failed.swap(true, Relaxed)
                {
                    return Err(error);
                }
            }
            Ok(())
        });
        if is_unwritable.into_inner() { Ok(false) } else { filled.map(|()| true) }
    }

    pub(super) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_at(offset, buffer)
    }
}

impl Drop for LocalCopy {
    fn drop(&mut self) {
        HELD.fetch_sub(self.len, Relaxed);
    }
}

#[cfg(unix)]
fn free_space(file: &File) -> u64 {
    rustix::fs::fstatvfs(file).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Here only a write that fails shows that there is no room.
#[cfg(not(unix))]
fn free_space(_: &File) -> u64 {
    u64::MAX
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn copies_share_half_of_the_free_space() {
        let third = free_space(&Spool::new().unwrap().into_file().unwrap()) / 3;
        let first = LocalCopy::with_room_for(third).unwrap();
        assert!(LocalCopy::with_room_for(third).is_none());
        drop(first);
        assert!(LocalCopy::with_room_for(third).is_some());
    }
}
