//! Which tables the spec takes, and with which settings. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    catalog::{Catalog, Class},
    naming,
    unmatched::Entries,
};
use crate::model::{
    BackfillMode, DroppedColumns, Error, Extract, ExtractMode, ExtractOptions, ExtractRule, Loading, LoadingMode,
    NewTables, Plan, Reason, Table, TableName, TableRule, TrackedTable,
};

#[derive(Clone, Default)]
pub struct Settings {
    pub loading: Loading,
    pub key: Option<Vec<String>>,
    pub target_schema: Option<String>,
    pub target_name: Option<String>,
    pub shape: crate::model::ShapingRules,
    pub extract: Extract,
    pub pace: ExtractOptions,
    /// What the spec's loading mode would discard. `loading` then has the table's old mode, in which it is still captured.
    pub would_discard: Option<&'static str>,
    skip: bool,
}

impl Settings {
    pub fn is_streamed(&self) -> bool {
        self.extract.mode == ExtractMode::Log
    }

    /// The name that the spec asks for. A clash may give the table another.
    pub fn asked_target(&self, table: &TableName, plan: &Plan) -> TableName {
        let clean = |name: &str| naming::clean(name, plan.target.naming);
        TableName {
            schema: self.target_schema.clone().unwrap_or_else(|| clean(&table.schema)),
            name: self.target_name.clone().unwrap_or_else(|| clean(&table.name)),
        }
    }

    /// Keeps the old mode if the new one would discard history, so that undoing the edit leaves no gap in it.
    fn protect_history(&mut self, history: &TrackedTable, plan: &Plan) {
        let was = &history.table;
        if self.asked_target(&was.name, plan) != history.requested_target {
            return;
        }
        self.would_discard =
            Table { loading: self.loading, start: BackfillMode::Snapshot, ..(**was).clone() }.would_discard(was);
        if self.would_discard.is_some() {
            self.loading.mode = was.loading.mode;
            self.loading.deletes = was.loading.deletes;
        }
    }

    fn read_in_full(&mut self) {
        self.extract = Extract { mode: ExtractMode::FullLoad, query: self.extract.query.take(), ..Extract::default() };
    }
}

/// What patterns have taken in before, for `newTables: Ignore`.
#[derive(Default)]
pub struct Admissions {
    pub patterns: BTreeSet<String>,
    pub tables: BTreeSet<TableName>,
    /// Entries of `tables` that have matched a table, and rules that have hidden a column.
    pub matched: BTreeSet<String>,
    /// Tables that are taken even if the spec skips them, until a restart has loaded them.
    pub once: BTreeSet<TableName>,
    /// The tables that are being captured, and whose history must not be discarded.
    pub histories: BTreeMap<TableName, Arc<TrackedTable>>,
}

#[derive(Default)]
pub struct Choice {
    /// With each table's OID.
    pub chosen: BTreeMap<TableName, (u32, Settings)>,
    pub queries: BTreeMap<TableName, Settings>,
    pub skipped: Vec<TableName>,
    /// Names in the spec that cannot be followed as they stand.
    pub refused: BTreeMap<TableName, Error>,
    /// As in [`Admissions::matched`].
    pub matched: Vec<String>,
    /// Names the entries that have not.
    pub unmatched: Option<Error>,
}

