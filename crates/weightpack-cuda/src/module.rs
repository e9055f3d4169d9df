//! Loading modules and launching their kernels.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use crate::driver::{Handle, LaunchAttribute, LaunchConfig, output};
use crate::{Gpu, Result, Stream};

#[derive(Debug)]
pub(crate) struct Module {
    gpu: Gpu,
    handle: Handle,
}

/// A module that ships as machine code for the usual GPUs, and as PTX for the others.
#[derive(Clone, Copy)]
pub(crate) struct Assembled {
    pub(crate) fatbin: &'static [u8],
    pub(crate) ptx: &'static str,
}

/// The [`Assembled`] module of this name, which must be among those that `scripts/make_ptx.py` assembles.
macro_rules! assembled {
    ($name:literal) => {
        $crate::module::Assembled {
            fatbin: include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/", $name, ".fatbin")),
            ptx: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/", $name, ".ptx")),
        }
    };
}
pub(crate) use assembled;

/// A kernel, which keeps its module loaded.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    module: Arc<Module>,
    handle: Handle,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
    /// Bytes of dynamic shared memory for each block.
    pub(crate) shared: u32,
}

/// A launch that may use what compute capability 9.0 added.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub(crate) grid: Grid,
    /// The blocks of a cluster, which run together and can read each other's shared memory.
    pub(crate) cluster: u32,
    /// Whether it may start while the previous kernel runs. The kernel must then wait for that one itself.
    pub(crate) starts_early: bool,
}

impl Launch {
    /// An ordinary launch.
    pub(crate) fn of(grid: Grid) -> Self {
        Self { grid, cluster: 1, starts_early: false }
    }

    fn with_config<T>(self, stream: Handle, call: impl FnOnce(&LaunchConfig) -> T) -> T {
        let attributes = [LaunchAttribute::cluster(self.cluster), LaunchAttribute::dependent_launch()];
        let attributes = &attributes[usize::from(self.cluster == 1)..1 + usize::from(self.starts_early)];
        call(&LaunchConfig {
            grid: [self.grid.blocks, 1, 1],
            block: [self.grid.threads, 1, 1],
            shared_bytes: self.grid.shared,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        })
    }
}

impl Module {
    /// The driver compiles the PTX for the GPU, and caches the result on disk.
    pub(crate) fn load(gpu: &Gpu, ptx: &str) -> Result<Arc<Self>> {
        // SAFETY: the image is a C string.
        unsafe { Self::load_image(gpu, CString::new(ptx).expect("PTX is text").as_bytes_with_nul()) }
    }

    /// The driver compiles the PTX only if it can use none of the machine code.
    pub(crate) fn load_assembled(gpu: &Gpu, module: Assembled) -> Result<Arc<Self>> {
        Self::load_machine_code(gpu, module).or_else(|_| Self::load(gpu, module.ptx))
    }

    fn load_machine_code(gpu: &Gpu, module: Assembled) -> Result<Arc<Self>> {
        // The driver reads a fatbin's headers as 64-bit words.
        let mut words = vec![0u64; module.fatbin.len().div_ceil(8)];
        let aligned = &mut bytemuck::cast_slice_mut(&mut words)[..module.fatbin.len()];
        aligned.copy_from_slice(module.fatbin);
        // SAFETY: the image is a whole fatbin.
        unsafe { Self::load_image(gpu, aligned) }
    }

    /// # Safety
    ///
    /// The driver takes no length, so the image must be a whole cubin or fatbin, or PTX that ends in a zero byte.
    pub(crate) unsafe fn load_image(gpu: &Gpu, image: &[u8]) -> Result<Arc<Self>> {
        // SAFETY: the caller's duty.
        let handle =
            gpu.with(|driver| output(|at| unsafe { driver.cuModuleLoadData(at, image.as_ptr().cast()) }))?;
        Ok(Arc::new(Self { gpu: gpu.clone(), handle }))
    }

    pub(crate) fn kernel(self: &Arc<Self>, name: &CStr) -> Result<Kernel> {
        let handle = self.gpu.with(|driver| {
            // SAFETY: the module is loaded.
            output(|at| unsafe { driver.cuModuleGetFunction(at, self.handle, name.as_ptr()) })
        })?;
        Ok(Kernel { module: self.clone(), handle })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: no kernel refers to the module any more, and those that were queued have ended.
        let _ = self.gpu.when_idle(|driver| unsafe { driver.cuModuleUnload(self.handle) });
    }
}

