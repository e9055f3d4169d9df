//! Turning a batch's items into the GPU's work, and its verdict on them into an error.

use weightpack_cuda::rans::{self, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Gpu, filter, sparse};
use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;
use weightpack_rans::sparse::Changes;

use super::plan::{FILTER_SCRATCH, Item, Span};
use crate::archive::{ChunkCodec, Entry};
use crate::checkpoint::base::base_refs;
use crate::formats::store::Store;
use crate::{Error, ErrorKind, GpuLoader, Result};

/// The readers' cores limit a load, so the GPU takes the checksum of a payload of at least this length.
const MIN_LEN_CHECKED_ON_GPU: usize = 16 << 10;

fn is_checked_on_gpu(entry: &Entry) -> bool {
    matches!(entry.codec, ChunkCodec::Rans | ChunkCodec::Stored | ChunkCodec::Filtered)
        && entry.padded_len() >= MIN_LEN_CHECKED_ON_GPU
}

/// A chunk whose checksum the GPU takes.
struct Unchecked<'a> {
    entry: &'a Entry,
    /// Its payload's offset in the slot.
    at: usize,
    /// The first byte of the source that is wanted of it.
    position: u64,
}

/// What is needed to report on the chunks in a slot.
#[derive(Default)]
pub(super) struct Chunks<'a> {
    /// For each coded chunk, the first byte of the source that is wanted of it.
    positions: Vec<u64>,
    unchecked: Vec<Unchecked<'a>>,
}

impl Chunks<'_> {
    /// Waits for the GPU to finish them, and fails if it found one damaged.
    pub(super) fn wait_and_check(&mut self, store: &Store<'_>, slot: &mut Slot) -> Result<()> {
        self.confirm_checksums(store, slot)?;
        if let Some(&failed) = slot.finish()?.first() {
            return Err(
                store.name_tensor_at(weightpack_rans::Error::BAD_STREAM.into(), self.positions[failed])
            );
        }
        self.positions.clear();
        Ok(())
    }

    /// The GPU says only that some checksum is wrong. It still has the bytes to find which.
    fn confirm_checksums(&mut self, store: &Store<'_>, slot: &mut Slot) -> Result<()> {
        let unchecked = self.unchecked.drain(..);
        if unchecked.len() == 0 || slot.has_right_checksums()? {
            return Ok(());
        }
        let input = slot.received()?;
        for Unchecked { entry, at, position } in unchecked {
            entry.check(&input[at..]).map_err(|error| store.name_tensor_at(error, position))?;
        }
        Err(Error::new(ErrorKind::Gpu, "the GPU took a wrong checksum of a sound chunk"))
    }
}

/// The work of one launch, and of one more each for filtered and for sparse chunks.
pub(super) struct Tasks<'a> {
    store: &'a Store<'a>,
    inner: rans::Batch<'a>,
    filters: filter::Batch,
    sparse: sparse::Batch<'a>,
    /// Where filtered chunks are decoded, if the batch has any.
    scratch: Option<&'a DeviceBuffer>,
    scratch_used: usize,
}

impl<'a> Tasks<'a> {
    pub(super) fn new(gpu: &'a Gpu, store: &'a Store<'a>, scratch: Option<&'a DeviceBuffer>) -> Self {
        Self {
            store,
            inner: rans::Batch::new(gpu),
            filters: filter::Batch::default(),
            sparse: sparse::Batch::new(gpu),
            scratch,
            scratch_used: 0,
        }
    }

    /// Adds an item, given the bytes that were read for it, unless the scratch is full.
    pub(super) fn add<'b: 'a>(
        &mut self,
        item: &Item<'b, DeviceSlice<'b>>,
        padded: &[u8],
        chunks: &mut Chunks<'b>,
    ) -> Result<bool> {
        let (span, position) = (item.span, item.position());
        let added = match span {
            Span::Chunk(entry) if is_checked_on_gpu(entry) => {
                self.inner.add_check(item.staged.start, entry.padded_len(), entry.checksum);
                chunks.unchecked.push(Unchecked { entry, at: item.staged.start, position });
                // Parsing is safe on any bytes. If it fails, a wrong checksum is the better explanation.
                let added = self.add_payload(item, span.unchecked_payload(padded));
                added.map_err(|error| span.payload(padded).err().unwrap_or(error))
            }
            _ => span.payload(padded).and_then(|payload| self.add_payload(item, payload)),
        };
        let coded = added.map_err(|error| self.store.name_tensor_at(error, position))?;
        chunks.positions.extend(std::iter::repeat_n(position, coded.unwrap_or(0)));
        Ok(coded.is_some())
    }

    /// Queues the work. The payloads take the first `used` bytes of the slot.
    pub(super) fn submit(mut self, loader: &GpuLoader, slot: &mut Slot, mut used: usize) -> Result<()> {
        let mut changes = None;
        if !self.sparse.is_empty() {
            let staged = loader.sparse()?.stage(&self.sparse, slot, &mut self.inner, used)?;
            used = changes.insert(staged).used();
        }
        if self.filters.is_empty() {
            slot.submit(&self.inner)?;
        } else {
            loader.filters()?.submit(slot, &mut self.inner, &self.filters, used)?;
        }
        Ok(changes.map_or(Ok(()), |changes| changes.apply(slot))?)
    }

    /// Returns the number of coded chunks that the item has, or `None` if the scratch is full.
    fn add_payload(&mut self, item: &Item<'a, DeviceSlice<'a>>, payload: &[u8]) -> Result<Option<usize>> {
        let len = item.span.len();
        let at = item.staged.start;
        Ok(Some(match item.span.codec() {
            // These have kernels of their own.
            ChunkCodec::Zstd | ChunkCodec::Lz4 => 0,
            ChunkCodec::Sparse => {
                let changes = Changes::parse(payload, len)?;
                // Each target is the whole chunk, and holds its base: `gpu_base` has seen to both.
                for &(offset, target) in &item.pieces {
                    assert!(offset == 0 && target.len() == len, "a sparse chunk is applied whole");
                    self.sparse.add(&changes, at, target)?;
                }
                0
            }
            ChunkCodec::Stored => {
                for &(offset, target) in &item.pieces {
                    self.inner.add_copy(at + offset, target)?;
                }
                0
            }
            ChunkCodec::Rans => {
                self.inner.add_chunk(&Chunk::parse(payload, len)?, at, item.pieces.iter().copied())?;
                1
            }
            ChunkCodec::Filtered => {
                let chunk = Filtered::parse(payload, len)?;
                chunk.expect_base(base_refs(self.store, item.span.range()).next().is_some())?;
                let place = match filter::Batch::in_place(&chunk, &item.pieces) {
                    Some(target) => target,
                    None if self.scratch_used + len > FILTER_SCRATCH => return Ok(None),
                    None => {
                        let free = self.scratch.expect("filtered items get one").slice(self.scratch_used..);
                        self.scratch_used += len.next_multiple_of(16);
                        free.slice(..len)
                    }
                };
                self.filters.add(&mut self.inner, (&chunk, at), place, &item.pieces)?;
                chunk.inner().len()
            }
        }))
    }
}
