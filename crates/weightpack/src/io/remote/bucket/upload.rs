//! Writing an object by position, with each part sent as soon as it is full.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use bytes::Bytes;

use super::Object;
use super::parts::{Multipart, SentParts};
use crate::io::remote::retry::MIN_PROGRESS;
use crate::workers::lock;
use crate::{Error, ErrorKind, Result};

/// How many parts have each length. An object may have 10,000, and its length is not known at the start.
const PART_LENS: [(usize, u64); 6] = [
    (5000, 8 << 20),
    (1000, 16 << 20),
    (1000, 32 << 20),
    (1000, 64 << 20),
    (1000, 128 << 20),
    (1000, 256 << 20),
];

/// The number of the part that holds this byte, and all the bytes that it holds.
fn part_at(offset: u64) -> Result<(usize, Range<u64>)> {
    let (mut first_number, mut first_byte) = (0, 0);
    for (count, len) in PART_LENS {
        let within = (offset - first_byte) / len;
        if within < count as u64 {
            let start = first_byte + within * len;
            return Ok((first_number + within as usize, start..start + len));
        }
        first_number += count;
        first_byte += count as u64 * len;
    }
    let cause = format!("it is over the limit of {} GiB for an object in a store", first_byte >> 30);
    Err(Error::new(ErrorKind::OverLimit, cause))
}

/// An object that is being written. Each byte is written once, in roughly rising order. The first part is sent last, so
/// a header there may be written again.
pub(crate) struct Upload {
    object: Object,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    len: u64,
    /// Where [`Write`](std::io::Write) goes on.
    position: u64,
    /// Every part that has been written to, by its number.
    parts: BTreeMap<usize, Part>,
    multipart: Option<Multipart>,
    /// After it a part is missing, so all later calls fail too.
    failure: Option<Error>,
}

#[derive(Default)]
struct Part {
    bytes: Vec<u8>,
    written: usize,
    is_sent: bool,
}

impl Upload {
    pub(crate) fn new(object: Object) -> Self {
        Self { object, state: Mutex::default() }
    }

    pub(crate) fn position(&self) -> u64 {
        lock(&self.state).position
    }

    pub(crate) fn set_position(&self, position: u64) {
        lock(&self.state).position = position;
    }

    pub(crate) fn len(&self) -> u64 {
        lock(&self.state).len
    }

    pub(crate) fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut state = lock(&self.state);
        if state.failure.is_none() {
            state.failure = state.write_at(&self.object, offset, bytes).err();
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Starts to send what remains. An object of one part stays in memory if it has at most `max_held` bytes.
    pub(crate) fn close(self, max_held: u64) -> Result<Staged> {
        let state = &mut *lock(&self.state);
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        let (object, len) = (self.object.clone(), state.len);
        let (_, first) = part_at(0)?;
        let bytes = &mut state.parts.entry(0).or_default().bytes;
        bytes.resize(len.min(first.end) as usize, 0);
        if len <= first.end.min(max_held) {
            bytes.shrink_to_fit();
            return Ok(Staged { object, len, start: std::mem::take(bytes).into(), multipart: None });
        }
        let start = Bytes::copy_from_slice(&bytes[..bytes.len().min(MIN_PROGRESS)]);
        let mut offset = 0;
        while offset < len {
            let (number, range) = part_at(offset)?;
            let part = state.parts.entry(number).or_default();
            if !part.is_sent {
                part.bytes.resize((range.end.min(len) - range.start) as usize, 0);
                state.send(&object, number)?;
            }
            offset = range.end;
        }
        Ok(Staged { object, len, start, multipart: state.multipart.take() })
    }
}

impl State {
    fn write_at(&mut self, object: &Object, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (number, range) = part_at(offset)?;
            let (start, part_len) = ((offset - range.start) as usize, (range.end - range.start) as usize);
            let (piece, rest) = bytes.split_at(bytes.len().min(part_len - start));
            let part = self.parts.entry(number).or_default();
            if part.is_sent {
                return Err(Error::new(
                    ErrorKind::BadArgument,
                    "bytes that a store has been sent cannot change",
                ));
            }
            part.bytes.reserve_exact(part_len - part.bytes.len());
            if start >= part.bytes.len() {
                part.bytes.resize(start, 0);
                part.bytes.extend_from_slice(piece);
            } else {
                part.bytes.resize(part.bytes.len().max(start + piece.len()), 0);
                part.bytes[start..][..piece.len()].copy_from_slice(piece);
            }
            part.written += piece.len();
            if number > 0 && part.written >= part_len && part.bytes.len() == part_len {
                self.send(object, number)?;
            }
            (offset, bytes) = (offset + piece.len() as u64, rest);
            self.len = self.len.max(offset);
        }
        Ok(())
    }

    fn send(&mut self, object: &Object, number: usize) -> Result<()> {
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            None => self.multipart.insert(Multipart::begin(object)?),
        };
        let part = self.parts.entry(number).or_default();
        part.is_sent = true;
        multipart.send(number, std::mem::take(&mut part.bytes).into())
    }
}

/// An object that has been written, and that no reader can see yet. Dropped, it leaves nothing.
pub(crate) struct Staged {
    object: Object,
    len: u64,
    /// All its bytes if there is no multipart upload, and otherwise its first.
    start: Bytes,
    multipart: Option<Multipart>,
}

impl Staged {
    /// One that a process left when it stopped. It has `parts` unless `start` is all of it. Dropped, it stays as it is.
    pub(in crate::io::remote) fn resume(
        object: Object,
        len: u64,
        start: Bytes,
        parts: Option<SentParts>,
        may_be_complete: bool,
    ) -> Self {
        let multipart = parts.map(|parts| Multipart::resume(&object, parts, may_be_complete));
        Self { object, len, start, multipart }
    }

    /// What the store has of it, once that has been waited for.
    pub(in crate::io::remote) fn parts(&self) -> Option<SentParts> {
        self.multipart.as_ref().map(Multipart::sent)
    }

    pub(in crate::io::remote) fn len(&self) -> u64 {
        self.len
    }

    /// At least its first 16 KiB, if it has as many.
    pub(crate) fn start(&self) -> &Bytes {
        &self.start
    }

    /// Whether all its bytes are still in memory, and none with the store.
    pub(crate) fn is_held(&self) -> bool {
        self.multipart.is_none()
    }

    /// Waits until only a short request remains to be made, unless it is held in memory.
    pub(crate) fn wait(&mut self) -> Result<()> {
        self.multipart.as_mut().map_or(Ok(()), Multipart::wait)
    }

    /// Makes it appear, whole.
    pub(crate) fn commit(mut self, overwrite: bool) -> Result<()> {
        match &mut self.multipart {
            Some(multipart) => multipart.complete(overwrite, self.len, &self.start),
            None => self.object.put(self.start, overwrite),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_adjoin_and_are_as_many_as_a_store_allows() {
        let (mut offset, mut count) = (0, 0);
        while let Ok((number, range)) = part_at(offset) {
            assert_eq!((number, range.start), (count, offset));
            assert_eq!(part_at(range.end - 1).unwrap(), (number, range.clone()));
            (offset, count) = (range.end, count + 1);
        }
        assert_eq!((count, offset >> 30), (10_000, 523));
    }
}
