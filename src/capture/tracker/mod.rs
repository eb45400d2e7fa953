//! The tables that capture tracks, and how each discovery changes them. No I/O.
//!
//! A generation continues only while every one of its changes is captured. When that is in doubt, the table gets a new
//! generation, and with it a new snapshot. The entry that says so is in the same batch as the position that moves past
//! the doubtful changes, so no crash can leave one without the other.

mod backfill;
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

use self::target_names::TargetName;
use super::naming;
use crate::{
    model::{
        BackfillMode, CaptureEnd, Error, ErrorClass, Generation, NewTables, Plan, Position, Result, SchemaTransition,
        Table, TableId, TableName, TrackedTable, history_at_risk,
    },
    source::{
        SelectionHistory, TableSettings,
        discovery::{DiscoveredTable, Discovery, DiscoveryRequest, SchemaChange, SchemaRules},
    },
    zone::{Entry, ZoneState},
};

/// More batches than polls can write between a discovery and the commit of what it found.
const MAX_POLLS_IN_FLIGHT: i64 = 1 << 20;

#[derive(Default)]
pub struct Tracker {
    tables: BTreeMap<TableName, Arc<TrackedTable>>,
    /// The streamed tables, by their own id and by those of their partitions.
    by_id: HashMap<TableId, Arc<TrackedTable>>,
    /// The tables that the next discovery must resync, each with the reason. No batch commits until it has.
    pending_resyncs: BTreeMap<TableName, String>,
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

    /// Does nothing if the table already has another generation.
    pub fn mark_for_resync(&mut self, table: &TableName, generation: Generation, reason: String) {
        if self.get(table).is_some_and(|tracked| tracked.table.generation == generation) {
            self.pending_resyncs.entry(table.clone()).or_insert(reason);
        }
    }

    pub fn is_marked_for_resync(&self, table: &TableName) -> bool {
        self.pending_resyncs.contains_key(table)
    }

    pub fn has_pending_resyncs(&self) -> bool {
        !self.pending_resyncs.is_empty()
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
        let Discovery { to, database, tables, skipped, existing, unmatched, .. } = discovery;
        let round = Round { plan, rules, context, database, seen_up_to: to, reached };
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
        self.truncated.clear();
        self.rebuild_index();
        outcome
    }

    fn has_lost_changes(&self, table: &TableName, reached: Position) -> bool {
        let rewrite = self.get(table).and_then(|tracked| tracked.rewritten_before);
        self.is_marked_for_resync(table) || rewrite.is_some_and(|rewrite| rewrite <= reached)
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
        let table = Table {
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
            source_database: round.database.clone(),
        };
        if let Some(earlier) = earlier.filter(|_| !round.context.absent_from_target.contains(name)) {
            safeguards::check_target_rows(earlier, &table, round)?;
        }
        Ok(Candidate { table, found, requested_target: requested })
    }

    /// Continues the table's generation, or begins a new one.
    fn track(&mut self, candidate: Candidate, settings: &TableSettings, round: &Round, outcome: &mut Outcome) {
        let name = candidate.table.name.clone();
        if !candidate.found.left_out.is_empty() {
            let columns = candidate.found.left_out.join(", ");
            let note = format!("This source does not stream generated columns, so these are left out: {columns}.");
            outcome.notes.insert(name.clone(), note);
        }
        let earlier = self.get(&name).cloned();
        let is_in_target = earlier.is_some() && !round.context.absent_from_target.contains(&name);
        let usual_backfill = round.context.backfill_mode(&name, earlier.as_deref(), settings);
        let mut tracked = match earlier.filter(|earlier| earlier.is_active()) {
            None => self.new_generation(candidate, usual_backfill, settings, round),
            Some(old) => {
                let column_changes = candidate.table.column_changes(&old.table);
                if !column_changes.is_empty() {
                    outcome.altered.push((name.clone(), column_changes));
                }
                if let Some(restart) = round.context.backfill_restart(&old, settings) {
                    outcome.resynced.insert(name.clone(), restart.reason.into());
                    self.new_generation(candidate, restart.mode.unwrap_or(usual_backfill), settings, round)
                } else {
                    match self.compare(&old, &candidate, round) {
                        SchemaChange::InPlace { needs_truncate } => {
                            let is_unexplained = needs_truncate && !self.truncated.contains(&name);
                            let rewritten_before = old.rewritten_before.or(is_unexplained.then_some(round.seen_up_to));
                            let continued = continue_generation(&old, candidate, round);
                            TrackedTable { options: settings.options, rewritten_before, ..continued }
                        }
                        SchemaChange::Resync(reason) => {
                            if !(candidate.table.is_read_in_full() && old.table.is_read_in_full()) {
                                outcome.resynced.insert(name.clone(), reason);
                            }
                            self.new_generation(candidate, usual_backfill, settings, round)
                        }
                    }
                }
            }
        };
        let rows_at_risk = settings.would_discard.filter(|_| is_in_target);
        tracked.loading_stopped = rows_at_risk.is_some();
        if let Some(rows) = rows_at_risk {
            outcome.failed.insert(name.clone(), history_at_risk(&name, rows));
        }
        self.record(tracked);
    }

