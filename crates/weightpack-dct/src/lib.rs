//! The orthonormal DCT and the HCT tensor formats, on the CPU.
//!
//! ```
//! use weightpack_dct::Dct;
//!
//! let mut matrix = [2.0f32; 16];
//! Dct::new(4, 4)?.forward(&mut matrix)?;
//! assert!((matrix[0] - 8.0).abs() < 1e-6);
//! # Ok::<(), weightpack_dct::Error>(())
//! ```
//!
//! Large jobs use every thread of the current rayon pool. Call inside [`rayon::ThreadPool::install`] to
//! choose the number of threads, or in a forked process, where the global pool has lost its threads. Results
//! do not depend on the number of threads.

pub mod conformance;
mod error;
pub mod hct;
mod parallel;
mod transform;

pub use error::{Error, ErrorKind};
pub use transform::{Dct, MAX_SIDE, Real};
