//! What a token is bound to.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

use crate::secret::{base64, sha256};

/// As JSON it is a token's `cnf` claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binding {
    /// The thumbprint of a key that signs a proof for each request (RFC 9449).
    #[serde(rename = "jkt")]
    Key(String),
    /// The hash of the certificate that the TLS connection was made with (RFC 8705).
    #[serde(rename = "x5t#S256")]
    Certificate(String),
}

impl Binding {
    pub fn to_certificate(der: &[u8]) -> Self {
        Self::Certificate(base64(sha256(der)))
    }

    pub fn thumbprint(&self) -> &str {
        let (Self::Key(thumbprint) | Self::Certificate(thumbprint)) = self;
        thumbprint
    }
}

impl ToSql for Binding {
    fn to_sql(&self, place: Assign<'_>) -> rusqlite::Result<()> {
        serde_json::json!(self).to_string().to_sql(place)
    }
}

impl FromSql for Binding {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(|_| FromSqlError::InvalidType)
    }
}
