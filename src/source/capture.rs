//! The capture loop: reads the stream, watches the catalog, and cuts batches.
//!
//! The slot is confirmed only as far as a batch that is durable, and a batch ends only between transactions. A crash
//! before the manifest leaves orphan files and a slot that repeats the changes; a crash after it leaves a slot that is
//! behind the zone, and the next start asks for what follows the zone.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Source,
    publication::Publication,
    slot,
    stream::{Buffer, Decoder, Feed, Step},
    survey::Survey,
    tracker::{Outcome, Tracker},
    unless_silent,
};
use crate::{
    model::{
        Error, Lsn, Reason, Result, Stage, TableName,
        calendar::now_ms,
        testing::{self, crash_point},
    },
    postgres::{Explain, Session, Side, WalMessage},
    zone::{Draft, Entry, Urgency},
};

/// Progress through WAL that holds nothing for us is recorded no more often than this.
const IDLE_PROGRESS: Duration = Duration::from_secs(5);
/// How long an `Overwrite` table stays loaded before it is read again.
const OVERWRITE_REST: Duration = Duration::from_secs(60);

struct Capture {
    source: Source,
    session: Session,
    publication_version: u32,
    decoder: Decoder,
    /// The write in progress. It returns the batch so far, which is empty after a commit.
    writing: Option<AbortOnDropHandle<Result<Draft>>>,
    draft: Draft,
    spilled: bool,
    durable: watch::Sender<Lsn>,
    committed: Lsn,
    committed_at: Instant,
    /// The position of a survey that no batch has vouched for yet.
    surveyed: Option<Lsn>,
    survey_due: Instant,
    overwrite_due: Instant,
    batch_bytes: usize,
}

impl Source {
    pub async fn capture(&self) -> Result<()> {
        self.zone.settle().await?;
        self.zone.check_room(0, Urgency::Capture)?;
        let (plan, session) = (self.plan(), self.connect().await?);
        super::check::check_server(&session).await?;
        let mut replication = self.server()?.replicate(&self.application_name()).await?;
        let publication = Publication::read_or_create(&session, &plan).await?;
        publication.check_complete()?;
        let start = slot::open(self, &session, &mut replication, &publication).await?;

        let (durable, version, now) = (watch::Sender::new(start), session.version(), Instant::now());
        let mut feed =
            Feed::start(replication, version, (&slot::name(&plan), &publication.name), durable.subscribe()).await?;
        let mut capture = Capture {
            source: self.clone(),
            session,
            publication_version: publication.version,
            decoder: Decoder::new(Tracker::new(&self.zone.state()), start),
            writing: None,
            draft: Draft::default(),
            spilled: false,
            durable,
            committed: start,
            committed_at: now,
            surveyed: None,
            survey_due: now,
            overwrite_due: now,
            batch_bytes: testing::knob("BATCH_BYTES").unwrap_or(16 << 20) as usize,
        };
        capture.run(&mut feed).await
    }
}

impl Capture {
    async fn run(&mut self, feed: &mut Feed) -> Result<()> {
        let (mut requests, mut plans) = (self.source.board.requests().subscribe(), self.source.plans.clone());
        plans.mark_unchanged();
        loop {
            let wake = if self.decoder.in_transaction() { None } else { Some(self.between_transactions().await?) };
            tokio::select! {
                filled = feed.fill() => {
                    filled?;
                    self.drain(feed).await?;
                }
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
                written = async { self.writing.as_mut()?.await.into() }, if self.writing.is_some() => {
                    self.writing = None;
                    self.draft = Option::transpose(written).map_err(Error::internal)?.transpose()?.unwrap_or_default();
                }
                _ = requests.changed() => {}
                Ok(()) = plans.changed() => self.survey_due = Instant::now(),
            }
        }
    }

