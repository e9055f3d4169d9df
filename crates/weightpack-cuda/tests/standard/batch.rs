//! Host and device memory, streams, threads and scratch.

use lz4_flex::frame::{BlockMode, BlockSize, FrameInfo};
use weightpack_cuda::standard::{Codec, Format, Input, Item, ItemError, Output, compress_bound};
use weightpack_cuda::{Error, Gpu};
use weightpack_testkit::gpu::{on_gpu, on_mock};
use weightpack_testkit::samples::{BF16, NOISE};

use crate::support::*;

const LIMIT: usize = Codec::MIN_SCRATCH_LIMIT;

/// Runs a batch whose items take turns at the four pairings of host and device. No format means compression.
fn run_mixed(codec: &Codec, format: Option<Format>, cases: &[(&[u8], usize)]) -> Vec<Decoded> {
    let (gpu, stream) = (codec.gpu(), codec.gpu().new_stream().unwrap());
    let mut buffers: Vec<_> = cases
        .iter()
        .map(|&(input, len)| (input, gpu.upload(input).unwrap(), vec![0; len], gpu.allocate(len).unwrap()))
        .collect();
    let mut items = Vec::new();
    for (index, (input, device_input, output, device_output)) in buffers.iter_mut().enumerate() {
        let input = if index & 1 == 0 { Input::Host(input) } else { device_input.slice(..).into() };
        items.push(Item::new(
            input,
            if index & 2 != 0 { Output::Host(output) } else { device_output.slice(..).into() },
        ));
    }
    let results = match format {
        Some(format) => codec.decompress(format, &mut items, &stream),
        None => codec.compress(&mut items, &stream),
    };
    let output = |index: usize| {
        if index & 2 != 0 { buffers[index].2.clone() } else { buffers[index].3.to_vec().unwrap() }
    };
    results
        .unwrap()
        .into_iter()
        .enumerate()
        .map(|(index, result)| result.map(|len| output(index)[..len].to_vec()))
        .collect()
}

#[test]
fn host_and_device_items_mix_and_a_bad_one_fails_alone() {
    on_gpu(|| {
        let contents: Vec<_> =
            (0..40).map(|index| BF16.values([0, 100, 3000, 50_000, 700][index % 5], index as u64)).collect();
        let cases: Vec<_> =
            contents.iter().map(|content| (&content[..], compress_bound(content.len()))).collect();
        let codec = codec().scratch_limit(LIMIT);
        let frames: Vec<_> = run_mixed(&codec, None, &cases).into_iter().map(Result::unwrap).collect();
        let blocks = contents.iter().map(|content| lz4_flex::block::compress(content)).collect();
        for (format, inputs) in [(Format::Zstd, frames), (Format::Lz4Block, blocks)] {
            let mut cases: Vec<_> = inputs
                .iter()
                .zip(&contents)
                .map(|(input, content)| (&input[..], content.len() + 9))
                .collect();
            let mut expected: Vec<_> = contents.iter().cloned().map(Ok).collect();
            (cases[2].0, expected[2]) = (&inputs[2][..99], Err(ItemError::Truncated(format)));
            (cases[7].1, expected[7]) = (5999, Err(ItemError::OutputTooLarge { limit: 5999 }));
            (cases[9].0, expected[9]) = (&[], Err(ItemError::Truncated(format)));
            assert!(run_mixed(&codec, Some(format), &cases) == expected, "{format}");
            assert!(run_mixed(&codec, Some(format), &[]).is_empty());
        }
    });
}

