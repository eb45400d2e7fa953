//! PostgreSQL as a target.

mod alter_columns;
mod calculated;
mod ddl;
mod definition;
mod failures;
mod fields;
mod lanes;
mod members;
mod merge;
mod records;
mod refill;
mod reload;
mod send;
mod triggers;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use async_trait::async_trait;
pub use calculated::cast;
pub use definition::Definition;
use tokio_postgres::error::SqlState;

use super::{LoaderIdentity, TableCheckpoint, TableRole, Target, reload_plan::ExistingRows};
use crate::{
    model::{
        BatchId, ChangeMetadata, ChangeSet, Connection, Error, MergeMethod, OnExistingTable, Position, Reason, Result,
        Table, TableName,
    },
    postgres::{Server, Session, Side, SqlContext, ident, qualified},
};

/// A lock on one table must not hold up all the others for long. This is enough to make an autovacuum step aside.
const LOCK_TIMEOUT: &str = "2s";

pub struct Postgres {
    session: Session,
    river: String,
    /// The start of the open transaction, in microseconds since 1970.
    now: i64,
    /// Within that transaction, the planner is told to find rows by index.
    by_index: bool,
    connection: Connection,
    claim: Option<LoaderIdentity>,
    lanes: lanes::Lanes,
    /// Quoted, for a statement that a person is to run.
    role: String,
    /// The session has `session_replication_role = replica`.
    is_replica: bool,
    definitions: Mutex<HashMap<TableName, Arc<Definition>>>,
    /// The installed tables that the open transaction has written.
    written: BTreeSet<TableName>,
    /// How many times in a row each table was found locked.
    lock_failures: HashMap<TableName, u32>,
    needs_new_session: AtomicBool,
}

impl Postgres {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let server = Server::new(connection, Side::Target)?;
        let session = server.connect("tailrace").await?;
        let settings = format!("SET lock_timeout = '{LOCK_TIMEOUT}'; SET work_mem = '64MB'");
        let (_may_be_refused, set, role) = tokio::join!(
            biased;
            session.batch_execute("SET session_replication_role = replica"),
            session.batch_execute(&settings),
            session.query_typed_one("SHOW session_replication_role", &[])
        );
        let role: String = set.and(role).and_then(|row| row.try_get(0)).context(Side::Target, "set up the session")?;
        Ok(Self {
            session,
            river: String::new(),
            now: 0,
            by_index: false,
            connection: connection.clone(),
            claim: None,
            lanes: Default::default(),
            role: ident(server.user()),
            is_replica: role == "replica",
            definitions: Mutex::default(),
            written: BTreeSet::new(),
            lock_failures: HashMap::new(),
            needs_new_session: AtomicBool::new(false),
        })
    }

    /// A second connection under the same claim.
    async fn another(&self) -> Result<Self> {
        let another = Self { river: self.river.clone(), ..Self::connect(&self.connection).await? };
        if let Some(claim) = &self.claim {
            another.hold_claim(claim).await?;
        }
        Ok(another)
    }

    /// The next rollback then connects anew.
    fn ask_for_new_session(&self) {
        self.needs_new_session.store(true, Ordering::Relaxed);
    }

    /// For reading what was loaded.
    pub fn into_session(self) -> Session {
        self.session
    }

    fn name(&self, place: TableRole, table: &Table) -> TableName {
        match place {
            TableRole::Live => table.target.clone(),
            // In the table's own schema, so that default privileges there apply to it.
            TableRole::Staging => {
                let digest = ring::digest::digest(
                    &ring::digest::SHA256,
                    format!("{} {}", self.river, table.checkpoint_name()).as_bytes(),
                );
                let short: String = digest.as_ref()[..10].iter().map(|byte| format!("{byte:02x}")).collect();
                TableName::new(&table.target.schema, format!("_tailrace_{short}"))
            }
        }
    }

    async fn run(&self, table: &Table, statements: &str) -> Result<()> {
        self.session.batch_execute(statements).await.loading(table)
    }

    async fn ensure_schema(&self, schema: &str) -> Result<()> {
        // IF NOT EXISTS would ask for the right to create one even where it exists.
        let what = format!("create the schema {}", ident(schema));
        if self
            .session
            .execute("SELECT FROM pg_namespace WHERE nspname = $1::text", &[&schema])
            .await
            .context(Side::Target, &what)?
            == 0
        {
            let create = format!(
                "SELECT pg_advisory_xact_lock(hashtext('tailrace')); CREATE SCHEMA IF NOT EXISTS {}",
                ident(schema)
            );
            self.session.batch_execute(&create).await.context(Side::Target, &what)?;
        }
        Ok(())
    }
}