pub fn choose(plan: &Plan, catalog: &Catalog, earlier: &Admissions) -> Choice {
    let mut choice = Choice::default();
    let named: BTreeSet<TableName> = plan.tables.iter().filter_map(|rule| rule.pattern.exact()).collect();
    let has_query = plan.tables.iter().filter(|rule| rule.extract.query.is_some());
    let queries: BTreeSet<TableName> = has_query.filter_map(|rule| rule.pattern.exact()).collect();
    let unless_skipped = |name: &TableName| {
        let mut own = settings(plan, name);
        if let Some(history) = earlier.histories.get(name) {
            own.protect_history(history, plan);
        }
        if own.loading.mode == LoadingMode::Overwrite {
            own.read_in_full();
        }
        if own.skip {
            own.pace.load_once = true;
            own.read_in_full();
        }
        (!own.skip || earlier.once.contains(name)).then_some(own)
    };
    let is_taken = |class: &Class| {
        let admits = |rule: &TableRule| {
            plan.new_tables == NewTables::Include
                || earlier.tables.contains(&class.name)
                || !earlier.patterns.contains(&rule.pattern.to_string())
        };
        let by_pattern = || plan.tables.iter().any(|rule| rule.pattern.matches(&class.name) && admits(rule));

        !queries.contains(&class.name) && (named.contains(&class.name) || is_plain(class) && by_pattern())
    };
    for class in catalog.classes.values().filter(|class| is_taken(class)) {
        let whole = catalog.lineage(class).skip(1).find(|above| is_taken(above) && !settings(plan, &above.name).skip);
        match (whole, unless_skipped(&class.name)) {
            (Some(whole), _) => drop(choice.refused.insert(class.name.clone(), part_of(class, whole))),
            (None, None) => choice.skipped.push(class.name.clone()),
            (None, Some(own)) => drop(choice.chosen.insert(class.name.clone(), (class.oid, own))),
        }
    }
    for name in &queries {
        match unless_skipped(name) {
            Some(own) => drop(choice.queries.insert(name.clone(), own)),
            None => choice.skipped.push(name.clone()),
        }
    }
    let existing: BTreeSet<&TableName> = catalog.classes.values().map(|class| &class.name).chain(&queries).collect();
    for name in named.iter().filter(|name| !existing.contains(name) && !settings(plan, name).skip) {
        let remedy = "Create it, or correct the name in the River's tables. A name with capitals needs double quotes.";
        choice
            .refused
            .insert(name.clone(), Error::new(Reason::TableNotFound, format!("The source has no table {name}"), remedy));
    }
    let entries = Entries::sort_out(plan, &existing, earlier);
    let unnamed = choice.chosen.keys().filter(|name| !named.contains(name));
    choice.refused.extend(unnamed.filter_map(|name| Some((name.clone(), entries.holds_back(name)?))));
    (choice.unmatched, choice.matched) = (entries.warning(), entries.matched);

    // `newTables: Ignore` leaves a new child out on purpose.
    let is_covered =
        |class: &Class| is_plain(class) && plan.tables.iter().any(|rule| rule.pattern.matches(&class.name));
    let is_overlooked = |child: &&Class| !is_taken(child) && !is_covered(child) && !settings(plan, &child.name).skip;
    let mut overlooked: Vec<_> = catalog.inheritance_children().filter(is_overlooked).collect();
    overlooked.sort_by_key(|child| &child.name);
    for child in overlooked {
        for parent in catalog.inherited_by(child).into_iter().filter(|parent| choice.chosen.contains_key(&parent.name))
        {
            choice.refused.entry(parent.name.clone()).or_insert_with(|| child_not_included(child, parent));
        }
    }
    choice.chosen.retain(|name, _| !choice.refused.contains_key(name));
    choice.skipped.sort();
    choice
}

/// Whether a pattern takes it. Anything else must be named in full.
fn is_plain(class: &Class) -> bool {
    class.parent.is_none() && !class.from_extension && class.definition.is_none()
}

fn settings(plan: &Plan, table: &TableName) -> Settings {
    let mut loading = plan.target.loading;
    if plan.target.connector.only_appends() {
        // Files that are written keep their columns.
        loading.dropped_columns.get_or_insert(DroppedColumns::Drop);
    }
    let usual = Settings { loading, target_schema: plan.target.schema.clone(), ..Settings::default() };
    let settings =
        plan.tables.iter().filter(|rule| rule.pattern.matches(table)).fold(usual, |earlier, rule| Settings {
            loading: Loading {
                mode: plan.target.connector.mode(rule.loading_mode.unwrap_or(earlier.loading.mode)),
                merge_method: rule.merge_method.or(earlier.loading.merge_method),
                deletes: rule.deletes.unwrap_or(earlier.loading.deletes),
                truncates: rule.truncates.unwrap_or(earlier.loading.truncates),
                dropped_columns: rule.dropped_columns.or(earlier.loading.dropped_columns),
            },
            key: rule.key.clone().or(earlier.key),
            target_schema: rule.target_schema.clone().or(earlier.target_schema),
            target_name: rule.target_name.clone().or(earlier.target_name),
            shape: earlier.shape,
            extract: refine(earlier.extract, &rule.extract),
            pace: ExtractOptions {
                historical_load: rule.extract.historical_load.unwrap_or(earlier.pace.historical_load),
                every: rule.extract.every.or(earlier.pace.every),
                delay: rule.extract.delay.or(earlier.pace.delay),
                load_once: false,
            },
            would_discard: None,
            skip: rule.skip.unwrap_or(earlier.skip),
        });

    super::shape::settle(settings, plan, table)
}

fn refine(earlier: Extract, rule: &ExtractRule) -> Extract {
    // A query does not inherit the mode of a pattern that happens to match its name.
    let first_query = (rule.query.is_some() && earlier.query.is_none()).then_some(ExtractMode::FullLoad);
    let query = rule.query.clone().or_else(|| earlier.query.clone());
    match rule.mode.or(first_query) {
        Some(mode) => Extract {
            mode,
            timestamp_column: rule.timestamp_column.clone(),
            incrementing_columns: rule.incrementing_columns.clone(),
            query,
            definition_digest: None,
        },
        None => Extract { query, ..earlier },
    }
}

fn part_of(partition: &Class, whole: &Class) -> Error {
    Error::new(
        Reason::InvalidSpec,
        format!("{} is a partition of {}, which arrives as one table", partition.name, whole.name),
        "Take the partition out of the River's tables, or skip the partitioned table.",
    )
}

fn child_not_included(child: &Class, parent: &Class) -> Error {
    let (child, parent) = (&child.name, &parent.name);
    Error::new(
        Reason::ChildNotIncluded,
        format!("Rows of {parent} lie in {child}, which inherits from it and which no entry of tables takes"),
        format!(
            "Add an entry for {child}, with mergeInto if its rows are to arrive in one table with the others, or with skip: true to leave them out."
        ),
    )
}
