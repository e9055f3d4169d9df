//! All of a remote file in a temporary one, by a few long requests side by side.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::ranges::Ranges;
use crate::io::{Spool, write_at};
use crate::{Result, Source, workers};

const MAX_REQUESTS: u64 = 8;
const MIN_REQUEST_LEN: u64 = 32 << 20;

pub(super) struct LocalCopy(File);

impl LocalCopy {
    /// An empty one, unless it cannot be made or would take over half of the room that is left.
    pub(super) fn with_room_for(len: u64) -> Option<Self> {
        let file = Spool::new().and_then(Spool::into_file).ok()?;
        (len <= free_space(&file) / 2).then_some(Self(file))
    }

    /// Says whether it could all be written. Only a fault of the download is an error.
    pub(super) fn fill(&self, file: &Ranges) -> Result<bool> {
        let requests = file.size.div_ceil(MIN_REQUEST_LEN).clamp(1, MAX_REQUESTS);
        let len = file.size.div_ceil(requests);
        let is_unwritable = AtomicBool::new(false);
        let filled = workers::run(requests as usize, (0..requests).map(|number| number * len), |starts| {
            for start in starts {
                file.receive(start..file.size.min(start + len), |offset, piece| {
                    Ok(write_at(&self.0, offset, piece)
                        .inspect_err(|_| is_unwritable.store(true, Relaxed))?)
                })?;
            }
            Ok(())
        });
        if is_unwritable.into_inner() { Ok(false) } else { filled.map(|()| true) }
    }

    pub(super) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, buffer)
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
