//! Every type with its extremes, by snapshot and by stream.

use serde_json::json;

use crate::rig::{ITEMS, NEWEST, OTHERS, Postgres, River, assert_says};

/// A type, and values in its text form.
const BUILT_IN: &[(&str, &[&str])] = &[
    ("boolean", &["t", "f"]),
    ("smallint", &["-32768", "32767"]),
    ("integer", &["-2147483648", "2147483647"]),
    ("bigint", &["-9223372036854775808", "9223372036854775807"]),
    ("real", &["NaN", "-Infinity", "-0", "1e-45", "3.4028235e38"]),
    ("double precision", &["NaN", "Infinity", "5e-324", "1.7976931348623157e308", "0.1"]),
    ("numeric", &["NaN", "Infinity", "-Infinity", "1e1000", "1e-1000", "1.500", "-0.00"]),
    ("numeric(12,2)", &["NaN", "-9999999999.99", "0.01", "0", "10000"]),
    ("numeric(38,37)", &["-9.9999999999999999999999999999999999999", "1e-37"]),
    ("numeric(60,5)", &["1e54", "-0.00001"]),
    ("numeric(3,-2)", &["99900", "-100", "0"]),
    ("numeric(2,5)", &["0.00099", "-0.00001"]),
    ("money", &["-92233720368547758.08", "92233720368547758.07"]),
    ("text", &["", " ", "\\N", "a\tb\nc\r\\.", "NULL", "é你😀"]),
    ("character varying(3)", &["", "é你😀"]),
    ("character(3)", &["", "a"]),
    ("\"char\"", &["", "a", "\\377"]),
    ("name", &["", "a name"]),
    ("bytea", &["", "\\x00ff5c"]),
    ("date", &["4713-01-01 BC", "0001-12-31 BC", "5874897-12-31", "infinity", "-infinity", "1969-12-31"]),
    (
        "timestamp without time zone",
        &["4713-01-01 BC", "294276-12-31 23:59:59.999999", "infinity", "1969-12-31 23:59:59.5"],
    ),
    (
        "timestamp(3) with time zone",
        &["0044-03-15 12:00+00 BC", "1883-01-01 00:00+05:53:28", "-infinity", "12345-01-01"],
    ),
    ("time without time zone", &["00:00", "24:00", "23:59:59.999999"]),
    ("time with time zone", &["24:00-15:59", "00:00+15:59"]),
    ("interval", &["178000000 years", "-1 mon +2 days -00:00:00.000001", "infinity", "2562047788 hours"]),
    ("interval year to month", &["1 year 2 months"]),
    ("uuid", &["ffffffff-ffff-ffff-ffff-ffffffffffff"]),
    ("json", &["null", "{\"a\": 1,  \"a\": 1e400}", "\"\\u0000\""]),
    ("jsonb", &["null", "{\"é\": [1.10, 1e400]}"]),
    ("jsonpath", &["$.a[*] ? (@ > 1)"]),
    ("xml", &["<a>é</a>", "text <b/>"]),
    ("bit(3)", &["101"]),
    ("bit varying", &["", "1010101010"]),
    ("inet", &["::1", "192.0.2.1/8"]),
    ("cidr", &["192.0.2.0/24"]),
    ("macaddr", &["02:00:00:00:00:01"]),
    ("point", &["(NaN,-Infinity)"]),
    ("line", &["{1,-1,0.1}"]),
    ("lseg", &["[(0,0),(1,1)]"]),
    ("path", &["[(0,0),(1,1)]", "((0,0),(1,1))"]),
    ("polygon", &["((0,0),(1,1),(1,0))"]),
    ("circle", &["<(0,0),1e-300>"]),
    ("tsquery", &["a:* & !b <2> c"]),
    ("oid", &["4294967295"]),
    ("xid8", &["18446744073709551615"]),
    ("tid", &["(4294967295,65535)"]),
    ("pg_snapshot", &["10:20:10,14"]),
    ("int4range", &["empty", "(,)", "[1,2]"]),
    ("tstzrange", &["[-infinity,infinity]", "(2020-01-02 03:04+05,)"]),
    ("datemultirange", &["{}", "{[2020-01-02,2020-03-04),[2021-01-01,)}"]),
    ("integer[]", &["{}", "{NULL}", "[-1:0][2:3]={{1,2},{3,NULL}}"]),
    ("text[]", &["{\"\",\"NULL\",NULL,\"a,\\\"b\\\\\"}"]),
];

