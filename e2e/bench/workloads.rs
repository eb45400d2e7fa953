//! Tables, their rows, and a backlog of changes to them.

pub struct Workload {
    /// Makes the tables, with `:rows` rows.
    pub tables: String,
    pub rows: u64,
    pub backlog: String,
    pub changes: u64,
}

/// Runs `statements` `count` times, with the counter `t`, each time in a transaction of its own.
fn repeated(count: u64, statements: &str) -> String {
    format!(
        "SET synchronous_commit = off;
         DO $loop$ BEGIN FOR t IN 0 .. {count} - 1 LOOP {statements}; COMMIT; END LOOP; END $loop$;"
    )
}

impl Workload {
    pub fn orders(rows: u64) -> Self {
        let (tables, backlog) = (include_str!("orders.sql").into(), include_str!("backlog.sql").into());
        Self { tables, rows, backlog, changes: rows / 2 }
    }

    pub fn hot_rows(rewrites: u64) -> Self {
        let update = "UPDATE orders SET amount = amount + 1 WHERE id BETWEEN t % 50 * 100 + 1 AND t % 50 * 100 + 100";
        Self { backlog: repeated(rewrites * 50, update), changes: rewrites * 5000, ..Self::orders(5000) }
    }

    pub fn wide(rows: u64) -> Self {
        let column = |at: u64| match at % 3 {
            0 => format!(", g::int + {at} AS c{at}"),
            1 => format!(", 'v' || g % {at} AS c{at}"),
            _ => format!(", timestamptz '2026-01-01Z' + g * interval '{at} s' AS c{at}"),
        };
        Self::generated("g", &(1..199).map(column).collect::<String>(), rows)
    }

    pub fn keyed_by(kind: &str, rows: u64) -> Self {
        Self::generated(&format!("md5(g::text)::{kind}"), ", repeat(md5((-g)::text), 3) AS note", rows)
    }

    /// One table whose `key` and further `columns` are expressions over the row number `g`. Its backlog is mixed
    /// like that of `orders`.
    fn generated(key: &str, columns: &str, rows: u64) -> Self {
        let select = |range: &str| format!("SELECT {key} AS id, 0 AS n {columns} FROM generate_series({range}) g");
        let keys = |range: &str| format!("ANY (ARRAY(SELECT {key} FROM generate_series({range}) g))");
        let transaction = format!(
            "INSERT INTO things {}; UPDATE things SET n = 1 WHERE id = {}; DELETE FROM things WHERE id = {}",
            select(&format!("{rows} + t * 50 + 1, {rows} + t * 50 + 50")),
            keys("t * 50 + 1, t * 50 + 40"),
            keys("t * 50 + 41, t * 50 + 50"),
        );
        let tables = format!(
            "CREATE TABLE things AS {}; ALTER TABLE things ADD PRIMARY KEY (id); VACUUM ANALYZE",
            select("1, :rows")
        );
        Self { tables, rows, backlog: repeated(rows / 200, &transaction), changes: rows / 200 * 100 }
    }

    pub fn tables(count: u64) -> Self {
        let create = "EXECUTE format('CREATE TABLE t%1$s (id int PRIMARY KEY, note text);
                                      INSERT INTO t%1$s SELECT g, md5(g::text) FROM generate_series(1, 100) g', t)";
        let update = "EXECUTE format('UPDATE t%s SET note = upper(note) WHERE id <= 50', t)";
        let tables = repeated(count, create) + "VACUUM ANALYZE";
        Self { tables, rows: count * 100, backlog: repeated(count, update), changes: count * 50 }
    }
}
