//! A handle to a tensor's bytes in a file.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::base::{BaseRef, base_refs};
use super::codec_use::{CodecUse, codec_uses};
use crate::formats::store::Store;
use crate::formats::{Storage, TensorEntry};
use crate::io::location::Location;
use crate::{Dtype, Error, ErrorKind, Result};

/// A tensor, or some of its rows, that can be loaded. It keeps its file open.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) store: Arc<Store<'static>>,
    pub(crate) entry: Arc<TensorEntry>,
    /// What its file's metadata says was lost, if that marks it as lossy.
    pub(super) lossy_mark: Option<Arc<str>>,
}

impl Tensor {
    /// All the bytes that a file stands for, as a vector of `U8`: those of an archive's source, or a plain file's own.
    /// The file may be of any format. With [`Tensor::rows`], the loaders then read any range of it.
    pub fn whole_file(path: impl AsRef<Path>) -> Result<Self> {
        let store = Store::open(&Location::new(path.as_ref())?)?;
        let entry = TensorEntry {
            name: store.name.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            dtype: Dtype::U8,
            shape: vec![store.len()],
            storage: Storage::Content,
            range: 0..store.len(),
        };
        Ok(Self { store: Arc::new(store), entry: Arc::new(entry), lossy_mark: None })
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

    /// Its type and shape in its file, if it is of a kind that cannot be loaded, such as a sparse one.
    /// [`Tensor::dtype`] and [`Tensor::shape`] then describe the bytes that it takes.
    pub fn unloadable(&self) -> Option<(&str, &[u64])> {
        match &self.entry.storage {
            Storage::Unloadable(tensor) => Some((tensor.kind(), &tensor.shape)),
            _ => None,
        }
    }

    /// The type and shape of the whole tensor in its file, if it is quantised in blocks, as GGUF's `Q4_0` is. It loads as
    /// the bytes of its blocks: [`Tensor::dtype`] is `U8`, and the last axis of [`Tensor::shape`] counts bytes.
    pub fn blocks(&self) -> Option<(&str, &[u64])> {
        match &self.entry.storage {
            Storage::Blocks(blocks) => Some((blocks.kind, &blocks.shape)),
            _ => None,
        }
    }

    /// Its bytes in its file's content, if they lie there as they are.
    pub(crate) fn content_range(&self) -> Option<Range<u64>> {
        matches!(self.entry.storage, Storage::Content | Storage::Blocks(_)).then(|| self.entry.range.clone())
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
        codec_uses(&self.store, &self.entry.storage, &self.entry.range)
    }

    /// The name of the base model's tensor that it is stored as a difference from, if it is.
    pub fn base(&self) -> Option<&str> {
        base_refs(&self.store, self.content_range()?).next().map(BaseRef::tensor_name)
    }

    /// A range along its first axis. Loading that reads only the chunks that hold it.
    pub fn rows(&self, rows: Range<u64>) -> Result<Self> {
        let count = *self.shape().first().ok_or_else(|| self.bad_argument("a scalar has no rows"))?;
        if rows.start > rows.end || rows.end > count {
            return Err(self.bad_argument(format_args!("rows {rows:?} are not within its {count}")));
        }
        let shape_of = |rows: u64| [&[rows], &self.shape()[1..]].concat();
        let position = |row: u64| match self.dtype().byte_len(&shape_of(row)) {
            Some(offset) => Ok(self.entry.range.start + offset),
            None => Err(self.bad_argument(format_args!("row {row} starts inside a byte"))),
        };
        let entry = TensorEntry {
            name: self.name().to_owned(),
            dtype: self.dtype(),
            shape: shape_of(rows.end - rows.start),
            storage: self.entry.storage.clone(),
            range: position(rows.start)?..position(rows.end)?,
        };
        Ok(Self { entry: Arc::new(entry), ..self.clone() })
    }

    /// The same values as a vector, of which [`Tensor::rows`] then gives any range.
    pub fn flattened(&self) -> Self {
        let count = if self.shape().contains(&0) { 0 } else { self.shape().iter().product() };
        let entry = TensorEntry { shape: vec![count], ..TensorEntry::clone(&self.entry) };
        Self { entry: Arc::new(entry), ..self.clone() }
    }

    /// A range of its values in row order, as bytes. The range must start and end at whole bytes.
    pub(crate) fn values(&self, range: Range<u64>) -> Self {
        let bits = u64::from(self.dtype().bits());
        self.bytes(range.start * bits / 8..range.end * bits / 8)
    }

    /// A range of its bytes.
    pub(crate) fn bytes(&self, range: Range<u64>) -> Self {
        let entry = TensorEntry {
            name: self.name().to_owned(),
            dtype: Dtype::U8,
            shape: vec![range.end - range.start],
            storage: self.entry.storage.clone(),
            range: self.entry.range.start + range.start..self.entry.range.start + range.end,
        };
        Self { entry: Arc::new(entry), ..self.clone() }
    }

    pub(crate) fn bad_argument(&self, cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::BadArgument, cause).in_tensor(self.name()).in_file(self.file())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {:?})", self.name(), self.dtype(), self.shape())
    }
}
