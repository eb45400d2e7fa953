//! Quotes identifiers and literals, so that a user's text is never interpreted as SQL.

use crate::model::TableName;

pub fn ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Relies on `standard_conforming_strings`, which every session turns on. Replication commands use the same quoting.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn qualified(table: &TableName) -> String {
    format!("{}.{}", ident(&table.schema), ident(&table.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_cannot_be_closed_from_inside() {
        assert_eq!(literal(r"it's \'"), r"'it''s \'''");
        assert_eq!(qualified(&TableName::new("a.b", "c\"; --")), r#""a.b"."c""; --""#);
    }
}
