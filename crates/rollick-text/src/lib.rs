//! Text for a model folder: its tokenizer, its chat template, and the streamed text of a completion.

mod chat;
mod config;
mod error;
mod guide;
mod piece;
mod reasoning;
mod stream;
mod tokenizer;
mod tool_calls;

pub use chat::{ChatOptions, Messages};
pub use config::declared_eos_token_id;
pub use error::TextError;
pub use guide::{Guides, ToolChoice, tool_grammar};
pub use reasoning::ReasoningStream;
pub use stream::{TextOptions, TextStream};
pub use tokenizer::Tokenizer;
pub use tool_calls::{ToolCall, ToolCallStream, ToolFormat};
