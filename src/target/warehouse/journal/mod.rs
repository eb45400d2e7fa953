//! A table in the warehouse that records positions and pending changes, and that fences earlier workers.
//!
//! Entries are only ever added, which every warehouse can do. Each connection is a new writer, whose first entry holds
//! the whole state, so whatever an earlier writer adds later counts for nothing.
//!
//! With transactions, each begins by swapping a token in one row, and fails if another writer has changed it. Without,
//! a new writer announces itself before it reads, and an old one looks for that after it has written. So either the
//! new one finds the entry and finishes what it says, or the old one finds the new one and does not begin.

mod state;

use std::{collections::BTreeMap, io::Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
pub use state::{Change, Pending, Segment, State, Step, Stored};

use super::{Heading, Session, dml::Dml};
use crate::model::{ColumnKind, Error, Reason, Result, TableName};

const FORMAT: i64 = 1;
/// The characters in one row. Redshift takes 65,535.
const PIECE: usize = 60_000;
const ENTRIES_BETWEEN_WHOLES: i64 = 200;
const NUMBERS: [&str; 6] = ["writer", "serial", "piece", "pieces", "whole", "version"];

pub struct Journal {
    session: Session,
    name: TableName,
    pub state: State,
    writer: i64,
    serial: i64,
    last_whole: i64,
    /// The `serial` of the row of writer 0.
    token: i64,
}

/// A journal's table as it was read.
#[derive(Default)]
struct Reading {
    state: State,
    last_writer: i64,
    has_token: bool,
}

impl Journal {
    /// Makes this the one writer.
    pub async fn claim(session: &Session, name: TableName) -> Result<Self> {
        let before = match read(session, &name).await? {
            Some(reading) => reading,
            None => {
                let numbers = NUMBERS.map(|name| Heading::new(name, ColumnKind::Int64));
                let columns = [&numbers[..], &[Heading::new("body", ColumnKind::Text)]].concat();
                let table = Dml { dialect: &*session.dialect, name: &name, columns: &columns, key: &[] };
                session.create(&name, &session.dialect.create(&table)).await.map(|()| Reading::default())?
            }
        };
        let writer = before.last_writer + fastrand::i64(1..1_000_000);
        let (state, token) = (State::default(), new_token());
        let mut journal = Self { session: session.clone(), name, state, writer, serial: 0, last_whole: 0, token };
        if journal.has_transactions() {
            let first = (!before.has_token).then(|| journal.insert([0, 0, 0, 1, 0], "superseded"));
            let statements: Vec<_> = first.into_iter().chain([journal.set_token(&token.to_string())]).collect();
            session.script(&statements).await?;
        } else {
            session.insist(&journal.insert([writer, 0, 0, 1, 0], "")).await?;
        }
        let now = read(session, &journal.name).await?.unwrap_or_default();
        if now.last_writer > writer {
            return Err(moved());
        }
        journal.state = now.state;
        journal.write_whole().await?;
        Ok(journal)
    }

    /// Another connection's journal.
    pub async fn peek(session: &Session, name: &TableName) -> Result<State> {
        Ok(read(session, name).await?.unwrap_or_default().state)
    }

    pub fn has_transactions(&self) -> bool {
        self.session.dialect.traits().transaction.is_some()
    }

    /// Adds an entry. With transactions, `statements` take effect with it or not at all; without, there are none.
    pub async fn write(&mut self, changes: Vec<Change>, statements: Vec<String>) -> Result<()> {
        if self.serial - self.last_whole >= ENTRIES_BETWEEN_WHOLES {
            self.write_whole().await?;
        }
        self.add(&changes, false, statements).await?;
        changes.into_iter().for_each(|change| self.state.apply(change));
        Ok(())
    }

    async fn write_whole(&mut self) -> Result<()> {
        self.add(&self.state.whole(), true, Vec::new()).await?;
        self.last_whole = self.serial;
        let ([writer, serial], own) = (["writer", "serial"].map(|name| self.session.dialect.ident(name)), self.writer);
        let older = format!("{writer} > 0 AND ({writer} < {own} OR {writer} = {own} AND {serial} < {})", self.serial);
        self.session.insist(&format!("DELETE FROM {} WHERE {older}", self.table())).await
    }

    async fn add(&mut self, changes: &[Change], whole: bool, statements: Vec<String>) -> Result<()> {
        self.serial += 1;
        let body = encode(changes)?;
        let pieces = body.len().div_ceil(PIECE);
        let insert = |piece: usize| {
            let text = &body[piece * PIECE..body.len().min((piece + 1) * PIECE)];
            self.insert([self.writer, self.serial, piece as i64, pieces as i64, whole.into()], text)
        };
        let inserts: Vec<_> = (0..pieces).map(insert).collect();
        let [writer, serial, body] = ["writer", "serial", "body"].map(|name| self.session.dialect.ident(name));
        if !self.has_transactions() {
            let written = async {
                for insert in &inserts {
                    self.session.insist(insert).await?;
                }
                self.session.number(&format!("SELECT max({writer}) FROM {}", self.table())).await
            };
            // The entry may be there, so this state cannot be trusted any more.
            let last = written.await.map_err(|error| Error { reason: Reason::Unreachable, ..error })?;
            return if last == self.writer { Ok(()) } else { Err(moved()) };
        }
        // No standard statement fails on a condition, but this cast does.
        let token = new_token();
        let checked = format!("CASE WHEN {serial} = {} THEN '{token}' ELSE {body} END", self.token);
        let guard = self.set_token(&self.session.dialect.cast(&checked, ColumnKind::Int64));
        match self.session.script(&[vec![guard], statements, inserts].concat()).await {
            Ok(()) => self.token = token,
            Err(error) if error.reason == Reason::Unreachable => return Err(error),
            Err(error) => {
                let found = format!("SELECT max({serial}) FROM {} WHERE {writer} = 0", self.table());
                return Err(if self.session.number(&found).await? == self.token { error } else { moved() });
            }
        }
        Ok(())
    }

    fn table(&self) -> String {
        self.session.dialect.table(&self.name)
    }

    fn set_token(&self, value: &str) -> String {
        let [writer, serial] = ["writer", "serial"].map(|name| self.session.dialect.ident(name));
        format!("UPDATE {} SET {serial} = {value} WHERE {writer} = 0", self.table())
    }

    fn insert(&self, numbers: [i64; 5], body: &str) -> String {
        let (numbers, body) = (numbers.map(|number| number.to_string()).join(", "), self.session.dialect.string(body));
        format!("INSERT INTO {} ({}) VALUES ({numbers}, {FORMAT}, {body})", self.table(), columns(&self.session))
    }
}

fn new_token() -> i64 {
    fastrand::i64(1..1 << 53)
}

fn columns(session: &Session) -> String {
    super::dialect::list(NUMBERS.iter().chain(&["body"]).map(|name| session.dialect.ident(name)))
}

/// None if there is no such table.
async fn read(session: &Session, name: &TableName) -> Result<Option<Reading>> {
    let rows = match session.query(&format!("SELECT {} FROM {}", columns(session), session.dialect.table(name))).await {
        Err(error) if error.reason == Reason::TableNotFound => return Ok(None),
        answer => answer?.rows().await?,
    };
    let unreadable = || {
        let remedy = "Drop that table, and set target.onExistingTable to Replace.";
        Error::new(Reason::TargetConflict, format!("A row of {name} in the target cannot be read"), remedy)
    };
    let (mut reading, mut entries) = (Reading::default(), BTreeMap::<_, BTreeMap<i64, String>>::new());
    for mut row in rows {
        let body = row.pop().flatten().unwrap_or_default();
        let numbers: Option<Vec<i64>> = row.iter().map(|number| number.as_ref()?.parse().ok()).collect();
        let Some(&[writer, serial, piece, pieces, whole, format]) = numbers.as_deref() else {
            return Err(unreadable());
        };
        if format > FORMAT {
            let cause = format!("{name} in the target has format {format}, and this Tailrace reads up to {FORMAT}");
            return Err(Error::new(Reason::NewerFormat, cause, "Run the newer version of Tailrace that wrote it."));
        }
        reading.last_writer = reading.last_writer.max(writer);
        reading.has_token |= writer == 0;
        if writer > 0 && serial > 0 {
            entries.entry((writer, serial, whole == 1, pieces)).or_default().insert(piece, body);
        }
    }
    entries.retain(|&(.., pieces), found| found.len() as i64 == pieces);
    let Some(&first) = entries.keys().rfind(|(_, _, whole, _)| *whole) else { return Ok(Some(reading)) };
    for (_, pieces) in entries.range(first..).filter(|((writer, ..), _)| *writer == first.0) {
        let changes = decode(&pieces.values().map(String::as_str).collect::<String>()).ok_or_else(unreadable)?;
        changes.into_iter().for_each(|change| reading.state.apply(change));
    }
    Ok(Some(reading))
}

/// JSON, deflated, in Base64: short, and safe in any literal.
fn encode(changes: &[Change]) -> Result<String> {
    let mut deflated = DeflateEncoder::new(Vec::new(), Compression::fast());
    deflated.write_all(&serde_json::to_vec(changes).map_err(Error::internal)?).map_err(Error::internal)?;
    Ok(BASE64_STANDARD.encode(deflated.finish().map_err(Error::internal)?))
}

fn decode(body: &str) -> Option<Vec<Change>> {
    let deflated = BASE64_STANDARD.decode(body).ok()?;
    serde_json::from_str(&std::io::read_to_string(DeflateDecoder::new(&deflated[..])).ok()?).ok()
}

pub fn moved() -> Error {
    Error::new(
        Reason::PositionMoved,
        "A position in the target is not where this worker left it",
        "Tailrace reads the positions again. If this repeats, another River has the same id.",
    )
}
