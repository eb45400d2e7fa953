//! The capture loop: reads the stream, watches the catalog, and cuts batches.
//!
//! The slot is confirmed only as far as a batch that is durable, and a batch ends only between transactions. A crash
//! before the manifest leaves orphan files and a slot that repeats the changes; a crash after it leaves a slot that is
//! behind the zone, and the next start asks for what follows the zone.

mod approach;
mod shaping;
mod slotless;
mod watch;
mod writer;

use std::{pin::pin, time::Duration};

use futures::TryStreamExt;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use writer::{Commit, Writer, vouch};

use self::approach::{Approach, WalRelease};
use super::{
    Source,
    check::check_server,
    identify,
    publication::Publication,
    publication_guard, restoring, slot,
    stream::{Backlog, Decoder, Feed, Step},
    survey::Survey,
    tracker::Tracker,
    unless_silent,
};
use crate::{
    model::{
        Position, Reason, Result,
        large_rows::{self, LARGE_ROW},
        testing,
    },
    postgres::{Replication, Session, Side, WalMessage},
    zone::{Entry, SpacePriority, StreamOrigin},
};

/// Progress through WAL that holds nothing for us is recorded no more often than this.
const IDLE_PROGRESS: Duration = Duration::from_secs(5);

struct Capture {
    source: Source,
    session: Session,
    /// None in a River with no slot.
    publication_version: Option<u32>,
    approach: Approach,
    /// Set when capture ends only to begin anew.
    next_approach: Option<Approach>,
    /// As in [`crate::model::Table::source`].
    source_identity: Option<String>,
    /// Adds the tables that an autovacuum keeps out of the publication.
    waiting_to_publish: Option<AbortOnDropHandle<()>>,
    decoder: Decoder,
    writer: Writer,
    /// Part of the open batch is already in files.
    spilled: bool,
    committed: Position,
    committed_at: Instant,
    /// The position of a survey that no batch has vouched for yet.
    surveyed: Option<Position>,
    survey_due: Instant,

    batch_bytes: usize,
}

impl Source {
    pub async fn capture(&self) -> Result<()> {
        let mut approach = Approach::Usual;
        loop {
            self.zone.resolve_pending_commits().await?;
            self.zone.check_free_space(0, SpacePriority::Capture)?;
            let (plan, session) = (self.plan(), self.connect().await?);
            check_server(&session, !plan.may_poll()).await?;
            let admissions = Tracker::new(&self.zone.state()).admissions;
            let streams = !plan.may_poll() || {
                let survey = unless_silent(Survey::read(&session, &plan, &admissions)).await?;
                slotless::needs_slot(&survey, &self.zone.state())
            };
            let (capture, ended) = if streams {
                check_server(&session, true).await?;
                let mut replication = self.server()?.replicate(&self.application_name()).await?;
                restoring::check_none_under_way(self, &session).await?;
                publication_guard::update_options(&session, &plan.id).await?;
                let publication = Publication::read_or_create(&session, &plan).await?;
                publication.check_complete()?;
                let start = slot::open(self, &session, &mut replication, &publication).await?;
                let identity = self.zone.state().origin.as_ref().map(StreamOrigin::database_identity);
                let mut capture = Capture::new(self, session, (Some(publication.version), identity), start, approach);
                let ended = capture.stream(replication, &publication.name).await;
                (capture, ended)
            } else {
                let start = self.open_without_slot(&session).await?;
                let identity = identify(&session, Side::Source).await?;
                let mut capture = Capture::new(self, session, (None, identity), start, approach);
                let ended = capture.only_watch().await;
                (capture, ended)
            };
            let Some(next) = capture.next_approach else { return ended };
            approach = next;
        }
    }
}

impl Capture {
    fn new(
        source: &Source,
        session: Session,
        (publication_version, source_identity): (Option<u32>, Option<String>),
        start: Position,
        approach: Approach,
    ) -> Self {
        let now = Instant::now();
        Self {
            source: source.clone(),
            session,
            publication_version,
            approach,
            next_approach: None,
            source_identity,
            waiting_to_publish: None,
            decoder: Decoder::new(Tracker::new(&source.zone.state()), start),
            writer: Writer::new(source.clone(), start),
            spilled: false,
            committed: start,
            committed_at: now,
            surveyed: None,
            survey_due: now,
            batch_bytes: testing::setting("BATCH_BYTES").unwrap_or(8 << 20) as usize,
        }
    }

    async fn stream(&mut self, mut replication: Replication, publication: &str) -> Result<()> {
        let (plan, version) = (self.source.plan(), self.session.version());
        let slot = slot::name(&plan);
        if version >= 14 && self.approach == Approach::Usual {
            let backlog = Backlog::new(self.source.connect().await?, &slot, publication);
            self.clear(if plan.target.paused { backlog.without_short_rounds() } else { backlog }).await?;
        }
        self.prepare_stream(&mut replication, &slot, publication).await?;
        let (durable, board) = (self.writer.durable.subscribe(), self.source.board.clone());
        let feed = unless_silent(Feed::start(replication, version, (&slot, publication), durable, board)).await?;
        match self.follow(feed).await {
            Err(error) if error.reason == Reason::InvalidValue => self.get_around(error).await,
            ended => ended,
        }
    }

