//! Applies a change set to a table. In the statements, `t` is the table and `s` is the rows that were sent.

use std::sync::Arc;

use super::{
    Postgres, TableDefinition,
    fields::{Field, Row, fields, list, member_filter_sql, staging_fields},
    keyless::{self, HashedColumn},
    pipeline::{Pipeline, StatementId},
    reload_in_place::{mark_all_deleted, on_conflict},
    send::{SentRows, row_of},
};
use crate::{
    model::{BackfillMode, ChangeSet, ColumnKind, MergeMethod, Op, Result, Table, TableName, Write, metadata},
    postgres::qualified,
    target::{MergeAttempt, TableFailure, TableMerge, TableRole},
};

/// Writes one change set to one table.
pub struct TableWriter<'a> {
    pub target: &'a Postgres,
    pub table: &'a Table,
    pub changes: &'a ChangeSet,
    /// The quoted name of the live or staging table.
    pub name: String,
    pub definition: Arc<TableDefinition>,
    pub fields: Vec<Field>,
    /// The indexes of the key's columns, which are also their indexes in `fields`.
    pub key: Vec<usize>,
    /// The table is shared by the members of a `mergeInto`, so its columns may have wider types than this member's.
    pub is_shared: bool,
    /// `None` is the default, which is an UPDATE and then an INSERT.
    pub method: Option<MergeMethod>,
    pub attempt: MergeAttempt,
    /// The columns of a keyless table's row index, if there are rows to find with it.
    pub row_index: Vec<HashedColumn>,
    /// New rows may be sent with COPY.
    pub may_copy: bool,
}

/// An UPDATE that was sent. If it finds fewer rows than it has writes, the others must still be inserted.
pub struct SentUpdate<'a> {
    pub statement: StatementId,
    pub writes: Vec<&'a Write>,
}

impl<'a> TableWriter<'a> {
    pub fn staging(target: &'a Postgres, table: &'a Table, changes: &'a ChangeSet) -> Self {
        let name = target.table_name(TableRole::Staging, table);
        Self {
            target,
            table,
            changes,
            name: qualified(&name),
            definition: TableDefinition::plain(&name).into(),
            fields: staging_fields(table),
            key: table.key_indexes(),
            is_shared: false,
            method: None,
            attempt: MergeAttempt::First,
            row_index: Vec::new(),
            may_copy: true,
        }
    }

    /// Asks the server everything that the statements depend on, so that they can then be sent without waiting.
    pub async fn live(target: &'a Postgres, merge: &TableMerge<'a>) -> Result<Self> {
        let &TableMerge { table, changes, attempt } = merge;
        let needs_row_index = keyless::needs_row_index(table) && !changes.removals.is_empty();
        let mut writer = Self {
            target,
            table,
            changes,
            name: qualified(&table.target),
            definition: target.definition(table).await?,
            fields: fields(table),
            key: table.key_indexes(),
            is_shared: table.is_member(),
            method: None,
            attempt,
            row_index: if needs_row_index {
                target.lookup_columns(table, changes.removals.len()).await?
            } else {
                Vec::new()
            },
            may_copy: false,
        };
        writer.method = writer.choose_method().await?;
        Ok(writer)
    }

    pub fn finds_rows_by_index(&self) -> bool {
        let rewrites_table = self.table.loading.merge_method == Some(MergeMethod::SwitchMerge);
        if self.key.is_empty() { !self.row_index.is_empty() } else { !rewrites_table }
    }

    /// Names a table that is created and dropped within the transaction. A temporary one would need another privilege.
    pub fn scratch_table(&self, purpose: &str) -> String {
        let staging = self.target.table_name(TableRole::Staging, self.table);
        qualified(&TableName::new(staging.schema, format!("{}_{purpose}", staging.name)))
    }

