//! What every target must do. A [`TestTarget`] reads a target's tables back without using Tailrace, and
//! `target_suite!` defines the tests for it.

pub mod faults;
pub mod modes;
pub mod partitions;
pub mod parts;
mod pipeline;
mod postgres;
pub mod restamps;
pub mod schemas;
pub mod shaping;
pub mod stamps;
pub mod stored_types;
pub mod types;
pub mod versions;

pub use pipeline::Pipeline;

use crate::rig::{Outcome, River};

/// A whole table, with Tailrace's own columns.
#[derive(Debug, Default, serde::Deserialize)]
pub struct TableContents {
    /// In the table's order.
    pub columns: Vec<String>,
    /// Each value as any text that PostgreSQL reads as the source column's type: `t` or `true`, `\x00ff`, ISO times.
    pub rows: Vec<Vec<Option<String>>>,
}

pub trait TestTarget {
    /// The names are those in the River's status.
    fn read(&self, schema: &str, table: &str) -> Outcome<TableContents>;

    /// The [`types::EXTREMES`] that must fail their table. All others must arrive.
    fn cannot_hold(&self) -> &[&str] {
        &[]
    }

    /// Whether it stores a `numeric` without a precision as a decimal. Other [`types::EXTREMES`] then fail their table.
    fn has_decimals(&self) -> bool {
        false
    }

    /// The same for arrays as lists.
    fn has_lists(&self) -> bool {
        false
    }

    /// Whether it evaluates an `expression`. If not, it must refuse one.
    fn calculates(&self) -> bool {
        true
    }

    /// Whether it supports `mergeInto`. If not, it must refuse it.
    fn merges_tables(&self) -> bool {
        true
    }

    /// If not, a column whose width differs among members must be given one `type`.
    fn retypes_merged_columns(&self) -> bool {
        true
    }

    /// The entries that come first in the River's `tables`. They select every table of `public`.
    fn first_entries(&self) -> Vec<serde_json::Value> {
        vec![serde_json::json!({"name": "public.*"})]
    }

    /// It keeps a log of changes whatever the loading mode, and never touches a row that it has written.
    fn only_appends(&self) -> bool {
        false
    }
}

/// Points the River's Target at an empty place, and may set `target.schema`.
pub type Attach<'a> = &'a dyn Fn(&mut River) -> Box<dyn TestTarget>;

/// `target_suite!(attach)` defines the suite's tests in the module that calls it.
macro_rules! target_suite {
    ($attach:expr) => {
        $crate::conformance::targets::target_suite! { $attach;
            modes::every_loading_mode_follows_the_source,
            types::extreme_values_arrive_or_fail_their_table,
            faults::each_change_lands_once_despite_crashes_and_a_stale_writer,
            schemas::columns_and_names_follow_the_source,
            partitions::only_the_partition_that_came_or_went_is_loaded,
            parts::only_the_matching_rows_are_reloaded,
            restamps::a_row_whose_values_change_gets_a_later_stamp,
            shaping::rules_apply_or_are_refused,
            stamps::a_reload_stamps_only_the_rows_that_differ,
            versions::scd2_shows_each_state_that_the_source_had
        }
    };
    ($attach:expr; $($module:ident::$test:ident),*) => {$(
        #[test]
        fn $test() {
            $crate::conformance::targets::$module::$test(&$attach);
        }
    )*};
}
pub(crate) use target_suite;
