//! What a check and a conformance run load. [`super::script`] explains the notation.

use super::script::{Case, Interruption, PLAIN, Step::*};
use crate::model::{
    Deletes, LoadingMode, MergeMethod,
    Op::{self, Before, Delete, Insert, Truncate, Update},
    Reason, Truncates,
};

/// Each type with values that every target must hold, as PostgreSQL prints them. The first is an ordinary one.
pub const TYPES: &[(&str, &[&str])] = &[
    ("boolean", &["t", "f"]),
    ("smallint", &["12", "-32768", "32767"]),
    ("integer", &["123456", "-2147483648", "2147483647"]),
    ("bigint", &["9007199254740993", "-9223372036854775808", "9223372036854775807"]),
    ("real", &["1.5", "0.1", "-3.4028235e+38"]),
    ("double precision", &["2.25", "0.1", "1.7976931348623157e+308", "-2.2250738585072014e-308"]),
    ("numeric", &["1.500", "-0.000000000000000000000000000000000000000001"]),
    ("numeric(5,2)", &["1.25", "-999.99", "0.01"]),
    ("numeric(12,2)", &["1234567.89", "-9999999999.99", "0.00"]),
    ("numeric(38,10)", &["12.5000000000", "9999999999999999999999999999.9999999999", "-0.0000000001"]),
    ("text", &["it's é你😀", "", " ", "\\N", "NULL", "a\tb\nc\r\\.", "\"it's\", he said; --", "=1+1"]),
    ("character varying(3)", &["abc", "é你😀"]),
    ("bytea", &["\\x00ff5c", "\\x"]),
    ("date", &["2024-02-29", "1969-12-31"]),
    ("time without time zone", &["12:34:56.789", "00:00:00", "23:59:59.999999"]),
    (
        "timestamp without time zone",
        &["2024-02-29 12:34:56.789", "1969-12-31 23:59:59.5", "2038-01-19 03:14:08.000001"],
    ),
    ("timestamp with time zone", &["2024-03-31 01:30:00.789+00", "1969-12-31 23:59:59.999999+00"]),
    ("interval", &["1 day 02:00:00", "-1 mons +2 days -00:00:00.000001"]),
    ("uuid", &["00112233-4455-6677-8899-aabbccddeeff", "ffffffff-ffff-ffff-ffff-ffffffffffff"]),
    ("json", &["{\"a\":  [1, \"é\"]}"]),
    ("jsonb", &["{\"a\": {\"b\": true}}", "null"]),
    ("inet", &["192.0.2.1/8"]),
    ("integer[]", &["{{1,2},{3,NULL}}", "{}"]),
    ("text[]", &["{\"\",\"NULL\",NULL}"]),
];

type Changes = &'static [(Op, &'static str)];

const ROWS: &[&str] = &["1|one|#1", "2|two", "3|three|#3", "4|four|#4", "5|five|#5", "6|six|#6", "7|seven|#7"];

/// Changes that are hard to combine: rows that come and go, and two rows that trade their keys.
const FIRST_CHANGES: Changes = &[
    (Insert, "21|new"),
    (Insert, "22|gone again"),
    (Insert, "23||#23"),
    (Delete, "2"),
    (Delete, "22"),
    (Update, "3|large value not sent|="),
    (Update, "23|large value not sent|="),
    (Before, "4"),
    (Update, "104|four|="),
    (Before, "5"),
    (Update, "-1|five|="),
    (Before, "6"),
    (Update, "5|six|="),
    (Before, "-1"),
    (Update, "6|five|="),
    (Update, "7"),
];

const SECOND_CHANGES: Changes =
    &[(Update, "3|and again|="), (Update, "104|and again|="), (Insert, "2|back"), (Delete, "21")];

const ARRAYS: &str = concat!(
    r#"2|{-9223372036854775808,2}|{"a b","","NULL","\"é\\"}|{-999.99,1.50}|{-1.5,0.25}|{2024-02-29}|"#,
    r#"{"2024-02-29 12:00:00.000001+00"}|{"1969-12-31 23:59:59.5"}"#
);

