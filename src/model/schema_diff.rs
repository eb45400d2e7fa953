//! Compares the columns of two versions of a table, and says which changes of type are widenings.

use serde::{Deserialize, Serialize};

use super::{Column, ColumnKind, StoredType, Table};

/// The most digits that a [`ColumnKind::Decimal`] can have.
pub const MAX_PRECISION: u8 = 38;

/// How the columns of `earlier` relate to those of `later`, a later version of the same table.
///
/// - A column keeps its identity through a rename, as [`Table::matching_column`] defines. A column that was dropped and
///   added again under its old name counts as one dropped column and one added column.
/// - A column that the source dropped but the target keeps (see [`Column::is_dropped`]) is still a column of the table.
///   So it has a successor, and is not among the [`SchemaDiff::dropped`] ones.
/// - Metadata columns and columns that the target calculates are not compared.
///
/// A diff only borrows the two tables and compares them on demand, so it costs nothing to create.
#[derive(Clone, Copy)]
pub struct SchemaDiff<'a> {
    earlier: &'a Table,
    later: &'a Table,
}

/// The two versions of a column that both tables have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ColumnPair<'a> {
    pub earlier: &'a Column,
    pub later: &'a Column,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypeChange {
    Unchanged,
    /// Every value of the earlier type converts to the later one with nothing lost.
    Widened,
    /// Some value of the earlier type may not convert, or may change.
    Retyped,
}

impl<'a> SchemaDiff<'a> {
    pub fn between(earlier: &'a Table, later: &'a Table) -> Self {
        Self { earlier, later }
    }

    /// Returns the earlier version of a column of the later table, or `None` if the column was added.
    pub fn predecessor(self, column: &Column) -> Option<&'a Column> {
        self.earlier.matching_column(self.later, column)
    }

    /// Returns the later version of a column of the earlier table, or `None` if the column was dropped.
    pub fn successor(self, column: &Column) -> Option<&'a Column> {
        self.later.matching_column(self.earlier, column)
    }

    /// Returns the columns that only the later table has, in its order.
    pub fn added(self) -> impl Iterator<Item = &'a Column> {
        self.later.columns.iter().filter(move |column| self.predecessor(column).is_none())
    }

    /// Returns the columns that only the earlier table has, in its order.
    pub fn dropped(self) -> impl Iterator<Item = &'a Column> {
        self.earlier.columns.iter().filter(move |column| self.successor(column).is_none())
    }

    /// Returns the columns that both tables have, changed or not, in the order of the earlier table.
    pub fn common(self) -> impl Iterator<Item = ColumnPair<'a>> {
        self.earlier.columns.iter().filter_map(move |column| self.pair(column))
    }

    /// Returns a column of the earlier table together with its successor.
    pub fn pair(self, earlier: &'a Column) -> Option<ColumnPair<'a>> {
        Some(ColumnPair { earlier, later: self.successor(earlier)? })
    }

    /// Returns the columns whose name in the target changed, because of the source or of a rule.
    pub fn renamed(self) -> impl Iterator<Item = ColumnPair<'a>> {
        self.common().filter(|pair| pair.earlier.target != pair.later.target)
    }

    /// Returns the columns whose type changed in a way that is not a widening.
    pub fn retyped(self) -> impl Iterator<Item = ColumnPair<'a>> {
        self.common().filter(|pair| pair.type_change() == TypeChange::Retyped)
    }

    /// Whether the rule that casts, hashes or calculates a column of the later table has changed.
    pub fn changes_derivation_of(self, column: &Column) -> bool {
        self.earlier.shaping.derived.get(&column.id) != self.later.shaping.derived.get(&column.id)
    }
}

impl ColumnPair<'_> {
    pub fn type_change(self) -> TypeChange {
        let Self { earlier, later } = self;
        if self.changes_stored_form() {
            TypeChange::Retyped
        } else if later.kind == earlier.kind && later.canonical_type == earlier.canonical_type {
            TypeChange::Unchanged
        } else if is_widening(earlier, later) {
            TypeChange::Widened
        } else {
            TypeChange::Retyped
        }
    }

    /// Whether a lake or a warehouse could not convert what it has stored, whatever the source's types are.
    fn changes_stored_form(self) -> bool {
        let Self { earlier, later } = self;
        let (from, to) = (earlier.stored_kind(), later.stored_kind());
        let is_text = matches!(later.stored, None | Some(StoredType::NativeJson | StoredType::Text));
        !is_text && !to.holds(from) && !later.is_refitted_from(from)
    }
}

