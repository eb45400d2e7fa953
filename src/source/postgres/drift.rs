//! What a change in the catalog means for a table: it applies in place, or the table is loaded again. No I/O.
//!
//! A relation message names columns without their numbers, and the catalog shows only the present. So a change is
//! taken in place only if a message's column count alone says which columns it has: that holds while columns are only
//! added or only dropped, and whatever is renamed.

use super::{Postgres, stream::pgoutput::Relation};
use crate::{
    model::{
        Attribute, Column, ColumnId, ColumnKind, Error, Fingerprint, LabelLocation, Leaf, OnSlotLost, Plan, Position,
        Reason, Result, Table, TableName, TrackedTable, Truncates,
    },
    source::discovery::{DiscoveredTable, SchemaChange, SchemaRules},
};

impl SchemaRules for Postgres {
    fn compare(&self, old: &TrackedTable, table: &Table, found: &DiscoveredTable, reached: Position) -> SchemaChange {
        match resync_reason(old, reached, table, found) {
            Some(reason) => SchemaChange::Resync(reason),
            None => {
                SchemaChange::InPlace { needs_truncate: has_unexplained_rewrite(&old.fingerprint, &found.fingerprint) }
            }
        }
    }

    fn check_database_switch(&self, plan: &Plan, table: &TableName) -> Result<()> {
        if plan.source.on_slot_lost == OnSlotLost::Resnapshot {
            return Ok(());
        }
        Err(Error::new(
            Reason::SlotLost,
            format!("The source is not the database that {table} was read from before"),
            "Correct the connection, or set source.postgres.onSlotLost to Resnapshot to resync every table.",
        ))
    }
}

fn resync_reason(old: &TrackedTable, reached: Position, table: &Table, now: &DiscoveredTable) -> Option<String> {
    let (was, before, after) = (&old.table, &old.fingerprint, &now.fingerprint);
    if table.extract.definition_digest.is_some() && before.columns_differ_from(after)
        || differ(before.rule_version, after.rule_version)
    {
        return Some("its definition changed".into());
    }
    // A formula or a hash gives other results once a column that it reads has another type.
    let retyped_input = table.shaping.inputs.iter().find(|(id, input)| {
        let attributes = before.attribute(**id).zip(after.attribute(**id));
        was.shaping.inputs.get(id).is_none_or(|earlier| earlier.declared != input.declared)
            || attributes.is_some_and(|(then, now)| !prints_alike(then, now))
    });
    if let Some((_, input)) = retyped_input {
        return Some(format!("the type of its column {} changed", input.name));
    }

    if old.rewritten_before.is_some_and(|position| position <= reached) {
        return Some("it was rewritten, and may have been unlogged for a while".into());
    }
    let mut refiled = false;
    for member in &before.leaves {
        match after.leaf(member.oid).filter(|same| same.attachments == member.attachments) {
            None => return Some(format!("its partition {} was detached or dropped", member.name)),
            Some(same) if same.publication != member.publication => {
                return Some(format!("{} left the publication", member.name));
            }
            Some(same) if differ(same.schema_membership, member.schema_membership) => {
                return Some(format!("{} or its schema left the publication for a while", member.name));
            }
            Some(same)
                if may_have_been_unlogged(member, same) && !(same.toast == Some(0) && table.keeps_removed_rows()) =>
            {
                return Some(format!("{} was rewritten, and may have been unlogged for a while", member.name));
            }
            Some(same) if differ(same.key_index, member.key_index) => {
                return Some("the index that keeps its key unique was made anew".into());
            }
            Some(same) if differ(same.primary_key, member.primary_key) => {
                return Some("its primary key was made anew".into());
            }
            Some(same) => refiled |= same.filenode != member.filenode,
        }
    }
    if let Some(new) = after
        .leaves
        .iter()
        .find(|member| before.leaf(member.oid).is_none() && !now.empty_partitions.contains(&member.oid))
    {
        return Some(format!("its new partition {} has rows that were not streamed", new.name));
    }
    if refiled && before.columns_differ_from(after) {
        return Some("it was rewritten".into());
    }
    if refiled && !now.streams_truncates && table.loading.truncates == Truncates::Apply {
        return Some("it may have been truncated, which this source does not stream".into());
    }

    for column in &table.columns {
        let kept = was.matching_column(table, column).zip(before.attribute(column.id).zip(after.attribute(column.id)));
        let carries_on = match kept {
            Some((earlier, (then, now))) => {
                holds(column.kind, earlier.kind)
                    && prints_alike(then, now)
                    && (then.type_oid == now.type_oid
                        || earlier.kind != ColumnKind::Other
                        || has_same_base(earlier, column))
            }
            None => column.id > before.last_attribute,
        };
        if !carries_on {
            return Some(format!("the type of its column {} changed", column.name));
        }
    }
    let base = old.schema_transition_at(reached).map_or(before, |unsettled| &unsettled.before);
    let added = usize::try_from(after.last_attribute - base.last_attribute).unwrap_or(0);
    (added > 0 && after.attributes.len() != base.attributes.len() + added)
        .then(|| "columns were both added and dropped".into())
}

