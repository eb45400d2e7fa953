//! Bytes into documents, however an editor saved them.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::Spanned;

/// Bounds the memory of a file whose aliases multiply it.
const MOST_NODES: usize = 2_000_000;

/// UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| "the file is not valid UTF-16. Save it as UTF-8.".to_owned())
    };
    let text = match bytes {
        [0xFF, 0xFE, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let line = bytes[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
            format!("line {line} is not valid UTF-8. Save the file as UTF-8.")
        })?,
    };
    // Files that were joined with `cat` keep a mark at the start of each.
    Ok(text.trim_start_matches('\u{FEFF}').replace("\n\u{FEFF}", "\n"))
}

/// Empty documents are left out.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    let json_stream = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>();
    match json_stream {
        // `jq` prints objects one after another, which is not YAML.
        Ok(objects) if objects.len() > 1 && objects.iter().all(Value::is_object) => Ok(objects),
        _ => parse(text),
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, String> {
    // A snippet of the file could show a password.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: MOST_NODES,
            max_nodes: MOST_NODES,
            max_events: 2 * MOST_NODES,
            max_aliases: MOST_NODES,
            max_anchors: MOST_NODES,
            max_merge_keys: MOST_NODES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 2 * MOST_NODES },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        if is_over_a_limit(&error) {
            format!("the file is beyond a limit on its size or nesting: {error}. Split it, or use fewer aliases.")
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

/// The line of `field`, such as `spec.tables[0].name`, or of the nearest thing around it.
pub fn line_of(text: &str, document: usize, field: &str) -> Option<u64> {
    let documents: Vec<Outline> = parse(text).ok()?;
    let mut outline = documents.get(document)?;
    let mut line = outline.0.first()?.line;
    for step in field.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        let Some(entry) = outline.0.iter().find(|entry| entry.name == step) else { break };
        (line, outline) = (entry.line, &entry.inner);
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
