//! Takes a JSON body from a request, and reports the fields that nothing read.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::app::App;
use crate::error::ApiError;
use crate::wire::fields::Fields;

/// Room for a prompt of several million token ids.
const MAX_BODY_BYTES: usize = 32 << 20;
/// A body up to this size is read to its end before it is refused: a client that is cut off while it
/// sends would never see the answer.
pub(crate) const MAX_READ_BYTES: usize = 2 * MAX_BODY_BYTES;
/// How many ignored fields a reply names.
const MAX_NAMED: usize = 16;
const IGNORED_FIELDS: HeaderName = HeaderName::from_static("rollick-ignored-fields");

/// A JSON body, not yet parsed.
pub(crate) struct Body {
    pub headers: HeaderMap,
    pub bytes: Bytes,
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let headers = request.headers().clone();
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        // This also keeps a web page from posting to a server on loopback.
        if !header(CONTENT_TYPE).to_ascii_lowercase().starts_with("application/json") {
            return Err(ApiError::new(
                StatusCode::BAD_REQUEST,
                None,
                "Content-Type must be application/json",
            ));
        }
        let too_large = || {
            let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, None, message)
        };
        if header(CONTENT_LENGTH).parse().is_ok_and(|length: u64| length > MAX_READ_BYTES as u64) {
            return Err(too_large());
        }
        match Bytes::from_request(request, state).await {
            Ok(bytes) if bytes.len() <= MAX_BODY_BYTES => Ok(Self { headers, bytes }),
            Err(rejection) if rejection.status() != StatusCode::PAYLOAD_TOO_LARGE => {
                Err(ApiError::new(StatusCode::BAD_REQUEST, None, rejection.body_text()))
            }
            _ => Err(too_large()),
        }
    }
}

/// For a field that turns out to have no effect only after the body was parsed.
pub(crate) fn report_ignored(app: &App, headers: &mut HeaderMap, name: &'static str) {
    app.warn_ignored(name);
    headers.append(IGNORED_FIELDS, HeaderValue::from_static(name));
}

impl Body {
    /// Runs `read` where it holds up no connection, since it may tokenize. Also returns the reply's
    /// header that names any ignored fields.
    pub async fn parse<T: Send + 'static>(
        self,
        app: Arc<App>,
        read: impl FnOnce(&App, &mut Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(HeaderMap, T), ApiError> {
        let parse = move || {
            let object = serde_json::from_slice(&self.bytes).map_err(|error| {
                ApiError::new(
                    StatusCode::BAD_REQUEST,
                    None,
                    format!("the body is not a JSON object: {error}"),
                )
            })?;
            let mut fields = Fields::new(object)?;
            let value = read(&app, &mut fields)?;
            let plain =
                |c: char| if c.is_ascii_alphanumeric() || "_.-".contains(c) { c } else { '?' };
            let ignored = fields.finish()?.into_iter().take(MAX_NAMED);
            let ignored: Vec<String> =
                ignored.map(|name| name.chars().take(80).map(plain).collect()).collect();
            ignored.iter().for_each(|name| app.warn_ignored(name));
            let names =
                HeaderValue::try_from(ignored.join(", ")).ok().filter(|names| !names.is_empty());
            Ok((names.map(|names| (IGNORED_FIELDS, names)).into_iter().collect(), value))
        };
        tokio::task::spawn_blocking(parse).await?
    }
}
