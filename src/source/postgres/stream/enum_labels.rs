//! Checks streamed enum values against the labels in the catalog. No I/O.
//!
//! The stream prints a label with the name that it had when the row was written. If a label is added and renamed
//! between two discoveries, only this check notices.

use hashbrown::HashSet;

use super::pgoutput::Datum;
use crate::model::{Attribute, LabelLocation};

pub struct Labels(Vec<EnumColumn>);

struct EnumColumn {
    tuple_index: usize,
    is_array: bool,
    labels: HashSet<Vec<u8>>,
}

impl Labels {
    pub fn new<'a>(columns: impl Iterator<Item = (usize, &'a Attribute)>) -> Self {
        let checked =
            columns.filter(|(_, column)| !column.labels.is_empty() && column.label_location != LabelLocation::Nested);
        let entry = |(tuple_index, column): (usize, &Attribute)| EnumColumn {
            tuple_index,
            is_array: column.label_location == LabelLocation::ArrayElements,
            labels: column.labels.iter().map(|label| label.name.clone().into_bytes()).collect(),
        };
        Self(checked.map(entry).collect())
    }

    pub fn are_known_in(&self, row: &[Datum]) -> bool {
        self.0.iter().all(|EnumColumn { tuple_index, is_array, labels }| match row.get(*tuple_index) {
            Some(Datum::Text(text)) if *is_array => elements(text).iter().all(|element| labels.contains(element)),
            Some(Datum::Text(text)) => labels.contains(*text),
            _ => true,
        })
    }
}

/// Parses the text form of an array, and returns the elements that are not NULL.
fn elements(array: &[u8]) -> Vec<Vec<u8>> {
    // Bounds such as `[0:1]=` may come first.
    let mut bytes = array.iter().copied().skip_while(|&byte| byte != b'{');
    let (mut elements, mut element, mut is_quoted) = (Vec::new(), Vec::new(), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => element.extend(bytes.next()),
            b'"' => {
                if is_quoted {
                    elements.push(std::mem::take(&mut element));
                }
                is_quoted = !is_quoted;
            }
            b'{' | b'}' | b',' if !is_quoted => {
                let bare = std::mem::take(&mut element);
                if !bare.is_empty() && bare != b"NULL" {
                    elements.push(bare);
                }
            }
            _ => element.push(byte),
        }
    }
    elements
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_gives_its_elements_at_any_depth() {
        let found = elements(br#"[0:1][1:3]={{a,NULL,"NULL"},{"","b,{\"\\",c}}"#);
        assert_eq!(found, ["a", "NULL", "", r#"b,{"\"#, "c"].map(str::as_bytes));
        assert!(elements(b"{}").is_empty());
    }
}
