//! Turns pgoutput's messages into the changes of tracked tables. No I/O.
//!
//! The stream shows the past and the catalog the present, so a row may have columns that the last discovery did not
//! show. The decoder then asks for a discovery, once. If the row still cannot be matched to known columns, its table is
//! resynced: a value is never put in a column by guessing.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{
    enum_labels::Labels,
    pgoutput::{self, Datum, Message, Old, Relation, Tuple},
};
use crate::{
    model::{
        BadValue, ChangeMetadata, ColumnId, ColumnKind, PARTITION_COLUMN, Position, Result, TrackedTable, Truncates,
        Value, large_rows,
    },
    postgres::binary,
    source::{
        postgres::{drift, protocol_error, visibility::CatalogSnapshot},
        stream::{Change, ChangeSink, Next, OldRow, SourceRow},
    },
};

#[derive(Default)]
pub struct Decoder {
    pub transaction: Option<ChangeMetadata>,
    /// The transactions whose schema changes the last discovery showed.
    discovered: CatalogSnapshot,
    /// A relation was described in a transaction that the last discovery did not see. That may be the only sign of a
    /// change in the catalog.
    pub suspects_schema_change: bool,
    relations: HashMap<u32, Relation>,
    /// By OID. None for a relation whose rows are not wanted.
    bindings: HashMap<u32, Option<Binding>>,
    /// The last two relations that were described since the last change.
    last_described: [Option<u32>; 2],
    /// Text comes in the source's own encoding, so only ASCII can be trusted.
    pub is_unconverted: bool,
}

/// How the tuples of one relation map to the columns of a tracked table.
struct Binding {
    tracked: Arc<TrackedTable>,
    /// For each of the table's streamed columns, its index in a tuple. None if the relation is older than the column.
    tuple_indexes: Vec<Option<usize>>,
    /// The same for the key's columns.
    key_tuple_indexes: Vec<usize>,
    tuple_width: usize,
    /// The value of `__partition`, which is appended to each tuple of a table that has that column.
    partition: Option<String>,
    labels: Labels,
    /// From this commit on, the relation no longer belongs to the table.
    until: Position,
}

/// Where a row's transaction stands.
#[derive(Clone, Copy)]
struct RowContext {
    metadata: ChangeMetadata,
    /// Another discovery could explain the row, since the last one may be older than the transaction.
    may_discover: bool,
}

impl Decoder {
    pub fn after_discovery(&mut self, snapshot: CatalogSnapshot) {
        self.discovered = snapshot;
        self.suspects_schema_change = false;
        self.bindings.clear();
    }

    /// No message may be decoded until this holds, because only a discovery supplies the epoch of transaction ids.
    pub fn has_seen_discovery(&self) -> bool {
        self.discovered.position != Position::START
    }

    /// Takes note that the server has sent every transaction that commits before `end`.
    pub fn advance(&self, end: Position, sink: &mut dyn ChangeSink) {
        if self.transaction.is_none() {
            sink.advance(end);
        }
    }

