//! What an outside issuer says of a caller, and the role that it leads to.

use breakgate_certs::Holder;
use serde_json::{Value, json};

use crate::{
    clock::{self, DAY, MINUTE, Seconds},
    config::{Issuer, IssuerKind, IssuerProof},
    identity::{CLOCK_LEEWAY, Jwt, Refusal},
    secret::sha256,
    store::{Invite, Kind, Subject},
    text::cut,
};

const LONGEST_JWT_LIFE: Seconds = DAY;
const EXPIRY_LEEWAY: Seconds = MINUTE / 2;

/// Claims that an issuer is known to have made. Only a check of its signature gives one.
pub struct Vouched<'a> {
    pub issuer: &'a Issuer,
    pub claims: Value,
    pub subject: String,
}

/// A JWT that must not be used twice.
pub struct OneTime {
    pub digest: [u8; 32],
    pub until: Seconds,
}

impl Issuer {
    /// Checks all that every kind of JWT needs. `is_for_us` judges its audiences.
    pub async fn verify(
        &self,
        jwt: Jwt<'_, Value>,
        is_for_us: impl Fn(&[&str]) -> bool,
    ) -> Result<(Vouched<'_>, OneTime), Refusal> {
        let IssuerProof::Jwt(keys) = &self.proof else { return Err(Refusal::UnsupportedGrant) };
        let is_signed = keys.have_signed(&jwt).await.map_err(|_| Refusal::IssuerDown)?;
        let (claims, now) = (jwt.unverified(), clock::now());
        let time = |name: &str| claims[name].as_f64().map(|time| time as Seconds);
        let is_ahead =
            |name| claims.get(name).is_some() && time(name).is_none_or(|time| time > now + CLOCK_LEEWAY);

        let cause =
            match (claims["sub"].as_str().filter(|subject| (1..=1024).contains(&subject.len())), time("exp"))
            {
                _ if !is_signed => {
                    "the JWT's signature or algorithm is wrong, or its key is not the issuer's"
                }
                _ if !is_for_us(&jwt.audiences()) => "the JWT's aud is not this gate",
                (None, _) | (_, None) => "the JWT needs sub and exp",
                (_, Some(end)) if end < now - EXPIRY_LEEWAY => "the JWT has expired by the gate's clock",
                (_, Some(end))
                    if end > now + LONGEST_JWT_LIFE + CLOCK_LEEWAY || is_ahead("nbf") || is_ahead("iat") =>
                {
                    "the JWT is for the future of the gate's clock, or lasts over a day"
                }
                (Some(subject), Some(end)) => {
                    let vouched =
                        Vouched { issuer: self, subject: subject.to_owned(), claims: claims.clone() };
                    return Ok((vouched, OneTime { digest: jwt.digest(), until: end + EXPIRY_LEEWAY }));
                }
            };
        Err(Refusal::BadGrant(cause))
    }

    /// For a certificate that this issuer's authority has verified.
    pub fn vouches_for(&self, holder: Holder) -> Option<Vouched<'_>> {
        let first =
            |wanted: &str| holder.names.iter().find(|(kind, _)| *kind == wanted).map(|(_, name)| name);
        // All of a SPIFFE domain's certificates can have one distinguished name.
        let subject = first("uri")
            .or(first("cn").map(|_| &holder.distinguished_name))
            .or(first("email"))
            .or(first("dns"))?;
        let mut claims = json!({"sub": subject});
        for (kind, _) in &holder.names {
            claims[*kind] = holder
                .names
                .iter()
                .filter(|(other, _)| other == kind)
                .map(|(_, name)| name.as_str())
                .collect();
        }
        Some(Vouched { issuer: self, subject: subject.clone(), claims })
    }
}

impl Vouched<'_> {
    /// For the audit log.
    pub fn words(&self) -> String {
        format!("{} vouches for {}", self.issuer.url, cut(&self.subject, 1024))
    }

    /// The enrolment that the first matching rule gives.
    pub fn terms(&self, kind: Kind) -> Result<Invite, Refusal> {
        let (issuer, mut claims) = (self.issuer, self.claims.clone());
        // At some providers anyone can type any address. A grant or a certificate has no flag for it.
        let is_verified = match claims.get("email_verified") {
            Some(flag) => *flag == true || flag == "true",
            None => matches!(issuer.kind, IssuerKind::IdJag | IssuerKind::Certificates),
        };
        if !is_verified {
            claims["email"] = Value::Null;
        }
        let rule = issuer.rules.iter().find(|rule| rule.claims.match_all_in(&claims));
        let rule = rule
            .ok_or(Refusal::BadGrant("no rule of the gate's gives this caller a role; ask its operator"))?;
        let person = claims["email"].as_str().unwrap_or(&self.subject);
        let mut plain =
            cut(person, 96).replace(|c: char| !c.is_ascii_alphanumeric() && !"._-@:=/".contains(c), "_");
        if plain != person {
            // So that revoking one name does not hit another that reads the same.
            plain = format!("{plain}~{}", hex::encode(&sha256(person)[..3]));
        }
        Ok(Invite {
            only: rule.only.iter().cloned().collect(),
            on_behalf_of: Some(cut(person, 128).to_owned()),
            subject: Some(Subject { issuer: issuer.url.clone(), name: self.subject.clone() }),
            token_lifetime: issuer.token_lifetime,
            ..Invite::new(&format!("{}:{}", issuer.name, plain.replace('/', "+")), &rule.role, kind)
        })
    }
}
