//! The HCT family of tensor formats.
//!
//! [`parse`] checks a file and describes its tensor. Coefficients stay as they are stored, in a [`Spectrum`]
//! that either the CPU or a GPU can decode. [`entries`] lists the tensors of a model file, and [`encode`]
//! writes V3.
//!
//! ```
//! use weightpack_dct::hct::{self, ReadOptions, WriteOptions};
//!
//! let ramp: Vec<f32> = (0..48 * 64).map(|i| i as f32 / 1000.0).collect();
//! let encoded = hct::encode(&ramp, &[48, 64], &WriteOptions::new(0.1))?;
//! assert!(encoded.relative_error < 1e-3);
//!
//! let tensor = hct::parse(&encoded.bytes, &ReadOptions::new())?;
//! assert_eq!(tensor.shape(), [48, 64]);
//! assert!((tensor.decode()?[1000] - 1.0).abs() < 0.01);
//! # Ok::<(), weightpack_dct::Error>(())
//! ```

mod bitmap;
mod bytes;
mod checks;
mod container;
mod detect;
mod envelope;
mod hctn;
mod htns;
mod model;
mod outline;
mod plain;
mod select;
mod shape;
mod spectrum;
mod tensor;
mod v3;
mod v3_header;
mod wrapper;
mod write;

pub use detect::is_hct;
pub use model::{Entry, V3_DTYPE, entries};
pub use plain::Dtype;
pub use spectrum::{Precision, Spectrum};
pub use tensor::{Layout, Tensor};
pub use write::{Encoded, WriteOptions, encode};
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub use {
    checks::Checks,
    outline::{Outline, outline},
    plain::Plain,
    shape::matrix_shape,
    tensor::Content,
    write::encode_with,
};

use crate::error::{Result, ensure, error};
use container::Container;

/// How to read a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ReadOptions {
    shape: Option<Vec<usize>>,
    fragments: Option<usize>,
    max_values: usize,
}

impl ReadOptions {
    /// Reads every fragment and takes the shape from the file.
    pub fn new() -> Self {
        Self { shape: None, fragments: None, max_values: u32::MAX as usize }
    }

    /// Gives the shape, which V3-B needs. Where the file stores one, the two must agree.
    pub fn shape(mut self, shape: &[usize]) -> Self {
        self.shape = Some(shape.to_vec());
        self
    }

    /// Uses only the first `count` fragments, and takes the coefficients of the others as zero.
    ///
    /// A bare V3 stream may then end anywhere after those fragments. HCTN has none and is always read whole.
    pub fn first_fragments(mut self, count: usize) -> Self {
        self.fragments = Some(count);
        self
    }

    /// Refuses tensors of more than `count` values. The default is 2^32 - 1.
    pub fn max_values(mut self, count: usize) -> Self {
        self.max_values = count;
        self
    }
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Checks a file of one tensor, checksums included, and describes the tensor.
///
/// # Errors
/// If the file is damaged, needs a shape, or is a variant that is not read. A model file goes to [`entries`].
pub fn parse<'a>(bytes: &'a [u8], options: &ReadOptions) -> Result<Tensor<'a>> {
    parse_with_buffer(bytes, options, Vec::new())
}

/// As [`parse`], but leaves the checks that read every value to be made while the values are copied.
///
/// It gives none for anything but a bare V3-A or V2 stream of sound structure. [`parse`] reads or refuses the rest.
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub fn parse_unchecked<'a>(bytes: &'a [u8], options: &ReadOptions) -> Option<(Tensor<'a>, Checks<'a>)> {
    let is_bare = matches!(Container::of(bytes), Container::Envelope);
    (is_bare && options.fragments != Some(0)).then(|| v3::parse_unchecked(bytes, options))?
}

/// As [`parse`], with memory from [`Tensor::into_buffer`] to decode a Zstandard frame into.
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub fn parse_with_buffer<'a>(bytes: &'a [u8], options: &ReadOptions, buffer: Vec<u8>) -> Result<Tensor<'a>> {
    ensure!(options.fragments != Some(0), InvalidArgument, "at least one fragment must be read");
    match Container::of(bytes) {
        Container::Hctn => hctn::parse(bytes, options),
        Container::Htns => htns::parse(bytes, options),
        Container::Zstd => v3::parse(wrapper::unwrap(bytes, options, buffer)?.into(), true, options),
        Container::Envelope => v3::parse(bytes.into(), false, options),
        Container::Unread(name) => Err(error!(Unsupported, "{name} is not supported")),
        Container::Model => {
            Err(error!(InvalidArgument, "this is a safetensors-shaped model file, not a single HCT tensor"))
        }
    }
}
