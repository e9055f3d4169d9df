//! Saving tensors from the host and from the GPU.

use std::collections::BTreeMap;
use std::io::Cursor;

use weightpack::cuda::Gpu;
use weightpack::{Contents, Dtype, Options, Report, TensorData};
use weightpack_testkit::gpu::on_gpu;

use crate::support::*;

fn packed(contents: &Contents<'_>) -> (Vec<u8>, Report) {
    let mut archive = Cursor::new(Vec::new());
    let report = contents.write_packed(&mut archive, &Options::new().threads(2)).unwrap();
    (archive.into_inner(), report)
}

fn on_host(tensors: &Tensors) -> impl DoubleEndedIterator<Item = TensorData<'_>> {
    tensors.iter().map(|(name, (dtype, shape, bytes))| {
        TensorData::on_host(name, Dtype::from_name(dtype).unwrap(), shape, bytes)
    })
}

#[test]
fn saved_files_are_safetensors_whatever_the_order() {
    let (tensors, metadata) = (oracle(&model()), BTreeMap::from([("a \"key\"".to_owned(), "猫".to_owned())]));
    let mut plain = Vec::new();
    Contents::new("m", on_host(&tensors), Some(&metadata))
        .unwrap()
        .write_plain(&mut plain, &Options::new())
        .unwrap();
    assert!(oracle(&plain) == tensors);
    let (archive, report) = packed(&Contents::new("m", on_host(&tensors).rev(), Some(&metadata)).unwrap());
    assert!(archive == pack(&plain) && report.warnings.is_empty());
    assert_eq!(open(archive).metadata(), Some(&metadata));
}

#[test]
fn mistaken_tensors_are_named() {
    let tensor = |name, len| TensorData::on_host(name, Dtype::F16, &[2], &[0; 8][..len]);
    assert_says(Contents::new("m", [tensor("w", 3)], None), &["m: tensor \"w\"", "3 bytes"]);
    assert_says(Contents::new("m", [tensor("w", 4), tensor("w", 4)], None), &["name is taken"]);
    assert_says(Contents::new("m", [tensor("__metadata__", 4)], None), &["name is taken"]);
}

#[test]
fn tensors_on_the_gpu_are_encoded_there() {
    on_gpu(|| {
        let (gpu, tensors) = (Gpu::open(0).unwrap(), oracle(&model()));
        let buffers: Vec<_> = tensors.values().map(|tensor| gpu.upload(&tensor.2).unwrap()).collect();
        let on_gpu = tensors.iter().zip(&buffers).map(|((name, (dtype, shape, _)), buffer)| {
            TensorData::on_gpu(name, Dtype::from_name(dtype).unwrap(), shape, buffer.slice(..))
        });
        let (archive, report) = packed(&Contents::new("m", on_gpu, None).unwrap());
        let (from_host, _) = packed(&Contents::new("m", on_host(&tensors), None).unwrap());
        assert!(
            report.bytes_encoded_on_gpu > report.bytes * 3 / 4 && report.bytes_encoded_on_gpu < report.bytes,
            "{report:?}"
        );
        assert!(archive.len() < from_host.len() * 102 / 100);
        assert!(load_all(None, &open(archive)).unwrap() == tensors);
        assert!(
            buffers.iter().zip(tensors.values()).all(|(buffer, tensor)| buffer.to_vec().unwrap() == tensor.2)
        );
    });
}
