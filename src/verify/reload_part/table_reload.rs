//! The three steps that reload a part of one table.

use std::{collections::HashMap, sync::Arc};

use futures::TryStreamExt;

use super::{
    ReloadedPart,
    source_rows::{Counterpart, RowHash, RowHasher, SourceRows},
    writer::{PartWriter, parse_keys},
};
use crate::{
    model::{ChangeMetadata, ColumnLimit, Result, Rows, Table},
    source::snapshot::{ReadCondition, RowPages, RowSet, TableReader},
    target::{Layout, ReadBack, Target, warehouse::TextRow},
    verify::comparison::AllowedExtraRows,
};

const PAGE_BYTES: usize = 2 << 20;
/// The target's rows go to the source in groups that take about this much memory.
const GROUP_BYTES: usize = 8 << 20;
/// What a value takes in memory besides its text.
const CELL_BYTES: usize = 40;

pub struct TableReload<'a> {
    pub source: &'a dyn TableReader,
    /// This connection only reads.
    pub target: &'a mut dyn Target,
    /// It has no dropped columns.
    pub table: &'a Arc<Table>,
    pub condition: ReadCondition,
    pub extras: AllowedExtraRows,
    pub can_read_by_key: bool,
    pub writer: PartWriter<'a>,
    pub outcome: ReloadedPart,
}

/// Turns the rows of both sides into hashes that can be compared.
struct Hashing {
    layout: Layout,
    hasher: RowHasher,
}

/// Rows of the target, each with its `__transaction_order` after its values.
#[derive(Default)]
struct Group {
    rows: Vec<TextRow>,
    bytes: usize,
}

impl Group {
    fn push(&mut self, row: TextRow) {
        self.bytes += row.iter().map(|cell| CELL_BYTES + cell.as_ref().map_or(0, String::len)).sum::<usize>();
        self.rows.push(row);
    }

    fn take_if_full(&mut self) -> Option<Vec<TextRow>> {
        (self.bytes >= GROUP_BYTES).then(|| std::mem::take(self).rows)
    }
}

