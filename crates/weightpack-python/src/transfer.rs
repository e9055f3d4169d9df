//! Loading tensors into regions of memory, and saving them from there.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightpack::{Contents, Dtype, Error, Options, Output, Result, TensorData};

use crate::calls::cancellable;
use crate::checkpoint::Tensor;
use crate::errors::{OrRaise, about_tensor, misuse};
use crate::files::Report;
use crate::gpus;
use crate::memory::{Region, Targets};

/// A load this small is over before Ctrl-C could matter, and is not worth a thread to watch for it.
const BRIEF: usize = 64 << 20;

/// The bytes read, the bytes produced, and those meant for a GPU that the CPU decoded.
type Counts = (u64, u64, u64);
type Metadata = Option<BTreeMap<String, String>>;

/// A tensor to save: its name, dtype, shape and memory.
#[derive(FromPyObject)]
pub(crate) struct Entry(String, String, Vec<u64>, Region);

#[pyfunction]
#[pyo3(signature = (tensors, regions, hold_base = false))]
pub(crate) fn load(
    py: Python<'_>,
    tensors: Vec<Py<Tensor>>,
    regions: Vec<Region>,
    hold_base: bool,
) -> PyResult<Counts> {
    assert_eq!(tensors.len(), regions.len(), "each tensor needs a region");
    let is_brief = tensors.iter().all(|tensor| tensor.get().is_local)
        && regions.iter().map(Region::len).sum::<usize>() <= BRIEF;
    let options = Tensor::options(&tensors);
    let tensors: Vec<_> = tensors.iter().map(|tensor| &tensor.get().inner).collect();
    let work = |options: &Options| fill(&tensors, regions, hold_base, options);
    if is_brief { py.detach(|| work(&options)).or_raise(py) } else { cancellable(py, options, work) }
}

fn fill(
    tensors: &[&weightpack::Tensor],
    regions: Vec<Region>,
    hold_base: bool,
    options: &Options,
) -> Result<Counts> {
    let blame =
        |error: Error, tensor: &weightpack::Tensor| about_tensor(error, tensor.name()).in_file(tensor.file());
    let mut targets = Targets::new(regions).map_err(|(first, second)| {
        let cause = format!("its target overlaps that of \"{}\"", tensors[second].name());
        blame(misuse(cause), tensors[first])
    })?;
    let (mut on_host, mut on_gpus) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (&tensor, target) in tensors.iter().zip(targets.iter_mut()) {
        let blame = |error| blame(error, tensor);
        match target.region().queue() {
            None => on_host.push((tensor, target.on_host().map_err(blame)?)),
            Some(queue) => {
                on_gpus
                    .entry(queue)
                    .or_default()
                    .push((tensor, target.region().on_gpu(queue).map_err(blame)?));
            }
        }
    }
    let mut all = vec![if hold_base {
        weightpack::apply(on_host, options)
    } else {
        weightpack::load_into(on_host, options)
    }?];
    for (queue, pairs) in on_gpus {
        let file = pairs[0].0.file();
        let load = || match (gpus::loader(queue.0)?, &queue.stream()?) {
            (loader, stream) if hold_base => loader.apply(pairs, stream, options),
            (loader, stream) => loader.load_into(pairs, stream, options),
        };
        all.push(load().map_err(|error| error.in_file(file))?);
    }
    Ok(all.iter().fold((0, 0, 0), |(read, made, on_cpu), stats| {
        (read + stats.bytes_in, made + stats.bytes_out, on_cpu + stats.bytes_decoded_on_cpu)
    }))
}

impl Entry {
    fn data(&self) -> Result<TensorData<'_>> {
        let Self(name, dtype, shape, region) = self;
        let dtype = Dtype::from_name(dtype).ok_or_else(|| misuse(format_args!("{dtype} is not a dtype")))?;
        Ok(match region.queue() {
            None => TensorData::on_host(name, dtype, shape, region.on_host()?),
            Some(queue) => TensorData::on_gpu(name, dtype, shape, region.on_gpu(queue)?),
        })
    }
}

/// Waits for the work that is writing the tensors.
fn contents<'a>(name: &'a Path, entries: &'a [Entry], metadata: &Metadata) -> Result<Contents<'a>> {
    let gather = || {
        let data = entries.iter().map(|entry| entry.data().map_err(|error| about_tensor(error, &entry.0)));
        let data = data.collect::<Result<Vec<_>>>()?;
        for queue in entries.iter().filter_map(|entry| entry.3.queue()).collect::<BTreeSet<_>>() {
            queue.stream()?.synchronize()?;
        }
        Contents::new(name, data, metadata.as_ref())
    };
    gather().map_err(|error| error.in_file(name))
}

#[pyfunction]
pub(crate) fn save(
    py: Python<'_>,
    name: PathBuf,
    entries: Vec<Entry>,
    metadata: Metadata,
) -> PyResult<Bound<'_, PyBytes>> {
    let archive = cancellable(py, Options::new(), |options| {
        let mut archive = Cursor::new(Vec::new());
        contents(&name, &entries, &metadata)?.write_packed(&mut archive, options)?;
        Ok(archive.into_inner())
    })?;
    crate::memory::to_bytes(py, &archive)
}

#[pyfunction]
pub(crate) fn save_file(
    py: Python<'_>,
    path: PathBuf,
    entries: Vec<Entry>,
    metadata: Metadata,
    plain: bool,
    options: &crate::options::Options,
) -> PyResult<Report> {
    cancellable(py, options.to_library(), |options| {
        let contents = contents(&path, &entries, &metadata)?;
        let report = Output::write(&path, options, |file| {
            if plain { contents.write_plain(file, options) } else { contents.write_packed(file, options) }
        })?;
        Ok(report.into())
    })
}
