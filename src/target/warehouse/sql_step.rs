//! Runs one SQL step of a LogicRiver on a warehouse: a script, or a query whose result goes into a table.
//!
//! A result is built in a staging table, so a step that is cancelled before its final statements changes nothing. Those
//! statements run to completion even if the caller is dropped, and end by inserting a *receipt*, the row that marks the
//! step as done. If the warehouse has transactions, they commit together with the receipt.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use arrow_array::ArrayRef;
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::{
    ColumnDef, Session,
    alter_plan::add_column,
    dialect::{Alteration, list},
    dml::{Dml, IS_DELETE, group_by_list},
    session::retry_while_busy,
    staging_writer::StagingWriter,
};
use crate::model::{ColumnKind, Error, LoadingMode, MergeMethod, Reason, Result, TableName};

const FILE_BYTES: usize = 8 << 20;
/// Most warehouses bill per statement, so old receipts are deleted only occasionally.
const RUNS_BETWEEN_PRUNINGS: i64 = 100;

pub struct SqlStep {
    pub session: Session,
    /// The LogicRiver's name, the run's number and the step's name.
    receipt: (String, i64, String),
    temp_tables: TempTables,
    /// The statement that is awaiting its response, and its id.
    running: Option<(String, Uuid)>,
    committing: Option<JoinHandle<Result<()>>>,
}

/// A step's temporary tables. A retry uses the same names, so it can drop what an earlier attempt left.
#[derive(Clone)]
struct TempTables {
    uploaded: TableName,
    result: TableName,
    merged: TableName,
    replacement: TableName,
}

/// What is wrong with a result's key.
pub enum BadKey {
    Repeated,
    Null,
}

impl SqlStep {
    pub fn new(session: Session, logic_river: &str, run: i64, step: &str) -> Self {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{logic_river}/{run}/{step}").as_bytes()).as_u64_pair().1;
        let [uploaded, result, merged, replacement] =
            [0, 1, 2, 3].map(|number| TableName::new(&session.internal_schema, format!("logic_{id:016x}_{number}")));
        let temp_tables = TempTables { uploaded, result, merged, replacement };
        Self { session, receipt: (logic_river.into(), run, step.into()), temp_tables, running: None, committing: None }
    }

    fn receipts_table(&self) -> TableName {
        TableName::new(&self.session.internal_schema, "logic_steps")
    }

    /// Returns the row count in the step's receipt, or `None` if the step is not done.
    pub async fn completed_rows(&self) -> Result<Option<u64>> {
        let session = &self.session;
        let (logic_river, run, step) = &self.receipt;
        let name = self.receipts_table();
        let dialect = &*session.dialect;
        let table = session.dialect.table(&name);
        let [rows, owner, number, step_column] =
            ["row_count", "logic_river", "run", "step"].map(|name| dialect.ident(name));
        let ours = format!("{owner} = {}", dialect.string(logic_river));
        let this = format!("{ours} AND {number} = {run} AND {step_column} = {}", dialect.string(step));
        let select = format!("SELECT MAX({rows}) + 1 FROM {table} WHERE {this}");
        let Some(found) = session.unless_missing(&name, || session.query_number(&select)).await? else {
            return self.create_receipts().await.map(|()| None);
        };
        if run % RUNS_BETWEEN_PRUNINGS == 0 {
            // Parallel steps may conflict on this statement. It is enough that one of them succeeds.
            let _ = session.execute(&format!("DELETE FROM {table} WHERE {ours} AND {number} < {run}")).await;
        }
        Ok(u64::try_from(found - 1).ok())
    }