/// Whether the labels and layouts that its values were printed with still hold.
fn prints_alike(then: &Attribute, now: &Attribute) -> bool {
    // A new label may have been written under another name. Outside composites and ranges, the decoder sees that.
    let has_unseen_labels = then.label_location == LabelLocation::Nested && now.labels.len() != then.labels.len();
    then.type_layouts.iter().all(|form| now.type_layouts.contains(form))
        && then.labels.iter().all(|label| now.labels.contains(label))
        && !has_unseen_labels
}

/// Types that share a stored form need not share a text form, as with `cidr` and `inet`. A domain does with its base.
fn has_same_base(earlier: &Column, column: &Column) -> bool {
    earlier.canonical_type == column.canonical_type && !column.canonical_type.starts_with("text")
}

/// `SET UNLOGGED` and `SET LOGGED` give a table a new TOAST table, while `VACUUM FULL` and `TRUNCATE` keep it.
fn may_have_been_unlogged(then: &Leaf, now: &Leaf) -> bool {
    then.filenode != now.filenode && now.toast.is_some_and(|toast| toast == 0 || then.toast != Some(toast))
}

/// Whether a table with no TOAST table has a new file, for which only a TRUNCATE in the stream can account.
fn has_unexplained_rewrite(before: &Fingerprint, after: &Fingerprint) -> bool {
    before.leaves.iter().any(|then| after.leaf(then.oid).is_some_and(|now| may_have_been_unlogged(then, now)))
}

/// What is unknown on either side, as in a zone of format 1, is no difference.
fn differ<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one != other)
}

/// Whether files written with the earlier kind can be read as the new one.
fn holds(kind: ColumnKind, earlier: ColumnKind) -> bool {
    match (kind, earlier) {
        (ColumnKind::Decimal { scale, .. }, ColumnKind::Decimal { scale: same, .. }) => scale == same,
        _ => kind == earlier,
    }
}

