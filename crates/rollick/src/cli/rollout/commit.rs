//! The `commit` of a line, which pins a model from the Hub.

use std::path::Path;

use crate::EngineConfig;

/// The revision of `model` that gives a line again, unless the flags choose one. A commit says
/// nothing about a folder or another repository.
pub fn revision(
    config: &EngineConfig,
    model: &str,
    line_model: &str,
    commit: Option<&str>,
) -> Option<String> {
    let of_line = commit.filter(|_| model == line_model && !Path::new(model).is_dir());
    config.revision.as_deref().or(of_line).map(Into::into)
}

/// The key of a line that was cut, or `None` if the cut came before the line shows it.
pub fn of_cut_line(line: &str) -> Option<Option<String>> {
    // Inside a JSON string these quotes would be escaped.
    let after_model = line.split_once(r#","model":""#)?.1.split_once(r#"",""#)?.1;
    if after_model.starts_with('f') {
        return Some(None);
    }
    Some(Some(after_model.strip_prefix(r#"commit":""#)?.split_once('"')?.0.into()))
}