    async fn clear(&mut self, mut backlog: Backlog) -> Result<()> {
        while let Some(end) = backlog.next_end(self.committed).await? {
            // After this, no table can turn out to have other columns within the round.
            self.survey().await?;
            let mut messages = pin!(backlog.read(end, self.decoder.tracker.reads_binary()).await?);
            // The source decodes the whole round before it sends any of it, so a refusal comes first.
            let mut next = match messages.try_next().await {
                Err(error) if error.reason == Reason::StatementFailed => {
                    tracing::info!("{}, so it is streamed instead", error.cause);
                    return backlog.wait_until_slot_is_released().await;
                }
                first => first?,
            };
            while let Some(message) = next {
                if message.is_empty() {
                    return self.begin_anew(Approach::StreamOnly);
                }
                self.take(&message).await?;
                next = messages.try_next().await?;
            }
            self.decoder.caught_up(end);
            self.commit().await?;
            self.writer.finish().await?;
        }
        Ok(())
    }

    async fn follow(&mut self, mut feed: Feed) -> Result<()> {
        let (mut requests, mut plans) = (self.source.board.requests().subscribe(), self.source.plans.clone());
        plans.mark_unchanged();
        let mut release = WalRelease::new(self.committed);
        loop {
            self.release_wal_if_due(&mut release).await?;
            let wake = if self.decoder.in_transaction() { None } else { Some(self.between_transactions().await?) };
            tokio::select! {
                filled = feed.fill() => filled?,
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
                written = self.writer.finish(), if self.writer.is_busy() => written?,
                _ = requests.changed() => {}
                Ok(()) = plans.changed() => self.survey_due = Instant::now(),
            }
            while let Some(message) = feed.buffered()? {
                match message {
                    WalMessage::Keepalive { end, .. } => self.decoder.caught_up(end),
                    WalMessage::Data(message) => {
                        self.take(&message).await?;
                        self.mind_obstacle().await?;
                    }
                    WalMessage::Oversized(head) => self.decoder.take_oversized(&head)?,
                }
            }
        }
    }

    async fn take(&mut self, message: &[u8]) -> Result<()> {
        let (was_inside, was_empty) = (self.decoder.in_transaction(), self.decoder.bytes() == 0);
        let is_large = message.len() > LARGE_ROW;
        // A snapshot may keep the turn for as long as it waits for room in the zone.
        let _turn = if is_large {
            tokio::time::timeout(Duration::from_secs(10), large_rows::permit_to_read()).await.ok()
        } else {
            None
        };
        if self.decoder.take(message, false)? == Step::Unknown {
            Box::pin(self.survey()).await?;
            self.decoder.take(message, true)?;
        }
        if was_empty && self.decoder.bytes() > 0 {
            self.source.board.update(|facts| facts.uncaptured_since_ms = self.decoder.commit_time_ms());
        }
        if !self.decoder.in_transaction() && was_inside {
            // Under load a read seldom ends between transactions, so every end is a chance.
            self.between_transactions().await?;
        } else if is_large || self.decoder.bytes() >= self.batch_bytes + self.batch_bytes / 4 {
            self.spilled = true;
            let buffers = Box::pin(self.take_shaped()).await?;
            self.writer.write(buffers, None).await?;
            if is_large {
                self.writer.finish().await?;
            }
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
            Box::pin(self.survey()).await?;
        }
        let unrecorded = self.decoder.tracker.has_stale() || !self.decoder.tracker.entries.is_empty();
        if self.surveyed.is_some() && !unrecorded && !self.writer.is_busy() {
            vouch(&self.source, self.surveyed.take());
        }
        let (flush_interval, reached) = (self.source.plans.borrow().flush_interval, self.decoder.reached);
        let awaited = self.committed < reach && reach <= reached;
        let due = match self.decoder.bytes() {
            bytes if unrecorded || awaited || self.spilled || bytes >= self.batch_bytes => now,
            0 if reached == self.committed => return Ok(self.survey_due),
            0 => self.committed_at + flush_interval.max(IDLE_PROGRESS),
            _ => self.committed_at + flush_interval,
        };
        if now < due {
            return Ok(due.min(self.survey_due));
        }
        Box::pin(self.commit()).await?;
        Ok(self.survey_due)
    }

    async fn commit(&mut self) -> Result<()> {
        if self.decoder.needs_survey() {
            self.survey().await?;
        }
        let buffers = self.take_shaped().await?;
        if self.decoder.needs_survey() {
            self.survey().await?;
        }
        let (lsn, tracker) = (self.decoder.reached, &mut self.decoder.tracker);
        let mut entries = std::mem::take(&mut tracker.entries);
        entries.push(Entry::Captured { position: lsn, next_order: tracker.next_order });
        (self.committed, self.committed_at, self.spilled) = (lsn, Instant::now(), false);
        self.writer.write(buffers, Some(Commit { entries, lsn, surveyed: self.surveyed.take() })).await
    }
}