/// The id of each column in a relation message, for a transaction that commits at `commit`. None if they are unknown.
pub fn identify(followed: &TrackedTable, relation: &Relation, commit: Position) -> Option<Vec<ColumnId>> {
    let latest = &followed.fingerprint;
    let base = followed.schema_transition_at(commit).map(|unsettled| &unsettled.before);
    let layout = |fingerprint: &Fingerprint| match fingerprint.leaf(relation.oid) {
        Some(member) => Some(member.layout.clone()),
        // A publication may send a partition's rows as its root's.
        None => (relation.oid == followed.table.source_id)
            .then(|| fingerprint.attributes.iter().map(|attribute| attribute.id).collect()),
    };
    let (now, count) = (layout(latest)?, relation.columns.len());
    let ids = match base.and_then(layout) {
        Some(then) if (then.len()..=now.len()).contains(&count) => now[..count].to_vec(),
        Some(then) if then.len() == count => then,
        _ if now.len() == count => now,
        _ => return None,
    };
    let agrees = ids.iter().zip(&relation.columns).all(|(&id, column)| {
        let mut forms = [Some(latest), base].into_iter().filter_map(|fingerprint| fingerprint?.attribute(id));
        let identifies = column.in_identity || !(followed.table.key.is_empty() || followed.table.key.contains(&id));
        identifies
            && forms.any(|form| {
                (form.type_oid, form.type_modifier) == (column.type_oid, column.type_modifier)
                    && (base.is_some() || form.name.as_bytes() == column.name)
            })
    });
    agrees.then_some(ids)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{model::SchemaTransition, source::postgres::stream::pgoutput::RelationColumn};

    pub fn fingerprint(ids: &[ColumnId], last_attribute: ColumnId, filenode: u32) -> Fingerprint {
        let attribute = |&id| Attribute {
            id,
            name: format!("c{id}"),
            type_oid: 23,
            type_modifier: -1,
            version: 1,
            ..Default::default()
        };
        let name = TableName::new("public", "t");
        let member = Leaf {
            oid: 1,
            name,
            filenode,
            attachments: vec![],
            publication: Some(1),
            primary_key: None,
            key_index: None,
            schema_membership: None,
            toast: None,
            layout: ids.into(),
        };
        Fingerprint {
            attributes: ids.iter().map(attribute).collect(),
            last_attribute,
            leaves: vec![member],
            ..Default::default()
        }
    }

    pub fn followed(fingerprint: Fingerprint, before: Option<Fingerprint>) -> TrackedTable {
        let mut table = Table::sample(&[ColumnKind::Int32; 9], 1);
        table.columns.retain(|column| fingerprint.attribute(column.id).is_some());
        let unsettled = before.map(|before| SchemaTransition { before, until: Position(100) });
        TrackedTable {
            requested_target: table.target.clone(),
            table: table.into(),
            fingerprint,
            since: Position(0),
            ends: None,
            dropped: false,
            schema_transition: unsettled,
            options: Default::default(),
            restarted: None,
            loading_stopped: false,
            rewritten_before: None,
        }
    }

    fn reloads(after: Fingerprint) -> bool {
        reloads_at(&followed(fingerprint(&[1, 2, 3], 3, 1), None), Position(0), after)
    }

    fn reloads_at(old: &TrackedTable, reached: Position, after: Fingerprint) -> bool {
        let new = followed(after.clone(), None).table;
        let now = DiscoveredTable { fingerprint: after, streams_truncates: true, ..Default::default() };
        resync_reason(old, reached, &new, &now).is_some()
    }

    fn relation(names: &[&str]) -> Relation {
        let column = |name: &&str| RelationColumn {
            name: name.as_bytes().into(),
            in_identity: true,
            type_oid: 23,
            type_modifier: -1,
        };
        Relation { oid: 1, columns: names.iter().map(column).collect() }
    }

    #[test]
    fn adding_or_dropping_or_vacuuming_applies_in_place() {
        assert!(!reloads(fingerprint(&[1, 2, 3, 4], 4, 1)));
        assert!(!reloads(fingerprint(&[1, 3], 3, 1)));
        assert!(!reloads(fingerprint(&[1, 2, 3], 3, 2)));
    }

    #[test]
    fn what_the_stream_cannot_tell_apart_reloads() {
        assert!(reloads(fingerprint(&[1, 2, 4], 4, 1)), "dropped and added");
        assert!(reloads(fingerprint(&[1, 2, 3], 4, 1)), "came and went");
        assert!(reloads(fingerprint(&[1, 2, 3, 4], 4, 2)), "added with a rewrite");
    }

    #[test]
    fn a_drop_applies_in_place_once_the_stream_has_passed_the_addition_before_it() {
        let added = followed(fingerprint(&[1, 2, 3, 4], 4, 1), Some(fingerprint(&[1, 2, 3], 3, 1)));
        assert!(reloads_at(&added, Position(99), fingerprint(&[1, 2, 3], 4, 1)));
        assert!(!reloads_at(&added, Position(100), fingerprint(&[1, 2, 3], 4, 1)));
    }

    #[test]
    fn an_older_message_is_read_by_its_count_until_the_change_is_passed() {
        let dropped = followed(fingerprint(&[1, 3], 3, 1), Some(fingerprint(&[1, 2, 3], 3, 1)));
        assert_eq!(identify(&dropped, &relation(&["c1", "c2", "old"]), Position(99)), Some(vec![1, 2, 3]));
        assert_eq!(identify(&dropped, &relation(&["c1", "c3"]), Position(99)), Some(vec![1, 3]));
        assert_eq!(identify(&dropped, &relation(&["c1", "c2", "c3"]), Position(100)), None);
        assert_eq!(identify(&dropped, &relation(&["c1", "renamed"]), Position(100)), None);
    }
}
