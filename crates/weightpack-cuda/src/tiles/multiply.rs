//! Products that decode tiles on the way to the tensor cores.
#![allow(unsafe_code)]

use std::sync::PoisonError;

use bytemuck::bytes_of;

use super::kernels::{TileKernels, count};
use super::layout::{Layout, TILE_ROWS, TileParameter, Tiles, expect_memory};
use super::plan::{BOX_TOKENS, FEW_FORMS, FewPlan, ManyPlan, Plan, Problem, Routing};
use crate::module::{Grid, Launch};
use crate::tensor_map::{Matrix, TensorMap};
use crate::{DeviceSlice, Result, Stream};

/// Past these numbers of tokens, unpacking costs less than cuBLAS's lead over the fused product.
const HOPPER_CROSSOVER: usize = 12288;
const OTHER_CROSSOVER: usize = 128;
/// Jobs run down the matrix in bands of this many blocks of tokens, so that their inputs stay in the L2 cache.
const BAND: u32 = 8;
/// The values that the kernels copy from the input at once.
const VECTOR_VALUES: usize = 8;

/// The memory for `out = input · matrixᵀ + bias`, all of it bf16. Sums are `f32`, and are rounded once. Their order
/// depends on the sizes and the GPU alone, so the same inputs give the same bits in every run.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// For each token, a value for each column. There may be any number of tokens.
    pub input: DeviceSlice<'a>,
    /// A value for each row of each matrix.
    pub bias: Option<DeviceSlice<'a>>,
    /// For each token, a value for each row.
    pub out: DeviceSlice<'a>,
    /// At least [`Layout::scratch_len`] bytes, aligned to 16. They need not be initialised.
    pub scratch: DeviceSlice<'a>,
}

/// `Product` in the kernels' source.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ProductParameter {
    input: u64,
    bias: u64,
    out: u64,
    ends: u64,
    picks: u64,
    upcoming: u64,
    upcoming_len: u32,
    fetching_blocks: u32,
    tokens: u32,
    input_stride: u32,
    row_blocks: u32,
    token_blocks: u32,
}

/// `Schedule` in the kernels' source.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ScheduleParameter {
    strips: u32,
    stages: u32,
    stage_bytes: u32,
    ring_bytes: u32,
    splits: u32,
    band: u32,
    stores_boxes: u32,
}

/// A product whose memory has been checked, and whose input is aligned.
pub(super) struct Prepared<'a> {
    pub(super) problem: Problem<'a>,
    tiles: TileParameter,
    product: ProductParameter,
}

impl Layout {
    /// The bytes of scratch for a product with this input. It is zero if each token is aligned to 16 bytes, as is
    /// usual; any other input is first copied there.
    pub fn scratch_len(self, input: DeviceSlice<'_>) -> usize {
        let columns = self.shape.columns;
        if input.address().is_multiple_of(16) && columns.is_multiple_of(VECTOR_VALUES) {
            return 0;
        }
        input.len() / columns * columns.next_multiple_of(VECTOR_VALUES)
    }
}

impl TileKernels {
    /// Whether a matrix that meets this many tokens is better unpacked for cuBLAS, or must be.
    pub fn prefers_unpacking(&self, tokens: usize) -> bool {
        !self.can_multiply() || tokens > if self.0.is_hopper { HOPPER_CROSSOVER } else { OTHER_CROSSOVER }
    }

    /// Queues a product with one matrix.
    ///
    /// # Panics
    ///
    /// Like the other products, unless the GPU [can multiply](TileKernels::can_multiply).
    pub fn multiply(&self, tiles: Tiles<'_>, product: Product<'_>, stream: &Stream) -> Result<()> {
        assert_eq!(tiles.layout.shape.matrices, 1, "a stack of matrices needs to be told which to use");
        self.run_best(&self.prepare(tiles, None, product, stream)?, stream)
    }

    /// Queues a product of tokens that are sorted by their matrices. `ends` has an `i32` for each matrix: the number
    /// of tokens for it and all before it. A matrix with no tokens is not read, and tokens past the last end are
    /// not written.
    pub fn multiply_grouped(
        &self,
        tiles: Tiles<'_>,
        ends: DeviceSlice<'_>,
        product: Product<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.run_best(&self.prepare(tiles, Some((Routing::Sorted, ends)), product, stream)?, stream)
    }

    /// Queues a product in which each token picks its matrix by an `i64` index. One that is out of range leaves its
    /// output unwritten. A matrix is read once for every eight nearby tokens, so many are better sorted.
    pub fn multiply_picked(
        &self,
        tiles: Tiles<'_>,
        picks: DeviceSlice<'_>,
        product: Product<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.run_best(&self.prepare(tiles, Some((Routing::Picked, picks)), product, stream)?, stream)
    }

