//! The words that every other module shares. No I/O.

#[allow(dead_code)]
mod action;
#[allow(dead_code)]
mod activity;
mod backoff;
mod board;
mod builder;
pub mod calendar;
mod delta;
mod error;
mod expression;
mod fingerprint;
mod lsn;
mod names;
mod plan;
mod print;
mod reading;
mod report;
mod rows;
#[allow(dead_code)]
mod schedule;
mod secret;
mod shape_rules;
mod shaping;
mod table;
pub mod testing;
mod value;

pub use action::{Action, ActionPhase, Deed, Moment, Progress};
pub use activity::{Activity, ActivityFilter, Edition, Severity, Written};
pub use backoff::{Retries, backoff};
pub use board::{Board, Facts, Loaded, Restart, Stage};
pub use builder::{CellsBuilder, FIELD_ID, RowsBuilder};
pub use delta::*;
pub use error::{Class, Error, Reason, Result};
pub use expression::{Expression, USE_A_LOGIC_RIVER};
pub use fingerprint::*;
pub use lsn::Lsn;
pub use names::{TableName, TablePattern};
pub use plan::*;
pub use reading::*;
pub use report::*;
pub use rows::{Op, Rows, Stamp};
pub use schedule::Schedule;
pub use secret::Secret;
pub use shape_rules::*;
pub use shaping::*;
pub use table::*;
pub use value::{BadValue, VALUE_LIMIT, Value};
