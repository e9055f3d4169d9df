//! Writing encoded chunks in order, with duplicates found and the index's sections gathered.

use std::collections::{BTreeSet, HashMap};
use std::io::{Seek, Write};
use std::path::Path;

use super::base_links::BaseLinks;
use super::worker::{Encoded, Form, MIN_DUPLICATE_LEN, Sha256Digest, Worker};
use crate::archive::{ENTRY_LEN, HeaderCopies, NewChunk, Writer};
use crate::formats::store::Store;
use crate::{Checkpoint, Loss, Options, Report, Result};

/// What chunks must have in common for one to be a duplicate of another.
#[derive(PartialEq, Eq, Hash)]
struct DuplicateKey {
    len: usize,
    hash: u64,
    /// Zero for an exact chunk. Others decode alike only from the same payload.
    payload_checksum: u64,
}

/// The first chunk with some key.
#[derive(Clone, Copy)]
struct Original {
    number: usize,
    /// Its offset in the source.
    start: u64,
    digest: Option<Sha256Digest>,
}

pub(super) struct ArchiveBuilder<'a, W: Write> {
    store: &'a Store<'a>,
    writer: Writer<W>,
    originals: HashMap<DuplicateKey, Original>,
    encoded_on_gpu: u64,
    /// The regions with values that could not be rounded.
    pub(super) unrounded: BTreeSet<usize>,
    links: BaseLinks,
    loss: Loss,
    /// The sum of the rounded weights' squared errors.
    errors: f64,
    /// The sum of their squares.
    squares: f64,
}

impl<'a, W: Write + Seek> ArchiveBuilder<'a, W> {
    pub(super) fn new(store: &'a Store<'a>, sink: W, options: &Options) -> Result<Self> {
        let bits = options.bits.unwrap_or_default();
        Ok(Self {
            store,
            writer: Writer::new(sink)?,
            originals: HashMap::new(),
            encoded_on_gpu: 0,
            unrounded: BTreeSet::new(),
            links: BaseLinks::default(),
            loss: Loss { bits, bytes: 0, stored_bytes: 0, weights: 0, relative_error: 0.0 },
            errors: 0.0,
            squares: 0.0,
        })
    }

    /// Writes the run of chunks that a worker has encoded.
    pub(super) fn append(&mut self, worker: &mut Worker<'_>) -> Result<()> {
        self.encoded_on_gpu += std::mem::take(&mut worker.encoded_on_gpu);
        self.unrounded.extend(worker.unrounded.drain(..));
        for chunk in &worker.chunks {
            self.add_to_sections(chunk);
            match self.find_original(chunk)? {
                Some(original) => self.writer.add_duplicate(chunk.len, original),
                None => self.writer.add(NewChunk {
                    len: chunk.len,
                    hash: chunk.hash,
                    codec: chunk.codec,
                    payload_len: chunk.payload_len,
                    padded: &worker.payloads[chunk.padded.clone()],
                    padded_checksum: chunk.checksum,
                })?,
            }
        }
        Ok(())
    }

    /// The number of an earlier chunk whose payload serves for this one.
    fn find_original(&mut self, chunk: &Encoded<'_>) -> Result<Option<usize>> {
        if chunk.payload_len < MIN_DUPLICATE_LEN {
            return Ok(None);
        }
        let payload_checksum = if matches!(chunk.form, Form::Exact) { 0 } else { chunk.checksum };
        let key = DuplicateKey { len: chunk.len, hash: chunk.hash, payload_checksum };
        let this = Original { number: self.writer.next_number(), start: chunk.start, digest: chunk.digest };
        let original = *self.originals.entry(key).or_insert(this);
        if original.number == this.number {
            return Ok(None);
        }
        // Two chunks can be made to have the same key, so it is no proof.
        let read = |start: u64| self.store.read_file(start..start + chunk.len as u64);
        let is_same = match original.digest {
            Some(_) => original.digest == this.digest,
            None => read(original.start)? == read(chunk.start)?,
        };
        Ok(is_same.then_some(original.number))
    }

    /// Enters the next chunk in the links to the base, or in the loss.
    fn add_to_sections(&mut self, chunk: &Encoded<'_>) {
        let len = chunk.len as u64;
        match chunk.form {
            Form::Exact => {}
            Form::Delta { base, offset, digest } => {
                self.links.add(
                    self.writer.next_number(),
                    chunk.start..chunk.start + len,
                    base,
                    offset,
                    digest,
                );
            }
            Form::Lossy { weights, errors, squares, .. } => {
                self.loss.bytes += len;
                self.loss.stored_bytes += (chunk.padded.len() + ENTRY_LEN) as u64;
                self.loss.weights += weights;
                self.errors += errors;
                self.squares += squares;
            }
        }
    }

    /// `place` is where the archive will lie, if that is on this machine.
    pub(super) fn finish(
        self,
        base: Option<&Checkpoint>,
        place: Option<&Path>,
        headers: &HeaderCopies,
    ) -> Result<Report> {
        let links = self.links.finish(base, place)?;
        let relative_error = (self.errors / self.squares.max(f64::MIN_POSITIVE)).sqrt();
        let loss = (self.loss.weights > 0).then_some(Loss { relative_error, ..self.loss });
        Ok(Report {
            files: 1,
            bytes: self.store.len(),
            stored_bytes: self.writer.finish(&links, loss, headers)?,
            bytes_encoded_on_gpu: self.encoded_on_gpu,
            bytes_from_base: links.links.iter().map(|link| link.range.end - link.range.start).sum(),
            loss,
            ..Report::default()
        })
    }
}
