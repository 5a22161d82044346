//! A JSON array of objects, or objects that span lines, read one object at a time.

use std::io::{BufRead, Read};
use std::iter;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::recorder::Recorder;
use crate::cli::lines::{Line, json_problem};
use crate::cli::source::Text;

pub fn rows(text: Text) -> impl Iterator<Item = Result<Line>> {
    let mut objects = Objects { text, line: 1, rows: 0, in_array: false };
    iter::from_fn(move || objects.next().transpose())
}

/// Valid JSON without the space between its tokens, so that it fits on a line of a rollout file.
/// Numbers and strings stay as they are spelt.
pub fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let keep = |&c: &char| {
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        in_string || !c.is_ascii_whitespace()
    };
    json.chars().filter(keep).collect()
}

struct Objects {
    text: Text,
    line: u64,
    rows: u64,
    in_array: bool,
}

impl Objects {
    fn next(&mut self) -> Result<Option<Line>> {
        if self.rows == 0 {
            self.in_array = self.accept(b'[')?;
        }
        if self.in_array && self.accept(b']')? {
            let rest = self.peek()?;
            ensure!(rest.is_none(), "line {}: there is more after the array's end", self.line);
            return Ok(None);
        }
        let separated = !self.in_array || self.rows == 0 || self.accept(b',')?;
        let (next, line) = (self.peek()?, self.line);
        match next {
            None if self.in_array => bail!("it is cut off: the array has no closing `]`"),
            None => Ok(None),
            Some(_) if !separated => bail!("line {line}: expected `,` or `]` after a row"),
            Some(b'{') => self.object().map(Some),
            Some(b']') if self.in_array => bail!("line {line}: JSON allows no comma before `]`"),
            Some(_) => bail!(
                r#"line {line}: each row must be an object, such as {{"prompt": "What is 2 + 2?"}}"#
            ),
        }
    }

    fn object(&mut self) -> Result<Line> {
        self.rows += 1;
        let mut recorder = Recorder::new(&mut self.text.reader);
        // The parser reads no byte past the closing brace.
        let parsed =
            IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(&mut recorder));
        let mut bytes = Vec::from(recorder.bytes);
        if let Err(error) = parsed {
            let row = self.rows;
            ensure!(!error.is_io(), "row {row}: {}", std::io::Error::from(error));
            ensure!(!error.is_eof(), "it is cut off in row {row}");
            // The rest of the word at fault.
            self.text.reader.by_ref().take(16).read_to_end(&mut bytes)?;
            let before = error.line().saturating_sub(1);
            let line = bytes.split(|&byte| byte == b'\n').nth(before).unwrap_or_default();
            let problem = self.text.encoding.check(line).err().filter(|_| line.contains(&0));
            let problem = problem.unwrap_or_else(|| json_problem(line, &error));
            return Err(anyhow!("row {row}, line {}: {problem}", self.line + before as u64));
        }
        self.line += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        Ok(Line { number: self.rows, text: self.text.encoding.check(&bytes).map(compact) })
    }

    /// The next byte that is not space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.reader.fill_buf()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() => {
                    self.line += u64::from(byte == b'\n');
                    self.text.reader.consume(1);
                }
                next => return Ok(next),
            }
        }
    }

    fn accept(&mut self, byte: u8) -> Result<bool> {
        let found = self.peek()? == Some(byte);
        self.text.reader.consume(found.into());
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::compact;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn only_the_space_between_tokens_goes(texts in prop::collection::vec(r#"[ "\\a\né]{0,6}"#, 3)) {
            let value = json!({&texts[0]: [texts[1], 1.5, {"": texts[2]}]});
            prop_assert_eq!(compact(&format!("{value:#}")), value.to_string());
        }
    }
}
