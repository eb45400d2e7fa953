//! Decides what a reload does to a target table. No I/O.
//!
//! A reload must not lose rows that exist only in the target (history, soft-deleted rows and adopted rows), and the
//! rows that it keeps must not show a value that the table's rules hide. Every target follows the same plan, so that
//! both hold everywhere. A target reports what it finds as an [`ExistingTable`], and its `reload.rs` executes the plan.

use crate::model::{
    Column, ColumnPair, Error, KeptRows, OnExistingTable, PartialReload, Reason, Result, RowCondition, SchemaDiff,
    Table,
};

/// Who the table under the target name belongs to.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// There is no such table. A lake reports [`Owner::Nobody`] instead, because any commit can create its table.
    NoTable,
    /// The table is empty, and no River has a checkpoint for it.
    Nobody,
    ThisRiver,
    /// The River with this id has a checkpoint for it. A warehouse cannot see those, and reports [`Owner::Unknown`].
    OtherRiver(String),
    /// The table has rows, and no checkpoint says where they came from.
    Unknown,
}

/// What a target found under the table's name, before the reload changed any row or column.
#[derive(Clone, Debug)]
pub struct ExistingTable {
    pub owner: Owner,
    /// The table is about to become a `mergeInto`, or to stop being one.
    pub changes_merging: bool,
    /// The table has no `__source` column. Plain files never report this, because their old rows are not read again.
    pub lacks_source_column: bool,
    /// A member that joins the table would replace adopted rows: those that name it in `__source`, or without that
    /// column, those that Tailrace never wrote. It matters only if [`may_adopt_on_joining`], and a target that cannot
    /// find out cheaply says true.
    pub has_rows_to_adopt: bool,
    /// A foreign key points at the table, so rows that stay must never be deleted in between. Only PostgreSQL has those.
    pub is_referenced: bool,
}

/// What a reload does to one target table.
///
/// An executor works in this order, and the result must take effect together with the table's checkpoint:
///
/// 1. It removes the rows that `strategy` does not keep, and the old primary key if `drops_key`.
/// 2. It sets `cleared` and `retyped` to NULL. Those are columns of `earlier`, so this comes before any rename.
/// 3. It changes the columns from those of `earlier` to those of the new table.
/// 4. It brings in the snapshot's rows as `strategy` says.
///
/// In a `mergeInto`, each step but [`Strategy::Convert`] touches only the member's own rows. In a partial reload,
/// each touches only the rows that match `only_rows`, and the columns do not change.
///
/// Whether history may be discarded at all is not decided here: the loader's `reload_guard` checks that beforehand.
#[derive(Debug)]
pub struct ReloadPlan<'a> {
    pub strategy: Strategy,
    /// Set in a partial reload.
    pub only_rows: Option<&'a RowCondition>,
    /// The version of the table that the existing rows were loaded as, or `None` if this River did not load them so.
    pub earlier: Option<&'a Table>,
    /// The unique key of `earlier` does not suit the new table.
    pub drops_key: bool,
    /// The table may hold adopted rows that belong to no current member, so even its only member must not empty it.
    pub may_hold_other_rows: bool,
    /// Empty unless rows stay.
    pub cleared: ClearedColumns<'a>,
    /// The columns whose old values may not convert to their new type. Empty unless the strategy is
    /// [`Strategy::UpdateInPlace`], which overwrites those values anyway.
    pub retyped: Vec<ColumnPair<'a>>,
    /// A row that equals the snapshot's should stay as it is, so that its `__loaded_at` shows no change. A row that
    /// is adopted or marked as deleted is still rewritten. A target that cannot compare the rows may replace them all.
    pub keeps_equal_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// Create the table from the snapshot.
    Create,
    /// Remove all rows and the key, and insert the snapshot. The table becomes a `mergeInto`, or stops being one.
    Convert,
    /// Delete the rows, and insert the snapshot.
    Empty,
    /// Reach the result of `Empty` by updating the rows whose keys the snapshot has, and deleting the others.
    UpdateInPlace,
    /// Keep rows that exist only in the target.
    Merge(Merge),
}

