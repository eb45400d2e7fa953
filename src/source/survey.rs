//! One look at the catalog: which tables the spec takes, what they are like, and that they are published.

use std::collections::{BTreeMap, HashSet};

use tokio_postgres::Error as SqlError;

use super::{
    catalog::{Catalog, Described},
    choice::{Admissions, Choice, Settings, choose},
    parse_lsn,
    publication::Publication,
    publishing::{self, Leaf, Wait},
};
use crate::{
    model::{Error, Plan, Position, Reason, Result, TableName},
    postgres::{Session, Side, SqlContext},
};

const TABLE_LIMIT: usize = 10_000;

pub struct Survey {
    /// It shows what was committed before this position.
    pub from: Position,
    /// It shows nothing that was committed after this one.
    pub to: Position,
    /// A recent transaction id with its epoch.
    pub transaction: i64,
    pub tables: BTreeMap<TableName, (Settings, Result<Described>)>,
    pub skipped: Vec<TableName>,
    /// Every table of the source, chosen or not.
    pub existing: HashSet<TableName>,
    pub publication: Publication,
    /// Whether the River needs a slot.
    pub streams: bool,
    /// In our publication, though they are no longer chosen or no longer fit.
    surplus: Vec<Leaf>,
    /// Entries of `tables` that have matched a table.
    pub matched: Vec<String>,
    /// Names those that have not.
    pub unmatched: Option<Error>,
    /// Tables that can join the publication once an autovacuum has stepped aside.
    pub behind_autovacuum: Vec<Leaf>,
}

impl Survey {
    /// Changes nothing. A publication that does not exist is taken as we would make it.
    pub async fn read(session: &Session, plan: &Plan, admissions: &Admissions) -> Result<Self> {
        let position = async |function: &str| {
            let position = session.query_one_scalar::<String, _>(&format!("SELECT {function}()::text"), &[]).await;
            parse_lsn(&position.context(Side::Source, "read the WAL position")?)
        };
        let from = position("pg_current_wal_lsn").await?;
        let read = read_catalog(session, plan, admissions).await;
        let (catalog, choice, publication, (transaction, role)) = read.context(Side::Source, "read the catalog")?;
        let to = position("pg_current_wal_insert_lsn").await?;
        let streams = !plan.may_poll() || choice.chosen.values().any(|(_, settings)| settings.is_streamed());
        if streams {
            publication.check_complete()?;
        }
        if choice.chosen.len() > TABLE_LIMIT {
            let cause =
                format!("The River takes {} tables, and one River carries at most {TABLE_LIMIT}", choice.chosen.len());
            return Err(Error::new(Reason::LimitExceeded, cause, "Spread the tables over several Rivers."));
        }

        let describe = |(name, (oid, settings))| {
            let described = catalog.describe(&catalog.classes[&oid], &settings, &publication, &role);
            (name, (settings, described))
        };
        let refused = choice.refused.into_iter().map(|(name, error)| (name, (Settings::default(), Err(error))));
        let mut tables: BTreeMap<_, _> = choice.chosen.into_iter().map(describe).chain(refused).collect();
        let matched_rules = super::shape::apply(session, plan, &mut tables, &admissions.matched).await?;
        let members = tables
            .values()
            .filter_map(|(_, described)| described.as_ref().ok())
            .flat_map(|described| &described.fingerprint.leaves);
        let wanted: HashSet<u32> =
            members.filter(|member| member.publication.is_some()).map(|member| member.oid).collect();
        let surplus = publication.tables().filter(|oid| publication.ours && !wanted.contains(oid));
        Ok(Self {
            from,
            to,
            transaction,
            surplus: surplus
                .filter_map(|oid| Some(Leaf { oid, name: catalog.classes.get(&oid)?.name.clone() }))
                .collect(),
            matched: choice.matched.into_iter().chain(matched_rules).collect(),
            unmatched: choice.unmatched,
            behind_autovacuum: Vec::new(),
            streams,
            existing: catalog
                .classes
                .values()
                .map(|class| class.name.clone())
                .chain(choice.queries.into_keys())
                .collect(),
            skipped: choice.skipped,
            tables,
            publication,
        })
    }