/// Errors of a statement on one table, with the two kinds that the loader can mend by itself.
trait Loading<T> {
    fn loading(self, table: &Table) -> Result<T>;
}

impl<T> Loading<T> for Result<T, tokio_postgres::Error> {
    fn loading(self, table: &Table) -> Result<T> {
        let refusal = self.as_ref().err().and_then(|error| error.as_db_error());
        // What a user's trigger cannot find is not ours to mend.
        let (code, ours) =
            (refusal.map(|error| error.code().clone()), refusal.is_some_and(|error| error.where_().is_none()));
        self.context(Side::Target, &format!("load {}", table.target)).map_err(|error| match code {
            Some(SqlState::UNIQUE_VIOLATION | SqlState::EXCLUSION_VIOLATION) => Error::new(
                Reason::TargetConflict,
                error.cause,
                "Drop that index or constraint in the target, or give the table a key that is unique.",
            ),
            Some(SqlState::UNDEFINED_TABLE | SqlState::UNDEFINED_COLUMN | SqlState::INVALID_SCHEMA_NAME) if ours => {
                diverged(error.cause)
            }
            _ => error,
        })
    }
}

pub fn columns_of(table: &Table) -> Vec<(String, String)> {
    ddl::in_order(table).into_iter().map(|field| (field.name, field.sql_type)).collect()
}

fn diverged(cause: String) -> Error {
    Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again. Let nothing else write to it.")
}

#[async_trait]
impl Target for Postgres {
    async fn open(&mut self, claim: LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        self.river.clone_from(&claim.river);
        self.end_predecessors(&claim).await?;
        self.hold_claim(&claim).await?;
        self.claim = Some(claim);
        self.begin().await?;
        self.ensure_records().await?;
        self.commit().await?;
        self.records().await
    }