    fn compare(&self, old: &TrackedTable, Candidate { table, found, .. }: &Candidate, round: &Round) -> SchemaChange {
        if let Some(reason) = resync::reason_in_definition(&old.table, table) {
            return SchemaChange::Resync(reason.into());
        }
        let change = round.rules.compare(old, table, found, round.reached);
        if matches!(change, SchemaChange::Resync(_)) {
            return change;
        }
        let reason = resync::reason_in_columns(&old.table, table).map(String::from);
        reason.or_else(|| self.pending_resyncs.get(&table.name).cloned()).map_or(change, SchemaChange::Resync)
    }

    fn new_generation(
        &mut self,
        Candidate { mut table, found, requested_target }: Candidate,
        backfill: BackfillMode,
        settings: &TableSettings,
        round: &Round,
    ) -> TrackedTable {
        let earlier = self.tables.get(&table.name);
        if earlier.is_some_and(|earlier| earlier.table.extract.is_incremental()) {
            // Polled rows take their order from their generation and the zone's head, so the counter must skip those.
            self.next_order += round.context.head as i64 + MAX_POLLS_IN_FLIGHT;
        }
        table.generation = Generation(self.next_order);
        self.next_order += Generation::WIDTH;
        table.backfill_mode = backfill;
        // A new snapshot has a value in every column.
        table.columns.iter_mut().for_each(|column| column.value_in_older_rows = None);
        let restarted = match round.context.restarts.contains_key(&table.name) {
            true => Some(table.generation),
            false => earlier.and_then(|earlier| earlier.restarted_generation),
        };
        TrackedTable {
            table: table.into(),
            requested_target,
            fingerprint: found.fingerprint,
            captured_from: round.seen_up_to,
            capture_end: None,
            dropped: false,
            schema_transition: None,
            options: settings.options,
            restarted_generation: restarted,
            loading_stopped: false,
            rewritten_before: None,
        }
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
        // A renamed table is tracked under both names with one id. The active one comes last, and so wins.
        let streamed = self.tables.values().filter(|tracked| tracked.table.is_streamed());
        let (active, ended): (Vec<_>, Vec<_>) = streamed.partition(|tracked| tracked.is_active());
        for tracked in ended.into_iter().chain(active) {
            let ids = tracked.fingerprint.leaf_ids().chain([tracked.table.source_id]);
            self.by_id.extend(ids.map(|id| (id, tracked.clone())));
        }
    }
}

fn continue_generation(
    old: &TrackedTable,
    Candidate { mut table, found, .. }: Candidate,
    round: &Round,
) -> TrackedTable {
    table.generation = old.table.generation;
    table.backfill_mode = old.table.backfill_mode;
    for column in &mut table.columns {
        // The catalog forgets this value when the table is rewritten, but older files in the zone still need it.
        if let Some(index) = old.table.column_index(column.id) {
            column.value_in_older_rows.clone_from(&old.table.columns[index].value_in_older_rows);
        }
    }
    table.keep_dropped_columns(&old.table);
    let unfinished = old.schema_transition_at(round.reached);
    let schema_transition = if old.fingerprint.columns_differ_from(&found.fingerprint) {
        let before = unfinished.map_or(&old.fingerprint, |transition| &transition.before);
        Some(SchemaTransition { before: before.clone(), until: round.seen_up_to })
    } else {
        unfinished.cloned()
    };
    TrackedTable {
        // Buffers are matched to their table by pointer, so an unchanged table keeps its own.
        table: if table == *old.table { old.table.clone() } else { table.into() },
        requested_target: old.requested_target.clone(),
        fingerprint: found.fingerprint,
        capture_end: None,
        dropped: false,
        schema_transition,
        ..*old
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
