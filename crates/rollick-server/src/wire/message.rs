//! An assistant's message, read from its text: the thinking, the content and the tool calls.

use std::sync::Arc;

use rollick_engine::random_seed;
use rollick_text::{ReasoningStream, ToolCall, ToolCallStream, ToolFormat};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub(crate) struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    content: Option<String>,
    /// With `--reasoning-parser`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<Call>>,
}

#[derive(Serialize, ToSchema)]
struct Call {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    #[serde(rename = "type")]
    kind: &'static str,
    function: Function,
}

#[derive(Serialize, ToSchema)]
struct Function {
    name: String,
    /// A JSON object.
    arguments: String,
}

/// Where the thinking goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Thinking {
    InContent,
    Apart,
    Dropped,
}

/// How the choices of one request are read.
pub(crate) struct Rules {
    pub thinking: Thinking,
    /// What the prompt has of the message.
    pub begun: String,
    /// Set if calls are looked for.
    pub tools: Option<(ToolFormat, Arc<[Value]>)>,
    pub max_calls: usize,
    pub streams: bool,
}

/// Reads one choice.
pub(crate) struct Reader {
    /// Calls in the thinking are only drafts, so it is told apart even if it stays in the content.
    reasoning: Option<ReasoningStream>,
    calls: Option<ToolCallStream>,
    pub call_count: usize,
}

impl Reader {
    pub fn new(rules: &Rules) -> Self {
        let in_content = rules.thinking == Thinking::InContent;
        let calls = rules.tools.clone().map(|(format, tools)| ToolCallStream::new(format, tools));
        let reasoning = (calls.is_some() || !in_content)
            .then(|| ReasoningStream::new(&rules.begun, in_content));
        Self { reasoning, calls, call_count: 0 }
    }

    /// What `text` adds to the message.
    pub fn read(&mut self, rules: &Rules, text: String, last: bool) -> Message {
        let (thinking, answer) = match &mut self.reasoning {
            Some(reasoning) => reasoning.push(&text, last),
            None => (String::new(), text),
        };
        let (answer, found) = match &mut self.calls {
            Some(calls) => calls.push(&answer, last),
            None => (answer, Vec::new()),
        };
        let call = |(index, ToolCall { name, arguments })| Call {
            index: rules.streams.then_some(index),
            id: call_id(rules.tools.as_ref().map(|(format, _)| *format)),
            kind: "function",
            function: Function { name, arguments },
        };
        let calls: Vec<_> = (self.call_count..rules.max_calls).zip(found).map(call).collect();
        self.call_count += calls.len();
        let (content, reasoning) = match rules.thinking {
            Thinking::InContent => (thinking + &answer, String::new()),
            Thinking::Apart => (answer, thinking),
            Thinking::Dropped => (answer, String::new()),
        };
        Message {
            role: None,
            content: Some(content).filter(|content| !content.is_empty() || self.call_count == 0),
            reasoning: Some(reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
        }
    }
}

fn call_id(format: Option<ToolFormat>) -> String {
    match format {
        // Their templates take back only ids of nine letters and digits.
        Some(ToolFormat::MistralList | ToolFormat::MistralArgs) => {
            format!("{:09x}", random_seed() % (1 << 36))
        }
        _ => format!("call_{:013x}", random_seed()),
    }
}
