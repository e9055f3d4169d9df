//! Layer blobs.

use half::{bf16, f16};
use weightpack_cuda::blob::{self, Error, Float, Header};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{NOISE, Rng};

use crate::support::*;

fn layer(len: usize) -> Vec<u8> {
    let mut rng = Rng(1);
    (0..len).map(|_| (rng.bell() * 30.0) as i8 as u8).collect()
}

fn assemble(words: &[u32], rest: &[u8], payload: &[u8]) -> Vec<u8> {
    [b"DTSZ", bytemuck::cast_slice(words), rest, payload].concat()
}

#[test]
fn both_headers_and_both_encoders_decode_every_way() {
    on_gpu(|| {
        let (codec, values) = (codec(), layer(300 * 256));
        let (gpu, stream, payload) =
            (codec.gpu(), codec.gpu().new_stream().unwrap(), zstd_frame(&values, 9, false));
        let on_device = gpu.upload(&values).unwrap();
        let blobs = [
            (assemble(&[1, 300, 256, 76_800, payload.len() as u32, 9, 77], &[0; 16], &payload), 48),
            (blob::encode(&values, 300, 256, 3).unwrap(), 21),
            (blob::encode_on_gpu(&codec, &values[..], 300, 256, &stream).unwrap(), 21),
            (blob::encode_on_gpu(&codec, on_device.slice(..), 300, 256, &stream).unwrap(), 21),
        ];
        for (packed, header_len) in blobs {
            let payload = &packed[header_len..];
            assert!(
                header_len == 48
                    || packed == assemble(&[300, 256, 76_800, payload.len() as u32], &[0], payload)
            );
            assert!(zstd::decode_all(payload).unwrap() == values);
            let (header, decoded) = blob::decode(&packed, values.len()).unwrap();
            assert!(
                (header.rows, header.cols, header.header_len) == (300, 256, header_len) && decoded == values
            );
            assert_eq!(Header::parse(&packed[..Header::MAX_START_LEN], packed.len() as u64), Ok(header));

            let (mut host, device) = (vec![0; values.len()], gpu.allocate(values.len()).unwrap());
            assert_eq!(blob::decode_on_gpu(&codec, &packed[..], &mut host[..], &stream), Ok(header));
            let resident = gpu.upload(&packed).unwrap();
            assert_eq!(
                blob::decode_on_gpu(&codec, resident.slice(..), device.slice(..), &stream),
                Ok(header)
            );
            assert!(host == values && device.to_vec().unwrap() == values);
        }
    });
}

#[test]
fn scales_round_as_on_the_cpu() {
    on_gpu(|| {
        let (codec, mut rng) = (codec(), Rng(2));
        let stream = codec.gpu().new_stream().unwrap();
        for (rows, columns) in [(0, 5), (1, 1), (4097, 1), (3, 4099), (scaled(101, 4001), 1023)] {
            let values = NOISE.values(rows * columns, 1);
            let scales: Vec<_> =
                (0..rows).map(|_| rng.bell() * 2f32.powi(rng.below(40) as i32 - 28)).collect();
            let packed = blob::encode(&values, rows as u32, columns as u32, 1).unwrap();
            for float in [Float::F16, Float::Bf16] {
                let out = codec.gpu().allocate(2 + 2 * values.len()).unwrap();
                blob::decode_scaled_on_gpu(&codec, &packed[..], &scales, float, out.slice(2..), &stream)
                    .unwrap();
                let product =
                    |(index, &value): (usize, &u8)| match f32::from(value as i8) * scales[index / columns] {
                        exact if float == Float::F16 => f16::from_f32(exact).to_le_bytes(),
                        exact => bf16::from_f32(exact).to_le_bytes(),
                    };
                let expected: Vec<_> = values.iter().enumerate().flat_map(product).collect();
                assert!(out.slice(2..).to_vec().unwrap() == expected, "{rows} by {columns} as {float:?}");
            }
        }
    });
}

#[test]
fn sizes_that_disagree_are_refused_by_name() {
    on_gpu(|| {
        let codec = codec();
        let (stream, out) = (codec.gpu().new_stream().unwrap(), codec.gpu().allocate(999).unwrap());
        let (sized, piped) = (zstd_frame(&layer(60), 3, false), zstd_frame(&layer(60), 3, true));
        let short =
            |rows, len, payload: &[u8]| assemble(&[rows, 10, len, payload.len() as u32], &[0], payload);
        let good = short(6, 60, &sized);
        let cases = [
            (short(7, 60, &sized), "decoded size is 60, but rows times columns is 70"),
            (short(1 << 31, 0, &sized), "decoded size is 0, but rows times columns is 21474836480"),
            (short(7, 70, &sized), "decoded size is 70, but the length of the payload's content is 60"),
            (short(7, 70, &piped), "decoded size is 70, but the length of the payload's content is 60"),
            (short(5, 50, &piped), "decoded size is 50, but its payload holds more"),
            (short(6, 60, &sized[..30]), "cut short"),
            (good[..40].to_vec(), "but the payload's length is 19"),
            (good[..22].to_vec(), "no Zstandard frame starts at byte 21 or 48"),
            (assemble(&[6, 10, 60, sized.len() as u32], &[3], &sized), "dtype is 3"),
            (assemble(&[2, 6, 10, 60, sized.len() as u32], &[0; 24], &sized), "version is 2"),
            (sized.clone(), "not a layer blob"),
        ];
        for (packed, message) in cases {
            let errors = [
                blob::decode(&packed, 999).unwrap_err(),
                blob::decode_on_gpu(&codec, &packed[..], out.slice(..), &stream).unwrap_err(),
            ];
            assert!(
                errors.iter().all(|error| error.to_string().contains(message)),
                "{errors:?} lack {message}"
            );
        }

        let wrong = |what, needed, given| Some(Error::WrongLength { what, needed, given });
        let scale = |scales, out| {
            blob::decode_scaled_on_gpu(&codec, &good[..], scales, Float::F16, out, &stream).err()
        };
        assert_eq!(scale(&[1.0; 5], out.slice(..)), wrong("scales", 6, 5));
        assert_eq!(scale(&[1.0; 6], out.slice(..119)), wrong("bytes of output", 120, 119));
        assert_eq!(scale(&[1.0; 6], out.slice(1..)), Some(Error::Misaligned));
        assert_eq!(blob::encode(&[0; 5], 2, 3, 1).err(), wrong("values", 6, 5));
        assert_eq!(blob::encode(&[], 1 << 16, 1 << 16, 1), Err(Error::TooLarge));
    });
}

#[test]
fn a_small_blob_of_a_huge_layer_is_refused_by_its_header() {
    on_gpu(|| {
        let (codec, blocks) = (codec(), [2, 0, 0x10, 7].repeat((1 << 15) - 2));
        let payload = [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x38], &blocks[..], &[3, 0, 0x10, 7]].concat();
        let (stated, limit) = ((1 << 32) - (1 << 17), 1 << 30);
        let packed = assemble(&[(1 << 15) - 1, 1 << 17, stated as u32, payload.len() as u32], &[0], &payload);
        assert_eq!(blob::decode(&packed, limit), Err(Error::OutputTooLarge { stated, limit }));
        assert_eq!(
            blob::decode_on_gpu(&codec, &packed[..], &mut [0; 9][..], &codec.gpu().default_stream()),
            Err(Error::WrongLength { what: "bytes of output", needed: stated, given: 9 })
        );
    });
}