    /// After [`Next::Discover`] the same message must be given again, with `is_after_discovery`.
    pub fn decode(&mut self, bytes: &[u8], is_after_discovery: bool, sink: &mut dyn ChangeSink) -> Result<Next> {
        let message = pgoutput::parse(bytes).ok_or_else(|| protocol_error("a pgoutput message is malformed"))?;
        match (message, self.transaction) {
            (Message::Begin { commit, time_us, xid }, None) => {
                // The stream's ids have 32 bits, so each takes its epoch from a recent id.
                let distance = xid.wrapping_sub(self.discovered.xmax as u32) as i32;
                let transaction = Some(self.discovered.xmax + i64::from(distance));
                self.transaction = Some(ChangeMetadata { transaction, order: 0, position: commit, time_us });
            }
            (Message::Commit { end }, Some(_)) => {
                self.transaction = None;
                sink.advance(end);
                return Ok(Next::TransactionEnded);
            }
            (Message::Relation(relation), Some(metadata)) => {
                if !self.discovered.has_seen(metadata) && sink.table_for(relation.oid).is_some() {
                    self.suspects_schema_change = true;
                }
                self.bindings.remove(&relation.oid);
                self.last_described = [self.last_described[1], Some(relation.oid)];
                self.relations.insert(relation.oid, relation);
            }
            // The slot may be behind the zone, and then repeats changes that are already captured.
            (Message::Change { .. } | Message::Truncate(_), Some(metadata)) if metadata.position < sink.reached() => {
                self.last_described = [None; 2];
            }
            (Message::Change { oid, old, new }, Some(metadata)) => {
                let may_discover = !is_after_discovery && !self.discovered.has_seen(metadata);
                return self.decode_change(oid, old, new, RowContext { metadata, may_discover }, sink);
            }
            (Message::Truncate(oids), Some(metadata)) => self.decode_truncate(&oids, metadata, sink),
            (Message::Other, _) => {}
            _ => return Err(protocol_error("a pgoutput message is out of place")),
        }
        Ok(Next::Decoded)
    }

    /// Resyncs the table of a change that is too large to hold. `head` is the start of its message.
    pub fn skip_oversized(&mut self, head: &[u8], sink: &mut dyn ChangeSink) -> Result<()> {
        let change = pgoutput::changed_relation(head).zip(self.transaction);
        let (oid, metadata) = change.ok_or_else(|| protocol_error("a very large message is not a change"))?;
        let is_wanted = |tracked: &&Arc<TrackedTable>| {
            tracked.is_active() && metadata.position >= tracked.captured_from.max(sink.reached())
        };
        if let Some(table) = sink.table_for(oid).filter(is_wanted).map(|tracked| tracked.table.clone()) {
            let limit = large_rows::row_limit() >> 20;
            sink.mark_for_resync(&table, format!("a change was larger than the limit of {limit} MiB"));
            self.bindings.clear();
        }
        Ok(())
    }

    fn decode_change(
        &mut self,
        oid: u32,
        old: Option<Old>,
        new: Option<Tuple>,
        context: RowContext,
        sink: &mut dyn ChangeSink,
    ) -> Result<Next> {
        let has_ended = |binding: &Binding| context.metadata.position >= binding.until;
        if self.bindings.get(&oid).is_none_or(|binding| binding.as_ref().is_some_and(has_ended)) {
            self.bindings.remove(&oid);
            if self.bind(oid, context, sink)? == Next::Discover {
                return Ok(Next::Discover);
            }
        }
        let Some(Some(binding)) = self.bindings.get(&oid) else {
            self.last_described = [None; 2];
            return Ok(Next::Decoded);
        };
        // Binding them again shortens their lifetime to that of `binding`, which may add a value to them.
        let (mut old, mut new) = (old, new);
        let sent_old_tuple = old.as_mut().map(|old| &mut old.tuple).filter(|old| new.is_none() || !old.is_empty());
        let mut tuples = [sent_old_tuple, new.as_mut()];
        if tuples.iter().flatten().any(|tuple| tuple.len() != binding.tuple_width) {
            return Err(protocol_error("a row does not have its table's columns"));
        }
        let distrust = self.reason_to_distrust(binding, oid, tuples.iter().flatten().map(|tuple| tuple.as_slice()));
        if let Some(reason) = distrust.filter(|_| binding.tracked.is_active()) {
            if context.may_discover {
                return Ok(Next::Discover);
            }
            sink.mark_for_resync(&binding.tracked.table, reason.into());
            self.bindings.clear();
            return Ok(Next::Decoded);
        }
        self.last_described = [None; 2];
        if let Some(partition) = &binding.partition {
            tuples.iter_mut().flatten().for_each(|tuple| tuple.push(Datum::Text(partition.as_bytes())));
        }
        binding.deliver(old, new, context.metadata, sink);
        Ok(Next::Decoded)
    }

