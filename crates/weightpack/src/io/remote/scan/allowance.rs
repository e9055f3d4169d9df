//! Keeping the opening of a file to a few requests. One whose headers would take more is downloaded whole.

use std::path::{Path, PathBuf};

use crate::io::remote::local_copy::LocalCopy;
use crate::io::remote::ranges::Ranges;
use crate::{Result, printable};

/// What any file is allowed.
const REQUESTS: u64 = 11;
/// It is allowed one more for each stretch of this length, so that a few huge tensors are not downloaded to be listed.
const LEN_FOR_A_REQUEST: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Allowance {
    /// The file that is being opened. Without one there is no limit.
    name: Option<PathBuf>,
    used: u64,
}

impl Allowance {
    pub(super) fn for_opening(name: &Path) -> Self {
        Self { name: Some(name.to_owned()), used: 0 }
    }

    /// Says whether to make so many more requests. If not, the file now has a local copy.
    pub(super) fn grants(&mut self, file: &Ranges, requests: usize) -> Result<bool> {
        self.used += requests as u64;
        let is_spent = self.used > REQUESTS + file.size / LEN_FOR_A_REQUEST;
        let Some(name) = self.name.take_if(|_| is_spent) else { return Ok(true) };
        let Some(copy) = LocalCopy::with_room_for(file.size) else { return Ok(true) };
        log::warn!(
            "{}: its headers lie between its tensors, so its {} MB are downloaded to open it",
            printable(name.display()),
            file.size.div_ceil(1_000_000)
        );
        Ok(!file.download_to(copy)?)
    }
}
