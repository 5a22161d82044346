//! Gathers one request's results, and gives them out whole or in deltas.

use std::mem::take;
use std::sync::Arc;

use rollick_core::{Finish, FinishReason, Selected, ValidRequest};

use crate::budget::{Charge, bytes_of};
use crate::transcript::Decoding;
use crate::{
    Completion, Delta, EngineError, Event, RequestOutput, RoutedExperts, Routing, WeightSpan,
};

/// When a request's tokens go to its caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Whole,
    BySample,
    ByStep,
}

pub(crate) struct Gather {
    pub(super) request: Arc<ValidRequest>,
    pub(super) output: RequestOutput,
    delivery: Delivery,
    charge: Charge,
}

impl Gather {
    pub fn new(
        request: Arc<ValidRequest>,
        decoding: Option<Decoding>,
        delivery: Delivery,
        charge: Charge,
    ) -> Self {
        let completion = |index| Completion {
            seed: request.sample_seed(index),
            tokens: Vec::new(),
            details: Vec::new(),
            finish_reason: FinishReason::Abort,
            stop_reason: None,
            weight_versions: Vec::new(),
            routed_experts: None,
        };
        let output = RequestOutput {
            prompt_token_ids: request.prompt.clone(),
            prompt_logprobs: request.scoring.as_ref().map(|_| Vec::new()),
            prompt_details: Vec::new(),
            completions: (0..request.n).map(completion).collect(),
            cached_tokens: 0,
            kv: None,
            decoding,
            charge: None,
        };
        Self { request, output, delivery, charge }
    }

    pub(super) fn score(&mut self, Selected { token, details }: Selected) {
        let scoring = self.request.scoring.as_ref().expect("it is being scored");
        self.output.prompt_logprobs.get_or_insert_default().push(token);
        if scoring.report.entropy || !scoring.token_ids.is_empty() {
            self.output.prompt_details.push(details);
        }
    }

    pub(super) fn unscore(&mut self) {
        (self.output.prompt_logprobs, self.output.prompt_details) = (Some(Vec::new()), Vec::new());
    }

    pub(super) fn routes(
        &mut self,
        index: usize,
        routing: Routing,
        ids: Vec<u16>,
    ) -> Result<(), EngineError> {
        self.charge.add(size_of_val(&*ids))?;
        let start = self.request.routed_experts_prompt_start;
        let so_far = &mut self.output.completions[index].routed_experts;
        so_far.get_or_insert(RoutedExperts { routing, start, ids: Vec::new() }).ids.extend(ids);
        Ok(())
    }

    /// The weights labelled `version` gave it.
    pub(super) fn token(
        &mut self,
        index: usize,
        selected: Selected,
        version: &Arc<str>,
    ) -> Result<(), EngineError> {
        let Selected { token, details } = selected;
        let details = self.request.has_details.then_some(details);
        self.charge.add(bytes_of(&token, details.as_ref()) + self.overhead())?;
        let completion = &mut self.output.completions[index];
        match completion.weight_versions.last_mut() {
            Some(span) if span.version == *version => span.end += 1,
            last => {
                let (version, start) = (version.clone(), last.map_or(0, |span| span.end));
                completion.weight_versions.push(WeightSpan { version, start, end: start + 1 });
            }
        }
        // A step's delta would otherwise hold room for four tokens.
        completion.tokens.reserve_exact(usize::from(self.delivery == Delivery::ByStep));
        completion.tokens.push(token);
        completion.details.extend(details);
        Ok(())
    }

    pub(super) fn finish(&mut self, index: usize, finish: Finish, cached: usize) {
        let completion = &mut self.output.completions[index];
        (completion.finish_reason, completion.stop_reason) = (finish.reason, finish.stop_reason);
        if index == 0 {
            self.output.cached_tokens = cached;
        }
    }

    pub(super) fn is_due(&self, has_ended: bool) -> bool {
        self.delivery == Delivery::ByStep || self.delivery == Delivery::BySample && has_ended
    }

    /// What the sample has gained since its last delta. `cached` is given once it has ended.
    pub(super) fn delta(&mut self, index: usize, cached: Option<usize>) -> Delta {
        let overhead = self.overhead();
        let completion = &mut self.output.completions[index];
        let (tokens, details) = (take(&mut completion.tokens), take(&mut completion.details));
        let routed_experts = completion.routed_experts.take_if(|_| cached.is_some());
        let sizes =
            tokens.iter().enumerate().map(|(at, own)| bytes_of(own, details.get(at)) + overhead);
        let bytes =
            sizes.sum::<usize>() + routed_experts.as_ref().map_or(0, |own| size_of_val(&*own.ids));
        Delta {
            index,
            seed: completion.seed,
            tokens,
            details,
            text: None,
            finish: cached.map(|_| completion.finish()),
            weight_versions: cached.map_or(Vec::new(), |_| completion.weight_versions.clone()),
            routed_experts,
            cached_tokens: cached.unwrap_or(0),
            charge: Some(Arc::new(self.charge.split(bytes))),
        }
    }

    pub(super) fn into_output(self) -> RequestOutput {
        RequestOutput { charge: Some(Arc::new(self.charge)), ..self.output }
    }

    /// Each token of a stream may have a delta of its own.
    fn overhead(&self) -> usize {
        if self.delivery == Delivery::ByStep { size_of::<Event>() } else { 0 }
    }
}
