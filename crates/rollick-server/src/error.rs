//! Errors in vLLM's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use rollick_engine::EngineError;
use rollick_text::TextError;
use serde::Serialize;
use utoipa::ToSchema;

/// Messages may quote the request, and are cut to this many characters.
const MAX_MESSAGE_CHARS: usize = 2000;

#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct ApiError {
    error: ErrorInfo,
}

#[derive(Debug, Serialize, ToSchema)]
struct ErrorInfo {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// The field at fault.
    param: Option<String>,
    /// The HTTP status.
    code: u16,
}

impl ApiError {
    pub fn new(status: StatusCode, param: Option<&str>, message: impl ToString) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::FORBIDDEN => "PermissionDeniedError",
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            _ if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        let cut = |text: &str| text.chars().take(MAX_MESSAGE_CHARS).collect();
        let error = ErrorInfo {
            message: cut(&message.to_string()),
            kind,
            param: param.map(cut),
            code: status.as_u16(),
        };
        Self { error }
    }

    pub fn bad_request(param: &str, problem: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, Some(param), format!("{param} {problem}"))
    }

    pub fn unsupported(param: &str) -> Self {
        Self::bad_request(param, "is not supported, and ignoring it would change the result")
    }

    pub fn text(param: &str, error: TextError) -> Self {
        match error {
            TextError::Decode { .. } => EngineError::from(error).into(),
            _ => Self::new(StatusCode::BAD_REQUEST, Some(param), error),
        }
    }

    /// An engine's error, with its fields under the names that the route gives them.
    pub fn renamed(mut error: EngineError, names: &[(&str, &'static str)]) -> Self {
        if let EngineError::Request(error) = &mut error
            && let Some((_, name)) = names.iter().find(|(own, _)| *own == error.param)
        {
            error.param = name;
        }
        error.into()
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Request(error) => Self::bad_request(error.param, &error.problem),
            EngineError::TooLarge | EngineError::DeadEnd(_) => {
                Self::new(StatusCode::BAD_REQUEST, None, error)
            }
            EngineError::CalledOff => Self::new(StatusCode::CONFLICT, None, error),
            EngineError::Stopped
            | EngineError::Crowded
            | EngineError::Paused
            | EngineError::Asleep
            | EngineError::NoWeights(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, None, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, None, error),
        }
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, None, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.error.code).expect("it was one"), Json(self)).into_response()
    }
}
