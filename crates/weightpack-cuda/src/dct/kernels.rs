//! The shipped kernels, and the types that they share with the host.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::module::{Kernel, Module};
use crate::{DeviceBuffer, Gpu, Result};

/// The type of a transform's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    F32,
    F64,
}

impl Float {
    pub(super) fn bytes(self) -> usize {
        self.pick(4, 8)
    }

    pub(super) fn pick<T>(self, single: T, double: T) -> T {
        if self == Self::F32 { single } else { double }
    }

    /// Rounds a table to this type, and copies it to the GPU. An empty one has the address 0.
    pub(super) fn upload(self, gpu: &Gpu, table: &[f64]) -> Result<DeviceBuffer> {
        match self {
            _ if table.is_empty() => gpu.allocate(0),
            Self::F32 => gpu.upload(bytemuck::cast_slice(&Vec::from_iter(table.iter().map(|&x| x as f32)))),
            Self::F64 => gpu.upload(bytemuck::cast_slice(table)),
        }
    }

    /// The kernel `family` for this type, from the PTX that holds it.
    pub(super) fn kernel(self, gpu: &Gpu, family: &str, ptx: &'static str) -> Result<Kernel> {
        shipped(gpu, &format!("{family}_{}", self.pick("f32", "f64")), ptx)
    }
}

/// A shipped kernel. Its module is loaded once for all the plans that use it, and unloaded with the last.
pub(crate) fn shipped(gpu: &Gpu, name: &str, ptx: &'static str) -> Result<Kernel> {
    static LOADED: Mutex<BTreeMap<(usize, usize), Weak<Module>>> = Mutex::new(BTreeMap::new());
    // A forked child must fail here, before it meets a lock that some thread of its parent held.
    gpu.with(|_| Ok(()))?;
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let entry = loaded.entry((gpu.info().ordinal, ptx.as_ptr().addr())).or_default();
    let module = entry.upgrade().map_or_else(|| Module::load(gpu, ptx), Ok)?;
    *entry = Arc::downgrade(&module);
    module.kernel(&CString::new(name).expect("a kernel's name is text"))
}

/// As in `dct_divisor.cuh`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Divisor {
    pub(super) value: u32,
    pub(super) magic: u32,
}

impl Divisor {
    /// Gives 0 for every dividend.
    pub(super) const INFINITE: Self = Self { value: u32::MAX, magic: 0 };

    pub(super) fn new(value: usize) -> Self {
        Self { value: value as u32, magic: (1u32 << 31).div_ceil(value as u32) }
    }
}
