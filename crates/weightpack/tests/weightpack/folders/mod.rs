//! A folder is one model, of one moment, and a packed one knows what it holds.

mod access;
mod choosing;
mod manifest;
mod replacing;

use std::fs;
use std::path::PathBuf;

use weightpack::{Checkpoint, Options, Report, Result};
use weightpack_testkit::samples::safetensors;

use crate::support::load_all;

const MANIFEST: &str = ".weightpack-manifest";
const INDEX: &str = "model.safetensors.index.json";

/// A temporary folder, in which everything goes by relative name.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        fs::write(self.at(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.at(name)).unwrap()
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.at(name)).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.at(name)).unwrap();
    }

    /// Writes a safetensors file whose tensors are named by one letter each, and all hold `value`.
    fn weights(&self, name: &str, tensors: &str, value: u8) {
        let (names, values): (Vec<_>, _) = (tensors.chars().map(String::from).collect(), [value; 8]);
        let tensors: Vec<_> = names.iter().map(|name| (&**name, "U8", &[8][..], &values[..])).collect();
        self.write(name, safetensors(&tensors));
    }

    /// Writes an index from pairs of a tensor and its file.
    fn index(&self, name: &str, files: &[(&str, &str)]) {
        let map: std::collections::BTreeMap<_, _> = files.iter().copied().collect();
        self.write(name, serde_json::json!({ "weight_map": map }).to_string());
    }

    /// Writes a model with an index, and a shard for each of these tensors.
    fn sharded(&self, folder: &str, tensors: &[&str], value: u8) {
        let files: Vec<_> = (1..=tensors.len()).map(|number| shard(number, tensors.len())).collect();
        let mut listed = Vec::new();
        for (tensors, file) in tensors.iter().zip(&files) {
            self.weights(&format!("{folder}/{file}"), tensors, value);
            listed.extend((0..tensors.len()).map(|at| (&tensors[at..=at], &**file)));
        }
        self.index(&format!("{folder}/{INDEX}"), &listed);
    }

    /// Each tensor's name and value, as in `a1 b1`.
    fn load(&self, name: &str) -> Result<String> {
        let tensors = load_all(None, &Checkpoint::open(self.at(name))?)?;
        Ok(tensors
            .iter()
            .map(|(name, tensor)| format!("{name}{}", tensor.2[0]))
            .collect::<Vec<_>>()
            .join(" "))
    }

    fn compress(&self, source: &str, output: &str) -> Result<Report> {
        weightpack::compress(self.at(source), self.at(output), &Options::new().force(true))
    }

    fn decompress(&self, source: &str, output: &str) -> Result<Report> {
        weightpack::decompress(self.at(source), self.at(output), &Options::new().force(true))
    }

    fn verify(&self, source: &str) -> Result<Report> {
        weightpack::verify(self.at(source), &Options::new())
    }
}

fn shard(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}
