//! What an output is called when the user does not name it.

use std::path::{Path, PathBuf};

use weightpack::{Address, EXTENSION, Error, ErrorKind, Hint, Result, hct};

/// What the output's name is made from: the source's path or, for an address, its last name alone.
pub fn base_name(source: &Path) -> Result<PathBuf> {
    let address = Address::new(source);
    let name = if address.is_remote() {
        address.file_name().unwrap_or(Path::new("")).to_owned()
    } else if source.file_name().is_some() {
        source.components().collect()
    } else {
        source.canonicalize().map_err(|error| Error::from(error).in_file(source))?
    };
    if name.file_name().is_some() { Ok(name) } else { Err(needs_output(&name)) }
}

fn needs_output(name: &Path) -> Error {
    Error::new(ErrorKind::BadArgument, "the output's name does not follow from it")
        .with_hint(Hint::NameOutput)
        .in_file(name)
}

pub fn with_extension_added(path: &Path, extension: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{extension}"));
    name.into()
}

pub fn compressed_name(source: &Path, is_hct: bool) -> Result<PathBuf> {
    Ok(with_extension_added(&base_name(source)?, if is_hct { hct::EXTENSION } else { EXTENSION }))
}

/// The source's name without its extension. An HCT file and a layer blob become safetensors files, and are named so.
pub fn restored_name(source: &Path) -> Result<PathBuf> {
    let name = base_name(source)?;
    let stem = name.with_extension("");
    let as_safetensors = name.with_extension("safetensors");
    match name.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
        Some(EXTENSION | "zst" | "lz4") => Ok(stem),
        Some(hct::EXTENSION) if source.is_dir() || stem.extension() == as_safetensors.extension() => Ok(stem),
        Some(hct::EXTENSION) => Ok(as_safetensors),
        _ if source.is_dir() => Err(needs_output(&name)),
        _ => match weightpack::inspect(source).as_deref() {
            Ok([file]) if file.is_layer_blob => Ok(as_safetensors),
            Err(error) if error.kind() == ErrorKind::Corrupt => Err(error.clone()),
            _ => Err(needs_output(&name)),
        },
    }
}
