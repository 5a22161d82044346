//! The sampling flags.

use std::collections::BTreeMap;

use crate::{Engine, EngineConfig, Limits, Request, RequestError, SamplingParams};
use anyhow::{Result, anyhow, ensure};

use crate::cli::rollout::{LogprobsMode, Params};

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// Samples of each prompt
    #[arg(short, long, default_value_t = SamplingParams::default().n)]
    n: u32,
    /// The same seed gives the same samples (default: one is drawn and printed)
    #[arg(long)]
    pub seed: Option<u64>,
    /// The most tokens in a sample (default: the rest of the context)
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u32>,
    /// Nothing stops a sample before it has this many tokens
    #[arg(long, value_name = "N", default_value_t = SamplingParams::default().min_tokens)]
    min_tokens: u32,
    /// Divides the logits; 0 is argmax
    #[arg(long, value_name = "T", default_value_t = SamplingParams::default().temperature)]
    temperature: f32,
    /// Keep the K likeliest tokens; 0 or -1 is off
    #[arg(long, value_name = "K", default_value_t = SamplingParams::default().top_k)]
    #[arg(value_parser = parse_top_k)]
    top_k: u32,
    /// Keep the likeliest tokens whose mass reaches P
    #[arg(long, value_name = "P", default_value_t = SamplingParams::default().top_p)]
    top_p: f32,
    /// Keep the tokens that are at least P times as likely as the best
    #[arg(long, value_name = "P", default_value_t = SamplingParams::default().min_p)]
    min_p: f32,
    /// Above 1, discourages the tokens of the prompt and the output
    #[arg(long, value_name = "X", default_value_t = SamplingParams::default().repetition_penalty)]
    repetition_penalty: f32,
    /// Subtracted from the logit of each token in the output
    #[arg(long, value_name = "X", default_value_t = SamplingParams::default().presence_penalty)]
    presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it is in the output
    #[arg(long, value_name = "X", default_value_t = SamplingParams::default().frequency_penalty)]
    frequency_penalty: f32,
    /// A string that ends a sample; repeat the flag for more
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Ids that end a sample, beside the model's EOS ids
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    stop_token_ids: Vec<u32>,
    /// The model's EOS ids do not end a sample
    #[arg(long)]
    ignore_eos: bool,
    /// Added to the logits of these ids
    #[arg(long, value_name = "ID=BIAS,...", value_delimiter = ',', value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Sample only these ids
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    allowed_token_ids: Option<Vec<u32>>,

    /// List the K likeliest tokens beside each sampled one, whose own logprob is always written
    #[arg(long, value_name = "K", help_heading = IN_A_FILE)]
    logprobs: Option<u32>,
    /// Score the prompt, and list the K likeliest tokens at each position; K may be 0
    #[arg(long, value_name = "K", help_heading = IN_A_FILE)]
    prompt_logprobs: Option<u32>,
    /// Logprobs of the model's own distribution (the default), or of the one that was drawn from
    #[arg(long, value_name = "MODE", help_heading = IN_A_FILE)]
    logprobs_mode: Option<LogprobsMode>,
    /// Write the ids that each token was drawn among
    #[arg(long, help_heading = IN_A_FILE)]
    return_sampling_mask: bool,
    /// With --enable-return-routed-experts, leave out those of each prompt's first N tokens
    #[arg(long, value_name = "N", help_heading = IN_A_FILE)]
    routed_experts_prompt_start: Option<u32>,
}

const IN_A_FILE: &str = "More in the rollout file";

impl SamplingFlags {
    /// Checked as far as is possible without a model, which may take minutes to come.
    pub fn params(&self, engine: &EngineConfig) -> Result<Params> {
        ensure!(
            engine.enable_return_routed_experts || self.routed_experts_prompt_start.is_none(),
            "--routed-experts-prompt-start needs --enable-return-routed-experts"
        );
        let mut logit_bias = BTreeMap::new();
        for &(id, bias) in &self.logit_bias {
            ensure!(logit_bias.insert(id, bias).is_none(), "--logit-bias has id {id} twice");
        }
        let params = Params {
            n: self.n,
            max_tokens: self.max_tokens,
            min_tokens: self.min_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            stop: self.stop.clone(),
            stop_token_ids: self.stop_token_ids.clone(),
            ignore_eos: self.ignore_eos,
            logit_bias,
            allowed_token_ids: self.allowed_token_ids.clone(),
            logprobs: self.logprobs,
            prompt_logprobs: self.prompt_logprobs,
            logprobs_mode: self.logprobs_mode.unwrap_or(LogprobsMode::Raw),
            return_sampling_mask: self.return_sampling_mask,
            enable_return_routed_experts: engine.enable_return_routed_experts,
            routed_experts_prompt_start: self.routed_experts_prompt_start.unwrap_or(0),
            adapter: None,
        };
        let any_model =
            Limits { vocab_size: usize::MAX, max_model_len: usize::MAX, eos_token_ids: Vec::new() };
        params.with_seed(0).select(&any_model, 1).map_err(as_flag)?;
        if let Some(stop) = self.stop.iter().find(|stop| stop.contains(r"\n")) {
            tracing::warn!(r"--stop '{stop}' has a backslash and an n; a newline is $'\n' in bash");
        }
        Ok(params)
    }

    /// A flag that was given and changes only what a rollout file holds.
    pub fn file_only_flag(&self, engine: &EngineConfig) -> Option<&'static str> {
        let flags = [
            ("--logprobs", self.logprobs.is_some()),
            ("--prompt-logprobs", self.prompt_logprobs.is_some()),
            ("--logprobs-mode", self.logprobs_mode.is_some()),
            ("--return-sampling-mask", self.return_sampling_mask),
            ("--enable-return-routed-experts", engine.enable_return_routed_experts),
            ("--routed-experts-prompt-start", self.routed_experts_prompt_start.is_some()),
        ];
        flags.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }
}

/// Checks the flags against the model once, so that no row is blamed for them.
pub fn check(params: &Params, engine: &Engine) -> Result<()> {
    // That offset depends on each row's length.
    let params = SamplingParams { routed_experts_prompt_start: 0, ..params.with_seed(0) };
    match engine.check(Request::new(vec![0], params)) {
        Err(error) if error.param != "token_ids" => Err(as_flag(error)),
        _ => Ok(()),
    }
}

pub fn draw_seed() -> u64 {
    let seed = crate::random_seed();
    tracing::info!("drew a seed; --seed {seed} gives these samples again");
    seed
}

/// The flag that sets a parameter.
pub fn flag(param: &str) -> String {
    if param == "n" { "-n".into() } else { format!("--{}", param.replace('_', "-")) }
}

pub fn as_flag(error: RequestError) -> anyhow::Error {
    anyhow!("{} {}", flag(error.param), error.problem)
}

fn parse_top_k(text: &str) -> Result<u32, &'static str> {
    if text == "-1" { Ok(0) } else { text.parse().or(Err("expected a count, or 0 or -1 for off")) }
}

fn parse_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse =
        |(id, bias): (&str, &str)| Some((id.trim().parse().ok()?, bias.trim().parse().ok()?));
    text.split_once('=').and_then(parse).ok_or("expected ID=BIAS, as in 13=-5,198=2.5")
}
