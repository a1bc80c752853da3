//! Workload identity: a platform's JWT for a token.

use breakgate_test_support::{
    keyed::{Key, grant, send_bound},
    *,
};

use crate::issuer::{Issuer, JWT_BEARER};

const JOB: &str = "repo:acme/triage:ref:refs/heads/main";
const NAME: &str = "corp:repo:acme+triage:ref:refs+heads+main";
const RULES: &str = r#"kind = "workload"
rules = [
  { claims = { sub = "repo:acme/*", environment = ["lab", "vm"] }, role = "debugger" },
  { claims = { sub = "repo:acme/*" }, role = "viewer" },
  { claims = { "/kubernetes.io/namespace" = "triage" }, role = "analyst" },
]"#;

fn redeem(gate: &Gate, key: Option<&Key>, assertion: &str, more: &[(&str, &str)]) -> Answer {
    grant(gate, key, &[&[("grant_type", JWT_BEARER), ("assertion", assertion)], more].concat())
}

#[test]
fn the_first_rule_that_matches_gives_the_role() {
    let (debugger, issuer, key) = (Double::like("x64dbg"), Issuer::start(), Key::default());
    let gate = issuer.gate(&debugger, RULES);
    let call = |jwt: keyed::Jwt, tool| {
        let token = redeem(&gate, Some(&key), &issuer.sign(&jwt), &[]).access_token();
        send_bound(&gate, &key, &token, &http::call(tool, json!({})))
    };
    call(issuer.jwt(JOB, &gate.url), "StepInto").is_unknown_tool();
    call(issuer.jwt(JOB, &format!("{}/token", gate.url)).with("environment", "lab"), "StepInto").text();
    call(
        issuer
            .jwt("system:serviceaccount:triage:a", "")
            .with("aud", json!(["x", gate.url]))
            .with("kubernetes.io", json!({"namespace": "triage"})),
        "Echo",
    )
    .text();
    gate.audited(json!({"agent": NAME, "tool": "StepInto", "role": "debugger", "on_behalf_of": JOB}));

    let stranger = issuer.sign(&issuer.jwt("repo:acme-fans/triage", &gate.url).with("environment", "lab"));
    redeem(&gate, Some(&key), &stranger, &[]).is_oauth_error(400, "invalid_grant", "no rule");
    assert_has(
        &gate.audited(json!({"event": "token", "decision": "deny", "agent": null}))["reason"],
        "grant",
    );
    wait_until("the subject in the log", || {
        json!(gate.audit()).to_string().contains("repo:acme-fans/triage")
    });
}

#[test]
fn a_jwt_that_is_wrong_in_any_way_is_refused() {
    let (debugger, issuer, key) = (Double::like("x64dbg"), Issuer::start(), Key::default());
    let gate = issuer.gate(&debugger, RULES);
    let good = issuer.jwt(JOB, &gate.url);
    let mut wrong = issuer.spoilt(&good);
    wrong.push((issuer.sign(&good.clone().with_header("typ", "oauth-id-jag+jwt")), "no such issuer"));
    wrong.push((gate.text(&["token", "issue", "a"], "access_token"), "another kind"));
    for (assertion, cause) in wrong {
        redeem(&gate, Some(&key), &assertion, &[]).is_oauth_error(400, "invalid_grant", cause);
    }
    let good = issuer.sign(&good);
    redeem(&gate, None, &good, &[]).is_oauth_error(400, "invalid_dpop_proof", "bearer = true");
    redeem(&gate, Some(&key), &good, &[("scope", "read control")]).is_oauth_error(
        400,
        "invalid_scope",
        "does not have",
    );
    redeem(&gate, Some(&key), &good, &[("resource", "https://other.test/mcp")]).is_oauth_error(
        400,
        "invalid_target",
        "",
    );
    assert_eq!(gate.with_token(&good).call("Echo", json!({})).status, 401);
    assert_eq!(redeem(&gate, Some(&key), &good, &[("scope", "tool:Echo")]).json()["scope"], "tool:Echo");
    // However many unknown keys were named, it was asked once, or twice on a slow machine.
    assert!(issuer.server.requests().len() <= 4);
}

#[test]
fn a_jwt_serves_again_only_the_key_that_first_showed_it_also_after_a_restart() {
    let (debugger, issuer, key) = (Double::like("x64dbg"), Issuer::start(), Key::default());
    let mut gate = issuer.gate(&debugger, &format!("bearer = true\n{RULES}"));
    let [bound, plain] = [(); 2].map(|()| issuer.sign(&issuer.jwt(JOB, &gate.url)));
    redeem(&gate, Some(&key), &bound, &[]).access_token();
    gate.with_token(&redeem(&gate, None, &plain, &[]).access_token()).call("Echo", json!({})).text();
    gate.restart();
    redeem(&gate, Some(&key), &bound, &[]).access_token();
    for (key, assertion) in
        [(Some(&Key::default()), &bound), (None, &bound), (None, &plain), (Some(&key), &plain)]
    {
        redeem(&gate, key, assertion, &[]).is_oauth_error(400, "invalid_grant", "used before");
    }
    gate.edit_config(|config| config.replace("bearer = true", "bearer = true\nreusable = true"));
    redeem(&gate, None, &plain, &[]).access_token();
}

