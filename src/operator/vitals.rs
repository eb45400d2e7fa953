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
    cluster::{Metrics, Observed, Pulse},
};

#[derive(Default)]
pub struct Vitals {
    /// Beats with each try at the Lease, whether it worked or not.
    pub election: Pulse,
    pub reached_lease: AtomicBool,
    pub leading: AtomicBool,
    pub reconciled: AtomicU64,
    pub failed: AtomicU64,
    rivers: Mutex<Vec<Store<River>>>,
    logic_rivers: Mutex<Vec<Store<LogicRiver>>>,
}

impl Vitals {
    pub fn include(&self, cache: &Cache) {
        self.rivers.lock().unwrap_or_else(PoisonError::into_inner).push(cache.rivers.clone());
        self.logic_rivers.lock().unwrap_or_else(PoisonError::into_inner).push(cache.logic_rivers.clone());
    }
}

impl Observed for Vitals {
    fn is_alive(&self) -> bool {
        self.election.silence() < Duration::from_secs(60)
    }

    fn is_ready(&self) -> bool {
        self.reached_lease.load(Relaxed)
    }

    fn measure(&self, metrics: &mut Metrics) {
        metrics
            .family("operator_leader", "1 on the replica that leads.")
            .sample(&[], u8::from(self.leading.load(Relaxed)));
        metrics
            .family("operator_reconciles_total", "Reconciliations of Rivers and Targets.")
            .sample(&[("result", "success")], self.reconciled.load(Relaxed))
            .sample(&[("result", "error")], self.failed.load(Relaxed));

        let logic_rivers = self.logic_rivers.lock().unwrap_or_else(PoisonError::into_inner);
        logic::measure(&logic_rivers.iter().flat_map(Store::state).collect::<Vec<_>>(), metrics);

        // Here and not in the worker, which cannot say that it is dead.
        metrics.family("river_condition", "1 while the River's condition is true.");
        for river in self.rivers.lock().unwrap_or_else(PoisonError::into_inner).iter().flat_map(Store::state) {
            let (namespace, name) = (river.namespace().unwrap_or_default(), river.name_any());
            for condition in ["Ready", "Synced", "Stalled", "Lagging"] {
                let holds = river.status.as_ref().is_some_and(|status| status.conditions.holds(condition));
                metrics
                    .sample(&[("namespace", &namespace), ("river", &name), ("condition", condition)], u8::from(holds));
            }
        }
    }
}
