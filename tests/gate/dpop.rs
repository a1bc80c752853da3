//! Access tokens and proofs of possession.

use breakgate_test_support::{keyed::*, *};

fn setting() -> (Double, Gate, KeyedAgent) {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = KeyedAgent::enrol(&gate, "alice", "debugger");
    (debugger, gate, agent)
}

fn step() -> Value {
    http::call("StepInto", json!({}))
}

#[test]
fn a_token_is_a_short_bound_jwt_for_this_gate() {
    let (_debugger, gate, agent) = setting();
    let Jwt { header, claims } = Jwt::decode(&agent.token);
    assert_eq!(
        (&header["typ"], &claims["iss"], &claims["sub"]),
        (&json!("at+jwt"), &json!(gate.url), &json!("alice"))
    );
    assert_eq!(
        (&claims["aud"], &claims["client_id"]),
        (&json!(format!("{}/mcp", gate.url)), &json!(agent.client_id))
    );
    assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 900);
    assert_eq!(claims["cnf"]["jkt"], hash(&agent.key.jwk().to_string()));
    let keys = Answer::of(gate.client.get(format!("{}/.well-known/jwks.json", gate.url))).json();
    assert_eq!((&keys["keys"][0]["kid"], keys["keys"][0].get("d")), (&header["kid"], None));
    let answer = agent.ask_for_token();
    assert_eq!(
        (answer.json()["token_type"].as_str(), answer.header("cache-control")),
        (Some("DPoP"), "no-store")
    );
    assert_eq!(agent.send(&step()).text(), "ran StepInto");
}

#[test]
fn the_challenge_leads_to_the_metadata() {
    let (debugger, gate, _) = setting();
    let metadata_url = format!("{}/.well-known/oauth-protected-resource/mcp", gate.url);
    for method in [Method::POST, Method::GET, Method::DELETE] {
        let answer = Answer::of(gate.client.request(method, format!("{}/mcp", gate.url)).json(&step()));
        assert_eq!(answer.status, 401);
        assert_eq!(
            answer.header("www-authenticate"),
            format!(
                r#"Bearer resource_metadata="{metadata_url}", scope="mcp", DPoP algs="ES256 EdDSA Ed25519""#
            )
        );
    }
    let resource = Answer::of(gate.client.get(metadata_url)).json();
    assert_eq!(
        (&resource["resource"], &resource["authorization_servers"]),
        (&json!(format!("{}/mcp", gate.url)), &json!([gate.url]))
    );
    let server =
        Answer::of(gate.client.get(format!("{}/.well-known/oauth-authorization-server", gate.url))).json();
    assert_eq!(
        (&server["issuer"], &server["token_endpoint"]),
        (&json!(gate.url), &json!(format!("{}/token", gate.url)))
    );
    debugger.ran_nothing();
}

