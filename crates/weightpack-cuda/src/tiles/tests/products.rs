//! The products beside sums in `f64`.

use half::bf16;
use weightpack_testkit::gpu::scaled;
use weightpack_testkit::samples::Rng;

use super::{Bench, Packed, UNWRITTEN, bits, on_generation, shape, usual_weights, weights_with_outliers};
use crate::tiles::Product;
use crate::tiles::plan::{FEW_FORMS, FewPlan, MANY_TOKENS, ManyPlan, Plan, Routing};

enum Routes {
    None,
    Ends(Vec<i32>),
    Picks(Vec<i64>),
}

/// A product's operands, with what each output should be.
struct Case<'a> {
    packed: &'a Packed,
    input: Vec<u16>,
    bias: Option<Vec<u16>>,
    routes: Routes,
    /// For each output that is to be written, the exact sum and the sum of its terms' sizes.
    sums: Vec<Option<(f64, f64)>>,
}

fn value(bits: u16) -> f64 {
    bf16::from_bits(bits).to_f64()
}

fn noise(len: usize, seed: u64) -> Vec<u16> {
    let mut rng = Rng(seed);
    (0..len).map(|_| bits(rng.bell())).collect()
}

impl<'a> Case<'a> {
    fn new(packed: &'a Packed, input: Vec<u16>, has_bias: bool, routes: Routes) -> Self {
        let shape = packed.layout.shape;
        let bias = has_bias.then(|| noise(shape.matrices * shape.rows, 9));
        let weights = Vec::from_iter(packed.weights.iter().map(|&weight| value(weight)));
        let mut sums = Vec::new();
        for (token, values) in input.chunks(shape.columns).enumerate() {
            let values = Vec::from_iter(values.iter().map(|&bits| value(bits)));
            let matrix = match &routes {
                Routes::None => Some(0),
                Routes::Ends(ends) => ends.iter().position(|&end| (token as i32) < end),
                Routes::Picks(picks) => Some(picks[token] as usize).filter(|&pick| pick < shape.matrices),
            };
            for row in 0..shape.rows {
                sums.push(matrix.map(|matrix| {
                    let row = matrix * shape.rows + row;
                    let bias = bias.as_ref().map_or(0.0, |bias| value(bias[row]));
                    let terms = weights[row * shape.columns..].iter().zip(&values).map(|(a, b)| a * b);
                    terms.fold((bias, bias.abs()), |(sum, size), term| (sum + term, size + term.abs()))
                }));
            }
        }
        Self { packed, input, bias, routes, sums }
    }

    fn plain(packed: &'a Packed, tokens: usize) -> Self {
        Self::new(packed, noise(tokens * packed.layout.shape.columns, 5), tokens % 2 == 1, Routes::None)
    }

    /// Runs this plan, or else the public call, with the input and output this far from aligned addresses.
    fn run(&self, bench: &Bench, plan: Option<Plan>, skew: usize) -> Vec<u16> {
        let (kernels, stream, tiles) = (&bench.kernels, &bench.stream, self.packed.tiles());
        let input = bench.place(&self.input, skew);
        let out = bench.output(self.sums.len(), skew);
        let bias = self.bias.as_ref().map(|bias| bench.place(bias, skew));
        let scratch = bench.gpu.allocate(tiles.layout.scratch_len(input.slice())).unwrap();
        let bias = bias.as_ref().map(|bias| bias.slice());
        let product = Product { input: input.slice(), bias, out: out.slice(), scratch: scratch.slice(..) };
        let list = match &self.routes {
            Routes::None => None,
            Routes::Ends(ends) => Some((Routing::Sorted, bench.upload(ends))),
            Routes::Picks(picks) => Some((Routing::Picked, bench.upload(picks))),
        };
        let routes = list.as_ref().map(|(routing, list)| (*routing, list.slice(..)));
        match (plan, routes) {
            (Some(plan), _) => {
                kernels.run(&kernels.prepare(tiles, routes, product, stream).unwrap(), plan, stream)
            }
            (None, None) => kernels.multiply(tiles, product, stream),
            (None, Some((Routing::Sorted, ends))) => kernels.multiply_grouped(tiles, ends, product, stream),
            (None, Some((_, picks))) => kernels.multiply_picked(tiles, picks, product, stream),
        }
        .unwrap();
        bench.read(&out)
    }

