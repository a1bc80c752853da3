//! The grants of callers that an outside issuer vouches for: workloads, ID-JAG, and client certificates.

use serde_json::Value;

use super::{
    Client, SCOPE, change_state,
    client::Proof,
    narrowing::{Narrowing, read_scope},
    token::TokenRequest,
    vouched::{OneTime, Vouched},
};
use crate::{
    clock,
    config::{Issuer, IssuerKind, IssuerProof},
    identity::{Binding, Jwt, Refusal},
    listener::ClientCertificate,
    store::{Invite, Kind},
};

pub const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const ID_JAG_TYPE: &str = "oauth-id-jag+jwt";

/// A JWT-SVID need not name its issuer, which is then its subject's trust domain.
fn issuer_of(claims: &Value) -> Option<&str> {
    let trust_domain = || {
        let subject = claims["sub"].as_str()?;
        let path = subject.strip_prefix("spiffe://")?.split_once('/')?.1;
        subject.strip_suffix(path)?.strip_suffix('/')
    };
    claims.get("iss").map_or_else(trust_domain, Value::as_str)
}

impl TokenRequest {
    /// Two profiles share this grant type. The `typ` and the issuer's kind choose one, and neither falls back.
    pub async fn jwt_bearer(&mut self) -> Result<Value, Refusal> {
        let text = self.form.get("assertion").ok_or(Refusal::BadRequest("assertion is missing"))?.to_owned();
        let jwt = Jwt::<Value>::parse(&text).ok_or(Refusal::BadGrant("the assertion is not a JWT"))?;
        let kind = match jwt.header.typ.as_deref() {
            Some(ID_JAG_TYPE) => IssuerKind::IdJag,
            None | Some("JWT" | "jwt" | "JOSE") => IssuerKind::Workload,
            Some(_) => return Err(Refusal::BadGrant("the assertion's typ is that of another kind of JWT")),
        };
        let (settings, url) = (self.gate.settings(), self.arrival.url.clone());
        let issuer = (settings.config.issuers.iter())
            .find(|issuer| issuer.kind == kind && Some(&*issuer.url) == issuer_of(jwt.unverified()))
            .ok_or(Refusal::BadGrant("the gate trusts no such issuer for an assertion of this typ"))?;
        if kind == IssuerKind::IdJag {
            let (vouched, one_time) = issuer.verify(jwt, |audiences| audiences == [url.issuer()]).await?;
            return self.id_jag(vouched, one_time).await;
        }

        let (vouched, one_time) =
            issuer.verify(jwt, |audiences| audiences.iter().any(|one| url.is_named_by(one))).await?;
        self.detail = Some(vouched.words());
        let mut terms = vouched.terms(Kind::Workload)?;
        let upstream = self.form.resource(&url)?;
        terms.scope = Narrowing::of_terms(&self.gate, &terms).scope(self.form.get("scope"))?;
        let binding = self.binding_for(issuer)?;
        self.spend(issuer, one_time, binding.as_ref().map(Binding::thumbprint)).await?;
        self.issue_to_outsider(terms, binding, upstream).await
    }

    async fn id_jag(&mut self, vouched: Vouched<'_>, one_time: OneTime) -> Result<Value, Refusal> {
        self.detail = Some(vouched.words());
        let (claims, url) = (&vouched.claims, self.arrival.url.clone());
        if !claims["jti"].is_string() || !claims["iat"].is_number() {
            return Err(Refusal::BadGrant("an ID-JAG needs jti and iat"));
        }
        let id =
            self.client.client_id.clone().ok_or(Refusal::BadClient("the client has to say who it is"))?;
        if claims["client_id"] != *id {
            return Err(Refusal::BadGrant("the ID-JAG is another client's"));
        }
        let client = Client::find(&self.gate, &url, &id).await.map_err(|cause| {
            self.detail = Some(cause);
            Refusal::BadClient(
                "the gate does not know this client; register it, or pin it under [oauth.clients]",
            )
        })?;
        let assertion = self.client.by_client(&self.gate, &url, &id, &client).await?;
        let mut terms = vouched.terms(Kind::IdJag)?;
        let upstream = match (claims.get("resource"), self.form.resource(&url)?) {
            (None, asked) => asked,
            (Some(granted), asked) => {
                let listed = breakgate_policy::one_or_more(granted);
                let mut ours = listed.iter().filter_map(|resource| url.read_resource(resource.as_str()?));
                let fitting = ours.find(|granted| granted.is_none() || asked.is_none() || *granted == asked);
                fitting.ok_or(Refusal::BadTarget)?.or(asked)
            }
        };
        let granted = claims.get("scope").map(|scope| read_scope(scope.as_str().unwrap_or_default(), true));
        let narrowing = Narrowing::of_terms(&self.gate, &terms).within(granted.transpose()?.flatten());
        terms.scope = narrowing.scope(self.form.get("scope"))?;
        let binding = self.binding_for(vouched.issuer)?;
        assertion.map_or(Ok(()), |assertion| self.gate.oauth.assertions.spend(&id, &assertion))?;
        self.spend(
            vouched.issuer,
            one_time,
            (client.proof != Proof::None).then_some(&*id).or(binding.as_ref().map(Binding::thumbprint)),
        )
        .await?;
        let mut answer = self.issue_to_outsider(terms, binding, upstream.clone()).await?;
        answer["resource"] = url.resource_of(upstream.as_deref()).into();
        Ok(answer)
    }

