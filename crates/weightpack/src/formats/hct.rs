//! An HCT file's tensors, as a checkpoint lists them.
//!
//! A decoded tensor's bytes are nowhere in the file. Each gets a range from [`DECODED`] on, which the loaders hand
//! to this module, and where any other read fails.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use weightpack_dct::hct::{self, Entry, ReadOptions, V3_DTYPE};

use crate::error::InFile;
use crate::formats::safetensors::{Header, MAX_HEADER_LEN, TensorEntry};
use crate::formats::store::Store;
use crate::{CodecUse, Dtype, Error, ErrorKind, Result};

const DECODED: u64 = 1 << 62;
/// Enough of a file's start to recognise a stream.
const START_LEN: u64 = 256 << 10;

/// One tensor's stored bytes.
#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) name: String,
    pub(crate) stored: Range<u64>,
    pub(crate) decoded: Range<u64>,
    pub(crate) dtype: hct::Dtype,
    pub(crate) options: ReadOptions,
}

impl Stream {
    /// The stream whose decoded bytes include this position.
    pub(crate) fn at<'a>(store: &'a Store<'_>, position: u64) -> Option<&'a Self> {
        store.hct[..store.hct.partition_point(|stream| stream.decoded.start <= position)].last()
    }

    pub(crate) fn len(&self) -> usize {
        (self.decoded.end - self.decoded.start) as usize
    }

    pub(crate) fn read(&self, store: &Store<'_>) -> Result<Vec<u8>> {
        store.read(self.stored.clone())
    }

    pub(crate) fn blame(&self, store: &Store<'_>, error: impl Into<Error>) -> Error {
        error.into().in_tensor(&self.name).in_file(&store.name)
    }
}

/// How a range is stored, if it is part of a decoded tensor.
pub(crate) fn codec_uses(store: &Store<'_>, range: &Range<u64>) -> Option<Vec<CodecUse>> {
    let (stream, bytes) = (Stream::at(store, range.start)?, range.end - range.start);
    let stored = u128::from(stream.stored.end - stream.stored.start) * u128::from(bytes);
    Some(vec![CodecUse { codec: "hct", bytes, stored_bytes: (stored / stream.len().max(1) as u128) as u64 }])
}

/// The start of the file, with all of a model file's header.
fn start(store: &Store<'_>) -> Result<Vec<u8>> {
    let start = store.read(0..store.len().min(START_LEN))?;
    match start.first_chunk().map(|&len| u64::from_le_bytes(len)) {
        Some(len) if len <= MAX_HEADER_LEN && 8 + len > START_LEN => store.read(0..store.len().min(8 + len)),
        _ => Ok(start),
    }
}

pub(crate) fn start_if_hct(store: &Store<'_>) -> Result<Option<Vec<u8>>> {
    Ok(Some(start(store)?).filter(|start| hct::is_hct(start)))
}

/// Lists a file that failed to open as safetensors, if it is HCT.
pub(crate) fn open(store: &mut Store<'_>, failure: Error) -> Result<Header> {
    if !failure.is_about_content() || !start_if_hct(store).is_ok_and(|start| start.is_some()) {
        return Err(failure);
    }
    list(store, &ReadOptions::new())
}

/// Lists the tensors, and tells the store of its streams. A file of one tensor lends it its name.
pub(crate) fn list(store: &mut Store<'_>, options: &ReadOptions) -> Result<Header> {
    let (start, mut listing) = (start(store)?, Listing { store, tensors: Vec::new(), streams: Vec::new() });
    let (len, metadata) = match hct::entries(&start, store.len() as usize).in_file(&store.name)? {
        Some(entries) => {
            entries
                .into_iter()
                .try_for_each(|entry| listing.add_entry(entry, options))
                .in_file(&store.name)?;
            let len = 8 + start.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
            (len, metadata(&start[8..len as usize]))
        }
        None => {
            let bytes = store.read(0..store.len())?;
            let tensor = hct::parse(&bytes, options).in_file(&store.name)?;
            let name = store.name.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            listing.add_stream(name, tensor.shape(), tensor.dtype(), 0..store.len(), options.clone());
            (0, None)
        }
    };
    let Listing { tensors, streams, .. } = listing;
    store.hct = streams;
    Ok(Header { len, tensors, metadata })
}

