//! The settings of a lake Target: plain files, Iceberg or Delta Lake.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Connector, Credentials, LoadingMode, Location, NameCase, Naming, Secret};

#[derive(Clone, Debug, PartialEq)]
pub struct LakePlan {
    pub location: Location,
    pub format: LakeFormat,
    /// How long a version of a table stays readable after a newer one has replaced it.
    pub retention: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LakeFormat {
    Files(FilesPlan),
    Iceberg(Option<CatalogPlan>),
    Delta { deletion_vectors: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FilesPlan {
    pub format: FileFormat,
    pub compression: Compression,
    pub escape_formulas: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum FileFormat {
    #[default]
    Parquet,
    Csv,
    JsonLines,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Compression {
    Snappy,
    Gzip,
    Zstd,
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CatalogPlan {
    Rest(RestPlan),
    Glue(GluePlan),
}

#[derive(Clone, Debug, PartialEq)]
pub struct RestPlan {
    pub uri: String,
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub token: Option<Secret>,
    /// An OAuth client, as `id:secret`.
    pub credential: Option<Secret>,
    pub oauth_server: Option<String>,
    pub scope: Option<String>,
    pub ca: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GluePlan {
    pub region: String,
    pub catalog_id: Option<String>,
    pub endpoint: Option<String>,
    pub credentials: Credentials,
}

impl LakePlan {
    /// Names are compared without case, as most query engines do. Glue also stores them in lower case.
    pub fn naming(&self, case: NameCase) -> Naming {
        let is_glue = matches!(self.format, LakeFormat::Iceberg(Some(CatalogPlan::Glue(_))));
        Naming { case: if is_glue { NameCase::Lower } else { case }, case_insensitive: true, ascii: false }
    }
}

impl Connector {
    /// Whether the target is plain files. A published file never changes, so rows cannot be updated or deleted.
    pub fn only_appends(&self) -> bool {
        matches!(self, Self::Lake(lake) if matches!(lake.format, LakeFormat::Files(_)))
    }

    /// Returns the loading mode that this connector uses when the spec requests this one.
    pub fn effective_loading_mode(&self, requested: LoadingMode) -> LoadingMode {
        if self.only_appends() && requested == LoadingMode::UpsertMerge { LoadingMode::AppendOnly } else { requested }
    }
}
