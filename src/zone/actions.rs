//! What makes an action run once for each name: a record when it begins, and another when it ends.
//!
//! Both are create-only, so a worker that wakes late cannot undo an end. The first names the generations that the
//! action is about, so that taking it up again after a crash does not touch the ones that it made.

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Zone, envelope, keys::ACTIONS};
use crate::model::{ActionProgress, Generation, Result, TableName};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionRecord {
    pub name: String,
    pub digest: String,
    pub progress: ActionProgress,
    /// A table that was never followed has no generation.
    pub tables: Vec<(TableName, Option<Generation>)>,
}

impl Zone {
    pub async fn action(&self, name: &str) -> Result<Option<ActionRecord>> {
        for key in [key(name, true), key(name, false)] {
            if let Some(object) = self.store.get(&key).await? {
                return envelope::open(&key, &object).map(|(record, _)| Some(record));
            }
        }
        Ok(None)
    }

    pub async fn record_action(&self, record: &ActionRecord) -> Result<()> {
        let key = key(&record.name, record.progress.phase.has_ended());
        self.check_claim().await?;
        self.store.create(&key, envelope::seal(&key, record, &[])?).await.map(drop)
    }
}

/// A name may be longer than a file's.
fn key(name: &str, ended: bool) -> String {
    let hash = digest(&SHA256, name.as_bytes());
    let hash: String = hash.as_ref()[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{ACTIONS}/{name:.64}-{hash}.{}", if ended { "ended" } else { "begun" })
}
