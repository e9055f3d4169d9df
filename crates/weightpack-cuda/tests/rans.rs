//! The kernels against the reference decoder.

use weightpack_cuda::Gpu;
use weightpack_cuda::rans::{self, Batch, Bounce, Decoder, Slot};
use weightpack_rans::layout::Part;
use weightpack_rans::{Chunk, Encoder, Isa};
use weightpack_testkit::gpu::{on_gpu, on_mock};
use weightpack_testkit::reference;
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng};

const GUARD: u8 = 0xa5;

fn encode(data: &[u8], width: usize) -> Option<Vec<u8>> {
    Encoder::new(Isa::best()).encode(data, width).map(<[u8]>::to_vec)
}

/// Decodes `range` of a chunk to an address that is `skew` past an aligned one, and checks the bytes around it.
fn decode(
    decoder: &Decoder,
    chunk: &Chunk<'_>,
    range: std::ops::Range<usize>,
    skew: usize,
) -> Option<Vec<u8>> {
    let (start, end) = (256 + skew, 256 + skew + range.len());
    let out = decoder.gpu().upload(&vec![GUARD; end + 64]).unwrap();
    let mut batch = Batch::new(decoder.gpu());
    batch.add_chunk(chunk, 0, [(range.start, out.slice(start..end))].into_iter()).unwrap();
    let failures = decoder.decode_once(chunk.payload(), &batch).unwrap();
    let bytes = out.to_vec().unwrap();
    assert!(bytes[..start].iter().chain(&bytes[end..]).all(|&byte| byte == GUARD), "a write left its target");
    failures.is_empty().then(|| bytes[start..end].to_vec())
}

#[test]
fn every_form_decodes_whole_and_in_part_at_any_alignment() {
    on_gpu(|| {
        let decoder = Decoder::new(&Gpu::open(0).unwrap()).unwrap();
        let mut rng = Rng(3);
        for (kind, count) in
            KINDS.iter().flat_map(|kind| [1024, 9 * 1024 + 5, 70_001].map(|count| (kind, count)))
        {
            let data = kind.values(count, 1);
            let Some(payload) = encode(&data, kind.1) else { continue };
            let chunk = Chunk::parse(&payload, data.len()).unwrap();
            let mut cases = vec![(0..data.len(), 0), (0..data.len(), 1 + rng.below(7)), (5..5, 0)];
            for most in [3, 100, 20_000] {
                let start = rng.below(data.len());
                cases.push((start..data.len().min(start + 1 + rng.below(most)), rng.below(16)));
            }
            for (range, skew) in cases {
                let decoded = decode(&decoder, &chunk, range.clone(), skew);
                assert!(
                    decoded.as_deref() == Some(&data[range.clone()]),
                    "{range:?} of {count} of {}",
                    kind.0
                );
            }
        }
    });
}

/// A split that the kernels have code of their own for.
#[derive(Debug)]
struct KnownSplit {
    width: usize,
    shift: u8,
    sign: bool,
    base: usize,
    /// The share of the values, in hundredths, that have one and the same symbol.
    peak: usize,
}

const KNOWN_SPLITS: [KnownSplit; 8] = [
    KnownSplit { width: 2, shift: 6, sign: true, base: 213, peak: 0 },
    KnownSplit { width: 2, shift: 7, sign: true, base: 101, peak: 0 },
    // On either side of the highest frequency for which words are looked up ahead of time.
    KnownSplit { width: 2, shift: 6, sign: true, base: 200, peak: 42 },
    KnownSplit { width: 2, shift: 7, sign: true, base: 90, peak: 70 },
    KnownSplit { width: 1, shift: 2, sign: true, base: 0, peak: 0 },
    KnownSplit { width: 1, shift: 1, sign: true, base: 19, peak: 0 },
    KnownSplit { width: 1, shift: 3, sign: false, base: 0, peak: 0 },
    KnownSplit { width: 1, shift: 2, sign: false, base: 11, peak: 0 },
];

