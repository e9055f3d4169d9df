//! HCT on the GPU against HCT on the CPU.

use half::{bf16, f16};
use twox_hash::XxHash3_64;
use weightpack_cuda::Gpu;
use weightpack_cuda::dct::Error;
use weightpack_cuda::hct::{self, Decoder, Dtype, Input, ReadOptions, WriteOptions};
use weightpack_dct::{ErrorKind, conformance, hct as cpu};
use weightpack_testkit::gpu::{on_gpu, on_mock, scaled};
use weightpack_testkit::samples::Rng;

fn noise(len: usize) -> Vec<f32> {
    (0..len).map(|i| XxHash3_64::oneshot(&(i + len).to_le_bytes()) as i32 as f32 / 2e9).collect()
}

fn stream(shape: &[usize], options: WriteOptions) -> Vec<u8> {
    cpu::encode(&noise(shape.iter().product()), shape, &options).unwrap().bytes
}

/// A V2 stream, whose values are f32, that keeps two positions of every three.
fn wide_stream(rows: usize, cols: usize) -> Vec<u8> {
    let mut bitmap = vec![0u8; (rows * cols).div_ceil(8)];
    let kept = (0..rows * cols).filter(|i| i % 3 != 1).map(|i| bitmap[i / 8] |= 1 << (i % 8)).count();
    let fields = [0x4843_5432, cols, rows, kept, kept, 0].map(|field| field as u32);
    let payload = [bytemuck::cast_slice(&fields), &bitmap[..], bytemuck::cast_slice(&noise(kept))].concat();
    let (checksum, len) = (XxHash3_64::oneshot(&payload), payload.len() as u32);
    [&[1, 0, 0, 0, 0, 0], &checksum.to_le_bytes()[..], &len.to_le_bytes(), &payload].concat()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

fn assert_matches_cpu(got: &[f32], stream: &[u8], options: &ReadOptions) {
    let expected = cpu::parse(stream, options).unwrap().decode().unwrap();
    assert_eq!(got.len(), expected.len());
    let change: f64 = got.iter().zip(&expected).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    let error = (change / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
    assert!(error < 1e-6, "{} values have a relative error of {error:e}", got.len());
}

fn mixed_batch() -> Vec<Vec<u8>> {
    let usual = WriteOptions::new(0.7);
    vec![
        stream(&[96, 130], usual),
        stream(&[1], usual),
        stream(&[101], usual.zstd(false)),
        stream(&[64, 128], WriteOptions::new(1.0).fragments(1)),
        stream(&[3, 7, 211], WriteOptions::new(0.01).fragments(7).zstd(false)),
        wide_stream(70, 123),
        stream(&[96, 130], WriteOptions::new(0.3)),
        stream(&[5, 6], usual),
    ]
}

#[test]
fn a_batch_gives_the_cpus_values_in_every_type_and_place() {
    on_gpu(|| {
        let (gpu, streams) = (Gpu::open(0).unwrap(), mixed_batch());
        let inputs = Vec::from_iter(streams.iter().map(|stream| Input::new(stream)));
        let mut decoder = Decoder::new(&gpu, 3).unwrap();
        let (tensors, stats) = decoder.decode(&inputs, Dtype::F32).unwrap();
        let values = Vec::from_iter(tensors.iter().map(|tensor| floats(&tensor.data.to_vec().unwrap())));
        values
            .iter()
            .zip(&streams)
            .for_each(|(got, stream)| assert_matches_cpu(got, stream, &ReadOptions::new()));
        assert_eq!((&tensors[2].shape[..], &tensors[4].shape[..]), (&[101][..], &[21, 211][..]));
        let (bytes_in, bytes_out) = (streams.concat().len() as u64, 4 * values.concat().len() as u64);
        assert_eq!((stats.tensors, stats.bytes_in, stats.bytes_out), (8, bytes_in, bytes_out));
        assert_eq!((stats.scratch_bytes, stats.ratio()), (0, bytes_out as f64 / bytes_in as f64));
        assert!(stats.to_string().starts_with("8 tensors, 0.0"), "{stats}");

        for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
            let round = |&value: &f32| match dtype {
                Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
                Dtype::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
                _ => value.to_le_bytes().to_vec(),
            };
            let expected =
                Vec::from_iter(values.iter().map(|values| Vec::from_iter(values.iter().flat_map(round))));
            let (on_host, stats) = decoder.decode_to_host(&inputs, dtype).unwrap();
            assert!(on_host.iter().map(|tensor| &tensor.data).eq(&expected));
            assert_eq!(stats.scratch_bytes, 4 * 96 * 130);

            // Outputs that follow each other closely are aligned to one value and no more.
            let all = gpu.upload(&vec![0xff; expected.concat().len()]).unwrap();
            let mut rest = all.slice(..);
            let outputs = Vec::from_iter(expected.iter().map(|bytes| {
                let output = rest.slice(..bytes.len());
                rest = rest.slice(bytes.len()..);
                output
            }));
            decoder.decode_into(&inputs, dtype, &outputs).unwrap();
            assert!(all.to_vec().unwrap() == expected.concat());
        }
        assert_eq!(decoder.decode(&[], Dtype::F32).unwrap().1.tensors, 0);
    });
}

#[test]
fn a_tensor_of_many_pieces_is_put_together() {
    on_gpu(|| {
        let streams = [stream(&[1024, 1024], WriteOptions::new(1.0).zstd(false)), wide_stream(1024, 2048)];
        let mut decoder = Decoder::new(&Gpu::open(0).unwrap(), 2).unwrap();
        let (tensors, _) =
            decoder.decode_to_host(&streams.each_ref().map(|s| Input::new(s)), Dtype::F32).unwrap();
        for (tensor, stream) in tensors.iter().zip(&streams) {
            assert_matches_cpu(&floats(&tensor.data), stream, &ReadOptions::new());
        }
    });
}

#[test]
fn checks_made_while_copying_refuse_what_the_cpu_refuses() {
    on_gpu(|| {
        let mut decoder = Decoder::new(&Gpu::open(0).unwrap(), 1).unwrap();
        let mut compare = |stream: &[u8]| match decoder.decode(&[Input::new(stream)], Dtype::F32) {
            Ok((tensors, _)) => {
                assert_matches_cpu(&floats(&tensors[0].data.to_vec().unwrap()), stream, &ReadOptions::new())
            }
            Err(error) => {
                let expected = cpu::parse(stream, &ReadOptions::new()).unwrap_err().to_string();
                assert!(error.to_string().ends_with(&expected), "{error}, not {expected}");
            }
        };
        let small = stream(&[5, 9], WriteOptions::new(0.7).zstd(false));
        for at in 0..small.len() {
            let mut damaged = small.clone();
            damaged[at] ^= 1 << (at % 8);
            compare(&damaged);
            compare(&small[..at]);
        }
        let mut large = wide_stream(1024, 1024);
        compare(&large);
        *large.last_chunk_mut().unwrap() = f32::INFINITY.to_le_bytes();
        compare(&large);
        let checksum = XxHash3_64::oneshot(&large[18..]);
        large[6..14].copy_from_slice(&checksum.to_le_bytes());
        compare(&large);
    });
}

/// With a skippable frame after it. The CPU takes this one, and its length makes the GPU take the rest of its batch.
fn padded(frame: &[u8]) -> Vec<u8> {
    [frame, b"\x50\x2a\x4d\x18\0\0\x10\0", &vec![0; 1 << 20]].concat()
}

#[test]
fn the_gpu_unwraps_the_usual_streams_and_leaves_the_others() {
    on_gpu(|| {
        let (gpu, usual) = (Gpu::open(0).unwrap(), WriteOptions::new(0.7));
        let mut streams = vec![
            stream(&[256, 512], usual),
            padded(&stream(&[5, 6], usual)),
            stream(&[99, 175], usual.fragments(9)),
            stream(&[2, 65, 128], WriteOptions::new(1.0).fragments(1)),
            stream(&[300, 250], WriteOptions::new(0.1).fragments(2)),
            stream(&[128, 128], usual.fragments(200)),
            weightpack_zstd::compress(&wide_stream(128, 128), 1),
        ];
        streams.extend(mixed_batch());
        let inputs = Vec::from_iter(streams.iter().map(|stream| Input::new(stream)));
        let (tensors, stats) = Decoder::new(&gpu, 3).unwrap().decode(&inputs, Dtype::F32).unwrap();
        for (tensor, stream) in tensors.iter().zip(&streams) {
            assert_matches_cpu(&floats(&tensor.data.to_vec().unwrap()), stream, &ReadOptions::new());
        }
        let usual_ones =
            4 + mixed_batch().iter().filter(|frame| frame.len() >= 16 << 10 && frame[0] == 0x28).count();
        assert_eq!((stats.tensors, stats.unwrapped_on_gpu), (15, usual_ones));
        assert_eq!((stats.bytes_in, &tensors[3].shape[..]), (streams.concat().len() as u64, &[130, 128][..]));

        // Outputs of one shape that lie end to end.
        let streams = [0.7, 0.6, 0.8].map(|retention| stream(&[99, 175], WriteOptions::new(retention)));
        let (len, all) = (4 * 99 * 175, gpu.allocate(3 * 4 * 99 * 175 + 120).unwrap());
        let mut outputs = Vec::from_iter([2, 0, 1].map(|place| all.slice(place * len..).slice(..len)));
        outputs.push(all.slice(3 * len..));
        let inputs = [&streams.each_ref().map(|stream| Input::new(stream))[..], &inputs[1..2]].concat();
        let stats = Decoder::new(&gpu, 4).unwrap().decode_into(&inputs, Dtype::F32, &outputs).unwrap();
        assert_eq!(stats.unwrapped_on_gpu, 3);
        for (output, stream) in outputs.iter().zip(&streams) {
            assert_matches_cpu(&floats(&output.to_vec().unwrap()), stream, &ReadOptions::new());
        }
    });
}

#[test]
fn checks_made_on_the_gpu_refuse_what_the_cpu_refuses() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let bare = stream(&[99, 175], WriteOptions::new(0.7).fragments(3).zstd(false));
        let len_at =
            |payload: usize| u32::from_le_bytes(*bare[payload - 4..].first_chunk().unwrap()) as usize;
        let second = 18 + len_at(18) + 16;
        let (third, bitmap_end) = (second + len_at(second) + 16, 42 + (99usize * 175).div_ceil(8));
        let wrapped = |edit: &dyn Fn(&mut Vec<u8>), is_sealed: bool| {
            let mut stream = bare.clone();
            edit(&mut stream);
            for payload in [18, second, third].into_iter().filter(|_| is_sealed) {
                let checksum = XxHash3_64::oneshot(&stream[payload..][..len_at(payload)]);
                stream[payload - 12..][..8].copy_from_slice(&checksum.to_le_bytes());
            }
            weightpack_zstd::compress(&stream, 1)
        };
        let move_a_mark_to_the_padding = |stream: &mut Vec<u8>| {
            let marked = stream[42..].iter_mut().find(|byte| **byte != 0).unwrap();
            *marked &= *marked - 1;
            stream[bitmap_end - 1] |= 0x80;
        };
        let sound = wrapped(&|_| (), true);
        let mut cases = Vec::from_iter(
            [100, second - 17, second - 12, second - 4, third + 1500, bare.len() - 1]
                .map(|at| wrapped(&|stream| stream[at] ^= 1, false)),
        );
        cases.extend([100, second, third + 2, third + 4].map(|at| wrapped(&|stream| stream[at] ^= 1, true)));
        cases.extend([bitmap_end + 1, bare.len() - 1].map(|at| wrapped(&|stream| stream[at] = 0x7c, true)));
        cases.extend([wrapped(&move_a_mark_to_the_padding, true), wrapped(&|stream| stream.push(0), true)]);
        cases.extend([wrapped(&|stream| _ = stream.pop(), false), sound[..sound.len() - 1].to_vec()]);

        let mut decoder = Decoder::new(&gpu, 2).unwrap();
        let padded = padded(&stream(&[5, 6], WriteOptions::new(0.7)));
        let (_, stats) = decoder.decode(&[Input::new(&sound), Input::new(&padded)], Dtype::F32).unwrap();
        assert_eq!(stats.unwrapped_on_gpu, 1);
        for (number, case) in cases.iter().enumerate() {
            let expected = cpu::parse(case, &ReadOptions::new()).unwrap_err();
            let error = decoder.decode(&[Input::new(case), Input::new(&padded)], Dtype::F32).unwrap_err();
            assert_eq!(error, Error::InBatch { index: 0, cause: Box::new(expected.into()) }, "case {number}");
        }

        let mut rng = Rng(1);
        for _ in 0..scaled(10, 3000) {
            let near =
                [0, bitmap_end - 20, second - 24, third - 24, rng.below(bare.len() - 44)][rng.below(5)];
            let (at, byte) = (near + rng.below(44), 1 + rng.below(255) as u8);
            let case = wrapped(&|stream| stream[at] ^= byte, rng.below(4) > 0);
            let decoded = decoder.decode(&[Input::new(&case), Input::new(&padded)], Dtype::F32);
            match cpu::parse(&case, &ReadOptions::new()) {
                Ok(_) => assert_matches_cpu(
                    &floats(&decoded.unwrap().0[0].data.to_vec().unwrap()),
                    &case,
                    &ReadOptions::new(),
                ),
                Err(error) => assert_eq!(
                    decoded.unwrap_err(),
                    Error::InBatch { index: 0, cause: Box::new(error.into()) }
                ),
            }
        }
    });
}

