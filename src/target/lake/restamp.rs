//! Keeps `__loaded_at` useful to a reader that asks for the rows after the highest stamp that it has seen.

use std::sync::atomic::{AtomicI64, Ordering};

use super::{
    PendingVersion,
    schema_evolution::{ColumnSource, SchemaEvolution},
};
use crate::model::{ColumnKind, Result, Rows, Value, metadata};

impl SchemaEvolution {
    /// Gives the existing rows this `__loaded_at`, in microseconds since 1970.
    pub fn restamp(&mut self, now: i64) {
        if let Some(index) = self.schema.index_of(metadata::LOADED_AT) {
            let mut text = String::new();
            Value::Int64(now).print(ColumnKind::TimestampTz, &mut text);
            self.sources[index] = ColumnSource::Constant(ColumnKind::TimestampTz, text);
        }
    }
}

impl PendingVersion {
    /// A snapshot's rows are stamped when they are staged. If the live table has been loaded since, for example by
    /// another member of a `mergeInto`, they would appear behind its newest stamp. This then rewrites them.
    pub async fn restamp_if_behind(&mut self, live: &mut PendingVersion, now: i64) -> Result<()> {
        if live.files.is_empty() {
            return Ok(());
        }
        // A live table that cannot be read may be the very reason for the reload.
        let newest = live.stamps().await.map_or(i64::MIN, |(_, newest)| newest);
        if newest < self.stamps().await?.0 {
            return Ok(());
        }
        let mut evolution = SchemaEvolution::by_name(&self.schema, &self.schema);
        evolution.restamp(now);
        self.evolve(&evolution).await
    }

    /// Returns the lowest and the highest `__loaded_at`.
    async fn stamps(&mut self) -> Result<(i64, i64)> {
        let (lowest, highest) = (AtomicI64::new(i64::MAX), AtomicI64::new(i64::MIN));
        // The predicate selects nothing. It only uses the scan.
        let track = |rows: &Rows, row| {
            if let Value::Int64(stamp) = rows.value(0, row) {
                lowest.fetch_min(stamp, Ordering::Relaxed);
                highest.fetch_max(stamp, Ordering::Relaxed);
            }
            false
        };
        if let Some(index) = self.schema.index_of(metadata::LOADED_AT) {
            self.select(&[self.schema.columns[index].clone()], track).await?;
        }
        Ok((lowest.into_inner(), highest.into_inner()))
    }
}
