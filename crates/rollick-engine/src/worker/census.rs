//! Counts each sample as its tokens pass from the scheduler to the results.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use rollick_core::{Finish, FinishReason, Hold, RequestId, SampleError, SampleId, Selected, Sink};

use crate::SampleTotals;
use crate::results::Results;

#[derive(Default)]
struct Running {
    length: u32,
    logprob_sum: f64,
    tokens: DefaultHasher,
}

/// A request that has samples still to finish.
#[derive(Default)]
struct Group {
    unfinished: u32,
    running: HashMap<u32, Running>,
    /// The hashes of those that have.
    finished: HashSet<u64>,
}

struct Ended {
    sample: Running,
    cut: bool,
    duplicate: bool,
}

#[derive(Default)]
pub(super) struct Census {
    groups: HashMap<RequestId, Group>,
    ended: Vec<Ended>,
}

impl Census {
    pub fn open(&mut self, id: RequestId, n: u32) {
        self.groups.insert(id, Group { unfinished: n, ..Group::default() });
    }

    /// A sink that counts what it passes on to `results`.
    pub fn before<'a>(&'a mut self, results: &'a mut Results) -> impl Sink + 'a {
        Counted { census: self, results }
    }

    /// Adds the samples that have ended since the last call.
    pub fn report(&mut self, totals: &mut SampleTotals) {
        for Ended { sample, cut, duplicate } in self.ended.drain(..) {
            totals.add(sample.length, sample.logprob_sum, cut);
            totals.duplicates += u64::from(duplicate);
        }
    }

    fn group(&mut self, sample: SampleId) -> &mut Group {
        self.groups.get_mut(&sample.request).expect("the scheduler reports only open requests")
    }

    fn finish(&mut self, id: SampleId, reason: Option<FinishReason>) {
        let group = self.group(id);
        let is_whole = matches!(reason, Some(FinishReason::Stop | FinishReason::Length));
        let ended = group.running.remove(&id.index).filter(|_| is_whole).map(|sample| Ended {
            duplicate: !group.finished.insert(sample.tokens.finish()),
            cut: reason == Some(FinishReason::Length),
            sample,
        });
        group.unfinished -= 1;
        if group.unfinished == 0 {
            self.groups.remove(&id.request);
        }
        self.ended.extend(ended);
    }
}

struct Counted<'a> {
    census: &'a mut Census,
    results: &'a mut Results,
}

// A method with a default would otherwise be swallowed here.
#[deny(clippy::missing_trait_methods)]
impl Sink for Counted<'_> {
    fn token(&mut self, sample: SampleId, token: Selected) -> Option<Finish> {
        let running = self.census.group(sample).running.entry(sample.index).or_default();
        running.length += 1;
        running.logprob_sum += f64::from(token.token.logprob);
        running.tokens.write_u32(token.token.id);
        self.results.token(sample, token)
    }

    fn finish(&mut self, sample: SampleId, finish: Result<Finish, SampleError>, cached: usize) {
        self.census.finish(sample, finish.as_ref().ok().map(|finish| finish.reason));
        self.results.finish(sample, finish, cached);
    }

    fn admitted(&mut self, sample: SampleId) {
        self.results.admitted(sample);
    }

    fn prompt_token(&mut self, request: RequestId, token: Selected) {
        self.results.prompt_token(request, token);
    }

    fn unscore(&mut self, request: RequestId) {
        self.results.unscore(request);
    }

    fn import(&mut self, request: RequestId, hold: Option<Hold>) {
        self.results.import(request, hold);
    }

    fn export(&mut self, request: RequestId, hold: Hold) {
        self.results.export(request, hold);
    }

    fn routes(&mut self, sample: SampleId, ids: Vec<u16>) {
        self.results.routes(sample, ids);
    }
}