impl Kernel {
    pub(crate) fn gpu(&self) -> &Gpu {
        &self.module.gpu
    }

    /// Lets launches have more than 48 KiB of shared memory, up to the GPU's limit.
    pub(crate) fn allow_shared(&self, bytes: u32) -> Result<()> {
        const MAX_DYNAMIC_SHARED: i32 = 8;
        // SAFETY: the function's module is loaded.
        self.gpu().with(|driver| unsafe {
            driver.cuFuncSetAttribute(self.handle, MAX_DYNAMIC_SHARED, bytes as i32)
        })
    }

    /// How many clusters of this shape the GPU can run at once.
    pub(crate) fn resident_clusters(&self, cluster: Grid) -> Result<usize> {
        let launch = Launch { cluster: cluster.blocks, ..Launch::of(cluster) };
        let clusters = launch.with_config(0, |config| {
            self.gpu().with(|driver| {
                // SAFETY: the function's module is loaded, and the pointers are to locals.
                output(|at| unsafe { driver.cuOccupancyMaxActiveClusters(at, self.handle, config) })
            })
        })?;
        Ok(clusters as usize)
    }

    /// As [`Kernel::launch`], with each argument given as its parameter's bytes.
    ///
    /// # Safety
    ///
    /// As for that.
    pub(crate) unsafe fn launch_bytes<const N: usize>(
        &self,
        stream: &Stream,
        launch: Launch,
        arguments: [&[u8]; N],
    ) -> Result<()> {
        self.gpu().expect_same(&stream.gpu)?;
        if launch.grid.blocks == 0 {
            return Ok(());
        }
        let mut pointers = arguments.map(|argument| argument.as_ptr().cast_mut().cast::<c_void>());
        launch.with_config(stream.handle, |config| {
            // SAFETY: the caller's duty. The driver only reads the arguments, and copies them before it returns.
            self.gpu().with(|driver| unsafe {
                driver.cuLaunchKernelEx(config, self.handle, pointers.as_mut_ptr(), std::ptr::null_mut())
            })
        })
    }

    /// Queues the kernel, unless there are no blocks. It reads as many low bytes of each argument as its
    /// parameter has.
    ///
    /// # Safety
    ///
    /// The arguments must be the kernel's, and whatever it reaches through them must stay valid until it ends.
    pub(crate) unsafe fn launch<const N: usize>(
        &self,
        stream: &Stream,
        grid: Grid,
        arguments: [u64; N],
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.launch_with(stream, grid, arguments) }
    }

    /// As [`Kernel::launch`], for parameters that are structs.
    ///
    /// # Safety
    ///
    /// As for that.
    pub(crate) unsafe fn launch_with<T, const N: usize>(
        &self,
        stream: &Stream,
        Grid { blocks, threads, shared }: Grid,
        mut arguments: [T; N],
    ) -> Result<()> {
        self.gpu().expect_same(&stream.gpu)?;
        if blocks == 0 {
            return Ok(());
        }
        let mut pointers = arguments.each_mut().map(|argument| (argument as *mut T).cast::<c_void>());
        let (list, none) = (pointers.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the caller's duty. The driver copies the arguments before it returns.
        self.gpu().with(|driver| unsafe {
            driver.cuLaunchKernel(self.handle, blocks, 1, 1, threads, 1, 1, shared, stream.handle, list, none)
        })
    }
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::gpu::is_real;
    use weightpack_testkit::skip_for_hardware;

    use super::*;

    /// Every other test would pass on the PTX alone.
    #[test]
    fn the_driver_takes_the_machine_code() {
        if !is_real() {
            return skip_for_hardware("only a real GPU runs machine code");
        }
        let gpu = Gpu::open(0).unwrap();
        if !matches!(gpu.info().compute_capability, (7, 5) | (8..=10 | 12, _)) {
            return skip_for_hardware("no machine code is shipped for this GPU");
        }
        let module = Module::load_machine_code(&gpu, assembled!("rans_decode")).unwrap();
        module.kernel(c"rans_decode").unwrap();
    }
}
