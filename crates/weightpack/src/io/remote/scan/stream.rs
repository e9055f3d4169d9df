//! Reading on in one long reply, and dropping what lies between the pieces that are wanted.

use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::Result;
use crate::io::remote::ranges::Ranges;
use crate::io::remote::reply::{Body, bad_reply};
use crate::io::remote::retry::Attempt;

#[derive(Default)]
pub(super) struct Stream {
    /// `None` before the first read, and after a break.
    body: Option<Body>,
    /// Bytes that have arrived and are not used yet, and where they are in the file.
    unused: Bytes,
    position: u64,
}

impl Stream {
    /// Whether the next read needs no request.
    pub(super) fn is_open(&self) -> bool {
        self.body.is_some()
    }

    /// Fills `piece` from the start of `rest`, which is all that may yet be wanted. Pieces must come in order.
    pub(super) fn read(&mut self, file: &Ranges, rest: Range<u64>, piece: &mut [u8]) -> Result<()> {
        if self.read_on(file, rest.clone(), piece).is_ok() {
            return Ok(());
        }
        // A request of its own has the retries, and reports any error that lasts.
        *self = Self::default();
        file.request(rest.start, piece)
    }

    fn read_on(&mut self, file: &Ranges, rest: Range<u64>, piece: &mut [u8]) -> Attempt<()> {
        let (offset, end) = (rest.start, rest.start + piece.len() as u64);
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                self.position = offset;
                self.body.insert(file.client().try_once(|| file.body(rest.clone()))?)
            }
        };
        while self.position < end {
            if self.unused.is_empty() {
                let ended = || bad_reply("the server sent a shorter range");
                self.unused = body.next(file.client())?.ok_or_else(ended)?;
            }
            let stop = if self.position < offset { offset } else { end };
            let len = self.unused.len().min((stop - self.position) as usize);
            if let Some(at) = self.position.checked_sub(offset) {
                piece[at as usize..][..len].copy_from_slice(&self.unused[..len]);
            }
            self.unused.advance(len);
            self.position += len as u64;
        }
        Ok(())
    }
}
