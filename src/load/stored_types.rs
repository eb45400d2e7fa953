//! Decides in which [`StoredType`] each column is loaded, from what the target's checkpoints record. No I/O.
//!
//! A column keeps the type that it was first loaded in, because queries depend on it. Only the scale of a decimal
//! changes, when a value needs that: see [`super::fitting`]. The members of a `mergeInto` share their columns, so they
//! share these types too.

use std::sync::Arc;

use super::{
    checkpoints::{Checkpoints, EffectiveSchema},
    diverged,
    fitting::{Misfit, measure_text},
    table_load::TableLoad,
};
use crate::{
    model::{
        Column, ColumnId, ColumnKind, Digits, FittedDecimal, KeptRows, OnExistingTable, Plan, Result, SchemaDiff,
        StoredType, Table, TableName, TypeSupport,
    },
    target::TableRole,
};

/// What limits later changes to a table's stored types.
#[derive(Clone, Default)]
pub struct TypeLimits {
    /// The columns whose type is in published files, which cannot be rewritten.
    pub published: Vec<ColumnId>,
    /// The columns that no checkpoint has a type for.
    pub undecided: Vec<ColumnId>,
    /// The target may have a table of this name whose rows stay.
    pub may_adopt: bool,
}

/// What the River's settings and commands say about stored types.
#[derive(Clone, Copy)]
struct TypeRequest {
    support: TypeSupport,
    policy: OnExistingTable,
    only_appends: bool,
    is_restarted: bool,
}

/// The versions of one table that the target has checkpoints for.
struct Loaded<'a> {
    table: &'a Table,
    live: Option<&'a Table>,
    staged: Option<&'a Table>,
    /// The other members of its `mergeInto`, each with its role.
    others: Vec<(TableRole, &'a Table)>,
    /// Whether the rows of `live` stay in the target.
    keeps_rows: bool,
    /// The user has asked for this snapshot, and so for the types that a new table would get.
    is_restarted: bool,
}

impl Checkpoints {
    /// Sets [`Column::stored`]. `is_restarted` says that the user has restarted the table since it was last loaded.
    pub(super) fn with_stored_types(
        &self,
        schema: EffectiveSchema,
        plan: &Plan,
        is_restarted: bool,
    ) -> Result<EffectiveSchema> {
        let (connector, policy) = (&plan.target.connector, plan.target.on_existing_table);
        let request = TypeRequest {
            support: connector.type_support(),
            policy,
            only_appends: connector.only_appends(),
            is_restarted,
        };
        if request.support.usual_scale.is_none() { Ok(schema) } else { self.choose_stored_types(schema, request) }
    }

    /// Gives the members of a `mergeInto` the same types, after a restore has staged each without knowing the others.
    pub(super) fn agree_on_stored_types(mut self, loads: &mut [TableLoad], plan: &Plan) -> Result<()> {
        let staged = loads.iter().filter_map(|load| load.staged.clone());
        self.staging.extend(staged.map(|staged| (staged.table.checkpoint_name(), staged)));
        for load in loads.iter_mut().filter(|load| load.schema.table.is_member()) {
            load.schema = self.with_stored_types(load.schema.clone(), plan, false)?;
        }
        Ok(())
    }

