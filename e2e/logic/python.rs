//! Python steps, in this machine's interpreter.

use std::{fs, path::Path};

use rustix::process::Signal;
use serde_json::json;

use super::{Logic, ORDERS};
use crate::rig::{assert_says, duckdb, eventually, holds, tools};

#[test]
fn a_script_gets_variables_secrets_and_results_and_gives_back_its_own() {
    let mut logic = Logic::new("steps: []");
    let url = logic.target().url();
    let key = logic.river.secret("uri", &url);
    logic.river.secret("TOKEN", "hunter2-token");
    logic.river.set_target("postgres", json!({"urlFrom": key}));
    let python = tools().join("lake-readers/bin/python");
    logic.river.env.insert("TAILRACE_PYTHON".into(), python.display().to_string());
    logic.target().sql(ORDERS);
    logic.write(
        r#"
variables: {limit: 2}
steps:
  - {name: copied, sql: TABLE orders, into: {table: mart.copied}}
  - {name: exported, sql: "SELECT avg(amount) AS mean FROM orders", into: {file: mean.parquet}}
  - {name: one, sql: "SELECT 0.1 AS f, 1e30 + 0.5 AS exact, TIMESTAMPTZ '2030-01-31 12:00:00.5+01' AS at", into: {variable: one}}
  - name: arrow
    python:
      inputs: [copied, exported]
      envFrom: [{secretRef: {name: keys}, prefix: MY_}]
      script: |
        import datetime, decimal, os, subprocess
        import pyarrow.parquet as pq
        import tailrace
        v = tailrace.variables
        at = datetime.datetime(2030, 1, 31, 11, 0, 0, 500000, datetime.timezone.utc)
        assert v["one"] == {"f": 0.1, "exact": decimal.Decimal("1" + "0" * 30 + ".5"), "at": at}, v
        assert os.environ["MY_TOKEN"] == "hunter2-token"
        assert tailrace.target == {"connector": "postgres", "url": os.environ["MY_uri"]}
        print("the token is", os.environ["MY_TOKEN"])
        v["mean"] = pq.read_table(tailrace.inputs["exported"])["mean"][0].as_py()
        v["limit"] += 1
        tailrace.return_table(pq.read_table(tailrace.inputs["copied"]))
    into: {table: mart.again, key: [id]}
  - name: plain
    python:
      script: |
        import datetime as d, decimal, sys, uuid
        first = {"n": 1, "text": 'a "b"\n\\.', "day": d.date(2030, 1, 2), "bytes": b"\0", "id": uuid.UUID(int=1)}
        second = {"n": 2.5, "text": "", "late": {"k": [True]}, "big": 10**30, "yes": False}
        tailrace.return_table([first, second])
        tailrace.variables["rows"] = [first["day"], None]
        sys.exit(0)
    into: {table: mart.plain}
  - name: filed
    python: {script: "tailrace.return_table([(1, float('inf'))], columns=['a', 'b'])"}
    into: {file: filed.parquet}
  - {name: used, sql: "SELECT {{mean}} = 104.875 AS mean, {{limit}} AS n, ARRAY[{{rows}}] AS days", into: {table: mart.used}}
"#,
    );
    let log = logic.once();
    let target = logic.target();
    assert_eq!(target.sql("TABLE mart.again ORDER BY id"), target.sql("TABLE orders ORDER BY id"));
    assert_eq!(target.sql("TABLE mart.used"), "t|3|{2030-01-02,NULL}");
    let first = "1|a \"b\"\n\\.|2030-01-02|\\x00|00000000-0000-0000-0000-000000000001|<null>|<null>|<null>";
    let second = format!(r#"2.5||<null>|<null>|<null>|{{"k": [true]}}|1{}|f"#, "0".repeat(30));
    assert_eq!(target.sql("TABLE mart.plain ORDER BY n"), format!("{first}\n{second}"));
    assert_eq!(duckdb(&logic.zone("files"), "FROM 'filed.parquet'").unwrap(), "1|inf");
    assert_eq!(fs::read_to_string(logic.zone("runs/1/arrow.log")).unwrap(), "the token is <secret>\n");
    assert_eq!(logic.step("arrow")["output"], "the token is <secret>");
    assert!(!log.contains("hunter2"), "{log}");
}

#[test]
fn a_script_that_fails_says_why_and_one_that_is_given_up_is_killed() {
    let logic = Logic::new("steps: []");
    let write = |script: &str, timeout: Option<&str>| {
        let step =
            json!({"name": "py", "python": {"script": script}, "into": {"table": "public.t"}, "timeout": timeout});
        logic.write(&json!({"steps": [step]}).to_string());
    };
    for (script, words) in [
        ("pass", ["returned no table", "return_table"]),
        ("tailrace.return_table([{'a': 1}, {'a': 'x'}])", ["status 1", "column a has values of two types"]),
        ("tailrace.variables['x'] = 'x' * 2**21", ["variable x", "1 MiB"]),
        ("import os; os.kill(os.getpid(), 9)", ["step py", "was killed"]),
        ("tailrace.return_table([{'a': 1}])\nprint('so far')\n{}['key']", ["step py", "KeyError: 'key'"]),
    ] {
        write(script, None);
        logic.fails(&words);
    }
    assert_says(logic.step("py")["output"].as_str().unwrap(), &["so far", "\"step.py\", line 3"]);
    assert!(!logic.target().has_table("t"));

    let pid_file = logic.river.path("pid");
    let stale_worker =
        format!("import subprocess; subprocess.run(['sh', '-c', 'echo $$ >{}; exec sleep 600'])", pid_file.display());
    write(&stale_worker, None);
    let mut run = logic.start(&["run", "--once"]);
    let pid = eventually(|| {
        fs::read_to_string(&pid_file).unwrap_or_default().trim().parse::<u32>().map_err(|e| e.to_string())
    });
    run.signal(Signal::KILL);
    let is_alive = || fs::read(Path::new("/proc").join(pid.to_string()).join("cmdline")).is_ok_and(|it| !it.is_empty());
    eventually(|| holds(!is_alive(), "the script's child outlives the run"));
    write("import time; time.sleep(600)", Some("1s"));
    logic.fails(&["timed out after 1s"]);
}
