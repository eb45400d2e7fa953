//! What `tailrace check` finds out about a source, and what the River would do with each table if it ran now.
//! It changes nothing.

use std::sync::Arc;

use super::tracker::{DiscoveryContext, Tracker};
use crate::{
    model::{Error, Finding, Plan, Reason, Result, Table, history_at_risk},
    source,
    zone::Zone,
};

pub struct Preview {
    pub table: Arc<Table>,
    pub effect: Effect,
}

pub enum Effect {
    /// The table would continue as it is.
    None,
    /// The River has not loaded this target table before.
    FirstLoad,
    /// The text completes "The table would be resynced because ...".
    Resync(String),
    Stop(Error),
}

pub async fn check_source(plan: &Plan, zone: Option<&Zone>) -> Vec<Finding> {
    source::for_plan(plan).check(plan, &tracker_of(zone).history).await
}

/// A table that cannot be captured at all is left out. [`check_source`] says why.
pub async fn preview(plan: &Plan, zone: Option<&Zone>) -> Result<Vec<Preview>> {
    let (source, context) = (source::for_plan(plan), DiscoveryContext::default());
    let (before, mut after) = (tracker_of(zone), tracker_of(zone));
    let reached = zone.and_then(|zone| zone.state().captured).unwrap_or_default();
    let discovery = source.preview(plan, after.prepare_discovery(&context)).await?;
    let mut outcome = after.apply(discovery, plan, source, reached, &context);

    let mut previews = Vec::new();
    for tracked in after.tables() {
        let table = tracked.table.clone();
        let earlier = before.get(&table.name).filter(|earlier| earlier.table.target == table.target);
        let effect = match (outcome.failed.remove(&table.name), earlier) {
            (Some(error), _) if matches!(error.reason, Reason::HistoryAtRisk | Reason::SlotLost) => Effect::Stop(error),
            _ if !tracked.is_active() => continue,
            (_, None) => Effect::FirstLoad,
            (_, Some(earlier)) if !earlier.is_active() => Effect::Resync("its changes were not captured".into()),
            (_, Some(earlier)) => match outcome.resynced.remove(&table.name) {
                Some(reason) => effect_of_resync(&table, &earlier.table, reason),
                None => Effect::None,
            },
        };
        previews.push(Preview { table, effect });
    }
    Ok(previews)
}

fn tracker_of(zone: Option<&Zone>) -> Tracker {
    zone.map(|zone| Tracker::new(&zone.state())).unwrap_or_default()
}

/// The loader stops a table whose key has a new type, because that key would no longer find the soft-deleted rows.
fn effect_of_resync(table: &Table, earlier: &Table, reason: String) -> Effect {
    let mut loaded = table.clone();
    loaded.keep_retyped_columns(earlier);
    match loaded.would_discard(earlier) {
        Some(rows) => Effect::Stop(history_at_risk(&table.name, rows)),
        None => Effect::Resync(reason),
    }
}
