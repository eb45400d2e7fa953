//! Hooks for the tests. Without the `crash-points` feature they compile to nothing.

use std::time::Duration;

/// Dies or freezes here, if `TAILRACE_CRASH_AT` or `TAILRACE_FREEZE_AT` is `name` or `name:passing`.
pub fn crash_point(name: &'static str) {
    #[cfg(feature = "crash-points")]
    {
        use std::sync::atomic::{AtomicU64, Ordering};

        use rustix::process::{Signal, getpid, kill_process};

        static PASSINGS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];
        let traps = [("TAILRACE_CRASH_AT", Signal::ABORT), ("TAILRACE_FREEZE_AT", Signal::STOP)];
        for ((variable, signal), passings) in traps.into_iter().zip(&PASSINGS) {
            let wanted = std::env::var(variable).unwrap_or_default();
            let (point, passing) = wanted.split_once(':').unwrap_or((&wanted, "1"));
            if point == name && passing.parse() == Ok(passings.fetch_add(1, Ordering::SeqCst) + 1) {
                eprintln!("reached {name}");
                kill_process(getpid(), signal).ok();
                // The signal may go to another thread; this one must not run on meanwhile.
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
    let _ = name;
}

/// The value of `TAILRACE_TEST_<name>`, with which a test shrinks a size or an interval.
pub fn setting(name: &str) -> Option<u64> {
    cfg!(feature = "crash-points").then(|| std::env::var(format!("TAILRACE_TEST_{name}")).ok()?.parse().ok())?
}

pub fn interval(name: &str, usual: Duration) -> Duration {
    setting(name).map_or(usual, Duration::from_millis)
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(512) }
}
