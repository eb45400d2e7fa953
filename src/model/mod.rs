//! The types that all other modules share: tables, rows, positions, plans and errors. Nothing here does I/O.

mod action;
mod activity;
pub mod array_text;
mod backoff;
pub mod calendar;
mod change_set;
mod column_changes;
mod column_limit;
mod data_layout;
mod error;
mod expression;
mod extract;
mod fingerprint;
mod fitted_decimal;
mod kept_columns;
mod kept_rows;
mod lake;
pub mod large_rows;
mod partial_reload;
mod plan;
mod position;
mod print_value;
mod report;
pub mod row_condition;
mod rows;
mod rows_builder;
mod schedule;
mod schema_diff;
mod secret;
mod shaping;
mod shaping_rules;
mod stored_type;
mod table;
mod table_name;
mod target_naming;
pub mod testing;
mod tracked_table;
mod type_rules;
mod type_support;
pub mod typo;
mod value;
mod value_changes;
mod versions;
pub mod warehouse;

pub use action::{Action, ActionPhase, ActionProgress, Operation, PointInTime};
pub use activity::{Activity, ActivityFilter, SYSTEM_AUTHOR, SettingValue, Severity, SpecRevision};
pub use backoff::{Retries, backoff};
pub use change_set::*;
pub use column_limit::ColumnLimit;
pub use data_layout::{DataLayout, LayoutRule, PartitionField, Transform};
pub use error::{Error, ErrorClass, Reason, Result};
pub use expression::{Expression, USE_A_LOGIC_RIVER};
pub use extract::*;
pub use fingerprint::*;
pub use fitted_decimal::FittedDecimal;
pub use kept_rows::{KeptRows, history_at_risk};
pub use lake::*;
pub use partial_reload::*;
pub use plan::*;
pub use position::Position;
pub use report::*;
pub use row_condition::{ColumnTest, RowCondition, RowMatcher, RowRange, ValueSet};
pub use rows::{ChangeMetadata, Op, Rows};
pub use rows_builder::{CellsBuilder, FIELD_ID, RowsBuilder};
pub use schedule::Schedule;
pub use schema_diff::{ColumnPair, Digits, MAX_PRECISION, SchemaDiff, TypeChange, common_canonical_type};
pub use secret::Secret;
pub use shaping::*;
pub use shaping_rules::*;
pub use stored_type::*;
pub use table::*;
pub use table_name::{TableName, TablePattern, check_patterns_match};
pub use target_naming::{MAX_NAME_BYTES, Naming};
pub use tracked_table::{CaptureEnd, SchemaTransition, TrackedTable};
pub use type_rules::TypeRules;
pub use type_support::TypeSupport;
pub use value::{BadValue, VALUE_LIMIT, Value};
pub use versions::{BEFORE_HISTORY, Validity, VersionChange};
pub use warehouse::Warehouse;

/// For `skip_serializing_if`, to leave a field out of stored JSON while it has its default value.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
