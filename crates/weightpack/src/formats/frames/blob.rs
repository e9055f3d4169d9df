//! A CodecLLM layer blob, as a checkpoint of one tensor.

use weightpack_cuda::blob::{self, Header as BlobHeader};

use super::{Frames, Kind};
use crate::error::InFile;
use crate::formats::safetensors::{Header, TensorEntry};
use crate::formats::store::Store;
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
    let stated = header.values() as u64;
    refusal(
        header
            .check_content(len)
            .err()
            .filter(|_| len < stated)
            .unwrap_or(blob::Error::LongContent { stated: header.values() }),
    )
}

pub(super) fn listing(header: &BlobHeader) -> Header {
    let (shape, range) = (vec![header.rows.into(), header.cols.into()], 0..header.values() as u64);
    let tensor = TensorEntry { name: NAME.into(), dtype: Dtype::I8, shape, range };
    Header { len: 0, tensors: vec![tensor], metadata: None }
}

/// What makes a safetensors file of the values.
pub(super) fn safetensors_header(header: &BlobHeader) -> Vec<u8> {
    let (rows, columns, len) = (header.rows, header.cols, header.values());
    let json =
        format!(r#"{{"{NAME}":{{"dtype":"I8","shape":[{rows},{columns}],"data_offsets":[0,{len}]}}}}"#);
    let width = json.len().next_multiple_of(8);
    [&(width as u64).to_le_bytes(), format!("{json:width$}").as_bytes()].concat()
}
