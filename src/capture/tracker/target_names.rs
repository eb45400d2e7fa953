//! Gives each discovered table its name in the target. A table keeps the name that it has, and no table takes
//! another's. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use crate::{
    capture::naming,
    model::{Error, Plan, Reason, TableName, TrackedTable},
    source::discovery::Discovery,
};

pub struct TargetName {
    /// The name that the spec asks for.
    pub requested: TableName,
    /// The same, unless that clashed with another table's.
    pub given: TableName,
}

/// A table whose `targetName` or `mergeInto` is already in use is missing from the result.
pub fn assign(
    discovery: &Discovery,
    tracked: &BTreeMap<TableName, Arc<TrackedTable>>,
    plan: &Plan,
) -> HashMap<TableName, TargetName> {
    let is_in_use =
        |target: &TableName| tracked.values().any(|other| other.is_active() && other.table.target == *target);
    let is_member = |name: &TableName| {
        discovery.tables.get(name).is_some_and(|(settings, _)| settings.shaping.merge_into.is_some())
    };
    let (mut named, mut explicit, mut unnamed) = (HashMap::new(), Vec::new(), BTreeMap::new());
    for (name, (settings, _)) in discovery.tables.iter().filter(|(name, _)| discovery.existing.contains(name)) {
        let requested = settings.requested_target(name, plan);
        let is_explicit = settings.target_name.is_some();
        let keeps_its_name = |old: &&Arc<TrackedTable>| {
            old.requested_target == requested
                && old.table.is_member() == is_member(name)
                && (old.is_active() || !is_explicit && !is_in_use(&old.table.target))
        };
        if let Some(old) = tracked.get(name).filter(keeps_its_name) {
            named.insert(name.clone(), TargetName { requested, given: old.table.target.clone() });
        } else if is_explicit {
            explicit.push((name.clone(), requested));
        } else {
            unnamed.insert(name.clone(), requested);
        }
    }

    let mut taken: HashSet<TableName> = named.values().map(|target| target.given.clone()).collect();
    // The members of a `mergeInto` share their name with each other, and with no other table.
    let members = named.iter().filter(|(name, _)| is_member(name));
    let mut shared: HashSet<TableName> = members.map(|(_, target)| target.given.clone()).collect();
    for (name, requested) in explicit {
        let is_free = taken.insert(requested.clone());
        if is_free && is_member(&name) {
            shared.insert(requested.clone());
        }
        if is_free || is_member(&name) && shared.contains(&requested) {
            named.insert(name, TargetName { given: requested.clone(), requested });
        }
    }

    // A table that is no longer captured keeps its rows in the target, and so its name stays taken.
    let others = tracked.iter().filter(|(name, _)| !unnamed.contains_key(name));
    taken.extend(others.map(|(_, other)| other.table.target.clone()));
    let given = naming::name_tables(&unnamed, taken, plan.target.naming);
    for ((name, requested), given) in unnamed.into_iter().zip(given.into_values()) {
        named.insert(name, TargetName { requested, given });
    }
    named
}

pub fn name_is_taken(table: &TableName) -> Error {
    let cause = format!("The targetName or mergeInto of {table} is already used by another table of this River");
    Error::new(Reason::InvalidSpec, cause, "Give each table its own targetName.")
}
