//! A River together with the target that it loads, and the comparison of that target's rows with the source's.

use std::{cell::RefCell, collections::BTreeMap};

use serde_json::{Value, json};

use super::{Attach, TestTarget};
use crate::rig::{Outcome, River, holds};

const OURS: &[&str] =
    &["__transaction_id", "__transaction_order", "__lsn", "__ts_ms", "__loaded_at", "__deleted", "__op", "__unchanged"];

/// Casts the target's rows to the source's types, on the source, and lists the rows that only one side has. A
/// `numeric` gets one scale on both sides, because 1.50 and 1.5 are the same number.
const DIFFERENCES: &str = "
    CREATE FUNCTION pg_temp.differences(source text, copied json) RETURNS SETOF text LANGUAGE plpgsql AS $f$
    DECLARE own text; theirs text;
    BEGIN
        SELECT string_agg(format('%I::%s', attname, compared_as), ', '),
               string_agg(format('(r->>%s)::%s', place, compared_as), ', ')
        INTO own, theirs
        FROM (SELECT *, row_number() OVER (ORDER BY attnum) - 1 AS place,
                     CASE format_type(atttypid, atttypmod) WHEN 'json' THEN 'jsonb'
                          WHEN 'numeric' THEN 'numeric(300,100)' WHEN 'numeric[]' THEN 'numeric(300,100)[]'
                          ELSE format_type(atttypid, atttypmod) END AS compared_as FROM pg_attribute
              WHERE attrelid = source::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum) a;
        RETURN QUERY EXECUTE format(
            'WITH s AS (SELECT ROW(%s)::text AS line FROM %s), t AS (SELECT ROW(%s)::text AS line FROM json_array_elements($1) r)
             (SELECT ''only in the source: '' || left(line, 300) FROM (TABLE s EXCEPT ALL TABLE t) d LIMIT 5) UNION ALL
             (SELECT ''only in the target: '' || left(line, 300) FROM (TABLE t EXCEPT ALL TABLE s) d LIMIT 5)',
            own, source::regclass, theirs) USING copied;
    END $f$;";

/// A row's values by column name, in lower case.
pub type Row = BTreeMap<String, Option<String>>;

pub struct Pipeline {
    pub river: River,
    pub target: Box<dyn TestTarget>,
    /// The status of each table, for its target name.
    tables: RefCell<Value>,
}

impl Pipeline {
    pub fn new(attach: Attach, setup: &str) -> Self {
        let mut river = River::new(setup);
        let target = attach(&mut river);
        Self::of(river, target)
    }

    pub fn of(river: River, target: Box<dyn TestTarget>) -> Self {
        Self { river, target, tables: RefCell::default() }
    }

    /// Selects every table of `public`, and adds these entries after that pattern.
    pub fn override_tables(&mut self, entries: Value) {
        let entries = self.target.first_entries().into_iter().chain(entries.as_array().unwrap().clone());
        self.river.set("tables", entries.collect::<Value>());
    }

    /// Puts changes in the File Zone, so that the next worker's first load has them.
    pub fn capture(&mut self, changes: &str) {
        self.river.source.sql(changes);
        self.river.set("target.paused", true).once();
        self.river.set("target.paused", false);
    }

    #[track_caller]
    pub fn crash_at(&self, point: &str) {
        self.river.crash_at(point);
    }

    /// Makes changes at the source, runs once, and compares.
    #[track_caller]
    pub fn replicate(&self, changes: &str, tables: &[&str]) {
        self.river.source.sql(changes);
        self.river.once();
        self.assert_equal(tables);
    }

    #[track_caller]
    pub fn assert_equal(&self, tables: &[&str]) {
        let differences: Vec<_> = tables.iter().filter_map(|table| self.compare(table, table).err()).collect();
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }

    /// The live rows of a table's copy equal those of `expected`, a table or view of the source, by name of column.
    pub fn compare(&self, table: &str, expected: &str) -> Outcome {
        let (columns, rows) = self.read(table)?;
        let wanted = self.source_columns(expected)?;
        let has_no_others = columns.len() == wanted.len() || self.target.only_appends();
        let has_all = wanted.iter().all(|name| columns.contains(name));
        holds(has_all && has_no_others, format!("{table} has the columns {columns:?}, not {wanted:?}"))?;
        self.same_rows(expected, &wanted, rows)
    }

    /// The same for a table whose columns have other names in the target.
    pub fn compare_by_index(&self, table: &str) -> Outcome {
        let (columns, rows) = self.read(table)?;
        self.same_rows(&format!("public.{table}"), &columns, rows)
    }

    /// The same for the rows that one member of a `mergeInto` has there.
    pub fn compare_member(&self, table: &str) -> Outcome {
        let (_, mut rows) = self.read(table)?;
        rows.retain(|row| text(row, "__source") == format!("public.{table}"));
        self.same_rows(table, &self.source_columns(table)?, rows)
    }

