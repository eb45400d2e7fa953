//! Entries of a River's activity log, and the comparison of specs that produces some of them. These types are stored in
//! the File Zone.

use std::collections::BTreeMap;

use chrono::{DateTime, SubsecRound, Utc};
use serde::{Deserialize, Serialize};

use super::{Error, ErrorClass, TablePattern};

/// The author of entries that no user caused.
pub const SYSTEM_AUTHOR: &str = "tailrace";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// Routine syncing.
    Low,
    /// A change of configuration, a pause or a resume.
    Medium,
    /// A transient failure, or the creation or deletion of the River.
    High,
    /// A failure that needs a fix.
    Critical,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub time: DateTime<Utc>,
    /// The name or pattern of the table that the entry is about.
    pub table: Option<String>,
    pub author: String,
    pub severity: Severity,
    /// A fixed identifier for what happened, such as `SpecChanged`.
    pub action: String,
    pub message: String,
}

impl Activity {
    pub fn new(severity: Severity, action: &str, message: impl Into<String>) -> Self {
        Self {
            time: Utc::now().trunc_subsecs(3),
            table: None,
            author: SYSTEM_AUTHOR.into(),
            severity,
            action: action.into(),
            message: message.into(),
        }
    }

    pub fn by(self, author: &str) -> Self {
        Self { author: author.into(), ..self }
    }

    pub fn on(self, table: &impl ToString) -> Self {
        Self { table: Some(table.to_string()), ..self }
    }
}

impl From<&Error> for Activity {
    fn from(error: &Error) -> Self {
        let severity = if error.class() == ErrorClass::NeedsFix { Severity::Critical } else { Severity::High };
        Self::new(severity, error.reason.as_str(), error.to_string())
    }
}

/// Selects entries of the activity log. A field that is unset or empty matches every entry.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ActivityFilter {
    pub table: Option<TablePattern>,
    pub author: Option<String>,
    pub severities: Vec<Severity>,
}

impl ActivityFilter {
    pub fn matches(&self, entry: &Activity) -> bool {
        let is_about = |wanted: &TablePattern| {
            entry.table.as_ref().and_then(|table| table.parse().ok()).is_some_and(|table| wanted.overlaps(&table))
        };
        // The author's name may be followed by a note in parentheses.
        let is_by = |wanted: &String| {
            entry.author.strip_prefix(wanted.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with(" ("))
        };
        self.table.as_ref().is_none_or(is_about)
            && self.author.as_ref().is_none_or(is_by)
            && (self.severities.is_empty() || self.severities.contains(&entry.severity))
    }
}

/// A River's spec, flattened so that the activity log can compare it with the previous revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpecRevision {
    /// The author of every changed setting that does not name its own.
    pub author: String,
    /// The settings by entry of `tables` and then by field. The entry "" holds those of the River as a whole.
    pub settings: BTreeMap<String, BTreeMap<String, SettingValue>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingValue {
    pub value: String,
    /// Whether `value` is a digest, because the real value may contain a password.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hidden: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub author: Option<String>,
}

impl SpecRevision {
    /// Returns one entry for each setting that was added, changed or removed since `earlier`.
    pub fn changes_since(&self, earlier: &Self) -> Vec<Activity> {
        let no_settings = BTreeMap::new();
        let mut changes = Vec::new();
        let removed_tables = earlier.settings.keys().filter(|table| !self.settings.contains_key(*table));
        for table in self.settings.keys().chain(removed_tables) {
            let old = earlier.settings.get(table).unwrap_or(&no_settings);
            let new = self.settings.get(table).unwrap_or(&no_settings);
            for field in new.keys().chain(old.keys().filter(|field| !new.contains_key(*field))) {
                let Some((action, message)) = describe_change(table, field, old.get(field), new.get(field)) else {
                    continue;
                };
                let author = new.get(field).and_then(|setting| setting.author.as_ref()).unwrap_or(&self.author);
                let change = Activity::new(Severity::Medium, action, message).by(author);
                changes.push(if table.is_empty() { change } else { change.on(table) });
            }
        }
        changes
    }
}

/// Returns the action and the message of the entry for one setting, or `None` if it has not changed.
fn describe_change(
    table: &str,
    field: &str,
    old: Option<&SettingValue>,
    new: Option<&SettingValue>,
) -> Option<(&'static str, String)> {
    let [was, is] = [old, new].map(|setting| setting.map(|setting| setting.value.as_str()));
    let switch = |on: (&'static str, String), off| match (was == Some("true"), is == Some("true")) {
        (false, true) => Some(on),
        (true, false) => Some(off),
        _ => None,
    };
    let of = if table.is_empty() { String::new() } else { format!(" of {table}") };
    let changed = |message| Some(("SpecChanged", message));
    match (field, was, is) {
        _ if was == is => None,
        ("suspend", ..) => {
            switch(("Suspended", "Suspended the River.".into()), ("Resumed", "Resumed the River.".into()))
        }
        ("target.paused", ..) => switch(("Paused", "Paused loading.".into()), ("Resumed", "Resumed loading.".into())),
        ("skip", ..) => switch(("Skipped", format!("Skipped {table}.")), ("Included", format!("Included {table}."))),
        ("name", None, _) => changed(format!("Added the entry {table} to tables.")),
        ("name", _, None) => changed(format!("Removed the entry {table} from tables.")),
        _ if old.iter().chain(&new).any(|setting| setting.hidden) => changed(format!("Changed {field}{of}.")),
        (_, Some(was), Some(is)) => changed(format!("Changed {field}{of} from {was} to {is}.")),
        (_, None, Some(is)) => changed(format!("Set {field}{of} to {is}.")),
        (_, was, None) => changed(format!("Removed {field}{of}, which was {}.", was?)),
    }
}
