//! `columns`, `where` and `mergeInto`: what a table looks like by the time that it reaches the File Zone.
//!
//! The source evaluates all SQL, so that a row comes out the same however it was read. The worker does all hashing, so
//! that a key never leaves it.

mod hash;
mod shaper;

pub use shaper::Shaper;
