use serde_json::{Value, json};

use super::{CRYPTO, assert_nowhere, compare, replicate};
use crate::rig::{LARGE, NEWEST, OTHERS, Postgres, River, each, eventually};

const ORDERS: &str = "
    CREATE TYPE size AS ENUM ('small', 'large'); CREATE DOMAIN amount AS numeric(8,2) NOT NULL;
    CREATE TABLE orders (id int PRIMARY KEY, card text, email text, pin int, qty int, price amount, code text,
                         size size, created_at timestamptz, note text, scan text);
    CREATE FUNCTION fill(int, int) RETURNS void LANGUAGE sql AS $$
        INSERT INTO orders SELECT g, 'SECRET card ' || g, nullif('SECRET mail ' || g, 'SECRET mail 2'), g * 11, g % 7, g * 1.25,
            g, (enum_range(NULL::size))[g % 2 + 1], '2030-01-01 23:00+00'::timestamptz + g * interval '1 hour',
            large(g), 'SECRET' || large(-g) FROM generate_series($1, $2) g $$;
    SELECT fill(1, 30);";

const WANTED: &str = "
    CREATE VIEW wanted.orders AS SELECT id, encode(sha256(convert_to(email, 'UTF8')), 'hex') AS email, qty AS quantity,
        price, code::bigint AS code, size::text, created_at, note, price * qty AS total, length(note) + qty AS weight,
        (created_at AT TIME ZONE 'UTC')::date AS day, size > 'small' AS big, right(card, 2) AS last_two,
        left(note, 4) AS start, left(note, qty) AS part, wanted.sha(scan) AS scan, wanted.mac(pin::text, 'pepper') AS pin
    FROM orders";

/// Updates leave the large values alone, so that the stream does not send them.
const CHANGES: &str = "
    SELECT fill(31, 60); UPDATE orders SET qty = qty + 1 WHERE id % 3 = 0; DELETE FROM orders WHERE id % 10 = 1;
    UPDATE orders SET id = -id WHERE id IN (4, 6, 44); UPDATE orders SET note = large(id + 100), email = NULL WHERE id = 5;
    UPDATE orders SET qty = 9 WHERE id = 7; DELETE FROM orders WHERE id = 7;
    UPDATE orders SET qty = 9 WHERE id = 8; UPDATE orders SET id = 808 WHERE id = 8; SELECT fill(8, 8);
    UPDATE orders SET note = large(0) WHERE id = 8";

fn rules(river: &mut River) -> Value {
    json!([
        {"name": "card", "exclude": true},
        {"name": "email", "hash": {}},
        {"name": "scan", "hash": {}},
        {"name": "pin", "hash": {"keyFrom": river.secret("pepper", "pepper")}},
        {"name": "qty", "targetName": "quantity"},
        {"name": "code", "type": "int8"},
        {"name": "total", "expression": "price * quantity -- before tax", "type": "numeric"},
        {"name": "weight", "expression": "length(note) + quantity"},
        {"name": "day", "sourceExpression": "created_at::date", "type": "date"},
        {"name": "big", "sourceExpression": "size > 'small'"},
        {"name": "last_two", "sourceExpression": "right(card, 2)"},
        {"name": "start", "sourceExpression": "left(note, 4)"},
        {"name": "part", "sourceExpression": "left(note, qty)"},
    ])
}

fn orders() -> River {
    let mut river = River::new(&format!("{LARGE} {CRYPTO} {ORDERS} {WANTED}"));
    let columns = rules(&mut river);
    river.set("tables", json!([{"name": "public.orders", "columns": columns}]));
    river
}

#[test]
fn every_rule_gives_the_same_by_snapshot_and_by_stream() {
    each([None, Some("Merge"), Some("DeleteInsert"), Some("InsertOnConflict"), Some("SwitchMerge")], |method| {
        let mut river = orders();
        river.set("target.mergeMethod", method);
        if method.is_none() {
            // Changes then lie in files of their own, and are read as a backlog.
            river.tune("BATCH_BYTES", 1000);
        }
        replicate(&river, "", &["orders"]);
        replicate(&river, CHANGES, &["orders"]);
        assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
        if method.is_none() {
            river.cli(&["verify"]).expect(0, &[]);
            river.target.sql(
                "UPDATE orders SET pin = email WHERE id = 12; UPDATE orders SET total = 0 WHERE id = 13;
                              UPDATE orders SET day = day + 1 WHERE id = 14",
            );
            river.cli(&["verify"]).expect(1, &["3 of 54 rows", "(12), (13), (14)"]);
            river.cli(&["verify", "--repair"]).expect(0, &["3 read again"]);
            compare(&river, "orders", "orders").unwrap();
            assert_nowhere(&river, "SECRET");
            assert_nowhere(&river, "pepper");
            let types =
                "SELECT DISTINCT pg_typeof(code), pg_typeof(day), pg_typeof(big), pg_typeof(weight) FROM orders";
            assert_eq!(river.target.sql(types), "bigint|date|boolean|integer");
        }
    });
}