    fn choose_stored_types(&self, mut schema: EffectiveSchema, request: TypeRequest) -> Result<EffectiveSchema> {
        let TypeRequest { support, policy, only_appends, is_restarted } = request;
        let table = schema.table.clone();
        let live = self.live.get(&table.checkpoint_name()).map(|live| &*live.table);
        let loaded = Loaded {
            table: &table,
            live,
            staged: self.find(TableRole::Staging, &table).map(|staged| &*staged.table),
            others: self.other_members(&table),
            keeps_rows: self.find(TableRole::Live, &table).is_some()
                || table.is_member()
                || KeptRows::of(live, &table, policy, false) != KeptRows::Nothing,
            is_restarted,
        };
        let is_first = live.is_none() && loaded.others.iter().all(|(role, _)| *role != TableRole::Live);
        schema.limits.may_adopt = policy == OnExistingTable::Adopt && is_first;
        let has_stored_types = loaded.has_stored_types();
        for (index, column) in table.columns.iter().enumerate() {
            let default = table.default_stored_type(column, support);
            if default.is_none() && !has_stored_types {
                continue;
            }
            let (own, shared) = (loaded.earlier_versions(column), loaded.same_column_in_other_members(column));
            let earlier: Vec<_> = own.iter().chain(&shared).copied().collect();
            let stored = match own.first() {
                Some((_, kept)) if column.is_dropped() => kept.stored,
                _ => loaded.choose(column, default, &earlier, support)?,
            };
            loaded.check_continues(column, stored)?;
            let is_published = |(role, _): &(TableRole, &Column)| *role == TableRole::Live && loaded.keeps_rows;
            if earlier.is_empty() {
                schema.limits.undecided.push(column.id);
            } else if only_appends && earlier.iter().any(is_published) {
                schema.limits.published.push(column.id);
            }
            if stored != column.stored {
                Arc::make_mut(&mut schema.table).columns[index].stored = stored;
            }
        }
        Ok(schema)
    }

    fn other_members(&self, table: &Table) -> Vec<(TableRole, &Table)> {
        if !table.is_member() {
            return Vec::new();
        }
        let prefix = TableName::new(&table.target.schema, format!("{}/", table.target.name));
        let members = [&self.live, &self.staging].into_iter().flat_map(|checkpoints| {
            checkpoints
                .range(prefix.clone()..)
                .map(|(_, other)| other)
                .take_while(|other| other.table.target == table.target)
        });
        members.filter(|other| other.table.name != table.name).map(|other| (other.role, &*other.table)).collect()
    }
}

impl<'a> Loaded<'a> {
    fn has_stored_types(&self) -> bool {
        let mut tables = self.live.into_iter().chain(self.staged).chain(self.others.iter().map(|(_, other)| *other));
        tables.any(|table| table.columns.iter().any(|column| column.stored.is_some()))
    }

    /// Returns the versions of a column whose type it takes over, the staged one first.
    fn earlier_versions(&self, column: &Column) -> Vec<(TableRole, &'a Column)> {
        let staged = self.staged.and_then(|staged| staged.matching_column(self.table, column));
        let live = self.live.and_then(|live| {
            let earlier = live.matching_column(self.table, column)?;
            if live.generation == self.table.generation || self.table.is_member() {
                return Some(earlier);
            }
            let has_new_rule = SchemaDiff::between(live, self.table).changes_derivation_of(column);
            let has_new_type = has_new_rule || earlier.canonical_type != column.canonical_type;
            let starts_over = match self.keeps_rows {
                // Numbers that stay are converted, so the scale must fit them.
                true => has_new_type && used_digits(earlier).is_none(),
                false => has_new_type || self.is_restarted || live.type_mapping != self.table.type_mapping,
            };
            (!starts_over && earlier.stored != Some(StoredType::Text)).then_some(earlier)
        });
        let with_role = |role, column: Option<&'a Column>| Some((role, column?));
        with_role(TableRole::Staging, staged).into_iter().chain(with_role(TableRole::Live, live)).collect()
    }

    /// The columns of the `mergeInto`'s other members that are loaded into the same target column.
    fn same_column_in_other_members(&self, column: &Column) -> Vec<(TableRole, &'a Column)> {
        let same_column = |&(role, other): &(TableRole, &'a Table)| {
            Some((role, other.columns.iter().find(|own| own.target == column.target)?))
        };
        self.others.iter().filter_map(same_column).collect()
    }

