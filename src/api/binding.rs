//! What a River remembers of its Target.
//!
//! The operator copies the Target's spec into an annotation of the River. So a worker reads one object, a River
//! keeps the zone that it began with, and its last load works although the Target was deleted first.

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{FileZone, River, TargetSpec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub name: String,
    /// Without its `fileZone`, which `zone` replaces.
    pub spec: TargetSpec,
    pub zone: Zone,
    /// The Target that the River names does not exist, and this is the last one seen.
    pub missing: bool,
    /// Describes the zone that the Target names now, where that is not `zone`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ignored_zone: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Zone {
    /// Managed, in a volume claim or the state folder.
    Local,
    /// Managed, in the bucket that the operator was given.
    Shared(FileZone),
    Custom(FileZone),
}

impl Binding {
    pub const ANNOTATION: &str = "tailrace.dev/target";

    /// `managed` is the zone for a Target that has none of its own.
    pub fn new(name: &str, spec: &TargetSpec, managed: Zone, began_with: Option<Zone>) -> Self {
        let mut spec = spec.clone();
        let wanted = spec.file_zone.take().map_or(managed, Zone::Custom);
        // The same place may get new credentials or another retention.
        let kept = began_with.filter(|first| first.url() != wanted.url());
        // A change of the operator's managed zone is for new Rivers alone, and no edit of this one's Target.
        let is_edit = |first: &&Zone| matches!(first, Zone::Custom(_)) || matches!(wanted, Zone::Custom(_));
        let ignored_zone = kept.as_ref().filter(is_edit).map(|_| wanted.description());
        Self { name: name.to_owned(), spec, zone: kept.unwrap_or(wanted), missing: false, ignored_zone }
    }

    pub fn of(river: &River) -> Option<Self> {
        serde_json::from_str(river.annotations().get(Self::ANNOTATION)?).ok()
    }

    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.spec.secret_names().chain(self.zone.spec().and_then(FileZone::secret_name))
    }
}

impl Zone {
    pub fn spec(&self) -> Option<&FileZone> {
        match self {
            Self::Local => None,
            Self::Shared(spec) | Self::Custom(spec) => Some(spec),
        }
    }

    pub fn description(&self) -> String {
        match self {
            Self::Custom(spec) => format!("the File Zone {}", spec.location.url),
            Self::Local | Self::Shared(_) => "the managed File Zone".into(),
        }
    }

    fn url(&self) -> Option<&str> {
        self.spec().map(|spec| spec.location.url.trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket(url: &str, retention: &str) -> FileZone {
        let location = crate::api::Location { url: url.into(), ..Default::default() };
        FileZone { location, retention: Some(retention.into()) }
    }

    fn zone_for(file_zone: Option<FileZone>, began_with: Option<Zone>) -> Zone {
        Binding::new("t", &TargetSpec { file_zone, ..TargetSpec::default() }, Zone::Local, began_with).zone
    }

    #[test]
    fn a_river_keeps_the_zone_that_it_began_with() {
        let first = Zone::Custom(bucket("s3://a", "1h"));
        assert_eq!(zone_for(Some(bucket("s3://a", "1h")), None), first);
        assert_eq!(zone_for(Some(bucket("s3://b", "1h")), Some(first.clone())), first);
        assert_eq!(zone_for(None, Some(first.clone())), first);
        assert_eq!(zone_for(Some(bucket("s3://b", "1h")), Some(Zone::Local)), Zone::Local);
    }

    #[test]
    fn the_same_zone_takes_new_settings() {
        let (first, later) = (bucket("s3://a", "1h"), bucket("s3://a/", "7d"));
        assert_eq!(zone_for(Some(later.clone()), Some(Zone::Custom(first))), Zone::Custom(later));
    }
}
