//! Every action and command, through the API server.

use serde_json::{Value, json};

use super::namespace::{BINARY, Namespace, health, kubectl, resource, tool};
use crate::rig::{CHANGES, CommandOutput, NEVER, assert_says, eventually, same};

fn action(name: &str, mut spec: Value) -> Value {
    spec["river"] = json!({"name": "shop"});
    resource("RiverAction", name, spec)
}

pub fn every_action_and_command_works_on_one_worker() {
    let namespace = Namespace::streaming("actions", json!({"schedule": NEVER}));
    let tailrace = |words: &str| CommandOutput::of(tool(BINARY).args(words.split(' ')).args(["-n", "actions"]), "");
    let pod = namespace.worker()["metadata"]["uid"].clone();
    let ended =
        |name: &str| namespace.await_that(&format!("riveraction/{name}"), |it| it["status"]["finishedAt"].is_string());

    let before = namespace.source.sql("SELECT pg_current_wal_insert_lsn()");
    namespace.source.sql(CHANGES);
    tailrace("run-now shop").expect(0, &["is loaded"]);
    namespace.compare("items").unwrap();
    tailrace("sample shop --table public.items --limit 1 -o json").expect(0, &[r#""__op":"delete""#]);
    tailrace("check shop --plan").expect(0, &["ok      target", "public.items -> public.items"]);

    namespace.target.sql("DELETE FROM items WHERE id = 6");
    tailrace("verify shop").expect(1, &["DIFFERS", "(6)"]);
    namespace.apply(&[action("look", json!({"verify": {}}))]);
    let look = ended("look");
    assert_eq!((look["status"]["phase"].as_str(), health(&look).as_str()), (Some("Failed"), "Degraded"));
    assert!(!look["status"].to_string().contains("(6)"));
    tailrace(&format!("position shop public.items --lsn {before}")).expect(0, &[]);
    namespace.compare("items").unwrap();
    tailrace(&format!("restore shop --lsn {before} --schema old")).expect(0, &[]);
    assert_eq!(namespace.target.sql("SELECT string_agg(id::text, '' ORDER BY id) FROM old.items"), "12345");

    // Once for each name, though it is deleted and applied again.
    let restart = [action("again", json!({"tables": ["public.items"], "restartHistoricalLoad": {}}))];
    let add_stray_row = || namespace.target.sql("INSERT INTO items (id, name) VALUES (-1, 'stray')");
    let stray_rows = || namespace.target.number("SELECT count(*) FROM items WHERE id = -1");
    add_stray_row();
    namespace.apply(&restart);
    let first = ended("again");
    assert_eq!(stray_rows(), 0);
    add_stray_row();
    namespace.kubectl("delete riveraction again");
    namespace.apply(&restart);
    assert_eq!((&ended("again")["status"]["startedAt"], stray_rows()), (&first["status"]["startedAt"], 1));
    namespace.target.sql("DELETE FROM items WHERE id = -1");
    assert_eq!(health(&first), "Healthy");
    let line = namespace.kubectl("get riveraction again --no-headers");
    assert_eq!(
        line.split_whitespace().take(4).collect::<Vec<_>>(),
        ["again", "shop", "RestartHistoricalLoad", "Succeeded"]
    );
    let patch = json!({"spec": {"tables": ["*.*"]}}).to_string();
    CommandOutput::of(kubectl("actions", "patch riveraction again --type merge -p").arg(patch), "")
        .expect(1, &["cannot change"]);

    namespace.kubectl("label river shop kustomize.toolkit.fluxcd.io/name=apps");
    tailrace("suspend shop").expect(0, &["Flux manages this River"]);
    assert_eq!(health(&namespace.get("river/shop")), "Suspended");
    namespace.source.sql(CHANGES);
    namespace.apply(&[action("later", json!({"runNow": {}}))]);
    let waits = |it: &Value| it["status"]["message"].as_str().is_some_and(|message| message.contains("suspended"));
    assert_eq!(health(&namespace.await_that("riveraction/later", waits)), "Progressing");
    a_worker_writes_only_its_open_actions(&namespace);
    tailrace("resume shop").expect(0, &[]);
    namespace.kubectl("wait riveraction/later --for condition=Ready --timeout 90s");
    namespace.compare("items").unwrap();

    tailrace("skip shop public.items").expect(0, &[]);
    namespace.source.sql(CHANGES);
    tailrace("include shop public.items").expect(0, &[]);
    same(&namespace.source, "items", &namespace.target, "items", "items").unwrap();
    tailrace("history pause shop public.items").expect(0, &[]);
    tailrace("skip shop public.itemz").expect(2, &["The most similar names are public.items"]);
    tailrace("status shpo").expect(1, &["Did you mean shop?"]);

    authors_are_kubernetes_users(&namespace, tailrace);
    let worker = &namespace.worker();
    assert_eq!(
        (&worker["metadata"]["uid"], &worker["status"]["containerStatuses"][0]["restartCount"]),
        (&pod, &json!(0))
    );
    namespace.kubectl("delete river shop --timeout 90s");
    namespace.apply(&[action("orphan", json!({"runNow": {}}))]);
    namespace.await_reason(
        "riveraction/orphan",
        "Pending",
        &["Waiting for River shop, which does not exist. Create it"],
    );
}

fn a_worker_writes_only_its_open_actions(namespace: &Namespace) {
    for (name, wanted) in [("later", "yes"), ("again", "no"), ("another", "no")] {
        let worker = "system:serviceaccount:actions:tailrace-worker-shop";
        let request = format!("auth can-i patch riveractions/{name} --subresource status --as {worker}");
        assert_eq!(CommandOutput::of(&mut kubectl(&namespace.name, &request), "").stdout, wanted, "{name}");
    }
}

fn authors_are_kubernetes_users(namespace: &Namespace, tailrace: impl Fn(&str) -> CommandOutput) {
    let me = namespace.kubectl("auth whoami -o jsonpath={.status.userInfo.username}");
    tailrace(&format!("activity shop --author {me}"))
        .expect(0, &["Suspended the River", "Skipped public.items", "run now"]);

    namespace.kubectl("create rolebinding editor --clusterrole edit --user editor");
    let as_editor = |words: &str| CommandOutput::of(&mut kubectl(&namespace.name, &format!("{words} --as editor")), "");
    let refusal = ["must be your own name, editor"];
    as_editor("annotate river shop --overwrite tailrace.dev/author=another").expect(1, &refusal);
    as_editor("annotate river shop --overwrite tailrace.dev/author-generation=1").expect(1, &refusal);
    as_editor("annotate riveraction look tailrace.dev/author=another").expect(1, &refusal);
    as_editor(r#"patch river shop --type merge -p {"spec":{"maxLag":"9h"}}"#).expect(0, &[]);
    let entry = eventually(|| {
        let log = tailrace("activity shop --severity Medium").stdout;
        log.lines().find(|line| line.contains("maxLag")).map(String::from).ok_or(log)
    });
    assert_says(&entry, &["kubectl-patch (field manager)", "Set maxLag to 9h"]);
}
