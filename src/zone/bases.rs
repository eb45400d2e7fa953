//! Stores the bases, and moves the horizon at which the history begins.
//!
//! A restore needs a table's rows at some position, and every change after it. So before changes expire, they are folded
//! into those rows, which are then called the table's *base*. All bases are at the same position. The *horizon* is the
//! view of the history at that position: it lists the files of each base, and stands for all earlier batches.
//!
//! A fold writes new files and a new horizon, commits the horizon's key to the journal, and only then deletes what the
//! old one needed. A crash before the commit leaves orphans under `bases`, and one after it leaves expired files.
//! [`Zone::delete_expired`] removes both. A fenced worker fails at the commit, or before it deletes anything.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering},
};

use super::{
    BatchDraft, Entry, HistoryView, Part, PartContent, SpacePriority, Zone,
    coverage::Horizon,
    envelope::{self, damaged},
    history_scan::OnDamage,
    keys::{self, BASES, DATA, FileOrigin, HISTORY},
    manifest::PartLocation,
    parquet,
    parts::EncodedPart,
};
use crate::model::{
    BatchId, Error, Position, Reason, Result, RowsBuilder, Table, calendar::now_ms, testing::crash_point,
};

/// The batches that are about to expire, and what a fold must know about them.
pub struct Expiry {
    pub first_batch: BatchId,
    /// The view after the last of them. A fold gives it the new bases.
    pub horizon: HistoryView,
    /// The view after the zone's last batch. It has the rest of the snapshots that had begun by the horizon.
    pub whole: HistoryView,
    /// When the last of them was written.
    pub time_ms: i64,
}

impl Zone {
    /// Finds the batches before `limit` that were written by `cutoff_ms`. Returns `None` if there are none.
    pub async fn plan_expiry(&self, cutoff_ms: i64, limit: BatchId) -> Result<Option<Expiry>> {
        let (mut view, first_batch) = self.view_at_horizon(OnDamage::Restart).await?;
        let (floor, head) = {
            let state = self.state();
            (state.floor, state.head)
        };
        let (mut captured, mut schemas_settle_at, mut last) = (view.end, Position::START, None);
        for number in first_batch..limit.min(floor) {
            let Some(batch) = self.batch_of_scan(number, OnDamage::Restart).await? else { continue };
            let manifest = &batch.manifest;
            if manifest.written_ms > cutoff_ms {
                break;
            }
            captured = manifest.captured().unwrap_or(captured);
            for entry in &manifest.entries {
                match entry {
                    Entry::Table(tracked) if tracked.is_active() && tracked.table.is_streamed() => {
                        let until = tracked.schema_transition.as_ref().map(|transition| transition.until);
                        schemas_settle_at = schemas_settle_at.max(until.unwrap_or_default());
                    }
                    Entry::StreamReset | Entry::LogReadingStopped => schemas_settle_at = Position::START,
                    _ => {}
                }
            }
            // While the catalog is ahead of the stream, it is uncertain which columns a base should have.
            if captured >= schemas_settle_at {
                last = Some((number, captured, manifest.written_ms));
            }
        }
        let Some((last_batch, position, time_ms)) = last else { return Ok(None) };

        let files = self.history_files().await?;
        view.position = Position::MAX;
        view.check_files(&files);
        self.scan(&mut view, first_batch..=last_batch, &files, OnDamage::Restart, |_| {}).await?;
        view.hide(&self.state().purges);
        let mut whole = view.clone();
        self.scan(&mut whole, last_batch + 1..=head, &files, OnDamage::Restart, |_| {}).await?;
        view.begin_at(last_batch, position);
        Ok(Some(Expiry { first_batch, horizon: view, whole, time_ms }))
    }

    /// Stores rows as one file of a base. Fails with `ZoneFull` well before capture would lack space.
    pub async fn write_base_part(&self, table: &Table, content: PartContent, rows: RowsBuilder) -> Result<Arc<Part>> {
        let (count, memory) = (rows.rows() as u64, rows.bytes() as u64);
        let encode = move || parquet::encode(&rows.finish()?, None).map_err(Error::internal);
        let bytes = tokio::task::spawn_blocking(encode).await.map_err(Error::internal)??;
        if !self.has_room(bytes.len() as u64, SpacePriority::Base) {
            let cause = format!("The File Zone {} has no room for a base of {}", self.store, table.name);
            return Err(Error::new(Reason::ZoneFull, cause, "Enlarge the volume."));
        }
        let key = keys::base_data(&table.name, table.generation, self.file_origin(), self.next_file_number());
        let EncodedPart { mut part, bytes, .. } =
            EncodedPart::of_file(table.name.clone(), table.generation, content, count, memory, bytes);
        part.location = PartLocation::File(key.clone());
        self.write_file(key, bytes).await?;
        crash_point("base.file_written");
        Ok(part.into())
    }

    /// Deletes files from [`Self::write_base_part`] that no horizon lists.
    pub async fn delete_base_parts(&self, keys: Vec<String>) -> Result<()> {
        self.store.delete(keys).await
    }

