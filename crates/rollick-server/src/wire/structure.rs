//! The ways in which a request asks for constrained output.

use rollick_core::{SamplingParams, StructuredOutputs};
use rollick_text::{Tokenizer, ToolChoice, ToolFormat, tool_grammar};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::wire::fields::Fields;

/// vLLM's own type writes all its fields, the private ones too.
pub(crate) fn of_vllm(mut given: Map<String, Value>) -> Result<StructuredOutputs, ApiError> {
    given.retain(|name, value| !value.is_null() && !name.starts_with('_'));
    serde_path_to_error::deserialize(Value::Object(given)).map_err(|error| {
        ApiError::bad_request("structured_outputs", &format!("is wrong at {error}"))
    })
}

/// What every generating route takes beside `structured_outputs`.
#[derive(Deserialize, ToSchema)]
pub(crate) struct Structure {
    response_format: Option<ResponseFormat>,
    /// True holds the output to its grammar from the first token, in spite of `--reasoning-parser`.
    reasoning_ended: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: JsonSchema },
}

/// Its `name`, `description` and `strict` change nothing: the output always matches.
#[derive(Deserialize, ToSchema)]
struct JsonSchema {
    #[schema(value_type = Object)]
    schema: Value,
}

/// The tools that a chat reply may call.
pub(crate) struct Calls<'a> {
    pub format: ToolFormat,
    pub tools: &'a [Value],
    pub is_required: bool,
    pub parallel: bool,
}

impl Structure {
    pub fn take(fields: &mut Fields) -> Result<Self, ApiError> {
        fields.drop_unused();
        fields.take()
    }

    /// Leaves all that was asked for in `params.structured_outputs`. Returns the field that it came from.
    pub fn apply(
        self,
        app: &App,
        params: &mut SamplingParams,
        calls: Option<(&Tokenizer, Calls)>,
        fields: &mut Fields,
    ) -> Result<&'static str, ApiError> {
        let schema = match self.response_format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"})),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema),
        };
        let calls = calls.filter(|(_, calls)| {
            let is_strict = calls.tools.iter().any(|tool| tool["function"]["strict"] == true);
            // A caller's own grammar decides whether there can be calls.
            calls.is_required
                || schema.is_some()
                || is_strict && params.structured_outputs.is_none()
        });
        let conflict =
            |other| ApiError::bad_request("structured_outputs", &format!("cannot go with {other}"));
        let mut source = "structured_outputs";
        let mut may_think = app.config.reasoning_parser.is_some();
        match (&mut params.structured_outputs, schema, calls) {
            (_, None, None) => {}
            (Some(_), Some(_), _) => return Err(conflict("response_format")),
            (Some(_), None, Some(_)) => return Err(conflict("a tool_choice that forces a call")),
            (own @ None, Some(schema), None) => {
                *own = Some(StructuredOutputs {
                    json: Some(schema.to_string()),
                    ..Default::default()
                });
                source = "response_format";
            }
            (own @ None, schema, Some((tokenizer, calls))) => {
                let choice = match (calls.is_required, &schema) {
                    (true, _) => ToolChoice::Required,
                    (false, Some(schema)) => ToolChoice::AutoOrJson(schema),
                    (false, None) => ToolChoice::Auto,
                };
                if calls.is_required && schema.is_some() {
                    fields.ignore("response_format".into());
                }
                let grammar =
                    tool_grammar(tokenizer, calls.format, calls.tools, choice, calls.parallel)
                        .map_err(|problem| ApiError::bad_request("tools", &problem))?;
                *own = Some(StructuredOutputs { grammar: Some(grammar), ..Default::default() });
                source = "tools";
                // Calls are looked for after the thinking even where that stays in the content.
                may_think |= matches!(choice, ToolChoice::Auto)
                    || calls.is_required && tokenizer.has_thinking_tags();
            }
        }
        if let Some(own) = &mut params.structured_outputs {
            own.after_thinking |= may_think && self.reasoning_ended != Some(true);
        }
        Ok(source)
    }
}
