//! The DCT's kernels against the CPU's transform in f64.

use bytemuck::Pod;
use weightpack_cuda::Gpu;
use weightpack_cuda::dct::{Dct, Error, Method, Options, cache_stats};
use weightpack_dct::Real;
use weightpack_testkit::gpu::{is_real, on_gpu, on_mock};
use weightpack_testkit::{skip, skip_for_hardware};

trait Float: Real + Pod + Into<f64> {
    const TOLERANCE: f64;
    fn narrow(value: f64) -> Self;
}

impl Float for f32 {
    const TOLERANCE: f64 = 1e-6;
    fn narrow(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    const TOLERANCE: f64 = 1e-14;
    fn narrow(value: f64) -> Self {
        value
    }
}

fn noise<T: Float>(len: usize) -> Vec<T> {
    let mut state = len as u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        T::narrow((state >> 11) as f64 / (1u64 << 53) as f64 - 0.4)
    };
    (0..len).map(next).collect()
}

fn widen<T: Float>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn assert_close<T: Float>(got: &[T], expected: &[f64], what: &str) {
    assert_eq!(got.len(), expected.len());
    let change: f64 = widen(got).iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (change / expected.iter().map(|b| b * b).sum::<f64>()).sqrt();
    assert!(error < T::TOLERANCE, "{what} has a relative error of {error:e}");
}

/// Checks the forward transform between two buffers, and the inverse in place at an odd address.
fn check_type<T: Float>(gpu: &Gpu, [count, rows, cols]: [usize; 3], options: Options) -> Vec<Method> {
    let dct = Dct::<T>::with_options(gpu, rows, cols, &options).unwrap();
    let (reference, stream) = (weightpack_dct::Dct::<f64>::new(rows, cols).unwrap(), gpu.default_stream());
    let what = format!("{count} x {rows} x {cols} of {} by {dct:?}", std::any::type_name::<T>());
    let input = noise::<T>(count * rows * cols);
    let (bytes, mut output): (&[u8], _) = (bytemuck::cast_slice(&input), input.clone());

    let (from, to) = (gpu.upload(bytes).unwrap(), gpu.upload(&vec![0xff; bytes.len()]).unwrap());
    dct.forward(from.slice(..), to.slice(..), &stream).unwrap();
    to.slice(..).read(bytemuck::cast_slice_mut(&mut output)).unwrap();
    let mut expected = widen(&input);
    reference.forward(&mut expected).unwrap();
    assert_close(&output, &expected, &format!("the DCT of {what}"));
    assert!(from.to_vec().unwrap() == bytes);

    let buffer = gpu.allocate(size_of::<T>() + bytes.len()).unwrap();
    let place = buffer.slice(size_of::<T>()..);
    place.write(bytes).unwrap();
    dct.inverse(place, place, &stream).unwrap();
    place.read(bytemuck::cast_slice_mut(&mut output)).unwrap();
    let mut expected = widen(&input);
    reference.inverse(&mut expected).unwrap();
    assert_close(&output, &expected, &format!("the inverse of {what}"));

    dct.inverse(to.slice(..), to.slice(..), &stream).unwrap();
    to.slice(..).read(bytemuck::cast_slice_mut(&mut output)).unwrap();
    assert_close(&output, &widen(&input), &format!("the round trip of {what}"));
    assert!(dct.scratch_len() <= bytes.len() || count * rows.min(cols) < 6, "{what} takes too much scratch");
    dct.methods()
}

/// Checks both types, and returns the methods of f32.
fn check(gpu: &Gpu, shape: [usize; 3], options: Options) -> Vec<Method> {
    check_type::<f64>(gpu, shape, options);
    check_type::<f32>(gpu, shape, options)
}

/// Opens the GPU, with plans that keep the kernels loaded.
fn open() -> (Gpu, impl Sized) {
    let gpu = Gpu::open(0).unwrap();
    let plans = (Dct::<f32>::new(&gpu, 37, 64).unwrap(), Dct::<f64>::new(&gpu, 37, 64).unwrap());
    (gpu, plans)
}

#[test]
fn the_fft_takes_every_length() {
    on_gpu(|| {
        let (gpu, _plans) = open();
        for n in (2..=70).chain([121, 162, 169, 250, 343, 512, 576, 1009, 1024, 2002, 2062, 4096]) {
            assert_eq!(check(&gpu, [3, 1, n], Options::new().fft_threshold(0)), [Method::Fft]);
            assert_eq!(check(&gpu, [2, n, 5], Options::new().fft_threshold(0)), [Method::Fft; 2]);
        }
    });
}

