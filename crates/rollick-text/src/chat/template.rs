//! One compiled template: its Jinja dialect, its work limit, and the variables that it reads.

use std::collections::{BTreeMap, HashSet};
use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use regex::{Captures, Regex};

use super::control::Quoter;
use super::{json, nesting, python};
use crate::TextError;
use crate::config::TemplateSource;

/// A unit is one instruction or 64 bytes of data. A message costs a few hundred.
const FUEL: u64 = 10_000_000;
const NAME: &str = "template";

pub(super) type Variables = BTreeMap<String, Value>;

pub(super) struct Template {
    file: String,
    /// The variables that the source mentions, or why it did not compile.
    mentions: Result<HashSet<String>, Error>,
    env: Environment<'static>,
    /// Whether the source names that role.
    pub knows_developer: bool,
    /// Present if the model asks for `sanitize_control_tokens`.
    pub quoter: Option<Quoter>,
}

impl Template {
    pub fn compile(TemplateSource { file, text }: TemplateSource, quoter: Option<Quoter>) -> Self {
        let mut env = environment();
        let compile = || {
            nesting::check_source(&text)?;
            env.add_template_owned(NAME, translate(&text))?;
            Ok(env.get_template(NAME)?.undeclared_variables(false))
        };
        let mentions = nesting::on_deep_stack(compile).flatten();
        let knows_developer = text.contains("'developer'") || text.contains("\"developer\"");
        Self { file, mentions, env, knows_developer, quoter }
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.env.globals().any(|(global, _)| global == name)
    }

    /// Fails if the template has no use for one of `must_read`.
    pub fn render<'a>(
        &self,
        variables: Variables,
        mut must_read: impl Iterator<Item = &'a str>,
    ) -> Result<String, TextError> {
        let mentions = self.mentions.as_ref().map_err(|error| self.explain(error))?;
        let context = Arc::new(Context::new(variables));
        // An error holds the template's values, so it too must end on that stack.
        let render = || {
            (self.env.get_template(NAME))
                .and_then(|template| template.render(Value::from_dyn_object(context.clone())))
                .map_err(|error| self.explain(&error))
        };
        let text = nesting::on_deep_stack(render).map_err(|error| self.explain(&error))??;
        // `mentions` misses slices and `set x = x | default(..)`; the run misses untaken branches.
        match must_read.find(|&name| !mentions.contains(name) && !context.was_read(name)) {
            Some(name) => Err(TextError::Unread(name.into())),
            None => Ok(text),
        }
    }

    fn explain(&self, error: &Error) -> TextError {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
            return TextError::Refused(message.clone());
        }
        let reason = match error.kind() {
            ErrorKind::OutOfFuel => format!("it went over the work limit of {FUEL} steps"),
            _ => error.to_string(),
        };
        TextError::Template { file: self.file.clone(), reason }
    }
}

/// The variables of one rendering, each with whether it has been read.
#[derive(Debug)]
struct Context(BTreeMap<String, (Value, AtomicBool)>);

impl Context {
    fn new(variables: Variables) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name, (value, false.into()))).collect())
    }

    fn was_read(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|(_, read)| read.load(Ordering::Relaxed))
    }
}

impl Object for Context {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (value, read) = self.0.get(key.as_str()?)?;
        read.store(true, Ordering::Relaxed);
        Some(value.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn environment() -> Environment<'static> {
    let mut env = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    env.set_syntax(syntax.expect("the delimiters are the defaults"));
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_fuel(Some(FUEL));
    python::install(&mut env);
    nesting::install(&mut env);
    env.add_filter("tojson", json::tojson);
    env.add_function("raise_exception", |message: Value| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
    });
    env.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|error| python::invalid(format!("strftime_now: {error}")))
    });
    env
}

/// What in a source is not plain text: comments, raw blocks and tags.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?sx)
          (?<open> \{% [-+]? \s* (?:end)? ) generation (?<close> \s* [-+]? %\} )
        | \{\# .*? \#\}
        | \{% [-+]? \s* raw \s* [-+]? %\} (?<raw> .*? ) \{% [-+]? \s* endraw
        | \{ [{%] (?<code> (?: "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^"'] )*? ) [%}] \}"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// Rewrites the source where minijinja would read it differently from transformers.
///
/// Jinja2 turns every line ending into `\n`. `{% generation %}` only marks text for training
/// masks, so it becomes `{% with %}`, which has the same scope and trims the same whitespace.
fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |tag: &Captures| match tag.name("open") {
        Some(open) => format!("{}with{}", open.as_str(), &tag["close"]),
        None => nesting::check_assignment(&tag[0]),
    };
    TAG.replace_all(&source, rewrite).into_owned()
}

/// The plain text of a source, and its string constants.
pub(super) fn literals(source: &str) -> Vec<String> {
    // Neighbours are one constant.
    let strings = Regex::new(r#"(?s)(?:(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')\s*)+"#);
    let (strings, env) = (strings.expect("the pattern is valid"), Environment::new());
    let mut literals = Vec::from_iter(TAG.split(source).map(String::from));
    for tag in TAG.captures_iter(source) {
        literals.extend(tag.name("raw").map(|raw| raw.as_str().into()));
        let constants = strings.find_iter(tag.name("code").map_or("", |code| code.as_str()));
        literals.extend(constants.filter_map(|constant| {
            Some(env.compile_expression(constant.as_str()).ok()?.eval(()).ok()?.to_string())
        }));
    }
    literals
}
