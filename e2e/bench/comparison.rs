//! Compares Tailrace with a native subscription. Each has its own target, and both get the same rows and WAL.

use std::process::Stdio;

use crate::{
    figures::Figures,
    rig::{Database, River, run},
    testbed::{Run, Testbed, assert_copied},
    workloads::Workload,
};

/// The backlog ends with a row here, by which the subscription is known to have caught up.
const FINISH_LINE: &str = "CREATE TABLE finish (id int PRIMARY KEY);";

pub struct Comparison<'a> {
    testbed: &'a Testbed,
    workload: &'a Workload,
    source: Database,
    river: River,
}

impl<'a> Comparison<'a> {
    pub fn new(testbed: &'a Testbed, workload: &'a Workload) -> Self {
        let source = testbed.sources.database();
        source.sql(&format!("\\set rows {}\n{FINISH_LINE} {}", workload.rows, workload.tables));
        Self { testbed, workload, river: testbed.river(&source), source }
    }

    /// Returns the LSN at which the backlog ends.
    fn write_backlog(&self) -> String {
        let Workload { rows, changes, backlog, .. } = self.workload;
        self.source.sql(&format!("\\set rows {rows}\n\\set changes {changes}\n{backlog}"));
        self.source.sql("INSERT INTO finish VALUES (1); SELECT pg_current_wal_lsn()")
    }

    pub fn against_postgres(self, figures: &mut Figures) {
        let Self { testbed, workload, source, river } = &self;
        let subscriber = testbed.targets.database().as_superuser();
        subscriber.sql(&format!("\\set rows 0\n{FINISH_LINE} {}", workload.tables));
        source.as_superuser().sql("CREATE PUBLICATION native FOR TABLES IN SCHEMA public");
        let mut paused = testbed.river(source);

        let limit = testbed.time(|| self.read_tables());
        let native = testbed.time(|| {
            subscriber.sql(&format!(
                "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION native WITH (binary)",
                source.url()
            ));
            wait_until(&subscriber, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
        });
        subscriber.sql("ALTER SUBSCRIPTION native DISABLE");
        let baseline = Baseline { name: "snapshot", count: workload.rows, native };
        baseline.record_peers(figures, limit);
        baseline.record_ours(figures, "tailrace", &testbed.once(river));
        assert_copied(source, &[&subscriber, &river.target]);
        testbed.once(&paused);

        source.sql("SELECT pg_create_logical_replication_slot('drain', 'pgoutput')");
        let end = self.write_backlog();
        let limit = testbed.time(|| self.read_backlog(&end));
        let native = testbed.time(|| {
            subscriber.sql("ALTER SUBSCRIPTION native ENABLE");
            wait_until(&subscriber, "SELECT count(*) > 0 FROM finish");
        });
        subscriber.sql("ALTER SUBSCRIPTION native DISABLE");
        assert!(!testbed.targets.log().contains("conflict detected"), "logging conflicts slowed the subscription");
        let baseline = Baseline { name: "backlog", count: workload.changes, native };
        baseline.record_peers(figures, limit);
        baseline.record_ours(figures, "tailrace", &testbed.once(river));
        baseline.record_ours(figures, "capture alone", &testbed.once(paused.set("target.paused", true)));
        baseline.record_ours(figures, "load alone", &testbed.once(paused.set("target.paused", false)));
        assert_copied(source, &[&subscriber, &river.target, &paused.target]);
    }

    fn read_tables(&self) {
        let tables = self.source.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'");
        let copies = tables.lines().map(|table| format!("-cCOPY {table} TO STDOUT (FORMAT binary)"));
        assert!(self.source.psql().args(copies).stdout(Stdio::null()).status().unwrap().success());
    }

    fn read_backlog(&self, end: &str) {
        let mut reader = self.testbed.sources.program("pg_recvlogical");
        reader.args(["-d", &self.source.url(), "-S", "drain", "--start", "-E", end, "-F0", "-f", "/dev/null"]);
        run(reader.args(["-oproto_version=1", "-opublication_names=native", "-obinary=true"]));
    }

    fn alone(self) -> [Run; 2] {
        let snapshot = self.testbed.once(&self.river);
        self.write_backlog();
        let backlog = self.testbed.once(&self.river);
        assert_copied(&self.source, &[&self.river.target]);
        [snapshot, backlog]
    }
}

/// Polls inside the server, which costs the contender next to nothing. It commits each time, since a snapshot that
/// stayed open would keep the contender from pruning old row versions.
fn wait_until(database: &Database, query: &str) {
    database.sql(&format!(
        "SET statement_timeout = '30min';
         DO $$ BEGIN WHILE NOT ({query}) LOOP PERFORM pg_sleep(0.01); COMMIT; END LOOP; END $$"
    ));
}

/// One piece of work, and the seconds that the subscription took for it.
struct Baseline {
    name: &'static str,
    count: u64,
    native: f64,
}

impl Baseline {
    fn record_peers(&self, figures: &mut Figures, read_only: f64) {
        figures.record(&format!("{}, subscription, rows a second", self.name), self.count as f64 / self.native);
        self.record_speed(figures, "read only", read_only);
    }

    fn record_ours(&self, figures: &mut Figures, contender: &str, run: &Run) {
        self.record_speed(figures, contender, run.seconds);
        figures.record(&format!("{}, {contender}, peak MiB", self.name), run.peak_mib);
    }

    fn record_speed(&self, figures: &mut Figures, contender: &str, seconds: f64) {
        figures.record(&format!("{}, {contender}, rows a second", self.name), self.count as f64 / seconds);
        figures.record(&format!("{}, {contender}, times the subscription", self.name), self.native / seconds);
    }
}

/// How time and memory grow with ten times the work.
pub fn tenfold(testbed: &Testbed, figures: &mut Figures, size: u64, workload: fn(u64) -> Workload) {
    let [small, large] = [size, size * 10].map(|size| Comparison::new(testbed, &workload(size)).alone());
    for (name, (small, large)) in ["snapshot", "backlog"].into_iter().zip(small.iter().zip(&large)) {
        figures.record(&format!("{name}, large, seconds"), large.seconds);
        figures.record(&format!("{name}, large, times as long as small"), large.seconds / small.seconds);
        figures.record(&format!("{name}, large, peak MiB"), large.peak_mib);
    }
}
