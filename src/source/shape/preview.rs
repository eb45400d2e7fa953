//! What a River would do with each table, if it ran with this spec now.

use std::{collections::HashSet, sync::Arc};

use crate::{
    model::{Error, Plan, Position, Reason, Result, Table, history_at_risk},
    postgres::{Server, Side},
    source::{history::Circumstances, identify, survey::Survey, tracker::Tracker},
    zone::Zone,
};

pub struct Preview {
    pub table: Arc<Table>,
    pub effect: Effect,
}

pub enum Effect {
    /// It would go on as it is.
    None,
    /// The River has not loaded it under this name in the target before.
    Begins,
    /// With the cause.
    Reloads(String),
    Stops(Error),
}

/// Changes nothing. A table that the source's catalog rules out is left out: [`crate::source::check`] says why.
pub async fn preview(plan: &Plan, zone: Option<&Zone>) -> Result<Vec<Preview>> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    let [before, mut tracker] = [(); 2].map(|()| zone.map(|zone| Tracker::new(&zone.state())).unwrap_or_default());
    let reached = zone.and_then(|zone| zone.state().captured).unwrap_or(Position(0));
    let survey = Survey::read(&session, plan, &tracker.admissions).await?;
    let blank: HashSet<_> = tracker.new_members(&survey).into_iter().map(|(_, oid)| oid).collect();
    let now = Circumstances { source: identify(&session, Side::Source).await?, ..Circumstances::default() };
    let mut outcome = tracker.absorb(survey, plan, &blank, reached, &now);

    let mut previews = Vec::new();
    for followed in tracker.followed() {
        let table = followed.table.clone();
        let earlier = before.get(&table.name).filter(|earlier| earlier.table.target == table.target);
        let cause = outcome.reloaded.iter().find(|(name, _)| *name == table.name).and_then(|(_, cause)| cause.clone());
        let effect = match (outcome.failed.remove(&table.name), earlier) {
            (Some(error), _) if matches!(error.reason, Reason::HistoryAtRisk | Reason::SlotLost) => {
                Effect::Stops(error)
            }
            _ if !followed.is_active() => continue,
            (_, None) => Effect::Begins,
            (_, Some(earlier)) if !earlier.is_active() => Effect::Reloads("its changes were not captured".into()),
            (_, Some(earlier)) => cause.map_or(Effect::None, |cause| effect_of_reload(&table, &earlier.table, cause)),
        };
        previews.push(Preview { table, effect });
    }
    Ok(previews)
}

/// The loader stops a table whose key is retyped, since its soft-deleted rows could no longer be found by it.
fn effect_of_reload(table: &Table, earlier: &Table, cause: String) -> Effect {
    let mut loaded = table.clone();
    loaded.keep_retyped_columns(earlier);
    loaded
        .would_discard(earlier)
        .map_or(Effect::Reloads(cause), |what| Effect::Stops(history_at_risk(&table.name, what)))
}
