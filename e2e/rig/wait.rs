//! Waiting for a state, and running one test over many inputs.

use std::{
    fmt::Debug,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// An error says what does not hold.
pub type Outcome<T = ()> = Result<T, String>;

pub fn holds(condition: bool, otherwise: impl Into<String>) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// Repeats `check` until it passes. The deadline only ends a test that would hang; `PATIENCE` gives it in seconds.
#[track_caller]
pub fn eventually<T>(check: impl FnMut() -> Outcome<T>) -> T {
    let seconds = std::env::var("PATIENCE").map_or(90, |seconds| seconds.parse().unwrap());
    eventually_within(Duration::from_secs(seconds), check)
}

#[track_caller]
pub fn eventually_within<T>(patience: Duration, mut check: impl FnMut() -> Outcome<T>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(found) => return found,
            Err(still) if start.elapsed() > patience => panic!("gave up waiting: {still}"),
            Err(_) => thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_secs(1))),
        }
    }
}

/// Runs `test` on each input, a few at a time, and names all that fail. `ONLY=text` picks inputs by that name.
#[track_caller]
pub fn each<T: Debug + Send>(inputs: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let only = std::env::var("ONLY").unwrap_or_default();
    let named = inputs.into_iter().map(|input| (format!("{input:?}"), input));
    let inputs: Vec<_> = named.filter(|(name, _)| name.contains(&only)).collect();
    assert!(!inputs.is_empty(), "there is nothing to test");
    let (inputs, failed) = (Mutex::new(inputs.into_iter()), Mutex::new(Vec::new()));
    let next = || inputs.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Some((name, input)) = next() {
                    if catch_unwind(AssertUnwindSafe(|| test(input))).is_err() {
                        eprintln!("that was {name}\n");
                        failed.lock().unwrap().push(name);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "failed: {}", failed.join(", "));
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "wanted {words:?} in:\n{text}");
}