impl TableReload<'_> {
    pub async fn run(mut self) -> Result<ReloadedPart> {
        let layout = self.target.read_back_layout(self.table).await?;
        let kinds = layout.fields[..self.table.columns.len()].iter().map(|field| field.target_kind).collect();
        let hashing = Hashing { layout, hasher: RowHasher::new(self.table.key_indexes(), kinds) };
        let mut round = Some(SourceRows::first_round());
        while let Some(mut source_rows) = round {
            self.hash_source_rows(&hashing, &mut source_rows).await?;
            self.check_target_rows(&hashing, &mut source_rows).await?;
            self.write_missing_rows(&hashing, &mut source_rows).await?;
            round = source_rows.next_round();
        }
        self.writer.flush().await?;
        Ok(self.outcome)
    }

    async fn hash_source_rows(&mut self, hashing: &Hashing, source_rows: &mut SourceRows) -> Result<()> {
        let mut pages = Some(self.source.read(self.table, RowSet::Matching(&self.condition)).await?);
        while let Some((_, hashes)) = self.next_page(&mut pages, hashing).await? {
            hashes.into_iter().for_each(|hash| source_rows.add(hash));
        }
        self.outcome.matching += source_rows.missing();
        Ok(())
    }

    async fn check_target_rows(&mut self, hashing: &Hashing, source_rows: &mut SourceRows) -> Result<()> {
        let table = self.table;
        // In a history, a row that is replaced gets a delete, even if its stale values are outside the limits.
        let limits = if table.is_append_only() { &[][..] } else { &self.condition.limits };
        let ReadBack { mut pages, .. } = self.target.read_back_within(table, limits).await?;
        // Calculated columns are not read back, so only writing a row makes sure that they are right.
        let rewrites_all = !table.shaping.calculated.is_empty() && !table.key.is_empty() && !table.is_append_only();
        let (mut untested, mut strays) = (Group::default(), Group::default());
        while let Some(page) = pages.try_next().await? {
            for row in page {
                let hash = hashing.hasher.hash(&row);
                if !source_rows.covers(hash) || rewrites_all && source_rows.has_identity_of(hash) {
                    continue;
                }
                match source_rows.find(hash) {
                    Counterpart::Equal => {}
                    Counterpart::Different if !table.key.is_empty() => self.writer.supersede(&row).await?,
                    _ if self.is_outside_limits(&row) => {}
                    _ => untested.push(row),
                }
                if let Some(rows) = untested.take_if_full() {
                    self.keep_matching(rows, &mut strays).await?;
                }
                if let Some(rows) = strays.take_if_full() {
                    self.settle_strays(hashing, rows).await?;
                }
            }
        }
        self.keep_matching(untested.rows, &mut strays).await?;
        self.settle_strays(hashing, strays.rows).await
    }

    fn is_outside_limits(&self, row: &TextRow) -> bool {
        let excludes =
            |limit: &ColumnLimit| limit.excludes(self.table.columns[limit.index].kind, row[limit.index].as_deref());
        self.condition.limits.iter().any(excludes)
    }

    async fn keep_matching(&self, mut rows: Vec<TextRow>, matching: &mut Group) -> Result<()> {
        if !rows.is_empty() {
            for index in self.source.find_matches(self.table, &self.condition, &rows).await? {
                matching.push(std::mem::take(&mut rows[index]));
            }
        }
        Ok(())
    }

    /// A stray is a row that matches in the target, and that is not among the source's matching rows. It gets the
    /// source's values if the source has its key, and is removed otherwise.
    async fn settle_strays(&mut self, hashing: &Hashing, mut strays: Vec<TextRow>) -> Result<()> {
        if !self.table.key.is_empty() && !strays.is_empty() {
            let keys = self.can_read_by_key.then(|| parse_keys(self.table, &strays)).transpose()?;
            let mut pages = Some(self.source.read(self.table, keys.as_ref().map_or(RowSet::All, RowSet::Keys)).await?);
            let mut by_key: HashMap<_, _> =
                strays.drain(..).map(|row| (hashing.hasher.hash(&row).identity, row)).collect();
            while let Some((rows, hashes)) = self.next_page(&mut pages, hashing).await? {
                for (index, hash) in hashes.into_iter().enumerate() {
                    let Some(stale) = by_key.remove(&hash.identity) else { continue };
                    self.writer.supersede(&stale).await?;
                    self.writer.write(&rows, index).await?;
                    self.outcome.written += 1;
                }
            }
            strays.extend(by_key.into_values());
        }
        for row in strays {
            let is_adopted = row.last().is_some_and(Option::is_none);
            if self.extras.allow(is_adopted) {
                self.outcome.kept += 1;
            } else {
                self.writer.remove(&row).await?;
                self.outcome.removed += 1;
            }
        }
        Ok(())
    }

    async fn write_missing_rows(&mut self, hashing: &Hashing, source_rows: &mut SourceRows) -> Result<()> {
        if source_rows.missing() == 0 {
            return Ok(());
        }
        let mut pages = Some(self.source.read(self.table, RowSet::Matching(&self.condition)).await?);
        while let Some((rows, hashes)) = self.next_page(&mut pages, hashing).await? {
            for (index, hash) in hashes.into_iter().enumerate() {
                if source_rows.take(hash) {
                    self.writer.write(&rows, index).await?;
                    self.outcome.written += 1;
                }
            }
        }
        Ok(())
    }

    /// Returns the source's next rows with their hashes. It sets `pages` to `None` with the last of them.
    async fn next_page(
        &mut self,
        pages: &mut Option<Box<dyn RowPages>>,
        hashing: &Hashing,
    ) -> Result<Option<(Rows, Vec<RowHash>)>> {
        let Some(open) = pages else { return Ok(None) };
        let page = open.next(PAGE_BYTES).await?;
        if page.is_last {
            *pages = None;
        }
        let batch = page.rows.finish()?;
        let rows = || Rows::new(&batch, &self.table.columns, ChangeMetadata::default());
        let (printed, rows) = (hashing.layout.print_rows(rows()?), rows()?);
        if printed.is_err() {
            // A value does not fit its column. Writing it makes the loader widen the column, or say why it cannot.
            for row in 0..rows.len() {
                self.writer.write(&rows, row).await?;
            }
            self.writer.flush().await?;
        }
        Ok(Some((rows, printed?.iter().map(|row| hashing.hasher.hash(row)).collect())))
    }
}
