//! What a file's extension says of its format. Reading goes by content; this keeps the names that we write true.

use std::path::{Path, PathBuf};

use crate::{Address, EXTENSION, Error, ErrorKind, Result};

/// An archive counts too: one in a source folder is packed once more, so that unpacking gives it back as it was.
const WEIGHT_EXTENSIONS: [&str; 15] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "onnx",
    "onnx_data",
    "npy",
    "npz",
    "h5",
    "msgpack",
    "ot",
    "distcp",
    EXTENSION,
];

/// Formats that are not those of weights, and that a file of weights could be taken for.
const WRAPPER_EXTENSIONS: [&str; 11] =
    ["hct", "zst", "lz4", "gz", "xz", "bz2", "zip", "tar", "tgz", "pkl", "json"];

/// In any letter case.
pub(crate) fn has_extension(path: impl AsRef<Path>, extension: &str) -> bool {
    path.as_ref().extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn has_any_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| has_extension(path, extension))
}

pub(crate) fn has_weight_extension(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    // PyTorch's exporter and ONNX's own tools put a model's weights in `model.onnx.data`.
    let is_onnx_data = has_extension(path, "data") && has_extension(path.with_extension(""), "onnx");
    is_onnx_data || has_any_extension(path, &WEIGHT_EXTENSIONS)
}

/// An output's path, or its address without any query.
pub(crate) fn name_of(output: &Path) -> PathBuf {
    let address = Address::new(output);
    address.new_path().unwrap_or(address.name()).to_owned()
}

/// A format, as far as names go.
#[derive(Clone, Copy)]
pub(crate) struct FileKind {
    /// Such as "a GGUF file".
    pub(crate) what: &'static str,
    /// Those that are true of it. The first is the usual one.
    pub(super) extensions: &'static [&'static str],
}

impl FileKind {
    pub(crate) const ARCHIVE: Self = Self { what: "a weightpack archive", extensions: &[EXTENSION] };
    pub(crate) const SAFETENSORS: Self = Self { what: "a safetensors file", extensions: &["safetensors"] };
    /// A model file of HCT has a safetensors header, and that format names it so.
    pub(crate) const HCT: Self = Self { what: "an HCT file", extensions: &["hct", "safetensors"] };

    /// Whether the name is true of this format, or says nothing.
    fn suits(self, path: &Path) -> bool {
        let says_a_format = has_weight_extension(path) || has_any_extension(path, &WRAPPER_EXTENSIONS);
        !says_a_format || has_any_extension(path, self.extensions)
    }

    /// Fails if the name of an output, which may be an address, says that it is another format.
    pub(crate) fn check_name(self, output: &Path) -> Result<()> {
        if self.suits(&name_of(output)) {
            return Ok(());
        }
        let cause = format_args!(
            "it would be {}, and its name says that it is another format; end the name in .{}",
            self.what, self.extensions[0]
        );
        Err(Error::new(ErrorKind::BadArgument, cause).in_file(output))
    }
}

/// Whether tensors that are saved under this name are to be an archive, and not a plain safetensors file. It fails for
/// the name of any other format, such as `model.pt`.
///
/// The last `.wpk` or `.safetensors` in the name decides, so a file that is saved as `model.safetensors.tmp` and then
/// renamed is what its name says. A name with neither is an archive's.
pub fn is_packed_name(path: impl AsRef<Path>) -> Result<bool> {
    let is_packed = says_packed(path.as_ref()).unwrap_or(true);
    let kind = if is_packed { FileKind::ARCHIVE } else { FileKind::SAFETENSORS };
    kind.check_name(path.as_ref())?;
    Ok(is_packed)
}

/// Whether the last of `.wpk` and `.safetensors` in a name is the former, if it has either.
pub(crate) fn says_packed(output: &Path) -> Option<bool> {
    let name = name_of(output).file_name()?.to_string_lossy().to_lowercase();
    let last = name.split('.').skip(1).filter(|&part| part == EXTENSION || part == "safetensors").last()?;
    Some(last == EXTENSION)
}
