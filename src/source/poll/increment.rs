//! One poll of a table with a cursor. Its rows and the cursor after them are one batch, so a crash repeats it whole.

use std::{pin::pin, sync::Arc};

use futures::TryStreamExt;

use super::{
    cursor::{Sieve, is_worth_storing},
    reading::Reading,
};
use crate::{
    model::{
        ChangeCounts, ChangeMetadata, Error, ExtractMode, Generation, Op, Result, RowsBuilder, Table,
        calendar::now_ms,
        testing::{self, crash_point},
    },
    postgres::Session,
    source::{Reader, Source, snapshot::changed, wal_position},
    zone::{BatchDraft, EncodedPart, Entry, GenerationState, PartContent, SpacePriority},
};

const PART_BYTES: u64 = 4 << 20;

impl Source {
    pub(super) async fn poll_once(&self, session: &Session, log: &GenerationState) -> Result<()> {
        let (table, before) = (log.table(), log.cursor.clone().unwrap_or_default());
        let at = wal_position(session).await?;
        let reading = Reading::begin(self, session, log.tracked.clone()).await?;
        let after = reading.advance(&before).await?;
        if after.horizon < before.horizon {
            self.board.reload(&table.name, table.generation, "the source has gone back to an earlier state");
            return Err(changed(&table.name));
        }

        let order = table.generation.0 + Generation::WIDTH + self.zone.state().head as i64;
        let mut changes =
            Changes::new(table, ChangeMetadata { transaction: None, order, position: at, time_ms: now_ms() });
        let (mut sieve, mut scratch) = (Sieve::new(&before), Vec::new());
        let leavers = !changes.only_inserts && !table.key.is_empty();
        let mut rows = pin!(reading.rows((&before, Some(&after)), leavers).await?);
        while let Some(row) = rows.try_next().await? {
            if let Some(within) = reading.sift(&mut sieve, &row)?.filter(|&within| within || leavers) {
                reading.shaper.push(&mut changes.rows, &mut scratch, Reader::fields(&row))?;
                changes.end_row(within);
            }
            if changes.rows.bytes() >= changes.part_bytes {
                changes.stage(self).await?;
                crash_point("poll.spilled");
            }
        }
        if changes.any {
            reading.check_key_is_unique(Some(&before)).await?;
        }
        reading.end().await?;

        let found = changes.any && !sieve.met_the_same();
        if found {
            changes.stage(self).await?;
        }
        let after = sieve.finish(after);
        if found || is_worth_storing(&before, &after) {
            let mut draft = if found { changes.draft } else { BatchDraft::default() };
            draft.entries.push(Entry::Cursor(log.cursor_update(after)));
            crash_point("poll.before_commit");
            self.zone.commit(draft).await?;
            crash_point("poll.committed");
        }
        self.note_poll(table, at);
        Ok(())
    }
}

struct Changes {
    table: Arc<Table>,
    stamp: ChangeMetadata,
    only_inserts: bool,
    part_bytes: usize,
    rows: RowsBuilder,
    counts: ChangeCounts,
    draft: BatchDraft,
    any: bool,
}

impl Changes {
    fn new(table: &Arc<Table>, stamp: ChangeMetadata) -> Self {
        Self {
            table: table.clone(),
            stamp,
            only_inserts: table.extract.mode == ExtractMode::UniqueIncrementing,
            part_bytes: testing::setting("BATCH_BYTES").unwrap_or(PART_BYTES) as usize,
            rows: RowsBuilder::with_metadata(&table.columns),
            counts: ChangeCounts::default(),
            draft: BatchDraft::default(),
            any: false,
        }
    }

    fn end_row(&mut self, within: bool) {
        let (op, count) = match (within, self.only_inserts) {
            (false, _) => (Op::Delete, &mut self.counts.deletes),
            (true, false) => (Op::Update, &mut self.counts.updates),
            (true, true) if self.table.is_append_only() => (Op::Insert, &mut self.counts.inserts),
            // An insert would promise that the target lacks the row, which is not so after the cursor was set back.
            (true, true) => (Op::Update, &mut self.counts.inserts),
        };
        *count += 1;
        self.rows.end_change(op, self.stamp);
        self.any = true;
    }

    async fn stage(&mut self, source: &Source) -> Result<()> {
        let rows = std::mem::replace(&mut self.rows, RowsBuilder::with_metadata(&self.table.columns));
        if rows.rows() == 0 {
            return Ok(());
        }
        let content =
            PartContent::Changes { counts: std::mem::take(&mut self.counts), first_commit_ms: self.stamp.time_ms };
        let table = self.table.clone();
        let part = tokio::task::spawn_blocking(move || EncodedPart::new(&table, content, rows));
        let part = part.await.map_err(Error::internal)??;
        source.zone.check_free_space(part.size(), SpacePriority::Snapshot)?;
        source.zone.stage(&mut self.draft, part).await
    }
}
