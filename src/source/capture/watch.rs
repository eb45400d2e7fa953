//! Capture's watch on the catalog, and on what the other stages ask of it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Capture;
use crate::{
    model::{Error, Reason, Result, Stage, Table, TableName, testing},
    postgres::{Explain, Side},
    source::{survey::Survey, tracker::Outcome, unless_silent},
};

/// How long an `Overwrite` table stays loaded before it is read again.
const OVERWRITE_REST: Duration = Duration::from_secs(60);

impl Capture {
    pub(super) async fn survey(&mut self) -> Result<()> {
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
            let is_due = |table: &&Arc<Table>| {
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
