//! Packing: threads read and encode runs of chunks, and take turns to write them in order.

mod archive;
mod choose;
mod copy;
mod cut;
mod gpu;
mod save;
mod treatment;
mod worker;

use std::io::{Seek, Write};
use std::path::Path;

use archive::Archive;
pub(crate) use copy::copy_store;
pub(crate) use gpu::GpuPart;
pub use save::{Contents, TensorData};
use worker::{Job, Worker};

use crate::archive::Index;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{self, Layout};
use crate::{Error, ErrorKind, Options, Report, Result, Source, workers};

/// A thread takes chunks until it has this much.
const RUN_LEN: usize = 1 << 20;
/// A thread that filters holds several copies of a run, and more of them would pass the documented memory limit.
const MOST_FILTERING_THREADS: usize = 16;

/// Writes an archive of any source into any sink. Errors and warnings use the name. The bytes depend only
/// on the source and on how the options say to compress.
///
/// ```
/// # use weightpack::{Checkpoint, Options};
/// let json = br#"{"w":{"dtype":"U8","shape":[9000],"data_offsets":[0,9000]}}"#;
/// let source = [&(json.len() as u64).to_le_bytes()[..], json, &[7; 9000]].concat();
///
/// let mut archive = std::io::Cursor::new(Vec::new());
/// let report = weightpack::pack("example", &source, &mut archive, &Options::new())?;
/// assert!(report.stored_bytes < 300);
///
/// let checkpoint = Checkpoint::from_source("example", archive.into_inner())?;
/// let (tensors, _) = weightpack::load(checkpoint.tensors(), &Options::new())?;
/// assert_eq!(*tensors[0], [7; 9000]);
/// # Ok::<(), weightpack::Error>(())
/// ```
pub fn pack(
    name: impl AsRef<Path>,
    source: impl Source,
    sink: impl Write + Seek + Send,
    options: &Options,
) -> Result<Report> {
    let store = Store::plain(name.as_ref(), source)?;
    options.progress.expect(store.len());
    pack_store(&store, None, sink, name.as_ref(), options)
}

pub(crate) fn pack_store<'a>(
    store: &Store<'_>,
    gpu: Option<&'a GpuPart<'a>>,
    sink: impl Write + Seek + Send,
    sink_name: &Path,
    options: &Options,
) -> Result<Report> {
    options.check_for_packing().in_file(&store.name)?;
    Index::check_source_len(store.len()).in_file(&store.name)?;
    let mut warnings = Vec::new();
    let Layout { regions, is_safetensors, lossy_mark } = match formats::regions(store) {
        Err(error) if error.is_about_content() => {
            warnings.push(error.and("it is archived as plain bytes").to_string());
            Layout::default()
        }
        layout => layout?,
    };
    if let Some(mark) = lossy_mark {
        let cause = format_args!("its weights are lossy already, and stay marked so: {mark}");
        warnings.push(Error::new(ErrorKind::BadArgument, cause).in_file(&store.name).to_string());
    }
    // Other containers may have checksums of their own, which rounding would break.
    let bits = options.bits.filter(|_| is_safetensors);
    let mut treatments = treatment::treatments(store, &regions, bits, options)?;
    warnings.extend(treatment::drop_unfit_bases(&mut treatments)?);
    let job = Job { store, regions: &regions, treatments: &treatments };

    let mut pace = options.pace(store.is_remote(), gpu.map_or(RUN_LEN, |_| gpu::RUN_LEN), store.len());
    pace.threads = gpu.map_or(pace.threads, |_| pace.threads.min(gpu::MOST_THREADS));
    if options.has_filters() && options.threads == 0 {
        pace.threads = pace.threads.min(MOST_FILTERING_THREADS);
    }
    let mut groups =
        cut::groups(cut::cuts(&regions, store.len()), |region| treatments[region].wants_long_chunks());
    let runs = std::iter::from_fn(move || {
        let mut run = vec![groups.next()?];
        while cut::span(&run[run.len() - 1]).end - run[0][0].range.start < pace.batch_len as u64
            && let Some(group) = groups.next()
        {
            run.push(group);
        }
        Some(run)
    });
    let archive = workers::run_in_order(
        pace.threads,
        runs,
        Archive::new(store, sink, options).in_file(sink_name)?,
        || Worker::new(job, gpu, options),
        |worker, groups| {
            worker.encode(&groups).in_file(&store.name)?;
            options.progress.advance(worker.data.len())
        },
        |archive, worker| archive.append(worker).in_file(sink_name),
    )?;
    if let Some(&first) = archive.unrounded.first() {
        let cause = format!(
            "it has values too extreme to round, so some or all of it stays exact, above the rate ({} such in all)",
            archive.unrounded.len()
        );
        let warning = Error::new(ErrorKind::BadArgument, cause).in_tensor(&regions[first].name);
        warnings.push(warning.in_file(&store.name).to_string());
    }
    // Differences from a base that was written to meanwhile would fit neither its old content nor its new.
    options.base.iter().flat_map(|base| base.stores()).try_for_each(Store::check_unchanged)?;
    let report = archive.finish().in_file(sink_name)?;
    let unmet = match options {
        Options { base: Some(_), .. } if report.bytes_from_base == 0 => {
            Some("no tensor gains from the base, so the archive does not need it")
        }
        Options { bits: Some(_), .. } if bits.is_none() => {
            Some("only safetensors files are rounded, so the archive is exact")
        }
        Options { bits: Some(_), .. } if report.loss.is_none() => {
            Some("no tensor is fit to be rounded, so the archive is exact")
        }
        _ => None,
    };
    warnings.extend(
        unmet.map(|cause| Error::new(ErrorKind::BadArgument, cause).in_file(&store.name).to_string()),
    );
    Ok(Report { warnings, ..report })
}
