//! Tensors that stay compressed. The calls made for each layer keep the interpreter lock, since they only queue work.
#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::prelude::*;
use weightpack::cuda::rans::{self, Decoder, Multiplier, Product};
use weightpack::cuda::{DeviceSlice, Gpu};
use weightpack::resident::Home;
use weightpack::{Options, Result, resident};

use crate::calls::cancellable;
use crate::checkpoint::Tensor;
use crate::errors::{OrRaise, misuse};
use crate::gpus;
use crate::memory::{Queue, Region, Targets};

/// An address on the GPU, and a length in bytes.
type Span = (u64, usize);

fn borrow(gpu: &'static Gpu, (address, len): Span) -> Result<DeviceSlice<'static>> {
    // SAFETY: as for a `Region`, the caller holds an array that owns the memory while work on it is queued.
    Ok(unsafe { gpu.borrow_memory(address, len) }?)
}

/// One compressed tensor in host memory.
#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Packed(resident::Packed);

#[pymethods]
impl Packed {
    /// Without a width, the bytes are held as they are.
    #[staticmethod]
    fn from_host(py: Python<'_>, region: Region, width: Option<usize>) -> PyResult<Self> {
        cancellable(py, Options::new(), |options| match width {
            Some(width) => resident::Packed::from_bytes(region.on_host()?, width, options),
            None => resident::Packed::uncoded(region.on_host()?, options),
        })
        .map(Self)
    }

    #[staticmethod]
    fn from_tensor(py: Python<'_>, tensor: Py<Tensor>) -> PyResult<Self> {
        let options = Tensor::options(std::slice::from_ref(&tensor));
        cancellable(py, options, |options| resident::Packed::from_tensor(&tensor.get().inner, options))
            .map(Self)
    }

    #[staticmethod]
    fn decode(py: Python<'_>, tensors: Vec<Py<Self>>, regions: Vec<Region>) -> PyResult<()> {
        assert_eq!(tensors.len(), regions.len(), "each tensor needs a region");
        py.detach(|| {
            let mut targets = Targets::new(regions).map_err(|_| misuse("two targets overlap"))?;
            let slices = targets.iter_mut().map(|target| target.on_host()).collect::<Result<Vec<_>>>()?;
            resident::Packed::decode(
                tensors.iter().map(|tensor| &tensor.get().0).zip(slices),
                &Options::new(),
            )
        })
        .or_raise(py)
    }
}

fn runs(tensors: &[Py<Packed>]) -> Result<Vec<&[rans::Run]>> {
    resident::Packed::for_bundle(tensors.iter().map(|tensor| &tensor.get().0))
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct GpuPacker(resident::GpuPacker);

#[pymethods]
impl GpuPacker {
    #[new]
    fn new(py: Python<'_>, ordinal: usize) -> PyResult<Self> {
        py.detach(|| resident::GpuPacker::new(gpus::gpu(ordinal)?)).or_raise(py).map(Self)
    }

    fn pack(&self, py: Python<'_>, region: Region, width: usize) -> PyResult<Packed> {
        cancellable(py, Options::new(), |options| {
            let queue = region.queue().ok_or_else(|| misuse("the array is not on a GPU"))?;
            self.0.pack(region.on_gpu(queue)?, width, &queue.stream()?, options)
        })
        .map(Packed)
    }
}

/// The kernels of one GPU.
#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Kernels {
    gpu: &'static Gpu,
    decoder: Decoder,
    multiplier: Option<Multiplier>,
}

#[pymethods]
impl Kernels {
    #[classattr]
    const MAX_VECTORS: usize = Multiplier::MAX_VECTORS;

    #[new]
    fn new(py: Python<'_>, ordinal: usize, fused: bool) -> PyResult<Self> {
        py.detach(|| {
            let gpu = gpus::gpu(ordinal)?;
            let multiplier = fused.then(|| Multiplier::new(gpu)).transpose()?;
            Ok(Self { gpu, decoder: Decoder::new(gpu)?, multiplier })
        })
        .or_raise(py)
    }

    fn bundle(&self, py: Python<'_>, tensors: Vec<Py<Packed>>, on_host: bool) -> PyResult<Bundle> {
        py.detach(|| {
            let home = if on_host { Home::Host } else { Home::Gpu };
            let inner = Arc::new(rans::Bundle::new(&self.decoder, &runs(&tensors)?, home)?);
            Ok(Bundle { inner, gpu: self.gpu, multiplier: self.multiplier.clone() })
        })
        .or_raise(py)
    }
}

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Bundle {
    inner: Arc<rans::Bundle>,
    gpu: &'static Gpu,
    multiplier: Option<Multiplier>,
}

#[pymethods]
impl Bundle {
    #[staticmethod]
    fn measure(py: Python<'_>, tensors: Vec<Py<Packed>>) -> PyResult<usize> {
        py.detach(|| Ok(rans::Bundle::measure(&runs(&tensors)?))).or_raise(py)
    }

    fn offsets(&self) -> Vec<usize> {
        self.inner.places().map(|place| place.start).collect()
    }

    fn decode(&self, py: Python<'_>, tensor: usize, to: Span, stream: usize) -> PyResult<()> {
        let stream = Queue(self.gpu.info().ordinal, stream).stream();
        let work = || Ok(self.inner.decode(tensor, borrow(self.gpu, to)?, &stream?)?);
        work().or_raise(py)
    }

    /// It is `None` unless `multiply` can take the tensor.
    fn scratch_len(&self, tensor: usize, width: usize) -> Option<usize> {
        self.multiplier.as_ref().and(Multiplier::scratch_len(&self.inner, tensor, width))
    }

    fn multiply(
        &self,
        py: Python<'_>,
        matrix: (usize, usize),
        memory: (Span, Option<Span>, Span, Span),
        stream: usize,
    ) -> PyResult<()> {
        let ((tensor, width), (vectors, bias, scratch, out)) = (matrix, memory);
        let work = || {
            let multiplier =
                self.multiplier.as_ref().ok_or_else(|| misuse("the fused kernel is not loaded"))?;
            let borrow = |span| borrow(self.gpu, span);
            let (vectors, bias) = (borrow(vectors)?, bias.map(borrow).transpose()?);
            let product = Product { width, vectors, bias, scratch: borrow(scratch)?, out: borrow(out)? };
            let stream = Queue(self.gpu.info().ordinal, stream).stream()?;
            Ok(multiplier.multiply(&self.inner, tensor, product, &stream)?)
        };
        self.gpu.enter(work).unwrap_or_else(|error| Err(error.into())).or_raise(py)
    }
}

#[pyclass(module = "weightpack._native")]
pub(crate) struct Prefetcher {
    inner: rans::Prefetcher<'static>,
    bundles: Vec<Arc<rans::Bundle>>,
    ordinal: usize,
    /// What owns the buffers. It is dropped after `inner`, which waits for its streams.
    _owner: Py<PyAny>,
}

#[pymethods]
impl Prefetcher {
    #[new]
    fn new(
        py: Python<'_>,
        ordinal: usize,
        bundles: Vec<Py<Bundle>>,
        buffers: [Span; 2],
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let bundles: Vec<_> = bundles.iter().map(|bundle| bundle.get().inner.clone()).collect();
        let staged = bundles.iter().filter(|bundle| bundle.home() == Home::Host);
        let staging_len = staged.map(|bundle| bundle.stored_len()).max().unwrap_or(0);
        let make = || {
            let gpu = gpus::gpu(ordinal)?;
            Ok(rans::Prefetcher::new([borrow(gpu, buffers[0])?, borrow(gpu, buffers[1])?], staging_len)?)
        };
        Ok(Self { inner: make().or_raise(py)?, bundles, ordinal, _owner: owner })
    }

    fn acquire(&mut self, py: Python<'_>, bundle: usize, next: usize, stream: usize) -> PyResult<usize> {
        let stream = Queue(self.ordinal, stream).stream().or_raise(py)?;
        self.inner
            .acquire(&self.bundles[bundle], self.bundles.get(next), &stream)
            .map_err(Into::into)
            .or_raise(py)
    }
}
