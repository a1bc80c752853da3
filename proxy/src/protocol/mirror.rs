//! The headers that repeat parts of a modern request's body. Whoever reads the body checks them against it.

use base64::{Engine, engine::general_purpose::STANDARD};
use breakgate_policy::Json;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::VERSION_HEADER;

pub const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");
const WRAPPER: (&str, &str) = ("=?base64?", "?=");
/// Servers take about a hundred headers, and a `HeaderMap` panics at some tens of thousands.
const MOST_MARKED: usize = 64;

/// Headers, each with the value that the body gives it, or `None` if it has to be absent.
#[derive(Default)]
pub struct Mirrored(Vec<(HeaderName, Option<Json>)>);

/// An argument that a tool's schema marks with `x-mcp-header`.
#[derive(Clone)]
pub struct Marked {
    header: HeaderName,
    path: Vec<String>,
}

impl Marked {
    /// `None` if the schema uses the keyword wrongly, or too often. Such a tool is not to be offered.
    pub fn in_tool(definition: &Json) -> Option<Vec<Self>> {
        fn collect(schema: &Json, path: &[String], found: &mut Vec<Marked>) -> Option<()> {
            if let Some(name) = schema.get("x-mcp-header") {
                let header: HeaderName =
                    format!("mcp-param-{}", name.as_str().filter(|name| !name.is_empty())?).parse().ok()?;
                let is_scalar = matches!(schema.get("type")?.as_str()?, "string" | "integer" | "boolean");
                (found.len() < MOST_MARKED).then_some(())?;
                (is_scalar && !path.is_empty() && found.iter().all(|other| other.header != header))
                    .then_some(())?;
                found.push(Marked { header, path: path.to_vec() });
            }
            let properties = schema.get("properties").map_or(&[][..], Json::members);
            properties.iter().try_for_each(|(name, inner)| {
                collect(inner, &[path, std::slice::from_ref(name)].concat(), found)
            })
        }
        let mut found = Vec::new();
        definition
            .get("inputSchema")
            .map_or(Some(()), |schema| collect(schema, &[], &mut found))
            .map(|()| found)
    }
}

impl Mirrored {
    /// The member of `params` that `Mcp-Name` repeats.
    pub fn name_key(method: &str) -> Option<&'static str> {
        match method {
            "tools/call" | "prompts/get" => Some("name"),
            "resources/read" => Some("uri"),
            "tasks/get" | "tasks/update" | "tasks/cancel" => Some("taskId"),
            _ => None,
        }
    }

    pub fn of_request(version: &str, method: &str, name: Option<&str>) -> Self {
        let name = name.map(|name| (NAME_HEADER, Some(name.into())));
        Self(
            [(VERSION_HEADER, Some(version.into())), (METHOD_HEADER, Some(method.into()))]
                .into_iter()
                .chain(name)
                .collect(),
        )
    }

    pub fn with_arguments(mut self, marked: &[Marked], arguments: &Json) -> Self {
        let value = |marked: &Marked| {
            marked
                .path
                .iter()
                .try_fold(arguments, |within, key| within.get(key))
                .filter(|value| **value != Json::Null)
        };
        self.0.extend(marked.iter().map(|marked| (marked.header.clone(), value(marked).cloned())));
        self
    }

    /// Text that could do anything in a header goes in base64.
    pub fn write(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.0 {
            let Some(text) = value.as_ref().map(as_text) else { continue };
            let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
                && text.trim() == text
                && unwrap(&text).is_none();
            let text =
                if is_plain { text } else { format!("{}{}{}", WRAPPER.0, STANDARD.encode(text), WRAPPER.1) };
            headers.extend(HeaderValue::try_from(text).ok().map(|value| (name.clone(), value)));
        }
    }

    /// The error names the header that is missing, repeated, malformed or different.
    pub fn check(&self, headers: &HeaderMap) -> Result<(), String> {
        let agrees = |(name, wanted): &&(HeaderName, Option<Json>)| {
            let mut sent = headers.get_all(name).iter().map(|value| {
                let text = value.to_str().ok()?.trim();
                unwrap(text).map_or(Some(text.to_owned()), |encoded| {
                    String::from_utf8(STANDARD.decode(encoded).ok()?).ok()
                })
            });
            match (sent.next(), sent.next(), wanted) {
                (None, _, None) => true,
                (Some(Some(sent)), None, Some(wanted @ Json::Number(_))) => {
                    sent == as_text(wanted)
                        || sent.parse().is_ok_and(|sent: i128| wanted.as_integer() == Some(sent))
                }
                (Some(Some(sent)), None, Some(wanted)) => sent == as_text(wanted),
                _ => false,
            }
        };
        self.0.iter().find(|header| !agrees(header)).map_or(Ok(()), |(name, _)| {
            Err(format!("the header {name} is missing, or differs from the body"))
        })
    }
}

fn as_text(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn unwrap(text: &str) -> Option<&str> {
    text.strip_prefix(WRAPPER.0)?.strip_suffix(WRAPPER.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_cannot_ask_for_more_headers_than_a_request_holds() {
        let marked = |count| {
            let property = |index: usize| {
                let name = index.to_string();
                (name.clone(), Json::object([("type", "string".into()), ("x-mcp-header", name.into())]))
            };
            let schema = Json::object([("properties", Json::Object((0..count).map(property).collect()))]);
            Marked::in_tool(&Json::object([("inputSchema", schema)])).map(|marked| marked.len())
        };
        assert_eq!((marked(MOST_MARKED), marked(MOST_MARKED + 1)), (Some(MOST_MARKED), None));
    }
}