/// How a snapshot joins the rows that stay. A row is *missing* if the snapshot does not have its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merge {
    /// The snapshot was skipped, so no row changes.
    Skip,
    /// Append a `truncate` row, and then the snapshot.
    AppendToHistory,
    /// Append a `delete` row for each row that the history shows as present, and then the snapshot. A partial reload
    /// does this, because a `truncate` row would stand for the whole table.
    AppendDeletes,
    /// Append the snapshot. The table has no key to match rows by, or no row that could match.
    Append,
    /// Delete the rows that are not soft-deleted, and append the snapshot. The table has no key to match rows by.
    ReplaceLiveRows,
    /// Upsert the snapshot, and leave the missing rows as they are.
    KeepMissing,
    /// Upsert the snapshot, and mark the missing rows as deleted.
    SoftDeleteMissing,
    /// Upsert the snapshot, and delete the missing rows but for the adopted ones, which have no `__transaction_order`.
    KeepAdopted,
    /// Add a version for each row of the snapshot that differs from the current version of its key.
    AddVersions(MissingVersions),
}

/// What happens to a current version that is missing from the snapshot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MissingVersions {
    End,
    EndUnlessAdopted,
    Keep,
}

/// What the existing rows are worth while a table's columns change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExistingRows {
    /// This is no whole reload. The rows equal the source's, and the change kept their values there.
    Current,
    /// The rows stay through a reload, so their values are converted as well as possible.
    Kept,
    /// The rows are deleted by this reload.
    Discarded,
}

/// The columns of the earlier table that must be NULL in the rows that a reload keeps.
///
/// If there are any, a target that calculates columns must clear or recalculate those too.
#[derive(Debug, Default)]
pub struct ClearedColumns<'a> {
    /// They hold plain values that the new table hides.
    pub hidden: Vec<&'a Column>,
    /// They hold hashes, and the new table has plain values there. A hash would not convert to the column's own type.
    pub unhashed: Vec<&'a Column>,
}

impl Owner {
    /// Fails with `TableExists` if the table is someone else's and `policy` does not allow taking it over.
    pub fn check_policy(&self, table: &Table, policy: OnExistingTable) -> Result<()> {
        let problem = match self {
            Self::NoTable | Self::Nobody | Self::ThisRiver => return Ok(()),
            _ if policy != OnExistingTable::Fail => return Ok(()),
            Self::OtherRiver(river) => format!("was loaded by another River, whose id is {river}"),
            Self::Unknown => "has rows that this River did not load".into(),
        };
        Err(Error::new(
            Reason::TableExists,
            format!("Cannot load {}: {} in the target {problem}", table.name, table.target),
            "Set target.onExistingTable to Adopt or Replace, choose another target.schema or targetName, or drop that table.",
        ))
    }

    fn is_someone_else(&self) -> bool {
        matches!(self, Self::OtherRiver(_) | Self::Unknown)
    }
}

/// Whether `table` is a new member of a table that this River already loads, and is to keep adopted rows there.
///
/// The first member takes the table over for the River, but the rows of the other members are still to be adopted.
pub fn may_adopt_on_joining(earlier: Option<&Table>, table: &Table, policy: OnExistingTable, owner: &Owner) -> bool {
    policy == OnExistingTable::Adopt && *owner == Owner::ThisRiver && table.is_member() && earlier.is_none()
}

