//! Runs the commands of `docs/tutorial.md` in one shell, as a reader would.

use std::{
    env, fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    time::Duration,
};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::rig::{NEWEST, Process, eventually_within, free_port, program, run, scratch, tools};

const PAGE: &str = include_str!("../docs/tutorial.md");
const PORT_ON_THE_PAGE: &str = "PGPORT=15432";
const NOBODY: u32 = 65534;

/// Stops at the first command that fails, and then leaves neither the worker nor the server running.
const PREAMBLE: &str = r#"
set -euo pipefail
trap 'set +e; kill $(jobs -p); cat worker.log; pg_ctl stop --pgdata pgdata --mode immediate' EXIT
psql() { command psql --no-psqlrc --set ON_ERROR_STOP=1 "$@"; }
"#;
const POSTAMBLE: &str = "trap - EXIT";

fn code_blocks<'a>(markdown: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = markdown.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// psql pads its lines, and the page does not.
fn without_trailing_spaces(text: &str) -> String {
    text.lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

/// Holds a copy of the binary, because the user `nobody` may not be able to enter the build folder.
fn folder_with_binary() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    run(program("install").args(["-m", "755", env!("CARGO_BIN_EXE_tailrace")]).arg(folder.path()));
    folder
}

#[test]
fn the_tutorial_works_as_written() {
    // The section before step 1 builds the binary and installs PostgreSQL, which the test run has done already.
    let (_, steps) = PAGE.split_once("\n## 1. ").unwrap();
    let commands = code_blocks(steps, "sh").concat();
    assert!(commands.contains(PORT_ON_THE_PAGE), "the test must be able to choose the server's port");
    let commands = commands.replace(PORT_ON_THE_PAGE, &format!("PGPORT={}", free_port()));

    let (home, binaries) = (scratch(), folder_with_binary());
    let folders = [binaries.path().to_owned(), tools().join(format!("postgres-{NEWEST}/bin"))];
    let system_path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(folders.into_iter().chain(env::split_paths(&system_path))).unwrap();
    let mut bash = program("bash");
    bash.args(["-c", &format!("{PREAMBLE}{commands}{POSTAMBLE}")]);
    bash.env("PATH", path).env("HOME", home.path()).env("TMPDIR", home.path()).current_dir(&home);
    if geteuid().is_root() {
        chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        bash.uid(NOBODY).gid(NOBODY);
    }

    let mut shell = Process::start(&mut bash, &home.path().join("output"), Signal::TERM);
    let status = eventually_within(Duration::from_secs(600), || shell.exited().ok_or_else(|| shell.log()));
    let output = without_trailing_spaces(&shell.log());
    assert!(status.success(), "a command failed:\n{output}");

    let shown = code_blocks(steps, "text");
    assert!(!shown.is_empty(), "the page shows no output");
    let mut rest = output.as_str();
    for expected in shown {
        let Some((_, after)) = rest.split_once(expected.trim_end()) else {
            panic!("the page shows:\n{expected}\nbut the commands printed:\n{output}");
        };
        rest = after;
    }
}
