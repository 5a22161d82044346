//! The ways in which a request asks for constrained output.

use rollick_core::{Request, SamplingParams, StructuredOutputs};
use rollick_engine::Engine;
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

pub(crate) const STRICT: &str = "tools.function.strict";

type Looser = Vec<Option<StructuredOutputs>>;

/// What a job needs to know of its grammar.
pub(crate) struct Grammar {
    /// The field that it came from, for errors.
    pub field: &'static str,
    /// What to use in its place, in turn, if it cannot be compiled.
    looser: Looser,
}

impl Default for Grammar {
    fn default() -> Self {
        Self { field: "structured_outputs", looser: Vec::new() }
    }
}

impl Grammar {
    pub fn has_fallbacks(&self) -> bool {
        !self.looser.is_empty()
    }

    /// Leaves the request with the first grammar that compiles. True if that is not its own.
    pub fn loosen(self, engine: &Engine, request: &mut Request) -> bool {
        let after_thinking =
            request.params.structured_outputs.as_ref().and_then(|own| own.after_thinking);
        let mut is_looser = false;
        for next in self.looser {
            if !engine
                .check(request.clone())
                .is_err_and(|error| error.param == "structured_outputs")
            {
                break;
            }
            request.params.structured_outputs =
                next.map(|own| StructuredOutputs { after_thinking, ..own });
            is_looser = true;
        }
        is_looser
    }
}

/// The tools that a chat reply may call.
pub(crate) struct Calls<'a> {
    pub tokenizer: &'a Tokenizer,
    pub format: ToolFormat,
    pub tools: &'a [Value],
    pub is_required: bool,
    pub parallel: bool,
}

impl Calls<'_> {
    fn structure(
        &self,
        tools: &[Value],
        choice: ToolChoice,
    ) -> Result<StructuredOutputs, ApiError> {
        let grammar = tool_grammar(self.tokenizer, self.format, tools, choice, self.parallel)
            .map_err(|problem| ApiError::bad_request("tools", &problem))?;
        Ok(StructuredOutputs { grammar: Some(grammar), ..Default::default() })
    }

    /// Some SDKs mark every tool as strict, so one that no grammar can hold must not shut them out.
    /// Returns the grammar to try first, and those to fall back on.
    fn as_strict_as_can_be(&self, fields: &mut Fields) -> (Option<StructuredOutputs>, Looser) {
        let mut tools = self.tools.to_vec();
        let marks = tools.iter_mut().filter_map(|tool| tool.pointer_mut("/function/strict"));
        marks.for_each(|strict| *strict = false.into());
        let lenient = self.structure(&tools, ToolChoice::Auto).ok();
        match self.structure(self.tools, ToolChoice::Auto) {
            Ok(strict) => (Some(strict), vec![lenient, None]),
            Err(_) => {
                fields.ignore(STRICT.into());
                (lenient, vec![None])
            }
        }
    }
}

impl Structure {
    pub fn take(fields: &mut Fields) -> Result<Self, ApiError> {
        fields.drop_unused();
        fields.take()
    }

    /// Leaves all that was asked for in `params.structured_outputs`.
    pub fn apply(
        self,
        app: &App,
        params: &mut SamplingParams,
        calls: Option<Calls>,
        fields: &mut Fields,
    ) -> Result<Grammar, ApiError> {
        let schema = match self.response_format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"})),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema),
        };
        let conflict =
            |other| ApiError::bad_request("structured_outputs", &format!("cannot go with {other}"));
        let is_strict = |tool: &Value| tool["function"]["strict"] == true;
        let mut looser = Vec::new();
        // Calls are looked for after the thinking, even where that stays in the content.
        let (field, structure, may_think) = match (params.structured_outputs.take(), schema, calls)
        {
            (Some(_), Some(_), _) => return Err(conflict("response_format")),
            (Some(_), None, Some(Calls { is_required: true, .. })) => {
                return Err(conflict("a tool_choice that forces a call"));
            }
            (None, schema, Some(calls @ Calls { is_required: true, .. })) => {
                if schema.is_some() {
                    fields.ignore("response_format".into());
                }
                let structure = calls.structure(calls.tools, ToolChoice::Required)?;
                ("tools", Some(structure), calls.tokenizer.has_thinking_tags())
            }
            (None, Some(schema), Some(calls)) => (
                "tools",
                Some(calls.structure(calls.tools, ToolChoice::AutoOrJson(&schema))?),
                false,
            ),
            (None, Some(schema), None) => {
                let json = Some(schema.to_string());
                ("response_format", Some(StructuredOutputs { json, ..Default::default() }), false)
            }
            (None, None, Some(calls)) if calls.tools.iter().any(is_strict) => {
                let strictest;
                (strictest, looser) = calls.as_strict_as_can_be(fields);
                ("tools", strictest, true)
            }
            // A caller's own grammar decides whether there can be calls.
            (own, None, _) => ("structured_outputs", own, false),
        };
        let may_think = may_think || app.config.reasoning_parser.is_some();
        params.structured_outputs = structure.map(|own| {
            let by_request = self.reasoning_ended.filter(|&ended| ended).map(|_| false);
            let after_thinking = by_request.or(own.after_thinking).or(may_think.then_some(true));
            StructuredOutputs { after_thinking, ..own }
        });
        Ok(Grammar { field, looser })
    }
}
