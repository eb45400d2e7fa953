//! One River at run time.

mod amended;
mod control;
mod desk;
mod edition;
mod engine;
mod errand;
mod exclusion;
mod lakes;
mod local;
mod local_worker;
mod logic;
mod manifests;
mod metrics;
mod pod_actions;
mod pod_worker;
mod preview;
mod reporter;
mod resolve;
mod sample;
mod secrets;
mod shape_rules;
mod status;

pub use control::Line;
pub use desk::{Answer, Question};
pub use engine::{CheckReport, Engine, Until, Verdict, check_river, check_target, teardown};
pub use errand::run_errand;
pub use local::{LocalRiver, Workspace};
pub use local_worker::LocalWorker;
pub use logic::LocalLogicRiver;
pub use manifests::{Files, InvalidManifest};
pub use pod_worker::run_in_pod;
pub use preview::{PlannedTable, preview};
pub use sample::Sample;
pub use secrets::Secrets;
