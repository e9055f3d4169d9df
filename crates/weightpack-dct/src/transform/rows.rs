//! The pass along rows. Rows never mix, so a batch of 1-D signals stays independent.

use std::sync::Arc;

use rustdct::algorithm::Type2And3ConvertToFft;
use rustdct::num_complex::Complex;
use rustdct::rustfft::{Fft, FftPlanner};
use rustdct::{DctPlanner, TransformType2And3};

use super::{Direction, Float, Scratch, narrow, turn};

/// Lengths for which rustdct's straight-line code beats an FFT.
const SHORT: [usize; 5] = [2, 3, 4, 8, 16];

pub(super) enum RowPass<T: Float> {
    /// Rows of one value.
    Identity,
    /// Short and odd lengths: rustdct, then the orthonormal scale.
    Plain(Arc<dyn TransformType2And3<T>>),
    /// Other even lengths, at half the work.
    Packed(Packed<T>),
}

impl<T: Float> RowPass<T> {
    pub(super) fn new(len: usize, planner: &mut FftPlanner<T>) -> Self {
        if len == 1 {
            Self::Identity
        } else if SHORT.contains(&len) {
            Self::Plain(DctPlanner::new().plan_dct2(len))
        } else if len % 2 == 1 {
            Self::Plain(Arc::new(Type2And3ConvertToFft::new(planner.plan_fft_forward(len))))
        } else {
            Self::Packed(Packed::new(len, planner))
        }
    }

    pub(super) fn run(&self, data: &mut [T], direction: Direction) {
        match self {
            Self::Identity => {}
            Self::Plain(dct) => run_plain(dct.as_ref(), data, direction),
            Self::Packed(packed) => packed.run(data, direction),
        }
    }
}

fn run_plain<T: Float>(dct: &dyn TransformType2And3<T>, data: &mut [T], direction: Direction) {
    let len = dct.len();
    let mut scratch = vec![T::zero(); dct.get_scratch_len()];
    let rest = T::narrow((2.0 / len as f64).sqrt());
    let scale = |row: &mut [T], first: T| {
        let first = row[0] * first;
        row.iter_mut().for_each(|value| *value = *value * rest);
        row[0] = first;
    };
    let first = T::narrow((len as f64).sqrt().recip());
    for row in data.chunks_exact_mut(len) {
        if direction == Direction::Forward {
            dct.process_dct2_with_scratch(row, &mut scratch);
            scale(row, first);
        } else {
            // rustdct's DCT-III halves its first input.
            scale(row, first + first);
            dct.process_dct3_with_scratch(row, &mut scratch);
        }
    }
}

/// A row of `n = 2m` reordered values, packed in pairs into an FFT of length `m`.
///
/// From that FFT's bins `Z`, `X[k] - i X[n-k] = a[k] Z[k] + b[k] conj(Z[m-k])` for `0 < k < m`.
pub(super) struct Packed<T> {
    fft: Arc<dyn Fft<T>>,
    a: Factors<T>,
    b: Factors<T>,
    /// The scale of outputs 0 and `m`, which both come from bin 0.
    edge: T,
}

/// Complex factors for `0 < k < m`, with their parts apart so that the loops vectorise without shuffles.
struct Factors<T> {
    re: Vec<T>,
    im: Vec<T>,
}

impl<T: Float> Packed<T> {
    fn new(n: usize, planner: &mut FftPlanner<T>) -> Self {
        let half_scale = (0.5 / n as f64).sqrt();
        let (a, b) = (1..n / 2)
            .map(|k| {
                let even = turn(k, 4 * n) * half_scale;
                let odd = turn(5 * k, 4 * n) * Complex::new(0.0, -half_scale);
                let (a, b) = (narrow::<T>(even + odd), narrow::<T>(even - odd));
                ((a.re, a.im), (b.re, b.im))
            })
            .unzip();
        let factors = |(re, im)| Factors { re, im };
        Self {
            fft: planner.plan_fft_forward(n / 2),
            a: factors(a),
            b: factors(b),
            edge: T::narrow((n as f64).sqrt().recip()),
        }
    }