/// Extends [`ColumnKind::holds`] with what only the canonical type shows, such as a length or a precision.
fn is_widening(earlier: &Column, later: &Column) -> bool {
    let later_type = later.canonical_type.as_str();
    match (earlier.kind, later.kind) {
        (ColumnKind::Text, ColumnKind::Text) if later_type.starts_with("character varying(") => {
            type_modifier(earlier).is_some() && type_modifier(later) >= type_modifier(earlier)
        }
        (_, ColumnKind::Text | ColumnKind::Other) if ["text", "character varying"].contains(&later_type) => true,
        (narrow, ColumnKind::Other) if later_type == "numeric" => narrow.digits().is_some(),
        (ColumnKind::Timestamp, ColumnKind::TimestampTz) => type_modifier(later).is_none(),
        (narrow, wide) if narrow == wide => {
            matches!(wide, ColumnKind::Time | ColumnKind::Timestamp | ColumnKind::TimestampTz)
                && type_modifier(later).is_none()
        }
        (narrow, wide) => wide.holds(narrow),
    }
}

/// Returns the 3 of `character varying(3)`.
fn type_modifier(column: &Column) -> Option<u32> {
    column.canonical_type.split(['(', ')']).nth(1)?.parse().ok()
}

impl ColumnKind {
    /// Whether this is the same kind as `narrow`, or a kind of number that holds all of its values.
    ///
    /// This is the whole rule for a widening in lakes and warehouses, whose columns have a kind and no canonical type.
    pub fn holds(self, narrow: ColumnKind) -> bool {
        if let Some((wide, narrow)) = self.element().zip(narrow.element()) {
            return wide.holds(narrow);
        }
        match (self.digits(), narrow.digits()) {
            _ if self == narrow => true,
            (Some(wide), Some(narrow)) if self.is_decimal() => {
                wide.whole >= narrow.whole && wide.fraction >= narrow.fraction
            }
            // An integer does not hold every number that has as many digits as its largest value.
            (Some(wide), Some(narrow)) => wide.whole > narrow.whole && narrow.fraction == 0,
            _ => self == ColumnKind::Float64 && narrow == ColumnKind::Float32,
        }
    }

    /// Returns a kind that [holds](Self::holds) both, for a column that the members of a `mergeInto` share.
    pub fn common_kind(self, other: ColumnKind) -> Option<ColumnKind> {
        if let Some((one, another)) = self.element().zip(other.element()) {
            return one.common_kind(another).map(Self::list_of);
        }
        if let Some((one, another)) = self.digits().zip(other.digits())
            && self != other
            && (self.is_decimal() || other.is_decimal())
        {
            let scale = one.fraction.max(another.fraction);
            let precision = one.whole.max(another.whole) + scale;
            return (precision <= MAX_PRECISION).then_some(ColumnKind::Decimal { precision, scale });
        }
        [self, other].into_iter().find(|kind| kind.holds(self) && kind.holds(other))
    }

    fn is_decimal(self) -> bool {
        matches!(self, ColumnKind::Decimal { .. })
    }

    /// Returns `None` unless this is an exact number.
    pub fn digits(self) -> Option<Digits> {
        let (whole, fraction) = match self {
            ColumnKind::Int16 => (5, 0),
            ColumnKind::Int32 => (10, 0),
            ColumnKind::Int64 => (19, 0),
            ColumnKind::Decimal { precision, scale } => (precision.saturating_sub(scale), scale),
            _ => return None,
        };
        Some(Digits { whole, fraction })
    }
}

/// How many digits an exact number can have before its decimal point, and how many after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digits {
    pub whole: u8,
    pub fraction: u8,
}

/// Does the work of [`ColumnKind::common_kind`] for a target that stores canonical types.
///
/// Two different types give a type with no length or precision, so that a further member needs no further change.
pub fn common_canonical_type<'a>(one: &'a str, other: &'a str) -> Option<&'a str> {
    /// Each goes from the narrowest type to the widest.
    const FAMILIES: [&[&str]; 3] =
        [&["smallint", "integer", "bigint", "numeric"], &["real", "double precision"], &["character varying", "text"]];
    if one == other {
        return Some(one);
    }
    if one.ends_with(']') || other.ends_with(']') {
        return None;
    }
    FAMILIES.into_iter().find_map(|family| {
        let rank = |name: &str| family.iter().position(|plain| name.split('(').next() == Some(plain));
        Some(family[rank(one)?.max(rank(other)?)])
    })
}

