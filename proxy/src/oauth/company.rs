//! Company sign-in: from the gate's page to a provider, and back at `/callback`.
//!
//! The browser leaves only once its user has approved this client. A sealed cookie then holds the request,
//! so the gate keeps nothing that a stranger could crowd out, and no other browser can finish the sign-in.

use axum::{
    Extension,
    extract::{Request, State},
    response::{IntoResponse, Redirect, Response},
};
use http::{HeaderValue, StatusCode, header};

use super::{
    authorize::{Asking, START_AGAIN, cookies, stop},
    change_state,
    form::Form,
    provider::{Provider, Trip},
};
use crate::{
    clock::{self, MINUTE, Seconds},
    gate::GateRef,
    identity::{Refusal, Registry},
    listener::Arrival,
    secret::{base64, from_base64, random_id},
    store::{Invite, Kind},
};

const COOKIE: &str = "__Host-breakgate-";
const TRIP_TIME: Seconds = 10 * MINUTE;
/// Browsers drop a longer one without a word.
const LONGEST_COOKIE: usize = 4000;

fn trip(registry: &Registry, arrival: &Arrival, state: &str) -> Trip {
    let derive = |purpose| registry.seal(purpose, &[state]);
    Trip {
        state: state.to_owned(),
        nonce: derive("nonce"),
        verifier: derive("verifier") + &derive("verifier's end"),
        returns_to: format!("{}/callback", arrival.url.origin),
    }
}

fn with_cookie(mut response: Response, state: &str, value: &str, lifetime: Seconds) -> Response {
    let cookie =
        format!("{COOKIE}{state}={value}; Secure; HttpOnly; SameSite=Lax; Path=/; Max-Age={lifetime}");
    response
        .headers_mut()
        .extend(HeaderValue::try_from(cookie).ok().map(|cookie| (header::SET_COOKIE, cookie)));
    response
}

/// For a form that has passed its checks. The error is for the person.
pub(super) async fn leave(asking: &Asking, name: &str) -> Result<Response, String> {
    let (settings, registry) = (asking.gate.settings(), asking.gate.identity.registry());
    let trip = trip(&registry, &asking.arrival, &random_id());
    let address = async { Provider::find(&settings.config.issuers, name).await?.address(&trip) };
    let address = address.await.map_err(|cause| format!("That provider can't be used: {cause}."))?;
    let held = base64(format!("{} {name} {}", clock::now() + TRIP_TIME, asking.query));
    if held.len() > LONGEST_COOKIE {
        return Err("This client's request is too long for a company sign-in. Use an invite code.".into());
    }
    let value = format!("{held}.{}", registry.seal("trip", &[&trip.state, &held]));
    Ok(with_cookie(Redirect::to(&address).into_response(), &trip.state, &value, TRIP_TIME))
}

pub async fn callback(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Result<Response, Response> {
    let ((head, _), registry) = (request.into_parts(), gate.identity.registry());
    let answer = Form::parse(head.uri.query().unwrap_or_default().as_bytes()).unwrap_or_default();
    let state = answer.get("state").unwrap_or_default();
    let open = |value: &str| {
        let (held, _) =
            value.split_once('.').filter(|(held, seal)| registry.is_seal(seal, "trip", &[state, held]))?;
        let held = String::from_utf8(from_base64(held)?).ok()?;
        let (until, rest) = held.split_once(' ')?;
        let (name, query) = rest.split_once(' ')?;
        (clock::now() < until.parse().ok()?).then(|| (name.to_owned(), query.to_owned()))
    };
    let Some((name, query)) = cookies(&head.headers, &format!("{COOKIE}{state}")).find_map(open) else {
        let advice =
            format!("This sign-in is over, is too old, or was started in another browser. {START_AGAIN}");
        return Err(stop(&gate, &arrival, StatusCode::FORBIDDEN, advice, None));
    };
    let asking = Asking::read(gate, arrival, query).await?;
    let response = arrive(&asking, &name, &answer, state).await.unwrap_or_else(|cause| {
        let back = asking.answer(&[("error", "access_denied")]);
        stop(
            &asking.gate,
            &asking.arrival,
            StatusCode::FORBIDDEN,
            format!("The sign-in with {name} failed: {cause}."),
            Some(back),
        )
    });
    Ok(with_cookie(response, state, "", 0))
}

async fn arrive(asking: &Asking, name: &str, answer: &Form, state: &str) -> Result<Response, String> {
    let (gate, settings) = (&asking.gate, asking.gate.settings());
    let terms = asking.terms().map_err(|(_, cause)| cause)?;
    let code = answer
        .get("code")
        .ok_or_else(|| format!("it answered {:.64}", answer.get("error").unwrap_or("nothing")))?;
    let trip = trip(&gate.identity.registry(), &asking.arrival, state);
    let provider = Provider::find(&settings.config.issuers, name).await?;
    let (vouched, id_token) = provider.redeem(&trip, code, answer.get("iss")).await?;
    let person = Invite {
        lifetime: vouched.issuer.sign_in.as_ref().map(|sign_in| sign_in.lifetime),
        needs_dpop: !vouched.issuer.allows_bearer,
        ..vouched.terms(Kind::Browser).map_err(|refusal| format!("{}, but {refusal}", vouched.words()))?
    };
    let (own_code, once) = (random_id() + &random_id(), crate::secret::sha256(state));
    let stored_code = own_code.clone();
    let sign_in = change_state(gate, move |store| {
        let now = clock::now();
        Ok(match store.spend(once, None, now, id_token.until.max(now + TRIP_TIME))? {
            true => store.sign_in_as(&person, &stored_code, &terms, now)?.ok_or(Refusal::Blocked),
            false => Err(Refusal::BadGrant("its answer was used before")),
        })
    });
    let agent = sign_in.await.flatten().map_err(|refusal| refusal.to_string())?;
    asking.record(&agent, Some(&vouched.words()));
    Ok(asking.grant(&own_code))
}
