//! The types in which lakes and warehouses store values that the File Zone holds as text.
//!
//! The zone cannot hold a `numeric` without a precision as a decimal, because no scale fits every value. So the loader
//! chooses a type for each such column from the values that it loads, and records it in [`Column::stored`]. That is
//! part of the table's checkpoint, so the choice is committed with the rows, and outlives the zone.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{
    Column, ColumnKind, Connector, Digits, FileFormat, LakeFormat, MAX_PRECISION, Table, TypeMapping, Value,
    warehouse::Vendor,
};

/// The largest scale that every target supports.
const MAX_SCALE: u8 = 37;
/// A chosen scale leaves at least this many unused digits on each side of the point, if it can.
const SPARE_DIGITS: u8 = 3;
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

/// A decimal of 38 digits whose scale follows the data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FittedDecimal {
    pub scale: u8,
    /// No value in the column has more digits than this. So any scale that fits these changes no value.
    pub used: Digits,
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

/// Which of the [`StoredType`]s a target has.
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

impl FittedDecimal {
    /// Chooses a scale for values with these digits. `None` if they do not fit one decimal.
    pub fn choose(used: Digits, usual_scale: u8) -> Option<Self> {
        let spare = MAX_PRECISION.checked_sub(used.whole.saturating_add(used.fraction))?;
        let with_room = Digits { whole: used.whole + SPARE_DIGITS, fraction: used.fraction + SPARE_DIGITS };
        let roomy = [usual_scale, 9, 18, 24].into_iter().find(|&scale| Self { scale, used }.holds(with_room));
        let scale = roomy.unwrap_or((used.fraction + spare / 2).min(MAX_SCALE));
        Some(Self { scale, used }).filter(|chosen| chosen.holds(used))
    }

    pub fn holds(self, digits: Digits) -> bool {
        digits.fraction <= self.scale && digits.whole <= MAX_PRECISION.saturating_sub(self.scale)
    }

    /// Makes room for more values. The scale changes only if it must.
    pub fn including(self, digits: Digits, usual_scale: u8) -> Option<Self> {
        let used = self.used.union(digits);
        if self.holds(used) { Some(Self { used, ..self }) } else { Self::choose(used, usual_scale) }
    }

    fn kind(self) -> ColumnKind {
        ColumnKind::Decimal { precision: MAX_PRECISION, scale: self.scale }
    }
}

impl Digits {
    /// Counts the digits that a number in PostgreSQL's text form needs. `None` for NaN and the infinities.
    pub fn of(number: &str) -> Option<Self> {
        let number = number.strip_prefix('-').unwrap_or(number);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let count = |digits: &str| u8::try_from(digits.len()).unwrap_or(u8::MAX);
        whole.starts_with(|first: char| first.is_ascii_digit()).then(|| Self {
            whole: count(whole.trim_start_matches('0')),
            fraction: count(fraction.trim_end_matches('0')),
        })
    }

    pub fn union(self, other: Self) -> Self {
        Self { whole: self.whole.max(other.whole), fraction: self.fraction.max(other.fraction) }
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

    fn scale_for(numbers: &[&str]) -> Option<u8> {
        let used = numbers
            .iter()
            .map(|number| Digits::of(number))
            .try_fold(Digits::default(), |all, one| Some(all.union(one?)));
        FittedDecimal::choose(used?, 9).map(|chosen| chosen.scale)
    }

    #[test]
    fn a_scale_fits_the_data_and_leaves_room() {
        assert_eq!(scale_for(&[]), Some(9));
        assert_eq!(scale_for(&["-1364.52", "0.500000000000000000000000"]), Some(9));
        assert_eq!(scale_for(&["0.12345678"]), Some(18));
        assert_eq!(scale_for(&["0.33333333333333333333", "1000000"]), Some(24));
        assert_eq!(scale_for(&[&"9".repeat(32)]), Some(3));
        assert_eq!(scale_for(&[&"9".repeat(38)]), Some(0));
        for unfit in ["NaN", "-Infinity", &"9".repeat(39), &"9".repeat(300), &format!("0.{}", "1".repeat(38))] {
            assert_eq!(scale_for(&[unfit]), None, "{unfit}");
        }
        assert_eq!(scale_for(&[&"9".repeat(30), "0.123456789"]), None);
    }

    #[test]
    fn a_scale_that_is_widened_still_holds_the_earlier_values() {
        let all = (0..=40).flat_map(|whole| (0..=40).map(move |fraction| Digits { whole, fraction }));
        let earlier = FittedDecimal::choose(Digits { whole: 12, fraction: 4 }, 9).unwrap();
        for digits in all {
            let used = digits.union(earlier.used);
            match earlier.including(digits, 9) {
                Some(later) => assert!(later.holds(used) && (later.scale == 9 || !earlier.holds(used)), "{digits:?}"),
                None => assert!(used.whole + used.fraction > 38, "{digits:?}"),
            }
        }
    }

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
