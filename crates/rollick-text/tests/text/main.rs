mod chat;
mod folder;
mod loading;
mod streaming;
mod tool_calls;
