//! The operator's health probes and metrics.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kube::{ResourceExt, runtime::reflector::Store};

use super::{cache::Cache, logic};
use crate::{
    api::{River, logic::LogicRiver},
    cluster::{Heartbeat, Monitored, Scrape},
};

/// The operator is stuck if it has not tried to acquire or renew the Lease for this long.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct OperatorMetrics {
    /// Beats on each attempt to acquire or renew the Lease, whether or not it succeeds.
    pub election: Heartbeat,
    pub has_read_lease: AtomicBool,
    pub is_leader: AtomicBool,
    pub reconciles_succeeded: AtomicU64,
    pub reconciles_failed: AtomicU64,
    rivers: Mutex<Vec<Store<River>>>,
    logic_rivers: Mutex<Vec<Store<LogicRiver>>>,
}

impl OperatorMetrics {
    /// Includes the Rivers and LogicRivers of this cache in every later scrape.
    pub fn add_cache(&self, cache: &Cache) {
        self.rivers.lock().unwrap_or_else(PoisonError::into_inner).push(cache.rivers.clone());
        self.logic_rivers.lock().unwrap_or_else(PoisonError::into_inner).push(cache.logic_rivers.clone());
    }
}

impl Monitored for OperatorMetrics {
    fn is_alive(&self) -> bool {
        self.election.elapsed() < ELECTION_TIMEOUT
    }

    fn is_ready(&self) -> bool {
        self.has_read_lease.load(Relaxed)
    }

    fn collect(&self, scrape: &mut Scrape) {
        scrape
            .gauge("operator_leader", "Whether this replica is the leader (1) or not (0)")
            .set(&[], self.is_leader.load(Relaxed).into());
        let reconciles = scrape.counter("operator_reconciles", "The number of reconciliations, by result");
        reconciles.add(&[("result", "success")], self.reconciles_succeeded.load(Relaxed));
        reconciles.add(&[("result", "error")], self.reconciles_failed.load(Relaxed));

        let logic_rivers = self.logic_rivers.lock().unwrap_or_else(PoisonError::into_inner);
        logic::collect_metrics(&logic_rivers.iter().flat_map(Store::state).collect::<Vec<_>>(), scrape);

        // The operator reports the conditions, because a worker cannot report that it is down.
        let conditions = scrape.gauge("river_condition", "Whether the River's condition is true (1) or not (0)");
        for river in self.rivers.lock().unwrap_or_else(PoisonError::into_inner).iter().flat_map(Store::state) {
            let namespace = river.namespace().unwrap_or_default();
            let name = river.name_any();
            for condition in ["Ready", "Synced", "Stalled", "Lagging"] {
                let holds = river.status.as_ref().is_some_and(|status| status.conditions.is_true(condition));
                conditions.set(&[("namespace", &namespace), ("river", &name), ("condition", condition)], holds.into());
            }
        }
    }
}
