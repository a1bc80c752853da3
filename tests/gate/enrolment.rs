//! Invites, and the state that they leave.

use std::fs;

use breakgate_test_support::{keyed::*, *};

#[test]
fn an_invite_works_once_even_in_a_race() {
    let gate = Gate::before(&Double::like("x64dbg"), "");
    let invite = gate.json(&["invite", "alice", "--for", "2d"]);
    assert!((595..=600).contains(&(invite["expires_at"].as_i64().unwrap() - now())));
    let code = invite["code"].as_str().unwrap().to_lowercase().replace('-', "");
    let answers: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> =
            (0..8).map(|_| scope.spawn(|| register(&gate, &code, &Key::default().registration()))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(answers.iter().filter(|answer| answer.status == 201).count(), 1);
    answers
        .iter()
        .filter(|answer| answer.status != 201)
        .for_each(|answer| answer.is_oauth_error(401, "invalid_token", "used or expired"));
    let [alice] = &gate.json(&["token", "list"]).as_array().unwrap().clone()[..] else {
        panic!("not one enrolment")
    };
    assert_eq!((&alice["role"], &alice["kind"]), (&json!("analyst"), &json!("key")));
    assert_eq!(alice["expires_at"].as_i64().unwrap() - alice["created_at"].as_i64().unwrap(), 2 * 86_400);
}

#[test]
fn a_mistake_in_the_registration_does_not_use_the_invite_up() {
    let gate = Gate::before(&Double::like("x64dbg"), "");
    let (code, key) = (gate.text(&["invite", "alice"], "code"), Key::default());
    for (pointer, value, cause) in [
        ("/token_endpoint_auth_method", json!("none"), "private_key_jwt"),
        ("/grant_types", json!(["implicit"]), "client_credentials"),
        ("/jwks/keys", json!([]), "exactly one"),
        ("/jwks/keys/0/crv", json!("P-384"), "P-256 or Ed25519"),
    ] {
        let mut metadata = key.registration();
        *metadata.pointer_mut(pointer).unwrap() = value;
        register(&gate, &code, &metadata).is_oauth_error(400, "invalid_client_metadata", cause);
    }
    let for_browser = gate.text(&["invite", "bob", "--browser"], "code");
    register(&gate, &for_browser, &key.registration()).is_oauth_error(401, "invalid_token", "unknown");
    register(&gate, "AAAAA-AAAAA-AAAAA-AAAAA", &key.registration()).is_oauth_error(
        401,
        "invalid_token",
        "unknown",
    );
    let mut ambitious = key.registration();
    (ambitious["role"], ambitious["client_name"]) = ("admin".into(), "root".into());
    let answer = register(&gate, &code, &ambitious).json();
    assert_eq!((&answer["role"], &answer["client_name"]), (&json!("analyst"), &json!("alice")));
}

#[test]
fn an_invite_names_a_mistake_and_says_who_can_reach_the_link() {
    let home = Home::default();
    home.run(&["invite", "alice", "--role", "debuger"]).fails_with("did you mean `debugger`?");
    home.run(&["invite", "../alice"]).fails_with("letters, digits");
    home.run(&["invite", "alice", "--for", "soon"]).fails_with("90s, 15m");
    assert_has(home.run(&["invite", "alice"]).stderr, "Only this machine can reach https://127.0.0.1:8443");
}

#[test]
fn state_is_private_and_holds_no_code_or_token() {
    let debugger = x64dbg::X64dbg::default();
    let mut gate = debugger.gate("");
    let (invite, unused) = (gate.json(&["invite", "alice"]), gate.text(&["invite", "carol"], "code"));
    let machine = Home::default();
    assert_has(
        machine.run(&["join", invite["link"].as_str().unwrap()]).ok(),
        "a file that only you can read",
    );
    machine.run(&["call", "Echo"]).ok();
    let token = gate.text(&["token", "issue", "bob"], "access_token");
    gate.with_token(&token).call("GetCallStack", json!({})).text();
    gate.audited(json!({"agent": "bob"}));
    gate.process.kill();

    let code = invite["code"].as_str().unwrap();
    let secrets = [
        code,
        &code.replace('-', ""),
        &unused,
        &unused.replace('-', ""),
        token.rsplit('.').next().unwrap(),
        x64dbg::TOKEN,
    ];
    let files = [files_under(&gate.path().join("gate")), files_under(machine.path())].concat();
    assert!(files.iter().any(|file| file.ends_with("state.db")));
    let contents = files
        .iter()
        .filter(|file| file.is_file())
        .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
    for text in contents.chain([gate.process.output()]) {
        secrets.iter().for_each(|secret| assert!(!text.contains(secret), "a secret is in a file or the log"));
    }
    #[cfg(unix)]
    for path in files.iter().flat_map(|file| [file, file.parent().unwrap()]) {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn damaged_state_is_never_replaced() {
    let home = Home::default();
    home.run(&["invite", "alice"]).ok();
    for damage in
        ["", "not a database, but long enough to be taken for the start of one by a careless reader"]
    {
        home.write("gate/state.db", damage);
        home.run(&["token", "list"]).fails_with("It was left as it is");
        assert_eq!(home.read("gate/state.db"), damage);
    }
}
