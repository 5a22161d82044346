use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Each message holds its whole cause, so that it can go to a client as it is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    #[error("cannot load {}: {reason}", path.display())]
    Load { path: PathBuf, reason: String },
    #[error("cannot encode the text: {0}")]
    Encode(String),
    #[error("the text has {bytes} bytes, far past the maximum context length; the limit is {most}")]
    TooLong { bytes: usize, most: usize },
    #[error("cannot decode token {id}: {reason}")]
    Decode { id: u32, reason: String },
    #[error(
        "the model has no chat template in chat_template.jinja or tokenizer_config.json; \
         give a prompt instead of messages"
    )]
    NoChatTemplate,
    #[error("none of the model's chat templates ({}) is named `default`", names.join(", "))]
    NoDefaultTemplate { names: Vec<String> },
    #[error("the chat template in {file} failed: {reason}")]
    Template { file: String, reason: String },
    /// The template called `raise_exception`.
    #[error("the chat template refused the conversation: {0}")]
    Refused(String),
    #[error("`messages` is empty")]
    NoMessages,
    #[error("messages[{index}]: {reason}")]
    Message { index: usize, reason: String },
    #[error("the chat template leaves out the message that the prompt is to go on from")]
    MessageDropped,
    #[error("the chat quotes the control token {0:?}, which this tokenizer cannot encode as text")]
    ControlToken(String),
    #[error("`add_special_tokens` cannot go with the model's `sanitize_control_tokens`")]
    SanitizedSpecialTokens,
    #[error("tools[{index}] must be an object")]
    Tool { index: usize },
    #[error("the chat template never reads `{0}`, so it would have no effect")]
    Unread(String),
    #[error("`{0}` cannot be a chat template kwarg: the name is reserved")]
    ReservedKwarg(String),
}

impl TextError {
    pub(crate) fn load(path: &Path, reason: impl Display) -> Self {
        Self::Load { path: path.to_owned(), reason: reason.to_string() }
    }
}
