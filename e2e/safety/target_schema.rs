//! A target that was made from the source's own schema works, as it does under a subscription.

use std::sync::{Mutex, PoisonError};

use crate::{
    keys::MERGE_METHODS,
    rig::{LARGE, River, each},
};

const SCHEMA: &str = "
    CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text UNIQUE, updated_at timestamptz);
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE,
        number int GENERATED ALWAYS AS IDENTITY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
    CREATE TABLE parts (id int PRIMARY KEY, of_order int REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE,
        inside int REFERENCES parts ON DELETE SET NULL);
    CREATE TABLE addresses (id int PRIMARY KEY, customer int NOT NULL REFERENCES customers);
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.updated_at = now(); RETURN NEW; END';
    CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON customers FOR EACH ROW EXECUTE PROCEDURE stamp();";

const ROWS: &str = "
    INSERT INTO customers (name) VALUES ('a'), ('b'), ('c');
    INSERT INTO orders (id, customer, n) VALUES (10, 1, 1), (11, 2, 2), (12, 3, 3);
    INSERT INTO parts VALUES (100, 10, NULL), (101, 10, 100), (102, 12, NULL);
    INSERT INTO addresses VALUES (1, 2);";

const CHANGES: &str = "
    BEGIN;
    UPDATE orders SET customer = 2, n = 5, number = DEFAULT WHERE id = 10; DELETE FROM customers WHERE id IN (1, 3);
    UPDATE orders SET id = 20 WHERE id = 10; DELETE FROM parts WHERE id = 100;
    INSERT INTO customers (name) VALUES ('d'); INSERT INTO addresses VALUES (2, 4);
    UPDATE customers SET name = 'x' WHERE id = 2; UPDATE customers SET name = 'b' WHERE id = 4;
    UPDATE customers SET name = 'd' WHERE id = 2;
    COMMIT;";

const TABLES: &[&str] = &["customers", "orders", "parts", "addresses"];

/// The role is this River's own, since a right on a parameter holds for the whole server.
fn river_with_a_role() -> (River, String) {
    let mut river = River::new(&format!("{SCHEMA} {ROWS}"));
    let role = format!("loader_{}", river.id);
    river.target.as_superuser().sql(&format!("CREATE ROLE {role} LOGIN IN ROLE app"));
    river.target = river.target.as_user(&role);
    river.set_target("postgres.url", river.target.url()).target.sql(SCHEMA);
    let grant = format!("GRANT SET ON PARAMETER session_replication_role TO \"{role}\";");
    (river, grant)
}

/// All grants on a parameter change one row of the shared server's catalog, and fail if they run at the same time.
fn run_grant(river: &River, grant: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    river.target.as_superuser().sql(grant);
}

#[test]
fn foreign_keys_triggers_and_generated_columns_leave_the_sources_values() {
    each([None].into_iter().chain(MERGE_METHODS.map(Some)), |method| {
        let (mut river, grant) = river_with_a_role();
        run_grant(&river, &grant);
        river.set("target.mergeMethod", method).cli(&["check"]).expect(0, &[]);
        river.replicate("", TABLES);
        river.replicate(CHANGES, TABLES);
        river.cli(&["history", "restart", "public.customers", "public.orders"]).expect(0, &[]);
        river.assert_equal(TABLES);
    });
}

#[test]
fn a_role_that_cannot_turn_triggers_off_is_told_the_grant_before_a_row_is_wrong() {
    let (river, grant) = river_with_a_role();
    river.cli(&["check"]).expect(1, &["table public.customers", "table public.parts", &grant]);
    river.once_fails(&[&grant]);
    assert_eq!(river.target.number("SELECT count(*) FROM customers"), 0);

    let worker = river.start();
    river.await_worker();
    river.await_state("public.customers", "Failed");
    run_grant(&river, &grant);
    river.await_equal(TABLES);
    worker.stop();
}

#[test]
fn a_target_that_is_itself_published_takes_every_change() {
    let bag = "CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (2), (3);";
    let river = River::new(&format!("{bag} {}", bag.replace("bag", "made_before")));
    river.target.sql("CREATE TABLE made_before (v int)");
    river.target.as_superuser().sql("CREATE PUBLICATION onward FOR ALL TABLES");
    river.once();
    for change in
        ["DELETE FROM bag WHERE v = 1; UPDATE bag SET v = 4 WHERE v = 2;", "ALTER TABLE bag ALTER v TYPE bigint;"]
    {
        river.replicate(&format!("{change} {}", change.replace("bag", "made_before")), &["bag", "made_before"]);
    }
}

#[test]
fn loading_needs_no_right_to_make_temporary_tables() {
    each(MERGE_METHODS, |method| {
        let mut river = River::new(&format!(
            "{LARGE} CREATE TABLE docs (id int PRIMARY KEY, body text); INSERT INTO docs VALUES (1, large(1))"
        ));
        river.target.sql(&format!("REVOKE TEMPORARY ON DATABASE {} FROM PUBLIC, app", river.target.name));
        river.set("target.mergeMethod", method).once();
        river.replicate("UPDATE docs SET id = 2", &["docs"]);
    });
}
