//! One table never stops the others.

use serde_json::json;

use crate::rig::{CHANGES, ITEMS, NEWEST, OTHERS, Postgres, River, assert_says, each, eventually, holds};

const ANOTHER: &str = "INSERT INTO others DEFAULT VALUES;";

#[test]
fn a_byte_with_no_utf8_form_costs_only_its_table_a_reload() {
    let source = Postgres::shared("sources", NEWEST).database_with("ENCODING 'WIN1252'");
    let mut river =
        River::between(source, Postgres::shared("targets", NEWEST).database(), &format!("{ITEMS} {OTHERS}"));
    river.set("tables", json!([{"name": "public.*"}, {"name": "public.others", "loadingMode": "AppendOnly"}])).once();
    river.source.sql(&format!(
        r"{ANOTHER} BEGIN; {ANOTHER} INSERT INTO items VALUES (50, convert_from('\x9d', 'WIN1252')); COMMIT; {ANOTHER}"
    ));
    river.once_fails(&["public.items"]);
    assert_eq!(
        river.target.sql("SELECT string_agg(__op, ' ' ORDER BY id) FROM others"),
        "snapshot insert insert insert"
    );
    river.replicate("UPDATE items SET name = 'é' WHERE id = 50", &["items"]);
}

#[test]
fn a_table_with_no_columns_fails_alone() {
    let river = River::new(&format!(
        "{ITEMS} CREATE TABLE bare (); ALTER TABLE bare REPLICA IDENTITY FULL; INSERT INTO bare DEFAULT VALUES"
    ));
    let said = river.once_fails(&["public.bare has no column"]);
    assert!(!said.contains("panicked"), "{said}");
    river.assert_equal(&["items"]);
}

#[test]
fn a_table_that_is_locked_on_the_source_joins_later_and_names_the_session() {
    let mut river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {OTHERS}"));
    let worker = river.set("tables", json!([{"name": "public.items"}])).stream();
    let vacuum = river.source.begin("LOCK others IN SHARE UPDATE EXCLUSIVE MODE");
    river.set("tables", json!([{"name": "public.*"}]));
    eventually(|| {
        let table = river.table("public.others").to_string();
        holds(table.contains(&format!("locked by process {}", vacuum.pid)), table)
    });
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    drop(vacuum);
    river.await_equal(&["others"]);
    worker.stop();
}

#[test]
fn a_table_that_is_locked_in_the_target_waits_alone_and_names_the_session() {
    let river = River::new(&format!("{ITEMS} {OTHERS}"));
    let worker = river.stream();
    let index_build = river.target.begin("CREATE INDEX ON items (name)");
    for first in [1000, 2000, 3000] {
        // Enough rows for a COPY.
        river
            .source
            .sql(&format!("BEGIN; INSERT INTO items SELECT generate_series({first}, {first} + 500); {ANOTHER} COMMIT"));
        river.await_equal(&["others"]);
    }
    eventually(|| {
        let table = river.table("public.items").to_string();
        holds(table.contains(&format!("locked by process {}", index_build.pid)), table)
    });
    drop(index_build);
    river.await_equal(&["items"]);
    assert!(!worker.log().contains("protocol"), "{}", worker.log());
    worker.stop();
}

#[test]
fn a_row_beyond_the_workers_memory_fails_its_table_alone_until_there_is_more() {
    each(["snapshot", "stream"], |way| {
        let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
        river.env.insert("TAILRACE_MEMORY_LIMIT_MIB".into(), "100".into());
        if way == "stream" {
            river.once();
        }
        river.source.sql(&format!("INSERT INTO items VALUES (50, repeat('x', 20 << 20)); {ANOTHER}"));
        river.once_fails(&[]);
        assert_says(&river.await_state("public.items", "Failed"), &["column name", "TAILRACE_MEMORY_LIMIT_MIB"]);
        river.assert_equal(&["others"]);
        river.env.remove("TAILRACE_MEMORY_LIMIT_MIB");
        river.once();
        assert_eq!(river.target.number("SELECT max(length(name)) FROM items"), 20 << 20);
    });
}
