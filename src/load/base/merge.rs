//! Applies changes that fit in memory to a base of any size, which is read one file at a time. A file in which no row
//! changes is kept as it is.

use std::ops::Range;

use hashbrown::HashMap;

use super::workspace::{Files, Workspace, inconsistent, key_of};
use crate::{
    load::fold::{SkippedChanges, fold_except},
    model::{ChangeSet, Position, Result, RowMatcher, RowRef, Rows, Value},
    zone::Part,
};

/// Which changes to apply.
#[derive(Clone)]
pub struct Selection {
    pub commits: Range<Position>,
    pub skipped: Option<SkippedChanges>,
}

impl Selection {
    pub const ALL: Self = Self { commits: Position::START..Position::MAX, skipped: None };
}

/// What the changes do to the base's rows that have one key.
#[derive(Default)]
struct KeyEffect {
    /// How many of them are still to be removed.
    removals: u32,
    /// The write that takes its unchanged TOAST values from this row.
    toast_write: Option<u32>,
}

pub fn merge(workspace: &Workspace, mut base: Files, parts: Vec<Rows>, selection: &Selection) -> Result<Files> {
    let (table, identity) = (&workspace.table, workspace.identity());
    if selection.skipped.as_ref().is_some_and(|skipped| skipped.has_truncate(table, &parts)) {
        return Err(inconsistent("it was truncated while a part of it was being reloaded"));
    }
    let changes = fold_except(table, parts, selection.commits.clone(), selection.skipped.as_ref());
    if changes.truncate.is_some() {
        workspace.discard(&std::mem::take(&mut base))?;
    }
    if changes.writes.is_empty() && changes.removals.is_empty() {
        return Ok(base);
    }
    let mut effects = key_effects(&changes, &identity, !table.key.is_empty());
    let mut is_written = vec![false; changes.writes.len()];
    let mut output = workspace.base_writer(workspace.file_bytes());
    let (mut kept, mut key) = (Files::new(), Vec::new());
    for file in base {
        if effects.is_empty() && !is_small(workspace, &file) {
            kept.push(file);
            continue;
        }
        let rows = workspace.read(&file)?;
        let mut removed = Vec::new();
        for row in 0..rows.len() {
            let Some(effect) = effects.get_mut(key_of(&rows, row, &identity, &mut key)) else { continue };
            if let Some(write) = effect.toast_write.take() {
                let image = &changes.writes[write as usize].image;
                output.add(|index| match changes.image_value(image, index) {
                    Value::Unchanged => rows.value(index, row),
                    value => value,
                })?;
                is_written[write as usize] = true;
            }
            effect.removals -= 1;
            if effect.removals == 0 {
                effects.remove(&key[..]);
            }
            removed.push(row);
        }
        if removed.is_empty() && !is_small(workspace, &file) {
            kept.push(file);
            continue;
        }
        for row in (0..rows.len()).filter(|row| removed.binary_search(row).is_err()) {
            output.add(|index| rows.value(index, row))?;
        }
        workspace.discard(&[file])?;
    }
    if table.key.is_empty() && !effects.is_empty() {
        return Err(inconsistent("a change removes a row that the table did not have"));
    }
    for (write, _) in changes.writes.iter().zip(is_written).filter(|(_, is_written)| !is_written) {
        output.add(|index| changes.image_value(&write.image, index))?;
    }
    kept.extend(output.finish()?);
    Ok(kept)
}

/// Returns the base without the rows that match.
pub fn remove_matching(workspace: &Workspace, base: Files, matcher: &RowMatcher) -> Result<Files> {
    let mut output = workspace.base_writer(workspace.file_bytes());
    let mut kept = Files::new();
    for file in base {
        let rows = workspace.read(&file)?;
        let matches = |row: &usize| matcher.matches(|index| rows.value(index, *row));
        if !(0..rows.len()).any(|row| matches(&row)) {
            kept.push(file);
            continue;
        }
        for row in (0..rows.len()).filter(|row| !matches(row)) {
            output.add(|index| rows.value(index, row))?;
        }
        workspace.discard(&[file])?;
    }
    kept.extend(output.finish()?);
    Ok(kept)
}

/// Small files are always rewritten, so that they do not pile up.
fn is_small(workspace: &Workspace, file: &Part) -> bool {
    file.memory < workspace.file_bytes() / 2
}

fn key_effects(changes: &ChangeSet, identity: &[usize], has_key: bool) -> HashMap<Box<[u8]>, KeyEffect> {
    let mut key = Vec::new();
    let mut key_at =
        |at: RowRef| Box::from(key_of(&changes.parts[at.part as usize], at.row as usize, identity, &mut key));
    let mut effects = HashMap::<_, KeyEffect>::new();
    for removal in &changes.removals {
        effects.entry(key_at(removal.row)).or_default().removals = removal.copies;
    }
    for (write, index) in changes.writes.iter().zip(0..).filter(|_| has_key) {
        effects.entry(key_at(write.image.row)).or_default().removals = 1;
        if let Some(old_key) = write.image.old_key_row() {
            effects.insert(key_at(old_key), KeyEffect { removals: 1, toast_write: Some(index) });
        }
    }
    effects
}
