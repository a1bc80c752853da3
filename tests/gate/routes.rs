//! What a stranger gets from each route. The stranger is on loopback, as a tunnel and the debugged program are.

use std::{collections::BTreeSet, fs};

use breakgate_test_support::*;

const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "NOVEL"];

/// A route as the source spells it, a path that it serves, and the status for each method that it takes.
type Route = (&'static str, &'static str, &'static [(&'static str, u16)]);

const GUARDED: &[(&str, u16)] = &[("*", 401)];
const PUBLIC: &[(&str, u16)] = &[("GET", 200)];
const ROUTES: [Route; 14] = [
    ("/mcp", "/mcp", GUARDED),
    ("/mcp/", "/mcp/debugger", GUARDED),
    ("/sse", "/sse", &[("GET", 401)]),
    ("/messages", "/messages", &[("POST", 401)]),
    ("/authorize", "/authorize", &[("GET", 400), ("POST", 403)]),
    ("/callback", "/callback", &[("GET", 403)]),
    ("/token", "/token", &[("POST", 400)]),
    ("/register", "/register", &[("POST", 400)]),
    ("/revoke", "/revoke", &[("POST", 400)]),
    ("/.well-known/oauth-protected-resource", "/.well-known/oauth-protected-resource", PUBLIC),
    ("/.well-known/oauth-protected-resource/{*path}", "/.well-known/oauth-protected-resource/mcp", PUBLIC),
    ("/.well-known/oauth-authorization-server", "/.well-known/oauth-authorization-server", PUBLIC),
    ("/.well-known/jwks.json", "/.well-known/jwks.json", PUBLIC),
    ("/join", "/join", PUBLIC),
];

/// Spellings that a loose match would take for a route, or for an exemption.
const NEAR_MISSES: [Route; 9] = [
    ("", "/mcp/", GUARDED),
    ("", "/mcp/.well-known/jwks.json", GUARDED),
    ("", "/mcp/..%2f.well-known/jwks.json", GUARDED),
    ("", "/", &[("*", 404)]),
    ("", "//mcp", &[("*", 404)]),
    ("", "/MCP", &[("*", 404)]),
    ("", "/%6dcp", &[("*", 404)]),
    ("", "/sse/", &[("*", 404)]),
    ("", "/.well-known/..%2fmcp", &[("*", 404)]),
];

/// One for each route, and one that has none.
pub fn paths() -> impl Iterator<Item = &'static str> {
    ROUTES.into_iter().map(|(_, path, _)| path).chain(["/nothing"])
}

/// Each string that starts with a slash, in the two files that route.
fn routes_in_source() -> BTreeSet<String> {
    let routing = ["routes.rs", "front.rs"].map(|name| repo("proxy").join("src").join("listener").join(name));
    for file in files_under(&repo("proxy").join("src")) {
        let source = fs::read_to_string(&file).unwrap();
        assert!(routing.contains(&file) || !source.contains("Router::"), "{file:?} has routes of its own");
    }
    let source = routing.map(|file| fs::read_to_string(file).unwrap()).concat();
    for unread in [".nest", ".merge(", "_service("] {
        assert!(!source.contains(unread), "this test can't see the routes behind {unread}");
    }
    for rest in source.split(".route(").skip(1) {
        assert!(rest.trim_start().starts_with("\"/"), "this test can't read the route {rest:.60}");
    }
    source.split("\"/").skip(1).map(|rest| format!("/{}", rest.split('"').next().unwrap())).collect()
}

#[test]
fn every_route_and_method_is_walked_with_no_token() {
    let listed: BTreeSet<_> = ROUTES.iter().map(|(spelling, ..)| spelling.to_string()).collect();
    assert_eq!(routes_in_source(), listed, "say in ROUTES what a stranger gets from a new route");

    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let (seen, state) = (debugger.requests().len(), || fs::read(gate.path().join("gate/state.db")).unwrap());
    let (before, mut wrong) = (state(), Vec::new());
    for (_, path, taken) in ROUTES.into_iter().chain(NEAR_MISSES) {
        for method in METHODS {
            let counts_as = if method == "HEAD" { "GET" } else { method };
            let entry = taken.iter().find(|(name, _)| ["*", counts_as].contains(name));
            let expected = entry.map_or(405, |(_, status)| *status);
            for query in ["", "?/.well-known/jwks.json", "?next=/join"] {
                let request =
                    gate.client.request(method.parse().unwrap(), format!("{}{path}{query}", gate.url));
                let answer = Answer::of(request.json(&http::call("Echo", json!({}))));
                if answer.status != expected || !answer.header("location").is_empty() {
                    wrong.push(format!("{method} {path}{query}: {}, not {expected}", answer.status));
                }
                assert_lacks(answer.body, "x64dbg");
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(debugger.requests().len(), seen);
    assert!(state() == before, "a stranger changed the state");
}

#[test]
fn an_admins_token_administers_nothing() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let admin = gate.bearer("a", "admin");
    admin.call("AttachProcess", json!({})).is_tool_error("needs the operator's approval");
    let id = gate.waiting_call();
    for path in ["/admin", "/approvals", &format!("/approve/{id}"), "/invite", "/control", "/metrics"] {
        for method in [Method::GET, Method::POST] {
            assert_eq!(Answer::of(admin.at(path).bare(method)).status, 404, "{path}");
        }
    }
    admin.ask("approve", json!({"id": id})).is_rpc_error(-32601, "approve");
    let token = admin.authorization.strip_prefix("Bearer ").unwrap();
    keyed::register(&gate, token, &keyed::Key::default().registration()).is_oauth_error(
        401,
        "invalid_token",
        "invite",
    );
    assert_eq!((gate.waiting_call(), names(&gate.json(&["token", "list"]))), (id, vec!["a".to_owned()]));
    debugger.ran_nothing();
}
