//! Conditions on what an outside issuer says of a caller.

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

/// Every caller of an issuer has these, so they tell none from another.
const SAME_FOR_ALL: [&str; 7] = ["iss", "aud", "exp", "nbf", "iat", "jti", "email_verified"];

/// All of its claims have to match. It can't be empty.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "IndexMap<String, Value>")]
pub struct Claims(Vec<(String, Vec<Pattern>)>);

#[derive(Clone, Debug)]
enum Pattern {
    Is(Value),
    StartsWith(String),
    EndsWith(String),
}

impl Pattern {
    fn new(written: &Value) -> Result<Self, &'static str> {
        let text = match written {
            Value::String(text) => text,
            Value::Bool(_) | Value::Number(_) => return Ok(Self::Is(written.clone())),
            _ => {
                return Err(
                    "takes text, a number, true or false, or a list of those; name a nested claim as \"/outer/inner\"",
                );
            }
        };
        // `repo:acme*` would also admit `repo:acme-of-a-stranger`.
        let is_edge = |c: char| matches!(c, '/' | ':' | '@' | '.');
        match text.split('*').collect::<Vec<_>>()[..] {
            [""] => Err("is empty"),
            [_] => Ok(Self::Is(written.clone())),
            [start, ""] if start.ends_with(['/', ':']) => Ok(Self::StartsWith(start.into())),
            ["", end] if end.starts_with(is_edge) => Ok(Self::EndsWith(end.into())),
            _ => Err(
                "can have one `*`, at its end after `/` or `:`, or at its start before `@`, `.`, `/` or `:`, as in \"repo:acme/*\" or \"*@example.com\"",
            ),
        }
    }

    fn matches(&self, value: &Value) -> bool {
        match self {
            Self::Is(wanted) => wanted == value,
            Self::StartsWith(start) => value.as_str().is_some_and(|text| text.starts_with(start)),
            Self::EndsWith(end) => value.as_str().is_some_and(|text| text.ends_with(end)),
        }
    }
}

/// A claim that is a list, or one value in its place.
pub fn one_or_more(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn find<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    if name.starts_with('/') { claims.pointer(name) } else { claims.get(name) }
}

impl TryFrom<IndexMap<String, Value>> for Claims {
    type Error = String;

    fn try_from(written: IndexMap<String, Value>) -> Result<Self, String> {
        if written.keys().all(|name| SAME_FOR_ALL.contains(&name.trim_start_matches('/'))) {
            return Err("these claims would admit everyone who has a token from the issuer; name one such as `sub` or `groups`".into());
        }
        let compile = |(name, values): (String, Value)| {
            let patterns: Result<Vec<_>, _> = one_or_more(&values).iter().map(Pattern::new).collect();
            match patterns {
                Ok(patterns) if !patterns.is_empty() => Ok((name, patterns)),
                wrong => Err(format!("the claim `{name}` {}", wrong.err().unwrap_or("has an empty list"))),
            }
        };
        written.into_iter().map(compile).collect::<Result<_, _>>().map(Self)
    }
}

impl Claims {
    /// A list, on either side, matches if one of its items does.
    pub fn match_all_in(&self, claims: &Value) -> bool {
        self.0.iter().all(|(name, patterns)| {
            let values = find(claims, name).map_or(&[][..], one_or_more);
            values.iter().any(|value| patterns.iter().any(|pattern| pattern.matches(value)))
        })
    }

    pub fn are_all_in(&self, claims: &Value) -> bool {
        self.0.iter().all(|(name, _)| find(claims, name).is_some())
    }
}
