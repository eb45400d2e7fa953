//! What analysts do with decimals and lists, in readers that know nothing of Tailrace.

use serde_json::json;

use super::{Format, Lake, pipeline};
use crate::rig::each;

const SETUP: &str = "
    CREATE TABLE sales (id int PRIMARY KEY, amount numeric, cash money, tags text[], counts int[]);
    INSERT INTO sales VALUES (1, 998.73, 1000.25, '{\"a b\",x}', '{1,NULL}'), (2, 1364.52, -0.05, '{x}', '{}'),
                             (3, NULL, NULL, NULL, '{4}')";

fn iceberg_type(lake: &Lake, column: &str) -> String {
    let code = format!("str(lake.iceberg_table('public', 'sales').schema().find_type('{column}'))");
    lake.python(&code).as_str().unwrap().into()
}

#[test]
fn readers_sum_decimals_and_unnest_lists() {
    each([Format::Parquet, Format::Iceberg, Format::Delta], |format| {
        let (pipeline, lake) = pipeline(format, SETUP);
        let plan = pipeline.river.cli(&["check", "--plan"]);
        plan.expect(0, &["decimal(38,", "decimal(19,2)", "list<string>"]);
        pipeline.replicate("", &["sales"]);
        let folder = "{lake.folder('public', 'sales')}";
        let readers = match format {
            Format::Iceberg => [
                format!("db.sql(f\"FROM iceberg_scan('{folder}')\")"),
                "db.from_arrow(lake.iceberg_table('public', 'sales').scan().to_arrow())".into(),
            ],
            Format::Delta => [
                format!("db.sql(f\"FROM delta_scan('{folder}')\")"),
                "db.from_arrow(lake.delta_table('public', 'sales').to_pyarrow_table())".into(),
            ],
            _ => [
                format!("db.sql(f\"FROM read_parquet('{folder}/*/*')\")"),
                format!("db.from_arrow(pyarrow.parquet.read_table(glob.glob(f\"{folder}/*/*\")))"),
            ],
        };
        for reader in readers {
            let answer = lake.python(&format!(
                "{reader}.query('t', \"SELECT sum(amount) = 2363.25, max(amount) = 1364.52, sum(cash) = 1000.20, \
                 (SELECT list(tag ORDER BY tag) FROM (SELECT unnest(tags) AS tag FROM t)), \
                 (SELECT [sum(n), count(*)] FROM (SELECT unnest(counts) AS n FROM t)) FROM t\").fetchall()"
            ));
            assert_eq!(answer, json!([[true, true, true, ["a b", "x", "x"], [5, 3]]]), "{reader}");
        }
    });
}

#[test]
fn a_later_file_of_a_snapshot_widens_the_scale_and_verify_compares_numbers() {
    let setup = "CREATE TABLE sales (id int PRIMARY KEY, amount numeric, filler text);
        INSERT INTO sales SELECT g, CASE g WHEN 60 THEN 1 / 3.0 ELSE 1.50 END, repeat('x', 1000) FROM generate_series(1, 60) g;
        ANALYZE sales";
    let (mut pipeline, lake) = pipeline(Format::Iceberg, setup);
    pipeline.river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 10);
    pipeline.crash_at("load.staging_filled");
    pipeline.replicate("", &["sales"]);
    assert_eq!(iceberg_type(&lake, "amount"), "decimal(38, 24)");
    pipeline.river.cli(&["check", "--plan"]).expect(0, &["decimal(38,24)"]);
    pipeline.river.cli(&["verify"]).expect(0, &["60 rows"]);

    lake.python(
        "table = lake.writable_iceberg_table('sales')
         changed = '* REPLACE ((CASE id WHEN 7 THEN 1.500000000000000000000001 ELSE amount END)::decimal(38,24) AS amount)'
         table.overwrite(db.from_arrow(table.scan().to_arrow()).select(changed).to_arrow_table())",
    );
    pipeline.river.cli(&["verify"]).expect(1, &["1 of 60 rows", "(7)"]);
}

#[test]
fn target_types_casts_every_column_of_a_type() {
    let (mut pipeline, lake) =
        pipeline(Format::Iceberg, &format!("{SETUP}; ALTER TABLE sales ADD own numeric DEFAULT 2"));
    let river = &mut pipeline.river;
    river.set("target.json", "Native").cli(&["check"]).expect(2, &["target.json is Native", "Remove"]);
    river.set("target.json", "Text").set("target.types", json!([{"from": "numric", "to": "text"}]));
    river.cli(&["check"]).expect(2, &["Did you mean numeric?"]);
    river.set("target.types", json!([{"from": "numeric", "to": "number(5)"}]));
    river.once_fails(&["target.types gives the column amount", "number"]);

    river.set("target.types", json!([{"from": "numeric", "to": "numeric(20,4)"}, {"from": "int[]", "to": "text"}]));
    pipeline.override_tables(json!([{"name": "public.sales", "columns": [{"name": "own", "type": "bigint"}]}]));
    pipeline.replicate("", &["sales"]);
    pipeline.replicate("INSERT INTO sales VALUES (4, 0.5, 1, '{}', '{{1},{2}}')", &["sales"]);
    let types = ["amount", "own", "counts", "tags"].map(|column| iceberg_type(&lake, column));
    assert_eq!(types, ["decimal(20, 4)", "long", "string", "list<string>"]);
}

#[test]
fn reloading_a_part_widens_the_scale_for_rows_that_were_never_loaded() {
    let (mut pipeline, lake) =
        pipeline(Format::Iceberg, &format!("{SETUP}; UPDATE sales SET amount = 1 / 3.0 WHERE id = 1"));
    pipeline.override_tables(json!([{"name": "public.sales", "historicalLoad": "Skip"}]));
    pipeline.river.once();
    assert_eq!(iceberg_type(&lake, "amount"), "decimal(38, 9)");
    pipeline.river.cli(&["history", "restart", "public.sales", "--where", "id < 9"]).expect(0, &[]);
    assert_eq!(iceberg_type(&lake, "amount"), "decimal(38, 24)");
    pipeline.replicate("UPDATE sales SET amount = 2 WHERE id = 2", &["sales"]);
}

#[test]
fn a_new_column_that_target_types_matches_is_still_ignored() {
    let (mut pipeline, _) = pipeline(Format::Iceberg, SETUP);
    pipeline.river.set("target.types", json!([{"from": "numeric", "to": "numeric(20,4)"}]));
    pipeline.river.set("schemaChanges", "IgnoreNewColumns").once();
    pipeline.river.source.sql("ALTER TABLE sales ADD salary numeric DEFAULT 1; INSERT INTO sales VALUES (4)");
    pipeline.river.once();
    let rows = pipeline.rows("sales");
    assert!(rows.len() == 4 && !rows[0].contains_key("salary"), "{rows:?}");
    pipeline.river.cli(&["verify"]).expect(0, &[]);
}
