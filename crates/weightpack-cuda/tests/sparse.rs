//! The sparse codec on the GPU, against the CPU's.

use twox_hash::XxHash3_64;
use weightpack_cuda::rans::{self, Slot};
use weightpack_cuda::sparse::{Batch, Decoder, Encoder, Versions};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Gpu};
use weightpack_rans::Isa;
use weightpack_rans::filter::digest;
use weightpack_rans::sparse::{CLASSES, Changes, Layout, SparseEncoder, write_payload};
use weightpack_testkit::gpu::{on_gpu, scaled};
use weightpack_testkit::samples::{NOISE, Rng};

const GUARD: u8 = 0xa5;

struct Case {
    layout: Layout,
    old: Vec<u8>,
    new: Vec<u8>,
    /// How far both versions lie from an aligned address.
    skew: usize,
}

impl Case {
    /// One value in `rarity` moves by up to `reach` steps, and the smaller ones by more.
    fn new(layout: Layout, count: usize, rarity: usize, reach: usize, skew: usize) -> Self {
        let mut rng = Rng((count + rarity) as u64);
        let width = layout.width();
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let smallness = rng.bits().trailing_zeros().min(12);
            let sign = (rng.bits() as u32 & 1) << (8 * width - 1);
            let fraction = rng.below(1 << layout.class_shift()) as u32;
            let value = sign | (14 - smallness) << layout.class_shift() | fraction;
            let step = (1 + rng.below(reach << (smallness / 3))) as u32;
            let moved = match rng.below(2 * (rarity >> smallness).max(1)) {
                0 => value.wrapping_add(step),
                1 => value.wrapping_sub(step),
                _ => value,
            };
            old.extend(&value.to_le_bytes()[..width]);
            new.extend(&moved.to_le_bytes()[..width]);
        }
        Self { layout, old, new, skew }
    }

    fn payload(&self) -> Vec<u8> {
        let mut payload = Vec::new();
        SparseEncoder::new(Isa::best()).encode(self.layout, &self.old, &self.new, &mut payload);
        payload
    }

    /// The bytes end where the buffer does, so that a sanitizer sees any access past them.
    fn upload(&self, gpu: &Gpu, bytes: &[u8]) -> DeviceBuffer {
        gpu.upload(&[&vec![GUARD; self.skew], bytes].concat()).unwrap()
    }

    fn within<'a>(&self, buffer: &'a DeviceBuffer) -> DeviceSlice<'a> {
        buffer.slice(self.skew..)
    }
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for layout in Layout::ALL {
        let long = scaled(9000, (1 << 20) / layout.width());
        for (count, rarity, reach, skew) in [
            (long, 300, 1, 0),
            (long - 37, 20, 3, 0),
            (2048, 1, 2, 0),
            (1500, 50, 1, 3),
            (70, 30, 1, 8),
            (1, 1, 1, 0),
        ] {
            cases.push(Case::new(layout, count, rarity, reach, skew));
        }
        // The largest steps, in a long run of zeros, and no change at all.
        let old = vec![0; 40_000];
        let mut new = old.clone();
        new[..8].copy_from_slice(&[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]);
        new[39_999] = 0x80;
        cases.push(Case { layout, old: old.clone(), new, skew: 0 });
        cases.push(Case { layout, new: old.clone(), old, skew: 0 });
        cases.push(Case { layout, old: NOISE.values(4000, 1), new: NOISE.values(4000, 2), skew: 0 });
    }
    // A gap too long for one word of a list. Then lists that end at each place of a page, fill their last, and overflow.
    let zeros = vec![0; 70_000];
    let mut new = zeros.clone();
    new[69_000] = 1;
    cases.push(Case { layout: Layout::E4M3, old: zeros, new, skew: 0 });
    for changes in 12..32 {
        let mut new = vec![0; 2048];
        new[..changes].fill(1);
        cases.push(Case { layout: Layout::E4M3, old: vec![0; 2048], new, skew: 0 });
    }
    cases
}

