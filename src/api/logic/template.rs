//! Finds and fills the placeholders for variables in a text: `{{x}}`, `{{row.column}}` and `{{x | name}}`.

use std::ops::Range;

use sqlparser::{
    dialect::Dialect,
    tokenizer::{Location, Token, Tokenizer},
};

use crate::model::{TableName, TablePattern};

#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    /// The bytes of the text that the placeholder covers, including its braces.
    pub at: Range<usize>,
    pub variable: String,
    pub field: Option<String>,
    /// The word after a `|`.
    pub filter: Option<String>,
}

/// Returns the placeholders in order. Other braces, as in the array `'{{1,2},{3,4}}'`, are ordinary text.
pub fn placeholders(text: &str) -> Vec<Placeholder> {
    let starts = text.match_indices('{').map(|(start, _)| start);
    starts.filter_map(|start| placeholder_at(text, start)).collect()
}

fn placeholder_at(text: &str, start: usize) -> Option<Placeholder> {
    let rest = text[start..].strip_prefix("{{")?;
    let length = rest.find(['{', '}']).filter(|&length| rest[length..].starts_with("}}"))?;
    let split = |text: &str, separator| match text.split_once(separator) {
        Some((first, second)) => (first.trim().to_owned(), Some(second.trim().to_owned())),
        None => (text.trim().to_owned(), None),
    };
    let (path, filter) = split(&rest[..length], '|');
    let (variable, field) = split(&path, '.');
    let is_placeholder = is_name(&variable) && field.iter().chain(&filter).all(|word| is_word(word));
    is_placeholder.then_some(Placeholder { at: start..start + length + 4, variable, field, filter })
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') && is_word(text)
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'))
}

/// Returns the placeholder if the text consists of exactly one.
pub fn sole_placeholder(text: &str) -> Option<Placeholder> {
    placeholders(text).pop().filter(|placeholder| placeholder.at == (0..text.len()))
}

pub fn fill<E>(text: &str, mut value: impl FnMut(&Placeholder) -> Result<String, E>) -> Result<String, E> {
    let mut filled = String::new();
    let mut copied = 0;
    for placeholder in placeholders(text) {
        filled += &text[copied..placeholder.at.start];
        filled += &value(&placeholder)?;
        copied = placeholder.at.end;
    }
    Ok(filled + &text[copied..])
}

/// Parses `schema.table` before it fills in the values, so that a dot or a quote in a value becomes part of the name.
pub fn table_name<E>(
    text: &str,
    mut value: impl FnMut(&Placeholder) -> Result<String, E>,
) -> Result<Option<TableName>, E> {
    let mut values = Vec::new();
    let marked = fill(text, |placeholder| {
        values.push(value(placeholder)?);
        Ok("\0".into())
    })?;
    let mut values = values.into_iter();
    let mut unmark = |part: &str| -> String {
        part.chars().map(|c| if c == '\0' { values.next().unwrap_or_default() } else { c.into() }).collect()
    };
    let table = marked.parse().ok().as_ref().and_then(TablePattern::exact);
    Ok(table.map(|table| TableName::new(unmark(&table.schema), unmark(&table.name))))
}

/// Tokenizes SQL, and returns each token with the range of bytes that it covers.
pub fn tokens(sql: &str, dialect: &dyn Dialect) -> Result<Vec<(Token, Range<usize>)>, String> {
    let tokens = Tokenizer::new(dialect, sql).tokenize_with_location().map_err(|error| error.to_string())?;
    let mut characters = sql.chars();
    let mut reached = Location::new(1, 1);
    let mut offset = 0;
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
