use clap::Args;

use super::{Failure, ManifestOptions, Outcome, print};
use crate::{
    model::{Finding, Reason},
    worker::{self, PlannedTable},
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    manifests: ManifestOptions,
    /// Also list the tables and columns that would be made
    #[arg(long)]
    plan: bool,
}

pub async fn check(options: Options) -> Outcome {
    let mut reasons = Vec::new();
    for local in options.manifests.workspace().rivers()? {
        let plan = local.plan()?;
        print(format_args!("River {}", local.name()));
        let findings = worker::check(&plan).await;
        let calculates =
            plan.tables.iter().flat_map(|table| &table.shape.columns).any(|rule| rule.expression.is_some());
        let (planned, refused) =
            if options.plan || calculates { worker::preview(&plan).await } else { Default::default() };
        for Finding { subject, outcome } in findings.into_iter().chain(refused) {
            match outcome {
                Ok(found) => print(format_args!("  ok      {subject}: {found}")),
                Err(error) if error.reason == Reason::CostlyExtract => {
                    print(format_args!("  warning {subject}: {error}"))
                }
                Err(error) => {
                    reasons.push(error.reason);
                    print(format_args!("  FAILED  {subject}: {error}"))
                }
            };
        }
        planned.iter().filter(|_| options.plan).for_each(show);
    }
    let summary = format!("{} of the checks failed", reasons.len());
    match reasons.as_slice() {
        [] => Ok(()),
        reasons if reasons.contains(&Reason::InvalidSpec) => Err(Failure::WrongCall(summary)),
        _ => Err(Failure::Failed(summary)),
    }
}

fn show(table: &PlannedTable) {
    print(format_args!("\n  {} -> {}: {}", table.source, table.target, table.notes.join(", ")));
    let names = table.columns.iter().map(|column| column.name.chars().count()).max().unwrap_or(0);
    let types = table.columns.iter().map(|column| column.sql_type.len()).max().unwrap_or(0);
    for column in &table.columns {
        print(format!("    {:names$}  {:types$}  {}", column.name, column.sql_type, column.origin).trim_end());
    }
}
