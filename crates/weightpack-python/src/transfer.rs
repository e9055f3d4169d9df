//! Loading tensors into regions of memory, and saving them from there.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightpack::{Contents, Dtype, Error, Options, Output, Result, TensorData};

use crate::calls::cancellable;
use crate::checkpoint::Tensor;
use crate::errors::{OrRaise, about_tensor, bad_argument};
use crate::files::Report;
use crate::gpus;
use crate::memory::{OwnedRegion, Region, Targets};

/// A load this small is over before Ctrl-C could matter, and is not worth a thread to watch for it.
const MAX_BRIEF_LEN: usize = 64 << 20;
/// The longest archive whose buffer `save` keeps.
const MAX_SPARE_LEN: usize = 64 << 20;

/// The bytes read, the bytes produced, and those meant for a GPU that the CPU decoded.
type Counts = (u64, u64, u64);
type Metadata = Option<BTreeMap<String, String>>;

/// A tensor to save. Python passes a tuple.
#[derive(FromPyObject)]
pub(crate) struct Entry {
    #[pyo3(item(0))]
    name: String,
    #[pyo3(item(1))]
    dtype: String,
    #[pyo3(item(2))]
    shape: Vec<u64>,
    #[pyo3(item(3))]
    region: Region,
}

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
        && regions.iter().map(Region::len).sum::<usize>() <= MAX_BRIEF_LEN;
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
    let named =
        |error: Error, tensor: &weightpack::Tensor| about_tensor(error, tensor.name()).in_file(tensor.file());
    let mut targets = Targets::new(regions).map_err(|(first, second)| {
        let cause = format!("its target overlaps that of \"{}\"", tensors[second].name());
        named(bad_argument(cause), tensors[first])
    })?;
    let mut on_host = Vec::new();
    let mut on_gpus = BTreeMap::<_, Vec<_>>::new();
    for (&tensor, target) in tensors.iter().zip(targets.iter_mut()) {
        if let Some(queue) = target.region().queue() {
            let memory = target.region().on_gpu(queue).map_err(|error| named(error, tensor))?;
            on_gpus.entry(queue).or_default().push((tensor, memory));
        } else {
            on_host.push((tensor, target.on_host().map_err(|error| named(error, tensor))?));
        }
    }
    let mut total = if hold_base {
        weightpack::apply(on_host, options)?
    } else {
        weightpack::load_into(on_host, options)?
    };
    for (queue, pairs) in on_gpus {
        let file = pairs[0].0.file();
        let load = || {
            let loader = gpus::loader(queue.0)?;
            let stream = queue.stream()?;
            if hold_base {
                loader.apply(pairs, &stream, options)
            } else {
                loader.load_into(pairs, &stream, options)
            }
        };
        let stats = load().map_err(|error| error.in_file(file))?;
        total.bytes_in += stats.bytes_in;
        total.bytes_out += stats.bytes_out;
        total.bytes_decoded_on_cpu += stats.bytes_decoded_on_cpu;
    }
    Ok((total.bytes_in, total.bytes_out, total.bytes_decoded_on_cpu))
}

impl Entry {
    fn data(&self) -> Result<TensorData<'_>> {
        let Self { name, dtype, shape, region } = self;
        let dtype = dtype_named(dtype)?;
        Ok(match region.queue() {
            None => TensorData::on_host(name, dtype, shape, region.on_host()?),
            Some(queue) => TensorData::on_gpu(name, dtype, shape, region.on_gpu(queue)?),
        })
    }
}

fn dtype_named(name: &str) -> Result<Dtype> {
    Dtype::from_name(name).ok_or_else(|| bad_argument(format_args!("{name} is not a dtype")))
}

/// Waits for the work that is writing the tensors.
fn synchronize(entries: &[Entry]) -> Result<()> {
    for queue in entries.iter().filter_map(|entry| entry.region.queue()).collect::<BTreeSet<_>>() {
        queue.stream()?.synchronize()?;
    }
    Ok(())
}

/// Arrays as a checkpoint, which keeps `owner` for their memory.
pub(crate) fn checkpoint_of(
    name: &Path,
    entries: Vec<Entry>,
    owner: Py<PyAny>,
) -> Result<weightpack::Checkpoint> {
    synchronize(&entries).map_err(|error| error.in_file(name))?;
    let owner = Arc::new(owner);
    let mut tensors = Vec::new();
    for entry in entries {
        let make = || {
            let source = OwnedRegion::new(entry.region, owner.clone())?;
            weightpack::Tensor::from_source(
                name,
                &entry.name,
                dtype_named(&entry.dtype)?,
                &entry.shape,
                source,
            )
        };
        tensors.push(make().map_err(|error| about_tensor(error, &entry.name).in_file(name))?);
    }
    weightpack::Checkpoint::from_tensors(name, tensors)
}

fn contents<'a>(name: &'a Path, entries: &'a [Entry], metadata: &Metadata) -> Result<Contents<'a>> {
    let gather = || {
        let data = entries.iter().map(|entry| entry.data().map_err(|error| about_tensor(error, &entry.name)));
        let data = data.collect::<Result<Vec<_>>>()?;
        synchronize(entries)?;
        Contents::new(name, data, metadata.as_ref())
    };
    gather().map_err(|error| error.in_file(name))
}

/// The first GPU that holds any of the tensors encodes those.
fn write_packed(
    contents: &Contents<'_>,
    entries: &[Entry],
    sink: impl Write + Seek + Send,
    options: &Options,
) -> Result<weightpack::Report> {
    match entries.iter().find_map(|entry| entry.region.queue()) {
        Some(queue) => gpus::saver(queue.0)?.write_packed(contents, sink, options),
        None => contents.write_packed(sink, options),
    }
}

/// Touching new memory takes longer than encoding an update does, so a small buffer serves the next `save` too.
fn spare() -> MutexGuard<'static, Vec<u8>> {
    static SPARE: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Frees the buffers that are kept from one save to the next.
#[pyfunction]
pub(crate) fn release_save_buffers(py: Python<'_>) {
    *spare() = Vec::new();
    py.detach(gpus::release_buffers_of_savers);
}

#[pyfunction]
pub(crate) fn save<'py>(
    py: Python<'py>,
    name: PathBuf,
    entries: Vec<Entry>,
    metadata: Metadata,
    options: &crate::options::Options,
) -> PyResult<Bound<'py, PyBytes>> {
    let buffer = std::mem::take(&mut *spare());
    let mut archive = cancellable(py, options.to_library(), |options| {
        let mut archive = Cursor::new(buffer);
        write_packed(&contents(&name, &entries, &metadata)?, &entries, &mut archive, options)?;
        Ok(archive.into_inner())
    })?;
    let bytes = crate::memory::to_bytes_on(py, &archive, options.threads);
    if archive.len() <= MAX_SPARE_LEN {
        archive.clear();
        *spare() = archive;
    }
    bytes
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
    cancellable(py, options.to_library().destination(&path), |options| {
        let contents = contents(&path, &entries, &metadata)?;
        let report = Output::write(&path, options, |file| {
            if plain {
                contents.write_plain(file, options)
            } else {
                write_packed(&contents, &entries, file, options)
            }
        })?;
        Ok(report.into())
    })
}
