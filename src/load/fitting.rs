//! Checks the rows that are about to be loaded against their columns' stored types, and widens the decimals that need
//! it. No I/O.
//!
//! Every row passes through here before a target sees it. So [`FittedDecimal::used`] covers every value in the column,
//! and a target can convert the column to a new scale without checking that nothing is rounded.

use std::sync::Arc;

use super::checkpoints::EffectiveSchema;
use crate::model::{
    BackfillMode, ChangeSet, Column, ColumnKind, Digits, Error, FittedDecimal, Reason, Result, StoredType, Table,
    TypeSupport, Value, array_text,
};

/// Why a value does not fit its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misfit {
    NotFinite,
    /// Together, the column's values need these digits.
    TooManyDigits(Digits),
    /// The value needs this scale, but files with another are published.
    Published(u8),
    NotAList,
    NullList,
    NullElement,
}

/// Which rows are being fitted. That decides what happens to a value that does not fit.
#[derive(Clone, Copy, PartialEq)]
pub enum RowsPhase {
    /// The first rows of a snapshot. Nothing is stored yet, so they choose the types of new columns.
    First,
    /// Any rows after those. A value that does not fit fails the table.
    Later,
    /// No change to the spec could reach these rows, so their column becomes text. They are those of a restore, or the
    /// last changes of a generation that has been replaced.
    Final,
}

impl Misfit {
    pub fn is_null(self) -> bool {
        matches!(self, Self::NullList | Self::NullElement)
    }

    pub fn error(self, table: &Table, column: &Column) -> Error {
        let what = match self {
            Self::NotFinite => "NaN or an infinity, which its type in the target cannot hold".into(),
            Self::TooManyDigits(Digits { whole, fraction }) => format!(
                "values with up to {whole} digits before the point and {fraction} after it, which do not fit a \
                 decimal of 38 digits"
            ),
            Self::Published(_) => "a value that does not fit the decimal type of its published files".into(),
            Self::NotAList => {
                "an array with several dimensions, or one that does not start at 1, which a list cannot hold".into()
            }
            Self::NullList => "a NULL array, which this target would store as an empty one".into(),
            Self::NullElement => "an array with a NULL element, which this target's arrays cannot hold".into(),
        };
        let brackets = if column.canonical_type.ends_with(']') { "[]" } else { "" };
        let sql_type = match self {
            Self::Published(scale) => format!("\"numeric(38,{scale}){brackets}\""),
            _ => "text".into(),
        };
        let (table_name, column_name) = (in_yaml(&table.name.to_string()), in_yaml(&column.name));
        let rounding = match self {
            Self::Published(_) => " That type rounds any value with more digits, whereas `type: text` is exact.",
            _ => "",
        };
        let members = if table.is_member() { " Do the same for the other members of its mergeInto." } else { "" };
        Error::new(
            Reason::InvalidValue,
            format!("The column {} of {} has {what}", column.name, table.name),
            format!(
                "Add this line to the River's tables: `- {{name: {table_name}, columns: [{{name: {column_name}, type: \
                 {sql_type}}}]}}`.{rounding}{members} Or correct the value in the source and restart the table's historical load."
            ),
        )
    }
}

/// Quotes a name unless YAML reads it as that same text.
fn in_yaml(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "_.".contains(character))
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null"].contains(&&*name.to_lowercase());
    if is_plain { name.into() } else { serde_json::Value::from(name).to_string() }
}

impl EffectiveSchema {
    /// Changes the stored types so that they hold these rows. Returns whether a column needs another type in the target.
    pub fn fit(&mut self, changes: &ChangeSet, phase: RowsPhase, support: TypeSupport) -> Result<bool> {
        let table = self.table.clone();
        let mut is_retyped = false;
        for (index, column) in table.columns.iter().enumerate().filter(|(_, column)| needs_fitting(column)) {
            let is_new = phase == RowsPhase::First && self.limits.undecided.contains(&column.id);
            let is_published = phase != RowsPhase::Final && self.limits.published.contains(&column.id);
            let mut fitted = column.clone();
            // Without a backfill, repairs load values that have not passed through here, so the scale must not shrink.
            let floor = column.fitted_decimal().filter(|_| table.backfill_mode == BackfillMode::Skipped);
            let floor = Digits { whole: 0, fraction: floor.map_or(0, |decimal| decimal.scale) };
            let outcome = measure(column, index, changes, support)
                .map(|digits| digits.union(floor))
                .and_then(|digits| widen(&mut fitted, digits, support, is_new, is_published));
            // Rows are found by their key, and a decimal that is converted to text would no longer match.
            let may_be_text = phase == RowsPhase::Final && (table.is_append_only() || !table.key.contains(&column.id));
            match outcome {
                Ok(()) => {}
                Err(misfit) if is_new && misfit.is_null() => fitted.stored = None,
                Err(_) if may_be_text => fitted.stored = Some(StoredType::Text),
                Err(misfit) => return Err(misfit.error(&table, column)),
            }
            if fitted.stored != column.stored {
                is_retyped |= fitted.stored_kind() != column.stored_kind();
                Arc::make_mut(&mut self.table).columns[index] = fitted;
            }
        }
        Ok(is_retyped)
    }

