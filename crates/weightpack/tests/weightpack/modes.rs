//! The best mode, differences from a base, and lossy archives.

use std::fs;
use std::io::Cursor;

use weightpack::{Checkpoint, Codec, Device, ErrorKind, GpuLoader, Isa, Options, Report, Tensor};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::matrices::{DTYPES, add_specials, encode, tuned, weights};
use weightpack_testkit::reference;
use weightpack_testkit::samples::{Rng, safetensors};

use crate::support::*;

/// A matrix of each type, and one of several chunks with a twin. Each is moved `by` so much.
fn matrices(prefix: &str, by: f32, has_specials: bool) -> Vec<u8> {
    let mut tensors = vec![(format!("{prefix}odd"), "U8", vec![3], vec![1, 2, 3])];
    let small = DTYPES.map(|dtype| (dtype, dtype, 230));
    for (name, dtype, rows) in small.into_iter().chain([("large", "BF16", 2300), ("twin", "BF16", 2300)]) {
        let mut bytes = encode(&tuned(&weights(rows, 300, 0.5, 1), by, 2), dtype);
        if has_specials {
            let width = bytes.len() / rows / 300;
            add_specials(&mut bytes, width, 3);
        }
        tensors.push((format!("{prefix}layer.{name}"), dtype, vec![rows as u64, 300], bytes));
    }
    let tensors = tensors.iter().map(|(name, dtype, shape, data)| (&**name, *dtype, &shape[..], &data[..]));
    safetensors(&tensors.collect::<Vec<_>>())
}

fn over(base: &[u8]) -> Options {
    Options::new().base(Checkpoint::from_source("models/base/model.safetensors", base.to_vec()).unwrap())
}

/// A source, its archive in each mode, and the options that load it.
fn archives() -> [(Vec<u8>, Vec<u8>, Options); 3] {
    let (source, base) =
        (matrices("", 1e-3, true), pack_with(&matrices("model.", 0.0, true), &Options::new().best(true)));
    [
        (source.clone(), Options::new().best(true)),
        (source, over(&base)),
        (matrices("", 0.0, false), Options::new().bits(4.5)),
    ]
    .map(|(source, options)| (pack_with(&source, &options), source, options))
    .map(|(archive, source, options)| (source, archive, options))
}

fn by_reference(archive: &[u8]) -> Vec<u8> {
    let base = oracle(&matrices("model.", 0.0, true));
    reference::archive_over(archive, standard_chunk, |name| Some(&base.get(name)?.2)).unwrap()
}

fn every_mode_loads_whole_and_in_rows(gpu: Option<&GpuLoader>) {
    let mut rng = Rng(1);
    for (source, archive, options) in archives() {
        let (decoded, checkpoint) = (by_reference(&archive), open(archive));
        assert_eq!(decoded == source, checkpoint.metadata().is_none());
        let (expected, mut parts, mut wanted) = (oracle(&decoded), Vec::new(), Vec::new());
        for tensor in checkpoint.tensors() {
            let rows = tensor.shape()[0] as usize;
            let (first, row_len) = (rng.below(rows), tensor.byte_len() / rows);
            for rows in [0..rows, first..first + rng.below(rows - first + 1)] {
                parts.push(tensor.rows(rows.start as u64..rows.end as u64).unwrap());
                wanted.push(&expected[tensor.name()].2[rows.start * row_len..rows.end * row_len]);
            }
        }
        assert!(load_with(gpu, &parts, &options).unwrap() == wanted);
    }
}

#[test]
fn every_mode_loads_on_the_cpu() {
    every_mode_loads_whole_and_in_rows(None);
}

#[test]
fn every_mode_loads_on_the_gpu() {
    on_gpu(|| every_mode_loads_whole_and_in_rows(Some(&GpuLoader::new(0).unwrap())));
}

#[test]
fn the_bytes_do_not_depend_on_the_processor_or_the_threads() {
    for (source, archive, options) in archives() {
        for (isa, threads) in Isa::available().zip([1, 3, 7]) {
            assert!(pack_with(&source, &options.clone().isa(isa).threads(threads)) == archive, "{isa}");
        }
    }
}

#[test]
fn each_tensor_gains_from_the_best_mode_and_more_from_a_base() {
    let (source, base) = (matrices("", 1e-3, false), matrices("", 0.0, false));
    let [best, difference] =
        [Options::new().best(true), over(&base)].map(|options| pack_with(&source, &options));
    let stored = |archive| -> Vec<u64> {
        open(archive).tensors()[1..]
            .iter()
            .map(|tensor| tensor.codecs().iter().map(|used| used.stored_bytes).sum())
            .collect()
    };
    let [default, best, difference] = [pack(&source), best, difference].map(stored);
    for index in 0..8 {
        // The tensor codec takes negative 32-bit integers as byte planes, which no offset helps.
        assert!(
            best[index] < default[index] || (index == 6 && best[index] == default[index]),
            "{best:?} {default:?}"
        );
        assert!(difference[index] < best[index], "{difference:?} {best:?}");
    }
    assert_eq!([default[8], best[8], difference[8]], [0; 3]);
}

