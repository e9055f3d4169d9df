//! An HCT tensor of any variant, in the kernels against the CPU. Their sums differ in order, so values that are not
//! the same must be as near as their type allows.
#![no_main]

use std::sync::{LazyLock, Mutex};

use half::{bf16, f16};
use weightpack_cuda::hct::{Decoder, Dtype, Error, Input};
use weightpack_fuzz::gpu::{GPU, Guarded};
use weightpack_fuzz::hct::Case;

const MAX_VALUES: usize = 1 << 12;

static DECODER: LazyLock<Mutex<Decoder>> = LazyLock::new(|| Decoder::new(&GPU, 1).unwrap().into());

fn assert_near(found: &[u8], expected: &[f32], dtype: Dtype) {
    // Past the largest, a sum may overflow on one side alone. Under the least, the type's steps are too wide.
    let (error, least, largest, widen): (_, _, _, fn(&[u8]) -> f32) = match dtype {
        Dtype::F32 => (1e-5, 1e-37, 1e30, |bytes| f32::from_le_bytes(bytes.try_into().unwrap())),
        Dtype::F16 => (1e-3, 1e-7, 6e4, |bytes| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()),
        _ => (1e-2, 1e-37, 1e30, |bytes| bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32()),
    };
    assert_eq!(found.len(), expected.len() * dtype.bytes());
    if expected.iter().all(|value| value.abs() < largest) {
        let allowed = expected.iter().fold(0f32, |most, value| most.max(value.abs())) * error + least;
        let mut pairs = found.chunks(dtype.bytes()).map(widen).zip(expected);
        assert!(pairs.all(|(a, b)| (a - b).abs() <= allowed), "the GPU and the CPU differ");
    }
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&GPU); }, |input: &[u8]| {
    let Some(Case { file, options, variant }) = Case::new(input, MAX_VALUES) else { return };
    let expected = weightpack_dct::hct::parse(&file, &options).and_then(|tensor| tensor.decode());
    let (dtype, mut decoder) = ([Dtype::F32, Dtype::F16, Dtype::Bf16][variant % 3], DECODER.lock().unwrap());
    let inputs = [Input::with_options(&file, options)];
    let found = match (&expected, variant / 3 % 3) {
        (Ok(values), 0) => {
            let out = Guarded::blank(values.len() * dtype.bytes(), variant * dtype.bytes());
            decoder.decode_into(&inputs, dtype, &[out.slice()]).map(|_| out.read())
        }
        (_, 1) => decoder.decode_to_host(&inputs, dtype).map(|(mut tensors, _)| tensors.remove(0).data),
        _ => decoder.decode(&inputs, dtype).map(|(tensors, _)| tensors[0].data.to_vec().unwrap()),
    };
    match (found, expected) {
        (Ok(found), Ok(expected)) => assert_near(&found, &expected, dtype),
        (Err(Error::InBatch { cause, .. }), Err(_)) if matches!(*cause, Error::Data(_)) => {}
        (found, expected) => panic!("the GPU says {:?}, and the CPU {:?}", found.err(), expected.err()),
    }
});
