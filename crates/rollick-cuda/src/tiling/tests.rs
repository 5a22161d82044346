//! A model reaches only the tilings that suit its sizes and the GPU's, so each is forced here.

use half::bf16;
use rollick_model::testing::TinyModel;
use rollick_model::{DType, Model, Neuron};
use serde_json::json;

use super::*;
use crate::allocator::Allocator;
use crate::gpu::{self, Target, ThreadOrder};
use crate::layout::{MatmulParams, Operand, Row, padded};
use crate::weights::Weights;

/// The GPU if `ROLLICK_TEST_DEVICE` is `cuda`, and otherwise the emulator in both orders.
fn targets() -> Vec<Target> {
    match std::env::var("ROLLICK_TEST_DEVICE").as_deref() {
        Ok("cuda") => vec![Target::Device(0)],
        _ => [ThreadOrder::Forward, ThreadOrder::Reverse].map(Target::Emulator).into(),
    }
}

#[test]
fn every_tiling_of_a_sliced_matrix_gives_the_exact_product_and_the_same_bits() {
    // Slices of 5, 5, 5 and 3 stages: each pipeline wraps around.
    let tilings = [(THIN, 1), (THIN, 4), (MEDIUM, 1), (MEDIUM, 4), (WIDE_SLICED, 1)];
    assert_exact_and_equal(1100, 5, &tilings);
}

#[test]
fn every_tiling_of_one_slice_gives_the_exact_product_and_the_same_bits() {
    assert_exact_and_equal(380, 6, &[(THIN, 1), (MEDIUM, 1), (WIDE, 1), (WIDE_SLICED, 1)]);
}

#[test]
fn the_slices_follow_from_the_shape_alone_and_fit_their_buffer() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..10_000 {
        let [inputs, outputs] = [(); 2].map(|()| TILE * rng.usize(1..300));
        let matrix = Matrix { weights: 0, bias: 0, inputs, outputs };
        let multiprocessors = rng.usize(1..200);
        let tiling = Tiling::dense(&matrix, rng.usize(1..600), multiprocessors);
        assert_eq!(tiling.slice_stages, Tiling::dense(&matrix, 1, 1).slice_stages);
        assert!(tiling.tile != WIDE || tiling.slice_stages == inputs / STAGE_INPUTS);
        if tiling.blocks_per_tile > 1 {
            let tiles = tiling.groups * outputs / TILE;
            let bytes = tiles * tiling.blocks_per_tile * tiling.tile.rows * TILE * 4;
            assert!(tiles <= multiprocessors);
            assert!(bytes <= multiprocessors * SLICE_BYTES_PER_MULTIPROCESSOR);
        }
    }
}

fn assert_exact_and_equal(inputs: usize, slice_stages: usize, tilings: &[(Tile, usize)]) {
    // The last tile of rows is partial.
    let rows = 150;
    let dir = tempfile::tempdir().unwrap();
    let sizes = json!({"hidden_size": inputs, "num_hidden_layers": 1, "attention_bias": true});
    TinyModel::create(dir.path(), DType::Bf16, 0, sizes);
    let model = Model::open(dir.path()).unwrap();
    let decoder = model.schema.decoder(&model.weights);
    let linear = decoder.products().next().unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let input: Vec<bf16> =
        (0..rows * padded(inputs)).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect();
    let bits: Vec<u16> = input.iter().map(|x| x.to_bits()).collect();

    let mut results = Vec::new();
    for target in targets() {
        let mut gpu = gpu::open(target).unwrap();
        let mut memory = Allocator::new(&mut *gpu);
        let mut weights = Weights::zeros(&decoder, 2);
        weights.write(memory.gpu, &decoder).unwrap();
        let start = weights.upload(&mut memory).unwrap();
        let matrix = *weights.decoder_at(start).products().next().unwrap();
        assert_eq!(Tiling::dense(&matrix, 1, 1).slice_stages, slice_stages);
        let bytes = 4 * rows * matrix.outputs;
        let operand = Operand {
            rows: memory.filled("a test", &vec![Row::default(); rows]).unwrap(),
            input: memory.filled("a test", &bits).unwrap(),
            count: rows as u32,
            inputs: matrix.inputs as u32,
            entries_per_row: 1,
            entries_per_input: 1,
            scale: 1.0,
            ..Operand::default()
        };
        let params = MatmulParams {
            weights: matrix.weights,
            bias: matrix.bias,
            out: memory.alloc("a test", bytes).unwrap(),
            partials: memory.alloc("a test", 2 * MAX_SLICES * bytes).unwrap(),
            arrival_counts: memory.zeroed("a test", 4 * rows).unwrap(),
            out_stride: matrix.outputs as u32,
            slice_stages: slice_stages as u32,
            ..MatmulParams::default()
        };
        for &(tile, blocks_per_tile) in tilings {
            let groups = rows.div_ceil(tile.rows);
            let launch = Tiling { tile, groups, slice_stages, blocks_per_tile }.launch(&matrix);
            let (operand, blocks_per_tile) =
                (Operand { tile_rows: tile.rows as u32, ..operand }, blocks_per_tile as u32);
            gpu.zero(params.out, bytes).unwrap();
            launch.run(&mut *gpu, MatmulParams { operand, blocks_per_tile, ..params }).unwrap();
            results.push(gpu.read(params.out, bytes).unwrap());
        }
    }
    assert!(results.iter().all(|result| *result == results[0]));

    let got = results[0].as_chunks().0;
    for (row, x) in input.chunks(padded(inputs)).enumerate() {
        for (output, Neuron { weights, bias }) in linear.outputs(8).into_iter().enumerate() {
            let (weights, bias) = (weights.unwrap(), bias.unwrap());
            let exact: f64 = (0..inputs).map(|k| x[k].to_f64() * f64::from(weights.get(k))).sum();
            let got = f32::from_le_bytes(got[row * got.len() / rows + output]);
            assert!((f64::from(got - bias) - exact).abs() < 1e-4, "row {row}, output {output}");
        }
    }
}
