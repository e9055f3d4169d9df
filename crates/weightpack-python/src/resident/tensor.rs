//! The calls that a model makes for each layer. They keep the interpreter lock, since they only queue work.

use pyo3::prelude::*;
use weightpack::Result;
use weightpack::cuda::{Gpu, Stream};
use weightpack::resident::{self, Bounds, Home, Product};

use super::packed::Packed;
use crate::errors::OrRaise;
use crate::memory::{self, Span};

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct ResidentTensor {
    pub(super) inner: resident::ResidentTensor,
    gpu: &'static Gpu,
    /// Letting go of a stream records an event on it, which costs half as much as a launch. This one is never destroyed,
    /// and so can be held from call to call.
    default_stream: Stream,
}

/// A product's memory, as Python passes it: the input, the bias, the output and the scratch.
#[derive(FromPyObject)]
struct Operands(Span, Option<Span>, Span, Span);

impl Operands {
    fn on(self, gpu: &Gpu) -> Result<Product<'_>> {
        let Self(input, bias, out, scratch) = self;
        let bias = bias.map(|bias| bias.on(gpu)).transpose()?;
        Ok(Product { input: input.on(gpu)?, bias, out: out.on(gpu)?, scratch: scratch.on(gpu)? })
    }
}

impl ResidentTensor {
    pub(super) fn new(inner: resident::ResidentTensor, gpu: &'static Gpu) -> Self {
        Self { inner, gpu, default_stream: gpu.default_stream() }
    }

    /// Keeps the GPU's context current for all the driver calls of `work`.
    fn queue(&self, py: Python<'_>, stream: usize, work: impl FnOnce(&Stream) -> Result<()>) -> PyResult<()> {
        let queued = self.gpu.enter(|| {
            if stream == self.default_stream.handle() {
                work(&self.default_stream)
            } else {
                work(&memory::stream(self.gpu, stream))
            }
        });
        match queued {
            Ok(queued) => queued.or_raise(py),
            Err(error) => Err(error.into()).or_raise(py),
        }
    }
}

#[pymethods]
impl ResidentTensor {
    #[getter]
    fn on_host(&self) -> bool {
        self.inner.home() == Home::Host
    }

    #[getter]
    fn tiled_len(&self) -> Option<usize> {
        self.inner.tiled_len()
    }

    fn to_packed(&self, py: Python<'_>) -> PyResult<Packed> {
        py.detach(|| self.inner.to_packed()).or_raise(py).map(Packed)
    }

    fn decode(&self, py: Python<'_>, to: Span, stream: usize) -> PyResult<()> {
        self.queue(py, stream, |stream| self.inner.decode(to.on(self.gpu)?, stream))
    }

    fn decode_rows(
        &self,
        py: Python<'_>,
        start: usize,
        stop: usize,
        to: Span,
        stream: usize,
    ) -> PyResult<()> {
        self.queue(py, stream, |stream| self.inner.decode_rows(start..stop, to.on(self.gpu)?, stream))
    }

    fn decode_routed(&self, py: Python<'_>, ends: Span, to: Span, stream: usize) -> PyResult<()> {
        self.queue(py, stream, |stream| {
            self.inner.decode_routed(ends.on(self.gpu)?, to.on(self.gpu)?, stream)
        })
    }

    /// It passes over an index that is out of range.
    fn gather(&self, py: Python<'_>, indices: Span, to: Span, stream: usize) -> PyResult<()> {
        let gpu = self.gpu;
        self.queue(py, stream, |stream| {
            self.inner.gather(indices.on(gpu)?, Bounds::Lenient, to.on(gpu)?, stream)
        })
    }

    /// As `gather`, but the GPU checks each index.
    fn look_up(
        &self,
        py: Python<'_>,
        indices: Span,
        counts_back: bool,
        to: Span,
        stream: usize,
    ) -> PyResult<()> {
        let gpu = self.gpu;
        let bounds = if counts_back { Bounds::CheckedFromEitherEnd } else { Bounds::Checked };
        self.queue(py, stream, |stream| self.inner.gather(indices.on(gpu)?, bounds, to.on(gpu)?, stream))
    }

    /// The scratch memory that a fused product needs, or `None` if decoding first is the better way.
    fn fused_scratch_len(&self, py: Python<'_>, input: Span, tokens: usize) -> PyResult<Option<usize>> {
        if self.inner.prefers_decoding(tokens) {
            return Ok(None);
        }
        input.on(self.gpu).and_then(|input| self.inner.scratch_len(input)).map(Some).or_raise(py)
    }

    fn multiply(&self, py: Python<'_>, operands: Operands, stream: usize) -> PyResult<()> {
        self.queue(py, stream, |stream| self.inner.multiply(operands.on(self.gpu)?, stream))
    }

    fn multiply_grouped(
        &self,
        py: Python<'_>,
        ends: Span,
        operands: Operands,
        stream: usize,
    ) -> PyResult<()> {
        let gpu = self.gpu;
        self.queue(py, stream, |stream| self.inner.multiply_grouped(ends.on(gpu)?, operands.on(gpu)?, stream))
    }

    fn multiply_picked(
        &self,
        py: Python<'_>,
        picks: Span,
        operands: Operands,
        stream: usize,
    ) -> PyResult<()> {
        let gpu = self.gpu;
        self.queue(py, stream, |stream| self.inner.multiply_picked(picks.on(gpu)?, operands.on(gpu)?, stream))
    }
}
