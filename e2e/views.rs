//! Views that users build on the tables of a PostgreSQL target, as dbt does.

use serde_json::json;

use crate::rig::{Database, River};

const PEOPLE: &str = "CREATE TABLE people (id int PRIMARY KEY, code varchar(3), email text, pin int, note text);
                      INSERT INTO people SELECT g, 'abc', 'secret' || g, 987650 + g, 'note' FROM generate_series(1, 3) g;";

const VIEWS: &str = "
    CREATE SCHEMA mart;
    CREATE VIEW mart.staged WITH (security_barrier) AS WITH source AS (SELECT * FROM public.people) SELECT * FROM source;
    CREATE VIEW mart.\"On top\" AS SELECT s.*, upper(p.note) AS loud FROM mart.staged s JOIN public.people p USING (id);
    COMMENT ON VIEW mart.staged IS 'it''s staged'; COMMENT ON COLUMN mart.staged.code IS 'short';
    GRANT SELECT ON mart.staged TO PUBLIC; GRANT SELECT (id) ON mart.\"On top\" TO PUBLIC;";

const STORED: &str =
    "CREATE MATERIALIZED VIEW mart.stored AS TABLE mart.\"On top\"; CREATE UNIQUE INDEX ON mart.stored (id);";

/// Everything about the views but their queries and their columns' types.
const PROPERTIES: &str = "
    SELECT relname, relowner::regrole, relacl, reloptions, obj_description(oid), relispopulated,
           ARRAY(SELECT (attname, attacl, col_description(attrelid, attnum))::text FROM pg_attribute
                 WHERE attrelid = c.oid ORDER BY attnum)
    FROM pg_class c WHERE relnamespace = 'mart'::regnamespace ORDER BY 1";

fn hide(river: &mut River) {
    let columns = json!([{"name": "email", "exclude": true}, {"name": "pin", "hash": {}}]);
    river.set(
        "tables",
        json!([{"name": "public.people", "deletes": "Soft", "droppedColumns": "Drop", "columns": columns}]),
    );
    river.once();
}

#[track_caller]
fn assert_hidden(target: &Database, relations: &[&str]) {
    for relation in relations {
        let rows = target.sql(&format!("SELECT (to_jsonb(t) - ARRAY['__lsn', '__ts_ms', '__loaded_at', '__transaction_order'])::text FROM {relation} t"));
        assert!(rows.lines().count() >= 3 && !rows.contains("secret") && !rows.contains("98765"), "{relation}: {rows}");
    }
}

fn loaded_people() -> River {
    let mut river = River::new(PEOPLE);
    river.set("tables", json!([{"name": "public.people", "deletes": "Soft", "droppedColumns": "Drop"}])).once();
    river
}

#[test]
fn views_keep_working_when_columns_are_dropped_widened_and_hidden() {
    let mut river = loaded_people();
    river.target.sql(&format!("{VIEWS} {STORED} CREATE MATERIALIZED VIEW mart.whole AS SELECT to_jsonb(p) - ARRAY['__lsn', '__ts_ms', '__loaded_at', '__transaction_order'] AS doc FROM people p"));
    let properties = river.target.sql(PROPERTIES);
    river.target.sql("ALTER DEFAULT PRIVILEGES IN SCHEMA mart GRANT SELECT ON TABLES TO PUBLIC");

    river.replicate("ALTER TABLE people DROP note; INSERT INTO people VALUES (4)", &["people"]);
    assert_eq!(river.target.sql(r#"SELECT count(*), count(note), count(loud) FROM mart."On top""#), "4|0|0");
    assert_eq!(river.target.number("SELECT count(*) FROM pg_attribute WHERE attname LIKE '\\_\\_dropped%'"), 0);
    river.cli(&["activity"]).expect(0, &["reads as NULL in mart.staged"]);

    river.replicate("ALTER TABLE people ALTER code TYPE text; UPDATE people SET code = 'longer'", &["people"]);
    river.replicate("ALTER TABLE people ALTER id TYPE bigint; INSERT INTO people VALUES (5000000000)", &["people"]);
    assert_eq!(river.target.sql("SELECT max(id), max(code) FROM mart.stored"), "5000000000|longer");

    river.source.sql("DELETE FROM people WHERE id = 1");
    hide(&mut river);
    assert_hidden(&river.target, &["people", "mart.staged", r#"mart."On top""#, "mart.stored", "mart.whole"]);
    assert_eq!(river.target.number("SELECT max(length(pin)) FROM mart.stored"), 64);
    let without_default_acl =
        |text: String| text.replace(&format!("{{{0}=arwdDxtm/{0}}}", river.target.user), "<null>");
    assert_eq!(without_default_acl(river.target.sql(PROPERTIES)), properties);
}

#[test]
fn the_views_of_another_role_neither_stop_a_table_nor_show_hidden_values() {
    let mut river = loaded_people();
    let other = river.target.as_superuser();
    other.sql(VIEWS);
    river.replicate("ALTER TABLE people DROP note; INSERT INTO people VALUES (4)", &["people"]);
    river.replicate("ALTER TABLE people ADD note int DEFAULT 1", &["people"]);
    assert_eq!(other.sql(r#"SELECT count(*), count(note) FROM mart."On top""#), "4|0");

    hide(&mut river);
    assert_hidden(&other, &["people", "mart.staged", r#"mart."On top""#]);
    river.cli(&["verify"]).expect(0, &[]);

    river.source.sql("ALTER TABLE people ALTER code TYPE text");
    river.once_fails(&["column code", "mart.staged", "member of that role"]);
    other.sql("DROP SCHEMA mart CASCADE");
    river.once();
    assert_eq!(other.number("SELECT count(*) FROM pg_attribute WHERE attname LIKE '\\_\\_dropped%'"), 0);
}

#[test]
fn a_materialized_view_that_cannot_be_refreshed_does_not_keep_hidden_values() {
    let mut river = loaded_people();
    let other = river.target.as_superuser();
    other.sql(
        "CREATE MATERIALIZED VIEW emails AS SELECT id, email FROM people; CREATE VIEW ids AS SELECT id FROM people;
         CREATE MATERIALIZED VIEW notes AS SELECT id, note FROM people",
    );
    river.replicate("ALTER TABLE people DROP note", &["people"]);

    other.sql("CREATE POLICY own ON people AS RESTRICTIVE USING (email = current_user)");
    let columns = json!([{"name": "email", "exclude": true}]);
    river.set("tables", json!([{"name": "public.people", "deletes": "Soft", "columns": columns}]));
    river.once_fails(&["public.emails", "WITH NO DATA"]);
    other.sql("DROP POLICY own ON people");
    hide(&mut river);
    assert_eq!(["emails", "ids", "notes"].map(|view| other.has_table(view)), [false, true, true]);
    river.cli(&["activity"]).expect(0, &["Dropped the view public.emails", "email FROM public.people"]);
}
