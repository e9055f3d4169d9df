//! The kernels beside plain arithmetic. These are unit tests so that they can force each plan.

mod packing;
mod planning;
mod products;

use half::bf16;
use weightpack_testkit::gpu::{is_real, on_mock};
use weightpack_testkit::matrices;
use weightpack_testkit::samples::Rng;

use super::{Layout, Shape, TileKernels, Tiles};
use crate::{DeviceBuffer, DeviceSlice, Gpu, Stream};

/// What an output holds until it is written. It is a NaN that no kernel makes.
const UNWRITTEN: u16 = 0xffa5;

/// Runs a test on a mock of this compute capability and shared memory, or on the real GPU with that generation's
/// kernels.
fn on_generation(major: &str, shared_kib: usize, body: impl FnOnce(&Bench)) {
    let shared = (shared_kib << 10).to_string();
    let settings =
        [("MOCK_CUDA_MAJOR", major), ("MOCK_CUDA_SHARED", &shared), ("MOCK_CUDA_MULTIPROCESSORS", "6")];
    let test = || {
        let gpu = Gpu::open(0).unwrap();
        let is_hopper = major == "9" && gpu.info().compute_capability == (9, 0);
        let kernels = TileKernels::load(&gpu, is_hopper).unwrap();
        body(&Bench { kernels, stream: gpu.new_stream().unwrap(), gpu });
    };
    if is_real() { test() } else { on_mock(&settings, test) }
}

struct Bench {
    gpu: Gpu,
    kernels: TileKernels,
    stream: Stream,
}

struct Packed {
    weights: Vec<u16>,
    layout: Layout,
    memory: DeviceBuffer,
}

/// Values in device memory, some way past an aligned address, and with others around them that must not change.
struct Placed {
    buffer: DeviceBuffer,
    start: usize,
    len: usize,
}

impl Bench {
    fn place(&self, values: &[u16], skew: usize) -> Placed {
        let padded = [&vec![UNWRITTEN; 128 + skew], values, &[UNWRITTEN; 128]].concat();
        Placed { buffer: self.upload(&padded), start: 128 + skew, len: values.len() }
    }

    fn output(&self, len: usize, skew: usize) -> Placed {
        self.place(&vec![UNWRITTEN; len], skew)
    }

    fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> DeviceBuffer {
        self.gpu.upload(bytemuck::cast_slice(values)).unwrap()
    }

    fn read(&self, placed: &Placed) -> Vec<u16> {
        self.stream.synchronize().unwrap();
        let bytes = placed.buffer.to_vec().unwrap();
        let mut around = Vec::from_iter(bytes.chunks(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]])));
        let values = around.drain(placed.start..placed.start + placed.len).collect();
        assert!(around.iter().all(|&value| value == UNWRITTEN), "a write left its target");
        values
    }

    fn pack(&self, weights: Vec<u16>, shape: Shape) -> Packed {
        let raw = self.place(&weights, 1);
        let scratch = self.gpu.allocate(shape.scratch_len()).unwrap();
        let layout =
            self.kernels.measure(raw.slice(), shape, scratch.slice(..), &self.stream).unwrap().unwrap();
        let memory = self.gpu.allocate(layout.byte_len()).unwrap();
        self.kernels.pack(raw.slice(), layout, scratch.slice(..), memory.slice(..), &self.stream).unwrap();
        Packed { weights, layout, memory }
    }
}

impl Packed {
    fn tiles(&self) -> Tiles<'_> {
        Tiles { layout: self.layout, memory: self.memory.slice(..) }
    }
}

impl Placed {
    fn slice(&self) -> DeviceSlice<'_> {
        self.buffer.slice(2 * self.start..2 * (self.start + self.len))
    }
}

fn shape(matrices: usize, rows: usize, columns: usize) -> Shape {
    Shape { matrices, rows, columns }
}

fn bits(value: f32) -> u16 {
    bf16::from_f32(value).to_bits()
}

/// Weights much like trained ones.
fn usual_weights(shape: Shape, seed: u64) -> Vec<u16> {
    matrices::weights(shape.matrices * shape.rows, shape.columns, 0.0, seed).into_iter().map(bits).collect()
}

/// The same, with one in 40 so large that it is an outlier, and that a product would show its loss.
fn weights_with_outliers(shape: Shape, seed: u64) -> Vec<u16> {
    let mut rng = Rng(seed);
    let enlarge = |weight| if rng.below(40) == 0 { bits(rng.bell() * 1e6) } else { weight };
    usual_weights(shape, seed).into_iter().map(enlarge).collect()
}
