//! Delegation: a token for a narrower one, or for a sub-agent's link.

use breakgate_test_support::{
    keyed::{Jwt, Key, grant, send_bound},
    *,
};

pub const EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
pub const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";

fn exchange(gate: &Gate, key: Option<&Key>, token: &str, more: &[(&str, &str)]) -> Answer {
    let usual = [("grant_type", EXCHANGE), ("subject_token", token), ("subject_token_type", ACCESS_TOKEN)];
    grant(gate, key, &[&usual, more].concat())
}

fn issue(gate: &Gate, name: &str, role: &str) -> String {
    gate.text(&["token", "issue", name, "--role", role], "access_token")
}

fn sub_agent(parent: &Home, arguments: &[&str]) -> Home {
    let machine = Home::default();
    machine.run(&["join", &parent.text(&[&["delegate"], arguments].concat(), "link")]).ok();
    machine
}

#[test]
fn rights_only_shrink_and_the_parents_rules_stay() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(
        &debugger,
        "[roles.careful]\nextends = 'debugger'\ndeny = ['GetPEB']\nask = ['StepOver']",
    );
    let parent = issue(&gate, "alice", "careful");
    let answer = exchange(&gate, None, &parent, &[("scope", "read tool:SetBreakpoint tool:StepOver")]);
    assert_eq!(answer.json()["issued_token_type"], ACCESS_TOKEN);
    let (token, child) = (answer.access_token(), gate.with_token(&answer.access_token()));
    gate.with_token(&parent).call("Echo", json!({})).text();
    child.call("SetBreakpoint", json!({"target": "main"})).text();
    child.call("SetBreakpoint", json!({"target": "main; run"})).is_tool_error("scope");
    child.call("StepOver", json!({})).is_tool_error("approval");
    for hidden in ["StepInto", "GetPEB"] {
        child.call(hidden, json!({})).is_unknown_tool();
        assert!(!child.tools().contains(&hidden.into()));
    }
    // It is the same agent, so it has the same session with the debugger.
    let calls = debugger.requests_of("tools/call");
    assert_eq!(calls[0].header("mcp-session-id"), calls[1].header("mcp-session-id"));

    let wider = [
        (&parent, "mutate"),
        (&parent, "tool:GetPEB"),
        (&parent, "tool:NoSuchTool"),
        (&parent, "everything"),
        (&token, "control"),
        (&token, "tool:StepInto"),
    ];
    for (token, scope) in wider {
        exchange(&gate, None, token, &[("scope", scope)]).is_oauth_error(400, "invalid_scope", "");
    }
    for scope in ["", "mcp"] {
        gate.with_token(&exchange(&gate, None, &token, &[("scope", scope)]).access_token())
            .call("StepInto", json!({}))
            .is_unknown_tool();
    }
}

#[test]
fn upstreams_and_lifetime_only_shrink_and_depth_is_capped() {
    let (x64, ida) = (Double::like("x64dbg"), Double::like("ida-pro-mcp"));
    let gate = Gate::start(Home::with_config(&(x64.table("x64") + &ida.table("ida"))), &[]);
    let (at_ida, at_x64) = (format!("{}/mcp/ida", gate.url), format!("{}/mcp/x64", gate.url));
    let parent = gate.text(&["token", "issue", "alice", "--ttl", "2m"], "access_token");
    let first =
        exchange(&gate, None, &parent, &[("audience", "ida"), ("actor_name", "a"), ("lifetime", "9000")])
            .access_token();
    assert_eq!(Jwt::decode(&first).claims["exp"], Jwt::decode(&parent).claims["exp"]);
    gate.with_token(&first).call("Echo", json!({})).is_unknown_tool();
    let by_path = exchange(&gate, None, &parent, &[("resource", &at_ida)]).access_token();
    for wider in [("audience", "x64"), ("resource", &at_x64), ("resource", "https://other.test/mcp")] {
        for token in [&first, &by_path] {
            exchange(&gate, None, token, &[wider]).is_oauth_error(400, "invalid_target", "");
        }
    }
    let unnamed =
        exchange(&gate, None, &by_path, &[("resource", &format!("{}/mcp", gate.url))]).access_token();
    assert_eq!(Jwt::decode(&unnamed).claims["aud"], at_ida);

    let second = exchange(&gate, None, &first, &[("actor_name", "b"), ("lifetime", "60")]);
    assert!(second.json()["expires_in"].as_i64().unwrap() <= 60);
    let third = exchange(&gate, None, &second.access_token(), &[("actor_name", "c")]).access_token();
    let claims = Jwt::decode(&third).claims;
    assert_eq!(
        (&claims["sub"], &claims["act"]),
        (&json!("alice"), &json!({"sub": "c", "act": {"sub": "b", "act": {"sub": "a"}}}))
    );
    exchange(&gate, None, &third, &[]).is_oauth_error(400, "invalid_request", "deep");
    gate.with_token(&third).call("server_health", json!({})).text();
    let record = gate.audited(json!({"agent": "alice/a/b/c", "tool": "server_health"}));
    assert_eq!(record["parent"], Jwt::decode(&second.access_token()).claims["client_id"]);
    assert_has(gate.run(&["audit", "show", "--agent", "alice"]).ok(), "alice/a/b/c");

    gate.run(&["token", "revoke", "alice/a/b"]).ok();
    assert_eq!(
        [&first, &third].map(|token| gate.with_token(token).ask("ping", json!({})).status),
        [200, 401]
    );
    exchange(&gate, None, &first, &[("actor_name", "b"), ("scope", "read")]).is_oauth_error(
        400,
        "invalid_grant",
        "unblock",
    );
}

