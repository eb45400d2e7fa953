//! Executes a [`ReloadPlan`] in PostgreSQL, inside the load's transaction.
//!
//! A view follows its table through a rename, so swapping in the staging table would leave views on the old rows.
//! A table that exists is therefore refilled, and never replaced.

use tokio_postgres::types::Type;

use super::{
    LoadContext, Postgres, TableDefinition, ddl,
    fields::{fields, list, member_filter_sql, reloaded_rows_sql},
    keyless,
    reload_in_place::Refill,
};
use crate::{
    model::{ChangeMetadata, ColumnPair, Error, OnExistingTable, Reason, Result, Table, TableName, metadata},
    postgres::{ident, qualified},
    target::{
        TableReload, TableRole,
        reload_plan::{ExistingTable, Merge, Owner, ReloadPlan, Strategy, may_adopt_on_joining},
    },
};

impl Postgres {
    pub(super) async fn owner_of(&self, table: &Table) -> Result<Owner> {
        let target = &table.target;
        if !self.exists(target, table).await? {
            return Ok(Owner::NoTable);
        }
        let rows = TableDefinition::read(&self.session, target).await.load_context(table)?.relation;
        let mut river = self.owning_river(target).await?;
        if river.is_none() {
            if self.session.execute(&format!("SELECT FROM {rows} LIMIT 1"), &[]).await.load_context(table)? == 0 {
                return Ok(Owner::Nobody);
            }
            // The rows may be those of a member whose reload has committed since the first query.
            river = self.owning_river(target).await?;
        }
        Ok(match river {
            Some(river) if river == self.river => Owner::ThisRiver,
            Some(river) => Owner::OtherRiver(river),
            None => Owner::Unknown,
        })
    }

    pub(super) async fn reload_table(&self, reload: TableReload<'_>, policy: OnExistingTable) -> Result<()> {
        let TableReload { earlier, table, metadata } = reload;
        let existing = self.take_over_table(earlier, table, policy).await?;
        let plan = ReloadPlan::new(earlier, table, policy, &existing)?;
        if let Some(earlier) = earlier {
            self.prepare_views_for_hiding(earlier, table).await?;
        }
        self.execute_reload(&plan, table, metadata).await?;
        self.refresh_stale_views(table).await
    }

    /// Makes this River the owner of the table's name, and returns what was there.
    async fn take_over_table(
        &self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
    ) -> Result<ExistingTable> {
        let owner = self.owner_of(table).await?;
        // The plan checks this too, but only after the checkpoints of other Rivers have been deleted.
        owner.check_policy(table, policy)?;
        let changes_merging = self.take_over_checkpoints(table).await?;
        let lacks_source_column = table.is_member() && !self.has_source_column(table).await?;
        let has_rows_to_adopt =
            may_adopt_on_joining(earlier, table, policy, &owner) && self.has_rows_to_adopt(table).await?;
        let is_referenced = owner != Owner::NoTable && self.is_referenced(table).await?;
        Ok(ExistingTable { owner, changes_merging, lacks_source_column, has_rows_to_adopt, is_referenced })
    }

    async fn execute_reload(&self, plan: &ReloadPlan<'_>, table: &Table, metadata: ChangeMetadata) -> Result<()> {
        let staging = self.table_name(TableRole::Staging, table);
        let reloaded_rows = reloaded_rows_sql(table, plan.only_rows)?;
        let keeps_equal_rows = plan.keeps_equal_rows && self.has_key_and_columns(table).await?;
        let refill = |definition| Refill {
            table,
            definition,
            staging: qualified(&staging),
            reloaded_rows: &reloaded_rows,
            metadata,
            keeps_equal_rows,
        };
        match plan.strategy {
            Strategy::Create => return self.rename_to_live(&staging, table).await,
            Strategy::Convert => self.convert(table).await?,
            Strategy::Empty => self.run(table, &refill(self.definition(table).await?).delete_replaced()).await?,
            Strategy::UpdateInPlace | Strategy::Merge(_) => {}
        }
        if plan.drops_key {
            self.drop_key(table).await?;
        }
        self.clear_columns(plan, table).await?;
        let not_null_columns = self.clear_retyped_columns(&plan.retyped, table).await?;
        self.apply_column_changes(&table.target, plan.earlier, table, plan.existing_rows()).await?;
        self.ensure_key(table).await?;
        self.clear_definitions();
        self.refill(&refill(self.definition(table).await?), plan.strategy).await?;
        if keyless::needs_row_index(table) {
            self.ensure_row_index(table).await?;
        } else if plan.earlier.is_some_and(keyless::needs_row_index) {
            self.drop_row_index(&table.target, table).await?;
        }

        let set_not_null = |column| format!("ALTER TABLE {} ALTER {column} SET NOT NULL;", qualified(&table.target));
        let constraints: String = not_null_columns.iter().map(set_not_null).collect();
        self.run(table, &(constraints + &ddl::drop_staging(&staging))).await
    }

