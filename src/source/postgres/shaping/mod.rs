//! Shaping in PostgreSQL's SQL: checks a table's rules, and applies them to queried rows and to streamed ones.

mod evaluate;
mod planner;
mod rules;
mod shaper;

pub use evaluate::evaluate;
pub use planner::{CORRECT_THE_RULE, Planner, Purpose};
pub use rules::apply_rules;
pub use shaper::{Shaper, binary_fields};
