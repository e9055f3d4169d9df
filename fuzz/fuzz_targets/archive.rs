//! An archive whose checksums are mended, so that its index and chunks are reached.
#![no_main]

use weightpack::Options;
use weightpack_testkit::reference::reseal;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(checkpoint) = weightpack_fuzz::file::open(reseal(input.to_vec())) else { return };
    for tensor in checkpoint.tensors().iter().filter(|tensor| tensor.byte_len() < 8 << 20).take(8) {
        let _ = (tensor.codecs(), tensor.base(), weightpack::load([tensor], &Options::new().threads(1)));
    }
});
