//! Tables that `mergeInto` gives one table in the target. No I/O.

use std::collections::BTreeMap;

use super::{design::Tables, refusal};
use crate::{
    model::{Column, Plan, SOURCE_COLUMN, TableName, metadata},
    source::{catalog::Described, choice::Settings, naming},
};

/// Adds the shaping of every entry that matches, and with `mergeInto` the name that all members share.
pub fn settle(mut settings: Settings, plan: &Plan, table: &TableName) -> Settings {
    let shaping = plan.tables.iter().filter(|rule| rule.target_name.is_some() || !rule.shaping.is_none());
    for rule in shaping.filter(|rule| rule.pattern.matches(table)) {
        settings.shape.merge_into.take_if(|_| rule.target_name.is_some());
        settings.shape.refine(&rule.shaping);
    }
    if let Some(name) = &settings.shape.merge_into {
        settings.target_name = Some(name.clone());
        // From the spec and not from the members, so that it stays when they come and go.
        let entries = plan.tables.iter().filter(|rule| rule.shaping.merge_into.as_ref() == Some(name));
        let shared = entries.map(|rule| rule.pattern.exact_schema()).reduce(|one, other| one.filter(|_| one == other));
        let schema = naming::clean(shared.flatten().unwrap_or("public"), plan.target.naming);
        settings.target_schema.get_or_insert(schema);
    }
    settings
}

pub fn add_source(table: &mut Described) {
    table.columns.push(Column { target: metadata::SOURCE.into(), ..Column::text(SOURCE_COLUMN, metadata::SOURCE) });
    if !table.key.is_empty() {
        table.key.insert(0, SOURCE_COLUMN);
    }
}

/// Fails the members that are not like most of the others.
pub fn check_agreement(tables: &mut Tables, plan: &Plan) {
    let mut merged = BTreeMap::<_, BTreeMap<String, Vec<TableName>>>::new();
    for (name, (settings, described)) in tables.iter() {
        let (Some(into), Ok(described)) = (&settings.shape.merge_into, described) else { continue };
        let key = described.key.iter().filter_map(|&id| described.columns.iter().find(|column| column.id == id));
        let key: Vec<_> = key.map(|column| naming::asked(column, plan.target.naming)).collect();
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
                tables.entry(name.clone()).and_modify(|(_, described)| *described = Err(refusal(name, &fault)));
            }
        }
    }
}
