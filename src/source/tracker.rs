//! The tables that capture follows, and how each survey changes them. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use super::{
    catalog::Described,
    choice::{Admissions, Settings},
    drift,
    history::Circumstances,
    naming,
    safeguards::{self, Reviewed},
    survey::Survey,
};
use crate::{
    model::{
        BackfillMode, ColumnKind, Error, ErrorClass, ExtractOptions, Generation, NewTables, Plan, Position, Reason,
        SchemaTransition, Table, TableName, TrackedTable,
    },
    zone::{Entry, ZoneState},
};

/// More batches than are written between a survey and the commit of what it found.
const POLLS_IN_FLIGHT: i64 = 1 << 20;

#[derive(Default)]
pub struct Tracker {
    tables: BTreeMap<TableName, Arc<TrackedTable>>,
    /// By the OID of a table or of one of its partitions.
    by_oid: HashMap<u32, Arc<TrackedTable>>,
    /// Tables whose changes could not all be captured, and why. No batch commits until a survey has dealt with them.
    stale: BTreeMap<TableName, String>,
    /// Tables that the stream has truncated since the last survey.
    truncated: HashSet<TableName>,
    /// The earliest [`Followed::rewritten_before`].
    next_rewrite_due: Option<Position>,
    pub admissions: Admissions,
    pub next_order: i64,
    /// What the next batch must record.
    pub entries: Vec<Entry>,
}

/// What a survey means for the status.
#[derive(Default)]
pub struct Outcome {
    pub failed: BTreeMap<TableName, Error>,
    pub notes: HashMap<TableName, String>,
    /// With the cause, unless it is only the next of its full reads.
    pub reloaded: Vec<(TableName, Option<String>)>,
    pub dropped: Vec<TableName>,
    /// With each change of its columns, as a clause.
    pub altered: Vec<(TableName, Vec<String>)>,
    pub forgotten: Vec<TableName>,
}

impl Tracker {
    pub fn new(state: &ZoneState) -> Self {
        let mut tracker = Self {
            tables: state.tables.iter().map(|(name, log)| (name.clone(), log.tracked.clone())).collect(),
            admissions: Admissions {
                patterns: state.patterns.clone(),
                tables: state.admitted.clone(),
                matched: state.matched.clone(),
                ..Admissions::default()
            },
            next_order: state.next_order,
            ..Self::default()
        };
        tracker.index();
        tracker.find_histories(&Circumstances::default());
        tracker
    }

    /// Tells the next survey which tables have history to protect.
    pub fn find_histories(&mut self, now: &Circumstances) {
        let is_protected = |followed: &TrackedTable| {
            followed.is_active()
                && followed.table.keeps_history()
                && !now.may_discard(followed)
                && !now.absent_from_target.contains(&followed.table.name)
        };
        self.admissions.histories = self.tables.clone();
        self.admissions.histories.retain(|_, followed| is_protected(followed));
    }

    pub fn get(&self, table: &TableName) -> Option<&Arc<TrackedTable>> {
        self.tables.get(table)
    }

    pub fn followed(&self) -> impl Iterator<Item = &Arc<TrackedTable>> {
        self.tables.values()
    }

    /// The table that wants the rows of this relation.
    pub fn following(&self, oid: u32) -> Option<&Arc<TrackedTable>> {
        self.by_oid.get(&oid).filter(|followed| !self.stale.contains_key(&followed.table.name))
    }

    pub fn spoil(&mut self, table: &TableName, why: String) {
        self.stale.entry(table.clone()).or_insert(why);
    }

    /// Whether every column has a binary form that we read. The choice is one for all tables.
    pub fn reads_binary(&self) -> bool {
        let mut tables = self.by_oid.values().map(|followed| &followed.table);
        tables.all(|table| {
            !table.shaping.changes_rows()
                && table.start != BackfillMode::Skipped
                && table.columns.iter().all(|column| column.kind != ColumnKind::Other)
        })
    }

    /// A TRUNCATE accounts for a new file, whether a survey has seen that already or is yet to.
    pub fn note_truncate(&mut self, table: &TableName, commit: Position, surveyed: Position) {
        if commit >= surveyed {
            self.truncated.insert(table.clone());
        }
        if let Some(followed) = self.tables.get(table).filter(|followed| followed.rewritten_before > Some(commit)) {
            self.define(TrackedTable { rewritten_before: None, ..(**followed).clone() });
            self.index();
        }
    }