#[test]
fn every_rule_gives_the_same_by_polling() {
    let query = "SELECT * FROM orders";
    each(
        [("Xmin", None), ("FullLoad", None), ("DeltaTimestamp", None), ("DeltaTimestamp", Some(query))],
        |(mode, query)| {
            let mut river = orders();
            let extract = json!({"mode": mode, "timestampColumn": (mode == "DeltaTimestamp").then_some("created_at")});
            let mut entry =
                json!({"name": "public.orders", "key": ["id"], "query": query, "extract": extract, "where": "qty < 5"});
            entry["columns"] = rules(&mut river);
            river.set("tables", json!([entry])).tune("BATCH_BYTES", 100_000);
            river.source.sql(&format!(
            "DROP VIEW wanted.orders; {WANTED} WHERE qty < 5; UPDATE orders SET created_at = created_at - interval '15 years'"
        ));
            replicate(&river, "", &["orders"]);
            replicate(
                &river,
                "SELECT fill(31, 40); UPDATE orders SET qty = 6 - qty, created_at = now() WHERE id % 3 = 0 OR id > 30",
                &["orders"],
            );
            river.cli(&["verify"]).expect(0, &[]);
            assert_nowhere(&river, "SECRET");
            if mode == "DeltaTimestamp" {
                entry["columns"] = json!([{"name": "created_at", "exclude": true}]);
                river.set("tables", json!([entry])).once_fails(&["created_at cannot be hidden"]);
            }
        },
    );
}

#[test]
fn check_lists_what_would_be_made_and_makes_nothing() {
    let river = orders();
    let said = river.cli(&["check", "--plan"]).expect(0, &[]).said();
    let said = said.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    crate::rig::assert_says(
        &said,
        &[
            "public.orders -> public.orders: UpsertMerge, key (id), without card\n",
            " quantity integer from qty\n",
            " pin text HMAC-SHA-256 of pin\n",
            " total numeric price * quantity, in the target\n",
            " __lsn bigint\n",
        ],
    );
    assert!(!said.contains("\n card ") && !river.target.has_table("orders") && river.source.slots().is_empty());
}

#[test]
fn keys_can_be_hashed_and_cast_on_old_and_new_servers() {
    each([10, NEWEST], |version| {
        let mut river = River::on(
            &Postgres::shared("sources", version),
            "CREATE TABLE people (email text PRIMARY KEY, age int); CREATE TABLE codes (code text PRIMARY KEY, n float8);
             INSERT INTO people VALUES ('a', 1), ('b', 2), ('c', 3); INSERT INTO codes VALUES ('1', 0.5), ('2', 1), ('x', 2)",
        );
        river.set(
            "tables",
            json!([{"name": "public.people", "columns": [{"name": "email", "hash": {}}]},
                   {"name": "public.codes", "where": "code ~ '^\\d+$'", "columns": [{"name": "code", "type": "int"}]}]),
        );
        river.once();
        river.source.sql(
            "DELETE FROM people WHERE email = 'a'; UPDATE people SET email = 'd' WHERE email = 'b'; UPDATE people SET age = 9;
             UPDATE codes SET code = 'y' WHERE code = '1'; UPDATE codes SET code = '03' WHERE code = 'x'; UPDATE codes SET n = n * 2",
        );
        river.once();
        let hashed = "SELECT age FROM people WHERE email::bytea IN (encode(sha256('c'), 'hex')::bytea, encode(sha256('d'), 'hex')::bytea)";
        assert_eq!((river.target.sql(hashed), river.target.number("SELECT count(*) FROM people")), ("9\n9".into(), 2));
        assert_eq!(river.target.sql("SELECT code, n FROM codes ORDER BY 1"), "2|2\n3|4");
        assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());

        river.cli(&["verify"]).expect(0, &[]);
        let lost = river.target.sql("DELETE FROM people WHERE email = (SELECT min(email) FROM people) RETURNING email");
        river.cli(&["verify"]).expect(1, &[&lost]);
        river.cli(&["verify", "--repair"]).expect(0, &[]);
        assert_eq!(river.target.sql(hashed), "9\n9");
    });
}