    async fn create_receipts(&self) -> Result<()> {
        let session = &self.session;
        let name = &self.receipts_table();
        let columns = [
            ("logic_river", ColumnKind::Text),
            ("run", ColumnKind::Int64),
            ("step", ColumnKind::Text),
            ("row_count", ColumnKind::Int64),
        ];
        let columns = &columns.map(|(name, kind)| ColumnDef::new(name, kind));
        let create = session.dialect.create(&Dml::plain(&*session.dialect, name, columns));
        match session.create(name, &create).await {
            Err(_) if session.columns(name).await?.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn execute(&mut self, sql: &str) -> Result<()> {
        let id = Uuid::new_v4();
        self.running = Some((sql.into(), id));
        let outcome = match self.session.client.execute(sql, id).await {
            Err(error) if error.reason == Reason::Unreachable => return Err(error),
            Err(error) if error.reason == Reason::ServerBusy => {
                retry_while_busy(|| self.session.client.execute(sql, Uuid::new_v4())).await
            }
            outcome => outcome,
        };
        self.running = None;
        outcome
    }

    /// Runs the final statements and inserts the receipt, in a task that outlives a cancelled caller.
    pub async fn commit(&mut self, mut statements: Vec<String>, rows: u64) -> Result<()> {
        let session = self.session.clone();
        let (logic_river, run, step) = &self.receipt;
        let dialect = &session.dialect;
        let columns = list(["logic_river", "run", "step", "row_count"].map(|name| dialect.ident(name)));
        let values = format!("{}, {run}, {}, {rows}", dialect.string(logic_river), dialect.string(step));
        statements.push(format!("INSERT INTO {} ({columns}) VALUES ({values})", dialect.table(&self.receipts_table())));
        let ended = self.committing.insert(tokio::spawn(async move { session.script(&statements).await })).await;
        self.committing = None;
        ended.map_err(Error::internal)?
    }

    /// Cleans up after a call that failed or was dropped, and returns the row count if the step completed anyway.
    /// `timeout` limits the wait for a statement that the warehouse cannot cancel.
    pub async fn settle(&mut self, timeout: Duration) -> Result<Option<u64>> {
        if let Some(committing) = self.committing.take() {
            let _ = committing.await;
        }
        let end = async {
            if let Some((sql, id)) = self.running.take() {
                self.session.client.wait_for_statement(&sql, id).await?;
            }
            self.drop_temp_tables().await;
            self.completed_rows().await
        };
        tokio::time::timeout(timeout, end).await.unwrap_or(Ok(None))
    }

    pub async fn drop_temp_tables(&self) {
        let TempTables { uploaded, result, merged, replacement } = self.temp_tables.clone();
        self.session.drop_temp_tables(vec![uploaded, result, merged, replacement]).await;
    }

    /// Bulk-loads rows, and returns a query for them. Each array must have the kind that [`SqlStep::sent_as`] returns.
    pub async fn stage_rows(
        &self,
        columns: &[ColumnDef],
        batches: impl Iterator<Item = Result<Vec<ArrayRef>>>,
    ) -> Result<String> {
        let dialect = &*self.session.dialect;
        let mut writer = StagingWriter::new(self.temp_tables.uploaded.clone());
        let column_def =
            |(index, column): (usize, &ColumnDef)| ColumnDef::new(format!("c{index}"), self.sent_as(column.kind));
        let column_defs: Vec<_> = columns.iter().enumerate().map(column_def).collect();
        let mut is_empty = true;
        for arrays in batches {
            is_empty = false;
            writer.push(column_defs.iter().cloned().zip(arrays?).collect())?;
            if writer.buffered_bytes() >= FILE_BYTES {
                writer.upload(&self.session).await?;
            }
        }
        writer.load(&self.session).await?;
        if is_empty {
            let staging_table = Dml::plain(dialect, &self.temp_tables.uploaded, &column_defs);
            self.session.create(staging_table.name, &dialect.create(&staging_table)).await?;
        }
        let value = |(column, sent): (&ColumnDef, &ColumnDef)| {
            let stored = dialect.stored_kind(column.kind);
            let name = dialect.ident(&sent.name);
            let value = if stored == sent.kind { name } else { dialect.parse(&name, stored) };
            format!("{value} AS {}", dialect.ident(&dialect.column_name(&column.name)))
        };
        Ok(format!(
            "SELECT {} FROM {}",
            list(columns.iter().zip(&column_defs).map(value)),
            dialect.table(&self.temp_tables.uploaded)
        ))
    }

    pub fn sent_as(&self, kind: ColumnKind) -> ColumnKind {
        self.session.dialect.staged_kind(self.session.dialect.stored_kind(kind))
    }

    /// Stores a query's result in a staging table, and returns its columns.
    pub async fn build_result(&mut self, query: &str) -> Result<Vec<ColumnDef>> {
        let session = self.session.clone();
        let result = self.temp_tables.result.clone();
        self.execute(&session.dialect.create_scratch_as(&result, query)).await?;
        self.columns(&result).await.map(Option::unwrap_or_default)
    }

    pub async fn columns(&self, table: &TableName) -> Result<Option<Vec<ColumnDef>>> {
        let own = |columns: Vec<ColumnDef>| {
            columns.into_iter().filter(|other| !self.session.dialect.is_implicit(&other.name))
        };
        Ok(self.session.columns(table).await?.map(|columns| own(columns).collect()))
    }

    pub async fn check_key(&self, key: &[&ColumnDef]) -> Result<Option<BadKey>> {
        let session = &self.session;
        let dialect = &*self.session.dialect;
        let result = dialect.table(&self.temp_tables.result);
        let named = key.iter().map(|other| (dialect.ident(&other.name), other.kind));
        let null = named.clone().map(|(name, _)| format!("{name} IS NULL")).collect::<Vec<_>>().join(" OR ");
        if session.query_number(&format!("SELECT COUNT(*) FROM {result} WHERE {null}")).await? > 0 {
            return Ok(Some(BadKey::Null));
        }
        let repeated =
            format!("SELECT 1 AS one FROM {result} GROUP BY {} HAVING COUNT(*) > 1", group_by_list(dialect, named));
        Ok((session.query_number(&format!("SELECT COUNT(*) FROM ({repeated}) q")).await? > 0)
            .then_some(BadKey::Repeated))
    }

    async fn add_column(&mut self, name: &TableName, columns: &mut Vec<ColumnDef>, new: ColumnDef) -> Result<()> {
        let dialect = self.session.dialect.clone();
        let old = columns.len();
        let steps = add_column(&*dialect, name, &new, false);
        let null = dialect.literal(new.kind, None);
        columns.push(new);
        if dialect.can_alter_in_place(Alteration { only_adds: true, ..Alteration::default() }) {
            for statement in steps.iter().flat_map(|step| &step.statements) {
                self.execute(statement).await?;
            }
            return Ok(());
        }
        let table = Dml::plain(&*dialect, name, columns);
        let values = table.map_columns(|index| {
            format!("{} AS c{index}", if index < old { table.column(index) } else { null.clone() })
        });
        let rows = format!("SELECT {values} FROM {}", table.name());
        let steps = dialect.rebuild(&table, &[rows], &self.temp_tables.replacement);
        self.session.script(&steps.into_iter().flat_map(|step| step.statements).collect::<Vec<_>>()).await
    }

    /// Writes the result of [`SqlStep::build_result`] to a table, and returns its row count. Readers see one change.
    pub async fn write_result(
        &mut self,
        result_columns: &[ColumnDef],
        name: &TableName,
        mode: LoadingMode,
        key: &[&ColumnDef],
    ) -> Result<u64> {
        let session = self.session.clone();
        let TempTables { result, merged, replacement, .. } = self.temp_tables.clone();
        let dialect = &*session.dialect;
        let from = dialect.table(&result);
        let count = session.query_number(&format!("SELECT COUNT(*) FROM {from}")).await?.unsigned_abs();
        let _guard = table_lock(name).lock_owned().await;
        let find = |among: &[ColumnDef], wanted: &ColumnDef| {
            among.iter().position(|other| session.same_name(&other.name, &wanted.name))
        };
        let mut columns = match self.columns(name).await? {
            Some(columns) => columns,
            None => {
                let names = list(result_columns.iter().map(|column| dialect.ident(&column.name)));
                let create = dialect.create_as(name, &format!("SELECT {names} FROM {from} WHERE 1 = 0"));
                session.create(name, &create).await.map(|()| result_columns.to_vec())?
            }
        };
        for column in result_columns {
            if find(&columns, column).is_none() {
                let stored = ColumnDef::new(&column.name, dialect.stored_kind(column.kind));
                self.add_column(name, &mut columns, stored).await?;
            }
        }
        let method = dialect.capabilities().merge_methods[0];
        let rewrites =
            mode == LoadingMode::UpsertMerge && !matches!(method, MergeMethod::Merge | MergeMethod::DeleteInsert);
        // A rewrite needs every column, so that untouched rows keep their values in columns that the result lacks.
        columns.retain(|column| rewrites || find(result_columns, column).is_some());
        let key: Vec<_> = key.iter().filter_map(|column| find(&columns, column)).collect();
        let table = Dml { key: &key, ..Dml::plain(dialect, name, &columns) };
        let value = |index: usize| {
            find(result_columns, &columns[index])
                .map_or("NULL".into(), |other| format!("q.{}", dialect.ident(&result_columns[other].name)))
        };
        let rows = format!(
            "SELECT {}, 0 AS {IS_DELETE} FROM {from} q",
            table.map_columns(|index| format!("{} AS c{index}", value(index)))
        );
        let statements = match mode {
            LoadingMode::Overwrite => dialect.overwrite(&table, &rows, &replacement),
            LoadingMode::AppendOnly => dialect.insert_atomically(&table, &rows, &replacement),
            LoadingMode::Scd2 => return Err(Error::internal("a SQL step cannot have the loading mode Scd2")),
            LoadingMode::UpsertMerge if !rewrites => table.upsert(method, &rows, None),
            LoadingMode::UpsertMerge => {
                self.execute(&dialect.create_scratch_as(&merged, &table.merged(&rows))).await?;
                dialect.overwrite(&table, &format!("SELECT * FROM {}", dialect.table(&merged)), &replacement)
            }
        };
        self.commit(statements, count).await.map(|()| count)
    }
}

/// The lock on a table. Two steps of a run may write to one table, and a rewrite by one would lose the other's rows.
fn table_lock(table: &TableName) -> Arc<tokio::sync::Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<TableName, Arc<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut locks = LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    locks.retain(|_, lock| Arc::strong_count(lock) > 1);
    locks.entry(table.clone()).or_default().clone()
}
