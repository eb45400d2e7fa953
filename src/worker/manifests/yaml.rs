//! Decodes a manifest file into YAML documents, and finds the line of a field for error messages.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::Spanned;

/// Limits the memory that a file can take when its aliases are expanded.
const MAX_NODES: usize = 2_000_000;

/// Decodes UTF-8, or the encoding that a byte-order mark names. Bytes that do not decode are an error.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    // YAML allows no NUL, and the parser's error would not name the usual cause.
    if text.contains('\0') {
        return Err("the file contains NUL bytes. It may be UTF-16 without a byte-order mark. Save it as UTF-8.".into());
    }
    if had_errors {
        let line = text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count() + 1;
        return Err(format!("line {line} is not valid {}. Save the file as UTF-8.", encoding.name()));
    }
    // Files that were joined with `cat` keep a byte-order mark at the start of each.
    Ok(text.trim_start_matches('\u{FEFF}').replace("\n\u{FEFF}", "\n"))
}

/// Parses the documents of a file, leaving out empty ones. JSON is read as YAML.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    parse(text)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, String> {
    // A snippet of the file could show a password.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: MAX_NODES,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
            max_merge_keys: MAX_NODES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 2 * MAX_NODES },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        if is_over_a_limit(&error) {
            format!("the file exceeds a limit on size or nesting: {error}. Split it, or use fewer aliases.")
        } else if text.trim_start().starts_with('{') {
            // `jq` prints objects one after another, which is not YAML.
            format!("not valid YAML: {error}. If the file has several JSON objects, put a line with --- between them.")
        } else {
            format!("not valid YAML: {error}")
        }
    })
}

fn is_over_a_limit(error: &serde_saphyr::Error) -> bool {
    use serde_saphyr::Error::*;
    match error {
        AliasError { error, .. } => is_over_a_limit(error),
        other => {
            matches!(other, Budget { .. } | AliasReplayLimitExceeded { .. } | AliasReplayStackDepthExceeded { .. })
        }
    }
}

/// The line of `field`, such as `spec.tables[0].name`. If the field is absent, the line of its nearest parent.
pub fn line_of(text: &str, document: usize, field: &str) -> Option<u64> {
    let documents: Vec<Outline> = parse(text).ok()?;
    let mut outline = documents.get(document)?;
    let mut line = outline.0.first()?.line;
    for segment in field.split(['.', '[', ']']).filter(|segment| !segment.is_empty()) {
        let Some(entry) = outline.0.iter().find(|entry| entry.name == segment) else { break };
        line = entry.line;
        outline = &entry.inner;
    }
    Some(line)
}

/// The keys and list items of a document, each with its line.
#[derive(Default)]
struct Outline(Vec<Entry>);

struct Entry {
    name: String,
    line: u64,
    inner: Outline,
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push(Entry { name: self.0.len().to_string(), line: item.referenced.line(), inner: item.value });
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = fields.next_entry::<Spanned<String>, Self>()? {
            self.0.push(Entry { name: key.value, line: key.referenced.line(), inner });
        }
        Ok(self)
    }
}