    /// Makes the view the new horizon, and deletes what has expired with that. It waits for readers of the history.
    pub async fn move_horizon(&self, mut view: HistoryView, time_ms: i64, is_early: bool) -> Result<()> {
        view.start = Some((view.end, time_ms));
        let key = self.write_horizon(&view).await?;
        crash_point("base.horizon_written");
        let horizon = Horizon { key, batch: view.batch, time_ms, folded_ms: now_ms(), is_early };
        let _no_readers = self.without_history_readers().await;
        self.commit_survey_from(view, Some(horizon)).await?;
        crash_point("base.committed");
        self.delete_unneeded().await
    }

    /// Deletes what a crash has left of a fold. If the horizon cannot be read, it records which bases are lost instead.
    pub async fn delete_expired(&self) -> Result<()> {
        let has_unlisted_files = match self.view_unless_horizon_damaged().await? {
            Some(view) => !self.unlisted_base_files(&view).await?.is_empty(),
            None => return self.survey().await,
        };
        let horizon = self.state().coverage.horizon.clone();
        let has_expired_pack = match (&horizon, self.list_packs(HISTORY).await?.first()) {
            (Some(horizon), Some((batches, _))) => *batches.end() <= horizon.batch,
            _ => false,
        };
        if has_expired_pack || has_unlisted_files {
            // An interrupted commit may yet list those files.
            self.resolve_pending_commits().await?;
            let _no_readers = self.without_history_readers().await;
            self.delete_unneeded().await?;
        }
        Ok(())
    }

    pub(super) async fn write_horizon(&self, view: &HistoryView) -> Result<String> {
        let key = keys::horizon(self.file_origin(), self.next_file_number());
        self.write_file(key.clone(), envelope::seal(&key, view, &[])?).await?;
        Ok(key)
    }

    pub(super) async fn read_horizon(&self, horizon: &Horizon) -> Result<HistoryView> {
        let key = horizon.key.clone();
        let object = self.store.get(&key).await?.ok_or_else(|| damaged(&key, "is missing"))?;
        let open = move || Ok(envelope::open(&key, &object)?.0);
        tokio::task::spawn_blocking(open).await.map_err(Error::internal)?
    }

    /// Returns `None` if the horizon is damaged. Nothing then says which files are needed, so none may be deleted until a
    /// fold has committed a new horizon.
    pub(super) async fn view_unless_horizon_damaged(&self) -> Result<Option<HistoryView>> {
        match self.view_at_horizon(OnDamage::Fail).await {
            Err(error) if error.reason == Reason::ZoneDamaged => Ok(None),
            read => read.map(|(view, _)| Some(view)),
        }
    }

    /// The packs go last, so that [`Self::delete_expired`] can tell whether this has finished.
    async fn delete_unneeded(&self) -> Result<()> {
        let (view, first) = self.view_at_horizon(OnDamage::Fail).await?;
        let unlisted = self.unlisted_base_files(&view).await?;
        let (horizon, swept_before, head) = {
            let state = self.state();
            (state.coverage.horizon.clone(), state.swept_before, state.head)
        };
        let Some(horizon) = horizon else { return self.store.delete(unlisted).await };
        let mut needed: HashSet<String> = view.files().map(String::from).collect();
        // A file may be listed long after it was written.
        for number in first..=head {
            if let Some(batch) = self.batch_of_scan(number, OnDamage::Restart).await? {
                needed.extend(batch.manifest.parts.iter().filter_map(Part::file).map(String::from));
            }
        }
        needed.extend(self.state().files.iter().filter_map(|(_, part)| part.file()).map(String::from));
        let is_old =
            |origin: FileOrigin| origin.after < horizon.batch.min(swept_before) && origin.epoch <= self.epoch();
        let files = self.store.list(DATA, None).await?.into_iter().map(|file| file.key);
        let expired = files.filter(|key| keys::parse_origin(key).is_some_and(is_old) && !needed.contains(key));
        // A later worker may have moved the horizon since, and need other files than the one that was read here.
        self.check_claim().await?;
        self.store.delete(expired.collect()).await?;
        crash_point("base.deleted");
        self.store.delete(unlisted).await?;
        self.delete_packs_through(horizon.batch).await?;
        self.measure_size().await
    }

    /// The files under `bases` that the view at the horizon does not list. Those of a later worker are left out.
    pub(super) async fn unlisted_base_files(&self, view: &HistoryView) -> Result<Vec<String>> {
        let files = self.store.list(BASES, None).await?;
        let horizon = self.state().coverage.horizon.clone();
        let listed: HashSet<_> = view.files().chain(horizon.as_ref().map(|horizon| horizon.key.as_str())).collect();
        let is_own = |key: &str| keys::parse_origin(key).is_some_and(|origin| origin.epoch <= self.epoch());
        Ok(files.into_iter().map(|file| file.key).filter(|key| is_own(key) && !listed.contains(key.as_str())).collect())
    }

    fn file_origin(&self) -> FileOrigin {
        FileOrigin { after: self.state().head, epoch: self.epoch() }
    }

    fn next_file_number(&self) -> u64 {
        self.file_counter.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) async fn commit_entry(&self, entry: Entry) -> Result<()> {
        self.commit(BatchDraft::of([entry])).await.map(drop)
    }
}