    async fn check(&mut self, schema: Option<&str>) -> Result<String> {
        self.begin().await?;
        self.ensure_records().await?;
        self.records().await?;
        let schema = schema.unwrap_or(records::SCHEMA);
        self.ensure_schema(schema).await?;
        let probe = format!("CREATE TABLE {}._tailrace_check_{:x} ()", ident(schema), fastrand::u32(..));
        self.session
            .batch_execute(&probe)
            .await
            .context(Side::Target, &format!("create a table in {}", ident(schema)))?;
        self.rollback().await?;
        Ok(format!("PostgreSQL {}, writable", self.session.version()))
    }

    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        self.vet(table).await?;
        Ok(columns_of(table))
    }

    async fn check_tables(&mut self, tables: &[Arc<Table>]) -> Result<Vec<(TableName, Error)>> {
        let names: Vec<_> = tables.iter().map(|table| table.target.clone()).collect();
        Ok(self.acting_objects(&names).await?.into_iter().collect())
    }

    async fn has_rows(&mut self, table: &Table) -> Result<bool> {
        let any_row = format!("SELECT FROM {} LIMIT 1", qualified(&table.target));
        Ok(self.exists(&table.target, table).await? && self.session.execute(&any_row, &[]).await.loading(table)? > 0)
    }

    async fn begin(&mut self) -> Result<()> {
        self.lanes.begin();
        self.written.clear();
        let now = self.session.query_typed_one("SELECT (extract(epoch FROM now()) * 1000000)::int8", &[]);
        let begun =
            tokio::try_join!(biased; self.session.batch_execute("BEGIN"), now).and_then(|((), now)| now.try_get(0));
        (self.now, self.by_index) = (begun.context(Side::Target, "begin a load")?, false);
        Ok(())
    }

    async fn violation(&mut self) -> Result<Option<(TableName, Error)>> {
        // Asked last, when our locks keep anyone from adding a trigger.
        let acting = self.acting_objects(&Vec::from_iter(self.written.iter().cloned())).await?;
        if let Some(harmful) = acting.into_iter().find(|(_, error)| error.reason != Reason::ForeignKeyEnforced) {
            // A right that is granted as a setting of the role reaches only new sessions.
            self.ask_for_new_session();
            return Ok(Some(harmful));
        }
        let checked = self.session.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await;
        let table = checked
            .as_ref()
            .err()
            .and_then(|error| error.as_db_error())
            .and_then(|error| Some(TableName::new(error.schema()?, error.table()?)));
        match (checked.context(Side::Target, "satisfy a deferred constraint"), table) {
            (Err(error), Some(table)) => Ok(Some((table.clone(), self.explain_failure(&table, error).await))),
            (checked, _) => checked.map(|()| None),
        }
    }

    async fn commit(&mut self) -> Result<()> {
        self.join_lanes().await?;
        self.session.batch_execute("COMMIT").await.context(Side::Target, "commit a load")
    }

    async fn rollback(&mut self) -> Result<()> {
        self.lanes.close();
        self.forget_definitions();
        if self.needs_new_session.swap(false, Ordering::Relaxed) {
            let Self { session, is_replica, .. } = self.another().await?;
            (self.session, self.is_replica) = (session, is_replica);
            return Ok(());
        }
        self.session.batch_execute("ROLLBACK").await.context(Side::Target, "roll back a load")
    }

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        self.swap_record(old, new).await
    }

    async fn advance(&mut self, records: &[&TableCheckpoint], batch: BatchId, lsn: Position) -> Result<()> {
        self.move_records(records, batch, lsn).await
    }

    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()> {
        self.owner_of(table).await?.check_policy(table, policy)
    }

    async fn create_staging(&mut self, table: &Table) -> Result<()> {
        self.join_lanes().await?;
        self.vet(table).await?;
        self.ensure_schema(&table.target.schema).await?;
        self.run(table, &ddl::create(&self.name(TableRole::Staging, table), table)).await
    }

    async fn drop_staging(&mut self, table: &Table) -> Result<()> {
        self.lanes.close();
        self.run(table, &ddl::drop(&self.name(TableRole::Staging, table))).await
    }

    async fn fill_staging(&mut self, table: &Table, delta: &ChangeSet) -> Result<()> {
        self.fill(table, delta).await
    }

    async fn finish_staging(&mut self, table: &Table, stamp: ChangeMetadata) -> Result<()> {
        self.go_alone(table).await?;
        self.lanes.close();
        self.run(table, &ddl::finish(&self.name(TableRole::Staging, table), table, stamp)).await
    }

    async fn reload(
        &mut self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()> {
        self.begin_table(table).await?;
        // It may be the child of a table whose definition is known.
        self.forget_definitions();
        let outcome = self.reload_table(earlier, table, policy, stamp).await;
        self.end_table(table, outcome).await
    }

    async fn alter_columns(&mut self, place: TableRole, old: &Table, new: &Table) -> Result<()> {
        if place == TableRole::Staging {
            self.go_alone(old).await?;
            return self.apply_column_changes(&self.name(place, new), Some(old), new, ExistingRows::Current).await;
        }
        self.begin_table(new).await?;
        let outcome = self.apply_column_changes(&new.target, Some(old), new, ExistingRows::Current).await;
        self.end_table(new, outcome).await
    }

    async fn rewind(&mut self, table: &Table, lsn: Position) -> Result<()> {
        let (name, own) = (&self.definition(table).await?.rows, fields::own_rows(table));
        self.run(table, &format!("DELETE FROM {name} t WHERE {} >= {} AND {own}", crate::model::metadata::LSN, lsn.0))
            .await
    }

    async fn merge(&mut self, table: &Table, delta: &ChangeSet, attempt: super::MergeAttempt) -> Result<()> {
        // Left to itself, the planner scans the whole table for each slice of a backlog.
        let by_index = !table.key.is_empty() && table.loading.merge_method != Some(MergeMethod::SwitchMerge);
        if std::mem::replace(&mut self.by_index, by_index) != by_index {
            let value = if by_index { "off" } else { "DEFAULT" };
            let settings = ["seqscan", "hashjoin", "mergejoin", "bitmapscan"]
                .map(|plan| format!("SET LOCAL enable_{plan} = {value}"));
            self.run(table, &settings.join("; ")).await?;
        }
        self.begin_table(table).await?;
        let merged = async {
            let load = merge::Load::installed(self, table, delta).await?;
            self.calculating(table, load.merge(attempt)).await
        };
        let outcome = merged.await;
        self.end_table(table, outcome).await
    }
}
