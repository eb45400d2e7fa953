//! What `files`, `iceberg` and `delta` share: tables that are sets of Parquet files, behind a [`Format`].
//!
//! Files are written first, under names that nothing refers to, and one atomic step of the format then makes them the
//! table's, together with its position. A crash before that step leaves only files for the sweep. Each table has its
//! own step, so a crash between two leaves them at different positions, from which each goes on.

mod alter_columns;
mod arrays;
mod columns;
mod draft;
mod fitted;
mod format;
mod index;
mod locate;
mod merge;
mod mirror;
mod present;
mod reader;
mod records;
mod reload;
mod session;
mod site;
mod upkeep;
mod writer;

use std::sync::Arc;

pub use arrays::view;
use async_trait::async_trait;
use draft::Draft;
pub use format::*;
use merge::Load;
use mirror::Mirror;
pub use reader::{Chunk, Reader, count_rows};
use records::{Idle, record_key};
pub use records::{Loaded, Mark, own_folder};
use reload::Reload;
pub use session::Lake;
pub use site::{Numbered, Site, decode, encode, segment, table_folder, together};
pub use writer::{FILE_BYTES, Writer};

use super::{
    LoaderIdentity, ReadBack, TableCheckpoint, TableRole, Target, delta::DeltaLake, files::PlainFiles, iceberg::Iceberg,
};
use crate::model::{
    BatchId, ChangeMetadata, ChangeSet, Error, LakeFormat, LakePlan, LoadingMode, OnExistingTable, Position, Reason,
    Result, Table, TableName, Value, metadata,
};

pub async fn connect(plan: &LakePlan) -> Result<Lake> {
    let site = Site::open(&plan.location)?;
    let format: Box<dyn Format> = match &plan.format {
        &LakeFormat::Files(plan) => Box::new(PlainFiles { site: site.clone(), plan }),
        LakeFormat::Iceberg(catalog) => Box::new(Iceberg::connect(&site, catalog.as_ref(), plan.retention).await?),
        &LakeFormat::Delta { deletion_vectors } => Box::new(DeltaLake { site: site.clone(), deletion_vectors }),
    };
    Ok(Lake::new(plan, &site, format))
}

#[async_trait]
impl Target for Lake {
    async fn open(&mut self, claim: LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        self.read_records(&claim).await
    }

    async fn check(&mut self, _schema: Option<&str>) -> Result<String> {
        self.probe().await?;
        Ok(format!("{} at {}, writable", self.format.check().await?, self.shelf.site.store))
    }

    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        let traits = self.format.traits();
        let columns = columns::Evolution::new(&Schema::default(), None, table, &[], &traits).schema.columns;
        Ok(columns.into_iter().map(|column| (column.name, type_name(traits.types, column.kind))).collect())
    }

    async fn has_rows(&mut self, table: &Table) -> Result<bool> {
        Ok(self.look_at(&table.target).await?.log()?.contents().has_rows)
    }

    async fn read_back(&mut self, table: &Arc<Table>) -> Result<ReadBack> {
        if !self.format.traits().mirrors {
            let cause =
                "Published files are their readers' to move or delete, so Tailrace cannot compare them with the source";
            return Err(Error::new(Reason::InvalidSpec, cause, "Compare them with a query of your own."));
        }
        present::read_back(self.look_at(&table.target).await?.draft, table).await
    }

    async fn begin(&mut self) -> Result<()> {
        self.now = chrono::Utc::now().timestamp_micros();
        Ok(())
    }

    async fn violation(&mut self) -> Result<Option<(TableName, Error)>> {
        Ok(None)
    }

    async fn commit(&mut self) -> Result<()> {
        self.commit_all().await
    }

    async fn rollback(&mut self) -> Result<()> {
        self.undo().await
    }

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        if let Some(old) = old {
            self.swap(old.role, &old.table, Some(old), None).await?;
        }
        match new {
            Some(new) => self.swap(new.role, &new.table, None, Some(Loaded::of(new))).await,
            None => Ok(()),
        }
    }

    async fn advance(&mut self, records: &[&TableCheckpoint], batch: BatchId, lsn: Position) -> Result<()> {
        for &record in records {
            let (name, goes_on) = (&record.table.target, batch >= record.batch && lsn >= record.position);
            match self.tokens.get(name).filter(|_| goes_on && !self.touched.contains(name)) {
                Some(&token) => self.idling.push((name.clone(), record_key(&record.table), Idle { batch, lsn, token })),
                None => {
                    let moved = Loaded { batch, lsn, ..Loaded::of(record) };
                    self.swap(TableRole::Live, &record.table, Some(record), Some(moved)).await?;
                }
            }
        }
        Ok(())
    }

    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()> {
        self.look_at(&table.target).await?.owner(&self.shelf.river)?.check_policy(table, policy)
    }

    async fn create_staging(&mut self, table: &Table) -> Result<()> {
        // With the column ids that it will have in place.
        let mirror = self.look_at(&table.target).await?;
        let earlier = mirror.mark.records.get(&record_key(table)).filter(|_| mirror.mark.river == self.shelf.river);
        let schema = mirror.evolution(earlier.map(|loaded| &*loaded.table), table).schema;
        self.new_aside(table).draft.schema = schema;
        Ok(())
    }

    /// It goes with its record.
    async fn drop_staging(&mut self, _table: &Table) -> Result<()> {
        Ok(())
    }

    async fn fill_staging(&mut self, table: &Table, delta: &ChangeSet) -> Result<()> {
        self.load(TableRole::Staging, table).await?.fill(delta).await
    }

    async fn finish_staging(&mut self, table: &Table, _: ChangeMetadata) -> Result<()> {
        if table.loading.mode == LoadingMode::UpsertMerge && !table.key.is_empty() && !table.is_member() {
            self.load(TableRole::Staging, table).await?.build_index().await?;
        }
        Ok(())
    }

    async fn reload(
        &mut self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()> {
        let (river, now) = (self.shelf.river.clone(), self.now);
        if earlier.is_none() {
            self.shelf.register(&table.target).await?;
        }
        let (mirror, aside) = self.both(table).await?;
        mirror.reload(aside, Reload { river: &river, earlier, table, policy, stamp, now }).await?;
        self.bound_writers().await
    }

    async fn alter_columns(&mut self, place: TableRole, old: &Table, new: &Table) -> Result<()> {
        let others = match place {
            TableRole::Live => {
                let mirror = self.mirror(&new.target).await?;
                mirror.note(new);
                mirror.others(new)
            }
            TableRole::Staging => Vec::new(),
        };
        let others: Vec<_> = others.iter().map(|other| &**other).collect();
        self.load(place, old).await?.alter_columns(new, &others).await?;
        self.bound_writers().await
    }

    async fn merge(&mut self, table: &Table, delta: &ChangeSet, _: super::MergeAttempt) -> Result<()> {
        self.load(TableRole::Live, table).await?.merge(delta).await?;
        self.bound_writers().await
    }

    async fn rewind(&mut self, table: &Table, lsn: Position) -> Result<()> {
        if !self.format.traits().mirrors {
            let cause = format!("The files of {} are published, and their changes cannot be taken back", table.target);
            return Err(Error::new(Reason::OutOfReach, cause, "Restart the table's historical load instead."));
        }
        let mut load = self.load(TableRole::Live, table).await?;
        let later = load.select(metadata::LSN, |own| matches!(own, Value::Int64(own) if own as u64 >= lsn.0)).await?;
        load.delete(later).await
    }
}
