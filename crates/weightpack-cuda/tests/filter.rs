//! The filters on the CPU and the GPU, against the reference decoder.

use weightpack_cuda::filter::{Batch, Filters};
use weightpack_cuda::rans::{self, Decoder, Slot};
use weightpack_cuda::{DeviceBuffer, Gpu};
use weightpack_rans::Isa;
use weightpack_rans::filter::{Filter, FilterEncoder, Filtered, Grid, Number, Records, digest};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::matrices::{DTYPES, add_specials, encode, tuned, weights};
use weightpack_testkit::reference;
use weightpack_testkit::samples::{NOISE, Rng};

const GUARD: u8 = 0xa5;

#[derive(PartialEq)]
struct Case {
    name: String,
    payload: Vec<u8>,
    base: Vec<u8>,
    len: usize,
    /// What it must decode to, unless it is lossy.
    exact: Option<Vec<u8>>,
}

impl Case {
    fn expected(&self, payload: &[u8]) -> Option<Vec<u8>> {
        reference::filtered(payload, self.len, (!self.base.is_empty()).then_some(&self.base))
    }

    fn on_cpu(&self, isa: Isa, payload: &[u8]) -> Option<Vec<u8>> {
        let mut out = vec![0; self.len];
        Filtered::parse(payload, self.len)
            .and_then(|chunk| chunk.decode(isa, &self.base, &mut out))
            .ok()
            .map(|()| out)
    }
}

/// Every filter on every type, with `count` values that start and end inside rows.
fn cases(isa: Isa, count: usize) -> Vec<Case> {
    let numbers = [
        Number::BF16,
        Number::F16,
        Number::F32,
        Number::E5M2,
        Number::E4M3,
        Number::integer(1),
        Number::integer(4),
    ];
    let (mut encoder, mut cases) = (FilterEncoder::new(isa), Vec::new());
    let mut add = |name: String, payload: &[u8], base: &[u8], data: &[u8]| {
        let exact = (!name.starts_with("lossy")).then(|| data.to_vec());
        cases.push(Case { name, payload: payload.to_vec(), base: base.to_vec(), len: data.len(), exact });
    };
    for (dtype, number) in DTYPES.into_iter().zip(numbers) {
        let grid = Grid::new(number, 100, 37..37 + count as u64);
        for lean in [0.0, 1.0] {
            let mut data = encode(&weights(count / 100 + 2, 100, lean, 1)[37..][..count], dtype);
            if let Some(payload) = encoder.lossy(&data, grid, count * if lean > 0.0 { 8 } else { 3 } / 8) {
                add(format!("lossy {dtype}"), payload, &[], &data);
            }
            add_specials(&mut data, number.width(), 2);
            add(format!("offsets of {dtype}"), encoder.offsets(&data, grid), &[], &data);
        }
        let mut original = weights(count / 100 + 2, 100, 0.0, 3)[37..][..count].to_vec();
        original[50..90].fill(0.0);
        for (by, low_byte) in [(0.0, 255), (1e-6, 255), (3e-3, 255), (3e-3, 0), (1e3, 255)] {
            let (mut base, mut data) = (encode(&original, dtype), encode(&tuned(&original, by, 4), dtype));
            add_specials(&mut base, number.width(), 5);
            add_specials(&mut data, number.width(), 6);
            data.iter_mut().step_by(number.width()).for_each(|byte| *byte &= low_byte);
            add(
                format!("difference of {by} in {dtype}"),
                encoder.difference(&data, &base, grid),
                &base,
                &data,
            );
        }
    }
    for (len, scales) in [(18, 0..2), (34, 0..2), (210, 208..210), (7, 3..4)] {
        let data: Vec<_> = NOISE.values(count / len * len, 7).iter().map(|byte| byte % 9).collect();
        add(
            format!("records of {len}"),
            encoder.records(&data, &Records { len, scales }).unwrap(),
            &[],
            &data,
        );
    }
    cases
}

fn damaged(payload: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut payload = payload.to_vec();
    // The filter's own fields come first.
    let reach = [14, 60, 400, usize::MAX][rng.below(4)].min(payload.len());
    let at = rng.below(reach);
    payload[at] ^= 1 << rng.below(8);
    payload
}

#[test]
fn every_instruction_set_writes_and_reads_what_the_reference_reads() {
    for count in [250, 20_003] {
        let all = cases(Isa::best(), count);
        assert!(Isa::available().all(|isa| cases(isa, count) == all));
        for case in &all {
            let expected = case.expected(&case.payload);
            assert!(expected.is_some() && (case.exact.is_none() || case.exact == expected), "{}", case.name);
            assert!(Isa::available().all(|isa| case.on_cpu(isa, &case.payload) == expected), "{}", case.name);
        }
    }
}

