//! Describing HCT files.

use weightpack_dct::hct::{self, Content, Layout};

use crate::formats::Storage;
use crate::{Checkpoint, Options, Result, Tensor};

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

/// Reads and checks every stream of an HCT file.
pub(in crate::commands) fn describe(file: &Checkpoint, options: &Options) -> Result<Vec<TensorInfo>> {
    options.rayon_pool()?.install(|| file.tensors().iter().map(describe_tensor).collect())
}

fn describe_tensor(tensor: &Tensor) -> Result<TensorInfo> {
    let store = &*tensor.store;
    let plain = TensorInfo {
        tensor: tensor.clone(),
        stored_bytes: tensor.byte_len() as u64,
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