/// Applies each payload to its case's old bytes, all in one launch.
fn apply_on_gpu(gpu: &Gpu, cases: &[(&Case, Vec<u8>)]) -> Vec<Vec<u8>> {
    let buffers = Vec::from_iter(cases.iter().map(|(case, _)| case.upload(gpu, &case.old)));
    let len: usize = cases.iter().map(|(_, payload)| payload.len() + 32 + Batch::PLAN_LEN).sum();
    let mut slot = rans::Decoder::new(gpu).unwrap().slot(len + Slot::RESERVED).unwrap();
    slot.input(0..len).unwrap().fill(0xff);
    let mut batch = Batch::new(gpu);
    let mut used = 0;
    for ((case, payload), buffer) in cases.iter().zip(&buffers) {
        slot.input(used..used + payload.len()).unwrap().copy_from_slice(payload);
        batch.add(&Changes::parse(payload, case.old.len()).unwrap(), used, case.within(buffer)).unwrap();
        used += payload.len().next_multiple_of(32);
    }
    let decoder = Decoder::new(gpu).unwrap();
    let mut companion = rans::Batch::new(gpu);
    let staged = decoder.stage(&batch, &mut slot, &mut companion, used).unwrap();
    slot.submit(&companion).unwrap();
    staged.apply(&slot).unwrap();
    slot.finish().unwrap();

    let mut results = Vec::new();
    for ((case, _), buffer) in cases.iter().zip(&buffers) {
        let mut guard = buffer.to_vec().unwrap();
        results.push(guard.split_off(case.skew));
        assert!(guard.iter().all(|&byte| byte == GUARD));
    }
    results
}

#[test]
fn the_gpu_applies_what_the_cpu_encodes() {
    on_gpu(|| {
        let cases = cases();
        let payloads = Vec::from_iter(cases.iter().map(|case| (case, case.payload())));
        for (number, found) in apply_on_gpu(&Gpu::open(0).unwrap(), &payloads).iter().enumerate() {
            assert!(*found == cases[number].new, "case {number}");
        }
    });
}

#[test]
fn any_streams_give_what_they_do_on_the_cpu() {
    on_gpu(|| {
        let mut rng = Rng(5);
        let cases = Layout::ALL.map(|layout| Case::new(layout, 2500, 1, 1, 0));
        let mut payloads = Vec::new();
        for case in cases.iter().cycle().take(scaled(60, 2000)) {
            // Thinner noise has longer runs of zeros, and so larger numbers.
            let thinning = rng.below(6);
            let mut noise = || {
                let len = rng.below(40);
                Vec::from_iter((0..len).map(|_| (0..=thinning).fold(0xff, |byte, _| byte & rng.bits() as u8)))
            };
            let streams: [[Vec<u8>; 2]; CLASSES] = std::array::from_fn(|_| [noise(), noise()]);
            let mut payload = Vec::new();
            write_payload(
                case.layout,
                &streams.each_ref().map(|[main, second]| [&main[..], second]),
                &mut payload,
            );
            payloads.push((case, payload));
        }
        // A dense class of order 31, whose first code stands for a number of 33 bits.
        let mut streams = [[&[][..]; 2]; CLASSES];
        streams[14][0] = &[0xbf, 0xff, 0xff, 0xff, 0xff];
        let mut payload = Vec::new();
        write_payload(Layout::F32, &streams, &mut payload);
        payloads.push((&cases[Layout::F32 as usize], payload));

        let mut changed = 0;
        for ((case, payload), found) in payloads.iter().zip(apply_on_gpu(&Gpu::open(0).unwrap(), &payloads)) {
            let mut expected = case.old.clone();
            Changes::parse(payload, expected.len()).unwrap().apply(Isa::best(), &mut expected);
            assert!(found == expected, "{payload:?}");
            changed += usize::from(found != case.old);
        }
        assert!(changed > payloads.len() / 2);
    });
}

#[test]
fn the_gpu_encodes_to_the_same_bytes_and_sums() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let cases = cases();
        let buffers = Vec::from_iter(
            cases.iter().map(|case| [&case.old, &case.new].map(|bytes| case.upload(&gpu, bytes))),
        );
        let versions = cases.iter().zip(&buffers).map(|(case, [old, new])| Versions {
            old: case.within(old),
            new: case.within(new),
            layout: case.layout,
        });
        let encoder = Encoder::new(&gpu).unwrap();
        let mut out = vec![1, 2, 3];
        let (encoded, confirmation) =
            encoder.encode(encoder.workspace().unwrap(), &Vec::from_iter(versions), &mut out).unwrap();
        confirmation.wait().unwrap();
        let mut kept = 0;
        for (number, (case, encoded)) in cases.iter().zip(encoded).enumerate() {
            assert_eq!(encoded.checksum, XxHash3_64::oneshot(&case.new), "case {number}");
            assert_eq!(encoded.base_digest, digest(Isa::best(), &case.old), "case {number}");
            let expected = Some(case.payload()).filter(|payload| payload.len() <= case.new.len() * 5 / 8);
            kept += usize::from(expected.is_some());
            assert!(encoded.payload.map(|range| out[range].to_vec()) == expected, "case {number}");
        }
        assert!((cases.len() / 2..cases.len()).contains(&kept));
    });
}
