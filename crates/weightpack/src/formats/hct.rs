//! Listing an HCT file: a single tensor, or a model file, which has a safetensors header.

use std::ops::Range;
use std::sync::Arc;

use weightpack_dct::hct::{self, Content, ReadOptions, V3_DTYPE};

use super::safetensors::{RawHeader, RawTensor, starts_with_header};
use super::store::Store;
use super::{FileListing, LOSSY_KEY, Metadata, Storage, TensorEntry, check_total_len};
use crate::error::InFile;
use crate::{Dtype, Error, ErrorKind, Result};

pub(crate) const FORMAT: &str = "HCT";
/// Enough of a file's start to recognise a tensor.
const START_LEN: u64 = 256 << 10;
/// How much larger than their file its tensors may be. A bitmap of zeros in a Zstandard frame could give a million times.
const MAX_EXPANSION: u64 = 4096;
/// What the lossy mark says of tensors that went through the DCT.
pub(crate) const LOSSY_NOTE: &str = "matrices approximated by their largest DCT coefficients (HCT)";

/// One tensor as HCT stores it.
#[derive(Debug)]
pub(crate) struct HctTensor {
    pub(crate) name: String,
    /// Its bytes in the file's content.
    pub(crate) stored: Range<u64>,
    /// Its size once decoded.
    pub(crate) len: usize,
    pub(crate) dtype: hct::Dtype,
    pub(crate) options: ReadOptions,
}

impl HctTensor {
    pub(crate) fn read(&self, store: &Store<'_>) -> Result<Vec<u8>> {
        store.read(self.stored.clone())
    }

    /// Names this tensor and its file in an error.
    pub(crate) fn name_in(&self, store: &Store<'_>, error: impl Into<Error>) -> Error {
        error.into().in_tensor(&self.name).in_file(&store.name)
    }
}

pub(super) fn is_model(header: &RawHeader) -> bool {
    header.tensors.iter().any(|tensor| tensor.dtype.starts_with("hct"))
}

/// Whether a file that has no sound safetensors header is HCT, damaged or not.
pub(super) fn is_tensor(store: &Store<'_>) -> Result<bool> {
    match store.read_start(START_LEN) {
        Ok(start) => Ok(hct::is_hct(&start)),
        // Only the formats that the packer knows become deltas from a base, and HCT is not one.
        Err(error) if error.kind() == ErrorKind::WrongBase => Ok(false),
        Err(error) => Err(error),
    }
}

/// Lists a file that is said to be HCT, so that its damage gets HCT's errors.
pub(crate) fn list(store: &Store<'_>, options: &ReadOptions) -> Result<FileListing> {
    match RawHeader::read(store) {
        Ok(header) => list_model(store, header, options),
        Err(error) => {
            let start = store.read_start(START_LEN)?;
            // A tensor's checksum can by chance look like the start of a header.
            if starts_with_header(&start) && !hct::is_hct(&start) {
                return Err(error);
            }
            list_tensor(store, options)
        }
    }
}

/// Lists a file of one tensor, which takes the file's name.
pub(super) fn list_tensor(store: &Store<'_>, options: &ReadOptions) -> Result<FileListing> {
    let bytes = store.read(0..store.len())?;
    let parsed = hct::parse(&bytes, options).in_file(&store.name)?;
    let name = store.name.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let tensor = entry(name, parsed.shape(), parsed.dtype(), 0..store.len(), options.clone());
    listing(store, vec![tensor], None, matches!(parsed.content(), Content::Spectrum(_)))
}

pub(super) fn list_model(store: &Store<'_>, header: RawHeader, options: &ReadOptions) -> Result<FileListing> {
    header.check_tiling(store.len()).in_file(&store.name)?;
    let is_lossy = is_model(&header);
    let mut tensors = Vec::new();
    for tensor in header.tensors {
        tensors.push(model_entry(store, tensor, options).in_file(&store.name)?);
    }
    // Other writers of HCT put numbers and objects in the metadata. Such metadata is left out.
    listing(store, tensors, header.metadata.unwrap_or(None), is_lossy)
}

fn listing(
    store: &Store<'_>,
    tensors: Vec<TensorEntry>,
    mut metadata: Option<Metadata>,
    is_lossy: bool,
) -> Result<FileListing> {
    check_total_len(&tensors, store.len(), MAX_EXPANSION * store.len()).in_file(&store.name)?;
    if is_lossy {
        metadata.get_or_insert_default().entry(LOSSY_KEY.into()).or_insert_with(|| LOSSY_NOTE.into());
    }
    Ok(FileListing { format: Some(FORMAT), tensors, metadata, frames: None })
}

fn model_entry(store: &Store<'_>, tensor: RawTensor, options: &ReadOptions) -> Result<TensorEntry> {
    if tensor.dtype != V3_DTYPE {
        if tensor.dtype.starts_with("hct") {
            let cause = format_args!("dtype {} is not supported", tensor.dtype);
            return Err(Error::new(ErrorKind::WrongFormat, cause).in_tensor(&tensor.name));
        }
        return tensor.check();
    }
    let RawTensor { name, shape, range, .. } = tensor;
    let name_tensor = |error| Error::from(error).in_tensor(&name);
    let shape: Vec<_> = shape.into_iter().map(|extent| extent as usize).collect();
    let options = options.clone().shape(&shape);
    let (rows, columns) = hct::matrix_shape(&shape).map_err(name_tensor)?;
    // A loader allocates by the listed shape. So if the stored bytes are too few for even a bit for each value, the
    // tensor is parsed now, to see that the shape is real.
    if (rows * columns / 8) as u64 > range.end - range.start {
        hct::parse(&store.read(range.clone())?, &options).map_err(name_tensor)?;
    }
    Ok(entry(name, &shape, hct::Dtype::F32, range, options))
}

fn entry(
    name: String,
    shape: &[usize],
    dtype: hct::Dtype,
    stored: Range<u64>,
    options: ReadOptions,
) -> TensorEntry {
    let len = shape.iter().product::<usize>() * dtype.bytes();
    TensorEntry {
        name: name.clone(),
        dtype: Dtype::from_name(dtype.name()).expect("HCT's types are all safetensors types"),
        shape: shape.iter().map(|&extent| extent as u64).collect(),
        storage: Storage::Hct(Arc::new(HctTensor { name, stored, len, dtype, options })),
        range: 0..len as u64,
    }
}

impl From<weightpack_dct::Error> for Error {
    fn from(error: weightpack_dct::Error) -> Self {
        use weightpack_dct::ErrorKind::*;
        let kind = match error.kind() {
            NotHct | Unsupported | WrongShape => ErrorKind::WrongFormat,
            Truncated => ErrorKind::Truncated,
            TooLarge => ErrorKind::OverLimit,
            MissingShape => return Self::new(ErrorKind::WrongFormat, error).with_hint(crate::Hint::Shape),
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