    /// Each output must be a sum in `f32`, rounded once.
    fn check(&self, bench: &Bench, plan: Option<Plan>, skew: usize) -> Vec<u16> {
        let outputs = self.run(bench, plan, skew);
        for (at, (&output, sums)) in outputs.iter().zip(&self.sums).enumerate() {
            let found = value(output);
            let is_right = match *sums {
                None => output == UNWRITTEN,
                Some((sum, _)) if sum.is_nan() => found.is_nan() && output != UNWRITTEN,
                Some((sum, _)) if sum.is_infinite() => found == sum,
                Some((sum, size)) => (found - sum).abs() <= sum.abs() / 256.0 + size * 2e-6,
            };
            assert!(is_right, "{plan:?}, {:?}: output {at} is {found}, not {sums:?}", self.packed.layout);
        }
        outputs
    }
}

fn few_plans() -> impl Iterator<Item = Plan> {
    (0..FEW_FORMS.len()).flat_map(|form| [1, 4].map(|warps| Plan::Few(FewPlan { form, warps })))
}

/// Each size with the least and the most panels that it can have.
fn many_plans(splits: usize) -> impl Iterator<Item = Plan> {
    let panels: [&[usize]; MANY_TOKENS.len()] = [&[1, 2], &[1, 2], &[2, 3], &[2, 3], &[2], &[2], &[2]];
    let sizes = panels.into_iter().enumerate();
    sizes.flat_map(move |(size, panels)| {
        panels.iter().map(move |&panels| Plan::Many(ManyPlan { size, panels, splits }))
    })
}

fn on_ampere(body: impl FnOnce(&Bench)) {
    on_generation("8", 99, |bench| match bench.kernels.can_multiply() {
        true => body(bench),
        false => weightpack_testkit::skip_for_hardware("it needs compute capability 8.0"),
    });
}

fn on_hopper(body: impl FnOnce(&Bench)) {
    on_generation("9", 227, |bench| match bench.kernels.0.is_hopper {
        true => body(bench),
        false => weightpack_testkit::skip_for_hardware("it needs compute capability 9.0"),
    });
}

fn each_form_for_few_tokens(bench: &Bench) {
    for (shape, tokens, skew) in [(shape(1, 40, 1096), 3, 0), (shape(1, 35, 333), 37, 1)] {
        for weights in [usual_weights(shape, 1), weights_with_outliers(shape, 2)] {
            let packed = bench.pack(weights, shape);
            let case = Case::plain(&packed, tokens);
            for plan in few_plans() {
                case.check(bench, Some(plan), skew);
            }
        }
    }
}

#[test]
fn each_form_for_few_tokens_gives_the_rounded_product_on_a_small_card() {
    on_ampere(each_form_for_few_tokens);
}

#[test]
fn each_form_for_few_tokens_gives_the_rounded_product_on_hopper() {
    on_hopper(each_form_for_few_tokens);
}

#[test]
fn each_form_for_many_tokens_gives_the_rounded_product() {
    on_hopper(|bench| {
        // The first wraps round every ring. The second has odd sizes, and splits of one tile and of two.
        for (shape, tokens, splits, skew) in [(shape(1, 72, 840), 41, 1, 0), (shape(1, 131, 250), 45, 3, 1)] {
            let packed = bench.pack(weights_with_outliers(shape, 3), shape);
            let case = Case::plain(&packed, tokens);
            for plan in many_plans(splits) {
                case.check(bench, Some(plan), skew);
            }
        }
    });
}

#[test]
fn a_block_takes_many_jobs_in_turn() {
    on_hopper(|bench| {
        for (rows, skew) in [(scaled(392, 3400), 0), (scaled(387, 3401), 1)] {
            let shape = shape(1, rows, scaled(64, 136));
            let packed = bench.pack(usual_weights(shape, 4), shape);
            let case = Case::plain(&packed, scaled(301, 2301));
            for plan in many_plans(1).step_by(5) {
                case.check(bench, Some(plan), skew);
            }
        }
    });
}

fn any_number_of_tokens(bench: &Bench) {
    let shape = shape(1, scaled(200, 1500), scaled(136, 1032));
    let packed = bench.pack(usual_weights(shape, 5), shape);
    for tokens in [0, 1, 8, 9, 17, 33, scaled(70, 129), scaled(270, 700)] {
        let case = Case::plain(&packed, tokens);
        let first = case.check(bench, None, 0);
        for _ in 0..scaled(0, 20) {
            assert!(case.run(bench, None, 0) == first, "two runs differ");
        }
    }
}

