//! Multiplying by a bf16 matrix while it is being decoded.

use super::{Bundle, Launch, WARPS};
use crate::module::{Grid, Kernel, Module};
use crate::{DeviceSlice, Gpu, Result, Stream};

// These mirror the kernel's source.
pub(super) const BLOCK_LEN: usize = 16 << 10;
const SPAN: usize = 256;
const FINISH_THREADS: u32 = 128;

/// The kernels that decode and multiply at once, loaded on one GPU. They sum in `f32`, in an order that is always
/// the same but is not that of cuBLAS.
#[derive(Clone, Debug)]
pub struct Multiplier {
    /// One for each number of vectors.
    multiply: [Kernel; Self::MAX_VECTORS],
    finish: Kernel,
}

/// The memory for `out = vectors · matrixᵀ + bias`. All is aligned to 4 bytes, and values are bf16.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// The number of values in a row of the matrix, and in a vector.
    pub width: usize,
    /// From one to [`Multiplier::MAX_VECTORS`] vectors.
    pub vectors: DeviceSlice<'a>,
    /// A value for each row of the matrix.
    pub bias: Option<DeviceSlice<'a>>,
    /// For each vector, [`Multiplier::scratch_len`] bytes.
    pub scratch: DeviceSlice<'a>,
    /// For each vector, a value for each row of the matrix.
    pub out: DeviceSlice<'a>,
}

impl Multiplier {
    /// The most vectors in one product.
    pub const MAX_VECTORS: usize = 4;

    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load(gpu, include_str!("../../kernels/ptx/rans_multiply.ptx"))?;
        let names = [c"rans_multiply_1", c"rans_multiply_2", c"rans_multiply_3", c"rans_multiply_4"];
        let [a, b, c, d] = names.map(|name| module.kernel(name));
        Ok(Self { multiply: [a?, b?, c?, d?], finish: module.kernel(c"rans_multiply_finish")? })
    }

    /// The scratch bytes for each vector, or `None` if the kernels cannot take this tensor as a matrix of this
    /// width. The width must be a multiple of 256, and every chunk coded as trained bf16 weights usually are.
    pub fn scratch_len(bundle: &Bundle, tensor: usize, width: usize) -> Option<usize> {
        let member = bundle.members.get(tensor).filter(|member| member.is_float_blocks)?;
        let len = member.place.len();
        let suits =
            (SPAN..1 << 24).contains(&width) && width.is_multiple_of(SPAN) && len.is_multiple_of(2 * width);
        suits.then(|| size_of::<f32>() * (len.div_ceil(BLOCK_LEN) + len / (2 * width)))
    }

    /// Queues a product with one tensor of a bundle.
    ///
    /// # Panics
    ///
    /// If the tensor has no [`Multiplier::scratch_len`], or the memory is not as [`Product`] describes.
    pub fn multiply(
        &self,
        bundle: &Bundle,
        tensor: usize,
        product: Product<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let Product { width, vectors, bias, scratch, out } = product;
        let scratch_len =
            Self::scratch_len(bundle, tensor, width).expect("the kernel cannot take this matrix");
        let (height, number) =
            (bundle.members[tensor].place.len() / (2 * width), vectors.len() / (2 * width));
        assert!((1..=Self::MAX_VECTORS).contains(&number), "there are no vectors, or too many");
        let needs =
            [(vectors, 2 * width * number), (scratch, scratch_len * number), (out, 2 * height * number)];
        for (memory, len) in needs.into_iter().chain(bias.map(|bias| (bias, 2 * height))) {
            assert!(memory.len() == len && memory.address().is_multiple_of(4), "the memory does not fit");
            stream.gpu.expect_same(memory.gpu)?;
        }
        stream.gpu.expect_same(bundle.decoder.gpu())?;
        let Launch { input, tables, tasks, count, .. } = bundle.launch_of(tensor);
        let (width, sums, bias) = (width as u64, scratch.address(), bias.map_or(0, DeviceSlice::address));
        let grid = Grid { blocks: count.div_ceil(WARPS), threads: 32 * WARPS, shared: 0 };
        let arguments = [input, tables, tasks, count.into(), vectors.address(), width, sums];
        // SAFETY: the tasks have the form that the kernel needs, and all the lengths have been checked.
        unsafe { self.multiply[number - 1].launch(stream, grid, arguments) }?;
        let blocks = ((height * number) as u32).div_ceil(FINISH_THREADS);
        let arguments = [sums, bias, height as u64, width, number as u64, out.address()];
        // SAFETY: all the lengths have been checked.
        unsafe { self.finish.launch(stream, Grid { blocks, threads: FINISH_THREADS, shared: 0 }, arguments) }
    }
}
