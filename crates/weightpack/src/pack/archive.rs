//! Writing encoded chunks in order, with duplicates found and the index's sections gathered.

use std::collections::{BTreeSet, HashMap};
use std::io::{Seek, Write};

use super::worker::{Encoded, Form, Worker};
use crate::archive::{ENTRY_LEN, Link, Links, Writer};
use crate::checkpoint::base;
use crate::formats::store::Store;
use crate::{Loss, Options, Report, Result};

/// A payload under this size is cheaper to repeat than to fetch from elsewhere in the file.
const MIN_DUPLICATE: usize = 1024;

pub(super) struct Archive<'a, W: Write> {
    store: &'a Store<'a>,
    writer: Writer<W>,
    /// For each length, hash and variant, the number and source offset of the first chunk that has them.
    originals: HashMap<(usize, u64, u64), (usize, u64)>,
    encoded_on_gpu: u64,
    pub(super) unrounded: BTreeSet<usize>,
    links: Links,
    loss: Loss,
    /// The sums of the rounded weights' squared errors, and of their squares.
    sums: (f64, f64),
}

impl<'a, W: Write + Seek> Archive<'a, W> {
    pub(super) fn new(store: &'a Store<'a>, sink: W, options: &Options) -> Result<Self> {
        let name = options.base.as_deref().map(base::display_name).unwrap_or_default();
        let bits = options.bits.unwrap_or_default();
        Ok(Self {
            store,
            writer: Writer::new(sink)?,
            originals: HashMap::new(),
            encoded_on_gpu: 0,
            unrounded: BTreeSet::new(),
            links: Links { name, ..Links::default() },
            loss: Loss { bits, bytes: 0, stored_bytes: 0, weights: 0, relative_error: 0.0 },
            sums: (0.0, 0.0),
        })
    }

    pub(super) fn append(&mut self, worker: &mut Worker<'_, '_>) -> Result<()> {
        self.encoded_on_gpu += std::mem::take(&mut worker.encoded_on_gpu);
        self.unrounded.extend(worker.unrounded.drain(..));
        for chunk in &worker.chunks {
            self.note(chunk);
            let key = (chunk.data.len(), chunk.hash);
            match self.original(chunk, &worker.data[chunk.data.clone()])? {
                Some(original) => self.writer.add_duplicate(key.0, original),
                None => {
                    let padded = &worker.payloads[chunk.padded.clone()];
                    self.writer.add(key, chunk.codec, chunk.payload_len, padded, chunk.checksum)?;
                }
            }
        }
        Ok(())
    }

    /// The number of an earlier chunk whose payload serves for this one.
    fn original(&mut self, chunk: &Encoded<'_>, data: &[u8]) -> Result<Option<usize>> {
        if chunk.payload_len < MIN_DUPLICATE {
            return Ok(None);
        }
        // A difference decodes alike only from the same payload.
        let variant = if matches!(chunk.form, Form::Exact) { 0 } else { chunk.checksum };
        let number = self.writer.next_number();
        let (original, start) =
            *self.originals.entry((data.len(), chunk.hash, variant)).or_insert((number, chunk.start));
        // Equal hashes are not proof.
        let is_same = original != number && self.store.read_file(start..start + data.len() as u64)? == data;
        Ok(is_same.then_some(original))
    }

    /// Enters the next chunk in the sections that it concerns.
    fn note(&mut self, chunk: &Encoded<'_>) {
        let len = chunk.data.len() as u64;
        match chunk.form {
            Form::Exact => {}
            Form::Difference { base, offset, digest } => {
                let Links { tensors, links, .. } = &mut self.links;
                if tensors.last().is_none_or(|last| last != base.name()) {
                    tensors.push(base.name().to_owned());
                }
                let (range, tensor) = (chunk.start..chunk.start + len, tensors.len() as u32 - 1);
                links.push(Link { chunk: self.writer.next_number() as u32, range, tensor, offset, digest });
            }
            Form::Lossy { weights, errors, squares, .. } => {
                self.loss.bytes += len;
                self.loss.stored_bytes += (chunk.padded.len() + ENTRY_LEN) as u64;
                self.loss.weights += weights;
                self.sums = (self.sums.0 + errors, self.sums.1 + squares);
            }
        }
    }

    pub(super) fn finish(self) -> Result<Report> {
        let relative_error = (self.sums.0 / self.sums.1.max(f64::MIN_POSITIVE)).sqrt();
        let loss = (self.loss.weights > 0).then_some(Loss { relative_error, ..self.loss });
        Ok(Report {
            files: 1,
            bytes: self.store.len(),
            stored_bytes: self.writer.finish(&self.links, loss)?,
            bytes_encoded_on_gpu: self.encoded_on_gpu,
            bytes_from_base: self.links.links.iter().map(|link| link.range.end - link.range.start).sum(),
            loss,
            ..Report::default()
        })
    }
}
