//! Rounded weights are marked as lossy in every file that is made from them, and in what loads.

use std::fs;
use std::path::{Path, PathBuf};

use weightpack::{Checkpoint, Device, Options};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::matrices::{encode, weights};
use weightpack_testkit::samples::safetensors;

use crate::support::*;

fn matrix(name: &str) -> Vec<u8> {
    let values = encode(&weights(600, 300, 0.5, 1), "BF16");
    safetensors(&[(&format!("{name}.odd"), "U8", &[3], &[1, 2, 3]), (name, "BF16", &[600, 300], &values)])
}

/// Writes an archive and restores it, as `name` in the folder.
fn restore(folder: &Path, name: &str, archive: &[u8], options: &Options) -> PathBuf {
    let packed = folder.join("restoring");
    let restored = folder.join(name);
    fs::write(&packed, archive).unwrap();
    let report = weightpack::decompress(&packed, &restored, options).unwrap();
    assert_eq!(report.bytes, fs::metadata(&restored).unwrap().len());
    fs::remove_file(packed).unwrap();
    restored
}

/// The mark, as the safetensors library reads it.
fn mark_in(file: &[u8]) -> Option<String> {
    let (_, header) = safetensors::SafeTensors::read_metadata(file).unwrap();
    header.metadata().as_ref()?.get("weightpack.lossy").cloned()
}

fn a_restored_file_has_the_mark_and_the_archives_weights(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let archive = pack_with(&matrix("w"), &Options::new().bits(4.0));
    let restored = fs::read(restore(folder.path(), "m", &archive, &Options::new().device(device))).unwrap();
    let packed = open(archive);
    assert!(mark_in(&restored).unwrap().starts_with("180000 weights rounded"));
    assert_eq!(mark_in(&restored).as_deref(), packed.lossy());
    assert!(oracle(&restored) == load_all(None, &packed).unwrap());
}

#[test]
fn a_restored_file_is_marked() {
    a_restored_file_has_the_mark_and_the_archives_weights(Device::Cpu);
}

#[test]
fn a_file_restored_by_the_gpu_is_marked() {
    on_gpu(|| a_restored_file_has_the_mark_and_the_archives_weights(Device::Cuda(0)));
}

#[test]
fn the_mark_survives_packing_again_in_every_mode() {
    let folder = tempfile::tempdir().unwrap();
    let archive = pack_with(&matrix("w"), &Options::new().bits(6.0));
    let rounded = fs::read(restore(folder.path(), "rounded", &archive, &Options::new())).unwrap();
    let mark = mark_in(&rounded).unwrap();
    for (name, options) in [("plain", Options::new()), ("delta", Options::new().base(open(archive)))] {
        let again = pack_with(&rounded, &options);
        assert_eq!(open(again.clone()).lossy(), Some(&*mark), "{name}");
        assert!(fs::read(restore(folder.path(), name, &again, &options)).unwrap() == rounded, "{name}");
    }
    let twice = pack_with(&rounded, &Options::new().bits(3.0));
    let both = mark_in(&fs::read(restore(folder.path(), "twice", &twice, &Options::new())).unwrap()).unwrap();
    assert!(both.starts_with(&format!("{mark}; then 180000 weights rounded")), "{both}");
    assert_eq!(open(twice).lossy(), Some(&*both));
}

#[test]
fn one_lossy_shard_marks_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let first = folder.path().join("model-00001-of-00002.safetensors");
    fs::write(first, matrix("a")).unwrap();
    let archive = pack_with(&matrix("b"), &Options::new().bits(4.0));
    restore(folder.path(), "model-00002-of-00002.safetensors", &archive, &Options::new());
    assert_eq!(Checkpoint::open(folder.path()).unwrap().lossy(), open(archive).lossy());
}

#[test]
fn an_hct_file_is_marked_and_an_exact_archive_is_not() {
    assert!(Checkpoint::open("tests/format-1/ramp.hct").unwrap().lossy().unwrap().contains("DCT"));
    assert_eq!(open(pack(&matrix("w"))).lossy(), None);
}
