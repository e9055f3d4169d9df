//! The kernels, each module of which is loaded when first needed.

use std::ffi::CString;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use crate::module::{Grid, Kernel, Module, assembled};
use crate::{Gpu, Result};

/// Warps in a block, for the kernels that give each piece of work a warp.
const WARPS: u32 = 4;

/// A grid of at least this many warps.
pub(super) fn warps(count: usize) -> Grid {
    Grid { blocks: (count as u32).div_ceil(WARPS), threads: 32 * WARPS, shared: 0 }
}

pub(super) fn grid(blocks: usize, threads: u32) -> Grid {
    Grid { blocks: blocks as u32, threads, shared: 0 }
}

/// The stages that decode frames. Both formats' kernels of one name take the same arguments.
#[derive(Debug)]
pub(super) struct Stages {
    pub scan: Kernel,
    pub measure: Kernel,
    pub place: Kernel,
    pub execute: Kernel,
    pub link: Kernel,
    pub chase: Kernel,
    pub check: Kernel,
}

#[derive(Debug)]
pub(super) struct Zstd {
    pub stages: Stages,
    pub literals: Kernel,
}

#[derive(Debug)]
pub(super) struct Lz4 {
    pub stages: Stages,
    pub stored: Kernel,
    pub bare: Kernel,
    pub measure_bare: Kernel,
}

#[derive(Debug)]
pub(super) struct Encoder {
    pub find_matches: Kernel,
    pub code: Kernel,
    pub deliver: Kernel,
}

#[derive(Debug)]
pub(super) struct Kernels {
    gpu: Gpu,
    zstd: OnceCell<Zstd>,
    lz4: OnceCell<Lz4>,
    encoder: OnceCell<Encoder>,
    scale: OnceCell<Kernel>,
}

/// A function that finds a module's kernels by what follows their family's name.
fn family(prefix: &'static str, module: Arc<Module>) -> impl Fn(&str) -> Result<Kernel> {
    move |name| module.kernel(&CString::new(format!("{prefix}_{name}")).expect("names are text"))
}

impl Stages {
    fn find(kernel: &impl Fn(&str) -> Result<Kernel>) -> Result<Self> {
        Ok(Self {
            scan: kernel("scan")?,
            measure: kernel("measure")?,
            place: kernel("place")?,
            execute: kernel("execute")?,
            link: kernel("link")?,
            chase: kernel("chase")?,
            check: kernel("check")?,
        })
    }
}

impl Kernels {
    pub fn new(gpu: &Gpu) -> Self {
        let (zstd, lz4, encoder, scale) = Default::default();
        Self { gpu: gpu.clone(), zstd, lz4, encoder, scale }
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn zstd(&self) -> Result<&Zstd> {
        self.zstd.get_or_try_init(|| {
            let kernel = family("zstd", Module::load_assembled(&self.gpu, assembled!("zstd_decode"))?);
            Ok(Zstd { stages: Stages::find(&kernel)?, literals: kernel("literals")? })
        })
    }

    pub fn lz4(&self) -> Result<&Lz4> {
        self.lz4.get_or_try_init(|| {
            let kernel = family("lz4", Module::load_assembled(&self.gpu, assembled!("lz4_decode"))?);
            let (stored, bare, measure_bare) = (kernel("stored")?, kernel("bare")?, kernel("measure_bare")?);
            Ok(Lz4 { stages: Stages::find(&kernel)?, stored, bare, measure_bare })
        })
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        self.encoder.get_or_try_init(|| {
            let kernel =
                family("zstd", Module::load(&self.gpu, include_str!("../../kernels/ptx/zstd_encode.ptx"))?);
            Ok(Encoder { find_matches: kernel("match")?, code: kernel("code")?, deliver: kernel("deliver")? })
        })
    }

    pub fn scale(&self) -> Result<&Kernel> {
        self.scale.get_or_try_init(|| {
            Module::load(&self.gpu, include_str!("../../kernels/ptx/blob_scale.ptx"))?.kernel(c"blob_scale")
        })
    }
}
