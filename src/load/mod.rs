//! The File Zone into a target.
//!
//! Two loops, each with a connection of its own. The builder copies snapshots into tables aside as fast as they come.
//! The merger applies changes to all tables in one transaction, and in that same transaction puts a finished snapshot
//! in place and brings it up to the others, so that a reader sees only states that the source had.

mod builder;
mod fold;
mod hold;
mod ledger;
mod merger;
mod step;

use std::{sync::Arc, time::Duration};

pub use fold::fold;
pub use hold::{Gate, Held};
use ledger::Ledger;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Board, Error, Plan, Reason, Result, Retries, Stage, Table},
    target::{self, Claim, Place, Record, Target},
    zone::Zone,
};

const LONGEST_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Loader {
    pub plan: Arc<Plan>,
    pub zone: Arc<Zone>,
    pub board: Board,
    pub gate: Gate,
}

impl Loader {
    pub async fn run(&self) -> Result<()> {
        let (merging, _) = self.open(Place::Installed).await?;
        let (building, records) = self.open(Place::Aside).await?;
        // Only now are we sure to be found by a successor.
        self.zone.check_claim().await?;
        let ledger = watch::Sender::new(Ledger::new(self.zone.state().zone.clone(), records));
        self.board.update(|facts| (facts.loaded, facts.built, facts.loaded_batch) = Default::default());

        let builder = AbortOnDropHandle::new(tokio::spawn(builder::run(self.clone(), building, ledger.clone())));
        tokio::select! {
            built = builder => built.map_err(Error::internal)?,
            merged = merger::run(self, merging, &ledger) => merged,
        }
    }

    /// Drops every snapshot that is still aside.
    pub async fn abandon_snapshots(&self) -> Result<()> {
        let (mut target, records) = self.open(Place::Aside).await?;
        for aside in records.iter().filter(|record| record.place == Place::Aside) {
            builder::discard(&mut *target, aside).await?;
        }
        Ok(())
    }

    async fn open(&self, place: Place) -> Result<(Box<dyn Target>, Vec<Record>)> {
        self.zone.check_claim().await?;
        let claim = Claim {
            river: self.plan.id.clone(),
            zone: self.zone.state().zone.clone(),
            epoch: self.zone.epoch(),
            place,
        };
        let mut target = target::connect(&self.plan.target.connector).await?;
        let records = target.open(claim).await?;
        Ok((target, records))
    }

    /// Deals with an error that came while loading one table. One that is not the table's own is handed back.
    fn blame(&self, table: &Table, error: Error, retries: &mut Retries) -> Result<()> {
        use Reason::*;
        match error.reason {
            Unreachable | ProtocolViolation | PositionMoved | ZoneUnavailable | ZoneRefused | NewerFormat | Fenced => {
                return Err(error);
            }
            // Whatever harmed a shared table has probably harmed the other members' rows too.
            TargetDiverged if table.is_member() => {
                let tables: Vec<_> = self.zone.state().tables.values().map(|log| log.table().clone()).collect();
                for member in tables.iter().filter(|other| other.target == table.target) {
                    self.board.reload(&member.name, member.generation, error.cause.clone());
                }
            }
            TargetDiverged => self.board.reload(&table.name, table.generation, error.cause.clone()),
            _ => {}
        }
        self.board.trouble(&table.name, Stage::Load, Some(error));
        retries.fail(&table.name);
        Ok(())
    }
}

/// The target lacks something that the zone no longer has.
fn beyond_reach(table: &Table) -> Error {
    let cause = format!("{} in the target needs data that the File Zone does not hold", table.target);
    Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again.")
}