#[test]
fn the_first_fragments_decode_only_when_asked() {
    on_gpu(|| {
        let whole = stream(&[40, 56], WriteOptions::new(0.5).zstd(false));
        let (cut, options) = (&whole[..whole.len() - 100], ReadOptions::new().first_fragments(2));
        let mut decoder = Decoder::new(&Gpu::open(0).unwrap(), 1).unwrap();
        assert!(
            decoder.decode(&[Input::new(cut)], Dtype::F32).unwrap_err().to_string().contains("cut short")
        );
        let (tensors, _) =
            decoder.decode_to_host(&[Input::with_options(cut, options.clone())], Dtype::F32).unwrap();
        assert_matches_cpu(&floats(&tensors[0].data), &whole, &options);
    });
}

#[test]
fn the_first_bad_tensor_is_named_and_the_decoder_lives_on() {
    on_gpu(|| {
        let (gpu, mut streams) = (Gpu::open(0).unwrap(), mixed_batch());
        streams[2][50] ^= 1;
        streams[4].pop();
        let inputs = Vec::from_iter(streams.iter().map(|stream| Input::new(stream)));
        let mut decoder = Decoder::new(&gpu, 4).unwrap();
        for (inputs, at, kind) in
            [(&inputs[..], 2, ErrorKind::Checksum), (&inputs[3..], 1, ErrorKind::Truncated)]
        {
            for dtype in [Dtype::F32, Dtype::F16] {
                let Err(Error::InBatch { index, cause }) = decoder.decode(inputs, dtype) else { panic!() };
                assert!(
                    index == at && matches!(&*cause, Error::Data(error) if error.kind() == kind),
                    "{cause}"
                );
            }
        }
        let buffer = gpu.allocate(128).unwrap();
        for (dtype, outputs, cause) in [
            (Dtype::F32, &[buffer.slice(..)][..], "needs 120 bytes"),
            (Dtype::F32, &[buffer.slice(2..122)], "aligned"),
            (Dtype::F32, &[], "0 outputs"),
            (Dtype::I8, &[buffer.slice(..30)], "I8"),
        ] {
            let error = decoder.decode_into(&inputs[7..], dtype, outputs).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        let (tensors, _) = decoder.decode_to_host(&inputs[7..], Dtype::F32).unwrap();
        assert_matches_cpu(&floats(&tensors[0].data), &streams[7], &ReadOptions::new());
    });
}

#[test]
fn a_full_gpu_is_an_error() {
    on_mock(&[("MOCK_CUDA_MEMORY", "60000")], || {
        let stream = stream(&[96, 130], WriteOptions::new(0.7));
        let mut decoder = Decoder::new(&Gpu::open(0).unwrap(), 2).unwrap();
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let error = decoder.decode(&[Input::new(&stream), Input::new(&stream)], dtype).unwrap_err();
            assert!(error.to_string().contains("out of GPU memory"), "{error}");
        }
    });
}

