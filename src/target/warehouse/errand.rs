//! One step of a LogicRiver on a warehouse: a script, or a result that goes into a table.
//!
//! A result is built aside, so giving up before the last statements changes nothing. Those run to their end whatever
//! becomes of the caller, with the step's receipt: in one transaction where there are any, and else just before it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use arrow_array::ArrayRef;
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::{
    Heading, Session,
    dialect::{Alteration, list},
    dml::{Dml, GONE, groups},
    session::patiently,
    stage::Filling,
};
use crate::model::{ColumnKind, Error, LoadingMode, MergeMethod, Reason, Result, TableName};

const BYTES_A_FILE: usize = 8 << 20;
/// Most warehouses bill for each statement, so old receipts go only now and then.
const RUNS_BETWEEN_PRUNINGS: i64 = 100;

pub struct Errand {
    pub session: Session,
    /// The LogicRiver, the run and the step.
    receipt: (String, i64, String),
    /// For the staged rows, the result, the merged table and a spare. The next try has the same, and drops them.
    scratch: [TableName; 4],
    /// A statement whose answer has not come.
    running: Option<(String, Uuid)>,
    committing: Option<JoinHandle<Result<()>>>,
}

/// What is wrong with a result's key.
pub enum BadKey {
    Repeated,
    Null,
}

impl Errand {
    pub fn new(session: Session, logic_river: &str, run: i64, step: &str) -> Self {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{logic_river}/{run}/{step}").as_bytes()).as_u64_pair().1;
        let scratch = [0, 1, 2, 3].map(|number| TableName::new(&session.home, format!("logic_{id:016x}_{number}")));
        Self { session, receipt: (logic_river.into(), run, step.into()), scratch, running: None, committing: None }
    }

    fn receipts(&self) -> TableName {
        TableName::new(&self.session.home, "logic_steps")
    }

    /// The step's rows, if it has been done.
    pub async fn recall(&self) -> Result<Option<u64>> {
        let (session, (logic_river, run, step), name) = (&self.session, &self.receipt, self.receipts());
        let (dialect, table) = (&*session.dialect, session.dialect.table(&name));
        let [rows, owner, number, turn] = ["row_count", "logic_river", "run", "step"].map(|name| dialect.ident(name));
        let ours = format!("{owner} = {}", dialect.string(logic_river));
        let this = format!("{ours} AND {number} = {run} AND {turn} = {}", dialect.string(step));
        let found = match session.number(&format!("SELECT MAX({rows}) + 1 FROM {table} WHERE {this}")).await {
            Err(error) if error.reason == Reason::TableNotFound => return self.create_receipts().await.map(|()| None),
            found => found?,
        };
        if run % RUNS_BETWEEN_PRUNINGS == 0 {
            // Steps that run side by side may refuse each other this. One of them does it.
            let _ = session.execute(&format!("DELETE FROM {table} WHERE {ours} AND {number} < {run}")).await;
        }
        Ok(u64::try_from(found - 1).ok())
    }

