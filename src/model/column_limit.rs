//! Finds limits on single columns that a SQL condition implies, such as a first day in `at >= now() - interval '1 day'`.
//!
//! Only the source can evaluate its SQL, but any target can compare a number or a time with a constant. A limit may let
//! rows through that the condition excludes, and never excludes a row that matches. No I/O.

use sqlparser::{
    dialect::PostgreSqlDialect,
    tokenizer::{Token, Tokenizer},
};

use super::{ColumnKind, Value};

/// These words would make a comparison part of a larger test.
const NOT_IN_CONSTANTS: &str = "all and any asymmetric between in is isnull not notnull or some symmetric";

/// Every matching row has a value in this column, which is at least or at most `value`.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnLimit {
    /// The column's index in its table.
    pub index: usize,
    pub is_lower: bool,
    /// An expression in the source's SQL until the source has evaluated it, and then its value's text form.
    pub value: String,
}

impl ColumnLimit {
    /// `index_of` returns the index of the table's column with a name. The limits are inclusive, so that they still
    /// hold after their values are rounded to their columns' types.
    pub fn implied_by(condition: &str, index_of: impl Fn(&str) -> Option<usize>) -> Vec<Self> {
        let mut tokens = Tokenizer::new(&PostgreSqlDialect {}, condition).tokenize().unwrap_or_default();
        tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
        let column = |token: &Token| match token {
            Token::Word(word) if word.quote_style.is_some() => index_of(&word.value),
            Token::Word(word) => index_of(&word.value.to_ascii_lowercase()),
            _ => None,
        };
        let constant = |tokens: &[Token]| {
            let is_plain = |token: &Token| column(token).is_none() && may_be_in_constant(token);
            let texts: Vec<_> = tokens.iter().map(Token::to_string).collect();
            tokens.iter().all(is_plain).then(|| texts.join(" "))
        };
        let mut limits = Vec::new();
        for term in terms(&tokens) {
            let [name, operator, rest @ ..] = term else { continue };
            let Some(index) = column(name) else { continue };
            let (lower, upper) = match operator {
                Token::Gt | Token::GtEq => (constant(rest), None),
                Token::Lt | Token::LtEq => (None, constant(rest)),
                Token::Eq => (constant(rest), constant(rest)),
                _ if is_keyword(operator, "between") => {
                    let Some(and) = rest.iter().position(|token| is_keyword(token, "and")) else { continue };
                    constant(&rest[..and]).zip(constant(&rest[and + 1..])).unzip()
                }
                _ => continue,
            };
            limits.extend(lower.map(|value| Self { index, is_lower: true, value }));
            limits.extend(upper.map(|value| Self { index, is_lower: false, value }));
        }
        limits
    }

    /// Whether the source and every target order values of this kind alike.
    pub fn applies_to(kind: ColumnKind) -> bool {
        use ColumnKind::*;
        matches!(kind, Int16 | Int32 | Int64 | Date | Timestamp | TimestampTz)
    }

    pub fn operator(&self) -> &'static str {
        if self.is_lower { ">=" } else { "<=" }
    }

    /// Whether a value, in its text form, is certainly outside the limit.
    pub fn excludes(&self, kind: ColumnKind, text: Option<&str>) -> bool {
        let number = |text: &str| match Value::parse(kind, text.as_bytes(), &mut Vec::new()) {
            Ok(Value::Int16(number)) => Some(i64::from(number)),
            Ok(Value::Int32(number)) => Some(i64::from(number)),
            Ok(Value::Int64(number)) => Some(number),
            _ => None,
        };
        let Some(text) = text else { return true };
        let is_outside = |(value, limit)| if self.is_lower { value < limit } else { value > limit };
        number(text).zip(number(&self.value)).is_some_and(is_outside)
    }
}

/// Splits a condition into the terms that AND joins. There are none if a row can match without passing all of them.
fn terms(tokens: &[Token]) -> Vec<&[Token]> {
    let (mut terms, mut start) = (Vec::new(), 0);
    let (mut depth, mut is_in_between) = (0, false);
    for (at, token) in tokens.iter().enumerate() {
        match token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth -= 1,
            _ if depth > 0 => {}
            _ if is_keyword(token, "or") || is_keyword(token, "case") => return Vec::new(),
            _ if is_keyword(token, "between") => is_in_between = true,
            _ if is_keyword(token, "and") && is_in_between => is_in_between = false,
            _ if is_keyword(token, "and") => {
                terms.push(&tokens[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    terms.push(&tokens[start..]);
    terms
}

fn is_keyword(token: &Token, keyword: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword))
}

/// Allows only tokens that print as they were written.
fn may_be_in_constant(token: &Token) -> bool {
    use Token::*;
    match token {
        Word(word) => word.quote_style.is_none() && !NOT_IN_CONSTANTS.split(' ').any(|not| is_keyword(token, not)),
        SingleQuotedString(text) => !text.contains(['\'', '\\']),
        _ => matches!(token, Number(_, false) | LParen | RParen | Comma | Plus | Minus | Mul | Div | DoubleColon),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(condition: &str) -> Vec<String> {
        let names = ["id", "at", "Day"];
        let limits = ColumnLimit::implied_by(condition, |name| names.iter().position(|own| *own == name));
        limits.iter().map(|limit| format!("{} {} {}", names[limit.index], limit.operator(), limit.value)).collect()
    }

    #[test]
    fn each_comparison_with_a_constant_is_a_limit() {
        assert_eq!(limits("AT > now() - interval '1 day'"), ["at >= now ( ) - interval '1 day'"]);
        assert_eq!(limits("id BETWEEN 1 AND 9 AND (id = 3 OR true) AND id % 2 = 0"), ["id >= 1", "id <= 9"]);
        assert_eq!(limits("id NOT BETWEEN 1 AND id AND \"Day\" = '2030-01-01'").len(), 2);
    }

    #[test]
    fn a_comparison_that_a_matching_row_may_fail_is_no_limit() {
        for condition in [
            "id > 5 OR at IS NULL",
            "id > 5 AND true OR true",
            "NOT id > 5",
            "id > 5 IS NOT TRUE",
            "id > 5 - id",
            "id = ANY ('{1,2}')",
            "id BETWEEN SYMMETRIC 9 AND 1",
            "id BETWEEN 1 AND 9 IS FALSE",
            "id BETWEEN 1 AND 9 = false",
            "CASE WHEN true AND id > 5 AND true THEN false ELSE true END",
        ] {
            assert_eq!(limits(condition), [""; 0], "{condition}");
        }
    }

    #[test]
    fn a_value_that_cannot_be_compared_is_not_excluded() {
        let limit = ColumnLimit { index: 0, is_lower: true, value: "2030-01-02".into() };
        let texts = [Some("2030-01-01"), None, Some("2030-01-02"), Some("infinity"), Some("soon")];
        assert_eq!(texts.map(|text| limit.excludes(ColumnKind::Date, text)), [true, true, false, false, false]);
    }
}