    /// Gives the decimals that this table shares with another member of its `mergeInto` that member's type.
    pub fn share_decimals_of(&mut self, member: &Table) {
        for theirs in &member.columns {
            let is_shared = |own: &Column| own.target == theirs.target && own.fitted_decimal().is_some();
            if let Some((index, decimal)) = self.table.columns.iter().position(is_shared).zip(theirs.fitted_decimal()) {
                Arc::make_mut(&mut self.table).columns[index].set_fitted_decimal(decimal);
            }
        }
    }
}

fn needs_fitting(column: &Column) -> bool {
    let can_misfit =
        matches!(column.stored, Some(StoredType::Decimal(_) | StoredType::DecimalList(_) | StoredType::List(_)));
    can_misfit && column.kind.is_text() && !column.is_dropped()
}

fn widen(
    column: &mut Column,
    digits: Digits,
    support: TypeSupport,
    is_new: bool,
    is_published: bool,
) -> Result<(), Misfit> {
    let Some((decimal, usual_scale)) = column.fitted_decimal().zip(support.usual_scale) else { return Ok(()) };
    let widened = match is_new && decimal.used == Digits::default() {
        true => FittedDecimal::choose(digits, usual_scale),
        false => decimal.including(digits, usual_scale),
    };
    let widened = widened.ok_or(Misfit::TooManyDigits(decimal.used.union(digits)))?;
    if is_published && widened.scale != decimal.scale {
        return Err(Misfit::Published(widened.scale));
    }
    column.set_fitted_decimal(widened);
    Ok(())
}

/// Returns the digits that the column's values need.
fn measure(column: &Column, index: usize, changes: &ChangeSet, support: TypeSupport) -> Result<Digits, Misfit> {
    // A delete has NULL in the columns that the source did not send, which says nothing about the row's values.
    let written =
        changes.writes.iter().map(|write| (changes.image_value(&write.image, index), write.op.has_new_values()));
    let removed = changes.removals.iter().map(|removal| (changes.value(removal.row, index), false));
    written.chain(removed).try_fold(Digits::default(), |all, (value, is_whole_row)| match value {
        Value::Text(text) => Ok(all.union(measure_text(column, Some(text), support)?)),
        Value::Null if is_whole_row => measure_text(column, None, support).map(|_| all),
        _ => Ok(all),
    })
}

/// Returns the digits that one value needs, if its column is a fitted decimal. `None` is NULL.
pub fn measure_text(column: &Column, text: Option<&str>, support: TypeSupport) -> Result<Digits, Misfit> {
    let digits_of = |number: &str| Digits::of(number).ok_or(Misfit::NotFinite);
    let (Some(element), Some(array)) = (column.stored_kind().element(), text) else {
        return match (text, column.stored) {
            (Some(number), Some(StoredType::Decimal(_))) => digits_of(number),
            (None, Some(StoredType::List(_) | StoredType::DecimalList(_))) if support.refuses_null_lists => {
                Err(Misfit::NullList)
            }
            _ => Ok(Digits::default()),
        };
    };
    let can_be_infinite = matches!(
        element,
        ColumnKind::Decimal { .. } | ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz
    );
    if !array_text::is_list(array) {
        return Err(Misfit::NotAList);
    }
    if can_be_infinite && (array.contains("NaN") || array.contains("nfinity")) {
        return Err(Misfit::NotFinite);
    }
    let is_fitted = column.fitted_decimal().is_some();
    let mut all = Digits::default();
    if is_fitted || support.refuses_null_elements && array.contains("NULL") {
        for element in array_text::elements(array).ok_or(Misfit::NotAList)? {
            match element {
                None if support.refuses_null_elements => return Err(Misfit::NullElement),
                Some(number) if is_fitted => all = all.union(digits_of(&number)?),
                _ => {}
            }
        }
    }
    Ok(all)
}
