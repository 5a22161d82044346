//! vLLM's token API: ids in, ids out.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rollick_core::{Request, SamplingParams};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::job::{self, Dialect, Job};
use crate::wire::body::Body;
use crate::wire::common::{CommonFields, Ending, Envelope, Identity, Usage};
use crate::wire::details::{ChoiceDetails, PromptScores, Wanted};
use crate::wire::fields::Fields;
use crate::wire::kv_transfer::{KvField, KvTransferParams};
use crate::wire::logprobs::{Ranked, Spelling};
use crate::wire::piece::Piece;
use crate::wire::sampling::{Sampling, top_count};
use crate::wire::structure::{Grammar, Structure};

pub(super) const ID_PREFIX: &str = "generate-tokens-";

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are taken one by one")]
struct GenerateRequest {
    #[serde(flatten)]
    prompt: TokenPrompt,
    #[serde(default)]
    sampling_params: TokenSampling,
    #[serde(flatten)]
    structure: Structure,
    #[serde(flatten)]
    common: CommonFields,
}

#[derive(Deserialize, ToSchema)]
struct TokenPrompt {
    token_ids: Vec<u32>,
}

#[derive(ToSchema)]
struct TokenSampling {
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    options: TokenOptions,
}

#[derive(Deserialize, ToSchema)]
struct TokenOptions {
    /// How many of the likeliest tokens to list beside each sampled one. -1 is all.
    logprobs: Option<i64>,
    return_sampling_mask: Option<bool>,
    /// False leaves `decoded_token` out of `prompt_logprobs`.
    detokenize: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct GenerateResponse {
    request_id: String,
    model: String,
    created: u64,
    output_mode: &'static str,
    choices: Vec<GenerateChoice>,
    usage: Option<Usage>,
    #[serde(flatten)]
    prompt_scores: PromptScores,
    /// In a stream, on the first chunk.
    prompt_token_ids: Option<Vec<u32>>,
    kv_transfer_params: Option<KvTransferParams>,
}

#[derive(Serialize, ToSchema)]
struct GenerateChoice {
    index: usize,
    token_ids: Vec<u32>,
    logprobs: Option<TokenLogprobs>,
    sampling_mask: Option<Vec<Vec<u32>>>,
    #[serde(flatten)]
    details: ChoiceDetails,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprobs {
    content: Vec<TokenPosition>,
}

#[derive(Serialize, ToSchema)]
struct TokenPosition {
    #[serde(flatten)]
    sampled: TokenEntry,
    top_logprobs: Vec<TokenEntry>,
}

/// Clients of vLLM before 0.32 read `token`, and later ones `token_id`.
#[derive(Clone, Copy, Serialize, ToSchema)]
struct TokenEntry {
    token_id: u32,
    #[serde(serialize_with = "spell")]
    #[schema(value_type = String, example = "token_id:7")]
    token: u32,
    logprob: f32,
    /// Null for an id of `logprob_token_ids`.
    rank: Option<u32>,
}

fn spell<S: Serializer>(id: &u32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("token_id:{id}"))
}

/// Sample from token ids
#[utoipa::path(post, path = "/inference/v1/generate", request_body = GenerateRequest, responses(
    (status = 200, description = "The reply, or a stream of such chunks", content((GenerateResponse = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn generate(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    job::run(app, body, parse).await
}

fn parse(app: &App, fields: &mut Fields) -> Result<Job<Tokens>, ApiError> {
    let (envelope, prompt) = (Envelope::take(app, fields)?, fields.take::<TokenPrompt>()?);
    let sampling_params = fields.nested("sampling_params", |fields| {
        // The job has already read it.
        fields.nested("extra_args", |fields| fields.take::<KvField>())?;
        Ok(TokenSampling { sampling: Sampling::take(fields)?, options: fields.take()? })
    })?;
    let TokenOptions { logprobs, return_sampling_mask, detokenize } = sampling_params.options;
    let mut params = sampling_params.sampling.into_params(app, fields)?;
    let grammar = Structure::take(fields)?.apply(app, &mut params, None, fields)?;
    let mut params = SamplingParams {
        logprobs: top_count(app, "logprobs", logprobs)?,
        return_sampling_mask: return_sampling_mask
            .unwrap_or(app.config.return_sampling_mask && params.has_mask()),
        ..params
    };
    let tokenizer = app.engine.tokenizer().cloned().filter(|_| detokenize != Some(false));
    let dialect = Tokens {
        wanted: Wanted::new(&mut params, "logprobs", fields),
        grammar,
        spelling: Spelling { tokenizer, as_ids: false },
        logprobs: params.logprobs.is_some(),
        mask: params.return_sampling_mask,
        prompt_token_ids: envelope.returns_token_ids().then(|| prompt.token_ids.clone()),
        prompt_scores: PromptScores::default(),
    };
    Ok(Job { requests: vec![Request::new(prompt.token_ids, params)], envelope, dialect })
}

struct Tokens {
    spelling: Spelling,
    wanted: Wanted,
    grammar: Grammar,
    logprobs: bool,
    mask: bool,
    // Held until the first reply.
    prompt_token_ids: Option<Vec<u32>>,
    prompt_scores: PromptScores,
}

impl Dialect for Tokens {
    type Choice = GenerateChoice;
    type Reply = GenerateResponse;
    const ID_PREFIX: &str = ID_PREFIX;
    const KV_PATH: &[&str] = &["sampling_params", "extra_args"];

    fn take_grammar(&mut self) -> Grammar {
        std::mem::take(&mut self.grammar)
    }

    fn choice(&mut self, piece: Piece) -> Result<GenerateChoice, ApiError> {
        if piece.index == 0 {
            self.prompt_scores = self.wanted.of_prompt(&piece, &self.spelling)?;
        }
        let position = |entries: Vec<Ranked>| {
            let entry = |Ranked { id, logprob, rank }| TokenEntry {
                token_id: id,
                token: id,
                logprob,
                rank,
            };
            let top_logprobs: Vec<_> = entries.into_iter().map(entry).collect();
            TokenPosition { sampled: top_logprobs[0], top_logprobs }
        };
        let content = self.logprobs.then(|| self.wanted.entries(&piece).map(position).collect());
        let details = self.wanted.of_choice(&piece);
        let Piece { index, seed, tokens, weight_versions, routed_experts, finish, .. } = piece;
        Ok(GenerateChoice {
            index,
            token_ids: tokens.iter().map(|token| token.id).collect(),
            logprobs: content.map(|content| TokenLogprobs { content }),
            details,
            sampling_mask: self.mask.then(|| tokens.into_iter().map(|token| token.mask).collect()),
            ending: Ending::new(finish, seed, weight_versions, routed_experts),
        })
    }

    fn reply(
        &mut self,
        identity: Identity,
        choices: Vec<GenerateChoice>,
        usage: Option<Usage>,
    ) -> GenerateResponse {
        let Identity { id, model, created, kv_transfer_params } = identity;
        GenerateResponse {
            request_id: id,
            model,
            created,
            output_mode: "tokens",
            choices,
            usage,
            prompt_scores: std::mem::take(&mut self.prompt_scores),
            prompt_token_ids: self.prompt_token_ids.take(),
            kv_transfer_params,
        }
    }
}
