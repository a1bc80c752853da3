//! Single values that the config or a flag gives as text.

use std::{net::SocketAddr, time::Duration};

use breakgate_policy::Problem;
use toml::Spanned;

use crate::{
    clock::{self, Seconds},
    identity::LONGEST_TOKEN,
};

pub fn read<T>(text: &Spanned<String>, parse: fn(&str) -> Result<T, String>) -> Result<T, Problem> {
    parse(text.get_ref()).map_err(|cause| Problem::new(text.span(), cause))
}

pub fn parse_token_lifetime(text: &str) -> Result<Seconds, String> {
    let span = clock::parse_span(text)?;
    (1..=LONGEST_TOKEN).contains(&span).then_some(span).ok_or_else(|| {
        "a token lasts from one second to 24 hours; for longer, enrol a key with: breakgate invite".into()
    })
}

pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().replacen("localhost:", "127.0.0.1:", 1);
    text.parse().map_err(|_| {
        "write the listen address as an IP address and a port, such as 192.168.56.10:8443".into()
    })
}

pub fn parse_metrics(text: &str) -> Result<SocketAddr, String> {
    let address = parse_listen(text).ok().filter(|address| address.ip().is_loopback());
    address.ok_or_else(|| {
        "metrics have no sign-in, so they are served on loopback only, such as 127.0.0.1:9464".into()
    })
}

pub fn parse_approval_wait(text: &str) -> Result<Duration, String> {
    let span = Some(clock::parse_span(text)?).filter(|span| *span <= crate::approvals::LIFETIME);
    span.map(|span| Duration::from_secs(span.unsigned_abs()))
        .ok_or_else(|| "a request for approval lapses after 2m, so that is the most".into())
}

pub fn parse_call_timeout(text: &str) -> Result<Duration, String> {
    let span = Some(clock::parse_span(text)?).filter(|span| *span > 0);
    span.map(|span| Duration::from_secs(span.unsigned_abs()))
        .ok_or_else(|| "a call needs at least 1s; for one that may run very long, write such as 30d".into())
}

pub fn parse_origin(text: &str) -> Result<String, String> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| url.has_host() && matches!(url.path(), "" | "/") && !text.contains('*'));
    let url = url.ok_or(
        "an origin is a scheme and a host, such as http://localhost:6274; `*` and `null` are not taken",
    )?;
    Ok(url[..url::Position::BeforePath].to_owned())
}
