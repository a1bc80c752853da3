//! `/authorize`: the sign-in page, and the form that it sends back.
//!
//! The form carries the whole request, sealed to the browser's cookie. So the gate keeps nothing for a
//! sign-in that has only begun, and any number can run side by side.

use axum::{
    Extension,
    extract::{Request, State},
    response::{IntoResponse, Redirect, Response},
};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use url::{Position, Url};

use super::{
    Client, SCOPE, change_state,
    form::Form,
    page::{SignIn, Stopped, render},
    redirect,
    throttle::BROWSER_PAUSE,
};
use crate::{
    audit::Event,
    clock::{self, HOUR, Seconds},
    gate::GateRef,
    identity::{Code, Refusal},
    listener::Arrival,
    secret::{base64, from_base64, random_id},
    store::{Agent, SignedIn, Terms},
    text::{cut, printable},
};

const COOKIE: &str = "__Host-breakgate";
const FORM_LIFETIME: Seconds = HOUR;
const LONGEST_QUERY: usize = 12 * 1024;
pub(super) const START_AGAIN: &str = "Start the sign-in again from your client.";

/// A request whose client and redirect URI are good, so that an answer may go there.
pub(super) struct Asking {
    pub gate: GateRef,
    pub arrival: Arrival,
    pub query: String,
    parameters: Form,
    client_id: String,
    client: Client,
    redirect_uri: String,
    destination: Url,
}

