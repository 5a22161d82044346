//! Gathers or streams each request's tokens, and finds its stop strings.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rollick_core::{
    Finish, FinishReason, Hold, RequestId, SampleError, SampleId, Selected, Sink, ValidRequest,
};
use rollick_text::TextStream;

use crate::holds::Holds;
use crate::transcript::Decoding;
use crate::{
    Completion, Delta, EngineError, Event, Handoff, Observer, RequestOutput, RoutedExperts,
    Routing, SampleReport, WeightSpan,
};

pub(crate) type Reply = flume::Sender<Result<Event, EngineError>>;

/// Each of `n`, the length and the lists of a token has a limit, but their product needs one too.
/// It also bounds what a stream that nobody reads can hold.
const MAX_RESULT_BYTES: usize = 1 << 30;

/// When a request's tokens go to its caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Whole,
    BySample,
    ByStep,
}

/// A sample that has begun and not finished.
struct Running {
    admitted: Instant,
    /// When its first and its latest token came.
    token_times: Option<(Instant, Instant)>,
    tokens: usize,
    /// Only stop strings need text on the engine's thread.
    text: Option<TextStream>,
}

/// A request that has samples still to finish.
pub(crate) struct Open {
    output: RequestOutput,
    error: Option<EngineError>,
    arrived: Instant,
    unfinished: u32,
    bytes: usize,
    request: Arc<ValidRequest>,
    running: HashMap<u32, Running>,
    delivery: Delivery,
    handoff: Handoff,
    reply: Reply,
    /// A stream hears here of a refusal. Dropping it says that there is none.
    pub verdict: Option<flume::Sender<EngineError>>,
}

impl Open {
    pub fn new(
        request: &Arc<ValidRequest>,
        decoding: Option<Decoding>,
        delivery: Delivery,
        handoff: Handoff,
        reply: Reply,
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
        };
        let (arrived, running) = (Instant::now(), HashMap::new());
        Self {
            output,
            error: None,
            arrived,
            unfinished: request.n,
            bytes: 0,
            request: request.clone(),
            running,
            delivery,
            handoff,
            reply,
            verdict: None,
        }
    }

    pub fn refuse(self, error: EngineError) {
        _ = self.verdict.map(|verdict| verdict.send(error.clone()));
        _ = self.reply.send(Err(error));
    }
}

pub(crate) struct Results {
    pub holds: Holds,
    /// Labels the tokens from now on.
    pub weight_version: Arc<str>,
    pub observer: Option<Arc<dyn Observer>>,
    routing: Option<Routing>,
    open: HashMap<RequestId, Open>,
    /// What is to be sent after this step.
    outbox: Vec<(Reply, Result<Event, EngineError>)>,
}

impl Results {
    pub fn new(holds: Holds, weight_version: Arc<str>, routing: Option<Routing>) -> Self {
        Self {
            holds,
            weight_version,
            observer: None,
            routing,
            open: HashMap::new(),
            outbox: Vec::new(),
        }
    }

    pub fn open(&mut self, id: RequestId, open: Open) {
        self.open.insert(id, Open { verdict: None, ..open });
    }

    pub fn open_requests(&self) -> Vec<RequestId> {
        self.open.keys().copied().collect()
    }

    pub fn handoff(&self, id: RequestId) -> &Handoff {
        &self.open[&id].handoff
    }

    /// Has the request answer with `error` once its samples have ended.
    pub fn fail(&mut self, id: RequestId, error: EngineError) {
        get(&mut self.open, id).error = Some(error);
    }

    pub fn deliver(&mut self) {
        for (reply, event) in self.outbox.drain(..) {
            // A caller that has left needs no answer.
            _ = reply.send(event);
        }
    }

