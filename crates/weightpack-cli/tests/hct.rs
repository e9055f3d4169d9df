//! HCT files through the command line, and through the loaders.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use weightpack::{Checkpoint, Dtype, ErrorKind, GpuLoader, Options, hct};
use weightpack_testkit::gpu::{ask_mock, is_real, on_gpu, on_mock, use_mock};
use weightpack_testkit::shared;

/// The exit status and all that was printed, or `None` if a GPU is asked for and there is none to test on.
fn run_with(folder: &Path, line: &str, settings: &[(&str, &str)]) -> Option<(i32, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weightpack"));
    let needs_mock = !settings.is_empty() || line.contains("cuda") && !is_real();
    if needs_mock && !use_mock(&mut command, settings) {
        return None;
    }
    let output = command.args(line.split(' ')).current_dir(folder).output().unwrap();
    Some((output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap()))
}

#[track_caller]
fn succeeds(folder: &Path, line: &str) -> Option<String> {
    let (status, text) = run_with(folder, line, &[])?;
    assert_eq!(status, 0, "{line}: {text}");
    Some(text)
}

#[track_caller]
fn fails(folder: &Path, line: &str, words: &[&str]) {
    let before = fs::read_dir(folder).unwrap().count();
    let Some((status, text)) = run_with(folder, line, &[]) else { return };
    assert!(status == 1 && words.iter().all(|word| text.contains(word)), "{line}: {status}: {text}");
    assert_eq!(fs::read_dir(folder).unwrap().count(), before, "{line} left a file");
}

fn bytes_of(file: &Path, name: &str) -> Vec<u8> {
    let checkpoint = Checkpoint::open(file).unwrap();
    weightpack::load([checkpoint.tensor(name).unwrap()], &Options::new()).unwrap().0[0].to_vec()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

fn relative_error(got: &[u8], expected: &[u8]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let change: f32 = floats(got).iter().zip(floats(expected)).map(|(a, b)| (a - b).powi(2)).sum();
    f64::from(change / floats(expected).iter().map(|b| b * b).sum::<f32>()).sqrt()
}

/// A folder with `m.safetensors`, whose tensors are smooth, too large for f16, 1-D, integer and empty.
fn model() -> TempDir {
    let wave = |len: usize| {
        (0..len).flat_map(|i| ((i % 70) as f32 * 0.1 + (i / 70) as f32 * 0.2).sin().to_le_bytes())
    };
    let tensors = [
        ("wave", "F32", vec![2, 24, 70], wave(3360).collect()),
        ("huge", "F32", vec![64, 64], 2000f32.to_le_bytes().repeat(4096)),
        ("bias", "F32", vec![9], wave(9).collect()),
        ("ones", "BF16", vec![8, 8], [0x80, 0x3f].repeat(64)),
        ("mask", "U8", vec![3, 3], vec![1; 9]),
        ("none", "F32", vec![0, 4], vec![]),
    ];
    let (mut header, mut data) = (json!({ "__metadata__": { "format": "pt" } }), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        header[name] =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()] });
        data.extend(bytes);
    }
    let (folder, header) = (tempfile::tempdir().unwrap(), header.to_string());
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.path().join("m.safetensors"), file).unwrap();
    folder
}

#[test]
fn a_model_goes_there_and_back_with_the_error_that_is_printed() {
    for device in ["cpu", "cuda"] {
        let folder = model();
        let (folder, flags) = (folder.path(), format!("--device {device}"));
        let line = format!("compress m.safetensors --codec hct --retention 0.1 {flags}");
        let Some(text) = succeeds(folder, &line) else { continue };
        assert!(
            text.contains("relative RMS error") && text.contains("\"huge\": a DCT coefficient"),
            "{text}"
        );
        let text = succeeds(folder, &format!("{line} --force --json")).unwrap();
        let printed: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
        assert_eq!(printed["bytes_encoded_on_gpu"], if device == "cpu" { 0 } else { 4 * 3360 + 128 });

        succeeds(folder, &format!("verify m.safetensors.hct {flags}"));
        fails(folder, "decompress m.safetensors.hct", &["m.safetensors: it exists"]);
        succeeds(folder, &format!("decompress m.safetensors.hct -o out {flags}"));
        let (source, output) = (folder.join("m.safetensors"), folder.join("out"));
        let error = relative_error(&bytes_of(&output, "wave"), &bytes_of(&source, "wave"));
        assert!(
            error > 0.0 && (error - printed["tensors"][0]["relative_error"].as_f64().unwrap()).abs() < 1e-6
        );
        assert!(relative_error(&bytes_of(&output, "ones"), &1f32.to_le_bytes().repeat(64)) < 1e-6);
        for name in ["huge", "bias", "mask", "none"] {
            assert_eq!(bytes_of(&output, name), bytes_of(&source, name));
        }
        let checkpoint = Checkpoint::open(&output).unwrap();
        assert_eq!(checkpoint.tensor("wave").unwrap().shape(), [2, 24, 70]);
        assert_eq!(checkpoint.metadata().unwrap()["format"], "pt");
        assert!(succeeds(folder, "info m.safetensors.hct").unwrap().contains("HCT V3-A+zstd, 10.00% kept"));
    }
}