    async fn drain(&mut self, feed: &mut Feed) -> Result<()> {
        let was_empty = self.decoder.bytes() == 0;
        while let Some(message) = feed.buffered()? {
            let was_inside = self.decoder.in_transaction();
            match message {
                WalMessage::Keepalive { end, .. } => self.decoder.caught_up(end),
                WalMessage::Data(bytes) => {
                    if self.decoder.take(&bytes, false)? == Step::Unknown {
                        self.survey().await?;
                        self.decoder.take(&bytes, true)?;
                    }
                }
            }
            if self.decoder.in_transaction() {
                if self.decoder.bytes() >= self.batch_bytes + self.batch_bytes / 4 {
                    self.write(None).await?;
                }
            } else if was_inside {
                // Under load a read seldom ends between transactions, so every end is a chance.
                self.between_transactions().await?;
            }
        }
        if was_empty && self.decoder.bytes() > 0 {
            self.source.board.update(|facts| facts.uncaptured_since_ms = facts.uncaptured_since_ms.or(Some(now_ms())));
        }
        Ok(())
    }

    /// Surveys and commits if it is time to, and returns when it next may be.
    async fn between_transactions(&mut self) -> Result<Instant> {
        let (asked, reach) = {
            let requests = self.source.board.requests().borrow();
            (requests.survey || !requests.reloads.is_empty(), requests.reach)
        };
        let now = Instant::now();
        if asked || now >= self.survey_due {
            self.survey().await?;
        }
        let (flush_interval, reached) = (self.source.plans.borrow().flush_interval, self.decoder.reached);
        let urgent = self.spilled
            || self.decoder.bytes() >= self.batch_bytes
            || self.decoder.tracker.has_stale()
            || !self.decoder.tracker.entries.is_empty()
            || self.committed < reach && reach <= reached;
        let due = match self.decoder.bytes() {
            _ if urgent => now,
            0 if reached == self.committed => return Ok(self.survey_due),
            0 => self.committed_at + flush_interval.max(IDLE_PROGRESS),
            _ => self.committed_at + flush_interval,
        };
        if now < due {
            return Ok(due.min(self.survey_due));
        }
        if self.decoder.needs_survey() {
            self.survey().await?;
        }
        let mut entries = std::mem::take(&mut self.decoder.tracker.entries);
        entries.push(Entry::Captured { lsn: reached, next_order: self.decoder.tracker.next_order });
        (self.committed, self.committed_at) = (reached, now);
        self.write(Some(entries)).await?;
        Ok(self.survey_due)
    }

    /// Hands the rows in memory to a task, once the last has finished. With entries, that task commits the batch.
    async fn write(&mut self, entries: Option<Vec<Entry>>) -> Result<()> {
        if let Some(writing) = self.writing.take() {
            self.draft = writing.await.map_err(Error::internal)??;
        }
        self.spilled = entries.is_none();
        let commit = entries.map(|entries| Commit {
            entries,
            lsn: self.committed,
            surveyed: self.surveyed.take(),
            durable: self.durable.clone(),
        });
        let work = write(self.source.clone(), std::mem::take(&mut self.draft), self.decoder.take_buffers(), commit);
        self.writing = Some(AbortOnDropHandle::new(tokio::spawn(work)));
        Ok(())
    }

    async fn survey(&mut self) -> Result<()> {
        let (started, plan) = (Instant::now(), self.source.plan());
        self.take_requests(started);
        // Read before anything is published: a snapshot that is not done by now may miss a new partition.
        let unfinished: HashSet<TableName> = {
            let state = self.source.zone.state();
            state.tables.iter().filter(|(_, log)| log.snapshot_done().is_none()).map(|(name, _)| name.clone()).collect()
        };
        let survey = unless_silent(Survey::take(&self.session, &plan, &self.decoder.tracker.admissions)).await?;
        if survey.publication.version != self.publication_version {
            let cause = format!("The publication {} was altered or dropped", survey.publication.name);
            return Err(Error::new(Reason::TableChanged, cause, "Tailrace reloads every table."));
        }
        let new =
            self.decoder.tracker.new_members(&survey).into_iter().filter(|(table, _)| !unfinished.contains(table));
        let blank = self.blank(new.map(|(_, oid)| oid).collect()).await?;

        let (from, transaction, skipped) = (survey.from, survey.transaction, survey.skipped.clone());
        let outcome = self.decoder.tracker.absorb(survey, &plan, &blank, self.decoder.reached);
        self.decoder.surveyed(from, transaction);
        self.tell(outcome, skipped);
        self.surveyed = Some(from);
        if self.decoder.tracker.entries.is_empty() && self.writing.is_none() {
            vouch(&self.source, self.surveyed.take());
        }
        // A large catalog is read less often, so that watching it stays a small share of the source's work.
        let rest = (started.elapsed() * 50).clamp(Duration::from_secs(3), Duration::from_secs(60));
        self.survey_due = Instant::now() + testing::interval("SURVEY_MS", rest);
        Ok(())
    }

