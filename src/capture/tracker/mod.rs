//! The tables that capture tracks, and how each discovery changes them. No I/O.
//!
//! A generation continues only while every one of its changes is captured. When that is in doubt, the table gets a new
//! generation, and with it a new snapshot. The entry that says so is in the same batch as the position that moves past
//! the doubtful changes, so no crash can leave one without the other.

mod backfill;
mod generations;
mod partitions;
mod resync;
mod safeguards;
mod target_names;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

pub use backfill::DiscoveryContext;

use self::{partitions::RequestedReload, target_names::TargetName};
use super::naming;
use crate::{
    model::{
        BackfillMode, CaptureEnd, Error, ErrorClass, Generation, JsonMapping, NewTables, Plan, Position, Result, Table,
        TableId, TableName, TrackedTable,
    },
    source::{
        SelectionHistory, TableSettings,
        discovery::{DiscoveredTable, Discovery, DiscoveryRequest, SchemaRules},
    },
    zone::{Entry, ZoneState},
};

#[derive(Default)]
pub struct Tracker {
    tables: BTreeMap<TableName, Arc<TrackedTable>>,
    /// The streamed tables, by their own id and by those of their partitions.
    by_id: HashMap<TableId, Arc<TrackedTable>>,
    /// The tables that still want the last changes of a partition that has left them, by that partition's id.
    by_former_partition: HashMap<TableId, Arc<TrackedTable>>,
    /// The tables that the next discovery must resync, each with the reason. No batch commits until it has.
    pending_resyncs: BTreeMap<TableName, String>,
    /// The tables of which the next discovery must reload a part. No batch commits until it has.
    pending_reloads: BTreeMap<TableName, RequestedReload>,
    /// The tables that the stream has truncated since the last discovery.
    truncated: HashSet<TableName>,
    /// The earliest [`TrackedTable::rewritten_before`].
    next_rewrite: Option<Position>,
    pub history: SelectionHistory,
    /// The next `__transaction_order`.
    pub next_order: i64,
    /// What the next batch must record.
    pub entries: Vec<Entry>,
}

/// What to report about a discovery.
#[derive(Default)]
pub struct Outcome {
    pub failed: BTreeMap<TableName, Error>,
    pub notes: HashMap<TableName, String>,
    /// Each with its reason. The routine next read of a `FullLoad` table is not among them.
    pub resynced: BTreeMap<TableName, String>,
    /// The tables of which a part is reloaded, each with the reason.
    pub partly_reloaded: BTreeMap<TableName, String>,
    pub dropped: Vec<TableName>,
    /// Each with a clause for every change of its columns.
    pub altered: Vec<(TableName, Vec<String>)>,
    pub forgotten: Vec<TableName>,
    pub skipped: Vec<TableName>,
    pub unmatched: Option<Error>,
}

/// What holds for all tables of the discovery that is being applied.
struct Round<'a> {
    plan: &'a Plan,
    rules: &'a dyn SchemaRules,
    context: &'a DiscoveryContext,
    database: Option<String>,
    /// As in [`Discovery::from`].
    seen_from: Position,
    /// As in [`Discovery::to`].
    seen_up_to: Position,
    /// How far the stream has been read.
    reached: Position,
}

/// A discovered table that can be captured.
struct Candidate {
    /// Its generation is not decided yet.
    table: Table,
    found: DiscoveredTable,
    requested_target: TableName,
}

impl Tracker {
    pub fn new(zone: &ZoneState) -> Self {
        let mut tracker = Self {
            tables: zone.tables.iter().map(|(name, generation)| (name.clone(), generation.tracked.clone())).collect(),
            history: SelectionHistory {
                patterns: zone.expanded_patterns.clone(),
                tables: zone.admitted.clone(),
                matched: zone.matched_entries.clone(),
                ..SelectionHistory::default()
            },
            next_order: zone.next_order,
            ..Self::default()
        };
        tracker.rebuild_index();
        tracker.prepare_discovery(&DiscoveryContext::default());
        tracker
    }

