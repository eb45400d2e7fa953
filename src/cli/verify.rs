//! `tailrace verify`: compares the target with the source.

use serde_json::json;

use super::{Failure, Outcome, actions, print};
use crate::{
    model::count_with_noun,
    worker::{Request, Verdict},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    action: actions::Options,
    /// Read the rows that differ from the source again, then compare once more
    #[arg(long)]
    repair: bool,
}

/// Asks the worker directly when it can, because a RiverAction's status must not identify rows.
pub async fn verify(Options { action, repair }: Options) -> Outcome {
    if action.apply_mode.is_dry_run() || action.apply_mode.no_wait || action.is_named() {
        let spec = json!({"verify": {"repair": repair.then_some(true)}});
        return action.act(action.tables.one().await?, "verify", spec).await;
    }
    let (subjects, tables) = action.tables.all().await?;
    let mut unequal = 0;
    for subject in subjects {
        subject.check_has_run()?;
        subject.check_tables(&tables).await?;
        let verdicts: Vec<Verdict> = subject.send(&Request::Verify { tables: tables.clone(), repair }).await?;
        print(format_args!("River {}", subject.name()));
        for verdict in verdicts {
            unequal += usize::from(verdict.is_failure());
            print(format_args!("  {}", verdict.line_with_keys()));
        }
    }
    let remedy = if repair { "" } else { " Run `tailrace verify --repair` to read the differing rows again." };
    if unequal == 0 {
        Ok(())
    } else {
        Err(Failure::Failed(format!(
            "{} differed or could not be compared.{remedy}",
            count_with_noun(unequal as u64, "table")
        )))
    }
}
