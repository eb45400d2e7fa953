//! Substitutes variables into SQL. No value may break out of the literal or the identifier that contains it.
//!
//! Simply replacing `{{x}}` with a quoted value would fail for `'{{x}}'`: the quotes would cancel out and leave the
//! value as code. So the SQL is tokenized first, and each value is escaped to suit the token that contains its
//! placeholder.

use sqlparser::{dialect::Dialect, tokenizer::Token};

use super::Syntax;
use crate::{
    api::logic::template::{Placeholder, fill, placeholders, tokens},
    logic::{
        compare::Number,
        step_failed,
        variable::{Scope, Variable},
    },
    model::Result,
};

/// Without a scope, every variable gets a sample value, which is enough to check the SQL before a run.
pub fn render(sql: &str, lexer: &dyn Dialect, syntax: &dyn Syntax, scope: Option<&Scope>) -> Result<String> {
    let placeholders = placeholders(sql);
    if placeholders.is_empty() {
        return Ok(sql.to_owned());
    }
    let unreadable = |why| step_failed(format!("Could not parse the SQL: {why}"), "Check for an unclosed quote.");
    let mut rendered = String::new();
    let mut copied = 0;
    for (token, at) in tokens(sql, lexer).map_err(unreadable)? {
        let Some(placeholder) =
            placeholders.iter().find(|placeholder| at.contains(&placeholder.at.start) && at.start >= copied)
        else {
            continue;
        };
        let has_escapes = sql[at.clone()].contains('\\') && lexer.supports_string_literal_backslash_escape();
        let quoted = |text: &str| {
            fill(text, |placeholder| scope.map_or(Ok("x".into()), |scope| scope.text(placeholder)))
                .map(|text| syntax.text(&text))
        };
        let (text, end) = match token {
            Token::Whitespace(_) => continue,
            Token::LBrace => {
                let value = scope.map_or(Ok(Variable::Text("x".into())), |scope| scope.get(placeholder))?;
                (render_unquoted(placeholder, &value, syntax)?, placeholder.at.end)
            }
            Token::SingleQuotedString(text) | Token::NationalStringLiteral(text) if !has_escapes => {
                (quoted(&text)?, at.end)
            }
            Token::DollarQuotedString(body) => (dollar_quote(&render(&body.value, lexer, syntax, scope)?), at.end),
            _ => {
                let name = &placeholder.variable;
                return Err(step_failed(
                    format!("The variable {name} is inside a quoted identifier or a string with escapes"),
                    format!(
                        "Remove the quotes: {{{{{name}}}}} is a value, and {{{{{name} | name}}}} is an identifier."
                    ),
                ));
            }
        };
        rendered += &sql[copied..at.start];
        // Without a space, a preceding letter would change the kind of string, and a preceding quote would join two.
        if rendered.ends_with(|last: char| last.is_alphanumeric() || "'\"`&$_".contains(last)) {
            rendered.push(' ');
        }
        rendered += &text;
        copied = end;
    }
    Ok(rendered + &sql[copied..])
}

/// Renders a placeholder that is outside any quotes. A list becomes comma-separated items, for `IN (...)` or a column
/// list.
fn render_unquoted(placeholder: &Placeholder, value: &Variable, syntax: &dyn Syntax) -> Result<String> {
    let items = if value.items().is_empty() { &[Variable::Null] } else { value.items() };
    let spell = |item: &Variable| match item {
        Variable::Text(name) | Variable::Number(name) if placeholder.filter.is_some() && !name.is_empty() => {
            Ok(syntax.name(name))
        }
        _ if placeholder.filter.is_some() => Err(step_failed(
            format!("The variable {} cannot be used as an identifier", placeholder.variable),
            "Set it to a string that is not empty.",
        )),
        Variable::Null => Ok("NULL".into()),
        Variable::Bool(boolean) => Ok(syntax.boolean(*boolean)),
        // A negative number needs parentheses, because after a minus sign its own sign would start a comment.
        Variable::Number(text) if Number::parse(text).is_some() => {
            Ok(if text.starts_with('-') { format!("({text})") } else { text.clone() })
        }
        Variable::Temporal(kind, text) => Ok(syntax.temporal(*kind, text)),
        other => Ok(syntax.text(&other.text())),
    };
    Ok(items.iter().map(spell).collect::<Result<Vec<_>>>()?.join(", "))
}

/// Wraps the body in dollar quotes, with a tag that nothing in the body can close.
fn dollar_quote(body: &str) -> String {
    let mut tag = "$$".to_owned();
    while format!("{body}{tag}").find(&tag) != Some(body.len()) {
        tag.insert(1, 'q');
    }
    format!("{tag}{body}{tag}")
}

/// Splits SQL into statements, without their semicolons. SQL that cannot be tokenized is returned as one statement, so
/// that the target reports the error.
pub fn statements<'a>(sql: &'a str, lexer: &dyn Dialect) -> Vec<&'a str> {
    let Ok(tokens) = tokens(sql, lexer) else { return vec![sql] };
    let statements = tokens.split(|(token, _)| *token == Token::SemiColon).filter_map(|tokens| {
        let mut words = tokens.iter().filter(|(token, _)| !matches!(token, Token::Whitespace(_))).map(|(_, at)| at);
        let first = words.next()?;
        Some(&sql[first.start..words.next_back().unwrap_or(first).end])
    });
    statements.collect()
}

pub fn sole_statement<'a>(sql: &'a str, lexer: &dyn Dialect) -> Result<&'a str> {
    match statements(sql, lexer).as_slice() {
        [only] => Ok(only),
        all => Err(step_failed(
            format!("A step with `into` must have exactly one query, but this one has {} statements", all.len()),
            "Move the other statements to a separate step.",
        )),
    }
}