    /// Whether the stream has passed a rewrite with no TRUNCATE.
    pub fn has_unexplained_rewrite(&self, reached: Position) -> bool {
        self.next_rewrite_due.is_some_and(|due| due <= reached)
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Partitions of followed tables that the survey sees for the first time.
    pub fn new_members(&self, survey: &Survey) -> Vec<(TableName, u32)> {
        let mut new = Vec::new();
        for (name, (_, described)) in &survey.tables {
            let (Some(old), Ok(described)) = (self.tables.get(name), described) else { continue };
            let members =
                described.fingerprint.leaves.iter().filter(|member| old.fingerprint.leaf(member.oid).is_none());
            new.extend(members.map(|member| (name.clone(), member.oid)));
        }
        new
    }

    /// `blank` holds the new partitions that have nothing to copy. `reached` is how far the stream has been read.
    pub fn absorb(
        &mut self,
        survey: Survey,
        plan: &Plan,
        blank: &HashSet<u32>,
        reached: Position,
        now: &Circumstances,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        self.admit(&survey, plan);
        outcome.forgotten = self.forget(&survey, plan, &now.finished);
        let mut targets = self.targets(&survey, plan);
        let mut fit = HashSet::new();
        for (name, (settings, described)) in survey.tables {
            let target = targets.remove(&name).ok_or_else(|| name_is_taken(&name));
            let earlier = self.tables.get(&name).map(|old| &*old.table);
            let described = described.and_then(|now| super::shape::check_renames(earlier, now, &settings.shape));
            let accepted = described.and_then(|described| {
                let (asked, target) = target?;
                let table = Table {
                    source_database: now.source.clone(),
                    ..self.table(&name, target, &described, &settings, plan)
                };
                Ok((described, asked, safeguards::review(self.get(&name), table, &settings, plan, now)?))
            });
            let (described, asked, Reviewed { table, stop }) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    // A new partition that cannot be published just now is no reason to start over.
                    let is_unexplained =
                        |old: &Arc<TrackedTable>| old.rewritten_before.is_some_and(|position| position <= reached);
                    if error.class() == ErrorClass::Transient
                        && !self.stale.contains_key(&name)
                        && !self.tables.get(&name).is_some_and(is_unexplained)
                    {
                        fit.insert(name.clone());
                    }
                    outcome.failed.insert(name, error);
                    continue;
                }
            };
            if !described.left_out.is_empty() {
                let note = format!(
                    "This source does not stream generated columns, so these are left out: {}.",
                    described.left_out.join(", ")
                );
                outcome.notes.insert(name.clone(), note);
            }
            let old = self.tables.get(&name).filter(|old| old.is_active()).cloned();
            let changes =
                old.as_ref().map(|old| table.column_changes(&old.table)).filter(|changes| !changes.is_empty());
            outcome.altered.extend(changes.map(|changes| (name.clone(), changes)));
            let drifted =
                |old: &TrackedTable| drift::reload_cause(old, reached, &table, &described, |oid| blank.contains(&oid));
            let (turn, start) = old.as_ref().and_then(|old| now.turn(old, &settings)).unzip();
            let cause = old
                .as_ref()
                .and_then(|old| turn.map(String::from).or_else(|| drifted(old)).or_else(|| self.stale.remove(&name)));
            let routine = turn.is_none()
                && table.is_read_in_full()
                && old.as_ref().is_some_and(|old| old.table.is_read_in_full());
            let followed = match old.filter(|_| cause.is_none()) {
                Some(old) => {
                    let is_rewritten = drift::has_unexplained_rewrite(&old.fingerprint, &described.fingerprint)
                        && !self.truncated.contains(&name);
                    let rewritten_before = old.rewritten_before.or(is_rewritten.then_some(survey.to));
                    TrackedTable {
                        options: settings.pace,
                        rewritten_before,
                        ..carry_on(&old, table, described, survey.to, reached)
                    }
                }
                None => {
                    let earlier = self.tables.get(&name).map(Arc::as_ref);
                    let start = start.flatten().unwrap_or_else(|| now.start(&name, earlier, &settings));
                    self.begin(Table { start, ..table }, asked, described, (survey.to, settings.pace), now)
                }
            };
            outcome.reloaded.extend(cause.map(|cause| (name.clone(), Some(cause).filter(|_| !routine))));
            self.define(TrackedTable { loading_stopped: stop.is_some(), ..followed });
            outcome.failed.extend(stop.map(|error| (name.clone(), error)));
            fit.insert(name);
        }

