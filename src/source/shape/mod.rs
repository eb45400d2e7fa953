//! `columns`, `where` and `mergeInto`: what a table looks like by the time that it reaches the File Zone.
//!
//! The source evaluates all SQL, so that a row comes out the same however it was read. The worker does all hashing, so
//! that a key never leaves it.

mod design;
mod evaluate;
mod guard;
mod hash;
mod members;
mod pending;
mod planner;
mod preview;
mod shaper;

pub use design::apply;
pub use evaluate::Evaluator;
pub use guard::{check_renames, reload_cause};
pub use members::settle;
pub use pending::Pending;
pub use preview::{Effect, Preview, preview};
pub use shaper::Shaper;

use crate::model::{Error, Reason, TableName};

/// `fault` is a sentence on the cause, and one on the remedy.
fn refusal(table: &TableName, fault: &str) -> Error {
    let (cause, remedy) = fault.rsplit_once(". ").unwrap_or((fault, "Correct it in the River's tables."));
    Error::new(Reason::InvalidRule, format!("In {table}, {cause}"), remedy)
}
