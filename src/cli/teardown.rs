//! `tailrace teardown`: does for Rivers in files what deleting them does in a cluster.

use super::{Failure, Outcome, print};
use crate::{
    model::DeletionPolicy,
    worker::{self, Workspace},
};

pub async fn teardown(workspace: &Workspace) -> Outcome {
    let rivers = if workspace.has_only_logic_rivers()? { Vec::new() } else { workspace.rivers()? };
    let logic_rivers = workspace.logic_rivers()?;
    // An invalid manifest must stop the command before anything is removed.
    let plans = rivers.iter().map(|local| local.plan()).collect::<Result<Vec<_>, _>>()?;
    for logic in logic_rivers {
        logic.delete_state().await?;
        print(format_args!("LogicRiver {} is torn down. Its tables stay in the target.", logic.name()));
    }
    for (local, plan) in rivers.iter().zip(plans) {
        let name = local.name();
        let policy = local.river.spec.deletion_policy.unwrap_or_default();
        let leftovers = local.river.cleanup_instructions();
        let _worker_lock = local.lock_exclusive(&plan).await?;
        let slot_notes =
            worker::teardown(&plan, policy).await.map_err(|error| Failure::Failed(format!("{error} {leftovers}")))?;
        match policy {
            DeletionPolicy::Delete => {
                local.forget();
                let notes: String = slot_notes.iter().map(|note| format!("\n{note}")).collect();
                print(format_args!("River {name} is torn down. Its tables stay in the target.{notes}"))
            }
            DeletionPolicy::Retain => print(format_args!("River {name} is retained. {leftovers}")),
        };
    }
    Ok(())
}
