//! Putting a snapshot in place. Views follow a renamed table, so one that exists is refilled and never replaced.

use super::{
    Loading, Postgres,
    columns::Contents,
    ddl,
    fields::{Field, Fill, fields, key_list, list, own_rows},
};
use crate::{
    model::{Error, LoadingMode, OnExistingTable, Reason, Result, Stamp, Start, Table, TableName, Truncates, metadata},
    postgres::{ident, literal, qualified},
    target::Place,
};

#[derive(PartialEq)]
pub enum Vacancy {
    Absent,
    /// Empty, this River's, or to be replaced.
    Refill,
    Adopt,
}

impl Postgres {
    pub(super) async fn vacancy(&self, table: &Table, policy: OnExistingTable) -> Result<Vacancy> {
        let (target, name) = (&table.target, qualified(&table.target));
        if !self.exists(target, table).await? {
            return Ok(Vacancy::Absent);
        }
        let cause = match self.loader_of(target).await? {
            Some(river) if river == self.river => return Ok(Vacancy::Refill),
            Some(river) => format!("{target} in the target was loaded by another River, whose id is {river}"),
            None if self.session.execute(&format!("SELECT FROM {name} LIMIT 1"), &[]).await.loading(table)? == 0 => {
                return Ok(Vacancy::Refill);
            }
            // They may be those of a member that was put in place meanwhile.
            None if self.loader_of(target).await?.is_some_and(|river| river == self.river) => {
                return Ok(Vacancy::Refill);
            }
            None => format!("{target} in the target has rows that this River did not load"),
        };
        match policy {
            OnExistingTable::Adopt => Ok(Vacancy::Adopt),
            OnExistingTable::Replace => Ok(Vacancy::Refill),
            OnExistingTable::Fail => Err(Error::new(
                Reason::TableExists,
                cause,
                "Set target.onExistingTable to Adopt or Replace, choose another target.schema or targetName, or drop that table.",
            )),
        }
    }

