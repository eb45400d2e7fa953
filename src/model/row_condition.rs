//! A condition on a table's rows that the source, every target and the worker can all evaluate, with the same result.
//! These types are stored in the File Zone and in targets.

use serde::{Deserialize, Serialize};

use super::{Column, ColumnId, ColumnKind, Error, Reason, Result, Table, Value};

/// Matches the rows that are in any of `ranges`, and in none of `except`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCondition {
    pub ranges: Vec<RowRange>,
    pub except: Vec<RowRange>,
}

/// The rows that pass all of these tests. With no tests, that is every row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowRange(pub Vec<ColumnTest>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnTest {
    pub column: ColumnId,
    pub values: ValueSet,
}

/// Its values are in PostgreSQL's text form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ValueSet {
    /// At least `from` and less than `to`, and never NULL. `None` is no limit.
    Between { from: Option<String>, to: Option<String> },
    /// `None` is NULL.
    OneOf(Vec<Option<String>>),
}

/// One comparison of a column, for [`RowCondition::to_sql`].
#[derive(Clone, Copy)]
pub enum Comparison<'a> {
    /// The operator, and the value in its text form.
    With(&'static str, &'a str),
    /// `IS NULL` or `IS NOT NULL`.
    Is(&'static str),
}

impl RowCondition {
    /// `compare` is given a column's index in `table`, and returns the SQL that compares it.
    pub fn to_sql(&self, table: &Table, compare: impl Fn(usize, Comparison) -> Result<String>) -> Result<String> {
        let test_sql = |test: &ColumnTest| {
            let (comparisons, operator) = match &test.values {
                ValueSet::Between { from, to } => {
                    let from =
                        from.as_deref().map_or(Comparison::Is("IS NOT NULL"), |from| Comparison::With(">=", from));
                    ([from].into_iter().chain(to.as_deref().map(|to| Comparison::With("<", to))).collect(), "AND")
                }
                ValueSet::OneOf(values) => {
                    let comparisons = values.iter().map(|value| match value {
                        Some(value) => Comparison::With("=", value),
                        None => Comparison::Is("IS NULL"),
                    });
                    (comparisons.collect::<Vec<_>>(), "OR")
                }
            };
            let index = test.index_in(table).ok_or_else(|| cannot_evaluate(table))?;
            join(comparisons.into_iter().map(|comparison| compare(index, comparison)), operator)
        };
        let any_of =
            |ranges: &[RowRange]| join(ranges.iter().map(|range| join(range.0.iter().map(test_sql), "AND")), "OR");
        if self.except.is_empty() {
            return any_of(&self.ranges);
        }
        // A test of a NULL is NULL, and so is its negation.
        Ok(format!("({} AND CASE WHEN {} THEN 1 ELSE 0 END = 0)", any_of(&self.ranges)?, any_of(&self.except)?))
    }

    pub fn matcher(&self, table: &Table) -> Result<RowMatcher> {
        let parse = |range: &RowRange| range.0.iter().map(|test| ParsedTest::new(test, table)).collect::<Option<_>>();
        let parse_all =
            |ranges: &[RowRange]| ranges.iter().map(parse).collect::<Option<_>>().ok_or_else(|| cannot_evaluate(table));
        Ok(RowMatcher { ranges: parse_all(&self.ranges)?, except: parse_all(&self.except)? })
    }

    pub fn may_overlap(&self, range: &RowRange, table: &Table) -> bool {
        self.ranges.iter().any(|own| own.may_overlap(range, table)) && !self.except.contains(range)
    }

    pub fn add(&mut self, range: RowRange) {
        if !self.ranges.contains(&range) {
            self.ranges.push(range);
        }
    }
}

impl RowRange {
    pub fn is_every_row(&self) -> bool {
        self.0.is_empty()
    }

    /// Leaves out the tests that cannot be evaluated on the table's rows, which can only add rows to the range.
    pub fn widened_for(&self, table: &Table) -> Self {
        Self(self.0.iter().filter(|test| ParsedTest::new(test, table).is_some()).cloned().collect())
    }

    /// False only if no row can be in both ranges.
    pub fn may_overlap(&self, other: &Self, table: &Table) -> bool {
        let parse = |range: &Self| Vec::from_iter(range.0.iter().filter_map(|test| ParsedTest::new(test, table)));
        let others = parse(other);
        !parse(self).iter().any(|own| others.iter().any(|other| own.excludes(other)))
    }
}

impl ColumnTest {
    /// `None` unless every change of the table carries the column's plain value. A delete has only the key's values.
    fn index_in(&self, table: &Table) -> Option<usize> {
        let is_in_every_change = table.key.is_empty() || table.key.contains(&self.column);
        let is_plain = !table.shaping.derived.contains_key(&self.column);
        table.column_index(self.column).filter(|_| is_in_every_change && is_plain)
    }
}

