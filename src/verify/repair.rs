//! Reading differing rows again, and merging them while the target stands at the point where they were read.

use std::{collections::BTreeSet, pin::pin};

use futures::TryStreamExt;

use super::{Key, Verifier, lock};
use crate::{
    load::fold,
    model::{
        BadValue, ChangeMetadata, Error, Generation, Op, Position, Reason, Result, Rows, RowsBuilder, Table, Value,
    },
    source::{Locked, Reader},
    target,
};

/// Few enough that large rows fit in memory.
const KEYS_A_MERGE: usize = 50;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Repaired {
    pub read_again: usize,
    /// Rows that the source no longer has.
    pub deleted: usize,
}

impl Verifier<'_> {
    pub async fn repair(&self, generation: Generation, keys: &BTreeSet<Key>) -> Result<Repaired> {
        let mut target = target::connect(&self.connector()).await?;
        let (reader, held) = self.align().await?;
        let Some(table) = held.tables.iter().find(|table| table.generation == generation) else {
            return Ok(Repaired::default());
        };
        let (locked, mut renamed) = lock(&reader, table).await?;
        // A connector is given the table with all the columns that it has recorded.
        for (position, column) in table.columns.iter().enumerate().filter(|(_, column)| column.is_dropped()) {
            renamed.columns.insert(position, column.clone());
        }
        let (table, mut found) = (renamed, 0);
        target.begin().await?;
        for keys in keys.iter().collect::<Vec<_>>().chunks(KEYS_A_MERGE) {
            let changes = read_again(&reader, &locked, &table, keys).await?;
            found += changes.len() - keys.len();
            target.merge(&table, &fold(&table, vec![changes], Position(0)..Position::MAX), false).await?;
        }
        reader.release(locked).await?;
        if let Some((_, error)) = target.violation().await? {
            return Err(error);
        }
        self.source.zone.check_claim().await?;
        target.commit().await?;
        Ok(Repaired { read_again: found, deleted: keys.len().saturating_sub(found) })
    }
}

/// A delete of each key, and then an update for each that the source has.
async fn read_again(reader: &Reader, locked: &Locked, table: &Table, keys: &[&Key]) -> Result<Rows> {
    let point = &reader.point;
    let stamp = ChangeMetadata::of_snapshot(table.generation, point.lsn, point.taken_ms);
    let (key_columns, mut scratch) = (table.key_columns(), Vec::new());
    let (mut wanted, mut changes) =
        (RowsBuilder::without_metadata(&key_columns), RowsBuilder::with_metadata(&table.columns));
    let mut add = |key: &Key| {
        for (position, column) in table.columns.iter().enumerate() {
            let part = table.key.iter().position(|&id| id == column.id);
            let text = part.and_then(|part| key.get(part)?.as_ref());
            let value =
                text.map_or(Ok(Value::Null), |text| Value::parse(column.kind, text.as_bytes(), &mut scratch))?;
            changes.push(position, value)?;
            part.map_or(Ok(()), |part| wanted.push(part, value))?;
        }
        changes.end_change(Op::Delete, stamp);
        wanted.end_row();
        Ok(())
    };
    keys.iter().try_for_each(|key| add(key)).map_err(|bad: BadValue| {
        Error::new(Reason::InvalidValue, format!("A key of {} in the target is {bad}", table.name), "Reload the table.")
    })?;

    let wanted = Rows::new(&wanted.finish()?, &key_columns, stamp)?;
    let shaper = reader.shaper(&table.clone().into())?;
    let mut rows = pin!(reader.select(locked, &shaper, &wanted).await?);
    while let Some(row) = shaper.explain(rows.try_next().await, "read differing rows again")? {
        shaper.push(&mut changes, &mut scratch, Reader::fields(&row))?;
        changes.end_change(Op::Update, stamp);
    }
    Rows::new(&changes.finish()?, &table.columns, stamp)
}
