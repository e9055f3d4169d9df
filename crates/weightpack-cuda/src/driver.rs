//! The driver's functions, looked up once at run time.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::Library;

use crate::{Error, Result};

/// Container images lack the unversioned name.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// The PTX comes from CUDA 12.0's compiler, and older drivers refuse it.
const OLDEST_VERSION: c_int = 12_000;

pub(crate) const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;

/// A context, stream, event, module or function. The driver lets any thread use them.
pub(crate) type Handle = usize;

/// A `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub(crate) grid: [c_uint; 3],
    pub(crate) block: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) stream: Handle,
    pub(crate) attributes: *const LaunchAttribute,
    pub(crate) attribute_count: c_uint,
}

/// A `CUlaunchAttribute`. Its value is a union of 64 bytes, which starts 8 bytes in.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    id: c_int,
    padding: c_int,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    /// Blocks run in clusters of this size.
    pub(crate) fn cluster(blocks: c_uint) -> Self {
        Self::new(4, &[blocks, 1, 1])
    }

    /// The kernel may start before the previous one in its stream has ended.
    pub(crate) fn dependent_launch() -> Self {
        Self::new(6, &[1])
    }

    fn new(id: c_int, fields: &[c_uint]) -> Self {
        let mut value = [0; 16];
        value[..fields.len()].copy_from_slice(fields);
        Self { id, padding: 0, value }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Functions {
            $($name: unsafe extern "system" fn($($type),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &Library) -> Result<Self> {
                Ok(Self {
                    // SAFETY: each signature is the one in the driver API's reference.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| Error::OldDriver(format!("it lacks {}", stringify!($name))))?,)*
                })
            }
        }

        impl Driver {
            $(
                /// # Safety
                ///
                /// The arguments must be what the driver API's reference demands.
                pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller's duty.
                    self.check(stringify!($name), unsafe { (self.functions.$name)($($argument),*) })
                }
            )*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: u64);
    cuMemHostRegister_v2(memory: *mut c_void, len: usize, flags: c_uint);
    cuMemHostUnregister(memory: *mut c_void);
    cuMemHostAlloc(memory: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(memory: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut u64, memory: *mut c_void, flags: c_uint);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, len: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, len: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle);
    cuMemsetD8Async(to: u64, byte: u8, len: usize, stream: Handle);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuOccupancyMaxActiveClusters(clusters: *mut c_int, function: Handle, config: *const LaunchConfig);
    cuTensorMapEncodeTiled(
        map: *mut c_void, data_type: c_int, rank: c_uint, address: u64, extents: *const u64, strides: *const u64,
        box_extents: *const u32, steps: *const u32, interleave: c_int, swizzle: c_int, l2_promotion: c_int,
        fill: c_int
    );
}

/// The loaded driver. It is never unloaded.
pub(crate) struct Driver {
    functions: Functions,
    library: Library,
    pub(crate) version: c_int,
    pub(crate) device_count: usize,
}

/// Whether this process was forked from one that had loaded the driver. Asking the system for the process's number
/// instead would cost several system calls for each launch.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

#[cfg(unix)]
fn watch_for_forks() {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        fn pthread_atfork(prepare: Handler, in_parent: Handler, in_child: Handler) -> c_int;
    }
    extern "C" fn note_fork() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    let status = unsafe { pthread_atfork(None, None, Some(note_fork)) };
    assert_eq!(status, 0, "there is no memory for a fork handler");
}

impl Driver {
    /// Loads and starts the driver on the first call.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        let driver = DRIVER.get_or_init(Self::load).as_ref().map_err(Clone::clone)?;
        driver.check_process()?;
        Ok(driver)
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if IS_FORKED.load(Ordering::Relaxed) { Err(Error::Forked) } else { Ok(()) }
    }

    fn load() -> Result<Self> {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::NoDriver(if cause.contains(LIBRARY) { cause } else { format!("{LIBRARY}: {cause}") })
        })?;
        let functions = Functions::find(&library)?;
        #[cfg(unix)]
        watch_for_forks();
        let mut driver = Self { functions, library, version: 0, device_count: 0 };
        // SAFETY: the pointer is to a local.
        driver.version = output(|version| unsafe { driver.cuDriverGetVersion(version) })?;
        if driver.version < OLDEST_VERSION {
            let (major, minor) = driver.major_and_minor();
            return Err(Error::OldDriver(format!("it supports CUDA {major}.{minor}")));
        }
        // SAFETY: zero is the only valid argument.
        let count = match unsafe { driver.cuInit(0) } {
            Err(Error::Call { code: NO_DEVICE, .. }) => 0,
            // SAFETY: the pointer is to a local.
            started => started.and_then(|()| output(|count| unsafe { driver.cuDeviceGetCount(count) }))?,
        };
        driver.device_count = count as usize;
        Ok(driver)
    }

    pub(crate) fn major_and_minor(&self) -> (u32, u32) {
        (self.version as u32 / 1000, self.version as u32 % 1000 / 10)
    }

    fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let name = self.describe("cuGetErrorName", code).unwrap_or_else(|| format!("error {code}"));
        let text = self.describe("cuGetErrorString", code).unwrap_or_else(|| "no description".into());
        Err(Error::Call { call, code, name, text })
    }

    fn describe(&self, function: &str, code: c_int) -> Option<String> {
        type Describe = unsafe extern "system" fn(c_int, *mut *const c_char) -> c_int;
        let mut text = std::ptr::null();
        // SAFETY: both functions have this signature, and on success give a static C string.
        unsafe {
            let found = self.library.get::<Describe>(function).ok()?(code, &mut text) == 0;
            (found && !text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

/// Runs a call that returns its result through a pointer.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}