/// A [`RowCondition`] that is ready to test the rows of one table.
#[derive(Clone)]
pub struct RowMatcher {
    ranges: Vec<Vec<ParsedTest>>,
    except: Vec<Vec<ParsedTest>>,
}

impl RowMatcher {
    /// The indexes of the columns that it tests.
    pub fn columns(&self) -> Vec<usize> {
        let mut indexes: Vec<_> = self.ranges.iter().chain(&self.except).flatten().map(|test| test.index).collect();
        indexes.sort_unstable();
        indexes.dedup();
        indexes
    }

    /// `value` is given a column's index. It may return the text form of a value, for a target that stores it so.
    pub fn matches<'a>(&self, value: impl Fn(usize) -> Value<'a>) -> bool {
        let is_in = |range: &Vec<ParsedTest>| range.iter().all(|test| test.passes(value(test.index)));
        self.ranges.iter().any(is_in) && !self.except.iter().any(is_in)
    }
}

#[derive(Clone)]
struct ParsedTest {
    index: usize,
    kind: ColumnKind,
    values: ParsedValues,
}

#[derive(Clone)]
enum ParsedValues {
    Between(std::ops::Range<i128>),
    OneOf(Vec<Scalar>),
}

#[derive(Clone, PartialEq)]
enum Scalar {
    Null,
    Number(i128),
    Bytes(Vec<u8>),
}

impl ParsedTest {
    /// `None` if some target could disagree with the source about the test. Text has no order that they all share.
    fn new(test: &ColumnTest, table: &Table) -> Option<Self> {
        use ColumnKind::*;
        let index = test.index_in(table)?;
        let column: &Column = &table.columns[index];
        let kind = if column.is_text_of_decimal() { column.stored_kind() } else { column.kind };
        let parse =
            |text: &String| match Value::parse(kind, column.plain_number(text).as_bytes(), &mut Vec::new()).ok()? {
                Value::OutOfRange(_) => None,
                value => Scalar::of(kind, value),
            };
        let limit = |text: &Option<String>, unlimited| match text.as_ref().map(parse) {
            None => Some(unlimited),
            Some(Some(Scalar::Number(number))) => Some(number),
            Some(_) => None,
        };
        let is_ordered = matches!(kind, Int16 | Int32 | Int64 | Date | Timestamp | TimestampTz);
        let values = match &test.values {
            ValueSet::Between { from, to } if is_ordered => {
                ParsedValues::Between(limit(from, i128::MIN)?..limit(to, i128::MAX)?)
            }
            ValueSet::OneOf(values) if is_ordered || matches!(column.kind, Bool | Uuid | Text | Other) => {
                let values = values.iter().map(|value| value.as_ref().map_or(Some(Scalar::Null), parse));
                ParsedValues::OneOf(values.collect::<Option<_>>()?)
            }
            _ => return None,
        };
        Some(Self { index, kind, values })
    }

    fn passes(&self, value: Value) -> bool {
        Scalar::of(self.kind, value).is_some_and(|scalar| self.contains(&scalar))
    }

    fn contains(&self, scalar: &Scalar) -> bool {
        match &self.values {
            ParsedValues::Between(range) => matches!(scalar, Scalar::Number(number) if range.contains(number)),
            ParsedValues::OneOf(values) => values.contains(scalar),
        }
    }

    /// Whether no row can pass both tests.
    fn excludes(&self, other: &Self) -> bool {
        self.index == other.index
            && match (&self.values, &other.values) {
                (ParsedValues::Between(own), ParsedValues::Between(other)) => {
                    own.end <= other.start || other.end <= own.start
                }
                (ParsedValues::OneOf(values), _) => !values.iter().any(|value| other.contains(value)),
                (_, ParsedValues::OneOf(values)) => !values.iter().any(|value| self.contains(value)),
            }
    }
}

impl Scalar {
    fn of(kind: ColumnKind, value: Value) -> Option<Self> {
        Some(match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Number(value.into()),
            Value::Int16(value) => Self::Number(value.into()),
            Value::Int32(value) => Self::Number(value.into()),
            Value::Int64(value) => Self::Number(value.into()),
            // No limit is out of range, so these need only be beyond every limit, and within an unlimited range.
            Value::OutOfRange("-infinity") => Self::Number(i128::MIN),
            Value::OutOfRange(_) => Self::Number(i128::MAX - 1),
            Value::Bytes(bytes) => Self::Bytes(bytes.into()),
            Value::Text(text) if kind.is_text() => Self::Bytes(text.into()),
            Value::Text(text) => Self::of(kind, Value::parse(kind, text.as_bytes(), &mut Vec::new()).ok()?)?,
            Value::Decimal(digits) => Self::Number(digits),
            Value::Unchanged | Value::Float32(_) | Value::Float64(_) => return None,
        })
    }
}

