//! Brings each generation's base to the new horizon. It takes the steps that a restore to that position would take.

use std::collections::BTreeMap;

use super::{
    gather::{Gathered, gather},
    merge::{Selection, remove_matching},
    split::apply,
    workspace::{Blocking, Files, Workspace, inconsistent},
};
use crate::{
    load::fold::SkippedChanges,
    model::{Generation, Op, Position, Reason, Result, large_rows},
    zone::{Expiry, GenerationHistory, PartContent, SnapshotHistory, Zone},
};

/// Gives every generation of the horizon its new base. Returns how many needed a fold, and the bytes that were written.
pub fn fold_all(zone: &Zone, blocking: &Blocking, expiry: &mut Expiry) -> Result<(u64, u64)> {
    let Expiry { first_batch, horizon, whole, time_ms } = expiry;
    let position = horizon.position;
    let mut wanted = BTreeMap::new();
    for (id, history) in &mut horizon.generations {
        let has_no_room = zone.state().coverage.has_no_room_for(*id);
        let known = whole.generations.get(id).filter(|known| !known.snapshot.is_incomplete && !history.has_hidden_key);
        match known.filter(|_| !has_no_room).map(|known| known.snapshot.position) {
            None => history.lose_base(has_no_room),
            Some(Some(from)) if from < position => {
                wanted.insert(*id, Gathered::new(history.table.clone(), from));
            }
            // No expiring change comes after its snapshot.
            Some(_) => {}
        }
    }
    *time_ms = gather(zone, blocking, *first_batch..=horizon.batch, &mut wanted)?.max(*time_ms);

    let (mut tables, mut bytes) = (0, 0);
    for (id, changes) in wanted {
        let (Some(history), Some(known)) = (horizon.generations.get_mut(&id), whole.generations.get(&id)) else {
            continue;
        };
        if changes.outcome.is_ok() && changes.files.is_empty() && known.reloads_before(position).is_empty() {
            history.keep_as_base(position, known.snapshot.files.clone());
            continue;
        }
        let workspace = Workspace::new(zone, blocking, (*history.table).clone(), position, *time_ms);
        let reloads = known.partial_reloads.iter().flat_map(|reload| &reload.snapshot.files);
        let mut files = known.snapshot.files.iter().chain(reloads).map(|(_, part)| part).chain(&changes.files);
        let _permit = match files.any(|part| part.has_large_row()) {
            true => blocking.wait(async { Ok(large_rows::permit_to_load().await) })?,
            false => None,
        };
        match changes.outcome.and_then(|()| fold(&workspace, known, &changes.files, position)) {
            Ok((base, last_reload)) => history.set_base(position, base, last_reload),
            Err(error) if !is_permanent(error.reason) => return Err(error),
            Err(error) => {
                tracing::warn!("{} can no longer be restored: {}", history.table.name, error.cause);
                history.lose_base(error.reason == Reason::ZoneFull);
                workspace.discard_all()?;
            }
        }
        let temporary = changes.temporary.iter().filter_map(|part| part.file()).map(String::from);
        blocking.wait(zone.delete_base_parts(temporary.collect()))?;
        tables += 1;
        bytes += workspace.bytes_written.get() + changes.temporary.iter().map(|part| part.bytes).sum::<u64>();
    }
    Ok((tables, bytes))
}

/// Whether another attempt would fail too. One table must not keep the changes of all others from expiring.
fn is_permanent(reason: Reason) -> bool {
    matches!(reason, Reason::ZoneFull | Reason::ZoneDamaged | Reason::TargetDiverged | Reason::Internal)
}

/// Returns the base at `horizon`, and the last partial reload that it includes.
///
/// If the horizon lies within a partial reload, that reload's rows are left as they are. The history keeps the reload,
/// and a restore or a later fold replaces them.
fn fold(
    workspace: &Workspace,
    history: &GenerationHistory,
    changes: &Files,
    horizon: Position,
) -> Result<(Files, Option<Generation>)> {
    let start = history.snapshot.position.unwrap_or_default();
    let mut base = rows_of(workspace, &history.snapshot)?;
    let (mut reached, mut skipped, mut last_reload) = (start, None, None);
    let mut advance = |base, skipped, to: Position| {
        let selection = Selection { commits: reached..to, skipped };
        reached = reached.max(to);
        if selection.commits.is_empty() { Ok(base) } else { apply(workspace, base, changes.clone(), &selection) }
    };
    for reload in history.reloads_before(horizon) {
        let (request, snapshot) = (&reload.request, &reload.snapshot);
        if snapshot.is_incomplete {
            return Err(inconsistent("a file of a partial reload is missing"));
        }
        base = advance(base, skipped.take(), request.held_from)?;
        let rows = request.reload.rows.matcher(&workspace.table)?;
        let reloaded_at = snapshot.position.unwrap_or(Position::MAX);
        if reloaded_at <= horizon {
            if request.reload.replaces_rows {
                base = remove_matching(workspace, base, &rows)?;
            }
            let reloaded = rows_of(workspace, snapshot)?;
            if workspace.table.key.is_empty() {
                base.extend(reloaded);
            } else {
                base = apply(workspace, base, reloaded, &Selection::ALL)?;
            }
            last_reload = Some(request.reload.id);
        }
        skipped = Some(SkippedChanges { rows, commits: request.held_from..reloaded_at });
    }
    Ok((advance(base, skipped, horizon)?, last_reload))
}

/// Returns files with the rows of a snapshot. In one that was resumed, later files retract or replace earlier rows.
fn rows_of(workspace: &Workspace, snapshot: &SnapshotHistory) -> Result<Files> {
    let mut files = snapshot.files.iter().map(|(_, part)| part.clone()).peekable();
    let only_adds = |content| matches!(content, PartContent::Snapshot { replaces: false, .. });
    let base: Files = std::iter::from_fn(|| files.next_if(|part| only_adds(part.content))).collect();
    let mut corrections = Files::new();
    for file in files {
        if file.content != PartContent::Retracted {
            corrections.push(file);
            continue;
        }
        let (keys, mut deletes) = (workspace.read(&file)?, workspace.change_writer(workspace.file_bytes()));
        (0..keys.len()).try_for_each(|row| deletes.add_change(&keys, row, Op::Delete))?;
        corrections.extend(deletes.finish()?);
    }
    apply(workspace, base, corrections, &Selection::ALL)
}
