//! One transaction that reads a polled table.
//!
//! It reads committed rows, so each statement takes its view after its locks and cannot find a rewritten table empty.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use ring::digest;
use tokio_postgres::Row;

use super::{
    cursor::{self, Mark, Sieve},
    sql,
};
use crate::{
    model::{Column, Cursor, CursorBound, Error, ExtractMode, Reason, Result, SOURCE_COLUMN, Table, TrackedTable},
    postgres::{Session, Side, SqlContext, ident},
    source::{
        Reader, Shaper, Source, catalog, garbled,
        snapshot::{changed, has_columns},
    },
};

/// Transactions that have no id yet count too, since `now()` is fixed when they begin.
const OPEN_TRANSACTIONS: &str = "
    SELECT ARRAY(SELECT DISTINCT virtualtransaction FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
                 WHERE locktype = 'virtualxid' AND granted AND datname = current_database() AND usesysid IS NOT NULL
                       AND application_name IS DISTINCT FROM current_setting('application_name')
                    OR locktype = 'transactionid' AND pid IS NULL
                       AND transactionid IN (SELECT transaction FROM pg_prepared_xacts WHERE database = current_database())
                 ORDER BY 1)";

pub struct Reading<'a> {
    session: &'a Session,
    pub followed: Arc<TrackedTable>,
    pub shaper: Shaper,
    what: String,
}

impl<'a> Reading<'a> {
    /// Fails with `TableChanged` unless the table has the columns of `followed`. It then keeps them.
    pub async fn begin(source: &Source, session: &'a Session, followed: Arc<TrackedTable>) -> Result<Self> {
        let (table, from) = (&followed.table, sql::relation(&followed));
        let what = format!("read {}", table.name);
        let path = if table.extract.definition_digest.is_some() || table.shaping.has_formulas() {
            sql::USUAL_PATH
        } else {
            ""
        };
        source.reads.register(session, &table.name);
        session.batch_execute(&format!("BEGIN READ ONLY; {path}")).await.context(Side::Source, &what)?;
        let locked = session.prepare(&format!("SELECT * FROM {from}")).await;
        let is_same = match (locked, &table.extract.query) {
            (Err(error), _) if error.code().is_some_and(|code| code.code() == "42P01") => false,
            (locked, Some(query)) => {
                let statement = locked.context(Side::Source, &what)?;
                Some(catalog::query_digest(query, statement.columns())) == table.extract.definition_digest
            }
            (locked, None) => {
                locked.context(Side::Source, &what)?;
                has_columns(session, &followed).await?
            }
        };
        if !is_same {
            source.board.requests().send_modify(|requests| requests.survey = true);
            return Err(changed(&table.name));
        }
        Ok(Self { session, shaper: Shaper::new(table.clone(), &source.plan())?, followed, what })
    }

    /// The cursor that holds once the rows are read, which must be after this.
    pub async fn advance(&self, cursor: &Cursor) -> Result<Cursor> {
        self.check_no_nulls().await?;
        let (extract, settled) = (&self.followed.table.extract, &cursor.settled);
        let mark = async {
            let row = self.session.query_typed_one(&sql::highest(&self.followed, settled), &[]).await?;
            let highest = CursorBound {
                timestamp: row.try_get::<_, Option<_>>(0)?.or_else(|| settled.timestamp.clone()),
                incrementing: row.try_get::<_, Option<_>>(1)?.or_else(|| settled.incrementing.clone()),
            };
            let open = match extract.mode {
                ExtractMode::Xmin => Vec::new(),
                _ => self.session.query_one_scalar(OPEN_TRANSACTIONS, &[]).await?,
            };
            let horizon = self.session.query_one_scalar("SELECT txid_snapshot_xmin(txid_current_snapshot())", &[]);
            let horizon = Some(horizon.await?).filter(|_| extract.definition_digest.is_none());
            Ok::<_, tokio_postgres::Error>(Mark { highest, open, horizon })
        };
        Ok(cursor::advance(cursor, mark.await.context(Side::Source, &self.what)?))
    }

    /// Each row has the table's fields, and then those that [`Reading::sift`] reads.
    ///
    /// Rows outside `where` have only their key, and come with `leavers` or if a poll from `after` will meet them.
    pub async fn rows(
        &self,
        (before, after): (&Cursor, Option<&Cursor>),
        leavers: bool,
    ) -> Result<impl Stream<Item = Result<Row>> + use<>> {
        let (table, filter) = (&self.followed.table, self.shaper.filter());
        // A row leaves a filter on its key only by becoming another row.
        let leavers =
            leavers && table.shaping.filter.iter().flat_map(|filter| &filter.reads).any(|id| !table.key.contains(id));
        let field = |column: &Column| match self.shaper.field(column) {
            field if table.shaping.filter.is_none() || table.key.contains(&column.id) => field,
            field => format!("CASE WHEN {filter} THEN {field} END"),
        };
        let again = after.map_or("false".into(), |after| format!("({}) IS TRUE", sql::unread(table, after)));
        let select = format!(
            "SELECT {}, {filter}, {again}, {} FROM {} WHERE {} AND ({leavers} OR {filter} OR {again})",
            table.columns.iter().map(field).collect::<Vec<_>>().join(", "),
            if table.extract.definition_digest.is_some() { "NULL::int8" } else { "xmin::text::int8" },
            sql::relation(&self.followed),
            sql::unread(table, before),
        );
        let (shaper, what) = (self.shaper.clone(), self.what.clone());
        let rows = shaper.explain(self.session.query_raw(&select, [0_i32; 0]).await, &what)?;
        Ok(futures::StreamExt::map(rows, move |row| shaper.explain(row, &what)))
    }

