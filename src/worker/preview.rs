//! Describes the tables that a River would load, for `check --plan`.

use serde::{Deserialize, Serialize};

use crate::{
    capture::{self, Effect, Preview},
    load::{adopt_type, with_default_types},
    model::{Column, Finding, Hashing, OnExistingTable, PARTITION_COLUMN, Plan, Reason, SOURCE_COLUMN, Table},
    target,
    zone::Zone,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTable {
    pub source: String,
    pub target: String,
    /// Facts about the table, such as its loading mode, its key and its filter.
    pub notes: Vec<String>,
    /// What this spec would do to the rows that the target has.
    pub effect: Option<String>,
    pub columns: Vec<PlannedColumn>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedColumn {
    pub name: String,
    pub sql_type: String,
    /// Where the value comes from. It is empty for an unchanged source column and for Tailrace's own columns.
    pub origin: String,
}

/// Returns the tables that the River would load if it ran now, and a finding for each one that the target would refuse.
/// The list of tables is empty unless `listed` is set.
///
/// This changes nothing. Problems of the source are left to [`capture::check_source`].
pub async fn preview(plan: &Plan, zone: Option<&Zone>, listed: bool) -> (Vec<PlannedTable>, Vec<Finding>) {
    let previews = capture::preview(plan, zone).await.unwrap_or_default();
    let mut target = target::connect(&plan.target.connector).await.ok();
    let tables: Vec<_> = previews.iter().map(|preview| preview.table.clone()).collect();
    let mut refused = match &mut target {
        Some(target) => target.check_tables(&tables).await.unwrap_or_default(),
        None => Vec::new(),
    };
    let mut planned = Vec::new();
    for Preview { table, effect } in previews {
        if let Effect::Stop(error) = &effect {
            refused.push((table.name.clone(), error.clone()));
        }
        if !listed && table.shaping.calculated.is_empty() && table.layout.is_none() {
            continue;
        }
        let mut columns = Ok(target::columns_of(&table));
        let mut is_emptied = false;
        if let Some(target) = &mut target {
            let stored = with_stored_types(&mut **target, &table, &effect, plan).await;
            columns = target.preview(&stored).await;
            let replaces =
                matches!(effect, Effect::FirstLoad) && plan.target.on_existing_table == OnExistingTable::Replace;
            is_emptied = listed && replaces && target.has_rows(&table).await.unwrap_or(true);
        }
        let effect = match effect {
            _ if is_emptied => {
                Some("would be emptied first, because it has rows and onExistingTable is Replace".into())
            }
            Effect::Resync(cause) => Some(format!("would be resynced, because {cause}")),
            Effect::Stop(_) => Some("would be stopped".into()),
            Effect::None | Effect::FirstLoad => None,
        };
        match columns {
            Err(error) if error.reason == Reason::InvalidRule => refused.push((table.name.clone(), error)),
            columns if listed => {
                planned.push(describe(&table, columns.unwrap_or_else(|_| target::columns_of(&table)), effect))
            }
            _ => {}
        }
    }
    let finding = |(table, error)| Finding { subject: format!("table {table}"), outcome: Err(error) };
    (planned, refused.into_iter().map(finding).collect())
}

/// Returns the table with the types that its columns have in the target, or else would get there at first.
async fn with_stored_types(target: &mut dyn target::Target, table: &Table, effect: &Effect, plan: &Plan) -> Table {
    let mut planned = with_default_types(table, plan.target.connector.type_support());
    let is_new = matches!(effect, Effect::FirstLoad) && plan.target.on_existing_table != OnExistingTable::Adopt;
    if is_new || planned.columns.iter().all(|column| column.stored.is_none()) {
        return planned;
    }
    for (column, kind) in planned.columns.iter_mut().zip(target.existing_kinds(table).await.unwrap_or_default()) {
        let has_new_rule = matches!(effect, Effect::Resync(_)) && table.has_column_rule(column.id);
        if let Some(kind) = kind.filter(|_| !has_new_rule) {
            adopt_type(column, kind);
        }
    }
    planned
}

fn describe(table: &Table, columns: Vec<(String, String)>, effect: Option<String>) -> PlannedTable {
    let key: Vec<_> = table.key_columns().into_iter().map(|column| column.target).collect();
    let key = if key.is_empty() { "no key".into() } else { format!("key ({})", key.join(", ")) };
    let mut notes = vec![format!("{:?}", table.loading.mode), key];
    if let Some(filter) = &table.shaping.filter {
        notes.push(format!("where {}", filter.sql));
    }
    if !table.layout.is_none() {
        notes.push(table.layout.to_string());
    }
    let excluded = table.shaping.hidden.iter().filter(|(id, _)| table.column_index(**id).is_none());
    let excluded: Vec<_> = excluded.map(|(_, name)| name.as_str()).collect();
    if !excluded.is_empty() {
        notes.push(format!("without {}", excluded.join(", ")));
    }

    let column = |(name, sql_type): (String, String)| {
        let from_source = table.columns.iter().find(|column| column.target == name).map(|column| origin(table, column));
        let mut calculated = table.shaping.calculated.iter().filter(|column| column.target == name);
        let origin = from_source.or_else(|| Some(format!("{}, in the target", calculated.next()?.expression)));
        PlannedColumn { origin: origin.unwrap_or_default(), name, sql_type }
    };
    let columns = columns.into_iter().map(column).collect();
    PlannedTable { source: table.name.to_string(), target: table.target.to_string(), notes, effect, columns }
}

fn origin(table: &Table, column: &Column) -> String {
    let value = table.shaping.formula(column.id).map_or(&column.name, |formula| &formula.sql);
    match table.shaping.hashing(column.id) {
        Some(Hashing::Plain) => format!("SHA-256 of {value}"),
        Some(Hashing::Keyed(_)) => format!("HMAC-SHA-256 of {value}"),
        _ if column.is_dropped() => "kept, though the source has dropped it".into(),
        None if column.id == PARTITION_COLUMN => "the OID of the row's partition".into(),
        None if column.id == SOURCE_COLUMN => format!("'{}'", table.name),
        None if *value == column.target => String::new(),
        None => format!("from {value}"),
    }
}
