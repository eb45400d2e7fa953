//! With no cluster, a command does not rewrite a person's files. What it changes lies over them, in the state folder,
//! until they say something else about the same field.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{Amendment, RiverSpec, without_nulls},
    model::SpecRevision,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amended(Vec<Layer>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Layer {
    amendment: Amendment,
    author: String,
    /// What the files said then.
    over: Value,
}

impl Amended {
    pub fn add(&mut self, amendment: Amendment, author: &str, written: &RiverSpec) {
        let key = |amendment: &Amendment| (amendment.tables.clone(), amendment.field.clone());
        self.0.retain(|layer| key(&layer.amendment) != key(&amendment));
        self.0.push(Layer { over: amendment.value_in(&json!(written)), amendment, author: author.into() });
    }

    /// Without those that the files have overruled.
    pub fn still_over(mut self, written: &RiverSpec) -> Self {
        let written = json!(written);
        self.0.retain(|layer| layer.amendment.value_in(&written) == layer.over);
        self
    }

    pub fn apply(&self, written: &RiverSpec) -> serde_json::Result<RiverSpec> {
        let mut spec = without_nulls(&json!(written));
        self.0.iter().for_each(|layer| layer.amendment.apply(&mut spec));
        serde_json::from_value(spec)
    }

    pub fn sign(&self, edition: &mut SpecRevision) {
        for Layer { amendment, author, .. } in &self.0 {
            let entry = amendment.tables.as_ref().map(ToString::to_string).unwrap_or_default();
            let settings = edition.settings.get_mut(&entry).into_iter().flatten();
            for (_, written) in settings.filter(|(field, _)| **field == amendment.field || *field == "name") {
                written.author = Some(author.clone());
            }
        }
    }
}
