//! A row's results do not depend on the rows beside it, whichever way the product takes.

use rollick_model::testing::TinyModel;
use rollick_model::{Activation, DType, Model};
use serde_json::json;

use super::input::strassen_shape;
use super::{Epilogue, Room, RowGroup, multiply};
use crate::Precision;
use crate::matrix::Matrix;
use crate::memory::Arena;
use crate::pool::Pool;
use crate::simd::{Isa, LANES, RUN, RunWeights, Simd, vectorized, with_simd};

const INPUTS: usize = 1024;

/// A few values carry most of the norm, so that a sum of two leaves an i16.
fn add_spikes(row: &mut [f32], rng: &mut fastrand::Rng) {
    for place in [3, INPUTS / 2 + 3] {
        row[place] = (1.0 + rng.f32()) * if rng.bool() { 1e3 } else { -1e3 };
    }
}

/// Two versions of a model. The second has spikes in the first outputs of its embedding.
fn models(rng: &mut fastrand::Rng) -> [(Model, tempfile::TempDir); 2] {
    [0, 2 * LANES].map(|spiked| {
        let dir = tempfile::tempdir().unwrap();
        let config = json!({
            "hidden_size": INPUTS, "vocab_size": 70, "num_hidden_layers": 1, "tie_word_embeddings": true,
        });
        let mut tiny = TinyModel::create(dir.path(), DType::F32, 0, config);
        let (_, values) = tiny.tensors.get_mut("model.embed_tokens.weight").unwrap();
        values.chunks_mut(INPUTS).take(spiked).for_each(|row| add_spikes(row, rng));
        tiny.save(dir.path());
        (Model::open(dir.path()).unwrap(), dir)
    })
}

fn assert_rows_are_as_alone<S: Simd>(
    s: S,
    pool: &mut Pool,
    matrix: &Matrix,
    (rows, epilogue): (usize, Epilogue),
    rng: &mut fastrand::Rng,
) {
    let (mut arena, mut room) = (Arena::default(), Room::default());
    let [mut input, mut together, mut alone] =
        [(); 3].map(|()| arena.activations(rows, INPUTS).unwrap());
    for row in 0..rows {
        let x = input.row_mut(row).as_flattened_mut();
        x.fill_with(|| rng.f32() - 0.5);
        match rng.u8(..8) {
            0 => x.fill(0.0),
            // With these bits it would round to -32,768.
            1 => x[5] = f32::from_bits(0x7fc0_8000),
            2..5 => add_spikes(x, rng),
            _ => {}
        }
        together.row_mut(row).as_flattened_mut().fill_with(|| rng.f32());
        alone.row_mut(row).copy_from_slice(together.row(row));
    }
    let all = [RowGroup { matrix, rows: 0..rows }];
    assert_eq!(strassen_shape(s, &all, None).is_some(), S::STRASSEN && !s.has_vnni());
    multiply(s, pool, &all, (&input, None), &mut room, None, (epilogue, &mut together));
    let each = Vec::from_iter((0..rows).map(|row| RowGroup { matrix, rows: row..row + 1 }));
    multiply(s, pool, &each, (&input, None), &mut room, None, (epilogue, &mut alone));
    for row in 0..rows {
        let [together, alone] = [&together, &alone].map(|grid| {
            let values = grid.row(row).as_flattened().iter();
            Vec::from_iter(values.map(|x| (!x.is_nan()).then_some(x.to_bits())))
        });
        assert_eq!(together, alone, "row {row} of {rows} on {}", S::NAME);
    }
}

#[test]
fn many_rows_of_integers_give_the_bits_of_each_alone() {
    let (mut rng, mut pool) = (fastrand::Rng::with_seed(0), Pool::new(Some(2)).unwrap());
    let models = models(&mut rng);
    let decoders = models.each_ref().map(|(model, _)| model.schema.decoder(&model.weights));
    let heads = decoders.each_ref().map(|decoder| decoder.head());
    // Tiles of each height, odd rows out, and several blocks.
    let cases = [
        (32, Epilogue::Store),
        (37, Epilogue::Gate(Activation::Silu)),
        (50, Epilogue::Add(0.5)),
        (155, Epilogue::Divide(3.0)),
    ];
    for isa in Isa::all() {
        let mut matrix = Matrix::zeros(heads[0], Precision::Fast, &mut Arena::default()).unwrap();
        with_simd!(isa, |s| {
            // An update must not inherit what was found for the last weights.
            for (head, fit) in [(heads[0], true), (heads[1], false), (heads[0], true)] {
                matrix.write(head, &mut (s, &mut pool, Arena::default())).unwrap();
                assert_eq!([0, 2].map(|panel| matrix.sums_fit(s, panel)), [fit, true]);
                for case in cases {
                    assert_rows_are_as_alone(s, &mut pool, &matrix, case, &mut rng);
                }
            }
        });
    }
}

#[test]
fn runs_give_the_same_sums_on_every_instruction_set() {
    let mut rng = fastrand::Rng::with_seed(0);
    let (mut rows, mut weights) = ([[[0_i32; RUN]; 5]; 3], [[[[0_i32; LANES]; RUN]; 3]; 2]);
    rng.fill(bytemuck::cast_slice_mut(&mut rows));
    rng.fill(bytemuck::cast_slice_mut(&mut weights));
    let results = |isa: Isa| {
        let ([first, second], mut summed) = (&weights, weights[0]);
        let weights = RunWeights { first, second, summed: &mut summed };
        let sums = with_simd!(isa, |s| {
            let sums = vectorized!(s, s.dot_runs::<5, -1>(&rows, weights, (std::ptr::null(), 0)));
            sums.map(|sums| s.words(sums))
        });
        (sums, summed)
    };
    for isa in Isa::all() {
        assert_eq!(results(isa), results(Isa::PORTABLE), "{isa:?}");
    }
}
