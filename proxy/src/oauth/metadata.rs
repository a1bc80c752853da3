//! The documents under `/.well-known/` by which a client finds its way in.

use axum::{Extension, extract::State, response::Response};
use http::{StatusCode, Uri};
use serde_json::json;

use super::{EXCHANGE, JWT_BEARER, SCOPE};
use crate::{
    config::IssuerKind,
    gate::GateRef,
    identity::ALGORITHMS,
    listener::{Arrival, json_response},
};

/// RFC 9728.
pub async fn resource(Extension(arrival): Extension<Arrival>, uri: Uri) -> Result<Response, StatusCode> {
    // For any name, so that a stranger does not learn which debuggers there are.
    let resource = arrival
        .url
        .resource_at(uri.path().trim_start_matches("/.well-known/oauth-protected-resource"))
        .ok_or(StatusCode::NOT_FOUND)?;
    Ok(json_response(&json!({
        "resource": resource,
        "resource_name": "breakgate",
        "authorization_servers": [arrival.url.issuer()],
        "scopes_supported": [SCOPE],
        "bearer_methods_supported": ["header"],
        "dpop_signing_alg_values_supported": ALGORITHMS,
        "dpop_bound_access_tokens_required": false,
        "tls_client_certificate_bound_access_tokens": arrival.url.is_for_certificates,
    })))
}

/// RFC 8414.
pub async fn server(State(gate): State<GateRef>, Extension(arrival): Extension<Arrival>) -> Response {
    let (issuer, settings) = (&arrival.url.origin, gate.settings());
    let (trusts, for_certificates) = (
        |kind| settings.config.issuers.iter().any(|issuer| issuer.kind == kind),
        gate.urls.for_certificates(),
    );
    let mut methods = vec!["none", "client_secret_basic", "client_secret_post", "private_key_jwt"];
    methods.extend(for_certificates.map(|_| "tls_client_auth"));
    let mut grants = vec!["authorization_code", "refresh_token", "client_credentials", EXCHANGE];
    grants.extend((trusts(IssuerKind::Workload) || trusts(IssuerKind::IdJag)).then_some(JWT_BEARER));
    let algorithms = [&ALGORITHMS[..], &["RS256", "PS256"]].concat();
    let mut metadata = json!({
        "issuer": issuer,
        "authorization_endpoint": format!("{issuer}/authorize"),
        "token_endpoint": format!("{issuer}/token"),
        "registration_endpoint": format!("{issuer}/register"),
        "revocation_endpoint": format!("{issuer}/revoke"),
        "jwks_uri": format!("{issuer}/.well-known/jwks.json"),
        "scopes_supported": [SCOPE, "offline_access"],
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": grants,
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": methods,
        "token_endpoint_auth_signing_alg_values_supported": algorithms,
        "revocation_endpoint_auth_methods_supported": methods,
        "revocation_endpoint_auth_signing_alg_values_supported": algorithms,
        "dpop_signing_alg_values_supported": ALGORITHMS,
    });
    if trusts(IssuerKind::IdJag) {
        metadata["authorization_grant_profiles_supported"] =
            json!(["urn:ietf:params:oauth:grant-profile:id-jag"]);
    }
    if let Some(url) = for_certificates {
        metadata["mtls_endpoint_aliases"] = json!({"token_endpoint": format!("{}/token", url.origin), "revocation_endpoint": format!("{}/revoke", url.origin)});
    }
    let oauth = &settings.config.oauth;
    let flags = [
        ("tls_client_certificate_bound_access_tokens", for_certificates.is_some()),
        ("authorization_response_iss_parameter_supported", oauth.advertise_iss),
        ("client_id_metadata_document_supported", oauth.client_documents.is_advertised(&arrival.url)),
    ];
    flags.into_iter().filter(|(_, is_on)| *is_on).for_each(|(flag, _)| metadata[flag] = true.into());
    json_response(&metadata)
}

pub async fn keys(State(gate): State<GateRef>) -> Response {
    json_response(&gate.identity.registry().jwks())
}