    fn binding_for(&self, issuer: &Issuer) -> Result<Option<Binding>, Refusal> {
        match self.possession(None)? {
            None if !issuer.allows_bearer => Err(Refusal::BadProof(
                "this grant needs a DPoP proof or a client certificate, unless its issuer has bearer = true in the gate's config",
            )),
            binding => Ok(binding),
        }
    }

    /// The JWT can be shown again only by its `holder`: a client or a key that has proved itself.
    async fn spend(&self, issuer: &Issuer, jwt: OneTime, holder: Option<&str>) -> Result<(), Refusal> {
        let holder = holder.map(String::from);
        let spend = change_state(&self.gate, move |store| {
            store.spend(jwt.digest, holder.as_deref(), clock::now(), jwt.until)
        });
        (issuer.is_reusable || spend.await?)
            .then_some(())
            .ok_or(Refusal::BadGrant("the assertion was used before"))
    }

    async fn issue_to_outsider(
        &mut self,
        terms: Invite,
        binding: Option<Binding>,
        upstream: Option<String>,
    ) -> Result<Value, Refusal> {
        let scope = terms.scope.clone().map_or(SCOPE.into(), String::from);
        let id = self.admit(terms, binding).await?;
        let mut answer = self.issue(&id, upstream.as_deref(), None)?;
        answer["scope"] = scope.into();
        Ok(answer)
    }

    /// `client_credentials`, where the certificate of the connection is the credential (RFC 8705).
    pub async fn by_certificate(&mut self, certificate: &ClientCertificate) -> Result<Value, Refusal> {
        let (settings, upstream) = (self.gate.settings(), self.form.resource(&self.arrival.url)?);
        let registry = self.gate.identity.registry();
        let enrolled = registry.agents().find(|agent| {
            agent.kind == Kind::Certificate
                && agent.is_operators()
                && agent.binding.as_ref() == Some(&certificate.binding)
        });
        if let Some(agent) = enrolled {
            self.agent = Some(agent.clone());
            if self.client.client_id.as_ref().is_some_and(|id| *id != agent.id && *id != agent.name) {
                return Err(Refusal::BadClient("the certificate is another client's"));
            }
            return self.issue(&agent.id, upstream.as_deref(), None);
        }
        let mut verdicts = settings.config.issuers.iter().filter_map(|issuer| match &issuer.proof {
            IssuerProof::Certificate(authority) => Some((issuer, authority.holder(&certificate.chain)?)),
            IssuerProof::Jwt(_) => None,
        });
        let vouched = match verdicts.next() {
            Some((issuer, Ok(holder))) => {
                issuer.vouches_for(holder).ok_or(Refusal::BadClient("the certificate names nobody"))?
            }
            Some((_, Err(error))) => {
                self.detail = Some(error.to_string());
                return Err(Refusal::BadClient(
                    "the certificate has expired by the gate's clock, or is not valid for clients",
                ));
            }
            None => {
                return Err(Refusal::BadClient(
                    "the certificate is not from this gate, nor from an authority in its config",
                ));
            }
        };
        self.detail = Some(vouched.words());
        let mut terms = vouched.terms(Kind::Certificate)?;
        terms.scope = Narrowing::of_terms(&self.gate, &terms).scope(self.form.get("scope"))?;
        self.issue_to_outsider(terms, Some(certificate.binding.clone()), upstream).await
    }
}
