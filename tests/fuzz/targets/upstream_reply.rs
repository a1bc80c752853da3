//! A server's message: whatever bytes it holds, what we pass on is valid JSON that says the same.

use breakgate_policy::Json;
use bytes::Bytes;
use serde_json::Value;

use super::assert_is_one_json_line;
use crate::{
    protocol::{Asks, Shallow, mirror::Marked},
    wire::{PeerMessage, notification, repair::repair, request, response},
};

pub fn check(input: &[u8]) -> bool {
    check_repair(input);
    let Ok(message) = PeerMessage::parse(&Bytes::copy_from_slice(input)) else { return false };
    let written = write(&message);
    assert_is_one_json_line(&written);
    assert_eq!(repair(&written).as_bytes(), written, "something was left to mend");
    let again = PeerMessage::parse(&written).expect("we read what we write");
    match (&message, &again) {
        // An error's data may hold a float, whose last digit need not survive.
        (
            PeerMessage::Response { outcome: Err(error), .. },
            PeerMessage::Response { outcome: Err(same), .. },
        ) => {
            assert_eq!((error.code, &error.message), (same.code, &same.message));
        }
        _ => assert_eq!(write(&again), written),
    }
    if let PeerMessage::Response { outcome: Ok(result), .. } = &message {
        check_result(result);
    }
    true
}

pub fn write(message: &PeerMessage) -> Bytes {
    match message {
        PeerMessage::Response { id, outcome } => response(id, outcome),
        PeerMessage::Request { id, method, params } => request(id, method, |out| params.write(out)),
        PeerMessage::Notification { method, params } => notification(method, params),
    }
}

fn check_repair(input: &[u8]) {
    if serde_json::from_slice::<Value>(input).is_ok() {
        assert_eq!(repair(input).as_bytes(), input, "valid JSON was changed");
    }
    // As a debugger quotes a target's bytes. The space keeps a last backslash from taking the quote.
    let quoted: Vec<_> = input.iter().copied().filter(|byte| *byte != b'"').collect();
    let mended = repair(&[b"\"", &quoted[..], b" \""].concat());
    serde_json::from_str::<String>(&mended).expect("any bytes between quotes are mended");
}

fn check_result(result: &[u8]) {
    let tree = |bytes: &[u8]| Json::parse(str::from_utf8(bytes).ok()?).ok();
    let Some(mut shallow) = Shallow::parse(result) else { return };
    assert_eq!(tree(&shallow.to_bytes()), tree(result));
    let Some(mut whole) = tree(result) else { return };

    let asks_something = whole.get("inputRequests").is_some_and(|asked| *asked != Json::object([]));
    assert_eq!(Asks::NONE.admit_all_in(&shallow), !asks_something);
    for tool in whole.get("tools").map_or(&[][..], Json::items) {
        let is_refused = Marked::in_tool(tool).is_none();
        assert!(!is_refused || tool.to_string().contains("x-mcp-header"));
    }

    shallow.remove("_meta");
    shallow.set("resultType", &"complete".into());
    whole.take("_meta");
    whole.set("resultType", "complete".into());
    assert_eq!(tree(&shallow.to_bytes()), Some(whole), "an edit without a tree differs from one with");
}
