//! `files`, `iceberg` and `delta`, read back by DuckDB, pyiceberg and deltalake.

mod catalogs;
mod cost;
mod files;
pub mod lake;
mod layouts;
mod managed_tables;
mod spark;
mod stored_types;
mod table_formats;
mod upgrade;

use lake::{Format, Lake};

use crate::{
    conformance::targets::{Pipeline, TestTarget},
    rig::River,
};

fn on_disk(format: Format) -> impl Fn(&mut River) -> Box<dyn TestTarget> {
    move |river| Box::new(Lake::on_disk(river, format))
}

fn on_minio(format: Format) -> impl Fn(&mut River) -> Box<dyn TestTarget> {
    move |river| Box::new(Lake::on_minio(river, format))
}

fn partitioned(format: Format) -> impl Fn(&mut River) -> Box<dyn TestTarget> {
    move |river| Box::new(Lake::partitioned(river, format))
}

/// A River of all tables into a lake on disk.
fn pipeline(format: Format, setup: &str) -> (Pipeline, Lake) {
    let mut river = River::new(setup);
    let lake = Lake::on_disk(&mut river, format);
    (Pipeline::of(river, Box::new(lake.clone())), lake)
}

/// Defines a module for each target, with the whole suite, or with the tests that are named.
macro_rules! targets {
    ($($name:ident: $attach:expr $(=> $($module:ident::$test:ident),+)?;)*) => {$(
        mod $name {
            use super::*;
            crate::conformance::targets::target_suite!($attach $(; $($module::$test),+)?);
        }
    )*};
}

targets! {
    parquet: on_disk(Format::Parquet);
    iceberg: on_disk(Format::Iceberg);
    delta: on_disk(Format::Delta);
    partitioned_iceberg: partitioned(Format::Iceberg);
    partitioned_delta: partitioned(Format::Delta);
    parquet_types: on_disk(Format::Parquet) => stored_types::decimals_widen_or_name_their_fix,
        stored_types::members_share_one_scale, stored_types::arrays_arrive_as_lists_or_name_their_fix;
    iceberg_types: on_disk(Format::Iceberg) => stored_types::decimals_widen_or_name_their_fix,
        stored_types::members_share_one_scale, stored_types::arrays_arrive_as_lists_or_name_their_fix;
    delta_types: on_disk(Format::Delta) => stored_types::decimals_widen_or_name_their_fix,
        stored_types::arrays_arrive_as_lists_or_name_their_fix;
    csv: on_disk(Format::Csv) => types::extreme_values_arrive_or_fail_their_table;
    json_lines: on_disk(Format::JsonLines) => types::extreme_values_arrive_or_fail_their_table;
    csv_on_minio: on_minio(Format::Csv) => faults::each_change_lands_once_despite_crashes_and_a_stale_writer;
    iceberg_on_minio: on_minio(Format::Iceberg) => faults::each_change_lands_once_despite_crashes_and_a_stale_writer;
    delta_on_minio: on_minio(Format::Delta) => faults::each_change_lands_once_despite_crashes_and_a_stale_writer;
}
