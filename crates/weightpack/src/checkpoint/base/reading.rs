//! Reading a base's bytes on one thread, through as many links of its chain as they need.

use weightpack_rans::filter::digest;

use super::{BaseBytes, BaseRef, MAX_LINKS, base_refs, chain};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::{Checkpoint, Error, ErrorKind, Isa, Result};

/// One chunk needs about one of each link. Links that were cut in different places could double that at every step.
const MAX_CHUNKS: usize = 8 * MAX_LINKS;

/// Fills `out`, which is no longer than a chunk, with a store's content from `start` on. `base` is the store's own.
pub(crate) fn read_content(bytes: BaseBytes<'_>, isa: Isa, out: &mut [u8]) -> Result<()> {
    Reading { isa, depth: 0, chunks: 0 }.content(bytes, out)
}

/// Fills `out` with the confirmed bytes that a chunk is a difference from, and returns where they were.
pub(super) fn read_base<'a>(
    base_ref: BaseRef<'a>,
    given: Option<&'a Checkpoint>,
    isa: Isa,
    out: &mut [u8],
) -> Result<BaseBytes<'a>> {
    Reading { isa, depth: 0, chunks: 0 }.base(base_ref, given, out)
}

struct Reading {
    isa: Isa,
    /// The links that are being followed.
    depth: usize,
    /// The differences that have been decoded.
    chunks: usize,
}

impl Reading {
    fn base<'a>(
        &mut self,
        base_ref: BaseRef<'a>,
        given: Option<&'a Checkpoint>,
        out: &mut [u8],
    ) -> Result<BaseBytes<'a>> {
        let mut last_error = None;
        for candidate in base_ref.candidates(given)? {
            last_error = Some(match self.content(candidate, out) {
                Ok(()) if digest(self.isa, out) == base_ref.link.digest => return Ok(candidate),
                Ok(()) if given.is_some() => base_ref.differs("the one given"),
                Ok(()) => base_ref.differs(candidate.store.name.display()),
                Err(error) if error.kind() == ErrorKind::WrongBase => error,
                Err(error) => return Err(error),
            });
        }
        Err(last_error.expect("there is a candidate"))
    }

    fn content(&mut self, BaseBytes { store, start, base }: BaseBytes<'_>, out: &mut [u8]) -> Result<()> {
        let end = start + out.len() as u64;
        let place = |position: u64| (position.clamp(start, end) - start) as usize;
        let mut done = 0;
        for base_ref in base_refs(store, start..end) {
            let chunk = &base_ref.link.range;
            let wanted = place(chunk.start)..place(chunk.end);
            read_unlinked(store, start + done as u64, &mut out[done..wanted.start])?;
            done = wanted.end;
            if wanted.len() == base_ref.len() {
                self.difference(base_ref, base, &mut out[wanted])?;
            } else {
                let mut whole = vec![0; base_ref.len()];
                self.difference(base_ref, base, &mut whole)?;
                let skipped = start.saturating_sub(chunk.start) as usize;
                out[wanted.clone()].copy_from_slice(&whole[skipped..][..wanted.len()]);
            }
        }
        read_unlinked(store, start + done as u64, &mut out[done..])
    }

    /// Decodes a whole chunk that has a link.
    fn difference(
        &mut self,
        base_ref: BaseRef<'_>,
        given: Option<&Checkpoint>,
        out: &mut [u8],
    ) -> Result<()> {
        let store = base_ref.store;
        self.chunks += 1;
        if self.depth == MAX_LINKS {
            return Err(chain::too_long().in_file(&store.name));
        }
        if self.chunks > MAX_CHUNKS {
            let cause = format_args!("one chunk of its chain needs over the limit of {MAX_CHUNKS} others");
            return Err(Error::new(ErrorKind::OverLimit, cause).in_file(&store.name));
        }
        self.depth += 1;
        let read = self.base(base_ref, given, out);
        self.depth -= 1;
        read?;
        let entry = base_ref.entry();
        let padded = store.read_file(entry.offset..entry.offset + entry.padded_len() as u64)?;
        let decoded =
            entry.check(&padded).and_then(|payload| entry.codec.decode_in_place(self.isa, payload, out));
        decoded.map_err(|error| store.name_tensor_at(error, entry.start)).in_file(&store.name)
    }
}

fn read_unlinked(store: &Store<'_>, start: u64, out: &mut [u8]) -> Result<()> {
    if store.index.is_none() {
        return store.read_at(start, out);
    }
    out.copy_from_slice(&store.read(start..start + out.len() as u64)?);
    Ok(())
}
