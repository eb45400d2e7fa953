//! Things that happened, on their way to the activity log, the process's log and Kubernetes Events.

use tokio::sync::{broadcast, watch};

use crate::model::{Activity, Notice, Severity, TableName};

/// While the File Zone cannot be written, entries beyond this number reach only the process's log.
const MAX_UNWRITTEN: usize = 20_000;

#[derive(Clone)]
pub struct ActivityFeed {
    notices: broadcast::Sender<Notice>,
    /// The entries that are not in the activity log yet. Its writer removes them.
    pub unwritten: watch::Sender<Vec<Activity>>,
}

impl Default for ActivityFeed {
    fn default() -> Self {
        Self { notices: broadcast::Sender::new(256), unwritten: watch::Sender::default() }
    }
}

impl ActivityFeed {
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.notices.subscribe()
    }

    /// Adds an entry to the activity log only.
    pub fn record(&self, activity: Activity) {
        self.unwritten.send_modify(|unwritten| {
            if unwritten.len() < MAX_UNWRITTEN {
                unwritten.push(activity);
            }
        });
    }

    /// Adds an entry to the activity log and the process's log. In a cluster it also becomes an Event.
    pub fn announce(&self, activity: Activity) {
        let warning = matches!(activity.severity, Severity::High | Severity::Critical);
        if warning {
            tracing::warn!("{}", activity.message);
        } else {
            tracing::info!("{}", activity.message);
        }
        let notice = Notice { warning, reason: activity.action.clone(), message: activity.message.clone() };
        // Outside a cluster nobody listens.
        self.notices.send(notice).ok();
        self.record(activity);
    }

    /// Announces something routine about one table.
    pub fn info(&self, reason: &str, table: &TableName, message: String) {
        self.announce(Activity::new(Severity::Low, reason, message).on(table));
    }

    /// Announces something about the River that the user should look at.
    pub fn warn(&self, reason: &str, message: String) {
        self.announce(Activity::new(Severity::High, reason, message));
    }
}
