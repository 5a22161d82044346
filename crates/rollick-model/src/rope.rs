//! Rotary position frequencies.
//!
//! They are rounded to f32 where transformers rounds them: at long positions that rounding moves
//! the angle more than any kernel's error does. All functions come from `libm`, whose results are
//! the same on every machine.

use std::f64::consts::TAU;

use serde::{Deserialize, Deserializer};

/// The `rope_parameters` or `rope_scaling` object of a config.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct RopeFields {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    pub rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    pub original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    /// Absent is true and null is false.
    #[serde(default, deserialize_with = "present")]
    truncate: Option<bool>,
    full_attention: Option<serde_json::Value>,
    sliding_attention: Option<serde_json::Value>,
}

fn present<'de, D: Deserializer<'de>>(value: D) -> Result<Option<bool>, D::Error> {
    Option::deserialize(value).map(|flag| flag.or(Some(false)))
}

/// Rotates element `i` of a head with element `i + size / 2`, and leaves those past `size` alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub(crate) frequencies: Vec<f32>,
    pub(crate) scale: f32,
}

impl Rope {
    /// How many of a head's values it turns.
    pub fn size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Writes the cosines at `position`, then the sines, into `size` floats.
    pub fn write_cos_sin(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cos), sin) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (s, c) = libm::sincosf(position as f32 * frequency);
            (*cos, *sin) = (c * self.scale, s * self.scale);
        }
    }
}

impl RopeFields {
    /// The rope for `head_dim` turned values, and the context that it serves.
    pub fn build(
        &self,
        theta: f64,
        head_dim: usize,
        context: usize,
    ) -> Result<(Rope, usize), String> {
        if self.full_attention.is_some() || self.sliding_attention.is_some() {
            return Err("rope parameters for each layer type are not supported".into());
        }
        let kind = self.rope_type.as_deref().or(self.legacy_type.as_deref()).unwrap_or("default");
        let need = |name: &str, value: Option<f64>| {
            value.filter(|&value| value > 0.0).ok_or(format!("{kind} rope needs a positive {name}"))
        };
        let periods = (0..head_dim / 2).map(|i| {
            let exponent = (2 * i) as f32 / head_dim as f32;
            libm::pow(f64::from(theta as f32), exponent.into()) as f32
        });
        let trained = self.original_max_position_embeddings.unwrap_or(context as f64);
        let (frequencies, scale, context): (Vec<f32>, _, _) = match kind {
            "default" => (periods.map(f32::recip).collect(), 1.0, context),
            "linear" => {
                let factor = need("factor", self.factor)? as f32;
                (periods.map(|period| period.recip() / factor).collect(), 1.0, context)
            }
            "llama3" => {
                let factor = need("factor", self.factor)? as f32;
                let low = need("low_freq_factor", self.low_freq_factor)? as f32;
                let high = need("high_freq_factor", self.high_freq_factor)? as f32;
                let scaled = |frequency: f32| {
                    let turns = trained as f32 / (TAU as f32 / frequency);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                (periods.map(f32::recip).map(scaled).collect(), 1.0, context)
            }
            "yarn" => {
                let factor = need("factor", self.factor.or(Some(context as f64 / trained)))?;
                let (low, high) = self.yarn_ramp(theta, head_dim, trained);
                let scaled = |(i, period): (usize, f32)| {
                    let kept =
                        1.0 - ((i as f32 - low as f32) / (high - low) as f32).clamp(0.0, 1.0);
                    (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
                };
                let context = context.max((trained * factor) as usize);
                (periods.enumerate().map(scaled).collect(), self.yarn_scale(factor) as f32, context)
            }
            _ => {
                return Err(format!(
                    "rope type {kind:?} is not supported; these are: default, linear, llama3, yarn"
                ));
            }
        };
        if !frequencies.iter().chain([&scale]).all(|value| value.is_finite()) {
            return Err("the rope parameters give frequencies that are not finite".into());
        }
        Ok((Rope { frequencies, scale }, context))
    }

    /// The frequencies between which YaRN goes from keeping to interpolating.
    fn yarn_ramp(&self, theta: f64, head_dim: usize, trained: f64) -> (f64, f64) {
        let dim = head_dim as f64;
        let index_of = |turns: Option<f64>, default: f64| {
            let turns = turns.filter(|&turns| turns != 0.0).unwrap_or(default);
            dim * libm::log(trained / (turns * TAU)) / (2.0 * libm::log(theta))
        };
        let (mut low, mut high) = (index_of(self.beta_fast, 32.0), index_of(self.beta_slow, 1.0));
        if self.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        (low, if low == high { high + 0.001 } else { high })
    }

    fn yarn_scale(&self, factor: f64) -> f64 {
        let scale = |weight: f64| 0.1 * weight * libm::log(factor.max(1.0)) + 1.0;
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(some), Some(all)) if some != 0.0 && all != 0.0 => scale(some) / scale(all),
            _ => scale(1.0),
        })
    }
}
