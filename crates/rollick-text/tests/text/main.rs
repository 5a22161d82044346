mod chat;
mod folder;
mod loading;
mod streaming;
