//! Decides when a LogicRiver runs, and gives each run a Job.
//!
//! A run begins as `status.request`, so it outlives the operator. There is one request at a time, and one Job of a
//! fixed name, so runs do not overlap. The Job is made again until its pod writes `status.answer`.

mod job;
mod metrics;
mod objects;

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
pub use metrics::measure;
use serde_json::json;

use self::{
    job::{attend, has_running_pod},
    objects::{Admitted, LOGIC_RIVER, part},
};
use super::{
    action,
    cache::{Cache, Change},
    controller::{Context, refusal},
    objects::label_value,
    target,
};
use crate::{
    api::{
        Binding, Problem, RiverAction,
        logic::{LogicRiver, LogicRiverStatus, Request, Run, utc},
    },
    model::{ActionPhase, ActionProgress},
};

const LOOK_AGAIN: Duration = Duration::from_secs(15);

pub fn concerned(cache: &Cache, change: &Change) -> Vec<Arc<LogicRiver>> {
    let within = |namespace: &Option<String>, wanted: &dyn Fn(&LogicRiver) -> bool| {
        cache.logic_rivers.state_filter(|logic| logic.metadata.namespace == *namespace && wanted(logic))
    };
    match change {
        Change::Relisted => cache.logic_rivers.state(),
        Change::Logic(logic) => cache.logic_rivers.get(logic).into_iter().collect(),
        Change::Target(target) => within(&target.namespace, &|logic| logic.spec.target.name == target.name),
        Change::River(river) => within(&river.namespace, &|logic| {
            let problem = logic.status.as_ref().and_then(|status| status.conditions.problem());
            logic.spec.after_river.as_ref().is_some_and(|after| after.name == river.name)
                || problem.is_some_and(|problem| problem.reason == "RiverNotFound")
        }),
        Change::Action(it) => {
            within(&it.metadata.namespace, &|logic| logic.metadata.name.as_deref() == it.logic_river())
        }
        Change::Child(child) => {
            let label = child.labels.as_ref().and_then(|labels| labels.get(LOGIC_RIVER));
            within(&child.namespace, &|logic| label.is_some_and(|label| *label == label_value(&logic.name_any())))
        }
    }
}

pub async fn reconcile(logic: Arc<LogicRiver>, context: Arc<Context>) -> kube::Result<Action> {
    if logic.metadata.deletion_timestamp.is_some() {
        context.forget_children(&part(&logic));
        return Ok(Action::await_change());
    }
    let mut status = logic.status.clone().unwrap_or_default();
    let (actions, admitted) = (open_actions(&logic, &context.cache), admit(&logic, &context));
    let mut problem = admitted.as_ref().err().cloned();
    let answers = |run: &Run| status.request.as_ref().is_some_and(|request| request.id == run.request.id);
    let answer = status.record.answer.clone().filter(answers);
    let mut again = LOOK_AGAIN;
    match (&status.request, &admitted) {
        _ if answer.is_some() => status.request = None,
        (Some(request), Ok(admitted)) => match attend(admitted, request, &context).await {
            Ok(found) => (problem, again) = found,
            Err(error) => problem = Some(refusal(&error).ok_or(error)?),
        },
        (None, Ok(_)) if !logic.is_suspended() => status.request = actions.first().map(|action| Request::of(action)),
        _ => {}
    }
    if let Some(admitted) = admitted.as_ref().ok().filter(|_| answer.is_none()) {
        let river = logic.spec.after_river.as_ref().map(|river| ObjectRef::new(&river.name));
        let river = river.and_then(|river| context.cache.rivers.get(&river.within(&part(&logic).namespace)));
        let due = status.take_due(&logic, &admitted.program, river.as_ref().and_then(|river| river.status.as_ref()));
        status.request = status.request.take().or(due.map(Request::new));
    }
    let is_running = status.request.is_some() && (!logic.is_suspended() || has_running_pod(&logic, &context));
    status.conclude(&logic, is_running, problem.as_ref());

    // Before the request is let go, or a crash in between would ask for it again.
    for open in &actions {
        action::report(open, &progress(open, &logic, &status, answer.as_ref()), &context).await?;
    }
    write(&logic, &status, &context).await?;
    if let Some(run) = answer {
        let entry = run.activity();
        context.events.publish(&*logic, run.phase == ActionPhase::Failed, &entry.action, &entry.message).await;
    }
    let until_due = status.next_run_at.as_ref().map(|due| (utc(due) - Utc::now()).to_std().unwrap_or(LOOK_AGAIN));
    Ok(if status.request.is_some() { Some(again) } else { until_due }.map_or(Action::await_change(), Action::requeue))
}