#[cfg(test)]
mod tests {
    use super::{ColumnKind::*, *};

    fn decimal(precision: u8, scale: u8) -> ColumnKind {
        Decimal { precision, scale }
    }

    fn describe(diff: SchemaDiff) -> String {
        let added = diff.added().map(|column| format!("added {}", column.target));
        let dropped = diff.dropped().map(|column| format!("dropped {}", column.target));
        let renamed = diff.renamed().map(|pair| format!("{} to {}", pair.earlier.target, pair.later.target));
        let retyped = diff.retyped().map(|pair| format!("retyped {}", pair.later.target));
        added.chain(dropped).chain(renamed).chain(retyped).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn columns_match_by_id_within_a_source_table_and_by_name_across_two() {
        type Edit = fn(&mut Table);
        let cases: [(Edit, &str); 7] = [
            (|_| {}, ""),
            (|table| table.columns.truncate(2), "dropped c3"),
            (|table| table.columns[2].target = "note".into(), "c3 to note"),
            (|table| table.columns[2].id = 4, "added c3, dropped c3"),
            (|table| table.columns[1].kind = Int64, ""),
            (|table| table.columns[1].kind = Int16, "retyped c2"),
            (
                |table| {
                    table.source_id = 2;
                    table.generation.0 = 3;
                    table.columns[2].id = 4;
                },
                "",
            ),
        ];
        let earlier = Table::sample(&[Int32, Int32, Text], 1);
        for (number, (edit, expected)) in cases.into_iter().enumerate() {
            let mut later = earlier.clone();
            edit(&mut later);
            assert_eq!(describe(SchemaDiff::between(&earlier, &later)), expected, "case {number}");
        }
    }

    #[test]
    fn only_a_type_that_loses_nothing_is_a_widening() {
        let column =
            |(kind, name): (ColumnKind, &str)| Column { kind, canonical_type: name.into(), ..Column::text(1, "") };
        let ladders = [
            [(Int32, "integer"), (decimal(12, 2), "numeric(12,2)"), (Other, "numeric")],
            [(Text, "character varying(3)"), (Text, "character varying(10)"), (Text, "text")],
            [(decimal(6, 2), "numeric(6,2)"), (decimal(8, 4), "numeric(8,4)"), (Text, "text")],
            [(Time, "time(0) without time zone"), (Time, "time without time zone"), (Text, "text")],
        ];
        for ladder in ladders.map(|ladder| ladder.map(column)) {
            for (from, earlier) in ladder.iter().enumerate() {
                for (to, later) in ladder.iter().enumerate() {
                    let expected = match to.cmp(&from) {
                        std::cmp::Ordering::Less => TypeChange::Retyped,
                        std::cmp::Ordering::Equal => TypeChange::Unchanged,
                        std::cmp::Ordering::Greater => TypeChange::Widened,
                    };
                    assert_eq!(ColumnPair { earlier, later }.type_change(), expected, "{earlier:?} to {later:?}");
                }
            }
        }
    }

    #[test]
    fn a_common_kind_holds_both_kinds() {
        let cases = [
            (Date, Date, Some(Date)),
            (Int16, Int64, Some(Int64)),
            (Float32, Float64, Some(Float64)),
            (Int32, decimal(5, 0), Some(decimal(10, 0))),
            (decimal(10, 2), decimal(6, 4), Some(decimal(12, 4))),
            (decimal(38, 0), decimal(6, 4), None),
            (Int32, Float64, None),
            (Int32, Text, None),
        ];
        for (one, other, expected) in cases {
            assert_eq!(one.common_kind(other), expected, "{one:?} and {other:?}");
            assert_eq!(other.common_kind(one), expected, "{other:?} and {one:?}");
            assert!(expected.is_none_or(|common| common.holds(one) && common.holds(other)));
        }
    }

    #[test]
    fn a_common_canonical_type_changes_no_value() {
        let cases = [
            ("bigint", "smallint", Some("bigint")),
            ("numeric(10,2)", "numeric(12,4)", Some("numeric")),
            ("character varying(3)", "character varying(9)", Some("character varying")),
            ("integer", "text", None),
            ("numeric(3,1)[]", "numeric", None),
        ];
        for (one, other, expected) in cases {
            assert_eq!(common_canonical_type(one, other), expected, "{one} and {other}");
        }
    }
}