    /// Brings our publication in line. Afterwards every table that is described is also published.
    pub async fn publish(self, session: &Session, plan: &Plan, admissions: &Admissions) -> Result<Self> {
        let (mut survey, mut failures, mut behind_autovacuum) = (self, BTreeMap::new(), Vec::new());
        let (name, additions) = (&survey.publication.name, survey.unpublished());
        // The stream waits meanwhile, so a table that is locked is left for a later survey.
        let blockers =
            publishing::blockers(session, additions.iter().map(|(_, leaf)| leaf).chain(&survey.surplus)).await?;
        for leaf in survey.surplus.iter().filter(|leaf| !blockers.contains_key(&leaf.oid)) {
            if let Err(error) = publishing::remove(session, name, leaf).await {
                tracing::debug!("{error}");
            }
        }
        let mut has_added = false;
        for (table, leaf) in &additions {
            let added = match blockers.get(&leaf.oid) {
                _ if failures.contains_key(table) => continue,
                Some(blockers) => {
                    behind_autovacuum.extend(blockers.only_autovacuum.then(|| leaf.clone()));
                    Err(blockers.keep_out(leaf))
                }
                None => publishing::add(session, name, leaf, Wait::Briefly).await,
            };
            has_added |= added.is_ok();
            failures.extend(added.err().map(|error| (table, error)));
        }
        if has_added {
            survey = Self::read(session, plan, admissions).await?;
        }
        survey.behind_autovacuum = behind_autovacuum;
        for (table, Leaf { name: member, .. }) in survey.unpublished() {
            let meanwhile =
                || Error::new(Reason::TableChanged, format!("{member} is not published yet"), "Tailrace tries again.");
            let error = failures.get(&table).cloned().unwrap_or_else(meanwhile);
            survey.tables.entry(table).and_modify(|(_, described)| *described = Err(error));
        }
        Ok(survey)
    }

    /// Each streamed table with each of its members that is yet to be added.
    fn unpublished(&self) -> Vec<(TableName, Leaf)> {
        let streamed = self.tables.iter().filter(|(_, (settings, _))| settings.is_streamed());
        let described = streamed.filter_map(|(table, (_, described))| Some((table, described.as_ref().ok()?)));
        let members = described
            .flat_map(|(table, described)| described.fingerprint.leaves.iter().map(move |member| (table, member)));
        members
            .filter(|(_, member)| member.publication.is_none())
            .map(|(table, member)| (table.clone(), Leaf { oid: member.oid, name: member.name.clone() }))
            .collect()
    }
}

async fn read_catalog(
    session: &Session,
    plan: &Plan,
    admissions: &Admissions,
) -> Result<(Catalog, Choice, Publication, (i64, String)), SqlError> {
    session.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
    let row =
        session.query_typed_one("SELECT txid_snapshot_xmax(txid_current_snapshot()), current_user::text", &[]).await?;
    let mut catalog = Catalog::list(session).await?;
    let mut choice = choose(plan, &catalog, admissions);
    for (name, settings) in &choice.queries {
        match catalog.add_query(session, name, settings.extract.query.as_deref().unwrap_or_default()).await? {
            Ok(oid) => drop(choice.chosen.insert(name.clone(), (oid, settings.clone()))),
            Err(error) => drop(choice.refused.insert(name.clone(), error)),
        }
    }
    catalog.detail(session, choice.chosen.values().map(|(oid, _)| *oid)).await?;
    let publication =
        Publication::read(session, plan).await?.unwrap_or_else(|| Publication::planned(plan, session.version()));
    session.batch_execute("COMMIT").await?;
    Ok((catalog, choice, publication, (row.try_get(0)?, row.try_get(1)?)))
}
