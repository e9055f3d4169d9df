//! A CodecLLM layer blob, as a checkpoint of one tensor.

use weightpack_cuda::blob::{self, Header as BlobHeader};

use super::{Frames, Kind};
use crate::error::InFile;
use crate::formats::safetensors::write_header;
use crate::formats::store::Store;
use crate::formats::{Storage, TensorEntry};
use crate::{Dtype, Error, ErrorKind, Result};

const NAME: &str = "tensor";

pub(super) fn open(store: &Store<'_>) -> Result<Frames> {
    let start = store.read_file(0..store.file_len.min(BlobHeader::MAX_START_LEN as u64))?;
    let header = BlobHeader::parse(&start, store.file_len).map_err(refusal).in_file(&store.name)?;
    Ok(Frames { kind: Kind::Blob(header), content_len: Some(header.values() as u64) })
}

fn refusal(error: blob::Error) -> Error {
    let is_unknown = matches!(error, blob::Error::Unsupported { .. });
    Error::new(if is_unknown { ErrorKind::WrongFormat } else { ErrorKind::Corrupt }, error)
}

pub(super) fn wrong_len(header: &BlobHeader, len: u64) -> Error {
    let stated = header.values();
    match header.check_content(len) {
        Err(error) if len < stated as u64 => refusal(error),
        _ => refusal(blob::Error::LongContent { stated }),
    }
}

/// The tensor that the blob's content is.
pub(super) fn tensor(header: &BlobHeader) -> TensorEntry {
    TensorEntry {
        name: NAME.into(),
        dtype: Dtype::I8,
        shape: vec![header.rows.into(), header.cols.into()],
        storage: Storage::Content,
        range: 0..header.values() as u64,
    }
}

/// What makes a safetensors file of the values.
pub(super) fn safetensors_header(header: &BlobHeader) -> Result<Vec<u8>> {
    write_header([(&tensor(header)).into()], None, 0)
}
