//! One River at run time.

mod engine;
mod local;
mod local_worker;
mod manifests;
mod resolve;
mod secrets;
mod status;

pub use engine::{Engine, Until, check, check_target, teardown};
pub use local::{LocalRiver, Workspace};
pub use local_worker::LocalWorker;
pub use manifests::{Files, Invalid};
pub use secrets::Secrets;
