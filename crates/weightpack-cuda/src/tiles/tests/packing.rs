//! Packing, and each way of unpacking.

use weightpack_testkit::reference;
use weightpack_testkit::samples::Rng;

use super::{Bench, UNWRITTEN, bits, on_generation, shape, usual_weights, weights_with_outliers};
use crate::tiles::{Bounds, Layout, Shape};

/// Checks that the GPU and the reference decoder both give the weights back.
fn round_trip(bench: &Bench, weights: Vec<u16>, shape: Shape) -> Layout {
    let packed = bench.pack(weights, shape);
    for skew in [0, 3] {
        let out = bench.output(packed.weights.len(), skew);
        bench.kernels.unpack(packed.tiles(), out.slice(), &bench.stream).unwrap();
        assert!(bench.read(&out) == packed.weights, "{shape:?} does not come back");
    }
    let bytes = packed.memory.to_vec().unwrap();
    assert!(reference::tiles::decode(&bytes, shape.matrices, shape.rows, shape.columns) == packed.weights);
    packed.layout
}

#[test]
fn every_bit_pattern_comes_back_in_any_company() {
    on_generation("7", 64, |bench| {
        // In order, each row has one exponent, so every pattern meets a base that suits it if any does.
        let mut patterns = Vec::from_iter(0..=u16::MAX);
        let layout = round_trip(bench, patterns.clone(), shape(1, 512, 128));
        assert_eq!(layout.outliers, 2 * 128 * (255 - 142), "only those of 2^16 and more have no code");

        let mut rng = Rng(1);
        for last in (1..patterns.len()).rev() {
            patterns.swap(last, rng.below(last + 1));
        }
        assert!(!round_trip(bench, patterns, shape(1, 512, 128)).is_compact());
    });
}

#[test]
fn any_shape_comes_back() {
    on_generation("7", 64, |bench| {
        let sizes = [(1, 1, 1), (1, 3, 1100), (1, 130, 7), (3, 17, 65), (2, 64, 520)];
        for (seed, (matrices, rows, columns)) in (1..).zip(sizes) {
            let shape = shape(matrices, rows, columns);
            round_trip(bench, weights_with_outliers(shape, seed), shape);
        }
    });
}

#[test]
fn zeros_and_rows_of_any_scale_cost_nothing_and_one_huge_weight_costs_one_outlier() {
    on_generation("7", 64, |bench| {
        let shape = shape(1, 64, 1024);
        let mut rng = Rng(2);
        let mut weights = Vec::new();
        for row in 0..shape.rows {
            let scale = [0.0, 1e-39, 1e-20, 1.0, 900.0][row % 5];
            let value = |_| bits([0.0, -0.0, 1.0, -1.0][rng.below(4)] * (1.0 + rng.below(60) as f32) * scale);
            weights.extend((0..shape.columns).map(value));
        }
        assert_eq!(round_trip(bench, weights.clone(), shape).outliers, 0);
        weights[2 * shape.columns + 5] = bits(1.0);
        assert_eq!(round_trip(bench, weights, shape).outliers, 1);

        let usual = round_trip(bench, usual_weights(shape, 3), shape);
        assert!(usual.is_compact() && usual.byte_len() * 1000 < shape.raw_len() * 755);
    });
}

#[test]
fn shapes_past_the_limits_have_no_layout() {
    on_generation("7", 64, |bench| {
        let none = bench.gpu.allocate(0).unwrap();
        for (matrices, rows, columns) in
            [(0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1 << 24), (usize::MAX, 2, 2)]
        {
            let shape = shape(matrices, rows, columns);
            assert_eq!(bench.kernels.measure(none.slice(..), shape, none.slice(..), &bench.stream), Ok(None));
        }
    });
}

#[test]
fn only_the_rows_and_matrices_asked_for_are_unpacked() {
    on_generation("7", 64, |bench| {
        let (rows, columns) = (37, 600);
        let shape = shape(3, rows, columns);
        let packed = bench.pack(weights_with_outliers(shape, 4), shape);
        let (tiles, kernels, stream) = (packed.tiles(), &bench.kernels, &bench.stream);
        let matrices = Vec::from_iter(packed.weights.chunks(rows * columns));
        let unwritten = &vec![UNWRITTEN; rows * columns][..];

        for range in [16..35, 32..37, 16..16] {
            let out = bench.output(3 * range.len() * columns, 0);
            kernels.unpack_rows(tiles, range.clone(), out.slice(), stream).unwrap();
            let parts = matrices.iter().map(|matrix| &matrix[range.start * columns..range.end * columns]);
            assert!(bench.read(&out) == Vec::from_iter(parts).concat());
        }

        let out = bench.output(3 * rows * columns, 0);
        kernels.unpack_routed(tiles, bench.upload(&[2i32, 2, 3]).slice(..), out.slice(), stream).unwrap();
        assert!(bench.read(&out) == [matrices[0], unwritten, matrices[2]].concat());

        let out = bench.output(5 * rows * columns, 0);
        kernels
            .gather_matrices(
                tiles,
                bench.upload(&[2i64, -1, 0, 3, 2]).slice(..),
                Bounds::Lenient,
                out.slice(),
                stream,
            )
            .unwrap();
        assert!(bench.read(&out) == [matrices[2], unwritten, matrices[0], unwritten, matrices[2]].concat());

        let (indices, out) = (bench.upload(&[-1i64, 1, -3]), bench.output(3 * rows * columns, 0));
        kernels
            .gather_matrices(tiles, indices.slice(..), Bounds::CheckedFromEitherEnd, out.slice(), stream)
            .unwrap();
        assert!(bench.read(&out) == [matrices[2], matrices[1], matrices[0]].concat());

        let indices = Vec::from_iter([-1, 111, 1 << 32, 5].into_iter().chain(0..111i64));
        let out = bench.output(indices.len() * columns, 1);
        kernels
            .gather(tiles, bench.upload(&indices).slice(..), Bounds::Lenient, out.slice(), stream)
            .unwrap();
        let nans = vec![0x7fc0; columns];
        for (index, found) in indices.into_iter().zip(bench.read(&out).chunks(columns)) {
            assert!(
                found == packed.weights.chunks(columns).nth(index as usize).unwrap_or(&nans),
                "row {index}"
            );
        }
    });
}
