//! Turns messages into each table's rows, and knows where transactions end. No I/O.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{
    Buffer,
    labels::Labels,
    pgoutput::{self, Datum, Message, Old, Relation, Tuple},
};
use crate::{
    model::{
        ChangeMetadata, ColumnId, Generation, PARTITION_COLUMN, Position, Result, Table, TrackedTable, Truncates,
        large_rows,
    },
    source::{drift, garbled, tracker::Tracker},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Taken,
    /// The message has columns that the last survey did not show. Survey, and offer it again.
    Unknown,
}

pub struct Decoder {
    pub tracker: Tracker,
    /// Every commit before this has been read.
    pub reached: Position,
    /// The last survey showed what was committed before this.
    surveyed: Position,
    /// A relation was described after that, which may hide a change that only the catalog shows.
    suspicious: bool,
    recent_transaction: i64,
    transaction: Option<ChangeMetadata>,
    relations: HashMap<u32, Relation>,
    /// None for a relation whose rows are not wanted.
    bindings: HashMap<u32, Option<Binding>>,
    buffers: HashMap<Generation, Buffer>,
    /// Buffers whose table has since changed its columns.
    sealed: Vec<Buffer>,
    bytes: usize,
    /// The last two relations that were described since the last change.
    described: [Option<u32>; 2],
    /// Text comes in the source's own encoding, of which only ASCII is sure to be UTF-8.
    pub is_unconverted: bool,
}

struct Binding {
    followed: Arc<TrackedTable>,
    places: Vec<Option<usize>>,
    width: usize,
    /// The value of `__partition`, which is added to each row of a table that has it.
    partition: Option<String>,
    labels: Labels,
}