    pub fn get(&self, table: &TableName) -> Option<&Arc<TrackedTable>> {
        self.tables.get(table)
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<TrackedTable>> {
        self.tables.values()
    }

    pub fn streamed_by_id(&self, id: TableId) -> Option<&Arc<TrackedTable>> {
        self.by_id.get(&id)
    }

    /// A partitioned table may come several times.
    pub fn streamed(&self) -> impl Iterator<Item = &Arc<TrackedTable>> {
        self.by_id.values()
    }

    pub fn former_table_of(&self, partition: TableId) -> Option<&Arc<TrackedTable>> {
        self.by_former_partition.get(&partition)
    }

    /// Does nothing if the table already has another generation. Given the id of the table's partial reload, it only
    /// begins that again.
    pub fn mark_for_resync(&mut self, table: &TableName, generation: Generation, reason: String) {
        let Some(tracked) = self.get(table) else { return };
        if tracked.table.generation == generation {
            self.pending_resyncs.entry(table.clone()).or_insert(reason);
        } else if tracked.latest_snapshot_id() == generation {
            self.mark_for_reload(table, Vec::new(), Position::MAX);
        }
    }

    /// Has the next discovery reload the rows of these partitions, which were truncated at `position`.
    pub fn mark_for_reload(&mut self, table: &TableName, truncated: Vec<TableId>, position: Position) {
        let requested = RequestedReload { truncated: BTreeSet::new(), position };
        let requested = self.pending_reloads.entry(table.clone()).or_insert(requested);
        requested.truncated.extend(truncated);
        requested.position = requested.position.min(position);
    }

    pub fn is_marked_for_resync(&self, table: &TableName) -> bool {
        self.pending_resyncs.contains_key(table)
    }

    pub fn has_pending_resyncs(&self) -> bool {
        !(self.pending_resyncs.is_empty() && self.pending_reloads.is_empty())
    }

    /// A TRUNCATE explains a rewrite, whether the last discovery (at `discovered`) has seen that or the next one will.
    pub fn note_truncate(&mut self, table: &TableName, commit: Position, discovered: Position) {
        if commit >= discovered {
            self.truncated.insert(table.clone());
        }
        if let Some(tracked) = self.tables.get(table).filter(|tracked| tracked.rewritten_before > Some(commit)) {
            self.record(TrackedTable { rewritten_before: None, ..(**tracked).clone() });
            self.rebuild_index();
        }
    }

    /// Whether the stream has passed a table's rewrite without showing a TRUNCATE.
    pub fn has_unexplained_rewrite(&self, reached: Position) -> bool {
        self.next_rewrite.is_some_and(|rewrite| rewrite <= reached)
    }

    pub fn prepare_discovery<'a>(&'a mut self, context: &'a DiscoveryContext) -> DiscoveryRequest<'a> {
        self.history.load_once = context.load_once.clone();
        self.history.with_history = self.tables.clone();
        self.history.with_history.retain(|name, tracked| {
            tracked.is_active()
                && tracked.table.keeps_history()
                && !context.may_discard_history(tracked)
                && !context.absent_from_target.contains(name)
        });
        DiscoveryRequest { history: &self.history, tracked: &self.tables, snapshotting: &context.snapshotting }
    }

    /// `reached` is how far the stream has been read.
    pub fn apply(
        &mut self,
        discovery: Discovery,
        plan: &Plan,
        rules: &dyn SchemaRules,
        reached: Position,
        context: &DiscoveryContext,
    ) -> Outcome {
        self.extend_history(&discovery, plan);
        let forgotten = self.forget_gone_tables(&discovery, plan, &context.expired);
        let mut names = target_names::assign(&discovery, &self.tables, plan);
        let Discovery { from, to, database, tables, skipped, existing, unmatched, .. } = discovery;
        let round = Round { plan, rules, context, database, seen_from: from, seen_up_to: to, reached };
        let mut outcome = Outcome { forgotten, skipped, unmatched, ..Outcome::default() };

        let mut continuing = HashSet::new();
        for (name, (settings, found)) in tables {
            match found.and_then(|found| self.candidate(&name, found, names.remove(&name), &settings, &round)) {
                Ok(candidate) => {
                    self.track(candidate, &settings, &round, &mut outcome);
                    continuing.insert(name);
                }
                Err(error) => {
                    // A transient error, such as a lock on a new partition, is no reason to stop capturing the table.
                    if error.class() == ErrorClass::Transient && !self.has_lost_changes(&name, reached) {
                        continuing.insert(name.clone());
                    }
                    outcome.failed.insert(name, error);
                }
            }
        }
        outcome.dropped = self.end_all_but(&continuing, &existing, to);
        self.pending_resyncs.clear();
        self.pending_reloads.clear();
        self.truncated.clear();
        self.rebuild_index();
        outcome
    }

    fn has_lost_changes(&self, table: &TableName, reached: Position) -> bool {
        let rewrite = self.get(table).and_then(|tracked| tracked.rewritten_before);
        self.is_marked_for_resync(table)
            || self.pending_reloads.contains_key(table)
            || rewrite.is_some_and(|rewrite| rewrite <= reached)
    }

    /// Fails if capturing the table would expose a hidden column, or destroy rows in the target.
    fn candidate(
        &self,
        name: &TableName,
        found: DiscoveredTable,
        target: Option<TargetName>,
        settings: &TableSettings,
        round: &Round,
    ) -> Result<Candidate> {
        let earlier = self.get(name).map(Arc::as_ref);
        if let Some(earlier) = earlier {
            safeguards::check_hidden_columns(&earlier.table, &found, &settings.shaping)?;
        }
        let TargetName { requested, given } = target.ok_or_else(|| target_names::name_is_taken(name))?;
        let mut columns = found.columns.clone();
        let earlier_columns = earlier.map_or(&[][..], |earlier| &earlier.table.columns);
        naming::name_columns(&mut columns, earlier_columns, &found.shaping.calculated, round.plan.target.naming);
        let mut table = Table {
            name: name.clone(),
            target: given,
            generation: Generation(self.next_order),
            source_id: found.source_id,
            extract: found.extract.clone(),
            backfill_mode: BackfillMode::Snapshot,
            columns,
            key: found.key.clone(),
            loading: settings.loading,
            type_mapping: round.plan.target.type_mapping,
            shaping: found.shaping.clone(),
            layout: settings.layout.clone(),
            source_database: round.database.clone(),
            partial_reload: None,
            kept_partitions: Vec::new(),
        };
        if round.plan.target.json == JsonMapping::Native && round.plan.target.connector.type_support().native_json {
            table.use_native_json();
        }
        if let Some(earlier) = earlier.filter(|_| !round.context.absent_from_target.contains(name)) {
            safeguards::check_target_rows(earlier, &table, round)?;
        }
        Ok(Candidate { table, found, requested_target: requested })
    }

    /// Stops capturing the tables that were dropped, were skipped or have failed. Returns the dropped ones.
    fn end_all_but(
        &mut self,
        continuing: &HashSet<TableName>,
        existing: &HashSet<TableName>,
        seen_up_to: Position,
    ) -> Vec<TableName> {
        let ending = self.tables().filter(|old| old.is_active() && !continuing.contains(&old.table.name));
        let mut dropped_tables = Vec::new();
        for old in ending.cloned().collect::<Vec<_>>() {
            let name = &old.table.name;
            let dropped = !existing.contains(name) && old.table.extract.query.is_none();
            if dropped {
                dropped_tables.push(name.clone());
            }
            // The changes that a dropped table received before the drop are still in the log.
            let is_draining = dropped && !self.is_marked_for_resync(name);
            let ends = if is_draining { CaptureEnd::At(seen_up_to) } else { CaptureEnd::Immediately };
            self.record(TrackedTable { capture_end: Some(ends), dropped, loading_stopped: false, ..(*old).clone() });
        }
        dropped_tables
    }

    fn extend_history(&mut self, discovery: &Discovery, plan: &Plan) {
        let history = &mut self.history;
        let patterns = insert_new(&mut history.patterns, plan.tables.iter().map(|rule| rule.pattern.to_string()));
        let tables = insert_new(&mut history.tables, discovery.tables.keys().chain(&discovery.skipped).cloned());
        let matched = insert_new(&mut history.matched, discovery.matched.iter().cloned());
        if !(patterns.is_empty() && tables.is_empty() && matched.is_empty()) {
            self.entries.push(Entry::PatternsExpanded { patterns, tables, matched });
        }
    }

    /// Keeps the zone's state small when a source creates and drops many tables. Returns those no longer tracked.
    fn forget_gone_tables(&mut self, discovery: &Discovery, plan: &Plan, expired: &[TableName]) -> Vec<TableName> {
        let is_gone = |name: &TableName| !discovery.existing.contains(name) && !discovery.tables.contains_key(name);
        let has_ended = |name: &TableName| self.get(name).is_some_and(|tracked| !tracked.is_active());
        let tracked: Vec<_> = expired.iter().filter(|name| is_gone(name) && has_ended(name)).cloned().collect();
        for name in &tracked {
            self.tables.remove(name);
        }
        // Under `newTables: Ignore` the history must keep the names, since only those tables may come back.
        let is_unneeded = |name: &TableName| {
            plan.new_tables == NewTables::Include && is_gone(name) && !self.tables.contains_key(name)
        };
        let admitted: Vec<_> = self.history.tables.extract_if(.., is_unneeded).collect();
        if !(tracked.is_empty() && admitted.is_empty()) {
            self.entries.push(Entry::TablesRemoved { tracked: tracked.clone(), admitted });
        }
        tracked
    }

    /// Keeps the table, and has the next batch record it if anything about it has changed.
    fn record(&mut self, tracked: TrackedTable) {
        if self.get(&tracked.table.name).is_none_or(|old| **old != tracked) {
            let tracked = Arc::new(tracked);
            self.entries.push(Entry::Table(tracked.clone()));
            self.tables.insert(tracked.table.name.clone(), tracked);
        }
    }

    fn rebuild_index(&mut self) {
        let active = self.tables().filter(|tracked| tracked.is_active());
        self.next_rewrite = active.filter_map(|tracked| tracked.rewritten_before).min();
        self.by_id.clear();
        self.by_former_partition.clear();
        // A renamed table is tracked under both names with one id. The active one comes last, and so wins.
        let streamed = self.tables.values().filter(|tracked| tracked.table.is_streamed());
        let (active, ended): (Vec<_>, Vec<_>) = streamed.partition(|tracked| tracked.is_active());
        for tracked in ended.into_iter().chain(active) {
            let ids = tracked.fingerprint.leaf_ids().chain([tracked.table.source_id]);
            self.by_id.extend(ids.map(|id| (id, tracked.clone())));
            let ending = tracked.partition_windows.iter().filter(|window| window.commits.end < Position::MAX);
            self.by_former_partition.extend(ending.map(|window| (window.leaf.id, tracked.clone())));
        }
    }
}

/// Adds the items to the set, and returns those that were not in it.
fn insert_new<T: Ord + Clone>(set: &mut BTreeSet<T>, items: impl Iterator<Item = T>) -> Vec<T> {
    let mut new = Vec::new();
    for item in items {
        if !set.contains(&item) {
            set.insert(item.clone());
            new.push(item);
        }
    }
    new
}
