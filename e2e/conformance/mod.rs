//! The conformance suites: the tests that every source, and every target, must pass.

mod sources;
pub mod targets;
