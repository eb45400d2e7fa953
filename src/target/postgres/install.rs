//! Putting a snapshot in place. Views follow a renamed table, so one that exists is refilled and never replaced.

use super::{
    Definition, Loading, Postgres,
    columns::Contents,
    ddl,
    fields::{key_list, list, own_rows},
    refill::Refill,
};
use crate::{
    model::{ChangeMetadata, Error, KeptRows, OnExistingTable, Reason, Result, Table, TableName, metadata},
    postgres::{ident, qualified},
    target::TableRole,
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
        let target = &table.target;
        if !self.exists(target, table).await? {
            return Ok(Vacancy::Absent);
        }
        let name = Definition::read(&self.session, target).await.loading(table)?.rows;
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
        stamp: ChangeMetadata,
    ) -> Result<()> {
        let vacancy = self.vacancy(table, policy).await?;
        let converted = self.take_over(table).await?;
        let aside = self.name(TableRole::Staging, table);
        if vacancy == Vacancy::Absent {
            return self.rename(&aside, table).await;
        }

        match vacancy {
            Vacancy::Refill if converted => self.convert(table).await?,
            Vacancy::Adopt if table.is_member() => self.check_adoptable(table).await?,
            _ => {}
        }
        let earlier = earlier.filter(|_| !converted);
        let kept = KeptRows::of(earlier, table, policy, vacancy == Vacancy::Adopt);
        let same_key = earlier.is_none_or(|earlier| table.has_key_of(earlier));
        // The rows that a foreign key points at are updated, so that it holds throughout.
        let in_use = same_key && !table.is_append_only() && !table.key.is_empty() && self.is_referenced(table).await?;
        let contents = if kept != KeptRows::Nothing || in_use { Contents::Kept } else { Contents::Empty };

        // TRUNCATE would be quicker, but shows an empty table to a reader whose transaction began earlier.
        if contents == Contents::Empty {
            let rows = &self.definition(table).await?.rows;
            self.run(table, &format!("DELETE FROM {rows} t WHERE {}", own_rows(table))).await?;
        }
        let mut required = Vec::new();
        if let Some(earlier) = earlier {
            if !earlier.key.is_empty() && (!same_key || earlier.is_append_only() != table.is_append_only()) {
                self.drop_key(earlier).await?;
            }
            if contents == Contents::Kept {
                self.blank_hidden(earlier, table).await?;
            }
            if in_use && kept == KeptRows::Nothing {
                required = self.blank_retyped(earlier, table).await?;
            }
        }
        self.apply_column_changes(&table.target, earlier, table, contents).await?;
        self.ensure_key(table).await?;

        self.forget_definitions();
        let definition = self.definition(table).await?;
        let refill = Refill { table, definition: &definition, aside: qualified(&aside), stamp };
        self.run(table, &refill.statements(kept, contents)).await?;
        if let Some(differing) = refill.differing_generated_values().filter(|_| kept != KeptRows::Untouched)
            && self.session.execute(&differing, &[]).await.loading(table)? > 0
        {
            let columns = definition.generated.join(", ");
            let cause =
                format!("{} in the target generates other values than the source has in {columns}", table.target);
            let remedy =
                "Give those columns the source's expressions, or run ALTER COLUMN ... DROP EXPRESSION on them.";
            return Err(Error::new(Reason::TargetConflict, cause, remedy));
        }
        let require = |column| format!("ALTER TABLE {} ALTER {column} SET NOT NULL;", qualified(&table.target));
        self.run(table, &(required.iter().map(require).collect::<String>() + &ddl::drop(&aside))).await
    }

    /// Empties the columns whose values may not convert to their new type, in rows that are all about to be replaced.
    /// Returns those that were NOT NULL.
    async fn blank_retyped(&self, earlier: &Table, table: &Table) -> Result<Vec<String>> {
        let (name, mut required) = (qualified(&table.target), Vec::new());
        let not_null =
            "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::text AND attnotnull";
        for was in earlier.columns.iter().filter(|was| !earlier.key.contains(&was.id)) {
            let Some(now) = table.matching_column(earlier, was).filter(|now| !now.holds_values_of(was)) else {
                continue;
            };
            let column = ident(&was.target);
            if self.session.execute(not_null, &[&name, &was.target]).await.loading(table)? > 0 {
                self.run(table, &format!("ALTER TABLE {name} ALTER {column} DROP NOT NULL")).await?;
                required.push(ident(&now.target));
            }
            let rows = &self.definition(table).await?.rows;
            self.run(table, &format!("UPDATE {rows} t SET {column} = NULL WHERE {}", own_rows(table))).await?;
        }
        Ok(required)
    }

    /// Empties a table that becomes a `mergeInto` or ceases to be one, and frees it of the other form's key.
    async fn convert(&self, table: &Table) -> Result<()> {
        let name = qualified(&table.target);
        let (change, sql_type) = if table.is_member() { ("ADD IF NOT EXISTS", "text") } else { ("DROP IF EXISTS", "") };
        self.run(table, &format!("DELETE FROM {}", self.definition(table).await?.rows)).await?;
        self.drop_key(table).await?;
        self.run(table, &format!("ALTER TABLE {name} {change} {} {sql_type}", metadata::SOURCE)).await
    }

    /// In rows that a reload keeps.
    async fn blank_hidden(&self, earlier: &Table, table: &Table) -> Result<()> {
        let is_hashed = |table: &Table, id| table.shaping.hashing(id).is_some();
        // A hash would not convert to the column's own type.
        let unhashed = earlier.columns.iter().filter(|was| {
            is_hashed(earlier, was.id)
                && table.matching_column(earlier, was).is_some_and(|is| !is.is_dropped() && !is_hashed(table, is.id))
        });
        let columns = table.newly_hidden(earlier).into_iter().chain(unhashed).map(|column| &column.target);
        let columns: Vec<_> = columns.collect();
        if columns.is_empty() {
            return Ok(());
        }
        // What was calculated from them goes too.
        let columns = columns.into_iter().chain(earlier.shaping.calculated.iter().map(|column| &column.target));
        let blanks = list(columns.map(|column| format!("{} = NULL", ident(column))));
        let rows = &self.definition(table).await?.rows;
        self.run(table, &format!("UPDATE {rows} t SET {blanks} WHERE {}", own_rows(table))).await
    }

    /// Whether a foreign key points at the table.
    pub(super) async fn is_referenced(&self, table: &Table) -> Result<bool> {
        let keys = "SELECT FROM pg_constraint WHERE confrelid = to_regclass($1) LIMIT 1";
        Ok(self.session.execute(keys, &[&qualified(&table.target)]).await.loading(table)? > 0)
    }

    pub(super) async fn exists(&self, name: &TableName, table: &Table) -> Result<bool> {
        self.session.query_one_scalar("SELECT to_regclass($1) IS NOT NULL", &[&qualified(name)]).await.loading(table)
    }

    async fn rename(&self, aside: &TableName, table: &Table) -> Result<()> {
        let indexes = "SELECT relname::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = $1::text::regclass";
        let indexes: Vec<String> = self.session.query_scalar(indexes, &[&qualified(aside)]).await.loading(table)?;
        let mut renames = format!("ALTER TABLE {} RENAME TO {}", qualified(aside), ident(&table.target.name));
        let usual = TableName::new(
            &aside.schema,
            format!("{}_{}", table.target.name, if table.is_append_only() { "key" } else { "pkey" }),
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
        self.forget_definitions();
        self.run(table, &drops.unwrap_or_default()).await
    }

    async fn ensure_key(&self, table: &Table) -> Result<()> {
        let mut columns: Vec<String> = table.key_columns().into_iter().map(|column| column.target).collect();
        columns.extend(table.is_append_only().then(|| metadata::TRANSACTION_ORDER.into()));
        let indexes = "
            SELECT FROM pg_index, LATERAL (SELECT array_agg(attname::text) AS names FROM pg_attribute
                                           WHERE attrelid = indrelid AND attnum = ANY (indkey)) a
            WHERE indrelid = to_regclass($1) AND indpred IS NULL AND indexprs IS NULL AND (indisunique OR $3)
              AND names @> $2 AND names <@ $2";
        let name = qualified(&table.target);
        if table.key.is_empty()
            || self.session.execute(indexes, &[&name, &columns, &table.is_append_only()]).await.loading(table)? > 0
        {
            return Ok(());
        }
        // PostgreSQL allows no unique index that leaves out a column by which the table is partitioned.
        let can_be_unique = "
            SELECT NOT EXISTS (SELECT FROM pg_partitioned_table, unnest(partattrs::int2[]) number
                               LEFT JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = number
                               WHERE partrelid = to_regclass($1) AND (attname::text = ANY ($2)) IS NOT TRUE)";
        if !self.session.query_one_scalar(can_be_unique, &[&name, &columns]).await.loading(table)? {
            if self.session.execute(indexes, &[&name, &columns, &true]).await.loading(table)? > 0 {
                return Ok(());
            }
            return self
                .run(table, &format!("CREATE INDEX ON {name} ({})", list(columns.iter().map(|name| ident(name)))))
                .await;
        }
        if !table.is_append_only() && self.primary_key(table).await?.is_some() {
            return self.run(table, &format!("CREATE UNIQUE INDEX ON {name} ({})", key_list(table))).await;
        }
        self.run(table, &ddl::add_key(&table.target, table)).await
    }
}
