//! The model's tokens as bytes, in a trie that a grammar can walk.

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};
use rollick_core::Limits;

use crate::Tokenizer;

const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

pub(super) struct Vocabulary {
    trie: TokTrie,
    pub eos_token_ids: Vec<u32>,
    /// The tokens that have text after a `>`, and so could run past the end of a tag.
    pub past_a_tag: Vec<u32>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, limits: &Limits) -> Result<Self, String> {
        let mut words = Vec::new();
        for id in 0..limits.vocab_size as u32 {
            let name = tokenizer.token_name(id).unwrap_or_default();
            let is_special =
                tokenizer.special_token_id(&name).is_some() || limits.eos_token_ids.contains(&id);
            words.push(match tokenizer.token_bytes(id).map_err(|error| error.to_string())? {
                _ if is_special => [&[SPECIAL], name.as_bytes()].concat(),
                // No UTF-8 has this byte. A grammar never allows a token with no bytes.
                bytes if bytes.contains(&SPECIAL) => Vec::new(),
                bytes => bytes,
            });
        }
        let runs_on = |word: &[u8]| word.split_last().is_some_and(|(_, rest)| rest.contains(&b'>'));
        let past_a_tag = (0..).zip(&words).filter(|(_, word)| runs_on(word)).map(|(id, _)| id);
        let past_a_tag = past_a_tag.collect();
        words.push(vec![SPECIAL]);
        let info = TokRxInfo::new(words.len() as u32, limits.vocab_size as u32);
        let trie = TokTrie::from(&info, &words);
        Ok(Self { trie, eos_token_ids: limits.eos_token_ids.clone(), past_a_tag })
    }

    /// How many ids the model has. A grammar has one more, which stands for all that end a sample.
    pub fn size(&self) -> u32 {
        self.trie.eos_token()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.trie.is_special_token(id)
    }

    /// A special token's are those of its name.
    pub fn bytes(&self, id: u32) -> &[u8] {
        let bytes = self.trie.token(id);
        bytes.strip_prefix(&[SPECIAL]).unwrap_or(bytes)
    }

    /// The token that writes the most of `text`.
    pub fn first_token(&self, text: &[u8]) -> Option<u32> {
        let special = self.trie.token_id_at_bytes(&[&[SPECIAL], text].concat());
        special.or_else(|| self.trie.all_prefixes(text).pop())
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.greedy_tokenize(bytes)
    }

    /// Otherwise llguidance would force one spelling of the text that a grammar leaves no choice of.
    /// This way a mask follows from the grammar's language alone.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}
