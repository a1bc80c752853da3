//! Drives the real `breakgate` binary from outside. Every server here listens on loopback, on a port
//! of the system's choosing, and every process ends with its handle.

pub mod browser;
pub mod double;
pub mod gate;
pub mod http;
pub mod ida_server;
pub mod idalib;
pub mod keyed;
pub mod process;
pub mod stdio;
pub mod x64dbg;

use std::time::{Duration, Instant, SystemTime};

pub use double::Double;
pub use gate::{Gate, Home};
pub use http::{Answer, Mcp};
pub use keyed::KeyedAgent;
pub use reqwest::{Method, blocking::RequestBuilder};
pub use serde_json::{Value, json};
pub use stdio::Connect;

pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `probe` gives a value, and fails the test if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "expected {part:?} in: {text}");
}

#[track_caller]
pub fn assert_lacks(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(!text.contains(part), "did not expect {part:?} in: {text}");
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() as i64
}

/// The names in a list of tools, prompts or the like.
pub fn names(list: &Value) -> Vec<String> {
    let items = list.as_array().unwrap_or_else(|| panic!("not a list: {list}"));
    items.iter().map(|item| item["name"].as_str().unwrap().to_owned()).collect()
}

/// A path in the repository.
pub fn repo(path: &str) -> std::path::PathBuf {
    std::path::absolute(env!("CARGO_MANIFEST_DIR")).unwrap().ancestors().nth(2).unwrap().join(path)
}

pub fn files_under(folder: &std::path::Path) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// How much a long test is to do. `tests/stress` sets the full sizes.
pub fn size_from(variable: &str, short_form: usize) -> usize {
    std::env::var(variable).map_or(short_form, |size| size.parse().unwrap())
}

/// A string as TOML.
pub fn quoted(text: impl AsRef<std::ffi::OsStr>) -> String {
    Value::from(text.as_ref().to_str().unwrap()).to_string()
}
