//! Loading all, some and parts of tensors, to the host and to the GPU.

use std::thread;

use weightpack::{Checkpoint, Codec, ErrorKind, GpuLoader, Options, Progress};
use weightpack_testkit::gpu::{ask_mock, on_gpu, on_mock};
use weightpack_testkit::samples::{BF16, NOISE, Rng, safetensors};

use crate::support::*;

fn forms(source: &[u8]) -> Vec<Vec<u8>> {
    CODECS
        .map(|codec| pack_with(source, &Options::new().codec(codec)))
        .into_iter()
        .chain([source.to_vec()])
        .collect()
}

fn any_rows_load(gpu: Option<&GpuLoader>) {
    let (source, mut rng) = (model(), Rng(1));
    let expected = oracle(&source);
    for checkpoint in forms(&source).into_iter().map(open) {
        assert!(load_all(gpu, &checkpoint).unwrap() == expected);
        let (mut parts, mut wanted) = (Vec::new(), Vec::new());
        for tensor in
            checkpoint.tensors().iter().rev().filter(|tensor| tensor.shape().len() == 2).flat_map(|t| [t, t])
        {
            let rows = tensor.shape()[0] as usize;
            let (first, row_len) = (rng.below(rows), tensor.byte_len() / rows);
            let end = first + rng.below(rows - first + 1);
            parts.push(tensor.rows(first as u64..end as u64).unwrap());
            wanted.push(&expected[tensor.name()].2[first * row_len..end * row_len]);
        }
        assert!(load_bytes(gpu, &parts).unwrap() == wanted);
    }
}

#[test]
fn any_rows_load_on_the_cpu() {
    any_rows_load(None);
}

#[test]
fn any_rows_load_on_the_gpu() {
    on_gpu(|| any_rows_load(Some(&GpuLoader::new(0).unwrap())));
}

#[test]
fn a_few_rows_cost_one_chunk() {
    let source = Watched::new(pack(&model()), 0);
    let checkpoint = Checkpoint::from_source("m", source.clone()).unwrap();
    source.take_reads();
    let (_, stats) =
        weightpack::load([&checkpoint.tensor("twin").unwrap().rows(300..310).unwrap()], &Options::new())
            .unwrap();
    assert_eq!(
        (stats.tensors, stats.bytes_out, source.take_reads()),
        (1, 20_000, vec![stats.bytes_in as usize])
    );
    assert!(stats.bytes_in < 200_000);
}

#[test]
fn mistaken_requests_are_named() {
    let checkpoint = open(pack(&safetensors(&[("s", "U8", &[], &[1]), ("f4", "F4", &[4, 3], &[0; 6])])));
    let [scalar, nibbles] = ["s", "f4"].map(|name| checkpoint.tensor(name).unwrap());
    assert_says(checkpoint.tensor("\x1b[2J"), &["model.wpk", "\\u{1b}[2J", "no such tensor"]);
    assert_says(scalar.rows(0..1), &["a scalar has no rows"]);
    assert_says(nibbles.rows(2..5), &["\"f4\"", "not within its 4"]);
    assert_says(nibbles.rows(1..2), &["row 1 starts inside a byte"]);
    assert_eq!(nibbles.rows(2..4).unwrap().byte_len(), 3);
    assert_says(
        weightpack::load_into([(nibbles, &mut [0; 5][..])], &Options::new()),
        &["6 bytes", "target 5"],
    );
}

