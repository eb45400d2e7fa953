use serde_json::json;

use super::{Failure, Outcome, act, print};
use crate::{
    model::counted,
    worker::{Question, Verdict},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    action: act::Options,
    /// Read the rows that differ again, and compare once more
    #[arg(long)]
    repair: bool,
}

/// Asks the worker directly where it can, since an action's status may not name rows.
pub async fn verify(Options { action, repair }: Options) -> Outcome {
    if action.manner.is_dry() || action.manner.no_wait || action.is_named() {
        return action
            .act(action.tables.one().await?, "verify", json!({"verify": {"repair": repair.then_some(true)}}))
            .await;
    }
    let (subjects, tables) = action.tables.all().await?;
    let mut unequal = 0;
    for subject in subjects {
        subject.check_has_run()?;
        subject.check_tables(&tables).await?;
        let verdicts: Vec<Verdict> = subject.ask(&Question::Verify { tables: tables.clone(), repair }).await?;
        print(format_args!("River {}", subject.name()));
        for verdict in verdicts {
            unequal += usize::from(verdict.is_bad());
            print(format_args!("  {}", verdict.line(true)));
        }
    }
    let remedy = if repair { "" } else { " `tailrace verify --repair` reads differing rows again." };
    if unequal == 0 {
        Ok(())
    } else {
        Err(Failure::Failed(format!("{} could not be proved equal.{remedy}", counted(unequal as u64, "table"))))
    }
}
