//! `tailrace sample`: prints a table's latest change events from the File Zone.

use serde_json::Value;

use super::{
    Failure, Outcome, print,
    subject::TableSelector,
    text::{Output, aligned, printable},
};
use crate::{
    model::{Position, metadata},
    worker::{Request, Sample},
};

const MAX_CELL_WIDTH: usize = 40;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    tables: TableSelector,
    /// The maximum number of events to show
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    limit: u16,
    /// The output format. json prints one object per line, and does not shorten values
    #[arg(short, long, default_value = "text")]
    output: Output,
}

pub async fn sample(options: Options) -> Outcome {
    let (subject, tables) = options.tables.one().await?;
    let [table] =
        tables.try_into().map_err(|_| Failure::Usage("Name one table, as in --table public.orders.".into()))?;
    subject.check_has_run()?;
    let Sample { columns, events } = subject.send(&Request::Sample { table, limit: options.limit.into() }).await?;
    let unchanged_index = columns.iter().position(|name| name == metadata::UNCHANGED);
    let is_unchanged = |event: &[Value], name: &str| {
        let unchanged = unchanged_index.and_then(|index| event.get(index)?.as_array());
        unchanged.is_some_and(|names| names.iter().any(|it| it == name))
    };
    if options.output == Output::Json {
        for event in &events {
            let is_shown = |(name, value): &(&String, &Value)| {
                !(is_unchanged(event, name) || *name == metadata::UNCHANGED && value.is_null())
            };
            print(Value::from_iter(
                columns.iter().zip(event).filter(is_shown).map(|(name, value)| (name, value.clone())),
            ));
        }
        return Ok(());
    }
    if events.is_empty() {
        tracing::info!("The File Zone has no recent events for this table.");
        return Ok(());
    }
    let is_shown = |name: &&String| ![metadata::UNCHANGED, metadata::TRANSACTION_ORDER].contains(&name.as_str());
    let row = |event: &Vec<Value>| {
        let cells = columns.iter().zip(event).filter(|(name, _)| is_shown(name));
        cells
            .map(|(name, value)| if is_unchanged(event, name) { "(unchanged)".into() } else { cell(name, value) })
            .collect()
    };
    let header = columns.iter().filter(is_shown).cloned().collect();
    print(aligned(&[header].into_iter().chain(events.iter().map(row)).collect::<Vec<_>>()));
    Ok(())
}

fn cell(name: &str, value: &Value) -> String {
    let time = |milliseconds| chrono::DateTime::from_timestamp_millis(milliseconds).unwrap_or_default();
    let text = match (name, value) {
        (metadata::LSN, _) => Position(value.as_u64().unwrap_or_default()).to_string(),
        (metadata::TS_MS, _) => format!("{:?}", time(value.as_i64().unwrap_or_default())),
        (_, Value::Null) => "NULL".into(),
        (_, Value::String(text)) => printable(&text[..text.floor_char_boundary(MAX_CELL_WIDTH * 8)]),
        (_, other) => other.to_string(),
    };
    if text.chars().count() > MAX_CELL_WIDTH { format!("{text:.0$}...", MAX_CELL_WIDTH - 3) } else { text }
}
