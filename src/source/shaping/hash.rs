//! Hashes a value's text form with SHA-256 or HMAC-SHA-256, and prints the hash as lower-case hex.

use ring::{digest, hmac};

use crate::model::{Column, Error, Hashing, Plan, Reason, Result, Secret, Table};

/// The hasher of each column of a table that has a `hash` rule.
#[derive(Clone)]
pub struct ColumnHashers(Vec<Option<Hasher>>);

impl ColumnHashers {
    /// Fails with `TableChanged` if a hash key was replaced and the table has not been resynced with the new one yet.
    pub fn new(table: &Table, plan: &Plan) -> Result<Self> {
        let key_changed = || {
            let cause = format!("A hash key of {} changed", table.name);
            Error::new(Reason::TableChanged, cause, "Tailrace will resync the table.")
        };
        let hasher_of = |column: &Column| {
            let hashing = table.shaping.hashing(column.id);
            hashing.map(|hashing| Hasher::find(hashing, plan).ok_or_else(key_changed)).transpose()
        };
        table.columns.iter().map(hasher_of).collect::<Result<_>>().map(Self)
    }

    /// Hashes a value's text form, or returns None if the column at this index is not hashed.
    #[inline]
    pub fn hash(&self, index: usize, text: &[u8]) -> Option<String> {
        self.0[index].as_ref().map(|hasher| hasher.hex(text))
    }
}

#[derive(Clone)]
pub struct Hasher(Option<hmac::Key>);

impl Hasher {
    pub fn new(key: Option<&Secret>) -> Self {
        Self(key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes())))
    }

    /// Finds the key that `hashing` stands for. None if the plan does not have it.
    pub fn find(hashing: &Hashing, plan: &Plan) -> Option<Self> {
        let rules = plan.tables.iter().flat_map(|table| &table.shaping.columns);
        let keys = rules.filter_map(|rule| rule.hash.as_ref()?.key.as_ref());
        [None].into_iter().chain(keys.map(Some)).map(Self::new).find(|hasher| hasher.hashing() == *hashing)
    }

    /// What the File Zone stores to recognise this key without revealing it.
    pub fn hashing(&self) -> Hashing {
        match self.0 {
            Some(_) => Hashing::Keyed(self.hex(b"\0which key")[..16].into()),
            None => Hashing::Plain,
        }
    }

    pub fn hex(&self, text: &[u8]) -> String {
        match &self.0 {
            Some(key) => hex(hmac::sign(key, text).as_ref()),
            None => hex(digest::digest(&digest::SHA256, text).as_ref()),
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}
