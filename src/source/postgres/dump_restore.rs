//! Makes capture wait while the source is being restored from a dump.
//!
//! A dump includes Tailrace's publication. A restore with `--clean` drops it first and creates it last, and would fail
//! if Tailrace had recreated it in between.

use std::{collections::HashMap, time::Duration};

use super::{RunningPostgres, publication::Publication};
use crate::{
    model::{Error, Reason, Result},
    postgres::{Session, Side, SqlContext},
};

const WHAT: &str = "look for a restore";

const SESSIONS_OF: &str =
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = $1";

/// Fails while a restore may be about to create the publication or add tables to it.
pub async fn check_no_restore_is_running(source: &RunningPostgres, session: &Session) -> Result<()> {
    let plan = source.plan();
    let publication = Publication::read(session, &plan).await.context(Side::Source, WHAT)?;
    let known = source.zone.state().origin.as_ref().map(|origin| origin.publication_version);
    let is_someone_elses = |publication: &Publication| plan.source.publication.is_some() && !publication.ours;
    if publication.is_some_and(|publication| Some(publication.version) == known || is_someone_elses(&publication)) {
        return Ok(());
    }
    let restores = session.query_scalar::<i32, _>(SESSIONS_OF, &[&"pg_restore"]).await.context(Side::Source, WHAT)?;
    let restore = match restores.first() {
        Some(&pid) => Some(pid),
        None if known.is_some() && has_lost_a_table(source, session).await? => busy_psql(session).await?,
        None => None,
    };
    restore.map_or(Ok(()), |pid| {
        let cause = format!("Process {pid} is restoring the source, and may create the publication itself");
        Err(Error::new(Reason::ServerBusy, cause, "Tailrace will continue when that process has ended."))
    })
}

async fn has_lost_a_table(source: &RunningPostgres, session: &Session) -> Result<bool> {
    let oids: Vec<u32> = {
        let state = source.zone.state();
        let active = state.tables.values().filter(|generation| generation.tracked.is_active());
        let streamed = active.map(|generation| generation.table()).filter(|table| table.is_streamed());
        streamed.map(|table| table.source_id).collect()
    };
    let lost = "SELECT unnest($1::oid[]) EXCEPT SELECT oid FROM pg_class";
    // A restore drops the tables a moment after the publication.
    for _ in 0..5 {
        if session.execute(lost, &[&oids]).await.context(Side::Source, WHAT)? > 0 {
            return Ok(true);
        }
        if session.execute(SESSIONS_OF, &[&"psql"]).await.context(Side::Source, WHAT)? == 0 {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(false)
}

/// Finds a psql that is restoring a plain dump. It is nearly always in a transaction, while an interactive one is idle.
async fn busy_psql(session: &Session) -> Result<Option<i32>> {
    // Any role may see the locks of another role's session, but not its state.
    let busy = format!("{SESSIONS_OF} AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'virtualxid')");
    let mut sightings = HashMap::<i32, u32>::new();
    for _ in 0..5 {
        for pid in session.query_scalar(&busy, &[&"psql"]).await.context(Side::Source, WHAT)? {
            *sightings.entry(pid).or_default() += 1;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(sightings.into_iter().find(|(_, times)| *times >= 3).map(|(pid, _)| pid))
}
