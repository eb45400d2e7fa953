//! The conformance suites.

pub mod targets;
