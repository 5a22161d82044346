//! The bytes of one token, and the joining of such bytes into characters.
//!
//! The `tokenizers` decoders return only strings, in which half a character looks like a real
//! U+FFFD. A stream built on them must decode a growing window again at every token.

use std::iter::repeat_n;

use tokenizers::{Decoder, DecoderWrapper};

/// Stands for the text before a token. Any word that decodes to itself would do.
const ANCHOR: &str = "a";

/// How a vocabulary's tokens stand for bytes.
pub(crate) struct Spelling {
    decoder: Option<DecoderWrapper>,
    byte_level: bool,
    byte_fallback: bool,
}

impl Spelling {
    /// Refuses decoders for which a token's text depends on more than whether it is the first.
    pub fn of(decoder: Option<&DecoderWrapper>) -> Result<Self, String> {
        let (mut byte_level, mut byte_fallback) = (false, false);
        let mut stages = Vec::from_iter(decoder);
        while let Some(stage) = stages.pop() {
            match stage {
                DecoderWrapper::Sequence(sequence) => stages.extend(sequence.get_decoders()),
                DecoderWrapper::ByteLevel(_) => byte_level = true,
                DecoderWrapper::ByteFallback(_) => byte_fallback = true,
                DecoderWrapper::Strip(strip) if strip.start <= 1 && strip.stop == 0 => {}
                DecoderWrapper::Fuse(_)
                | DecoderWrapper::Metaspace(_)
                | DecoderWrapper::Replace(_)
                | DecoderWrapper::WordPiece(_) => {}
                DecoderWrapper::BPE(_) | DecoderWrapper::CTC(_) | DecoderWrapper::Strip(_) => {
                    return Err(format!("its decoder cannot run token by token: {stage:?}"));
                }
            }
        }
        Ok(Self { decoder: decoder.cloned(), byte_level, byte_fallback })
    }

    /// `mid_text` says that another token came before: the first may lose its leading space.
    pub fn bytes(&self, token: String, mid_text: bool) -> tokenizers::Result<Vec<u8>> {
        if let Some(bytes) = self.fragment(&token) {
            return Ok(bytes);
        }
        let decode = |tokens: Vec<String>| match &self.decoder {
            Some(decoder) => decoder.decode(tokens),
            None => Ok(tokens.join(" ")),
        };
        if !mid_text {
            return Ok(decode(vec![token])?.into_bytes());
        }
        let text = decode(vec![ANCHOR.into(), token])?;
        Ok(text.strip_prefix(ANCHOR).ok_or("the decoder rewrites the text before it")?.into())
    }

    /// The bytes of a token that is not whole characters.
    fn fragment(&self, token: &str) -> Option<Vec<u8>> {
        let bytes = match fallback_byte(token) {
            Some(byte) if self.byte_fallback => vec![byte],
            _ if self.byte_level => token.chars().map(byte_level_byte).collect::<Option<_>>()?,
            _ => return None,
        };
        str::from_utf8(&bytes).is_err().then_some(bytes)
    }

    pub fn joiner(&self) -> Utf8Joiner {
        Utf8Joiner { unfinished: Vec::new(), mark_each_byte: self.byte_fallback }
    }
}

/// Reads a token such as `<0xE2>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let hex = token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
    u8::from_str_radix(hex, 16).ok()
}

/// Byte-level vocabularies write a printable Latin-1 byte as itself, and number the other 68
/// from U+0100 in order.
fn byte_level_byte(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}

/// Lossy UTF-8 decoding of bytes that arrive in pieces.
pub(crate) struct Utf8Joiner {
    /// At most three bytes, which more could make a character.
    unfinished: Vec<u8>,
    /// Byte fallback gives U+FFFD for each bad byte; byte-level gives one for a cut character.
    mark_each_byte: bool,
}

impl Utf8Joiner {
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.unfinished.extend(bytes);
        let mut chunks = self.unfinished.utf8_chunks().peekable();
        let mut kept = 0;
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            let bad = chunk.invalid();
            let cut_short = str::from_utf8(bad).is_err_and(|error| error.error_len().is_none());
            if cut_short && chunks.peek().is_none() {
                kept = bad.len();
            } else {
                self.mark(bad, text);
            }
        }
        self.unfinished.drain(..self.unfinished.len() - kept);
    }

    pub fn finish(self, text: &mut String) {
        self.mark(&self.unfinished, text);
    }

    fn mark(&self, bad: &[u8], text: &mut String) {
        let count = if self.mark_each_byte { bad.len() } else { bad.len().min(1) };
        text.extend(repeat_n(char::REPLACEMENT_CHARACTER, count));
    }
}
