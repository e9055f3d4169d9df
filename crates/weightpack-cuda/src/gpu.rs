//! Finding GPUs, and holding one's primary context.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::driver::{Driver, Handle, output};
use crate::in_flight::InFlight;
use crate::{Error, Result};

const MULTIPROCESSORS: c_int = 16;
const MAX_SHARED_MEMORY: c_int = 97;
const COMPUTE_MAJOR: c_int = 75;
const COMPUTE_MINOR: c_int = 76;
const CAPTURE_MODE_RELAXED: c_int = 2;

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number, as in `cuda:0`.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its compute capability, before and after the point.
    pub compute_capability: (u32, u32),
    /// Its memory in bytes.
    pub memory: u64,
    /// The number of its multiprocessors.
    pub multiprocessors: u32,
    /// The most shared memory that a block can have, in bytes.
    pub shared_memory: u32,
}

/// The newest CUDA version that the driver supports, before and after the point.
pub fn driver_version() -> Result<(u32, u32)> {
    Ok(Driver::get()?.major_and_minor())
}

/// Lists the visible GPUs, without creating a context on any.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let driver = Driver::get()?;
    (0..driver.device_count).map(|ordinal| Ok(find(driver, ordinal)?.1)).collect()
}

fn find(driver: &Driver, ordinal: usize) -> Result<(c_int, DeviceInfo)> {
    if ordinal >= driver.device_count {
        return Err(Error::NoDevice { ordinal, count: driver.device_count });
    }
    let mut name = [0u8; 256];
    // SAFETY: the ordinal exists, and each pointer is to a local of the size given.
    unsafe {
        let device = output(|device| driver.cuDeviceGet(device, ordinal as c_int))?;
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device)?;
        let name = String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or(&[])).into_owned();
        let attribute = |which| output(|value| driver.cuDeviceGetAttribute(value, which, device));
        let compute_capability = (attribute(COMPUTE_MAJOR)? as u32, attribute(COMPUTE_MINOR)? as u32);
        let memory = output(|bytes| driver.cuDeviceTotalMem_v2(bytes, device))? as u64;
        let (multiprocessors, shared_memory) =
            (attribute(MULTIPROCESSORS)? as u32, attribute(MAX_SHARED_MEMORY)? as u32);
        Ok((device, DeviceInfo { ordinal, name, compute_capability, memory, multiprocessors, shared_memory }))
    }
}

/// One GPU. Clones share it, and whatever is made from it keeps it open.
#[derive(Clone)]
pub struct Gpu(Arc<Context>);

struct Context {
    driver: &'static Driver,
    device: c_int,
    handle: Handle,
    info: DeviceInfo,
    in_flight: InFlight,
}

impl Gpu {
    /// Opens the GPU of this number. The others are left alone.
    pub fn open(ordinal: usize) -> Result<Self> {
        // Memory from one opening may be used on a stream from another, so they share the record of those streams.
        static OPEN: Mutex<BTreeMap<usize, Weak<Context>>> = Mutex::new(BTreeMap::new());
        let driver = Driver::get()?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = open.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(Self(context));
        }
        let (device, info) = find(driver, ordinal)?;
        if let (major @ ..7, minor) = info.compute_capability {
            return Err(Error::OldDevice { name: info.name, major, minor });
        }
        // SAFETY: the device exists.
        let handle = output(|context| unsafe { driver.cuDevicePrimaryCtxRetain(context, device) })?;
        let context = Arc::new(Context { driver, device, handle, info, in_flight: InFlight::default() });
        open.insert(ordinal, Arc::downgrade(&context));
        Ok(Self(context))
    }

    /// Its number, name and size.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The bytes of its memory that are free now.
    pub fn free_memory(&self) -> Result<u64> {
        // SAFETY: both pointers are to locals.
        self.with(|driver| output(|free| unsafe { driver.cuMemGetInfo_v2(free, &mut 0) })).map(|n| n as u64)
    }

    /// Keeps the context current on this thread during `work`, which makes the calls within it cheaper.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.with(|_| Ok(work()))
    }

    /// Fails unless `other` is the same GPU.
    pub(crate) fn expect_same(&self, other: &Self) -> Result<()> {
        if self.0.device == other.0.device { Ok(()) } else { Err(Error::WrongDevice(self.0.info.ordinal)) }
    }

    /// Runs driver calls with the context current, and then restores the thread's own.
    pub(crate) fn with<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.0.with(calls)
    }

    /// As [`Gpu::with`], once all the work that was queued through a `Stream` has ended. It is for freeing things.
    pub(crate) fn when_idle(&self, calls: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        self.with(|driver| {
            self.0.in_flight.synchronize(driver);
            calls(driver)
        })
    }

    /// Fails in a forked process, where a lock may be held by a thread that is gone.
    pub(crate) fn in_flight(&self) -> Result<&InFlight> {
        self.0.driver.check_process()?;
        Ok(&self.0.in_flight)
    }
}

impl Context {
    fn with<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let driver = self.driver;
        driver.check_process()?;
        // In a thread's default mode, to allocate or to wait invalidates a graph that any other thread is capturing.
        let mut capture_mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut capture_mode) }?;
        let mut saved = SavedThreadState { driver, capture_mode, has_pushed: false };
        // SAFETY: the pointer is to a local.
        if output(|current| unsafe { driver.cuCtxGetCurrent(current) })? != self.handle {
            // SAFETY: the context is retained while `self` lives.
            unsafe { driver.cuCtxPushCurrent_v2(self.handle) }?;
            saved.has_pushed = true;
        }
        calls(driver)
    }
}

/// Gives a thread its own context and capture mode back when it is dropped.
struct SavedThreadState {
    driver: &'static Driver,
    capture_mode: c_int,
    has_pushed: bool,
}

impl Drop for SavedThreadState {
    fn drop(&mut self) {
        // SAFETY: this undoes what `Context::with` did, and the pointers are to a local and a field.
        unsafe {
            if self.has_pushed {
                let _ = self.driver.cuCtxPopCurrent_v2(&mut 0);
            }
            let _ = self.driver.cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.0.info.ordinal)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.driver.check_process().is_ok() {
            let _ = self.with(|driver| {
                self.in_flight.clear(driver);
                Ok(())
            });
            // SAFETY: this balances the retain in `open`, and all that used the context is gone.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}
