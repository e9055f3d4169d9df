//! Whatever the sizes, the plan that is chosen can be launched.

use weightpack_testkit::samples::Rng;

use super::shape;
use crate::DeviceInfo;
use crate::tiles::plan::{Problem, Routing};

fn card(multiprocessors: u32, shared_kib: u32) -> DeviceInfo {
    let (name, compute_capability, shared_memory) = (String::new(), (9, 0), shared_kib << 10);
    DeviceInfo { ordinal: 0, name, compute_capability, memory: 0, multiprocessors, shared_memory }
}

#[test]
fn every_plan_fits_its_card() {
    let cards = [card(132, 227), card(16, 227), card(108, 163), card(128, 99)];
    let limits = [[0, 0, 66, 39, 30, 22, 17], [0, 0, 132, 79, 62, 47, 39]];
    let mut rng = Rng(1);
    for round in 0..20_000 {
        let mut size = |max_bits: usize| {
            let bits = rng.below(max_bits);
            1 + rng.below(2 << bits)
        };
        let routing = [Routing::None, Routing::Sorted, Routing::Picked][round % 3];
        let matrices = if routing == Routing::None { 1 } else { size(8) };
        let gpu = &cards[round % 4];
        let problem = Problem { gpu, shape: shape(matrices, size(17), size(15)), tokens: size(14), routing };

        let few = problem.few_plan();
        assert!((1..=problem.shape.width()).contains(&few.warps), "{problem:?}");
        assert!(few.shared_len(problem.tokens) <= gpu.shared_memory as usize, "{problem:?}");
        if gpu.shared_memory == 227 << 10 {
            for many in problem.many_plans(&limits).chain([problem.many_plan(&limits)]) {
                let (stages, shared) = many.ring(gpu, many.can_store_boxes());
                assert!(stages >= 4 && 2 * stages <= many.threads() && shared <= gpu.shared_memory as usize);
                // A block that has a share of the columns leaves its sums in its ring.
                assert!(8 * many.tokens() * (8 * many.strips() + 2) <= stages * many.stage_len());
                assert!(many.splits <= problem.shape.width());
            }
        }
    }
}