#[test]
fn the_best_mode_finds_rows_of_short_mantissas() {
    let full = encode(&weights(1000, 256, 0.0, 1), "F32");
    let mut mixed = full.clone();
    mixed[300 * 1024..][..100 * 1024].as_chunks_mut::<4>().0.iter_mut().for_each(|value| value[..2].fill(0));
    let [full, mixed] = [full, mixed].map(|data| {
        let source = safetensors(&[("w", "F32", &[1000, 256], &data)]);
        let archive = pack_with(&source, &Options::new().best(true));
        assert!(by_reference(&archive) == source);
        archive.len()
    });
    assert!(full - mixed > 100 * 512 * 9 / 10, "{full} and {mixed}");
}

#[test]
fn the_best_mode_is_never_larger_and_an_unrelated_base_is_not_needed() {
    let source = model();
    let best = pack_with(&source, &Options::new().best(true));
    assert!(best.len() <= pack(&source).len() && by_reference(&best) == source);

    let (source, mut archive) = (one_tensor(100_000, 1), Cursor::new(Vec::new()));
    let report = weightpack::pack("m", &source, &mut archive, &over(&one_tensor(100_000, 2))).unwrap();
    assert!(
        *archive.get_ref() == pack(&source) && report.warnings[0].contains("no tensor gains from the base")
    );
}

fn a_missing_or_wrong_base_is_named(device: Device) {
    let (folder, base) = (tempfile::tempdir().unwrap(), matrices("", 0.0, false));
    let (path, out, source) =
        (folder.path().join("tuned.wpk"), folder.path().join("out"), matrices("", 1e-3, false));
    fs::write(&path, pack_with(&source, &over(&base))).unwrap();
    let mut slightly_off = base.clone();
    slightly_off[300_000] ^= 1;
    for (options, cause) in [
        (Options::new(), "no base was given"),
        (over(&one_tensor(9, 1)), "lacks that model's tensor \"layer.BF16\""),
        (over(&source), "tensor \"layer.BF16\" differs"),
        (over(&slightly_off), "tensor \"layer.F32\" differs"),
    ] {
        let failure = weightpack::decompress(&path, &out, &options.device(device));
        assert_eq!(failure.as_ref().unwrap_err().kind(), ErrorKind::WrongBase);
        assert_says(failure, &["tuned.wpk: ", "\"base/model.safetensors\"", cause]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
    weightpack::decompress(&path, &out, &over(&base).device(device)).unwrap();
    assert!(fs::read(out).unwrap() == source);
}

#[test]
fn a_missing_or_wrong_base_is_named_on_the_cpu() {
    a_missing_or_wrong_base_is_named(Device::Cpu);
}

#[test]
fn a_missing_or_wrong_base_is_named_on_the_gpu() {
    on_gpu(|| a_missing_or_wrong_base_is_named(Device::Cuda(0)));
}

#[test]
fn a_difference_and_its_base_load_together_on_any_number_of_threads() {
    on_gpu(|| {
        // There are enough batches for a lone thread to use two slots.
        let values = weights(1000, 4500, 0.5, 1);
        let file = |values: &[f32]| safetensors(&[("w", "BF16", &[1000, 4500], &encode(values, "BF16"))]);
        let (mut base, source) = (file(&values), file(&tuned(&values, 1e-3, 2)));
        let archive = open(pack_with(&source, &over(&base)));
        let loader = GpuLoader::new(0).unwrap();
        for (threads, base) in [(1, base.clone()), (3, pack_with(&base, &Options::new()))] {
            let loaded = load_with(Some(&loader), archive.tensors(), &over(&base).threads(threads)).unwrap();
            assert!(loaded[0] == oracle(&source)["w"].2);
        }
        base[5 << 20] ^= 1;
        assert_says(load_with(Some(&loader), archive.tensors(), &over(&base)), &["tensor \"w\" differs"]);
    });
}

#[test]
fn a_base_that_cannot_be_read_in_parts_says_why() {
    let [first, second, third] = [0.0, 1e-3, 2e-3].map(|by| {
        safetensors(&[("w", "BF16", &[230, 300], &encode(&tuned(&weights(230, 300, 0.5, 1), by, 2), "BF16"))])
    });
    let archive = open(pack_with(&third, &over(&second)));
    for (base, cause) in [
        (pack_with(&second, &over(&first)), "no base was given"),
        (
            weightpack_zstd::compress(&second, 1),
            "cannot serve as a base, since its file cannot be read in parts",
        ),
    ] {
        let words = ["base/model.safetensors: ", cause];
        assert_says(weightpack::pack("m", &third, Cursor::new(Vec::new()), &over(&base)), &words);
        assert_says(load_with(None, archive.tensors(), &over(&base)), &words);
    }
}

#[test]
fn a_transposed_base_is_passed_over_with_a_warning() {
    let values = encode(&weights(200, 200, 0.5, 1), "F32");
    let header = "{'descr': '<f4', 'fortran_order': True, 'shape': (200, 200), }\n";
    let base =
        [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), &values].concat();
    let options = Options::new().base(Checkpoint::from_source("base.npy", base).unwrap());
    let source = safetensors(&[("tensor", "F32", &[200, 200], &values)]);
    let report = weightpack::pack("m", &source, Cursor::new(Vec::new()), &options).unwrap();
    assert!(report.bytes_from_base == 0 && report.warnings[0].contains("not stored as plain rows"));
}

#[test]
fn the_base_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let (base, tuned) = ("models/base/model.safetensors", "tuned/base/model.safetensors");
    for (name, seed) in [(base, 1), (tuned, 2)] {
        fs::create_dir_all(path(name).parent().unwrap()).unwrap();
        fs::write(path(name), one_tensor(9, seed)).unwrap();
    }
    weightpack::compress(path("tuned"), path("packed"), &Options::new()).unwrap();
    let options = Options::new().base(Checkpoint::open(path("models/base")).unwrap()).force(true);
    let before = tree(folder.path());
    for result in [
        weightpack::compress(path(tuned), path(base), &options),
        weightpack::compress(path("tuned/base"), path("tuned/../models/base"), &options),
        weightpack::decompress(path("packed/base/model.safetensors.wpk"), path(base), &options),
        weightpack::decompress(path("packed"), path("models"), &options),
    ] {
        assert_says(result, &["the output is the base"]);
        assert!(tree(folder.path()) == before);
    }
    weightpack::compress(path(tuned), path("models/base/tuned.wpk"), &options).unwrap();
}

