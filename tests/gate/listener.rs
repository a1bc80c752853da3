//! TLS, Host, Origin, and what the gate says when it starts.

use std::io::{Read, Write};

use breakgate_test_support::*;

#[test]
fn it_says_where_it_listens_what_it_guards_and_what_to_type_next() {
    let gate = Gate::before(&Double::like("x64dbg"), "");
    let banner = gate.process.stdout();
    assert_has(&banner, &format!("{}/mcp (only this machine", gate.url));
    assert_has(&banner, "profile x64dbg, 80 tools, 38 hidden from the role analyst");
    assert_has(&banner, "invite NAME");
    assert_eq!(gate.bearer("a", "analyst").tools().len(), 80 - 38);
}

#[test]
fn it_speaks_http1_and_http2_under_each_loopback_name_and_no_plain_http() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let mut agent = gate.bearer("a", "viewer");
    assert_eq!(agent.post("{}").send().unwrap().version(), ::http::Version::HTTP_11);
    agent.client = http::client(&gate.run(&["ca"]).ok()).build().unwrap();
    agent.url = format!("https://localhost:{}/mcp", gate.port);
    assert_eq!(agent.post("{}").send().unwrap().version(), ::http::Version::HTTP_2);
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");

    let (mut plain, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", gate.port)).unwrap(), String::new());
    plain.write_all(b"GET /.well-known/jwks.json HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    plain.read_to_string(&mut answer).unwrap();
    assert_has(answer, "speaks only TLS");
}

#[test]
fn a_foreign_host_or_origin_is_refused_on_every_route() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    let near_miss = format!("http://127.0.0.1:{}", gate.port);
    let foreign = [
        ("host", "evil.test"),
        ("host", "127.0.0.1:1"),
        ("origin", "https://evil.test"),
        ("origin", "null"),
        ("origin", &near_miss),
    ];
    for route in crate::routes::paths() {
        let at_route = Mcp { url: format!("{}{route}", gate.url), ..agent.clone() };
        for (name, value) in foreign {
            for request in [
                at_route.post(http::call("Echo", json!({})).to_string()),
                at_route.bare(Method::GET),
                at_route.bare(Method::OPTIONS),
            ] {
                let answer = Answer::of(request.header(name, value));
                assert_eq!(
                    (answer.status, answer.header("access-control-allow-origin")),
                    (403, ""),
                    "{route} {value}"
                );
                assert_has(answer.body.to_lowercase(), &format!("the {name} {value}"));
            }
        }
    }
    debugger.ran_nothing();
    let own = Answer::of(agent.post(http::call("Echo", json!({})).to_string()).header("origin", &gate.url));
    assert_eq!((own.text().as_str(), own.header("access-control-allow-origin")), ("ran Echo", ""));
}

#[test]
fn cors_is_for_configured_origins_only() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, r#"allowed_origins = ["http://LOCALHOST:6274/"]"#);
    let from = |method, origin| {
        Answer::of(
            gate.client
                .request(method, format!("{}/mcp", gate.url))
                .header("origin", origin)
                .header("access-control-request-headers", "authorization, dpop"),
        )
    };
    let preflight = from(Method::OPTIONS, "http://localhost:6274");
    assert_eq!(
        (preflight.status, preflight.header("access-control-allow-origin")),
        (204, "http://localhost:6274")
    );
    assert_eq!(preflight.header("access-control-allow-headers"), "authorization, dpop");
    let unsigned = from(Method::POST, "http://localhost:6274");
    assert_eq!(unsigned.status, 401);
    assert_has(unsigned.header("access-control-expose-headers"), "www-authenticate, dpop-nonce");
    assert_eq!(from(Method::OPTIONS, "http://localhost:6275").status, 403);
}

