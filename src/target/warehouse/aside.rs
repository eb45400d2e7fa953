//! A snapshot on its way: stages that are only ever added to, and that are folded when it is put in place.

use std::sync::Arc;

use super::{
    Session,
    form::Form,
    journal::Segment,
    stage::{Filling, Mark},
};
use crate::{
    model::{ChangeSet, Result, Table},
    target::plain::Row,
};

/// BigQuery allows a table 1,500 loads a day.
const FILES_A_STAGE: u32 = 1000;

#[derive(Default)]
pub struct Aside {
    pub segments: Vec<Segment>,
    /// The stage of the last segment, if this connection began it. Another's may hold rows that were never committed.
    pub filling: Option<Filling>,
}

impl Aside {
    pub async fn fill(
        &mut self,
        session: &Session,
        prefix: &str,
        table: &Table,
        delta: &ChangeSet,
        now: i64,
    ) -> Result<()> {
        if delta.writes.is_empty() && delta.removals.is_empty() {
            return Ok(());
        }
        let last = self.segments.last().map_or(0, |segment| segment.last);
        let is_open = self.filling.as_ref().is_some_and(|filling| filling.files < FILES_A_STAGE)
            && self.segments.last().is_some_and(|segment| *segment.table == *table);
        if !is_open {
            self.load(session).await?;
            let name = session.scratch(prefix);
            self.filling = Some(Filling::new(name.clone()));
            self.segments.push(Segment { name, table: Arc::new(table.clone()), last, removes: false });
        }
        let (Some(filling), Some(segment)) = (&mut self.filling, self.segments.last_mut()) else { return Ok(()) };
        let form = Form::new(&session.dialect, segment.table.clone());
        let removed: Vec<_> = delta.removals.iter().map(|removal| Row::removed(removal.row)).collect();
        let written: Vec<_> = delta.writes.iter().map(Row::from).collect();
        (segment.last, segment.removes) = (last + 2, segment.removes || !removed.is_empty());
        filling.add(&form, delta, &removed, Mark { slice: last + 1, gone: true, now }, &[])?;
        filling.add(&form, delta, &written, Mark { slice: last + 2, gone: false, now }, &[])
    }

    pub async fn load(&mut self, session: &Session) -> Result<()> {
        match &mut self.filling {
            Some(filling) => filling.load(session).await,
            None => Ok(()),
        }
    }
}
