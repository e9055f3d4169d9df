//! The mock GPU, and memory on it whose surroundings are watched.

use std::sync::LazyLock;

use weightpack_cuda::{DeviceBuffer, DeviceSlice, Gpu};

const GUARD: u8 = 0xa5;

/// A target opens it before it starts, so that libFuzzer knows the kernels' counters.
pub static GPU: LazyLock<Gpu> = LazyLock::new(|| {
    let gpu = Gpu::open(0).expect("fuzz/run builds the mock driver, and points LD_LIBRARY_PATH at it");
    assert_eq!(gpu.info().name, "Mock GPU", "a real GPU gives no coverage");
    gpu
});

/// Bytes that end their allocation, so that the sanitizer sees an access past them, and follow some guard bytes.
pub struct Guarded {
    buffer: DeviceBuffer,
    skew: usize,
}

impl Guarded {
    /// Starts `skew` bytes past an aligned address.
    pub fn new(bytes: &[u8], skew: usize) -> Self {
        Self { buffer: GPU.upload(&[&vec![GUARD; skew], bytes].concat()).unwrap(), skew }
    }

    pub fn blank(len: usize, skew: usize) -> Self {
        Self::new(&vec![GUARD; len], skew)
    }

    pub fn slice(&self) -> DeviceSlice<'_> {
        self.buffer.slice(self.skew..)
    }

    /// Checks the guard bytes, and returns the others.
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = self.buffer.to_vec().unwrap();
        assert!(bytes.drain(..self.skew).all(|byte| byte == GUARD), "a write left its output");
        bytes
    }
}
