//! Runs `cases/*.sql`, each a situation in which copies are known to go wrong.
//!
//! A case has the sections `-- setup`, `-- changes`, `-- check` and, where the target's statements differ,
//! `-- check target`. The checks must print the same at both ends. `-- needs: 12` gives the oldest source.

use std::{collections::BTreeMap, fmt, fs, path::Path};

use crate::rig::{NEWEST, Outcome, Postgres, River, each, eventually, same_lines};

struct Case {
    name: String,
    needs: u32,
    sections: BTreeMap<String, String>,
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[derive(Clone, Copy, Debug)]
enum Changed {
    WhileStopped,
    WhileStreaming,
}

impl Case {
    fn read(file: &Path) -> Self {
        let text = fs::read_to_string(file).unwrap();
        let (mut sections, mut section) = (BTreeMap::<String, String>::new(), "");
        for line in text.lines() {
            match line.strip_prefix("-- ") {
                Some(name @ ("setup" | "changes" | "check" | "check target")) => section = name,
                _ => *sections.entry(section.into()).or_default() += &format!("{line}\n"),
            }
        }
        let needs = text.lines().find_map(|line| line.strip_prefix("-- needs: ")?.parse().ok()).unwrap_or(0);
        Self { name: file.file_stem().unwrap().to_string_lossy().into(), needs, sections }
    }

    fn all(version: u32) -> Vec<Self> {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/cases")).unwrap();
        let mut cases: Vec<_> = folder.map(|file| Self::read(&file.unwrap().path())).collect();
        cases.retain(|case| case.needs <= version);
        cases.sort_by(|a, b| a.name.cmp(&b.name));
        cases
    }

    fn run(&self, version: u32, changed: Changed) {
        let needs_superuser = |script: &String| script.contains("pg_replication_origin") || script.contains("PROGRAM");
        let source = Postgres::shared("sources", version).database();
        let source = if self.sections.values().any(needs_superuser) { source.as_superuser() } else { source };
        let river = River::between(source, Postgres::shared("targets", NEWEST).database(), &self.sections["setup"]);
        let changes = &self.sections["changes"];
        match changed {
            Changed::WhileStopped => {
                river.once();
                river.source.sql(changes);
            }
            Changed::WhileStreaming => {
                let worker = river.stream();
                river.source.sql(changes);
                eventually(|| self.compare(&river));
                worker.stop();
            }
        }
        river.once();
        self.compare(&river).unwrap_or_else(|difference| panic!("{difference}"));
    }

    fn compare(&self, river: &River) -> Outcome {
        let check = &self.sections["check"];
        let wanted = river.source.sql(check);
        same_lines(&wanted, &river.target.try_sql(self.sections.get("check target").unwrap_or(check))?)
    }
}

#[test]
fn every_case_with_the_worker_stopped() {
    each(Case::all(NEWEST), |case| case.run(NEWEST, Changed::WhileStopped));
}

#[test]
fn every_case_with_the_worker_streaming() {
    each(Case::all(NEWEST), |case| case.run(NEWEST, Changed::WhileStreaming));
}

/// The cases in which versions differ most. `ALL_CASES=1` runs every one.
fn sample(version: u32) {
    let topics = ["truncate", "toast-with", "float", "rewrite", "add-column", "inheritance", "origin", "neighbours"];
    let is_chosen =
        |case: &Case| std::env::var_os("ALL_CASES").is_some() || topics.iter().any(|topic| case.name.contains(topic));
    let runs = [Changed::WhileStopped, Changed::WhileStreaming]
        .into_iter()
        .flat_map(|changed| Case::all(version).into_iter().filter(is_chosen).map(move |case| (case, changed)));
    each(runs, |(case, changed)| case.run(version, changed));
}

#[test]
fn a_sample_from_postgres_13() {
    sample(13);
}

#[test]
fn a_sample_from_postgres_10() {
    sample(10);
}
