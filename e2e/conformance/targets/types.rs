//! Types at their extremes, by snapshot and by stream.

use super::{Attach, Pipeline};
use crate::rig::assert_says;

/// A type, and values that every target holds.
const USUAL: &[(&str, &[&str])] = &[
    ("boolean", &["t", "f"]),
    ("smallint", &["-32768", "32767"]),
    ("integer", &["-2147483648", "2147483647"]),
    ("bigint", &["-9223372036854775808", "9223372036854775807"]),
    ("real", &["0.1", "-3.4028235e38"]),
    ("double precision", &["0.1", "1.7976931348623157e308", "-2.2250738585072014e-308"]),
    ("numeric", &["1e20", "1.500", "-0.000001"]),
    ("numeric(5,2)", &["-999.99", "0.01"]),
    ("numeric(12,2)", &["-9999999999.99", "0"]),
    ("numeric(38,10)", &["9999999999999999999999999999.9999999999", "-0.0000000001"]),
    ("text", &["", " ", "\\N", "NULL", "a\tb\nc\r\\.", "\"it's\", he said; --", "é你😀", "=1+1"]),
    ("varchar(3)", &["é你😀"]),
    ("bytea", &["", "\\x00ff5c"]),
    ("date", &["1969-12-31", "2024-02-29"]),
    ("time", &["00:00", "23:59:59.999999"]),
    ("timestamp", &["1969-12-31 23:59:59.5", "2038-01-19 03:14:08.000001"]),
    ("timestamptz", &["1969-12-31 23:59:59.999999+00", "2024-03-31 02:30+05:45"]),
    ("interval", &["-1 mon +2 days -00:00:00.000001"]),
    ("uuid", &["ffffffff-ffff-ffff-ffff-ffffffffffff", "00112233-4455-6677-8899-aabbccddeeff"]),
    ("json", &["{\"a\": [1, \"é\"]}"]),
    ("jsonb", &["null", "{\"a\": {\"b\": true}}"]),
    ("inet", &["192.0.2.1/8"]),
    ("integer[]", &["{}", "{1,2}"]),
    ("text[]", &["{\"\",\"NULL\",NULL}"]),
];

/// A name, a type and values. Each is a table of its own, since a target may refuse it.
pub const EXTREMES: &[(&str, &str, &[&str])] = &[
    ("float_nan", "double precision", &["NaN", "Infinity", "-Infinity"]),
    ("decimal_nan", "numeric(12,2)", &["NaN"]),
    ("infinite_date", "date", &["infinity", "-infinity"]),
    ("infinite_timestamp", "timestamptz", &["infinity"]),
    ("first_and_last_year", "timestamp", &["0001-01-01", "9999-12-31 23:59:59.999999"]),
    ("far_date", "date", &["0044-03-15 BC", "12345-01-01"]),
    ("last_timestamp", "timestamp", &["294276-12-31 23:59:59"]),
    ("end_of_day", "time", &["24:00"]),
    ("wide_numeric", "numeric", &["1e100", "-0.000000000000000000000000000000000000000001"]),
    ("matrix", "integer[]", &["{{1,2},{3,NULL}}"]),
];

/// Rows from `first` on.
fn usual_rows(first: usize) -> String {
    let longest = USUAL.iter().map(|(_, values)| values.len()).max().unwrap();
    let row = |number: usize| {
        let values = USUAL.iter().map(|(_, values)| values.get(number).map_or("NULL".into(), |v| format!("$v${v}$v$")));
        format!("INSERT INTO usual VALUES ({}, {});", first + number, values.collect::<Vec<_>>().join(", "))
    };
    (0..=longest).map(row).collect()
}

fn extreme_rows(table: &str, first: usize, values: &[&str]) -> String {
    values.iter().zip(first..).map(|(value, id)| format!("INSERT INTO {table} VALUES ({id}, '{value}');")).collect()
}

pub fn extreme_values_arrive_or_fail_their_table(attach: Attach) {
    let columns: String = USUAL.iter().enumerate().map(|(at, (name, _))| format!(", c{at} {name}")).collect();
    let mut setup = format!("CREATE TABLE usual (id int PRIMARY KEY {columns}, long text); {}", usual_rows(0));
    let mut changes = format!("{} UPDATE usual SET id = id + 200 WHERE id < 2;", usual_rows(100));
    // A client may send a long row another way. This is within 64 KiB as UTF-8, and beyond it as UTF-16.
    changes += &format!("{} UPDATE usual SET long = repeat('it''s é', 9000) WHERE id >= 300;", usual_rows(300));
    // Half of them meet the target in a snapshot, and half in the stream.
    for (number, (name, sql_type, values)) in EXTREMES.iter().enumerate() {
        setup += &format!("CREATE TABLE {name} (id int PRIMARY KEY, extreme {sql_type});");
        setup += &extreme_rows(name, 0, if number % 2 == 0 { values } else { &[] });
        changes += &extreme_rows(name, 100, values);
    }
    let pipeline = Pipeline::new(attach, &setup);
    let mut refused = pipeline.target.cannot_hold().to_vec();
    refused.extend(pipeline.target.has_decimals().then_some("wide_numeric"));
    refused.extend(pipeline.target.has_lists().then_some("matrix"));
    pipeline.river.cli(&["run", "--once"]);
    pipeline.assert_equal(&["usual"]);
    pipeline.river.source.sql(&changes);
    pipeline.river.cli(&["run", "--once"]).expect(i32::from(!refused.is_empty()), &[]);

    let held = EXTREMES.iter().map(|extreme| extreme.0).filter(|name| !refused.contains(name));
    pipeline.assert_equal(&held.chain(["usual"]).collect::<Vec<_>>());
    for name in refused {
        assert_says(&pipeline.river.await_state(&format!("public.{name}"), "Failed"), &["extreme", "type: text"]);
    }
}