    pub(super) async fn put_in_place(
        &self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
        stamp: Stamp,
    ) -> Result<()> {
        let vacancy = self.vacancy(table, policy).await?;
        let converted = self.take_over(table).await?;
        let aside = self.name(Place::Aside, table);
        if vacancy == Vacancy::Absent {
            return self.rename(&aside, table).await;
        }
        let (name, columns, own) = (qualified(&table.target), fields(table), own_rows(table));
        match vacancy {
            Vacancy::Refill if converted => self.convert(table).await?,
            Vacancy::Adopt if table.is_member() => self.check_adoptable(table).await?,
            _ => {}
        }
        let earlier = earlier.filter(|_| !converted);
        let names = list(columns.iter().map(Field::ident));
        let values =
            list(columns.iter().map(|field| if field.fill == Fill::LoadedAt { "now()".into() } else { field.ident() }));
        let insert = format!("INSERT INTO {name} ({names}) SELECT {values} FROM {}", qualified(&aside));
        let same_key =
            earlier.is_none_or(|earlier| key_list(earlier) == key_list(table) && table.derives_key_like(earlier));
        let kept = earlier.filter(|_| table.start != Start::Afresh);
        let blank = table.start == Start::Blank && (earlier.is_some() || policy != OnExistingTable::Replace);
        let keeps_history = table.appends() && (vacancy == Vacancy::Adopt || kept.is_some_and(Table::appends));
        let keeps_deleted = table.deletes_softly() && same_key && kept.is_some_and(Table::deletes_softly);
        let accumulates = |table: &Table| {
            table.loading.mode == LoadingMode::UpsertMerge && table.loading.truncates == Truncates::Ignore
        };
        let keeps_all = blank
            || vacancy == Vacancy::Adopt
            || same_key && !table.key.is_empty() && accumulates(table) && kept.is_some_and(accumulates);
        // Deleting every row would fire the cascades of foreign keys.
        let in_use = same_key && !table.appends() && !table.key.is_empty() && self.is_referenced(table).await?;
        let contents =
            if keeps_history || keeps_deleted || in_use || keeps_all { Contents::Kept } else { Contents::Empty };

        // TRUNCATE would be quicker, but shows an empty table to a reader whose transaction began earlier.
        if contents == Contents::Empty {
            self.run(table, &format!("DELETE FROM {name} t WHERE {own}")).await?;
        }
        if let Some(earlier) =
            earlier.filter(|earlier| !earlier.key.is_empty() && (!same_key || earlier.appends() != table.appends()))
        {
            self.drop_key(earlier).await?;
        }
        if let Some(earlier) = earlier.filter(|_| contents == Contents::Kept) {
            self.blank_hidden(earlier, table).await?;
        }
        self.alter_columns(&table.target, earlier, table, contents).await?;
        self.ensure_key(table).await?;

        let refill = if blank {
            String::new()
        } else if keeps_history {
            let marks = [
                metadata::TRANSACTION_ORDER,
                metadata::LSN,
                metadata::TS_MS,
                metadata::LOADED_AT,
                metadata::DELETED,
                metadata::OP,
            ];
            let truncate = format!("{}, {}, {}, now(), true, 'truncate'", stamp.order, stamp.lsn.0, stamp.time_ms);
            let (source, member) = table
                .member()
                .map(|member| (format!(", {}", metadata::SOURCE), format!(", {}", literal(&member))))
                .unwrap_or_default();
            format!("INSERT INTO {name} ({}{source}) VALUES ({truncate}{member}); {insert}", marks.join(", "))
        } else if contents == Contents::Empty {
            insert
        } else if table.key.is_empty() {
            let live = if keeps_deleted {
                format!("DELETE FROM {name} t WHERE {own} AND NOT {};", metadata::DELETED)
            } else {
                String::new()
            };
            format!("{live} {insert}")
        } else {
            let key = table.key_columns().into_iter().map(|column| format!("s.{0} = t.{0}", ident(&column.target)));
            let gone = format!(
                "NOT EXISTS (SELECT FROM {} s WHERE {})",
                qualified(&aside),
                key.collect::<Vec<_>>().join(" AND ")
            );
            let remove = match (keeps_all, keeps_deleted) {
                (true, _) => String::new(),
                (_, true) => format!("{} AND {gone};", mark_all_deleted(table, stamp)),
                _ => format!("DELETE FROM {name} t WHERE {own} AND {gone};"),
            };
            format!("{remove} {insert} {}", on_conflict(table, &columns))
        };
        self.run(table, &format!("{refill}; {}", ddl::drop(&aside))).await
    }

    /// Empties a table that becomes a `mergeInto` or ceases to be one, and frees it of the other form's key.
    async fn convert(&self, table: &Table) -> Result<()> {
        let name = qualified(&table.target);
        self.drop_key(table).await?;
        let (change, sql_type) = if table.is_member() { ("ADD IF NOT EXISTS", "text") } else { ("DROP IF EXISTS", "") };
        self.run(table, &format!("DELETE FROM {name}; ALTER TABLE {name} {change} {} {sql_type}", metadata::SOURCE))
            .await
    }

    /// In rows that a reload keeps.
    async fn blank_hidden(&self, earlier: &Table, table: &Table) -> Result<()> {
        let is_hashed = |table: &Table, id| table.shaping.hashing(id).is_some();
        // A hash would not convert to the column's own type.
        let unhashed = earlier.columns.iter().filter(|was| {
            is_hashed(earlier, was.id) && table.counterpart(earlier, was).is_some_and(|is| !is_hashed(table, is.id))
        });
        let columns = table.newly_hidden(earlier).into_iter().chain(unhashed).map(|column| &column.target);
        let columns: Vec<_> = columns.collect();
        if columns.is_empty() {
            return Ok(());
        }
        // What was calculated from them goes too.
        let columns = columns.into_iter().chain(earlier.shaping.calculated.iter().map(|column| &column.target));
        let blanks = list(columns.map(|column| format!("{} = NULL", ident(column))));
        self.run(table, &format!("UPDATE {} t SET {blanks} WHERE {}", qualified(&table.target), own_rows(table))).await
    }

    /// Whether a foreign key points at the table.
    pub(super) async fn is_referenced(&self, table: &Table) -> Result<bool> {
        let keys = "SELECT FROM pg_constraint WHERE confrelid = to_regclass($1) LIMIT 1";
        Ok(self.session.execute(keys, &[&qualified(&table.target)]).await.loading(table)? > 0)
    }

