//! The parameters of an OAuth request.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;

use crate::{
    identity::Refusal,
    listener::{PublicUrl, read_body},
};

const LARGEST_BODY: usize = 32 * 1024;
const BODY_TIME: Duration = Duration::from_secs(10);
const MOST_PARAMETERS: usize = 64;

pub async fn read_small_body(body: Body) -> Result<Bytes, Refusal> {
    read_body(body, LARGEST_BODY, BODY_TIME, |_| true)
        .await
        .map_err(|_| Refusal::BadRequest("the body is over 32 KiB, or did not arrive in 10 s"))
}

#[derive(Default)]
pub struct Form(Vec<(String, String)>);

impl Form {
    /// An empty value counts as none, and only `resource` may be repeated.
    pub fn parse(text: &[u8]) -> Result<Self, Refusal> {
        let mut form = Self(Vec::new());
        for (name, value) in url::form_urlencoded::parse(text).filter(|(_, value)| !value.is_empty()) {
            if (name != "resource" && form.get(&name).is_some()) || form.0.len() == MOST_PARAMETERS {
                return Err(Refusal::BadRequest("a parameter is repeated, or there are over 64"));
            }
            form.0.push((name.into_owned(), value.into_owned()));
        }
        Ok(form)
    }

    pub async fn read(body: Body) -> Result<Self, Refusal> {
        Self::parse(&read_small_body(body).await?)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// The upstream that `resource` names, or `None` for the whole gate. With several, the narrowest counts.
    pub fn resource(&self, url: &PublicUrl) -> Result<Option<String>, Refusal> {
        let mut named =
            self.0.iter().filter(|(name, _)| name == "resource").map(|(_, value)| url.read_resource(value));
        named.try_fold(None, |narrowest, next| match (narrowest, next) {
            (Some(one), Some(Some(other))) if one != other => Err(Refusal::BadTarget),
            (narrowest, next) => Ok(narrowest.or(next.ok_or(Refusal::BadTarget)?)),
        })
    }
}
