use super::{Failure, Outcome, print};
use crate::{
    model::DeletionPolicy,
    worker::{self, Workspace},
};

pub async fn teardown(workspace: &Workspace) -> Outcome {
    let rivers = if workspace.is_only_logic()? { Vec::new() } else { workspace.rivers()? };
    let logic_rivers = workspace.logic_rivers()?;
    // A wrong manifest must stop the command before anything is removed.
    let plans = rivers.iter().map(|local| local.plan()).collect::<Result<Vec<_>, _>>()?;
    for logic in logic_rivers {
        logic.forget().await?;
        print(format_args!("LogicRiver {} is torn down. Its tables in the target stay.", logic.name()));
    }
    for (local, plan) in rivers.iter().zip(plans) {
        let (name, policy) = (local.name(), local.river.spec.deletion_policy.unwrap_or_default());
        let leftovers = local.river.leftovers();
        let _alone = local.exclude_workers(&plan).await?;
        let left =
            worker::teardown(&plan, policy).await.map_err(|error| Failure::Failed(format!("{error} {leftovers}")))?;
        match policy {
            DeletionPolicy::Delete => {
                local.forget();
                let left: String = left.iter().map(|slot| format!("\n{slot}")).collect();
                print(format_args!("River {name} is torn down. Its tables in the target stay.{left}"))
            }
            DeletionPolicy::Retain => print(format_args!("River {name} is retained. {leftovers}")),
        };
    }
    Ok(())
}
