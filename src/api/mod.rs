//! The custom resources and their rules. No I/O.
//!
//! A doc comment on a field is its description in the CRD. The CRDs fill in no defaults, so that what is stored
//! equals what is in Git.

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their type")]

mod action;
mod amendment;
mod author;
mod binding;
mod conditions;
mod connection;
mod crd;
mod extract;
pub mod lakes;
mod location;
pub mod logic;
mod names;
pub mod pod;
mod river;
mod shaping;
mod status;
mod target;
mod validate;
mod warehouse;

pub use action::*;
pub use amendment::Amendment;
pub use author::{AUTHOR, AUTHOR_GENERATION, author_of};
pub use binding::{Binding, Zone};
pub use conditions::{Conditions, Problem, Truth};
pub use connection::{Postgres, SecretKey};
pub use crd::{API_VERSION, GROUP, Kind};
pub use extract::Extract;
pub use location::Location;
pub use names::short_hash;
pub use river::{River, RiverSpec, Table, Worker};
pub use status::*;
pub use target::{FileZone, Target, TargetSpec, TargetStatus};
pub use validate::{Violation, did_you_mean, validate, without_nulls};