#[test]
fn a_bound_token_is_exchanged_only_with_proof_of_its_key() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let (alice, bob, sub) = (
        KeyedAgent::enrol(&gate, "alice", "debugger"),
        KeyedAgent::enrol(&gate, "bob", "viewer"),
        Key::default(),
    );
    for thief in [None, Some(&sub)] {
        exchange(&gate, thief, &alice.token, &[("actor_jkt", &sub.thumbprint())]).is_oauth_error(
            400,
            "invalid_dpop_proof",
            "",
        );
    }
    let step = http::call("StepInto", json!({}));
    let for_key =
        exchange(&gate, Some(&alice.key), &alice.token, &[("actor_jkt", &sub.thumbprint())]).access_token();
    let for_bob = [("actor_token", &*bob.token), ("actor_token_type", ACCESS_TOKEN)];
    let for_bob = exchange(&gate, Some(&alice.key), &alice.token, &for_bob).access_token();
    for (token, key) in [(&for_key, &sub), (&for_bob, &bob.key)] {
        send_bound(&gate, key, token, &step).text();
        assert_eq!(
            (send_bound(&gate, &alice.key, token, &step).status, gate.with_token(token).send(&step).status),
            (401, 401)
        );
    }
    gate.audited(json!({"agent": "alice/agent=bob", "tool": "StepInto"}));
    gate.run(&["token", "revoke", "bob"]).ok();
    assert_eq!(
        [(&for_key, &sub), (&for_bob, &bob.key)]
            .map(|(token, key)| send_bound(&gate, key, token, &step).status),
        [200, 401]
    );

    let form =
        [("grant_type", EXCHANGE), ("subject_token", &alice.token), ("subject_token_type", ACCESS_TOKEN)];
    let proof = alice.key.sign(&alice.token_proof());
    let send =
        || Answer::of(gate.client.post(format!("{}/token", gate.url)).form(&form).header("dpop", &proof));
    send().access_token();
    send().is_oauth_error(400, "invalid_dpop_proof", "used before");
}

#[test]
fn nothing_but_a_live_access_token_of_this_gate_is_exchanged() {
    let debugger = Double::like("x64dbg");
    let (gate, other_gate, key) = (Gate::before(&debugger, ""), Gate::before(&debugger, ""), Key::default());
    let good = issue(&gate, "alice", "viewer");
    let brief = gate.text(&["token", "issue", "brief", "--ttl", "1s"], "access_token");
    let signed_in = browser::Flow::new(&gate).tokens(&["bob"]);
    let forged = Jwt::decode(&good);
    let unsigned = format!(
        "{}.{}.",
        keyed::base64(forged.clone().with_header("alg", "none").header.to_string()),
        good.split('.').nth(1).unwrap()
    );
    wait_until("the end of a token", || gate.with_token(&brief).ask("ping", json!({})).status == 401);
    for token in [
        issue(&other_gate, "alice", "viewer"),
        key.sign(&forged.with_header("alg", "ES256")),
        unsigned,
        brief,
        signed_in["refresh_token"].as_str().unwrap().into(),
        gate.text(&["invite", "c"], "code"),
        key.sign(&Jwt::assertion("alice", &gate.url)),
    ] {
        exchange(&gate, None, &token, &[]).is_oauth_error(400, "invalid_request", "token to exchange");
    }
    for wrong in [
        ("subject_token_type", "urn:ietf:params:oauth:token-type:id_token"),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:refresh_token"),
        ("actor_token_type", ACCESS_TOKEN),
        ("actor_name", "a/b"),
    ] {
        exchange(&gate, None, &good, &[wrong]).is_oauth_error(400, "invalid_request", "");
    }
}

