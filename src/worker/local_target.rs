//! Targets that come from files, and are checked without a River.

use std::path::Path;

use super::{InvalidManifest, Workspace, manifests::Manifests, resolve::Resolver};
use crate::{
    api::{BoundZone, Problem, TargetSpec},
    model::{Connector, ZonePlan},
};

pub struct LocalTarget {
    pub name: String,
    pub spec: TargetSpec,
    pub connector: Connector,
    /// The Target's own File Zone, if it has one.
    pub zone: Option<ZonePlan>,
}

impl Workspace {
    /// Whether the selection contains a Target, and neither a River nor a LogicRiver.
    pub fn has_only_targets(&self) -> Result<bool, InvalidManifest> {
        let Manifests { rivers, logic_rivers, targets, .. } = Manifests::parse(&self.files.read()?)?;
        let is_chosen = |(_, name): &(String, String)| self.only.as_ref().is_none_or(|only| only == name);
        Ok(targets.keys().any(is_chosen) && !rivers.keys().chain(logic_rivers.keys()).any(is_chosen))
    }

    /// Returns at least one Target, or an error.
    pub fn targets(&self) -> Result<Vec<LocalTarget>, InvalidManifest> {
        let manifests = Manifests::parse(&self.files.read()?)?;
        let mut targets = Vec::new();
        for ((namespace, name), target) in manifests.targets {
            if self.only.as_ref().is_none_or(|only| *only == name) {
                let secrets = manifests.secrets.get(&namespace).cloned().unwrap_or_default();
                let resolver = Resolver { secrets: &secrets, local_zone: Path::new(""), in_pod: false };
                let resolved = resolver.target(&target.spec);
                let (connector, zone) = resolved.map_err(|error| InvalidManifest(format!("Target {name}: {error}")))?;
                targets.push(LocalTarget { name, spec: target.spec, connector, zone });
            }
        }
        if targets.is_empty() {
            let named = self.only.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
            return Err(InvalidManifest(format!("The files hold no Target{named}. Give its manifest with -f.")));
        }
        Ok(targets)
    }
}

impl Resolver<'_> {
    /// Returns the Target's connector, and its own File Zone if it has one.
    pub(super) fn target(&self, spec: &TargetSpec) -> Result<(Connector, Option<ZonePlan>), Problem> {
        let zone = spec.custom_zone().map(|zone| self.zone(&BoundZone::Custom(zone)));
        Ok((self.connector(spec)?, zone.transpose()?))
    }
}