    pub(super) fn prepare(
        &self,
        tiles: Tiles<'_>,
        routes: Option<(Routing, DeviceSlice<'_>)>,
        Product { input, bias, out, scratch }: Product<'_>,
        stream: &Stream,
    ) -> Result<Prepared<'_>> {
        assert!(self.can_multiply(), "this GPU has no tensor cores for bf16");
        let (gpu, shape) = (&self.0.gpu, tiles.layout.shape);
        let tokens = input.len() / (2 * shape.columns);
        expect_memory(gpu, "the input", input, 2 * tokens * shape.columns, 2)?;
        expect_memory(gpu, "the output", out, 2 * tokens * shape.rows, 2)?;
        let mut product = ProductParameter {
            input: input.address(),
            out: out.address(),
            tokens: count(tokens),
            input_stride: shape.columns.next_multiple_of(VECTOR_VALUES) as u32,
            ..Default::default()
        };
        if let Some(bias) = bias {
            expect_memory(gpu, "the bias", bias, 2 * shape.matrices * shape.rows, 2)?;
            product.bias = bias.address();
        }
        let mut routing = Routing::None;
        if let Some((kind, routes)) = routes {
            routing = kind;
            if routing == Routing::Sorted {
                expect_memory(gpu, "the list of ends", routes, 4 * shape.matrices, 4)?;
                product.ends = routes.address();
            } else {
                expect_memory(gpu, "the list of picks", routes, 8 * tokens, 8)?;
                product.picks = routes.address();
            }
        }
        if let len @ 1.. = tiles.layout.scratch_len(input) {
            expect_memory(gpu, "the scratch", scratch.slice(..len.min(scratch.len())), len, 16)?;
            let grid = Grid { blocks: count((len / 2).div_ceil(256)), threads: 256, shared: 0 };
            let sizes = [tokens as u64, shape.columns as u64, product.input_stride.into()];
            let arguments = [input.address(), scratch.address(), sizes[0], sizes[1], sizes[2]];
            // SAFETY: both lengths have been checked.
            unsafe { self.0.align.launch(stream, grid, arguments) }?;
            product.input = scratch.address();
        }
        let problem = Problem { gpu: gpu.info(), shape, tokens, routing };
        let tiles = tiles.parameter(gpu)?;
        // Which experts will be read is not known ahead.
        let sure_len = if routing == Routing::None { shape.codes_len() } else { 0 };
        let upcoming =
            self.0.order.lock().unwrap_or_else(PoisonError::into_inner).visit(tiles.codes, sure_len);
        product.upcoming = upcoming.address;
        product.upcoming_len = upcoming.len;
        Ok(Prepared { problem, tiles, product })
    }

    fn run_best(&self, prepared: &Prepared<'_>, stream: &Stream) -> Result<()> {
        let problem = &prepared.problem;
        if problem.tokens == 0 {
            return Ok(());
        }
        let plan = if self.0.is_hopper && !problem.suits_few() {
            Plan::Many(problem.many_plan(self.0.cluster_limits()?))
        } else {
            Plan::Few(problem.few_plan())
        };
        self.run(prepared, plan, stream)
    }

    pub(super) fn run(&self, prepared: &Prepared<'_>, plan: Plan, stream: &Stream) -> Result<()> {
        match plan {
            Plan::Few(plan) => self.run_few(prepared, plan, stream),
            Plan::Many(plan) => self.run_many(prepared, plan, stream),
        }
    }

    fn run_few(&self, prepared: &Prepared<'_>, plan: FewPlan, stream: &Stream) -> Result<()> {
        let (problem, form) = (&prepared.problem, FEW_FORMS[plan.form]);
        let row_blocks = problem.shape.rows.div_ceil(form.strips * TILE_ROWS);
        let token_blocks = problem.token_blocks(form.tokens);
        let product = ProductParameter {
            row_blocks: count(row_blocks),
            token_blocks: count(token_blocks),
            fetching_blocks: count(row_blocks * token_blocks).min(2 * problem.gpu.multiprocessors),
            ..prepared.product
        };
        let grid = Grid {
            blocks: count(row_blocks * token_blocks),
            threads: 32 * plan.warps as u32,
            shared: plan.shared_len(problem.tokens) as u32,
        };
        let launch = Launch { starts_early: self.0.is_hopper, ..Launch::of(grid) };
        // SAFETY: the memory was checked by `prepare`, and the kernel keeps any routing within the input.
        unsafe {
            self.0.few(plan.form)?.launch_bytes(
                stream,
                launch,
                [bytes_of(&prepared.tiles), bytes_of(&product)],
            )
        }
    }

    fn run_many(&self, prepared: &Prepared<'_>, plan: ManyPlan, stream: &Stream) -> Result<()> {
        let Problem { gpu, shape, tokens, routing } = prepared.problem;
        let row_blocks = plan.row_blocks(shape);
        let token_blocks = prepared.problem.token_blocks(plan.tokens());
        let product = ProductParameter {
            row_blocks: count(row_blocks),
            token_blocks: count(token_blocks),
            ..prepared.product
        };

        let stride = product.input_stride as usize;
        let input = Matrix { address: product.input, rows: tokens, columns: shape.columns, stride };
        let input = TensorMap::new(&self.0.gpu, input, plan.tokens())?;
        // A box would overwrite the next matrix's tokens, and the copy engine needs aligned rows.
        let out = Matrix { address: product.out, rows: tokens, columns: shape.rows, stride: shape.rows };
        let stores_boxes = plan.can_store_boxes() && routing == Routing::None && out.is_aligned();
        let out = if stores_boxes { TensorMap::new(&self.0.gpu, out, BOX_TOKENS)? } else { input };

        let (stages, shared) = plan.ring(gpu, stores_boxes);
        let schedule = ScheduleParameter {
            strips: plan.strips() as u32,
            stages: stages as u32,
            stage_bytes: plan.stage_len() as u32,
            ring_bytes: (stages * plan.stage_len()) as u32,
            splits: plan.splits as u32,
            band: if routing == Routing::None { BAND } else { 1 },
            stores_boxes: stores_boxes.into(),
        };
        let blocks = plan.blocks(gpu, count(row_blocks * token_blocks) as usize) as u32;
        let grid = Grid { blocks, threads: plan.threads() as u32, shared: shared as u32 };
        let launch = Launch { grid, cluster: schedule.splits, starts_early: true };
        let arguments = [
            bytes_of(&prepared.tiles),
            bytes_of(&product),
            bytes_of(&schedule),
            bytes_of(&input),
            bytes_of(&out),
        ];
        // SAFETY: the memory was checked by `prepare`, and the kernel keeps any routing within the input.
        unsafe { self.0.many(plan.size)?.launch_bytes(stream, launch, arguments) }
    }
}
