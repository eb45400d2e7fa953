//! One River at run time.

mod engine;

pub use engine::{Engine, Until, check, check_target, teardown};