    async fn create_receipts(&self) -> Result<()> {
        let (session, name) = (&self.session, &self.receipts());
        let columns = [
            ("logic_river", ColumnKind::Text),
            ("run", ColumnKind::Int64),
            ("step", ColumnKind::Text),
            ("row_count", ColumnKind::Int64),
        ];
        let columns = &columns.map(|(name, kind)| Heading::new(name, kind));
        let create = session.dialect.create(&Dml { dialect: &*session.dialect, name, columns, key: &[] });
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
                patiently(|| self.session.client.execute(sql, Uuid::new_v4())).await
            }
            outcome => outcome,
        };
        self.running = None;
        outcome
    }

    pub async fn commit(&mut self, mut statements: Vec<String>, rows: u64) -> Result<()> {
        let (session, (logic_river, run, step)) = (self.session.clone(), &self.receipt);
        let dialect = &session.dialect;
        let columns = list(["logic_river", "run", "step", "row_count"].map(|name| dialect.ident(name)));
        let values = format!("{}, {run}, {}, {rows}", dialect.string(logic_river), dialect.string(step));
        statements.push(format!("INSERT INTO {} ({columns}) VALUES ({values})", dialect.table(&self.receipts())));
        let ended = self.committing.insert(tokio::spawn(async move { session.script(&statements).await })).await;
        self.committing = None;
        ended.map_err(Error::internal)?
    }

    /// After a call that failed or was dropped. `patience` is for a statement that the warehouse cannot cancel.
    pub async fn settle(&mut self, patience: Duration) -> Result<Option<u64>> {
        if let Some(committing) = self.committing.take() {
            let _ = committing.await;
        }
        let end = async {
            if let Some((sql, id)) = self.running.take() {
                self.session.client.settle(&sql, id).await?;
            }
            self.discard().await;
            self.recall().await
        };
        tokio::time::timeout(patience, end).await.unwrap_or(Ok(None))
    }

    pub async fn discard(&self) {
        self.session.discard(self.scratch.to_vec()).await;
    }

    /// Bulk-loads rows, and returns a query for them. `batches` has each column in the kind of [`Errand::sent_as`].
    pub async fn stage(
        &self,
        columns: &[Heading],
        batches: impl Iterator<Item = Result<Vec<ArrayRef>>>,
    ) -> Result<String> {
        let (dialect, mut filling) = (&*self.session.dialect, Filling::new(self.scratch[0].clone()));
        let heading = |(at, column): (usize, &Heading)| Heading::new(format!("c{at}"), self.sent_as(column.kind));
        let headings: Vec<_> = columns.iter().enumerate().map(heading).collect();
        let mut is_empty = true;
        for arrays in batches {
            is_empty = false;
            filling.push(headings.iter().cloned().zip(arrays?).collect())?;
            if filling.bytes() >= BYTES_A_FILE {
                filling.send(&self.session).await?;
            }
        }
        filling.load(&self.session).await?;
        if is_empty {
            let stage = Dml { dialect, name: &self.scratch[0], columns: &headings, key: &[] };
            self.session.create(stage.name, &dialect.create(&stage)).await?;
        }
        let value = |(column, sent): (&Heading, &Heading)| {
            let (stored, name) = (dialect.stored(column.kind), dialect.ident(&sent.name));
            let value = if stored == sent.kind { name } else { dialect.parse(&name, stored) };
            format!("{value} AS {}", dialect.ident(&dialect.column_name(&column.name)))
        };
        Ok(format!(
            "SELECT {} FROM {}",
            list(columns.iter().zip(&headings).map(value)),
            dialect.table(&self.scratch[0])
        ))
    }

    pub fn sent_as(&self, kind: ColumnKind) -> ColumnKind {
        self.session.dialect.staged(self.session.dialect.stored(kind))
    }

    /// Keeps a query's result aside, and returns its columns.
    pub async fn build(&mut self, query: &str) -> Result<Vec<Heading>> {
        let (session, result) = (self.session.clone(), self.scratch[1].clone());
        self.execute(&session.dialect.create_as(&result, query)).await?;
        self.columns(&result).await.map(Option::unwrap_or_default)
    }

    pub async fn columns(&self, table: &TableName) -> Result<Option<Vec<Heading>>> {
        let own = |columns: Vec<Heading>| columns.into_iter().filter(|it| !self.session.dialect.is_implied(&it.name));
        Ok(self.session.columns(table).await?.map(|columns| own(columns).collect()))
    }

    pub async fn check_key(&self, key: &[&Heading]) -> Result<Option<BadKey>> {
        let (session, dialect) = (&self.session, &*self.session.dialect);
        let (result, named) =
            (dialect.table(&self.scratch[1]), key.iter().map(|it| (dialect.ident(&it.name), it.kind)));
        let null = named.clone().map(|(name, _)| format!("{name} IS NULL")).collect::<Vec<_>>().join(" OR ");
        if session.number(&format!("SELECT COUNT(*) FROM {result} WHERE {null}")).await? > 0 {
            return Ok(Some(BadKey::Null));
        }
        let repeated = format!("SELECT 1 AS one FROM {result} GROUP BY {} HAVING COUNT(*) > 1", groups(dialect, named));
        Ok((session.number(&format!("SELECT COUNT(*) FROM ({repeated}) q")).await? > 0).then_some(BadKey::Repeated))
    }

    async fn add_column(&mut self, name: &TableName, columns: &mut Vec<Heading>, new: Heading) -> Result<()> {
        let (dialect, old) = (self.session.dialect.clone(), columns.len());
        let statement = dialect.add_column(name, &new, false);
        let null = dialect.literal(new.kind, None);
        columns.push(new);
        if dialect.alters(Alteration { only_adds: true, touches_key: false }) {
            return self.execute(&statement).await;
        }
        let table = Dml { dialect: &*dialect, name, columns, key: &[] };
        let values = table.each(|at| format!("{} AS c{at}", if at < old { table.column(at) } else { null.clone() }));
        let rows = format!("SELECT {values} FROM {}", table.name());
        self.session.script(&dialect.rebuild(&table, &rows, &self.scratch[3])).await
    }

    /// Puts the result that was built into a table, in one step for a reader, and returns its rows.
    pub async fn put(
        &mut self,
        given: &[Heading],
        name: &TableName,
        mode: LoadingMode,
        key: &[&Heading],
    ) -> Result<u64> {
        let (session, [_, result, merged, spare]) = (self.session.clone(), self.scratch.clone());
        let (dialect, from) = (&*session.dialect, session.dialect.table(&result));
        let count = session.number(&format!("SELECT COUNT(*) FROM {from}")).await?.unsigned_abs();
        let _turn = turn_at(name).lock_owned().await;
        let find =
            |among: &[Heading], wanted: &Heading| among.iter().position(|it| session.same_name(&it.name, &wanted.name));
        let mut columns = match self.columns(name).await? {
            Some(columns) => columns,
            None => {
                let names = list(given.iter().map(|column| dialect.ident(&column.name)));
                let create = dialect.create_as(name, &format!("SELECT {names} FROM {from} WHERE 1 = 0"));
                session.create(name, &create).await.map(|()| given.to_vec())?
            }
        };
        for column in given {
            if find(&columns, column).is_none() {
                let stored = Heading::new(&column.name, dialect.stored(column.kind));
                self.add_column(name, &mut columns, stored).await?;
            }
        }
        let method = dialect.traits().methods[0];
        let rewrites =
            mode == LoadingMode::UpsertMerge && !matches!(method, MergeMethod::Merge | MergeMethod::DeleteInsert);
        // The rows that stay must keep the columns that the result lacks.
        columns.retain(|column| rewrites || find(given, column).is_some());
        let key: Vec<_> = key.iter().filter_map(|column| find(&columns, column)).collect();
        let table = Dml { dialect, name, columns: &columns, key: &key };
        let value = |at: usize| {
            find(given, &columns[at]).map_or("NULL".into(), |it| format!("q.{}", dialect.ident(&given[it].name)))
        };
        let rows = format!("SELECT {}, 0 AS {GONE} FROM {from} q", table.each(|at| format!("{} AS c{at}", value(at))));
        let statements = match mode {
            LoadingMode::Overwrite => dialect.overwrite(&table, &rows, &spare),
            LoadingMode::AppendOnly => dialect.add_all(&table, &rows, &spare),
            LoadingMode::UpsertMerge if !rewrites => table.upsert(method, &rows),
            LoadingMode::UpsertMerge => {
                self.execute(&dialect.create_as(&merged, &table.merged(&rows))).await?;
                dialect.overwrite(&table, &format!("SELECT * FROM {}", dialect.table(&merged)), &spare)
            }
        };
        self.commit(statements, count).await.map(|()| count)
    }
}

/// Two steps of a run may fill one table, and a merge that rewrites it would lose the other's rows.
fn turn_at(table: &TableName) -> Arc<tokio::sync::Mutex<()>> {
    static TURNS: Mutex<BTreeMap<TableName, Arc<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    turns.retain(|_, turn| Arc::strong_count(turn) > 1);
    turns.entry(table.clone()).or_default().clone()
}
