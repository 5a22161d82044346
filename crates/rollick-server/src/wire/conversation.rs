//! The fields that say how a chat template turns messages into a prompt.

use rollick_text::{ChatOptions, TextError};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::fields::Fields;

const MAX_KWARGS: usize = 64;

#[derive(Deserialize, ToSchema)]
pub(crate) struct Conversation {
    #[schema(value_type = Option<Vec<Object>>)]
    pub tools: Option<Vec<Value>>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Default: true, unless the final message goes on.
    add_generation_prompt: Option<bool>,
    /// The reply goes on with the last message's text.
    continue_final_message: Option<bool>,
    /// Default: false for messages, whose template writes its own, and true for a plain prompt.
    add_special_tokens: Option<bool>,
}

impl Conversation {
    pub fn continues(&self) -> bool {
        self.continue_final_message == Some(true)
    }

    /// Encodes a prompt that goes through no template.
    pub fn encode_plain(
        self,
        app: &App,
        prompt: &str,
        fields: &mut Fields,
    ) -> Result<Vec<u32>, ApiError> {
        let Self {
            tools,
            chat_template_kwargs,
            add_generation_prompt,
            continue_final_message,
            add_special_tokens,
        } = self;
        for (name, given) in [
            ("tools", tools.is_some()),
            ("chat_template_kwargs", chat_template_kwargs.is_some()),
            ("add_generation_prompt", add_generation_prompt.is_some()),
            ("continue_final_message", continue_final_message == Some(true)),
        ] {
            if given {
                fields.ignore(name.into());
            }
        }
        app.encode("prompt", prompt, add_special_tokens != Some(false))
    }

    pub fn encode(
        self,
        app: &App,
        messages: &[Value],
        fields: &mut Fields,
    ) -> Result<Vec<u32>, ApiError> {
        let Self {
            tools,
            chat_template_kwargs,
            add_generation_prompt,
            continue_final_message,
            add_special_tokens,
        } = self;
        let unfinished = match (continue_final_message, add_generation_prompt) {
            (Some(true), Some(true)) => {
                let problem = "cannot go with add_generation_prompt, which starts a new message";
                return Err(ApiError::bad_request("continue_final_message", problem));
            }
            (Some(true), _) => true,
            _ => false,
        };
        let mut options = ChatOptions {
            add_generation_prompt: add_generation_prompt.unwrap_or(true),
            tools: tools.filter(|tools| !tools.is_empty()),
            kwargs: chat_template_kwargs.unwrap_or_default(),
        };
        if options.kwargs.len() > MAX_KWARGS {
            return Err(ApiError::bad_request(
                "chat_template_kwargs",
                &format!("has over {MAX_KWARGS} keys"),
            ));
        }
        let (tokenizer, adds) = (app.tokenizer("messages")?, add_special_tokens == Some(true));
        loop {
            match tokenizer.encode_conversation(messages, &options, unfinished, adds) {
                Ok(token_ids) => return Ok(token_ids),
                // Clients send the same kwargs to every model, and vLLM lets them.
                Err(TextError::Unread(name)) if options.kwargs.shift_remove(&name).is_some() => {
                    fields.ignore(format!("chat_template_kwargs.{name}"));
                }
                Err(error @ (TextError::Unread(_) | TextError::Tool { .. })) => {
                    return Err(ApiError::text("tools", error));
                }
                Err(error @ TextError::ReservedKwarg(_)) => {
                    return Err(ApiError::text("chat_template_kwargs", error));
                }
                Err(error) => return Err(ApiError::text("messages", error)),
            }
        }
    }
}
