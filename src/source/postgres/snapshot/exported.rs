//! Exports a snapshot that shows the database exactly at a known position in the WAL.
//!
//! An ordinary snapshot is not enough. It can miss a transaction that was open while its table joined the publication,
//! and a commit that was already streamed can still be invisible to it. Creating a slot waits for open transactions,
//! and exports a snapshot at the slot's consistent point. So a temporary slot gives an exact boundary: the snapshot
//! shows every commit before that position, and none at or after it.

use std::time::Duration;

use crate::{
    model::{Error, Position, Reason, Result, calendar::now_ms},
    postgres::{ReplicationConnection, Session, Side, SqlContext, literal},
    source::postgres::{RunningPostgres, parse_lsn, protocol_error, wal_position},
    worker_state::{Command, Stage, Status},
};

pub struct ExportedSnapshot {
    pub position: Position,
    pub taken_ms: i64,
    snapshot: String,
    /// The snapshot lasts as long as this session's transaction.
    _holder: Session,
}

impl ExportedSnapshot {
    /// See [`crate::source::snapshot::ViewKind::Unaligned`].
    pub(in crate::source::postgres) async fn unaligned(source: &RunningPostgres) -> Result<Self> {
        let (holder, what) = (source.connect().await?, "keep a snapshot");
        let captured = source.zone.state().captured;
        let position = match captured {
            Some(captured) => captured,
            None => wal_position(&holder).await?,
        };
        holder.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await.context(Side::Source, what)?;
        let snapshot = holder.query_one_scalar("SELECT pg_export_snapshot()", &[]).await.context(Side::Source, what)?;
        Ok(Self { position, taken_ms: now_ms(), snapshot, _holder: holder })
    }

    pub(in crate::source::postgres) async fn aligned_with_log(source: &RunningPostgres) -> Result<Self> {
        if source.zone.state().origin.is_none() {
            return Self::unaligned(source).await;
        }
        let holder = source.connect().await?;
        let mut replication = source.server()?.replicate(&source.application_name()).await?;
        let slot = format!("tailrace_point_{:016x}", fastrand::u64(..));
        let command = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let (position, exported) = create_slot(&source.status, &holder, &mut replication, &command).await?;

        // An ordinary session takes the snapshot over, so that a long backfill holds neither WAL nor a slot.
        let what = "keep a snapshot";
        let exported = exported.ok_or_else(|| protocol_error("a slot exported no snapshot"))?;
        holder.batch_execute(&begin_at(&exported)).await.context(Side::Source, what)?;
        let export = "SELECT pg_export_snapshot(), ceil(extract(epoch FROM clock_timestamp()) * 1000)::int8";
        let exported = holder.query_typed_one(export, &[]).await;
        let (snapshot, taken_ms) =
            exported.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?))).context(Side::Source, what)?;
        replication.query(&format!("DROP_REPLICATION_SLOT {slot}")).await?;
        source.commands.send(Command::CommitUpTo(position));
        Ok(Self { position, taken_ms, snapshot, _holder: holder })
    }

    /// The statements that begin a transaction in this snapshot.
    pub fn import_statements(&self) -> String {
        begin_at(&self.snapshot)
    }
}

fn begin_at(snapshot: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}", literal(snapshot))
}

/// Returns the consistent point and any exported snapshot. While it waits, a warning names the blocking transactions.
pub async fn create_slot(
    status: &Status,
    session: &Session,
    replication: &mut ReplicationConnection,
    command: &str,
) -> Result<(Position, Option<String>)> {
    let pid = replication.pid();
    let answer = tokio::select! {
        answer = replication.query(command) => answer,
        error = name_blockers(status, session, pid) => Err(error),
    };
    status.set_warning(Stage::Capture, None);
    match answer?.first().map(Vec::as_slice) {
        Some([_, Some(lsn), snapshot, ..]) => Ok((parse_lsn(lsn)?, snapshot.clone())),
        _ => Err(protocol_error("a new slot has no position")),
    }
}

async fn name_blockers(status: &Status, session: &Session, waiting: i32) -> Error {
    let blockers = "
        SELECT string_agg(CASE WHEN b.pid = 0 THEN 'a prepared transaction'
                               ELSE format('process %s (user %s, application %s)', b.pid, a.usename, quote_literal(a.application_name)) END, ', ')
        FROM unnest(pg_blocking_pids($1)) b (pid) LEFT JOIN pg_stat_activity a USING (pid)";
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        match session
            .query_one_scalar::<Option<String>, _>(blockers, &[&waiting])
            .await
            .context(Side::Source, "look for open transactions")
        {
            Ok(blockers) => status.set_warning(Stage::Capture, blockers.map(blocked_by)),
            Err(error) => return error,
        }
    }
}

fn blocked_by(blockers: String) -> Error {
    let cause = format!("Creating a replication slot is waiting for the open transaction of {blockers}");
    Error::new(Reason::SlotBlocked, cause, "Wait for that transaction, or end it with pg_terminate_backend().")
}