pub async fn show(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Result<Response, Response> {
    let asking = Asking::read(gate, arrival, request.uri().query().unwrap_or_default().to_owned()).await?;
    asking.terms().map_err(|(code, cause)| asking.refuse(code, cause))?;
    let browser = cookie(request.headers()).map_or_else(random_id, String::from);
    let until = (clock::now() + FORM_LIFETIME).to_string();
    let token = format!(
        "{until}.{}",
        asking.gate.identity.registry().seal("form", &[&browser, &until, &asking.query])
    );
    let mut response = asking.page(StatusCode::OK, &token, None);
    let cookie = HeaderValue::try_from(format!("{COOKIE}={browser}; Secure; HttpOnly; SameSite=Lax; Path=/"));
    response.headers_mut().extend(cookie.ok().map(|cookie| (header::SET_COOKIE, cookie)));
    Ok(response)
}

pub async fn submit(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Result<Response, Response> {
    let (head, body) = request.into_parts();
    let refuse =
        |cause: &str| stop(&gate, &arrival, StatusCode::FORBIDDEN, format!("{cause} {START_AGAIN}"), None);
    let form = Form::read(body).await.map_err(|_| refuse("The form arrived damaged."))?;
    let browser = cookie(&head.headers)
        .ok_or_else(|| refuse("Your browser did not send this page's cookie; allow cookies for it."))?;
    let query = form
        .get("request")
        .and_then(from_base64)
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .unwrap_or_default();
    let (token, registry) = (form.get("token").unwrap_or_default(), gate.identity.registry());
    let is_ours = token.split_once('.').is_some_and(|(until, seal)| {
        registry.is_seal(seal, "form", &[browser, until, &query])
            && until.parse().is_ok_and(|until: Seconds| clock::now() < until)
    });
    if !is_ours {
        return Err(refuse("This form is too old, or was opened in another browser."));
    }

    let asking = Asking::read(gate.clone(), arrival.clone(), query).await?;
    let terms = asking.terms().map_err(|(code, cause)| asking.refuse(code, cause))?;
    if head.uri.query() == Some("cancel") {
        return Ok(Redirect::to(&asking.answer(&[("error", "access_denied")])).into_response());
    }
    let complain = |status, complaint: &str| {
        gate.audit.turned_away(Event::SignIn, None, complaint, arrival.peer);
        asking.page(status, token, Some(complaint))
    };
    if let Some(provider) = form.get("provider") {
        return super::company::leave(&asking, provider)
            .await
            .map_err(|cause| complain(StatusCode::BAD_GATEWAY, &printable(&cause)));
    }
    if gate.oauth.throttle.must_wait(browser) {
        return Err(complain(
            StatusCode::TOO_MANY_REQUESTS,
            &format!("Too many wrong codes. Wait {} seconds.", BROWSER_PAUSE.as_secs()),
        ));
    }
    let complaint = match form.get("code").and_then(Code::parse) {
        None => "A code has 20 letters and digits. Check that you copied all of it.",
        Some(invite) => {
            // Derived, so that a double click leads to the same code and does not spoil the first.
            let code = registry.seal("code", &[&invite.reveal(), token]);
            let stored_code = code.clone();
            let signed_in =
                change_state(&gate, move |store| store.sign_in(&invite, &stored_code, &terms, clock::now()))
                    .await;
            match signed_in
                .map_err(|failure| complain(StatusCode::INTERNAL_SERVER_ERROR, &failure.to_string()))?
            {
                SignedIn::Now(agent) => {
                    asking.record(&agent, None);
                    return Ok(asking.grant(&code));
                }
                SignedIn::Already => return Ok(asking.grant(&code)),
                SignedIn::InviteIsForJoin => "That code is for `breakgate join`. Make one with --browser.",
                SignedIn::NoSuchInvite => {
                    "That code is wrong, used, or over 10 minutes old. Check it, or make a new one."
                }
            }
        }
    };
    gate.oauth.throttle.wrong_guess(Some(browser)).await;
    Err(complain(StatusCode::BAD_REQUEST, complaint))
}

pub(super) fn cookies<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> {
    let pairs = headers
        .get_all(header::COOKIE)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(';'));
    pairs.filter_map(move |pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

fn cookie(headers: &HeaderMap) -> Option<&str> {
    cookies(headers, COOKIE).find(|value| from_base64(value).is_some_and(|bytes| bytes.len() == 16))
}

pub(super) fn stop(
    gate: &GateRef,
    arrival: &Arrival,
    status: StatusCode,
    advice: String,
    back: Option<String>,
) -> Response {
    gate.audit.turned_away(Event::SignIn, None, &advice, arrival.peer);
    render(status, &Stopped { advice: printable(&advice), back })
}

impl Asking {
    /// Until the client and its redirect URI are known to be good, an error is a page and never a redirect.
    pub async fn read(gate: GateRef, arrival: Arrival, query: String) -> Result<Self, Response> {
        let refuse = |advice: String| stop(&gate, &arrival, StatusCode::BAD_REQUEST, advice, None);
        let parameters = Form::parse(query.as_bytes()).ok().filter(|_| query.len() <= LONGEST_QUERY);
        let parameters = parameters.ok_or_else(|| {
            refuse(format!("The address is too long, or repeats a parameter. {START_AGAIN}"))
        })?;
        let client_id = parameters.get("client_id").map(String::from).ok_or_else(|| {
            refuse(format!(
                "A sign-in starts in your MCP client. Add {} to it as a server.",
                arrival.url.resource
            ))
        })?;
        let client = Client::find(&gate, &arrival.url, &client_id).await.map_err(refuse)?;
        let redirect_uri = match (parameters.get("redirect_uri"), &client.redirect_uris[..]) {
            (Some(asked), _) => asked.to_owned(),
            (None, [only]) => only.clone(),
            (None, _) => {
                return Err(refuse("The client did not say where to return. Update the client.".into()));
            }
        };
        let is_listed =
            client.redirect_uris.iter().any(|registered| redirect::matches(registered, &redirect_uri));
        let destination = redirect::parse(&redirect_uri).filter(|_| is_listed).ok_or_else(|| {
            refuse(format!(
                "The client asks to return to {}, which is not an address that it registered. Remove the server from the \
                 client and add it again, or update the client.",
                cut(&redirect_uri, 300)
            ))
        })?;
        Ok(Self { gate, arrival, query, parameters, client_id, client, redirect_uri, destination })
    }

    /// What the code will be bound to, or an OAuth error and its cause.
    pub fn terms(&self) -> Result<Terms, (&'static str, String)> {
        let get = |name| self.parameters.get(name);
        if get("response_type") != Some("code") {
            return Err(("unsupported_response_type", "response_type must be code".into()));
        }
        let challenge = get("code_challenge").map(|challenge| challenge.trim_end_matches('='));
        let challenge = challenge.filter(|text| {
            get("code_challenge_method") == Some("S256")
                && from_base64(text).is_some_and(|hash| hash.len() == 32)
        });
        let challenge =
            challenge.ok_or(("invalid_request", "a code_challenge with the method S256 is needed".into()))?;
        let upstream = self.parameters.resource(&self.arrival.url).map_err(|refusal: Refusal| {
            ("invalid_target", format!("{refusal}, {}", self.arrival.url.resource))
        })?;
        let wants_refresh =
            get("scope").is_some_and(|scope| scope.split(' ').any(|name| name == "offline_access"));
        Ok(Terms {
            upstream,
            client_id: self.client_id.clone(),
            client: self.client.clone(),
            redirect_uri: self.redirect_uri.clone(),
            challenge: challenge.to_owned(),
            wanted_key: get("dpop_jkt").map(String::from),
            scope: if wants_refresh { format!("{SCOPE} offline_access") } else { SCOPE.into() },
        })
    }

    /// The redirect URI with an answer, the client's `state`, and who is answering (RFC 9207).
    pub fn answer(&self, fields: &[(&str, &str)]) -> String {
        let mut url = self.destination.clone();
        let state = self.parameters.get("state").map(|state| ("state", state));
        url.query_pairs_mut()
            .extend_pairs(fields)
            .extend_pairs(state)
            .append_pair("iss", &self.arrival.url.origin);
        url.into()
    }

    /// 303, so that the browser does not post the invite on to the client.
    pub fn grant(&self, code: &str) -> Response {
        ([(header::CACHE_CONTROL, "no-store")], Redirect::to(&self.answer(&[("code", code)]))).into_response()
    }

    /// Anyone can register any site, so going there without a click would make this an open redirector.
    fn refuse(&self, code: &str, cause: String) -> Response {
        let back = self.answer(&[("error", code), ("error_description", &cause)]);
        let advice = format!(
            "The client's request is faulty: {cause}. Check the server's URL in the client, or update the client."
        );
        let page = stop(&self.gate, &self.arrival, StatusCode::BAD_REQUEST, advice, Some(back.clone()));
        if self.destination.scheme() == "http" { Redirect::to(&back).into_response() } else { page }
    }

    pub fn record(&self, agent: &Agent, more: Option<&str>) {
        let client = format!("{}, returning to {}", self.client_name(), self.redirect_uri);
        tracing::info!("{} signed in with the role {}, for {client}", agent.name, agent.role);
        let words = more.map_or(client.clone(), |more| format!("{client}; {more}"));
        self.gate.audit.admitted(Event::SignIn, agent, self.arrival.peer, Some(&words));
    }

    fn client_name(&self) -> String {
        if self.client.name.is_empty() {
            "A client with no name".into()
        } else {
            printable(&self.client.name)
        }
    }

    fn page(&self, status: StatusCode, token: &str, complaint: Option<&str>) -> Response {
        let (url, settings) = (&self.destination, self.gate.settings());
        let providers = settings.config.issuers.iter().filter(|issuer| issuer.sign_in.is_some());
        let page = SignIn {
            providers: providers.map(|issuer| issuer.name.as_str()).collect(),
            gate: self.arrival.url.authority(),
            client_name: self.client_name(),
            client_host: Url::parse(&self.client_id).ok().and_then(|id| id.host_str().map(String::from)),
            destination: [
                &url[..Position::BeforeHost],
                &url[Position::BeforeHost..Position::AfterPort],
                cut(&url[Position::AfterPort..], 120),
            ],
            is_local: redirect::is_local(url),
            request: &base64(&self.query),
            token,
            complaint,
        };
        render(status, &page)
    }
}
