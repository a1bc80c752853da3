//! Enterprise-Managed Authorization: an identity provider's grant for a token.

use breakgate_test_support::{
    keyed::{Jwt, Key, grant, send_bound},
    *,
};

use crate::issuer::{Issuer, JWT_BEARER};

struct Enterprise {
    issuer: Issuer,
    gate: Gate,
    client: Value,
    _debugger: Double,
}

impl Enterprise {
    fn start() -> Self {
        let (issuer, debugger) = (Issuer::start(), Double::like("x64dbg"));
        let rules = "rules = [{ claims = { email = '*@example.com' }, role = 'debugger' }]";
        let pinned = "[oauth.clients.public]\nclient_name = 'Public'";
        let gate = issuer.gate(&debugger, &format!("kind = 'id-jag'\nbearer = true\n{rules}\n{pinned}"));
        let metadata =
            json!({"grant_types": [JWT_BEARER], "token_endpoint_auth_method": "client_secret_post"});
        Self { client: browser::register(&gate, metadata).json(), issuer, gate, _debugger: debugger }
    }

    fn jwt(&self) -> Jwt {
        let jwt = self.issuer.jwt("u1", &self.gate.url).with_header("typ", "oauth-id-jag+jwt");
        jwt.with("client_id", self.client["client_id"].clone()).with("email", "alice@example.com")
    }

    fn redeem(&self, key: Option<&Key>, assertion: &str, more: &[(&str, &str)]) -> Answer {
        let [id, secret] =
            ["client_id", "client_secret"].map(|name| (name, self.client[name].as_str().unwrap()));
        grant(
            &self.gate,
            key,
            &[&[("grant_type", JWT_BEARER), ("assertion", assertion), id, secret], more].concat(),
        )
    }
}

#[test]
fn the_token_is_held_to_the_grants_resource_and_scope() {
    let corp = Enterprise::start();
    let (gate, place) = (&corp.gate, format!("{}/mcp/debugger", corp.gate.url));
    assert_has(gate.metadata(&gate.url[8..], "authorization_grant_profiles_supported"), "id-jag");
    let assertion = corp.issuer.sign(&corp.jwt().with("scope", "chat.read read").with("resource", &*place));
    let answer = corp.redeem(None, &assertion, &[]);
    assert_eq!(
        json!(["scope", "resource", "refresh_token"].map(|name| answer.json()[name].clone())),
        json!(["read", place, null])
    );
    let whole = gate.with_token(&answer.access_token());
    assert_eq!(whole.call("Echo", json!({})).status, 401);
    let agent = Mcp { url: place, ..whole };
    agent.call("Echo", json!({})).text();
    agent.call("StepInto", json!({})).is_unknown_tool();
    gate.audited(
        json!({"agent": "corp:alice@example.com", "on_behalf_of": "alice@example.com", "tool": "Echo"}),
    );

    corp.redeem(None, &assertion, &[("scope", "read control")]).is_oauth_error(400, "invalid_scope", "");
    corp.redeem(None, &assertion, &[("resource", &format!("{}/mcp/other", gate.url))]).is_oauth_error(
        400,
        "invalid_target",
        "",
    );
    assert_eq!(corp.redeem(None, &assertion, &[("scope", "mcp")]).json()["scope"], "read");

    gate.run(&["token", "revoke", "corp:alice@example.com"]).ok();
    let renamed = corp.issuer.sign(&corp.jwt().with("email", "a.new.name@example.com"));
    corp.redeem(None, &renamed, &[]).is_oauth_error(400, "invalid_grant", "unblock");
}

#[test]
fn a_grant_that_is_wrong_in_any_way_is_refused() {
    let corp = Enterprise::start();
    let (issuer, url) = (&corp.issuer, &corp.gate.url);
    let mut wrong = issuer.spoilt(&corp.jwt());
    let more = [
        (corp.jwt().with_header("typ", "JWT"), "no such issuer"),
        (corp.jwt().with("aud", format!("{url}/token")), "aud"),
        (corp.jwt().with("aud", json!([url, "https://other.test"])), "aud"),
        (corp.jwt().with("client_id", "public"), "another client's"),
        (corp.jwt().with("jti", Value::Null), "needs jti"),
        (corp.jwt().with("email_verified", false), "no rule"),
    ];
    wrong.extend(more.map(|(jwt, cause)| (issuer.sign(&jwt), cause)));
    for (assertion, cause) in wrong {
        corp.redeem(None, &assertion, &[]).is_oauth_error(400, "invalid_grant", cause);
    }
    let good = issuer.sign(&corp.jwt());
    corp.redeem(None, &good, &[("client_secret", "guess")]).is_oauth_error(401, "invalid_client", "secret");
    corp.redeem(None, &issuer.sign(&corp.jwt().with("scope", "chat.read")), &[]).is_oauth_error(
        400,
        "invalid_scope",
        "nothing",
    );
    corp.redeem(None, &issuer.sign(&corp.jwt().with("resource", "https://other.test/mcp")), &[])
        .is_oauth_error(400, "invalid_target", "");
    assert_eq!(corp.gate.with_token(&good).call("Echo", json!({})).status, 401);
    corp.redeem(None, &good, &[]).access_token();
}

#[test]
fn a_public_client_can_show_a_grant_again_only_with_the_same_key() {
    let (corp, key) = (Enterprise::start(), Key::default());
    let redeem =
        |key, assertion: &str| corp.redeem(key, assertion, &[("client_id", "public"), ("client_secret", "")]);
    let [plain, bound] = [(); 2].map(|()| corp.issuer.sign(&corp.jwt().with("client_id", "public")));
    redeem(None, &plain).access_token();
    redeem(None, &plain).is_oauth_error(400, "invalid_grant", "used before");
    for _ in 0..2 {
        send_bound(
            &corp.gate,
            &key,
            &redeem(Some(&key), &bound).access_token(),
            &http::call("Echo", json!({})),
        )
        .text();
    }
    redeem(None, &bound).is_oauth_error(400, "invalid_grant", "used before");
}
