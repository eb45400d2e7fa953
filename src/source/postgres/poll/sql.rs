//! The queries of a poll. No I/O.

use std::time::Duration;

use crate::{
    model::{Cursor, CursorBound, ExtractMode, Table, TrackedTable},
    postgres::{ident, literal, qualified},
};

const DEFAULT_DELAY: Duration = Duration::from_millis(500);

/// Lets a user's query, and the functions that a view calls, find their tables as in the role's own sessions.
pub const DEFAULT_SEARCH_PATH: &str = "SET LOCAL search_path TO DEFAULT";

/// The whole table, for a FROM clause.
pub fn relation(tracked: &TrackedTable) -> String {
    let table = &tracked.table;
    match &table.extract.query {
        Some(query) => subquery(query),
        None if tracked.fingerprint.leaf(table.source_id).is_some() => format!("ONLY {}", qualified(&table.name)),
        None => qualified(&table.name),
    }
}

/// The line breaks are needed, because the query may end in a comment.
pub fn subquery(query: &str) -> String {
    format!("(\n{}\n) AS query", query.trim_end_matches(|c: char| c == ';' || c.is_whitespace()))
}

/// The condition for the rows that a poll from this cursor reads. It may be NULL for the other rows.
pub fn unread(table: &Table, cursor: &Cursor) -> String {
    let (extract, bound) = (&table.extract, &cursor.settled);
    let by_time = extract.timestamp_column.as_deref().map(ident).map(|column| match extract.mode {
        // Many tables leave this column NULL until a row's first update.
        ExtractMode::DeltaTimestamp => format!("{} OR {column} IS NULL", from_time(&column, bound)),
        _ => from_time(&column, bound),
    });
    let by_count = (!extract.incrementing_columns.is_empty()).then(|| beyond_count(table, bound));
    let by_columns = by_time.into_iter().chain(by_count).reduce(|time, count| format!("{time} OR {count}"));
    let by_transaction = cursor.transaction_horizon.map(written_since);
    format!("({}) AND {}", by_columns.as_deref().unwrap_or("true"), by_transaction.as_deref().unwrap_or("true"))
}

/// A row holds only the low 32 bits of its transaction's id, so ids are compared by their distance from the horizon.
pub fn written_since(horizon: i64) -> String {
    format!(
        "(xmin::text::int8 - {horizon}) & 4294967295 < (SELECT txid_snapshot_xmax(txid_current_snapshot()) - {horizon})"
    )
}

/// Selects the highest timestamp minus the delay, and the highest incrementing values. NULL leaves the bound as it is.
pub fn highest(tracked: &TrackedTable, bound: &CursorBound) -> String {
    let (table, from) = (&tracked.table, relation(tracked));
    let time = table.extract.timestamp_column.as_ref().map_or("NULL::text".into(), |name| {
        let (column, delay) = (ident(name), tracked.options.delay.unwrap_or(DEFAULT_DELAY).as_micros());
        let earlier = bound.timestamp.as_deref().map_or("NULL".into(), literal);
        // Rows dated in the future are ignored, or the cursor would skip everything that is written before that date.
        format!(
            "(SELECT greatest(max({column}) - interval '{delay} microseconds', {earlier})::text FROM {from}
              WHERE {} AND {column} <= now())",
            from_time(&column, bound)
        )
    });
    let columns = |suffix: &str| list(&table.extract.incrementing_columns, |name| format!("{}{suffix}", ident(name)));
    let count = if table.extract.incrementing_columns.is_empty() {
        "NULL::text[]".into()
    } else {
        format!(
            "(SELECT ARRAY[{}] FROM (SELECT {} FROM {from} WHERE {} ORDER BY {} LIMIT 1) highest)",
            columns("::text"),
            columns(""),
            beyond_count(table, bound),
            columns(" DESC")
        )
    };
    format!("SELECT {time}, {count}")
}

fn from_time(column: &str, bound: &CursorBound) -> String {
    bound.timestamp.as_ref().map_or("true".into(), |time| format!("{column} >= {}", literal(time)))
}

fn beyond_count(table: &Table, bound: &CursorBound) -> String {
    let columns = list(&table.extract.incrementing_columns, ident);
    bound.incrementing.as_ref().map_or("true".into(), |values| format!("({columns}) > ({})", list(values, literal)))
}

fn list(items: &[String], form: impl Fn(&str) -> String) -> String {
    items.iter().map(|item| form(item)).collect::<Vec<_>>().join(", ")
}
