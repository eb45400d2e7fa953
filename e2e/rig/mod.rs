//! Throw-away servers, and a Tailrace binary driven from outside as a user would drive it.

mod compare;
mod database;
mod postgres;
mod process;
mod river;
mod wait;

pub use compare::{same, same_lines};
pub use database::{Database, Transaction};
pub use postgres::{NEWEST, Postgres, Setup};
pub use process::{Process, Ran, free_port, program, run, scratch, try_run};
pub use river::{River, Worker};
pub use wait::{Outcome, each, eventually, eventually_within, holds};
