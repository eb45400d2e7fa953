//! Tests that the code keeps to the table of layers in `docs/architecture.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

const ARCHITECTURE: &str = include_str!("../docs/architecture.md");

/// Each module of the table in order, with the modules that it may use.
fn layers() -> Vec<(&'static str, BTreeSet<&'static str>)> {
    let table = ARCHITECTURE.split_once("| May use |").unwrap().1.split("\n\n").next().unwrap();
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let row = |line: &'static str| {
        let cells: Vec<_> = line.split('|').collect();
        (quoted(cells[1]).next().unwrap(), quoted(cells[3]).collect())
    };
    table.lines().skip(2).map(row).collect()
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Every Rust file below a folder, with its text.
fn files(folder: &Path) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.insert(path.clone(), fs::read_to_string(path).unwrap());
        }
    }
    found
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The top-level modules that a file's code names, as in `crate::zone` or `crate::{model::{A, B}, zone}`.
fn used_modules(text: &str) -> BTreeSet<String> {
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut used = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        for (index, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            let begins_a_path = index == 0 || depth == 1 && character == ',';
            if begins_a_path && !path[index..].trim_start_matches([',', ' ']).starts_with('}') {
                used.extend(words(&path[index..]).next().map(String::from));
            }
            if depth == 0 {
                break;
            }
        }
    }
    used
}

#[test]
fn imports_are_found_in_every_form() {
    let text = "use crate::{\n    model::{A, b},\n    zone,\n};\nfn f() { crate::load::g(1, x) }\n// crate::cli";
    assert_eq!(Vec::from_iter(used_modules(text)), ["load", "model", "zone"]);
}

#[test]
fn the_table_has_every_module_and_no_cycle() {
    let mut lower = BTreeSet::new();
    for (module, allowed) in layers() {
        assert!(allowed.is_subset(&lower), "{module} may use only modules that are listed before it");
        lower.insert(module);
    }
    let folders = fs::read_dir(src()).unwrap().map(|entry| entry.unwrap()).filter(|entry| entry.path().is_dir());
    let folders: BTreeSet<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert_eq!(folders.iter().map(String::as_str).collect::<BTreeSet<_>>(), lower);
}

#[test]
fn each_module_uses_only_what_the_table_allows() {
    for (module, allowed) in layers() {
        for (path, text) in files(&src().join(module)) {
            for used in used_modules(&text) {
                assert!(used == module || allowed.contains(used.as_str()), "{} uses {used}", path.display());
            }
        }
    }
}

#[test]
fn capture_knows_no_database() {
    let database_words = ["postgres", "postgresql", "mysql", "pgoutput", "slot", "wal", "lsn", "oid", "publication"];
    for (path, text) in files(&src().join("capture")) {
        let text = text.to_lowercase().replace('_', " ");
        assert_eq!(words(&text).find(|word| database_words.contains(word)), None, "in {}", path.display());
    }
}

#[test]
fn the_data_path_knows_no_kubernetes() {
    let layers = layers();
    let data_path = layers.iter().filter(|(module, allowed)| *module != "api" && !allowed.contains("api"));
    for (path, text) in data_path.flat_map(|(module, _)| files(&src().join(module))) {
        assert_eq!(words(&text).find(|word| ["kube", "k8s_openapi"].contains(word)), None, "in {}", path.display());
    }
}
