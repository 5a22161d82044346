//! Errors in vLLM's shape.

use axum::Json;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use rollick_engine::EngineError;
use serde_json::{Map, Value, json};

pub(crate) struct ApiError {
    status: StatusCode,
    param: Option<String>,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, param: Option<&str>, message: impl ToString) -> Self {
        Self { status, param: param.map(str::to_owned), message: message.to_string() }
    }

    pub fn bad_request(param: &str, problem: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, Some(param), format!("{param} {problem}"))
    }
}

/// Refuses the first of the unparsed fields that is set. Null asks for nothing.
pub(crate) fn refuse_unsupported(fields: &Map<String, Value>) -> Result<(), ApiError> {
    match fields.iter().find(|(_, value)| !value.is_null()) {
        Some((name, _)) => Err(ApiError::bad_request(name, "is not supported")),
        None => Ok(()),
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Request(error) => Self::bad_request(error.param, &error.problem),
            EngineError::TooLarge => Self::new(StatusCode::BAD_REQUEST, None, error),
            EngineError::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, None, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, None, error),
        }
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        let status = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, None, rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { status, param, message } = self;
        let kind = match status {
            StatusCode::NOT_FOUND => "NotFoundError",
            _ if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        let error =
            json!({"message": message, "type": kind, "param": param, "code": status.as_u16()});
        (status, Json(json!({"error": error}))).into_response()
    }
}
