//! Compressed tensors that have no home yet.

use pyo3::prelude::*;
use weightpack::{Dtype, Options, Result, resident};

use crate::calls::cancellable;
use crate::checkpoint::Tensor;
use crate::errors::{OrRaise, bad_argument};
use crate::gpus;
use crate::memory::{Region, Targets};

fn dtype_of(name: &str) -> Result<Dtype> {
    Dtype::from_name(name).ok_or_else(|| bad_argument(format_args!("there is no dtype {name}")))
}

fn width_of(dtype: Dtype) -> usize {
    dtype.bits().div_ceil(8) as usize
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Packed(pub(super) resident::Packed);

#[pymethods]
impl Packed {
    #[staticmethod]
    fn from_host(py: Python<'_>, region: Region, dtype: &str, shape: Vec<u64>) -> PyResult<Self> {
        let packed = cancellable(py, Options::new(), |options| {
            let dtype = dtype_of(dtype)?;
            resident::Packed::from_bytes(region.on_host()?, width_of(dtype), options)?
                .with_shape(dtype, &shape)
        });
        packed.map(Self)
    }

    /// Holds the bytes as they are, for a benchmark to show what compression gains.
    #[staticmethod]
    fn uncoded(py: Python<'_>, region: Region) -> PyResult<Self> {
        cancellable(py, Options::new(), |options| resident::Packed::uncoded(region.on_host()?, options))
            .map(Self)
    }

    #[staticmethod]
    fn from_tensor(py: Python<'_>, tensor: Py<Tensor>) -> PyResult<Self> {
        let options = Tensor::options(std::slice::from_ref(&tensor));
        cancellable(py, options, |options| resident::Packed::from_tensor(&tensor.get().inner, options))
            .map(Self)
    }

    #[getter]
    fn is_lossy(&self) -> bool {
        self.0.is_lossy()
    }

    #[getter]
    fn len_on_gpu(&self) -> usize {
        self.0.len_on_gpu()
    }

    fn to_host(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| self.0.to_host()).or_raise(py).map(Self)
    }

    #[staticmethod]
    fn decode(py: Python<'_>, tensors: Vec<Py<Self>>, regions: Vec<Region>) -> PyResult<()> {
        assert_eq!(tensors.len(), regions.len(), "each tensor needs a region");
        py.detach(|| {
            let mut targets = Targets::new(regions).map_err(|_| bad_argument("two targets overlap"))?;
            let slices = targets.iter_mut().map(|target| target.on_host()).collect::<Result<Vec<_>>>()?;
            resident::Packed::decode(
                tensors.iter().map(|tensor| &tensor.get().0).zip(slices),
                &Options::new(),
            )
        })
        .or_raise(py)
    }
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct GpuPacker(resident::GpuPacker);

#[pymethods]
impl GpuPacker {
    #[new]
    fn new(py: Python<'_>, ordinal: usize) -> PyResult<Self> {
        py.detach(|| resident::GpuPacker::new(gpus::gpu(ordinal)?)).or_raise(py).map(Self)
    }

    #[pyo3(signature = (region, dtype, shape, stays_on_gpu = false))]
    fn pack(
        &self,
        py: Python<'_>,
        region: Region,
        dtype: &str,
        shape: Vec<u64>,
        stays_on_gpu: bool,
    ) -> PyResult<Packed> {
        let packed = cancellable(py, Options::new(), |options| {
            let dtype = dtype_of(dtype)?;
            let queue = region.queue().ok_or_else(|| bad_argument("the array is not on a GPU"))?;
            let pack =
                if stays_on_gpu { resident::GpuPacker::pack_on_gpu } else { resident::GpuPacker::pack };
            let packed = pack(&self.0, region.on_gpu(queue)?, width_of(dtype), &queue.stream()?, options)?;
            packed.with_shape(dtype, &shape)
        });
        packed.map(Packed)
    }
}
