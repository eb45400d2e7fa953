//! What the operator and the pods that it starts agree on.

use serde::{Deserialize, Serialize};

use super::{
    Binding, River, TargetSpec,
    logic::{LogicRiver, Request},
};

pub const BINARY: &str = "/usr/local/bin/tailrace";
/// Holds a folder for each Secret that the specs name.
pub const SECRETS_FOLDER: &str = "/etc/tailrace/secrets";
pub const ZONE_FOLDER: &str = "/var/lib/tailrace/zone";
pub const ERRAND_FOLDER: &str = "/etc/tailrace/errand";
pub const ERRAND_FILE: &str = "errand.json";
/// A Job that fails leaves its `Problem` here, as JSON.
pub const OUTCOME_FILE: &str = "/dev/termination-log";
/// Where `tailrace ask`, run in the pod, reaches the worker.
pub const CONTROL_SOCKET: &str = "/tmp/control.sock";
/// Variables in the pod of a LogicRiver's run.
pub const POD_NAME: &str = "POD_NAME";
pub const POD_UID: &str = "POD_UID";
/// Probes and metrics.
pub const PORT: u16 = 8080;

/// What a Job is to do. It carries all that it needs, for a Job can read nothing from the API server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Errand {
    CheckTarget(Box<TargetSpec>),
    Teardown(Box<River>, Box<Binding>),
    /// The one errand that reports to the API server.
    Run(Box<LogicRiver>, Box<Binding>, Request),
}
