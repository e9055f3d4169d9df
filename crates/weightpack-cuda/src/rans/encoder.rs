//! Encoding chunks that are in device memory.

use bytemuck::{Pod, Zeroable};
use weightpack_rans::layout::{ALIGNMENT, GROUP};

use crate::module::{Grid, Kernel, Module};
use crate::{DeviceBuffer, DeviceSlice, Gpu, PinnedBuffer, Result, Stream};

// These mirror the kernel's source.
const THREADS: u32 = 512;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
const MOST_BLOCKS: usize = 24;
const SCRATCH_PER_BLOCK: usize = 16 << 10;
const WARPS: u32 = THREADS / 32;
const LEAST_SHARE: u32 = 848;
/// The shared memory that a block of threads takes besides its warps' shares, rounded up.
const STATIC_SHARED: u32 = 34 << 10;

/// A share of this size holds half the words of a block of bf16. More costs as much L1 cache as it gains.
const AMPLE_SHARE: u32 = 2048;
/// The widths of values that have a kernel.
const WIDTHS: [u32; 3] = [1, 2, 4];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
struct Job {
    source: u64,
    /// The offset of `len` bytes of output, of which the payload takes the end.
    out: u64,
    len: u32,
    /// Zero for a chunk that is to be passed over.
    width: u32,
    /// The kernel fills in the rest.
    start: u32,
    payload_len: u32,
    checksum: u64,
}

/// The encode kernels, loaded on one GPU. Every decoder reads their payloads, though they are not the same bytes
/// as the CPU encoder's.
#[derive(Clone, Debug)]
pub struct Encoder {
    /// One for each of [`WIDTHS`].
    kernels: [Kernel; 3],
    /// Each warp's bytes of shared memory for the words that it has made.
    share: u32,
}

/// A chunk's payload, on the device.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// Its bytes.
    pub bytes: DeviceSlice<'a>,
    /// A sum over the values that were encoded.
    pub source_checksum: SourceChecksum,
}

/// A cheap checksum of all of a chunk's bytes, by which the host can confirm a payload without fetching its source.
///
/// It is the sum of the chunk's 32-bit words, each times an odd number that grows with its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceChecksum {
    sum: u64,
    len: usize,
}

impl SourceChecksum {
    /// Whether these bytes can be the chunk that the GPU read.
    pub fn confirms(self, decoded: &[u8]) -> bool {
        let term = |index: usize, word: [u8; 4]| {
            u64::from(u32::from_le_bytes(word)) * u64::from(2 * index as u32 + 1)
        };
        let (words, rest) = decoded.as_chunks();
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        let terms = words.iter().enumerate().map(|(index, &word)| term(index, word));
        decoded.len() == self.len && terms.fold(term(words.len(), last), u64::wrapping_add) == self.sum
    }
}

/// The memory and the stream for encoding one batch at a time.
#[derive(Debug)]
pub struct EncodeSlot {
    encoder: Encoder,
    host_jobs: PinnedBuffer,
    jobs: DeviceBuffer,
    out: DeviceBuffer,
    scratch: DeviceBuffer,
    count: usize,
}

impl Encoder {
    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load(gpu, include_str!("../../kernels/ptx/rans_encode.ptx"))?;
        let kernels = [
            module.kernel(c"rans_encode_1")?,
            module.kernel(c"rans_encode_2")?,
            module.kernel(c"rans_encode_4")?,
        ];
        let spare =
            (gpu.info().shared_memory / BLOCKS_PER_MULTIPROCESSOR as u32).saturating_sub(STATIC_SHARED);
        let share = (spare / WARPS / 16 * 16).clamp(LEAST_SHARE, AMPLE_SHARE);
        for kernel in &kernels {
            kernel.allow_shared(WARPS * share)?;
        }
        Ok(Self { kernels, share })
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        self.kernels[0].gpu()
    }

    /// Makes a slot for batches of up to this many chunks and bytes.
    pub fn slot(&self, chunks: usize, bytes: usize) -> Result<EncodeSlot> {
        let gpu = self.gpu();
        let most_at_once = gpu.info().multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR;
        let at_once = chunks.min(bytes.div_ceil(256 << 10)).clamp(1, most_at_once);
        let lens = [
            chunks * size_of::<Job>(),
            bytes + chunks * ALIGNMENT,
            at_once * MOST_BLOCKS * SCRATCH_PER_BLOCK,
        ];
        let [jobs, out, scratch] =
            gpu.allocate_many(&lens)?.try_into().expect("there is one for each length");
        Ok(EncodeSlot {
            encoder: self.clone(),
            host_jobs: gpu.allocate_pinned(lens[0])?,
            jobs,
            out,
            scratch,
            count: 0,
        })
    }
}

