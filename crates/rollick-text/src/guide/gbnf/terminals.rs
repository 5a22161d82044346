//! Which rules may be terminals.
//!
//! llguidance matches a terminal far faster than a rule, but takes as much text for it as it can and
//! gives none back. So a rule is a terminal only if it has no recursion, and no character that may
//! follow it could also make it longer.

use super::parse::Expr;

/// A bit for each ASCII character. That of NUL also stands for all others.
type Chars = u128;

/// What is known of an expression's texts. Each set may have too many characters, and never too few.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    may_be_empty: bool,
    first: Chars,
    all: Chars,
    /// Those that can come after a whole text, inside a longer one.
    longer: Chars,
}

const EMPTY: Shape = Shape { may_be_empty: true, first: 0, all: 0, longer: 0 };

impl Shape {
    fn one(chars: Chars) -> Self {
        Self { may_be_empty: false, first: chars, all: chars, longer: 0 }
    }

    fn then(self, next: Self) -> Self {
        let all = self.all | next.all;
        let longer = match (self.longer & next.first, next.may_be_empty) {
            (0, true) => next.longer | next.first | self.longer,
            (0, false) => next.longer,
            _ => all,
        };
        let may_be_empty = self.may_be_empty && next.may_be_empty;
        Self { may_be_empty, first: self.first_before(next.first), all, longer }
    }

    fn or(self, other: Self) -> Self {
        let (first, all) = (self.first | other.first, self.all | other.all);
        let may_be_empty = self.may_be_empty || other.may_be_empty;
        let longer = match self.first & other.first {
            0 => self.longer | other.longer | if may_be_empty { first } else { 0 },
            _ => all,
        };
        Self { may_be_empty, first, all, longer }
    }

    fn first_before(self, next: Chars) -> Chars {
        self.first | if self.may_be_empty { next } else { 0 }
    }
}

fn chars((first, last): (char, char)) -> Chars {
    let ascii = (u32::from(first)..=u32::from(last).min(127)).map(|code| 1 << code);
    ascii.fold(Chars::from(!last.is_ascii()), |all, own: Chars| all | own)
}

fn shape(expr: &Expr, rules: &[Shape]) -> Shape {
    match expr {
        Expr::Text(text) => {
            text.iter().map(|&c| Shape::one(chars((c, c)))).fold(EMPTY, Shape::then)
        }
        Expr::Class { negated, ranges } => {
            let listed = ranges.iter().fold(0, |all, &range| all | chars(range));
            Shape::one(if *negated { !listed | 1 } else { listed })
        }
        Expr::Rule(rule) => rules[*rule],
        Expr::Sequence(items) => items.iter().map(|own| shape(own, rules)).fold(EMPTY, Shape::then),
        Expr::Choice(all) => {
            all.iter().map(|own| shape(own, rules)).fold(Shape::default(), Shape::or)
        }
        Expr::Repeat { of, least, most } => {
            let once = shape(of, rules);
            let many =
                if *most == Some(*least) { once.then(once) } else { once.then(once.or(EMPTY)) };
            if *least == 0 { many.or(EMPTY) } else { many }
        }
    }
}

/// Calls `found` with each rule that the expression uses, and the characters that may follow it.
fn uses(expr: &Expr, rules: &[Shape], next: Chars, found: &mut impl FnMut(usize, Chars)) {
    match expr {
        Expr::Text(_) | Expr::Class { .. } => {}
        Expr::Rule(rule) => found(*rule, next),
        Expr::Sequence(items) => {
            items.iter().rfold(next, |next, item| {
                uses(item, rules, next, found);
                shape(item, rules).first_before(next)
            });
        }
        Expr::Choice(all) => all.iter().for_each(|own| uses(own, rules, next, found)),
        Expr::Repeat { of, most: Some(..=1), .. } => uses(of, rules, next, found),
        Expr::Repeat { of, .. } => uses(of, rules, next | shape(of, rules).first, found),
    }
}

pub(super) struct Terminals {
    /// Which rules lead to no recursion.
    pub is_regular: Vec<bool>,
    /// Which of those also end where they should, wherever they are used.
    pub is_safe: Vec<bool>,
}

impl Terminals {
    pub fn of(bodies: &[Expr]) -> Self {
        let mut shapes = vec![Shape::default(); bodies.len()];
        let (mut is_regular, mut follows) = (vec![false; bodies.len()], vec![0; bodies.len()]);
        // Each round can only add to what is known.
        loop {
            let before = (shapes.clone(), is_regular.clone(), follows.clone());
            for (rule, body) in bodies.iter().enumerate().rev() {
                shapes[rule] = shape(body, &shapes);
                let mut uses_only_regular = true;
                uses(body, &shapes, follows[rule], &mut |used, next| {
                    uses_only_regular &= is_regular[used];
                    follows[used] |= next;
                });
                is_regular[rule] = uses_only_regular;
            }
            if (&shapes, &is_regular, &follows) == (&before.0, &before.1, &before.2) {
                let is_safe =
                    |rule: usize| is_regular[rule] && shapes[rule].longer & follows[rule] == 0;
                return Self { is_safe: (0..bodies.len()).map(is_safe).collect(), is_regular };
            }
        }
    }
}