const FEW_ROWS: &[&str] = &["1|one", "2|two", "3|three"];
const FEW_CHANGES: Changes = &[(Update, "1|changed"), (Delete, "2"), (Insert, "4|four")];
const TRUNCATION: Changes = &[(Insert, "8|before"), (Truncate, ""), (Insert, "1|after"), (Insert, "9|after")];

/// The whole life of a table with a key.
const KEYED: Case = Case {
    steps: &[
        Snapshot(ROWS),
        Load(FIRST_CHANGES),
        Load(SECOND_CHANGES),
        Snapshot(&["1|reloaded", "3|reloaded|#3", "30|reloaded"]),
        Load(&[(Update, "3|after the reload|=")]),
        Load(TRUNCATION),
    ],
    ..PLAIN
};

const KEYLESS: Case = Case {
    key: 0,
    steps: &[
        Snapshot(&["1|a", "1|a", "1|a", "2", "2", "3|"]),
        Load(&[(Delete, "1|a"), (Before, "2"), (Update, "4"), (Insert, "3|")]),
    ],
    ..PLAIN
};

const MERGE_METHOD: Case =
    Case { may_refuse: Some(Reason::InvalidSpec), steps: &[Snapshot(FEW_ROWS), Load(FEW_CHANGES)], ..PLAIN };

/// A target may refuse these values, but must not change them.
const EXTREME: Case = Case { may_refuse: Some(Reason::InvalidValue), ..PLAIN };

const LAID_OUT: Case = Case {
    columns: "id integer|name text|seen_at timestamp with time zone",
    may_refuse: Some(Reason::InvalidRule),
    ..PLAIN
};
const DATED_ROWS: &[&str] =
    &["1|a|2024-02-28 23:59:59+00", "2|b|2024-02-29 00:00:00+00", "3|c|2024-03-01 12:00:00+00", "4|d"];
const MOVES: Changes = &[
    (Update, "1|z|2024-03-01 00:00:00+00"),
    (Update, "2|b"),
    (Delete, "3"),
    (Update, "4|a|2024-02-29 10:00:00+00"),
    (Insert, "5|e|2025-01-01 00:00:00+00"),
];