impl KnownSplit {
    /// Values that no other split suits as well. One in 150 is random, so a block has more patches than lanes.
    fn values(&self, count: usize) -> Vec<u8> {
        let mut rng = Rng(7);
        let mut bytes = Vec::new();
        for _ in 0..count {
            let symbol = match rng.below(100) {
                share if share < self.peak => 5,
                _ => rng.below(32).min(rng.below(32)) & !usize::from(rng.below(2) == 0),
            };
            let top = (usize::from(self.sign) * rng.below(2)) << (8 * self.width - 1);
            let value = top | (self.base + symbol) << self.shift | rng.below(1 << self.shift);
            let value = if rng.below(150) == 0 { rng.bits() } else { value as u64 };
            bytes.extend(&value.to_le_bytes()[..self.width]);
        }
        bytes
    }

    fn is_of(&self, payload: &[u8], len: usize) -> bool {
        let chunk = Chunk::parse(payload, len).unwrap();
        matches!(chunk.parts(), [Part::Coded(coded)] if coded.split.shift == self.shift && coded.split.sign == self.sign)
    }
}

/// Decodes a chunk among too many other tasks for the kernel that takes small launches.
fn decode_in_a_crowd(decoder: &Decoder, chunk: &Chunk<'_>) -> Option<Vec<u8>> {
    let gpu = decoder.gpu();
    let crowd = gpu.allocate(16 * gpu.info().multiprocessors as usize).unwrap();
    let out = gpu.allocate(chunk.decoded_len()).unwrap();
    let mut batch = Batch::new(gpu);
    batch.add_chunk(chunk, 0, [(0, out.slice(..))].into_iter()).unwrap();
    for place in 0..crowd.len() {
        batch.add_copy(0, crowd.slice(place..place + 1)).unwrap();
    }
    let failures = decoder.decode_once(chunk.payload(), &batch).unwrap();
    failures.is_empty().then(|| out.to_vec().unwrap())
}

#[test]
fn known_splits_decode_alike_in_small_and_large_launches() {
    on_gpu(|| {
        let decoder = Decoder::new(&Gpu::open(0).unwrap()).unwrap();
        let (mut rng, mut refused) = (Rng(11), 0);
        for split in &KNOWN_SPLITS {
            // The last block has one group.
            let data = split.values(17 * 1024);
            let payload = encode(&data, split.width).unwrap();
            assert!(split.is_of(&payload, data.len()), "{split:?}");
            assert!(reference::chunk(&payload, data.len()).as_ref() == Some(&data));
            for damage in [None].into_iter().chain([(); 4].map(|()| Some(rng.below(payload.len())))) {
                let mut payload = payload.clone();
                if let Some(at) = damage {
                    payload[at] ^= 0x40;
                }
                let Ok(chunk) = Chunk::parse(&payload, data.len()) else { continue };
                let expected = reference::chunk(&payload, data.len());
                assert!(decode(&decoder, &chunk, 0..data.len(), 0) == expected, "{split:?}, {damage:?}");
                assert!(decode_in_a_crowd(&decoder, &chunk) == expected, "{split:?}, {damage:?}");
                refused += usize::from(expected.is_none());
            }
        }
        assert!(refused > 4);
    });
}

fn encode_known_splits() {
    let gpu = Gpu::open(0).unwrap();
    let data = KNOWN_SPLITS.each_ref().map(|split| split.values(17 * 1024));
    let sources = data.each_ref().map(|data| gpu.upload(data).unwrap());
    let mut slot = rans::Encoder::new(&gpu).unwrap().slot(data.len(), 512 << 10).unwrap();
    slot.submit(sources.iter().zip(&KNOWN_SPLITS).map(|(source, split)| (source.slice(..), split.width)))
        .unwrap();
    for ((payload, data), split) in slot.finish().unwrap().into_iter().zip(&data).zip(&KNOWN_SPLITS) {
        let rans::Payload { bytes, source_checksum } = payload.unwrap();
        let bytes = bytes.to_vec().unwrap();
        assert!(split.is_of(&bytes, data.len()) && source_checksum.confirms(data), "{split:?}");
        assert!(reference::chunk(&bytes, data.len()).as_ref() == Some(data), "{split:?}");
    }
}

#[test]
fn known_splits_encode_in_one_batch() {
    on_gpu(encode_known_splits);
}

#[test]
fn encoding_works_with_little_shared_memory() {
    on_mock(&[("MOCK_CUDA_SHARED", "65536")], encode_known_splits);
}

