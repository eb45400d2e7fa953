//! SQL that a user wrote, to be put in a statement of ours as one value of one row.
//!
//! Only its tokens are read here, so that every dialect's syntax passes. A PostgreSQL server then plans it, and refuses
//! the aggregates and set-returning functions that no list can know.

use sqlparser::{
    dialect::{Dialect, GenericDialect, PostgreSqlDialect},
    tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace},
};

pub const USE_A_LOGIC_RIVER: &str =
    "It may only use the columns of one row. For more, load the table as it is and transform it with a Logic River.";

const STATEMENTS: &str = "alter call comment copy create delete do drop grant insert merge revoke set truncate update";
const AGGREGATES: &str = "any_value approx_count_distinct array_agg avg bit_and bit_or bool_and bool_or collect_list \
    collect_set corr count count_if countif every group_concat json_agg json_object_agg jsonb_agg jsonb_object_agg \
    listagg max max_by median min min_by percentile_cont percentile_disc stddev string_agg sum variance";
const SET_RETURNING: &str = "arrayjoin explode flatten generate_series generate_subscripts json_array_elements \
    json_array_elements_text json_each json_each_text jsonb_array_elements jsonb_array_elements_text jsonb_each \
    jsonb_each_text posexplode regexp_matches regexp_split_to_table string_to_table unnest";
const UNSTEADY_WORDS: &str = "current_date current_time current_timestamp localtime localtimestamp";
const UNSTEADY_CALLS: &str = "clock_timestamp gen_random_uuid nextval now random statement_timestamp timeofday \
    transaction_timestamp txid_current uuidv4 uuidv7";

#[derive(Debug)]
pub struct Expression {
    /// Without comments.
    pub sql: String,
    /// The words that may name columns, as PostgreSQL folds them.
    pub names: Vec<String>,
    /// The functions that it calls, without their schemas.
    pub calls: Vec<String>,
    /// A word that makes its value depend on more than the row.
    pub volatile_word: Option<String>,
}

impl Expression {
    /// An error completes a sentence about the expression.
    pub fn parse(text: &str, is_postgres: bool) -> Result<Self, String> {
        let dialect: &dyn Dialect = if is_postgres { &PostgreSqlDialect {} } else { &GenericDialect };
        let tokens = Tokenizer::new(dialect, text).tokenize_with_location();
        let tokens = tokens.map_err(|error| format!("is not SQL: {error}."))?;
        let sql = without_comments(text, &tokens);
        let tokens: Vec<_> =
            tokens.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_))).collect();
        if let Some(what) = beyond_one_row(&tokens) {
            return Err(format!("holds {what}. {USE_A_LOGIC_RIVER}"));
        }
        check_form(&tokens)?;

        let mut expression = Self { sql, names: Vec::new(), calls: Vec::new(), volatile_word: None };
        for (at, token) in tokens.iter().enumerate() {
            let Token::Word(word) = token else { continue };
            let (name, is_call) = (bare(token), tokens.get(at + 1) == Some(&&Token::LParen));
            let is_unsteady =
                |name: &String| is_among(UNSTEADY_WORDS, name) || is_call && is_among(UNSTEADY_CALLS, name);
            expression.volatile_word = expression.volatile_word.take().or(name.clone().filter(is_unsteady));
            let list = if is_call { &mut expression.calls } else { &mut expression.names };
            list.push(name.unwrap_or_else(|| word.value.clone()));
        }
        Ok(expression)
    }
}

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// A word with no quotes, in lower case.
fn bare(token: &Token) -> Option<String> {
    match token {
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_ascii_lowercase()),
        _ => None,
    }
}

fn without_comments(text: &str, tokens: &[TokenWithSpan]) -> String {
    let (mut characters, mut place, mut sql) = (text.chars(), (1, 1), String::new());
    for TokenWithSpan { token, span } in tokens {
        let is_comment =
            matches!(token, Token::Whitespace(Whitespace::SingleLineComment { .. } | Whitespace::MultiLineComment(_)));
        while place < (span.end.line, span.end.column)
            && let Some(character) = characters.next()
        {
            place = if character == '\n' { (place.0 + 1, 1) } else { (place.0, place.1 + 1) };
            sql.extend((!is_comment).then_some(character));
        }
        sql.extend(is_comment.then_some(' '));
    }
    sql.trim().to_owned()
}

