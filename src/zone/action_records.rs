//! Makes each named action run only once, by storing one record when it begins and another when it ends.
//!
//! Both records are written create-only, so a frozen worker that wakes up late cannot undo the end of an action. The
//! first record lists the generations that the action applies to. An action that is resumed after a crash therefore
//! leaves alone the generations that it created itself.

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Zone, envelope, keys::ACTIONS};
use crate::model::{ActionProgress, Generation, Result, TableName};

const BEGUN: &str = "begun";
const ENDED: &str = "ended";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionRecord {
    pub name: String,
    pub digest: String,
    pub progress: ActionProgress,
    /// The tables that the action applies to. One that was never tracked has no generation.
    pub tables: Vec<(TableName, Option<Generation>)>,
}

impl Zone {
    /// Returns the action's latest record, or `None` if it has not begun.
    pub async fn action(&self, name: &str) -> Result<Option<ActionRecord>> {
        for key in [key(name, ENDED), key(name, BEGUN)] {
            if let Some(object) = self.store.get(&key).await? {
                return envelope::open(&key, &object).map(|(record, _)| Some(record));
            }
        }
        Ok(None)
    }

    pub async fn record_action(&self, record: &ActionRecord) -> Result<()> {
        let key = key(&record.name, if record.progress.phase.has_ended() { ENDED } else { BEGUN });
        self.check_claim().await?;
        self.store.create(&key, envelope::seal(&key, record, &[])?).await.map(drop)
    }
}

/// An action's name may be too long for a file name, so the key has its first 64 characters and a hash.
fn key(name: &str, extension: &str) -> String {
    let hash = digest(&SHA256, name.as_bytes());
    let hash: String = hash.as_ref()[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{ACTIONS}/{name:.64}-{hash}.{extension}")
}
