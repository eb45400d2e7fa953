//! The T-SQL dialect of Azure SQL and Synapse.

use super::SqlServer;
use crate::{
    model::{ColumnKind, TableName},
    target::warehouse::{
        ColumnDef, Dialect, StagingTable,
        dialect::{Capabilities, list, standard_type},
        dml::Dml,
    },
};

/// The default collations would treat keys that differ only in case as equal.
const COLLATION: &str = "COLLATE Latin1_General_100_BIN2";
const INDEX: &str = "tailrace_key";
/// Synapse's default, a columnstore, does not support `(max)` types.
const HEAP: &str = "WITH (HEAP, DISTRIBUTION = ROUND_ROBIN)";

impl SqlServer {
    fn is_indexed(&self, table: &Dml) -> bool {
        self.staging_location.is_none() && !table.key.is_empty()
    }
}

impl Dialect for SqlServer {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bool => "BIT",
            ColumnKind::Float64 => "FLOAT",
            ColumnKind::Time => "TIME(6)",
            ColumnKind::Timestamp => "DATETIME2(6)",
            ColumnKind::TimestampTz => "DATETIMEOFFSET(6)",
            ColumnKind::Bytes => "VARBINARY(MAX)",
            kind if kind.is_text() => "NVARCHAR(MAX)",
            kind => return standard_type(kind),
        }
        .into()
    }

    /// Synapse's COPY cannot load TIME or DATETIMEOFFSET from Parquet.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if self.staging_location.is_some() && matches!(kind, ColumnKind::Time | ColumnKind::TimestampTz) {
            ColumnKind::Text
        } else {
            kind
        }
    }

    /// Key columns have a length limit, because a `(max)` type cannot be indexed.
    fn column_type(&self, kind: ColumnKind, is_key: bool) -> String {
        match (kind, is_key && self.staging_location.is_none()) {
            (ColumnKind::Text, true) => format!("NVARCHAR(450) {COLLATION}"),
            (ColumnKind::Text, false) => format!("NVARCHAR(MAX) {COLLATION}"),
            (ColumnKind::Bytes, true) => "VARBINARY(900)".into(),
            (kind, _) => self.type_name(kind),
        }
    }

    /// T-SQL removes a backslash and the line break after it as a line continuation, so both are doubled.
    fn string(&self, text: &str) -> String {
        let text = text.replace('\'', "''").replace("\\\n", "\\\\\n\n").replace("\\\r\n", "\\\\\r\n\r\n");
        format!("N'{text}'")
    }

    fn boolean(&self, value: bool) -> String {
        format!("CAST({} AS BIT)", u8::from(value))
    }

    fn cast(&self, value: &str, kind: ColumnKind) -> String {
        let cast = format!("CAST({value} AS {})", self.type_name(kind));
        if kind == ColumnKind::Text { format!("{cast} {COLLATION}") } else { cast }
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(
            &if kind == ColumnKind::TimestampTz { format!("REPLACE({text}, '+00', '+00:00')") } else { text.into() },
            kind,
        )
    }

    fn unhex(&self, text: &str) -> String {
        format!("CONVERT(VARBINARY(MAX), {text}, 2)")
    }

    /// SQL Server ignores trailing spaces and zero bytes in comparisons.
    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        match kind {
            ColumnKind::Text => Some(format!("({value} + N'.')")),
            ColumnKind::Bytes => Some(format!("({value} + 0x01)")),
            _ => None,
        }
    }

    fn create_schema(&self, schema: &str) -> String {
        let create = self.string(&format!("CREATE SCHEMA {}", self.ident(schema)));
        format!("IF SCHEMA_ID({}) IS NULL EXEC({create})", self.string(schema))
    }

    fn drop_schema(&self, schema: &str) -> Option<String> {
        Some(format!("IF SCHEMA_ID({}) IS NOT NULL DROP SCHEMA {}", self.string(schema), self.ident(schema)))
    }

    fn list_schemas(&self) -> String {
        "SELECT name FROM sys.schemas".into()
    }

    /// Azure SQL finds the rows by its index, and Synapse's tables are heaps.
    fn skips_blocks_by_value(&self) -> bool {
        false
    }

    /// The TDS client declares a bulk load's times without their scale, which the server takes for 7. It refuses the
    /// load unless the columns have that scale too.
    fn create_staging_table(&self, staging_table: &StagingTable) -> Option<String> {
        let definition = |ColumnDef { name, kind }: &ColumnDef| {
            let sql_type = match kind {
                ColumnKind::Time => "TIME(7)".into(),
                ColumnKind::Timestamp => "DATETIME2(7)".into(),
                ColumnKind::TimestampTz => "DATETIMEOFFSET(7)".into(),
                _ => self.column_type(*kind, false),
            };
            format!("{} {sql_type}", self.ident(name))
        };
        let columns = list(staging_table.columns.iter().map(definition));
        self.staging_location.is_none().then(|| format!("CREATE TABLE {} ({columns})", self.table(&staging_table.name)))
    }

    fn decimal_columns_query(&self, table: &TableName) -> Option<String> {
        Some(format!(
            "SELECT COLUMN_NAME, NUMERIC_PRECISION, NUMERIC_SCALE FROM INFORMATION_SCHEMA.COLUMNS \
             WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {} AND NUMERIC_SCALE IS NOT NULL",
            self.string(&table.schema),
            self.string(&table.name)
        ))
    }

    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT TABLE_NAME AS name FROM INFORMATION_SCHEMA.TABLES WHERE TABLE_SCHEMA = {}", self.string(schema))
    }

    fn create(&self, table: &Dml) -> String {
        let index =
            if self.is_indexed(table) { format!(", INDEX {INDEX} ({})", table.key_names()) } else { String::new() };
        let options = if self.staging_location.is_some() { HEAP } else { "" };
        format!("CREATE TABLE {} ({}{index}) {options}", table.name(), table.definitions())
    }

    fn copy_into(&self, staging_table: &StagingTable, prefix: &str) -> Option<String> {
        let (staging_location, address) = self.staging_location.as_ref()?;
        // With a managed identity, Synapse can read Parquet only from an account's Data Lake host.
        let address = address.replacen(".blob.", ".dfs.", 1);
        let files = format!("{}{prefix}*", staging_location.url(&staging_table.name).replacen("az:/", &address, 1))
            .replace('\'', "''");
        // The table exists, but AUTO_CREATE_TABLE also makes COPY read the column types from the files.
        let options = "FILE_TYPE = 'PARQUET', CREDENTIAL = (IDENTITY = 'Managed Identity'), AUTO_CREATE_TABLE = 'ON'";
        Some(format!("COPY INTO {} FROM '{files}' WITH ({options})", self.table(&staging_table.name)))
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        match self.staging_location {
            Some(_) => format!("CREATE TABLE {} {HEAP} AS {select}", self.table(name)),
            None => format!("SELECT * INTO {} FROM ({select}) q", self.table(name)),
        }
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("IF OBJECT_ID({}) IS NOT NULL DROP TABLE {}", self.string(&self.table(name)), self.table(name))
    }

    fn add_column(&self, table: &TableName, column: &ColumnDef, is_key: bool) -> String {
        format!(
            "ALTER TABLE {} ADD {} {}",
            self.table(table),
            self.ident(&column.name),
            self.column_type(column.kind, is_key)
        )
    }

    fn rename_column(&self, table: &TableName, from: &ColumnDef, to: &str) -> String {
        let from = self.string(&format!("{}.{}", self.table(table), self.ident(&from.name)));
        format!("EXEC sp_rename {from}, {}, 'COLUMN'", self.string(to))
    }

    /// The index is skipped if a key column has a `(max)` type, as it may in a table that Tailrace did not create.
    fn reindex(&self, table: &Dml) -> (Option<String>, Option<String>) {
        let name = table.name();
        let unfit = format!(
            "SELECT 1 FROM sys.columns WHERE object_id = OBJECT_ID({}) AND max_length = -1 AND name IN ({})",
            self.string(&name),
            table.key.iter().map(|&index| self.string(&table.columns[index].name)).collect::<Vec<_>>().join(", ")
        );
        let drop = format!("DROP INDEX IF EXISTS {INDEX} ON {name}");
        let create = format!("{drop}; IF NOT EXISTS ({unfit}) CREATE INDEX {INDEX} ON {name} ({})", table.key_names());
        (self.staging_location.is_none().then_some(drop), self.is_indexed(table).then_some(create))
    }

    fn terminator(&self) -> &'static str {
        ";"
    }
}