#[test]
fn a_revoked_subject_stays_out_until_it_is_unblocked_and_a_replaced_issuer_vouches_for_nothing() {
    let (debugger, issuer) = (Double::like("x64dbg"), Issuer::start());
    let gate = issuer.gate(&debugger, &format!("bearer = true\n{RULES}"));
    let ask = |subject| redeem(&gate, None, &issuer.sign(&issuer.jwt(subject, &gate.url)), &[]);
    let agent = gate.with_token(&ask(JOB).access_token());
    assert_has(gate.run(&["token", "revoke", NAME]).ok(), "Blocked 1 caller");
    assert_eq!(agent.call("Echo", json!({})).status, 401);
    ask(JOB).is_oauth_error(400, "invalid_grant", "token unblock");
    assert_eq!(gate.json(&["token", "list"])[0]["subject"], JOB);
    let other = gate.with_token(&ask("repo:acme/other").access_token());

    gate.run(&["token", "unblock", NAME]).ok();
    gate.with_token(&ask(JOB).access_token()).call("Echo", json!({})).text();
    assert_eq!(agent.call("Echo", json!({})).status, 401);

    gate.edit_config(|config| config.replace(&issuer.url, "https://successor.test"));
    other.call("Echo", json!({})).is_unknown_tool();
}

#[test]
fn a_rotated_key_is_fetched_and_the_old_one_no_longer_counts() {
    let (debugger, issuer) = (Double::like("x64dbg"), Issuer::start());
    let gate = issuer.gate(&debugger, &format!("bearer = true\n{RULES}"));
    let jwt = || issuer.jwt(JOB, &gate.url);
    redeem(&gate, None, &issuer.sign(&jwt()), &[]).access_token();
    let old = issuer.rotate();
    let renewed = issuer.sign(&jwt());
    wait_until("the new key", || redeem(&gate, None, &renewed, &[]).status == 200);
    redeem(&gate, None, &old.sign(&jwt()), &[]).is_oauth_error(400, "invalid_grant", "key is not");
}

#[test]
fn keys_at_another_private_host_are_not_fetched() {
    let (debugger, issuer, bystander) = (Double::like("x64dbg"), Issuer::start(), Double::blank(None));
    let metadata =
        json!({"issuer": issuer.url, "jwks_uri": format!("https://localhost:{}/", bystander.address.port())});
    issuer.server.on(move |_, peer| {
        peer.json(&metadata);
        true
    });
    let gate = issuer.gate(&debugger, RULES);
    redeem(&gate, None, &issuer.sign(&issuer.jwt(JOB, &gate.url)), &[]).is_oauth_error(
        503,
        "temporarily_unavailable",
        "",
    );
    assert_has(gate.process.wait_for_line("can't be fetched"), "no public address");
    assert_eq!(bystander.connections(), 0);
}

#[test]
fn a_job_with_a_token_file_and_an_offline_gate_needs_no_invite() {
    let (debugger, spire, job) = (Double::like("x64dbg"), Issuer::start(), Home::default());
    let issuer = "[issuers.spire]\nkind = 'workload'\nurl = 'spiffe://lab'\njwks_file = 'bundle.json'\n\
        rules = [{ claims = { sub = 'spiffe://lab/triage/*' }, role = 'viewer' }]\n";
    let home = Home::with_config(&format!("{issuer}{}", debugger.table("debugger")));
    let mut bundle = spire.jwks();
    bundle["keys"][0]["use"] = "jwt-svid".into();
    home.write("bundle.json", format!("\u{feff}{bundle}\r\n"));
    let gate = Gate::start(home, &[]);
    let write = |audience: &str| {
        let claims = json!({"sub": "spiffe://lab/triage/1", "aud": [audience], "exp": now() + 300});
        job.write("token", spire.sign(&keyed::Jwt { header: json!({"alg": "ES256"}), claims }) + "\r\n");
    };
    let pin = gate.text(&["ca"], "fingerprint");
    let flags = ["--url", &gate.url, "--pin", &pin, "--token-file", "token"];
    write("https://kubernetes.default.svc");
    job.run(&[&["call", "Echo"], &flags[..]].concat()).fails_with("was not sent");
    write(&gate.url);
    assert_eq!(job.run(&[&["call", "Echo"], &flags[..]].concat()).ok().trim(), "ran Echo");

    let mut client = Connect::to(&mut job.command(&[&["connect"], &flags[..]].concat()));
    assert_eq!(client.text("Echo", json!({})), "ran Echo");
    gate.run(&["keys", "rotate", "--now"]).ok();
    job.write("token", "half a");
    assert_has(client.call("Echo", json!({})), "the token file");
    write(&gate.url);
    assert_eq!(client.text("Echo", json!({})), "ran Echo");
    gate.write("bundle.json", b"\xff\xfe{\0");
    job.run(&[&["call", "Echo"], &flags[..]].concat()).fails_with("the gate's log says why");
    assert_has(gate.process.wait_for_line("can't be used"), "save it as UTF-8");
    assert_eq!((spire.server.connections(), debugger.requests_of("initialize").len()), (0, 1));
}

#[test]
fn an_issuer_whose_rules_would_admit_anyone_is_a_config_error() {
    for (rules, cause) in [
        ("", "it needs `rules`"),
        ("rules = [{ claims = {}, role = 'viewer' }]", "admit everyone"),
        ("rules = [{ claims = { aud = 'https://gate.test' }, role = 'viewer' }]", "admit everyone"),
        ("rules = [{ claims = { sub = '*' }, role = 'viewer' }]", "can have one `*`"),
        ("rules = [{ claims = { sub = 'repo:acme*' }, role = 'viewer' }]", "can have one `*`"),
        ("rules = [{ claims = { sub = 'a' }, role = 'veiwer' }]", "viewer"),
        ("client_id = 'a'", "not for an issuer of this kind"),
    ] {
        let home =
            Home::with_config(&format!("[issuers.ci]\nkind = 'workload'\nurl = 'https://ci.test'\n{rules}"));
        assert_has(home.run(&["policy", "check"]).fails_with(cause), "breakgate.toml:");
    }
}
