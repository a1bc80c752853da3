//! Why a caller was not accepted, and how OAuth says so.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::json;

use super::ALGORITHMS;
use crate::{
    listener::{PublicUrl, json_response},
    oauth::SCOPE,
};

/// The messages go into headers, so they are plain ASCII without quotes, and hold nothing that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("no access token was sent")]
    NoToken,
    #[error("{0}")]
    BadRequest(&'static str),

    #[error("the token was not signed by a current key of this gate")]
    TokenNotOurs,
    #[error("the token is for another URL")]
    TokenForOtherResource,
    #[error("the token has expired")]
    TokenExpired,
    #[error("the token is from the future of the gate's clock")]
    TokenFromFuture,
    #[error("the token was replaced by token rotate")]
    TokenRotated,
    #[error("the token is bound to a key, and needs the DPoP scheme and a proof")]
    BoundTokenAsBearer,
    #[error("the token is not bound to a key, and needs the Bearer scheme")]
    BearerTokenAsDpop,
    #[error("the proof was made with another key than the token is bound to")]
    ProofByOtherKey,
    #[error("the token is bound to a client certificate, and this connection has another or none")]
    OtherCertificate,
    #[error(
        "the gate's operator has revoked this caller; they can lift that with: breakgate token unblock NAME"
    )]
    Blocked,
    #[error("{0}")]
    BadScope(&'static str),
    #[error("the issuer's keys can't be had; the gate's log says why")]
    IssuerDown,
    #[error("this gate has no such enrolment; ask its operator for a new invite")]
    UnknownAgent,
    #[error("the enrolment was revoked; ask the gate's operator for a new invite")]
    Revoked,
    #[error("the enrolment has ended; the gate's operator can run: breakgate token extend NAME")]
    EnrolmentEnded,

    #[error("{0}")]
    BadProof(&'static str),
    #[error("the proof needs the nonce in the DPoP-Nonce header")]
    NonceNeeded,

    #[error("{0}")]
    BadClient(&'static str),
    #[error("the invite is unknown, used or expired; ask the gate's operator for a new one")]
    BadInvite,
    #[error("{0}")]
    BadMetadata(&'static str),
    #[error("the client's secret is missing or wrong")]
    BadSecret,
    #[error("{0}")]
    BadGrant(&'static str),
    #[error(
        "a redirect URI must be https, http on loopback, or an app's own scheme, with no fragment or user"
    )]
    BadRedirect,
    #[error("this grant type is not supported")]
    UnsupportedGrant,
    #[error("the resource is not this gate's MCP URL, or is beyond what the grant reaches")]
    BadTarget,
    #[error("no upstream or profile of that name is open to this agent")]
    NoSuchUpstream,
    #[error("the gate could not reach its state; its log says why")]
    StateFailure,
}

impl Refusal {
    /// `bad_identity` is the endpoint's word for an agent that is not, or no longer, enrolled.
    fn code(self, bad_identity: &'static str) -> &'static str {
        use Refusal::*;
        match self {
            NoToken | BadRequest(_) => "invalid_request",
            TokenNotOurs
            | TokenForOtherResource
            | TokenExpired
            | TokenFromFuture
            | TokenRotated
            | BoundTokenAsBearer
            | BearerTokenAsDpop
            | ProofByOtherKey
            | OtherCertificate
            | BadInvite => "invalid_token",
            UnknownAgent | Revoked | EnrolmentEnded => bad_identity,
            BadProof(_) => "invalid_dpop_proof",
            NonceNeeded => "use_dpop_nonce",
            BadClient(_) | BadSecret => "invalid_client",
            BadGrant(_) | Blocked => "invalid_grant",
            BadScope(_) => "invalid_scope",
            IssuerDown => "temporarily_unavailable",
            BadRedirect => "invalid_redirect_uri",
            BadMetadata(_) => "invalid_client_metadata",
            UnsupportedGrant => "unsupported_grant_type",
            BadTarget | NoSuchUpstream => "invalid_target",
            StateFailure => "server_error",
        }
    }

    fn respond(self, status: StatusCode, code: &str, challenge: Option<String>) -> Response {
        let mut response =
            (status, json_response(&json!({"error": code, "error_description": self.to_string()})))
                .into_response();
        if let Some(challenge) = challenge.and_then(|text| HeaderValue::try_from(text).ok()) {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }

    /// The answer of `/token` and `/register`.
    pub fn at_server(self) -> Response {
        let code = self.code("invalid_client");
        match self {
            Refusal::BadInvite => {
                self.respond(StatusCode::UNAUTHORIZED, code, Some(format!(r#"Bearer error="{code}""#)))
            }
            Refusal::BadSecret => {
                self.respond(StatusCode::UNAUTHORIZED, code, Some(r#"Basic realm="breakgate""#.into()))
            }
            Refusal::IssuerDown => self.respond(StatusCode::SERVICE_UNAVAILABLE, code, None),
            Refusal::StateFailure => self.respond(StatusCode::INTERNAL_SERVER_ERROR, code, None),
            _ => self.respond(StatusCode::BAD_REQUEST, code, None),
        }
    }

    /// The answer of the MCP endpoint. `Bearer` comes first unless the caller used DPoP, because some
    /// clients read the header only if it starts so.
    pub fn at_resource(self, url: &PublicUrl, path: &str, used_dpop: bool) -> Response {
        let code = self.code("invalid_token");
        let resource = url.resource_at(path).unwrap_or_else(|| url.resource.clone());
        let metadata = format!(
            r#"resource_metadata="{}/.well-known/oauth-protected-resource{}""#,
            url.origin,
            &resource[url.origin.len()..]
        );
        let algorithms = format!(r#"algs="{}""#, ALGORITHMS.join(" "));
        let error = format!(r#"error="{code}", error_description="{self}""#);
        let (status, challenge) = match self {
            Refusal::NoToken => (
                StatusCode::UNAUTHORIZED,
                format!(r#"Bearer {metadata}, scope="{SCOPE}", DPoP {algorithms}"#),
            ),
            Refusal::BadRequest(_) => {
                (StatusCode::BAD_REQUEST, format!("Bearer {error}, {metadata}, DPoP {error}, {algorithms}"))
            }
            _ if used_dpop => (StatusCode::UNAUTHORIZED, format!("DPoP {error}, {algorithms}, {metadata}")),
            _ => (StatusCode::UNAUTHORIZED, format!("Bearer {error}, {metadata}, DPoP {algorithms}")),
        };
        self.respond(status, code, Some(challenge))
    }
}