#[test]
fn a_changed_rule_reloads_its_table_alone_and_a_name_or_an_expression_not_even_that() {
    let mut river = River::new(&format!(
        "{CRYPTO} {OTHERS} CREATE TABLE people (id int PRIMARY KEY, name text, pin int, age int);
         INSERT INTO people SELECT g, 'name ' || g, g * 11, g FROM generate_series(1, 9) g"
    ));
    river.set("schemaChanges", "Stop");
    let worker = river.stream();
    let key = river.secret("key", "one");
    let keyed = json!({"columns": [{"name": "pin", "hash": {"keyFrom": key}}]});
    let steps = [
        (json!({"where": "age > 4"}), "* FROM people WHERE age > 4", 1),
        (json!({"columns": [{"name": "name", "exclude": true}]}), "id, pin, age FROM people", 2),
        (keyed.clone(), "id, name, wanted.mac(pin::text, 'one') AS pin, age FROM people", 3),
        (keyed, "id, name, wanted.mac(pin::text, 'two') AS pin, age FROM people", 4),
        (json!({}), "* FROM people", 5),
        (
            json!({"columns": [{"name": "age", "targetName": "age_now"}, {"name": "twice", "expression": "age_now * 2"}]}),
            "id, name, pin, age AS age_now, age * 2 AS twice FROM people",
            5,
        ),
        (json!({"columns": [{"name": "twice", "expression": "age || '!'"}]}), "*, age || '!' AS twice FROM people", 5),
        (json!({}), "* FROM people", 5),
    ];
    for (mut entry, view, reloads) in steps {
        entry["name"] = "public.people".into();
        river.secret("key", if view.contains("two") { "two" } else { "one" });
        river.set("tables", json!([{"name": "public.*"}, entry]));
        river.source.sql(&format!(
            "DROP VIEW IF EXISTS wanted.people; CREATE VIEW wanted.people AS SELECT {view}; UPDATE people SET age = age + 1 WHERE id = 1"
        ));
        eventually(|| compare(&river, "people", "people"));
        assert_eq!(river.logs().matches("Resyncing public.people").count(), reloads, "{view}");
    }
    assert!(!river.logs().contains("Resyncing public.others"));
    worker.stop();
}

#[test]
fn an_expression_is_added_to_a_snapshot_that_is_half_built() {
    each(["UpsertMerge", "AppendOnly"], |mode| {
        let mut river =
            River::new("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 20000); ANALYZE");
        // More files than one transaction takes.
        river.tune("CHUNK_ROWS", 300).set("target.loadingMode", mode).set("target.paused", true).once();
        assert!(!river.set("target.paused", false).start_to_crash("load.staging_filled:2").wait().success());
        river
            .set("tables", json!([{"name": "public.t", "columns": [{"name": "twice", "expression": "id * 2"}]}]))
            .once();
        assert_eq!(
            river.target.sql("SELECT count(__lsn), count(*) FILTER (WHERE twice = id * 2) FROM t"),
            "20000|20000"
        );
        assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
    });
}

#[test]
fn history_that_a_reload_keeps_loses_what_is_now_hidden() {
    each([("loadingMode", "AppendOnly"), ("deletes", "Soft")], |(field, value)| {
        let mut river = River::new(
            "CREATE TABLE people (id int PRIMARY KEY, email text, card text);
             INSERT INTO people VALUES (1, 'SECRET', 'SECRET'), (2, 'SECRET', 'SECRET')",
        );
        river.set(&format!("target.{field}"), value).once();
        river.source.sql("DELETE FROM people WHERE id = 1");
        river.once();
        let columns = json!([{"name": "email", "hash": {}}, {"name": "card", "sourceExpression": "left(card, 1)"}]);
        river.set("tables", json!([{"name": "public.people", "columns": columns}])).once();
        let rows = river.target.sql("SELECT id, __deleted, card, email FROM people");
        assert!(rows.contains("1|t|") && rows.contains("2|f|S|") && !rows.contains("SECRET"), "{rows}");
    });
}

#[test]
fn neither_a_sample_nor_a_restore_shows_what_was_hidden_since() {
    let mut river = River::new(
        "CREATE TABLE people (id int PRIMARY KEY, email text, card text, age int); INSERT INTO people VALUES (1, 'SECRET', 'SECRET', 5)",
    );
    river.replicate("", &[]);
    river.replicate("UPDATE people SET age = 6", &[]);
    let lsn = river.source.sql("SELECT pg_current_wal_insert_lsn()");
    river.replicate("UPDATE people SET age = 7", &[]);
    let columns = json!([{"name": "email", "hash": {}}, {"name": "card", "exclude": true}, {"name": "age", "targetName": "years"}]);
    river.set("tables", json!([{"name": "public.people", "columns": columns}])).once();
    let hash = river.target.sql("SELECT email FROM people");
    river.cli(&["sample", "--table", "public.people", "-o", "json"]).expect(0, &[&hash, "\"years\":7"]);
    river.cli(&["restore", "people", "--lsn", &lsn, "--schema", "old"]).expect(0, &[]);
    assert_eq!(
        (river.target.columns("old.people").unwrap(), river.target.number("SELECT age FROM old.people")),
        ("age, id".into(), 6)
    );
    assert!(!river.logs().contains("SECRET"));
}
