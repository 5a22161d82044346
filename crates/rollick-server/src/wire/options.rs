//! The options of a control route, which clients put in the query, in a JSON body, or in both.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Query, Request};
use axum::http::header::{ORIGIN, USER_AGENT};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::app::App;
use crate::error::ApiError;
use crate::wire::body::Body;

const MAX_BYTES: usize = 64 << 10;

pub(crate) struct Options(Body);

#[derive(Deserialize)]
pub(crate) struct NoOptions {}

/// With the headers that name ignored options.
pub(crate) type Reply = Result<(HeaderMap, Json<Value>), ApiError>;

fn refusal(cause: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, None, cause)
}

fn refuse_pages(request: &Request) -> Result<(), ApiError> {
    let headers = request.headers();
    // A page's GET, as for an image, has no `Origin`. It cannot hide which browser it is in.
    let agent = headers.get(USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
    let browser = agent.starts_with(b"Mozilla/") || headers.contains_key("sec-fetch-site");
    if headers.contains_key(ORIGIN) || (browser && request.method() != Method::POST) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, None, "web pages may not use this route"));
    }
    Ok(())
}

/// Keeps web pages out of a route, whatever body it takes.
pub(crate) async fn no_pages(request: Request, next: Next) -> Result<Response, ApiError> {
    refuse_pages(&request)?;
    Ok(next.run(request).await)
}

impl<S: Send + Sync> FromRequest<S> for Options {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        // These routes need no Content-Type, so any web page could post to a server on loopback.
        refuse_pages(&request)?;
        let Query(query): Query<Vec<(String, String)>> =
            Query::try_from_uri(request.uri()).map_err(refusal)?;
        let body = axum::body::to_bytes(request.into_body(), MAX_BYTES).await.map_err(refusal)?;
        let mut options: Map<_, _> =
            serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
                .map_err(|error| refusal(format!("the body is not a JSON object: {error}")))?;
        for (name, text) in query {
            // Python's clients write `True`.
            let value = serde_json::from_str(&text.to_lowercase()).unwrap_or(Value::String(text));
            match options.get_mut(&name) {
                Some(Value::Array(list)) => list.push(value),
                Some(_) => return Err(ApiError::bad_request(&name, "is given twice")),
                None if name == "tags" => _ = options.insert(name, vec![value].into()),
                None => _ = options.insert(name, value),
            }
        }
        Ok(Self(Body {
            headers: HeaderMap::new(),
            bytes: Bytes::from(Value::from(options).to_string()),
        }))
    }
}

impl Options {
    /// See [`Body::parse`].
    pub async fn parse<T: DeserializeOwned + Send + 'static>(
        self,
        app: &Arc<App>,
    ) -> Result<(HeaderMap, T), ApiError> {
        self.0.parse(app.clone(), |_, fields| fields.take()).await
    }
}