#[test]
fn long_inputs_and_large_batches_pass_through_a_small_limit() {
    // The mock has no memory for more than the limit and the test's own buffers.
    let body = || {
        let codec = codec().scratch_limit(LIMIT);
        let content =
            [prose(1, 2 << 20), NOISE.values(2 << 20, 1), prose(1, 300_000), BF16.values(200_000, 1)]
                .concat();
        let zstd = [skippable(3 << 20), zstd_small_blocks(&content, 6, 20_000, true)].concat();
        let info = FrameInfo::new()
            .block_mode(BlockMode::Linked)
            .block_size(BlockSize::Max64KB)
            .content_checksum(true);
        for (format, input) in
            [(Format::Zstd, zstd), (Format::Lz4Frame, lz4_frame(&content, info, usize::MAX))]
        {
            let decoded = run_mixed(&codec, Some(format), &[(&input[..], content.len()); 2]);
            assert!(decoded.iter().all(|decoded| decoded.as_ref() == Ok(&content)), "{format}");
            let cut = [Input::Host(&input[..input.len() - 9])];
            let lens = codec.decompressed_lens(format, &cut, &codec.gpu().default_stream()).unwrap();
            assert_eq!(lens, [Err(ItemError::Truncated(format))]);
        }
        let frame = zstd_frame(b"one of very many", 1, false);
        let decoded = run_mixed(&codec, Some(Format::Zstd), &vec![(&frame[..], 16); 2500]);
        assert_eq!(decoded, vec![Ok(b"one of very many".to_vec()); 2500]);
        assert!((LIMIT / 2..=LIMIT).contains(&codec.scratch_len()), "{}", codec.scratch_len());
        codec.release_scratch();
        assert_eq!(codec.scratch_len(), 0);
    };
    if weightpack_testkit::gpu::is_real() {
        body()
    } else {
        on_mock(&[("MOCK_CUDA_MEMORY", "27000000")], body)
    }
}

#[test]
fn what_cannot_be_split_to_fit_the_limit_is_refused() {
    on_gpu(|| {
        let (codec, content) = (codec(), NOISE.values(2 << 20, 1));
        let frame = lz4_frame(&content, FrameInfo::new().block_size(BlockSize::Max4MB), usize::MAX);
        for (format, input) in
            [(Format::Lz4Block, lz4_flex::block::compress(&content)), (Format::Lz4Frame, frame)]
        {
            let cases = [(&input[..], content.len()); 4];
            assert!(run_mixed(&codec, Some(format), &cases) == vec![Ok(content.clone()); 4]);
            let refused = Err(ItemError::ScratchLimit { limit: LIMIT });
            let expected = [refused.clone(), Ok(content.clone()), refused.clone(), refused];
            assert!(
                run_mixed(&codec.clone().scratch_limit(LIMIT), Some(format), &cases) == expected,
                "{format}"
            );
        }
    });
}

#[test]
fn threads_share_a_codec_and_calls_follow_their_stream() {
    on_gpu(|| {
        let codec = codec();
        let work = |seed| {
            let (gpu, stream, content) = (codec.gpu(), codec.gpu().new_stream().unwrap(), prose(seed, 9000));
            let frame = gpu.upload(&zstd_frame(&content, 3, true)).unwrap();
            let input = gpu.allocate(frame.len()).unwrap();
            for _ in 0..scaled(5, 50) {
                let mut output = vec![0; content.len()];
                stream.copy(frame.slice(..), input.slice(..)).unwrap();
                let results = codec.decompress(
                    Format::Zstd,
                    &mut [Item::new(input.slice(..), &mut output[..])],
                    &stream,
                );
                assert!(results.unwrap() == [Ok(9000)] && output == content);
                stream.fill(input.slice(..), 0).unwrap();
            }
        };
        work(0);
        let for_one = codec.scratch_len();
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!((1..=4 * for_one).contains(&codec.scratch_len()));
    });
}

#[test]
fn another_gpus_memory_and_a_full_gpu_are_errors() {
    on_mock(&[("MOCK_CUDA_MEMORY", "1000000")], || {
        let (codec, other) = (codec(), Gpu::open(1).unwrap());
        let (stream, foreign) = (codec.gpu().default_stream(), other.allocate(9).unwrap());
        assert_eq!(
            codec.compress(&mut [Item::new(&b"a"[..], foreign.slice(..))], &stream),
            Err(Error::WrongDevice(0))
        );
        assert_eq!(codec.compress(&mut [], &other.default_stream()), Err(Error::WrongDevice(0)));

        let (content, mut output) = (vec![0; 1 << 20], [0; 999]);
        let result = codec.compress(&mut [Item::new(&content[..], &mut output[..])], &stream);
        assert!(matches!(result, Err(Error::OutOfMemory { .. })) && codec.scratch_len() == 0);
        assert!(
            codec.compress(&mut [Item::new(&content[..99], &mut output[..])], &stream).unwrap()[0].is_ok()
        );
    });
}
