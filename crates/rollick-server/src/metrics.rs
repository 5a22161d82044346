//! Prometheus metrics, under vLLM's names so that its dashboards and routers work.

use std::borrow::Cow;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rollick_core::{FinishReason, Stats};
use rollick_engine::{Engine, Observer, SampleReport};

/// What the engine's own counters do not cover. Each sample counts as a request, as in vLLM.
pub(crate) struct Metrics {
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    inter_token: Histogram,
    total: Histogram,
    queue: Histogram,
    prefill: Histogram,
    decode: Histogram,
    inference: Histogram,
    prompt_tokens: Histogram,
    generated_tokens: Histogram,
}

/// Buckets of 1, 2 and 5 times each of these powers of ten.
pub(crate) fn histogram(powers: std::ops::RangeInclusive<i32>) -> Histogram {
    // Parsed, so that each bound prints as it is written.
    let bound = |digit, power| format!("{digit}e{power}").parse().expect("a number");
    Histogram::new(powers.flat_map(|power| [1, 2, 5].map(|digit| bound(digit, power))))
}

/// The share of the cache that samples and transfers use.
pub(crate) fn kv_usage(engine: &Engine, stats: &Stats) -> f64 {
    stats.kv_tokens_in_use() as f64 / engine.info().kv_cache_tokens as f64
}

impl Metrics {
    pub fn new() -> Self {
        let (seconds, tokens) = (|| histogram(-3..=3), || histogram(0..=5));
        let finished = Family::default();
        for reason in [FinishReason::Stop, FinishReason::Length, FinishReason::Abort] {
            drop(finished.get_or_create(&[("finished_reason", reason.as_str())]));
        }
        Self {
            finished,
            first_token: seconds(),
            inter_token: seconds(),
            total: seconds(),
            queue: seconds(),
            prefill: seconds(),
            decode: seconds(),
            inference: seconds(),
            prompt_tokens: tokens(),
            generated_tokens: tokens(),
        }
    }

    /// `others` registers the metrics that are kept elsewhere.
    pub fn render(
        &self,
        engine: &Engine,
        model_name: &str,
        others: impl FnOnce(&mut Registry),
    ) -> String {
        let stats = engine.stats();
        let labels = [("model_name", model_name), ("engine", "0")];
        let mut registry = Registry::with_labels(
            labels.into_iter().map(|(name, value)| (name.into(), Cow::from(value.to_owned()))),
        );
        for (name, help, value) in [
            ("vllm:num_requests_running", "Samples that run", stats.running as f64),
            ("vllm:num_requests_waiting", "Samples that wait", stats.waiting as f64),
            (
                "vllm:kv_cache_usage_perc",
                "The share of KV blocks in use, from 0 to 1",
                kv_usage(engine, &stats),
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        for (name, help, count) in [
            ("vllm:prompt_tokens", "Prompt tokens, once for each request", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens", stats.generated_tokens),
            ("vllm:num_preemptions", "Samples sent back to wait", stats.preemptions),
            (
                "vllm:prefix_cache_queries",
                "Tokens looked up in the prefix cache",
                stats.prefix_cache_queries,
            ),
            ("vllm:prefix_cache_hits", "Tokens found there", stats.prefix_cache_hits),
            (
                "vllm:external_prefix_cache_queries",
                "Tokens asked of another server",
                stats.external_cache_queries,
            ),
            (
                "vllm:external_prefix_cache_hits",
                "Tokens that came from one",
                stats.external_cache_hits,
            ),
            ("vllm:spec_decode_num_drafts", "Times that a sample had drafts checked", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens of those drafts", stats.drafted_tokens),
            (
                "vllm:spec_decode_num_accepted_tokens",
                "Those that were kept",
                stats.accepted_tokens.iter().sum(),
            ),
            ("rollick:graph_steps", "Model steps that replayed a CUDA graph", stats.graph_steps),
            ("rollick:eager_steps", "Model steps that did not", stats.eager_steps),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        let accepted = Family::<_, Counter>::default();
        for (position, count) in stats.accepted_tokens.into_iter().enumerate() {
            accepted.get_or_create(&[("position", position)]).inc_by(count);
        }
        let help = "Kept tokens, by their place in the draft";
        registry.register("vllm:spec_decode_num_accepted_tokens_per_pos", help, accepted);
        registry.register("vllm:request_success", "Samples that have ended", self.finished.clone());
        for (name, help, histogram) in [
            (
                "vllm:time_to_first_token_seconds",
                "From arrival to the first token",
                &self.first_token,
            ),
            ("vllm:inter_token_latency_seconds", "From one token to the next", &self.inter_token),
            ("vllm:e2e_request_latency_seconds", "From arrival to the end", &self.total),
            ("vllm:request_queue_time_seconds", "From arrival to the first step", &self.queue),
            (
                "vllm:request_prefill_time_seconds",
                "From the first step to the first token",
                &self.prefill,
            ),
            ("vllm:request_decode_time_seconds", "From the first token to the end", &self.decode),
            (
                "vllm:request_inference_time_seconds",
                "From the first step to the end",
                &self.inference,
            ),
            ("vllm:request_prompt_tokens", "A sample's prompt tokens", &self.prompt_tokens),
            (
                "vllm:request_generation_tokens",
                "A sample's generated tokens",
                &self.generated_tokens,
            ),
        ] {
            registry.register(name, help, histogram.clone());
        }
        let cache = Family::<_, Gauge>::default();
        let (tokens, block_size) = (engine.info().kv_cache_tokens, engine.info().block_size);
        let sizes = [
            ("block_size", block_size),
            ("num_gpu_blocks", tokens / block_size),
            ("kv_cache_size_tokens", tokens),
        ];
        cache.get_or_create(&sizes).set(1);
        registry.register("vllm:cache_config_info", "The KV cache's size", cache);
        others(&mut registry);

        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Observer for Metrics {
    fn first_token(&self, wait: Duration) {
        self.first_token.observe(wait.as_secs_f64());
    }

    fn next_token(&self, gap: Duration) {
        self.inter_token.observe(gap.as_secs_f64());
    }

    fn finish(&self, report: &SampleReport) {
        let &SampleReport {
            finish_reason,
            prompt_tokens,
            generated_tokens,
            queue,
            prefill,
            decode,
            ..
        } = report;
        self.finished
            .get_or_create(&[(
                "finished_reason",
                finish_reason.map_or("error", FinishReason::as_str),
            )])
            .inc();
        self.prompt_tokens.observe(prompt_tokens as f64);
        self.generated_tokens.observe(generated_tokens as f64);
        for (histogram, time) in [
            (&self.total, queue + prefill + decode),
            (&self.queue, queue),
            (&self.prefill, prefill),
            (&self.decode, decode),
            (&self.inference, prefill + decode),
        ] {
            histogram.observe(time.as_secs_f64());
        }
    }
}