const OF_THE_USER: &[(&str, &[&str])] = &[
    ("mood", &["so so"]),
    ("pair", &["(1,\"a \"\"b\"\"\",2020-03-04)", "(,,)"]),
    ("small_positive", &["7"]),
    ("float_span", &["[0.1,Infinity)"]),
    ("hstore", &["a=>NULL, \"b c\"=>d"]),
    ("citext", &["MiXed"]),
    ("ltree", &["a.b.c"]),
];

const USER_TYPES: &str = "
    CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION ltree;
    CREATE TYPE mood AS ENUM ('so so'); CREATE TYPE pair AS (a int, b text, c date);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN small_positive AS positive CHECK (VALUE < 9);
    CREATE TYPE float_span AS RANGE (subtype = float8);";

const ODD_STYLES: &str = "DO $$ DECLARE setting text; BEGIN
    FOREACH setting IN ARRAY ARRAY['DateStyle = ''SQL, DMY''', 'IntervalStyle = sql_standard', 'bytea_output = escape',
        'TimeZone = ''Asia/Kolkata''', 'extra_float_digits = -5', 'client_encoding = LATIN1', 'array_nulls = off',
        'xmloption = document', 'quote_all_identifiers = on', 'default_transaction_isolation = serializable']
    LOOP EXECUTE format('ALTER DATABASE %I SET %s', current_database(), setting); END LOOP; END $$;";

/// A table `every` with two columns for each type, the second an array, and the statement that doubles its rows.
fn table_of(types: &[(&str, &[&str])]) -> (String, &'static str) {
    let columns = types.iter().enumerate().map(|(at, (name, _))| format!(", c{at} {name}, a{at} {name}[]"));
    let mut script = format!("CREATE TABLE every (id serial PRIMARY KEY {});", columns.collect::<String>());
    for (at, (name, values)) in types.iter().enumerate() {
        for value in values.iter().map(|value| format!("$v${value}$v$::{name}")) {
            script += &format!("INSERT INTO every (c{at}, a{at}) VALUES ({value}, ARRAY[{value}]);");
        }
    }
    let double = "BEGIN; CREATE TEMP TABLE again AS TABLE every; UPDATE again SET id = -id;
                  INSERT INTO every TABLE again; COMMIT;";
    (script, double)
}

const COLUMN_TYPES: &str = r"SELECT string_agg(format_type(atttypid, atttypmod), ', ' ORDER BY attnum) FROM pg_attribute
                             WHERE attrelid = 'every'::regclass AND attnum > 0 AND attname NOT LIKE '\_\_%'";

#[test]
fn built_in_types_keep_their_type_and_every_value_whatever_the_databases_styles() {
    let (table, double) = table_of(BUILT_IN);
    let river = River::new(&table);
    river.source.sql(ODD_STYLES);
    river.target.sql(ODD_STYLES);
    river.replicate("", &["every"]);
    river.replicate(double, &["every"]);
    assert_eq!(river.target.sql(COLUMN_TYPES), river.source.sql(COLUMN_TYPES));
    river.cli(&["verify"]).expect(0, &[]);
}

#[test]
fn every_type_is_hashed_and_evaluated_alike_by_snapshot_and_by_stream() {
    let types = [BUILT_IN, OF_THE_USER].concat();
    let (table, double) = table_of(&types);
    let mut river = River::new(&format!("{USER_TYPES} {table}"));
    let rules = |name: String| {
        [json!({"name": format!("same_{name}"), "sourceExpression": name}), json!({"name": name, "hash": {}})]
    };
    let columns: Vec<_> =
        (0..types.len()).flat_map(|at| [format!("c{at}"), format!("a{at}")]).flat_map(rules).collect();
    river.source.sql(ODD_STYLES);
    river.set("tables", json!([{"name": "public.every", "columns": columns}])).once();
    river.replicate(double, &[]);
    let names = river.target.columns("every").unwrap().replace("id, ", "");
    let rows = |ids| river.target.sql(&format!("SELECT {names} FROM every WHERE id {ids} ORDER BY abs(id)"));
    crate::rig::same_lines(&rows("> 0"), &rows("< 0")).unwrap();
    river.cli(&["verify"]).expect(0, &[]);
    assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
}

