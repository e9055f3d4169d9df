//! Open checkpoints and handles to their tensors.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use weightpack::{Options, Source};

use crate::calls::{abandonable, cancellable};
use crate::errors::OrRaise;
use crate::sources::{Buffer, Reader};
use crate::transfer::{Entry, checkpoint_of};

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Checkpoint {
    pub(crate) inner: Arc<weightpack::Checkpoint>,
    options: Arc<Options>,
    pub(crate) is_local: bool,
}

/// A tensor in a file, or some of its rows. It keeps the file open.
#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Tensor {
    pub(crate) inner: weightpack::Tensor,
    options: Arc<Options>,
    /// Whether reading it runs no Python code and waits for no server.
    pub(crate) is_local: bool,
}

impl Checkpoint {
    pub(crate) fn new(inner: weightpack::Checkpoint, is_local: bool) -> Self {
        Self { inner: inner.into(), options: Arc::default(), is_local }
    }

    fn from_source(
        py: Python<'_>,
        name: PathBuf,
        source: impl Source + 'static,
        is_local: bool,
    ) -> PyResult<Self> {
        let inner = abandonable(py, || weightpack::Checkpoint::from_source(name, source))?.into();
        Ok(Self { inner, options: Arc::default(), is_local })
    }

    fn handle(&self, tensor: &weightpack::Tensor) -> Tensor {
        Tensor { inner: tensor.clone(), options: self.options.clone(), is_local: self.is_local }
    }
}

#[pymethods]
impl Checkpoint {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        abandonable(py, move || {
            Ok(Self {
                inner: weightpack::Checkpoint::open(&path)?.into(),
                options: Arc::default(),
                is_local: path.exists(),
            })
        })
    }

    /// As `open`, but a folder need not be one model.
    #[staticmethod]
    fn open_base(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        abandonable(py, move || Ok(Self::new(weightpack::Checkpoint::open_base(&path)?, path.exists())))
    }

    /// Arrays as a base. `owner` must keep their memory.
    #[staticmethod]
    fn from_arrays(py: Python<'_>, name: PathBuf, entries: Vec<Entry>, owner: Py<PyAny>) -> PyResult<Self> {
        Ok(Self::new(py.detach(|| checkpoint_of(&name, entries, owner)).or_raise(py)?, true))
    }

    #[staticmethod]
    fn from_buffer(name: PathBuf, buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::from_source(buffer.py(), name, Buffer::new(buffer)?, true)
    }

    #[staticmethod]
    fn from_reader(
        py: Python<'_>,
        name: PathBuf,
        size: u64,
        read: Py<PyAny>,
        backing: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let backing = backing.map(crate::sources::duplicate).transpose()?;
        Self::from_source(py, name, Reader { read, size, backing }, false)
    }

    #[staticmethod]
    fn from_file(name: PathBuf, file: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::from_source(file.py(), name, crate::sources::duplicate(file)?, true)
    }

    /// The same checkpoint, whose tensors load with these options. As a base, it brings theirs along.
    fn with_options(&self, options: &crate::options::Options) -> Self {
        Self {
            inner: match &options.base {
                Some(base) => Arc::new(weightpack::Checkpoint::clone(&self.inner).with_base(base.clone())),
                None => self.inner.clone(),
            },
            options: options.to_library().into(),
            is_local: self.is_local && options.is_local,
        }
    }

    fn names(&self) -> Vec<&str> {
        self.inner.tensors().iter().map(weightpack::Tensor::name).collect()
    }

    fn tensors(&self) -> Vec<Tensor> {
        self.inner.tensors().iter().map(|tensor| self.handle(tensor)).collect()
    }

    fn tensor(&self, py: Python<'_>, name: &str) -> PyResult<Tensor> {
        Ok(self.handle(self.inner.tensor(name).or_raise(py)?))
    }

    fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.inner.metadata()
    }
}

/// Compares the checksums of all that a load of the tensors would read.
#[pyfunction]
pub(crate) fn check(py: Python<'_>, tensors: Vec<Py<Tensor>>) -> PyResult<()> {
    cancellable(py, Tensor::options(&tensors), |options| {
        weightpack::check_stored(tensors.iter().map(|tensor| &tensor.get().inner), options)
    })
}

impl Tensor {
    /// Another tensor, which loads as this one does.
    pub(crate) fn with(&self, inner: weightpack::Tensor) -> Self {
        Self { inner, options: self.options.clone(), is_local: self.is_local }
    }

    /// The options for loading tensors of one checkpoint.
    pub(crate) fn options(tensors: &[Py<Self>]) -> Options {
        tensors.first().map_or_else(Options::new, |tensor| Options::clone(&tensor.get().options))
    }
}

#[pymethods]
impl Tensor {
    /// All the bytes that a local file stands for.
    #[staticmethod]
    fn whole_file(py: Python<'_>, path: PathBuf, options: &crate::options::Options) -> PyResult<Self> {
        let inner = py.detach(|| weightpack::Tensor::whole_file(&path)).or_raise(py)?;
        Ok(Self { inner, options: options.to_library().into(), is_local: options.is_local })
    }

    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.inner.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[u64] {
        self.inner.shape()
    }

    #[getter]
    fn blocks(&self) -> Option<(&str, &[u64])> {
        self.inner.blocks()
    }

    #[getter]
    fn base(&self) -> Option<&str> {
        self.inner.base()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.byte_len()
    }

    #[getter]
    fn file(&self) -> &OsStr {
        self.inner.file().as_os_str()
    }

    fn flattened(&self) -> Self {
        self.with(self.inner.flattened())
    }

    fn rows(&self, py: Python<'_>, start: u64, stop: u64) -> PyResult<Self> {
        Ok(self.with(self.inner.rows(start..stop).or_raise(py)?))
    }
}
