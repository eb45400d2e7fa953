//! Applies a change set to a table. In the statements, `t` is the table and `s` is the rows that were sent.

use std::sync::Arc;

use super::{
    Postgres, TableDefinition, diverged,
    fields::{Field, Row, fields, list, member_filter_sql, staging_fields},
    reload_in_place::{mark_all_deleted, on_conflict},
    send::{SentRows, row_of},
};
use crate::{
    model::{BackfillMode, ChangeSet, ColumnKind, MergeMethod, Op, Result, Table, TableName, Value, Write, metadata},
    postgres::qualified,
    target::{MergeAttempt, TableRole},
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
        }
    }

    pub async fn live(target: &'a Postgres, table: &'a Table, changes: &'a ChangeSet) -> Result<Self> {
        Ok(Self {
            target,
            table,
            changes,
            name: qualified(&table.target),
            definition: target.definition(table).await?,
            fields: fields(table),
            key: table.key_indexes(),
            is_shared: table.is_member(),
        })
    }

    /// Names a table that is created and dropped within the transaction. A temporary one would need another privilege.
    fn scratch_table(&self, purpose: &str) -> String {
        let staging = self.target.table_name(TableRole::Staging, self.table);
        qualified(&TableName::new(staging.schema, format!("{}_{purpose}", staging.name)))
    }

    pub async fn merge(&self, attempt: MergeAttempt) -> Result<()> {
        // A partial row needs unchanged TOAST values from the target.
        let (partial, complete): (Vec<_>, Vec<_>) =
            self.changes.writes.iter().partition(|write| write.image.old_key_row().is_some());
        if self.table.is_append_only() {
            self.append_partial(&partial).await?;
            self.insert(&complete).await?;
            return self.drop_unmatched_deletes(&complete).await;
        }
        if self.key.is_empty() {
            self.truncate().await?;
            self.remove_keyless_rows().await?;
            return self.insert(&complete).await;
        }

        let method = self.choose_method(attempt).await?;
        let can_update = !matches!(method, Some(MergeMethod::DeleteInsert | MergeMethod::SwitchMerge));
        let (in_place, moved): (Vec<_>, Vec<_>) =
            partial.into_iter().partition(|write| can_update && self.kept_its_key(write));
        let inserts_new_keys = method.is_none() && attempt == MergeAttempt::First;
        let (new, others): (Vec<_>, Vec<_>) =
            complete.into_iter().partition(|write| write.is_new_key && inserts_new_keys);

        self.save_moved_rows(&moved).await?;
        self.truncate().await?;
        self.remove_keys().await?;
        self.update_in_place(&in_place).await?;
        // An UPDATE and then an INSERT is faster than MERGE, and the rows nearly always exist.
        let others = if method.is_none() { self.update(&others).await? } else { others };
        if others.len() + moved.len() > 0 {
            let sent = self.send_complete(&others)?;
            let rows = if moved.is_empty() {
                sent.select()
            } else {
                format!("{} UNION ALL TABLE {}", sent.select(), self.scratch_table("moved"))
            };
            if method.is_none() && !moved.is_empty() {
                let update = self.update_from(&format!("TABLE {}", self.scratch_table("moved")), &self.sent_values());
                self.execute(&update, &SentRows::default()).await?;
            }
            self.upsert(method, &rows, &sent).await?;
        }
        if !moved.is_empty() {
            self.target.run(self.table, &format!("DROP TABLE {}", self.scratch_table("moved"))).await?;
        }
        self.insert(&new).await
    }

    /// Returns `None` for the default, which is an UPDATE and then an INSERT.
    async fn choose_method(&self, attempt: MergeAttempt) -> Result<Option<MergeMethod>> {
        if !self.definition.non_key_identity_columns(self.table).is_empty() {
            return Ok(Some(MergeMethod::DeleteInsert));
        }
        // Two rows that swap a value under a user's unique index are accepted only if both are deleted first. That is
        // safe only if no foreign key acts on the deletes.
        if attempt == MergeAttempt::AfterConflict
            && (self.target.is_replica || !self.target.is_referenced(self.table).await?)
        {
            return Ok(Some(MergeMethod::DeleteInsert));
        }
        Ok(match self.table.loading.merge_method {
            Some(MergeMethod::Merge) if self.target.session.version() < 15 => None,
            method => method,
        })
    }

    /// Updates the rows that exist. Returns all writes of each chunk in which some row was not found.
    async fn update<'w>(&self, writes: &[&'w Write]) -> Result<Vec<&'w Write>> {
        let update = |chunk: &[&Write]| {
            self.send_complete(chunk).map(|sent| (self.update_from(&sent.select(), &self.sent_values()), sent))
        };
        let counts = self.execute_in_chunks(writes, update).await?;
        let incomplete = writes.chunks(self.rows_per_chunk()).zip(counts).filter(|(chunk, found)| *found < chunk.len());
        Ok(incomplete.flat_map(|(chunk, _)| chunk).copied().collect())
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
    async fn upsert(&self, method: Option<MergeMethod>, rows: &str, sent: &SentRows) -> Result<()> {
        let name = &self.definition.relation;
        let insert = self.insert_from(rows);
        let same_key = self.same_key(MatchKey::Current);
        let values = self.sent_values();
        let statement = match method {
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
                self.execute(&format!("DELETE FROM {name} t USING ({rows}) s WHERE {same_key}"), sent).await?;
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
                self.execute(&create, sent).await?;
                let insert = self.insert_from(&format!("TABLE {merged}"));
                let switch = format!("DELETE FROM {name} t WHERE {member_filter}; {insert}; DROP TABLE {merged}");
                return self.target.run(self.table, &switch).await;
            }
        };
        self.execute(&statement, sent).await.map(drop)
    }

    async fn truncate(&self) -> Result<()> {
        let Some(row) = self.changes.truncate else { return Ok(()) };
        let statement = if self.table.has_soft_deletes() {
            mark_all_deleted(self.table, &self.definition, self.changes.metadata(row))
        } else {
            format!("DELETE FROM {} t WHERE {}", self.definition.relation, member_filter_sql(self.table))
        };
        self.target.run(self.table, &statement).await
    }

    /// Deletes the removed keys, or marks them as deleted if the table has soft deletes.
    async fn remove_keys(&self) -> Result<()> {
        if self.changes.removals.is_empty() {
            return Ok(());
        }
        if !self.table.has_soft_deletes() {
            return self.delete_keys().await;
        }
        let sent = self.send(&self.removals(), |index, field| self.key.contains(&index) || field.is_metadata())?;
        let mark = format!(
            "UPDATE {} t SET {} FROM ({}) s WHERE {} AND NOT t.{}",
            self.definition.relation,
            self.metadata_assignments("s"),
            sent.select(),
            self.same_key(MatchKey::Current),
            metadata::DELETED
        );
        self.execute(&mark, &sent).await.map(drop)
    }

    pub async fn delete_keys(&self) -> Result<()> {
        let sent = self.send(&self.removals(), |index, _| self.key.contains(&index))?;
        let same_key = self.same_key(MatchKey::Current);
        let delete = format!("DELETE FROM {} t USING ({}) s WHERE {same_key}", self.definition.relation, sent.select());
        self.execute(&delete, &sent).await.map(drop)
    }

    /// Removes rows from a keyless table. They are matched by their text, because some types have no equality operator.
    async fn remove_keyless_rows(&self) -> Result<()> {
        let name = &self.definition.relation;
        let soft = self.table.has_soft_deletes();
        if self.changes.removals.is_empty() {
            return Ok(());
        }
        let mut sent = self.send(&self.removals(), |_, field| soft || field.is_data())?;
        sent.add(
            "copies".into(),
            ColumnKind::Int64,
            None,
            self.changes.removals.iter().map(|removal| Value::Int64(removal.copies.into())),
        )?;
        let data = &self.fields[..self.table.columns.len()];
        let sent_text = format!("ROW({})::text", list((0..data.len()).map(|index| format!("c{index}"))));
        let own_text = format!("ROW({})::text", list(data.iter().map(|field| format!("t.{}", field.ident()))));
        let live = if soft { format!("WHERE NOT t.{}", metadata::DELETED) } else { String::new() };
        let matches = format!(
            "WITH s AS (SELECT DISTINCT ON (1) {sent_text} AS line, sum(copies) OVER (PARTITION BY {sent_text}) AS wanted, * FROM ({}) u),
                  m AS (SELECT t.tableoid AS part, t.ctid AS place, row_number() OVER (PARTITION BY s.line) AS copy, s.*
                        FROM {name} t JOIN s ON {own_text} = s.line {live})",
            sent.select()
        );
        let change = if soft {
            format!("UPDATE {name} t SET {} FROM m", self.metadata_assignments("m"))
        } else {
            format!("DELETE FROM {name} t USING m")
        };
        let removed = self
            .execute(
                &format!("{matches} {change} WHERE t.tableoid = m.part AND t.ctid = m.place AND m.copy <= m.wanted"),
                &sent,
            )
            .await?;
        if self.table.backfill_mode == BackfillMode::Skipped {
            return Ok(());
        }
        self.expect_found(removed, self.changes.removals.iter().map(|removal| removal.copies as usize).sum())
    }

    /// Updates partial rows whose key is unchanged. Their unchanged TOAST values stay where they are, without a copy.
    async fn update_in_place(&self, writes: &[&Write]) -> Result<()> {
        let update = |chunk: &[&Write]| {
            let mut sent = self.send_writes(chunk)?;
            let values = self.add_origins(&mut sent, chunk)?;
            Ok((self.update_from(&sent.select(), &values), sent))
        };
        self.expect_found(self.execute_in_chunks(writes, update).await?.iter().sum(), writes.len())
    }

    /// Completes partial rows from their old rows into the scratch table `moved`, before any old row is changed.
    async fn save_moved_rows(&self, writes: &[&Write]) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let mut sent = self.send_writes(writes)?;
        let values = select_list(self.add_origins(&mut sent, writes)?);
        let create = format!(
            "CREATE UNLOGGED TABLE {} AS SELECT {values} FROM ({}) s JOIN {} t ON {}",
            self.scratch_table("moved"),
            sent.select(),
            self.definition.relation,
            self.same_key(MatchKey::Origin)
        );
        self.expect_found(self.execute(&create, &sent).await?, writes.len())
    }

    /// Appends partial rows to an `AppendOnly` table. Each takes its unchanged TOAST values from the last row that its
    /// key had before this change set.
    async fn append_partial(&self, writes: &[&Write]) -> Result<()> {
        use metadata::{DELETED, TRANSACTION_ORDER as ORDER};
        let Some(first) = self.changes.writes.first().map(|write| self.changes.metadata(write.metadata_row).order)
        else {
            return Ok(());
        };
        for group in self.groups_by_size(writes) {
            let mut sent = self.send_writes(group)?;
            let values = select_list(self.add_origins(&mut sent, group)?);
            let last = format!(
                "SELECT * FROM {} t WHERE {} AND {ORDER} < {first} ORDER BY {ORDER} DESC LIMIT 1",
                self.definition.relation,
                self.same_key(MatchKey::Origin)
            );
            let rows = format!("SELECT {values} FROM ({}) s, LATERAL ({last}) t WHERE NOT t.{DELETED}", sent.select());
            let insert = self.insert_from(&rows);
            self.expect_found(self.execute(&insert, &sent).await?, group.len())?;
        }
        Ok(())
    }

    /// Removes the deletes just appended for keys that were not live in the history. Under a `where` filter, any update
    /// of a row that does not match can arrive as a delete.
    async fn drop_unmatched_deletes(&self, writes: &[&Write]) -> Result<()> {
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
        let sent = self.send(&deletes, |index, _| index == order || self.key.contains(&index))?;
        let name = &self.definition.relation;
        let same_key = self.same_key(MatchKey::Current);
        let delete = format!(
            "DELETE FROM {name} t USING ({}) s WHERE {same_key} AND t.{ORDER} = s.c{order} AND
             (SELECT {DELETED} FROM {name} t WHERE {same_key} AND {ORDER} < s.c{order} ORDER BY {ORDER} DESC LIMIT 1) IS NOT FALSE",
            sent.select()
        );
        self.execute(&delete, &sent).await.map(drop)
    }

    fn expect_found(&self, found: usize, expected: usize) -> Result<()> {
        if found >= expected {
            return Ok(());
        }
        Err(diverged(format!(
            "{} in the target lacks {} of the rows that the source has changed",
            self.table.target,
            expected - found
        )))
    }

    fn kept_its_key(&self, write: &Write) -> bool {
        let is_same = |origin, index| self.changes.value(origin, index) == self.changes.value(write.image.row, index);
        write.image.old_key_row().is_some_and(|origin| self.key.iter().all(|&index| is_same(origin, index)))
    }

    fn removals(&self) -> Vec<Row<'a>> {
        self.changes
            .removals
            .iter()
            .map(|removal| Row { op: Op::Delete, metadata_row: removal.row, image: None })
            .collect()
    }

    /// Returns a condition that matches the row `t` to the sent row `s`.
    fn same_key(&self, key: MatchKey) -> String {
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
    fn metadata_assignments(&self, alias: &str) -> String {
        let metadata_fields = self.fields.iter().enumerate().filter(|(_, field)| field.is_metadata());
        list(metadata_fields.map(|(index, field)| format!("{} = {alias}.c{index}", field.ident())))
    }
}

/// Which key of a sent row to match on.
#[derive(Clone, Copy)]
enum MatchKey {
    Current,
    /// The key that the row had before this change set. [`TableWriter::add_origins`] sends it.
    Origin,
}

/// Returns a select list that names the values as [`SentRows`] names its columns.
fn select_list(values: Vec<String>) -> String {
    list(values.iter().enumerate().map(|(index, value)| format!("{value} AS c{index}")))
}
