//! nvCOMP 6.0's batched C interface.

use std::ffi::{OsStr, c_int};

use libloading::{Library, Symbol};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Stream};

use crate::Result;

/// Zeros are the defaults.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Options([u32; 16]);

type TempSize = unsafe extern "C" fn(usize, usize, Options, *mut usize, usize, usize) -> c_int;
type Bound = unsafe extern "C" fn(usize, Options, *mut usize) -> c_int;
type Compress =
    unsafe extern "C" fn(u64, u64, usize, usize, u64, usize, u64, u64, Options, u64, usize) -> c_int;
type Decompress =
    unsafe extern "C" fn(u64, u64, u64, u64, usize, u64, usize, u64, Options, u64, usize) -> c_int;

pub struct Nvcomp(Library);

/// A batch whose arrays and scratch are on the device, so that running it is one call.
pub struct Batch<'a> {
    nvcomp: &'a Nvcomp,
    codec: &'static str,
    compresses: bool,
    stream: &'a Stream,
    count: usize,
    chunk: usize,
    /// The inputs' addresses and lengths, and the outputs'.
    arrays: Vec<DeviceBuffer>,
    written: DeviceBuffer,
    statuses: DeviceBuffer,
    pub scratch: DeviceBuffer,
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("nvCOMP gave status {status}").into()) }
}

impl Nvcomp {
    pub fn open(path: &OsStr) -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        Ok(Self(unsafe { Library::new(path) }?))
    }

    /// # Safety
    ///
    /// `T` must be the function's type.
    unsafe fn find<T>(&self, codec: &str, name: &str) -> Result<Symbol<'_, T>> {
        // SAFETY: the caller's duty.
        Ok(unsafe { self.0.get(&*format!("nvcompBatched{codec}{name}")) }?)
    }

    pub fn zstd_bound(&self, chunk: usize) -> Result<usize> {
        let mut bound = 0;
        // SAFETY: the signature is the header's, and the pointer is to a local.
        check(unsafe {
            self.find::<Bound>("Zstd", "CompressGetMaxOutputChunkSize")?(
                chunk,
                Options::default(),
                &mut bound,
            )
        })?;
        Ok(bound)
    }

    /// `codec` is `Zstd` or `LZ4`. Each pair is an input and its output.
    pub fn batch<'a>(
        &'a self,
        codec: &'static str,
        compresses: bool,
        pairs: &[[DeviceSlice<'a>; 2]],
        stream: &'a Stream,
    ) -> Result<Batch<'a>> {
        let (gpu, count, chunk) = (stream.gpu(), pairs.len(), pairs[0][usize::from(!compresses)].len());
        let mut arrays = Vec::new();
        for side in 0..2 {
            let (addresses, lens): (Vec<u64>, Vec<u64>) =
                pairs.iter().map(|pair| (pair[side].address(), pair[side].len() as u64)).unzip();
            arrays.extend([
                gpu.upload(bytemuck::cast_slice(&addresses))?,
                gpu.upload(bytemuck::cast_slice(&lens))?,
            ]);
        }
        let (name, mut len) = (if compresses { "CompressGetTempSize" } else { "DecompressGetTempSize" }, 0);
        // SAFETY: the signature is the header's, and the pointer is to a local.
        check(unsafe {
            self.find::<TempSize>(codec, name)?(
                count,
                chunk,
                Options::default(),
                &mut len,
                count * chunk,
                stream.handle(),
            )
        })?;
        let (written, statuses, scratch) =
            (gpu.allocate(8 * count)?, gpu.allocate(4 * count)?, gpu.allocate(len)?);
        Ok(Batch {
            nvcomp: self,
            codec,
            compresses,
            stream,
            count,
            chunk,
            arrays,
            written,
            statuses,
            scratch,
        })
    }
}

impl Batch<'_> {
    /// Runs the batch, and waits.
    pub fn run(&self) -> Result<()> {
        let [inputs, input_lens, outputs, output_lens] =
            [0, 1, 2, 3].map(|index| self.arrays[index].address());
        let (scratch, len, written, statuses) =
            (self.scratch.address(), self.scratch.len(), self.written.address(), self.statuses.address());
        let (options, stream) = (Options::default(), self.stream.handle());
        // SAFETY: the signatures are the header's, and the batch owns or borrows all that the arrays name.
        check(unsafe {
            if self.compresses {
                let compress = self.nvcomp.find::<Compress>(self.codec, "CompressAsync")?;
                compress(
                    inputs, input_lens, self.chunk, self.count, scratch, len, outputs, written, options,
                    statuses, stream,
                )
            } else {
                let decompress = self.nvcomp.find::<Decompress>(self.codec, "DecompressAsync")?;
                decompress(
                    inputs,
                    input_lens,
                    output_lens,
                    written,
                    self.count,
                    scratch,
                    len,
                    outputs,
                    options,
                    statuses,
                    stream,
                )
            }
        })?;
        Ok(self.stream.synchronize()?)
    }

    /// The length of each output of the last run.
    pub fn lens(&self) -> Result<Vec<usize>> {
        Ok(self
            .written
            .to_vec()?
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| u64::from_le_bytes(bytes) as usize)
            .collect())
    }
}
