//! GGUF, ONNX and `.npy` files, made by hand. The Python tests have those that the formats' libraries write.

use std::io::Cursor;

use weightpack::{Checkpoint, ErrorKind, GpuLoader, Options};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{BF16, NOISE, Rng};

use crate::support::*;

/// Each tensor is a name, a type, extents from the fastest on, and bytes.
fn gguf(tensors: &[(&str, u32, &[u64], &[u8])]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut file =
        [&b"GGUF\x03\0\0\0"[..], &(tensors.len() as u64).to_le_bytes(), &2u64.to_le_bytes()].concat();
    file.extend([&text("name")[..], &8u32.to_le_bytes(), &text("tiny")].concat());
    file.extend([&text("words")[..], b"\x09\0\0\0\x08\0\0\0", &1u64.to_le_bytes(), &text("a")].concat());
    let mut data = Vec::new();
    for &(name, kind, extents, bytes) in tensors {
        data.resize(data.len().next_multiple_of(32), 0);
        file.extend([&text(name)[..], &(extents.len() as u32).to_le_bytes()].concat());
        file.extend(extents.iter().flat_map(|extent| extent.to_le_bytes()));
        file.extend([&kind.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
        data.extend(bytes);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

fn small_gguf() -> Vec<u8> {
    gguf(&[
        ("q", 2, &[32, 2], &[7; 36]),
        ("later", 99, &[5], &[1; 9]),
        ("w", 30, &[3, 2], &BF16.values(6, 1)),
    ])
}

/// A field of protocol buffers that holds bytes.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8 | 128, (bytes.len() >> 7) as u8], bytes].concat()
}

fn onnx(graph: &[u8]) -> Vec<u8> {
    [&[8, 9][..], &field(7, graph), &field(8, &[16, 17])].concat()
}

fn small_onnx() -> Vec<u8> {
    let raw = [&[8, 2, 8, 3, 16, 16][..], &field(8, b"w"), &field(9, &BF16.values(6, 1))].concat();
    let varints = [&field(1, &[2])[..], &[16, 5], &field(5, &[1, 0xac, 2])].concat();
    let node = [field(2, b"c"), field(4, b"Constant"), field(5, &field(5, &varints))].concat();
    onnx(&[field(1, &node), field(5, &raw)].concat())
}

/// A matrix of bytes, stored by column.
fn npy(rows: usize, values: &[u8]) -> Vec<u8> {
    let text =
        format!("{{'descr': '|u1', 'fortran_order': True, 'shape': ({rows}, {}), }}\n", values.len() / rows);
    [b"\x93NUMPY\x01\0", &(text.len() as u16).to_le_bytes()[..], text.as_bytes(), values].concat()
}

fn forms(file: Vec<u8>) -> [Checkpoint; 2] {
    [pack(&file), file].map(open)
}

#[test]
fn tensors_are_listed_and_the_plain_ones_load() {
    let w = ("BF16".to_owned(), vec![2, 3], BF16.values(6, 1));
    for checkpoint in forms(small_gguf()) {
        let [q, later, plain] = checkpoint.tensors() else { panic!("{checkpoint:?}") };
        assert_eq!((q.blocks(), q.shape()), (Some(("Q4_0", &[2, 32][..])), &[2, 18][..]));
        assert_eq!(load_bytes(None, &[q.rows(1..2).unwrap()]).unwrap(), [[7; 18]]);
        assert_eq!((later.unloadable(), plain.unloadable()), (Some(("type 99", &[5][..])), None));
        assert_says(
            load_all(None, &checkpoint),
            &["model.wpk", "\"later\"", "type 99 [5]", "cannot be loaded"],
        );
        assert_eq!(
            (plain.shape(), &load_bytes(None, &checkpoint.tensors()[2..]).unwrap()[0]),
            (&w.1[..], &w.2)
        );
        assert_eq!(checkpoint.metadata(), Some(&[("name".into(), "tiny".into())].into()));
    }
    let c = ("I16".to_owned(), vec![2], vec![1, 0, 44, 1]);
    for checkpoint in forms(small_onnx()) {
        assert_eq!(
            load_all(None, &checkpoint).unwrap(),
            [("w".into(), w.clone()), ("c".into(), c.clone())].into()
        );
    }
}

#[test]
fn a_strided_tensor_reaches_the_gpu_and_owns_up_to_the_cpu() {
    on_gpu(|| {
        let (loader, values) = (GpuLoader::new(0).unwrap(), NOISE.values(70 * 90, 1));
        let expected: Vec<_> = (5 * 90..60 * 90).map(|index| values[index % 90 * 70 + index / 90]).collect();
        for checkpoint in forms(npy(70, &values)) {
            let rows = checkpoint.tensor("tensor").unwrap().rows(5..60).unwrap();
            let (target, stream) =
                (loader.gpu().allocate(expected.len()).unwrap(), loader.gpu().new_stream().unwrap());
            stream.fill(target.slice(..), 1).unwrap();
            let stats = loader.load_into([(&rows, target.slice(..))], &stream, &Options::new()).unwrap();
            stream.synchronize().unwrap();
            assert!(
                target.to_vec().unwrap() == expected && stats.bytes_decoded_on_cpu == expected.len() as u64
            );
        }
    });
}

#[test]
fn opening_reads_no_weights_and_damage_names_its_tensor() {
    let values = BF16.values(200_000, 1);
    let file = gguf(&[("first", 30, &[200_000], &values), ("second", 30, &[100_000], &values[200_000..])]);
    let source = Watched::new(file.clone(), 0);
    Checkpoint::from_source("m", source.clone()).unwrap();
    assert!(source.take_reads().iter().sum::<usize>() < 2000);
    let mut archive = pack(&file);
    let at = archive.len() - 50_000;
    archive[at] ^= 1;
    assert_says(load_all(None, &open(archive)), &["tensor \"second\"", "checksum"]);
}

#[test]
fn nesting_and_counts_have_limits() {
    let nested = (0..40).fold(Vec::new(), |graph, _| field(1, &field(5, &field(6, &graph))));
    let mut counted = small_gguf();
    counted[12] = 1;
    let arrays = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &1u64.to_le_bytes(), &[0; 8], &[9, 0, 0, 0]].concat();
    let arrays = [arrays, b"\x09\0\0\0\x01\0\0\0\0\0\0\0".repeat(20)].concat();
    for file in [onnx(&nested), counted, arrays] {
        assert_eq!(Checkpoint::from_source("m", file).unwrap_err().kind(), ErrorKind::OverLimit);
    }
}

#[test]
fn every_cut_is_refused_and_any_damage_is_archived() {
    let (mut rng, options) = (Rng(1), Options::new());
    let warnings =
        |file: &[u8]| weightpack::pack("m", file, Cursor::new(Vec::new()), &options).unwrap().warnings.len();
    for file in [small_gguf(), small_onnx(), npy(2, b"abcdef")] {
        assert_eq!(warnings(&file), 0);
        assert!((0..file.len()).all(|len| warnings(&file[..len]) == 1));
        for at in (0..file.len()).flat_map(|at| [at; 4]) {
            let mut damaged = file.clone();
            damaged[at] ^= 1 + rng.below(255) as u8;
            // What does not open is archived as plain bytes, and what does loads alike from its archive.
            let loaded = |file| {
                Some(
                    Checkpoint::from_source("m", file)
                        .ok()?
                        .tensors()
                        .chunks(1)
                        .map(|one| load_bytes(None, one).ok())
                        .collect::<Vec<_>>(),
                )
            };
            let plain = loaded(damaged.clone());
            assert_eq!(
                (warnings(&damaged), loaded(pack(&damaged))),
                (plain.is_none().into(), plain),
                "byte {at}"
            );
        }
    }
}
