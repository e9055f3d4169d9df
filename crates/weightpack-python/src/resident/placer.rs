//! Placing compressed tensors in memory that PyTorch allocates.

use pyo3::prelude::*;
use weightpack::Result;
use weightpack::cuda::{self, Gpu};
use weightpack::resident::{self, Allocate, Home};

use super::packed::Packed;
use super::tensor::ResidentTensor;
use crate::errors::OrRaise;
use crate::gpus;
use crate::memory::{self, Span};

fn home(on_host: bool) -> Home {
    if on_host { Home::Host } else { Home::Gpu }
}

/// Runs work without the interpreter lock. Its memory comes from `allocate(len)`, a Python function that returns a
/// new tensor of that many bytes. If that raises, so does this.
fn allocating<T: Send>(
    py: Python<'_>,
    gpu: &Gpu,
    allocate: &Py<PyAny>,
    work: impl FnOnce(Allocate<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        work(&mut |len| {
            let allocated = Python::attach(|py| -> PyResult<_> {
                let tensor = allocate.call1(py, (len,))?;
                let address = tensor.call_method0(py, "data_ptr")?.extract(py)?;
                Ok((tensor, address))
            });
            match allocated {
                Ok((tensor, address)) => memory::adopt(gpu, Span(address, len), tensor),
                Err(error) => {
                    raised = Some(error);
                    Err(cuda::Error::OutOfMemory { needed: len as u64, free: 0 })
                }
            }
        })
    });
    match raised {
        Some(error) => Err(error),
        None => result.or_raise(py),
    }
}

fn inner(tensors: &[Py<Packed>]) -> Vec<&resident::Packed> {
    tensors.iter().map(|tensor| &tensor.get().0).collect()
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Placer {
    inner: resident::Placer,
    gpu: &'static Gpu,
}

#[pymethods]
impl Placer {
    #[new]
    fn new(py: Python<'_>, ordinal: usize) -> PyResult<Self> {
        py.detach(|| {
            let gpu = gpus::gpu(ordinal)?;
            Ok(Self { inner: resident::Placer::new(gpu)?, gpu })
        })
        .or_raise(py)
    }

    #[staticmethod]
    fn rans_len(py: Python<'_>, tensors: Vec<Py<Packed>>) -> PyResult<usize> {
        py.detach(|| resident::Placer::rans_len(&inner(&tensors))).or_raise(py)
    }

    #[staticmethod]
    fn least_tiled_len(shape: Vec<u64>) -> Option<usize> {
        resident::Placer::least_tiled_len(&shape)
    }

    fn place(
        &self,
        py: Python<'_>,
        tensors: Vec<Py<Packed>>,
        on_host: bool,
        allocate: Py<PyAny>,
    ) -> PyResult<ResidentGroup> {
        let place = |allocate: Allocate<'_>| self.inner.place(&inner(&tensors), home(on_host), allocate);
        Ok(ResidentGroup { inner: allocating(py, self.gpu, &allocate, place)?, gpu: self.gpu })
    }

    fn tile(
        &self,
        py: Python<'_>,
        raw: Span,
        shape: Vec<u64>,
        stream: usize,
    ) -> PyResult<Option<ResidentTensor>> {
        let gpu = self.gpu;
        let tiled = py.detach(|| self.inner.tile(raw.on(gpu)?, &shape, &memory::stream(gpu, stream)));
        Ok(tiled.or_raise(py)?.map(|inner| ResidentTensor::new(inner, gpu)))
    }

    fn join_tiles(
        &self,
        py: Python<'_>,
        tensors: Vec<Py<ResidentTensor>>,
        on_host: bool,
        allocate: Py<PyAny>,
    ) -> PyResult<Vec<ResidentTensor>> {
        let tensors: Vec<_> = tensors.iter().map(|tensor| &tensor.get().inner).collect();
        let join = |allocate: Allocate<'_>| self.inner.join_tiles(&tensors, home(on_host), allocate);
        let joined = allocating(py, self.gpu, &allocate, join)?;
        Ok(joined.into_iter().map(|inner| ResidentTensor::new(inner, self.gpu)).collect())
    }
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct ResidentGroup {
    inner: resident::ResidentGroup,
    gpu: &'static Gpu,
}

#[pymethods]
impl ResidentGroup {
    fn tensors(&self) -> Vec<ResidentTensor> {
        let tensors = self.inner.tensors().iter();
        tensors.map(|tensor| ResidentTensor::new(tensor.clone(), self.gpu)).collect()
    }

    fn offsets(&self) -> Vec<usize> {
        self.inner.offsets().collect()
    }
}

#[pyclass(module = "weightpack._native")]
pub(crate) struct Prefetcher {
    inner: resident::Prefetcher,
    gpu: &'static Gpu,
}

#[pymethods]
impl Prefetcher {
    #[new]
    fn new(py: Python<'_>, groups: Vec<Py<ResidentGroup>>, allocate: Py<PyAny>) -> PyResult<Self> {
        let gpu = groups.first().expect("a ring has a group").get().gpu;
        let groups: Vec<_> = groups.iter().map(|group| &group.get().inner).collect();
        let inner = allocating(py, gpu, &allocate, |allocate| resident::Prefetcher::new(&groups, allocate))?;
        Ok(Self { inner, gpu })
    }

    /// It keeps the interpreter lock, since it only queues work.
    fn acquire(&mut self, py: Python<'_>, group: usize, stream: usize) -> PyResult<usize> {
        self.inner.acquire(group, &memory::stream(self.gpu, stream)).or_raise(py)
    }
}
