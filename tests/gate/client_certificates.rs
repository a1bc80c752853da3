//! Tokens that are bound to a client certificate.

use breakgate_test_support::{keyed::Jwt, *};
use rcgen::{CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};

const PORT: &str = "[client_certificates]\nlisten = '127.0.0.1:0'";

/// A client at the port for certificates, which shows this one.
struct Holder(Mcp, String);

impl Holder {
    fn new(gate: &Gate, pem: Option<&str>) -> Self {
        let url = gate.process.wait_for_line("With client certificates  ");
        let client = pem.into_iter().fold(http::client(&gate.read("gate/ca.pem")), http::showing);
        Self(Mcp::new(client.build().unwrap(), url.clone(), String::new()), url.replace("/mcp", "/token"))
    }

    fn grant(&self, fields: &[(&str, &str)]) -> Answer {
        Answer::of(self.0.client.post(&self.1).form(fields))
    }

    fn ask(&self) -> Answer {
        self.grant(&[("grant_type", "client_credentials")])
    }

    fn with(&self, token: &str) -> Mcp {
        Mcp { authorization: format!("Bearer {token}"), ..self.0.clone() }
    }
}

fn issued(gate: &Gate, name: &str, role: &str) -> Holder {
    gate.run(&["certificate", name, "--role", role]).ok();
    Holder::new(gate, Some(&gate.read(&format!("{name}.pem"))))
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn leaf(
    authority: &CertifiedIssuer<'_, KeyPair>,
    unit: &str,
    change: impl FnOnce(&mut CertificateParams),
) -> String {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, "alice");
    params.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    change(&mut params);
    params.signed_by(&key, authority).unwrap().pem() + &key.serialize_pem()
}

#[test]
fn a_token_works_only_on_a_connection_with_its_certificate() {
    let debugger = Double::like("x64dbg");
    let gate =
        Gate::before(&debugger, &format!("[roles.free]\nallow = ['class:read', 'class:host']\n{PORT}"));
    let (alice, bob) = (issued(&gate, "alice", "free"), issued(&gate, "bob", "viewer"));
    assert_eq!(gate.metadata(&gate.url[8..], "mtls_endpoint_aliases")["token_endpoint"], alice.1);
    let answer = alice.ask();
    let token = answer.access_token();
    assert_eq!(answer.json()["token_type"], "Bearer");
    assert!(Jwt::decode(&token).claims["cnf"]["x5t#S256"].is_string());
    // A Bearer caller's would wait for the operator.
    alice.with(&token).call("ExecuteDebuggerCommand", json!({"command": "x"})).text();
    for thief in [bob.with(&token), Holder::new(&gate, None).with(&token), gate.with_token(&token)] {
        thief.call("Echo", json!({})).is_oauth_error(401, "invalid_token", "client certificate");
    }
    let exchange = [
        ("grant_type", crate::delegation::EXCHANGE),
        ("subject_token", &token),
        ("subject_token_type", crate::delegation::ACCESS_TOKEN),
        ("scope", "read"),
    ];
    bob.grant(&exchange).is_oauth_error(400, "invalid_grant", "client certificate");
    let narrower = alice.grant(&exchange).access_token();
    assert_eq!(
        [&alice, &bob].map(|holder| holder.with(&narrower).call("Echo", json!({})).status),
        [200, 401]
    );
    bob.grant(&[("grant_type", "client_credentials"), ("client_id", "alice")]).is_oauth_error(
        400,
        "invalid_client",
        "another",
    );

    gate.run(&["certificate", "alice"]).fails_with("--output");
    gate.run(&["token", "revoke", "alice"]).ok();
    assert_eq!(alice.with(&token).call("Echo", json!({})).status, 401);
    alice.ask().is_oauth_error(400, "invalid_client", "revoked");
    assert_eq!(Answer::of(alice.0.client.get(alice.1.replace("/token", "/authorize"))).status, 404);
}

#[test]
fn the_users_authority_counts_by_its_rules_and_no_other_does() {
    let (debugger, ours, impostor) = (Double::like("x64dbg"), authority("Lab"), authority("Lab"));
    let issuer = "[issuers.pki]\nkind = 'certificates'\nca_file = 'lab.pem'\nrules = [{ claims = { ou = 'reversers' }, role = 'viewer' }]";
    let home = Home::with_config(&format!("{PORT}\n{issuer}\n{}", debugger.table("debugger")));
    home.write("lab.pem", ours.pem());
    let gate = Gate::start(home, &[]);
    let holder = |pem: String| Holder::new(&gate, Some(&pem));
    for (pem, code, cause) in [
        (leaf(&authority("Other"), "reversers", |_| {}), "invalid_client", "not from this gate"),
        (leaf(&impostor, "reversers", |_| {}), "invalid_client", "not valid"),
        (
            leaf(&ours, "reversers", |it| it.not_after = rcgen::date_time_ymd(2001, 1, 1)),
            "invalid_client",
            "expired",
        ),
        (
            leaf(&ours, "reversers", |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]),
            "invalid_client",
            "for clients",
        ),
        (leaf(&ours, "sales", |_| {}), "invalid_grant", "no rule"),
    ] {
        holder(pem).ask().is_oauth_error(400, code, cause);
    }
    Holder::new(&gate, None).ask().is_oauth_error(400, "invalid_client", "client certificate");

    let alice = holder(leaf(&ours, "reversers", |_| {}));
    alice.grant(&[("grant_type", "client_credentials"), ("scope", "control")]).is_oauth_error(
        400,
        "invalid_scope",
        "",
    );
    alice.with(&alice.ask().access_token()).call("Echo", json!({})).text();
    gate.run(&["token", "revoke", gate.json(&["token", "list"])[0]["name"].as_str().unwrap()]).ok();
    gate.edit_config(|config| config.replace("issuers.pki", "issuers.renamed"));
    holder(leaf(&ours, "reversers", |_| {})).ask().is_oauth_error(400, "invalid_grant", "unblock");
}

#[test]
fn a_certificate_without_its_key_makes_no_connection() {
    use rustls::{
        pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
        sign::{CertifiedKey, SingleCertAndKey},
    };
    let gate = Gate::before(&Double::like("x64dbg"), PORT);
    let endpoint = issued(&gate, "alice", "viewer").1;
    let [root, stolen] = ["gate/ca.pem", "alice.pem"]
        .map(|file| CertificateDer::from_pem_slice(gate.read(file).as_bytes()).unwrap());
    let (provider, mut roots) = (breakgate_certs::provider(), rustls::RootCertStore::empty());
    roots.add(root).unwrap();
    let other_key = PrivatePkcs8KeyDer::from(KeyPair::generate().unwrap().serialize_der());
    let pair =
        CertifiedKey::new(vec![stolen], provider.key_provider.load_private_key(other_key.into()).unwrap());
    let tls =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = tls
        .with_root_certificates(roots)
        .with_client_cert_resolver(std::sync::Arc::new(SingleCertAndKey::from(pair)));
    let client = http::client(&gate.read("gate/ca.pem")).tls_backend_preconfigured(tls).build().unwrap();
    assert!(client.post(endpoint).form(&[("grant_type", "client_credentials")]).send().is_err());
    assert_has(&gate.audited(json!({"event": "connect"}))["reason"], "invalid peer certificate");
}