#[test]
fn any_number_of_tokens_gives_the_same_right_bits_on_a_small_card() {
    on_ampere(any_number_of_tokens);
}

#[test]
fn any_number_of_tokens_gives_the_same_right_bits_on_hopper() {
    on_hopper(any_number_of_tokens);
}

#[test]
fn a_narrow_matrix_gives_a_token_the_same_bits_in_any_batch() {
    on_hopper(|bench| {
        let shape = shape(1, scaled(64, 576), 1536);
        let packed = bench.pack(usual_weights(shape, 1), shape);
        let input = noise(260 * shape.columns, 5);
        let outputs = |tokens: usize| {
            Case::new(&packed, input[..tokens * shape.columns].to_vec(), false, Routes::None)
                .run(bench, None, 0)
        };
        let of_many = outputs(260);
        for tokens in [1, 16, 40] {
            assert!(of_many.starts_with(&outputs(tokens)), "{tokens} tokens");
        }
    });
}

#[test]
fn special_values_act_as_in_any_product() {
    on_hopper(|bench| {
        let shape = shape(1, 16, 72);
        let mut weights = usual_weights(shape, 6);
        let mut set =
            |row: usize, column: usize, value: f32| weights[row * shape.columns + column] = bits(value);
        for column in 0..shape.columns {
            set(0, column, 0.0);
            set(1, column, -0.0);
            set(2, column, 1e-39);
        }
        // The last is an outlier that meets an infinite input, where a zero in its place would make a NaN.
        for (row, value) in (3..).zip([f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e20, -1e-20]) {
            set(row, 70, value);
        }
        let packed = bench.pack(weights, shape);
        let mut input = vec![bits(1e10); 4 * shape.columns];
        for (token, value) in [(1, f32::INFINITY), (2, f32::NAN), (3, 0.0)] {
            input[token * shape.columns + 70] = bits(value);
        }
        let case = Case::new(&packed, input, false, Routes::None);
        for plan in few_plans().take(1).chain(many_plans(2).step_by(5)) {
            case.check(bench, Some(plan), 0);
        }
    });
}

#[test]
fn sorted_tokens_meet_their_own_matrices() {
    on_hopper(|bench| {
        let shape = shape(140, 18, 72);
        let packed = bench.pack(weights_with_outliers(shape, 7), shape);
        // Most matrices have no tokens, and the last four tokens have no matrix.
        let counts = |matrix| {
            [(1, 1), (2, 35), (127, 9), (128, 2), (139, 3)].into_iter().filter(move |of| of.0 <= matrix)
        };
        let ends = (0..shape.matrices).map(|matrix| counts(matrix).map(|of| of.1).sum()).collect();
        let case = Case::new(&packed, noise(54 * shape.columns, 8), true, Routes::Ends(ends));
        case.check(bench, None, 0);
        for plan in few_plans().step_by(2).chain(many_plans(1).step_by(5)) {
            case.check(bench, Some(plan), 0);
        }

        // Ends that make no sense give no sense, but stay within the memory.
        let mut rng = Rng(9);
        let ends =
            (0..shape.matrices).map(|_| [i32::MIN, i32::MAX, rng.below(20) as i32][rng.below(3)]).collect();
        let case = Case::new(&packed, noise(9 * shape.columns, 8), true, Routes::Ends(ends));
        for plan in few_plans().take(1).chain(many_plans(1).take(1)) {
            assert!(case.run(bench, Some(plan), 0).iter().any(|&output| output != UNWRITTEN));
        }
    });
}

#[test]
fn each_token_meets_the_matrix_that_it_picks() {
    on_hopper(|bench| {
        let shape = shape(5, 18, 136);
        let packed = bench.pack(weights_with_outliers(shape, 10), shape);
        let mut rng = Rng(11);
        for tokens in [1, 8, 300] {
            let picks = (0..tokens).map(|_| [4, 4, 4, 0, 1, 3, 5, -1, 1 << 32][rng.below(9)]).collect();
            Case::new(&packed, noise(tokens * shape.columns, 12), true, Routes::Picks(picks))
                .check(bench, None, 0);
        }
    });
}
