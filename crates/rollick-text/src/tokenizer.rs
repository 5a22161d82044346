use std::fmt;
use std::path::Path;

use serde_json::Value;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer,
};

use crate::chat::{Chat, ChatOptions, Purpose, control};
use crate::config::{Config, read_if_present};
use crate::piece::{Spelling, Utf8Joiner};
use crate::{TextError, ToolFormat};

/// Far more than any real text averages.
const MAX_BYTES_PER_TOKEN: usize = 64;

/// The tokenizer and chat templates of a model folder.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    chat: Chat,
    eos_token_id: Option<u32>,
    max_text_bytes: usize,
}

impl Tokenizer {
    /// None when the folder has no tokenizer.json. Special tokens and chat templates come from
    /// tokenizer_config.json, special_tokens_map.json and chat_template.jinja, where present.
    /// A template that does not compile is an error of [`Self::render_chat`], not of this.
    pub fn load(dir: &Path) -> Result<Option<Tokenizer>, TextError> {
        let path = dir.join("tokenizer.json");
        let Some(json) = read_if_present(&path)? else { return Ok(None) };
        let config = Config::load(dir)?;
        let inner = build(&json, &config).map_err(|error| TextError::load(&path, error))?;
        let spelling =
            Spelling::of(inner.get_decoder()).map_err(|error| TextError::load(&path, error))?;
        let eos = config.named_tokens.get("eos_token");
        let eos_token_id = eos.and_then(|token| inner.token_to_id(&token.content));
        let added = Vec::from_iter(inner.get_added_tokens_decoder().into_values());
        let chat = Chat::new(config, &added).map_err(|error| TextError::load(&path, error))?;
        Ok(Some(Self { inner, spelling, chat, eos_token_id, max_text_bytes: usize::MAX }))
    }

    /// Has it refuse text far past a context of `tokens`, and over 1 MiB. Encoding takes many
    /// times the text's memory.
    pub fn for_context(self, tokens: usize) -> Self {
        Self { max_text_bytes: tokens.saturating_mul(MAX_BYTES_PER_TOKEN).max(1 << 20), ..self }
    }

    pub fn eos_token_id(&self) -> Option<u32> {
        self.eos_token_id
    }

    /// The id of `text`, if it is exactly a special token.
    pub fn special_token_id(&self, text: &str) -> Option<u32> {
        let special = self.inner.get_added_vocabulary().is_special_token(text);
        self.inner.token_to_id(text).filter(|_| special)
    }

