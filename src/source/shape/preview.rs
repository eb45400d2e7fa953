//! The tables that a River would make, if it began now.

use std::{collections::HashSet, sync::Arc};

use crate::{
    model::{Lsn, Plan, Result, Table},
    postgres::{Server, Side},
    source::{choice::Admissions, survey::Survey, tracker::Tracker},
    zone::Entry,
};

/// Changes nothing. A table that cannot be followed is left out: [`crate::source::check`] says why.
pub async fn preview(plan: &Plan) -> Result<Vec<Arc<Table>>> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    let survey = Survey::read(&session, plan, &Admissions::default()).await?;
    let mut tracker = Tracker::default();
    tracker.absorb(survey, plan, &HashSet::new(), Lsn(0), &Default::default());
    let table = |entry| if let Entry::Table(followed) = entry { Some(followed.table.clone()) } else { None };
    Ok(tracker.entries.into_iter().filter_map(table).collect())
}
