//! Finds a table's rows in its new snapshot, by key or by all of their values.

use std::collections::HashMap;

use roaring::RoaringBitmap;

use super::{
    LakeColumn, PendingVersion,
    index::keys_of,
    merge::TableLoader,
    pending::FileRows,
    state_store::{index_folder, values_index_folder},
};
use crate::{
    model::Result,
    target::{TableRole, layout::FieldSource},
};

const KEYS_PER_LOOKUP: usize = 1 << 18;

/// Some row numbers of each data file, by the file's key.
pub type RowsByFile = HashMap<String, RoaringBitmap>;

/// Rows of the table, and the snapshot's rows that they match.
#[derive(Default)]
struct Matches {
    in_table: Vec<FileRows>,
    in_snapshot: HashMap<String, FileRows>,
}

#[derive(Clone, Copy, PartialEq)]
enum MatchBy {
    Key,
    /// If another program has duplicated a row, only one copy matches.
    Values,
}

impl TableLoader<'_> {
    /// Returns (index in the source table, index in the lake table) for each of [`crate::model::Table::compared_columns`].
    pub fn compared_indexes(&self) -> Vec<(usize, usize)> {
        let with_lake_index = |(index, _)| Some((index, self.projection.index_of(FieldSource::Data(index))?));
        self.table.compared_columns().filter_map(with_lake_index).collect()
    }

    pub fn compared_columns(&self) -> Vec<LakeColumn> {
        self.compared_indexes().into_iter().map(|(_, lake_index)| self.projection.columns[lake_index].clone()).collect()
    }

    /// Takes the rows that equal one of `candidates` out of the snapshot, and adds those candidates to `equal_rows`.
    /// After an error, neither has changed.
    pub async fn keep_equal_rows(&mut self, staging: &mut PendingVersion, candidates: Vec<FileRows>) -> Result<()> {
        let mut matches = self.find_in_snapshot(staging, candidates, MatchBy::Values).await?;
        for (_, file_rows) in matches.in_snapshot.drain() {
            staging.delete(file_rows).await?;
        }
        self.equal_rows.extend(matches.in_table.into_iter().map(|(file, rows)| (file.key.clone(), rows)));
        Ok(())
    }

    /// Returns those of `candidates` whose keys the snapshot has.
    pub async fn find_replaced(
        &mut self,
        staging: &mut PendingVersion,
        candidates: Vec<FileRows>,
    ) -> Result<Vec<FileRows>> {
        Ok(self.find_in_snapshot(staging, candidates, MatchBy::Key).await?.in_table)
    }

    async fn find_in_snapshot(
        &mut self,
        staging: &mut PendingVersion,
        candidates: Vec<FileRows>,
        match_by: MatchBy,
    ) -> Result<Matches> {
        let (columns, folder) = &match match_by {
            MatchBy::Key => (self.projection.key(), index_folder(self.table, TableRole::Staging)),
            MatchBy::Values => (self.compared_columns(), values_index_folder(self.table)),
        };
        staging.has_versions = self.table.keeps_versions();
        let mut matches = Matches::default();
        for candidates in candidates {
            let mut reader = self.pending.read(&candidates, columns).await?;
            let mut matched = RoaringBitmap::new();
            let mut rows = Vec::new();
            let mut keys = Vec::new();
            let mut is_read = false;
            while !is_read {
                match reader.next().await? {
                    Some(chunk) => {
                        keys.extend(keys_of(columns, &chunk.arrays)?);
                        rows.extend(chunk.rows);
                    }
                    None => is_read = true,
                }
                if !is_read && keys.len() < KEYS_PER_LOOKUP {
                    continue;
                }
                let found = staging.locate(folder, columns, &keys).await?;
                for (row, key) in rows.drain(..).zip(keys.drain(..)) {
                    let Some(location) = found.get(&key).and_then(|locations| locations.first()) else { continue };
                    let no_rows = || (location.file.clone(), RoaringBitmap::new());
                    let (_, taken) = matches.in_snapshot.entry(location.file.key.clone()).or_insert_with(no_rows);
                    if taken.insert(location.row) || match_by == MatchBy::Key {
                        matched.insert(row);
                    }
                }
            }
            if !matched.is_empty() {
                matches.in_table.push((candidates.0, matched));
            }
        }
        Ok(matches)
    }
}
