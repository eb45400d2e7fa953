//! Tables that `mergeInto` gives one table in the target. No I/O.

use std::collections::BTreeMap;

use super::invalid_rule;
use crate::{
    model::{Column, Plan, SOURCE_COLUMN, TableName, metadata},
    source::discovery::{DiscoveredTable, DiscoveredTables},
};

pub fn add_source(table: &mut DiscoveredTable) {
    table.columns.push(Column { target: metadata::SOURCE.into(), ..Column::text(SOURCE_COLUMN, metadata::SOURCE) });
    if !table.key.is_empty() {
        table.key.insert(0, SOURCE_COLUMN);
    }
}

/// Fails the members that are not like most of the others.
pub fn check_agreement(tables: &mut DiscoveredTables, plan: &Plan) {
    let mut merged = BTreeMap::<_, BTreeMap<String, Vec<TableName>>>::new();
    for (name, (settings, described)) in tables.iter() {
        let (Some(into), Ok(described)) = (&settings.shaping.merge_into, described) else { continue };
        let key = described.key.iter().filter_map(|&id| described.columns.iter().find(|column| column.id == id));
        let key: Vec<_> = key.map(|column| plan.target.naming.requested_name(column)).collect();
        let key = if key.is_empty() { "no key".into() } else { format!("the key ({})", key.join(", ")) };
        let form = format!("{key}, {:?} and {:?} deletes", settings.loading.mode, settings.loading.deletes);
        merged
            .entry((into.clone(), settings.target_schema.clone()))
            .or_default()
            .entry(form)
            .or_default()
            .push(name.clone());
    }
    for ((into, _), forms) in merged {
        let Some((usual, _)) = forms.iter().min_by_key(|(_, names)| (usize::MAX - names.len(), *names)) else {
            continue;
        };
        for (form, names) in forms.iter().filter(|(form, _)| *form != usual) {
            let fault = format!(
                "there is {form}, but the other members of {into} have {usual}. Make them alike, or give this table a \
                 targetName of its own."
            );
            for name in names {
                tables.entry(name.clone()).and_modify(|(_, described)| *described = Err(invalid_rule(name, &fault)));
            }
        }
    }
}
