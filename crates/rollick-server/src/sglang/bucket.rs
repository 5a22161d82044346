//! The tensors that one call announces, checked against the model before any memory is taken.

use std::collections::HashSet;

use rollick_engine::{Engine, check_weight_version};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::controls::collective::Incoming;
use crate::error::ApiError;

const DTYPES: [&str; 3] = ["float32", "bfloat16", "float16"];
/// Of a tensor that the model has no use for. The model's shapes bound the others.
const MAX_DROPPED_ELEMENTS: usize = 1 << 31;
const MAX_TENSORS: usize = 1 << 18;

#[derive(Deserialize, ToSchema)]
pub(super) struct Bucket {
    /// Rank 0 broadcasts the tensors in this order.
    names: Vec<String>,
    dtypes: Vec<String>,
    shapes: Vec<Vec<usize>>,
    /// Labels the tokens that the new weights give. The default is their fingerprint.
    pub weight_version: Option<String>,
    /// Must be null: each tensor is a broadcast of its own.
    load_format: Option<String>,
}

pub(super) struct Plan {
    pub tensors: Vec<Incoming>,
    /// A bad bucket is still received, since its sender reads no reply before it has sent it all.
    pub fault: Option<ApiError>,
}

impl Bucket {
    /// An error is a bucket that cannot even be received.
    pub fn plan(self, engine: &Engine) -> Result<Plan, ApiError> {
        let Self { names, dtypes, shapes, weight_version, load_format } = self;
        if load_format.is_some() {
            return Err(ApiError::unsupported("load_format"));
        }
        if !(1..=MAX_TENSORS).contains(&names.len()) {
            return Err(ApiError::bad_request("names", &format!("must list 1 to {MAX_TENSORS}")));
        }
        if (dtypes.len(), shapes.len()) != (names.len(), names.len()) {
            return Err(ApiError::bad_request("names", "must be as long as dtypes and shapes"));
        }
        let label = weight_version.as_deref().map(check_weight_version).and_then(Result::err);
        let mut fault = label.map(|error| ApiError::bad_request(error.param, &error.problem));
        let (mut tensors, mut seen) = (Vec::new(), HashSet::new());
        for ((name, dtype), shape) in names.into_iter().zip(dtypes).zip(shapes) {
            let refuse = |param, problem: String| Err(ApiError::bad_request(param, &problem));
            let verdict = match engine.check_tensor(&name, &shape) {
                Err(error) => refuse("names", format!("lists a tensor that does not fit: {error}")),
                Ok(true) if !seen.insert(name.clone()) => {
                    refuse("names", format!("has {name} twice"))
                }
                Ok(true) if !DTYPES.contains(&dtype.as_str()) => {
                    refuse("dtypes", format!("has {dtype} for {name}, and not one of {DTYPES:?}"))
                }
                Ok(used) => Ok(used),
            };
            let keep = matches!(verdict, Ok(true));
            fault = fault.or(verdict.err());
            let elements = shape.iter().fold(1, |all: usize, &size| all.saturating_mul(size));
            if !keep && elements > MAX_DROPPED_ELEMENTS {
                let problem = format!("gives {name} over {MAX_DROPPED_ELEMENTS} elements");
                return Err(ApiError::bad_request("shapes", &problem));
            }
            tensors.push(Incoming { name, dtype, shape, keep });
        }
        if fault.is_some() {
            tensors.iter_mut().for_each(|tensor| tensor.keep = false);
        }
        Ok(Plan { tensors, fault })
    }
}
