//! Batches of Zstandard and LZ4 on a GPU.

use std::collections::BTreeSet;

use pyo3::prelude::*;
use weightpack::cuda::Stream;
use weightpack::cuda::standard::{
    self, Codec, Dictionary, Format, Input, Item, ItemError, ItemResult, Output,
};
use weightpack::{Error, ErrorKind, Result};

use crate::errors::{OrRaise, bad_argument, to_exception};
use crate::gpus;
use crate::memory::{Region, Target, Targets};

/// For each item, a length or an exception.
type Outcomes<'py> = PyResult<Vec<Bound<'py, PyAny>>>;

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct BatchCodec(Codec);

#[pyfunction]
pub(crate) fn compress_bound(len: usize) -> usize {
    standard::compress_bound(len)
}

#[pymethods]
impl BatchCodec {
    #[new]
    fn new(
        py: Python<'_>,
        ordinal: usize,
        verify_checksums: bool,
        dictionary: Option<&[u8]>,
        scratch_limit: Option<usize>,
    ) -> PyResult<Self> {
        let make = || {
            let mut codec = Codec::new(gpus::gpu(ordinal)?).verify_checksums(verify_checksums);
            if let Some(limit) = scratch_limit {
                if limit < Codec::MIN_SCRATCH_LIMIT {
                    return Err(bad_argument(format_args!(
                        "the least scratch limit is {}",
                        Codec::MIN_SCRATCH_LIMIT
                    )));
                }
                codec = codec.scratch_limit(limit);
            }
            if let Some(bytes) = dictionary {
                let parsed = Dictionary::new(bytes).map_err(|error| Error::new(ErrorKind::Corrupt, error))?;
                codec = codec.dictionary(&parsed)?;
            }
            Ok(Self(codec))
        };
        py.detach(make).or_raise(py)
    }

    fn decompressed_lens<'py>(&self, py: Python<'py>, inputs: Vec<Region>, format: &str) -> Outcomes<'py> {
        let work = || {
            let all = inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
            Ok(self.0.decompressed_lens(format_named(format)?, &all, &self.stream(&inputs)?)?)
        };
        outcomes(py, py.detach(work))
    }

    fn decompress<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Region>,
        outputs: Vec<Region>,
        format: &str,
    ) -> Outcomes<'py> {
        let work = |items: &mut [Item<'_>], stream: &Stream| {
            Ok(self.0.decompress(format_named(format)?, items, stream)?)
        };
        outcomes(py, py.detach(|| self.with_items(&inputs, outputs, work)))
    }

    fn compress<'py>(&self, py: Python<'py>, inputs: Vec<Region>, outputs: Vec<Region>) -> Outcomes<'py> {
        let work = |items: &mut [Item<'_>], stream: &Stream| Ok(self.0.compress(items, stream)?);
        outcomes(py, py.detach(|| self.with_items(&inputs, outputs, work)))
    }
}

impl BatchCodec {
    /// One of the regions' streams, which has been made to wait for the others.
    fn stream<'a>(&self, regions: impl IntoIterator<Item = &'a Region>) -> Result<Stream> {
        let mut queues: BTreeSet<_> = regions.into_iter().filter_map(Region::queue).collect();
        let ordinal = self.0.gpu().info().ordinal;
        if let Some(other) = queues.iter().find(|queue| queue.0 != ordinal) {
            return Err(bad_argument(format_args!(
                "an array is on cuda:{}, and the codec on cuda:{ordinal}",
                other.0
            )));
        }
        let stream =
            queues.pop_last().map_or_else(|| Ok(self.0.gpu().default_stream()), |queue| queue.stream())?;
        for other in queues {
            stream.wait(&other.stream()?.record()?)?;
        }
        Ok(stream)
    }

    fn with_items(
        &self,
        inputs: &[Region],
        outputs: Vec<Region>,
        work: impl FnOnce(&mut [Item<'_>], &Stream) -> Result<Vec<ItemResult>>,
    ) -> Result<Vec<ItemResult>> {
        if inputs.len() != outputs.len() {
            return Err(bad_argument(format_args!(
                "there are {} inputs and {} outputs",
                inputs.len(),
                outputs.len()
            )));
        }
        let stream = self.stream(inputs.iter().chain(&outputs))?;
        let mut targets = Targets::new(outputs)
            .map_err(|(first, second)| bad_argument(format_args!("outputs {first} and {second} overlap")))?;
        if let Some(index) = inputs.iter().position(|region| targets.overlap(region)) {
            return Err(bad_argument(format_args!("input {index} overlaps an output")));
        }
        let items =
            inputs.iter().zip(targets.iter_mut()).map(|(from, to)| Ok(Item::new(input(from)?, output(to)?)));
        work(&mut items.collect::<Result<Vec<_>>>()?, &stream)
    }
}

fn input(region: &Region) -> Result<Input<'_>> {
    match region.queue() {
        None => region.on_host().map(Input::Host),
        Some(queue) => region.on_gpu(queue).map(Input::Device),
    }
}

fn output(target: &mut Target) -> Result<Output<'_>> {
    match target.region().queue() {
        None => target.on_host().map(Output::Host),
        Some(queue) => target.region().on_gpu(queue).map(Output::Device),
    }
}

fn format_named(name: &str) -> Result<Format> {
    match name {
        "zstd" => Ok(Format::Zstd),
        "lz4" => Ok(Format::Lz4Frame),
        "lz4-block" => Ok(Format::Lz4Block),
        _ => Err(bad_argument(format_args!("\"{name}\" is not zstd, lz4 or lz4-block"))),
    }
}

fn outcomes(py: Python<'_>, results: Result<Vec<ItemResult>>) -> Outcomes<'_> {
    let outcome = |(index, result): (usize, ItemResult)| match result {
        Ok(len) => Ok(len.into_pyobject(py)?.into_any()),
        Err(error) => {
            use ItemError::*;
            let kind = match error {
                MissingDictionary { .. } | OutputTooLarge { .. } | ScratchLimit { .. } => {
                    ErrorKind::BadArgument
                }
                _ => ErrorKind::Corrupt,
            };
            let exception = to_exception(py, &Error::new(kind, format_args!("item {index}: {error}")));
            Ok(exception.into_value(py).into_bound(py).into_any())
        }
    };
    results.or_raise(py)?.into_iter().enumerate().map(outcome).collect()
}
