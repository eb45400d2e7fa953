//! Putting a snapshot in place: its files join the table, in one commit with the removal of what they replace.

use roaring::RoaringBitmap;

use super::{
    Draft, Mark, Mirror, columns::Evolution, index::keys_of, lost_file, merge::Load, records::index_folder, together,
};
use crate::{
    model::{ChangeMetadata, Column, Error, KeptRows, OnExistingTable, Reason, Result, Table, Value, metadata},
    target::TableRole,
};

impl Mirror {
    /// Whether it has rows that this River did not load, and that `policy` lets it take.
    pub fn is_foreign(&self, river: &str, policy: OnExistingTable) -> Result<bool> {
        let (name, owner) = (&self.draft.name, &self.mark.river);
        let cause = match owner {
            _ if owner == river || owner.is_empty() && !self.log()?.contents().has_rows => return Ok(false),
            _ if policy != OnExistingTable::Fail => return Ok(true),
            _ if owner.is_empty() => format!("{name} in the target has rows that this River did not load"),
            _ => format!("{name} in the target was loaded by another River, whose id is {owner}"),
        };
        let remedy = "Set target.onExistingTable to Adopt or Replace, choose another target.schema or targetName, or \
                      drop that table.";
        Err(Error::new(Reason::TableExists, cause, remedy))
    }

    pub fn evolution(&self, earlier: Option<&Table>, table: &Table) -> Evolution {
        let others = self.others(table);
        let others: Vec<_> = others.iter().map(|other| &**other).collect();
        Evolution::new(&self.draft.schema, earlier, table, &others, &self.draft.traits)
    }

    pub async fn install(&mut self, aside: &mut Draft, job: Install<'_>) -> Result<()> {
        let Install { river, earlier, table, policy, stamp, now } = job;
        let is_foreign = self.is_foreign(river, policy)?;
        let joins = earlier.is_none() && table.is_member() && self.mark.river == river;
        let adopts = policy == OnExistingTable::Adopt && (is_foreign || joins);
        let mut kept = KeptRows::of(earlier, table, policy, adopts);
        // It becomes a `mergeInto`, or ceases to be one.
        let converts = self.mark.records.values().any(|loaded| loaded.table.is_member() != table.is_member());
        if adopts
            && table.is_member()
            && self.draft.schema.position(metadata::SOURCE).is_none()
            && self.draft.traits.mirrors
        {
            let cause = format!("{} in the target has no column __source, so its rows are of no member", table.target);
            let remedy = "Add and fill that text column, or set target.onExistingTable to Replace.";
            return Err(Error::new(Reason::TableExists, cause, remedy));
        }
        if converts && !adopts {
            (kept, self.draft.schema.columns) = (KeptRows::Nothing, Vec::new());
        }
        if converts || self.mark.river != river {
            self.mark = Mark { river: river.into(), ..Mark::default() };
        }
        match earlier {
            Some(earlier) if kept != KeptRows::Nothing => {
                // A hash would not convert to the column's own type.
                let unhashed = earlier.columns.iter().filter(|was| {
                    let is_plain = |is: &Column| !is.is_dropped() && table.shaping.hashing(is.id).is_none();
                    earlier.shaping.hashing(was.id).is_some()
                        && table.matching_column(earlier, was).is_some_and(is_plain)
                });
                let hidden: Vec<_> = table.newly_hidden(earlier).into_iter().chain(unhashed).collect();
                if !hidden.is_empty() {
                    Load::new(&mut self.draft, earlier, TableRole::Live, now)?.erase(&hidden).await?;
                }
            }
            Some(earlier) if !self.others(table).is_empty() => {
                Load::new(&mut self.draft, earlier, TableRole::Live, now)?.delete_all().await?;
                self.draft.cleared.push(Some(earlier.generation));
            }
            _ if kept == KeptRows::Nothing && self.others(table).is_empty() => {
                self.draft.clear();
                self.draft.cleared.push(None);
            }
            _ => {}
        }
        let evolution = self.evolution(earlier, table);
        self.draft.evolve(&evolution).await?;
        aside.evolve(&Evolution::by_name(&aside.schema, &evolution.schema)).await?;
        aside.settle().await?;
        check_whole(aside).await?;

        let mut load = Load::new(&mut self.draft, table, TableRole::Live, now)?;
        match kept {
            KeptRows::Nothing | KeptRows::Untouched => {}
            KeptRows::History => load.draft.write(load.fitted.truncate_row(stamp)?).await?,
            KeptRows::SoftDeleted if table.key.is_empty() => {
                let live = load.select_live().await?;
                load.delete(live).await?;
            }
            KeptRows::SoftDeleted => {
                load.delete_replaced(aside).await?;
                load.mark_all_deleted(stamp).await?;
            }
            KeptRows::Unreplaced if table.key.is_empty() => {}
            KeptRows::Unreplaced => load.delete_replaced(aside).await?,
            KeptRows::Adopted => {
                let loaded = load.select(metadata::TRANSACTION_ORDER, |order| order != Value::Null).await?;
                load.delete(loaded).await?;
                load.delete_replaced(aside).await?;
            }
        }
        self.draft.files.append(&mut aside.files);
        self.draft.deleted.extend(aside.deleted.drain());
        self.draft.thinned.append(&mut aside.thinned);
        self.draft.written.append(&mut aside.written);
        self.note(table);
        Ok(())
    }
}

pub struct Install<'a> {
    pub river: &'a str,
    pub earlier: Option<&'a Table>,
    pub table: &'a Table,
    pub policy: OnExistingTable,
    pub stamp: ChangeMetadata,
    pub now: i64,
}

impl Load<'_> {
    /// Deletes the rows whose keys the snapshot has.
    async fn delete_replaced(&mut self, aside: &mut Draft) -> Result<()> {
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
                    let found = aside.locate(&folder, &key, &keys).await?;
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

/// Until now no version has needed these files, so someone's clean-up may have taken them.
async fn check_whole(aside: &mut Draft) -> Result<()> {
    let (store, keys) = (&aside.site.store, aside.files.keys());
    let there = together(keys.clone().map(|key| store.exists(key)).collect()).await?;
    keys.zip(there).find(|(_, is_there)| !is_there).map_or(Ok(()), |(key, _)| Err(lost_file(key)))
}