    fn choose(
        &self,
        column: &Column,
        default: Option<StoredType>,
        earlier: &[(TableRole, &Column)],
        support: TypeSupport,
    ) -> Result<Option<StoredType>> {
        let earlier = || earlier.iter().map(|(_, column)| *column);
        if column.stored == Some(StoredType::NativeJson) {
            return Ok(column.stored);
        }
        if let Some(text) = earlier().find(|earlier| earlier.stored_kind().is_text()) {
            return Ok(text.stored.filter(|_| default.is_some()));
        }
        let mut chosen = Column { stored: default, ..column.clone() };
        // An array that is in the layout is text in a new table, but it must not change its type for a new layout.
        if default.is_none() && !self.table.key.contains(&column.id) && self.continues_generation() {
            let same_type = earlier().find(|earlier| earlier.canonical_type == column.canonical_type);
            chosen.stored =
                same_type.and_then(|earlier| earlier.stored).filter(|stored| stored.kind().element().is_some());
        }
        let scales: Vec<_> = earlier().filter_map(|earlier| Some(earlier.fitted_decimal()?.scale)).collect();
        // A member's declared number joins the decimal that it shares with another member's undeclared one.
        let shares_decimal =
            |(_, other): (TableRole, &Column)| other.kind.is_text() && other.fitted_decimal().is_some();
        let declared =
            column.kind.digits().filter(|_| self.same_column_in_other_members(column).into_iter().any(shares_decimal));
        if declared.is_none() && chosen.fitted_decimal().is_none() {
            return Ok(self.check_older_rows(&chosen, support)?.and(chosen.stored));
        }
        let Some(older) = self.check_older_rows(&chosen, support)? else { return Ok(None) };
        let used = earlier().filter_map(used_digits).chain(declared).fold(older, Digits::union);
        let agreed = scales.first().filter(|first| scales.iter().all(|scale| scale == *first));
        let kept = agreed.map(|&scale| FittedDecimal { scale, used }).filter(|kept| kept.holds(used));
        let decimal = kept.or_else(|| FittedDecimal::choose(used, support.usual_scale?));
        chosen.set_fitted_decimal(decimal.ok_or_else(|| Misfit::TooManyDigits(used).error(self.table, column))?);
        Ok(chosen.stored)
    }

    fn continues_generation(&self) -> bool {
        self.live.is_some_and(|live| live.generation == self.table.generation)
    }

    /// Measures the value that a column has in the rows from before it was added. `None` if it must be text for them.
    fn check_older_rows(&self, column: &Column, support: TypeSupport) -> Result<Option<Digits>> {
        let earlier = self.live.filter(|_| self.continues_generation()).or(self.staged);
        let is_added = earlier.is_some_and(|earlier| earlier.matching_column(self.table, column).is_none());
        if !is_added && column.value_in_older_rows.is_none() {
            return Ok(Some(Digits::default()));
        }
        match measure_text(column, column.value_in_older_rows.as_deref(), support) {
            Ok(digits) => Ok(Some(digits)),
            Err(misfit) if misfit.is_null() => Ok(None),
            Err(misfit) => Err(misfit.error(self.table, column)),
        }
    }

    /// Asks for a resync if the source changed a column in place, but the stored values cannot be converted.
    fn check_continues(&self, column: &Column, stored: Option<StoredType>) -> Result<()> {
        let live = self.live.filter(|_| self.continues_generation());
        let Some(earlier) = live.and_then(|live| live.matching_column(self.table, column)) else { return Ok(()) };
        let later = Column { stored, ..column.clone() };
        let is_converted =
            later.stored_kind() == earlier.stored_kind() || later.is_refitted_from(earlier.stored_kind());
        let has_changed = earlier.canonical_type != column.canonical_type || earlier.money_scale != column.money_scale;
        if earlier.stored.is_some() && has_changed && !is_converted {
            return Err(diverged(self.table, &format!("has the column {} in its earlier type", column.target)));
        }
        Ok(())
    }
}

/// The most digits that a value of a column of exact numbers, or of lists of them, can have in the target.
fn used_digits(column: &Column) -> Option<Digits> {
    column.fitted_decimal().map(|decimal| decimal.used).or(column.stored_kind().scalar_kind().digits())
}