fn beyond_one_row(tokens: &[&Token]) -> Option<String> {
    let words: Vec<_> = tokens.iter().map(|token| bare(token).unwrap_or_default()).collect();
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    if tokens.contains(&&Token::SemiColon) {
        return Some("a semicolon, and so a second statement".into());
    }
    if let [first, second, ..] = words.as_slice()
        && is_among(STATEMENTS, first)
        && !(second.is_empty() || is_among("and at between collate ilike in is like not or similar", second))
    {
        return Some(format!("the statement {}", first.to_uppercase()));
    }
    if has("join") {
        return Some("a JOIN".into());
    }
    if has("select") || has("table") {
        return Some("a subquery (SELECT), which would join other rows".into());
    }
    if (1..tokens.len()).any(|at| words[at] == "over" && *tokens[at - 1] == Token::RParen) {
        return Some("a window function (OVER)".into());
    }
    let mut calls = words.iter().zip(tokens.iter().skip(1)).filter(|(_, next)| ***next == Token::LParen);
    calls.find_map(|(name, _)| {
        let kinds = [(AGGREGATES, "aggregate"), (SET_RETURNING, "set-returning function")];
        kinds.iter().find(|(list, _)| is_among(list, name)).map(|(_, kind)| format!("the {kind} {name}()"))
    })
}

/// It must not be able to close the parentheses that it is put in.
fn check_form(tokens: &[&Token]) -> Result<(), String> {
    let unbalanced = || "has parentheses that do not match.".to_owned();
    let mut open = Vec::new();
    for &token in tokens {
        match token {
            Token::LParen => open.push(Token::RParen),
            Token::LBracket => open.push(Token::RBracket),
            Token::RParen | Token::RBracket => drop(open.pop_if(|wanted| wanted == token).ok_or_else(unbalanced)?),
            Token::Comma if open.is_empty() => return Err("is a list, and must be one value.".into()),
            Token::Placeholder(name) if name.starts_with('$') => return Err(format!("holds the parameter {name}.")),
            _ => {}
        }
    }
    match (tokens.is_empty(), open.is_empty()) {
        (true, _) => Err("is empty.".into()),
        (_, false) => Err(unbalanced()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_text_but_for_its_comments() {
        let parsed =
            Expression::parse("Lower(\"É;\") /* a\n) */ || E'\\';--' -- b;\n|| $$)$$ || Qty --", true).unwrap();
        assert_eq!(
            parsed.sql.split_whitespace().collect::<Vec<_>>().join(" "),
            "Lower(\"É;\") || E'\\';--' || $$)$$ || Qty"
        );
        assert_eq!((parsed.names, parsed.calls), (vec!["É;".into(), "qty".into()], vec!["lower".into()]));
    }

    #[test]
    fn words_that_only_look_dangerous_pass() {
        for text in ["comment IS NULL", "count + \"select\"", "'sum(x); --'", "extract(day FROM at)", "ARRAY[a, b]"] {
            assert!(Expression::parse(text, true).is_ok(), "{text}");
        }
    }

    #[test]
    fn refuses_by_name() {
        for (text, name) in [
            ("1; DROP TABLE t", "second statement"),
            ("DROP TABLE t", "DROP"),
            ("a FROM t JOIN u ON true", "JOIN"),
            ("id IN (SELECT 1)", "subquery"),
            ("rank() OVER ()", "window"),
            ("1 + SUM (a)", "aggregate sum()"),
            ("pg_catalog.unnest(a)", "set-returning function unnest()"),
            ("true) OR (true", "parentheses"),
            ("a, b", "list"),
            ("$1", "parameter"),
            ("'open", "not SQL"),
            ("-- nothing", "empty"),
        ] {
            let refusal = Expression::parse(text, true).unwrap_err();
            assert!(refusal.contains(name), "{text}: {refusal}");
        }
    }
}
