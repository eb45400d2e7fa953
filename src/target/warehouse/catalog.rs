//! Asks a warehouse which schemas and tables it has.
//!
//! An error's text cannot answer that: several vendors word a missing table, a lost grant and a lost stage alike.

use super::{
    ColumnDef, Session,
    cells::{kind_of, without_nested_kinds},
    commit::is_rejected,
    dml::Dml,
};
use crate::model::{ColumnKind, Error, Reason, Result, TableName};

/// The only column of the table that [`Session::confirm_missing`] creates and drops.
const PROBE_COLUMN: &str = "tailrace_probe";

impl Session {
    /// A schema that the user has no grant on may count as missing.
    pub(super) async fn has_schema(&self, schema: &str) -> Result<bool> {
        if let Some(answer) = self.client.has_schema(schema).await? {
            return Ok(answer);
        }
        self.is_listed(&self.dialect.list_schemas(), schema).await
    }

    /// A table that the user has no grant on may count as missing.
    pub(super) async fn has_table(&self, table: &TableName) -> Result<bool> {
        if let Some(answer) = self.client.has_table(table).await? {
            return Ok(answer);
        }
        self.is_listed(&self.dialect.list_tables(&table.schema), &table.name).await
    }

    async fn is_listed(&self, listing: &str, name: &str) -> Result<bool> {
        let query =
            format!("SELECT q.name FROM ({listing}) q WHERE lower(q.name) = lower({})", self.dialect.string(name));
        let names = self.query(&query).await?.values().await?;
        Ok(names.iter().any(|found| self.same_name(found, name)))
    }

    /// Returns the names of the tables in Tailrace's own schema that start with one of these prefixes.
    pub(super) async fn internal_tables(&self, prefixes: &[&str]) -> Result<Vec<TableName>> {
        let names = self.query(&self.dialect.list_tables(&self.internal_schema)).await?.values().await?;
        let wanted = names.into_iter().filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        Ok(wanted.map(|name| TableName::new(&self.internal_schema, name)).collect())
    }

    /// Returns the outcome of `query`, which reads `table`, or `None` if it fails because there is no such table.
    pub(super) async fn unless_missing<T, F: Future<Output = Result<T>>>(
        &self,
        table: &TableName,
        query: impl Fn() -> F,
    ) -> Result<Option<T>> {
        match query().await {
            Err(error) if is_rejected(&error) && !self.has_table(table).await? => Ok(None),
            // Another connection may have created the table since the first attempt.
            Err(error) if is_rejected(&error) => query().await.map(Some),
            outcome => outcome.map(Some),
        }
    }

    /// Returns the table's columns, or `None` if the table does not exist.
    pub async fn columns(&self, table: &TableName) -> Result<Option<Vec<ColumnDef>>> {
        Ok(self.result_columns(table).await?.map(without_nested_kinds))
    }

    /// Like [`Session::columns`], but lists and JSON keep their kinds. Some warehouses do not say what a list's
    /// elements are, and those are reported as text.
    pub(super) async fn stored_columns(&self, table: &TableName) -> Result<Option<Vec<ColumnDef>>> {
        let Some(mut columns) = self.result_columns(table).await? else { return Ok(None) };
        let has_unknown = columns.iter().any(|column| column.kind == ColumnKind::Other);
        if let Some(query) = self.dialect.decimal_columns_query(table).filter(|_| has_unknown) {
            for row in self.query(&query).await?.rows().await? {
                let [Some(name), Some(precision), Some(scale)] = &row[..] else { continue };
                let is_unknown = |column: &&mut ColumnDef| column.kind == ColumnKind::Other && column.name == *name;
                if let Some(column) = columns.iter_mut().find(is_unknown) {
                    column.kind = kind_of(&format!("decimal({precision}, {scale})"));
                }
            }
        }
        Ok(Some(columns))
    }

    async fn result_columns(&self, table: &TableName) -> Result<Option<Vec<ColumnDef>>> {
        let select = format!("SELECT * FROM {} WHERE 1 = 0", self.dialect.table(table));
        self.unless_missing(table, || async { Ok(self.raw_query(&select).await?.columns) }).await
    }

    /// Runs a statement that creates a table. The database schema is created only if missing, as that needs another
    /// grant.
    pub(super) async fn create(&self, table: &TableName, sql: &str) -> Result<()> {
        match self.execute(sql).await {
            Err(error) if is_rejected(&error) => {}
            outcome => return outcome,
        }
        // Another worker may be creating the schema too, so this outcome matters only if the retry fails.
        let created = match self.has_schema(&table.schema).await? {
            true => Ok(()),
            false => self.execute(&self.dialect.create_schema(&table.schema)).await,
        };
        self.execute(sql).await.map_err(|error| created.err().unwrap_or(error))
    }

    /// Whether a table that Tailrace has loaded is gone. Fails if the table may only be hidden from the user.
    pub(super) async fn is_dropped(&self, table: &TableName) -> Result<bool> {
        match self.columns(table).await? {
            None => self.confirm_missing(table).await.map(|()| true),
            // A worker crashed in `confirm_missing`.
            Some(columns) if self.is_probe(&columns) => {
                self.execute_idempotent(&self.dialect.drop_table(table)).await.map(|()| true)
            }
            Some(_) => Ok(false),
        }
    }

    fn is_probe(&self, columns: &[ColumnDef]) -> bool {
        columns
            .iter()
            .map(|column| column.name.as_str())
            .filter(|name| !self.dialect.is_implicit(name))
            .eq([PROBE_COLUMN])
    }

    /// Proves that a table which the catalog does not list is gone, by creating one under its name. A catalog also
    /// leaves out the tables that the user has lost all grants on, and those must not be read from the source again.
    ///
    /// The probe has none of the table's columns, so no load could mistake it for the table.
    pub(super) async fn confirm_missing(&self, table: &TableName) -> Result<()> {
        let columns = [ColumnDef::new(PROBE_COLUMN, ColumnKind::Int64)];
        match self.create(table, &self.dialect.create(&Dml::plain(&*self.dialect, table, &columns))).await {
            Ok(()) => self.execute_idempotent(&self.dialect.drop_table(table)).await,
            Err(error) if is_rejected(&error) => Err(Error::new(
                Reason::PermissionDenied,
                format!("The Target's user can neither see {table} nor create it. {}", error.cause),
                "Give the user its grants on that table and its schema again. Loading then continues where it stopped.",
            )),
            Err(error) => Err(error),
        }
    }
}
