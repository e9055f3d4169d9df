//! Packing: threads read and encode runs of chunks, and take turns to write them in order.

mod base_links;
mod builder;
mod copy;
mod cut;
mod delta;
mod encoder;
mod filter_choice;
mod gpu;
mod gpu_saver;
mod gpu_worker;
mod input;
mod save;
mod worker;

use std::fmt::Display;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use builder::ArchiveBuilder;
pub(crate) use copy::copy_store;
pub(crate) use encoder::ChunkEncoder;
pub(crate) use gpu::GpuEncoder;
use gpu_saver::ChangesOnGpu;
pub use gpu_saver::GpuSaver;
use gpu_worker::GpuWorker;
use input::{Input, SEGMENT_LEN};
pub use save::{Contents, TensorData};
use worker::{Job, Worker};

use crate::archive::Index;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{self, Layout};
use crate::io::tree::resolve_parent;
use crate::options::{Destination, Parallelism};
use crate::{Address, Error, ErrorKind, Options, Report, Result, Source, workers};

/// A thread takes chunks until it has this much.
const RUN_LEN: usize = 1 << 20;
/// A thread that filters holds several copies of a run, and more of them would pass the documented memory limit.
const MAX_FILTERING_THREADS: usize = 16;
/// With a GPU encoding, this many threads keep the sink busy, which takes one thread's output at a time.
const MAX_GPU_THREADS: usize = 8;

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
    options.progress.scope(|| pack_store(&store, None, sink, name.as_ref(), options))
}

pub(crate) fn pack_store(
    store: &Store<'_>,
    gpu: Option<&GpuSaver>,
    sink: impl Write + Seek + Send,
    sink_name: &Path,
    options: &Options,
) -> Result<Report> {
    options.check_for_packing().in_file(&store.name)?;
    Index::check_source_len(store.len()).in_file(&store.name)?;
    let mut warnings = Vec::new();
    let Layout { regions, is_safetensors, lossy_mark, warnings: of_format, headers } =
        match formats::layout(store) {
            Err(error) if error.is_about_content() => {
                warnings.push(error.and("it is archived as plain bytes").to_string());
                Layout::default()
            }
            layout => layout?,
        };
    warnings.extend(of_format.iter().map(Error::to_string));
    if let Some(mark) = lossy_mark {
        let cause = format_args!("its weights are lossy already, and stay marked so: {mark}");
        warnings.push(warning(store, cause).to_string());
    }
    // Other containers may have checksums of their own, which rounding would break.
    let bits = options.bits.filter(|_| is_safetensors);
    let output = local_output(options);
    let mut choices = filter_choice::choose_filters(
        store.place.as_deref().or(output.as_deref()).unwrap_or(&store.name),
        &regions,
        bits,
        options,
    )?;
    warnings.extend(filter_choice::drop_unusable_bases(&mut choices)?);
    base_links::check_chain(choices.iter().filter_map(|choice| choice.base.as_ref()), options.output())?;

    let bytes_to_round = filter_choice::bytes_to_round(&regions, &choices);
    let downloads_first = store.is_remote() && bytes_to_round > 0;
    options.progress.expect(bytes_to_round + if downloads_first { store.len() } else { 0 });
    let segment_len = if downloads_first { SEGMENT_LEN } else { u64::MAX };

    let mut builder = ArchiveBuilder::new(store, sink, options).in_file(sink_name)?;
    let has_base: Vec<_> = choices.iter().map(|choice| choice.base.is_some()).collect();
    let mut spans = cut::chunk_spans(&regions, store.len(), |region| has_base[region]).peekable();
    for segment in input::segments(&regions, store.len(), segment_len) {
        let input = match downloads_first {
            true => Input::download(store, segment.bytes.clone(), options)?,
            false => Input::Source(store),
        };
        filter_choice::keep_non_finite_exact(
            &input,
            &regions[segment.regions.clone()],
            &mut choices[segment.regions],
            options,
        )?;
        let job = Job {
            input: &input,
            regions: &regions,
            base: options.base.as_deref(),
            choices: &choices,
            takes_digests: store.is_remote(),
        };
        let parallelism =
            parallelism(&input, gpu.is_some(), segment.bytes.end - segment.bytes.start, options);
        let in_segment = std::iter::from_fn(|| spans.next_if(|span| span.range.end <= segment.bytes.end));
        let groups = cut::groups(in_segment, |region| choices[region].wants_long_chunks());
        let on_gpu = gpu.map(ChangesOnGpu::new);
        builder = workers::run_in_order(
            parallelism.threads,
            cut::runs(groups, parallelism.batch_len),
            builder,
            || Worker::new(job, options),
            |worker, groups| {
                worker.clear();
                match &on_gpu {
                    Some(gpu) => GpuWorker { gpu, job, cpu: worker }.encode(&groups),
                    None => worker.encode(&groups),
                }
                .in_file(&store.name)?;
                options.progress.advance(worker.chunks.iter().map(|chunk| chunk.len).sum())
            },
            |builder, worker| {
                builder.append(worker).in_file(sink_name)?;
                if let Some(saver) = gpu {
                    saver.keep(std::mem::take(&mut worker.payloads));
                }
                Ok(())
            },
        )?;
        if let Some(on_gpu) = &on_gpu {
            on_gpu.finish().in_file(&store.name)?;
        }
    }
    if let Some(&first) = builder.unrounded.first() {
        let cause = format!(
            "it has values too extreme to round, so some or all of it stays exact, above the rate ({} such in all)",
            builder.unrounded.len()
        );
        warnings.push(warning(store, cause).in_tensor(&regions[first].name).to_string());
    }
    let place = match options.destination {
        Some(Destination::AsSource) => store.place.as_deref(),
        _ => output.as_deref(),
    };
    let report = builder.finish(options.base.as_deref(), place, &headers).in_file(sink_name)?;
    if let Some(cause) = option_without_effect(options, is_safetensors, &report) {
        warnings.push(warning(store, cause).to_string());
    }
    Ok(Report { warnings, ..report })
}

