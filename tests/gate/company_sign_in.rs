//! Company sign-in, against a double of an OpenID provider.

use std::collections::BTreeMap;

use breakgate_test_support::{
    browser::{Flow, returned},
    keyed::Jwt,
    *,
};

use crate::issuer::Issuer;

const CONFIG: &str = "kind = 'sign-in'\nclient_id = 'gate'\nrules = [
    { claims = { groups = 'reversers' }, role = 'debugger' },
    { claims = { email = '*@example.com' }, role = 'viewer' },
]";

/// A browser that has approved the client, and is at the provider.
struct Away<'a> {
    flow: &'a Flow<'a>,
    issuer: &'a Issuer,
    asked: BTreeMap<String, String>,
    cookie: String,
}

fn choose(flow: &Flow<'_>, has_cookie: bool) -> Answer {
    let page = flow.open();
    assert_has(&page.answer.body, "Sign in with corp");
    let form = [("request", page.field("request")), ("token", page.field("token")), ("provider", "corp")];
    let request = flow.gate.client.post(format!("{}/authorize", flow.gate.url)).form(&form);
    Answer::of(if has_cookie { request.header("cookie", &page.cookie) } else { request })
}

impl<'a> Away<'a> {
    fn new(flow: &'a Flow<'a>, issuer: &'a Issuer) -> Self {
        let left = choose(flow, true);
        assert!(left.header("location").starts_with(&format!("{}/auth?", issuer.url)), "{left:?}");
        Self {
            flow,
            issuer,
            asked: returned(&left),
            cookie: left.header("set-cookie").split(';').next().unwrap().into(),
        }
    }

    fn id_token(&self) -> Jwt {
        self.issuer
            .jwt("u1", "gate")
            .with("nonce", &*self.asked["nonce"])
            .with("groups", json!(["staff", "reversers"]))
    }

    fn come_back(&self, id_token: &str, named_issuer: &str) -> Answer {
        let tokens = json!({"access_token": "provider's", "token_type": "Bearer", "id_token": id_token});
        self.issuer
            .server
            .on(move |request, peer| (request.target() == "/token").then(|| peer.json(&tokens)).is_some());
        let query = [("code", "c"), ("state", &self.asked["state"]), ("iss", named_issuer)];
        let url = http::url_with(&self.asked["redirect_uri"], &query);
        Answer::of(self.flow.gate.client.get(url).header("cookie", &self.cookie))
    }

    fn back_with(&self, id_token: &Jwt) -> Answer {
        self.come_back(&self.issuer.sign(id_token), &self.issuer.url)
    }
}

#[track_caller]
fn assert_stopped(answer: &Answer, cause: &str) {
    assert_eq!((answer.status, answer.header("location")), (403, ""), "{answer:?}");
    assert_has(answer.body.replace("&#39;", "'"), cause);
}

#[test]
fn groups_give_the_role_and_a_revoked_person_cannot_sign_in_again() {
    let (debugger, issuer) = (Double::like("x64dbg"), Issuer::start());
    let gate = issuer.gate(&debugger, CONFIG);
    let flow = Flow::new(&gate);
    let away = Away::new(&flow, &issuer);
    let back = returned(&away.back_with(&away.id_token()));
    assert_eq!(back["state"], flow.parameters["state"]);
    let exchange = issuer.server.requests().pop().unwrap();
    let verifier = exchange.body.split('&').find_map(|pair| pair.strip_prefix("code_verifier=")).unwrap();
    assert_eq!(keyed::hash(verifier), away.asked["code_challenge"]);

    let tokens = Answer::of(flow.exchange(&back["code"], &[])).json();
    let tokens = Answer::of(flow.refresh(&tokens, &[])).json();
    flow.agent(&tokens).call("StepInto", json!({})).text();
    let listed = &gate.json(&["token", "list"])[0];
    assert!((now()..=now() + 12 * 3600).contains(&listed["expires_at"].as_i64().unwrap()));
    gate.run(&["token", "extend", "corp:u1"]).fails_with("issuer");

    gate.run(&["token", "revoke", "corp:u1"]).ok();
    Answer::of(flow.refresh(&tokens, &[])).is_oauth_error(400, "invalid_grant", "revoked");
    let away = Away::new(&flow, &issuer);
    assert_stopped(&away.back_with(&away.id_token()), "unblock");
}

#[test]
fn an_id_token_that_is_wrong_in_any_way_signs_nobody_in() {
    let (debugger, issuer) = (Double::like("x64dbg"), Issuer::start());
    let gate = issuer.gate(&debugger, CONFIG);
    let flow = Flow::new(&gate);
    let away = Away::new(&flow, &issuer);
    for (id_token, cause) in issuer.spoilt(&away.id_token()) {
        assert_stopped(&away.come_back(&id_token, &issuer.url), cause);
    }
    let outsider = || away.id_token().with("groups", json!(["staff"])).with("email", "a@example.com");
    for (id_token, cause) in [
        (away.id_token().with("nonce", "another"), "another sign-in"),
        (away.id_token().with("aud", json!(["gate", "other"])), "aud"),
        (away.id_token().with("azp", "other"), "aud"),
        (away.id_token().with_header("typ", "oauth-id-jag+jwt"), "another kind"),
        (outsider(), "no rule"),
        (outsider().with("email_verified", false), "no rule"),
    ] {
        assert_stopped(&away.back_with(&id_token), cause);
    }
    for named in ["https://other.test", ""] {
        assert_stopped(&away.come_back(&issuer.sign(&away.id_token()), named), "not from it");
    }
    assert_eq!(gate.json(&["token", "list", "--all"]), json!([]));
    let as_grant = [
        ("grant_type", crate::issuer::JWT_BEARER),
        ("assertion", &issuer.sign(&away.id_token().with("aud", &*gate.url))),
    ];
    keyed::grant(&gate, None, &as_grant).is_oauth_error(400, "invalid_grant", "no such issuer");

    let wider = flow.with("scope", "mcp host");
    let away = Away::new(&wider, &issuer);
    let verified =
        away.id_token().with("groups", json!([])).with("email", "a@example.com").with("email_verified", true);
    let code = &returned(&away.back_with(&verified))["code"];
    flow.agent(&Answer::of(flow.exchange(code, &[])).json()).call("StepInto", json!({})).is_unknown_tool();
    assert_stopped(&away.back_with(&verified), "used before");
}

#[test]
fn only_the_browser_that_approved_the_client_can_finish() {
    let (debugger, issuer) = (Double::like("x64dbg"), Issuer::start());
    let gate = issuer.gate(&debugger, CONFIG);
    let flow = Flow::new(&gate);
    assert_stopped(&choose(&flow, false), "cookie");
    assert_eq!(issuer.server.connections(), 0);

    let (lure, victim) = (Away::new(&flow, &issuer), Away::new(&flow, &issuer));
    let (own_name, _) = lure.cookie.split_once('=').unwrap();
    for cookie in [
        String::new(),
        victim.cookie.clone(),
        format!("{own_name}={}", victim.cookie.split_once('=').unwrap().1),
    ] {
        let followed = Away { cookie, asked: lure.asked.clone(), ..victim };
        assert_stopped(&followed.back_with(&followed.id_token()), "another browser");
    }
}
