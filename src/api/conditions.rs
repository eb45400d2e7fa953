//! Status conditions that follow the kstatus convention: an object that is not Ready is either Reconciling or Stalled.

use std::fmt;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Error, ErrorClass};

/// Fits well within a pod's termination message.
const MAX_MESSAGE_BYTES: usize = 3000;

/// Why something is not Ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub reason: String,
    pub message: String,
    /// True if the problem needs a fix from the user, false if it is transient.
    pub stalled: bool,
}

impl Problem {
    pub fn transient(reason: &str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            // The cause comes first and the fix last, so cut from the middle.
            let half = MAX_MESSAGE_BYTES / 2;
            let middle = message.floor_char_boundary(half)..message.ceil_char_boundary(message.len() - half + 5);
            message.replace_range(middle, " ... ");
        }
        Self { reason: reason.to_owned(), message, stalled: false }
    }

    pub fn stalled(reason: &str, message: impl Into<String>) -> Self {
        Self { stalled: true, ..Self::transient(reason, message) }
    }

    pub fn versions_differ(error: impl fmt::Display) -> Self {
        let message = format!(
            "This command and the worker do not understand each other: {error}. Use the same Tailrace version for both."
        );
        Self::stalled("VersionsDiffer", message)
    }

    pub fn target_not_found(name: &str) -> Self {
        Self::transient("TargetNotFound", format!("Waiting for Target {name}. Create it, or correct spec.target.name."))
    }
}

impl From<&Error> for Problem {
    fn from(error: &Error) -> Self {
        Self {
            stalled: error.class() == ErrorClass::NeedsFix,
            ..Self::transient(error.reason.as_str(), error.to_string())
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The condition's name, such as Ready.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the condition is true.
    pub status: ConditionStatus,
    /// A stable CamelCase identifier for the cause.
    pub reason: String,
    /// The cause in words and, if something is wrong, how to fix it.
    pub message: String,
    /// The generation of the spec that this condition describes.
    pub observed_generation: i64,
    /// When the status last changed.
    pub last_transition_time: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.get(kind).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    pub fn problem(&self) -> Option<Problem> {
        let ready = self.get("Ready").filter(|ready| ready.status != ConditionStatus::True)?;
        Some(Problem { reason: ready.reason.clone(), message: ready.message.clone(), stalled: self.is_true("Stalled") })
    }

    /// Whether both have the same conditions, ignoring messages and times.
    pub fn same_state(&self, other: &Self) -> bool {
        let same = |ours: &Condition| {
            other.get(&ours.kind).is_some_and(|theirs| (theirs.status, &theirs.reason) == (ours.status, &ours.reason))
        };
        self.0.len() == other.0.len() && self.0.iter().all(same)
    }

    pub fn set(&mut self, generation: i64, kind: &str, status: ConditionStatus, reason: &str, message: &str) {
        let unchanged = self.get(kind).filter(|earlier| earlier.status == status);
        let condition = Condition {
            kind: kind.to_owned(),
            status,
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: generation,
            last_transition_time: unchanged.map_or_else(now, |earlier| earlier.last_transition_time.clone()),
        };
        match self.0.iter_mut().find(|earlier| earlier.kind == kind) {
            Some(earlier) => *earlier = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }

    pub fn set_ready(&mut self, generation: i64, reason: &str, message: &str) {
        self.set(generation, "Ready", ConditionStatus::True, reason, message);
        self.remove("Reconciling");
        self.remove("Stalled");
    }

    pub fn set_not_ready(&mut self, generation: i64, ready: ConditionStatus, problem: &Problem) {
        let (present, absent) = if problem.stalled { ("Stalled", "Reconciling") } else { ("Reconciling", "Stalled") };
        self.set(generation, "Ready", ready, &problem.reason, &problem.message);
        self.set(generation, present, ConditionStatus::True, &problem.reason, &problem.message);
        self.remove(absent);
    }
}

/// The current time in whole seconds, as Kubernetes stores it.
pub fn now() -> Time {
    Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(conditions: &Conditions) -> Vec<&str> {
        conditions.0.iter().map(|condition| condition.kind.as_str()).collect()
    }

    #[test]
    fn reconciling_and_stalled_exist_only_while_true() {
        let mut conditions = Conditions::default();
        conditions.set_not_ready(1, ConditionStatus::False, &Problem::transient("A", "a"));
        assert_eq!(kinds(&conditions), ["Ready", "Reconciling"]);
        conditions.set_not_ready(1, ConditionStatus::False, &Problem::stalled("B", "b"));
        assert_eq!(kinds(&conditions), ["Ready", "Stalled"]);
        conditions.set_ready(1, "C", "c");
        assert_eq!(kinds(&conditions), ["Ready"]);
    }

    #[test]
    fn the_time_moves_only_with_the_status() {
        let long_ago = Time(Timestamp::UNIX_EPOCH);
        let mut conditions = Conditions::default();
        conditions.set(1, "Ready", ConditionStatus::False, "A", "a");
        conditions.0[0].last_transition_time = long_ago.clone();
        conditions.set(2, "Ready", ConditionStatus::False, "B", "b");
        assert_eq!(conditions.0[0].last_transition_time, long_ago);
        conditions.set(2, "Ready", ConditionStatus::True, "B", "b");
        assert_ne!(conditions.0[0].last_transition_time, long_ago);
    }

    #[test]
    fn a_long_message_keeps_its_cause_and_its_remedy() {
        let message = Problem::transient("A", format!("Cause {} Remedy.", "é".repeat(9000))).message;
        assert!(message.len() <= MAX_MESSAGE_BYTES && message.starts_with("Cause") && message.ends_with("Remedy."));
    }
}
