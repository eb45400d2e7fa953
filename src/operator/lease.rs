//! Leader election.
//!
//! At most one replica may act as the leader. Each write to the Lease carries the resourceVersion that was read, so
//! only one of two competing replicas can acquire it. The Lease's timestamps are never compared, because the clocks of
//! two nodes can differ. Instead, a replica takes over once it has itself seen the Lease unchanged for 30 seconds, and
//! a leader steps down after 20 seconds without a renewal.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{Api, Client, api::PostParams};
use tokio::time::{sleep, timeout};

use super::metrics::OperatorMetrics;

const NAME: &str = "tailrace-operator";
const LEASE_DURATION: Duration = Duration::from_secs(30);
const RENEW_DEADLINE: Duration = Duration::from_secs(20);
const RENEW_INTERVAL: Duration = Duration::from_secs(5);
const ACQUIRE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    metrics: Arc<OperatorMetrics>,
    /// The resourceVersion of the Lease at the last read.
    observed_version: Option<String>,
    /// When this replica first read that version.
    observed_at: Instant,
}

impl Election {
    pub fn new(client: Client, identity: String, metrics: Arc<OperatorMetrics>) -> Self {
        let api = Api::default_namespaced(client);
        Self { api, identity, metrics, observed_version: None, observed_at: Instant::now() }
    }

    /// Returns once this replica is the leader.
    pub async fn acquire(&mut self) {
        while self.attempt().await != Some(true) {
            sleep(ACQUIRE_INTERVAL).await;
        }
        self.metrics.is_leader.store(true, Relaxed);
    }

    /// Renews the Lease, and returns when this replica can no longer be sure that it is the leader.
    pub async fn keep_renewing(&mut self) {
        let renewal = async |election: &mut Self| loop {
            sleep(RENEW_INTERVAL).await;
            if let Some(is_leader) = election.attempt().await {
                return is_leader;
            }
        };
        while timeout(RENEW_DEADLINE, renewal(self)).await == Ok(true) {}
    }

    /// Releases the Lease, so that another replica can take over without waiting for it to expire.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.api.get(NAME).await?;
            let holder = lease.spec.get_or_insert_default().holder_identity.take();
            if holder.as_ref() == Some(&self.identity) {
                self.api.replace(NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if let Ok(Err(error)) = timeout(RENEW_INTERVAL, release).await {
            tracing::warn!("Could not release the Lease {NAME}: {error}");
        }
    }

    /// Returns whether this replica is the leader, or `None` after an error, a conflict or a timeout.
    async fn attempt(&mut self) -> Option<bool> {
        self.metrics.election.beat();
        match timeout(RENEW_INTERVAL, self.acquire_or_renew()).await.ok()? {
            Ok(is_leader) => {
                self.metrics.has_read_lease.store(true, Relaxed);
                Some(is_leader)
            }
            Err(kube::Error::Api(status)) if status.code == 409 => None,
            Err(error) => {
                tracing::warn!("Could not read or update the Lease {NAME}, and will retry: {error}");
                None
            }
        }
    }

    async fn acquire_or_renew(&mut self) -> kube::Result<bool> {
        let mut lease = self.api.get_opt(NAME).await?.unwrap_or_default();
        if self.observed_version != lease.metadata.resource_version {
            self.observed_version.clone_from(&lease.metadata.resource_version);
            self.observed_at = Instant::now();
        }
        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(Timestamp::now()));
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && self.observed_at.elapsed() < LEASE_DURATION => return Ok(false),
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time.clone_from(&now);
            }
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        lease.metadata.name = Some(NAME.into());
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(NAME, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}