#[test]
fn every_type_can_identify_a_row_of_a_keyless_table() {
    let (table, double) = table_of(BUILT_IN);
    let river = River::new(&format!("{table} ALTER TABLE every DROP CONSTRAINT every_pkey, REPLICA IDENTITY FULL"));
    river.once();
    river.replicate(double, &["every"]);
    river.replicate("DELETE FROM every WHERE id > 0; UPDATE every SET id = 0", &["every"]);
}

#[test]
fn a_domain_arrives_as_its_base_type_and_other_types_of_the_user_as_text() {
    let (table, double) = table_of(OF_THE_USER);
    let river = River::new(&format!("{USER_TYPES} {table}"));
    river.once();
    river.replicate(double, &["every"]);
    let types =
        river.target.sql("SELECT pg_typeof(c0), pg_typeof(c1), pg_typeof(c2), pg_typeof(c4) FROM every LIMIT 1");
    assert_eq!(types, "text|text|integer|text");
    river.cli(&["verify"]).expect(0, &[]);
}

#[test]
fn the_rivery_mapping_has_five_types() {
    let values = "true, 2, 1.25, '{\"a\": 1}', 0.5, '\\x01', '2020-01-02', '{1}'";
    let mut river = River::new(&format!(
        "CREATE TABLE every (id int PRIMARY KEY, b bool, s int2, n numeric(5,2), j jsonb, f float8, y bytea, d date, a int[]);
         INSERT INTO every VALUES (1, {values})"
    ));
    river.set("target.typeMapping", "Rivery").once();
    river.source.sql(&format!("INSERT INTO every VALUES (2, {values})"));
    river.once();
    let types = river.target.sql(COLUMN_TYPES).replace("jsonb", "json");
    assert_eq!(types, "bigint, boolean, bigint, double precision, json, text, text, text, text");
    let rows =
        river.target.sql("SELECT count(*), b, s, n, j::text, f, y, d, a FROM every GROUP BY 2, 3, 4, 5, 6, 7, 8, 9");
    assert_eq!(rows, "2|t|2|1.25|{\"a\": 1}|0.5|\\x01|2020-01-02|{1}");
    river.cli(&["verify"]).expect(0, &[]);
}

fn encoded(encoding: &str, setup: &str) -> River {
    let source = Postgres::shared("sources", NEWEST).database_with(&format!("ENCODING {encoding}"));
    River::between(source, Postgres::shared("targets", NEWEST).database(), setup)
}

#[test]
fn a_single_byte_source_arrives_as_utf_8() {
    let river = encoded("WIN1252", "CREATE TABLE café (clé text PRIMARY KEY); INSERT INTO café VALUES ('€ß')");
    river.once();
    river.replicate("INSERT INTO café VALUES ('œ')", &["café"]);
}

#[test]
fn bytes_that_are_not_utf_8_fail_their_table_and_name_the_column() {
    let write_bad_bytes = r"UPDATE items SET name = E'caf\xe9' WHERE id = 1; INSERT INTO others DEFAULT VALUES;";
    for in_snapshot in [true, false] {
        let river = encoded("SQL_ASCII", &format!("{ITEMS} {OTHERS} UPDATE items SET name = 'café'"));
        if !in_snapshot {
            river.replicate("", &["items"]);
        }
        river.source.sql(write_bad_bytes);
        river.once_fails(&[]);
        assert_says(&river.await_state("public.items", "Failed"), &["items", "name", "UTF-8"]);
        river.assert_equal(&["others"]);
    }
}
