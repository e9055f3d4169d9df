//! nvCOMP 6.0's batched C interface, loaded at run time.
#![allow(unsafe_code)]

use std::ffi::c_int;

use libloading::Library;
use weightpack::cuda::{DeviceBuffer, DeviceSlice, Stream};

use crate::Result;
use crate::kernels::{Figures, time};

/// Every option structure is 64 bytes, and is passed by value. Zeros are the defaults.
#[repr(C)]
#[derive(Clone, Copy)]
struct Options([u32; 16]);

type TempSize = unsafe extern "C" fn(usize, usize, Options, *mut usize, usize, usize) -> c_int;
type Bound = unsafe extern "C" fn(usize, Options, *mut usize) -> c_int;
type Compress =
    unsafe extern "C" fn(u64, u64, usize, usize, u64, usize, u64, u64, Options, u64, usize) -> c_int;
type Decompress =
    unsafe extern "C" fn(u64, u64, u64, u64, usize, u64, usize, u64, Options, u64, usize) -> c_int;

/// One of nvCOMP's codecs: its name in the library's symbols, and its options.
#[derive(Clone, Copy)]
pub struct Algorithm(&'static str, Options);

impl Algorithm {
    pub const ZSTD: Self = Self("Zstd", Options([0; 16]));
    pub const LZ4: Self = Self("LZ4", Options([0; 16]));

    fn ans(mode: AnsMode) -> Self {
        const TWO_STATES_TO_A_LANE: u32 = 2 << 8;
        let mut options = Options([0; 16]);
        options.0[1..3].copy_from_slice(&[mode as u32, TWO_STATES_TO_A_LANE]);
        Self("ANS", options)
    }
}

/// The types that ANS has a mode for, with their numbers in `nvcompType_t`.
#[derive(Clone, Copy, Debug)]
pub enum AnsMode {
    Bytes = 0,
    Float8 = 9,
    Float16 = 10,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Compress,
    Decompress,
}

pub struct Nvcomp(Library);

/// A batch whose arrays and scratch are on the device, so that running it is one call.
pub struct Batch<'a> {
    call: Box<dyn Fn() -> c_int + 'a>,
    stream: &'a Stream,
    /// The inputs' addresses and lengths, the outputs', the lengths written, the statuses and the scratch.
    buffers: [DeviceBuffer; 7],
    /// The scratch that the library asked for.
    pub scratch_len: usize,
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("nvCOMP failed with status {status}").into()) }
}

impl Nvcomp {
    pub fn open(path: &str) -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        Ok(Self(unsafe { Library::new(path) }?))
    }

    /// # Safety
    ///
    /// `T` must be the function's type, and the function must not outlive `self`.
    unsafe fn find<T: Copy>(&self, Algorithm(codec, _): Algorithm, way: Way, name: &str) -> Result<T> {
        // SAFETY: the caller's duty.
        Ok(*unsafe { self.0.get::<T>(&*format!("nvcompBatched{codec}{way:?}{name}")) }?)
    }

    /// The most that a chunk of this length compresses to.
    pub fn bound(&self, algorithm: Algorithm, chunk: usize) -> Result<usize> {
        let mut bound = 0;
        // SAFETY: the signature is the header's, and the pointer is to a local.
        check(unsafe {
            let ask: Bound = self.find(algorithm, Way::Compress, "GetMaxOutputChunkSize")?;
            ask(chunk, algorithm.1, &mut bound)
        })?;
        Ok(bound)
    }

    /// Each pair is an input and its output. The uncompressed sides have one length, and an output to compress into
    /// has the room of [`Nvcomp::bound`].
    pub fn batch<'a>(
        &'a self,
        algorithm: Algorithm,
        way: Way,
        pairs: &[[DeviceSlice<'a>; 2]],
        stream: &'a Stream,
    ) -> Result<Batch<'a>> {
        let (gpu, handle, options) = (stream.gpu(), stream.handle(), algorithm.1);
        let (count, chunk) = (pairs.len(), pairs[0][usize::from(way == Way::Decompress)].len());
        let mut scratch_len = 0;
        // SAFETY: the signature is the header's, and the pointer is to a local.
        check(unsafe {
            let ask: TempSize = self.find(algorithm, way, "GetTempSize")?;
            ask(count, chunk, options, &mut scratch_len, count * chunk, handle)
        })?;
        let array = |side: usize, field: fn(DeviceSlice<'a>) -> u64| {
            gpu.upload(&Vec::from_iter(pairs.iter().flat_map(|pair| field(pair[side]).to_le_bytes())))
        };
        let (len, temp_len) = (|slice: DeviceSlice<'_>| slice.len() as u64, scratch_len.max(16));
        let buffers = [
            array(0, DeviceSlice::address)?,
            array(0, len)?,
            array(1, DeviceSlice::address)?,
            array(1, len)?,
            gpu.allocate(8 * count)?,
            gpu.allocate(4 * count)?,
            gpu.allocate(temp_len)?,
        ];
        let [ins, in_lens, outs, out_lens, written, status, temp] =
            buffers.each_ref().map(DeviceBuffer::address);
        // SAFETY: the signatures are the header's, and the batch owns or borrows the library and all that the
        // arrays name.
        let call: Box<dyn Fn() -> c_int> = unsafe {
            if way == Way::Compress {
                let run: Compress = self.find(algorithm, way, "Async")?;
                Box::new(move || {
                    run(ins, in_lens, chunk, count, temp, temp_len, outs, written, options, status, handle)
                })
            } else {
                let run: Decompress = self.find(algorithm, way, "Async")?;
                Box::new(move || {
                    run(ins, in_lens, out_lens, written, count, temp, temp_len, outs, options, status, handle)
                })
            }
        };
        Ok(Batch { call, stream, buffers, scratch_len })
    }

    /// Encodes `source` in chunks with ANS and decodes it into `out`.
    pub fn round_trip(
        &self,
        source: DeviceSlice<'_>,
        out: DeviceSlice<'_>,
        chunk: usize,
        mode: AnsMode,
    ) -> Result<Figures> {
        let (gpu, ans, count) = (source.gpu(), Algorithm::ans(mode), source.len() / chunk);
        let (stream, stride) = (gpu.default_stream(), self.bound(ans, chunk)?.next_multiple_of(256));
        let packed = gpu.allocate(stride * count)?;
        let frame = |index: usize, len: usize| packed.slice(index * stride..).slice(..len);

        let pairs =
            (0..count).map(|index| [source.slice(index * chunk..).slice(..chunk), frame(index, stride)]);
        let encoding = self.batch(ans, Way::Compress, &Vec::from_iter(pairs), &stream)?;
        let (encode, lens) = (time(gpu, || encoding.queue())?, encoding.lens()?);

        let pairs =
            (0..count).map(|index| [frame(index, lens[index]), out.slice(index * chunk..).slice(..chunk)]);
        let decoding = self.batch(ans, Way::Decompress, &Vec::from_iter(pairs), &stream)?;
        Ok(Figures { stored: lens.iter().sum(), encode, decode: time(gpu, || decoding.queue())? })
    }
}

impl Batch<'_> {
    fn queue(&self) -> Result<()> {
        check((self.call)())
    }

    /// Runs the batch, and waits.
    pub fn run(&self) -> Result<()> {
        self.queue()?;
        Ok(self.stream.synchronize()?)
    }

    /// The length of each output of the last run.
    pub fn lens(&self) -> Result<Vec<usize>> {
        let written = self.buffers[4].to_vec()?;
        Ok(written.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes) as usize).collect())
    }
}