fn a_loaded_base_becomes_its_fine_tune(gpu: Option<&GpuLoader>) {
    let (base, source) = (matrices("", 0.0, true), matrices("", 1e-3, true));
    let (checkpoint, options) = (open(pack_with(&source, &over(&base))), Options::new());
    assert_eq!(
        checkpoint.tensors().iter().map(Tensor::base).take(2).collect::<Vec<_>>(),
        [None, Some("layer.BF16")]
    );
    let apply = |held: &mut Vec<Vec<u8>>| match gpu {
        None => weightpack::apply(
            checkpoint.tensors().iter().zip(held.iter_mut().map(|bytes| &mut bytes[..])),
            &options,
        ),
        Some(gpu) => {
            let buffers: Vec<_> = held.iter().map(|bytes| gpu.gpu().upload(bytes).unwrap()).collect();
            let pairs = checkpoint.tensors().iter().zip(buffers.iter().map(|buffer| buffer.slice(..)));
            let result = gpu.apply(pairs, &gpu.gpu().default_stream(), &options);
            *held = buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect();
            result
        }
    };
    let mut held = load_with(None, open(base).tensors(), &options).unwrap();
    let mut wrong = held.clone();
    wrong[9][1_300_000] ^= 1;
    let before = wrong.clone();
    assert_says(apply(&mut wrong), &["\"layer.twin\" differs"]);
    assert!(wrong == before);
    assert!(apply(&mut held).unwrap().bytes_in < source.len() as u64 / 2);
    assert!(held == load_with(None, open(source).tensors(), &options).unwrap());
}

#[test]
fn a_loaded_base_becomes_its_fine_tune_on_the_cpu() {
    a_loaded_base_becomes_its_fine_tune(None);
}

#[test]
fn a_loaded_base_becomes_its_fine_tune_on_the_gpu() {
    on_gpu(|| a_loaded_base_becomes_its_fine_tune(Some(&GpuLoader::new(0).unwrap())));
}

