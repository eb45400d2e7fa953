//! Capture's watch on the catalog, and on what the other stages ask of it.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Approach, Capture, slotless::needs_slot};
use crate::{
    model::{
        Activity, Error, ErrorClass, Reason, Restart, Result, Severity, Stage, Table, TableName, calendar::now_ms,
        testing,
    },
    postgres::{Side, SqlContext},
    source::{
        history::Circumstances,
        publishing::{self, Wait},
        survey::Survey,
        tracker::Outcome,
        unless_silent,
    },
    zone::finished_before,
};

impl Capture {
    pub(super) async fn survey(&mut self) -> Result<()> {
        let (started, plan) = (Instant::now(), self.source.plan());
        self.take_requests();
        // Read before anything is published: a snapshot that is not done by now may miss a new partition.
        let now = self.circumstances();
        self.decoder.tracker.find_histories(&now);
        let admissions = &self.decoder.tracker.admissions;
        let mut survey = unless_silent(Survey::read(&self.session, &plan, admissions)).await?;
        if needs_slot(&survey, &self.source.zone.state()) != self.publication_version.is_some() {
            return self.begin_anew(Approach::Usual);
        }
        if self.publication_version == Some(survey.publication.version) {
            survey = unless_silent(survey.publish(&self.session, &plan, admissions)).await?;
            self.publish_after_autovacuum(&mut survey);
        }
        if self.publication_version.is_some_and(|version| version != survey.publication.version) {
            let cause = format!("The publication {} was altered or dropped", survey.publication.name);
            return Err(Error::new(Reason::TableChanged, cause, "Tailrace reloads every table."));
        }
        let new =
            self.decoder.tracker.new_members(&survey).into_iter().filter(|(table, _)| !now.unfinished.contains(table));
        let blank = self.blank(new.map(|(_, oid)| oid).collect()).await?;

        let (from, transaction, skipped) = (survey.from, survey.transaction, survey.skipped.clone());
        self.source.board.update(|facts| facts.unmatched = survey.unmatched.take());
        let outcome = self.decoder.tracker.absorb(survey, &plan, &blank, self.decoder.reached, &now);
        self.decoder.surveyed(from, transaction);
        self.tell(outcome, skipped);
        self.surveyed = Some(from);
        // A large catalog is read less often, so that watching it stays a small share of the source's work.
        let rest = (started.elapsed() * 50).clamp(Duration::from_secs(3), Duration::from_secs(60));
        self.survey_due = Instant::now() + testing::interval("SURVEY_MS", rest);
        Ok(())
    }

    /// An autovacuum steps aside only for a session that has waited a second, which the stream must not.
    fn publish_after_autovacuum(&mut self, survey: &mut Survey) {
        let (leaves, publication) = (std::mem::take(&mut survey.behind_autovacuum), survey.publication.name.clone());
        if leaves.is_empty() || self.waiting_to_publish.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let source = self.source.clone();
        let publish = async move {
            let Ok(session) = source.connect().await else { return };
            for leaf in &leaves {
                if publishing::add(&session, &publication, leaf, Wait::ForAutovacuum).await.is_ok() {
                    source.board.requests().send_modify(|requests| requests.survey = true);
                }
            }
        };
        self.waiting_to_publish = Some(AbortOnDropHandle::new(tokio::spawn(publish)));
    }

    /// Also tells the tracker which skipped tables a restart still has to load.
    fn circumstances(&mut self) -> Circumstances {
        let tracker = &mut self.decoder.tracker;
        let retention = self.source.plan().zone.retention;
        let mut restarts = self.source.board.requests().borrow().restarts.clone();
        restarts.retain(|table, Restart { replaced, .. }| {
            tracker.get(table).and_then(|followed| followed.restarted) <= *replaced
        });
        let (state, facts) = (self.source.zone.state(), self.source.board.facts());
        let is_owed = |table: &Table| {
            facts.loaded.get(&table.name).is_none_or(|loaded| loaded.generation < table.generation)
                && facts.trouble(&table.name).is_none_or(|error| error.class() == ErrorClass::Transient)
        };
        let owed = tracker
            .followed()
            .filter(|followed| followed.options.load_once && followed.is_active() && is_owed(&followed.table));
        let once = owed.map(|followed| &followed.table.name).chain(restarts.keys()).cloned().collect();
        tracker.admissions.once = once;
        let unfinished = state.tables.values().filter(|log| log.snapshot_done().is_none());
        let absent = state.tables.keys().filter(|name| facts.target_was_read && !facts.loaded.contains_key(name));
        let finished = |retention: Duration| finished_before(&state, &facts, now_ms() - retention.as_millis() as i64);
        Circumstances {
            unfinished: unfinished.map(|log| log.table().name.clone()).collect(),
            restarts,
            head: state.head,
            source: self.source_identity.clone(),
            follows_lost_zone: tracker.followed().next().is_none()
                && state.origin.as_ref().is_some_and(|origin| origin.follows_lost_zone),
            absent_from_target: absent.cloned().collect(),
            finished: retention.map(finished).unwrap_or_default(),
        }
    }

    fn take_requests(&mut self) {
        let mut reloads = Default::default();
        self.source.board.requests().send_if_modified(|requests| {
            (reloads, requests.survey) = (std::mem::take(&mut requests.reloads), false);
            false
        });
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
        match self.session.query_scalar(blank, &[&oids]).await.context(Side::Source, "measure new partitions") {
            // One is locked, and the other tables must not wait for it.
            Err(error) if error.reason == Reason::ServerBusy => Ok(HashSet::new()),
            blank => Ok(blank?.into_iter().collect()),
        }
    }

    fn tell(&self, outcome: Outcome, skipped: Vec<TableName>) {
        let board = &self.source.board;
        for (table, changes) in outcome.altered {
            board.tell(
                Activity::new(Severity::Medium, "ColumnsChanged", format!("In {table}, {}.", changes.join("; ")))
                    .on(&table),
            );
        }
        for (table, cause) in outcome.reloaded {
            if let Some(cause) = cause {
                board.announce("Reloading", &table, format!("{table} is loaded again, because {cause}."));
            }
        }
        for table in outcome.dropped {
            let message = format!("{table} is gone from the source. Its table in the target stays.");
            board.tell(Activity::new(Severity::High, "TableDropped", message).on(&table));
        }
        let troubled: Vec<_> =
            board.facts().troubles.keys().filter(|key| key.1 == Stage::Capture).map(|key| key.0.clone()).collect();
        for table in troubled.iter().chain(outcome.failed.keys()) {
            board.trouble(table, Stage::Capture, outcome.failed.get(table).cloned());
        }
        board.update(|facts| {
            (facts.skipped, facts.notes) = (skipped, outcome.notes);
            outcome.forgotten.iter().for_each(|table| facts.forget(table));
        });
    }
}
