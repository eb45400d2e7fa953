//! What every connector must do. A [`Subject`] names a target and reads its tables back by means other than
//! Tailrace's, and `conforms!` makes the tests for it.

pub mod faults;
pub mod modes;
mod postgres;
pub mod schemas;
pub mod shaping;
mod trial;
pub mod types;

pub use trial::Trial;

use crate::rig::{Outcome, River};

/// A whole table, with Tailrace's own columns.
#[derive(Debug, Default, serde::Deserialize)]
pub struct Found {
    /// In the table's order.
    pub columns: Vec<String>,
    /// Each value as any text that PostgreSQL reads as the source column's type: `t` or `true`, `\x00ff`, ISO times.
    pub rows: Vec<Vec<Option<String>>>,
}

pub trait Subject {
    /// The names are those in the River's status.
    fn read(&self, schema: &str, table: &str) -> Outcome<Found>;

    /// The [`types::EXTREMES`] that must fail their table. All others must arrive.
    fn cannot_hold(&self) -> &[&str] {
        &[]
    }

    /// If not, it must refuse an `expression`.
    fn calculates(&self) -> bool {
        true
    }

    /// If not, it must refuse `mergeInto`.
    fn merges_tables(&self) -> bool {
        true
    }

    /// If not, a column whose width differs among members must be given one `type`.
    fn retypes_merged_columns(&self) -> bool {
        true
    }

    /// It keeps a log of changes whatever the loading mode, and never touches a row that it has written.
    fn only_appends(&self) -> bool {
        false
    }
}

/// Points the River's Target at an empty place, and may set `target.schema`.
pub type Attach<'a> = &'a dyn Fn(&mut River) -> Box<dyn Subject>;

/// `conforms!(attach)` makes the suite's tests in the module that calls it.
macro_rules! conforms {
    ($attach:expr) => {
        $crate::conformance::conforms! { $attach;
            modes::every_loading_mode_follows_the_source,
            types::extreme_values_arrive_or_fail_their_table,
            faults::each_change_lands_once_despite_crashes_and_a_stale_writer,
            schemas::columns_and_names_follow_the_source,
            shaping::rules_apply_or_are_refused
        }
    };
    ($attach:expr; $($module:ident::$test:ident),*) => {$(
        #[test]
        fn $test() {
            $crate::conformance::$module::$test(&$attach);
        }
    )*};
}
pub(crate) use conforms;
