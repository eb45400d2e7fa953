//! The names that tables and columns get in the target. The same input always gives the same names.

use std::collections::{BTreeMap, HashSet};

use crate::model::{CalculatedColumn, Column, MAX_NAME_BYTES, Naming, TableName};

fn cut(name: &str, bytes: usize) -> &str {
    &name[..name.floor_char_boundary(bytes)]
}

/// The name, or else the first of `name_2`, `name_3`, ... that `take` accepts.
fn first_free(name: &str, mut take: impl FnMut(&str) -> bool) -> String {
    let (mut candidate, mut number) = (cut(name, MAX_NAME_BYTES).to_owned(), 1);
    while !take(&candidate) {
        number += 1;
        let suffix = format!("_{number}");
        candidate = format!("{}{suffix}", cut(name, MAX_NAME_BYTES - suffix.len()));
    }
    candidate
}

/// Fills in each `target` that the spec left open. A column keeps what it had in `earlier`, and one whose name needs no
/// change has the next pick.
pub fn name_columns(columns: &mut [Column], earlier: &[Column], calculated: &[CalculatedColumn], naming: Naming) {
    let given = columns.iter().map(|column| &column.target).chain(calculated.iter().map(|column| &column.target));
    let given = given.filter(|name| !name.is_empty()).map(|name| naming.comparable(name));
    let mut taken: HashSet<String> = Naming::reserved_columns().chain(given).collect();
    let claim = |(position, column): (usize, &Column)| {
        let cleaned = naming.clean(&column.name);
        let is_numbered = |name: &str| {
            name.rsplit_once('_').is_some_and(|(stem, number)| {
                number.parse::<u16>().is_ok() && stem == cut(&cleaned, MAX_NAME_BYTES - 1 - number.len())
            })
        };
        let kept =
            earlier.iter().find(|old| old.name == column.name && (old.target == cleaned || is_numbered(&old.target)));
        kept.map_or((1 + u8::from(cleaned != column.name), position, cleaned.clone()), |old| {
            (0, position, old.target.clone())
        })
    };
    let mut claims: Vec<_> =
        columns.iter().enumerate().filter(|(_, column)| column.target.is_empty()).map(claim).collect();
    claims.sort();
    for (_, position, name) in claims {
        columns[position].target = first_free(&name, |name| taken.insert(naming.comparable(name)));
    }
}

/// Target names for tables that have none yet, given as source name and the name asked for.
pub fn name_tables(
    new: &BTreeMap<TableName, TableName>,
    taken: HashSet<TableName>,
    naming: Naming,
) -> BTreeMap<TableName, TableName> {
    let alike = |schema: &str, name: &str| (naming.comparable(schema), naming.comparable(name));
    let mut taken: HashSet<_> = taken.iter().map(|table| alike(&table.schema, &table.name)).collect();
    let mut schemas = BTreeMap::<&TableName, HashSet<&str>>::new();
    for (source, asked) in new {
        schemas.entry(asked).or_default().insert(&source.schema);
    }
    let mut claims: Vec<_> = new
        .iter()
        .map(|(source, asked)| {
            let clashes = taken.contains(&alike(&asked.schema, &asked.name)) || schemas[asked].len() > 1;
            let name =
                if clashes { format!("{}_{}", naming.clean(&source.schema), asked.name) } else { asked.name.clone() };
            (clashes, name != source.name, source, &asked.schema, name)
        })
        .collect();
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
        assert_eq!(targets(&columns(&["a b", "a_b", "__lsn", "名前"], &[])), ["a_b_2", "a_b", "__lsn_2", "名前"]);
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
