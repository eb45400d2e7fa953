//! Which tables the spec takes, and with which settings. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{Catalog, Class};
use crate::model::{Error, Loading, NewTables, Plan, Reason, TableName, TableRule};

#[derive(Clone, Default)]
pub struct Settings {
    pub loading: Loading,
    pub key: Option<Vec<String>>,
    pub target_schema: Option<String>,
    pub target_name: Option<String>,
    pub shape: crate::model::ShapeRules,
    skip: bool,
}

/// What patterns have taken in before, for `newTables: Ignore`.
#[derive(Default)]
pub struct Admissions {
    pub patterns: BTreeSet<String>,
    pub tables: BTreeSet<TableName>,
}

#[derive(Default)]
pub struct Choice {
    /// With each table's OID.
    pub chosen: BTreeMap<TableName, (u32, Settings)>,
    pub skipped: Vec<TableName>,
    /// Names in the spec that cannot be followed as they stand.
    pub refused: BTreeMap<TableName, Error>,
}

pub fn choose(plan: &Plan, catalog: &Catalog, earlier: &Admissions) -> Choice {
    let mut choice = Choice::default();
    let named: BTreeSet<TableName> = plan.tables.iter().filter_map(|rule| rule.pattern.exact()).collect();
    let is_taken = |class: &Class| {
        let admits = |rule: &TableRule| {
            plan.new_tables == NewTables::Include
                || earlier.tables.contains(&class.name)
                || !earlier.patterns.contains(&rule.pattern.to_string())
        };
        let by_pattern = || plan.tables.iter().any(|rule| rule.pattern.matches(&class.name) && admits(rule));
        named.contains(&class.name) || class.parent.is_none() && !class.from_extension && by_pattern()
    };
    for class in catalog.classes.values().filter(|class| is_taken(class)) {
        let own = settings(plan, &class.name);
        let whole = catalog.lineage(class).skip(1).find(|above| is_taken(above) && !settings(plan, &above.name).skip);
        match whole {
            Some(whole) => drop(choice.refused.insert(class.name.clone(), part_of(class, whole))),
            None if own.skip => choice.skipped.push(class.name.clone()),
            None => drop(choice.chosen.insert(class.name.clone(), (class.oid, own))),
        }
    }
    let existing: BTreeSet<&TableName> = catalog.classes.values().map(|class| &class.name).collect();
    for name in named.iter().filter(|name| !existing.contains(name) && !settings(plan, name).skip) {
        let remedy = "Create it, or correct the name in the River's tables. A name with capitals needs double quotes.";
        choice
            .refused
            .insert(name.clone(), Error::new(Reason::TableNotFound, format!("The source has no table {name}"), remedy));
    }
    choice.skipped.sort();
    choice
}

fn settings(plan: &Plan, table: &TableName) -> Settings {
    let usual =
        Settings { loading: plan.target.loading, target_schema: plan.target.schema.clone(), ..Settings::default() };
    let settings =
        plan.tables.iter().filter(|rule| rule.pattern.matches(table)).fold(usual, |earlier, rule| Settings {
            loading: Loading {
                mode: rule.loading_mode.unwrap_or(earlier.loading.mode),
                merge_method: rule.merge_method.or(earlier.loading.merge_method),
                deletes: rule.deletes.unwrap_or(earlier.loading.deletes),
                truncates: rule.truncates.unwrap_or(earlier.loading.truncates),
            },
            key: rule.key.clone().or(earlier.key),
            target_schema: rule.target_schema.clone().or(earlier.target_schema),
            target_name: rule.target_name.clone().or(earlier.target_name),
            shape: earlier.shape,
            skip: rule.skip.unwrap_or(earlier.skip),
        });
    super::shape::settle(settings, plan, table)
}

fn part_of(partition: &Class, whole: &Class) -> Error {
    Error::new(
        Reason::InvalidSpec,
        format!("{} is a partition of {}, which arrives as one table", partition.name, whole.name),
        "Take the partition out of the River's tables, or skip the partitioned table.",
    )
}
