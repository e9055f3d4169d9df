//! Describing HCT files.

use std::path::{Path, PathBuf};

use weightpack_dct::hct::{self, Content, Layout};

use super::{ReadOptions, decompress, hct_files_of, pool};
use crate::formats::Storage;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::{Options, Result, Tensor};

/// What an HCT file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileInfo {
    /// The file.
    pub path: PathBuf,
    /// Its size.
    pub stored_bytes: u64,
    /// Its tensors, in the order of their bytes.
    pub tensors: Vec<TensorInfo>,
}

/// How one tensor is stored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name, shape and decoded type.
    pub tensor: Tensor,
    /// The bytes that it takes in the file.
    pub stored_bytes: u64,
    /// Its layout, unless it is stored as it is.
    pub layout: Option<Layout>,
    /// Whether Zstandard is used around its stream or inside it.
    pub zstd: bool,
    /// Its fragments, or HCTN's blocks.
    pub fragments: usize,
    /// The number of coefficients kept, if it went through the DCT.
    pub kept: Option<usize>,
}

/// Describes an HCT file, or each of those in a folder and below. Every stream is read and checked.
pub fn inspect(source: impl AsRef<Path>, reading: &ReadOptions, options: &Options) -> Result<Vec<FileInfo>> {
    let describe_file = |file: &Location| {
        let tensors =
            decompress::open(file, reading)?.tensors().iter().map(describe).collect::<Result<_>>()?;
        Ok(FileInfo { path: file.name.clone(), stored_bytes: Store::open_plain(file)?.file_len, tensors })
    };
    let files = hct_files_of(&Location::new(source.as_ref())?)?;
    pool(options)?.install(|| files.iter().map(describe_file).collect())
}

fn describe(tensor: &Tensor) -> Result<TensorInfo> {
    let (store, stored_bytes) = (&*tensor.store, tensor.byte_len() as u64);
    let plain = TensorInfo {
        tensor: tensor.clone(),
        stored_bytes,
        layout: None,
        zstd: false,
        fragments: 0,
        kept: None,
    };
    let Storage::Hct(stream) = &tensor.entry.storage else { return Ok(plain) };
    let bytes = stream.read(store)?;
    let parsed = hct::parse(&bytes, &stream.options).map_err(|error| stream.name_in(store, error))?;
    Ok(TensorInfo {
        stored_bytes: bytes.len() as u64,
        layout: Some(parsed.layout()),
        zstd: parsed.uses_zstd(),
        fragments: parsed.fragments(),
        kept: match parsed.content() {
            Content::Spectrum(spectrum) => Some(spectrum.kept()),
            Content::Plain(_) => None,
        },
        ..plain
    })
}
