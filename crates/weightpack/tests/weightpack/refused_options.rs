//! A call refuses an option that it cannot honour.

use std::io::Cursor;

use weightpack::{Codec, Contents, Device, Dtype, GpuLoader, Options, TensorData};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::BF16;

use crate::support::*;

fn on(ordinal: usize) -> Options {
    Options::new().device(Device::Cuda(ordinal))
}

#[test]
fn work_that_runs_on_the_cpu_refuses_a_gpu() {
    let source = one_tensor(10, 1);
    let checkpoint = open(source.clone());
    let tensor = &checkpoint.tensors()[0];
    let contents = Contents::new("m", [TensorData::on_host("w", Dtype::U8, &[1], &[1])], None).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.safetensors");
    std::fs::write(&path, &source).unwrap();

    let words = &["runs on the CPU", "cuda:0"];
    assert_says(weightpack::load([tensor], &on(0)), words);
    assert_says(weightpack::load_into([(tensor, &mut [0; 20][..])], &on(0)), words);
    assert_says(weightpack::apply([(tensor, &mut [0; 20][..])], &on(0)), words);
    assert_says(weightpack::check_stored([tensor], &on(0)), words);
    assert_says(weightpack::pack("m", &source, Cursor::new(Vec::new()), &on(0)), words);
    assert_says(weightpack::compress(&path, folder.path().join("out"), &on(0)), words);
    assert_says(contents.write_packed(Cursor::new(Vec::new()), &on(0)), words);
    assert_says(contents.write_plain(Vec::new(), &on(0)), words);
    assert_eq!(tree(folder.path()).len(), 1);
}

#[test]
fn work_on_one_gpu_refuses_another() {
    on_gpu(|| {
        let checkpoint = open(one_tensor(10, 1));
        let loader = GpuLoader::new(0).unwrap();
        assert_says(loader.load(checkpoint.tensors(), &on(1)), &["runs on cuda:0", "cuda:1"]);
        loader.load(checkpoint.tensors(), &on(0)).unwrap();

        let values = loader.gpu().upload(&BF16.values(20_000, 1)).unwrap();
        let tensor = TensorData::on_gpu("w", Dtype::Bf16, &[20_000], values.slice(..));
        let contents = Contents::new("m", [tensor], None).unwrap();
        let save = |options: Options| contents.write_packed(Cursor::new(Vec::new()), &options);
        assert_eq!(save(on(0)).unwrap().bytes_encoded_on_gpu, 40_000);
        assert_says(save(on(1)), &["runs on cuda:0", "cuda:1"]);
        assert_says(save(on(0).best(true)), &["runs on the CPU"]);
    });
}

#[test]
fn a_plain_file_refuses_every_way_of_packing() {
    let contents = Contents::new("m", [TensorData::on_host("w", Dtype::U8, &[1], &[1])], None).unwrap();
    for (options, setting) in [
        (Options::new().bits(4.0), "a bit rate"),
        (Options::new().base(open(one_tensor(10, 1))), "a base"),
        (Options::new().best(true), "the best mode"),
        (Options::new().codec(Codec::Lz4), "a codec"),
    ] {
        let mut written = Vec::new();
        assert_says(contents.write_plain(&mut written, &options), &[setting, "plain safetensors"]);
        assert!(written.is_empty());
    }
}

#[test]
fn a_load_refuses_a_way_of_reading_hct() {
    let checkpoint = weightpack::Checkpoint::open("tests/format-1/ramp.hct").unwrap();
    let options = Options::new().hct_reading(weightpack::hct::ReadOptions::new().first_fragments(1));
    assert_says(weightpack::load(checkpoint.tensors(), &options), &["reading HCT", "a load"]);
}
