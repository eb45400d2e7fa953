use super::{Failure, Outcome, print};
use crate::{
    model::{Finding, Reason},
    worker::{self, Workspace},
};

pub async fn check(workspace: &Workspace) -> Outcome {
    let mut reasons = Vec::new();
    for local in workspace.rivers()? {
        let plan = local.plan()?;
        print(format_args!("River {}", local.name()));
        for Finding { subject, outcome } in worker::check(&plan).await {
            match outcome {
                Ok(found) => print(format_args!("  ok      {subject}: {found}")),
                Err(error) => {
                    reasons.push(error.reason);
                    print(format_args!("  FAILED  {subject}: {error}"))
                }
            };
        }
    }
    let summary = format!("{} of the checks failed", reasons.len());
    match reasons.as_slice() {
        [] => Ok(()),
        reasons if reasons.contains(&Reason::InvalidSpec) => Err(Failure::WrongCall(summary)),
        _ => Err(Failure::Failed(summary)),
    }
}
