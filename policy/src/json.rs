//! JSON that means one thing: no repeated keys, and numbers kept as they were written.
//!
//! Upstreams disagree on which duplicate wins, and a float would round a 64-bit address, so
//! `serde_json::Value` can't carry a call from the decision to the debugger.

use std::{cell::Cell, collections::HashSet, fmt};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

pub const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Json {
    #[default]
    Null,
    Bool(bool),
    Number(String),
    String(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct JsonError(#[from] serde_json::Error);

impl Json {
    pub fn parse(text: &str) -> Result<Json, JsonError> {
        let mut parser = serde_json::Deserializer::from_str(text);
        let value = Strict { unread: &Cell::new(text), depth: 0 }.deserialize(&mut parser)?;
        parser.end()?;
        Ok(value)
    }

    pub fn object<const N: usize>(members: [(&str, Json); N]) -> Json {
        Json::Object(members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }

    pub fn get(&self, key: &str) -> Option<&Json> {
        self.members().iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Json> {
        let Json::Object(members) = self else { return None };
        members.iter_mut().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// Removes a member from an object.
    pub fn take(&mut self, key: &str) -> Option<Json> {
        let Json::Object(members) = self else { return None };
        let index = members.iter().position(|(name, _)| name == key)?;
        Some(members.remove(index).1)
    }

    /// Sets a member of an object, in its old place if it had one.
    pub fn set(&mut self, key: &str, value: Json) {
        let Json::Object(members) = self else { return };
        match members.iter_mut().find(|(name, _)| name == key) {
            Some(member) => member.1 = value,
            None => members.push((key.to_owned(), value)),
        }
    }

    /// An object's members; none for any other value.
    pub fn members(&self) -> &[(String, Json)] {
        if let Json::Object(members) = self { members } else { &[] }
    }

    /// An array's items; none for any other value.
    pub fn items(&self) -> &[Json] {
        if let Json::Array(items) = self { items } else { &[] }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Json::String(text) = self { Some(text) } else { None }
    }

    pub fn as_integer(&self) -> Option<i128> {
        if let Json::Number(digits) = self { digits.parse().ok() } else { None }
    }

    /// How many values it is made of, itself included.
    pub fn count_values(&self) -> usize {
        let inner = self.items().iter().chain(self.members().iter().map(|(_, value)| value));
        1 + inner.map(Json::count_values).sum::<usize>()
    }

    /// Puts every object's members in the order of their keys, so that equal values read the same.
    pub fn sort_keys(&mut self) {
        match self {
            Json::Array(items) => items.iter_mut().for_each(Json::sort_keys),
            Json::Object(members) => {
                members.sort_by(|a, b| a.0.cmp(&b.0));
                members.iter_mut().for_each(|(_, value)| value.sort_keys());
            }
            _ => {}
        }
    }

    /// Appends the compact form, which never holds a line break.
    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Json::Null => out.extend_from_slice(b"null"),
            Json::Bool(flag) => out.extend_from_slice(if *flag { b"true" } else { b"false" }),
            Json::Number(digits) => out.extend_from_slice(digits.as_bytes()),
            Json::String(text) => Json::write_string(text, out),
            Json::Array(items) => write_joined(out, *b"[]", items.iter(), Json::write),
            Json::Object(members) => {
                Json::write_members(members.iter().map(|(key, value)| (key.as_str(), value)), out)
            }
        }
    }

    /// Appends an object that has these members.
    pub fn write_members<'a>(members: impl Iterator<Item = (&'a str, &'a Json)>, out: &mut Vec<u8>) {
        write_joined(out, *b"{}", members, |(key, value), out| {
            Json::write_string(key, out);
            out.push(b':');
            value.write(out);
        });
    }

    pub fn write_string(text: &str, out: &mut Vec<u8>) {
        // Without an early exit the scan takes many bytes at a time, where serde_json's takes one.
        if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
            return serde_json::to_writer(out, text).expect("a Vec takes every write");
        }
        out.reserve(text.len() + 2);
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(128);
        self.write(&mut out);
        out
    }
}

fn write_joined<T>(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    parts: impl Iterator<Item = T>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.push(open);
    for (index, part) in parts.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(part, out);
    }
    out.push(close);
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_vec()))
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Json::String(text.to_owned())
    }
}

impl From<String> for Json {
    fn from(text: String) -> Self {
        Json::String(text)
    }
}