#[test]
fn a_load_reports_progress_and_can_be_cancelled() {
    let (checkpoint, progress) = (open(pack(&model())), Progress::default());
    let options = Options::new().progress(&progress);
    let stats = weightpack::load(checkpoint.tensors(), &options).unwrap().1;
    assert_eq!((progress.done(), progress.total()), (stats.bytes_out, stats.bytes_out));
    progress.cancel();
    assert_eq!(weightpack::load(checkpoint.tensors(), &options).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn the_callers_memory_is_filled_after_the_callers_stream() {
    on_gpu(|| {
        let (loader, source) = (GpuLoader::new(0).unwrap(), model());
        let zstd = pack_with(&source, &Options::new().codec(Codec::Zstd));
        for file in [pack(&source), zstd, weightpack_zstd::compress(&source, 1)] {
            let (checkpoint, oracle) = (open(file), oracle(&source));
            let (memory, stream) =
                (loader.gpu().allocate(source.len() + 1000).unwrap(), loader.gpu().new_stream().unwrap());
            let (mut expected, mut pairs, mut at) = (vec![0xa5; memory.len()], Vec::new(), 1);
            for tensor in checkpoint.tensors() {
                expected[at..][..tensor.byte_len()].copy_from_slice(&oracle[tensor.name()].2);
                pairs.push((tensor, memory.slice(at..at + tensor.byte_len())));
                at += tensor.byte_len() + 3;
            }
            for byte in [1, 2, 3, 0xa5] {
                stream.fill(memory.slice(..), byte).unwrap();
            }
            loader.load_into(pairs, &stream, &Options::new()).unwrap();
            stream.synchronize().unwrap();
            assert!(memory.to_vec().unwrap() == expected);
        }
    });
}

#[test]
fn tensors_outlive_their_loader_and_its_other_loads() {
    on_gpu(|| {
        let sources = [1, 2, 3].map(|seed| one_tensor(1_600_000, seed));
        let loader = thread::spawn(|| GpuLoader::new(0).unwrap()).join().unwrap();
        let load = |source: &Vec<u8>| loader.load(open(pack(source)).tensors(), &Options::new()).unwrap().0;
        let kept = thread::scope(|scope| {
            sources.each_ref().map(|source| scope.spawn(|| load(source))).map(|t| t.join().unwrap())
        });
        drop(loader);
        load_all(Some(&GpuLoader::new(0).unwrap()), &open(pack(&one_tensor(100_000, 4)))).unwrap();
        for (buffers, source) in kept.iter().zip(&sources) {
            assert!(buffers[0].to_vec().unwrap() == oracle(source)["w"].2);
        }
        thread::spawn(|| drop(kept)).join().unwrap();
    });
}

#[test]
fn a_load_needs_little_memory_and_recovers_from_too_little() {
    on_mock(&[("MOCK_CUDA_MEMORY", "22000000")], || {
        let (source, loader) = (one_tensor(4_000_000, 1), GpuLoader::new(1).unwrap());
        let checkpoint = open(pack(&source));
        for in_the_way in [15_000_000, 13_000_000] {
            let _other = loader.gpu().allocate(in_the_way).unwrap();
            assert_says(load_all(Some(&loader), &checkpoint), &["model.wpk", "out of GPU memory"]);
        }
        assert!(load_all(Some(&loader), &checkpoint).unwrap() == oracle(&source));
        assert_eq!((ask_mock("retained_contexts"), ask_mock("context_depth")), (0b10, 0));
    });
}

/// Batches then take several pieces each, and both of a thread's pieces and slots are used again.
#[test]
fn a_long_load_to_the_gpu_goes_in_pieces_and_survives_damage() {
    on_gpu(|| {
        let values = [BF16.values(3_000_001, 1), NOISE.values(2_000_003, 2), BF16.values(2_500_000, 3)];
        let source = safetensors(&[
            ("a", "BF16", &[3_000_001], &values[0]),
            ("b", "U8", &[2_000_003], &values[1]),
            ("c", "BF16", &[2_500_000], &values[2]),
        ]);
        let (loader, archive, options) =
            (GpuLoader::new(0).unwrap(), pack(&source), Options::new().threads(1));
        for (eighths, name) in [(2, "\"a\""), (4, "\"b\""), (7, "\"c\"")] {
            let mut damaged = archive.clone();
            damaged[archive.len() / 8 * eighths] ^= 1;
            let loaded = load_with(Some(&loader), open(damaged).tensors(), &options);
            assert_says(loaded, &[name, "fails its checksum"]);
        }
        for file in [archive, source] {
            let file = Watched::new(file, 0);
            let checkpoint = Checkpoint::from_source("m", file.clone()).unwrap();
            assert!(load_with(Some(&loader), checkpoint.tensors(), &options).unwrap() == values);
            let longest = file.take_reads().into_iter().max().unwrap();
            assert!((800_000..1 << 20).contains(&longest), "a read of {longest} bytes is no piece");
        }
    });
}
