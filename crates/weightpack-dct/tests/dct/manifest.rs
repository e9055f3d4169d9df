//! Files from haagenti's encoders.

use std::fs;
use std::path::Path;

use serde_json::Value;
use weightpack_dct::ErrorKind;
use weightpack_dct::hct::{self, Content, Dtype, ReadOptions, Tensor, WriteOptions};

use crate::support::assert_refused;

fn read(folder: &Path, name: &Value) -> Vec<u8> {
    fs::read(folder.join(name.as_str().unwrap())).unwrap()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

fn check(folder: &Path, facts: &Value, tensor: &Tensor<'_>) {
    assert_eq!(facts["shape"], Value::from(tensor.shape()));
    let expected = read(folder, &facts["expected"]);
    if let Content::Plain(plain) = tensor.content() {
        assert!(plain.dtype() == Dtype::Bf16 && plain.bytes() == expected);
        return;
    }
    let (decoded, expected) = (tensor.decode().unwrap(), floats(&expected));
    let tolerance = facts["abs_tolerance"].as_f64().unwrap() as f32;
    assert_eq!(decoded.len(), expected.len());
    assert!(decoded.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance), "{}", facts["expected"]);
}

/// Our encoder must give the same stream for the same input, but for the last bit of an occasional value.
fn check_encoder(folder: &Path, facts: &Value, retention: &Value, frame: &[u8], shape: &[usize]) {
    let theirs = weightpack_zstd::decompress(frame, 1 << 20).unwrap();
    let options = WriteOptions::new(retention.as_f64().unwrap() as f32);
    let options = options.fragments(facts["fragments"].as_u64().unwrap() as u16).zstd(false);
    let ours = hct::encode(&floats(&read(folder, &facts["input"])), shape, &options).unwrap();
    assert!((facts["cosine_to_input"].as_f64().unwrap() - ours.cosine).abs() < 1e-6);
    assert_eq!(ours.bytes.len(), theirs.len());
    let values_start = 42 + shape.iter().product::<usize>().div_ceil(8);
    assert_eq!((&ours.bytes[..6], &ours.bytes[14..values_start]), (&theirs[..6], &theirs[14..values_start]));
    let differences = ours.bytes.iter().zip(&theirs).filter(|(a, b)| a != b).count();
    assert!(differences <= theirs.len() / 50, "{differences} bytes differ");
}

#[test]
fn every_file_decodes_or_is_refused() {
    let Some(folder) = weightpack_testkit::shared("testdata/hct") else { return };
    let manifest: Value = serde_json::from_slice(&read(&folder, &"manifest.json".into())).unwrap();
    let files = manifest["files"].as_array().unwrap();
    assert!(files.len() >= 8);
    for facts in files {
        let file = read(&folder, &facts["file"]);
        assert!(hct::is_hct(&file));
        if let Some(entries) = hct::entries(&file, file.len()).unwrap() {
            assert_eq!(entries.len(), facts["tensors"].as_object().unwrap().len());
            for entry in entries {
                let (own, frame) = (&facts["tensors"][&entry.name], &file[entry.range.clone()]);
                check(&folder, own, &entry.parse(frame, &ReadOptions::new()).unwrap());
                check_encoder(&folder, own, &facts["retention"], frame, &entry.shape);
            }
        } else if facts["expected"].is_null() {
            assert_refused(&file, ErrorKind::Corrupt, "block 0");
        } else {
            let layout = facts["layout"].as_str().unwrap();
            let shape: Vec<usize> = serde_json::from_value(facts["shape"].clone()).unwrap();
            let options = if layout.starts_with("V3-B") {
                ReadOptions::new().shape(&shape)
            } else {
                ReadOptions::new()
            };
            check(&folder, facts, &hct::parse(&file, &options).unwrap());
            if layout == "V3-A inside a zstd frame" {
                check_encoder(&folder, facts, &facts["retention"], &file, &shape);
            }
        }
    }
}