    /// None for a row that was read before. Otherwise, whether it is within `where`.
    pub fn sift(&self, sieve: &mut Sieve, row: &Row) -> Result<Option<bool>> {
        let width = self.followed.table.columns.len();
        let extras = || Ok((row.try_get(width)?, row.try_get(width + 1)?, row.try_get(width + 2)?));
        let (within, again, xmin): (bool, bool, Option<i64>) =
            extras().map_err(|error: tokio_postgres::Error| garbled(error))?;
        if !self.followed.table.extract.is_incremental() {
            return Ok(Some(within));
        }
        let token = xmin.map_or_else(|| self.digest(row), |xmin| xmin as u64);
        Ok(sieve.is_new(token, again).then_some(within))
    }

    /// Completes a cursor as if the rows up to it had been read.
    pub async fn pass_over(&self, cursor: Cursor) -> Result<Cursor> {
        let nothing = Cursor::default();
        let (mut sieve, mut rows) = (Sieve::new(&nothing), pin!(self.rows((&cursor, Some(&cursor)), true).await?));
        while let Some(row) = rows.try_next().await? {
            self.sift(&mut sieve, &row)?;
        }
        Ok(sieve.finish(cursor.clone()))
    }

    /// The same table in a transaction that is open, and has it locked.
    pub fn within<'b>(&self, session: &'b Session) -> Reading<'b> {
        Reading { session, followed: self.followed.clone(), shaper: self.shaper.clone(), what: self.what.clone() }
    }

    pub async fn end(&self) -> Result<()> {
        self.session.batch_execute("COMMIT").await.context(Side::Source, &self.what)
    }

    /// It is stored, so it is made of no value that is to be hashed.
    fn digest(&self, row: &Row) -> u64 {
        let mut context = digest::Context::new(&digest::SHA256);
        for (position, field) in Reader::fields(row).take(self.followed.table.columns.len()).enumerate() {
            let hash = field.and_then(|text| self.shaper.hash(position, text));
            let field = hash.as_ref().map(String::as_bytes).or(field);
            context.update(&field.map_or(u64::MAX, |bytes| bytes.len() as u64).to_be_bytes());
            context.update(field.unwrap_or_default());
        }
        context.finish().as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    /// Fails if two rows share a key, one of which a poll from the cursor meets. The target would keep only one.
    pub async fn check_key_is_unique(&self, since: Option<&Cursor>) -> Result<()> {
        let table = &self.followed.table;
        if !self.followed.fingerprint.key_is_unproven || table.is_append_only() {
            return Ok(());
        }
        let columns: Vec<_> = table.key_columns().into_iter().filter(|column| column.id != SOURCE_COLUMN).collect();
        let key = columns.iter().map(|column| self.shaper.expression(column)).collect::<Vec<_>>().join(", ");
        let rows = format!("{} WHERE {}", sql::relation(&self.followed), self.shaper.filter());
        let met =
            since.map(|cursor| format!("AND ({key}) IN (SELECT {key} FROM {rows} AND {})", sql::unread(table, cursor)));
        let twice =
            format!("SELECT FROM {rows} {} GROUP BY {key} HAVING count(*) > 1 LIMIT 1", met.unwrap_or_default());
        if self.shaper.explain(self.session.execute(&twice, &[]).await, &self.what)? == 0 {
            return Ok(());
        }
        let names: Vec<_> = columns.into_iter().map(|column| column.name).collect();
        Err(Error::new(
            Reason::KeyNotCovered,
            format!("The key ({}) of {} is not unique, so rows would be lost", names.join(", "), table.name),
            "Set key to columns that are unique, or remove the duplicates.",
        ))
    }

    /// A row with a NULL there would never be beyond the cursor.
    async fn check_no_nulls(&self) -> Result<()> {
        let table = &self.followed.table;
        if table.extract.incrementing_columns.is_empty() {
            return Ok(());
        }
        let nullable = "SELECT unnest($2::text[]) EXCEPT SELECT attname::text FROM pg_attribute WHERE attrelid = $1 AND attnotnull";
        let nullable = self
            .session
            .query_scalar::<String, _>(nullable, &[&table.source_id, &table.extract.incrementing_columns])
            .await;
        for column in nullable.context(Side::Source, &self.what)? {
            let nulls =
                format!("SELECT FROM {} WHERE {} IS NULL LIMIT 1", sql::relation(&self.followed), ident(&column));
            if self.session.execute(&nulls, &[]).await.context(Side::Source, &self.what)? > 0 {
                return Err(Error::new(
                    Reason::InvalidValue,
                    format!("The incrementing column {column} of {} is NULL in some row", table.name),
                    "Give every row a value there, or choose other incrementingColumns.",
                ));
            }
        }
        Ok(())
    }
}

/// A foreign table whose server is away fails as a lost connection does, but must stop only itself.
pub async fn own_fault(source: &Source, session: &Session, table: &Table, error: Error) -> Error {
    let error = source.reads.explain(&table.name, error);
    let is_foreign = error.reason == Reason::Unreachable && table.extract.definition_digest.is_some();
    if is_foreign && answers(session).await {
        return Error { reason: Reason::StatementFailed, ..error };
    }
    error
}

/// Whether the session is alive. It ends any transaction.
pub async fn answers(session: &Session) -> bool {
    let answer = tokio::time::timeout(Duration::from_secs(5), session.batch_execute("ROLLBACK"));
    answer.await.is_ok_and(|answer| answer.is_ok())
}
