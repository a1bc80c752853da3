//! Makes valid JSON of a reply whose strings hold a target's raw bytes.

use std::{fmt::Write, sync::LazyLock};

use memchr::memmem::Finder;

/// Half a surrogate pair is valid to JSON's grammar, and still makes many clients drop the whole reply.
pub fn may_hold_surrogate(bytes: &[u8]) -> bool {
    static ESCAPE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br"\u"));
    ESCAPE.find_iter(bytes).any(|at| matches!(bytes[at + 2..], [b'd' | b'D', b'8'..=b'f', ..]))
}

/// A control character becomes its escape. A byte that is not UTF-8 becomes the four characters `\xNN`,
/// and half a surrogate pair the six of its escape, so that an analyst can still tell which it was.
/// Python's `NaN` and `Infinity` become strings.
pub fn repair(bytes: &[u8]) -> String {
    let mut out = String::with_capacity(bytes.len() + 64);
    let mut in_string = false;
    for chunk in bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).utf8_chunks() {
        let mut rest = chunk.valid();
        while let Some(next) = rest.chars().next() {
            let mut length = next.len_utf8();
            match next {
                '\\' if in_string => match escape_length(rest) {
                    Some(whole) => {
                        length = whole;
                        out.push_str(&rest[..length]);
                    }
                    None => out.push_str(r"\\"),
                },
                _ if in_string && next < ' ' => _ = write!(out, "\\u{:04x}", u32::from(next)),
                'N' | 'I' | '-'
                    if !in_string
                        && let Some(word) = ["NaN", "Infinity", "-Infinity"]
                            .into_iter()
                            .find(|word| rest.starts_with(word)) =>
                {
                    length = word.len();
                    let _ = write!(out, "\"{word}\"");
                }
                _ => {
                    in_string ^= next == '"';
                    out.push(next);
                }
            }
            rest = &rest[length..];
        }
        for byte in chunk.invalid() {
            let _ = write!(out, "\\\\x{byte:02x}");
        }
    }
    out
}

/// The length of the escape that `text` starts with, if it stands for a character.
fn escape_length(text: &str) -> Option<usize> {
    let unit = |text: &str| {
        let digits = text
            .strip_prefix(r"\u")?
            .get(..4)
            .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        u16::from_str_radix(digits, 16).ok()
    };
    match unit(text) {
        None => text[1..].starts_with(['"', '\\', '/', 'b', 'f', 'n', 'r', 't']).then_some(2),
        Some(0xd800..=0xdbff) => matches!(unit(&text[6..]), Some(0xdc00..=0xdfff)).then_some(12),
        Some(0xdc00..=0xdfff) => None,
        Some(_) => Some(6),
    }
}

#[cfg(test)]
mod tests {
    use super::repair;

    #[test]
    fn what_was_valid_stays_and_the_rest_can_be_recognised() {
        let sent =
            b"[\"\\ud83d\\ude00 \\\\ud800 \\udc80 \\ud83dx \\q \\\xff\x01 NaN\\\"\", NaN, -Infinity, -1]";
        let read: serde_json::Value = serde_json::from_str(&repair(sent)).unwrap();
        assert_eq!(
            read,
            serde_json::json!(["😀 \\ud800 \\udc80 \\ud83dx \\q \\\\xff\u{1} NaN\"", "NaN", "-Infinity", -1])
        );
    }
}
