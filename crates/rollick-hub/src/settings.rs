//! The environment variables of `huggingface_hub`, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::Error;

pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// The variable that forbids the network, if one does.
    pub offline: Option<&'static str>,
    /// How long the Hub may be silent when asked about a model.
    pub api_timeout: Duration,
    /// The same, in the download of a file.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self, Error> {
        let home = var("HF_HOME").unwrap_or_else(|| {
            format!("{}/huggingface", var("XDG_CACHE_HOME").as_deref().unwrap_or("~/.cache"))
        });
        let cache = var("HF_HUB_CACHE").or_else(|| var("HUGGINGFACE_HUB_CACHE"));
        let endpoint = var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: expand(&cache.unwrap_or(format!("{home}/hub"))),
            token: if is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { token(&home) },
            offline: (["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter())
                .find(|name| var(name).is_some())
                .filter(|name| is_true(name)),
            api_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(name: &str) -> bool {
    var(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Fills in `~` and `$NAME`.
fn expand(path: &str) -> PathBuf {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, |name| env::var(name).ok()).as_ref().into()
}

fn token(home: &str) -> Option<String> {
    let clean = |text: String| Some(text.trim().to_owned()).filter(|token| !token.is_empty());
    let saved =
        || fs::read_to_string(expand(&var("HF_TOKEN_PATH").unwrap_or(format!("{home}/token"))));
    let given = var("HF_TOKEN").or_else(|| var("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(clean).or_else(|| clean(saved().ok()?))
}

fn timeout(name: &str) -> Result<Duration, Error> {
    let text = var(name).unwrap_or("0".into());
    match text.trim().parse::<u32>() {
        Ok(0) => Ok(Duration::from_secs(10)),
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => Err(Error::Setting(format!("{name} must be whole seconds, not {text:?}"))),
    }
}