impl<'a> ReloadPlan<'a> {
    /// Plans the reload of `table`. `earlier` is the version in this River's checkpoint, if there is one.
    ///
    /// Fails with `TableExists` if `policy` does not allow taking the table over, or if a member is to adopt rows that
    /// do not say which member they belong to.
    pub fn new(
        earlier: Option<&'a Table>,
        table: &'a Table,
        policy: OnExistingTable,
        existing: &ExistingTable,
    ) -> Result<Self> {
        let strategy = match &table.partial_reload {
            Some(reload) => choose_partial_strategy(reload, table, policy, existing)?,
            None => choose_strategy(earlier, table, policy, existing)?,
        };
        let earlier = earlier.filter(|_| !existing.changes_merging && strategy != Strategy::Create);
        let mut plan = Self {
            strategy,
            only_rows: table.partial_reload.as_ref().map(|reload| &reload.rows),
            earlier,
            drops_key: false,
            may_hold_other_rows: false,
            cleared: ClearedColumns::default(),
            retyped: Vec::new(),
            keeps_equal_rows: earlier.is_some_and(|earlier| can_keep_equal_rows(earlier, table, strategy)),
        };
        let Some(earlier) = earlier.filter(|_| plan.only_rows.is_none()) else { return Ok(plan) };

        let has_same_key = table.has_key_of(earlier)
            && earlier.is_append_only() == table.is_append_only()
            && earlier.keeps_versions() == table.keeps_versions();
        plan.drops_key = !earlier.key.is_empty() && !has_same_key;
        plan.may_hold_other_rows = table.is_member() && policy == OnExistingTable::Adopt;
        if plan.existing_rows() == ExistingRows::Kept {
            plan.cleared = ClearedColumns::between(earlier, table);
        }
        if strategy == Strategy::UpdateInPlace {
            let retyped = SchemaDiff::between(earlier, table).retyped();
            plan.retyped = retyped.filter(|pair| !earlier.key.contains(&pair.earlier.id)).collect();
        }
        Ok(plan)
    }

    pub fn existing_rows(&self) -> ExistingRows {
        match self.strategy {
            _ if self.only_rows.is_some() => ExistingRows::Current,
            Strategy::Create | Strategy::Convert | Strategy::Empty => ExistingRows::Discarded,
            Strategy::UpdateInPlace | Strategy::Merge(_) => ExistingRows::Kept,
        }
    }
}

/// Rows can be compared only by key, and only if they are stored as before. `Scd2` compares them in any case.
fn can_keep_equal_rows(earlier: &Table, table: &Table, strategy: Strategy) -> bool {
    let has_one_row_per_key =
        |table: &Table| !table.key.is_empty() && !table.is_append_only() && !table.keeps_versions();
    let is_stored_alike = |(old, new): (&Column, &Column)| {
        (&old.target, old.stored_kind(), &old.canonical_type, old.is_dropped())
            == (&new.target, new.stored_kind(), &new.canonical_type, new.is_dropped())
    };
    let (old, new) = (&earlier.shaping, &table.shaping);
    !matches!(strategy, Strategy::Merge(Merge::Skip | Merge::Append))
        && has_one_row_per_key(earlier)
        && has_one_row_per_key(table)
        && table.has_key_of(earlier)
        && earlier.columns.len() == table.columns.len()
        && earlier.columns.iter().zip(&table.columns).all(is_stored_alike)
        && (&old.derived, &old.hidden, &old.calculated) == (&new.derived, &new.hidden, &new.calculated)
        && (earlier.type_mapping, &earlier.layout) == (table.type_mapping, &table.layout)
        && earlier.has_soft_deletes() == table.has_soft_deletes()
}

