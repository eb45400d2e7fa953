//! Deserializes each resource's spec and status in one way only: from a JSON value.
//!
//! A derived `Deserialize` is compiled again for every kind of deserializer that it meets, together with every type
//! below it. The Kubernetes client and the commands use seven kinds, which would multiply the binary's largest types.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::Value;

use super::{
    RiverActionSpec, RiverActionStatus, RiverSpec, RiverStatus, TargetSpec, TargetStatus,
    logic::{LogicRiverSpec, LogicRiverStatus},
};

pub trait FromJson: Sized {
    /// An error has the path of the field that caused it.
    fn from_json(value: Value) -> Result<Self, serde_path_to_error::Error<serde_json::Error>>;
}

/// Each type has `#[serde(remote = "ItsOwnName")]`, which makes the derives write inherent functions in place of the
/// trait implementations. These call those functions.
macro_rules! deserialize_from_json {
    ($($type:ty),*) => {$(
        impl FromJson for $type {
            fn from_json(value: Value) -> Result<Self, serde_path_to_error::Error<serde_json::Error>> {
                let mut track = serde_path_to_error::Track::new();
                let result = <$type>::deserialize(serde_path_to_error::Deserializer::new(value, &mut track));
                result.map_err(|error| serde_path_to_error::Error::new(track.path(), error))
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_json(Value::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                <$type>::serialize(self, serializer)
            }
        }
    )*};
}

deserialize_from_json!(
    RiverSpec,
    RiverStatus,
    TargetSpec,
    TargetStatus,
    LogicRiverSpec,
    LogicRiverStatus,
    RiverActionSpec,
    RiverActionStatus
);
