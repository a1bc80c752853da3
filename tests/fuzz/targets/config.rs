//! A config file: one that loads keeps the safe limits, and one that doesn't is refused with its line.
//!
//! Parsing opens no file or socket and starts no program, so nothing that the input names is reached.

use crate::{
    config::{Config, ConfigFlags, Source, Transport},
    identity::LONGEST_TOKEN,
    text::parse_name,
};

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input).into_owned();
    let lines = text.split('\n').count();
    let config =
        match Config::parse(Source { path: "fuzz.toml".into(), text, joined: None }, &ConfigFlags::default())
        {
            Ok(config) => config,
            Err(error) => {
                let message = error.to_string();
                let line =
                    message.strip_prefix("fuzz.toml:").and_then(|rest| rest.split(':').next()?.parse().ok());
                assert!(line.is_some_and(|line| (1..=lines).contains(&line)), "{message}");
                return false;
            }
        };
    assert!((1..=LONGEST_TOKEN).contains(&config.access_token_lifetime));
    assert!(config.listening.metrics.is_none_or(|address| address.ip().is_loopback()));
    assert!(config.listening.public_urls.iter().all(|url| url.origin.starts_with("https://")));
    assert!(config.allowed_origins.iter().all(|origin| origin.contains("://")));
    for upstream in &config.upstreams {
        assert!(parse_name(&upstream.name).is_ok());
        if let Transport::Http(endpoint) | Transport::Socket(endpoint) = &upstream.endpoint.transport {
            assert!(!endpoint.addresses.is_empty());
            assert!(endpoint.addresses.iter().all(|address| address.ip().is_loopback()));
        }
    }
    true
}
