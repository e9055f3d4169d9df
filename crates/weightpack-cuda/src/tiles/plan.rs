//! Choosing a product's kernel and the shape of its launch.
//!
//! The choice fixes the order of the sums, so it depends only on the sizes and the GPU, and never on a timing. The
//! thresholds and costs are fitted to timings of every candidate on an H100, for 20 shapes and 1 to 2,048 tokens.

use super::layout::{PANEL_STRIPS, Shape, TILE_BYTES, TILE_COLUMNS, TILE_ROWS};
use crate::DeviceInfo;

/// A form of the kernel for few tokens: what a block takes, and the stages of each warp's ring.
#[derive(Clone, Copy, Debug)]
pub(super) struct FewForm {
    pub(super) strips: usize,
    pub(super) tokens: usize,
    stages: usize,
}

/// These mirror `FEW_KERNELS` in the kernels' source.
pub(super) const FEW_FORMS: [FewForm; 4] = [
    FewForm { strips: 1, tokens: 8, stages: 3 },
    FewForm { strips: 1, tokens: 16, stages: 3 },
    FewForm { strips: 1, tokens: 32, stages: 2 },
    FewForm { strips: 2, tokens: 32, stages: 2 },
];
const FEW_8: usize = 0;
const FEW_16: usize = 1;
const FEW_32: usize = 2;
const FEW_32_WIDE: usize = 3;

/// The tokens that a block takes, in each size of the kernel for many tokens.
pub(super) const MANY_TOKENS: [usize; 7] = [32, 64, 128, 160, 176, 192, 256];
pub(super) const MAX_SPLITS: usize = 6;
/// The tokens of a box that the copy engine stores.
pub(super) const BOX_TOKENS: usize = 64;
const BOX_BUFFERS_LEN: usize = 48 << 10;
/// The ring's start is aligned to this, within the block's shared memory.
const RING_ALIGNMENT: usize = 1024;
const STAGE_BARRIERS_LEN: usize = 16;

/// How many clusters the GPU can hold at once: with one block on each multiprocessor or two, by a cluster's size.
pub(super) type ClusterLimits = [[usize; MAX_SPLITS + 1]; 2];

/// How tokens are assigned to matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Routing {
    /// There is one matrix.
    None,
    /// The tokens are sorted by matrix.
    Sorted,
    /// Each token names its matrix.
    Picked,
}

