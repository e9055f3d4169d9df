//! nvCOMP 6.0's batched ANS interface, loaded at run time.
#![allow(unsafe_code)]

use libloading::Library;
use weightpack::cuda::{DeviceBuffer, DeviceSlice, Gpu};

use crate::Result;
use crate::kernels::{Figures, time};

/// Both option structures are 64 bytes, and are passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
struct Options([u32; 16]);

type TempSize = unsafe extern "C" fn(usize, usize, Options, *mut usize, usize, usize) -> i32;
type Bound = unsafe extern "C" fn(usize, Options, *mut usize) -> i32;
type Compress =
    unsafe extern "C" fn(u64, u64, usize, usize, u64, usize, u64, u64, Options, u64, usize) -> i32;
type Decompress =
    unsafe extern "C" fn(u64, u64, u64, u64, usize, u64, usize, u64, Options, u64, usize) -> i32;

pub struct Nvcomp(Library);

fn ok(status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("nvCOMP failed with status {status}").into()) }
}

fn table(gpu: &Gpu, count: usize, entry: impl Fn(u64) -> u64) -> Result<DeviceBuffer> {
    Ok(gpu.upload(&(0..count as u64).flat_map(|index| entry(index).to_le_bytes()).collect::<Vec<_>>())?)
}

impl Nvcomp {
    pub fn open(path: &str) -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        Ok(Self(unsafe { Library::new(path) }?))
    }

    /// Encodes `source` in chunks and decodes it into `out`, in the mode for values of this width.
    pub fn round_trip(
        &self,
        source: DeviceSlice<'_>,
        out: DeviceSlice<'_>,
        chunk: usize,
        width: usize,
    ) -> Result<Figures> {
        let mut options = Options([0; 16]);
        if width == 2 {
            // The 16-bit float mode, with two states to a lane.
            options.0[1..3].copy_from_slice(&[10, 2 << 8]);
        }
        let (gpu, len, count) = (source.gpu(), source.len(), source.len() / chunk);
        let (mut bound, mut temp_lens) = (0, [0; 2]);
        // SAFETY: the signatures are those of nvcomp/ans.h, and the pointers are to locals.
        let (compress, decompress) = unsafe {
            ok(self.0.get::<Bound>("nvcompBatchedANSCompressGetMaxOutputChunkSize")?(
                chunk, options, &mut bound,
            ))?;
            for (temp_len, way) in temp_lens.iter_mut().zip(["Compress", "Decompress"]) {
                let temp_size = self.0.get::<TempSize>(&*format!("nvcompBatchedANS{way}GetTempSize"))?;
                ok(temp_size(count, chunk, options, temp_len, len, 0))?;
            }
            let compress = *self.0.get::<Compress>("nvcompBatchedANSCompressAsync")?;
            (compress, *self.0.get::<Decompress>("nvcompBatchedANSDecompressAsync")?)
        };
        let (stride, temp_len) = (bound.next_multiple_of(256), temp_lens[0].max(temp_lens[1]).max(16));
        let packed = gpu.allocate(stride * count)?;
        let pointers = |start: u64, stride: usize| table(gpu, count, |index| start + index * stride as u64);
        let buffers = [
            pointers(source.address(), chunk)?,
            pointers(packed.address(), stride)?,
            pointers(out.address(), chunk)?,
            table(gpu, count, |_| chunk as u64)?,
            gpu.allocate(8 * count)?,
            gpu.allocate(8 * count)?,
            gpu.allocate(4 * count)?,
            gpu.allocate(temp_len)?,
        ];
        let [sources, frames, outs, lens, sizes, written, status, temp] =
            buffers.each_ref().map(DeviceBuffer::address);
        let encode = time(gpu, || {
            // SAFETY: each table has an entry for every chunk, and each buffer the size that the library asked for.
            ok(unsafe {
                compress(sources, lens, chunk, count, temp, temp_len, frames, sizes, options, status, 0)
            })
        })?;
        let decode = time(gpu, || {
            // SAFETY: likewise.
            ok(unsafe {
                decompress(frames, sizes, lens, written, count, temp, temp_len, outs, options, status, 0)
            })
        })?;
        let stored =
            buffers[4].to_vec()?.as_chunks().0.iter().map(|&size| u64::from_le_bytes(size) as usize).sum();
        Ok(Figures { stored, encode, decode })
    }
}
