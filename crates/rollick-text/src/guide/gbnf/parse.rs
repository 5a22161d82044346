//! Reads GBNF.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

const MAX_RULES: usize = 1000;
/// Within what llguidance's own parser takes.
const MAX_DEPTH: usize = 24;

const TOKEN: &str = r#"(?x) \s+ | \#.* | ::= | [\w-]+ | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\]
    | \{[\d\s,]+\} | ."#;
static TOKENS: LazyLock<Regex> = LazyLock::new(|| Regex::new(TOKEN).expect("it is valid"));

pub(super) enum Expr {
    Text(Vec<char>),
    /// One character of these ranges or, if negated, of no such range.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    Rule(usize),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat {
        of: Box<Expr>,
        least: u32,
        most: Option<u32>,
    },
}

struct Parser<'a> {
    text: &'a str,
    /// What is left, the next one last.
    tokens: Vec<regex::Match<'a>>,
    rules: HashMap<&'a str, usize>,
}

/// The rules, and which of them is `root`. `None` if the text is not GBNF.
pub(super) fn parse(text: &str) -> Result<Option<(Vec<Expr>, usize)>, String> {
    let is_blank = |token: &str| token.starts_with(|c: char| c == '#' || c.is_whitespace());
    let mut tokens: Vec<_> = TOKENS.find_iter(text).filter(|own| !is_blank(own.as_str())).collect();
    if tokens.get(1).is_none_or(|second| second.as_str() != "::=") {
        return Ok(None);
    }
    let mut rules = HashMap::new();
    for pair in tokens.windows(2).filter(|pair| pair[1].as_str() == "::=") {
        if rules.insert(pair[0].as_str(), rules.len()).is_some() {
            return Err(format!("has a grammar with two rules {:?}", pair[0].as_str()));
        }
    }
    if rules.len() > MAX_RULES {
        return Err(format!("has a grammar of over {MAX_RULES} rules"));
    }
    tokens.reverse();
    let (mut parser, mut bodies) = (Parser { text, tokens, rules }, Vec::new());
    while let Some(name) = parser.tokens.pop() {
        if !is_name(name.as_str()) || !parser.take("::=") {
            return Err(parser.stray(name));
        }
        bodies.push(parser.choice(0)?);
    }
    Ok(Some((bodies, parser.rule("root")?)))
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first == '_' || first.is_alphanumeric())
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> &'a str {
        self.tokens.iter().rev().nth(ahead).map_or("", |token| token.as_str())
    }

    fn take(&mut self, text: &str) -> bool {
        self.tokens.pop_if(|token| token.as_str() == text).is_some()
    }

    fn stray(&self, token: regex::Match) -> String {
        let line = self.text[..token.end()].lines().count();
        format!("has a stray `{:.40}` in line {line} of its grammar", token.as_str())
    }

    fn rule(&self, name: &str) -> Result<usize, String> {
        self.rules.get(name).copied().ok_or_else(|| format!("has a grammar with no rule {name:?}"))
    }

    fn choice(&mut self, depth: usize) -> Result<Expr, String> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.take("|") {
            let mut items = Vec::new();
            while !["", "|", ")"].contains(&self.peek(0)) && self.peek(1) != "::=" {
                items.push(self.item(depth)?);
            }
            alternatives.push(Expr::Sequence(items));
        }
        Ok(Expr::Choice(alternatives))
    }

    fn item(&mut self, mut depth: usize) -> Result<Expr, String> {
        let too_deep = || format!("has a grammar that nests over {MAX_DEPTH} deep");
        let token = self.tokens.pop().expect("one was seen");
        let inside = |text: &'a str| text.get(1..text.len() - 1);
        let item = match (token.as_str().as_bytes()[0], inside(token.as_str())) {
            (b'(', _) if depth >= MAX_DEPTH => return Err(too_deep()),
            (b'(', _) => Some(self.choice(depth + 1)?).filter(|_| self.take(")")),
            (b'.', _) => Some(Expr::Class { negated: true, ranges: Vec::new() }),
            (b'"', Some(text)) => {
                unescape(text).map(|all| Expr::Text(all.iter().map(|c| c.0).collect()))
            }
            (b'[', Some(text)) => class(text),
            _ if is_name(token.as_str()) => Some(Expr::Rule(self.rule(token.as_str())?)),
            _ => None,
        };
        let mut item = item.ok_or_else(|| self.stray(token))?;
        while let Some((least, most)) = repetition(self.peek(0)) {
            self.tokens.pop();
            depth += 1;
            if depth > MAX_DEPTH {
                return Err(too_deep());
            }
            item = Expr::Repeat { of: item.into(), least, most };
        }
        Ok(item)
    }
}

fn repetition(token: &str) -> Option<(u32, Option<u32>)> {
    let bounds = match token {
        "*" => "0,",
        "+" => "1,",
        "?" => "0,1",
        _ => token.strip_prefix('{')?.strip_suffix('}')?,
    };
    let (least, most) = bounds.split_once(',').unwrap_or((bounds, bounds));
    let most =
        Some(most.trim()).filter(|most| !most.is_empty()).map(str::parse).transpose().ok()?;
    Some((least.trim().parse().ok()?, most))
}

/// Each character, and whether it was written with a backslash.
fn unescape(text: &str) -> Option<Vec<(char, bool)>> {
    let (mut all, mut chars) = (Vec::new(), text.chars());
    while let Some(next) = chars.next() {
        let escape = (next == '\\').then(|| chars.next()).flatten();
        let mut hex = |digits| {
            let digits: String = chars.by_ref().take(digits).collect();
            char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
        };
        let own = match escape {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => hex(2)?,
            Some('u') => hex(4)?,
            Some('U') => hex(8)?,
            other => other.unwrap_or(next),
        };
        all.push((own, escape.is_some()));
    }
    Some(all)
}

fn class(text: &str) -> Option<Expr> {
    let chars = unescape(text.strip_prefix('^').unwrap_or(text))?;
    let (mut rest, mut ranges) = (&chars[..], Vec::new());
    while let [(first, _), after @ ..] = rest {
        let last;
        (last, rest) = match after {
            [('-', false), (last, _), after @ ..] => (last, after),
            _ => (first, after),
        };
        ranges.push((*first, *last));
    }
    let negated = text.starts_with('^');
    let is_valid =
        ranges.iter().all(|(first, last)| first <= last) && (negated || !ranges.is_empty());
    is_valid.then_some(Expr::Class { negated, ranges })
}
