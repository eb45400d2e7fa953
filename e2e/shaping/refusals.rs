use serde_json::json;

use super::assert_nowhere;
use crate::rig::{ITEMS, OTHERS, River};

#[test]
fn sql_that_is_more_than_one_value_of_one_row_is_refused_by_name() {
    let both = "CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int);
                CREATE FUNCTION many(int) RETURNS SETOF int LANGUAGE sql AS 'SELECT 1'";
    let mut river = River::new(&format!("{ITEMS} {both}"));
    river.target.sql(both);
    for (sql, status, name) in [
        ("1; DROP TABLE items", 2, "second statement"),
        ("DROP TABLE items", 2, "DROP"),
        ("(SELECT 1 FROM items a JOIN items b USING (id))", 2, "JOIN"),
        ("sum(id)", 2, "aggregate sum()"),
        ("row_number() OVER ()", 2, "window function"),
        ("generate_series(1, id)", 2, "set-returning function generate_series()"),
        ("public.total(id)", 1, "aggregate"),
        ("public.many(id)", 1, "set-returning function"),
    ] {
        let column = |field: &str| json!({"columns": [{"name": "x", field: sql, "type": "int"}]});
        for mut entry in [column("expression"), column("sourceExpression"), json!({"where": format!("{sql} > 0")})] {
            entry["name"] = "public.items".into();
            river.set("tables", json!([entry])).cli(&["check"]).expect(status, &["public.items", name, "Logic River"]);
        }
    }
    let column = |column| json!({"columns": [column]});
    for (mut entry, status, words) in [
        (json!({"where": "true) OR (true"}), 2, "parentheses"),
        (json!({"where": "now() > '2020-01-01'"}), 2, "uses now"),
        (json!({"where": "pg_try_advisory_lock(1)"}), 1, "uses pg_try_advisory_lock"),
        (json!({"where": "id"}), 1, "must be type boolean"),
        (json!({"where": "nmae = ''"}), 1, "\"nmae\" does not exist"),
        (column(json!({"name": "id", "exclude": true})), 1, "part of the key"),
        (column(json!({"name": "name", "type": "strnig"})), 1, "\"strnig\" does not exist"),
        (column(json!({"name": "name", "targetName": "__lsn"})), 2, "reserved for a metadata column"),
        (column(json!({"name": "name", "expression": "1"})), 1, "would replace"),
        (column(json!({"name": "x", "expression": "nmae", "type": "text"})), 1, "refused by the target"),
    ] {
        entry["name"] = "public.items".into();
        river.set("tables", json!([entry])).cli(&["check"]).expect(status, &["public.items", words]);
    }
    river.once_fails(&["refused by the target"]);
}

#[test]
fn neither_a_rename_nor_an_error_lets_a_hidden_value_out() {
    let mut river = River::new(&format!(
        "{OTHERS} CREATE TABLE cards (id int PRIMARY KEY, number text); INSERT INTO cards VALUES (1, '11')"
    ));
    let rule = |name: &str| json!({"name": name, "exclude": true, "optional": true});
    let set = |river: &mut River, pattern: &str, columns| {
        river.set("tables", json!([{"name": "public.*"}, {"name": pattern, "columns": columns}]));
    };
    river.tune("BATCH_BYTES", 1);
    set(
        &mut river,
        "public.cards",
        json!([{"name": "number", "exclude": true}, {"name": "odd", "sourceExpression": "number::int % 2"}]),
    );
    river.once();
    river.source.sql("INSERT INTO cards VALUES (2, 'SECRET')");
    river.once_fails(&["public.cards", "22P02", "hidden value"]);

    river.source.sql("ALTER TABLE cards RENAME number TO pan; INSERT INTO cards VALUES (3, 'SECRET'); INSERT INTO others DEFAULT VALUES");
    river.once_fails(&["public.cards", "rule for the column number"]);
    river.assert_equal(&["others"]);
    set(&mut river, "public.*", json!([rule("number")]));
    river.once_fails(&["public.cards", "number was renamed to pan"]);

    set(&mut river, "public.*", json!([rule("pan"), rule("cvv")]));
    river.once();
    river.source.sql("ALTER TABLE cards ADD cvv text DEFAULT 'SECRET'; INSERT INTO cards VALUES (4, 'SECRET')");
    river.once();
    assert_eq!(
        (river.target.columns("cards").unwrap(), river.target.number("SELECT count(*) FROM cards")),
        ("id".into(), 4)
    );
    assert_nowhere(&river, "SECRET");
}

#[test]
fn nor_does_a_rename_under_a_query() {
    let mut river = River::new(ITEMS);
    let columns = json!([{"name": "name", "exclude": true, "optional": true}]);
    river.set("tables", json!([{"name": "public.asked", "query": "TABLE items", "columns": columns}])).once();
    river.source.sql("ALTER TABLE items RENAME name TO title");
    river.once_fails(&["name was renamed to title"]);
}
