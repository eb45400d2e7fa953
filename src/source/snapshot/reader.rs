//! Reading tables at a point.
//!
//! A transaction sees the rows of its snapshot, but the columns and the files of the present. So each read first locks
//! its table, and then makes sure that neither has changed unnoticed.

use std::{
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::TryStreamExt;
use tokio_postgres::{
    error::SqlState,
    types::{FromSql, Type},
};

use super::{extents::Chunk, sink::Sink};
use crate::{
    model::{
        Column, ColumnKind, Error, Reason, Result, Rows, Stage, Table, TableName, TrackedTable,
        large_rows::row_too_large, testing::crash_point,
    },
    postgres::{
        Session, Side, SqlContext,
        binary::{Array, COPY_HEADER, COPY_TRAILER},
        literal, qualified,
    },
    source::{Point, Shaper, Source, poll::sql},
    zone::{GenerationState, PartContent, SnapshotStep},
};

/// All parallel chunks together hold about this much as Arrow.
const MEMORY: usize = 16 << 20;

pub struct Reader {
    pub(super) source: Source,
    pub point: Point,
    /// Outside the point, to see the catalog as it is now.
    present: Session,
    idle: Mutex<Vec<Session>>,
    pub(super) part_bytes: usize,
}

/// A transaction at the point, in which the table is locked and has the columns of `followed`.
pub struct Locked {
    pub session: Session,
    pub followed: Arc<TrackedTable>,
    /// What was locked, for a FROM clause.
    pub from: String,
}

impl Reader {
    pub async fn new(source: Source, point: Point, parallelism: usize) -> Result<Self> {
        let usual = (MEMORY / parallelism).clamp(1 << 20, 4 << 20);
        let part_bytes = crate::model::testing::setting("BATCH_BYTES").map_or(usual, |bytes| bytes as usize);
        Ok(Self { present: source.connect().await?, source, point, idle: Mutex::default(), part_bytes })
    }

    pub(super) fn present(&self) -> &Session {
        &self.present
    }

    /// The table's log, as long as this generation is wanted.
    pub(super) fn log(&self, table: &Table) -> Result<GenerationState> {
        self.source.wanted(table, GenerationState::clone)
    }

    pub(super) async fn copy_chunk(&self, locked: Locked, chunk: &Chunk, replaces: bool) -> Result<()> {
        let table = locked.followed.table.clone();
        self.source.board.trouble(&table.name, Stage::Snapshot, None);
        let Err(error) = self.copy_rows(locked, chunk, replaces).await else { return Ok(()) };
        match self.source.reads.explain(&table.name, error) {
            error if error == row_too_large(&table.name, None) => {
                Err(row_too_large(&table.name, self.largest_column(&table, chunk).await.ok().flatten().as_deref()))
            }
            error => Err(error),
        }
    }

    /// The column that has the chunk's largest value.
    async fn largest_column(&self, table: &Table, chunk: &Chunk) -> Result<Option<String>> {
        let locked = self.lock(table, Some(chunk.extent.oid)).await?;
        let shaper = self.shaper(&locked.followed.table)?;
        let size = |column: &Column| {
            let cast = if column.kind == ColumnKind::Bytes { "" } else { "::text" };
            format!("({}, octet_length(({}){cast}))", literal(&column.name), shaper.expression(column))
        };
        let largest = format!(
            "SELECT _tailrace_name FROM {}, LATERAL (VALUES {}) sizes (_tailrace_name, _tailrace_size)
             WHERE {} AND {} ORDER BY _tailrace_size DESC NULLS LAST LIMIT 1",
            locked.from,
            shaper.table.columns.iter().map(size).collect::<Vec<_>>().join(", "),
            chunk.condition(locked.session.version()),
            shaper.filter()
        );
        shaper.explain(locked.session.query_opt_scalar(&largest, &[]).await, "measure a row")
    }

    async fn copy_rows(&self, locked: Locked, chunk: &Chunk, replaces: bool) -> Result<()> {
        self.check_files(&locked, &[(chunk.extent.oid, chunk.extent.filenode)]).await?;
        let table = &locked.followed.table;
        let what = format!("read {}", table.name);
        let content = PartContent::Snapshot {
            position: self.point.lsn,
            taken_ms: self.point.taken_ms,
            chunk: Some(chunk.number),
            replaces,
        };
        let shaper = self.shaper(table)?;
        let mut sink = Sink::new(self, &shaper, content);
        let copy = format!(
            "COPY (SELECT {} FROM {} WHERE {} AND {}) TO STDOUT (FORMAT binary)",
            shaper.select_list(),
            locked.from,
            chunk.condition(locked.session.version()),
            shaper.filter()
        );
        // The planner may think a scan of the whole table cheaper than one of its pages.
        locked.session.batch_execute("SET LOCAL enable_seqscan = off").await.context(Side::Source, &what)?;
        // The server sends one row in each message.
        let mut messages = pin!(shaper.explain(locked.session.copy_out(&copy).await, &what)?);
        while let Some(message) = shaper.explain(messages.try_next().await, &what)? {
            let row = message.strip_prefix(COPY_HEADER).unwrap_or(&message);
            if row != COPY_TRAILER {
                sink.push(copied_fields(row))?;
                sink.store_if_full().await?;
            }
        }
        self.release(locked).await?;
        sink.finish(Some(SnapshotStep::ChunkRead(chunk.number))).await?;
        crash_point("snapshot.chunk_committed");
        Ok(())
    }

    pub fn shaper(&self, table: &Arc<Table>) -> Result<Shaper> {
        Shaper::new(table.clone(), &self.source.plan())
    }

    /// The rows that have these keys, given in the table's key columns. Each row is its fields in binary.
    pub async fn select(&self, locked: &Locked, shaper: &Shaper, keys: &Rows) -> Result<tokio_postgres::RowStream> {
        let table = &locked.followed.table;
        let key = table.key_columns();
        let array = |(position, column): (usize, &Column)| {
            Array::new(column.kind, (0..keys.len()).map(|row| keys.value(position, row)))
        };
        let arrays = key.iter().enumerate().map(array).collect::<Result<Vec<_>, _>>().map_err(Error::internal)?;
        let names: Vec<_> = key.iter().map(|column| shaper.expression(column)).collect();
        let values: Vec<_> = key
            .iter()
            .zip(1..)
            .map(|(column, number)| format!("unnest(${number})::{}", column.canonical_type))
            .collect();
        let select = format!(
            "SELECT {} FROM {} WHERE ({}) IN (SELECT {}) AND {}",
            shaper.select_list(),
            locked.from,
            names.join(", "),
            values.join(", "),
            shaper.filter()
        );
        let rows = locked.session.query_typed_raw(&select, Array::parameters(&arrays)).await;
        shaper.explain(rows, &format!("read {}", table.name))
    }

    /// Locks one member, or the whole table.
    pub async fn lock(&self, table: &Table, member: Option<u32>) -> Result<Locked> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let session = match idle {
            Some(session) => session,
            None => self.connect().await?,
        };
        self.source.reads.register(&session, &table.name);
        let what = format!("lock {}", table.name);
        for _ in 0..100 {
            let followed = self.source.wanted(table, |log| log.tracked.clone())?;
            if table.extract.definition_digest.is_some() {
                let begin = format!("{}; {}", self.point.begin(), sql::USUAL_PATH);
                session.batch_execute(&begin).await.context(Side::Source, &what)?;
                return Ok(Locked { session, from: sql::relation(&followed), followed });
            }
            let member = followed.fingerprint.leaf(member.unwrap_or(table.source_id));
            let from =
                member.map_or_else(|| qualified(&table.name), |member| format!("ONLY {}", qualified(&member.name)));
            let path = if table.shaping.has_formulas() { sql::USUAL_PATH } else { "" };
            let lock = format!("{}; LOCK {from} IN ACCESS SHARE MODE; {path}", self.point.begin());
            match session.batch_execute(&lock).await {
                Err(error)
                    if error.code().is_some_and(|code| {
                        [SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME].contains(code)
                    }) => {}
                locked => {
                    locked.context(Side::Source, &what)?;
                    if has_columns(&self.present, &followed).await? {
                        return Ok(Locked { session, followed, from });
                    }
                }
            }
            session.batch_execute("ROLLBACK").await.context(Side::Source, &what)?;
            self.source.board.requests().send_modify(|requests| requests.survey = true);
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Err(changed(&table.name))
    }

    /// The server takes a kilobyte for each value that it sends. With a wide row, glibc would give that memory back to
    /// the kernel after every row, which triples the server's work. It keeps more once it has freed one large block.
    async fn connect(&self) -> Result<Session> {
        let session = self.source.connect().await?;
        let large_block = "SELECT octet_length(repeat(repeat('x', 1024), 4096))";
        session.batch_execute(large_block).await.context(Side::Source, "set up the session")?;
        Ok(session)
    }

    pub async fn release(&self, locked: Locked) -> Result<()> {
        locked.session.batch_execute("COMMIT").await.context(Side::Source, "end a read")?;
        if !locked.session.has_read_large_row() {
            self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(locked.session);
        }
        Ok(())
    }

    /// A table that was rewritten after the point reads as empty, and its pages are not those that were planned.
    pub async fn check_files(&self, locked: &Locked, files: &[(u32, u32)]) -> Result<()> {
        if self.has_files(locked, files).await? {
            return Ok(());
        }
        let table = &locked.followed.table;
        self.source.board.reload(&table.name, table.generation, "it was rewritten or truncated during its snapshot");
        Err(changed(&table.name))
    }

    /// Whether each member had this file node at the point, and has it now.
    pub async fn has_files(&self, locked: &Locked, files: &[(u32, u32)]) -> Result<bool> {
        let (oids, filenodes): (Vec<u32>, Vec<u32>) = files.iter().copied().unzip();
        let same = "
            SELECT FROM unnest($1::oid[], $2::oid[]) u (oid, filenode) JOIN pg_class c ON c.oid = u.oid
            WHERE relfilenode = filenode AND (relkind = 'f' OR pg_relation_filenode(c.oid) = filenode)";
        Ok(locked.session.execute(same, &[&oids, &filenodes]).await.context(Side::Source, "read the catalog")?
            == files.len() as u64)
    }
}

/// `session` must see the catalog as it is now.
pub async fn has_columns(session: &Session, followed: &TrackedTable) -> Result<bool> {
    let (ids, versions): (Vec<i16>, Vec<u32>) =
        followed.fingerprint.attributes.iter().map(|attribute| (attribute.id, attribute.version)).unzip();
    let same = "
            SELECT FROM pg_class c WHERE c.oid = $1 AND c.oid = to_regclass($2) AND relnatts = $3
               AND $5::oid[] = ARRAY(SELECT a.xmin::text::oid FROM pg_attribute a WHERE attrelid = c.oid AND attnum = ANY ($4) ORDER BY attnum)";
    let table = &followed.table;
    let rows = session
        .execute(
            same,
            &[&table.source_id, &qualified(&table.name), &followed.fingerprint.last_attribute, &ids, &versions],
        )
        .await;
    Ok(rows.context(Side::Source, "read the catalog")? == 1)
}

pub fn changed(table: &TableName) -> Error {
    Error::new(Reason::TableChanged, format!("{table} changed while it was being read"), "Tailrace reads it again.")
}

/// The fields of a row of binary COPY. It ends early if the row does.
fn copied_fields(row: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = row.get(2..).unwrap_or_default();
    std::iter::from_fn(move || match usize::try_from(i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?)) {
        Ok(length) => rest.split_off(..length).map(Some),
        Err(_) => Some(None),
    })
}

impl Reader {
    /// The fields of a row of [`Reader::select`].
    pub fn fields(row: &tokio_postgres::Row) -> impl Iterator<Item = Option<&[u8]>> {
        (0..row.len())
            .map_while(|index| row.try_get::<_, Option<Raw>>(index).ok())
            .map(|field| field.map(|Raw(bytes)| bytes))
    }
}

struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
