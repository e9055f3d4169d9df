//! Packing: threads read and encode runs of chunks, and take turns to write them in order.

mod choose;
mod cut;
mod gpu;

use std::collections::HashMap;
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::Path;

use choose::ChunkEncoder;
use cut::Cut;
pub(crate) use gpu::GpuPart;
use gpu::GpuWorker;

use crate::error::InFile;
use crate::format::{ChunkCodec, PAYLOAD_ALIGNMENT, Writer, checksum};
use crate::safetensors::Header;
use crate::store::Store;
use crate::{Options, Report, Result, Source, workers};

/// A thread takes chunks until it has this much.
const RUN_LEN: usize = 1 << 20;
/// A payload under this size is cheaper to repeat than to fetch from elsewhere in the file.
const MIN_DUPLICATE: usize = 1024;

/// Writes an archive of any source into any sink. Errors and warnings use the name. The bytes depend only
/// on the source and the codec.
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
    let mut report = Report { files: 1, bytes: store.len(), ..Report::default() };
    let header = match Header::read(store) {
        Err(error) if error.is_about_content() => {
            report.warnings.push(error.and("it is archived as plain bytes").to_string());
            None
        }
        header => Some(header?),
    };
    let mut pace = options.pace(store.is_distant(), gpu.map_or(RUN_LEN, |_| gpu::RUN_LEN), store.len());
    pace.threads = gpu.map_or(pace.threads, |_| pace.threads.min(gpu::MOST_THREADS));
    let mut cuts = cut::cuts(header, store.len());
    let runs = std::iter::from_fn(move || {
        let mut run = vec![cuts.next()?];
        while span(&run).end - span(&run).start < pace.batch_len as u64
            && let Some(cut) = cuts.next()
        {
            run.push(cut);
        }
        Some(run)
    });
    let writer = Writer::new(sink).in_file(sink_name)?;
    let archive = workers::run_in_order(
        pace.threads,
        runs,
        Archive { store, writer, originals: HashMap::new(), encoded_on_gpu: 0 },
        || Worker::new(options),
        |worker, cuts| {
            worker.encode(store, gpu, &cuts).and_then(|()| options.progress.advance(worker.data.len()))
        },
        |archive, worker| archive.append(worker).in_file(sink_name),
    )?;
    report.bytes_encoded_on_gpu = archive.encoded_on_gpu;
    report.stored_bytes = archive.writer.finish().in_file(sink_name)?;
    Ok(report)
}

fn span(cuts: &[Cut]) -> Range<u64> {
    cuts[0].range.start..cuts[cuts.len() - 1].range.end
}

struct Encoded {
    /// Its place in the source, and in the worker's `data`.
    start: u64,
    data: Range<usize>,
    hash: u64,
    codec: ChunkCodec,
    payload_len: usize,
    /// Its place in the worker's `payloads`.
    padded: Range<usize>,
    checksum: u64,
}

struct Worker<'a> {
    gpu: Option<GpuWorker<'a>>,
    encoded_on_gpu: u64,
    encoder: ChunkEncoder,
    data: Vec<u8>,
    payloads: Vec<u8>,
    chunks: Vec<Encoded>,
}

impl<'a> Worker<'a> {
    fn new(options: &Options) -> Self {
        let encoder = ChunkEncoder::new(options.isa, options.codec);
        Self {
            gpu: None,
            encoded_on_gpu: 0,
            encoder,
            data: Vec::new(),
            payloads: Vec::new(),
            chunks: Vec::new(),
        }
    }

    fn encode(&mut self, store: &Store<'_>, gpu: Option<&'a GpuPart<'a>>, cuts: &[Cut]) -> Result<()> {
        let span = span(cuts);
        self.data.resize((span.end - span.start) as usize, 0);
        if self.gpu.is_none() {
            self.gpu = gpu.map(GpuWorker::new).transpose().in_file(&store.name)?;
        }
        let drafts = match &mut self.gpu {
            Some(gpu) => gpu.encode(cuts).in_file(&store.name)?,
            None => store.read_at(span.start, &mut self.data).map(|()| Vec::new())?,
        };
        self.payloads.clear();
        self.chunks.clear();
        for (index, Cut { range, width }) in cuts.iter().enumerate() {
            let data = (range.start - span.start) as usize..(range.end - span.start) as usize;
            let (bytes, at) = (&mut self.data[data.clone()], self.payloads.len());
            let stands = match drafts.get(index) {
                Some(Some(draft)) => {
                    self.encoder.adopt(*draft, bytes, &mut self.payloads).in_file(&store.name)?
                }
                Some(None) => store.read_at(range.start, bytes).map(|()| false)?,
                None => false,
            };
            let codec = if stands {
                self.encoded_on_gpu += bytes.len() as u64;
                ChunkCodec::Rans
            } else {
                self.encoder.encode(bytes, *width, &mut self.payloads).in_file(&store.name)?
            };
            let payload_len = self.payloads.len() - at;
            let padded = at..self.payloads.len().next_multiple_of(PAYLOAD_ALIGNMENT);
            self.payloads.resize(padded.end, 0);
            let (hash, checksum) = (checksum(bytes), checksum(&self.payloads[at..]));
            self.chunks.push(Encoded {
                start: range.start,
                data,
                hash,
                codec,
                payload_len,
                padded,
                checksum,
            });
        }
        Ok(())
    }
}

struct Archive<'a, W: Write> {
    store: &'a Store<'a>,
    writer: Writer<W>,
    /// For each length and hash, the number and source offset of the first chunk that has them.
    originals: HashMap<(usize, u64), (usize, u64)>,
    encoded_on_gpu: u64,
}

impl<W: Write + Seek> Archive<'_, W> {
    fn append(&mut self, worker: &mut Worker<'_>) -> Result<()> {
        self.encoded_on_gpu += std::mem::take(&mut worker.encoded_on_gpu);
        for chunk in &worker.chunks {
            let (number, key) = (self.writer.next_number(), (chunk.data.len(), chunk.hash));
            if chunk.payload_len >= MIN_DUPLICATE {
                let (original, start) = *self.originals.entry(key).or_insert((number, chunk.start));
                // Equal hashes are not proof.
                if original != number
                    && self.store.read_file(start..start + key.0 as u64)? == worker.data[chunk.data.clone()]
                {
                    self.writer.add_duplicate(key.0, original);
                    continue;
                }
            }
            self.writer.add(
                key,
                chunk.codec,
                chunk.payload_len,
                &worker.payloads[chunk.padded.clone()],
                chunk.checksum,
            )?;
        }
        Ok(())
    }
}