impl Decoder {
    pub fn new(tracker: Tracker, reached: Position) -> Self {
        Self {
            tracker,
            reached,
            surveyed: Position(0),
            suspicious: false,
            recent_transaction: 0,
            transaction: None,
            relations: HashMap::new(),
            bindings: HashMap::new(),
            buffers: HashMap::new(),
            sealed: Vec::new(),
            bytes: 0,
            described: [None; 2],
            is_unconverted: false,
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Of the transaction that is being read.
    pub fn commit_position(&self) -> Option<Position> {
        self.transaction.map(|stamp| stamp.position)
    }

    /// Of the transaction that is being read.
    pub fn commit_time_ms(&self) -> Option<i64> {
        self.transaction.map(|stamp| stamp.time_ms)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// No batch may commit while this holds.
    pub fn needs_survey(&self) -> bool {
        self.suspicious || self.tracker.has_stale() || self.tracker.has_unexplained_rewrite(self.reached)
    }

    /// To be called once the tracker has absorbed a survey.
    pub fn surveyed(&mut self, from: Position, recent_transaction: i64) {
        (self.surveyed, self.suspicious, self.recent_transaction) = (from, false, recent_transaction);
        self.bindings.clear();
        let outdated = |_: &Generation, buffer: &mut Buffer| {
            self.tracker.get(&buffer.table.name).is_none_or(|followed| !Arc::ptr_eq(&followed.table, &buffer.table))
        };
        self.sealed.extend(self.buffers.extract_if(outdated).map(|(_, buffer)| buffer));
    }

    /// Changes of this generation were lost.
    pub fn spoil(&mut self, table: &Table, why: String) {
        if self.tracker.get(&table.name).is_some_and(|followed| followed.table.generation == table.generation) {
            self.tracker.spoil(&table.name, why);
            self.bindings.clear();
        }
    }

    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        self.bytes = 0;
        self.sealed.drain(..).chain(self.buffers.drain().map(|(_, buffer)| buffer)).collect()
    }

    /// The server has sent all that commits before `end`.
    pub fn caught_up(&mut self, end: Position) {
        if !self.in_transaction() {
            self.reached = self.reached.max(end);
        }
    }

    /// `surveyed` says that this message was answered with [`Step::Unknown`] before.
    pub fn take(&mut self, bytes: &[u8], surveyed: bool) -> Result<Step> {
        match (pgoutput::parse(bytes).ok_or_else(|| garbled("a pgoutput message is malformed"))?, self.transaction) {
            (Message::Begin { commit, time_ms, xid }, None) => {
                let distance = xid.wrapping_sub(self.recent_transaction as u32) as i32;
                let transaction = Some(self.recent_transaction + i64::from(distance));
                self.transaction = Some(ChangeMetadata { transaction, order: 0, position: commit, time_ms });
            }
            (Message::Commit { end }, Some(_)) => {
                self.transaction = None;
                self.caught_up(end);
            }
            (Message::Relation(relation), Some(stamp)) => {
                self.suspicious |= stamp.position >= self.surveyed && self.tracker.following(relation.oid).is_some();
                self.bindings.remove(&relation.oid);
                self.described = [self.described[1], Some(relation.oid)];
                self.relations.insert(relation.oid, relation);
            }
            // The slot may stand before the zone, and then repeats what is already captured.
            (Message::Change { .. } | Message::Truncate(_), Some(stamp)) if stamp.position < self.reached => {
                self.described = [None; 2]
            }
            (Message::Change { oid, old, new }, Some(stamp)) => return self.change(oid, (old, new), stamp, surveyed),
            (Message::Truncate(oids), Some(stamp)) => self.truncate(&oids, stamp),
            (Message::Other, _) => {}
            _ => return Err(garbled("a pgoutput message is out of place")),
        }
        Ok(Step::Taken)
    }

    /// Takes the first bytes of a message that is too large to hold.
    pub fn take_oversized(&mut self, head: &[u8]) -> Result<()> {
        let change = pgoutput::changed_relation(head).zip(self.commit_position());
        let (oid, commit) = change.ok_or_else(|| garbled("a very large message is not a change"))?;
        let wanted = self
            .tracker
            .following(oid)
            .filter(|followed| followed.is_active() && commit >= followed.since.max(self.reached));
        if let Some(table) = wanted.map(|followed| followed.table.clone()) {
            self.spoil(&table, format!("a change was larger than the limit of {} MiB", large_rows::row_limit() >> 20));
        }
        Ok(())
    }

    fn change(
        &mut self,
        oid: u32,
        (old, new): (Option<Old>, Option<Tuple>),
        stamp: ChangeMetadata,
        surveyed: bool,
    ) -> Result<Step> {
        if !self.bindings.contains_key(&oid) && self.bind(oid, stamp.position, surveyed)? == Step::Unknown {
            return Ok(Step::Unknown);
        }
        let Some(Some(binding)) = self.bindings.get(&oid) else {
            self.described = [None; 2];
            return Ok(Step::Taken);
        };
        let (mut old, mut new) = (old, new);
        let old_tuple = old.as_mut().map(|old| &mut old.tuple).filter(|old| new.is_none() || !old.is_empty());
        let mut tuples = [old_tuple, new.as_mut()];
        if tuples.iter().flatten().any(|tuple| tuple.len() != binding.width) {
            return Err(garbled("a row does not have its table's columns"));
        }
        let followed = &binding.followed;
        let doubt = self.doubt(binding, oid, tuples.iter().flatten().map(|tuple| tuple.as_slice()));
        if let Some(why) = doubt.filter(|_| followed.is_active()) {
            if stamp.position >= self.surveyed && !surveyed {
                return Ok(Step::Unknown);
            }
            self.spoil(&followed.table.clone(), why.into());
            return Ok(Step::Taken);
        }
        self.described = [None; 2];
        if let Some(partition) = &binding.partition {
            tuples.iter_mut().flatten().for_each(|tuple| tuple.push(Datum::Text(partition.as_bytes())));
        }
        let writer = Writer { buffers: &mut self.buffers, tracker: &mut self.tracker, bytes: &mut self.bytes };
        if !writer.write(followed, stamp, |buffer, stamp| buffer.change(&binding.places, old, new, stamp)) {
            self.bindings.clear();
        }
        Ok(Step::Taken)
    }

    /// Why a change cannot be trusted, as far as the last survey shows.
    fn doubt<'a>(
        &self,
        binding: &Binding,
        oid: u32,
        mut tuples: impl Iterator<Item = &'a [Datum<'a>]> + Clone,
    ) -> Option<&'static str> {
        let fingerprint = &binding.followed.fingerprint;
        let is_ascii =
            |tuple: &[Datum]| tuple.iter().all(|datum| !matches!(datum, Datum::Text(text) if !text.is_ascii()));
        // Rows that are published as their root's follow a description of the root and then of their partition.
        let is_from_stranger = match self.described {
            [Some(root), Some(partition)] if root == oid => {
                fingerprint.leaf(root).or(fingerprint.leaf(partition)).is_none()
            }
            _ => false,
        };
        if is_from_stranger {
            Some("it had a partition that is gone")
        } else if self.is_unconverted && !tuples.clone().all(is_ascii) {
            Some("a transaction that changed it has text with no UTF-8 form")
        } else if !tuples.all(|tuple| binding.labels.are_known_in(tuple)) {
            Some("an enum label was renamed after it was written")
        } else {
            None
        }
    }

    fn bind(&mut self, oid: u32, commit: Position, surveyed: bool) -> Result<Step> {
        let relation = self.relations.get(&oid).ok_or_else(|| garbled("a row came before its table's description"))?;
        let Some(followed) = self.tracker.following(oid).cloned() else {
            self.bindings.insert(oid, None);
            return Ok(Step::Taken);
        };
        if commit < followed.since {
            return Ok(Step::Taken);
        }
        let binding = drift::identify(&followed, relation, commit).map(|ids| {
            let columns = followed.table.streamed_columns();
            let place = |own: &ColumnId| ids.iter().chain([&PARTITION_COLUMN]).position(|id| id == own);
            let attributes = columns.iter().filter_map(|id| place(id).zip(followed.fingerprint.attribute(*id)));
            Binding {
                places: columns.iter().map(place).collect(),
                width: ids.len(),
                partition: columns.contains(&PARTITION_COLUMN).then(|| oid.to_string()),
                labels: Labels::new(attributes),
                followed: followed.clone(),
            }
        });
        if binding.is_none() && followed.is_active() {
            if commit >= self.surveyed && !surveyed {
                return Ok(Step::Unknown);
            }
            self.tracker
                .spoil(&followed.table.name, "its columns changed in a way that the stream does not explain".into());
        }
        self.bindings.insert(oid, binding);
        Ok(Step::Taken)
    }

    fn truncate(&mut self, oids: &[u32], stamp: ChangeMetadata) {
        self.described = [None; 2];
        let mut tables: Vec<_> = oids.iter().filter_map(|&oid| self.tracker.following(oid)).cloned().collect();
        tables.sort_by_key(|followed| followed.table.generation);
        tables.dedup_by_key(|followed| followed.table.generation);
        for followed in tables.iter().filter(|followed| stamp.position >= followed.since) {
            let table = &followed.table;
            self.tracker.note_truncate(&table.name, stamp.position, self.surveyed);
            if oids.contains(&table.source_id)
                || followed.fingerprint.leaves.iter().all(|member| oids.contains(&member.oid))
            {
                let writer = Writer { buffers: &mut self.buffers, tracker: &mut self.tracker, bytes: &mut self.bytes };
                writer.write(followed, stamp, Buffer::truncate);
            } else if table.loading.truncates == Truncates::Apply {
                self.tracker.spoil(&table.name, "some of its partitions were truncated".into());
            }
        }
        self.bindings.clear();
    }
}

/// The parts of a [`Decoder`] that a row changes.
struct Writer<'a> {
    buffers: &'a mut HashMap<Generation, Buffer>,
    tracker: &'a mut Tracker,
    bytes: &'a mut usize,
}

impl Writer<'_> {
    /// False if the table turned stale instead.
    fn write(
        self,
        followed: &TrackedTable,
        mut stamp: ChangeMetadata,
        rows: impl FnOnce(&mut Buffer, &mut ChangeMetadata) -> Result<(), String>,
    ) -> bool {
        let table = &followed.table;
        if followed.ends.is_some_and(|end| stamp.position >= end) {
            return true;
        }
        let buffer = self.buffers.entry(table.generation).or_insert_with(|| Buffer::new(table.clone(), stamp.time_ms));
        let before = buffer.bytes();
        stamp.order = self.tracker.next_order;
        if let Err(why) = rows(buffer, &mut stamp) {
            self.buffers.remove(&table.generation);
            self.tracker.spoil(&table.name, why);
            return false;
        }
        *self.bytes += buffer.bytes() - before;
        self.tracker.next_order = stamp.order;
        true
    }
}
