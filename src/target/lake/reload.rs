//! Executes a [`ReloadPlan`] in a lake. The snapshot's files join the table in the commit that removes what they replace.

use roaring::RoaringBitmap;

use super::{
    Draft, Mark, Mirror, columns::Evolution, index::keys_of, lost_file, merge::Load, records::index_folder, together,
};
use crate::{
    model::{ChangeMetadata, OnExistingTable, Result, Table, Value, metadata},
    target::{
        TableRole,
        reload_plan::{ExistingTable, Merge, Owner, ReloadPlan, Strategy},
    },
};

impl Mirror {
    /// Returns who the table belongs to, as seen by the River with this id.
    pub fn owner(&self, river: &str) -> Result<Owner> {
        Ok(match self.mark.river.as_str() {
            own if own == river => Owner::ThisRiver,
            "" if self.log()?.contents().has_rows => Owner::Unknown,
            "" => Owner::Nobody,
            other => Owner::OtherRiver(other.into()),
        })
    }

    pub fn evolution(&self, earlier: Option<&Table>, table: &Table) -> Evolution {
        let others = self.others(table);
        let others: Vec<_> = others.iter().map(|other| &**other).collect();
        Evolution::new(&self.draft.schema, earlier, table, &others, &self.draft.traits)
    }

    pub async fn reload(&mut self, staging: &mut Draft, reload: Reload<'_>) -> Result<()> {
        let Reload { river, earlier, table, policy, stamp, now } = reload;
        let existing = ExistingTable {
            owner: self.owner(river)?,
            changes_merging: self.mark.records.values().any(|loaded| loaded.table.is_member() != table.is_member()),
            lacks_source_column: self.draft.traits.mirrors && self.draft.schema.position(metadata::SOURCE).is_none(),
            // Finding out would mean reading every file.
            has_rows_to_adopt: true,
            is_referenced: false,
        };
        let plan = ReloadPlan::new(earlier, table, policy, &existing)?;
        if existing.changes_merging || existing.owner != Owner::ThisRiver {
            self.mark = Mark { river: river.into(), ..Mark::default() };
        }

        match plan.strategy {
            Strategy::Convert => {
                self.draft.schema.columns.clear();
                self.remove_all_rows();
            }
            Strategy::Create | Strategy::Empty | Strategy::UpdateInPlace => {
                self.remove_own_rows(&plan, table, now).await?
            }
            Strategy::Merge(_) => self.clear_columns(&plan, now).await?,
        }
        let evolution = self.evolution(plan.earlier, table);
        self.draft.evolve(&evolution).await?;
        staging.evolve(&Evolution::by_name(&staging.schema, &evolution.schema)).await?;
        staging.settle().await?;
        check_files_exist(staging).await?;

        if let Strategy::Merge(merge) = plan.strategy {
            Load::new(&mut self.draft, table, TableRole::Live, now)?.prepare_kept_rows(merge, staging, stamp).await?;
        }
        self.draft.files.append(&mut staging.files);
        self.draft.deleted.extend(staging.deleted.drain());
        self.draft.thinned.append(&mut staging.thinned);
        self.draft.written.append(&mut staging.written);
        self.note(table);
        Ok(())
    }

    fn remove_all_rows(&mut self) {
        self.draft.clear();
        self.draft.cleared.push(None);
    }

    async fn remove_own_rows(&mut self, plan: &ReloadPlan<'_>, table: &Table, now: i64) -> Result<()> {
        if self.others(table).is_empty() && !plan.may_hold_other_rows {
            self.remove_all_rows();
        } else if let Some(earlier) = plan.earlier {
            Load::new(&mut self.draft, earlier, TableRole::Live, now)?.delete_all().await?;
            self.draft.cleared.push(Some(earlier.generation));
        }
        Ok(())
    }

    async fn clear_columns(&mut self, plan: &ReloadPlan<'_>, now: i64) -> Result<()> {
        let cleared = plan.cleared.all();
        let Some(earlier) = plan.earlier.filter(|_| !cleared.is_empty()) else { return Ok(()) };
        Load::new(&mut self.draft, earlier, TableRole::Live, now)?.erase(&cleared).await
    }
}

pub struct Reload<'a> {
    pub river: &'a str,
    pub earlier: Option<&'a Table>,
    pub table: &'a Table,
    pub policy: OnExistingTable,
    pub stamp: ChangeMetadata,
    pub now: i64,
}

impl Load<'_> {
    /// Changes the existing rows so that adding the snapshot's files completes the merge.
    async fn prepare_kept_rows(&mut self, merge: Merge, staging: &mut Draft, stamp: ChangeMetadata) -> Result<()> {
        match merge {
            Merge::Skip | Merge::Append => Ok(()),
            Merge::AppendToHistory => self.draft.write(self.fitted.truncate_row(stamp)?).await,
            Merge::ReplaceLiveRows => {
                let live = self.select_live().await?;
                self.delete(live).await
            }
            Merge::KeepMissing => self.delete_replaced(staging).await,
            Merge::SoftDeleteMissing => {
                self.delete_replaced(staging).await?;
                self.mark_all_deleted(stamp).await
            }
            Merge::KeepAdopted => {
                let loaded = self.select(metadata::TRANSACTION_ORDER, |order| order != Value::Null).await?;
                self.delete(loaded).await?;
                self.delete_replaced(staging).await
            }
        }
    }

    /// Deletes the rows whose keys the snapshot has.
    async fn delete_replaced(&mut self, staging: &mut Draft) -> Result<()> {
        const KEYS_A_SEARCH: usize = 1 << 18;
        let (key, folder) = (self.fitted.key(), index_folder(self.table, TableRole::Staging));
        for file in self.draft.all_files().await? {
            let live = self.draft.live(file.clone()).await?;
            let (mut reader, mut rows, mut keys) = (self.draft.read(&live, &key).await?, Vec::new(), Vec::new());
            let mut is_read = false;
            while !is_read {
                match reader.next().await? {
                    Some(chunk) => {
                        keys.extend(keys_of(&key, &chunk.arrays)?);
                        rows.extend(chunk.rows);
                    }
                    None => is_read = true,
                }
                if is_read || keys.len() >= KEYS_A_SEARCH {
                    let found = staging.locate(&folder, &key, &keys).await?;
                    let replaced = rows.drain(..).zip(keys.drain(..)).filter(|(_, key)| found.contains_key(key));
                    let replaced: RoaringBitmap = replaced.map(|(row, _)| row).collect();
                    if !replaced.is_empty() {
                        self.draft.delete((file.clone(), replaced)).await?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// No version of the table refers to the snapshot's files yet, so another program's clean-up may have deleted them.
async fn check_files_exist(staging: &mut Draft) -> Result<()> {
    let (store, keys) = (&staging.site.store, staging.files.keys());
    let there = together(keys.clone().map(|key| store.exists(key)).collect()).await?;
    keys.zip(there).find(|(_, is_there)| !is_there).map_or(Ok(()), |(key, _)| Err(lost_file(key)))
}
