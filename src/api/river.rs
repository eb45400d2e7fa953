use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, ResourceRequirements, Toleration};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Extract, Postgres, RiverStatus,
    names::{DURATION, OBJECT_NAME, SIZE, TABLE_PATTERN, default_id},
};
use crate::model::{
    Deletes, DeletionPolicy, DroppedColumns, HistoricalLoad, LoadingMode, MergeMethod, NameCase, NewTables,
    OnExistingTable, OnSlotLost, SchemaChanges, Truncates, TypeMapping, WalBudgetAction,
};

/// What to copy, from where, and to where.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tailrace.dev",
    version = "v1alpha1",
    kind = "River",
    namespaced,
    category = "tailrace",
    status = "RiverStatus",
    doc = "Copies tables of a PostgreSQL database into a Target, and keeps them equal.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Tables", type_ = "string", json_path = ".status.tablesSynced"),
    printcolumn(name = "Snapshot%", type_ = "integer", json_path = ".status.snapshot.percent"),
    printcolumn(name = "LSN", type_ = "string", json_path = ".status.position.loaded"),
    printcolumn(name = "Lag", type_ = "integer", json_path = ".status.position.lagSeconds", description = "Seconds"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1,
        "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.id) == has(oldSelf.id) && (!has(self.id) || self.id == oldSelf.id)",
    "message": "id cannot be added, changed or removed: it names the slot and the zone",
}]))]
pub struct RiverSpec {
    /// Names the slot, the zone and the target's records, so that a renamed River carries on. It cannot change.
    /// At most 48 of a-z, 0-9, '-' and '_'. The default comes from namespace and name, and is shown in status.id.
    #[schemars(length(max = 48), regex(pattern = r"^[a-z0-9]([-_a-z0-9]*[a-z0-9])?$"))]
    pub id: Option<String>,
    /// The database to copy from.
    pub source: Source,
    /// The Target to load into, and how.
    pub target: RiverTarget,
    /// The tables to copy. A later entry refines an earlier one.
    #[schemars(length(min = 1, max = 20000))]
    pub tables: Vec<Table>,
    /// When to load: five cron fields such as "*/15 * * * *", or "@every 5m". Capture goes on between loads. Leave it
    /// out to load continuously, or every 15 minutes into a warehouse that bills by use.
    #[schemars(length(max = 256), regex(pattern = r"^\s*(@[a-z]+( .+)?|\S+(\s+\S+){4})\s*$"))]
    pub schedule: Option<String>,
    /// The zone that a cron schedule is read in, such as Europe/Berlin. The default is Etc/UTC.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// True stops capture and load. The slot then holds WAL on the source, and walBudget still applies.
    pub suspend: Option<bool>,
    /// The longest wait before changes reach the File Zone, such as 500ms or 1m. The default is 1s, the most 15m.
    #[schemars(length(max = 32), regex(pattern = r"^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h))+$"))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "duration(self) > duration('0s') && duration(self) <= duration('15m')",
        "message": "must be more than zero and at most 15m",
    }]))]
    pub flush_interval: Option<String>,
    /// What a change of a source table's columns does. Apply (the default) repeats it in the target, Stop fails the
    /// table, and IgnoreNewColumns applies all but added columns.
    pub schema_changes: Option<SchemaChanges>,
    /// Whether patterns take in tables that are created later. The default is Include.
    pub new_tables: Option<NewTables>,
    /// A duration such as 10m. While a commit has waited longer to be loaded, the condition Lagging is true.
    #[schemars(regex(pattern = DURATION))]
    pub max_lag: Option<String>,
    /// How existing rows are copied.
    pub snapshot: Option<Snapshot>,
    /// What deleting the River does once it has loaded what is captured. Delete (the default) removes the slot, the
    /// publication and the managed zone. Retain keeps them, and the slot holds WAL until a River with this id returns.
    pub deletion_policy: Option<DeletionPolicy>,
    /// The pod that runs this River. Ignored outside a cluster.
    pub worker: Option<Worker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Source {
    /// A PostgreSQL database. Tables that are read from the log need wal_level = logical.
    pub postgres: PostgresSource,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PostgresSource {
    #[serde(flatten)]
    pub connection: Postgres,
    /// The replication slot: at most 63 of a-z, 0-9 and '_'. The default is tailrace_ and the id.
    #[schemars(regex(pattern = r"^[a-z0-9_]{1,63}$"))]
    pub slot: Option<String>,
    /// The publication. One that someone else made is used as it is. The default is tailrace_ and the id.
    #[schemars(length(min = 1, max = 63))]
    pub publication: Option<String>,
    /// What to do when the slot is gone or invalid: Stop (the default), or Resnapshot to copy every table again.
    pub on_slot_lost: Option<OnSlotLost>,
    /// A limit on the WAL that the slot may hold on the source.
    pub wal_budget: Option<WalBudget>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WalBudget {
    /// A size, such as 50Gi.
    #[schemars(regex(pattern = SIZE))]
    pub limit: String,
    /// What to do beyond the limit: Warn (the default), or DropSlot to save the source's disk.
    pub action: Option<WalBudgetAction>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RiverTarget {
    /// The name of a Target in this namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The schema for all tables. Leave it out to keep the source's schema names.
    #[schemars(length(min = 1))]
    pub schema: Option<String>,
    #[serde(flatten)]
    pub loading: Loading,
    /// Native (the default) loses nothing that the target can hold. Rivery follows that product's mapping.
    pub type_mapping: Option<TypeMapping>,
    /// The case of table and column names. Native (the default) is the target's own habit.
    pub name_case: Option<NameCase>,
    /// What to do with a table whose rows this River did not load: Fail (the default), Adopt to merge into it, or
    /// Replace.
    pub on_existing_table: Option<OnExistingTable>,
    /// True holds loading while capture goes on.
    pub paused: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Loading {
    /// UpsertMerge (the default) keeps one row for each key, AppendOnly adds a row for each change, and Overwrite
    /// replaces the whole table on each load.
    pub loading_mode: Option<LoadingMode>,
    /// The statements that UpsertMerge uses. The default is the connector's fastest.
    pub merge_method: Option<MergeMethod>,
    /// Hard (the default) removes a deleted row. Soft keeps it, with __deleted true.
    pub deletes: Option<Deletes>,
    /// Whether TRUNCATE on the source empties the target table. The default is Apply.
    pub truncates: Option<Truncates>,
    /// What becomes of a column that the source drops: Keep leaves it, with NULL in new rows, and Drop removes it. The
    /// default is Keep with AppendOnly or soft deletes, and Drop elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped_columns: Option<DroppedColumns>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.query) || self.name.contains('.')",
    "fieldPath": ".name",
    "message": "must be written as schema.table, such as public.orders or public.*",
}]))]
pub struct Table {
    /// Written as schema.table, such as public.orders, public.* or public."Order Lines". *.* is every user table.
    /// With query it may be one word, which stands for that name in the schema public.
    #[schemars(length(max = 300), regex(pattern = TABLE_PATTERN))]
    pub name: String,
    /// True leaves out tables that an earlier entry took in.
    pub skip: Option<bool>,
    /// The schema in the target.
    #[schemars(length(min = 1))]
    pub target_schema: Option<String>,
    /// The table's name in the target.
    #[schemars(length(min = 1))]
    pub target_name: Option<String>,
    /// The columns that identify a row. The default is the replica identity, which is usually the primary key.
    #[schemars(length(min = 1))]
    pub key: Option<Vec<String>>,
    /// Whether the rows that exist at the start are copied: Include (the default), Skip to take only later changes, or
    /// Paused. From Skip to Include loads the table, and from Paused to Include goes on where it stopped.
    pub historical_load: Option<HistoricalLoad>,
    /// How changes are found: in the WAL, or by queries.
    pub extract: Option<Extract>,
    /// A SELECT in the source's SQL, whose rows are the table. Its extract.mode is FullLoad unless another is given.
    #[schemars(length(min = 1))]
    pub query: Option<String>,
    #[serde(flatten)]
    pub shaping: super::shaping::Shaping,
    #[serde(flatten)]
    pub loading: Loading,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    /// How many chunks are read at once, each on a connection of its own. The default is 4.
    #[schemars(range(min = 1, max = 64))]
    pub parallelism: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    /// The image. The default is the operator's.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// CPU and memory. The default is set in the chart.
    pub resources: Option<ResourceRequirements>,
    /// An existing ServiceAccount, for a cloud identity. The default is the Target's, else one made for this River.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub service_account_name: Option<String>,
    /// More labels and annotations for the pod.
    pub pod_metadata: Option<PodMetadata>,
    /// Labels that the pod's node must have.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Taints that the pod tolerates.
    pub tolerations: Option<Vec<Toleration>>,
    /// The pod's scheduling constraints.
    pub affinity: Option<Affinity>,
    /// The volume claim for the managed File Zone.
    pub storage: Option<Storage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodMetadata {
    /// Labels. Those that Tailrace sets cannot be replaced.
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations.
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// A size, such as 10Gi (the default). It can grow if the storage class allows that.
    #[schemars(regex(pattern = SIZE))]
    pub size: Option<String>,
    /// The storage class. The default is the cluster's. It cannot change once the claim exists.
    pub storage_class_name: Option<String>,
}

impl River {
    pub fn id(&self) -> String {
        let namespace = self.metadata.namespace.as_deref().unwrap_or("default");
        self.spec.id.clone().unwrap_or_else(|| default_id(namespace, &self.name_any()))
    }

    /// Ids that differ only in `-` and `_` would share a slot, so they count as the same.
    pub fn claim(&self) -> String {
        self.id().replace('-', "_")
    }

    /// What the River may have on its source, and the SQL that removes it.
    pub fn leftovers(&self) -> String {
        let source = &self.spec.source.postgres;
        let own = format!("tailrace_{}", self.claim());
        let slot = source.slot.as_ref().unwrap_or(&own);
        let publication = source.publication.as_ref().unwrap_or(&own).replace('"', "\"\"");
        let named = source.slot.is_some() || source.publication.is_some();
        let unless = if named { ", unless someone else made them," } else { "" };
        format!(
            "Slot {slot} holds WAL on the source for as long as it exists. To remove it and the publication{unless} \
             run there: SELECT pg_drop_replication_slot('{slot}'); DROP PUBLICATION IF EXISTS \"{publication}\";"
        )
    }
}
