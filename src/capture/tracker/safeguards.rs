//! Checks that stop a table before it leaks a hidden column or destroys rows in the target. No I/O.

use super::Round;
use crate::{
    model::{ColumnRule, Result, ShapingRules, Table, TrackedTable, history_at_risk},
    source::{discovery::DiscoveredTable, shaping::invalid_rule},
};

/// Fails if a hidden column was renamed. Rules match columns by name, so the old rule may still look satisfied, by a
/// new column of that name or by being optional, while the renamed column would be copied in the clear.
pub fn check_hidden_columns(old: &Table, found: &DiscoveredTable, rules: &ShapingRules) -> Result<()> {
    let is_rename = |old_name: &str, new_name: &str| {
        // Ids mean nothing in a replaced table, view or query. There, a rename is a new name where an old one is gone.
        old.source_id == found.source_id
            || !found.fingerprint.has_column_named(old_name) && old.columns.iter().all(|column| column.name != new_name)
    };
    for (&id, old_name) in &old.shaping.hidden {
        if rules.column(old_name).is_some_and(ColumnRule::hides)
            && let Some(new_name) = found.fingerprint.column_name(id)
            && is_rename(old_name, new_name)
            && rules.column(new_name).is_none_or(|rule| !rule.hides() && rule.exclude.is_none())
        {
            let problem = format!(
                "the hidden column {old_name} was renamed to {new_name}. Give {new_name} the same rule, or a rule with \
                 exclude: false to copy it as it is."
            );
            return Err(invalid_rule(&old.name, &problem));
        }
    }
    Ok(())
}

/// Fails if loading `table` would replace rows of `earlier` in the target that the user has not agreed to lose.
pub fn check_target_rows(earlier: &TrackedTable, table: &Table, round: &Round) -> Result<()> {
    // For a streamed table, the source notices another database when it opens the stream.
    let has_switched_database = !table.is_streamed() && table.has_different_source_than(&earlier.table);
    if has_switched_database && !round.context.restarts.contains_key(&table.name) {
        round.rules.check_database_switch(round.plan, &table.name)?;
    }
    match table.would_discard(&earlier.table) {
        Some(rows) if !round.context.may_discard_history(earlier) => Err(history_at_risk(&table.name, rows)),
        _ => Ok(()),
    }
}
