//! What a River asks for, with its Target and Secrets resolved and every default filled in.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ExtractRule, Naming, Schedule, Secret, ShapingRules, SpecRevision, TablePattern};

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Names the slot, the publication, the folder in the zone and the target's records.
    /// At most 48 of `a-z`, `0-9`, `_` and `-`.
    pub id: String,
    pub source: SourcePlan,
    pub target: TargetPlan,
    pub zone: ZonePlan,
    /// When to load. None is all the time.
    pub schedule: Option<Schedule>,
    pub suspend: bool,
    pub spec_revision: SpecRevision,
    pub flush_interval: Duration,
    pub schema_changes: SchemaChanges,
    pub new_tables: NewTables,
    pub snapshot_parallelism: usize,
    /// A later rule refines an earlier one.
    pub tables: Vec<TableRule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourcePlan {
    pub connection: Connection,
    pub slot: Option<String>,
    pub publication: Option<String>,
    pub on_slot_lost: OnSlotLost,
    pub wal_budget: Option<WalBudget>,
}

/// How to reach a PostgreSQL server.
#[derive(Clone, Debug, PartialEq)]
pub struct Connection {
    /// A libpq URL or keyword string, which may hold a password.
    pub url: Secret,
    pub user: Option<Secret>,
    pub password: Option<Secret>,
    /// Log in with RDS IAM tokens for this region, in place of a password.
    pub aws_iam_region: Option<String>,
    /// PEM text, as are the two below.
    pub ca: Option<Secret>,
    pub certificate: Option<Secret>,
    pub key: Option<Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WalBudget {
    pub limit_bytes: u64,
    pub action: WalBudgetAction,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetPlan {
    pub connector: Connector,
    pub schema: Option<String>,
    pub loading: Loading,
    pub type_mapping: TypeMapping,
    pub naming: Naming,
    pub on_existing_table: OnExistingTable,
    pub paused: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Connector {
    Lake(Box<super::LakePlan>),
    Postgres(Connection),
    Warehouse(Box<super::Warehouse>),
}

impl Connector {
    pub fn naming(&self, case: NameCase) -> Naming {
        match self {
            Self::Lake(lake) => lake.naming(case),
            Self::Postgres(_) => Naming { case, ..Naming::default() },
            Self::Warehouse(warehouse) => warehouse.naming(case),
        }
    }
    pub fn postgres(&self) -> Option<&Connection> {
        match self {
            Self::Postgres(connection) => Some(connection),
            _ => None,
        }
    }
}

/// How changes become rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loading {
    pub mode: LoadingMode,
    /// None is the connector's fastest.
    pub merge_method: Option<MergeMethod>,
    pub deletes: Deletes,
    pub truncates: Truncates,
    /// None is `Keep` where the table keeps history, and `Drop` elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_columns: Option<DroppedColumns>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ZonePlan {
    /// Each River has a folder here, named by its id.
    pub location: Location,
    /// None keeps everything.
    pub retention: Option<Duration>,
    /// A managed zone is removed with its River.
    pub managed: bool,
    /// Says that the Target now names another zone than this one, which the River began with.
    pub ignored_edit: Option<super::Error>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    /// `s3://`, `gs://` or `az://`.
    Bucket {
        url: String,
        endpoint: Option<String>,
        credentials: Credentials,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Credentials {
    /// Keyed by that cloud's usual variables, such as `AWS_ACCESS_KEY_ID`.
    Keys(BTreeMap<String, Secret>),
    /// The pod's cloud identity.
    Ambient,
}

/// One entry of `tables`. What it leaves out stays as earlier entries set it.
#[derive(Clone, Debug, PartialEq)]
pub struct TableRule {
    pub pattern: TablePattern,
    pub skip: Option<bool>,
    pub target_schema: Option<String>,
    pub target_name: Option<String>,
    pub key: Option<Vec<String>>,
    pub shaping: ShapingRules,
    pub extract: ExtractRule,
    pub loading_mode: Option<LoadingMode>,
    pub merge_method: Option<MergeMethod>,
    pub deletes: Option<Deletes>,
    pub truncates: Option<Truncates>,
    pub dropped_columns: Option<DroppedColumns>,
}

/// A setting with a few fixed values, of which the first is the default.
macro_rules! choices {
    ($($name:ident { $first:ident $(, $other:ident)* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub enum $name { #[default] $first, $($other,)* }
    )*};
}

choices! {
    OnSlotLost { Stop, Resnapshot }
    WalBudgetAction { Warn, DropSlot }
    LoadingMode { UpsertMerge, AppendOnly, Overwrite }
    MergeMethod { Merge, DeleteInsert, InsertOnConflict, SwitchMerge }
    Deletes { Hard, Soft }
    Truncates { Apply, Ignore }
    DroppedColumns { Keep, Drop }
    TypeMapping { Native, Rivery }
    NameCase { Native, Preserve, Lower, Upper }
    OnExistingTable { Fail, Adopt, Replace }
    SchemaChanges { Apply, Stop, IgnoreNewColumns }
    NewTables { Include, Ignore }
    HistoricalLoad { Include, Skip, Paused }
    ExtractMode { Log, FullLoad, DeltaTimestamp, IncrementingTimestamp, UniqueIncrementing, Xmin }
    DeletionPolicy { Delete, Retain }
}

#[cfg(test)]
impl Plan {
    /// A River between two PostgreSQL databases, with every default and no tables.
    pub fn sample() -> Self {
        let connection = Connection {
            url: Secret::new("postgres://127.0.0.1/shop"),
            user: None,
            password: None,
            aws_iam_region: None,
            ca: None,
            certificate: None,
            key: None,
        };
        Self {
            id: "shop".into(),
            source: SourcePlan {
                connection: connection.clone(),
                slot: None,
                publication: None,
                on_slot_lost: OnSlotLost::default(),
                wal_budget: None,
            },
            target: TargetPlan {
                connector: Connector::Postgres(connection),
                schema: None,
                loading: Loading::default(),
                type_mapping: TypeMapping::default(),
                naming: Naming::default(),
                on_existing_table: OnExistingTable::default(),
                paused: false,
            },
            zone: ZonePlan {
                location: Location::Folder("zone".into()),
                retention: None,
                managed: true,
                ignored_edit: None,
            },
            schedule: None,
            suspend: false,
            spec_revision: SpecRevision::default(),
            flush_interval: Duration::from_secs(1),
            schema_changes: SchemaChanges::default(),
            new_tables: NewTables::default(),
            snapshot_parallelism: 1,
            tables: Vec::new(),
        }
    }
}
