//! Takes what the scheduler reports of each open request, and answers its caller.

mod gather;
mod timing;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use rollick_core::{
    Finish, FinishReason, Hold, RequestId, SampleError, SampleId, Selected, Sink, StopReason,
};
use rollick_text::TextStream;

pub(crate) use self::gather::{Delivery, Gather};
use self::timing::Timing;
use crate::holds::Holds;
use crate::transcript::Decoding;
use crate::{EngineError, Event, Handoff, Observer, Routing};

pub(crate) type Reply = flume::Sender<Result<Event, EngineError>>;

/// A sample that has begun and not finished.
struct Running {
    timing: Timing,
    /// Only stop strings need text on the engine's thread.
    text: Option<TextStream>,
}

/// A request that has samples still to finish.
pub(crate) struct Open {
    gather: Gather,
    error: Option<EngineError>,
    arrived: Instant,
    unfinished: u32,
    running: HashMap<u32, Running>,
    handoff: Handoff,
    reply: Reply,
    /// A stream hears here of a refusal. Dropping it says that there is none.
    pub verdict: Option<flume::Sender<EngineError>>,
}

impl Open {
    pub fn new(gather: Gather, handoff: Handoff, reply: Reply) -> Self {
        let (arrived, unfinished, running) = (Instant::now(), gather.request.n, HashMap::new());
        Self { gather, error: None, arrived, unfinished, running, handoff, reply, verdict: None }
    }

    pub fn refuse(self, error: EngineError) {
        _ = self.verdict.map(|verdict| verdict.send(error.clone()));
        _ = self.reply.send(Err(error));
    }

    /// Returns the stop string that the token completes, if any.
    fn take(
        &mut self,
        index: u32,
        selected: Selected,
        version: &Arc<str>,
    ) -> Result<Option<String>, EngineError> {
        self.error.clone().map_or(Ok(()), Err)?;
        let text = self.running.get_mut(&index).and_then(|running| running.text.as_mut());
        let stop = text.map(|text| text.push(selected.token.id)).transpose()?.flatten();
        self.gather.token(index as usize, selected, version)?;
        Ok(stop.map(String::from))
    }
}

pub(crate) struct Results {
    pub holds: Holds,
    /// Labels the tokens from now on.
    pub weight_version: Arc<str>,
    pub observer: Option<Arc<dyn Observer>>,
    routing: Option<Routing>,
    open: HashMap<RequestId, Open>,
    /// Streamed samples that have gained tokens in this step, and go on.
    grown: BTreeSet<SampleId>,
    /// What else is to be sent after this step.
    outbox: Vec<(Reply, Result<Event, EngineError>)>,
}

impl Results {
    pub fn new(holds: Holds, weight_version: Arc<str>, routing: Option<Routing>) -> Self {
        let (open, grown, outbox) = Default::default();
        Self { holds, weight_version, observer: None, routing, open, grown, outbox }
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
        std::mem::take(&mut self.grown).into_iter().for_each(|sample| self.post(sample, None));
        for (reply, event) in self.outbox.drain(..) {
            // A caller that has left needs no answer.
            _ = reply.send(event);
        }
    }

    /// Puts the sample's delta in the outbox, if one is due. `cached` is given once it has ended.
    fn post(&mut self, sample: SampleId, cached: Option<usize>) {
        let Open { gather, error, reply, .. } = get(&mut self.open, sample.request);
        if error.is_none() && gather.is_due(cached.is_some()) {
            let delta = gather.delta(sample.index as usize, cached);
            self.outbox.push((reply.clone(), Ok(Event::Delta(delta))));
        }
    }
}

fn get(open: &mut HashMap<RequestId, Open>, id: RequestId) -> &mut Open {
    open.get_mut(&id).expect("the scheduler reports only open requests")
}

impl Sink for Results {
    fn admitted(&mut self, sample: SampleId) {
        let Open { gather, running, arrived, .. } = get(&mut self.open, sample.request);
        let decoding = gather.output.decoding.as_ref().filter(|own| own.has_stop_strings());
        let begin =
            || Running { timing: Timing::new(*arrived), text: decoding.map(Decoding::stream) };
        running.entry(sample.index).or_insert_with(begin);
    }

    fn prompt_token(&mut self, request: RequestId, selected: Selected) {
        get(&mut self.open, request).gather.score(selected);
    }

    fn unscore(&mut self, request: RequestId) {
        get(&mut self.open, request).gather.unscore();
    }