/// Where the archive will lie, with its folder resolved, if that is known and on this machine.
fn local_output(options: &Options) -> Option<PathBuf> {
    options
        .output()
        .filter(|path| options.base.is_some() && !Address::new(path).is_remote())
        .map(resolve_parent)
}

fn parallelism(input: &Input<'_>, uses_gpu: bool, len: u64, options: &Options) -> Parallelism {
    let run_len = match (uses_gpu, &options.base) {
        (false, _) => RUN_LEN,
        (true, None) => gpu_worker::RUN_LEN,
        (true, Some(_)) => gpu_worker::RUN_LEN_WITH_BASE,
    };
    let mut parallelism = options.parallelism(input.is_remote(), run_len, len);
    if uses_gpu {
        parallelism.threads = parallelism.threads.min(MAX_GPU_THREADS);
    }
    if options.has_filters() && options.threads == 0 {
        parallelism.threads = parallelism.threads.min(MAX_FILTERING_THREADS);
    }
    parallelism
}

/// A warning is worded as an error is, with its file.
fn warning(store: &Store<'_>, cause: impl Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause).in_file(&store.name)
}

/// Why a base or a bit rate that was asked for made no difference to the archive, if it made none.
fn option_without_effect(options: &Options, is_safetensors: bool, report: &Report) -> Option<&'static str> {
    if options.base.is_some() && report.bytes_from_base == 0 {
        Some("no tensor gains from the base, so the archive does not need it")
    } else if options.bits.is_some() && !is_safetensors {
        Some("only safetensors files are rounded, so the archive is exact")
    } else if options.bits.is_some() && report.loss.is_none() {
        Some("no tensor is fit to be rounded, so the archive is exact")
    } else {
        None
    }
}