/// Metadata that is not a map of strings is left out.
fn metadata(json: &[u8]) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Members {
        __metadata__: Option<BTreeMap<String, String>>,
    }
    serde_json::from_slice::<Members>(json).ok()?.__metadata__
}

struct Listing<'a> {
    store: &'a Store<'a>,
    tensors: Vec<TensorEntry>,
    streams: Vec<Stream>,
}

impl Listing<'_> {
    fn add_entry(&mut self, entry: Entry, options: &ReadOptions) -> Result<()> {
        let Entry { name, dtype, shape, range, .. } = entry;
        let stored = range.start as u64..range.end as u64;
        if dtype == V3_DTYPE {
            let blame = |error| Error::from(error).in_tensor(&name);
            let (options, (rows, cols)) =
                (options.clone().shape(&shape), hct::matrix_shape(&shape).map_err(blame)?);
            // A loader allocates by the listed shape. One that a bare bitmap could not cover must prove itself.
            if rows * cols / 8 > range.len() {
                hct::parse(&self.store.read(stored.clone())?, &options).map_err(blame)?;
            }
            self.add_stream(name, &shape, hct::Dtype::F32, stored, options);
            return Ok(());
        }
        let invalid = |cause: &str| Error::new(ErrorKind::WrongFormat, cause).in_tensor(&name);
        let dtype =
            Dtype::from_name(&dtype).ok_or_else(|| invalid(&format!("dtype {dtype} is not supported")))?;
        let shape = widen(&shape);
        if dtype.byte_len(&shape) != Some(range.len() as u64) {
            return Err(invalid("its shape and dtype do not match its offsets"));
        }
        self.tensors.push(TensorEntry { name, dtype, shape, range: stored });
        Ok(())
    }

    fn add_stream(
        &mut self,
        name: String,
        shape: &[usize],
        dtype: hct::Dtype,
        stored: Range<u64>,
        options: ReadOptions,
    ) {
        // A gap keeps an empty range at one tensor's end from being taken for the next one's start.
        let start = self.streams.last().map_or(DECODED, |last| last.decoded.end + 1);
        let decoded = start..start + (shape.iter().product::<usize>() * dtype.bytes()) as u64;
        self.tensors.push(TensorEntry {
            name: name.clone(),
            dtype: Dtype::from_name(dtype.name()).expect("HCT's types are all safetensors types"),
            shape: widen(shape),
            range: decoded.clone(),
        });
        self.streams.push(Stream { name, stored, decoded, dtype, options });
    }
}

fn widen(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&side| side as u64).collect()
}

impl From<weightpack_dct::Error> for Error {
    fn from(error: weightpack_dct::Error) -> Self {
        use weightpack_dct::ErrorKind::*;
        let kind = match error.kind() {
            NotHct | Unsupported | WrongShape => ErrorKind::WrongFormat,
            Truncated => ErrorKind::Truncated,
            TooLarge => ErrorKind::OverLimit,
            MissingShape => return Self::new(ErrorKind::WrongFormat, format_args!("{error} (--shape R,C)")),
            InvalidArgument => ErrorKind::BadArgument,
            _ => ErrorKind::Corrupt,
        };
        Self::new(kind, error)
    }
}

impl From<weightpack_cuda::dct::Error> for Error {
    fn from(error: weightpack_cuda::dct::Error) -> Self {
        use weightpack_cuda::dct::Error::*;
        match error {
            Gpu(error) => error.into(),
            Data(error) => error.into(),
            InBatch { cause, .. } => (*cause).into(),
            _ => Self::new(ErrorKind::BadArgument, error),
        }
    }
}