#[test]
fn the_direct_method_takes_every_length() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let _kernels = Dct::<f32>::new(&gpu, 1, 1).unwrap();
        for n in [2, 3, 8, 31, 64, 65, 127, 129, 255, 256, 257, 600] {
            assert_eq!(check(&gpu, [19, 1, n], Options::new().direct(true)), [Method::Direct]);
            assert_eq!(check(&gpu, [2, n, 11], Options::new().direct(true)), [Method::Direct; 2]);
        }
    });
}

#[test]
fn the_direct_methods_error_does_not_grow_with_the_length() {
    on_gpu(|| {
        let n = if is_real() { 100_000 } else { 2003 };
        check(&Gpu::open(0).unwrap(), [1, 1, n], Options::new().direct(true));
    });
}

#[test]
fn methods_follow_the_size() {
    on_gpu(|| {
        use Method::{Direct, Fft, Shared};
        let (gpu, _plans) = open();
        for shape in [[1, 1, 1], [1500, 1, 1], [300, 1, 7], [9, 7, 1], [37, 8, 8], [5, 12, 11], [3, 31, 29]] {
            assert_eq!(check(&gpu, shape, Options::new()), [Shared]);
        }
        assert_eq!(check(&gpu, [1, 1, 1], Options::new().direct(true)), [Shared]);
        assert_eq!(check(&gpu, [2, 37, 128], Options::new()), [Fft, Direct]);
        assert_eq!(check(&gpu, [1, 62, 68], Options::new()), [Fft, Direct]);
        assert_eq!(check(&gpu, [1, 111, 113], Options::new()), [Fft, Direct]);
        assert_eq!(check(&gpu, [1, 331, 3], Options::new()), [Direct, Fft]);
        assert_eq!(check(&gpu, [3, 128, 1], Options::new()), [Fft]);
        assert_eq!(check(&gpu, [1, 100, 128], Options::new().fft_threshold(101)), [Fft, Direct]);
        assert_eq!(check(&gpu, [1, 100, 128], Options::new().fft_threshold(100)), [Fft, Fft]);
    });
}

/// Among the shortest lines that outgrow 227 KiB of shared memory. Between them they take every radix, the
/// convolution, rows and columns, and several lines at once.
fn check_long_lines<T: Float>() {
    let gpu = Gpu::open(0).unwrap();
    let _kernels = Dct::<T>::new(&gpu, 65536, 2).unwrap();
    for shape in [[1, 1, 65536], [3, 1, 45045], [1, 1, 16411], [1, 60060, 3], [1, 1, 67584], [1, 15013, 7]] {
        assert_eq!(check_type::<T>(&gpu, shape, Options::new()).last(), Some(&Method::LongFft));
    }
}

#[test]
fn long_lines_of_f32_pass_through_scratch() {
    on_gpu(check_long_lines::<f32>);
}

#[test]
fn long_lines_of_f64_pass_through_scratch() {
    on_gpu(check_long_lines::<f64>);
}

#[test]
fn a_card_with_64_kib_of_shared_memory_is_enough() {
    on_mock(&[("MOCK_CUDA_SHARED", "65536")], || {
        let gpu = Gpu::open(0).unwrap();
        assert_eq!(check(&gpu, [1, 1, 14336], Options::new()), [Method::Fft]);
        assert_eq!(check(&gpu, [1, 8192, 3], Options::new()), [Method::Direct, Method::Fft]);
        assert_eq!(check(&gpu, [2, 1, 8198], Options::new()), [Method::LongFft]);
    });
}

#[test]
fn large_matrices_are_accurate() {
    if !is_real() {
        return skip_for_hardware("it is too slow for the mock driver");
    }
    let (gpu, _plans) = open();
    for shape in
        [[3, 576, 576], [1, 1009, 1013], [1, 4096, 200], [1, 40, 14336], [1, 8192, 70], [1, 1, 1_000_003]]
    {
        check(&gpu, shape, Options::new());
    }
}