    /// Copies the staging table's rows into the table, and checks the columns that the target generates itself.
    async fn refill(&self, refill: &Refill<'_>, strategy: Strategy) -> Result<()> {
        let Refill { table, definition, .. } = refill;
        self.run(table, &refill.statements(strategy)).await?;
        if strategy != Strategy::Merge(Merge::Skip)
            && let Some(differing) = refill.differing_generated_values()
            && self.session.execute(&differing, &[]).await.load_context(table)? > 0
        {
            let columns = definition.generated.join(", ");
            let cause =
                format!("{} in the target generates values that differ from the source's, in {columns}", table.target);
            let remedy =
                "Give those columns the source's expressions, or run ALTER COLUMN ... DROP EXPRESSION on them.";
            return Err(Error::new(Reason::TargetConflict, cause, remedy));
        }
        Ok(())
    }

    /// Whether the table still has every column, and a unique index on the key in the key's own types. A reload may be
    /// due to someone's having changed those, and then its rows cannot be compared with the snapshot's.
    async fn has_key_and_columns(&self, table: &Table) -> Result<bool> {
        let intact = "
            WITH columns AS (SELECT attnum, attname::text AS name, attname || ' ' || format_type(atttypid, atttypmod) AS definition
                             FROM pg_attribute WHERE attrelid = to_regclass($1) AND NOT attisdropped)
            SELECT FROM pg_index, LATERAL (SELECT array_agg(definition) AS key FROM columns WHERE attnum = ANY (indkey)) k
            WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
              AND key @> $2 AND key <@ $2 AND ARRAY(SELECT name FROM columns) @> $3";
        let fields = fields(table);
        let definition = |index: usize| format!("{} {}", fields[index].name, fields[index].sql_type);
        let key: Vec<_> = table.key_indexes().into_iter().map(definition).collect();
        let names: Vec<_> = fields.iter().map(|field| &field.name).collect();
        Ok(self.session.execute(intact, &[&qualified(&table.target), &key, &names]).await.load_context(table)? > 0)
    }

    /// Sets the plan's cleared columns to NULL, and the calculated columns too, since they may be derived from those.
    async fn clear_columns(&self, plan: &ReloadPlan<'_>, table: &Table) -> Result<()> {
        let cleared = plan.cleared.all();
        let Some(earlier) = plan.earlier.filter(|_| !cleared.is_empty()) else { return Ok(()) };
        let calculated = earlier.shaping.calculated.iter().map(|column| &column.target);
        let names = cleared.iter().map(|column| &column.target).chain(calculated);
        let assignments = list(names.map(|name| format!("{} = NULL", ident(name))));
        let rows = &self.definition(table).await?.relation;
        self.run(table, &format!("UPDATE {rows} t SET {assignments} WHERE {}", member_filter_sql(table))).await
    }

