//! Discovery finds changed columns and new tables.

use super::{
    Server, TestSource,
    pipeline::{ITEMS, SourcePipeline, item_changes},
};
use crate::rig::each;

pub fn added_and_dropped_columns_apply_without_a_resync<S: TestSource>() {
    each(["ALTER TABLE things ADD extra text", "ALTER TABLE things DROP n"], |ddl| {
        let river = SourcePipeline::<S>::new(
            Server::Shared,
            "CREATE TABLE things (id int PRIMARY KEY, n int, label varchar(5));
             INSERT INTO things VALUES (1, 1, 'x'), (2, 2, 'x'), (3, 3, 'x'), (4, 4, 'x')",
        );
        river.once();
        // One load has rows from before and after the DDL.
        let changes = format!(
            "UPDATE things SET label = 'early' WHERE id = 1; {ddl}; UPDATE things SET label = 'late' WHERE id = 2"
        );
        river.replicate(&changes, &["things"]);
        let streamed = river.target.number("SELECT count(*) FROM things WHERE __transaction_id IS NOT NULL");
        assert_eq!(streamed, 2, "the table was resynced");
    });
}

pub fn new_tables_are_included_unless_the_river_says_otherwise<S: TestSource>() {
    let new_table = "CREATE TABLE others (id int PRIMARY KEY); INSERT INTO others VALUES (1);";
    for (policy, tables) in [("Include", &["items", "others"][..]), ("Ignore", &["items"][..])] {
        let mut river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
        river.set("newTables", policy).once();
        river.replicate(&format!("{new_table} {}", item_changes(1)), tables);
        let in_target = river.target.sql(
            "SELECT schemaname || '.' || tablename FROM pg_tables
             WHERE schemaname NOT IN ('pg_catalog', 'information_schema', '_tailrace') ORDER BY 1",
        );
        let wanted: Vec<_> = tables.iter().map(|table| format!("public.{table}")).collect();
        assert_eq!(in_target, wanted.join("\n"));
    }
}
