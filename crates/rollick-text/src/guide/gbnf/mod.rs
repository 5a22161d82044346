//! GBNF, the notation of llama.cpp and of vLLM's examples, rewritten as the Lark that llguidance reads.

mod parse;
mod terminals;

use self::parse::{Expr, parse};
use self::terminals::Terminals;
use super::grammar::literal;

/// `None` if the text is not GBNF.
pub(super) fn to_lark(text: &str) -> Result<Option<String>, String> {
    let Some((bodies, root)) = parse(text)? else { return Ok(None) };
    let Terminals { is_regular, is_safe } = Terminals::of(&bodies);
    // Capitals make a terminal, which can use only other terminals.
    let terminal = |rule: usize| format!("T{rule}");
    let any = |rule: usize| if is_safe[rule] { terminal(rule) } else { format!("r{rule}") };
    let mut lark = format!("start: {}", if is_regular[root] { terminal(root) } else { any(root) });
    for (rule, body) in bodies.iter().enumerate() {
        if is_regular[rule] {
            lark += &format!("\n{}: {}", terminal(rule), write(body, &terminal));
        }
        if !is_safe[rule] && !is_regular[root] {
            lark += &format!("\n{}: {}", any(rule), write(body, &any));
        }
    }
    Ok(Some(lark))
}

fn write(expr: &Expr, name: &dyn Fn(usize) -> String) -> String {
    let join = |all: &[Expr], by| Vec::from_iter(all.iter().map(|own| write(own, name))).join(by);
    match expr {
        Expr::Text(text) => literal(&String::from_iter(text)),
        Expr::Class { ranges, .. } if ranges.is_empty() => "/(?s:.)/".into(),
        Expr::Class { negated, ranges } => {
            let range =
                |&(a, b): &(char, char)| format!("\\x{{{:x}}}-\\x{{{:x}}}", a as u32, b as u32);
            format!(
                "/[{}{}]/",
                if *negated { "^" } else { "" },
                String::from_iter(ranges.iter().map(range))
            )
        }
        Expr::Rule(rule) => name(*rule),
        Expr::Sequence(items) if items.is_empty() => literal(""),
        Expr::Sequence(items) => join(items, " "),
        Expr::Choice(all) => format!("({})", join(all, " | ")),
        Expr::Repeat { most: Some(0), .. } => literal(""),
        Expr::Repeat { of, least, most } => {
            let once = write(of, name);
            let once = if matches!(**of, Expr::Repeat { .. }) { format!("({once})") } else { once };
            format!("{once}{{{least},{}}}", most.map_or(String::new(), |most| most.to_string()))
        }
    }
}