fn join(conditions: impl Iterator<Item = Result<String>>, operator: &str) -> Result<String> {
    let conditions = conditions.collect::<Result<Vec<_>>>()?;
    Ok(match conditions.as_slice() {
        [] => if operator == "AND" { "1 = 1" } else { "1 = 0" }.into(),
        conditions => format!("({})", conditions.join(&format!(" {operator} "))),
    })
}

/// The error for a condition that cannot be evaluated in the target. The table then gets a whole new snapshot.
pub fn cannot_evaluate(table: &Table) -> Error {
    let cause = format!("{} in the target cannot tell the rows of its partitions apart", table.target);
    Error::new(Reason::TargetDiverged, cause, "Tailrace resyncs the table automatically.")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn between(column: ColumnId, from: &str, to: &str) -> ColumnTest {
        let limit = |text: &str| (!text.is_empty()).then(|| text.into());
        ColumnTest { column, values: ValueSet::Between { from: limit(from), to: limit(to) } }
    }

    fn one_of(column: ColumnId, values: &[Option<&str>]) -> ColumnTest {
        ColumnTest { column, values: ValueSet::OneOf(values.iter().map(|value| value.map(String::from)).collect()) }
    }

    fn any_of(ranges: Vec<RowRange>) -> RowCondition {
        RowCondition { ranges, except: Vec::new() }
    }

    fn table() -> Table {
        Table::sample(&[ColumnKind::Date, ColumnKind::Text, ColumnKind::Int32], 2)
    }

    #[test]
    fn a_range_has_its_start_but_not_its_end_and_never_null() {
        let matches = |test: &ColumnTest, value| {
            any_of(vec![RowRange(vec![test.clone()])]).matcher(&table()).unwrap().matches(|_| value)
        };
        let january = between(1, "1970-01-01", "1970-02-01");
        assert_eq!([-1, 0, 30, 31].map(|day| matches(&january, Value::Int32(day))), [false, true, true, false]);
        assert!(matches(&january, Value::Text("1970-01-31")) && !matches(&january, Value::OutOfRange("infinity")));
        let unlimited = between(1, "", "");
        assert!(["infinity", "-infinity"].iter().all(|text| matches(&unlimited, Value::OutOfRange(text))));
        assert!(!matches(&unlimited, Value::Null));
    }

    #[test]
    fn ranges_overlap_unless_one_column_tells_them_apart() {
        let overlap = |one: Vec<_>, other: Vec<_>| RowRange(one).may_overlap(&RowRange(other), &table());
        let month = |from, to| between(1, from, to);
        let (january, february) = (month("1970-01-01", "1970-02-01"), month("1970-02-01", "1970-03-01"));
        assert!(!overlap(vec![january.clone()], vec![february.clone()]));
        assert!(overlap(vec![month("", "1970-02-02")], vec![february.clone()]));
        assert!(overlap(vec![], vec![february]));
        let region = |name| one_of(2, &[Some(name)]);
        assert!(!overlap(vec![january.clone(), region("eu")], vec![january.clone(), region("us")]));
        assert!(overlap(vec![january], vec![region("us")]));
    }

    #[test]
    fn a_test_is_left_out_if_a_delete_or_a_target_could_not_pass_it() {
        let usable = one_of(2, &[Some("eu"), None]);
        let tests =
            vec![between(3, "1", "2"), between(2, "a", "b"), between(1, "1970-01-01", "infinity"), usable.clone()];
        assert_eq!(RowRange(tests).widened_for(&table()), RowRange(vec![usable]));
    }

    #[test]
    fn the_sql_keeps_its_meaning_inside_a_larger_condition() {
        let ranges = vec![
            RowRange(vec![between(1, "", "b"), one_of(2, &[Some("x"), None])]),
            RowRange(vec![between(1, "c", "")]),
        ];
        let sql = any_of(ranges).to_sql(&table(), |index, comparison| match comparison {
            Comparison::With(operator, value) => Ok(format!("c{index} {operator} {value}")),
            Comparison::Is(test) => Ok(format!("c{index} {test}")),
        });
        assert_eq!(sql.unwrap(), "(((c0 IS NOT NULL AND c0 < b) AND (c1 = x OR c1 IS NULL)) OR ((c0 >= c)))");
    }
}