#[test]
fn folders_keep_their_names_and_an_archive_of_hct_stays_exact() {
    let (source, folder) = (model(), tempfile::tempdir().unwrap());
    let folder = folder.path();
    fs::create_dir(folder.join("a")).unwrap();
    fs::copy(source.path().join("m.safetensors"), folder.join("a/m.safetensors")).unwrap();
    fs::write(folder.join("a/config.json"), "{}").unwrap();
    for line in
        ["compress a --codec hct", "decompress a.hct -o b", "compress a.hct", "decompress a.hct.wpk -o c"]
    {
        succeeds(folder, line);
    }
    let read = |name: &str| fs::read(folder.join(name)).unwrap();
    assert_eq!(
        (read("b/config.json"), read("c/m.safetensors")),
        (b"{}".to_vec(), read("a.hct/m.safetensors"))
    );
    assert_eq!(
        Checkpoint::open(folder.join("b")).unwrap().tensor("wave").unwrap().codecs()[0].codec,
        "plain"
    );
    for encoded in ["a.hct", "a.hct.wpk"] {
        assert_eq!(bytes_of(&folder.join(encoded), "wave"), bytes_of(&folder.join("b"), "wave"));
    }
}

#[test]
fn the_loaders_read_a_model_file_and_its_rows() {
    on_gpu(|| {
        let (folder, options) = (model(), Options::new());
        let (source, file) = (folder.path().join("m.safetensors"), folder.path().join("hct"));
        hct::compress(&source, &file, 1.0, &options).unwrap();
        let checkpoint = Checkpoint::open(&file).unwrap();
        let [wave, ones, bias] = ["wave", "ones", "bias"].map(|name| checkpoint.tensor(name).unwrap());
        assert_eq!((ones.dtype(), ones.codecs()[0].codec), (Dtype::F32, "hct"));
        let tensors = [wave, bias, &wave.rows(1..2).unwrap(), &wave.rows(2..2).unwrap()];
        let whole = bytes_of(&source, "wave");
        let expected = [&whole[..], &bytes_of(&source, "bias"), &whole[whole.len() / 2..]];

        let (on_cpu, cpu_stats) = weightpack::load(tensors, &options).unwrap();
        let (on_gpu, gpu_stats) = GpuLoader::new(0).unwrap().load(tensors, &options).unwrap();
        for (index, expected) in expected.into_iter().enumerate() {
            assert!(relative_error(&on_cpu[index], expected) < 1e-3);
            assert!(relative_error(&on_gpu[index].to_vec().unwrap(), &on_cpu[index]) < 1e-6);
        }
        for stats in [cpu_stats, gpu_stats] {
            assert_eq!((stats.tensors, stats.bytes_out, stats.bytes_decoded_on_cpu), (4, 6 * 3360 + 36, 0));
        }
    });
}

#[test]
fn a_gpu_loader_keeps_its_decoder() {
    on_mock(&[], || {
        let (folder, options) = (model(), Options::new());
        let (source, file) = (folder.path().join("m.safetensors"), folder.path().join("hct"));
        hct::compress(&source, &file, 1.0, &options).unwrap();
        let (checkpoint, loader) = (Checkpoint::open(&file).unwrap(), GpuLoader::new(0).unwrap());
        let at_first = ask_mock("live_objects");
        for _ in 0..2 {
            let (buffers, _) = loader.load([checkpoint.tensor("wave").unwrap()], &options).unwrap();
            assert!(relative_error(&buffers[0].to_vec().unwrap(), &bytes_of(&source, "wave")) < 1e-3);
            drop(buffers);
            assert!(ask_mock("live_objects") > at_first);
        }
    });
}

