//! `check` reports a grant that many tables lack as one finding, with SQL that can be run as it is printed.

use serde_json::json;

use crate::rig::{River, assert_says};

/// A River whose source has 137 tables in the schema `sales`, which the superuser owns. One name needs quoting.
/// The River reads through the publication `theirs`, which `more` must create.
fn river_of_137_tables(more: &str) -> River {
    let tables: String = (1..137).map(|n| format!("CREATE TABLE sales.t{n} (id int PRIMARY KEY);")).collect();
    let mut river = River::new("");
    river.source.as_superuser().sql(&format!(
        r#"CREATE SCHEMA sales; {tables} CREATE TABLE sales."Order ""Lines""" (id int PRIMARY KEY); {more}"#
    ));
    river.set("source.postgres.publication", "theirs").set("tables", json!([{"name": "sales.*"}]));
    river
}

/// The labels of the findings about tables, such as `ok` or `FAILED`.
fn table_findings(report: &str) -> Vec<&str> {
    let findings = report.lines().filter_map(|line| line.trim_start().split_once(' '));
    let about_tables = findings
        .filter(|(label, rest)| ["ok", "warning", "FAILED"].contains(label) && rest.trim_start().starts_with("table"));
    about_tables.map(|(label, _)| label).collect()
}

/// Asserts that `check` has one finding for all 137 tables, and that it passes after the SQL in that finding has run.
/// Returns the SQL, which begins with `keyword`.
#[track_caller]
fn apply_the_suggested_fix(river: &River, keyword: &str) -> String {
    let report = river.cli(&["check"]).expect(1, &["137 tables"]).said();
    assert_eq!(table_findings(&report), ["FAILED"], "{report}");
    let fixes: Vec<_> = report.lines().filter_map(|line| Some(&line[line.find(keyword)?..])).collect();
    assert_eq!(fixes.len(), 1, "{report}");

    river.source.as_superuser().sql(fixes[0]);
    let after = river.cli(&["check"]).expect(0, &["137 tables"]).said();
    assert_eq!(table_findings(&after), ["ok"], "{after}");
    assert!(!after.contains(keyword), "{after}");
    fixes[0].to_owned()
}

#[test]
fn unreadable_tables_get_one_grant_on_their_schema() {
    let river = river_of_137_tables("CREATE PUBLICATION theirs FOR ALL TABLES");
    let fix = apply_the_suggested_fix(&river, "GRANT ");
    assert_eq!(fix.matches("GRANT SELECT").count(), 1, "{fix}");
    assert_says(&fix, &["ALL TABLES IN SCHEMA"]);
}

#[test]
fn the_grant_leaves_out_an_unreadable_table_that_the_river_skips() {
    let mut river = river_of_137_tables(
        "CREATE TABLE sales.salaries (id int PRIMARY KEY); CREATE PUBLICATION theirs FOR ALL TABLES",
    );
    river.set("tables", json!([{"name": "sales.*"}, {"name": "sales.salaries", "skip": true}]));
    let fix = apply_the_suggested_fix(&river, "GRANT ");
    assert_eq!(fix.matches("GRANT SELECT").count(), 1, "{fix}");
    assert!(!fix.contains("ALL TABLES IN SCHEMA"), "{fix}");
    assert_eq!(river.source.sql("SELECT has_table_privilege('sales.salaries', 'SELECT')"), "f");
}

#[test]
fn tables_missing_from_a_users_publication_get_one_statement() {
    let river = river_of_137_tables(
        "GRANT USAGE ON SCHEMA sales TO app; GRANT SELECT ON ALL TABLES IN SCHEMA sales TO app; CREATE PUBLICATION theirs",
    );
    let fix = apply_the_suggested_fix(&river, "ALTER PUBLICATION ");
    assert_eq!(fix.matches("ALTER PUBLICATION").count(), 1, "{fix}");
    assert_says(&fix, &[r#""Order ""Lines""""#]);
    assert_eq!(river.source.number("SELECT count(*) FROM pg_publication_tables"), 137);
}