#[test]
fn a_lossy_archive_has_its_rate_and_its_stated_error_and_spares_sensitive_tensors() {
    let values = weights(1024, 300, 0.0, 1);
    let (exact, shape) = (encode(&values, "F32"), [1024, 300]);
    let with_last = |last: f32| [&exact[4..], &last.to_le_bytes()].concat();
    let source = safetensors(&[
        ("w", "F32", &shape, &exact),
        ("embed_tokens", "F32", &shape, &with_last(0.0)),
        ("nan", "F32", &shape, &with_last(f32::NAN)),
        ("infinite", "F32", &shape, &with_last(f32::NEG_INFINITY)),
        ("vector", "F32", &[307_200], &exact),
        ("small", "F32", &[100, 300], &exact[..120_000]),
    ]);
    for bits in [3.0, 4.5, 8.0] {
        let mut archive = Cursor::new(Vec::new());
        let loss =
            weightpack::pack("m", &source, &mut archive, &Options::new().bits(bits)).unwrap().loss.unwrap();
        let checkpoint = open(archive.into_inner());
        assert_eq!(checkpoint.metadata().unwrap()["weightpack.lossy"], loss.to_string());
        let stored = checkpoint.tensor("w").unwrap().codecs()[0].stored_bytes;
        assert!(
            (stored as f64 * 8.0 / 307_200.0 / bits - 1.0).abs() < 0.005,
            "{stored} bytes at {bits} bits"
        );

        let (mut found, mut expected) = (load_all(None, &checkpoint).unwrap(), oracle(&source));
        let (rounded, _) = (found.remove("w").unwrap().2, expected.remove("w"));
        assert!(found == expected && loss.weights == 307_200);
        let errors = rounded
            .as_chunks()
            .0
            .iter()
            .zip(&values)
            .map(|(&bytes, value)| f32::from_le_bytes(bytes) - value);
        let norm = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let error = norm(&errors.collect::<Vec<_>>()) / norm(&values);
        // An ideal coder with a uniform step reaches 1.19 / 2^bits on normal values.
        assert!((error / loss.relative_error - 1.0).abs() < 1e-3 && error < 1.4 / bits.exp2(), "{error}");
    }
}

/// Packs a matrix of ordinary weights, each changed by a function of its position and value. Returns the report and
/// the bits that a weight takes.
fn round(dtype: &str, bits: f64, change: impl Fn(usize, f32) -> f32) -> (Report, f64) {
    let values = weights(1024, 300, 0.0, 1).into_iter().enumerate().map(|(at, value)| change(at, value));
    let source = safetensors(&[("w", dtype, &[1024, 300], &encode(&values.collect::<Vec<_>>(), dtype))]);
    let report = weightpack::pack("m", &source, Cursor::new(Vec::new()), &Options::new().bits(bits)).unwrap();
    let rate = report.stored_bytes as f64 * 8.0 / 307_200.0;
    (report, rate)
}

#[test]
fn awkward_values_keep_to_the_rate_or_say_that_they_do_not() {
    let changes: [fn(usize, f32) -> f32; 3] = [
        |_, value| value.clamp(-0.03, 0.03),
        |_, value| value + 1.0,
        |_, value| (value * 200.0).round() / 50.0,
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let mut last_error = f64::MAX;
        for bits in [3.0, 4.5, 8.0] {
            let (report, rate) = round("BF16", bits, change);
            let error = report.loss.map_or(0.0, |loss| loss.relative_error);
            assert!(
                rate < bits * 1.01 && error <= last_error * 1.01,
                "{number}: {error} with {rate} of {bits} bits"
            );
            last_error = error;
        }
    }
    let (report, rate) = round("F32", 4.0, |at, value| if at == 5 { 1e30 } else { value });
    assert!(rate > 5.0 && report.warnings[0].contains("\"w\": it has values too extreme"), "{report:?}");
}

#[test]
fn the_stated_error_does_not_depend_on_the_scale() {
    let [tiny, usual, huge] = [-73.0f32, 0.0, 73.0]
        .map(|log| round("F32", 4.0, |_, value| value * log.exp2()).0.loss.unwrap().relative_error);
    assert!([tiny, huge].iter().all(|error| (error / usual - 1.0).abs() < 0.01), "{tiny} {usual} {huge}");
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    let source = one_tensor(9, 1);
    let pack = |options: Options| weightpack::pack("m", &source, Cursor::new(Vec::new()), &options);
    for bits in [2.9, 8.1, f64::NAN] {
        assert_says(pack(Options::new().bits(bits)), &["from 3 to 8"]);
    }
    assert_says(pack(over(&source).bits(4.0)), &["cannot have a base"]);
    assert_says(pack(Options::new().best(true).codec(Codec::Lz4)), &["only with the codec auto"]);
    let again = weightpack::pack(
        "m",
        pack_with(&source, &Options::new()),
        Cursor::new(Vec::new()),
        &Options::new().best(true),
    );
    assert!(again.unwrap().warnings[0].contains("it is a weightpack archive"));
    assert!(pack(Options::new().bits(4.0)).unwrap().warnings[0].contains("the archive is exact"));
}
