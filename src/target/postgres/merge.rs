//! Applying a delta to a table. In the statements, `t` is the table and `s` is what was sent.

use std::sync::Arc;

use super::{
    Definition, Postgres, diverged,
    fields::{Field, Row, fields, list, own_rows, while_filling},
    refill::{mark_all_deleted, on_conflict},
    send::{Sent, row},
};
use crate::{
    model::{BackfillMode, ChangeSet, ColumnKind, MergeMethod, Op, Result, Table, TableName, Value, Write, metadata},
    postgres::qualified,
    target::TableRole,
};

pub struct Load<'a> {
    pub target: &'a Postgres,
    pub table: &'a Table,
    pub delta: &'a ChangeSet,
    pub name: String,
    pub definition: Arc<Definition>,
    pub fields: Vec<Field>,
    /// Positions among the columns, and so among the fields.
    pub key: Vec<usize>,
    /// With other members of a `mergeInto`, so its columns may be of wider types.
    pub is_shared: bool,
}

impl<'a> Load<'a> {
    pub fn aside(target: &'a Postgres, table: &'a Table, delta: &'a ChangeSet) -> Self {
        let name = target.name(TableRole::Staging, table);
        Self {
            target,
            table,
            delta,
            name: qualified(&name),
            definition: Definition::plain(&name).into(),
            fields: while_filling(table),
            key: table.key_indexes(),
            is_shared: false,
        }
    }

    pub async fn installed(target: &'a Postgres, table: &'a Table, delta: &'a ChangeSet) -> Result<Self> {
        Ok(Self {
            target,
            table,
            delta,
            name: qualified(&table.target),
            definition: target.definition(table).await?,
            fields: fields(table),
            key: table.key_indexes(),
            is_shared: table.is_member(),
        })
    }

    /// A table that is made and dropped within the transaction. A temporary one would need one more right.
    fn scratch(&self, purpose: &str) -> String {
        let aside = self.target.name(TableRole::Staging, self.table);
        qualified(&TableName::new(aside.schema, format!("{}_{purpose}", aside.name)))
    }

    pub async fn merge(&self, attempt: crate::target::MergeAttempt) -> Result<()> {
        let is_retry = attempt == crate::target::MergeAttempt::AfterConflict;
        let (carrying, whole): (Vec<_>, Vec<_>) =
            self.delta.writes.iter().partition(|write| write.image.origin().is_some());
        if self.table.is_append_only() {
            self.append_carrying(&carrying).await?;
            self.insert(&whole).await?;
            return self.unsay_deletes(&whole).await;
        }
        if self.key.is_empty() {
            self.truncate().await?;
            self.remove_copies().await?;
            return self.insert(&whole).await;
        }

        // Two rows that swap a value under a user's unique index pass only if both are deleted first.
        let method = match self.table.loading.merge_method {
            _ if !self.definition.unkeyed_identity(self.table).is_empty() => Some(MergeMethod::DeleteInsert),
            _ if is_retry && (self.target.is_replica || !self.target.is_referenced(self.table).await?) => {
                Some(MergeMethod::DeleteInsert)
            }
            Some(MergeMethod::Merge) if self.target.session.version() < 15 => None,
            method => method,
        };
        let updates = !matches!(method, Some(MergeMethod::DeleteInsert | MergeMethod::SwitchMerge));
        let (stayed, moved): (Vec<_>, Vec<_>) =
            carrying.into_iter().partition(|write| updates && self.kept_its_key(write));
        let (new, others): (Vec<_>, Vec<_>) =
            whole.into_iter().partition(|write| write.is_new_key && method.is_none() && !is_retry);

        self.set_aside(&moved).await?;
        self.truncate().await?;
        self.remove_keys().await?;
        self.update_in_place(&stayed).await?;
        // Plain statements beat MERGE, and the rows are nearly always there.
        let others = if method.is_none() { self.update(&others).await? } else { others };
        if others.len() + moved.len() > 0 {
            let sent = self.send_whole(&others)?;
            let rows = if moved.is_empty() {
                sent.select()
            } else {
                format!("{} UNION ALL TABLE {}", sent.select(), self.scratch("moved"))
            };
            self.upsert(method, &rows, &sent, !moved.is_empty()).await?;
        }
        if !moved.is_empty() {
            self.target.run(self.table, &format!("DROP TABLE {}", self.scratch("moved"))).await?;
        }
        self.insert(&new).await
    }