#[test]
fn the_conformance_vectors_pass() {
    on_gpu(|| {
        let mut decoder = Decoder::new(&Gpu::open(0).unwrap(), 1).unwrap();
        let outcomes = conformance::run(|spectrum| decoder.decode_spectrum(spectrum)).unwrap();
        assert_eq!(outcomes.iter().filter(|outcome| outcome.passed).count(), 6);
    });
}

#[test]
fn the_gpu_writes_what_the_cpu_reads() {
    on_gpu(|| {
        let (gpu, values, options) = (Gpu::open(0).unwrap(), noise(2 * 33 * 80), WriteOptions::new(0.7));
        let encoded = hct::encode(&gpu, &values, &[2, 33, 80], &options).unwrap();
        let decoded = cpu::parse(&encoded.bytes, &ReadOptions::new()).unwrap().decode().unwrap();
        let change: f32 = decoded.iter().zip(&values).map(|(a, b)| (a - b).powi(2)).sum();
        let error = f64::from(change / values.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!((error - encoded.relative_error).abs() < 1e-5);
        assert!((error - cpu::encode(&values, &[66, 80], &options).unwrap().relative_error).abs() < 1e-5);

        for (value, cause) in [(2000.0, "does not fit"), (f32::MAX, "does not fit"), (f32::NAN, "NaN")] {
            let error = hct::encode(&gpu, &[value; 4096], &[64, 64], &options).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
}
