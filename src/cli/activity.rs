//! `tailrace activity`: prints a River's activity log.

use serde_json::json;

use super::{
    Outcome, print,
    subject::RiverSelector,
    text::{Output, printable},
};
use crate::{
    model::{Activity, ActivityFilter, Severity, TablePattern},
    worker::Request,
    zone::ActivityPage,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub which: RiverSelector,
    /// Show only entries about this table or pattern
    #[arg(short, long, value_parser = TablePattern::parse_argument)]
    table: Option<TablePattern>,
    /// Show only entries by this author. Tailrace's own entries have the author `tailrace`
    #[arg(long)]
    author: Option<String>,
    /// Show only entries with these severities, separated by commas: Low, Medium, High, Critical
    #[arg(long, value_delimiter = ',', value_parser = parse_severity)]
    severity: Vec<Severity>,
    /// The output format. json prints one object per line
    #[arg(short, long, default_value = "text")]
    output: Output,
}

fn parse_severity(text: &str) -> Result<Severity, &'static str> {
    use Severity::*;
    let found = [Low, Medium, High, Critical].into_iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(text));
    found.ok_or("use Low, Medium, High or Critical")
}

pub async fn activity(options: Options) -> Outcome {
    let filter = ActivityFilter { table: options.table, author: options.author, severities: options.severity };
    if let Some(logic) = options.which.logic_river().await? {
        return logic.activity(&filter, options.output).await;
    }
    let subject = options.which.one().await?;
    let mut after = None;
    let mut found_any = false;
    loop {
        let page: ActivityPage = subject.send(&Request::Activity { filter: filter.clone(), after }).await?;
        found_any |= !page.entries.is_empty();
        let shown = show(&page.entries, options.output);
        match page.after.filter(|_| shown) {
            Some(next) => after = Some(next),
            None if found_any => return Ok(()),
            None => break,
        }
    }
    // The activity log can outlive the River's status, so a missing status is an error only if the log is empty too.
    let all: ActivityPage = subject.send(&Request::Activity { filter: ActivityFilter::default(), after: None }).await?;
    if all.entries.is_empty() { subject.check_has_run() } else { Ok(()) }
}

/// Prints the entries. Returns false if standard output has been closed.
pub fn show(entries: &[Activity], output: Output) -> bool {
    if output == Output::Json {
        return entries.iter().all(|entry| print(json!(entry)));
    }
    let row = |Activity { time, table, author, severity, message, .. }: &Activity| {
        let time = time.format("%FT%TZ").to_string();
        let table = table.as_deref().unwrap_or("-");
        vec![time, format!("{severity:?}"), printable(author), printable(table), printable(message)]
    };
    let header = ["TIME", "SEVERITY", "AUTHOR", "TABLE", "MESSAGE"].map(String::from).to_vec();
    entries.is_empty()
        || print(super::text::aligned(&[header].into_iter().chain(entries.iter().map(row)).collect::<Vec<_>>()))
}
