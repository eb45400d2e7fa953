//! One reading of the catalog, and bringing Tailrace's own publication in line with it.

use std::collections::{BTreeMap, HashSet};

use tokio_postgres::Error as SqlError;

use super::{
    CAPABILITIES,
    catalog::Catalog,
    grants::MissingGrants,
    parse_lsn,
    publication::Publication,
    publication_ddl::{self, PublishedTable, Wait},
    shaping,
};
use crate::{
    model::{Error, Plan, Reason, Result, TableId, TableName},
    postgres::{Session, Side, SqlContext},
    source::{
        SelectionHistory, TableSettings,
        discovery::{DiscoveredTables, Discovery, DiscoveryRequest},
        selection::{Selection, select},
    },
};

const MAX_TABLES: usize = 10_000;

/// A discovery, with what only this source needs to know about it.
pub struct CatalogRead {
    pub discovery: Discovery,
    /// A recent transaction id with its epoch, from which the stream's 32-bit ids are completed.
    pub recent_transaction: i64,
    pub publication: Publication,
    /// Whether any table is to be read from the log.
    pub streams: bool,
    pub missing_grants: MissingGrants,
    /// Tables that are in our publication, but are no longer selected or can no longer be captured.
    surplus: Vec<PublishedTable>,
    /// Tables that can join the publication once an autovacuum has released its lock.
    pub behind_autovacuum: Vec<PublishedTable>,
}

/// What is read in one transaction.
struct RawCatalog {
    catalog: Catalog,
    selection: Selection,
    publication: Publication,
    recent_transaction: i64,
    role: String,
}

impl CatalogRead {
    /// Changes nothing. If the publication does not exist, it is taken to be as Tailrace would create it.
    pub async fn read(session: &Session, plan: &Plan, history: &SelectionHistory) -> Result<Self> {
        let position = async |function: &str| {
            let position = session.query_one_scalar::<String, _>(&format!("SELECT {function}()::text"), &[]).await;
            parse_lsn(&position.context(Side::Source, "read the WAL position")?)
        };
        let from = position("pg_current_wal_lsn").await?;
        let RawCatalog { catalog, selection, publication, recent_transaction, role } =
            RawCatalog::read(session, plan, history).await.context(Side::Source, "read the catalog")?;
        let to = position("pg_current_wal_insert_lsn").await?;
        let streams = !plan.may_poll() || selection.tables.values().any(|(_, settings)| settings.is_streamed());
        if streams {
            publication.check_complete()?;
        }
        if selection.tables.len() > MAX_TABLES {
            let cause = format!("The River selects {} tables, and the limit is {MAX_TABLES}", selection.tables.len());
            return Err(Error::new(Reason::LimitExceeded, cause, "Spread the tables over several Rivers."));
        }

        let (mut tables, mut missing_grants) = (DiscoveredTables::new(), MissingGrants::new(&role, &publication));
        for (name, (oid, settings)) in selection.tables {
            let described = catalog.describe(&catalog.classes[&oid], &settings, &publication, &role);
            if let Err(error) = &described {
                missing_grants.add(&catalog, oid, &publication, error);
            }
            tables.insert(name, (settings, described));
        }
        missing_grants.find_whole_schemas(&catalog);
        tables
            .extend(selection.refused.into_iter().map(|(name, error)| (name, (TableSettings::default(), Err(error)))));
        let matched_rules = shaping::apply_rules(session, plan, &mut tables, &history.matched).await?;

        let existing = catalog.classes.values().map(|class| class.name.clone());
        Ok(Self {
            surplus: surplus(&publication, &catalog, &tables),
            discovery: Discovery {
                from,
                to,
                database: None,
                tables,
                skipped: selection.skipped,
                existing: existing.chain(selection.queries.into_keys()).collect(),
                matched: selection.matched.into_iter().chain(matched_rules).collect(),
                unmatched: selection.unmatched,
            },
            recent_transaction,
            publication,
            streams,
            missing_grants,
            behind_autovacuum: Vec::new(),
        })
    }

    /// Adds tables to our publication and removes others. A streamed table that is still unpublished afterwards fails.
    pub async fn publish(self, session: &Session, plan: &Plan, history: &SelectionHistory) -> Result<Self> {
        let (publication, additions) = (&self.publication.name, self.unpublished());
        // The stream waits meanwhile, so a table that is locked is left for a later discovery.
        let blockers =
            publication_ddl::blockers(session, additions.iter().map(|(_, leaf)| leaf).chain(&self.surplus)).await?;
        for leaf in self.surplus.iter().filter(|leaf| !blockers.contains_key(&leaf.oid)) {
            if let Err(error) = publication_ddl::remove(session, publication, leaf).await {
                tracing::debug!("{error}");
            }
        }
        let (mut failures, mut behind_autovacuum, mut has_added) = (BTreeMap::new(), Vec::new(), false);
        for (table, leaf) in &additions {
            if failures.contains_key(table) {
                continue;
            }
            let added = match blockers.get(&leaf.oid) {
                Some(blockers) => {
                    if blockers.only_autovacuum {
                        behind_autovacuum.push(leaf.clone());
                    }
                    Err(blockers.to_error(leaf))
                }
                None => publication_ddl::add(session, publication, leaf, Wait::Briefly).await,
            };
            has_added |= added.is_ok();
            if let Err(error) = added {
                failures.insert(table, error);
            }
        }
        let mut read = if has_added { Self::read(session, plan, history).await? } else { self };
        read.behind_autovacuum = behind_autovacuum;
        for (table, leaf) in read.unpublished() {
            let error = failures.get(&table).cloned().unwrap_or_else(|| {
                let cause = format!("{} is not in the publication yet", leaf.name);
                Error::new(Reason::TableChanged, cause, "Tailrace will try again.")
            });
            read.discovery.tables.entry(table).and_modify(|(_, described)| *described = Err(error));
        }
        Ok(read)
    }

