//! A publicly trusted certificate for a gate with its own domain (RFC 8555). The gate proves the name
//! on its own TLS port (RFC 8737), so nothing else has to be open.

use std::{
    error::Error,
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use breakgate_certs::{Authority, Order, PublicCertificate, Resolver};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, HttpClient, Identifier, Key,
    NewOrder, OrderStatus, RetryPolicy,
};
use rustls::{ClientConfig, pki_types::PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use tokio::{net::TcpStream, time::sleep};

use crate::{config::Acme, store::Store, text::printable, wire};

const SETTING: &str = "acme";
const ORDER_TIME: Duration = Duration::from_secs(180);
/// Authorities allow only a few failures an hour.
const RETRY_PAUSES: [u64; 5] = [5, 60, 600, 1800, 3600];

#[derive(Default, Serialize, Deserialize)]
struct Kept {
    account_key: Vec<u8>,
    directory: String,
    key: Vec<u8>,
    chain_pem: String,
}

/// Serves the stored certificate, and gets a new one when there is none or two thirds of its life are over.
pub async fn keep_current(settings: &Acme, names: &[String], store: &Store, resolver: &Resolver) -> ! {
    let mut current = stored(settings, store).ok().flatten().filter(|certificate| certificate.covers(names));
    let mut failures = 0;
    loop {
        if let Some(certificate) = current.take() {
            resolver.serve_public(&certificate, names);
            // By the wall clock, which goes on while a VM is suspended.
            while SystemTime::now() < certificate.renew_at {
                sleep(Duration::from_secs(1)).await;
            }
        }
        let ordered = tokio::time::timeout(ORDER_TIME, order(settings, names, store, resolver)).await;
        resolver.end_challenges();
        match ordered.unwrap_or_else(|_| bail!("the authority took too long")) {
            Ok(certificate) => {
                tracing::info!("got a certificate for {} by ACME", names.join(", "));
                // With a clock far ahead each one looks old at once, which must not drain the account.
                failures = if certificate.renew_at > SystemTime::now() { 0 } else { RETRY_PAUSES.len() };
                resolver.serve_public(&certificate, names);
                current = Some(certificate);
            }
            Err(error) => {
                failures += 1;
                tracing::error!(
                    "ACME failed, and will be tried again: {}. The name must lead to this gate on port 443",
                    printable(&format!("{error:#}"))
                );
            }
        }
        if failures > 0 {
            sleep(Duration::from_secs(RETRY_PAUSES[failures.min(RETRY_PAUSES.len()) - 1])).await;
        }
    }
}

fn stored(settings: &Acme, store: &Store) -> Result<Option<PublicCertificate>> {
    let kept = store.setting::<Kept>(SETTING)?.filter(|kept| kept.directory == settings.directory);
    Ok(kept.map(|kept| PublicCertificate::new(&kept.chain_pem, &kept.key)).transpose()?)
}

async fn order(
    settings: &Acme,
    names: &[String],
    store: &Store,
    resolver: &Resolver,
) -> Result<PublicCertificate> {
    let mut kept: Kept = store.setting(SETTING)?.unwrap_or_default();
    if kept.account_key.is_empty() {
        kept.account_key = Authority::new_key()?;
        store.set_setting(SETTING, &kept)?;
    }
    let key = PrivatePkcs8KeyDer::from(kept.account_key.clone());
    let builder =
        Account::builder_with_http(Box::new(Https(Arc::new(breakgate_certs::public_client_config()?))));
    let (account, _) = builder
        .create_from_key((Key::from_pkcs8_der(key.clone_key())?, key.into()), settings.directory.clone())
        .await?;
    if let Some(email) = &settings.email {
        account.update_contacts(&[&format!("mailto:{email}")]).await?;
    }

    let identifiers: Vec<_> = names.iter().cloned().map(Identifier::Dns).collect();
    let mut order = account.new_order(&NewOrder::new(&identifiers)).await?;
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status != AuthorizationStatus::Valid {
            let mut challenge = authorization
                .challenge(ChallengeType::TlsAlpn01)
                .context("the authority does not offer tls-alpn-01")?;
            resolver.answer_challenge(
                &challenge.identifier().to_string(),
                challenge.key_authorization().digest().as_ref(),
            )?;
            challenge.set_ready().await?;
        }
    }
    let patience = RetryPolicy::new().timeout(ORDER_TIME / 2);
    if order.poll_ready(&patience).await? != OrderStatus::Ready {
        bail!("the authority could not confirm the name");
    }
    let Order { key, request } = Order::new(names)?;
    order.finalize_csr(&request).await?;
    let chain_pem = order.poll_certificate(&patience).await?;
    let certificate = PublicCertificate::new(&chain_pem, &key)?;
    store.set_setting(SETTING, &Kept { directory: settings.directory.clone(), key, chain_pem, ..kept })?;
    Ok(certificate)
}

/// A connection for each request, checked against the system's roots.
struct Https(Arc<ClientConfig>);

impl HttpClient for Https {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let trust = self.0.clone();
        let send = async move {
            let (head, body) = request.into_parts();
            let url = url::Url::parse(&head.uri.to_string())?;
            ensure!(url.scheme() == "https", "an ACME URL is not https");
            let stream =
                TcpStream::connect((url.host_str().unwrap_or_default(), url.port().unwrap_or(443))).await?;
            let request = Request::from_parts(head, Full::new(body.collect().await?.to_bytes()));
            let mut reply = wire::send_once_over_tls(stream, trust, &url, request).await?;
            let body = reply.bytes(1 << 20).await.map_err(|cause| anyhow!(cause))?;
            anyhow::Ok(BytesResponse { parts: reply.head, body: Box::new(body) })
        };
        Box::pin(async {
            send.await
                .map_err(|error| instant_acme::Error::Other(Box::<dyn Error + Send + Sync>::from(error)))
        })
    }
}
