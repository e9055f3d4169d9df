//! Seeded data that reaches every form of the codec.

/// SplitMix64.
pub struct Rng(pub u64);

impl Rng {
    /// The next 64 bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    /// A number under `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// A bell-shaped number of about unit spread.
    pub fn bell(&mut self) -> f32 {
        let sum: f64 = (0..3).map(|_| self.bits() as f64 / u64::MAX as f64).sum();
        (2.0 * sum - 3.0) as f32
    }

    /// The bits of a weight in f32.
    fn weight(&mut self) -> u64 {
        (self.bell() * 0.02).to_bits().into()
    }
}

/// A kind of values: its name, its width, and a function from an index to a value.
pub struct Kind(pub &'static str, pub usize, fn(&mut Rng, usize) -> u64);

impl Kind {
    /// That many values.
    pub fn values(&self, count: usize, seed: u64) -> Vec<u8> {
        let mut rng = Rng(seed);
        (0..count).flat_map(|index| self.2(&mut rng, index).to_le_bytes().into_iter().take(self.1)).collect()
    }
}

/// Weights in bf16.
pub const BF16: Kind = Kind("bf16", 2, |rng, _| rng.weight() >> 16);
/// Bytes that do not compress.
pub const NOISE: Kind = Kind("noise", 1, |rng, _| rng.bits());

/// All the kinds.
pub const KINDS: [Kind; 20] = [
    BF16,
    NOISE,
    Kind("bf16 of many scales", 2, |rng, _| (rng.weight() >> 16) - 128 * rng.below(20) as u64),
    Kind("bf16 with outliers", 2, |rng, _| if rng.below(200) == 0 { rng.bits() } else { rng.weight() >> 16 }),
    Kind("bf16 near one", 2, |rng, _| u64::from((1.0 + 0.05 * rng.bell()).to_bits()) >> 16),
    Kind("negative bf16", 2, |rng, _| rng.weight() >> 16 | 0x8000),
    Kind("half-zero bf16", 2, |rng, _| (rng.weight() >> 16) * (rng.bits() & 1)),
    Kind("f16", 2, |rng, _| (rng.weight() >> 13 & 0x3fff) | rng.bits() & 0x8000),
    Kind("f32", 4, |rng, _| rng.weight()),
    Kind("f32 from f16", 4, |rng, _| rng.weight() & !0x1fff),
    Kind("f32 from bf16", 4, |rng, _| rng.weight() & !0xffff),
    Kind("f32 with set low bits", 4, |rng, _| rng.weight() | 0xfff),
    Kind("f64", 8, |rng, _| (f64::from(rng.bell()) / 3.0).to_bits()),
    Kind("fp8", 1, |rng, _| (rng.weight() >> 20 & 0x7f) | rng.bits() & 0x80),
    Kind("int8", 1, |rng, _| (rng.bell() * 30.0) as i8 as u64),
    Kind("scattered bytes", 1, |rng, _| {
        (rng.bell() * 6.0) as i64 as u64 & 0xf | (rng.below(3) as u64 * 0x50)
    }),
    Kind("booleans", 1, |rng, _| u64::from(rng.below(10) == 0)),
    Kind("ramp", 8, |_, index| index as u64),
    Kind("constant", 4, |_, _| 0x3dcc_cccd),
    Kind("almost constant", 2, |_, index| if index == 777 { 0x3f81 } else { 0 }),
];

/// A safetensors file of these names, dtypes, shapes and bytes.
pub fn safetensors(tensors: &[(&str, &str, &[u64], &[u8])]) -> Vec<u8> {
    let sizes: Vec<_> =
        tensors.iter().map(|&(name, dtype, shape, data)| (name, dtype, shape, data.len() as u64)).collect();
    let mut file = safetensors_header(&sizes);
    tensors.iter().for_each(|tensor| file.extend(tensor.3));
    file
}

/// The start of a safetensors file of these names, dtypes, shapes and sizes.
pub fn safetensors_header(tensors: &[(&str, &str, &[u64], u64)]) -> Vec<u8> {
    let mut end = 0;
    let entries: Vec<_> = tensors
        .iter()
        .map(|(name, dtype, shape, len)| {
            end += len;
            format!(
                r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[{},{end}]}}"#,
                end - len
            )
        })
        .collect();
    let json = format!("{{{}}}", entries.join(","));
    [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat()
}

/// Values after a step of training: about one in `rarity` has moved, mostly by the least amount.
pub fn stepped(old: &[u8], width: usize, rarity: usize, seed: u64) -> Vec<u8> {
    let mut rng = Rng(seed);
    let mut new = old.to_vec();
    for value in new.chunks_exact_mut(width) {
        if rng.below(rarity) != 0 {
            continue;
        }
        let size = match rng.below(64) {
            0 => rng.bits(),
            1..8 => rng.below(9) as u64,
            _ => 1,
        };
        let mut word = [0; 8];
        word[..width].copy_from_slice(value);
        let moved =
            u64::from_le_bytes(word).wrapping_add(if rng.below(2) == 0 { size } else { size.wrapping_neg() });
        value.copy_from_slice(&moved.to_le_bytes()[..width]);
    }
    new
}
