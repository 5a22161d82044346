//! Gathers each request's tokens, and finds its stop strings.

use std::collections::HashMap;

use rollick_core::{
    Finish, FinishReason, NonFinite, RequestId, SampleId, Sink, Token, ValidRequest,
};
use rollick_text::TextStream;

use crate::output::Decoding;
use crate::{Completion, EngineError, RequestOutput};

pub(crate) type Reply = flume::Sender<Result<RequestOutput, EngineError>>;

/// Each of `n`, the length and the lists of a token has a limit, but their product needs one too.
const MAX_RESULT_BYTES: usize = 1 << 30;

/// A request that has samples still to finish.
pub(crate) struct Open {
    output: RequestOutput,
    error: Option<EngineError>,
    unfinished: u32,
    bytes: usize,
    /// Only stop strings need text on the engine's thread.
    streams: HashMap<u32, TextStream>,
    reply: Reply,
}

impl Open {
    pub fn new(request: &ValidRequest, decoding: Option<Decoding>, reply: Reply) -> Self {
        let completion = |index| Completion {
            seed: request.sample_seed(index),
            tokens: Vec::new(),
            finish_reason: FinishReason::Abort,
            stop_reason: None,
        };
        let output = RequestOutput {
            prompt_token_ids: request.prompt.clone(),
            prompt_logprobs: request.prompt_logprobs.map(|_| Vec::new()),
            completions: (0..request.n).map(completion).collect(),
            cached_tokens: 0,
            decoding,
        };
        Self {
            output,
            error: None,
            unfinished: request.n,
            bytes: 0,
            streams: HashMap::new(),
            reply,
        }
    }
}

#[derive(Default)]
pub(crate) struct Results {
    open: HashMap<RequestId, Open>,
    finished: Vec<Open>,
}

impl Results {
    pub fn open(&mut self, id: RequestId, open: Open) {
        self.open.insert(id, open);
    }

    pub fn deliver(&mut self) {
        for Open { output, error, reply, .. } in self.finished.drain(..) {
            // A caller that has left needs no answer.
            _ = reply.send(error.map_or(Ok(output), Err));
        }
    }

    fn get(&mut self, id: RequestId) -> &mut Open {
        self.open.get_mut(&id).expect("the scheduler reports only open requests")
    }
}

impl Sink for Results {
    fn prompt_token(&mut self, request: RequestId, token: Token) {
        self.get(request).output.prompt_logprobs.get_or_insert_default().push(token);
    }

    fn token(&mut self, sample: SampleId, token: Token) -> Option<String> {
        let Open { output, streams, error, bytes, .. } = self.get(sample.request);
        *bytes += size_of::<Token>() + size_of_val(&*token.top) + size_of_val(&*token.mask);
        if *bytes > MAX_RESULT_BYTES {
            *error = Some(EngineError::TooLarge);
        }
        if error.is_some() {
            // The request fails, so this sample need not go on.
            return Some(String::new());
        }
        let id = token.id;
        output.completions[sample.index as usize].tokens.push(token);
        let decoding = output.decoding.as_ref().filter(|decoding| decoding.has_stop_strings())?;
        let stream = streams.entry(sample.index);
        match stream.or_insert_with(|| decoding.stream(&output.prompt_token_ids)).push(id) {
            Ok(stop) => stop.map(str::to_owned),
            Err(cause) => {
                *error = Some(cause.into());
                None
            }
        }
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, NonFinite>, cached: usize) {
        let open = self.get(sample.request);
        let completion = &mut open.output.completions[sample.index as usize];
        match finish {
            Ok(Finish { reason, stop_reason }) => {
                (completion.finish_reason, completion.stop_reason) = (reason, stop_reason);
            }
            Err(NonFinite) => open.error = Some(EngineError::NonFinite),
        }
        if sample.index == 0 {
            open.output.cached_tokens = cached;
        }
        open.streams.remove(&sample.index);
        open.unfinished -= 1;
        if open.unfinished == 0 {
            self.finished.extend(self.open.remove(&sample.request));
        }
    }
}

#[cfg(test)]
mod tests {
    use rollick_core::{Limits, Request};

    use super::*;

    #[test]
    fn a_request_whose_results_pass_the_limit_is_stopped_and_fails() {
        let limits = Limits { vocab_size: 2, max_model_len: 9, eos_token_ids: vec![] };
        let request = Request::new(vec![0], Default::default()).validate(&limits, 0).unwrap();
        let sample = SampleId { request: RequestId { priority: 0, arrival: 0 }, index: 0 };
        let (mut results, (reply, output)) = (Results::default(), flume::bounded(1));
        results.open(sample.request, Open::new(&request, None, reply));
        // Zeroed pages that nothing touches take no memory.
        let half = || Token { mask: vec![0; MAX_RESULT_BYTES / 8], ..Token::default() };
        assert_eq!([(); 2].map(|()| results.token(sample, half()).is_some()), [false, true]);
        results.finish(sample, Ok(FinishReason::Stop.into()), 0);
        results.deliver();
        assert_eq!(output.recv().unwrap().unwrap_err(), EngineError::TooLarge);
    }
}
