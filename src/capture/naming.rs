//! Chooses the names of tables and columns in the target. The same input always gives the same names.

use std::collections::{BTreeMap, HashSet};

use crate::model::{CalculatedColumn, Column, MAX_NAME_BYTES, Naming, TableName};

fn truncate(name: &str, bytes: usize) -> &str {
    &name[..name.floor_char_boundary(bytes)]
}

/// Returns the first of `name`, `name_2`, `name_3`, ... that `take` accepts.
fn first_free(name: &str, mut take: impl FnMut(&str) -> bool) -> String {
    let (mut candidate, mut number) = (truncate(name, MAX_NAME_BYTES).to_owned(), 1);
    while !take(&candidate) {
        number += 1;
        let suffix = format!("_{number}");
        candidate = format!("{}{suffix}", truncate(name, MAX_NAME_BYTES - suffix.len()));
    }
    candidate
}

/// When columns want the same name, the first of these gets it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    AlreadyHasIt,
    SameAsInSource,
    Cleaned,
}

/// Fills in each `target` that the spec left open. A column keeps the name that it had in `earlier`.
pub fn name_columns(columns: &mut [Column], earlier: &[Column], calculated: &[CalculatedColumn], naming: Naming) {
    let given = columns.iter().map(|column| &column.target).chain(calculated.iter().map(|column| &column.target));
    let given = given.filter(|name| !name.is_empty()).map(|name| naming.comparison_key(name));
    let mut taken: HashSet<String> = Naming::reserved_columns().chain(given).collect();
    let claim = |(index, column): (usize, &Column)| {
        let cleaned = naming.sanitize(&column.name);
        let is_numbered = |name: &str| {
            name.rsplit_once('_').is_some_and(|(stem, number)| {
                number.parse::<u16>().is_ok() && stem == truncate(&cleaned, MAX_NAME_BYTES - 1 - number.len())
            })
        };
        let kept =
            earlier.iter().find(|old| old.name == column.name && (old.target == cleaned || is_numbered(&old.target)));
        match kept {
            Some(old) => (Precedence::AlreadyHasIt, index, old.target.clone()),
            None if cleaned == column.name => (Precedence::SameAsInSource, index, cleaned),
            None => (Precedence::Cleaned, index, cleaned),
        }
    };
    let mut claims: Vec<_> =
        columns.iter().enumerate().filter(|(_, column)| column.target.is_empty()).map(claim).collect();
    claims.sort();
    for (_, index, name) in claims {
        columns[index].target = first_free(&name, |name| taken.insert(naming.comparison_key(name)));
    }
}

/// Names the tables in `new`, which maps each source name to the requested one. A name that clashes is prefixed with
/// the table's source schema.
pub fn name_tables(
    new: &BTreeMap<TableName, TableName>,
    taken: HashSet<TableName>,
    naming: Naming,
) -> BTreeMap<TableName, TableName> {
    let alike = |schema: &str, name: &str| (naming.comparison_key(schema), naming.comparison_key(name));
    let mut taken: HashSet<_> = taken.iter().map(|table| alike(&table.schema, &table.name)).collect();
    let mut schemas = BTreeMap::<&TableName, HashSet<&str>>::new();
    for (source, requested) in new {
        schemas.entry(requested).or_default().insert(&source.schema);
    }
    let mut claims: Vec<_> = new
        .iter()
        .map(|(source, requested)| {
            let clashes = taken.contains(&alike(&requested.schema, &requested.name)) || schemas[requested].len() > 1;
            let name = if clashes {
                format!("{}_{}", naming.sanitize(&source.schema), requested.name)
            } else {
                requested.name.clone()
            };
            (clashes, name != source.name, source, &requested.schema, name)
        })
        .collect();
    // Tables that need no prefix choose first, and among them those that keep their source name.
    claims.sort();
    let settle = |(_, _, source, schema, name): (_, _, &TableName, &String, String)| {
        (source.clone(), TableName::new(schema, first_free(&name, |name| taken.insert(alike(schema, name)))))
    };
    claims.into_iter().map(settle).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn columns(names: &[&str], earlier: &[Column]) -> Vec<Column> {
        let mut columns: Vec<_> = (1..).zip(names).map(|(id, name)| Column::text(id, name)).collect();
        name_columns(&mut columns, earlier, &[], Naming::default());
        columns
    }

    fn targets(columns: &[Column]) -> Vec<&str> {
        columns.iter().map(|column| column.target.as_str()).collect()
    }

    #[test]
    fn clashing_columns_are_numbered_and_keep_their_names() {
        assert_eq!(targets(&columns(&["a b", "a_b", "__op", "名前"], &[])), ["a_b_2", "a_b", "__op_2", "名前"]);
        assert_eq!(targets(&columns(&["a b", "a_b"], &columns(&["a b"], &[]))), ["a_b", "a_b_2"]);
    }

    #[test]
    fn a_numbered_name_still_fits() {
        let stem = "é".repeat(31);
        let named = columns(&[&format!("{stem}-"), &format!("{stem}+")], &[]);
        assert_eq!(named[1].target, format!("{}_2", "é".repeat(30)));
    }

    #[test]
    fn tables_that_would_share_a_name_get_their_schema() {
        let name = |schema: &str, table: &str| (TableName::new(schema, table), TableName::new("t", table));
        let new = [name("a", "items"), name("b", "items"), name("c", "a_items"), name("c", "old")];
        let named = name_tables(&new.into(), [TableName::new("t", "old")].into(), Naming::default());
        assert_eq!(
            named.values().map(|target| &target.name).collect::<Vec<_>>(),
            ["a_items_2", "b_items", "a_items", "c_old"]
        );
    }
}
