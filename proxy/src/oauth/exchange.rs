//! Delegation (RFC 8693): a token for a narrower one, or for a link by which a sub-agent joins.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{SCOPE, change_state, narrowing::Narrowing, token::TokenRequest};
use crate::{
    audit::Event,
    clock::{self, DAY, Seconds},
    identity::{Binding, Code, Refusal, Token},
    secret::from_base64,
    store::{Agent, INVITE_LIFETIME, ITSELF, Invite, Kind, Subject},
};

pub const EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
pub const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
/// The gate's own kind of token: the code of an invite.
pub const INVITE_CODE: &str = "urn:breakgate:token-type:invite";
const DEEPEST: usize = 3;
/// Starts the name of a delegate that is known by its own token, and not just by its parent's word.
const PROVED: &str = "agent=";

impl TokenRequest {
    /// The token in a parameter, if it is one of this gate's that still counts.
    fn presented(&self, parameter: &str) -> Result<(Token, Arc<Agent>), Refusal> {
        let kind = self.form.get(&format!("{parameter}_type"));
        let text = self.form.get(parameter).filter(|_| kind == Some(ACCESS_TOKEN));
        let text = text.ok_or(Refusal::BadRequest(
            "a subject or actor token needs the type access_token, and its type needs the token",
        ))?;
        let token = self.gate.identity.registry().verify(text);
        let token =
            token.ok_or(Refusal::BadRequest("the token to exchange is no access token of this gate"))?;
        let agent = self.standing(&token)?;
        Ok((token, agent))
    }

    fn standing(&self, token: &Token) -> Result<Arc<Agent>, Refusal> {
        let (registry, now) = (self.gate.identity.registry(), clock::now());
        let agent = token.check_time(now).and_then(|()| registry.standing(token, now).cloned());
        agent
            .map_err(|_| Refusal::BadRequest("the token to exchange has expired, or was revoked or replaced"))
    }

    /// The delegate's name, and its key if that is another than the caller's.
    fn actor(&self) -> Result<(String, Option<Binding>), Refusal> {
        let get = |name| self.form.get(name);
        if get("actor_token").or(get("actor_token_type")).is_some() {
            let (token, actor) = self.presented("actor_token")?;
            let binding =
                token.claims.cnf.ok_or(Refusal::BadRequest("an actor_token has to be bound to a key"))?;
            return Ok((format!("{PROVED}{}", actor.name.replace('/', "+")), Some(binding)));
        }
        let key = get("actor_jkt");
        if key.is_some_and(|key| from_base64(key).is_none_or(|hash| hash.len() != 32)) {
            return Err(Refusal::BadRequest("actor_jkt must be the SHA-256 thumbprint of a JWK"));
        }
        let name = match (get("actor_name"), key) {
            (Some(name), _) => name.to_owned(),
            (None, Some(key)) => format!("key-{key:.8}"),
            (None, None) => ITSELF.into(),
        };
        if name.len() > 256
            || name.starts_with(PROVED)
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:=+~".contains(c))
        {
            return Err(Refusal::BadRequest(
                "actor_name has up to 256 letters, digits and ._-@:=+~, and does not start with agent=",
            ));
        }
        Ok((name, key.map(|key| Binding::Key(key.into()))))
    }

    pub async fn exchange(&mut self) -> Result<Value, Refusal> {
        let (token, parent) = self.presented("subject_token")?;
        self.agent = Some(parent.clone());
        // Otherwise an exchange would strip the binding from a stolen token.
        let own_binding = self.possession(token.claims.cnf.as_ref())?;
        if parent.depth() >= DEEPEST {
            return Err(Refusal::BadRequest("this token is three delegations deep, which is the most"));
        }
        let held_for = self.gate.urls.upstream_of(&token.claims.aud).ok_or(Refusal::BadTarget)?;
        let upstream = self.form.resource(&self.arrival.url)?.or(held_for.map(String::from));
        let mut only: Vec<_> = [held_for, upstream.as_deref(), self.form.get("audience")]
            .into_iter()
            .flatten()
            .map(String::from)
            .collect();
        only.dedup();
        let mut narrowing = Narrowing::of_agent(&self.gate, &parent);
        only.iter().try_for_each(|name| narrowing.confine(name))?;
        let (name, actors_key) = self.actor()?;
        let terms = Invite {
            only,
            scope: narrowing.scope(self.form.get("scope"))?,
            on_behalf_of: parent.on_behalf_of.clone(),
            parent: Some(parent.id.clone()),
            counts_as_bearer: parent.counts_as_bearer || token.claims.cnf.is_none(),
            token_lifetime: parent.token_lifetime,
            ..Invite::new(&format!("{}/{name}", parent.name), &parent.role, Kind::Exchange)
        };
        let lifetime =
            self.form.get("lifetime").map(|text| text.parse::<u32>().ok().filter(|span| *span > 0));
        let lifetime = lifetime
            .map(|span| span.map(Seconds::from).ok_or(Refusal::BadRequest("lifetime is a number of seconds")))
            .transpose()?;
        let scope = terms.scope.as_ref().or(parent.scopes.last()).map_or(SCOPE.into(), ToString::to_string);
        let token_end = self.gate.identity.registry().end_of(&token, &parent);
        self.detail = Some(format!("delegated by the enrolment {}, with the scope {scope}", parent.id));
        let kind = self.form.get("requested_token_type").unwrap_or(ACCESS_TOKEN).to_owned();
        let mut answer = match &*kind {
            ACCESS_TOKEN => {
                // By account, since an outside caller has another enrolment for each key and scope.
                let chain = terms.name.split_once('/').unwrap_or_default().1.to_owned();
                let terms = Invite {
                    subject: Some(Subject { issuer: parent.account.clone(), name: chain }),
                    ..terms
                };
                let id = self.admit(terms, actors_key.or(own_binding)).await?;
                let end = lifetime.map_or(token_end, |span| token_end.min(clock::now() + span));
                self.standing(&token)?;
                self.issue(&id, upstream.as_deref(), Some(end))?
            }
            INVITE_CODE => {
                // Only an agent that could renew this token by itself has more time to give than the token has.
                let is_lasting =
                    parent.kind == Kind::Key || (parent.kind == Kind::Certificate && parent.is_operators());
                let latest_end = if is_lasting { parent.expires_at } else { token_end };
                let terms = Invite {
                    kind: Kind::Key,
                    lifetime: lifetime.or(Some(DAY)),
                    latest_end: Some(latest_end),
                    ..terms
                };
                let answer = self.invite(&parent, terms).await?;
                self.standing(&token)?;
                answer
            }
            _ => return Err(Refusal::BadRequest("requested_token_type must be that of an access token")),
        };
        (answer["issued_token_type"], answer["scope"]) = (kind.into(), scope.into());
        Ok(answer)
    }

    async fn invite(&self, parent: &Agent, terms: Invite) -> Result<Value, Refusal> {
        let (code, now) = (Code::generate(), clock::now());
        let left = terms.latest_end.unwrap_or(now) - now;
        let answer = json!({
            "access_token": code.reveal(),
            "token_type": "N_A",
            "expires_in": INVITE_LIFETIME.min(left),
            "enrolment_expires_in": terms.lifetime.unwrap_or(left).min(left),
        });
        let words = format!("made a link for {}, {}", terms.name, self.detail.as_deref().unwrap_or_default());
        change_state(&self.gate, move |store| store.add_invite(&code, &terms, now)).await?;
        self.gate.audit.admitted(Event::Grant, parent, self.arrival.peer, Some(&words));
        Ok(answer)
    }
}