#[test]
fn damage_has_the_same_outcome_as_on_the_cpu() {
    on_gpu(|| {
        let decoder = Decoder::new(&Gpu::open(0).unwrap()).unwrap();
        let (mut rng, mut caught_by_kernel) = (Rng(5), 0);
        for kind in KINDS.iter().filter(|kind| kind.0 != NOISE.0) {
            let data = kind.values(2048, 2);
            let payload = encode(&data, kind.1).unwrap();
            let others: Vec<_> = (0..100).map(|_| rng.below(8 * payload.len())).collect();
            let every = if kind.0 == BF16.0 { 8 * payload.len() / 3 } else { 8 * payload.len().min(16) };
            for bit in (0..every).chain(others) {
                let mut damaged = payload.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                let Ok(chunk) = Chunk::parse(&damaged, data.len()) else { continue };
                let decoded = decode(&decoder, &chunk, 0..data.len(), 0);
                assert!(decoded == reference::chunk(&damaged, data.len()), "{}, bit {bit}", kind.0);
                caught_by_kernel += usize::from(decoded.is_none());
            }
        }
        assert!(caught_by_kernel > 1000);
    });
}

#[test]
fn input_that_has_nothing_to_do_with_its_tasks_stays_in_bounds() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let decoder = Decoder::new(&gpu).unwrap();
        let mut refused = 0;
        for kind in &KINDS {
            let data = kind.values(20 * 1024, 2);
            let Some(payload) = encode(&data, kind.1) else { continue };
            for input in [NOISE.values(payload.len(), 9), vec![0; payload.len()], vec![255; payload.len()]] {
                let out = gpu.allocate(data.len()).unwrap();
                let mut batch = Batch::new(&gpu);
                let chunk = Chunk::parse(&payload, data.len()).unwrap();
                batch.add_chunk(&chunk, 0, [(0, out.slice(..))].into_iter()).unwrap();
                refused += decoder.decode_once(&input, &batch).unwrap().len();
            }
        }
        assert_eq!(refused, 3 * (KINDS.len() - 2), "all but the stored and the constant chunk have streams");
    });
}

#[test]
fn a_slot_names_its_damaged_chunks_and_carries_on() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let mut slot = Decoder::new(&gpu).unwrap().slot(Slot::RESERVED + (32 << 10)).unwrap();
        let data = BF16.values(4096, 4);
        let payload = encode(&data, 2).unwrap();
        let stride = payload.len().next_multiple_of(32);
        // With four bytes to a target, the plan is too long for the slot.
        for (damaged, piece) in [(Some(1), data.len()), (None, data.len()), (Some(2), 4)] {
            let out = gpu.allocate(3 * data.len()).unwrap();
            let mut batch = Batch::new(&gpu);
            for number in 0..3 {
                let place = slot.input(number * stride..number * stride + payload.len()).unwrap();
                place.copy_from_slice(&payload);
                place[300] ^= u8::from(damaged == Some(number)) << 7;
                let target = |start| (start, out.slice(number * data.len() + start..).slice(..piece));
                let chunk = Chunk::parse(place, data.len()).unwrap();
                batch.add_chunk(&chunk, number * stride, (0..data.len()).step_by(piece).map(target)).unwrap();
            }
            slot.submit(&batch).unwrap();
            assert_eq!(slot.finish().unwrap(), Vec::from_iter(damaged));
            for (number, decoded) in out.to_vec().unwrap().chunks(data.len()).enumerate() {
                assert_eq!(decoded == data, damaged != Some(number));
            }
        }
    });
}

#[test]
fn pieces_of_any_length_arrive_through_slots_that_share_a_bounce_buffer() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let decoder = Decoder::new(&gpu).unwrap();
        let mut slots = [(); 2].map(|()| decoder.slot(2 << 20).unwrap());
        let mut bounce = Bounce::new(&gpu).unwrap();
        // The last length is of input that follows the pieces. The longest makes the slot's pinned memory grow.
        let cases = [
            [16, 16_384, 32, 5],
            [Bounce::PIECE_LEN, 16_400, 262_128, 0],
            [48, 48, 1, 0],
            [16, 0, 16, 300_000],
        ];
        let sent = Vec::from_iter(cases.iter().enumerate().map(|(number, [pieces @ .., rest])| {
            let input = NOISE.values(pieces.iter().sum::<usize>() + rest, number as u64);
            let (slot, out, mut at) = (&mut slots[number % 2], gpu.allocate(input.len()).unwrap(), 0);
            slot.finish().unwrap();
            for &len in pieces {
                bounce.piece().unwrap()[..len].copy_from_slice(&input[at..at + len]);
                slot.send_piece(&mut bounce, at..at + len).unwrap();
                at += len;
            }
            if *rest > 0 {
                slot.input(at..input.len()).unwrap().copy_from_slice(&input[at..]);
            }
            let mut batch = Batch::new(&gpu);
            batch.add_copy(0, out.slice(..)).unwrap();
            slot.submit(&batch).unwrap();
            (input, out)
        }));
        for (slot, (input, _)) in slots.iter_mut().zip(&sent[2..]) {
            assert!(slot.received().unwrap() == *input);
        }
        assert!(sent.iter().all(|(input, out)| out.to_vec().unwrap() == *input));
    });
}

