//! A file that names other files: a shard index, an ONNX model with external data, or a folder's manifest, whose hash is
//! mended. The first byte says which. No tensor may come from outside the folder, and no bytes past a file's end.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use tempfile::TempDir;
use twox_hash::XxHash3_128;
use weightpack::Checkpoint;
use weightpack_fuzz::file::{LIMIT, options};
use weightpack_testkit::samples::safetensors;

/// Holds the folders `model` and `model.wpk`, and weights beside them that must stay out of reach.
static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("model/sub")).unwrap();
    for (file, tensor) in
        [("x", "a"), ("model/a.safetensors", "a"), ("model/sub/b.safetensors", "b"), ("model/data", "c")]
    {
        fs::write(root.path().join(file), safetensors(&[(tensor, "U8", &[200], &[7; 200])])).unwrap();
    }
    weightpack::compress(root.path().join("model"), root.path().join("model.wpk"), &options()).unwrap();
    root
});

fn check_tensors(path: &Path, folder: &Path) {
    let Ok(checkpoint) = Checkpoint::open(path) else { return };
    for tensor in checkpoint.tensors().iter().take(8) {
        let file = tensor.file().canonicalize().unwrap();
        assert!(file.starts_with(folder.canonicalize().unwrap()), "{tensor:?} is in {file:?}");
        if file.file_name() != path.file_name() && tensor.byte_len() < LIMIT {
            weightpack::load([tensor], &options()).expect("the other files are sound");
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((kind, content)) = input.split_first() else { return };
    let plain = ROOT.path().join("model");
    let packed = ROOT.path().join("model.wpk");
    match kind % 3 {
        0 => {
            let index = plain.join("model.safetensors.index.json");
            fs::write(&index, content).unwrap();
            check_tensors(&index, &plain);
        }
        1 => {
            let model = plain.join("model.onnx");
            fs::write(&model, content).unwrap();
            check_tensors(&model, &plain);
            // The model says how its data is cut into chunks.
            let archive = ROOT.path().join("data.wpk");
            weightpack::compress(plain.join("data"), &archive, &options().force(true)).unwrap();
            weightpack::verify(&archive, &options()).unwrap();
        }
        _ => {
            let start = format!("weightpack-manifest 1 {:032x} ", XxHash3_128::oneshot(content));
            fs::write(packed.join(".weightpack-manifest"), [start.as_bytes(), content].concat()).unwrap();
            check_tensors(&packed, &packed);
            let _ = weightpack::verify(&packed, &options());
        }
    }
});
