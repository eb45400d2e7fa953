//! The loader's copy of the target's checkpoints, and the columns that each table should have in the target. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use super::stored_types::TypeLimits;
use crate::{
    model::{
        BackfillMode, Column, ColumnId, Error, KeptPartition, KeptRows, Plan, Reason, Result, SchemaChanges, Table,
        TableName,
    },
    target::{TableCheckpoint, TableRole},
    zone::ZoneState,
};

/// The maps are keyed by [`Table::checkpoint_name`], and may hold checkpoints that an earlier zone wrote.
pub struct Checkpoints {
    /// The id of the zone that is being loaded.
    pub zone: String,
    pub live: BTreeMap<TableName, TableCheckpoint>,
    pub staging: BTreeMap<TableName, TableCheckpoint>,
}

/// A table with the columns that it should have in the target, which can differ from the source's.
#[derive(Clone)]
pub struct EffectiveSchema {
    pub table: Arc<Table>,
    /// The source's columns that `IgnoreNewColumns` leaves out.
    pub ignored: Vec<ColumnId>,
    pub limits: TypeLimits,
}

impl Checkpoints {
    pub fn new(zone: String, checkpoints: Vec<TableCheckpoint>) -> Self {
        let (staging, live) = checkpoints
            .into_iter()
            .map(|checkpoint| (checkpoint.table.checkpoint_name(), checkpoint))
            .partition(|(_, checkpoint)| checkpoint.role == TableRole::Staging);
        Self { zone, live, staging }
    }

    /// Returns the table's checkpoint only if it is of this zone and of the same generation. A staging checkpoint must
    /// also be of the same snapshot.
    pub fn find(&self, role: TableRole, table: &Table) -> Option<&TableCheckpoint> {
        let name = table.checkpoint_name();
        let found = match role {
            TableRole::Live => self.live.get(&name).filter(|live| live.table.generation == table.generation),
            TableRole::Staging => {
                self.staging.get(&name).filter(|staged| staged.table.snapshot_id() == table.snapshot_id())
            }
        };
        found.filter(|checkpoint| checkpoint.zone == self.zone)
    }

    /// Returns this zone's live checkpoints for the tables that it still tracks.
    pub fn live_in(&self, zone: &ZoneState) -> impl Iterator<Item = &TableCheckpoint> {
        self.live.values().filter(|live| live.zone == self.zone && zone.tables.contains_key(&live.table.name))
    }

    /// Applies `schemaChanges` to the table, and adds what only its live checkpoint knows.
    pub fn effective_schema(&self, table: &Arc<Table>, plan: &Plan) -> Result<EffectiveSchema> {
        self.schema_after_restart(table, plan, false)
    }

    /// Like [`Self::effective_schema`]. With `is_restarted`, the user has asked for the table's snapshot.
    pub fn schema_after_restart(&self, table: &Arc<Table>, plan: &Plan, is_restarted: bool) -> Result<EffectiveSchema> {
        let mut schema = self.with_kept_partitions(self.apply_schema_policy(table, plan.schema_changes)?);
        if table.partial_reload.is_none()
            && let Some(reload) = self.find(TableRole::Live, table).and_then(|live| live.table.partial_reload.clone())
        {
            Arc::make_mut(&mut schema.table).partial_reload = Some(reload);
        }
        Ok(self.with_kept_columns(self.with_stored_types(schema, plan, is_restarted)?, plan))
    }

    /// A new File Zone does not know which dropped partitions an earlier one has kept in the target.
    fn with_kept_partitions(&self, mut schema: EffectiveSchema) -> EffectiveSchema {
        let table = &schema.table;
        let Some(live) = self.live.get(&table.checkpoint_name()) else { return schema };
        let is_reload = self.find(TableRole::Live, table).is_none();
        let discards =
            is_reload && (table.backfill_mode == BackfillMode::DiscardHistory || !table.ignores_dropped_partitions());
        // A partial reload replaces kept rows only when their partition has been attached again.
        let replacing = table.partial_reload.as_ref().filter(|reload| reload.replaces_rows);
        let is_missing = |kept: &&KeptPartition| {
            table.kept_partitions.iter().all(|known| known.id != kept.id)
                && replacing.is_none_or(|reload| !reload.rows.ranges.contains(&kept.rows))
        };
        let missing: Vec<_> = live.table.kept_partitions.iter().filter(is_missing).cloned().collect();
        if !missing.is_empty() && !discards {
            Arc::make_mut(&mut schema.table).kept_partitions.extend(missing);
        }
        schema
    }

    /// Adds the columns that the target keeps although the source dropped or retyped them.
    fn with_kept_columns(&self, mut schema: EffectiveSchema, plan: &Plan) -> EffectiveSchema {
        let table = &schema.table;
        let earlier = self.live.get(&table.checkpoint_name()).map(|checkpoint| &checkpoint.table);
        let Some(earlier) = earlier.filter(|earlier| *earlier != table && !plan.target.connector.only_appends()) else {
            return schema;
        };
        let is_reload = earlier.generation != table.generation;
        if is_reload && table.backfill_mode == BackfillMode::DiscardHistory {
            return schema;
        }
        let mut extended = (*schema.table).clone();
        if is_reload && KeptRows::of(Some(earlier), table, plan.target.on_existing_table, false) != KeptRows::Nothing {
            extended.keep_retyped_columns(earlier);
        }
        extended.keep_dropped_columns(earlier);
        if extended.columns.len() > schema.table.columns.len() {
            schema.table = extended.into();
        }
        schema
    }