        let left: Vec<_> =
            self.tables.values().filter(|old| old.is_active() && !fit.contains(&old.table.name)).cloned().collect();
        for old in left {
            let name = &old.table.name;
            let dropped = !survey.existing.contains(name) && old.table.extract.query.is_none();
            // What a dropped table received before it went is still in the stream.
            let ends = if dropped && !self.stale.contains_key(name) { survey.to } else { Position(0) };
            outcome.dropped.extend(dropped.then(|| name.clone()));
            self.define(TrackedTable { ends: Some(ends), dropped, loading_stopped: false, ..(*old).clone() });
        }
        self.stale.clear();
        self.truncated.clear();
        self.index();
        outcome
    }

    fn admit(&mut self, survey: &Survey, plan: &Plan) {
        let Admissions { patterns, tables, matched, .. } = &mut self.admissions;
        let matched: Vec<_> = survey.matched.iter().filter(|&entry| matched.insert(entry.clone())).cloned().collect();
        let patterns: Vec<_> = plan
            .tables
            .iter()
            .map(|rule| rule.pattern.to_string())
            .filter(|pattern| patterns.insert(pattern.clone()))
            .collect();
        let tables: Vec<_> = survey
            .tables
            .keys()
            .chain(&survey.skipped)
            .filter(|&table| tables.insert(table.clone()))
            .cloned()
            .collect();
        if !(patterns.is_empty() && tables.is_empty() && matched.is_empty()) {
            self.entries.push(Entry::Admitted { patterns, tables, matched });
        }
    }

    /// Lets go of tables that are gone from the source, so that a source that makes and drops many does not fill the state.
    fn forget(&mut self, survey: &Survey, plan: &Plan, finished: &[TableName]) -> Vec<TableName> {
        let is_gone = |name: &&TableName| !survey.existing.contains(name) && !survey.tables.contains_key(name);
        let has_ended = |name: &&TableName| self.tables.get(name).is_some_and(|followed| !followed.is_active());
        let followed: Vec<_> = finished.iter().filter(is_gone).filter(has_ended).cloned().collect();
        followed.iter().for_each(|name| drop(self.tables.remove(name)));
        // Under `newTables: Ignore`, they say which tables may come back.
        let is_needless = |name: &&TableName| plan.new_tables == NewTables::Include && !self.tables.contains_key(name);
        let admitted: Vec<_> = self.admissions.tables.iter().filter(is_gone).filter(is_needless).cloned().collect();
        for name in &admitted {
            self.admissions.tables.remove(name);
        }
        if !(followed.is_empty() && admitted.is_empty()) {
            self.entries.push(Entry::Forgotten { tracked: followed.clone(), admitted });
        }
        followed
    }

    /// For each table, the name that the spec asks for and the one that it gets. A `targetName` in use gets none.
    fn targets(&self, survey: &Survey, plan: &Plan) -> HashMap<TableName, (TableName, TableName)> {
        let case = plan.target.naming;
        let (mut named, mut explicit, mut new) = (HashMap::new(), Vec::new(), BTreeMap::new());
        for (name, (settings, _)) in survey.tables.iter().filter(|(name, _)| survey.existing.contains(name)) {
            let asked = settings.asked_target(name, plan);
            let merges = settings.shape.merge_into.is_some();
            match self.tables.get(name).filter(|old| old.requested_target == asked && old.table.is_member() == merges) {
                Some(old)
                    if old.is_active() || settings.target_name.is_none() && !self.is_target(&old.table.target) =>
                {
                    named.insert(name.clone(), (asked, old.table.target.clone()));
                }
                _ if settings.target_name.is_some() => explicit.push((name.clone(), asked)),
                _ => drop(new.insert(name.clone(), asked)),
            }
        }
        let mut taken: HashSet<TableName> = named.values().map(|(_, target)| target.clone()).collect();
        // Members of a `mergeInto` share their name with each other alone.
        let merges = |name: &TableName| survey.tables.get(name).is_some_and(|table| table.0.shape.merge_into.is_some());
        let mut shared: HashSet<TableName> =
            named.iter().filter(|(name, _)| merges(name)).map(|(_, (_, target))| target.clone()).collect();
        explicit.retain(|(name, asked)| {
            let is_free = taken.insert(asked.clone());
            shared.extend((is_free && merges(name)).then(|| asked.clone()));
            is_free || merges(name) && shared.contains(asked)
        });
        named.extend(explicit.into_iter().map(|(name, asked)| (name, (asked.clone(), asked))));
        // A table that has left keeps its rows in the target, and so its name.
        taken.extend(
            self.tables.iter().filter(|(name, _)| !new.contains_key(name)).map(|(_, old)| old.table.target.clone()),
        );
        let given = naming::name_tables(&new, taken, case);
        named.extend(new.into_iter().zip(given.into_values()).map(|((name, asked), target)| (name, (asked, target))));
        named
    }

    fn is_target(&self, target: &TableName) -> bool {
        self.tables.values().any(|followed| followed.is_active() && followed.table.target == *target)
    }

    /// The table as it is now. Its generation is yet to be settled.
    fn table(
        &self,
        name: &TableName,
        target: TableName,
        described: &Described,
        settings: &Settings,
        plan: &Plan,
    ) -> Table {
        let mut columns = described.columns.clone();
        naming::name_columns(
            &mut columns,
            self.tables.get(name).map_or(&[], |old| &old.table.columns),
            &described.shaping.calculated,
            plan.target.naming,
        );
        Table {
            name: name.clone(),
            target,
            generation: Generation(self.next_order),
            source_id: described.oid,
            extract: described.extract.clone(),
            start: BackfillMode::Snapshot,
            columns,
            key: described.key.clone(),
            loading: settings.loading,
            type_mapping: plan.target.type_mapping,
            shaping: described.shaping.clone(),
            source_database: None,
        }
    }

    fn begin(
        &mut self,
        mut table: Table,
        asked: TableName,
        described: Described,
        (since, pace): (Position, ExtractOptions),
        now: &Circumstances,
    ) -> TrackedTable {
        let earlier = self.tables.get(&table.name);
        if earlier.is_some_and(|earlier| earlier.table.extract.is_incremental()) {
            // A poll's rows take their order from their generation and the zone's head, and not from the counter.
            self.next_order += now.head as i64 + POLLS_IN_FLIGHT;
        }
        table.generation = Generation(self.next_order);
        let restarted = now.restarts.contains_key(&table.name).then_some(table.generation);
        let restarted = restarted.or_else(|| earlier?.restarted);
        self.next_order += Generation::WIDTH;
        table.columns.iter_mut().for_each(|column| column.value_in_older_rows = None);
        TrackedTable {
            table: table.into(),
            requested_target: asked,
            fingerprint: described.fingerprint,
            since,
            ends: None,
            dropped: false,
            schema_transition: None,
            options: pace,
            restarted,
            loading_stopped: false,
            rewritten_before: None,
        }
    }

    fn define(&mut self, followed: TrackedTable) {
        if self.tables.get(&followed.table.name).is_none_or(|old| **old != followed) {
            let followed = Arc::new(followed);
            self.entries.push(Entry::Table(followed.clone()));
            self.tables.insert(followed.table.name.clone(), followed);
        }
    }

    fn index(&mut self) {
        self.by_oid.clear();
        self.next_rewrite_due = self
            .tables
            .values()
            .filter(|followed| followed.is_active())
            .filter_map(|followed| followed.rewritten_before)
            .min();
        // A renamed table is here under both names, and the new one comes last.
        let (active, ended): (Vec<_>, Vec<_>) = self
            .tables
            .values()
            .filter(|followed| followed.table.is_streamed())
            .partition(|followed| followed.is_active());
        for followed in ended.into_iter().chain(active) {
            let oids = followed.fingerprint.leaves.iter().map(|member| member.oid).chain([followed.table.source_id]);
            self.by_oid.extend(oids.map(|oid| (oid, followed.clone())));
        }
    }
}