#[test]
fn each_fault_in_a_proof_is_refused_for_its_own_cause() {
    let (debugger, gate, agent) = setting();
    let sign = |jwt: Jwt| agent.key.sign(&jwt);
    let mut private = agent.key.jwk();
    private["d"] = random().into();
    let unsigned = sign(agent.proof().with_header("alg", "none"));
    for (proof, cause) in [
        (sign(agent.proof().with_header("typ", "JWT")), "typ must be dpop+jwt"),
        (sign(agent.proof().with_header("alg", "HS256")), "signature or algorithm"),
        (format!("{}.", unsigned.rsplit_once('.').unwrap().0), "signature or algorithm"),
        (Key::default().sign(&agent.proof()), "signature or algorithm"),
        (sign(agent.proof().with_header("jwk", private)), "holds a private key"),
        (sign(agent.proof().with_header("jwk", Value::Null)), "has no jwk"),
        (sign(agent.proof().with_header("crit", ["x"])), "not a JWT"),
        (sign(agent.proof().with("jti", Value::Null)), "not a JWT with jti"),
        (sign(agent.proof().with("htm", "GET")), "another method"),
        (sign(agent.proof().with("htu", format!("{}/token", gate.url))), "another URL"),
        (sign(agent.proof().with("htu", "https://evil.test/mcp")), "another URL"),
        (sign(agent.proof().with("ath", hash("other"))), "another token"),
        (sign(agent.proof().with("ath", Value::Null)), "another token"),
        (sign(agent.proof().with("iat", now() - 400)), "more than 5 minutes"),
        (sign(agent.proof().with("iat", now() + 400)), "more than 5 minutes"),
    ] {
        let answer = agent.send_with(&proof, &step());
        answer.is_oauth_error(401, "invalid_dpop_proof", cause);
        assert!(answer.header("www-authenticate").starts_with(r#"DPoP error="invalid_dpop_proof""#));
    }
    agent.unproved().send(&step()).is_oauth_error(401, "invalid_dpop_proof", "exactly one DPoP header");
    let twice = agent
        .unproved()
        .post(step().to_string())
        .header("dpop", sign(agent.proof()))
        .header("dpop", sign(agent.proof()));
    Answer::of(twice).is_oauth_error(401, "invalid_dpop_proof", "exactly one DPoP header");
    for nonce in [Value::Null, "made-up".into()] {
        let answer = agent.send_with(&sign(agent.proof().with("nonce", nonce)), &step());
        answer.is_oauth_error(401, "use_dpop_nonce", "nonce");
        assert_eq!(answer.header("dpop-nonce"), agent.nonce);
    }
    debugger.ran_nothing();
    let spelled_otherwise = format!("HTTPS://127.0.0.1:{}/%6dcp?x=1#y", gate.port);
    assert_eq!(
        agent.send_with(&sign(agent.proof().with("htu", spelled_otherwise)), &step()).text(),
        "ran StepInto"
    );
}

#[test]
fn a_stolen_forged_or_foreign_token_is_of_no_use() {
    let (debugger, gate, agent) = setting();
    gate.with_token(&agent.token).send(&step()).is_oauth_error(401, "invalid_token", "bound to a key");
    gate.audited(json!({"event": "request", "agent": "alice", "decision": "deny"}));
    let thief = Key::default();
    let proof = thief.sign(&agent.proof().with_header("jwk", thief.jwk()));
    agent.send_with(&proof, &step()).is_oauth_error(401, "invalid_token", "another key");

    let bearer = gate.bearer("bob", "debugger");
    let as_dpop = Mcp { authorization: bearer.authorization.replace("Bearer", "DPoP"), ..bearer.clone() };
    as_dpop.send(&step()).is_oauth_error(401, "invalid_token", "not bound to a key");
    Answer::of(bearer.post("{}").header("authorization", "Bearer x")).is_oauth_error(
        400,
        "invalid_request",
        "only one Authorization",
    );
    let in_query = format!("{}?access_token={}", bearer.url, &bearer.authorization[7..]);
    assert_eq!(Answer::of(gate.client.post(in_query).json(&step())).status, 401);

    let parts: Vec<_> = agent.token.split('.').collect();
    let unbound = base64(Jwt::decode(&agent.token).with("cnf", Value::Null).claims.to_string());
    let elsewhere = Gate::before(&debugger, "").text(&["token", "issue", "bob"], "access_token");
    for token in [
        format!("{}.{unbound}.{}", parts[0], parts[2]),
        format!("{}.{}.", parts[0], parts[1]),
        elsewhere,
        random(),
        String::new(),
    ] {
        gate.with_token(&token).send(&step()).is_oauth_error(
            401,
            "invalid_token",
            "not signed by a current key",
        );
    }
    debugger.ran_nothing();
}

#[test]
fn a_clones_token_is_for_the_clone_alone() {
    let (debugger, gate, _) = setting();
    let token = gate.text(&["token", "issue", "bob"], "access_token");
    let home = Home::with_config(&gate.read("breakgate.toml"));
    home.write("gate/state.db", std::fs::read(gate.path().join("gate/state.db")).unwrap());
    Gate::start(home, &[]).with_token(&token).send(&step()).is_oauth_error(
        401,
        "invalid_token",
        "for another URL",
    );
    debugger.ran_nothing();
}

#[test]
fn a_proof_works_once_in_a_race_and_not_after_a_restart() {
    let (debugger, mut gate, mut agent) = setting();
    let proof = agent.key.sign(&agent.proof());
    let answers: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..16).map(|_| scope.spawn(|| agent.send_with(&proof, &step()))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    let losers: Vec<_> = answers.iter().filter(|answer| answer.status != 200).collect();
    assert_eq!(losers.len(), 15);
    losers.iter().for_each(|answer| answer.is_oauth_error(401, "invalid_dpop_proof", "used before"));

    gate.restart();
    let token = agent.token.clone();
    agent.renew(&gate);
    agent.token = token;
    agent.send_with(&proof, &step()).is_oauth_error(401, "use_dpop_nonce", "nonce");
    assert_eq!(debugger.calls(), ["StepInto"]);
    assert_eq!(agent.send(&step()).text(), "ran StepInto");
}

#[test]
fn each_fault_in_a_token_request_is_refused_for_its_own_cause() {
    let (_debugger, gate, agent) = setting();
    let (sign, thief) = (|jwt: Jwt| agent.key.sign(&jwt), Key::default());
    let with_assertion =
        |assertion: &str| agent.token_request(assertion, Some(&sign(agent.token_proof())), &[]);
    for (assertion, cause) in [
        (thief.sign(&agent.assertion()), "signature or algorithm"),
        (sign(agent.assertion().with("aud", format!("{}/token", gate.url))), "aud must be the issuer"),
        (
            sign(agent.assertion().with("aud", [gate.url.as_str(), "https://evil.test"])),
            "aud must be the issuer",
        ),
        (sign(agent.assertion().with("exp", now() - 100)), "has expired"),
        (sign(agent.assertion().with("exp", now() + 86_400)), "over an hour"),
        (sign(agent.assertion().with("iss", "other")), "must be the same"),
        (sign(agent.assertion().with_header("typ", "dpop+jwt")), "another kind of JWT"),
        (sign(Jwt::assertion("nobody", &gate.url)), "no such enrolment"),
    ] {
        with_assertion(&assertion).is_oauth_error(400, "invalid_client", cause);
    }
    let assertion = sign(agent.assertion());
    agent.token_request(&assertion, None, &[]).is_oauth_error(
        400,
        "invalid_dpop_proof",
        "exactly one DPoP header",
    );
    let by_thief = thief.sign(&agent.token_proof().with_header("jwk", thief.jwk()));
    agent.token_request(&assertion, Some(&by_thief), &[]).is_oauth_error(
        400,
        "invalid_dpop_proof",
        "the enrolled key",
    );
    let no_nonce = sign(agent.token_proof().with("nonce", Value::Null));
    agent.token_request(&assertion, Some(&no_nonce), &[]).is_oauth_error(400, "use_dpop_nonce", "nonce");
    let with_field = |field| agent.token_request(&assertion, Some(&sign(agent.token_proof())), &[field]);
    with_field(("resource", "https://evil.test/mcp")).is_oauth_error(400, "invalid_target", "resource");
    with_field(("grant_type", "password")).is_oauth_error(400, "invalid_request", "repeated");
    // None of those refusals used the assertion up.
    assert_eq!(with_assertion(&assertion).status, 200);
    with_assertion(&assertion).is_oauth_error(400, "invalid_client", "used before");
}

#[test]
fn the_upstreams_own_token_does_not_open_the_gate() {
    let debugger = x64dbg::X64dbg::default();
    let gate = debugger.gate("");
    gate.with_token(x64dbg::TOKEN).send(&step()).is_oauth_error(401, "invalid_token", "not signed");
    debugger.ran_nothing();
}

#[test]
fn forwarded_headers_move_neither_a_proofs_url_nor_the_checks_of_host_and_origin() {
    let (debugger, gate, agent) = setting();
    let send = |htu: &str, forwarded_host: &str, (name, value): (&str, &str)| {
        let request = agent.unproved().post(step().to_string());
        Answer::of(
            request
                .header("dpop", agent.key.sign(&agent.proof().with("htu", htu)))
                .header("forwarded", format!("for=127.0.0.1;host={forwarded_host};proto=http"))
                .header("x-forwarded-host", forwarded_host)
                .header("x-forwarded-proto", "http")
                .header("x-forwarded-prefix", "/below")
                .header("x-forwarded-for", "127.0.0.1")
                .header(name, value),
        )
    };
    let (own_url, own_host) = (format!("{}/mcp", gate.url), format!("127.0.0.1:{}", gate.port));
    let plain = ("host", own_host.as_str());
    for htu in
        ["https://evil.test/mcp", &format!("http://{own_host}/mcp"), &format!("{}/below/mcp", gate.url)]
    {
        send(htu, "evil.test", plain).is_oauth_error(401, "invalid_dpop_proof", "another URL");
    }
    assert_eq!(send(&own_url, &own_host, ("host", "evil.test")).status, 403);
    assert_eq!(send(&own_url, "evil.test", ("origin", "https://evil.test")).status, 403);
    debugger.ran_nothing();
    assert_eq!(send(&own_url, "evil.test", plain).text(), "ran StepInto");
}

#[test]
fn a_proof_that_signs_a_body_serves_no_other() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = KeyedAgent::enrol(&gate, "a", "debugger");
    let (meant, swapped) = (http::call("Echo", json!({})), http::call("StepInto", json!({})));
    let proof = || agent.key.sign(&agent.proof().with("body_sha256", keyed::hash(&meant.to_string())));
    agent.send_with(&proof(), &swapped).is_oauth_error(401, "invalid_dpop_proof", "body");
    debugger.ran_nothing();
    agent.send_with(&proof(), &meant).text();

    let proof = agent.key.sign(&agent.token_proof().with("body_sha256", keyed::hash("another form")));
    agent.token_request(&agent.key.sign(&agent.assertion()), Some(&proof), &[]).is_oauth_error(
        400,
        "invalid_dpop_proof",
        "body",
    );
}