    /// Sets these columns to NULL. Returns the new, quoted names of those that had to lose a NOT NULL constraint for it.
    async fn clear_retyped_columns(&self, retyped: &[ColumnPair<'_>], table: &Table) -> Result<Vec<String>> {
        let is_not_null =
            "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::text AND attnotnull";
        let name = qualified(&table.target);
        let mut not_null_columns = Vec::new();
        for pair in retyped {
            let column = ident(&pair.earlier.target);
            if self.session.execute(is_not_null, &[&name, &pair.earlier.target]).await.load_context(table)? > 0 {
                self.run(table, &format!("ALTER TABLE {name} ALTER {column} DROP NOT NULL")).await?;
                not_null_columns.push(ident(&pair.later.target));
            }
            let rows = &self.definition(table).await?.relation;
            self.run(table, &format!("UPDATE {rows} t SET {column} = NULL WHERE {}", member_filter_sql(table))).await?;
        }
        Ok(not_null_columns)
    }

    /// Executes [`Strategy::Convert`]: deletes all rows, drops the key, and adds or drops `__source`.
    async fn convert(&self, table: &Table) -> Result<()> {
        self.run(table, &format!("DELETE FROM {}", self.definition(table).await?.relation)).await?;
        self.drop_key(table).await?;
        let change = if table.is_member() {
            format!("ADD IF NOT EXISTS {} text", metadata::SOURCE)
        } else {
            format!("DROP IF EXISTS {}", metadata::SOURCE)
        };
        self.run(table, &format!("ALTER TABLE {} {change}", qualified(&table.target))).await
    }

    async fn has_source_column(&self, table: &Table) -> Result<bool> {
        let column = "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = '__source'";
        Ok(self.session.execute(column, &[&qualified(&table.target)]).await.load_context(table)? > 0)
    }

    /// See [`ExistingTable::has_rows_to_adopt`].
    async fn has_rows_to_adopt(&self, table: &Table) -> Result<bool> {
        let condition = if self.has_source_column(table).await? {
            member_filter_sql(table)
        } else {
            format!("{} IS NULL", metadata::TRANSACTION_ORDER)
        };
        let any_row = format!("SELECT FROM {} t WHERE {condition} LIMIT 1", self.definition(table).await?.relation);
        Ok(self.session.execute(&any_row, &[]).await.load_context(table)? > 0)
    }

    /// Whether a foreign key points at the table.
    pub(super) async fn is_referenced(&self, table: &Table) -> Result<bool> {
        let keys = "SELECT FROM pg_constraint WHERE confrelid = to_regclass($1) LIMIT 1";
        Ok(self.session.execute(keys, &[&qualified(&table.target)]).await.load_context(table)? > 0)
    }

    pub(super) async fn exists(&self, name: &TableName, table: &Table) -> Result<bool> {
        let found = self
            .session
            .execute_typed("SELECT WHERE to_regclass($1) IS NOT NULL", &[(&qualified(name), Type::TEXT)])
            .await;
        Ok(found.load_context(table)? > 0)
    }

    /// Turns the staging table into the live table. Its index gets the usual name too, if that is free and fits.
    async fn rename_to_live(&self, staging: &TableName, table: &Table) -> Result<()> {
        let indexes = "SELECT relname::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = $1::text::regclass";
        let indexes: Vec<String> =
            self.session.query_scalar(indexes, &[&qualified(staging)]).await.load_context(table)?;
        let mut renames = format!("ALTER TABLE {} RENAME TO {}", qualified(staging), ident(&table.target.name));
        let usual = TableName::new(
            &staging.schema,
            format!("{}_{}", table.target.name, if table.is_append_only() { "key" } else { "pkey" }),
        );
        if let Some(index) = indexes.first().filter(|_| !table.key.is_empty() && usual.name.len() < 64)
            && !self.exists(&usual, table).await?
        {
            renames += &format!(
                "; ALTER INDEX {} RENAME TO {}",
                qualified(&TableName::new(&staging.schema, index)),
                ident(&usual.name)
            );
        }
        self.run(table, &renames).await
    }

    async fn primary_key(&self, table: &Table) -> Result<Option<String>> {
        let key = "SELECT conname::text FROM pg_constraint WHERE conrelid = to_regclass($1) AND contype = 'p'";
        self.session.query_opt_scalar(key, &[&qualified(&table.target)]).await.load_context(table)
    }

    /// Drops the primary key that the catalog shows, since another member of a `mergeInto` may have changed it already.
    async fn drop_key(&self, table: &Table) -> Result<()> {
        let drops = "
            SELECT format('ALTER TABLE %1$s DROP CONSTRAINT %2$I; ALTER TABLE %1$s %3$s', $1::text, conname,
                          string_agg(format('ALTER %I DROP NOT NULL', attname), ', '))
            FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
            WHERE conrelid = to_regclass($1) AND contype = 'p' GROUP BY conname";
        let drops: Option<String> =
            self.session.query_opt_scalar(drops, &[&qualified(&table.target)]).await.load_context(table)?;
        self.clear_definitions();
        self.run(table, &drops.unwrap_or_default()).await
    }

    /// Creates an index on the key, unless the table has a suitable one.
    async fn ensure_key(&self, table: &Table) -> Result<()> {
        let mut columns: Vec<String> = table.key_columns().into_iter().map(|column| column.target).collect();
        if table.is_append_only() {
            columns.push(metadata::TRANSACTION_ORDER.into());
        } else if table.keeps_versions() {
            columns.push(metadata::VALID_FROM.into());
        }
        let column_list = list(columns.iter().map(|name| ident(name)));
        // `$3` says whether an index that is not unique will do.
        let indexes = "
            SELECT FROM pg_index, LATERAL (SELECT array_agg(attname::text) AS names FROM pg_attribute
                                           WHERE attrelid = indrelid AND attnum = ANY (indkey)) a
            WHERE indrelid = to_regclass($1) AND indpred IS NULL AND indexprs IS NULL AND (indisunique OR $3)
              AND names @> $2 AND names <@ $2";
        let name = qualified(&table.target);
        if table.key.is_empty()
            || self.session.execute(indexes, &[&name, &columns, &table.is_append_only()]).await.load_context(table)? > 0
        {
            return Ok(());
        }
        // PostgreSQL allows no unique index that leaves out a column by which the table is partitioned.
        let can_be_unique = "
            SELECT NOT EXISTS (SELECT FROM pg_partitioned_table, unnest(partattrs::int2[]) number
                               LEFT JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = number
                               WHERE partrelid = to_regclass($1) AND (attname::text = ANY ($2)) IS NOT TRUE)";
        if !self.session.query_one_scalar(can_be_unique, &[&name, &columns]).await.load_context(table)? {
            if self.session.execute(indexes, &[&name, &columns, &true]).await.load_context(table)? > 0 {
                return Ok(());
            }
            return self.run(table, &format!("CREATE INDEX ON {name} ({column_list})")).await;
        }
        if !table.is_append_only() && self.primary_key(table).await?.is_some() {
            return self.run(table, &format!("CREATE UNIQUE INDEX ON {name} ({column_list})")).await;
        }
        self.run(table, &ddl::add_key(&table.target, table)).await
    }
}
