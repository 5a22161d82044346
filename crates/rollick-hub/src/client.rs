//! The Hub's HTTP API.

use std::io::Read;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Error;
use crate::listing::{Entry, Listing, is_commit};
use crate::settings::Settings;

/// How often in a row a request may fail.
pub const ATTEMPTS: u32 = 5;

const MAX_JSON_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 1000;

/// What is escaped in one part of a URL's path.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    pub model: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, model: &'a str) -> Self {
        // Deprecated for having no post-quantum key exchange. The other provider is a large C library.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // The Hub redirects small files to itself, and large ones to a host that gets no token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("rollick/", env!("CARGO_PKG_VERSION")));
        Self { agent: config.build().into(), settings, model }
    }

    pub fn commit_of(&self, revision: &str, attempts: u32) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let url = self.api(&format!("revision/{}", utf8_percent_encode(revision, SEGMENT)));
        match self.json::<Info>(&url, revision, attempts)? {
            (Info { sha }, _) if is_commit(&sha) => Ok(sha),
            _ => Err(Error::outage("the Hub's reply names no commit")),
        }
    }

    pub fn listing(&self, commit: &str, attempts: u32) -> Result<Listing, Error> {
        let mut url = self.api(&format!("tree/{commit}?recursive=true&expand=false"));
        let mut listing = Listing::new();
        for _ in 0..MAX_PAGES {
            let (items, next) = self.json::<Vec<Item>>(&url, commit, attempts)?;
            listing.extend(items.into_iter().filter_map(Item::into_file));
            match next {
                Some(next) => url = next,
                None if listing.values().all(Entry::has_checksums) => return Ok(listing),
                None => return Err(Error::Refused("it hides the files' checksums".into())),
            }
        }
        Err(Error::outage(format!("its listing has over {MAX_PAGES} pages")))
    }

    /// A file from byte `start` on, or whole if the server chooses. Returns where it does start.
    pub fn file(&self, commit: &str, name: &str, start: u64) -> Result<(u64, impl Read), Error> {
        let parts = name.split('/').map(|part| utf8_percent_encode(part, SEGMENT).to_string());
        let (endpoint, path) = (&self.settings.endpoint, parts.collect::<Vec<_>>().join("/"));
        let url = format!("{endpoint}/{}/resolve/{commit}/{path}", self.model);
        let reply = self.get(&url, commit, start, self.settings.download_timeout)?;
        let start = if reply.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((start, reply.into_body().into_reader()))
    }

    fn api(&self, route: &str) -> String {
        format!("{}/api/models/{}/{route}", self.settings.endpoint, self.model)
    }

    /// With the URL of the next page, if there is one.
    fn json<T: DeserializeOwned>(
        &self,
        url: &str,
        revision: &str,
        attempts: u32,
    ) -> Result<(T, Option<String>), Error> {
        retry(attempts, || {
            let mut reply = self.get(url, revision, 0, self.settings.api_timeout)?;
            let body = reply.body_mut().with_config().limit(MAX_JSON_BYTES).read_to_vec();
            let value = serde_json::from_slice(&body.map_err(Error::outage)?)
                .map_err(|error| Error::outage(format!("the reply is not the Hub's ({error})")))?;
            Ok((value, header(&reply, "link").and_then(next_page)))
        })
    }

    fn get(
        &self,
        url: &str,
        revision: &str,
        start: u64,
        timeout: Duration,
    ) -> Result<Response<Body>, Error> {
        let Settings { endpoint, token, .. } = self.settings;
        let timeout = Some(timeout);
        let config = self.agent.get(url).config().timeout_resolve(timeout).timeout_connect(timeout);
        let mut request = config.timeout_per_read(timeout).timeout_per_write(timeout).build();
        // A mirror's next page may be on another host.
        if let Some(token) = token.as_ref().filter(|_| url.starts_with(&format!("{endpoint}/"))) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let reply = request.call().map_err(|error| match error {
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
                Error::Setting(format!("HF_ENDPOINT or the token is malformed ({error})"))
            }
            error => Error::outage(error),
        })?;
        let status = reply.status();
        let said = match header(&reply, "x-error-message") {
            Some(message) => format!("{status}: {message:.300}"),
            None => status.to_string(),
        };
        match (status.as_u16(), header(&reply, "x-error-code")) {
            (200 | 206, _) => Ok(reply),
            (_, Some("RevisionNotFound")) => Err(Error::NoRevision(revision.into())),
            (401 | 403 | 404, _) => Err(Error::Refused(said)),
            _ => Err(Error::Outage(said)),
        }
    }
}

/// Repeats `attempt` through outages, with pauses that double.
pub fn retry<T>(attempts: u32, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for failures in 0..attempts - 1 {
        match attempt() {
            Err(Error::Outage(_)) => thread::sleep(Duration::from_millis(250 << failures)),
            outcome => return outcome,
        }
    }
    attempt()
}

fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn next_page(links: &str) -> Option<String> {
    let link = links.split('<').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('>')?.0.into())
}

/// A row of the Hub's listing.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Item {
    File {
        path: String,
        size: u64,
        oid: String,
        lfs: Option<Lfs>,
        xet_hash: Option<String>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Item {
    fn into_file(self) -> Option<(String, Entry)> {
        let Self::File { path, size, oid, lfs, xet_hash } = self else { return None };
        let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
        Some((path, Entry { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash }))
    }
}
