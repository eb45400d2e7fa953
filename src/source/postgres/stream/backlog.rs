//! Reading a backlog through the slot's SQL function.
//!
//! The replication protocol makes one system call for each change, which costs the source more than decoding does. The
//! function hands over the same messages in bulk. It keeps its whole result on the source and leaves the slot where it
//! is, so each round is bounded, and the slot is advanced only when the round is durable.

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt};

use crate::{
    model::{Error, Position, Reason, Result, large_rows::LARGE_ROW, testing},
    postgres::{
        Session, Side, SqlContext,
        binary::{COPY_HEADER, COPY_TRAILER},
        ident, literal,
    },
    source::postgres::{parse_lsn, protocol_error, slot},
};

/// No round reads more WAL than this, counted from where its oldest transaction may have begun.
const LONGEST_ROUND: u64 = 1 << 30;

const TEMPORARY_BYTES_A_WAL_BYTE: u64 = 3;

pub struct Backlog {
    session: Session,
    slot: String,
    publication: String,
    /// A round this short is not worth it.
    shortest: u64,
    /// So that the target has work at once.
    starts_short: bool,
    rounds: u32,
}

impl Backlog {
    pub fn new(session: Session, slot: &str, publication: &str) -> Self {
        let shortest = testing::setting("BATCH_BYTES").unwrap_or(32 << 20);
        Self { session, slot: slot.into(), publication: publication.into(), shortest, starts_short: true, rounds: 0 }
    }

    /// With no target waiting, short rounds only repeat work: each reads the WAL from the slot's restart position.
    pub fn without_short_rounds(self) -> Self {
        Self { starts_short: false, ..self }
    }

    /// Where the next round ends, if enough is left for one.
    pub async fn next_end(&mut self, durable: Position) -> Result<Option<Position>> {
        let [present, ..] = self.positions(durable).await?;
        if present.bytes_since(durable) < self.shortest && self.rounds == 0 {
            return Ok(None);
        }
        slot::advance(&self.session, &self.slot, &self.publication, durable).await?;
        let [present, restart, _] = self.positions(durable).await?;
        let length = if self.starts_short { self.shortest << (1 + 2 * self.rounds.min(12)) } else { LONGEST_ROUND };
        let end = present.min(Position(durable.0 + length)).min(Position(restart.0 + LONGEST_ROUND));
        self.rounds += 1;
        let wal = end.bytes_since(durable);
        Ok((wal >= self.shortest && self.limit_temporary_files(wal * TEMPORARY_BYTES_A_WAL_BYTE).await?).then_some(end))
    }

    /// Whether the source will stop a round that outgrows its limit. WAL is compressed and the result is not, so nothing
    /// else bounds that. A limit of the role's own is never raised.
    async fn limit_temporary_files(&self, bytes: u64) -> Result<bool> {
        const WHAT: &str = "limit the temporary files";
        let own = "SELECT nullif(reset_val::int8, -1) FROM pg_settings WHERE name = 'temp_file_limit'";
        let own: Option<i64> = self.session.query_one_scalar(own, &[]).await.context(Side::Source, WHAT)?;
        let kibibytes = own.unwrap_or(i64::MAX).min((bytes >> 10) as i64);
        match self
            .session
            .batch_execute(&format!("SET temp_file_limit = {kibibytes}"))
            .await
            .context(Side::Source, WHAT)
        {
            Err(error) if error.reason == Reason::PermissionDenied => Ok(own.is_some()),
            limited => limited.map(|()| true),
        }
    }

    /// The messages of every commit before `end`. A large one comes empty, since only the stream can pass over it.
    pub async fn read(&self, end: Position, binary: bool) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let copy = format!(
            "COPY (SELECT CASE WHEN length(data) <= {LARGE_ROW} THEN data ELSE '' END
                   FROM pg_logical_slot_peek_binary_changes({}, '{end}', NULL,
                   'proto_version', '1', 'publication_names', {}, 'binary', '{binary}')) TO STDOUT (FORMAT binary)",
            literal(&self.slot),
            literal(&ident(&self.publication)),
        );
        let rows = self.session.copy_out(&copy).await.context(Side::Source, "read a backlog")?;
        Ok(rows.filter_map(|row| {
            std::future::ready(row.context(Side::Source, "read a backlog").and_then(only_field).transpose())
        }))
    }

    /// Waits until the server has released the slot after it refused a round. It sends the error first, and only then
    /// deletes the temporary file and releases the slot. It answers the next statement when all that is done.
    pub async fn wait_until_slot_is_released(&self) -> Result<()> {
        self.session.batch_execute("SELECT 1").await.context(Side::Source, "wait for the slot to be released")
    }

    /// The end of the WAL, and the slot's restart and confirmed positions.
    async fn positions(&self, durable: Position) -> Result<[Position; 3]> {
        let select = "SELECT ARRAY[pg_current_wal_flush_lsn(), restart_lsn, confirmed_flush_lsn]::text[] FROM pg_replication_slots WHERE slot_name = $1::text";
        let texts = self
            .session
            .query_opt_scalar::<Vec<Option<String>>, _>(select, &[&self.slot])
            .await
            .context(Side::Source, "read the slot")?;
        let positions: Vec<_> =
            texts.into_iter().flatten().flatten().map(|text| parse_lsn(&text)).collect::<Result<_>>()?;
        // Between rounds the slot is free for anyone to take. The next start looks into it.
        let moved = || {
            Error::new(
                Reason::SlotActive,
                format!("The slot {} was changed by someone else", self.slot),
                "Tailrace checks it again.",
            )
        };
        <[Position; 3]>::try_from(positions).ok().filter(|[.., confirmed]| *confirmed <= durable).ok_or_else(moved)
    }
}

fn only_field(mut row: Bytes) -> Result<Option<Bytes>> {
    if row.starts_with(COPY_HEADER) {
        row.advance(COPY_HEADER.len());
    }
    if row == COPY_TRAILER[..] {
        return Ok(None);
    }
    match (row.try_get_i16(), row.try_get_u32()) {
        (Ok(1), Ok(length)) if length as usize == row.len() => Ok(Some(row)),
        _ => Err(protocol_error("a row of changes is malformed")),
    }
}
