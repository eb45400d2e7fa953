//! The hashes of the source's matching rows that the target is not yet known to have. No I/O.
//!
//! Memory is bounded by working in rounds. Each round covers a range of the rows' identities, which shrinks until its
//! rows fit.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
};

use crate::{
    model::{ColumnKind, testing},
    verify::comparison::is_negative_zero,
};

/// A map of this many rows takes 25 MiB, and a few more rows would double that.
const MAX_ROWS: u64 = 917_000;

#[derive(Clone, Copy)]
pub struct RowHash {
    /// The hash of the key, or of the whole row if the table has no key.
    pub identity: u64,
    values: u64,
}

pub struct RowHasher {
    identities: RandomState,
    values: RandomState,
    /// The indexes of the columns that identify a row.
    identity: Vec<usize>,
    /// How the target stores each column.
    kinds: Vec<ColumnKind>,
}

impl RowHasher {
    pub fn new(key: Vec<usize>, kinds: Vec<ColumnKind>) -> Self {
        let identity = if key.is_empty() { (0..kinds.len()).collect() } else { key };
        Self { identities: RandomState::new(), values: RandomState::new(), identity, kinds }
    }

    pub fn hash(&self, row: &[Option<String>]) -> RowHash {
        let cell = |index: usize| {
            let text = row[index].as_deref();
            if is_negative_zero(self.kinds[index], text) { Some("0") } else { text }
        };
        RowHash {
            identity: self.identities.hash_one(Vec::from_iter(self.identity.iter().copied().map(cell))),
            values: self.values.hash_one(Vec::from_iter((0..self.kinds.len()).map(cell))),
        }
    }
}

/// How a row of the target relates to the source's matching rows.
#[derive(Debug, PartialEq)]
pub enum Counterpart {
    Equal,
    /// A matching row has its key, and other values.
    Different,
    None,
}

struct SourceRow {
    values: u64,
    /// How many copies are still to be found or written. Only a table without a key has more than one.
    missing: u64,
}

pub struct SourceRows {
    identities: RangeInclusive<u64>,
    rows: HashMap<u64, SourceRow>,
    max_rows: usize,
}

impl SourceRows {
    pub fn first_round() -> Self {
        let max_rows = testing::setting("RELOADED_ROWS").unwrap_or(MAX_ROWS) as usize;
        Self { identities: 0..=u64::MAX, rows: HashMap::new(), max_rows }
    }

    /// Returns an empty set for a range of the same size after this one, or `None` after the last round.
    pub fn next_round(self) -> Option<Self> {
        let (start, end) = self.identities.into_inner();
        let next = end.checked_add(1)?;
        Some(Self { identities: next..=next.saturating_add(end - start), rows: HashMap::new(), ..self })
    }

    pub fn covers(&self, row: RowHash) -> bool {
        self.identities.contains(&row.identity)
    }

    pub fn add(&mut self, row: RowHash) {
        if !self.covers(row) {
            return;
        }
        self.rows.entry(row.identity).or_insert(SourceRow { values: row.values, missing: 0 }).missing += 1;
        while self.rows.len() > self.max_rows {
            let (start, end) = (*self.identities.start(), *self.identities.end());
            let middle = start.midpoint(end);
            self.identities = start..=middle;
            // Removing rows in place would leave markers behind, which make the map grow.
            let kept: Vec<_> = self.rows.drain().filter(|(identity, _)| *identity <= middle).collect();
            self.rows.extend(kept);
        }
    }

    pub fn missing(&self) -> u64 {
        self.rows.values().map(|row| row.missing).sum()
    }

    /// Looks for a row of the target. An equal row of the source then no longer counts as missing.
    pub fn find(&mut self, row: RowHash) -> Counterpart {
        match self.rows.get(&row.identity).map(|own| own.values) {
            Some(values) if values != row.values => Counterpart::Different,
            Some(_) if self.take(row) => Counterpart::Equal,
            _ => Counterpart::None,
        }
    }

    pub fn has_identity_of(&self, row: RowHash) -> bool {
        self.rows.contains_key(&row.identity)
    }

    /// Returns whether a row of the source is missing from the target, and counts it as written.
    pub fn take(&mut self, row: RowHash) -> bool {
        let Some(own) = self.rows.get_mut(&row.identity).filter(|own| own.missing > 0) else { return false };
        own.missing -= 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_in_one_round_and_no_round_is_too_large() {
        let mut random = fastrand::Rng::with_seed(3);
        let identities = (0..1000).map(|_| random.u64(..)).chain([0, u64::MAX]);
        let rows: Vec<_> = identities.map(|identity| RowHash { identity, values: 0 }).collect();
        let (mut round, mut taken) = (Some(SourceRows { max_rows: 60, ..SourceRows::first_round() }), 0);
        while let Some(mut source) = round {
            rows.iter().for_each(|row| source.add(*row));
            assert!(source.missing() <= 60);
            taken += rows.iter().filter(|row| source.take(**row)).count();
            round = source.next_round();
        }
        assert_eq!(taken, rows.len());
    }

    #[test]
    fn each_copy_of_a_row_is_found_once() {
        let (row, mut source) = (RowHash { identity: 1, values: 1 }, SourceRows::first_round());
        source.add(row);
        source.add(row);
        assert_eq!(source.find(RowHash { values: 2, ..row }), Counterpart::Different);
        assert_eq!([(); 3].map(|()| source.find(row)), [Counterpart::Equal, Counterpart::Equal, Counterpart::None]);
        assert!(!source.take(row));
    }
}
