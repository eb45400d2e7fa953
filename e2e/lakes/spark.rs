//! Spark reads the Iceberg tables. `make test-warehouses` runs these tests, because they need Java and take minutes.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::{LazyLock, Mutex, PoisonError},
};

use serde_json::json;
use tempfile::TempDir;

use super::{
    Format, Lake,
    layouts::{KINDS, MOVE, change_layouts, every_transform, small_events},
    upgrade,
};
use crate::{
    conformance::targets::{Pipeline, TableContents, TestTarget, modes, types},
    rig::{Outcome, River, assert_says, program, scratch, tools},
};

/// A lake on disk, read by Spark.
#[derive(Clone)]
struct Spark(Lake);

impl Spark {
    fn select(&self, table: &str, filter: &str) -> Outcome<TableContents> {
        /// It ends when its input does.
        static SPARK: LazyLock<Mutex<(Child, TempDir)>> = LazyLock::new(|| {
            let (mut python, folder) = (program(tools().join("spark/bin/python")), scratch());
            python.args(["-c", include_str!("spark.py")]).current_dir(&folder).env("HOME", folder.path());
            python.env("SPARK_LOCAL_IP", "127.0.0.1").env("LC_ALL", "C.UTF-8");
            python.env("PYSPARK_PYTHON", tools().join("spark/bin/python"));
            let child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
            Mutex::new((child.expect("Spark is there: run e2e/tools/install spark"), folder))
        });
        let (mut spark, mut answer) = (SPARK.lock().unwrap_or_else(PoisonError::into_inner), String::new());
        let request = json!({"folder": self.0.folder(table), "where": filter});
        writeln!(spark.0.stdin.as_ref().unwrap(), "{request}").unwrap();
        BufReader::new(spark.0.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        serde_json::from_str(&answer).expect("Spark answers")
    }
}

impl TestTarget for Spark {
    fn read(&self, _schema: &str, table: &str) -> Outcome<TableContents> {
        self.select(table, "true")
    }

    fn cannot_hold(&self) -> &[&str] {
        self.0.cannot_hold()
    }

    fn has_decimals(&self) -> bool {
        self.0.has_decimals()
    }

    fn has_lists(&self) -> bool {
        self.0.has_lists()
    }

    fn first_entries(&self) -> Vec<serde_json::Value> {
        self.0.first_entries()
    }
}

fn plain(river: &mut River) -> Box<dyn TestTarget> {
    Box::new(Spark(Lake::on_disk(river, Format::Iceberg)))
}

fn partitioned(river: &mut River) -> Box<dyn TestTarget> {
    Box::new(Spark(Lake::partitioned(river, Format::Iceberg)))
}

#[test]
#[ignore = "needs Spark"]
fn every_type() {
    types::extreme_values_arrive_or_fail_their_table(&plain);
}

#[test]
#[ignore = "needs Spark"]
fn every_loading_mode_of_partitioned_tables() {
    modes::every_loading_mode_follows_the_source(&partitioned);
}

#[test]
#[ignore = "needs Spark"]
fn tables_of_earlier_versions_once_a_worker_has_started() {
    let mut river = River::new(upgrade::SETUP);
    let spark = Spark(Lake::on_disk(&mut river, Format::Iceberg));
    let pipeline = Pipeline::of(river, Box::new(spark.clone()));
    upgrade::load_as_before(&pipeline, &spark.0);
    assert_says(&spark.select("shifts", "true").unwrap_err(), &["does not support time"]);
    assert_says(&spark.select("tokens", "true").unwrap_err(), &["getUTF8String"]);
    pipeline.replicate("", &["shifts", "tokens"]);
}

#[test]
#[ignore = "needs Spark"]
fn changes_of_columns_and_layouts() {
    change_layouts(&mut Pipeline::new(&plain, &small_events()), |_, _| ());
}

#[test]
#[ignore = "needs Spark"]
fn every_transform_with_deletes_and_filters() {
    let layouts = every_transform(Format::Iceberg);
    let tables: Vec<_> = layouts.iter().map(|(table, _)| *table).collect();
    let on_each = |script: &str| tables.iter().map(|table| script.replace('@', table)).collect::<String>();
    // With these copies, a file keeps enough rows to get a delete file instead of being rewritten.
    let copies = "INSERT INTO @ SELECT id + 10 * g, flag, small, big, price, größe, day, clock, local, at, token, bytes
                  FROM @, generate_series(1, 50) g;";
    let mut river = River::new(&(on_each(KINDS) + &on_each(copies)));
    let spark = Spark(Lake::on_disk(&mut river, Format::Iceberg));
    let mut pipeline = Pipeline::of(river, Box::new(spark.clone()));
    let entry = |(table, fields): &(&str, _)| json!({"name": format!("public.{table}"), "partitionBy": fields});
    pipeline.override_tables(layouts.iter().map(entry).collect());
    pipeline.river.once();
    pipeline.replicate(&(on_each(MOVE) + &on_each("DELETE FROM @ WHERE id IN (3, 7);")), &tables);

    // Spark applies the transforms to a filter, so it finds these rows only if they are in the right partitions.
    let filters = [
        "flag",
        "small = -1",
        "big = 5000000000",
        "price = -1.28",
        "größe = 'é%20'",
        "day = '1969-12-31'",
        "clock = '23:59:59.5'",
        "local < '1970-01-01'",
        "at = '2029-12-31 23:30:00Z'",
        "at IS NULL",
    ];
    for table in tables {
        let summary =
            format!("lake.iceberg_table('public', '{table}').current_snapshot().summary['total-delete-files']");
        assert_eq!(spark.0.python(&summary), "3");
        for filter in filters {
            let wanted = pipeline.river.source.number(&format!("SELECT count(*) FROM {table} WHERE {filter}"));
            let found = spark.select(table, &filter.replace("größe", "`größe`")).unwrap().rows.len();
            assert!(wanted > 0 && found as i64 == wanted, "{table} has {found} rows where {filter}, not {wanted}");
        }
    }
}
