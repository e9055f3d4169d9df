//! What can go wrong with a GPU.

/// Why the GPU could not be used, or why a call to it failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library could not be loaded.
    #[error("no NVIDIA driver was found: {0}")]
    NoDriver(String),
    /// The driver predates something that the kernels need.
    #[error("the NVIDIA driver is too old: {0}; version 525 (CUDA 12.0) or later is needed")]
    OldDriver(String),
    /// The driver sees no GPU of this number.
    #[error("there is no CUDA device {ordinal}: the driver sees {count} (check CUDA_VISIBLE_DEVICES)")]
    NoDevice {
        /// The number asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The GPU predates the kernels' instruction set.
    #[error("{name} has compute capability {major}.{minor}, and 7.0 or later is needed")]
    OldDevice {
        /// The GPU's name.
        name: String,
        /// Its compute capability, before the point.
        major: u32,
        /// Its compute capability, after the point.
        minor: u32,
    },
    /// The GPU has too little free memory. It stays usable.
    #[error("out of GPU memory: {needed} bytes are needed and {free} are free")]
    OutOfMemory {
        /// The bytes asked for.
        needed: u64,
        /// The bytes that were free.
        free: u64,
    },
    /// The system would not page-lock this much host memory. The GPU stays usable.
    #[error(
        "{needed} bytes of host memory could not be pinned: too little is free, or the system limits pinned \
         memory, as WSL does"
    )]
    OutOfPinnedMemory {
        /// The bytes asked for.
        needed: u64,
    },
    /// Memory or a stream belongs to another GPU, or to none.
    #[error("the memory or stream does not belong to CUDA device {0}")]
    WrongDevice(usize),
    /// The process was forked after CUDA had started, and CUDA does not work in such a child.
    #[error("CUDA cannot be used in a process forked after it started; spawn the process instead")]
    Forked,
    /// What the GPU encoded did not decode to its source.
    #[error("a chunk did not decode to its source: it was written to meanwhile, or memory is faulty")]
    Unconfirmed,
    /// A driver call failed.
    #[error("{call} failed with {name}: {text}")]
    Call {
        /// The driver's function.
        call: &'static str,
        /// The `CUresult`.
        code: i32,
        /// The driver's name for the code.
        name: String,
        /// The driver's description of it.
        text: String,
    },
}
