//! Fuzz targets: for each thing that breakgate parses, what has to hold for any bytes.
//!
//! They are a module of the `breakgate` package, since what they test is private to it. `tests/fuzz/run`
//! drives them with libFuzzer, and `cargo test` with seeded edits of the inputs in `tests/fuzz/seeds`.

mod arguments;
mod client_message;
mod config;
mod event_stream;
mod link;
mod proof;
#[cfg(test)]
mod seeded;
mod upstream_reply;

/// Panics if a property fails. Returns whether the input was accepted, so that a test can tell that its
/// inputs get past the parser.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 7] = [
    ("arguments", arguments::check),
    ("client_message", client_message::check),
    ("config", config::check),
    ("event_stream", event_stream::check),
    ("link", link::check),
    ("proof", proof::check),
    ("upstream_reply", upstream_reply::check),
];

/// A number that follows from the input, for a choice that should not take up any of its bytes.
fn choice(input: &[u8]) -> usize {
    input.iter().fold(0, |sum: usize, byte| sum.wrapping_mul(31).wrapping_add(usize::from(*byte)))
}

/// One line of JSON, as stdio and event streams need it.
fn assert_is_one_json_line(bytes: &[u8]) {
    let text = std::str::from_utf8(bytes).expect("what we write is UTF-8");
    assert!(!text.contains(['\n', '\r']), "{text:?}");
    serde_json::from_str::<serde::de::IgnoredAny>(text).expect("what we write is JSON");
}
