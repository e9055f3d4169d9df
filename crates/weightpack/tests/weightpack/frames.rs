//! Files of the standard Zstandard and LZ4 formats.

use std::fs;
use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use weightpack::{Checkpoint, Device, GpuLoader, Options, Result};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{NOISE, safetensors, safetensors_header};
use weightpack_zstd::{CompressOptions, Compressor};

use crate::support::*;

const SKIPPABLE: &[u8] = b"\x53\x2a\x4d\x18\x02\0\0\0hi";

fn text(lines: usize) -> Vec<u8> {
    (0..lines).flat_map(|line| format!("line {} of some text\n", line * 7 % 1000).into_bytes()).collect()
}

/// A frame whose blocks have `step` bytes each.
fn lz4(info: FrameInfo, content: &[u8], step: usize) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info.block_size(BlockSize::Max64KB), Vec::new());
    content.chunks(step).for_each(|piece| encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap());
    encoder.finish().unwrap()
}

fn restore(file: &[u8]) -> Result<Vec<u8>> {
    restore_on(Device::Cpu, file)
}

fn restore_on(device: Device, file: &[u8]) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let (source, output) = (folder.path().join("in"), folder.path().join("out"));
    fs::write(&source, file).unwrap();
    let report = weightpack::decompress(source, &output, &Options::new().device(device));
    assert_eq!(output.exists(), report.is_ok());
    assert!(report.iter().all(|report| report.bytes_decoded_on_cpu == 0));
    report.map(|_| fs::read(output).unwrap())
}

#[test]
fn joined_frames_of_every_kind_decode() {
    let content = text(20_000);
    let full = FrameInfo::new().block_mode(BlockMode::Linked).block_checksums(true).content_checksum(true);
    let block = lz4_flex::block::compress(&content);
    let legacy = [&b"\x02\x21\x4c\x18"[..], &(block.len() as u32).to_le_bytes(), &block].concat();
    let mut with_empty_block = lz4(FrameInfo::new(), &content, 50_000);
    with_empty_block.splice(7..7, [0, 0, 0, 0x80]);
    let linked = lz4(full.content_size(Some(content.len() as u64)), &content, 9000);
    assert!(
        restore(&[SKIPPABLE, &linked, &legacy, &legacy, &with_empty_block, SKIPPABLE].concat()).unwrap()
            == content.repeat(4)
    );
    assert_says(restore(&[&legacy, SKIPPABLE, &legacy[4..]].concat()), &["followed by something else"]);
    let zstd = weightpack_zstd::compress(&content, 3);
    assert!(restore(&[SKIPPABLE, &zstd, SKIPPABLE, &zstd].concat()).unwrap() == content.repeat(2));
}

#[test]
fn no_cut_passes_and_no_flip_gives_other_bytes() {
    let content = text(30);
    let zstd = Compressor::with_options(CompressOptions::new(3).checksum(true)).unwrap().compress(&content);
    let checked = lz4(FrameInfo::new().content_checksum(true), &content, 200);
    for frame in [&zstd, &checked, &lz4(FrameInfo::new(), &content, 200)] {
        assert!((0..frame.len()).all(|len| restore(&frame[..len]).is_err()));
    }
    for frame in [zstd, checked] {
        for at in 0..frame.len() {
            let mut damaged = frame.clone();
            damaged[at] ^= 1 << (at % 8);
            assert!(restore(&damaged).ok().is_none_or(|restored| restored == content), "byte {at}");
        }
    }
}

/// The file as `zstd` and `lz4` would leave it.
fn compressed(source: &[u8]) -> [Vec<u8>; 2] {
    let zstd = Compressor::with_options(CompressOptions::new(3).checksum(true)).unwrap().compress(source);
    [zstd, lz4(FrameInfo::new().block_mode(BlockMode::Linked).content_checksum(true), source, 1 << 16)]
}

fn compressed_checkpoints_load(gpu: Option<&GpuLoader>) {
    let (folder, source) = (tempfile::tempdir().unwrap(), model());
    let expected = oracle(&source);
    for (file, name) in
        compressed(&source).into_iter().zip(["model.safetensors.zst", "model.safetensors.lz4"])
    {
        let path = folder.path().join(name);
        fs::write(&path, file).unwrap();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let large = checkpoint.tensor("large").unwrap();
        let parts = [300..700, 1..400, 9..9].map(|rows| large.rows(rows).unwrap());
        let loaded = load_bytes(gpu, &[&parts, checkpoint.tensors()].concat()).unwrap();
        assert!(
            loaded[..3] == [600_000..1_400_000, 2000..800_000, 0..0].map(|range| &expected["large"].2[range])
        );
        assert!(checkpoint.tensors().iter().map(|tensor| &expected[tensor.name()].2).eq(&loaded[3..]));
        assert_eq!(checkpoint.tensors().len(), expected.len());
        fs::remove_file(path).unwrap();
    }
}

