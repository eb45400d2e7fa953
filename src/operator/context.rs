//! The state that all reconcilers share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use kube::Client;

use super::{cache::Cache, component::ChildKind, settings::Settings};
use crate::cluster::Events;

/// Its methods for writing children are in `children.rs`, and those for Jobs are in `jobs.rs`.
pub struct Context {
    pub client: Client,
    pub cache: Cache,
    pub settings: Arc<Settings>,
    pub events: Events,
    /// What this process last applied to each child, by kind and `namespace/name`.
    pub applied: Mutex<HashMap<(ChildKind, String), Applied>>,
}

pub struct Applied {
    /// A hash of the object that was sent.
    pub desired_hash: String,
    /// The version of the object that the API server returned.
    pub version: String,
}

impl Context {
    pub fn new(client: Client, cache: Cache, settings: Arc<Settings>) -> Self {
        let events = Events::new(client.clone(), "operator");
        Self { client, cache, settings, events, applied: Mutex::default() }
    }
}
