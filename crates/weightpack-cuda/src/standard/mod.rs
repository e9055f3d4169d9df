//! Zstandard and LZ4 on the GPU, a batch at a time.
//!
//! Each item's input and output may be in host or device memory, at any alignment. A call queues its work on the
//! stream that it is given, waits for it, and returns a result for each item.
//!
//! ```no_run
//! use weightpack_cuda::Gpu;
//! use weightpack_cuda::standard::{Codec, Format, Item};
//!
//! let gpu = Gpu::open(0)?;
//! let frame = weightpack_zstd::compress(&[7; 1000], 3);
//! let out = gpu.allocate(1000)?;
//! let mut items = [Item::new(&frame[..], out.slice(..))];
//! let results = Codec::new(&gpu).decompress(Format::Zstd, &mut items, &gpu.default_stream())?;
//! assert_eq!(results, [Ok(1000)]);
//! # Ok::<(), weightpack_cuda::Error>(())
//! ```

mod decode;
mod encode;
mod error;
mod item;
mod kernels;
mod scratch;
mod transfer;

use std::sync::Arc;

pub use decode::{Dictionary, StreamDecoder};
pub use encode::compress_bound;
pub use error::ItemError;
pub use item::{Format, Input, Item, Output};
pub(crate) use transfer::{receive_vec, send};

use once_cell::sync::OnceCell;

use crate::module::Kernel;
use crate::{DeviceBuffer, DeviceSlice, Gpu, Result, Stream};
use kernels::Kernels;
use scratch::{Budget, Pool, Scratch};

/// The length of an item's output, or why it has none.
pub type ItemResult = std::result::Result<usize, ItemError>;

/// The codecs on one GPU. Any number of threads may call at once.
///
/// Clones share their kernels and scratch, so a clone with other settings costs nothing. Scratch grows to what
/// calls need, is reused, and is freed with the last clone.
#[derive(Clone, Debug)]
pub struct Codec {
    shared: Arc<Shared>,
    budget: Budget,
    verify_checksums: bool,
    dictionary: Option<Arc<DeviceBuffer>>,
}

#[derive(Debug)]
struct Shared {
    kernels: Kernels,
    pool: Pool,
    no_dictionary: OnceCell<DeviceBuffer>,
}

impl Codec {
    /// The least that [`Codec::scratch_limit`] can be set to: 4 MiB.
    pub const MIN_SCRATCH_LIMIT: usize = 4 << 20;

    /// Makes a codec that verifies checksums and has no dictionary. Kernels are loaded when first used.
    pub fn new(gpu: &Gpu) -> Self {
        let shared =
            Shared { kernels: Kernels::new(gpu), pool: Pool::default(), no_dictionary: OnceCell::new() };
        Self { shared: Arc::new(shared), budget: Budget::DEFAULT, verify_checksums: true, dictionary: None }
    }

    /// Caps the device memory that one call uses for itself. A smaller cap means more rounds of less work.
    ///
    /// A Zstandard or LZ4 frame streams through any cap that leaves room for one of its blocks. A bare LZ4 block
    /// in host memory, and a host output that is decoded into, must fit whole in 7/16 of the cap.
    ///
    /// # Panics
    ///
    /// If `bytes` is under [`Codec::MIN_SCRATCH_LIMIT`].
    #[must_use]
    pub fn scratch_limit(self, bytes: usize) -> Self {
        assert!(bytes >= Self::MIN_SCRATCH_LIMIT, "the scratch limit must be at least 4 MiB");
        Self { budget: Budget::capped(bytes), ..self }
    }

    /// Whether to verify the checksums of content and blocks, where frames have them.
    #[must_use]
    pub fn verify_checksums(self, verify_checksums: bool) -> Self {
        Self { verify_checksums, ..self }
    }

    /// Copies a dictionary to the GPU, and decodes Zstandard frames with it.
    pub fn dictionary(self, dictionary: &Dictionary) -> Result<Self> {
        let image = self.gpu().upload(&dictionary.image)?;
        Ok(Self { dictionary: Some(Arc::new(image)), ..self })
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        self.shared.kernels.gpu()
    }

    /// Decodes each item's input to the start of its output.
    ///
    /// The outer error is the GPU's. An item that fails leaves the contents of its own output unspecified, and
    /// affects no other.
    pub fn decompress(
        &self,
        format: Format,
        items: &mut [Item<'_>],
        stream: &Stream,
    ) -> Result<Vec<ItemResult>> {
        self.call(items, stream, |items, scratch| decode::decode(self, format, items, true, stream, scratch))
    }

    /// The length that each input decodes to, whether it declares one or not. An input may pass here and still
    /// fail to decode.
    pub fn decompressed_lens(
        &self,
        format: Format,
        inputs: &[Input<'_>],
        stream: &Stream,
    ) -> Result<Vec<ItemResult>> {
        let mut items: Vec<_> = inputs.iter().map(|&input| Item::new(input, Output::Host(&mut []))).collect();
        self.call(&mut items, stream, |items, scratch| {
            decode::decode(self, format, items, false, stream, scratch)
        })
    }

    /// Encodes each item's input as one Zstandard frame, which declares its size and has no checksum. An output
    /// of [`compress_bound`] bytes is always enough.
    pub fn compress(&self, items: &mut [Item<'_>], stream: &Stream) -> Result<Vec<ItemResult>> {
        self.call(items, stream, |items, scratch| encode::encode(self, items, stream, scratch))
    }

    /// The bytes of device memory that are kept for later calls.
    pub fn scratch_len(&self) -> usize {
        self.shared.pool.len()
    }

    /// Frees the scratch that no call is using.
    pub fn release_scratch(&self) {
        self.shared.pool.clear();
    }

    fn call<'a, T>(
        &self,
        items: &mut [Item<'a>],
        stream: &Stream,
        work: impl FnOnce(&mut [Item<'a>], &mut Scratch) -> Result<T>,
    ) -> Result<T> {
        self.gpu().expect_same(stream.gpu())?;
        let on_device = items.iter().flat_map(|item| [item.input.on_device(), item.output.on_device()]);
        on_device.flatten().try_for_each(|slice| self.gpu().expect_same(slice.gpu()))?;
        let mut scratch = self.shared.pool.take(self.budget);
        let result = work(items, &mut scratch);
        // Even after an error, nothing may go on using the caller's memory or the scratch.
        let idle = stream.synchronize();
        if result.is_ok() {
            self.shared.pool.put_back(scratch, self.budget);
        }
        idle.and(result)
    }

    /// Lends the blob module its kernel and `len` bytes of scratch, and then waits for the stream.
    pub(crate) fn with_scale_kernel(
        &self,
        len: usize,
        stream: &Stream,
        work: impl FnOnce(&Kernel, DeviceSlice<'_>) -> Result<()>,
    ) -> Result<()> {
        self.call(&mut [], stream, |_, scratch| {
            let [room] = scratch.staging.carve(self.gpu(), [len], self.budget.staging)?;
            work(self.shared.kernels.scale()?, room)
        })
    }

    fn dictionary_address(&self) -> Result<u64> {
        let none = || self.gpu().upload(&Dictionary::raw(&[]).image);
        Ok(match &self.dictionary {
            Some(image) => image.address(),
            None => self.shared.no_dictionary.get_or_try_init(none)?.address(),
        })
    }
}
