//! What the operator and the worker both need as pods: Events, probes and metrics.

mod events;
mod metrics;
mod serve;

pub use events::Events;
pub use metrics::Metrics;
pub use serve::{Observed, Pulse, serve};
