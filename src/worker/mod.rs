//! One River at run time.

mod engine;
mod errand;
mod local;
mod local_worker;
mod manifests;
mod pod_worker;
mod preview;
mod reporter;
mod resolve;
mod secrets;
mod shape_rules;
mod status;
mod vitals;

pub use engine::{Engine, Until, Verdict, Verified, check, check_target, teardown, verify};
pub use errand::run_errand;
pub use local::{LocalRiver, Workspace};
pub use local_worker::LocalWorker;
pub use manifests::{Files, Invalid};
pub use pod_worker::run_in_pod;
pub use preview::{PlannedTable, preview};
pub use secrets::Secrets;
