//! Writes a worker's status and Events, at a limited rate so as not to overload the API server.

use std::time::{Duration, Instant};

use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::sync::broadcast::{self, error::TryRecvError};

use super::status::truncate_tables;
use crate::{
    api::{HEARTBEAT, River, RiverStatus},
    cluster::Events,
    model::Notice,
};

/// Changing figures are written at most this often. A change of state is written at once.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(5);
const API_TIMEOUT: Duration = Duration::from_secs(10);
/// Further Events appear only in the log.
const MAX_EVENTS_PER_MINUTE: u32 = 30;

pub struct Reporter {
    api: Api<River>,
    events: Events,
    notices: broadcast::Receiver<Notice>,
    written: Option<(Instant, RiverStatus)>,
    minute_began: Instant,
    events_this_minute: u32,
}

impl Reporter {
    pub fn new(client: Client, notices: broadcast::Receiver<Notice>) -> Self {
        let events = Events::new(client.clone(), "worker");
        Self {
            api: Api::default_namespaced(client),
            events,
            notices,
            written: None,
            minute_began: Instant::now(),
            events_this_minute: 0,
        }
    }

    /// The status that this worker last wrote or, before its first write, the one in the River.
    pub fn previous_status<'a>(&'a self, river: &'a River) -> &'a RiverStatus {
        static NONE: std::sync::LazyLock<RiverStatus> = std::sync::LazyLock::new(RiverStatus::default);
        self.written.as_ref().map(|(_, status)| status).or(river.status.as_ref()).unwrap_or(&NONE)
    }

    pub async fn report(&mut self, river: &River, mut status: RiverStatus) {
        truncate_tables(&mut status);
        let written = self.written.as_ref().map(|(at, written)| (at.elapsed(), written));
        if is_due(&status, written, river.status.as_ref()) {
            status.touch();
            match tokio::time::timeout(API_TIMEOUT, self.write(river, &status)).await {
                Ok(Ok(())) => {
                    self.announce(river, &status).await;
                    self.written = Some((Instant::now(), status));
                }
                Ok(Err(error)) => tracing::warn!("cannot write the status: {error}"),
                Err(_) => tracing::warn!("cannot write the status: the API server does not answer"),
            }
        }
        loop {
            match self.notices.try_recv() {
                Ok(notice) => self.publish(river, notice.warning, &notice.reason, &notice.message).await,
                Err(TryRecvError::Lagged(_)) => {}
                Err(_) => return,
            }
        }
    }

    async fn write(&self, river: &River, status: &RiverStatus) -> kube::Result<()> {
        let steps = json!([
            // The test fails if the River was deleted and another was created with the same name.
            {"op": "test", "path": "/metadata/uid", "value": river.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
        self.api.patch_status(&river.name_any(), &PatchParams::default(), &patch).await.map(drop)
    }

    async fn announce(&mut self, river: &River, status: &RiverStatus) {
        let earlier = self.previous_status(river);
        let reason = |status: &RiverStatus| status.conditions.problem().map(|problem| problem.reason);
        let reason_changed = reason(earlier) != reason(status);
        let phase_changed = earlier.phase != status.phase;
        match (status.conditions.problem(), status.phase, status.conditions.get("Synced")) {
            (Some(problem), ..) if reason_changed => {
                self.publish(river, problem.reason != "Starting", &problem.reason, &problem.message).await;
            }
            (None, Some(phase), Some(synced)) if phase_changed => {
                self.publish(river, false, &format!("{phase:?}"), &synced.message).await;
            }
            _ => {}
        }
    }

    async fn publish(&mut self, river: &River, warning: bool, reason: &str, message: &str) {
        if self.minute_began.elapsed() >= Duration::from_secs(60) {
            self.minute_began = Instant::now();
            self.events_this_minute = 0;
        }
        if self.events_this_minute < MAX_EVENTS_PER_MINUTE {
            self.events_this_minute += 1;
            self.events.publish(river, warning, reason, message).await;
        }
    }
}

/// Whether to write `status`. `stored` differs from `written` if the operator assumed that the worker was dead.
fn is_due(status: &RiverStatus, written: Option<(Duration, &RiverStatus)>, stored: Option<&RiverStatus>) -> bool {
    let Some((age, written)) = written else { return true };
    let overwritten = stored.is_none_or(|stored| !stored.same_state(written));
    !status.same_state(written) || age >= HEARTBEAT || (age >= MIN_WRITE_INTERVAL && (status != written || overwritten))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Phase;

    #[test]
    fn figures_wait_five_seconds_and_states_do_not() {
        let written = RiverStatus { phase: Some(Phase::Snapshotting), ..RiverStatus::default() };
        let moved = RiverStatus { tables_synced: Some("1/4".into()), ..written.clone() };
        let changed = RiverStatus { phase: Some(Phase::Streaming), ..written.clone() };
        let due =
            |status, seconds, stored| is_due(status, Some((Duration::from_secs(seconds), &written)), Some(stored));
        assert!(!due(&moved, 4, &written) && due(&moved, 5, &written));
        assert!(due(&changed, 0, &written));
        assert!(!due(&written, 59, &written) && due(&written, 60, &written));
        assert!(due(&written, 5, &changed));
    }
}
