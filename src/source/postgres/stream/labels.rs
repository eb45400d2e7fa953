//! Checking streamed enum values against the labels that the catalog shows. No I/O.
//!
//! The stream prints a label as it was named then. One that was added and renamed between two surveys shows only here.

use hashbrown::HashSet;

use super::pgoutput::Datum;
use crate::model::{Attribute, LabelLocation};

/// For each column that has labels: its place in a row, whether it is an array, and the labels.
pub struct Labels(Vec<(usize, bool, HashSet<Vec<u8>>)>);

impl Labels {
    pub fn new<'a>(columns: impl Iterator<Item = (usize, &'a Attribute)>) -> Self {
        let checked =
            columns.filter(|(_, column)| !column.labels.is_empty() && column.label_location != LabelLocation::Nested);
        let entry = |(place, column): (usize, &Attribute)| {
            let names = column.labels.iter().map(|label| label.name.clone().into_bytes());
            (place, column.label_location == LabelLocation::ArrayElements, names.collect())
        };
        Self(checked.map(entry).collect())
    }

    pub fn are_known_in(&self, row: &[Datum]) -> bool {
        self.0.iter().all(|(place, is_array, labels)| match row.get(*place) {
            Some(Datum::Text(text)) if *is_array => elements(text).iter().all(|element| labels.contains(element)),
            Some(Datum::Text(text)) => labels.contains(*text),
            _ => true,
        })
    }
}

/// Those that are not NULL, of an array in its text form.
fn elements(array: &[u8]) -> Vec<Vec<u8>> {
    // Bounds such as `[0:1]=` may come first.
    let mut bytes = array.iter().copied().skip_while(|&byte| byte != b'{');
    let (mut elements, mut element, mut is_quoted) = (Vec::new(), Vec::new(), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => element.extend(bytes.next()),
            b'"' => {
                elements.extend(is_quoted.then(|| std::mem::take(&mut element)));
                is_quoted = !is_quoted;
            }
            b'{' | b'}' | b',' if !is_quoted => {
                let bare = std::mem::take(&mut element);
                elements.extend((!bare.is_empty() && bare != b"NULL").then_some(bare));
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
