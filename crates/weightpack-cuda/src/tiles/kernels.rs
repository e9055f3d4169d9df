//! The kernels for tiles on one GPU. The driver takes a second or so to compile each product, so those are loaded
//! when they are first used.

use std::ffi::CString;
use std::sync::{Arc, Mutex};

use once_cell::sync::OnceCell;

use super::order::Order;
use super::plan::{ClusterLimits, FEW_FORMS, MANY_TOKENS, ManyPlan};
use crate::module::{Grid, Kernel, Module};
use crate::{Gpu, Result};

/// The warps in a block of the kernels that pack and unpack.
const WARPS: usize = 4;

/// In the order of [`MANY_TOKENS`].
const MANY_PTX: [&str; MANY_TOKENS.len()] = [
    include_str!("../../kernels/ptx/tile_many_32.ptx"),
    include_str!("../../kernels/ptx/tile_many_64.ptx"),
    include_str!("../../kernels/ptx/tile_many_128.ptx"),
    include_str!("../../kernels/ptx/tile_many_160.ptx"),
    include_str!("../../kernels/ptx/tile_many_176.ptx"),
    include_str!("../../kernels/ptx/tile_many_192.ptx"),
    include_str!("../../kernels/ptx/tile_many_256.ptx"),
];

/// Packs, unpacks and multiplies tiles on one GPU. Clones share the kernels, and threads and streams may too.
///
/// # Panics
///
/// Every method panics if its memory does not have the length and alignment that it describes. Values are aligned to
/// their own size.
#[derive(Clone, Debug)]
pub struct TileKernels(pub(super) Arc<Kernels>);

#[derive(Debug)]
pub(super) struct Kernels {
    pub(super) gpu: Gpu,
    /// Whether to use `wgmma`, which exists on that generation alone, and the rest of what it added.
    pub(super) is_hopper: bool,
    pub(super) choose_bases: Kernel,
    pub(super) count_outliers: Kernel,
    pub(super) pack: Kernel,
    pub(super) unpack: Kernel,
    pub(super) gather: Kernel,
    pub(super) align: Kernel,
    pub(super) order: Mutex<Order>,
    few: OnceCell<Vec<Kernel>>,
    many: [OnceCell<Kernel>; MANY_TOKENS.len()],
    cluster_limits: OnceCell<ClusterLimits>,
}

impl TileKernels {
    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::load(gpu, gpu.info().compute_capability == (9, 0))
    }

    pub(super) fn load(gpu: &Gpu, is_hopper: bool) -> Result<Self> {
        let packing = Module::load(gpu, include_str!("../../kernels/ptx/tile_pack.ptx"))?;
        let unpacking = Module::load(gpu, include_str!("../../kernels/ptx/tile_unpack.ptx"))?;
        let aligning = Module::load(gpu, include_str!("../../kernels/ptx/tile_align.ptx"))?;
        Ok(Self(Arc::new(Kernels {
            gpu: gpu.clone(),
            is_hopper,
            choose_bases: packing.kernel(c"tile_choose_bases")?,
            count_outliers: packing.kernel(c"tile_count_outliers")?,
            pack: packing.kernel(c"tile_pack")?,
            unpack: unpacking.kernel(c"tile_unpack")?,
            gather: unpacking.kernel(c"tile_gather")?,
            align: aligning.kernel(c"tile_align")?,
            order: Mutex::default(),
            few: OnceCell::new(),
            many: Default::default(),
            cluster_limits: OnceCell::new(),
        })))
    }

    /// Whether the GPU has tensor cores for bf16, as those of compute capability 8.0 and later do. On any other,
    /// tiles must be unpacked to be multiplied.
    pub fn can_multiply(&self) -> bool {
        self.0.gpu.info().compute_capability >= (8, 0)
    }
}

impl Kernels {
    /// The product for few tokens, by its place in [`FEW_FORMS`].
    pub(super) fn few(&self, form: usize) -> Result<&Kernel> {
        let kernels = self.few.get_or_try_init(|| {
            let (prefix, ptx) = if self.is_hopper {
                ("tile_few_hopper", include_str!("../../kernels/ptx/tile_few_hopper.ptx"))
            } else {
                ("tile_few", include_str!("../../kernels/ptx/tile_few.ptx"))
            };
            let module = Module::load(&self.gpu, ptx)?;
            let names = FEW_FORMS.iter().map(|form| format!("{prefix}_{}x{}", form.strips, form.tokens));
            names.map(|name| self.product(&module, name)).collect()
        })?;
        Ok(&kernels[form])
    }

    /// The product for many tokens, by its place in [`MANY_TOKENS`].
    pub(super) fn many(&self, size: usize) -> Result<&Kernel> {
        self.many[size].get_or_try_init(|| {
            let module = Module::load(&self.gpu, MANY_PTX[size])?;
            self.product(&module, format!("tile_many_{}", MANY_TOKENS[size]))
        })
    }

    /// Clusters cannot span the GPU's groups of multiprocessors, whose sizes differ from one chip to the next.
    pub(super) fn cluster_limits(&self) -> Result<&ClusterLimits> {
        self.cluster_limits.get_or_try_init(|| {
            let kernel = self.many(0)?;
            let mut limits = ClusterLimits::default();
            for (less_one, clusters) in limits.iter_mut().enumerate() {
                let shared = ManyPlan::shared_budget(self.gpu.info(), less_one + 1) as u32;
                for (splits, limit) in clusters.iter_mut().enumerate().skip(2) {
                    let cluster = Grid { blocks: splits as u32, threads: 32, shared };
                    *limit = kernel.resident_clusters(cluster)?;
                }
            }
            Ok(limits)
        })
    }

    fn product(&self, module: &Arc<Module>, name: String) -> Result<Kernel> {
        let kernel = module.kernel(&CString::new(name).expect("a name has no zero byte"))?;
        kernel.allow_shared(self.gpu.info().shared_memory)?;
        Ok(kernel)
    }
}

/// A count of blocks or tokens. No GPU has the memory for a job that overflows it.
pub(super) fn count(value: usize) -> u32 {
    i32::try_from(value).expect("the job is too large for one launch") as u32
}

/// The launch of a kernel that packs or unpacks, with this many warps.
pub(super) fn grid_of_warps(warps: usize) -> Grid {
    Grid { blocks: count(warps.div_ceil(WARPS)), threads: 32 * WARPS as u32, shared: 0 }
}