impl From<u64> for Json {
    fn from(number: u64) -> Self {
        Json::Number(number.to_string())
    }
}

/// For values in config files, where numbers have no spelling to keep.
impl<'de> serde::Deserialize<'de> for Json {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = serde_json::Value::deserialize(deserializer)?.to_string();
        Json::parse(&text).map_err(de::Error::custom)
    }
}

#[derive(Clone, Copy)]
struct Strict<'a> {
    /// The source after the last number that was visited.
    unread: &'a Cell<&'a str>,
    depth: usize,
}

impl Strict<'_> {
    /// The spelling of the number that the parser has just accepted. Numbers are visited in source
    /// order, so it is the next one outside a string.
    fn number(self) -> Json {
        let text = self.unread.get();
        let (mut in_string, mut escaped) = (false, false);
        let start = text.bytes().position(|byte| {
            in_string ^= byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            !in_string && matches!(byte, b'-' | b'0'..=b'9')
        });
        let text = &text[start.unwrap_or(text.len())..];
        let end = text.find(|c| !matches!(c, '0'..='9' | '-' | '+' | '.' | 'e' | 'E'));
        let (digits, rest) = text.split_at(end.unwrap_or(text.len()));
        self.unread.set(rest);
        Json::Number(digits.to_owned())
    }

    fn nested<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!("nesting is deeper than {MAX_DEPTH} levels")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Strict<'_> {
    type Value = Json;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Json, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Strict<'_> {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Json, E> {
        Ok(Json::Bool(flag))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Json, E> {
        Ok(self.number())
    }

    fn visit_u64<E>(self, _: u64) -> Result<Json, E> {
        Ok(self.number())
    }

    fn visit_f64<E>(self, _: f64) -> Result<Json, E> {
        Ok(self.number())
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Json, A::Error> {
        let inner = self.nested()?;
        let mut items = Vec::new();
        while let Some(item) = seq.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(Json::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Json, A::Error> {
        let inner = self.nested()?;
        let mut members = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            // A C parser ends the key there, and then sees a duplicate that we did not.
            if key.contains('\0') {
                return Err(de::Error::custom("a key holds a NUL character"));
            }
            members.push((key, map.next_value_seed(inner)?));
        }
        match repeated_key(&members) {
            Some(key) => Err(de::Error::custom(format_args!("duplicate key \"{key:.64}\""))),
            None => Ok(Json::Object(members)),
        }
    }
}

fn repeated_key(members: &[(String, Json)]) -> Option<&str> {
    const CHEAPER_TO_SCAN: usize = 16;
    let mut keys = members.iter().map(|(key, _)| key.as_str());
    if members.len() <= CHEAPER_TO_SCAN {
        let is_repeat =
            |&(index, key): &(usize, &str)| members[..index].iter().any(|(other, _)| other == key);
        return keys.enumerate().find(is_repeat).map(|(_, key)| key);
    }
    let mut seen = HashSet::with_capacity(members.len());
    keys.find(|key| !seen.insert(*key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_spelling() {
        let text = r#"{"a\"1":[18446744073709551615,"2\\",-0,true,1E5,false,0.10],"3":340282366920938463463374607431768211456}"#;
        assert_eq!(Json::parse(text).unwrap().to_string(), text);
    }

    #[test]
    fn strings_are_written_as_serde_json_writes_them() {
        for text in ('\0'..='\u{2100}').map(|c| format!("a{c}b")) {
            assert_eq!(Json::from(text.as_str()).to_vec(), serde_json::to_vec(&text).unwrap());
        }
    }

    #[test]
    fn ambiguous_documents_are_refused_with_the_cause() {
        let many: String = (0..40).map(|n| format!(r#""k{n}":0,"#)).collect();
        for (text, cause) in [
            (r#"{"a":1,"a":2}"#, "duplicate key \"a\""),
            (r#"[{"x":{"a":1,"\u0061":2}}]"#, "duplicate key \"a\""),
            (&format!(r#"{{{many}"k7":1}}"#), "duplicate key \"k7\""),
            (r#"{"a\u0000":1}"#, "NUL"),
            (r#""\ud800""#, "hex escape"),
            ("{} {}", "trailing"),
            (&"[".repeat(MAX_DEPTH + 1), "deeper"),
        ] {
            let error = Json::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