impl EncodeSlot {
    /// The stream that encodes.
    pub fn stream(&self) -> &Stream {
        self.host_jobs.stream()
    }

    /// The memory that holds the payloads.
    pub(super) fn output(&self) -> DeviceSlice<'_> {
        self.out.slice(..)
    }

    /// Queues the encoding of chunks, each with the width of its values.
    ///
    /// # Panics
    ///
    /// If there are more chunks or bytes than the slot was made for.
    pub fn submit<'a>(&mut self, chunks: impl IntoIterator<Item = (DeviceSlice<'a>, usize)>) -> Result<()> {
        let (mut jobs, mut end) = (Vec::new(), 0);
        for (source, width) in chunks {
            self.encoder.gpu().expect_same(source.gpu())?;
            let block_len = GROUP * if width == 4 { 32 } else { 16 };
            let suits = matches!(width, 1 | 2 | 4)
                && source.address().is_multiple_of(16)
                && source.len().is_multiple_of(width)
                && (GROUP * width..=MOST_BLOCKS * block_len).contains(&source.len());
            let (len, width) = if suits { (source.len(), width) } else { (0, 0) };
            jobs.push(Job {
                source: source.address(),
                out: end as u64,
                len: len as u32,
                width: width as u32,
                ..Job::default()
            });
            end += len.next_multiple_of(ALIGNMENT);
        }
        assert!(end <= self.out.len(), "the batch is too large");
        let bytes = bytemuck::cast_slice(&jobs);
        self.host_jobs.bytes()?[..bytes.len()].copy_from_slice(bytes);
        self.count = jobs.len();
        let on_device = self.jobs.slice(..bytes.len());
        self.host_jobs.send(0, on_device)?;
        let blocks = jobs.len().min(self.scratch.len() / (MOST_BLOCKS * SCRATCH_PER_BLOCK)) as u32;
        let Encoder { kernels, share } = &self.encoder;
        let grid = Grid { blocks, threads: THREADS, shared: WARPS * share };
        let (out, scratch) = (self.out.address(), self.scratch.address());
        let arguments = [on_device.address(), jobs.len() as u64, out, scratch, u64::from(*share)];
        for (kernel, width) in kernels.iter().zip(WIDTHS) {
            if jobs.iter().any(|job| job.width == width) {
                // SAFETY: each job is within the kernel's limits and has its own output, each block of threads has
                // its scratch, and freeing any of that memory waits for the kernel.
                unsafe { kernel.launch(self.stream(), grid, arguments) }?;
            }
        }
        self.host_jobs.receive(0, on_device)
    }

    /// Waits for the batch, and returns each chunk's payload. A chunk has none if it would not shrink, needs too
    /// many patches, is not aligned to 16 bytes, has under 1,024 or too many values, or has 8-byte ones.
    pub fn finish(&mut self) -> Result<Vec<Option<Payload<'_>>>> {
        let jobs: &[Job] = bytemuck::cast_slice(&self.host_jobs.bytes()?[..self.count * size_of::<Job>()]);
        let payload = |job: &Job| {
            let bytes =
                self.out.slice(job.out as usize + job.start as usize..).slice(..job.payload_len as usize);
            Payload { bytes, source_checksum: SourceChecksum { sum: job.checksum, len: job.len as usize } }
        };
        Ok(jobs.iter().map(|job| (job.payload_len > 0).then(|| payload(job))).collect())
    }
}
