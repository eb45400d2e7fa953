//! Hooks for the tests. Without the `crash-points` feature they compile to nothing.

use std::time::Duration;

/// Aborts the process if `TAILRACE_CRASH_AT` is `name`, or stops it if `TAILRACE_FREEZE_AT` is. With the value
/// `name:n`, that happens the nth time that this point is reached.
pub fn crash_point(name: &'static str) {
    #[cfg(feature = "crash-points")]
    {
        use std::sync::atomic::{AtomicU64, Ordering};

        use rustix::process::{Signal, getpid, kill_process};

        static HITS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];
        let traps = [("TAILRACE_CRASH_AT", Signal::ABORT), ("TAILRACE_FREEZE_AT", Signal::STOP)];
        for ((variable, signal), hits) in traps.into_iter().zip(&HITS) {
            let wanted = std::env::var(variable).unwrap_or_default();
            let (point, wanted_hit) = wanted.split_once(':').unwrap_or((&wanted, "1"));
            if point != name {
                continue;
            }
            let hit = hits.fetch_add(1, Ordering::SeqCst) + 1;
            if wanted_hit.parse() == Ok(hit) {
                eprintln!("reached {name}");
                kill_process(getpid(), signal).ok();
                // The signal may be delivered to another thread, and this one must not continue in the meantime.
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
    let _ = name;
}

/// Returns the value of `TAILRACE_TEST_<name>`, which a test sets to shrink a size or an interval.
pub fn setting(name: &str) -> Option<u64> {
    if !cfg!(feature = "crash-points") {
        return None;
    }
    std::env::var(format!("TAILRACE_TEST_{name}")).ok()?.parse().ok()
}

/// Returns `default`, unless a test has set `TAILRACE_TEST_<name>` to a number of milliseconds.
pub fn interval(name: &str, default: Duration) -> Duration {
    setting(name).map_or(default, Duration::from_millis)
}

/// Returns a configuration with which property tests generate the same cases on every run.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(512) }
}