#[test]
fn the_cases_reach_flipped_signs_dropped_bits_and_every_lossy_type() {
    let all = cases(Isa::best(), 20_003);
    let count = |wanted: fn(&Filter) -> bool| {
        all.iter().filter(|case| wanted(Filtered::parse(&case.payload, case.len).unwrap().filter())).count()
    };
    assert_eq!(
        count(|f| matches!(f, Filter::Offsets(f) if usize::from(f.sign) + 1 < 8 * f.grid.number().width())),
        5
    );
    assert!(count(|f| matches!(f, Filter::Difference(f) if f.low > 0 && !f.spare.is_empty())) >= 3);
    assert_eq!(count(|f| matches!(f, Filter::Lossy(_))), 6);
}

#[test]
fn the_cpu_takes_damaged_payloads_as_the_reference_does() {
    let mut rng = Rng(8);
    for case in cases(Isa::best(), 1500) {
        for _ in 0..60 {
            let payload = damaged(&case.payload, &mut rng);
            assert!(case.on_cpu(Isa::best(), &payload) == case.expected(&payload), "{}", case.name);
        }
    }
}

struct Bench {
    filters: Filters,
    slot: Slot,
    scratch: DeviceBuffer,
}

impl Bench {
    fn new() -> Self {
        let gpu = Gpu::open(0).unwrap();
        let slot = Decoder::new(&gpu).unwrap().slot(256 << 10).unwrap();
        Self { filters: Filters::new(&gpu).unwrap(), slot, scratch: gpu.allocate(128 << 10).unwrap() }
    }

    /// Decodes a range to an address that is `skew` past an aligned one, and checks the bytes around it.
    fn decode(
        &mut self,
        case: &Case,
        payload: &[u8],
        range: std::ops::Range<usize>,
        skew: usize,
    ) -> Option<Vec<u8>> {
        let chunk = Filtered::parse(payload, case.len)
            .ok()
            .filter(|chunk| chunk.expect_base(!case.base.is_empty()).is_ok())?;
        let (gpu, start, end) = (self.scratch.slice(..).gpu(), 256 + skew, 256 + skew + range.len());
        let mut bytes = vec![GUARD; end + 64];
        bytes[start..][..case.base.len()].copy_from_slice(&case.base);
        let out = gpu.upload(&bytes).unwrap();
        let (targets, mut inner, mut batch) =
            ([(range.start, out.slice(start..end))], rans::Batch::new(gpu), Batch::default());
        let scratch = Batch::in_place(&chunk, &targets).unwrap_or(self.scratch.slice(..case.len));
        batch.add(&mut inner, (&chunk, 32), scratch, &targets).unwrap();
        let input = self.slot.input(0..self.slot.capacity()).unwrap();
        input[32..][..payload.len()].copy_from_slice(payload);
        // An odd skew leaves the plan no room in the slot.
        let used = if skew % 2 == 1 { input.len() } else { 32 + payload.len() };
        self.filters.submit(&mut self.slot, &mut inner, &batch, used).unwrap();
        let is_sound = self.slot.finish().unwrap().is_empty();
        let bytes = out.to_vec().unwrap();
        assert!(
            bytes[..start].iter().chain(&bytes[end..]).all(|&byte| byte == GUARD),
            "a write left its target"
        );
        is_sound.then(|| bytes[start..end].to_vec())
    }
}

#[test]
fn the_gpu_decodes_whole_and_in_part_at_any_alignment() {
    on_gpu(|| {
        let (mut bench, mut rng) = (Bench::new(), Rng(9));
        for case in cases(Isa::best(), 20_003) {
            let (expected, start) = (case.expected(&case.payload).unwrap(), rng.below(case.len));
            let part = if case.base.is_empty() {
                start..start + 1 + rng.below(case.len - start)
            } else {
                0..case.len
            };
            for (range, skew) in [(0..case.len, 0), (part, 1 + rng.below(7))] {
                let found = bench.decode(&case, &case.payload, range.clone(), skew);
                assert!(found.as_deref() == Some(&expected[range.clone()]), "{range:?} of {}", case.name);
            }
        }
    });
}

#[test]
fn the_gpu_takes_damaged_payloads_as_the_cpu_does() {
    on_gpu(|| {
        let (mut bench, mut rng) = (Bench::new(), Rng(10));
        for case in cases(Isa::best(), 1500) {
            for _ in 0..12 {
                let payload = damaged(&case.payload, &mut rng);
                assert!(
                    bench.decode(&case, &payload, 0..case.len, 0) == case.on_cpu(Isa::best(), &payload),
                    "{}",
                    case.name
                );
            }
        }
    });
}

#[test]
fn digests_agree_at_any_length_and_alignment() {
    on_gpu(|| {
        let (gpu, bytes) = (Gpu::open(0).unwrap(), NOISE.values(70_000, 11));
        let (buffer, ranges) = (gpu.upload(&bytes).unwrap(), [0..0, 0..70_000, 1..4, 2..69_999, 3..5000]);
        let runs = ranges.clone().map(|range| buffer.slice(range));
        let expected = ranges.clone().map(|range| reference::digest(&bytes[range]) as u64);
        assert_eq!(
            weightpack_cuda::sums::Sums::new(&gpu).unwrap().digests(&runs, &gpu.default_stream()).unwrap(),
            expected
        );
        assert!(
            Isa::available().all(|isa| ranges.clone().map(|range| digest(isa, &bytes[range])) == expected)
        );
    });
}