    /// Keeps a sample's news for the whole reply, or adds it to this step's delta.
    fn record(&mut self, sample: SampleId, token: Option<Selected>, end: Option<(Finish, usize)>) {
        let (finish, cached) = end.unzip();
        let cached_tokens = cached.unwrap_or(0);
        let Open { output, delivery, reply, error, request, .. } =
            get(&mut self.open, sample.request);
        let (index, completion) =
            (sample.index as usize, &mut output.completions[sample.index as usize]);
        if let Some(Finish { reason, stop_reason }) = finish.clone() {
            (completion.finish_reason, completion.stop_reason) = (reason, stop_reason);
        }
        let spans = &mut completion.weight_versions;
        match spans.last_mut() {
            _ if token.is_none() => {}
            Some(span) if span.version == self.weight_version => span.end += 1,
            last => {
                let (version, start) =
                    (self.weight_version.clone(), last.map_or(0, |span| span.end));
                spans.push(WeightSpan { version, start, end: start + 1 });
            }
        }
        let weight_versions = if finish.is_some() { spans.clone() } else { Vec::new() };
        // A step's delta would otherwise hold room for four tokens.
        completion
            .tokens
            .reserve_exact(usize::from(*delivery == Delivery::ByStep && token.is_some()));
        if let Some(Selected { token, details }) = token.filter(|_| error.is_none()) {
            completion.tokens.push(token);
            completion.details.extend(request.has_details.then_some(details));
        }
        let is_due = match delivery {
            Delivery::Whole => false,
            Delivery::BySample => finish.is_some(),
            Delivery::ByStep => true,
        };
        if !is_due || error.is_some() {
            return;
        }
        let tokens = std::mem::take(&mut completion.tokens);
        let details = std::mem::take(&mut completion.details);
        let routed_experts = completion.routed_experts.take_if(|_| finish.is_some());
        match self.outbox.last_mut() {
            Some((to, Ok(Event::Delta(delta))))
                if delta.index == index && to.same_channel(reply) =>
            {
                delta.tokens.extend(tokens);
                delta.details.extend(details);
                (delta.finish, delta.weight_versions) = (finish, weight_versions);
                (delta.routed_experts, delta.cached_tokens) = (routed_experts, cached_tokens);
            }
            _ => {
                let delta = Delta {
                    index,
                    seed: completion.seed,
                    tokens,
                    details,
                    text: None,
                    finish,
                    weight_versions,
                    routed_experts,
                    cached_tokens,
                };
                self.outbox.push((reply.clone(), Ok(Event::Delta(delta))));
            }
        }
    }
}

fn get(open: &mut HashMap<RequestId, Open>, id: RequestId) -> &mut Open {
    open.get_mut(&id).expect("the scheduler reports only open requests")
}

impl Sink for Results {
    fn admitted(&mut self, sample: SampleId) {
        let Open { output, running, .. } = get(&mut self.open, sample.request);
        running.entry(sample.index).or_insert_with(|| {
            let text =
                output.decoding.as_ref().filter(|d| d.has_stop_strings()).map(Decoding::stream);
            Running { admitted: Instant::now(), token_times: None, tokens: 0, text }
        });
    }

    fn prompt_token(&mut self, request: RequestId, Selected { token, details }: Selected) {
        let Open { output, request, .. } = get(&mut self.open, request);
        let scoring = request.scoring.as_ref().expect("it is being scored");
        output.prompt_logprobs.get_or_insert_default().push(token);
        if scoring.report.entropy || !scoring.token_ids.is_empty() {
            output.prompt_details.push(details);
        }
    }

    fn unscore(&mut self, request: RequestId) {
        let output = &mut get(&mut self.open, request).output;
        (output.prompt_logprobs, output.prompt_details) = (Some(Vec::new()), Vec::new());
    }

    fn import(&mut self, request: RequestId, hold: Option<Hold>) {
        let sender = get(&mut self.open, request).handoff.import.take().expect("it asked for one");
        if let Some(hold) = hold {
            // If nobody listens, dropping the blocks has the request compute them.
            _ = sender.send(self.holds.import(request, hold));
        }
    }

    fn export(&mut self, request: RequestId, hold: Hold) {
        get(&mut self.open, request).output.kv = Some(Arc::new(self.holds.export(hold)));
    }

    fn routes(&mut self, sample: SampleId, ids: Vec<u16>) {
        let routing = self.routing.expect("the executor records them");
        let open = get(&mut self.open, sample.request);
        open.bytes += size_of_val(&*ids);
        if open.bytes > MAX_RESULT_BYTES {
            open.error = Some(EngineError::TooLarge);
            return;
        }
        let start = open.request.routed_experts_prompt_start;
        let so_far = &mut open.output.completions[sample.index as usize].routed_experts;
        so_far.get_or_insert(RoutedExperts { routing, start, ids: Vec::new() }).ids.extend(ids);
    }

