//! Every flipped bit and every cut of small archives.

use std::fs;

use weightpack::{Checkpoint, Device, ErrorKind, GpuLoader, Options};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{BF16, NOISE, Rng, safetensors};

use crate::support::*;

fn small_model() -> Vec<u8> {
    let (coded, stored) = (BF16.values(1030, 1), NOISE.values(40, 2));
    safetensors(&[
        ("coded", "BF16", &[1030], &coded),
        ("zeros", "F32", &[9000], &[0; 36_000]),
        ("stored", "U8", &[40], &stored),
    ])
}

fn damaged(archive: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flip = |bit: usize| {
        [&archive[..bit / 8], &[archive[bit / 8] ^ 1 << (bit % 8)], &archive[bit / 8 + 1..]].concat()
    };
    let cuts = (0..archive.len()).map(|len| archive[..len].to_vec());
    (0..8 * archive.len()).map(flip).chain(cuts).chain([[archive, &[0]].concat()])
}

fn no_load_succeeds(gpu: Option<&GpuLoader>, codecs: &[weightpack::Codec]) {
    let source = small_model();
    for &codec in codecs {
        let (archive, mut named) = (pack_with(&source, &Options::new().codec(codec)), Vec::new());
        for (case, bytes) in damaged(&archive).enumerate() {
            let loaded =
                Checkpoint::from_source("bad.wpk", bytes).and_then(|checkpoint| load_all(gpu, &checkpoint));
            let error = loaded.err().unwrap_or_else(|| panic!("case {case} of {codec:?} loads"));
            assert!(error.to_string().starts_with("bad.wpk: "), "{error}");
            assert!(
                matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Truncated | ErrorKind::WrongFormat),
                "{error}"
            );
            named.extend(error.tensor().map(str::to_owned));
        }
        named.dedup();
        assert_eq!(named, ["coded", "zeros", "stored"]);
        assert!(load_all(gpu, &open(archive)).unwrap() == oracle(&source));
    }
}

#[test]
fn no_damaged_archive_loads_on_the_cpu() {
    no_load_succeeds(None, &CODECS);
}

#[test]
fn no_damaged_archive_loads_on_the_gpu() {
    on_gpu(|| no_load_succeeds(Some(&GpuLoader::new(0).unwrap()), &CODECS[..1]));
}

/// The GPU takes these chunks' checksums itself. Their lengths end at every place in the hash's blocks of 1 KiB.
#[test]
fn the_gpu_finds_a_flip_anywhere_in_a_long_chunk() {
    on_gpu(|| {
        let (gpu, mut rng) = (GpuLoader::new(0).unwrap(), Rng(1));
        let long = [("U8", NOISE.values(140_000, 1)), ("BF16", BF16.values(20_000, 1))];
        for (dtype, bytes) in (0..33).map(|step| ("U8", NOISE.values(16_384 + 32 * step, 1))).chain(long) {
            let count = bytes.len() as u64 / if dtype == "U8" { 1 } else { 2 };
            let source = safetensors(&[("w", dtype, &[count], &bytes)]);
            let archive = pack(&source);
            assert!(load_all(Some(&gpu), &open(archive.clone())).unwrap() == oracle(&source));
            let stored = open(archive.clone()).tensors()[0].codecs()[0].stored_bytes as usize;
            let end = u64::from_le_bytes(*archive[16..].first_chunk().unwrap()) as usize;
            for at in [
                end - stored,
                end - stored + 1,
                end - 1 - rng.below(stored),
                end - 1 - rng.below(1024),
                end - 1,
            ] {
                let mut damaged = archive.clone();
                damaged[at] ^= 1 << rng.below(8);
                assert_says(
                    load_all(Some(&gpu), &open(damaged)),
                    &["model.wpk: tensor \"w\"", "fails its checksum"],
                );
            }
        }
    });
}

#[test]
fn no_damaged_archive_leaves_output() {
    let folder = tempfile::tempdir().unwrap();
    let (path, archive) = (folder.path().join("bad.wpk"), pack(&small_model()));
    for bytes in damaged(&archive) {
        fs::write(&path, bytes).unwrap();
        assert_says(
            weightpack::decompress(&path, folder.path().join("out"), &Options::new()),
            &["bad.wpk: "],
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
    fs::write(&path, &archive[..archive.len() - 77]).unwrap();
    assert_says(weightpack::verify(&path, &Options::new()), &["77 bytes are missing"]);
}

#[test]
fn the_gpu_decompresses_and_verifies() {
    on_gpu(|| {
        let (folder, source) = (tempfile::tempdir().unwrap(), model());
        let (path, out, mut archive) = (folder.path().join("m.wpk"), folder.path().join("m"), pack(&source));
        let options = Options::new().device(Device::Cuda(0));
        fs::write(&path, &archive).unwrap();
        let report = weightpack::decompress(&path, &out, &options).unwrap();
        assert!(fs::read(out).unwrap() == source && report.bytes_decoded_on_cpu == 0);
        let at = archive.len() - 100_000;
        archive[at] ^= 1;
        fs::write(&path, archive).unwrap();
        assert_says(weightpack::verify(&path, &options), &["m.wpk", "tensor \"", "checksum"]);
    });
}
