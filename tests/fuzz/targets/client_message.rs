//! A client's message: a second parser reads the same call in it, and so does whoever gets it from us.

use breakgate_policy::{Json, ToolCall};
use http::HeaderMap;
use serde_json::Value;

use super::assert_is_one_json_line;
use crate::{
    mcp::message::{self, Envelope, Message, Method, Request},
    protocol::mirror::Mirrored,
    wire::{request, response},
};

pub fn check(input: &[u8]) -> bool {
    if let Some(json) = str::from_utf8(input).ok().and_then(|text| Json::parse(text).ok()) {
        let written = json.to_vec();
        assert_is_one_json_line(&written);
        assert_eq!(Json::parse(&json.to_string()).ok(), Some(json));
        assert_eq!(second_reading(&written), second_reading(input));
    }
    check_as(input, false) | check_as(input, true)
}

fn second_reading(json: &[u8]) -> Option<Value> {
    serde_json::from_slice(json).ok()
}

fn parse(body: &[u8], claims_modern: bool) -> Result<Message, message::Malformed> {
    let check_mirrored = |mirrored: &Mirrored| {
        let mut headers = HeaderMap::new();
        mirrored.write(&mut headers);
        assert_eq!(mirrored.check(&headers), Ok(()));
        Ok(())
    };
    message::parse(body, &Envelope { claims_modern, check_mirrored: &check_mirrored })
}

fn check_as(input: &[u8], claims_modern: bool) -> bool {
    match parse(input, claims_modern) {
        Err(malformed) => {
            assert_is_one_json_line(&response(&malformed.id, &Err(malformed.error)));
            return false;
        }
        Ok(Message::Request(Request { id, method: Method::CallTool(call), .. })) => {
            check_call(input, &id, &call)
        }
        Ok(Message::Answer { id, outcome }) => assert_is_one_json_line(&response(&id, &outcome)),
        Ok(_) => {
            let method = second_reading(input).map(|sent| sent["method"].clone());
            assert_ne!(method, Some("tools/call".into()), "a call was taken for something else");
        }
    }
    true
}

fn check_call(input: &[u8], id: &Json, call: &ToolCall) {
    if let Some(sent) = second_reading(input) {
        assert_eq!((&sent["method"], &sent["params"]["name"]), (&"tools/call".into(), &call.name().into()));
        match &sent["params"]["arguments"] {
            Value::Null => assert_eq!(*call.arguments(), Json::object([])),
            arguments => assert_eq!(second_reading(&call.arguments().to_vec()).as_ref(), Some(arguments)),
        }
    }
    let params = Json::object([("name", call.name().into()), ("arguments", call.arguments().clone())]);
    let again = parse(&request(id, "tools/call", |out| params.write(out)), false);
    assert!(matches!(
        again,
        Ok(Message::Request(Request { id: same_id, method: Method::CallTool(same), .. }))
            if same_id == *id && same == *call
    ));
}
