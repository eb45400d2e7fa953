//! The words that every other module shares. No I/O.

mod error;
mod lsn;
mod names;
mod plan;
mod report;
mod secret;

pub use error::{Class, Error, Reason, Result};
pub use lsn::Lsn;
pub use names::{TableName, TablePattern};
pub use plan::*;
pub use report::*;
pub use secret::Secret;
