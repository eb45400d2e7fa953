//! Every warehouse, over the wire. ClickHouse runs with the other tests, and `make test-warehouses` runs them all.

mod actions;
mod emulators;
mod layouts;
mod live;
mod memory;
mod merge_into;
mod native_json;
mod partitions;
mod refusals;
mod scenarios;
mod stand_in;
mod trial;
mod vendors;

pub use stand_in::StandIn;

use crate::{conformance::targets::TestTarget, rig::River};

fn attach(vendor: &'static str, river: &mut River) -> Box<dyn TestTarget> {
    StandIn::start(vendor).attach(river)
}

/// The conformance suite, with these attributes on each test.
macro_rules! suite {
    ([$($attribute:meta)?] $test:ident => $body:expr) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            $body
        }
    };
    ($attributes:tt $attach:expr) => {
        $crate::warehouses::suite! { $attributes $attach;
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
    ($attributes:tt $attach:expr; $($module:ident::$test:ident),*) => {$(
        $crate::warehouses::suite! { $attributes $test => $crate::conformance::targets::$module::$test(&$attach) }
    )*};
}
use suite;

macro_rules! warehouses {
    ($($module:ident $vendor:literal $attributes:tt)*) => {$(
        mod $module {
            use super::*;

            suite!($attributes |river: &mut River| attach($vendor, river));
            suite!($attributes lost_answers_and_throttling_change_nothing => scenarios::faults($vendor));
            suite!($attributes each_member_keeps_to_its_own_rows => merge_into::each_member_keeps_to_its_own_rows($vendor));
            suite!($attributes dates_stored_as_text_tell_partitions_apart => partitions::dates_stored_as_text_tell_partitions_apart($vendor));
            suite!($attributes |river: &mut River| attach($vendor, river); stored_types::decimals_widen_or_name_their_fix,
                stored_types::members_share_one_scale, stored_types::arrays_arrive_as_lists_or_name_their_fix);
            suite!($attributes native_json_is_stored_and_verified_or_refused => native_json::is_stored_and_verified_or_refused($vendor));
            suite!($attributes methods_expressions_and_verify => scenarios::features($vendor));
            suite!($attributes conforms_and_keeps_nothing => trial::conforms_and_keeps_nothing($vendor));
            suite!($attributes a_logic_river_runs_its_steps => crate::logic::warehouse::steps($vendor));
            suite!($attributes a_load_that_is_cut_off_or_refused_is_finished => scenarios::interruptions($vendor));
            suite!($attributes actions_control_the_history => actions::history_is_skipped_replayed_discarded_and_adopted($vendor));
            suite!($attributes a_history_keeps_no_hash_once_hashing_ends => actions::a_history_keeps_no_hash_once_hashing_ends($vendor));
            suite!($attributes a_load_that_loses_rows_is_not_merged => refusals::a_load_that_loses_rows_is_not_merged($vendor));
            suite!($attributes a_lost_grant_or_a_conflict_resyncs_nothing => refusals::a_lost_grant_or_a_conflict_resyncs_nothing($vendor));
            suite!($attributes rows_move_and_layouts_change => layouts::rows_move_and_layouts_change(StandIn::start($vendor)));
            suite!($attributes a_merge_is_bounded_by_a_key_that_can_change => layouts::a_merge_is_bounded_by_a_key_that_can_change($vendor));
            suite!($attributes a_large_result_stays_within_memory => crate::logic::memory::on_a_warehouse($vendor));
            suite!($attributes a_large_load_stays_within_memory => memory::a_large_load_stays_within_memory($vendor));
        }
    )*};
}

warehouses! {
    clickhouse "clickhouse" []
    snowflake "snowflake" [ignore = "make test-warehouses"]
    bigquery "bigquery" [ignore = "make test-warehouses"]
    redshift "redshift" [ignore = "make test-warehouses"]
    databricks "databricks" [ignore = "make test-warehouses"]
    athena "athena" [ignore = "make test-warehouses"]
    azure_sql "azureSql" [ignore = "make test-warehouses"]
    synapse "synapse" [ignore = "make test-warehouses"]
    treasure_data "treasureData" [ignore = "make test-warehouses"]
    firebolt "firebolt" [ignore = "make test-warehouses"]
}
