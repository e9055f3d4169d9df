//! A base whose tensors are in memory.

use std::path::Path;
use std::sync::Arc;

use crate::formats::store::Store;
use crate::formats::{Storage, TensorEntry};
use crate::{Checkpoint, Dtype, Result, Source, Tensor};

impl Tensor {
    /// A tensor whose bytes are all those of a source, such as a `Vec<u8>` or a buffer on a GPU. Errors call it part of
    /// `file`.
    pub fn from_source(
        file: impl AsRef<Path>,
        name: &str,
        dtype: Dtype,
        shape: &[u64],
        source: impl Source + 'static,
    ) -> Result<Self> {
        let store = Arc::new(Store::plain(file.as_ref(), source)?);
        let len = store.len();
        let entry = TensorEntry {
            name: name.to_owned(),
            dtype,
            shape: shape.to_vec(),
            storage: Storage::Content,
            range: 0..len,
        };
        let tensor = Self { store, entry: Arc::new(entry), lossy_mark: None };
        if dtype.byte_len(shape) != Some(len) {
            return Err(tensor.bad_argument(format_args!("{len} bytes do not make {shape:?} of {dtype}")));
        }
        Ok(tensor)
    }
}

impl Checkpoint {
    /// Tensors from anywhere, as one checkpoint. With [`Tensor::from_source`], it makes weights in memory a
    /// [base](crate::Options::base).
    ///
    /// ```
    /// # use weightpack::{Checkpoint, Contents, Dtype, Options, Tensor, TensorData};
    /// let mut weights: Vec<u8> = (0..40_000u32).map(|i| (i * i >> 5) as u8).collect();
    /// let old = Tensor::from_source("old", "w", Dtype::Bf16, &[20_000], weights.clone())?;
    /// let options = Options::new().base(Checkpoint::from_tensors("old", [old])?);
    ///
    /// let mut new = weights.clone();
    /// new[500] ^= 1;
    /// let mut update = std::io::Cursor::new(Vec::new());
    /// let tensor = TensorData::on_host("w", Dtype::Bf16, &[20_000], &new);
    /// assert!(Contents::new("new", [tensor], None)?.write_packed(&mut update, &options)?.stored_bytes < 400);
    ///
    /// let update = Checkpoint::from_source("update", update.into_inner())?;
    /// weightpack::apply([(update.tensor("w")?, &mut weights[..])], &Options::new())?;
    /// assert_eq!(weights, new);
    /// # Ok::<(), weightpack::Error>(())
    /// ```
    pub fn from_tensors(name: impl AsRef<Path>, tensors: impl IntoIterator<Item = Tensor>) -> Result<Self> {
        Self::new(name.as_ref(), tensors.into_iter().collect(), None)
    }
}