fn carry_on(
    old: &TrackedTable,
    mut table: Table,
    described: Described,
    seen: Position,
    reached: Position,
) -> TrackedTable {
    (table.generation, table.start) = (old.table.generation, old.table.start);
    for column in &mut table.columns {
        // The catalog forgets this value at the next VACUUM FULL, but older files still need it.
        if let Some(position) = old.table.column_index(column.id) {
            column.value_in_older_rows.clone_from(&old.table.columns[position].value_in_older_rows);
        }
    }
    table.keep_dropped_columns(&old.table);
    let unsettled = if drift::columns_differ(&old.fingerprint, &described.fingerprint) {
        let before = old.schema_transition_at(reached).map_or(&old.fingerprint, |unsettled| &unsettled.before);
        Some(SchemaTransition { before: before.clone(), until: seen })
    } else {
        old.schema_transition_at(reached).cloned()
    };
    let table = if table == *old.table { old.table.clone() } else { table.into() };
    TrackedTable {
        table,
        requested_target: old.requested_target.clone(),
        fingerprint: described.fingerprint,
        since: old.since,
        ends: None,
        dropped: false,
        schema_transition: unsettled,
        options: old.options,
        restarted: old.restarted,
        loading_stopped: old.loading_stopped,
        rewritten_before: old.rewritten_before,
    }
}

fn name_is_taken(table: &TableName) -> Error {
    let cause = format!("The targetName or mergeInto of {table} is already the name of another table of this River");
    Error::new(Reason::InvalidSpec, cause, "Give each table a targetName of its own.")
}