fn choose_strategy(
    earlier: Option<&Table>,
    table: &Table,
    policy: OnExistingTable,
    existing: &ExistingTable,
) -> Result<Strategy> {
    let owner = &existing.owner;
    owner.check_policy(table, policy)?;
    if *owner == Owner::NoTable {
        return Ok(Strategy::Create);
    }
    let adopts = (policy == OnExistingTable::Adopt && owner.is_someone_else())
        || (may_adopt_on_joining(earlier, table, policy, owner) && existing.has_rows_to_adopt);
    if adopts && table.is_member() && existing.lacks_source_column {
        return Err(Error::new(
            Reason::TableExists,
            format!("{} in the target has no column __source to say which member each row belongs to", table.target),
            "Add and fill that text column, or set target.onExistingTable to Replace.",
        ));
    }
    if existing.changes_merging && !adopts {
        return Ok(Strategy::Convert);
    }

    let earlier = earlier.filter(|_| !existing.changes_merging);
    let has_key = !table.key.is_empty();
    let can_update = has_key
        && !table.is_append_only()
        && !table.keeps_versions()
        && earlier.is_none_or(|earlier| table.has_key_of(earlier) && !earlier.keeps_versions());
    let add_versions = |missing| Strategy::Merge(Merge::AddVersions(missing));
    Ok(match KeptRows::of(earlier, table, policy, adopts) {
        KeptRows::Nothing if existing.is_referenced && can_update => Strategy::UpdateInPlace,
        KeptRows::Nothing => Strategy::Empty,
        KeptRows::Untouched => Strategy::Merge(Merge::Skip),
        KeptRows::History => Strategy::Merge(Merge::AppendToHistory),
        KeptRows::Versions => add_versions(MissingVersions::End),
        KeptRows::Adopted if table.keeps_versions() => add_versions(MissingVersions::EndUnlessAdopted),
        KeptRows::Unreplaced if table.keeps_versions() => add_versions(MissingVersions::Keep),
        KeptRows::SoftDeleted if has_key => Strategy::Merge(Merge::SoftDeleteMissing),
        KeptRows::SoftDeleted => Strategy::Merge(Merge::ReplaceLiveRows),
        KeptRows::Unreplaced if has_key => Strategy::Merge(Merge::KeepMissing),
        KeptRows::Unreplaced => Strategy::Merge(Merge::Append),
        KeptRows::Adopted => Strategy::Merge(Merge::KeepAdopted),
    })
}

fn choose_partial_strategy(
    reload: &PartialReload,
    table: &Table,
    policy: OnExistingTable,
    existing: &ExistingTable,
) -> Result<Strategy> {
    if existing.owner != Owner::ThisRiver || existing.changes_merging {
        let cause = format!("{} in the target is missing, or was replaced", table.target);
        return Err(Error::new(Reason::TargetDiverged, cause, "Tailrace resyncs the table automatically."));
    }
    let matches_keys = !table.key.is_empty() && !table.is_append_only();
    let may_have_adopted_rows = matches_keys && policy == OnExistingTable::Adopt;
    if table.keeps_versions() {
        return Ok(Strategy::Merge(Merge::AddVersions(match (reload.replaces_rows, may_have_adopted_rows) {
            (false, _) => MissingVersions::Keep,
            (true, true) => MissingVersions::EndUnlessAdopted,
            (true, false) => MissingVersions::End,
        })));
    }
    if !reload.replaces_rows {
        let may_have_same_keys = matches_keys && table.keeps_removed_rows() || may_have_adopted_rows;
        return Ok(Strategy::Merge(if may_have_same_keys { Merge::KeepMissing } else { Merge::Append }));
    }
    Ok(if table.is_append_only() {
        Strategy::Merge(Merge::AppendDeletes)
    } else if table.has_soft_deletes() {
        Strategy::Merge(if matches_keys { Merge::SoftDeleteMissing } else { Merge::ReplaceLiveRows })
    } else if may_have_adopted_rows {
        Strategy::Merge(Merge::KeepAdopted)
    } else if matches_keys && existing.is_referenced {
        Strategy::UpdateInPlace
    } else {
        Strategy::Empty
    })
}

impl<'a> ClearedColumns<'a> {
    pub fn between(earlier: &'a Table, table: &'a Table) -> Self {
        let diff = SchemaDiff::between(earlier, table);
        let mut hidden = table.newly_hidden(earlier);
        // On a reload, a new column can take over the values of a dropped column that has its name.
        hidden.extend(diff.dropped().filter(|column| {
            let has_namesake = table.columns.iter().any(|new| new.target == column.target);
            column.is_dropped() && has_namesake && table.hides(earlier, column)
        }));
        let unhashed = diff.common().filter(|pair| {
            let was_hashed = earlier.shaping.hashing(pair.earlier.id).is_some();
            was_hashed && !pair.later.is_dropped() && table.shaping.hashing(pair.later.id).is_none()
        });
        Self { hidden, unhashed: unhashed.map(|pair| pair.earlier).collect() }
    }

    pub fn all(&self) -> Vec<&'a Column> {
        self.hidden.iter().chain(&self.unhashed).copied().collect()
    }
}

#[cfg(test)]
mod tests;
