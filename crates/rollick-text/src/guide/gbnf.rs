//! GBNF, the notation of llama.cpp and of vLLM's examples, rewritten as the Lark that llguidance reads.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

const TOKEN: &str = r#"(?x) \s+ | \#.* | ::= | [A-Za-z_][\w-]* | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\]
    | \{[\d\s,]+\} | [|()*+?.] | (.)"#;
static TOKENS: LazyLock<Regex> = LazyLock::new(|| Regex::new(TOKEN).expect("it is valid"));

/// `None` if the text is not GBNF.
pub(super) fn to_lark(text: &str) -> Result<Option<String>, String> {
    let found = TOKENS
        .captures_iter(text)
        .filter(|found| !found[0].starts_with(|first: char| first == '#' || first.is_whitespace()));
    let found: Vec<_> = found.collect();
    let tokens: Vec<&str> = found.iter().map(|found| &found[0]).collect();
    if tokens.get(1) != Some(&"::=") {
        return Ok(None);
    }
    if let Some(stray) = found.iter().find_map(|found| found.get(1)) {
        let line = text[..stray.end()].lines().count();
        return Err(format!("has a stray {:?} in line {line} of its grammar", stray.as_str()));
    }
    let starts: Vec<_> = (1..tokens.len()).filter(|&at| tokens[at] == "::=").collect();
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([tokens.len()]);
    let mut numbers = HashMap::new();
    let mut bodies = Vec::new();
    for (&start, end) in starts.iter().zip(ends) {
        let name = tokens[start - 1];
        if !is_name(name) || numbers.insert(name, bodies.len()).is_some() {
            return Err(format!("has a grammar in which {name:?} is not the name of a new rule"));
        }
        bodies.push(tokens.get(start + 1..end).unwrap_or_default());
    }
    let number = |name: &str| {
        numbers.get(name).copied().ok_or_else(|| format!("has a grammar with no rule {name:?}"))
    };
    let uses =
        |body: &&[&str]| body.iter().filter(|t| is_name(t)).map(|name| number(name)).collect();
    let is_regular = regular(bodies.iter().map(uses).collect::<Result<_, _>>()?);
    // Capitals make a terminal, which the lexer matches far faster than the parser would.
    let name = |rule: usize| format!("{}{rule}", if is_regular[rule] { 'T' } else { 'r' });
    let mut lark = format!("start: {}", name(number("root")?));
    for (rule, body) in bodies.iter().enumerate() {
        lark += &format!("\n{}:", name(rule));
        for &token in *body {
            lark += &match token.as_bytes()[0] {
                b'"' if token.len() == 2 => " \"\"".into(),
                b'"' => format!(" /{}/", pattern(&token[1..token.len() - 1], "")),
                b'[' => format!(" /[{}]/", pattern(&token[1..token.len() - 1], "^-")),
                b'.' => " /(?s:.)/".into(),
                _ if is_name(token) => format!(" {}", name(number(token)?)),
                _ => token.replace(char::is_whitespace, ""),
            };
        }
    }
    Ok(Some(lark))
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first == '_' || first.is_ascii_alphabetic())
}

/// Which rules lead to no recursion, given the rules that each one uses.
fn regular(uses: Vec<Vec<usize>>) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (rule, used) in uses.iter().enumerate() {
        used.iter().for_each(|&other| users[other].push(rule));
    }
    let mut left: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut ready: Vec<_> = (0..left.len()).filter(|&rule| left[rule] == 0).collect();
    while let Some(rule) = ready.pop() {
        for &user in &users[rule] {
            left[user] -= 1;
            ready.extend((left[user] == 0).then_some(user));
        }
    }
    left.into_iter().map(|count| count == 0).collect()
}

/// The inside of a string or a class as a regex, in which only `operators` keep a meaning.
fn pattern(inside: &str, operators: &str) -> String {
    let (mut pattern, mut chars) = (String::new(), inside.chars());
    while let Some(next) = chars.next() {
        let escaped = (next == '\\').then(|| chars.next()).flatten();
        match escaped.unwrap_or(next) {
            code @ ('n' | 'r' | 't' | 'x' | 'u' | 'U') if escaped.is_some() => {
                pattern.extend(['\\', code]);
            }
            plain if plain.is_alphanumeric() || escaped.is_none() && operators.contains(plain) => {
                pattern.push(plain);
            }
            other => pattern += &format!("\\x{{{:x}}}", u32::from(other)),
        }
    }
    pattern
}