    /// Returns the writes of the pieces in which a row was not found.
    async fn update<'w>(&self, writes: &[&'w Write]) -> Result<Vec<&'w Write>> {
        let update = |piece: &[&Write]| {
            self.send_whole(piece).map(|sent| (self.update_from(&sent.select(), &self.sent_values()), sent))
        };
        let counts = self.execute_in_pieces(writes, update).await?;
        let short = writes.chunks(self.rows_a_piece()).zip(counts).filter(|(piece, found)| *found < piece.len());
        Ok(short.flat_map(|(piece, _)| piece).copied().collect())
    }

    fn update_from(&self, rows: &str, values: &[String]) -> String {
        format!(
            "UPDATE {} t SET {} FROM ({rows}) s WHERE {}",
            self.definition.rows,
            self.assignments(values),
            self.same_key('c')
        )
    }

    fn sent_values(&self) -> Vec<String> {
        (0..self.fields.len()).map(|number| format!("s.c{number}")).collect()
    }

    /// With no method, the rows that were sent have had their update.
    async fn upsert(&self, method: Option<MergeMethod>, rows: &str, sent: &Sent, has_moved: bool) -> Result<()> {
        let (name, insert, same_key) = (&self.definition.rows, self.insert_from(rows), self.same_key('c'));
        let values = self.sent_values();
        let statement = match method {
            None => {
                if has_moved {
                    let moved = format!("TABLE {}", self.scratch("moved"));
                    self.execute(&self.update_from(&moved, &values), &Sent::default()).await?;
                }
                format!("{insert} WHERE NOT EXISTS (SELECT FROM {name} t WHERE {same_key})")
            }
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
                let (own, merged) = (own_rows(self.table), self.scratch("merged"));
                let names = list(self.fields.iter().map(Field::ident));
                let others =
                    format!("SELECT {names} FROM {name} t WHERE {own} AND NOT EXISTS (SELECT FROM s WHERE {same_key})");
                let create = format!("CREATE UNLOGGED TABLE {merged} AS WITH s AS ({rows}) TABLE s UNION ALL {others}");
                self.execute(&create, sent).await?;
                let insert = self.insert_from(&format!("TABLE {merged}"));
                let switch = format!("DELETE FROM {name} t WHERE {own}; {insert}; DROP TABLE {merged}");
                return self.target.run(self.table, &switch).await;
            }
        };
        self.execute(&statement, sent).await.map(drop)
    }

    async fn truncate(&self) -> Result<()> {
        match self.delta.truncate {
            Some(row) if self.table.has_soft_deletes() => {
                self.target
                    .run(self.table, &mark_all_deleted(self.table, &self.definition, self.delta.metadata(row)))
                    .await
            }
            Some(_) => {
                self.target
                    .run(self.table, &format!("DELETE FROM {} t WHERE {}", self.definition.rows, own_rows(self.table)))
                    .await
            }
            None => Ok(()),
        }
    }

    async fn remove_keys(&self) -> Result<()> {
        if self.delta.removals.is_empty() {
            return Ok(());
        }
        if !self.table.has_soft_deletes() {
            return self.delete_keys().await;
        }
        let sent = self.send(&self.removals(), |number, field| self.key.contains(&number) || field.is_ours())?;
        let mark = format!(
            "UPDATE {} t SET {} FROM ({}) s WHERE {} AND NOT t.{}",
            self.definition.rows,
            self.marks("s"),
            sent.select(),
            self.same_key('c'),
            metadata::DELETED
        );
        self.execute(&mark, &sent).await.map(drop)
    }

    pub async fn delete_keys(&self) -> Result<()> {
        let sent = self.send(&self.removals(), |number, _| self.key.contains(&number))?;
        self.execute(
            &format!("DELETE FROM {} t USING ({}) s WHERE {}", self.definition.rows, sent.select(), self.same_key('c')),
            &sent,
        )
        .await
        .map(drop)
    }

    /// Rows of a keyless table are matched by their text, since not every type can be compared.
    async fn remove_copies(&self) -> Result<()> {
        let (name, soft) = (&self.definition.rows, self.table.has_soft_deletes());
        if self.delta.removals.is_empty() {
            return Ok(());
        }
        let mut sent = self.send(&self.removals(), |_, field| soft || field.is_data())?;
        sent.add(
            "copies".into(),
            ColumnKind::Int64,
            None,
            self.delta.removals.iter().map(|removal| Value::Int64(removal.copies.into())),
        )?;
        let data = &self.fields[..self.table.columns.len()];
        let sent_text = format!("ROW({})::text", list((0..data.len()).map(|number| format!("c{number}"))));
        let own_text = format!("ROW({})::text", list(data.iter().map(|field| format!("t.{}", field.ident()))));
        let live = if soft { format!("WHERE NOT t.{}", metadata::DELETED) } else { String::new() };
        let matches = format!(
            "WITH s AS (SELECT DISTINCT ON (1) {sent_text} AS line, sum(copies) OVER (PARTITION BY {sent_text}) AS wanted, * FROM ({}) u),
                  m AS (SELECT t.tableoid AS part, t.ctid AS place, row_number() OVER (PARTITION BY s.line) AS copy, s.*
                        FROM {name} t JOIN s ON {own_text} = s.line {live})",
            sent.select()
        );
        let change = if soft {
            format!("UPDATE {name} t SET {} FROM m", self.marks("m"))
        } else {
            format!("DELETE FROM {name} t USING m")
        };
        let removed = self
            .execute(
                &format!("{matches} {change} WHERE t.tableoid = m.part AND t.ctid = m.place AND m.copy <= m.wanted"),
                &sent,
            )
            .await?;
        if self.table.start == BackfillMode::Skipped {
            return Ok(());
        }
        self.expect_found(removed, self.delta.removals.iter().map(|removal| removal.copies as usize).sum())
    }

    /// A large value that stays in its row is not even copied.
    async fn update_in_place(&self, writes: &[&Write]) -> Result<()> {
        let update = |piece: &[&Write]| {
            let mut sent = self.send_writes(piece)?;
            let values = self.add_origins(&mut sent, piece)?;
            Ok((self.update_from(&sent.select(), &values), sent))
        };
        self.expect_found(self.execute_in_pieces(writes, update).await?.iter().sum(), writes.len())
    }

    /// Completes rows with values of their old rows, before any of those is changed.
    async fn set_aside(&self, writes: &[&Write]) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let mut sent = self.send_writes(writes)?;
        let values = numbered(self.add_origins(&mut sent, writes)?);
        let create = format!(
            "CREATE UNLOGGED TABLE {} AS SELECT {values} FROM ({}) s JOIN {} t ON {}",
            self.scratch("moved"),
            sent.select(),
            self.definition.rows,
            self.same_key('o')
        );
        self.expect_found(self.execute(&create, &sent).await?, writes.len())
    }

    /// In `AppendOnly`, a value that was not sent is in the key's last row before this delta.
    async fn append_carrying(&self, writes: &[&Write]) -> Result<()> {
        use metadata::{DELETED, TRANSACTION_ORDER as ORDER};
        let Some(first) = self.delta.writes.first().map(|write| self.delta.metadata(write.metadata_row).order) else {
            return Ok(());
        };
        for run in self.runs(writes) {
            let mut sent = self.send_writes(run)?;
            let values = numbered(self.add_origins(&mut sent, run)?);
            let last = format!(
                "SELECT * FROM {} t WHERE {} AND {ORDER} < {first} ORDER BY {ORDER} DESC LIMIT 1",
                self.definition.rows,
                self.same_key('o')
            );
            let rows = format!("SELECT {values} FROM ({}) s, LATERAL ({last}) t WHERE NOT t.{DELETED}", sent.select());
            let insert = self.insert_from(&rows);
            self.expect_found(self.execute(&insert, &sent).await?, run.len())?;
        }
        Ok(())
    }

    /// Any update that fails `where` may come as a delete. The history keeps only those of rows that it had.
    async fn unsay_deletes(&self, writes: &[&Write]) -> Result<()> {
        use metadata::{DELETED, TRANSACTION_ORDER as ORDER};
        if self.table.shaping.filter.is_none() || self.key.is_empty() || self.table.start == BackfillMode::Skipped {
            return Ok(());
        }
        let deletes: Vec<_> = writes.iter().filter(|write| write.op == Op::Delete).map(|write| row(write)).collect();
        let Some(order) = self.fields.iter().position(|field| field.name == ORDER).filter(|_| !deletes.is_empty())
        else {
            return Ok(());
        };
        let sent = self.send(&deletes, |number, _| number == order || self.key.contains(&number))?;
        let (name, same_key) = (&self.definition.rows, self.same_key('c'));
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
        let stayed =
            |origin, position| self.delta.value(origin, position) == self.delta.value(write.image.row, position);
        write.image.origin().is_some_and(|origin| self.key.iter().all(|&position| stayed(origin, position)))
    }

    fn removals(&self) -> Vec<Row<'a>> {
        self.delta.removals.iter().map(|removal| Row { op: Op::Delete, stamp: removal.row, image: None }).collect()
    }

    /// `prefix` picks the key that a row has (`c`) or had (`o`).
    fn same_key(&self, prefix: char) -> String {
        let equal = |&position: &usize| format!("t.{} = s.{prefix}{position}", self.fields[position].ident());
        self.key.iter().map(equal).collect::<Vec<_>>().join(" AND ")
    }

    fn assignments(&self, values: &[String]) -> String {
        // A numeric key can change from 1.0 to 1.00 and still match, so only such keys are assigned.
        let assigned = self
            .fields
            .iter()
            .zip(values)
            .enumerate()
            .filter(|(number, (field, _))| !self.key.contains(number) || field.kind == ColumnKind::Other)
            .filter(|(_, (field, _))| self.definition.can_update(&field.name));
        list(assigned.map(|(_, (field, value))| format!("{} = {value}", field.ident())))
    }

    /// Assigns the metadata columns alone.
    fn marks(&self, alias: &str) -> String {
        let ours = self.fields.iter().enumerate().filter(|(_, field)| field.is_ours());
        list(ours.map(|(number, field)| format!("{} = {alias}.c{number}", field.ident())))
    }
}

/// Names each value as [`Sent`] names its columns.
fn numbered(values: Vec<String>) -> String {
    list(values.iter().enumerate().map(|(number, value)| format!("{value} AS c{number}")))
}