    fn token(&mut self, sample: SampleId, selected: Selected) -> Option<String> {
        let Selected { token, details } = &selected;
        let Open { running, error, bytes, arrived, delivery, request, .. } =
            get(&mut self.open, sample.request);
        let (running, now) =
            (running.get_mut(&sample.index).expect("it was admitted"), Instant::now());
        match (&self.observer, running.token_times) {
            (Some(observer), None) => observer.first_token(now - *arrived),
            (Some(observer), Some((_, latest))) => observer.next_token(now - latest),
            (None, _) => {}
        }
        running.token_times.get_or_insert((now, now)).1 = now;
        running.tokens += 1;

        *bytes += size_of_val(token) + size_of_val(&*token.top) + size_of_val(&*token.mask);
        if request.has_details {
            *bytes += size_of_val(details) + size_of_val(&*details.token_id_logprobs);
        }
        *bytes += if *delivery == Delivery::ByStep { size_of::<Event>() } else { 0 };
        if *bytes > MAX_RESULT_BYTES {
            *error = Some(EngineError::TooLarge);
        }
        let mut stop = None;
        match running.text.as_mut().map(|text| text.push(token.id)) {
            Some(Err(cause)) => *error = Some(cause.into()),
            Some(Ok(found)) => stop = found.map(str::to_owned),
            None => {}
        }
        // If the request fails, this sample need not go on.
        let stop = error.as_ref().map(|_| String::new()).or(stop);
        self.record(sample, Some(selected), None);
        stop
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, SampleError>, cached: usize) {
        match finish {
            Ok(finish) => self.record(sample, None, Some((finish, cached))),
            Err(error) => self.fail(sample.request, error.into()),
        }
        let open = get(&mut self.open, sample.request);
        let (running, now) = (open.running.remove(&sample.index), Instant::now());
        if let Some(observer) = &self.observer {
            let admitted = running.as_ref().map_or(now, |running| running.admitted);
            let first_token = running
                .as_ref()
                .and_then(|running| running.token_times)
                .map_or(now, |times| times.0);
            let reason = open.output.completions[sample.index as usize].finish_reason;
            observer.finish(&SampleReport {
                finish_reason: open.error.is_none().then_some(reason),
                prompt_tokens: open.output.prompt_token_ids.len(),
                generated_tokens: running.map_or(0, |running| running.tokens),
                queue: admitted - open.arrived,
                prefill: first_token - admitted,
                decode: now - first_token,
            });
        }
        if sample.index == 0 {
            open.output.cached_tokens = cached;
        }
        open.unfinished -= 1;
        if open.unfinished == 0 {
            let Open { output, error, reply, .. } =
                self.open.remove(&sample.request).expect("it is open");
            self.outbox.push((reply, error.map_or(Ok(Event::Done(output)), Err)));
        }
    }
}

#[cfg(test)]
mod tests {
    use rollick_core::{Limits, Request, Token};

    use super::*;

    #[test]
    fn a_request_whose_results_pass_the_limit_is_stopped_and_fails() {
        let limits = Limits { vocab_size: 2, max_model_len: 9, eos_token_ids: vec![] };
        let request = Request::new(vec![0], Default::default()).validate(&limits, 0).unwrap();
        let sample = SampleId { request: RequestId { priority: 0, arrival: 0 }, index: 0 };
        let mut results =
            Results::new(Holds::new(std::sync::mpsc::channel().0, 0), "".into(), None);
        let (reply, output) = flume::bounded(1);
        results.open(
            sample.request,
            Open::new(&Arc::new(request), None, Delivery::Whole, Handoff::default(), reply),
        );
        results.admitted(sample);
        // Zeroed pages that nothing touches take no memory.
        let half = || Token { mask: vec![0; MAX_RESULT_BYTES / 8], ..Token::default() }.into();
        assert_eq!([(); 2].map(|()| results.token(sample, half()).is_some()), [false, true]);
        results.finish(sample, Ok(FinishReason::Stop.into()), 0);
        results.deliver();
        assert_eq!(output.recv().unwrap().unwrap_err(), EngineError::TooLarge);
    }
}
