//! A line of the log every so often, while there is work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rollick_core::Stats;

use crate::app::App;
use crate::metrics::kv_usage;

const PERIOD: Duration = Duration::from_secs(10);

pub(crate) async fn run(app: Arc<App>) {
    let (mut before, mut then) = (app.engine.stats(), Instant::now());
    loop {
        tokio::time::sleep(PERIOD).await;
        let (stats, now) = (app.engine.stats(), Instant::now());
        let gained = |count: fn(&Stats) -> u64| (count(&stats) - count(&before)) as f64;
        let rate = |count| gained(count) / (now - then).as_secs_f64();
        let hit_rate = |hits, queries| 100.0 * gained(hits) / gained(queries).max(1.0);
        if stats.running + stats.waiting > 0 || stats != before {
            tracing::info!(
                "prompt {:.1} tokens/s, generation {:.1} tokens/s, running {}, waiting {}, KV use {:.1}%, \
                 prefix hits {:.1}% local and {:.1}% external",
                rate(|stats| stats.prompt_tokens),
                rate(|stats| stats.generated_tokens),
                stats.running,
                stats.waiting,
                100.0 * kv_usage(&app.engine, &stats),
                hit_rate(|stats| stats.prefix_cache_hits, |stats| stats.prefix_cache_queries),
                hit_rate(|stats| stats.external_cache_hits, |stats| stats.external_cache_queries),
            );
        }
        app.transport.iter().for_each(|transport| transport.stats.log());
        (before, then) = (stats, now);
    }
}