    /// The partitions that tracked tables have gained. Those of a table that is being snapshotted are left out, because
    /// its snapshot may miss them even if they are empty now.
    pub fn new_partitions(&self, request: DiscoveryRequest) -> Vec<TableId> {
        let mut new = Vec::new();
        for (name, (_, described)) in
            self.discovery.tables.iter().filter(|(name, _)| !request.snapshotting.contains(name))
        {
            if let (Some(old), Ok(described)) = (request.tracked.get(name), described) {
                new.extend(described.fingerprint.leaf_ids().filter(|&oid| old.fingerprint.leaf(oid).is_none()));
            }
        }
        new
    }

    /// Fills in each table's `empty_partitions`.
    pub fn mark_empty(&mut self, empty: &HashSet<TableId>) {
        for described in self.discovery.tables.values_mut().filter_map(|(_, described)| described.as_mut().ok()) {
            described.empty_partitions = described.fingerprint.leaf_ids().filter(|oid| empty.contains(oid)).collect();
        }
    }

    /// Each streamed table with each of its leaves that is not published yet.
    fn unpublished(&self) -> Vec<(TableName, PublishedTable)> {
        let mut unpublished = Vec::new();
        for (table, (settings, described)) in &self.discovery.tables {
            let (true, Ok(described)) = (settings.is_streamed(), described) else { continue };
            for leaf in described.fingerprint.leaves.iter().filter(|leaf| leaf.publication.is_none()) {
                unpublished.push((table.clone(), PublishedTable { oid: leaf.oid, name: leaf.name.clone() }));
            }
        }
        unpublished
    }
}

/// Of these published partitions, those that no row was ever written to, not even by an open transaction.
pub async fn never_written(session: &Session, partitions: &[TableId]) -> Result<HashSet<TableId>> {
    if partitions.is_empty() {
        return Ok(HashSet::new());
    }
    let empty = "SELECT oid FROM unnest($1::oid[]) oid WHERE pg_relation_size(oid) = 0";
    match session.query_scalar(empty, &[&partitions]).await.context(Side::Source, "measure new partitions") {
        // One of them is locked, and the other tables must not wait for it.
        Err(error) if error.reason == Reason::ServerBusy => Ok(HashSet::new()),
        empty => Ok(empty?.into_iter().collect()),
    }
}

fn surplus(publication: &Publication, catalog: &Catalog, tables: &DiscoveredTables) -> Vec<PublishedTable> {
    let described = tables.values().filter_map(|(_, described)| described.as_ref().ok());
    let leaves = described.flat_map(|described| &described.fingerprint.leaves);
    let wanted: HashSet<u32> = leaves.filter(|leaf| leaf.publication.is_some()).map(|leaf| leaf.oid).collect();
    let unwanted = publication.tables().filter(|oid| publication.ours && !wanted.contains(oid));
    unwanted.filter_map(|oid| Some(PublishedTable { oid, name: catalog.classes.get(&oid)?.name.clone() })).collect()
}

impl RawCatalog {
    async fn read(session: &Session, plan: &Plan, history: &SelectionHistory) -> Result<Self, SqlError> {
        session.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let row = session
            .query_typed_one("SELECT txid_snapshot_xmax(txid_current_snapshot()), current_user::text", &[])
            .await?;
        let mut catalog = Catalog::list(session).await?;
        let mut selection = select(plan, &catalog.listing(), history, CAPABILITIES);
        for (name, settings) in &selection.queries {
            match catalog.add_query(session, name, settings.extract.query.as_deref().unwrap_or_default()).await? {
                Ok(oid) => {
                    selection.tables.insert(name.clone(), (oid, settings.clone()));
                }
                Err(error) => {
                    selection.refused.insert(name.clone(), error);
                }
            }
        }
        catalog.read_details(session, selection.tables.values().map(|(oid, _)| *oid)).await?;
        let publication =
            Publication::read(session, plan).await?.unwrap_or_else(|| Publication::planned(plan, session.version()));
        session.batch_execute("COMMIT").await?;
        Ok(Self { catalog, selection, publication, recent_transaction: row.try_get(0)?, role: row.try_get(1)? })
    }
}
