//! Leader election.
//!
//! Each write carries the version that was read, so of two replicas only one can take the Lease. Clocks are never
//! compared: a replica takes over once it has itself seen the Lease stand still, and a leader gives up well before.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{Api, Client, api::PostParams};
use tokio::time::{sleep, timeout};

use super::vitals::Vitals;

const NAME: &str = "tailrace-operator";
const TAKE_OVER_AFTER: Duration = Duration::from_secs(30);
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);
const RENEW_EVERY: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    vitals: Arc<Vitals>,
    /// The Lease's version, and since when this replica has seen it.
    seen: (Option<String>, Instant),
}

impl Election {
    pub fn new(client: Client, identity: String, vitals: Arc<Vitals>) -> Self {
        Self { api: Api::default_namespaced(client), identity, vitals, seen: (None, Instant::now()) }
    }

    pub async fn win(&mut self) {
        while self.attempt().await != Some(true) {
            sleep(LOOK_EVERY).await;
        }
        self.vitals.leading.store(true, Relaxed);
    }

    /// Returns when this replica can no longer be sure that it leads.
    pub async fn hold(&mut self) {
        let renewal = async |election: &mut Self| loop {
            sleep(RENEW_EVERY).await;
            if let Some(leads) = election.attempt().await {
                return leads;
            }
        };
        while timeout(GIVE_UP_AFTER, renewal(self)).await == Ok(true) {}
    }

    /// Lets the other replica take over at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.api.get(NAME).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.api.replace(NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if let Ok(Err(error)) = timeout(RENEW_EVERY, release).await {
            tracing::warn!("cannot give up the Lease: {error}");
        }
    }

    /// Whether this replica leads, if that could be found out.
    async fn attempt(&mut self) -> Option<bool> {
        self.vitals.election.beat();
        match timeout(RENEW_EVERY, self.claim()).await.ok()? {
            Ok(leads) => {
                self.vitals.reached_lease.store(true, Relaxed);
                Some(leads)
            }
            Err(kube::Error::Api(status)) if status.code == 409 => None,
            Err(error) => {
                tracing::warn!("cannot reach the Lease: {error}");
                None
            }
        }
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let mut lease = self.api.get_opt(NAME).await?.unwrap_or_default();
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && self.seen.1.elapsed() < TAKE_OVER_AFTER => return Ok(false),
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time.clone_from(&now);
            }
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(TAKE_OVER_AFTER.as_secs() as i32));
        lease.metadata.name = Some(NAME.into());
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(NAME, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}
