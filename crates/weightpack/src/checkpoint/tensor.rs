//! A handle to a tensor's bytes in a file.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::codec_use::{CodecUse, codec_uses};
use crate::checkpoint::base;
use crate::formats::View;
use crate::formats::safetensors::TensorEntry;
use crate::formats::store::Store;
use crate::{Dtype, Error, ErrorKind, Result};

/// A tensor, or some of its rows, that can be loaded. It keeps its file open.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) store: Arc<Store<'static>>,
    pub(crate) entry: Arc<TensorEntry>,
}

impl Tensor {
    pub(crate) fn all(store: Store<'static>, entries: Vec<TensorEntry>) -> Vec<Self> {
        let store = Arc::new(store);
        entries.into_iter().map(|entry| Self { store: store.clone(), entry: Arc::new(entry) }).collect()
    }

    /// Its name, which may be any text.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// Its element type.
    pub fn dtype(&self) -> Dtype {
        self.entry.dtype
    }

    /// Its extents. A scalar has none.
    pub fn shape(&self) -> &[u64] {
        &self.entry.shape
    }

    /// Its type and shape in its file, if it is of a kind that cannot be loaded, such as GGUF's `Q4_0`.
    /// [`Tensor::dtype`] and [`Tensor::shape`] then describe the bytes that it takes.
    pub fn unloadable(&self) -> Option<(&str, &[u64])> {
        self.view()?.unloadable()
    }

    /// How to make it, unless its bytes lie in the file as they are.
    pub(crate) fn view(&self) -> Option<&View> {
        View::at(&self.store, self.entry.range.start)
    }

    /// Its size once loaded.
    pub fn byte_len(&self) -> usize {
        (self.entry.range.end - self.entry.range.start) as usize
    }

    /// The file that holds it.
    pub fn file(&self) -> &Path {
        &self.store.name
    }

    /// How it is stored. A chunk that it shares counts in proportion.
    pub fn codecs(&self) -> Vec<CodecUse> {
        codec_uses(&self.store, &self.entry.range)
    }

    /// The name of the base model's tensor that it is stored as a difference from, if it is.
    pub fn base(&self) -> Option<&str> {
        base::needs(&self.store, self.entry.range.clone()).next().map(base::Need::tensor_name)
    }

    /// A range along its first axis. Loading that reads only the chunks that hold it.
    pub fn rows(&self, rows: Range<u64>) -> Result<Self> {
        let count = *self.shape().first().ok_or_else(|| self.misuse("a scalar has no rows"))?;
        if rows.start > rows.end || rows.end > count {
            return Err(self.misuse(format_args!("rows {rows:?} are not within its {count}")));
        }
        let shape_of = |rows: u64| [&[rows], &self.shape()[1..]].concat();
        let position = |row: u64| {
            let bytes = self.dtype().byte_len(&shape_of(row));
            bytes
                .map(|bytes| self.entry.range.start + bytes)
                .ok_or_else(|| self.misuse(format_args!("row {row} starts inside a byte")))
        };
        let (range, shape) = (position(rows.start)?..position(rows.end)?, shape_of(rows.end - rows.start));
        let entry = TensorEntry { name: self.name().to_owned(), dtype: self.dtype(), shape, range };
        Ok(Self { store: self.store.clone(), entry: Arc::new(entry) })
    }

    pub(crate) fn misuse(&self, cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::BadArgument, cause).in_tensor(self.name()).in_file(self.file())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {:?})", self.name(), self.dtype(), self.shape())
    }
}