    /// Returns the live checkpoints of the tables whose rows a snapshot of this table would replace.
    pub fn replaced_by(&self, table: &Table) -> impl Iterator<Item = &TableCheckpoint> {
        // The checkpoint of a member of a `mergeInto` is named `target/member`.
        let prefix = TableName::new(&table.target.schema, format!("{}/", table.target.name));
        let members = self.live.range(prefix..).map(|(_, checkpoint)| checkpoint);
        let members = members.take_while(|checkpoint| !table.is_member() && checkpoint.table.target == table.target);
        let unmerged = self.live.get(&table.target).filter(|_| table.is_member());
        self.live.get(&table.checkpoint_name()).into_iter().chain(unmerged).chain(members)
    }

    fn apply_schema_policy(&self, table: &Arc<Table>, policy: SchemaChanges) -> Result<EffectiveSchema> {
        let all_columns = EffectiveSchema::all_columns(table);
        let live = self
            .live
            .get(&table.checkpoint_name())
            .filter(|checkpoint| checkpoint.zone == self.zone && checkpoint.table.name == table.name);
        let Some(loaded) = live.map(|checkpoint| &checkpoint.table).filter(|loaded| !Arc::ptr_eq(loaded, table)) else {
            return Ok(all_columns);
        };
        match policy {
            SchemaChanges::Apply => Ok(all_columns),
            SchemaChanges::Stop => match table.column_changes(loaded).first() {
                None => Ok(all_columns),
                Some(difference) => Err(Error::new(
                    Reason::SchemaChanged,
                    format!("Loading of {} has stopped, because {difference}, and schemaChanges is Stop", table.name),
                    "The File Zone keeps the table's changes. To load them, set schemaChanges to Apply.",
                )),
            },
            SchemaChanges::IgnoreNewColumns => {
                let is_loaded = |column: &Column| {
                    loaded.matching_column(table, column).is_some()
                        || table.key.contains(&column.id)
                        || loaded.has_column_rule(column.id)
                        || table.has_column_rule(column.id)
                };
                let (columns, ignored): (Vec<_>, Vec<_>) = table.columns.iter().cloned().partition(is_loaded);
                if ignored.is_empty() {
                    return Ok(all_columns);
                }
                Ok(EffectiveSchema {
                    table: Arc::new(Table { columns, ..(**table).clone() }),
                    ignored: ignored.iter().map(|column| column.id).collect(),
                    limits: TypeLimits::default(),
                })
            }
        }
    }
}

impl EffectiveSchema {
    pub fn all_columns(table: &Arc<Table>) -> Self {
        Self { table: table.clone(), ignored: Vec::new(), limits: TypeLimits::default() }
    }

    /// Whether the checkpoint already has this schema, so that the target's table needs no change.
    pub fn matches(&self, checkpoint: &TableCheckpoint) -> bool {
        self.ignored == checkpoint.ignored
            && (Arc::ptr_eq(&self.table, &checkpoint.table) || self.table == checkpoint.table)
    }

    /// Whether the table of this checkpoint must be altered. A checkpoint can differ in what only the loader uses.
    pub fn alters(&self, checkpoint: &TableCheckpoint) -> bool {
        self.ignored != checkpoint.ignored || !self.table.equals_but_for_used_digits(&checkpoint.table)
    }

    /// Whether this schema has a column that was ignored until the checkpoint. Only a resync can supply its values.
    pub fn needs_ignored_column(&self, checkpoint: &TableCheckpoint) -> bool {
        checkpoint.ignored.iter().any(|&id| self.table.column_index(id).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ColumnKind, Generation, Position};

    /// The checkpoints of a loader of the zone `z`, in a target where `written_by` has loaded `table`.
    fn checkpoints(written_by: &str, table: &Arc<Table>) -> Checkpoints {
        let live = TableCheckpoint {
            role: TableRole::Live,
            zone: written_by.into(),
            table: table.clone(),
            ignored: Vec::new(),
            batch: 1,
            position: Position(1),
        };
        Checkpoints::new("z".into(), vec![live])
    }

    fn table(columns: usize) -> Arc<Table> {
        Table::sample(&vec![ColumnKind::Int32; columns], 1).into()
    }

    #[test]
    fn a_checkpoint_counts_only_for_its_zone_role_and_generation() {
        let table = table(2);
        let resynced = Table { generation: Generation(table.generation.0 + 2), ..(*table).clone() };
        assert!(checkpoints("z", &table).find(TableRole::Live, &table).is_some());
        assert!(checkpoints("z", &table).find(TableRole::Staging, &table).is_none());
        assert!(checkpoints("z", &table).find(TableRole::Live, &resynced).is_none());
        assert!(checkpoints("other", &table).find(TableRole::Live, &table).is_none());
    }

    #[test]
    fn a_new_column_is_applied_ignored_or_refused_by_policy() {
        let checkpoints = checkpoints("z", &table(2));
        let wider = table(3);
        let under = |policy| checkpoints.apply_schema_policy(&wider, policy);
        assert_eq!(under(SchemaChanges::Apply).unwrap().table.columns.len(), 3);
        let ignoring = under(SchemaChanges::IgnoreNewColumns).unwrap();
        assert_eq!(ignoring.table.columns.len(), 2);
        assert_eq!(ignoring.ignored, [wider.columns[2].id]);
        assert!(under(SchemaChanges::Stop).is_err_and(|error| error.reason == Reason::SchemaChanged));
    }
}