#[test]
fn what_comes_from_a_bearer_token_counts_as_one_and_ends_with_it() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "[roles.free]\nallow = ['class:read', 'class:host']");
    let (stolen, key) = (issue(&gate, "alice", "free"), Key::default());
    let bound = exchange(&gate, Some(&key), &stolen, &[]).access_token();
    let raw = http::call("ExecuteDebuggerCommand", json!({"command": "x"}));
    send_bound(&gate, &key, &bound, &raw).is_tool_error("Bearer");

    let ask = [("requested_token_type", "urn:breakgate:token-type:invite"), ("actor_name", "thief")];
    let [used, spare] = [(); 2].map(|()| exchange(&gate, None, &stolen, &ask).access_token());
    let enrolled = keyed::register(&gate, &used, &key.registration()).json();
    assert!(enrolled["enrolment_expires_in"].as_i64().unwrap() <= 3600);
    let assertion = || key.sign(&Jwt::assertion(enrolled["client_id"].as_str().unwrap(), &gate.url));
    let renew = || {
        grant(
            &gate,
            Some(&key),
            &[
                ("grant_type", "client_credentials"),
                ("client_assertion_type", keyed::ASSERTION_TYPE),
                ("client_assertion", &assertion()),
            ],
        )
    };
    send_bound(&gate, &key, &renew().access_token(), &raw).is_tool_error("Bearer");

    gate.run(&["token", "rotate", "alice"]).ok();
    assert_eq!(send_bound(&gate, &key, &bound, &raw).status, 401);
    renew().is_oauth_error(400, "invalid_client", "ended");
    assert_eq!(keyed::register(&gate, &spare, &key.registration()).status, 401);
    debugger.ran_nothing();
}

#[test]
fn a_family_shares_its_rate_and_its_approvals() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "[roles.slow]\nextends = 'viewer'\ncalls_per_minute = 2");
    let child = |parent: &str, n: usize| {
        gate.with_token(&exchange(&gate, None, parent, &[("actor_name", &format!("n{n}"))]).access_token())
    };
    let slow = issue(&gate, "slow", "slow");
    let [first, second] = [0, 1].map(|n| child(&slow, n));
    gate.with_token(&slow).call("Echo", json!({})).text();
    first.call("Echo", json!({})).text();
    second.call("Echo", json!({})).is_tool_error("rate limit");

    let admin = issue(&gate, "admin", "admin");
    for n in 0..9 {
        let answer = child(&admin, n).call("ExecuteDebuggerCommand", json!({"command": "x"}));
        answer.is_tool_error(if n < 8 { "pending" } else { "wait for the operator already" });
    }
}

#[test]
fn a_sub_agent_joins_by_a_link_and_ends_with_its_parent() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let alice = gate.joined("alice", "debugger");
    alice.run(&["delegate", "greedy", "--scope", "mutate"]).fails_with("does not have");
    let reader = sub_agent(&alice, &["reader", "--scope", "read,tool:StepInto", "--for", "2h"]);
    let helper = sub_agent(&reader, &["helper", "--scope", "read", "--for", "90d"]);
    let unused = reader.text(&["delegate", "late"], "link");
    for (machine, tool, passes) in [
        (&alice, "Echo", true),
        (&reader, "StepInto", true),
        (&reader, "StepOver", false),
        (&helper, "Echo", true),
        (&helper, "StepInto", false),
    ] {
        assert_eq!(machine.run(&["call", tool]).status.success(), passes, "{tool}");
    }
    let calls = debugger.requests_of("tools/call");
    assert_ne!(calls[0].header("mcp-session-id"), calls[1].header("mcp-session-id"));
    let listed = gate.json(&["token", "list"]);
    assert_eq!(
        (names(&listed), &listed[2]["expires_at"]),
        (["alice", "alice/reader", "alice/reader/helper"].map(String::from).into(), &listed[1]["expires_at"])
    );

    gate.run(&["token", "rotate", "alice"]).ok();
    helper.run(&["call", "Echo"]).ok();
    gate.run(&["token", "revoke", "alice"]).ok();
    helper.run(&["call", "Echo"]).fails_with("revoked");
    Home::default().run(&["join", &unused]).fails_with("invite");
    assert_eq!(gate.json(&["token", "list"]), json!([]));
}

#[test]
fn delegates_leave_some_child_processes_to_the_agents_that_were_invited() {
    let gate =
        Gate::start(Home::default(), &["--", process::breakgate().to_str().unwrap(), "sample-debugger"]);
    let parent = issue(&gate, "alice", "viewer");
    let call = |n: usize| {
        let token = exchange(&gate, None, &parent, &[("actor_name", &format!("n{n}"))]).access_token();
        gate.with_token(&token).call("Disassemble", json!({}))
    };
    (0..24).for_each(|n| drop(call(n).text()));
    call(24).is_tool_error("24 processes for delegates");
    gate.bearer("bob", "viewer").call("Disassemble", json!({})).text();
}