    fn run(&self, data: &mut [T], direction: Direction) {
        let m = self.fft.len();
        let (mut input, mut output) = (Scratch::new(m), Scratch::new(m));
        let mut scratch = Scratch::new(self.fft.get_outofplace_scratch_len());
        let (input, output, scratch) = (input.get(), output.get(), scratch.get());
        for row in data.chunks_exact_mut(2 * m) {
            if direction == Direction::Forward {
                pack(row, input);
                self.fft.process_outofplace_with_scratch(input, output, scratch);
                self.bins_to_row(output, row);
            } else {
                self.row_to_bins(row, input);
                self.fft.process_outofplace_with_scratch(input, output, scratch);
                unpack(output, row);
            }
        }
    }

    fn bins_to_row(&self, bins: &[Complex<T>], row: &mut [T]) {
        let (low, high) = row.split_at_mut(bins.len());
        low[0] = (bins[0].re + bins[0].im) * self.edge;
        high[0] = (bins[0].re - bins[0].im) * self.edge;
        self.combine(&bins[1..], &mut low[1..], &mut high[1..]);
    }

    // Inlined, the compiler no longer knows that the slices are apart, and does not vectorise the loop.
    #[inline(never)]
    fn combine(&self, bins: &[Complex<T>], low: &mut [T], high: &mut [T]) {
        let len = bins.len();
        let (a, b) = (self.a.take(len), self.b.take(len));
        let (low, high) = (&mut low[..len], &mut high[..len]);
        for k in 0..len {
            let mirror = len - 1 - k;
            let value = a(k) * bins[k] + b(k) * bins[mirror].conj();
            low[k] = value.re;
            high[mirror] = -value.im;
        }
    }

    fn row_to_bins(&self, row: &[T], bins: &mut [Complex<T>]) {
        let (low, high) = row.split_at(bins.len());
        bins[0] = Complex::new(low[0] + high[0], low[0] - high[0]) * self.edge;
        let len = bins.len() - 1;
        let (bins, low, high) = (&mut bins[1..][..len], &low[1..][..len], &high[1..][..len]);
        let (a, b) = (self.a.take(len), self.b.take(len));
        for k in 0..len {
            let mirror = len - 1 - k;
            bins[k] = a(mirror).conj() * Complex::new(low[mirror], -high[k])
                + b(k) * Complex::new(low[k], high[mirror]);
        }
    }
}

impl<T: Float> Factors<T> {
    /// Indexes the first `len` factors. Slicing here lets the compiler drop the loop's bounds checks.
    #[inline(always)]
    fn take(&self, len: usize) -> impl Fn(usize) -> Complex<T> {
        let (re, im) = (&self.re[..len], &self.im[..len]);
        move |k| Complex::new(re[k], im[k])
    }
}

/// Even values from the front and odd values from the back, two to a complex number.
fn pack<T: Float>(row: &[T], packed: &mut [Complex<T>]) {
    let (quads, middle) = row.as_chunks::<4>();
    let (front, back) = packed.split_at_mut(quads.len());
    if let [even, odd] = *middle {
        back[0] = Complex::new(even, odd);
    }
    for ((&[a, b, c, d], front), back) in quads.iter().zip(front).zip(back.iter_mut().rev()) {
        (*front, *back) = (Complex::new(a, c), Complex::new(d, b));
    }
}

fn unpack<T: Float>(packed: &[Complex<T>], row: &mut [T]) {
    let (quads, middle) = row.as_chunks_mut::<4>();
    let (front, back) = packed.split_at(quads.len());
    if let [even, odd] = middle {
        (*even, *odd) = (back[0].re, back[0].im);
    }
    for ((quad, front), back) in quads.iter_mut().zip(front).zip(back.iter().rev()) {
        *quad = [front.re, back.im, front.im, back.re];
    }
}
