//! The places in a text where variables stand: `{{x}}`, `{{row.column}}` and `{{x | name}}`.

use std::ops::Range;

use sqlparser::{
    dialect::Dialect,
    tokenizer::{Location, Token, Tokenizer},
};

use crate::model::{TableName, TablePattern};

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub at: Range<usize>,
    pub variable: String,
    pub field: Option<String>,
    /// What follows a `|`.
    pub filter: Option<String>,
}

/// Other braces, as in the array `'{{1,2},{3,4}}'`, are only text.
pub fn slots(text: &str) -> Vec<Slot> {
    let starts = text.match_indices('{').map(|(start, _)| start);
    starts.filter_map(|start| slot_at(text, start)).collect()
}

fn slot_at(text: &str, start: usize) -> Option<Slot> {
    let rest = text[start..].strip_prefix("{{")?;
    let length = rest.find(['{', '}']).filter(|&length| rest[length..].starts_with("}}"))?;
    let split = |text: &str, separator| match text.split_once(separator) {
        Some((first, second)) => (first.trim().to_owned(), Some(second.trim().to_owned())),
        None => (text.trim().to_owned(), None),
    };
    let (path, filter) = split(&rest[..length], '|');
    let (variable, field) = split(&path, '.');
    let is_slot = is_name(&variable) && field.iter().chain(&filter).all(|word| is_word(word));
    is_slot.then_some(Slot { at: start..start + length + 4, variable, field, filter })
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') && is_word(text)
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'))
}

/// The slot that is all of the text.
pub fn sole_slot(text: &str) -> Option<Slot> {
    slots(text).pop().filter(|slot| slot.at == (0..text.len()))
}

pub fn fill<E>(text: &str, mut value: impl FnMut(&Slot) -> Result<String, E>) -> Result<String, E> {
    let (mut filled, mut copied) = (String::new(), 0);
    for slot in slots(text) {
        filled += &text[copied..slot.at.start];
        filled += &value(&slot)?;
        copied = slot.at.end;
    }
    Ok(filled + &text[copied..])
}

/// Reads `schema.table` first and fills it in afterwards, so that a dot or a quote in a value is part of the name.
pub fn table_name<E>(text: &str, mut value: impl FnMut(&Slot) -> Result<String, E>) -> Result<Option<TableName>, E> {
    let mut values = Vec::new();
    let marked = fill(text, |slot| value(slot).map(|filled| values.push(filled)).map(|()| "\0".into()))?;
    let mut values = values.into_iter();
    let mut unmark = |part: &str| -> String {
        part.chars().map(|c| if c == '\0' { values.next().unwrap_or_default() } else { c.into() }).collect()
    };
    let table = marked.parse().ok().as_ref().and_then(TablePattern::exact);
    Ok(table.map(|table| TableName::new(unmark(&table.schema), unmark(&table.name))))
}

/// Each token with the bytes that it covers.
pub fn tokens(sql: &str, dialect: &dyn Dialect) -> Result<Vec<(Token, Range<usize>)>, String> {
    let tokens = Tokenizer::new(dialect, sql).tokenize_with_location().map_err(|error| error.to_string())?;
    let (mut characters, mut reached, mut offset) = (sql.chars(), Location::new(1, 1), 0);
    let covered = tokens.into_iter().map(|token| {
        let start = offset;
        while reached < token.span.end
            && let Some(character) = characters.next()
        {
            offset += character.len_utf8();
            reached = match character {
                '\n' => Location::new(reached.line + 1, 1),
                _ => Location::new(reached.line, reached.column + 1),
            };
        }
        (token.token, start..offset)
    });
    Ok(covered.collect())
}
