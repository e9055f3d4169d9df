//! The kernels, each module of which is loaded when first needed.

use std::ffi::CString;
use std::sync::OnceLock;

use crate::module::{Grid, Kernel, Module};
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
    zstd: OnceLock<Zstd>,
    lz4: OnceLock<Lz4>,
    encoder: OnceLock<Encoder>,
    scale: OnceLock<Kernel>,
}

/// Fills a cell on first use. A failure leaves it empty for the next try.
pub(super) fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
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

    /// Loads a module, and returns a function that finds its kernels by what follows the family's name.
    fn load(&self, family: &'static str, ptx: &str) -> Result<impl Fn(&str) -> Result<Kernel>> {
        let module = Module::load(&self.gpu, ptx)?;
        Ok(move |name: &str| {
            module.kernel(&CString::new(format!("{family}_{name}")).expect("names are text"))
        })
    }

    pub fn zstd(&self) -> Result<&Zstd> {
        once(&self.zstd, || {
            let kernel = self.load("zstd", include_str!("../../kernels/ptx/zstd_decode.ptx"))?;
            Ok(Zstd { stages: Stages::find(&kernel)?, literals: kernel("literals")? })
        })
    }

    pub fn lz4(&self) -> Result<&Lz4> {
        once(&self.lz4, || {
            let kernel = self.load("lz4", include_str!("../../kernels/ptx/lz4_decode.ptx"))?;
            let (stored, bare, measure_bare) = (kernel("stored")?, kernel("bare")?, kernel("measure_bare")?);
            Ok(Lz4 { stages: Stages::find(&kernel)?, stored, bare, measure_bare })
        })
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        once(&self.encoder, || {
            let kernel = self.load("zstd", include_str!("../../kernels/ptx/zstd_encode.ptx"))?;
            Ok(Encoder { find_matches: kernel("match")?, code: kernel("code")?, deliver: kernel("deliver")? })
        })
    }

    pub fn scale(&self) -> Result<&Kernel> {
        once(&self.scale, || self.load("blob", include_str!("../../kernels/ptx/blob_scale.ptx"))?("scale"))
    }
}