fn admit<'a>(logic: &'a LogicRiver, context: &Context) -> Result<Admitted<'a>, Problem> {
    let (program, namespace) = (logic.spec.compile()?, logic.namespace().unwrap_or_default());
    let name = &logic.spec.target.name;
    let target = context.cache.targets.get(&ObjectRef::new(name).within(&namespace));
    let target = target.ok_or_else(|| Problem::target_not_found(name))?;
    if !target::is_ready(&target) {
        return Err(target::not_ready(&target));
    }
    let named = program.rivers().chain(logic.spec.after_river.iter().map(|river| river.name.as_str()));
    let is_missing = |name: &&str| context.cache.rivers.get(&ObjectRef::new(name).within(&namespace)).is_none();
    if let Some(river) = { named }.find(is_missing) {
        return Err(Problem::passing(
            "RiverNotFound",
            format!("Waiting for River {river}. Create it, or correct the name."),
        ));
    }
    let binding = Binding::new(name, &target.spec, context.settings.managed_zone(&namespace), None);
    Ok(Admitted { logic, program, binding })
}

/// Oldest first.
fn open_actions(logic: &LogicRiver, cache: &Cache) -> Vec<Arc<RiverAction>> {
    let mut actions = cache.actions.state_filter(|action| {
        (&action.metadata.namespace, action.logic_river())
            == (&logic.metadata.namespace, logic.metadata.name.as_deref())
            && !action.has_ended()
    });
    actions.sort_by_key(|action| (action.creation_timestamp(), action.name_any()));
    actions
}

fn progress(
    action: &RiverAction,
    logic: &LogicRiver,
    status: &LogicRiverStatus,
    answer: Option<&Run>,
) -> ActionProgress {
    let is_for_it = |run: &&Run| Some(&run.request.id) == action.metadata.name.as_ref();
    let under_way = status.record.run.as_ref().filter(|run| run.phase == ActionPhase::Running);
    if let Some(run) = answer.filter(is_for_it).or(under_way.filter(is_for_it)) {
        return run.progress();
    }
    let (name, problem) = (logic.name_any(), status.conditions.problem().filter(|it| it.reason != "RunFailed"));
    let message = match problem {
        Some(problem) => format!("Waiting for LogicRiver {name}. {problem}"),
        None if logic.is_suspended() => format!("Waiting for LogicRiver {name}, which is suspended. Resume it."),
        None => format!("Waiting for LogicRiver {name} to take it up."),
    };
    ActionProgress { message, ..ActionProgress::default() }
}

async fn write(logic: &LogicRiver, status: &LogicRiverStatus, context: &Context) -> kube::Result<()> {
    let earlier = logic.status.clone().unwrap_or_default();
    if *status == earlier {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": logic.resource_version()}, "status": {
        "observedGeneration": status.observed_generation, "phase": status.phase, "conditions": status.conditions,
        "nextRunAt": status.next_run_at, "scheduledBy": status.scheduled_by, "riverLoad": status.river_load,
        "request": status.request,
    }});
    let api = Api::<LogicRiver>::namespaced(context.client.clone(), &logic.namespace().unwrap_or_default());
    api.patch_status(&logic.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    let problem = status.conditions.problem().filter(|problem| problem.reason != "RunFailed");
    if let Some(problem) = problem.filter(|_| !status.conditions.same_state(&earlier.conditions)) {
        context.events.publish(logic, problem.stalled, &problem.reason, &problem.message).await;
    }
    Ok(())
}
