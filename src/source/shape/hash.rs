//! SHA-256 and HMAC-SHA-256 of a text form, as lower-case hex.

use ring::{digest, hmac};

use crate::model::{Hashing, Plan, Secret};

#[derive(Clone)]
pub struct Hasher(Option<hmac::Key>);

impl Hasher {
    pub fn new(key: Option<&Secret>) -> Self {
        Self(key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes())))
    }

    /// None if the plan no longer has that key.
    pub fn find(hashing: &Hashing, plan: &Plan) -> Option<Self> {
        let rules = plan.tables.iter().flat_map(|table| &table.shaping.columns);
        let keys = rules.filter_map(|rule| rule.hash.as_ref()?.key.as_ref());
        [None].into_iter().chain(keys.map(Some)).map(Self::new).find(|hasher| hasher.hashing() == *hashing)
    }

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

pub fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}
