use super::*;
use crate::model::{
    BackfillMode, ColumnKind, Deletes, Derivation, DroppedColumn, Generation, Hashing, LoadingMode,
    OnExistingTable::{Adopt, Fail, Replace},
    SOURCE_COLUMN, Truncates,
};

/// Builds a table with the key `c1` and the columns `c2` and `c3`, changed as each of the words says.
fn table(generation: i64, words: &str) -> Table {
    let mut table = Table::sample(&[ColumnKind::Int32, ColumnKind::Text, ColumnKind::Int32], 1);
    table.generation = Generation(generation);
    for word in words.split_whitespace() {
        match word {
            "history" => table.loading.mode = LoadingMode::AppendOnly,
            "versions" => table.loading.mode = LoadingMode::Scd2,
            "soft" => table.loading.deletes = Deletes::Soft,
            "ignores-truncates" => table.loading.truncates = Truncates::Ignore,
            "keyless" => table.key.clear(),
            "rekeyed" => table.key = vec![2],
            "skipped" => table.backfill_mode = BackfillMode::Skipped,
            "discard" => table.backfill_mode = BackfillMode::DiscardHistory,
            "member" => table.columns.push(Column::text(SOURCE_COLUMN, "__source")),
            "c3-narrowed" => table.columns[2].kind = ColumnKind::Int16,
            "c2-dropped" => {
                table.columns[1].id = 28_000;
                table.columns[1].dropped = Some(DroppedColumn { generation: Generation(0), id: 9, retyped: false });
            }
            "c2-hashed" => {
                table.shaping.hidden.insert(2, "c2".into());
                table.shaping.derived.insert(2, Derivation { hash: Some(Hashing::Plain), ..Derivation::default() });
            }
            _ => panic!("unknown word {word}"),
        }
    }
    table
}

fn existing(words: &str) -> ExistingTable {
    let has = |word| words.split_whitespace().any(|own| own == word);
    let owner = match words.split_whitespace().next() {
        Some("absent") => Owner::NoTable,
        Some("empty") => Owner::Nobody,
        Some("ours") => Owner::ThisRiver,
        Some("theirs") => Owner::OtherRiver("other".into()),
        Some("unknown") => Owner::Unknown,
        _ => panic!("no owner in {words}"),
    };
    ExistingTable {
        owner,
        changes_merging: has("converts"),
        lacks_source_column: has("no-source"),
        has_rows_to_adopt: has("adopted"),
        is_referenced: has("referenced"),
    }
}

#[test]
fn the_strategy_keeps_what_only_the_target_has() {
    use super::Merge::*;
    use Strategy::{Convert, Create, Empty, Merge, UpdateInPlace};
    let cases = [
        (Some("history"), "history", Fail, "absent", Create),
        (None, "", Fail, "empty", Empty),
        (None, "", Adopt, "empty", Empty),
        (None, "", Replace, "theirs", Empty),
        (None, "", Adopt, "theirs", Merge(KeepMissing)),
        (None, "keyless", Adopt, "unknown", Merge(Append)),
        (None, "history", Adopt, "unknown", Merge(AppendToHistory)),
        (None, "skipped", Adopt, "unknown", Merge(Skip)),
        (None, "skipped", Replace, "unknown", Empty),
        (Some(""), "", Fail, "ours", Empty),
        (Some(""), "", Adopt, "ours", Merge(KeepAdopted)),
        (Some(""), "", Fail, "ours referenced", UpdateInPlace),
        (Some(""), "rekeyed", Fail, "ours referenced", Empty),
        (Some("soft"), "soft", Fail, "ours referenced", Merge(SoftDeleteMissing)),
        (Some("soft keyless"), "soft keyless", Fail, "ours", Merge(ReplaceLiveRows)),
        (Some("ignores-truncates"), "ignores-truncates", Fail, "ours", Merge(KeepMissing)),
        (Some("history"), "history", Fail, "ours", Merge(AppendToHistory)),
        (Some("history"), "history discard", Fail, "ours", Empty),
        (Some(""), "versions", Fail, "ours referenced", Empty),
        (Some("versions"), "versions", Fail, "ours", Merge(AddVersions(MissingVersions::End))),
        (Some("versions"), "versions", Adopt, "ours", Merge(AddVersions(MissingVersions::EndUnlessAdopted))),
        (None, "versions", Adopt, "theirs", Merge(AddVersions(MissingVersions::Keep))),
        (Some("versions"), "versions discard", Fail, "ours", Empty),
        (Some("versions"), "", Adopt, "ours referenced", Empty),
        (None, "member", Fail, "ours converts no-source", Convert),
        (None, "member", Adopt, "ours converts no-source", Convert),
        (None, "member", Replace, "unknown converts no-source", Convert),
        (None, "member", Adopt, "unknown converts", Merge(KeepMissing)),
        (None, "member", Adopt, "ours adopted", Merge(KeepMissing)),
        (None, "member history", Adopt, "ours", Empty),
        (None, "member", Replace, "ours adopted", Empty),
    ];
    for (before, after, policy, found, expected) in cases {
        let earlier = before.map(|words| table(1, words));
        let later = table(3, after);
        let plan = ReloadPlan::new(earlier.as_ref(), &later, policy, &existing(found)).unwrap();
        assert_eq!(plan.strategy, expected, "{before:?} to {after:?} under {policy:?}, on {found}");
    }
}

#[test]
fn rows_that_cannot_be_taken_over_refuse_the_reload() {
    let cases = [
        ("", Fail, "unknown", "has rows that this River did not load"),
        ("", Fail, "theirs", "another River, whose id is other"),
        ("member", Adopt, "unknown converts no-source", "no column __source"),
        ("member", Adopt, "ours converts no-source adopted", "no column __source"),
    ];
    for (after, policy, found, expected) in cases {
        let error = ReloadPlan::new(None, &table(3, after), policy, &existing(found)).unwrap_err();
        assert_eq!(error.reason, Reason::TableExists);
        assert!(error.cause.contains(expected), "{error}");
    }
}

#[test]
fn rows_that_stay_are_prepared_for_the_new_table() {
    let cases = [
        ("soft", "soft", "ours", ""),
        ("soft", "soft c2-hashed", "ours", "hidden c2"),
        ("soft c2-hashed", "soft c2-hashed", "ours", ""),
        ("soft c2-hashed", "soft", "ours", "unhashed c2"),
        ("soft c2-dropped", "soft c2-hashed", "ours", "hidden c2"),
        ("", "c2-hashed c3-narrowed", "ours", ""),
        ("", "c2-hashed c3-narrowed", "ours referenced", "hidden c2, retyped c3"),
        ("", "rekeyed", "ours", "key"),
        ("", "history", "ours", "key"),
        ("keyless", "", "ours", ""),
    ];
    for (before, after, found, expected) in cases {
        let earlier = table(1, before);
        let later = table(3, after);
        let plan = ReloadPlan::new(Some(&earlier), &later, Fail, &existing(found)).unwrap();
        let mut steps: Vec<_> = plan.cleared.hidden.iter().map(|column| format!("hidden {}", column.target)).collect();
        steps.extend(plan.cleared.unhashed.iter().map(|column| format!("unhashed {}", column.target)));
        steps.extend(plan.retyped.iter().map(|pair| format!("retyped {}", pair.earlier.target)));
        if plan.drops_key {
            steps.push("key".into());
        }
        assert_eq!(steps.join(", "), expected, "{before:?} to {after:?}, on {found}");
    }
}
