//! The launches of kernels/pack.cu. They need no memory of their own.

use bytemuck::{Pod, Zeroable};
use rollick_model::{DType, DeviceLinear, DeviceValues, DeviceVector, Form, Spread};

use crate::CudaError;
use crate::gpu::{DevicePtr, Gpu, Launch};
use crate::matrix::{GATE_RUN, Matrix};

const THREADS: usize = 256;
/// What a block of `pack_rows` takes.
const ROWS: usize = 16;
const COLUMNS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    source: DevicePtr,
    target: DevicePtr,
    dtype: u32,
    rows: u32,
    columns: u32,
    first: u32,
    run: u32,
    stride: u32,
    width: u32,
    form: u32,
}

impl Params {
    fn new(source: DeviceValues, target: DevicePtr, spread: Spread) -> Self {
        Self {
            source: source.address,
            target,
            dtype: match source.dtype {
                DType::F32 => 0,
                DType::Bf16 => 1,
                DType::F16 => 2,
            },
            rows: source.rows as u32,
            columns: source.columns as u32,
            first: spread.first as u32,
            run: spread.run as u32,
            stride: spread.stride as u32,
            width: 0,
            form: 0,
        }
    }
}

pub(super) fn linear(
    gpu: &mut dyn Gpu,
    matrix: &Matrix,
    linear: &DeviceLinear,
) -> Result<(), CudaError> {
    for (part, spread) in linear.parts(GATE_RUN) {
        if let Some(weight) = part.weight {
            let params = Params::new(weight, matrix.weights, spread);
            let grid = [weight.rows.div_ceil(ROWS), weight.columns.div_ceil(COLUMNS)];
            Launch::new("pack_rows", grid, THREADS, 0)
                .run(gpu, Params { width: matrix.inputs as u32, ..params })?;
        }
        if let Some(bias) = part.bias {
            values(gpu, Params::new(bias, matrix.bias, spread))?;
        }
    }
    Ok(())
}

pub(super) fn vector(
    gpu: &mut dyn Gpu,
    target: DevicePtr,
    vector: &DeviceVector,
) -> Result<(), CudaError> {
    let Some(stored) = vector.stored else { return Ok(()) };
    let form = match vector.form {
        Form::Plain => 0,
        Form::OnePlus => 1,
        Form::NegativeExp => 2,
        Form::Transposed => 3,
    };
    let in_order = Spread { first: 0, run: 1, stride: 1 };
    values(gpu, Params { form, ..Params::new(stored, target, in_order) })
}

fn values(gpu: &mut dyn Gpu, params: Params) -> Result<(), CudaError> {
    let count = params.rows as usize * params.columns as usize;
    Launch::new("pack_values", [count.div_ceil(THREADS), 1], THREADS, 0).run(gpu, params)
}
