//! Applying changes: a changed row is deleted from its file, and written again into a new one.

use std::collections::{BTreeMap, HashMap};

use arrow_array::ArrayRef;
use arrow_select::interleave::interleave;

use super::{
    Draft, diverged,
    draft::Picked,
    fitted::{Fitted, borrowed_bytes, length, pieces},
    locate::{Spot, by_file},
    records::index_folder,
    view,
};
use crate::{
    model::{BackfillMode, ChangeMetadata, ChangeSet, Error, Op, Result, Rows, Table, Value, Write, metadata},
    target::{
        TableRole,
        plain::{Fill, Row},
    },
};

/// One table of the source at work on its table in the lake.
pub struct Load<'a> {
    pub draft: &'a mut Draft,
    pub table: &'a Table,
    pub fitted: Fitted,
    index_folder: String,
}

impl<'a> Load<'a> {
    pub fn new(draft: &'a mut Draft, table: &'a Table, place: TableRole, now: i64) -> Result<Self> {
        Ok(Self { fitted: Fitted::new(draft, table, now)?, draft, table, index_folder: index_folder(table, place) })
    }

    pub async fn merge(&mut self, delta: &ChangeSet) -> Result<()> {
        let mirrors = self.draft.traits.mirrors;
        let (carrying, whole): (Vec<_>, Vec<_>) =
            delta.writes.iter().partition(|write| mirrors && write.image.origin().is_some());
        // A file can still be read when its rows have been deleted.
        let origins = self.find_origins(delta, &carrying).await?;
        if !self.table.is_append_only() {
            match delta.truncate {
                Some(row) if self.table.has_soft_deletes() => self.mark_all_deleted(delta.metadata(row)).await?,
                Some(_) => self.delete_all().await?,
                None => {}
            }
            self.remove(delta).await?;
        }
        self.write_carrying(delta, &carrying, origins).await?;
        self.write(delta, &whole).await
    }

    /// Into a snapshot that is being built.
    pub async fn fill(&mut self, delta: &ChangeSet) -> Result<()> {
        let rows: Vec<_> = delta.removals.iter().map(|removal| Row::removed(removal.row)).collect();
        let spots = self.locate(&self.fitted.keys(delta, &rows)?).await?;
        self.delete(by_file(spots.into_values().flatten())).await?;
        self.write(delta, &delta.writes.iter().collect::<Vec<_>>()).await
    }

    async fn write(&mut self, delta: &ChangeSet, writes: &[&Write]) -> Result<()> {
        let rows: Vec<_> = writes.iter().map(|write| Row::from(*write)).collect();
        for piece in pieces(&rows, |row| borrowed_bytes(delta, row)) {
            self.draft.write(self.fitted.arrays(delta, piece)?).await?;
        }
        Ok(())
    }

    /// So that the first change need not wait for it.
    pub async fn build_index(&mut self) -> Result<()> {
        self.draft.cover(&self.index_folder, &self.fitted.key()).await.map(drop)
    }

    async fn locate(&mut self, keys: &[u128]) -> Result<HashMap<u128, Vec<Spot>>> {
        self.draft.locate(&self.index_folder, &self.fitted.key(), keys).await
    }

    pub async fn delete(&mut self, picked: Vec<Picked>) -> Result<()> {
        for picked in picked {
            self.draft.delete(picked).await?;
        }
        Ok(())
    }

    /// Takes out the rows that the delta removes or replaces.
    async fn remove(&mut self, delta: &ChangeSet) -> Result<()> {
        let is_keyed = !self.table.key.is_empty();
        let removed = delta.removals.iter().map(|removal| Row::removed(removal.row));
        // Even a new key is looked for, since the table may have been adopted or its position moved back.
        let rows: Vec<_> = removed.chain(delta.writes.iter().filter(|_| is_keyed).map(Row::from)).collect();
        let keys = self.fitted.keys(delta, &rows)?;
        let mut found = self.locate(&keys).await?;
        let (mut gone, mut stamps) = (Vec::new(), HashMap::new());
        for (removal, key) in delta.removals.iter().zip(&keys) {
            let spots = found.entry(*key).or_default();
            let mut kept = 0;
            if !is_keyed {
                spots.retain(|spot| spot.rank & 1 == 1);
                let never_had = (self.table.start == BackfillMode::Skipped).then_some(0);
                kept = spots
                    .len()
                    .checked_sub(removal.copies as usize)
                    .or(never_had)
                    .ok_or_else(|| lacks_rows(self.table))?;
            }
            for spot in spots.drain(kept..) {
                if self.table.has_soft_deletes() {
                    let of_file: &mut BTreeMap<_, _> = stamps.entry(spot.file.key.clone()).or_default();
                    of_file.insert(spot.row, delta.metadata(removal.row));
                }
                gone.push(spot);
            }
        }
        if self.table.has_soft_deletes() {
            for picked in by_file(std::mem::take(&mut gone)) {
                let stamps = &stamps[&picked.0.key];
                self.mark_deleted(picked, |row| stamps[&row]).await?;
            }
        }
        gone.extend(found.into_values().filter(|_| is_keyed).flatten());
        self.delete(by_file(gone)).await
    }