#[test]
fn host_only_picks_among_the_public_urls() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, r#"public_url = ["https://one.test", "https://Two.test:444/mcp"]"#);
    for (host, issuer) in [
        ("one.test", "https://one.test"),
        ("ONE.test:443", "https://one.test"),
        ("two.test:444", "https://two.test:444"),
        (&format!("localhost:{}", gate.port), "https://one.test"),
    ] {
        let request = gate.client.get(format!("{}/.well-known/oauth-authorization-server", gate.url));
        let request = request
            .header("host", host)
            .header("x-forwarded-host", "evil.test")
            .header("forwarded", "host=evil.test");
        assert_eq!(Answer::of(request).json()["issuer"], issuer);
    }
    assert_has(gate.text(&["invite", "a"], "link"), "https://one.test/join#");
}

#[test]
fn new_names_reissue_the_authority_and_pins_hold() {
    let debugger = Double::like("x64dbg");
    let mut gate = Gate::before(&debugger, "");
    let (machine, before) = (gate.joined("a", "viewer"), gate.json(&["ca"]));
    gate.restart();
    assert_eq!(gate.json(&["ca"]), before);

    gate.restart_with(&["--public-url", &gate.url.clone(), "--public-url", "https://vm.test"]);
    let after = gate.json(&["ca"]);
    assert_ne!(after["certificate"], before["certificate"]);
    assert_eq!(after["fingerprint"], before["fingerprint"]);
    assert_has(gate.process.stdout(), "reissued");
    assert_has(machine.run(&["call", "Echo"]).ok(), "ran Echo");
    let by_name = http::client(&gate.read("gate/ca.pem"))
        .resolve("vm.test", ([127, 0, 0, 1], gate.port).into())
        .build()
        .unwrap();
    assert_eq!(
        Answer::of(by_name.get("https://vm.test/.well-known/oauth-protected-resource")).json()["resource"],
        "https://vm.test/mcp"
    );
}

#[test]
fn a_certificate_of_the_users_own_is_served_and_renewed_while_pins_hold() {
    let debugger = Double::like("x64dbg");
    let home = Home::with_config(&format!(
        "[tls]\ncertificate = 'own.pem'\nkey = 'own.key'\n{}",
        debugger.table("d")
    ));
    let install = |home: &Home| {
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        home.write("own.key", own.signing_key.serialize_pem());
        home.write(
            "own.pem",
            format!("\u{feff}{}", own.cert.pem().replace('\n', "\r\n").replace("\r\r", "\r")),
        );
        http::client(&own.cert.pem()).build().unwrap()
    };
    let trusts_first = install(&home);
    let gate = Gate::start(home, &[]);
    let keys = format!("{}/.well-known/jwks.json", gate.url);
    assert_eq!(Answer::of(trusts_first.get(&keys)).status, 200);
    let machine = gate.joined("a", "viewer");

    let trusts_second = install(&gate);
    wait_until("the renewed certificate", || trusts_second.get(&keys).send().is_ok());
    assert_has(machine.run(&["call", "Echo"]).ok(), "ran Echo");

    let mismatched = Home::with_config(&gate.read("breakgate.toml"));
    install(&mismatched);
    mismatched.write("own.key", gate.read("own.key"));
    mismatched
        .run(&["serve", "--listen", "127.0.0.1:0"])
        .fails_with("is not a usable key for the first certificate");
}

#[test]
fn a_start_that_cannot_be_safe_is_refused_with_the_fix() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    gate.run(&["serve", "--listen", "127.0.0.1:0"]).fails_with("another gate is running");
    let (fresh, url, taken) = (Home::default(), debugger.url(), format!("127.0.0.1:{}", gate.port));

    fresh
        .run(&["serve", "--upstream", &url, "--listen", &taken])
        .fails_with("choose another address with --listen");
    fresh.run(&["serve", "--upstream", &url, "--public-url", "http://vm.test"]).fails_with("speaks only TLS");
    // `policy check` reads the same flags and connects to nothing that it refuses.
    for remote in ["http://192.0.2.1:9094/", "http://127.0.0.1.evil.test/"] {
        fresh
            .run(&["policy", "check", "--upstream", remote, "--profile", "x64dbg"])
            .fails_with("is not a loopback address");
    }
}
