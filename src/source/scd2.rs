//! Refuses the tables that cannot be loaded with `loadingMode: Scd2`. No I/O.

use super::discovery::{DiscoveredTable, DiscoveredTables};
use crate::model::{Error, LoadingMode, Plan, Reason, Result, TableName, metadata};

pub fn check_tables(tables: &mut DiscoveredTables, plan: &Plan) {
    for (name, (settings, described)) in tables.iter_mut() {
        if settings.loading.mode == LoadingMode::Scd2
            && let Ok(table) = described
            && let Err(error) = check(name, table, plan)
        {
            *described = Err(error);
        }
    }
}

fn check(name: &TableName, table: &DiscoveredTable, plan: &Plan) -> Result<()> {
    if plan.target.connector.only_appends() {
        return Err(Error::new(
            Reason::InvalidSpec,
            format!("{name} has loadingMode Scd2, but the files connector cannot change a row that it has published"),
            "Set loadingMode to AppendOnly, or use an Iceberg or Delta Target.",
        ));
    }
    if table.key.is_empty() {
        return Err(Error::new(
            Reason::KeyNotCovered,
            format!("{name} has no key, so loadingMode Scd2 cannot tell which versions belong to one row"),
            "Add a primary key, set the table's key in the River, or set its loadingMode to AppendOnly.",
        ));
    }
    let calculated = table.shaping.calculated.iter().map(|column| column.target.clone());
    let mut names = table.columns.iter().map(|column| plan.target.naming.requested_name(column)).chain(calculated);
    match names.find(|name| metadata::OF_VERSIONS.contains(&name.to_lowercase().as_str())) {
        Some(column) => Err(Error::new(
            Reason::InvalidRule,
            format!("{name} has a column {column}, and loadingMode Scd2 needs that name"),
            "Give the column a targetName under the table's columns.",
        )),
        None => Ok(()),
    }
}