    fn source_columns(&self, table: &str) -> Outcome<Vec<String>> {
        let names = self.river.source.try_sql(&format!(
            "SELECT attname FROM pg_attribute WHERE attrelid = $n${table}$n$::regclass AND attnum > 0
             AND NOT attisdropped ORDER BY attnum"
        ))?;
        Ok(names.lines().map(str::to_lowercase).collect())
    }

    fn same_rows(&self, expected: &str, columns: &[String], rows: Vec<Row>) -> Outcome {
        let live = live(rows, columns).map_err(|fault| format!("{expected}: {fault}"))?;
        let values: Vec<Vec<_>> = live.iter().map(|row| columns.iter().map(|name| row.get(name)).collect()).collect();
        let differences = self.river.source.try_sql(&format!(
            "{DIFFERENCES} SELECT pg_temp.differences($n${expected}$n$, $rows${}$rows$)",
            json!(values)
        ))?;
        holds(differences.is_empty(), format!("{expected} differs:\n{differences}"))
    }

    /// Every row that the target has.
    #[track_caller]
    pub fn rows(&self, table: &str) -> Vec<Row> {
        self.read(table).unwrap().1
    }

    /// How many rows have each value of a column, as `a: 2, b: 1`.
    #[track_caller]
    pub fn count_by(&self, table: &str, column: &str) -> String {
        let mut counts = BTreeMap::<_, u32>::new();
        self.rows(table).iter().for_each(|row| *counts.entry(text(row, column).to_owned()).or_default() += 1);
        counts.iter().map(|(value, count)| format!("{value}: {count}")).collect::<Vec<_>>().join(", ")
    }

    /// The names of the source's columns, and the rows.
    fn read(&self, table: &str) -> Outcome<(Vec<String>, Vec<Row>)> {
        let (schema, name) = self.target_name(table)?;
        let found = self.target.read(&schema, &name).map_err(|error| format!("cannot read {table}: {error}"))?;
        let mut columns: Vec<String> = Vec::new();
        for name in found.columns.iter().map(|name| name.to_lowercase()) {
            columns.push(if columns.contains(&name) { format!("{name} again") } else { name });
        }
        let rows = found.rows.into_iter().map(|values| columns.iter().cloned().zip(values).collect()).collect();
        columns.retain(|name| !OURS.contains(&name.as_str()));
        Ok((columns, rows))
    }

    fn target_name(&self, table: &str) -> Outcome<(String, String)> {
        let find = |tables: &Value| {
            let status = tables.as_array()?.iter().find(|status| status["name"] == format!("public.{table}"))?;
            let (schema, name) = status["target"].as_str()?.split_once('.')?;
            Some((schema.trim_matches('"').to_owned(), name.trim_matches('"').to_owned()))
        };
        if find(&self.tables.borrow()).is_none() {
            self.tables.replace(self.river.status()["tables"].take());
        }
        find(&self.tables.borrow()).ok_or(format!("the status has no target for {table}"))
    }
}

pub fn text<'a>(row: &'a Row, column: &str) -> &'a str {
    row.get(column).and_then(Option::as_deref).unwrap_or("null")
}

pub fn is_deleted(row: &Row) -> bool {
    ["t", "true", "1"].contains(&text(row, "__deleted").to_lowercase().as_str())
}

/// Returns the rows that should equal the source's. A log is replayed, and must hold each change once. Rows match by
/// `id`, or without one by all their values.
fn live(mut rows: Vec<Row>, columns: &[String]) -> Outcome<Vec<Row>> {
    if rows.first().is_none_or(|row| !row.contains_key("__op")) {
        return Ok(rows.into_iter().filter(|row| !is_deleted(row)).collect());
    }
    let order = |row: &Row| text(row, "__transaction_order").parse::<i64>().unwrap();
    rows.sort_by_key(|row| (order(row), text(row, "__op") != "delete"));
    let key: Vec<_> = columns.iter().filter(|name| *name == "id" || !columns.contains(&"id".into())).collect();
    let (mut state, mut removed, mut last) = (BTreeMap::<_, Vec<Row>>::new(), None, None);
    for mut row in rows {
        let (op, key): (_, Vec<_>) =
            (text(&row, "__op").to_owned(), key.iter().map(|name| row[*name].clone()).collect());
        let change = Some((order(&row), op.clone()));
        // The rows of one reload share their order. If such a delete came twice, it would find no row before it.
        let is_of_reload = op == "snapshot" || op == "delete" && text(&row, "__transaction_id") == "null";
        holds(is_of_reload || last != change, format!("the change {change:?} is there twice"))?;
        last = change;
        match op.as_str() {
            "truncate" => state.clear(),
            "delete" => removed = Some(state.entry(key).or_default().pop().ok_or("a delete has no row before it")?),
            _ => {
                let same = state.entry(key).or_default();
                let before = if op == "update" && row.contains_key("id") { same.pop() } else { None };
                let before = before.or(removed.take()).unwrap_or_default();
                for name in serde_json::from_str::<Vec<String>>(text(&row, "__unchanged")).unwrap_or_default() {
                    row.insert(name.clone(), before.get(&name).cloned().flatten());
                }
                same.push(row);
            }
        }
    }
    Ok(state.into_values().flatten().collect())
}