#[test]
fn damage_names_the_file_the_tensor_and_the_cause() {
    let folder = model();
    let folder = folder.path();
    succeeds(folder, "compress m.safetensors --codec hct -o good");
    let good = fs::read(folder.join("good")).unwrap();
    let at = |text: &[u8]| good.windows(text.len()).position(|window| window == text).unwrap();
    let replaced = |at: usize, with: &[u8]| [&good[..at], with, &good[at + with.len()..]].concat();
    let inside = at(&[0x28, 0xb5, 0x2f, 0xfd]) + 2000;
    for (bytes, words) in [
        (good[..good.len() - 5].to_vec(), &["bad", "cut short"][..]),
        (replaced(inside, &[!good[inside]]), &["bad", "\"wave\""]),
        (replaced(at(b"[2,24,70]"), b"[2,70,24]"), &["bad", "\"wave\"", "does not fit"]),
        (replaced(at(b"[2,24,70]"), b"[999,999]"), &["bad", "\"wave\"", "does not fit"]),
        (replaced(at(b"hct_v3"), b"hct_v9"), &["bad", "hct_v9"]),
        (b"IHCT\x01\0\0\0\0\0\0\0".to_vec(), &["bad", "IHCT"]),
    ] {
        fs::write(folder.join("bad"), bytes).unwrap();
        for line in ["info bad", "verify bad", "decompress bad -o out", "decompress bad -o out --device cuda"]
        {
            fails(folder, line, words);
        }
    }
    fs::write(folder.join("bad"), replaced(at(b"[2,24,70]"), b"[999,999]")).unwrap();
    assert_eq!(Checkpoint::open(folder.join("bad")).unwrap_err().kind(), ErrorKind::WrongFormat);

    fails(folder, "compress m.safetensors --retention 0.5", &["--codec hct"]);
    fails(folder, "compress m.safetensors --codec hct --retention 1.5", &["retention 1.5"]);
    fails(folder, "compress m.safetensors --codec hct --retention NaN", &["retention NaN"]);
    fails(folder, "decompress good -o good --force", &["is the source"]);
}

#[test]
fn every_file_of_the_manifest_decodes_or_is_refused() {
    let Some(files) = shared("testdata/hct") else { return };
    let read = |name: &Value| fs::read(files.join(name.as_str().unwrap())).unwrap();
    let manifest: Value = serde_json::from_slice(&read(&json!("manifest.json"))).unwrap();
    assert!(manifest["files"].as_array().unwrap().len() >= 8);
    for facts in manifest["files"].as_array().unwrap() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("file"), read(&facts["file"])).unwrap();
        let mut shape = String::new();
        if facts["layout"].as_str().unwrap().starts_with("V3-B") {
            fails(folder, "info file", &["V3-B", "--shape"]);
            fails(folder, "decompress file -o out --shape 40000,40000", &["file", "shape"]);
            shape = format!(" --shape {},{}", facts["shape"][0], facts["shape"][1]);
        }
        let tensors = facts.get("tensors").cloned().unwrap_or_else(|| json!({ "file": facts }));
        for device in ["cpu", "cuda"] {
            let line = format!("decompress file -o {device} --device {device}{shape}");
            if facts.get("expected") == Some(&Value::Null) {
                fails(folder, &line, &["file", "block 0"]);
                continue;
            }
            let Some(text) = succeeds(folder, &line) else { continue };
            assert!(succeeds(folder, &format!("info file{shape}")).unwrap().contains("HCT"));
            for (name, facts) in tensors.as_object().unwrap() {
                let (got, expected) = (bytes_of(&folder.join(device), name), read(&facts["expected"]));
                let tolerance = facts["abs_tolerance"].as_f64().unwrap() as f32;
                let close =
                    floats(&got).iter().zip(floats(&expected)).all(|(a, b)| (a - b).abs() <= tolerance);
                assert!(
                    got == expected || tolerance > 0.0 && close && got.len() == expected.len(),
                    "{facts}"
                );
                assert_eq!(text.contains("decoded on the CPU"), device == "cuda" && tolerance == 0.0);
            }
        }
    }
}

#[test]
fn conformance_says_where_it_ran_or_that_the_gpu_did_not_start() {
    let folder = Path::new(".");
    for device in ["cpu", "cuda:0"] {
        let Some(text) = succeeds(folder, &format!("conformance --device {device}")) else { continue };
        assert!(text.contains("low_rank_8x8    8x8    0.934903  0.934903  PASS"), "{text}");
        assert!(text.contains(&format!("6 of 6 passed on {device}")), "{text}");
    }
    let Some((status, text)) = run_with(folder, "conformance", &[("MOCK_CUDA_DEVICES", "0")]) else { return };
    assert!(status == 2 && text.contains("did not start") && !text.contains("PASS"), "{text}");
}
