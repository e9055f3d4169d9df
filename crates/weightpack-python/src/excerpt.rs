//! The stored bytes of some tensors, which the ranks of a process group read in parts and exchange.

use pyo3::prelude::*;

use crate::calls::cancellable;
use crate::checkpoint::Tensor;
use crate::errors::OrRaise;
use crate::memory::{Region, Targets};
use crate::sources::Buffer;

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Excerpt {
    inner: weightpack::Excerpt,
    tensors: Vec<Py<Tensor>>,
}

#[pymethods]
impl Excerpt {
    #[new]
    fn new(tensors: Vec<Py<Tensor>>) -> Self {
        Self { inner: weightpack::Excerpt::new(tensors.iter().map(|tensor| &tensor.get().inner)), tensors }
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.inner.byte_len()
    }

    /// Fills a region of host memory with its bytes from `offset` on.
    fn read(&self, py: Python<'_>, offset: u64, region: Region) -> PyResult<()> {
        assert!(region.queue().is_none(), "the region is in host memory");
        let mut targets = Targets::new(vec![region]).expect("one region overlaps no other");
        cancellable(py, Tensor::options(&self.tensors), |options| {
            let target = targets.iter_mut().next().expect("there is one region");
            self.inner.read(offset, target.on_host()?, options)
        })
    }

    fn tensors_in(&self, copy: &Bound<'_, PyAny>) -> PyResult<Vec<Tensor>> {
        let served = self.inner.tensors_in(Buffer::new(copy)?).or_raise(copy.py())?;
        Ok(self.tensors.iter().zip(served).map(|(tensor, served)| tensor.get().with(served)).collect())
    }
}
