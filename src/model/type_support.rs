//! Which targets have decimals, lists and a type for JSON.

use super::{Connector, FileFormat, LakeFormat, warehouse::Vendor};

/// Which of the [`super::StoredType`]s a target has.
#[derive(Clone, Copy, Debug, Default)]
pub struct TypeSupport {
    /// The scale of a decimal whose data needs no other. `None` if the target gets no fitted decimals.
    pub usual_scale: Option<u8>,
    pub lists: bool,
    /// The target would store a NULL list as an empty one.
    pub refuses_null_lists: bool,
    pub refuses_null_elements: bool,
    pub native_json: bool,
}

impl Connector {
    pub fn type_support(&self) -> TypeSupport {
        // A product of two such decimals still fits 38 digits, and BigQuery's NUMERIC has this scale.
        let decimals = TypeSupport { usual_scale: Some(9), ..TypeSupport::default() };
        let lists = TypeSupport { lists: true, ..decimals };
        match self {
            Self::Postgres(_) => TypeSupport::default(),
            Self::Lake(lake) => match &lake.format {
                // Published files cannot be widened later, so they start with more room.
                LakeFormat::Files(files) if files.format == FileFormat::Parquet => {
                    TypeSupport { usual_scale: Some(18), ..lists }
                }
                LakeFormat::Files(_) => TypeSupport::default(),
                LakeFormat::Iceberg(_) | LakeFormat::Delta { .. } => lists,
            },
            Self::Warehouse(warehouse) => match warehouse.vendor {
                Vendor::Snowflake(_) | Vendor::Databricks(_) => TypeSupport { native_json: true, ..lists },
                Vendor::BigQuery(_) => {
                    TypeSupport { refuses_null_lists: true, refuses_null_elements: true, native_json: true, ..lists }
                }
                Vendor::ClickHouse(_) => TypeSupport { refuses_null_lists: true, ..lists },
                Vendor::Athena(_) | Vendor::Firebolt(_) => lists,
                Vendor::Redshift(_) => TypeSupport { native_json: true, ..decimals },
                Vendor::AzureSql(_) | Vendor::Synapse(_) => decimals,
                Vendor::TreasureData(_) => TypeSupport::default(),
            },
        }
    }
}