    async fn exists(&self, name: &TableName, table: &Table) -> Result<bool> {
        self.session.query_one_scalar("SELECT to_regclass($1) IS NOT NULL", &[&qualified(name)]).await.loading(table)
    }

    async fn rename(&self, aside: &TableName, table: &Table) -> Result<()> {
        let indexes = "SELECT relname::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = $1::text::regclass";
        let indexes: Vec<String> = self.session.query_scalar(indexes, &[&qualified(aside)]).await.loading(table)?;
        let mut renames = format!("ALTER TABLE {} RENAME TO {}", qualified(aside), ident(&table.target.name));
        let usual = TableName::new(
            &aside.schema,
            format!("{}_{}", table.target.name, if table.appends() { "key" } else { "pkey" }),
        );
        if let Some(index) = indexes.first().filter(|_| usual.name.len() < 64)
            && !self.exists(&usual, table).await?
        {
            renames += &format!(
                "; ALTER INDEX {} RENAME TO {}",
                qualified(&TableName::new(&aside.schema, index)),
                ident(&usual.name)
            );
        }
        self.run(table, &renames).await
    }

    async fn primary_key(&self, table: &Table) -> Result<Option<String>> {
        let key = "SELECT conname::text FROM pg_constraint WHERE conrelid = to_regclass($1) AND contype = 'p'";
        self.session.query_opt_scalar(key, &[&qualified(&table.target)]).await.loading(table)
    }

    /// As the table has it, since another member of a `mergeInto` may have changed it already.
    async fn drop_key(&self, table: &Table) -> Result<()> {
        let drops = "
            SELECT format('ALTER TABLE %1$s DROP CONSTRAINT %2$I; ALTER TABLE %1$s %3$s', $1::text, conname,
                          string_agg(format('ALTER %I DROP NOT NULL', attname), ', '))
            FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
            WHERE conrelid = to_regclass($1) AND contype = 'p' GROUP BY conname";
        let drops: Option<String> =
            self.session.query_opt_scalar(drops, &[&qualified(&table.target)]).await.loading(table)?;
        self.run(table, &drops.unwrap_or_default()).await
    }

    async fn ensure_key(&self, table: &Table) -> Result<()> {
        let mut columns: Vec<String> = table.key_columns().into_iter().map(|column| column.target).collect();
        columns.extend(table.appends().then(|| metadata::TRANSACTION_ORDER.into()));
        let indexes = "
            SELECT FROM pg_index, LATERAL (SELECT array_agg(attname::text) AS names FROM pg_attribute
                                           WHERE attrelid = indrelid AND attnum = ANY (indkey)) a
            WHERE indrelid = to_regclass($1) AND indpred IS NULL AND indexprs IS NULL AND (indisunique OR $3)
              AND names @> $2 AND names <@ $2";
        let name = qualified(&table.target);
        if table.key.is_empty()
            || self.session.execute(indexes, &[&name, &columns, &table.appends()]).await.loading(table)? > 0
        {
            return Ok(());
        }
        if !table.appends() && self.primary_key(table).await?.is_some() {
            return self.run(table, &format!("CREATE UNIQUE INDEX ON {name} ({})", key_list(table))).await;
        }
        self.run(table, &ddl::add_key(&table.target, table)).await
    }
}

pub fn on_conflict(table: &Table, fields: &[Field]) -> String {
    let assignments = list(fields.iter().map(|field| format!("{0} = excluded.{0}", field.ident())));
    format!("ON CONFLICT ({}) DO UPDATE SET {assignments}", key_list(table))
}

/// The table is `t`, and the statement ends in a condition.
pub fn mark_all_deleted(table: &Table, Stamp { transaction, order, lsn, time_ms }: Stamp) -> String {
    use metadata::*;
    let (name, own) = (qualified(&table.target), own_rows(table));
    let transaction = transaction.map_or("NULL".into(), |id| id.to_string());
    format!(
        "UPDATE {name} t SET ({DELETED}, {TRANSACTION_ID}, {TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}) = \
         (true, {transaction}, {order}, {}, {time_ms}, now()) WHERE {own} AND NOT {DELETED}",
        lsn.0
    )
}