/// The sizes of a product, on a GPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem<'a> {
    pub(super) gpu: &'a DeviceInfo,
    pub(super) shape: Shape,
    pub(super) tokens: usize,
    pub(super) routing: Routing,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Plan {
    Few(FewPlan),
    Many(ManyPlan),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FewPlan {
    /// A place in [`FEW_FORMS`].
    pub(super) form: usize,
    pub(super) warps: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ManyPlan {
    /// A place in [`MANY_TOKENS`].
    pub(super) size: usize,
    /// The panels of a job, each for one warpgroup.
    pub(super) panels: usize,
    /// The blocks that share out a job's columns.
    pub(super) splits: usize,
}

impl Problem<'_> {
    /// The blocks of this many tokens that a launch must provide. With routing, some will find no tokens.
    pub(super) fn token_blocks(&self, size: usize) -> usize {
        match self.routing {
            Routing::None => self.tokens.div_ceil(size),
            Routing::Sorted => self.tokens.min((self.tokens + self.shape.matrices * (size - 1)) / size),
            Routing::Picked => self.tokens,
        }
    }

    /// The tokens that a busy matrix is likely to get.
    fn tokens_of_matrix(&self) -> usize {
        match self.routing {
            Routing::None => self.tokens,
            Routing::Sorted | Routing::Picked => (self.tokens * 5 / 4).div_ceil(self.shape.matrices),
        }
    }

    /// The blocks of this many tokens that are likely to have work.
    fn busy_token_blocks(&self, size: usize) -> usize {
        self.shape.matrices.min(self.tokens) * self.tokens_of_matrix().div_ceil(size)
    }

    fn multiprocessors(&self) -> usize {
        self.gpu.multiprocessors as usize
    }

    /// Whether each sum is taken from the first column to the last, with no share for other warps or blocks. That is
    /// cuBLAS's order for under 2,048 columns, so the bits are the raw model's at any number of tokens. One warp is slow
    /// over a long run, so it is kept to short ones, and to matrices so small that the launch takes most of the time.
    fn sums_in_one_run(&self) -> bool {
        let Shape { rows, columns, .. } = self.shape;
        self.routing == Routing::None && (columns <= 768 || (columns < 2048 && rows * columns <= 1 << 20))
    }

    /// Whether the kernel for few tokens is the faster on Hopper. Its blocks each read the whole input, which costs
    /// more as the tokens grow; but it starts sooner and needs no clusters, which small products gain by.
    pub(super) fn suits_few(&self) -> bool {
        let tokens = self.tokens_of_matrix();
        match self.routing {
            Routing::Picked => true,
            Routing::Sorted => tokens <= 32,
            Routing::None => {
                let weights = self.shape.rows * self.shape.columns;
                let fits_at_once = self.few_blocks(FEW_32) <= 2 * self.multiprocessors();
                let is_tall = self.few_blocks(FEW_32_WIDE) > 2 * self.multiprocessors();
                match tokens {
                    ..=16 => true,
                    17..=32 => fits_at_once || is_tall || weights < 32_000_000,
                    33..=256 => (fits_at_once && weights <= 18_000_000) || weights * tokens < 600_000_000,
                    _ => false,
                }
            }
        }
    }

    fn few_blocks(&self, form: usize) -> usize {
        let form = FEW_FORMS[form];
        self.shape.rows.div_ceil(form.strips * TILE_ROWS) * self.busy_token_blocks(form.tokens)
    }

    pub(super) fn few_plan(&self) -> FewPlan {
        let tokens = self.tokens_of_matrix();
        let blocks_each = |form| self.few_blocks(form).div_ceil(self.multiprocessors());
        let form = if tokens <= 8 || self.routing == Routing::Picked {
            FEW_8
        } else if tokens <= 16 || blocks_each(FEW_16) == 1 {
            FEW_16
        } else if blocks_each(FEW_32) == 1 || (tokens <= 32 && blocks_each(FEW_32) == 2) {
            FEW_32
        } else {
            FEW_32_WIDE
        };
        // The more blocks a multiprocessor gets, the fewer warps each needs to keep the memory busy. But small blocks
        // that start early crowd onto whichever multiprocessors are free first, which hurts if they are few and long.
        let is_long = self.shape.width() >= 192;
        let warps = match (form, blocks_each(form)) {
            _ if self.sums_in_one_run() => 1,
            (_, 1) => 16,
            (FEW_8 | FEW_16, ..=4) if is_long => 16,
            (_, 2) | (FEW_8, ..=4) => 8,
            (FEW_8 | FEW_32_WIDE, 5..) if self.shape.width() > 32 => 8,
            _ => 4,
        };
        let mut plan = FewPlan { form, warps };
        while plan.warps > self.shape.width()
            || plan.shared_len(self.tokens) > self.gpu.shared_memory as usize
        {
            plan.warps /= 2;
        }
        plan
    }

    /// Every plan for many tokens that is worth considering. There is always one.
    pub(super) fn many_plans<'a>(&'a self, limits: &'a ClusterLimits) -> impl Iterator<Item = ManyPlan> + 'a {
        let tokens = self.tokens_of_matrix();
        // A size is of no use if the one below needs no more blocks.
        let sizes = (0..MANY_TOKENS.len()).filter(move |&size| match size {
            0 => tokens <= MANY_TOKENS[0],
            _ => tokens.div_ceil(MANY_TOKENS[size]) < tokens.div_ceil(MANY_TOKENS[size - 1]),
        });
        let whole = sizes.flat_map(|size| {
            let panels = match MANY_TOKENS[size] {
                ..128 => 1..=2,
                128..=160 => 2..=3,
                _ => 2..=2,
            };
            panels.map(move |panels| ManyPlan { size, panels, splits: 1 })
        });
        let may_split = self.routing == Routing::None && !self.sums_in_one_run();
        let max_splits = if may_split { MAX_SPLITS } else { 1 };
        whole.flat_map(move |plan| {
            let jobs = plan.row_blocks(self.shape) * self.token_blocks(plan.tokens());
            let clusters = &limits[plan.blocks_per_multiprocessor() - 1];
            let splits = (1..=max_splits).filter(move |&splits| splits == 1 || jobs <= clusters[splits]);
            splits.map(move |splits| ManyPlan { splits, ..plan })
        })
    }

    pub(super) fn many_plan(&self, limits: &ClusterLimits) -> ManyPlan {
        self.many_plans(limits)
            .min_by_key(|&plan| self.nanoseconds(plan) as u64)
            .expect("there is always a plan")
    }

    /// An estimate of a plan's time, less what all plans spend.
    fn nanoseconds(&self, plan: ManyPlan) -> f64 {
        let jobs = plan.row_blocks(self.shape) * self.busy_token_blocks(plan.tokens());
        let blocks = plan.blocks(self.gpu, jobs);
        let rounds = (jobs * plan.splits).div_ceil(blocks) as f64;
        let neighbours = blocks.div_ceil(self.multiprocessors()) as f64;
        let (tokens, panels) = (plan.tokens() as f64, plan.panels as f64);

        // One stage takes the longest of a warp's own latency, the tensor cores' time and the L2 cache's.
        let latency: f64 = if plan.is_large() { 375.0 } else { 358.0 };
        let tensor_cores = neighbours * panels * (78.0 + 0.67 * tokens);
        let cache = (blocks * plan.stage_len()) as f64 / 9700.0;
        let stages = self.shape.width().div_ceil(plan.splits) as f64;
        let storing = 6.4 * tokens * panels;
        let computing = rounds * (stages * latency.max(tensor_cores).max(cache) + storing);

        let reading = self.shape.codes_len() as f64 / 2925.0;
        let adding = if plan.splits > 1 {
            5.3 * tokens * panels * neighbours + 734.0 * plan.splits as f64
        } else {
            0.0
        };
        computing.max(reading) + 0.09 * computing.min(reading) + adding
    }
}

impl FewPlan {
    pub(super) fn shared_len(self, tokens: usize) -> usize {
        let form = FEW_FORMS[self.form];
        self.warps * form.stages * (form.strips * TILE_BYTES + tokens.min(form.tokens) * TILE_COLUMNS * 2)
    }
}

impl ManyPlan {
    /// The shared memory that a block may take, with this many on a multiprocessor. The driver keeps 1 KiB for each.
    pub(super) fn shared_budget(gpu: &DeviceInfo, blocks: usize) -> usize {
        (gpu.shared_memory as usize + 1024) / blocks - 1024
    }

    pub(super) fn tokens(self) -> usize {
        MANY_TOKENS[self.size]
    }

    pub(super) fn strips(self) -> usize {
        self.panels * PANEL_STRIPS
    }

    fn is_large(self) -> bool {
        self.tokens() >= 128
    }

    fn blocks_per_multiprocessor(self) -> usize {
        if self.is_large() { 1 } else { 2 }
    }

    pub(super) fn row_blocks(self, shape: Shape) -> usize {
        shape.strips().div_ceil(self.strips())
    }

    /// As few blocks as will take the jobs in the least number of rounds.
    pub(super) fn blocks(self, gpu: &DeviceInfo, jobs: usize) -> usize {
        if self.splits > 1 {
            return jobs * self.splits;
        }
        jobs.div_ceil(jobs.div_ceil(gpu.multiprocessors as usize * self.blocks_per_multiprocessor()))
    }

    /// This mirrors `MAX_THREADS` in the kernel's source, all of which a large block must have.
    pub(super) fn threads(self) -> usize {
        match self.tokens() {
            ..128 => 128 * self.panels + 32,
            128..=160 => 512,
            _ => 384,
        }
    }

    pub(super) fn can_store_boxes(self) -> bool {
        self.tokens() == 256 && self.splits == 1
    }

    pub(super) fn stage_len(self) -> usize {
        self.tokens() * TILE_COLUMNS * 2 + self.strips() * TILE_BYTES
    }

    /// The stages of the ring, and the shared memory of a block.
    pub(super) fn ring(self, gpu: &DeviceInfo, stores_boxes: bool) -> (usize, usize) {
        let fixed = RING_ALIGNMENT + if stores_boxes { BOX_BUFFERS_LEN } else { 0 };
        let each = self.stage_len() + STAGE_BARRIERS_LEN;
        let stages = (Self::shared_budget(gpu, self.blocks_per_multiprocessor()) - fixed) / each;
        (stages, fixed + stages * each)
    }
}