    fn import(&mut self, request: RequestId, hold: Option<Hold>) {
        let sender = get(&mut self.open, request).handoff.import.take().expect("it asked for one");
        if let Some(hold) = hold {
            // If nobody listens, dropping the blocks has the request compute them.
            _ = sender.send(self.holds.import(request, hold));
        }
    }

    fn export(&mut self, request: RequestId, hold: Hold) {
        get(&mut self.open, request).gather.output.kv = Some(Arc::new(self.holds.export(hold)));
    }

    fn routes(&mut self, sample: SampleId, ids: Vec<u16>) {
        let routing = self.routing.expect("the executor records them");
        let Open { gather, error, .. } = get(&mut self.open, sample.request);
        if error.is_none() {
            *error = gather.routes(sample.index as usize, routing, ids).err();
        }
    }

    fn token(&mut self, sample: SampleId, selected: Selected) -> Option<Finish> {
        let open = get(&mut self.open, sample.request);
        let running = open.running.get_mut(&sample.index).expect("it was admitted");
        running.timing.token(self.observer.as_deref());
        self.grown.extend(open.gather.is_due(false).then_some(sample));
        match open.take(sample.index, selected, &self.weight_version) {
            Ok(stop) => stop.map(|text| Finish {
                reason: FinishReason::Stop,
                stop_reason: Some(StopReason::Text(text)),
            }),
            Err(error) => {
                open.error = Some(error);
                Some(FinishReason::Abort.into())
            }
        }
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, SampleError>, cached: usize) {
        let open = get(&mut self.open, sample.request);
        let reason = finish.as_ref().ok().map(|own| own.reason).filter(|_| open.error.is_none());
        match finish {
            Ok(finish) => open.gather.finish(sample.index as usize, finish, cached),
            Err(error) => open.error = Some(error.into()),
        }
        let running = open.running.remove(&sample.index);
        if let Some(observer) = &self.observer {
            let timing = running.map_or_else(|| Timing::new(open.arrived), |own| own.timing);
            observer.finish(&timing.report(reason, open.gather.request.prompt.len()));
        }
        open.unfinished -= 1;
        let is_last = open.unfinished == 0;
        self.grown.remove(&sample);
        self.post(sample, Some(cached));
        if is_last {
            let Open { gather, error, reply, .. } =
                self.open.remove(&sample.request).expect("it is open");
            self.outbox
                .push((reply, error.map_or_else(|| Ok(Event::Done(gather.into_output())), Err)));
        }
    }
}

#[cfg(test)]
mod tests {
    use rollick_core::{Limits, Request, Token};

    use super::*;
    use crate::budget::Budget;

    const SAMPLE: SampleId = SampleId { request: RequestId { priority: 0, arrival: 0 }, index: 0 };

    fn admitted(delivery: Delivery) -> (Results, flume::Receiver<Result<Event, EngineError>>) {
        let limits = Limits { vocab_size: 2, max_model_len: 9, eos_token_ids: vec![] };
        let request = Request::new(vec![0], Default::default()).validate(&limits, 0).unwrap();
        let mut results = Results::new(Holds::new(Arc::new(|_, _| ()), 0), "".into(), None);
        let (reply, events) = flume::bounded(1);
        let gather = Gather::new(request.into(), None, delivery, Budget::unlimited().open(0));
        results.open(SAMPLE.request, Open::new(gather, Handoff::default(), reply));
        results.admitted(SAMPLE);
        (results, events)
    }

    /// Zeroed pages that nothing touches take no memory.
    fn half_of_the_limit() -> Selected {
        Token { mask: vec![0; 1 << 27], ..Token::default() }.into()
    }

    #[test]
    fn a_request_whose_results_pass_the_limit_is_stopped_and_fails() {
        let (mut results, events) = admitted(Delivery::Whole);
        let stops = [(); 2].map(|()| results.token(SAMPLE, half_of_the_limit()).is_some());
        assert_eq!(stops, [false, true]);
        results.finish(SAMPLE, Ok(FinishReason::Abort.into()), 0);
        results.deliver();
        assert_eq!(events.recv().unwrap().unwrap_err(), EngineError::TooLarge);
    }

    #[test]
    fn what_a_stream_has_read_no_longer_counts() {
        let (mut results, events) = admitted(Delivery::ByStep);
        for _ in 0..5 {
            assert!(results.token(SAMPLE, half_of_the_limit()).is_none());
            results.deliver();
            assert!(matches!(events.try_recv(), Ok(Ok(Event::Delta(_)))));
        }
    }
}
