//! Variables into SQL, so that no value can end the literal or the name that holds it.
//!
//! Replacing `{{x}}` with a quoted value would turn `'{{x}}'` inside out. So the SQL is read first, and what a variable
//! becomes depends on the token in which it stands.

use sqlparser::{dialect::Dialect, tokenizer::Token};

use super::Syntax;
use crate::{
    api::logic::template::{Slot, fill, slots, tokens},
    logic::{
        compare::Number,
        failed,
        variable::{Scope, Variable},
    },
    model::Result,
};

/// With no scope, every variable is a sample.
pub fn render(sql: &str, lexer: &dyn Dialect, syntax: &dyn Syntax, scope: Option<&Scope>) -> Result<String> {
    let slots = slots(sql);
    if slots.is_empty() {
        return Ok(sql.to_owned());
    }
    let unreadable = |why| failed(format!("The SQL cannot be read: {why}"), "Look for a quote that is not closed.");
    let (mut rendered, mut copied) = (String::new(), 0);
    for (token, at) in tokens(sql, lexer).map_err(unreadable)? {
        let Some(slot) = slots.iter().find(|slot| at.contains(&slot.at.start) && at.start >= copied) else { continue };
        let has_escapes = sql[at.clone()].contains('\\') && lexer.supports_string_literal_backslash_escape();
        let quoted = |text: &str| {
            fill(text, |slot| scope.map_or(Ok("x".into()), |scope| scope.text(slot))).map(|text| syntax.text(&text))
        };
        let (text, end) = match token {
            Token::Whitespace(_) => continue,
            Token::LBrace => {
                let value = scope.map_or(Ok(Variable::Text("x".into())), |scope| scope.get(slot))?;
                (in_code(slot, &value, syntax)?, slot.at.end)
            }
            Token::SingleQuotedString(text) | Token::NationalStringLiteral(text) if !has_escapes => {
                (quoted(&text)?, at.end)
            }
            Token::DollarQuotedString(body) => (in_dollars(&render(&body.value, lexer, syntax, scope)?), at.end),
            _ => {
                let name = &slot.variable;
                return Err(failed(
                    format!("The variable {name} stands inside a quoted name, or a string with escapes"),
                    format!("Take it out of the quotes: {{{{{name}}}}} is a value, and {{{{{name} | name}}}} a name."),
                ));
            }
        };
        rendered += &sql[copied..at.start];
        // Or a letter before it would change the kind of string, and a quote would join two.
        rendered
            .extend(rendered.ends_with(|last: char| last.is_alphanumeric() || "'\"`&$_".contains(last)).then_some(' '));
        rendered += &text;
        copied = end;
    }
    Ok(rendered + &sql[copied..])
}

/// A list becomes its items with commas between, as `IN (...)` and a list of columns want it.
fn in_code(slot: &Slot, value: &Variable, syntax: &dyn Syntax) -> Result<String> {
    let items = if value.items().is_empty() { &[Variable::Null] } else { value.items() };
    let spell = |item: &Variable| match item {
        Variable::Text(name) | Variable::Number(name) if slot.filter.is_some() && !name.is_empty() => {
            Ok(syntax.name(name))
        }
        _ if slot.filter.is_some() => Err(failed(
            format!("The variable {} does not hold a name", slot.variable),
            "Give it text that is not empty.",
        )),
        Variable::Null => Ok("NULL".into()),
        Variable::Bool(truth) => Ok(syntax.truth(*truth)),
        // After a minus, a second one would begin a comment.
        Variable::Number(text) if Number::parse(text).is_some() => {
            Ok(if text.starts_with('-') { format!("({text})") } else { text.clone() })
        }
        Variable::Moment(kind, text) => Ok(syntax.moment(*kind, text)),
        other => Ok(syntax.text(&other.text())),
    };
    Ok(items.iter().map(spell).collect::<Result<Vec<_>>>()?.join(", "))
}

/// With a tag that nothing in the body ends.
fn in_dollars(body: &str) -> String {
    let mut tag = "$$".to_owned();
    while format!("{body}{tag}").find(&tag) != Some(body.len()) {
        tag.insert(1, 'q');
    }
    format!("{tag}{body}{tag}")
}

/// Without their semicolons. What cannot be read is one statement, for the target to judge.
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
        all => Err(failed(
            format!("With into, the SQL must be one query, and this has {} statements", all.len()),
            "Move the others into a step of their own.",
        )),
    }
}
