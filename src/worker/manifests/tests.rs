use super::*;

const CLEAN: &str = "\
apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {uri: 'postgres://app:hunter2@db/shop'}
---
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata: {name: warehouse}
spec:
  postgres:
    urlFrom: {name: db, key: uri}
---
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata: {name: shop}
spec:
  source:
    postgres:
      urlFrom: {name: db, key: uri}
  target: {name: warehouse}
  flushInterval: 500ms
  tables:
    - name: public.*
    - name: public.café
      skip: true
";

fn parse(bytes: impl Into<Vec<u8>>) -> Result<Manifests, InvalidManifest> {
    Manifests::parse(&[File { name: "m.yaml".into(), bytes: bytes.into() }])
}

fn error_message(from: &str, to: &str) -> String {
    assert!(CLEAN.contains(from));
    parse(CLEAN.replace(from, to)).unwrap_err().0
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let marked = format!("\u{FEFF}{CLEAN}");
    let documents = yaml::documents(CLEAN).unwrap();
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("mark", marked.clone().into()),
        ("CRLF", CLEAN.replace('\n', "\r\n").into()),
        ("UTF-16LE", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", marked.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("UTF-16 with CRLF", marked.replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("joined with cat", marked.replace("---\n", "---\n\u{FEFF}").into()),
        ("empty documents", format!("---\n# none\n---\n{CLEAN}---\n---\n").into()),
        ("other kinds", format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: x}}\n---\n{CLEAN}").into()),
        ("List", json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string().into()),
        ("JSON with tabs", format!("{:#}", json!({"kind": "List", "items": documents})).replace("  ", "\t").into()),
        ("null enum", CLEAN.replace("  tables:", "  deletionPolicy: null\n  tables:").into()),
        ("anchors", CLEAN.replace("target: {name: warehouse}", "target: {<<: &t {name: warehouse}}").into()),
        ("null", CLEAN.replace("  postgres:\n    urlFrom", "  postgres:\n    url:\n    urlFrom").into()),
        ("yes", CLEAN.replace("skip: true", "skip: yes").into()),
        (
            "data",
            CLEAN
                .replace("stringData", "data")
                .replace("postgres://app:hunter2@db/shop", "cG9zdGdyZXM6Ly9hcHA6aHVudGVyMkBkYi9zaG9w")
                .into(),
        ),
    ];
    let clean = parse(CLEAN).unwrap();
    assert_eq!((clean.rivers.len(), clean.targets.len()), (1, 1));
    for (form, bytes) in forms {
        let read = parse(bytes).unwrap_or_else(|error| panic!("{form}: {error}"));
        assert_eq!(format!("{read:?}"), format!("{clean:?}"), "{form}");
        assert_eq!(read.secrets, clean.secrets, "{form}");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_refused_with_the_cause() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let json_stream: String = yaml::documents(CLEAN).unwrap().iter().map(|object| format!("{object:#}\n")).collect();
    let json_lines: String = yaml::documents(CLEAN).unwrap().iter().map(|object| format!("{object}\n")).collect();
    for (bytes, cause) in [
        (utf16(CLEAN), "UTF-16 without a byte-order mark"),
        (utf16("kind: Secret"), "UTF-16 without a byte-order mark"),
        (CLEAN.chars().map(|latin1| latin1 as u8).collect(), "line 24 is not valid UTF-8"),
        ([utf16("\u{FEFF}a: b\nc: "), vec![0x00, 0xD8]].concat(), "line 2 is not valid UTF-16LE"),
        (json_stream.into(), "several JSON objects"),
        (json_lines.into(), "several JSON objects"),
    ] {
        let message = parse(bytes).unwrap_err().0;
        assert!(message.starts_with("m.yaml: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_mistake_is_named_by_file_line_and_field() {
    for (from, to, wanted) in [
        (
            "flushInterval",
            "flushIntervall",
            "m.yaml:21: spec.flushIntervall: unknown field. Did you mean flushInterval?",
        ),
        ("  tables:", "  tabels:", "m.yaml:22: spec.tabels: unknown field. Did you mean tables?"),
        ("500ms", "16m", "m.yaml:21: spec.flushInterval: must be more than zero and at most 15m"),
        ("skip: true", "skip: 'true'", "m.yaml:25: spec.tables[1].skip: must be true or false, without quotes"),
        (
            "skip: true",
            "deletes: soft",
            "m.yaml:25: spec.tables[1].deletes: \"soft\" is not one of Hard, Soft. Did you mean Soft?",
        ),
        ("      urlFrom", "      userFrom", "m.yaml:18: spec.source.postgres: set exactly one of url and urlFrom"),
        ("kind: River", "kind: Rivers", "m.yaml:14: kind: \"Rivers\" is not a Tailrace kind. Did you mean River?"),
        ("v1alpha1\nkind: River", "v1\nkind: River", "m.yaml:13: apiVersion: must be tailrace.dev/v1alpha1"),
    ] {
        assert_eq!(error_message(from, to), wanted);
    }
    assert!(
        error_message("public.*", "orders")
            .starts_with("m.yaml:23: spec.tables[0].name: must be written as schema.table")
    );
    assert!(error_message("{name: shop}", "{name: ../shop}").starts_with("m.yaml:15: metadata.name:"));
}

#[test]
fn no_error_message_shows_a_password() {
    for (from, to) in [
        ("stringData", "data"),
        ("shop'}", "shop}"),
        ("{uri: 'postgres://app:hunter2@db/shop'}", "{uri: [hunter2]}"),
        ("urlFrom: {name: db, key: uri}", "urlFrom: postgres://app:hunter2@db/shop"),
        ("{name: db, key: uri}", "{name: 'postgres://app:hunter2@db/shop', key: uri}"),
    ] {
        let error_message = error_message(from, to);
        assert!(error_message.starts_with("m.yaml") && !error_message.contains("hunter2"), "{error_message}");
    }
}
