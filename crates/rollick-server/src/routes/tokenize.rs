//! Text to token ids, and back.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use rollick_text::Messages;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::body::Body;
use crate::wire::conversation::Conversation;
use crate::wire::fields::Fields;

#[derive(ToSchema)]
struct TokenizeRequest {
    #[serde(flatten)]
    own: TokenizeFields,
    #[serde(flatten)]
    conversation: Conversation,
}

#[derive(Deserialize, ToSchema)]
struct TokenizeFields {
    model: Option<String>,
    /// In place of `messages`.
    prompt: Option<String>,
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<Messages>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct TokenizeResponse {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

/// Turn a prompt or a conversation into token ids
#[utoipa::path(post, path = "/tokenize", request_body = TokenizeRequest, responses(
    (status = 200, description = "The ids", body = TokenizeResponse),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn tokenize(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<(HeaderMap, Json<TokenizeResponse>), ApiError> {
    let read = |app: &App, fields: &mut Fields| {
        let TokenizeRequest { own, conversation } =
            TokenizeRequest { own: fields.take()?, conversation: fields.take()? };
        let TokenizeFields { model, prompt, messages, return_token_strs } = own;
        app.check_model(model.as_deref())?;
        let tokens = match (prompt, messages) {
            (Some(prompt), None) => conversation.encode_plain(app, &prompt, fields)?,
            (None, Some(messages)) => conversation.encode(app, &messages, fields)?,
            _ => {
                return Err(ApiError::bad_request(
                    "prompt",
                    "or messages must be given, and not both",
                ));
            }
        };
        let tokenizer = app.tokenizer("prompt")?;
        let names = || tokens.iter().filter_map(|&id| tokenizer.token_name(id)).collect();
        let token_strs = (return_token_strs == Some(true)).then(names);
        Ok(Json(TokenizeResponse {
            count: tokens.len(),
            max_model_len: app.engine.info().limits.max_model_len,
            tokens,
            token_strs,
        }))
    };
    body.parse(app, read).await
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    model: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct DetokenizeResponse {
    /// With its special tokens.
    prompt: String,
}

/// Turn token ids into text
#[utoipa::path(post, path = "/detokenize", request_body = DetokenizeRequest, responses(
    (status = 200, description = "The text", body = DetokenizeResponse),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn detokenize(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<(HeaderMap, Json<DetokenizeResponse>), ApiError> {
    let read = |app: &App, fields: &mut Fields| {
        let DetokenizeRequest { model, tokens } = fields.take()?;
        app.check_model(model.as_deref())?;
        let (tokenizer, vocab_size) =
            (app.tokenizer("tokens")?, app.engine.info().limits.vocab_size);
        if let Some(id) = tokens
            .iter()
            .find(|&&id| id as usize >= vocab_size && tokenizer.token_name(id).is_none())
        {
            return Err(ApiError::bad_request(
                "tokens",
                &format!("has id {id}, outside the vocabulary of {vocab_size}"),
            ));
        }
        let prompt =
            tokenizer.decode(&tokens, false).map_err(|error| ApiError::text("tokens", error))?;
        Ok(Json(DetokenizeResponse { prompt }))
    };
    body.parse(app, read).await
}