    /// Sends the change set's statements. The caller must check the updates that it returns.
    pub async fn merge(&self, pipeline: &mut Pipeline<'a>) -> Result<Vec<SentUpdate<'a>>, TableFailure> {
        if self.table.keeps_versions() {
            return self.add_versions(pipeline).await.map(|()| Vec::new());
        }
        // A partial row needs unchanged TOAST values from the target.
        let (partial, complete): (Vec<_>, Vec<_>) =
            self.changes.writes.iter().partition(|write| write.image.old_key_row().is_some());
        if self.table.is_append_only() {
            self.append_partial(pipeline, &partial).await?;
            self.insert(pipeline, &complete).await?;
            self.drop_unmatched_deletes(pipeline, &complete).await?;
            return Ok(Vec::new());
        }
        if self.key.is_empty() {
            self.truncate(pipeline).await?;
            self.remove_keyless_rows(pipeline).await?;
            self.insert(pipeline, &complete).await?;
            return Ok(Vec::new());
        }

        let can_update = !matches!(self.method, Some(MergeMethod::DeleteInsert | MergeMethod::SwitchMerge));
        let (in_place, moved): (Vec<_>, Vec<_>) =
            partial.into_iter().partition(|write| can_update && self.kept_its_key(write));
        let inserts_new_keys = self.method.is_none() && self.attempt == MergeAttempt::First;
        let (new, others): (Vec<_>, Vec<_>) =
            complete.into_iter().partition(|write| write.is_new_key && inserts_new_keys);
        // An UPDATE and then an INSERT is faster than MERGE, and the rows nearly always exist.
        let (to_update, to_upsert) = if self.method.is_none() { (others, Vec::new()) } else { (Vec::new(), others) };

        self.save_moved_rows(pipeline, &moved).await?;
        self.truncate(pipeline).await?;
        self.remove_keys(pipeline).await?;
        self.update_in_place(pipeline, &in_place).await?;
        let updates = self.update(pipeline, &to_update).await?;
        if !moved.is_empty() {
            self.upsert_with_moved_rows(pipeline, &to_upsert).await?;
        } else if !to_upsert.is_empty() {
            let sent = pipeline.blame(self.send_complete(&to_upsert))?;
            self.upsert(pipeline, &sent.select(), sent).await?;
        }
        self.insert(pipeline, &new).await?;
        Ok(updates)
    }

    /// Inserts the rows that these updates did not find.
    pub async fn insert_missing(
        &self,
        pipeline: &mut Pipeline<'a>,
        updates: &[SentUpdate<'_>],
    ) -> Result<(), TableFailure> {
        for update in updates {
            let sent = pipeline.blame(self.send_complete(&update.writes))?;
            self.upsert(pipeline, &sent.select(), sent).await?;
        }
        Ok(())
    }

    async fn choose_method(&self) -> Result<Option<MergeMethod>> {
        if !self.definition.non_key_identity_columns(self.table).is_empty() {
            return Ok(Some(MergeMethod::DeleteInsert));
        }
        // Two rows that swap a value under a user's unique index are accepted only if both are deleted first. That is
        // safe only if no foreign key acts on the deletes.
        if self.attempt == MergeAttempt::AfterConflict
            && (self.target.is_replica || !self.target.is_referenced(self.table).await?)
        {
            return Ok(Some(MergeMethod::DeleteInsert));
        }
        Ok(match self.table.loading.merge_method {
            Some(MergeMethod::Merge) if self.target.session.version() < 15 => None,
            method => method,
        })
    }

    /// Updates the rows that exist.
    async fn update(
        &self,
        pipeline: &mut Pipeline<'a>,
        writes: &[&'a Write],
    ) -> Result<Vec<SentUpdate<'a>>, TableFailure> {
        let mut updates = Vec::new();
        for chunk in writes.chunks(self.rows_per_chunk()) {
            let sent = pipeline.blame(self.send_complete(chunk))?;
            let update = self.update_from(&sent.select(), &self.sent_values());
            let statement = pipeline.execute(self.table, update, sent).await?;
            updates.push(SentUpdate { statement, writes: chunk.to_vec() });
        }
        Ok(updates)
    }

    /// Writes these rows and those that [`TableWriter::save_moved_rows`] has saved.
    async fn upsert_with_moved_rows(&self, pipeline: &mut Pipeline<'a>, writes: &[&Write]) -> Result<(), TableFailure> {
        let moved = format!("TABLE {}", self.scratch_table("moved"));
        if self.method.is_none() {
            pipeline.run(self.table, self.update_from(&moved, &self.sent_values())).await?;
        }
        let sent = pipeline.blame(self.send_complete(writes))?;
        self.upsert(pipeline, &format!("{} UNION ALL {moved}", sent.select()), sent).await?;
        pipeline.run(self.table, format!("DROP {moved}")).await
    }

    fn update_from(&self, rows: &str, values: &[String]) -> String {
        format!(
            "UPDATE {} t SET {} FROM ({rows}) s WHERE {}",
            self.definition.relation,
            self.assignments(values),
            self.same_key(MatchKey::Current)
        )
    }

    fn sent_values(&self) -> Vec<String> {
        (0..self.fields.len()).map(|index| format!("s.c{index}")).collect()
    }

    /// Writes the result of the query `rows`. With no method, it inserts only the missing rows, so the caller must have
    /// updated the others.
    async fn upsert(&self, pipeline: &mut Pipeline<'a>, rows: &str, sent: SentRows) -> Result<(), TableFailure> {
        let name = &self.definition.relation;
        let insert = self.insert_from(rows);
        let same_key = self.same_key(MatchKey::Current);
        let values = self.sent_values();
        let statement = match self.method {
            None => format!("{insert} WHERE NOT EXISTS (SELECT FROM {name} t WHERE {same_key})"),
            Some(MergeMethod::Merge) => format!(
                "MERGE INTO {name} t USING ({rows}) s ON {same_key} WHEN MATCHED THEN UPDATE SET {} \
                 WHEN NOT MATCHED THEN INSERT ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
                self.assignments(&values),
                self.inserted_names(),
                self.inserted_values()
            ),
            Some(MergeMethod::InsertOnConflict) => {
                format!("{insert} {}", on_conflict(self.table, &self.fields, &self.definition))
            }
            Some(MergeMethod::DeleteInsert) => {
                let delete = format!("DELETE FROM {name} t USING ({rows}) s WHERE {same_key}");
                pipeline.execute(self.table, delete, sent.clone()).await?;
                insert
            }
            Some(MergeMethod::SwitchMerge) => {
                let member_filter = member_filter_sql(self.table);
                let merged = self.scratch_table("merged");
                let names = list(self.fields.iter().map(Field::ident));
                let others = format!(
                    "SELECT {names} FROM {name} t WHERE {member_filter} AND NOT EXISTS (SELECT FROM s WHERE {same_key})"
                );
                let create = format!("CREATE UNLOGGED TABLE {merged} AS WITH s AS ({rows}) TABLE s UNION ALL {others}");
                pipeline.execute(self.table, create, sent).await?;
                let insert = self.insert_from(&format!("TABLE {merged}"));
                let switch = format!("DELETE FROM {name} t WHERE {member_filter}; {insert}; DROP TABLE {merged}");
                return pipeline.run(self.table, switch).await;
            }
        };
        pipeline.execute(self.table, statement, sent).await.map(drop)
    }

    async fn truncate(&self, pipeline: &mut Pipeline<'a>) -> Result<(), TableFailure> {
        let Some(row) = self.changes.truncate else { return Ok(()) };
        let statement = if self.table.has_soft_deletes() {
            mark_all_deleted(self.table, &self.definition, self.changes.metadata(row))
        } else {
            format!("DELETE FROM {} t WHERE {}", self.definition.relation, member_filter_sql(self.table))
        };
        pipeline.run(self.table, statement).await
    }

    /// Deletes the removed keys, or marks them as deleted if the table has soft deletes.
    async fn remove_keys(&self, pipeline: &mut Pipeline<'a>) -> Result<(), TableFailure> {
        if self.changes.removals.is_empty() {
            return Ok(());
        }
        if !self.table.has_soft_deletes() {
            return self.delete_keys(pipeline).await;
        }
        let sent = self.send(&self.removals(), |index, field| self.key.contains(&index) || field.is_metadata());
        let sent = pipeline.blame(sent)?;
        let mark = format!(
            "UPDATE {} t SET {} FROM ({}) s WHERE {} AND NOT t.{}",
            self.definition.relation,
            self.metadata_assignments("s"),
            sent.select(),
            self.same_key(MatchKey::Current),
            metadata::DELETED
        );
        pipeline.execute(self.table, mark, sent).await.map(drop)
    }

    pub async fn delete_keys(&self, pipeline: &mut Pipeline<'a>) -> Result<(), TableFailure> {
        let sent = pipeline.blame(self.send(&self.removals(), |index, _| self.key.contains(&index)))?;
        let same_key = self.same_key(MatchKey::Current);
        let delete = format!("DELETE FROM {} t USING ({}) s WHERE {same_key}", self.definition.relation, sent.select());
        pipeline.execute(self.table, delete, sent).await.map(drop)
    }

    /// Updates partial rows whose key is unchanged. Their unchanged TOAST values stay where they are, without a copy.
    async fn update_in_place(&self, pipeline: &mut Pipeline<'a>, writes: &[&Write]) -> Result<(), TableFailure> {
        for chunk in writes.chunks(self.rows_per_chunk()) {
            let (sent, values) = pipeline.blame(self.send_partial(chunk))?;
            let update = self.update_from(&sent.select(), &values);
            pipeline.execute_expecting(self.table, update, sent, chunk.len()).await?;
        }
        Ok(())
    }

    /// Completes partial rows from their old rows into the scratch table `moved`, before any old row is changed.
    async fn save_moved_rows(&self, pipeline: &mut Pipeline<'a>, writes: &[&Write]) -> Result<(), TableFailure> {
        if writes.is_empty() {
            return Ok(());
        }
        let (sent, values) = pipeline.blame(self.send_partial(writes))?;
        let values = select_list(values);
        let create = format!(
            "CREATE UNLOGGED TABLE {} AS SELECT {values} FROM ({}) s JOIN {} t ON {}",
            self.scratch_table("moved"),
            sent.select(),
            self.definition.relation,
            self.same_key(MatchKey::Origin)
        );
        pipeline.execute_expecting(self.table, create, sent, writes.len()).await.map(drop)
    }

    /// Appends partial rows to an `AppendOnly` table. Each takes its unchanged TOAST values from the last row that its
    /// key had before this change set.
    async fn append_partial(&self, pipeline: &mut Pipeline<'a>, writes: &[&Write]) -> Result<(), TableFailure> {
        use metadata::{DELETED, TRANSACTION_ORDER as ORDER};
        let Some(first) = self.changes.writes.first().map(|write| self.changes.metadata(write.metadata_row).order)
        else {
            return Ok(());
        };
        for group in self.groups_by_size(writes, |write| Some(write)) {
            let (sent, values) = pipeline.blame(self.send_partial(group))?;
            let values = select_list(values);
            let last = format!(
                "SELECT * FROM {} t WHERE {} AND {ORDER} < {first} ORDER BY {ORDER} DESC LIMIT 1",
                self.definition.relation,
                self.same_key(MatchKey::Origin)
            );
            let rows = format!("SELECT {values} FROM ({}) s, LATERAL ({last}) t WHERE NOT t.{DELETED}", sent.select());
            let insert = self.insert_from(&rows);
            pipeline.execute_expecting(self.table, insert, sent, group.len()).await?;
        }
        Ok(())
    }

    /// Removes the deletes just appended for keys that were not live in the history. Under a `where` filter, any update
    /// of a row that does not match can arrive as a delete.
    async fn drop_unmatched_deletes(&self, pipeline: &mut Pipeline<'a>, writes: &[&Write]) -> Result<(), TableFailure> {
        use metadata::{DELETED, TRANSACTION_ORDER as ORDER};
        if self.table.shaping.filter.is_none()
            || self.key.is_empty()
            || self.table.backfill_mode == BackfillMode::Skipped
        {
            return Ok(());
        }
        let deletes: Vec<_> = writes.iter().filter(|write| write.op == Op::Delete).map(|write| row_of(write)).collect();
        let Some(order) = self.fields.iter().position(|field| field.name == ORDER).filter(|_| !deletes.is_empty())
        else {
            return Ok(());
        };
        let sent = pipeline.blame(self.send(&deletes, |index, _| index == order || self.key.contains(&index)))?;
        let name = &self.definition.relation;
        let same_key = self.same_key(MatchKey::Current);
        let delete = format!(
            "DELETE FROM {name} t USING ({}) s WHERE {same_key} AND t.{ORDER} = s.c{order} AND
             (SELECT {DELETED} FROM {name} t WHERE {same_key} AND {ORDER} < s.c{order} ORDER BY {ORDER} DESC LIMIT 1) IS NOT FALSE",
            sent.select()
        );
        pipeline.execute(self.table, delete, sent).await.map(drop)
    }

    fn kept_its_key(&self, write: &Write) -> bool {
        let is_same = |origin, index| self.changes.value(origin, index) == self.changes.value(write.image.row, index);
        write.image.old_key_row().is_some_and(|origin| self.key.iter().all(|&index| is_same(origin, index)))
    }

    pub fn removals(&self) -> Vec<Row<'a>> {
        self.changes
            .removals
            .iter()
            .map(|removal| Row { op: Op::Delete, metadata_row: removal.row, image: None })
            .collect()
    }

    /// Returns a condition that matches the row `t` to the sent row `s`.
    pub fn same_key(&self, key: MatchKey) -> String {
        let prefix = match key {
            MatchKey::Current => 'c',
            MatchKey::Origin => 'o',
        };
        let equal = |&index: &usize| format!("t.{} = s.{prefix}{index}", self.fields[index].ident());
        self.key.iter().map(equal).collect::<Vec<_>>().join(" AND ")
    }

    fn assignments(&self, values: &[String]) -> String {
        // Key columns are not assigned, except for types such as numeric, where 1.0 can become 1.00 and still match.
        let assigned = self
            .fields
            .iter()
            .zip(values)
            .enumerate()
            .filter(|(index, (field, _))| !self.key.contains(index) || field.kind == ColumnKind::Other)
            .filter(|(_, (field, _))| self.definition.can_update(&field.name));
        list(assigned.map(|(_, (field, value))| format!("{} = {value}", field.ident())))
    }

    /// Returns the assignments of only the metadata columns, from the row called `alias`.
    pub fn metadata_assignments(&self, alias: &str) -> String {
        let metadata_fields = self.fields.iter().enumerate().filter(|(_, field)| field.is_metadata());
        list(metadata_fields.map(|(index, field)| format!("{} = {alias}.c{index}", field.ident())))
    }
}

/// Which key of a sent row to match on.
#[derive(Clone, Copy)]
pub enum MatchKey {
    Current,
    /// The key that the row had before this change set. [`TableWriter::send_partial`] sends it.
    Origin,
}

/// Returns a select list that names the values as [`SentRows`] names its columns.
pub fn select_list(values: Vec<String>) -> String {
    list(values.iter().enumerate().map(|(index, value)| format!("{value} AS c{index}")))
}
