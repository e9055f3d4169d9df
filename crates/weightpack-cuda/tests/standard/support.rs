//! Sample data, and calls that check the bytes around each output.

use weightpack_cuda::Gpu;
use weightpack_cuda::standard::{Codec, Format, Item, ItemError};
pub use weightpack_testkit::gpu::scaled;
use weightpack_testkit::samples::{BF16, NOISE, Rng};

const GUARD: u8 = 0xa5;

pub type Decoded = Result<Vec<u8>, ItemError>;

pub fn codec() -> Codec {
    Codec::new(&Gpu::open(0).unwrap())
}

/// A number under `1 << most_log` whose logarithm is evenly spread.
pub fn spread(rng: &mut Rng, most_log: usize) -> usize {
    let log = rng.below(most_log + 1);
    rng.below(1 << log)
}

/// Words of a small vocabulary: short matches that copy from each other.
pub fn prose(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = Rng(seed);
    let mut word = |_| (0..2 + rng.below(12)).map(|_| b'a' + spread(&mut rng, 5) as u8).collect();
    let words: Vec<Vec<u8>> = (0..1024).map(&mut word).collect();
    std::iter::repeat_with(|| words[spread(&mut rng, 10)].iter().chain(b" "))
        .flatten()
        .copied()
        .take(len)
        .collect()
}

/// Stretches of weights, noise, prose and few values, between runs and copies of every length and distance.
pub fn mixture(seed: u64, len: usize) -> Vec<u8> {
    let (mut rng, mut data) = (Rng(seed), vec![0]);
    while data.len() < len {
        let (count, seed) = (1 + spread(&mut rng, 17).min(len / 3), rng.bits());
        match rng.below(6) {
            0 => data.extend(BF16.values(count / 2, seed)),
            1 => data.extend(NOISE.values(count, seed)),
            2 => data.extend(prose(seed, count)),
            3 => data.extend(NOISE.values(count, seed).iter().map(|byte| byte >> (seed % 8))),
            kind => {
                let (end, mut distances) = (data.len() + count, [1, 2, 3]);
                while data.len() < end {
                    distances[rng.below(3)] = 1 + spread(&mut rng, 20) % data.len();
                    for _ in 0..4 {
                        let distance = distances[rng.below(3)].min(data.len());
                        for _ in 0..3 + spread(&mut rng, if kind == 4 { 4 } else { 13 }) {
                            data.push(data[data.len() - distance]);
                        }
                        data.extend(NOISE.values(spread(&mut rng, 3), rng.bits()));
                    }
                }
            }
        }
    }
    data.truncate(len);
    data
}

/// Runs one batch of inputs with outputs of the given lengths, all on the device and at many alignments.
///
/// Each input ends its allocation, so a sanitizer sees any read past it.
pub fn run_guarded(
    codec: &Codec,
    cases: &[(&[u8], usize)],
    run: impl FnOnce(&mut [Item<'_>]) -> Vec<Result<usize, ItemError>>,
) -> Vec<Decoded> {
    let gpu = codec.gpu();
    let mut buffers = Vec::new();
    for (index, &(input, len)) in cases.iter().enumerate() {
        let (skew, start) = ((index + len) % 5, 16 + (3 * index + input.len()) % 17);
        let input = gpu.upload(&[&[GUARD; 4][..skew], input].concat()).unwrap();
        buffers.push((input, skew, gpu.upload(&vec![GUARD; start + len + 16]).unwrap(), start..start + len));
    }
    let mut items: Vec<_> = buffers
        .iter()
        .map(|(input, skew, out, range)| Item::new(input.slice(*skew..), out.slice(range.clone())))
        .collect();
    let results = run(&mut items);
    assert_eq!(results.len(), cases.len());
    let read = |(result, (_, _, out, range)): (
        Result<usize, _>,
        &(_, _, weightpack_cuda::DeviceBuffer, std::ops::Range<usize>),
    )| {
        let (bytes, end) = (out.to_vec().unwrap(), result.map_or(range.end, |len| range.start + len));
        assert!(
            bytes[..range.start].iter().chain(&bytes[end..]).all(|&byte| byte == GUARD),
            "a write left its output"
        );
        result.map(|_| bytes[range.start..end].to_vec())
    };
    results.into_iter().zip(&buffers).map(read).collect()
}

pub fn decode_all(codec: &Codec, format: Format, cases: &[(&[u8], usize)]) -> Vec<Decoded> {
    run_guarded(codec, cases, |items| {
        codec.decompress(format, items, &codec.gpu().new_stream().unwrap()).unwrap()
    })
}

pub fn decode(codec: &Codec, format: Format, input: &[u8], len: usize) -> Decoded {
    decode_all(codec, format, &[(input, len)]).remove(0)
}

/// Checks that each input decodes to its content, in one batch.
#[track_caller]
pub fn assert_decodes(codec: &Codec, format: Format, pairs: &[(Vec<u8>, Vec<u8>)]) {
    let cases: Vec<_> = pairs.iter().map(|(input, content)| (&input[..], content.len())).collect();
    for (index, (decoded, (_, content))) in
        decode_all(codec, format, &cases).into_iter().zip(pairs).enumerate()
    {
        let decoded = decoded.unwrap_or_else(|error| panic!("item {index}: {error}"));
        let difference = decoded.iter().zip(content).position(|(a, b)| a != b);
        assert_eq!((decoded.len(), difference), (content.len(), None), "item {index}");
    }
}

/// A libzstd frame. With a checksum it also declares no size, as when input is piped.
pub fn zstd_frame(content: &[u8], level: i32, checksum: bool) -> Vec<u8> {
    let mut compressor = zstd::bulk::Compressor::new(level).unwrap();
    compressor.include_checksum(checksum).unwrap();
    compressor.include_contentsize(!checksum).unwrap();
    compressor.compress(content).unwrap()
}

/// A libzstd frame of blocks of `block` bytes, which pass tables and offsets on.
pub fn zstd_small_blocks(content: &[u8], level: i32, block: usize, checksum: bool) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), level).unwrap();
    encoder.include_checksum(checksum).unwrap();
    encoder.set_pledged_src_size(Some(content.len() as u64)).unwrap();
    for part in content.chunks(block) {
        std::io::Write::write_all(&mut encoder, part)
            .and_then(|()| std::io::Write::flush(&mut encoder))
            .unwrap();
    }
    encoder.finish().unwrap()
}

pub fn lz4_frame(content: &[u8], info: lz4_flex::frame::FrameInfo, block: usize) -> Vec<u8> {
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new());
    for part in content.chunks(block) {
        std::io::Write::write_all(&mut encoder, part)
            .and_then(|()| std::io::Write::flush(&mut encoder))
            .unwrap();
    }
    encoder.finish().unwrap()
}

pub fn skippable(len: usize) -> Vec<u8> {
    [&[0x5a, 0x2a, 0x4d, 0x18], &(len as u32).to_le_bytes()[..], &vec![0x28; len]].concat()
}