/// A check runs only the first case.
pub const CASES: &[Case] = &[
    Case {
        name: "a row of every type, an update and a new column",
        columns: "id integer|*",
        steps: &[
            Snapshot(&["1|*0", "2", "3|*0"]),
            Load(&[(Update, "2|*0"), (Delete, "3")]),
            Add("added text", None),
            Load(&[(Insert, "4|*0|new")]),
        ],
        ..PLAIN
    },
    Case {
        name: "edge values of every type",
        columns: "id integer|*",
        steps: &[
            Snapshot(&["1|*1", "2|*2", "3|*3", "4|*4", "5|*5", "6|*6", "7|*7"]),
            Load(&[
                (Update, "1|*7"),
                (Update, "2|*6"),
                (Update, "3|*5"),
                (Insert, "14|*4"),
                (Update, "5|*3"),
                (Update, "6|*2"),
                (Update, "7|*1"),
            ]),
        ],
        ..PLAIN
    },
    Case {
        name: "floats that are NaN or infinite",
        columns: "id integer|extreme double precision",
        steps: &[Snapshot(&["1|NaN", "2|Infinity"]), Load(&[(Insert, "3|-Infinity"), (Update, "2|NaN")])],
        ..EXTREME
    },
    Case {
        name: "a decimal NaN",
        columns: "id integer|extreme numeric(12,2)",
        steps: &[Snapshot(&["1|NaN"])],
        ..EXTREME
    },
    Case {
        name: "infinite dates and timestamps",
        columns: "id integer|extreme date|seen_at timestamp with time zone",
        steps: &[Snapshot(&["1|infinity|-infinity", "2|-infinity|infinity"])],
        ..EXTREME
    },
    Case {
        name: "the years 1 and 9999",
        columns: "id integer|extreme timestamp without time zone",
        steps: &[Snapshot(&["1|0001-01-01 00:00:00"]), Load(&[(Insert, "2|9999-12-31 23:59:59.999999")])],
        ..EXTREME
    },
    Case {
        name: "dates before the year 1 and after 9999",
        columns: "id integer|extreme date",
        steps: &[Snapshot(&["1|0044-03-15 BC", "2|12345-01-01"])],
        ..EXTREME
    },
    Case {
        name: "the time 24:00",
        columns: "id integer|extreme time without time zone",
        steps: &[Snapshot(&["1|24:00:00"])],
        ..EXTREME
    },
    Case { name: "UpsertMerge: key changes, unchanged large values, reload, truncate", ..KEYED },
    Case { name: "soft deletes: the same changes", deletes: Deletes::Soft, ..KEYED },
    Case { name: "AppendOnly: the same changes", mode: LoadingMode::AppendOnly, ..KEYED },
    Case { name: "Scd2: the same changes", mode: LoadingMode::Scd2, may_refuse: Some(Reason::InvalidSpec), ..KEYED },
    Case {
        name: "Overwrite",
        mode: LoadingMode::Overwrite,
        steps: &[Snapshot(FEW_ROWS), Snapshot(&["2|again", "5|five"])],
        ..PLAIN
    },
    Case {
        name: "an empty snapshot, and an ignored truncate",
        truncates: Truncates::Ignore,
        steps: &[Snapshot(&[]), Load(&[(Insert, "1|one"), (Insert, "2|two")]), Load(TRUNCATION)],
        ..PLAIN
    },
    Case { name: "equal rows in a table without a key", ..KEYLESS },
    Case { name: "AppendOnly without a key", mode: LoadingMode::AppendOnly, ..KEYLESS },
    Case {
        name: "a key of text and a UUID, and reserved words as names",
        columns: "from text|order uuid|Größe integer",
        key: 2,
        steps: &[
            Snapshot(&[
                "a|00112233-4455-6677-8899-aabbccddeeff|1",
                "A|00112233-4455-6677-8899-aabbccddeeff|2",
                "a|ffffffff-ffff-ffff-ffff-ffffffffffff|3",
            ]),
            Load(&[
                (Update, "A|00112233-4455-6677-8899-aabbccddeeff|4"),
                (Before, "a|ffffffff-ffff-ffff-ffff-ffffffffffff"),
                (Update, "it's|ffffffff-ffff-ffff-ffff-ffffffffffff|3"),
            ]),
        ],
        ..PLAIN
    },
    Case { name: "mergeMethod Merge", merge_method: Some(MergeMethod::Merge), ..MERGE_METHOD },
    Case { name: "mergeMethod DeleteInsert", merge_method: Some(MergeMethod::DeleteInsert), ..MERGE_METHOD },
    Case { name: "mergeMethod InsertOnConflict", merge_method: Some(MergeMethod::InsertOnConflict), ..MERGE_METHOD },
    Case { name: "mergeMethod SwitchMerge", merge_method: Some(MergeMethod::SwitchMerge), ..MERGE_METHOD },
    Case {
        name: "columns that are added, renamed, widened and dropped",
        columns: "id integer|name text|price numeric(5,2)|old integer",
        steps: &[
            Snapshot(&["1|one|1.25|1", "2|two|2.50|2"]),
            Add("stock integer", Some("7")),
            Add("seen_at timestamp without time zone", None),
            Load(&[(Insert, "3|three|3.00|3|4|2024-02-29 12:00:00")]),
            Change("name", "title text"),
            Change("price", "price numeric(20,2)"),
            Remove("old"),
            Load(&[(Update, "1|renamed|123456789012345678.99|5")]),
            Add("name integer", None),
            Add("old text", None),
            Load(&[(Update, "2|two|2.50|7|~|9|new")]),
        ],
        ..PLAIN
    },
    Case {
        name: "arrays",
        columns: "id integer|counts bigint[]|tags text[]|prices numeric(5,2)[]|ratios double precision[]|days date[]|\
                  moments timestamp with time zone[]|clocks timestamp without time zone[]",
        has_lists: true,
        steps: &[
            Snapshot(&["1|{}|{}|{}|{}|{}|{}|{}", ARRAYS]),
            Load(&[(Delete, "2"), (Insert, ARRAYS), (Update, "1|{1}|{x}|{}|{}|{}|{}|{}")]),
        ],
        ..PLAIN
    },
    Case {
        name: "a reload that widens the key",
        deletes: Deletes::Soft,
        steps: &[
            Snapshot(FEW_ROWS),
            Change("id", "id bigint"),
            Snapshot(&["1|one", "5000000000|large key"]),
            Load(&[(Update, "5000000000|changed")]),
        ],
        ..PLAIN
    },
    Case {
        name: "interrupted commits are loaded exactly once",
        mode: LoadingMode::AppendOnly,
        steps: &[
            Snapshot(FEW_ROWS),
            Interrupted(Interruption::BeforeCommit, FEW_CHANGES),
            Interrupted(Interruption::InCommit(2), &[(Insert, "5|five")]),
            Interrupted(Interruption::InCommit(5), &[(Insert, "6|six")]),
            Interrupted(Interruption::InCommit(9), &[(Insert, "7|seven")]),
            Interrupted(Interruption::AfterCommit, &[(Insert, "8|eight")]),
        ],
        ..PLAIN
    },
    Case {
        name: "a replaced worker cannot commit",
        mode: LoadingMode::AppendOnly,
        steps: &[Snapshot(FEW_ROWS), Interrupted(Interruption::Stalled, FEW_CHANGES)],
        ..PLAIN
    },
    Case {
        name: "partitionBy, with rows that move",
        steps: &[PartitionBy("day(seen_at)"), Snapshot(DATED_ROWS), Load(MOVES)],
        ..LAID_OUT
    },
    Case {
        name: "clusterBy, with rows that move",
        steps: &[ClusterBy("name"), Snapshot(DATED_ROWS), Load(MOVES)],
        ..LAID_OUT
    },
    Case {
        name: "a new partitionBy for a table with rows",
        steps: &[Snapshot(DATED_ROWS), PartitionBy("month(seen_at)"), Load(MOVES)],
        ..LAID_OUT
    },
];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{super::script::kind_of, *};
    use crate::model::{ColumnKind, Value};

    #[test]
    fn every_value_is_written_as_postgres_prints_it() {
        for (name, text) in TYPES.iter().flat_map(|(name, values)| values.iter().map(move |text| (name, text))) {
            let (kind, mut printed) = (kind_of(name), String::new());
            Value::parse(kind, text.as_bytes(), &mut Vec::new()).unwrap().print(kind, &mut printed);
            assert_eq!(printed, *text, "{name}");
        }
    }

    #[test]
    fn the_types_cover_every_kind() {
        // A new kind does not compile here, which is the reminder to give it a type.
        let number = |kind| match kind {
            ColumnKind::Bool => 0,
            ColumnKind::Int16 => 1,
            ColumnKind::Int32 => 2,
            ColumnKind::Int64 => 3,
            ColumnKind::Float32 => 4,
            ColumnKind::Float64 => 5,
            ColumnKind::Decimal { .. } => 6,
            ColumnKind::Date => 7,
            ColumnKind::Time => 8,
            ColumnKind::Timestamp => 9,
            ColumnKind::TimestampTz => 10,
            ColumnKind::Uuid => 11,
            ColumnKind::Bytes => 12,
            ColumnKind::Text => 13,
            ColumnKind::Json => 14,
            ColumnKind::Jsonb => 15,
            // No source column has the other two.
            ColumnKind::Other | ColumnKind::List(_) | ColumnKind::NativeJson => 16,
        };
        let covered: BTreeSet<_> = TYPES.iter().map(|(name, _)| number(kind_of(name))).collect();
        assert_eq!(covered, (0..=16).collect());
    }
}
