//! What a change of the rules, or of the columns under them, means for a table that is already followed. No I/O.

use super::refusal;
use crate::{
    model::{ColumnRule, Fingerprint, Result, ShapingRules, Table, TrackedTable},
    source::{catalog::Described, drift::prints_alike},
};

pub fn reload_cause(old: &TrackedTable, table: &Table, now: &Fingerprint) -> Option<String> {
    let (was, is) = (&old.table.shaping, &table.shaping);
    if was.filter != is.filter {
        return Some("its where changed".into());
    }
    if was.derived != is.derived || !was.hidden.keys().eq(is.hidden.keys()) {
        return Some("the rules for its columns changed".into());
    }
    if old.table.is_member() != table.is_member() {
        return Some("its mergeInto changed".into());
    }
    let changed = is.inputs.iter().find(|(id, input)| {
        let forms = old.fingerprint.attribute(**id).zip(now.attribute(**id));
        was.inputs.get(id).is_none_or(|earlier| earlier.declared != input.declared)
            || forms.is_some_and(|(then, now)| !prints_alike(then, now))
    });
    changed.map(|(_, input)| format!("the type of its column {} changed", input.name))
}

/// A rule goes by name. So it can still be met, by a new column or by being optional, while what it hid is in the open.
pub fn check_renames(old: Option<&Table>, now: Described, rules: &ShapingRules) -> Result<Described> {
    let Some(old) = old else { return Ok(now) };
    // In a new query, view or table of that name, a rename shows as a new name in the place of one that is gone.
    let is_successor = |was: &String, is: &&String| {
        old.source_id == now.oid
            || now.fingerprint.attributes.iter().all(|attribute| attribute.name != *was)
                && old.columns.iter().all(|column| column.name != **is)
    };
    for (&id, was) in old.shaping.hidden.iter().filter(|(_, was)| rules.column(was).is_some_and(ColumnRule::hides)) {
        if let Some(is) =
            now.fingerprint.attribute(id).map(|attribute| &attribute.name).filter(|is| is_successor(was, is))
            && rules.column(is).is_none_or(|rule| !rule.hides() && rule.exclude.is_none())
        {
            let fault = format!(
                "the hidden column {was} was renamed to {is}. Give {is} the same rule, or exclude: false to let it through."
            );
            return Err(refusal(&old.name, &fault));
        }
    }
    Ok(now)
}
