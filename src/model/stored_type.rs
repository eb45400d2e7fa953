//! The types in which lakes and warehouses store values that the File Zone holds as text.
//!
//! The zone cannot hold a `numeric` without a precision as a decimal, because no scale fits every value. So the loader
//! chooses a type for each such column from the values that it loads, and records it in [`Column::stored`]. That is
//! part of the table's checkpoint, so the choice is committed with the rows, and outlives the zone.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Column, ColumnKind, Digits, FittedDecimal, MAX_PRECISION, Table, TypeMapping, TypeSupport, Value};

/// `money` is a 64-bit integer.
const MONEY_PRECISION: u8 = 19;
/// The fraction digits of `money` in most locales, and in the one that Tailrace reads it in.
pub const USUAL_MONEY_SCALE: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StoredType {
    Decimal(FittedDecimal),
    DecimalList(FittedDecimal),
    Money {
        scale: u8,
    },
    List(Element),
    /// The target's own type for JSON. Unlike the others, capture sets it, because changing it needs a resync.
    NativeJson,
    /// Text until the table's next snapshot, because a value that had to be loaded fitted nothing else.
    Text,
}

/// The kind of the elements of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Element {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal { precision: u8, scale: u8 },
    Date,
    Timestamp,
    TimestampTz,
    Bytes,
    Text,
}

impl StoredType {
    pub fn kind(self) -> ColumnKind {
        match self {
            Self::Decimal(decimal) => decimal.kind(),
            Self::DecimalList(decimal) => ColumnKind::list_of(decimal.kind()),
            Self::Money { scale } => ColumnKind::Decimal { precision: MONEY_PRECISION, scale },
            Self::List(element) => ColumnKind::List(element),
            Self::NativeJson => ColumnKind::NativeJson,
            Self::Text => ColumnKind::Text,
        }
    }
}

impl Element {
    pub fn kind(self) -> ColumnKind {
        match self {
            Self::Bool => ColumnKind::Bool,
            Self::Int16 => ColumnKind::Int16,
            Self::Int32 => ColumnKind::Int32,
            Self::Int64 => ColumnKind::Int64,
            Self::Float32 => ColumnKind::Float32,
            Self::Float64 => ColumnKind::Float64,
            Self::Decimal { precision, scale } => ColumnKind::Decimal { precision, scale },
            Self::Date => ColumnKind::Date,
            Self::Timestamp => ColumnKind::Timestamp,
            Self::TimestampTz => ColumnKind::TimestampTz,
            Self::Bytes => ColumnKind::Bytes,
            Self::Text => ColumnKind::Text,
        }
    }

    /// Any kind that is not an element's is stored in its text form.
    fn of(kind: ColumnKind) -> Self {
        match kind {
            ColumnKind::Bool => Self::Bool,
            ColumnKind::Int16 => Self::Int16,
            ColumnKind::Int32 => Self::Int32,
            ColumnKind::Int64 => Self::Int64,
            ColumnKind::Float32 => Self::Float32,
            ColumnKind::Float64 => Self::Float64,
            ColumnKind::Decimal { precision, scale } => Self::Decimal { precision, scale },
            ColumnKind::Date => Self::Date,
            ColumnKind::Timestamp => Self::Timestamp,
            ColumnKind::TimestampTz => Self::TimestampTz,
            ColumnKind::Bytes => Self::Bytes,
            _ => Self::Text,
        }
    }

    /// Takes a canonical type. `None` for a `numeric` whose declaration fits no decimal.
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "boolean" => Self::Bool,
            "smallint" => Self::Int16,
            "integer" => Self::Int32,
            "bigint" => Self::Int64,
            "real" => Self::Float32,
            "double precision" => Self::Float64,
            "date" => Self::Date,
            "bytea" => Self::Bytes,
            _ if name.starts_with("timestamp") && name.ends_with("without time zone") => Self::Timestamp,
            _ if name.starts_with("timestamp") => Self::TimestampTz,
            _ if name.starts_with("numeric") => {
                let (precision, scale) = name.strip_prefix("numeric(")?.strip_suffix(')')?.split_once(',')?;
                let (precision, scale) = (precision.parse().ok()?, scale.parse().ok()?);
                (precision <= MAX_PRECISION && scale <= precision).then_some(Self::Decimal { precision, scale })?
            }
            _ => Self::Text,
        })
    }
}

impl ColumnKind {
    pub fn list_of(element: ColumnKind) -> Self {
        Self::List(Element::of(element))
    }

    /// The kind of a list's elements. `None` if this is not a list.
    pub fn element(self) -> Option<ColumnKind> {
        if let Self::List(element) = self { Some(element.kind()) } else { None }
    }

    /// The kind of a list's elements, or this kind itself if it is not a list.
    pub fn scalar_kind(self) -> ColumnKind {
        self.element().unwrap_or(self)
    }

    /// Whether this is a list or native JSON, which not every target can compare, sort or partition by.
    pub fn is_nested(self) -> bool {
        matches!(self, Self::List(_) | Self::NativeJson)
    }
}

impl Column {
    /// The kind in which the column is stored, before a target replaces the kinds that it lacks.
    pub fn stored_kind(&self) -> ColumnKind {
        self.stored.map_or(self.kind, StoredType::kind)
    }

    pub fn fitted_decimal(&self) -> Option<FittedDecimal> {
        match self.stored? {
            StoredType::Decimal(decimal) | StoredType::DecimalList(decimal) => Some(decimal),
            _ => None,
        }
    }

