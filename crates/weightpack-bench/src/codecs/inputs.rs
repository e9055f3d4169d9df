//! The content to compress.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;

const MIB: usize = 1 << 20;

pub fn whole_mib(mut bytes: Vec<u8>, what: &str) -> Result<Vec<u8>> {
    bytes.truncate(bytes.len() / MIB * MIB);
    if bytes.is_empty() { Err(format!("there is less than 1 MiB of {what}").into()) } else { Ok(bytes) }
}

/// The first 16 MiB of the Python files under a folder, in the order of their paths.
pub fn text(folder: &Path) -> Result<Vec<u8>> {
    let (mut folders, mut files) = (vec![folder.to_owned()], Vec::<PathBuf>::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "py") {
                files.push(path);
            }
        }
    }
    files.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    let mut text = Vec::new();
    for file in files {
        if text.len() < 16 * MIB {
            text.extend(fs::read(file)?);
        }
    }
    text.truncate(16 * MIB);
    whole_mib(text, "Python source")
}
