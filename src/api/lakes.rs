//! The connectors that write to a folder or a bucket.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Location, SecretKey, names::DURATION};
use crate::model::{Compression, FileFormat};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Files {
    #[serde(flatten)]
    pub location: Location,
    /// Parquet (the default), Csv or JsonLines.
    pub format: Option<FileFormat>,
    /// For Parquet: Snappy (the default), Zstd or None. For Csv and JsonLines: Gzip (the default), Zstd or None.
    pub compression: Option<Compression>,
    /// For Csv: true puts ' before text that a spreadsheet would run as a formula.
    pub escape_formulas: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Iceberg {
    #[serde(flatten)]
    pub location: Location,
    /// Where the tables are registered. With none, readers find them by their folders.
    pub catalog: Option<Catalog>,
    /// How long a version can be read after another has replaced it: 1h by default, and at least 10m.
    #[schemars(regex(pattern = DURATION))]
    pub retention: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delta {
    #[serde(flatten)]
    pub location: Location,
    /// False rewrites a file that loses rows, for readers that know no deletion vectors. Loads then cost much more.
    pub deletion_vectors: Option<bool>,
    /// How long a version can be read after another has replaced it: 1h by default, and at least 10m.
    #[schemars(regex(pattern = DURATION))]
    pub retention: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.rest) != has(self.glue)", "message": "give exactly one of rest and glue"},
]))]
pub struct Catalog {
    /// An Iceberg REST catalog.
    pub rest: Option<RestCatalog>,
    /// The AWS Glue Data Catalog, reached with the bucket's credentials.
    pub glue: Option<GlueCatalog>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!(has(self.tokenFrom) && has(self.credentialFrom))", "message": "give at most one of tokenFrom and credentialFrom"},
]))]
pub struct RestCatalog {
    /// The catalog's address, without /v1: http:// or https://.
    #[schemars(regex(pattern = r"^https?://"))]
    pub uri: String,
    /// The warehouse, where the catalog has several.
    pub warehouse: Option<String>,
    /// What follows /v1 in its paths, where the catalog does not say so itself.
    pub prefix: Option<String>,
    /// The Secret key that holds a bearer token.
    pub token_from: Option<SecretKey>,
    /// The Secret key that holds an OAuth client, as id:secret.
    pub credential_from: Option<SecretKey>,
    /// Where that client gets its tokens, if not from the catalog: http:// or https://.
    #[schemars(regex(pattern = r"^https?://"))]
    pub oauth2_server_uri: Option<String>,
    /// The scope that the client asks for. The default is catalog.
    pub scope: Option<String>,
    /// The Secret key that holds the certificates to trust, as PEM.
    pub ca_from: Option<SecretKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GlueCatalog {
    /// The catalog's region, such as eu-west-1.
    #[schemars(length(max = 32), regex(pattern = r"^[a-z]+(-[a-z0-9]+)+$"))]
    pub region: String,
    /// The account whose catalog it is, if not that of the credentials.
    pub catalog_id: Option<String>,
    /// Glue's address, where it is not the region's own: http:// or https://.
    #[schemars(regex(pattern = r"^https?://"))]
    pub endpoint: Option<String>,
}

impl Files {
    pub fn secret_names(&self) -> Option<&str> {
        self.location.secret_name()
    }
}

impl Delta {
    pub fn secret_names(&self) -> Option<&str> {
        self.location.secret_name()
    }
}

impl Iceberg {
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        let rest = self.catalog.iter().flat_map(|catalog| &catalog.rest);
        let keys = rest.flat_map(|rest| [&rest.token_from, &rest.credential_from, &rest.ca_from]).flatten();
        keys.map(|key| key.name.as_str()).chain(self.location.secret_name())
    }
}