/// Returns the table with the types that a new table gets, before any of its values are known.
pub fn with_default_types(table: &Table, support: TypeSupport) -> Table {
    let with_default =
        |column: &Column| Column { stored: table.default_stored_type(column, support), ..column.clone() };
    Table { columns: table.columns.iter().map(with_default).collect(), ..table.clone() }
}

/// Makes a column's stored type suit a column that the target already has, whose values stay.
pub fn adopt_type(column: &mut Column, existing: ColumnKind) {
    let Some(stored) = column.stored.filter(|stored| *stored != StoredType::NativeJson) else { return };
    let digits = existing.scalar_kind().digits().filter(|_| column.is_refitted_from(existing));
    let decimal = digits.and_then(|used| match existing.scalar_kind() {
        ColumnKind::Decimal { precision: 38, scale } => Some(FittedDecimal { scale, used }),
        // This is BigQuery's BIGNUMERIC, which every scale above 9 is stored as.
        ColumnKind::Decimal { precision: 39.., .. } => {
            Some(FittedDecimal { scale: 18, used: Digits { whole: 0, fraction: 18 } })
        }
        _ => column.fitted_decimal()?.including(used, column.fitted_decimal()?.scale),
    });
    match (decimal, stored.kind(), existing) {
        (Some(decimal), ..) => column.set_fitted_decimal(decimal),
        (None, ColumnKind::List(_), ColumnKind::List(_)) => {}
        (None, kind, _) if column.fitted_decimal().is_none() && (kind.holds(existing) || existing.holds(kind)) => {}
        _ => column.stored = None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Derivation, Generation, LoadingMode, Position},
        target::TableCheckpoint,
    };

    const SUPPORT: TypeSupport = TypeSupport {
        usual_scale: Some(9),
        lists: true,
        refuses_null_lists: false,
        refuses_null_elements: false,
        native_json: false,
    };

    /// A table as capture describes it. That is also how earlier versions recorded it in their checkpoints.
    fn table(generation: i64, mode: LoadingMode) -> Table {
        let mut table = Table::sample(&[ColumnKind::Int32, ColumnKind::Other, ColumnKind::Other], 1);
        table.generation = Generation(generation);
        table.loading.mode = mode;
        table.columns[1].canonical_type = "numeric".into();
        table.columns[2].canonical_type = "text[]".into();
        table
    }

    /// Whether each column but the key is stored as text.
    fn are_text(loaded: Table, table: Table, is_restarted: bool) -> Vec<bool> {
        let (zone, ignored) = (String::from("z"), Vec::new());
        let live = TableCheckpoint {
            role: TableRole::Live,
            zone,
            table: loaded.into(),
            ignored,
            batch: 1,
            position: Position(1),
        };
        let request =
            TypeRequest { support: SUPPORT, policy: OnExistingTable::Fail, only_appends: false, is_restarted };
        let schema = EffectiveSchema::all_columns(&table.into());
        let schema = Checkpoints::new("z".into(), vec![live]).choose_stored_types(schema, request).unwrap();
        schema.table.columns[1..].iter().map(|column| column.stored_kind().is_text()).collect()
    }

    #[test]
    fn a_column_that_was_loaded_as_text_stays_so_until_the_user_asks() {
        use LoadingMode::*;
        assert_eq!(are_text(table(1, UpsertMerge), table(1, UpsertMerge), false), [true, true]);
        assert_eq!(are_text(table(1, UpsertMerge), table(3, UpsertMerge), false), [true, true]);
        assert_eq!(are_text(table(1, UpsertMerge), table(3, UpsertMerge), true), [false, false]);
        assert_eq!(are_text(table(1, AppendOnly), table(3, AppendOnly), true), [true, true]);

        let mut with_rule = table(3, AppendOnly);
        with_rule.shaping.derived.insert(2, Derivation { has_explicit_type: true, ..Derivation::default() });
        assert_eq!(are_text(table(1, AppendOnly), with_rule, false), [false, true]);

        let mut narrower = table(1, UpsertMerge);
        narrower.columns.pop();
        assert_eq!(are_text(narrower, table(1, UpsertMerge), false), [true, false]);
    }
}
