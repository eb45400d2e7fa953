//! Adds to the tables' reports how far back each can be restored, and what has become of its hidden values. No I/O.

use std::collections::HashMap;

use crate::{
    model::{HiddenValues, TableName, TableReport, calendar::now_ms},
    zone::{PurgeRequest, Restorable, ZoneState},
};

/// For how long a table's message says that a purge is done.
const PURGE_NOTE_MS: i64 = 24 * 3_600_000;

pub fn add_history(tables: &mut [TableReport], zone: &ZoneState) {
    let restorable_from = zone.coverage.restorable_from();
    let mut purges = HashMap::<_, &PurgeRequest>::new();
    for request in &zone.purges {
        // One that is not done matters more than a later one that is.
        purges.entry(&request.table.name).and_modify(|it| *it = it.done_ms.map_or(*it, |_| request)).or_insert(request);
    }
    for table in tables {
        let purge = purges.get(&table.name);
        table.restorable_from_ms = restorable_from.get(&table.name).copied();
        table.hidden_values =
            purge.map(|it| if it.done_ms.is_some() { HiddenValues::Purged } else { HiddenValues::Purging });
        let notes =
            [table.note.take(), purge.and_then(|request| purge_note(request)), lost_base_note(zone, &table.name)];
        table.note = notes.into_iter().flatten().reduce(|all, note| format!("{all} {note}"));
    }
}

/// If the table's current generation has lost its base, says why and how to get a new one.
pub fn lost_base_note(zone: &ZoneState, name: &TableName) -> Option<String> {
    let current = zone.tables.get(name).filter(|current| current.tracked.is_active())?;
    let (why, first) = match zone.coverage.of(current.table().generation)?.restorable {
        Restorable::Lost => ("its snapshot or some of its changes are no longer in the File Zone", "Run"),
        Restorable::NoRoom => ("the File Zone's volume had no room for its base", "Enlarge the volume, and run"),
        Restorable::From(_) | Restorable::NotYet => return None,
    };
    Some(format!(
        "{name} cannot be restored, because {why}. {first} `tailrace history restart RIVER {name}` to give it a new base."
    ))
}

fn purge_note(request: &PurgeRequest) -> Option<String> {
    let columns = request.column_names().join(", ");
    match request.done_ms {
        None => Some(format!("The File Zone may still hold earlier values of {columns}, which are being purged.")),
        Some(done_ms) if now_ms() - done_ms < PURGE_NOTE_MS => {
            Some(format!("The earlier values of {columns} were removed from the File Zone."))
        }
        Some(_) => None,
    }
}
