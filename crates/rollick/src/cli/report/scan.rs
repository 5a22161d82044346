//! The first reading of a source, which leaves its sums and its groups.

use std::ops::ControlFlow;

use anyhow::{Context, Result, bail, ensure};

use super::groups::{Entries, Entry, Groups};
use super::reward;
use super::source::Source;
use super::spool::{self, Spool};
use crate::cli::summary::line::Line;
use crate::cli::summary::tally::Tally;

pub struct Scan {
    pub tally: Tally,
    pub groups: Groups,
    pub first_line: String,
    /// The least and the greatest.
    pub reward_range: [f64; 2],
    pub whole_rewards: bool,
    /// For a comparison: each token's id, above the bits of its logprob.
    pub tokens: Spool,
}

pub fn scan(source: Source, reward_key: Option<&str>, keep_tokens: bool) -> Result<Scan> {
    let (mut tally, mut entries, mut tokens) = (Tally::default(), Entries::new(), Spool::default());
    let (mut first_line, mut whole_rewards) = (None, true);
    let [mut least, mut most] = [f64::INFINITY, f64::NEG_INFINITY];
    source.read(|index, text| {
        let line = Line::parse(text.as_bytes())?;
        let (ids, logprobs) = (&line.token_ids, &line.logprobs);
        ensure!(
            ids.len() == logprobs.len(),
            "it has {} `token_ids` and {} `logprobs`",
            ids.len(),
            logprobs.len()
        );
        let reward = reward_key.map(|key| reward::read(text, key)).transpose()?.flatten();
        if let Some(reward) = reward {
            (least, most) = (least.min(reward), most.max(reward));
            whole_rewards &= reward.fract() == 0.0;
        }
        let packed = (ids.iter().zip(logprobs))
            .map(|(&id, logprob)| (u64::from(id) << 32) | u64::from(logprob.to_bits()));
        let spooled =
            if keep_tokens { tokens.append(packed).context(spool::FAILED)? } else { 0..0 };
        entries.push(&Entry::new(&line, index, reward, spooled.start))?;
        tally.add(&line);
        first_line.get_or_insert_with(|| text.to_owned());
        Ok(ControlFlow::Continue(()))
    })?;
    let name = source.name();
    let first_line = first_line.with_context(|| format!("{name} has no rollouts"))?;
    if let Some(key) = reward_key.filter(|_| least > most) {
        let keys = reward::keys_of(&first_line);
        bail!("--reward-key: no line of {name} has a value for `{key}`; the first has {keys}");
    }
    let (groups, reward_range) = (entries.into_groups()?, [least, most]);
    Ok(Scan { tally, groups, first_line, reward_range, whole_rewards, tokens })
}