#[test]
fn copies_work_at_every_pair_of_alignments() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let input = NOISE.values(20_000, 6);
        let out = gpu.allocate(1 << 20).unwrap();
        let (mut batch, mut expected) = (Batch::new(&gpu), vec![GUARD; out.len()]);
        out.slice(..).write(&expected).unwrap();
        for (case, len) in
            (0..17 * 16).map(|case| (case, [0, 1, 15, 16, 700, 2000][case % 6])).chain([(272, 19_000)])
        {
            let (from, to) = (case % 17, case * 2048 + case / 17);
            batch.add_copy(from, out.slice(to..to + len)).unwrap();
            expected[to..to + len].copy_from_slice(&input[from..from + len]);
        }
        Decoder::new(&gpu).unwrap().decode_once(&input, &batch).unwrap();
        assert!(out.to_vec().unwrap() == expected);
    });
}

#[test]
fn what_the_gpu_encodes_is_valid_and_about_as_small() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let mut slot = rans::Encoder::new(&gpu).unwrap().slot(4, 2 << 20).unwrap();
        let mut declined = Vec::new();
        for kind in &KINDS {
            let data = [1023, 1024, 9 * 1024 + 5, 150_001].map(|count| kind.values(count, count as u64));
            let sources = data.each_ref().map(|data| gpu.upload(data).unwrap());
            slot.submit(sources.iter().map(|source| (source.slice(..), kind.1))).unwrap();
            let payloads = slot.finish().unwrap();
            assert!(payloads[0].is_none());
            for (data, payload) in data.iter().zip(&payloads) {
                let Some(rans::Payload { bytes, source_checksum }) = payload else { continue };
                let bytes = bytes.to_vec().unwrap();
                assert!(
                    reference::chunk(&bytes, data.len()).as_ref() == Some(data),
                    "{} of {}",
                    data.len(),
                    kind.0
                );
                assert!(bytes.len() < data.len() && source_checksum.confirms(data));
                // The last values are in no whole group, unless their count is a multiple of 1,024.
                for changed in [0, data.len() - 5, data.len() - 1] {
                    let mut other = data.clone();
                    other[changed] ^= 1;
                    assert!(!source_checksum.confirms(&other));
                }
            }
            let Some(payload) = payloads[3] else {
                declined.push(kind.0);
                continue;
            };
            let on_cpu = encode(&data[3], kind.1).unwrap();
            let is_same_form = on_cpu[..2] == [1, 2] && on_cpu[3] == 31;
            assert!(!is_same_form || payload.bytes.len() < on_cpu.len() + data[3].len() / 500, "{}", kind.0);
        }
        assert_eq!(declined, ["noise", "f64", "ramp"]);
    });
}

#[test]
fn chunks_that_overflow_the_encoders_scratch_are_declined() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let mut slot = rans::Encoder::new(&gpu).unwrap().slot(4, 2 << 20).unwrap();
        // One block is full of misfits, and one of symbols that cost 12 bits each.
        let mut misfits = BF16.values(131_072, 1);
        misfits[..2000].fill(0x7f);
        let mut rare = vec![1u8; 384 << 10];
        rare[..16_384]
            .iter_mut()
            .enumerate()
            .for_each(|(index, byte)| *byte = index as u8 % 31 * u8::from(index % 16 != 0));
        let sources = [&misfits, &rare].map(|data| gpu.upload(data).unwrap());
        slot.submit([(sources[0].slice(..), 2), (sources[1].slice(..), 1), (sources[0].slice(2..), 2)])
            .unwrap();
        assert!(slot.finish().unwrap().iter().all(Option::is_none));
    });
}
