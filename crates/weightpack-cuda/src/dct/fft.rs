//! The FFT behind a line's DCT: its length, its radices, and the tables of Bluestein's convolution.

use std::f64::consts::PI;

use super::kernels::Float;
use crate::{DeviceBuffer, Gpu, Result};

/// The odd radices that the kernels have.
const ODD_RADICES: [usize; 6] = [13, 11, 9, 7, 5, 3];

pub(super) type Complex = [f64; 2];

/// `scale * exp(-pi i a / b)`
pub(super) fn half_turns(a: usize, b: usize, scale: f64) -> Complex {
    let (sine, cosine) = (PI * ((a % (2 * b)) as f64 / b as f64)).sin_cos();
    [scale * cosine, -scale * sine]
}

fn product([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

/// Whether a line of `n` values needs no convolution.
pub(super) fn is_smooth(n: usize) -> bool {
    radices(n).is_some()
}

/// The last radix is the largest power of two, so that the other stages' lanes cover whole rows of banks.
fn radices(length: usize) -> Option<Vec<usize>> {
    let twos = length.trailing_zeros() as usize;
    let mut radices = vec![16; twos / 4];
    radices.insert(0, 1 << (twos % 4));
    let last = radices.pop();
    let mut rest = length >> twos;
    for radix in ODD_RADICES {
        while rest.is_multiple_of(radix) {
            radices.push(radix);
            rest /= radix;
        }
    }
    radices.sort_unstable_by(|a, b| b.cmp(a));
    (rest == 1).then(|| radices.into_iter().chain(last).filter(|&radix| radix > 1).collect())
}

#[derive(Debug)]
pub(super) struct Fft {
    /// The complex points that the line makes.
    pub(super) points: usize,
    /// The FFT's own length, which is larger for a convolution.
    pub(super) length: usize,
    pub(super) radices: Vec<usize>,
}

impl Fft {
    pub(super) fn new(n: usize) -> Self {
        let points = if n.is_multiple_of(2) { n / 2 } else { n };
        let of_length = |length| Some(Self { points, length, radices: radices(length)? });
        let convolution = || {
            let lengths = ODD_RADICES.into_iter().chain([1]);
            let lengths = lengths.map(|odd| odd * (2 * points - 1).div_ceil(odd).next_power_of_two());
            // The other phases cost about as much as two stages.
            lengths.filter_map(of_length).min_by_key(|fft| fft.length * (fft.radices.len() + 2))
        };
        of_length(points).or_else(convolution).expect("a power of two has radices")
    }

    pub(super) fn convolves(&self) -> bool {
        self.length != self.points
    }

    /// Each stage's radix and the distance between its butterflies' points, for the FFT in frequency.
    pub(super) fn stages(&self) -> Vec<(usize, usize)> {
        let mut span = self.length;
        let stage = |&radix| {
            span /= radix;
            (radix, span)
        };
        self.radices.iter().map(stage).collect()
    }

    /// The point at which bin `k` ends up.
    pub(super) fn position(&self, mut k: usize) -> usize {
        if self.convolves() {
            return k;
        }
        self.radices.iter().fold(0, |position, radix| {
            let digit = k % radix;
            k /= radix;
            position * radix + digit
        })
    }

    /// The convolution's chirp, and its filter's response in digit-reversed order. Without one, both are empty.
    pub(super) fn upload_convolution(&self, gpu: &Gpu, float: Float) -> Result<[DeviceBuffer; 2]> {
        let (mut chirp, mut response) = (Vec::new(), Vec::new());
        if self.convolves() {
            chirp.extend((0..self.points).map(|j| half_turns(j * j, self.points, 1.0)));
            response.resize(self.length, [0.0; 2]);
            for (j, [x, y]) in chirp.iter().enumerate() {
                response[j] = [x, &-y].map(|part| part / self.length as f64);
                response[(self.length - j) % self.length] = response[j];
            }
            self.in_frequency(&mut response);
        }
        Ok([float.upload(gpu, chirp.as_flattened())?, float.upload(gpu, response.as_flattened())?])
    }

    /// The kernels' FFT in frequency, in f64 and with plain sums for butterflies.
    fn in_frequency(&self, data: &mut [Complex]) {
        for (radix, span) in self.stages() {
            let roots =
                Vec::from_iter((0..radix * radix).map(|i| half_turns(2 * (i / radix) * i, radix, 1.0)));
            let turns = Vec::from_iter((0..span).map(|j| half_turns(2 * j, radix * span, 1.0)));
            for group in data.chunks_mut(radix * span) {
                for (j, &turn) in turns.iter().enumerate() {
                    let mut inputs = [[0.0; 2]; 16];
                    (0..radix).for_each(|r| inputs[r] = group[j + r * span]);
                    let mut twiddle = [1.0, 0.0];
                    for (k, roots) in roots.chunks(radix).enumerate() {
                        let terms = roots.iter().zip(inputs).map(|(&root, input)| product(root, input));
                        let sum = terms.fold([0.0; 2], |sum, term| [sum[0] + term[0], sum[1] + term[1]]);
                        group[j + k * span] = product(sum, twiddle);
                        twiddle = product(twiddle, turn);
                    }
                }
            }
        }
    }
}