fn a_loop_over_the_tensors_decodes_the_file_twice(gpu: Option<&GpuLoader>) {
    let values: Vec<_> = (0..20).map(|seed| (seed.to_string(), NOISE.values(3000, seed))).collect();
    let tensors: Vec<_> = values.iter().map(|(name, data)| (&**name, "U8", &[3000][..], &data[..])).collect();
    for file in compressed(&safetensors(&tensors)) {
        let source = Watched::new(file, 0);
        let checkpoint = Checkpoint::from_source("m.zst", source.clone()).unwrap();
        source.take_reads();
        for (name, data) in values.iter().rev() {
            let tensor = [checkpoint.tensor(name).unwrap().clone()];
            assert!(load_bytes(gpu, &tensor).unwrap()[0] == *data);
            weightpack::check_stored(&tensor, &Options::new()).unwrap();
        }
        assert_eq!(source.take_reads().iter().sum::<usize>(), 2 * source.bytes.len());
    }
}

fn damaged_checkpoints_are_refused(gpu: Option<&GpuLoader>) {
    let source =
        safetensors(&[("a", "U8", &[3], b"abc"), ("b", "U8", &[300_000], &NOISE.values(300_000, 1))]);
    let load_first = |file: Vec<u8>| load_bytes(gpu, &Checkpoint::from_source("m.zst", file)?.tensors()[..1]);
    for mut file in compressed(&source) {
        assert_says(load_first(file[..file.len() - 1].to_vec()), &["m.zst", "cut short"]);
        file[250_000] ^= 1;
        let damaged = Checkpoint::from_source("m.zst", file).unwrap();
        // The second load would leave a decoded copy, and the third would use it.
        for _ in 0..3 {
            assert_says(load_bytes(gpu, &damaged.tensors()[..1]), &["m.zst", "checksum"]);
        }
    }
    let huge = safetensors_header(&[("w", "U8", &[1 << 40], 1 << 40)]);
    for (content, cause) in [
        (&source[..source.len() - 7], "7 bytes are missing"),
        (&[&source[..], b"x"].concat(), "after the last tensor"),
        (&source[..20], "cut short"),
        (&huge, "too short for the tensors"),
        (&text(99), "it is text"),
    ] {
        compressed(content).into_iter().for_each(|file| assert_says(load_first(file), &["m.zst", cause]));
    }
}

/// A blob whose frame declares no size, so that only decoding tells it.
fn blob_of(values: &[u8], rows: u32, columns: u32) -> Vec<u8> {
    let block = ((values.len() as u32) << 3 | 1).to_le_bytes();
    let frame = [b"\x28\xb5\x2f\xfd\0\0", &block[..3], values].concat();
    let words = [rows, columns, rows * columns, frame.len() as u32].map(u32::to_le_bytes);
    [b"DTSZ", words.as_flattened(), &[0], &frame].concat()
}

fn blobs_become_one_tensor(gpu: Option<&GpuLoader>) {
    let (values, device) = (NOISE.values(600, 1), gpu.map_or(Device::Cpu, |_| Device::Cuda(0)));
    let expected = Tensors::from([("tensor".into(), ("I8".into(), vec![20, 30], values.clone()))]);
    for blob in [weightpack::cuda::blob::encode(&values, 20, 30, 3).unwrap(), blob_of(&values, 20, 30)] {
        assert_eq!(oracle(&restore_on(device, &blob).unwrap()), expected);
        assert_eq!(load_all(gpu, &open(blob.clone())).unwrap(), expected);
        assert_says(restore_on(device, &blob[..blob.len() - 1]), &["/in: ", "blob's payload size"]);
    }
    assert_says(restore_on(device, &blob_of(&values, 21, 30)), &["/in: ", "decoded size is 630", "is 600"]);
    assert_says(
        restore_on(device, &blob_of(&values, 19, 30)),
        &["/in: ", "decoded size is 570", "holds more"],
    );
}

#[test]
fn frames_load_on_the_cpu() {
    compressed_checkpoints_load(None);
    a_loop_over_the_tensors_decodes_the_file_twice(None);
    damaged_checkpoints_are_refused(None);
    blobs_become_one_tensor(None);
}

#[test]
fn frames_load_on_the_gpu() {
    on_gpu(|| {
        let loader = GpuLoader::new(0).unwrap();
        compressed_checkpoints_load(Some(&loader));
        a_loop_over_the_tensors_decodes_the_file_twice(Some(&loader));
        damaged_checkpoints_are_refused(Some(&loader));
        blobs_become_one_tensor(Some(&loader));
    });
}

#[test]
fn a_file_of_many_parts_decodes_on_the_gpu() {
    on_gpu(|| {
        // A skippable frame puts the end of the first part inside the second frame, at no cost in decoding.
        let (content, gap) = (NOISE.values(400_000, 1), (24 << 20) - 600_000u32);
        let skipped = [&SKIPPABLE[..4], &gap.to_le_bytes(), &vec![0; gap as usize]].concat();
        for frame in compressed(&content) {
            assert!(
                restore_on(Device::Cuda(0), &[&frame[..], &skipped, &frame].concat()).unwrap()
                    == content.repeat(2)
            );
        }
    });
}