#[test]
fn without_nvrtc_the_shipped_kernels_are_used_and_named() {
    on_mock(&[("WEIGHTPACK_NVRTC", "/absent/libnvrtc.so")], || {
        let methods = check(&Gpu::open(0).unwrap(), [1, 64, 96], Options::new().specialise(true));
        assert_eq!((methods, cache_stats()), (vec![Method::Fft; 2], Default::default()));
    });
}

#[test]
fn specialised_kernels_are_accurate_and_compiled_once() {
    if !is_real() {
        return skip_for_hardware("the mock driver cannot run machine code");
    }
    on_gpu(|| {
        let (gpu, options) = (Gpu::open(0).unwrap(), Options::new().fft_threshold(0).specialise(true));
        let methods = check(&gpu, [2, 211, 360], options);
        if methods == [Method::Fft; 2] {
            return skip("there is no NVRTC for this GPU");
        }
        assert_eq!(methods, [Method::SpecialisedFft; 2]);
        let before = cache_stats();
        Dct::<f32>::with_options(&gpu, 211, 360, &options).unwrap();
        assert_eq!(
            (cache_stats().compiled, cache_stats().from_memory),
            (before.compiled, before.from_memory + 2)
        );
    });
}

#[test]
fn a_nan_stays_in_its_own_matrix() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        for (rows, cols) in [(1, 64), (1, 37), (1, 211), (4, 4), (33, 35)] {
            let (dct, len) = (Dct::<f32>::new(&gpu, rows, cols).unwrap(), rows * cols);
            let input = noise::<f32>(3 * len);
            let mut data = input.clone();
            data[len] = f32::NAN;
            dct.forward_host(&mut data).unwrap();
            dct.inverse_host(&mut data).unwrap();
            assert!(data[len].is_nan());
            assert_close(&data[..len], &widen(&input[..len]), "the first matrix");
            assert_close(&data[2 * len..], &widen(&input[2 * len..]), "the last matrix");
        }
    });
}

#[test]
fn streams_take_turns_with_the_scratch() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let dct = Dct::<f32>::with_options(&gpu, 1, 300, &Options::new().direct(true)).unwrap();
        let inputs = [noise::<f32>(600), noise::<f32>(300)];
        let buffers = inputs.each_ref().map(|input| gpu.upload(bytemuck::cast_slice(input)).unwrap());
        let streams = [gpu.new_stream().unwrap(), gpu.new_stream().unwrap()];
        for (stream, buffer) in streams.iter().zip(&buffers) {
            dct.forward(buffer.slice(..), buffer.slice(..), stream).unwrap();
        }
        // The later stream has waited for the earlier one, so both are done.
        streams[1].synchronize().unwrap();
        for (input, buffer) in inputs.iter().zip(&buffers) {
            let (mut expected, mut output) = (widen(input), input.clone());
            weightpack_dct::Dct::new(1, 300).unwrap().forward(&mut expected).unwrap();
            buffer.slice(..).read(bytemuck::cast_slice_mut(&mut output)).unwrap();
            assert_close(&output, &expected, "a stream's result");
        }
        assert_eq!(dct.scratch_len(), 2400);
    });
}

#[test]
fn bad_arguments_are_errors() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let plan_error = |rows, cols| Dct::<f32>::new(&gpu, rows, cols).unwrap_err();
        assert!(plan_error(0, 4).to_string().contains("empty"));
        assert!(plan_error(usize::MAX, 4).to_string().contains("limit"));
        assert!(matches!(
            plan_error(1 << 28, 1 << 28),
            Error::Gpu(weightpack_cuda::Error::OutOfMemory { .. })
        ));

        let (dct, buffer) = (Dct::<f32>::new(&gpu, 4, 4).unwrap(), gpu.allocate(256).unwrap());
        let run = |from, to| dct.forward(buffer.slice(from), buffer.slice(to), &gpu.default_stream());
        for (from, to, cause) in [
            (0..64, 128..256, "output has 128"),
            (0..60, 0..60, "whole number"),
            (0..64, 32..96, "overlap"),
            (1..65, 1..65, "aligned"),
        ] {
            assert!(run(from, to).unwrap_err().to_string().contains(cause), "{cause}");
        }
        run(0..0, 0..0).unwrap();
        dct.forward_host(&mut []).unwrap();
        assert!(dct.forward_host(&mut [0.0; 17]).unwrap_err().to_string().contains("whole number"));
    });
}
