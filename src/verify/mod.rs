//! Source against target, value by value.
//!
//! Both are moving, so comparing them as they are would raise false alarms. Instead the loader is held, a point is
//! taken on the source, and the target is loaded exactly up to it. Two views of one moment can then be compared at
//! leisure while loading goes on.

mod compare;
mod comparison;
mod hashed;
mod remote;
mod repair;
mod sql;
mod suspects;

use std::{sync::Arc, time::Duration};

pub use comparison::{Comparison, Key};
pub use repair::Repaired;
pub use suspects::Suspects;

use self::comparison::Extras;
use crate::{
    load::{HeldAtPosition, LoaderControl},
    model::{Connector, Error, Reason, Result, Table},
    postgres::{Session, Side, SqlContext},
    source::{Locked, Point, Reader, Source},
    target::{self, Postgres},
};

/// Loading is held while a point is taken, and that waits for the source's open transactions.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub struct Verifier<'a> {
    pub source: &'a Source,
    pub gate: &'a LoaderControl,
}

impl Verifier<'_> {
    /// Compares each wanted table that is in step. One that changed its form meanwhile has `TableChanged`.
    pub async fn compare(&self, wanted: impl Fn(&Table) -> bool) -> Result<Vec<(Arc<Table>, Result<Comparison>)>> {
        let connector = self.connector();
        let Some(connection) = connector.postgres() else { return self.compare_remote(&connector, wanted).await };
        let target = Postgres::connect(connection).await?.into_session();
        let (reader, held) = self.align().await?;
        let view = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT";
        target.batch_execute(view).await.context(Side::Target, "take a view")?;
        let tables: Vec<_> = held.tables.iter().filter(|table| wanted(table)).cloned().collect();
        drop(held);

        let mut comparisons = Vec::new();
        for table in tables {
            // Going back to the savepoint lets go of the table's lock, and of any error.
            target.batch_execute("SAVEPOINT compared").await.context(Side::Target, "compare")?;
            let comparison = compare_one(&reader, &target, &table, self.extras(&table)).await;
            let comparison = comparison.map_err(|error| self.source.reads.explain(&table.name, error));
            target.batch_execute("ROLLBACK TO compared; RELEASE compared").await.context(Side::Target, "compare")?;
            comparisons.push((table, comparison));
        }
        Ok(comparisons)
    }

    /// A view of the source, and the target standing exactly there.
    async fn align(&self) -> Result<(Reader, HeldAtPosition)> {
        let hold = self.gate.hold().await?;
        let point = tokio::time::timeout(LONGEST_HOLD, Point::take(self.source)).await.map_err(|_| {
            let cause = "A transaction on the source has been open for over a minute, and comparing must wait for it";
            Error::new(Reason::SlotBlocked, cause, "Try again when it has ended.")
        })??;
        let held = hold.load_to(point.lsn).await?;
        Ok((Reader::new(self.source.clone(), point, 1).await?, held))
    }

    /// Such a target has no lasting views, so loading is held throughout.
    async fn compare_remote(
        &self,
        connector: &Connector,
        wanted: impl Fn(&Table) -> bool,
    ) -> Result<Vec<(Arc<Table>, Result<Comparison>)>> {
        let mut target = target::connect(connector).await?;
        let ((reader, held), mut comparisons) = (self.align().await?, Vec::new());
        let tables: Vec<_> = held.tables.iter().filter(|table| wanted(table)).cloned().collect();
        for table in tables {
            let comparison = async {
                let (locked, table) = lock(&reader, &table).await?;
                let (extras, shaper) = (self.extras(&table), reader.shaper(&table.into())?);
                let comparison = remote::compare(&locked, &mut *target, &shaper, extras).await?;
                reader.release(locked).await.map(|()| comparison)
            };
            let comparison = comparison.await.map_err(|error| self.source.reads.explain(&table.name, error));
            comparisons.push((table, comparison));
        }
        drop(held);
        Ok(comparisons)
    }

    fn extras(&self, table: &Table) -> Extras {
        Extras::of(table, self.source.plans.borrow().target.on_existing_table)
    }

    fn connector(&self) -> Connector {
        self.source.plans.borrow().target.connector.clone()
    }
}

async fn compare_one(reader: &Reader, target: &Session, table: &Table, extras: Extras) -> Result<Comparison> {
    let (locked, table) = lock(reader, table).await?;
    let comparison = compare::compare(&locked, target, &reader.shaper(&table.into())?, extras).await?;
    reader.release(locked).await?;
    Ok(comparison)
}

/// Also gives the target's columns the names that they have in the source now, and leaves out those that it has dropped.
async fn lock(reader: &Reader, table: &Table) -> Result<(Locked, Table)> {
    let changed =
        || Error::new(Reason::TableChanged, format!("{} changed while it was compared", table.name), "Try again.");
    let locked = reader.lock(table, None).await?;
    let (now, members) = (&locked.followed.table, &locked.followed.fingerprint.leaves);
    if !reader
        .has_files(&locked, &members.iter().map(|member| (member.oid, member.filenode)).collect::<Vec<_>>())
        .await?
    {
        return Err(changed());
    }
    let mut renamed = table.without_dropped_columns();
    for column in &mut renamed.columns {
        column.name =
            now.matching_column(table, column).filter(|now| !now.is_dropped()).ok_or_else(changed)?.name.clone();
    }
    Ok((locked, renamed))
}
