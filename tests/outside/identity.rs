//! The ways in that need no invite, with outside clients and the real oidc-provider.

use std::process::Command;

use breakgate_test_support::{browser::Flow, process::Process, *};

use crate::{in_own_network, installed, shell};

/// A fixed port, so these tests run in a network of their own.
const PROVIDER: &str = "https://localhost:4433";
const NEW_KEY: &str = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";

fn node(folder: &Home, script: &str) -> Command {
    let mut node = Command::new(installed("node/bin/node"));
    node.arg(installed(script)).current_dir(folder.path());
    node
}

/// A gate with this config, and the provider that it names.
fn gate_and_provider(debugger: &Double, config: &str) -> (Gate, Process) {
    let home = Home::with_config(&format!("{config}\n{}", debugger.table("debugger")));
    let script = format!(
        "{NEW_KEY} -x509 -subj /CN=root -keyout root.key -out root.pem
         {NEW_KEY} -x509 -subj /CN=leaf -keyout leaf.key -out leaf.pem -CA root.pem -CAkey root.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost"
    );
    shell(home.path(), &script);
    home.write("secret", "a+secret/of:odd%signs\r\n");
    let gate = Gate::start(home, &[]);
    let provider =
        Process::start(node(&gate, "provider.mjs").args(["4433", &format!("{}/callback", gate.url)]));
    provider.wait_for_line("listening");
    (gate, provider)
}

fn issuer(name: &str, kind: &str, more: &str) -> String {
    format!("[issuers.{name}]\nkind = '{kind}'\nurl = '{PROVIDER}'\nca_file = 'root.pem'\n{more}\n")
}

#[test]
fn oauth4webapi_and_the_typescript_sdk_complete_each_grant() {
    if !in_own_network() {
        return;
    }
    let config =
        issuer("ci", "workload", "rules = [{ claims = { sub = 'repo:acme/*' }, role = 'debugger' }]")
            + &issuer(
                "corp",
                "id-jag",
                "bearer = true\nrules = [{ claims = { sub = 'alice' }, role = 'viewer' }]",
            );
    let debugger = Double::like("x64dbg");
    let (gate, _provider) = gate_and_provider(&debugger, &config);
    let mut grants = node(&gate, "grants.mjs");
    grants.args([&format!("{}/mcp", gate.url), PROVIDER]).env("NODE_EXTRA_CA_CERTS", "gate/ca.pem");
    let report = process::run(&mut grants).json();
    assert_has(&report["job"], "StepInto");
    assert_eq!((&report["delegated"], &report["idJag"]), (&json!(["Echo"]), &json!("ran Echo")));
    gate.audited(json!({"agent": "corp:alice", "tool": "Echo", "role": "viewer"}));
}

#[test]
fn a_person_signs_in_at_oidc_provider_in_chromium_and_their_group_gives_the_role() {
    if !in_own_network() {
        return;
    }
    let settings = "client_id = 'gate'\nclient_secret_file = 'secret'\nscopes = ['email', 'groups']\n\
        rules = [{ claims = { groups = 'reversers' }, role = 'debugger' }]";
    let (debugger, client) = (Double::like("x64dbg"), Double::blank(None));
    client.on(|request, peer| {
        peer.reply(200, "content-type: text/plain\r\n", request.target());
        true
    });
    let (gate, _provider) = gate_and_provider(&debugger, &issuer("corp", "sign-in", settings));
    let flow = Flow::registered(
        &gate,
        json!({"client_name": "Codex", "redirect_uris": [format!("http://{}/callback", client.address)]}),
    );
    let screenshot = concat!(env!("CARGO_TARGET_TMPDIR"), "/screenshots/company.png");
    let sign_in =
        |person: &str| process::run(node(&gate, "company.mjs").args([&*flow.url(), person, screenshot])).ok();

    assert_has(sign_in("bob"), "no rule of the gate's gives this caller a role");
    assert_eq!(client.connections(), 0);
    let arrived = sign_in("alice");
    let code = arrived.split(['?', '&']).find_map(|pair| pair.strip_prefix("code=")).unwrap();
    flow.agent(&Answer::of(flow.exchange(code, &[])).json()).call("StepInto", json!({})).text();
    gate.audited(json!({"agent": "corp:alice@example.com", "tool": "StepInto", "role": "debugger"}));
    assert_lacks(gate.process.output() + &json!(gate.audit()).to_string(), "odd%signs");
}

#[test]
fn curl_completes_the_certificate_bound_flow_as_the_command_prints_it() {
    let debugger = Double::like("x64dbg");
    let issuer = "[issuers.pki]\nkind = 'certificates'\nca_file = 'root.pem'\n\
        rules = [{ claims = { uri = 'spiffe://lab/*' }, role = 'viewer' }]";
    let home = Home::with_config(&format!(
        "[client_certificates]\nlisten = '127.0.0.1:0'\n{issuer}\n{}",
        debugger.table("debugger")
    ));
    let script = format!(
        "{NEW_KEY} -x509 -subj /CN=root -keyout root.key -out root.pem
         {NEW_KEY} -x509 -subj /O=lab -keyout pod.key -out pod.pem -CA root.pem -CAkey root.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=URI:spiffe://lab/pod
         openssl req -newkey rsa:2048 -noenc -subj /CN=ignored -addext basicConstraints=CA:TRUE \
            -addext subjectKeyIdentifier=hash -newhdr -keyout KEY -out bob.csr"
    );
    shell(home.path(), &script);
    let gate = Gate::start(home, &[]);
    let url = gate.process.wait_for_line("With client certificates  ");
    let printed = |arguments: &[&str]| {
        gate.run(arguments).ok().lines().find(|line| line.starts_with("  curl")).unwrap().to_owned()
    };
    let pod = format!(
        "curl --cacert gate/ca.pem --cert pod.pem --key pod.key {} -d grant_type=client_credentials",
        url.replace("/mcp", "/token")
    );
    for ask in [printed(&["certificate", "alice"]), printed(&["certificate", "bob", "--csr", "bob.csr"]), pod]
    {
        let token = serde_json::from_str::<Value>(&shell(gate.path(), &ask)).unwrap()["access_token"].clone();
        let call = |curl: &str| {
            let request = format!(
                "{url} -H 'Authorization: Bearer '{token} --json '{}'",
                http::call("Echo", json!({}))
            );
            shell(gate.path(), &format!("{curl} {request}"))
        };
        assert_has(call(ask.split(" https://").next().unwrap()), "ran Echo");
        assert_has(call("curl --cacert gate/ca.pem"), "invalid_token");
    }
    shell(
        gate.path(),
        "openssl verify -x509_strict -purpose sslclient -CAfile gate/ca.pem alice.pem bob.pem",
    );
    assert_has(shell(gate.path(), "openssl x509 -in bob.pem -noout -ext basicConstraints"), "CA:FALSE");
    assert_lacks(gate.read("bob.pem"), "PRIVATE");
    gate.audited(json!({"agent": "pki:spiffe:++lab+pod", "tool": "Echo"}));
}
