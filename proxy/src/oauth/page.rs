//! The pages of `/authorize`. They have no script, and load nothing.

use std::sync::LazyLock;

use askama::Template;
use axum::response::{Html, IntoResponse, Response};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{StatusCode, header};

use crate::secret::sha256;

const STYLE: &str = include_str!("../../templates/page.css");

/// No `form-action`: Chromium applies it to every redirect after the form, the client's own included.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = STANDARD.encode(sha256(STYLE));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
});

#[derive(Template)]
#[template(path = "sign_in.html")]
pub struct SignIn<'a> {
    pub gate: &'a str,
    pub client_name: String,
    /// The host that vouches for the name, if the client is known by a document.
    pub client_host: Option<String>,
    /// The redirect URI, split around its host.
    pub destination: [&'a str; 3],
    pub is_local: bool,
    /// The names of the company sign-ins.
    pub providers: Vec<&'a str>,
    pub request: &'a str,
    pub token: &'a str,
    pub complaint: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "stopped.html")]
pub struct Stopped {
    pub advice: String,
    /// A link that takes the error back to the client.
    pub back: Option<String>,
}

pub fn render(status: StatusCode, page: &impl Template) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        // Not `no-referrer`, under which browsers send the form with a null Origin.
        (header::REFERRER_POLICY, "same-origin"),
    ];
    (status, headers, Html(page.render().unwrap_or_default())).into_response()
}
