//! The three kinds of content.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;

const MIB: usize = 1 << 20;

fn whole_mib(mut bytes: Vec<u8>, what: &str) -> Result<Vec<u8>> {
    bytes.truncate(bytes.len() / MIB * MIB);
    if bytes.is_empty() { Err(format!("there is less than 1 MiB of {what}").into()) } else { Ok(bytes) }
}

pub fn bf16(path: &Path) -> Result<Vec<u8>> {
    whole_mib(fs::read(path)?, "bf16 weights")
}

/// The weights in rows of 512, each scaled so that its largest is 127.
pub fn int8(bf16: &[u8]) -> Result<Vec<u8>> {
    let values: Vec<_> =
        bf16.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect();
    let rows = values.chunks(512).flat_map(|row| {
        let largest = row.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        row.iter().map(move |value| (value / largest * 127.0).round_ties_even() as i8 as u8)
    });
    whole_mib(rows.collect(), "int8 weights")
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