    fn take_requests(&mut self, now: Instant) {
        let mut reloads = Default::default();
        self.source.board.requests().send_if_modified(|requests| {
            (reloads, requests.survey) = (std::mem::take(&mut requests.reloads), false);
            false
        });
        if now >= self.overwrite_due {
            self.overwrite_due = now + OVERWRITE_REST;
            let (state, facts) = (self.source.zone.state(), self.source.board.facts());
            // At a start they are all due. Later, one that is still on its way is left to arrive.
            let is_due = |table: &&Arc<crate::model::Table>| {
                facts.surveyed.is_none()
                    || facts.loaded.get(&table.name).is_some_and(|loaded| loaded.generation == table.generation)
            };
            let due = state.tables.values().map(|log| log.table()).filter(|table| !table.is_streamed()).filter(is_due);
            reloads.extend(due.map(|table| (table.name.clone(), (table.generation, "it is due".into()))));
        }
        for (table, (generation, why)) in reloads {
            if self.decoder.tracker.get(&table).is_some_and(|followed| followed.table.generation == generation) {
                self.decoder.tracker.spoil(&table, why);
            }
        }
    }

    /// Of these published partitions, those that no row was ever written to, committed or not.
    async fn blank(&self, oids: Vec<u32>) -> Result<HashSet<u32>> {
        if oids.is_empty() {
            return Ok(HashSet::new());
        }
        let blank = "SELECT oid FROM unnest($1::oid[]) oid WHERE pg_relation_size(oid) = 0";
        Ok(self
            .session
            .query_scalar(blank, &[&oids])
            .await
            .doing(Side::Source, "measure new partitions")?
            .into_iter()
            .collect())
    }

    fn tell(&self, outcome: Outcome, skipped: Vec<TableName>) {
        let board = &self.source.board;
        for (table, cause) in outcome.reloaded {
            // What stopped the old generation from loading says nothing about the new one.
            board.trouble(&table, Stage::Load, None);
            board.announce("Reloading", format!("{table} is loaded again, because {cause}."));
        }
        for table in outcome.dropped {
            board.alert("TableDropped", format!("{table} is gone from the source. Its table in the target stays."));
        }
        let troubled: Vec<_> =
            board.facts().troubles.keys().filter(|key| key.1 == Stage::Capture).map(|key| key.0.clone()).collect();
        for table in troubled.iter().chain(outcome.failed.keys()) {
            board.trouble(table, Stage::Capture, outcome.failed.get(table).cloned());
        }
        board.update(|facts| (facts.skipped, facts.notes) = (skipped, outcome.notes));
    }
}

struct Commit {
    entries: Vec<Entry>,
    lsn: Lsn,
    surveyed: Option<Lsn>,
    durable: watch::Sender<Lsn>,
}

async fn write(source: Source, mut draft: Draft, buffers: Vec<Buffer>, commit: Option<Commit>) -> Result<Draft> {
    let encode = || buffers.into_iter().map(Buffer::encode).collect::<Result<Vec<_>>>();
    let parts = tokio::task::spawn_blocking(encode).await.map_err(Error::internal)??;
    while let Err(full) = source.zone.check_room(parts.iter().map(|part| part.size()).sum(), Urgency::Capture) {
        source.board.fail(Stage::Capture, full);
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    for part in parts {
        source.zone.stage(&mut draft, part).await?;
    }
    let Some(commit) = commit else {
        crash_point("capture.spilled");
        return Ok(draft);
    };
    draft.entries = commit.entries;
    crash_point("capture.before_commit");
    source.zone.commit(draft).await?;
    crash_point("capture.committed");
    commit.durable.send_replace(commit.lsn);
    source.board.update(|facts| facts.uncaptured_since_ms = None);
    vouch(&source, commit.surveyed);
    Ok(Draft::default())
}

/// Says that capture works, and that the zone holds what a survey found.
fn vouch(source: &Source, surveyed: Option<Lsn>) {
    source.board.update(|facts| facts.surveyed = facts.surveyed.max(surveyed));
    source.board.recover(Stage::Capture);
}