    /// Never truncates or pads, whatever tokenizer.json says.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TextError> {
        self.check_length(text)?;
        match self.inner.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(TextError::Encode(error.to_string())),
        }
    }

    /// With special tokens. Text that a template rendered elsewhere has its BOS already, and gets no
    /// second one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let mut ids = self.encode(text, true)?;
        if matches!(ids[..], [a, b, ..] if a == b)
            && ids[1..].starts_with(&self.encode(text, false)?)
        {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// Unknown ids decode to nothing, and bytes that are not UTF-8 to U+FFFD.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String, TextError> {
        let mut decoder = self.decoder(&[], skip_special_tokens);
        let mut text = String::new();
        for &id in ids {
            decoder.push(self, id, &mut text)?;
        }
        decoder.finish(&mut text);
        Ok(text)
    }

    /// The prompt that transformers' `apply_chat_template` gives. Tools or kwargs that the
    /// template never reads are an error.
    pub fn render_chat(
        &self,
        messages: &[Value],
        options: &ChatOptions,
    ) -> Result<String, TextError> {
        self.chat.render(messages, options, Purpose::Text)
    }

    /// Adds no special tokens: the template writes those that it wants, BOS included. If the model
    /// sets `sanitize_control_tokens`, one that the input quotes is encoded as plain text, so this
    /// is not always the encoding of [`Self::render_chat`].
    pub fn encode_chat(
        &self,
        messages: &[Value],
        options: &ChatOptions,
    ) -> Result<Vec<u32>, TextError> {
        self.encode_conversation(messages, options, false, false)
    }

    /// As [`Self::encode_chat`]. It may be `unfinished`, as in [`Self::render_unfinished_chat`], and
    /// may get the special tokens of [`Self::encode_prompt`].
    pub fn encode_conversation(
        &self,
        messages: &[Value],
        options: &ChatOptions,
        unfinished: bool,
        add_special_tokens: bool,
    ) -> Result<Vec<u32>, TextError> {
        let render = if unfinished { Chat::render_unfinished } else { Chat::render };
        let text = render(&self.chat, messages, options, Purpose::Encoding)?;
        match (add_special_tokens, self.chat.sanitizes) {
            (true, false) => self.encode_prompt(&text),
            // transformers refuses this too.
            (true, true) if !self.encode("", true)?.is_empty() => {
                Err(TextError::SanitizedSpecialTokens)
            }
            _ => self.encode_rendered(&text),
        }
    }

    /// A prompt that ends inside the last message, so that the model goes on with it. This is
    /// transformers' `continue_final_message`. It has no use for `add_generation_prompt`.
    pub fn render_unfinished_chat(
        &self,
        messages: &[Value],
        options: &ChatOptions,
    ) -> Result<String, TextError> {
        self.chat.render_unfinished(messages, options, Purpose::Text)
    }

    /// The ids that add the messages of `turn` to an episode, whose prompt was `opening` and whose
    /// last sampled token is `last`. They end the assistant's message unless that token did.
    pub fn encode_turn(
        &self,
        opening: &[Value],
        turn: &[Value],
        options: &ChatOptions,
        last: u32,
        eos_token_ids: &[u32],
    ) -> Result<Vec<u32>, TextError> {
        let text = self.chat.render_turn(opening, turn, options)?;
        // One EOS stands for another, as Llama's `<|eom_id|>` does after a call.
        let was_sampled = |end: u32| {
            let is_special = self.token(end, true).is_none();
            end == last && is_special || [end, last].iter().all(|id| eos_token_ids.contains(id))
        };
        match self.encode_rendered(text.trim_start())?.split_first() {
            Some((&end, rest)) if was_sampled(end) => Ok(rest.into()),
            _ => self.encode_rendered(&text),
        }
    }

    /// Where each token of `text` starts in it, in characters. One that the tokenizer adds, or that
    /// begins with a space, starts where the last one ended.
    pub fn text_offsets(
        &self,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<usize>, TextError> {
        let encoding = (self.inner.encode_char_offsets(text, add_special_tokens))
            .map_err(|error| TextError::Encode(error.to_string()))?;
        let offsets = encoding.get_offsets().iter().scan(0, |reached, &(start, end)| {
            let start = if start == end { *reached } else { start.min(*reached) };
            *reached = end.max(*reached);
            Some(start)
        });
        Ok(offsets.collect())
    }

    /// How the chat template writes tool calls, if in a way that can be read back.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        self.chat.tool_format
    }

    /// What a token adds in the middle of a text, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>, TextError> {
        self.token(id, false).map_or(Ok(Vec::new()), |token| self.spell(id, token, true))
    }

    /// The token as the vocabulary writes it.
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.token(id, false)
    }

    fn check_length(&self, text: &str) -> Result<(), TextError> {
        let (bytes, most) = (text.len(), self.max_text_bytes);
        if bytes > most { Err(TextError::TooLong { bytes, most }) } else { Ok(()) }
    }

    /// Encodes what a template wrote, with the control tokens that it quotes as plain text.
    fn encode_rendered(&self, text: &str) -> Result<Vec<u32>, TextError> {
        if !self.chat.sanitizes {
            return self.encode(text, false);
        }
        self.check_length(text)?;
        let (newline, mut pieces) = (self.encode("\n", false)?, control::pieces(text));
        let mut ids = self.encode(pieces.next().unwrap_or_default().0, false)?;
        for (piece, is_quoted) in pieces.filter(|(piece, _)| !piece.is_empty()) {
            let control = self.inner.get_added_vocabulary().get_vocab().get(piece);
            let control = control.filter(|_| is_quoted);
            let encode = |text: &str| match control {
                Some(_) => self.encode_plainly(text).map_err(|e| TextError::Encode(e.to_string())),
                None => self.encode(text, false),
            };
            // After a newline, SentencePiece adds no space of its own.
            let own = match encode(&format!("\n{piece}"))?.strip_prefix(&newline[..]) {
                Some(own) => own.to_vec(),
                None => encode(piece)?,
            };
            if control.is_some_and(|id| own.contains(id)) {
                return Err(TextError::ControlToken(piece.into()));
            }
            ids.extend(own);
        }
        Ok(ids)
    }

    /// As if the tokenizer had no added tokens.
    fn encode_plainly(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut text = NormalizedString::from(text);
        self.inner.get_normalizer().map(|stage| stage.normalize(&mut text)).transpose()?;
        let mut words = PreTokenizedString::from(text.get());
        self.inner.get_pre_tokenizer().map(|stage| stage.pre_tokenize(&mut words)).transpose()?;
        let mut ids = Vec::new();
        for (word, ..) in words.get_splits(OffsetReferential::Original, OffsetType::None) {
            ids.extend(self.inner.get_model().tokenize(word)?.iter().map(|token| token.id));
        }
        Ok(ids)
    }

    fn spell(&self, id: u32, token: String, mid_text: bool) -> Result<Vec<u8>, TextError> {
        (self.spelling.bytes(token, mid_text))
            .map_err(|error| TextError::Decode { id, reason: error.to_string() })
    }

    /// A decoder for the tokens that follow `prompt`.
    pub(crate) fn decoder(&self, prompt: &[u32], skip_special_tokens: bool) -> Decoder {
        let mid_text = prompt.iter().rev().any(|&id| self.token(id, skip_special_tokens).is_some());
        Decoder { skip_special_tokens, mid_text, joiner: self.spelling.joiner() }
    }

    /// None for an id that adds nothing to the text.
    fn token(&self, id: u32, skip_special_tokens: bool) -> Option<String> {
        let added = self.inner.get_added_vocabulary();
        let token = self.inner.id_to_token(id)?;
        (!skip_special_tokens || !added.is_special_token(&token)).then_some(token)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn build(json: &str, config: &Config) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
    tokenizer.with_padding(None).with_truncation(None)?;

    // The config may declare tokens that tokenizer.json lacks, or holds as ordinary ones.
    let is_named = |text: &str| config.named_tokens.values().any(|token| token.content == text);
    let declared =
        config.added_tokens.values().map(|t| t.to_added(t.special || is_named(&t.content)));
    tokenizer.add_tokens(declared)?;
    let known = tokenizer.get_added_tokens_decoder();
    let legacy = config.legacy_tokens.iter().filter(|(id, _)| !known.contains_key(id));
    tokenizer.add_tokens(legacy.map(|(_, token)| token.to_added(token.special)))?;
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let missing: Vec<_> = (config.named_tokens.values().chain(&config.extra_tokens))
        .filter(|token| !added.contains_key(&token.content))
        .map(|token| token.to_added(true))
        .collect();
    tokenizer.add_tokens(missing)?;
    Ok(tokenizer)
}

/// Turns ids into text one at a time, in constant space. One-shot and streamed decoding both use
/// it, so they cannot disagree.
pub(crate) struct Decoder {
    skip_special_tokens: bool,
    mid_text: bool,
    joiner: Utf8Joiner,
}

impl Decoder {
    /// Appends the whole characters that `id` completes.
    pub fn push(&mut self, from: &Tokenizer, id: u32, text: &mut String) -> Result<(), TextError> {
        let Some(token) = from.token(id, self.skip_special_tokens) else { return Ok(()) };
        let bytes = from.spell(id, token, self.mid_text)?;
        self.mid_text = true;
        self.joiner.push(&bytes, text);
        Ok(())
    }

    pub fn finish(self, text: &mut String) {
        self.joiner.finish(text);
    }
}
