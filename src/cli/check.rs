use super::{
    Failure, Outcome, print,
    subject::{Subject, Which},
};
use crate::{
    model::Reason,
    worker::{self, CheckReport, PlannedTable, Question},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    which: Which,
    /// Also list the tables and columns that would be made, and which tables would be reloaded, emptied or stopped
    #[arg(long)]
    plan: bool,
}

pub async fn check(Options { which, plan }: Options) -> Outcome {
    let mut reasons = Vec::new();
    let (logic_rivers, rivers_too) = which.logic_rivers().await?;
    for logic in logic_rivers {
        reasons.extend(logic.check().await?);
    }
    for subject in if rivers_too { which.all().await? } else { Vec::new() } {
        let CheckReport { findings, tables } = match &subject {
            // These files may be newer than a running worker's.
            Subject::Local(local) => worker::check_river(&local.plan()?, plan).await,
            Subject::Cluster(_) => subject.ask(&Question::Check { plan }).await?,
        };
        print(format_args!("River {}", subject.name()));
        for (subject, outcome) in findings {
            match outcome {
                Ok(found) => print(format_args!("  ok      {subject}: {found}")),
                Err(problem) if Reason::WARNINGS.iter().any(|warning| problem.reason == warning.as_str()) => {
                    print(format_args!("  warning {subject}: {problem}"))
                }
                Err(problem) => {
                    reasons.push(problem.reason.clone());
                    print(format_args!("  FAILED  {subject}: {problem}"))
                }
            };
        }
        tables.iter().for_each(show);
    }
    let summary = format!("{} of the checks failed", reasons.len());
    match reasons.as_slice() {
        [] => Ok(()),
        reasons if reasons.iter().any(|reason| reason == Reason::InvalidSpec.as_str()) => {
            Err(Failure::WrongCall(summary))
        }
        _ => Err(Failure::Failed(summary)),
    }
}

fn show(table: &PlannedTable) {
    print(format_args!("\n  {} -> {}: {}", table.source, table.target, table.notes.join(", ")));
    if let Some(effect) = &table.effect {
        print(format_args!("    ! {effect}"));
    }
    let names = table.columns.iter().map(|column| column.name.chars().count()).max().unwrap_or(0);
    let types = table.columns.iter().map(|column| column.sql_type.len()).max().unwrap_or(0);
    for column in &table.columns {
        print(format!("    {:names$}  {:types$}  {}", column.name, column.sql_type, column.origin).trim_end());
    }
}
