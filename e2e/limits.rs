//! What is too large is refused, by name.

use crate::rig::{OTHERS, River};

#[test]
fn a_value_beyond_the_limit_fails_its_table_alone() {
    let river = River::new(&format!(
        "{OTHERS} CREATE TABLE huge (id int PRIMARY KEY, body text COMPRESSION pglz);
         INSERT INTO huge VALUES (1, repeat(repeat('x', 1 << 20), 257))"
    ));
    river.once_fails(&["public.huge", "body", "limit of 64 MiB"]);
    river.assert_equal(&["others"]);
}

#[test]
fn too_many_tables_stall_the_river_before_any_is_published() {
    let river = River::new(
        "DO $$ BEGIN FOR i IN 0..10000 LOOP EXECUTE format('CREATE TABLE t%s ()', i); COMMIT; END LOOP; END $$",
    );
    river.once_fails(&["10001 tables", "several Rivers"]);
    assert_eq!(river.source.sql("SELECT count(*) FROM pg_publication_rel"), "0");
}
