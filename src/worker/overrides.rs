//! The changes that commands make to a River that runs from files.
//!
//! A command never rewrites the user's manifests. It stores an override in the state folder, which applies until the
//! user edits that field.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{Amendment, RiverSpec, without_nulls},
    model::SpecRevision,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides(Vec<Override>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Override {
    amendment: Amendment,
    author: String,
    /// The field's value in the manifests when the override was made.
    #[serde(rename = "over")]
    replaced: Value,
}

impl Overrides {
    pub fn add(&mut self, amendment: Amendment, author: &str, written: &RiverSpec) {
        let key = |amendment: &Amendment| (amendment.tables.clone(), amendment.field.clone());
        self.0.retain(|earlier| key(&earlier.amendment) != key(&amendment));
        self.0.push(Override { replaced: amendment.value_in(&json!(written)), amendment, author: author.into() });
    }

    /// Drops each override whose field has since been edited in the manifests.
    pub fn without_superseded(mut self, written: &RiverSpec) -> Self {
        let written = json!(written);
        self.0.retain(|Override { amendment, replaced, .. }| amendment.value_in(&written) == *replaced);
        self
    }

    pub fn apply(&self, written: &RiverSpec) -> serde_json::Result<RiverSpec> {
        let mut spec = without_nulls(&json!(written));
        for Override { amendment, .. } in &self.0 {
            amendment.apply(&mut spec);
        }
        serde_json::from_value(spec)
    }

    /// Attributes each overridden setting to the user who ran the command, for the activity log.
    pub fn set_authors(&self, revision: &mut SpecRevision) {
        for Override { amendment, author, .. } in &self.0 {
            let entry = amendment.tables.as_ref().map(ToString::to_string).unwrap_or_default();
            let settings = revision.settings.get_mut(&entry).into_iter().flatten();
            for (_, value) in settings.filter(|(field, _)| **field == amendment.field || *field == "name") {
                value.author = Some(author.clone());
            }
        }
    }
}