    /// The rows that this table of the source has put there, and that pass a test on one of our columns.
    pub async fn select(&mut self, column: &str, passes: impl Fn(Value) -> bool + Sync) -> Result<Vec<Picked>> {
        let (columns, member) = (self.fitted.named(&[column, metadata::SOURCE]), self.fitted.member.as_deref());
        let is_own = |rows: &Rows, at| member.is_none_or(|member| rows.value(1, at) == Value::Text(member));
        self.draft.select(&columns, |rows, at| passes(rows.value(0, at)) && is_own(rows, at)).await
    }

    pub async fn delete_all(&mut self) -> Result<()> {
        if self.fitted.member.is_none() {
            self.draft.clear();
            return Ok(());
        }
        let own = self.select_all().await?;
        self.delete(own).await
    }

    pub async fn select_all(&mut self) -> Result<Vec<Picked>> {
        self.select(metadata::LSN, |_| true).await
    }

    pub async fn select_live(&mut self) -> Result<Vec<Picked>> {
        self.select(metadata::DELETED, |deleted| deleted != Value::Bool(true)).await
    }

    pub async fn mark_all_deleted(&mut self, stamp: ChangeMetadata) -> Result<()> {
        for picked in self.select_live().await? {
            self.mark_deleted(picked, |_| stamp).await?;
        }
        Ok(())
    }

    async fn mark_deleted(&mut self, picked: Picked, stamp: impl Fn(u32) -> ChangeMetadata + Sync) -> Result<()> {
        let fitted = &self.fitted;
        let mark = |chunk: super::Chunk| {
            fitted.mark(chunk.arrays, Op::Delete, &chunk.rows.into_iter().map(&stamp).collect::<Vec<_>>())
        };
        self.draft.copy(&picked, &fitted.columns, mark).await?;
        self.draft.delete(picked).await
    }

    /// The row that holds what each write did not send. In a log, it is the last with that key.
    async fn find_origins(&mut self, delta: &ChangeSet, writes: &[&Write]) -> Result<Vec<Spot>> {
        let rows: Vec<_> = writes.iter().filter_map(|write| write.image.origin()).map(Row::removed).collect();
        let keys = self.fitted.keys(delta, &rows)?;
        let found = self.locate(&keys).await?.into_iter();
        let last: HashMap<_, _> =
            found.filter_map(|(key, spots)| Some((key, spots.into_iter().max_by_key(|spot| spot.rank)?))).collect();
        let origin = |key| last.get(key).filter(|spot| !self.table.is_append_only() || spot.rank & 1 == 1).cloned();
        keys.iter().map(origin).collect::<Option<_>>().ok_or_else(|| lacks_rows(self.table))
    }

    async fn write_carrying(&mut self, delta: &ChangeSet, writes: &[&Write], origins: Vec<Spot>) -> Result<()> {
        // Each as its place in the table and its position in the delta.
        let lacking = self.fitted.fields.iter().enumerate().filter_map(|(place, field)| match field.as_ref()?.fill {
            Fill::Data(at) if writes.iter().any(|write| write.image.row_holding(at).is_none()) => Some((place, at)),
            _ => None,
        });
        let lacking: Vec<_> = lacking.collect();
        let columns: Vec<_> = lacking.iter().map(|(place, _)| self.fitted.columns[*place].clone()).collect();
        let mut heirs = HashMap::<_, Vec<Row>>::new();
        for (write, origin) in writes.iter().zip(&origins) {
            heirs.entry((origin.file.key.as_str(), origin.row)).or_default().push(Row::from(*write));
        }
        for picked in by_file(origins.clone()) {
            let mut reader = self.draft.read(&picked, &columns).await?;
            while let Some(chunk) = reader.next().await? {
                let mut rows = Vec::new();
                for (at, row) in chunk.rows.iter().enumerate() {
                    rows.extend(heirs[&(picked.0.key.as_str(), *row)].iter().map(|heir| (*heir, at)));
                }
                let old = view(&chunk.arrays)?;
                let inherited = |at| (0..columns.len()).map(|column| length(old.value(column, at))).sum::<usize>();
                for piece in pieces(&rows, |(row, at)| borrowed_bytes(delta, row) + inherited(*at)) {
                    let arrays = self.fitted.arrays(delta, &piece.iter().map(|(row, _)| *row).collect::<Vec<_>>())?;
                    self.draft.write(complete(arrays, piece, &lacking, &chunk.arrays)?).await?;
                }
            }
        }
        Ok(())
    }
}

/// Fills what each row lacks from its row of `old`, which has an array for each of `lacking`.
fn complete(
    mut arrays: Vec<ArrayRef>,
    rows: &[(Row, usize)],
    lacking: &[(usize, usize)],
    old: &[ArrayRef],
) -> Result<Vec<ArrayRef>> {
    for (&(place, position), old) in lacking.iter().zip(old) {
        let pick =
            |(own, (row, at)): (usize, &(Row, usize))| match row.image.and_then(|image| image.row_holding(position)) {
                Some(_) => (0, own),
                None => (1, *at),
            };
        let picks: Vec<_> = rows.iter().enumerate().map(pick).collect();
        arrays[place] = interleave(&[&*arrays[place], &**old], &picks).map_err(Error::internal)?;
    }
    Ok(arrays)
}

fn lacks_rows(table: &Table) -> Error {
    diverged(format!("{} in the target lacks rows that the source has changed", table.target))
}