    pub fn set_fitted_decimal(&mut self, decimal: FittedDecimal) {
        let is_list = self.canonical_type.ends_with(']');
        self.stored = Some(if is_list { StoredType::DecimalList(decimal) } else { StoredType::Decimal(decimal) });
    }

    /// Whether this is a fitted decimal, and `kind` is an exact number, or both are lists of those. The loader has then
    /// made sure that the scale fits every value that the target has in the column.
    pub fn is_refitted_from(&self, kind: ColumnKind) -> bool {
        match (self.stored, kind.element()) {
            (Some(StoredType::Decimal(_)), None) => kind.digits().is_some(),
            (Some(StoredType::DecimalList(_)), Some(element)) => element.digits().is_some(),
            _ => false,
        }
    }

    /// Whether the zone holds the column's values as text, and the target as decimals.
    pub fn is_text_of_decimal(&self) -> bool {
        self.kind.is_text() && matches!(self.stored, Some(StoredType::Decimal(_) | StoredType::Money { .. }))
    }

    /// For a column that is stored as a decimal, returns a value as a plain number. Equal numbers get the same text,
    /// because they are the same key in the target. Any other value is returned as it is.
    pub fn plain_number<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.stored {
            Some(StoredType::Decimal(_)) if text.contains('.') => {
                text.trim_end_matches('0').trim_end_matches('.').into()
            }
            // The source prints the amount in its smallest unit as if that were cents, such as `-$1,234.50`.
            Some(StoredType::Money { scale }) if text.contains('$') => {
                let digits = text.chars().filter_map(|digit| digit.to_digit(10));
                let units = digits.fold(0_i128, |sum, digit| sum.saturating_mul(10).saturating_add(digit.into()));
                let mut number = String::new();
                let value = Value::Decimal(if text.contains(['-', '(']) { -units } else { units });
                value.print(ColumnKind::Decimal { precision: MONEY_PRECISION, scale }, &mut number);
                number.into()
            }
            _ => text.into(),
        }
    }

    /// Converts a value that the target printed to text that the source reads as that same value.
    pub fn for_source(&self, text: &str) -> String {
        let Some(money @ StoredType::Money { .. }) = self.stored else { return text.into() };
        let (mut scratch, mut as_cents) = (Vec::new(), String::new());
        let Ok(units) = Value::parse(money.kind(), text.as_bytes(), &mut scratch) else { return text.into() };
        units.print(StoredType::Money { scale: USUAL_MONEY_SCALE }.kind(), &mut as_cents);
        as_cents
    }
}

impl Table {
    /// Returns the type that a column gets in a new table, before any of its values are known.
    pub fn default_stored_type(&self, column: &Column, support: TypeSupport) -> Option<StoredType> {
        if column.kind != ColumnKind::Other || self.mapping_of(column) != TypeMapping::Native {
            return column.stored.filter(|stored| *stored == StoredType::NativeJson);
        }
        let unused = FittedDecimal { scale: support.usual_scale?, used: Digits::default() };
        match column.canonical_type.strip_suffix("[]") {
            // The elements of a `box[]` are not separated by commas.
            Some(element) if !support.lists || element == "box" || self.finds_rows_by(column) => None,
            Some(element) => Some(Element::named(element).map_or(StoredType::DecimalList(unused), StoredType::List)),
            None if column.canonical_type == "money" => {
                Some(StoredType::Money { scale: column.money_scale.unwrap_or(USUAL_MONEY_SCALE) })
            }
            None => column.is_numeric().then_some(StoredType::Decimal(unused)),
        }
    }

    /// Gives the target's JSON type to the JSON columns that can have it.
    pub fn use_native_json(&mut self) {
        for index in 0..self.columns.len() {
            let column = &self.columns[index];
            if matches!(column.kind, ColumnKind::Json | ColumnKind::Jsonb) && !self.finds_rows_by(column) {
                self.columns[index].stored = Some(StoredType::NativeJson);
            }
        }
    }

    /// Whether the two tables have the same columns in the target, although their decimals may hold other values.
    pub fn equals_but_for_used_digits(&self, other: &Table) -> bool {
        let without_digits = |table: &Table| {
            let mut table = table.clone();
            for column in &mut table.columns {
                if let Some(decimal) = column.fitted_decimal() {
                    column.set_fitted_decimal(FittedDecimal { used: Digits::default(), ..decimal });
                }
            }
            table
        };
        self == other || without_digits(self) == without_digits(other)
    }

    /// Whether the column is in the key or in the layout.
    fn finds_rows_by(&self, column: &Column) -> bool {
        self.key.contains(&column.id)
            || self.layout.columns().any(|name| [&column.name, &column.target].contains(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn money_has_the_fraction_digits_of_its_locale() {
        for (scale, printed, number) in [
            (2, "-$92,233,720,368,547,758.08", "-92233720368547758.08"),
            (2, "$0.05", "0.05"),
            (0, "$10.00", "1000"),
            (3, "$12.34", "1.234"),
            (3, "1.234", "1.234"),
        ] {
            let column = Column { stored: Some(StoredType::Money { scale }), ..Column::text(1, "") };
            assert_eq!(column.plain_number(printed), number);
            assert!(
                !printed.contains('$') || column.for_source(number) == printed.replace(['$', ','], ""),
                "{printed}"
            );
        }
    }
}
