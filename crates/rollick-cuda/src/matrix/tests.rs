//! A model reaches only the tiles that suit its sizes and the GPU's, so each is forced here.

use rollick_model::Model;
use rollick_model::testing::TinyModel;
use serde_json::json;

use super::*;
use crate::buffers::Allocator;
use crate::gpu::{self, Target, ThreadOrder};
use crate::layout::MatmulParams;
use crate::weights::Weights;

/// The GPU if `ROLLICK_TEST_DEVICE` is `cuda`, and otherwise the emulator in both orders.
fn targets() -> Vec<Target> {
    match std::env::var("ROLLICK_TEST_DEVICE").as_deref() {
        Ok("cuda") => vec![Target::Device(0)],
        _ => [ThreadOrder::Forward, ThreadOrder::Reverse].map(Target::Emulator).into(),
    }
}

#[test]
fn every_tile_gives_the_exact_product_and_the_same_bits() {
    // Deep enough that every pipeline wraps around, and with a partial last tile of rows.
    let (rows, inputs) = (150, 1000);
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
        let input = memory.filled("a test", &bits).unwrap();
        let bytes = 4 * rows * matrix.outputs;
        let out = memory.alloc("a test", bytes).unwrap();
        let thin = Launch { grid: [10, 8], ..matrix.launch(1, 1) };
        let launches =
            [thin, matrix.launch(rows, 1000), matrix.launch(rows, 8), matrix.launch(rows, 1)];
        assert_eq!(launches.map(|launch| launch.kernel), TILES.map(|tile| tile.kernel));
        for launch in launches {
            let Matrix { weights, bias, inputs, outputs } = matrix;
            let (rows, inputs, out_stride) = (rows as u32, inputs as u32, outputs as u32);
            let params =
                MatmulParams { weights, bias, input, out, rows, inputs, out_stride, mode: 0 };
            gpu.zero(out, bytes).unwrap();
            launch.run(&mut *gpu, params).unwrap();
            results.push(gpu.read(out, bytes).unwrap());
        }
    }
    assert!(results.iter().all(|result| *result == results[0]));

    let got = results[0].as_chunks().0;
    for (row, x) in input.chunks(padded(inputs)).enumerate() {
        for (output, Output { weights, bias }) in linear.outputs(8).into_iter().enumerate() {
            let (weights, bias) = (weights.unwrap(), bias.unwrap());
            let exact: f64 = (0..inputs).map(|k| x[k].to_f64() * f64::from(weights.get(k))).sum();
            let got = f32::from_le_bytes(got[row * got.len() / rows + output]);
            assert!((f64::from(got - bias) - exact).abs() < 1e-4, "row {row}, output {output}");
        }
    }
}
