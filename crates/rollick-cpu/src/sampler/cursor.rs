//! A sample's history, and the edits to the logits that come before the temperature.

use std::collections::HashMap;
use std::sync::Arc;

use rollick_core::{Allowed, Guide, Noise, SampleError, Selection, SlotInit};

use crate::simd::{LANES, Lanes};

#[derive(Clone)]
pub(crate) struct Cursor {
    pub selection: Arc<Selection>,
    pub noise: Noise,
    guide: Option<Box<dyn Guide>>,
    generated: u32,
    /// How often each id of the prompt or output is in the output. Kept only for penalties.
    seen: HashMap<u32, u32>,
}

impl Cursor {
    pub fn new(init: &SlotInit) -> Self {
        let penalized = init.prompt.iter().filter(|_| init.selection.has_penalties());
        let mut cursor = Self {
            selection: init.selection.clone(),
            noise: Noise::new(init.seed, init.prompt.iter().copied()),
            guide: None,
            generated: 0,
            seen: penalized.map(|&id| (id, 0)).collect(),
        };
        init.output.iter().for_each(|&id| cursor.advance(id));
        Self { guide: init.guide(), ..cursor }
    }

    /// How many more tokens the sample may have.
    pub fn room(&self) -> usize {
        self.selection.max_tokens.saturating_sub(self.generated) as usize
    }

    pub fn allowed(&mut self) -> Result<Allowed, SampleError> {
        self.guide.as_mut().map_or(Ok(Allowed::default()), |guide| guide.allowed())
    }

    pub fn advance(&mut self, id: u32) {
        self.guide.iter_mut().for_each(|guide| guide.advance(id));
        self.noise.advance(id);
        self.generated += 1;
        if self.selection.has_penalties() {
            *self.seen.entry(id).or_default() += 1;
        }
    }

    /// Applies bias and masks, then penalties, to a copy in `out`. False if there are none.
    pub fn edit(&self, raw: &[Lanes], allowed: &Allowed, out: &mut Vec<Lanes>) -> bool {
        let selection = &*self.selection;
        let early = self.generated < selection.min_tokens;
        let masked = if early { &selection.early_masked_ids[..] } else { &[] };
        let restricted = !selection.allowed_ids.is_empty();
        if !restricted
            && allowed.bits.is_none()
            && masked.is_empty()
            && selection.logit_bias.is_empty()
            && self.seen.is_empty()
        {
            return false;
        }
        out.clear();
        if restricted {
            out.resize(raw.len(), [f32::NEG_INFINITY; LANES]);
        } else {
            out.extend_from_slice(raw);
        }
        let (raw, out) = (raw.as_flattened(), out.as_flattened_mut());
        selection.allowed_ids.iter().for_each(|&id| out[id as usize] = raw[id as usize]);
        masked.iter().for_each(|&id| out[id as usize] = f32::NEG_INFINITY);
        for (logits, &bits) in out.chunks_mut(32).zip(allowed.bits.iter().flatten()) {
            if bits == 0 {
                logits.fill(f32::NEG_INFINITY);
                continue;
            }
            let mut banned = !bits;
            while let Some(logit) = logits.get_mut(banned.trailing_zeros() as usize) {
                (*logit, banned) = (f32::NEG_INFINITY, banned & (banned - 1));
            }
        }

        // A masked logit stays masked, and no other may overflow into an infinity.
        let mut change = |id: u32, new: &dyn Fn(f32) -> f32| {
            let logit = &mut out[id as usize];
            if logit.is_finite() {
                *logit = new(*logit).clamp(f32::MIN, f32::MAX);
            }
        };
        selection.logit_bias.iter().for_each(|&(id, bias)| change(id, &|logit| logit + bias));
        let &Selection { repetition_penalty, presence_penalty, frequency_penalty, .. } = selection;
        for (&id, &count) in &self.seen {
            let presence = if count > 0 { presence_penalty } else { 0.0 };
            change(id, &|x| {
                let x = if x < 0.0 { x * repetition_penalty } else { x / repetition_penalty };
                x - frequency_penalty * count as f32 - presence
            });
        }
        true
    }
}