    /// Why a change cannot be trusted, as far as the last discovery shows.
    fn reason_to_distrust<'a>(
        &self,
        binding: &Binding,
        oid: u32,
        mut tuples: impl Iterator<Item = &'a [Datum<'a>]> + Clone,
    ) -> Option<&'static str> {
        let fingerprint = &binding.tracked.fingerprint;
        let is_ascii =
            |tuple: &[Datum]| tuple.iter().all(|datum| !matches!(datum, Datum::Text(text) if !text.is_ascii()));
        // A row that is published as its root's follows a description of the root and then one of its partition.
        let is_from_unknown_partition = match self.last_described {
            [Some(root), Some(partition)] if root == oid => {
                fingerprint.leaf(root).or(fingerprint.leaf(partition)).is_none()
            }
            _ => false,
        };
        if is_from_unknown_partition {
            Some("it had a partition that no longer exists")
        } else if self.is_unconverted && !tuples.clone().all(is_ascii) {
            Some("a transaction that changed it has text with no UTF-8 form")
        } else if !tuples.all(|tuple| binding.labels.are_known_in(tuple)) {
            Some("an enum label was renamed after it was written")
        } else {
            None
        }
    }

    /// Decides what becomes of a relation's rows, until it is described again or the next discovery.
    fn bind(&mut self, oid: u32, context: RowContext, sink: &mut dyn ChangeSink) -> Result<Next> {
        let undescribed = || protocol_error("a row came before its table's description");
        let relation = self.relations.get(&oid).ok_or_else(undescribed)?;
        let commit = context.metadata.position;
        let Some(tracked) = sink.former_table_of(oid, commit).or(sink.table_for(oid)).cloned() else {
            self.bindings.insert(oid, None);
            return Ok(Next::Decoded);
        };
        // This row is in a snapshot. A later one may not be, so nothing is decided yet.
        if !is_captured(&tracked, oid, commit) {
            return Ok(Next::Decoded);
        }
        // A partition is described again once it is detached. Its rows from then on must not reach the table.
        if oid != tracked.table.source_id && self.suspects_schema_change && context.may_discover {
            return Ok(Next::Discover);
        }
        let column_ids = drift::identify(&tracked, relation, commit);
        if column_ids.is_none() && tracked.is_active() {
            if context.may_discover {
                return Ok(Next::Discover);
            }
            sink.mark_for_resync(&tracked.table, "its columns changed in a way that the log does not explain".into());
        }
        self.bindings.insert(oid, column_ids.map(|ids| Binding::new(tracked, oid, &ids)));
        Ok(Next::Decoded)
    }

    fn decode_truncate(&mut self, oids: &[u32], metadata: ChangeMetadata, sink: &mut dyn ChangeSink) {
        self.last_described = [None; 2];
        let mut tables: Vec<_> = oids.iter().filter_map(|&oid| sink.table_for(oid)).cloned().collect();
        tables.sort_by_key(|tracked| tracked.table.generation);
        tables.dedup_by_key(|tracked| tracked.table.generation);
        for tracked in tables.iter().filter(|tracked| metadata.position >= tracked.captured_from) {
            let table = &tracked.table;
            sink.note_truncate(table, metadata.position);
            let is_truncated = |oid: &u32| oids.contains(oid) && is_captured(tracked, *oid, metadata.position);
            let partitions: Vec<_> = tracked.fingerprint.leaf_ids().filter(is_truncated).collect();
            let is_whole_table =
                oids.contains(&table.source_id) || partitions.len() == tracked.fingerprint.leaves.len();
            // The target may have rows of dropped partitions, and those must stay.
            let may_have_kept_rows = table.has_kept_partitions()
                || table.ignores_dropped_partitions() && tracked.fingerprint.leaf(table.source_id).is_none();
            if is_whole_table && (!may_have_kept_rows || table.loading.truncates == Truncates::Ignore) {
                sink.add(tracked, metadata, Change::Truncate);
            } else if table.loading.truncates == Truncates::Apply {
                let partitions = if is_whole_table { tracked.fingerprint.leaf_ids().collect() } else { partitions };
                sink.truncate_partitions(table, partitions, metadata.position);
            }
        }
        self.bindings.clear();
    }
}

/// Whether the table wants a change of this relation. If not, a snapshot has its effect.
fn is_captured(tracked: &TrackedTable, oid: u32, commit: Position) -> bool {
    commit >= tracked.captured_from && tracked.window_of(oid).is_none_or(|window| window.commits.contains(&commit))
}

impl Binding {
    /// `column_ids` are those of the relation's tuples.
    fn new(tracked: Arc<TrackedTable>, oid: u32, column_ids: &[ColumnId]) -> Self {
        let columns = tracked.table.streamed_columns();
        let index_of = |id: &ColumnId| column_ids.iter().chain([&PARTITION_COLUMN]).position(|own| own == id);
        let attributes = columns.iter().filter_map(|id| index_of(id).zip(tracked.fingerprint.attribute(*id)));
        Self {
            tuple_indexes: columns.iter().map(index_of).collect(),
            key_tuple_indexes: tracked.table.key.iter().filter_map(index_of).collect(),
            tuple_width: column_ids.len(),
            partition: columns.contains(&PARTITION_COLUMN).then(|| oid.to_string()),
            labels: Labels::new(attributes),
            until: tracked.window_of(oid).map_or(Position::MAX, |window| window.commits.end),
            tracked,
        }
    }

    fn deliver<'a>(
        &self,
        old: Option<Old<'a>>,
        mut new: Option<Tuple<'a>>,
        metadata: ChangeMetadata,
        sink: &mut dyn ChangeSink,
    ) {
        if let Some((old, new)) = old.as_ref().zip(new.as_mut()) {
            // The old row may hold an unchanged TOAST value. Such a value is never NULL, so a NULL means that it does
            // not.
            for (new, old) in new.iter_mut().zip(&old.tuple) {
                if *new == Datum::Unchanged && *old != Datum::Null {
                    *new = *old;
                }
            }
        }
        let row = |tuple| TupleRow { tuple, tuple_indexes: &self.tuple_indexes };
        match (&old, &new) {
            (None, Some(new)) => sink.add(&self.tracked, metadata, Change::Insert(&row(new))),
            (Some(Old { tuple, whole }), None) => {
                sink.add(&self.tracked, metadata, Change::Delete(OldRow { row: &row(tuple), is_whole: *whole }));
            }
            (Some(Old { tuple, whole }), Some(new)) => {
                // The server sends no old row when the key is unchanged, and the new row then has the old key.
                let old = if tuple.is_empty() { new } else { tuple };
                let key_changed =
                    !tuple.is_empty() && self.key_tuple_indexes.iter().any(|&index| old[index] != new[index]);
                let old = OldRow { row: &row(old), is_whole: *whole };
                sink.add(&self.tracked, metadata, Change::Update { old, new: &row(new), key_changed });
            }
            (None, None) => {}
        }
    }
}

struct TupleRow<'a> {
    tuple: &'a [Datum<'a>],
    /// As in [`Binding::tuple_indexes`].
    tuple_indexes: &'a [Option<usize>],
}

impl SourceRow for TupleRow<'_> {
    fn value<'a>(
        &'a self,
        index: usize,
        kind: ColumnKind,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Result<Value<'a>, BadValue>> {
        Some(match self.tuple[self.tuple_indexes[index]?] {
            Datum::Null => Ok(Value::Null),
            Datum::Unchanged => Ok(Value::Unchanged),
            Datum::Text(bytes) => Value::parse(kind, bytes, scratch),
            Datum::Binary(bytes) => binary::decode(kind, bytes, scratch),
        })
    }

    fn has_unchanged_values(&self) -> bool {
        self.tuple.contains(&Datum::Unchanged)
    }
}

#[cfg(test)]
mod tests;
