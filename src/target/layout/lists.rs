//! Converts between arrays in PostgreSQL's text form and Arrow's lists.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, ListArray, StringArray, cast::AsArray};
use arrow_buffer::{NullBufferBuilder, OffsetBuffer};
use arrow_schema::{Field, FieldRef};

use super::{Layout, TargetField};
use crate::{
    model::{ColumnKind, Error, Result, Value, array_text},
    target::warehouse::{cell, print},
};

/// The name that Parquet's specification and Iceberg give to the elements of a list.
const ELEMENT: &str = "element";

impl Layout {
    /// Converts arrays in their text form to lists of `element`.
    pub(super) fn lists<'a>(
        &self,
        field: &TargetField,
        element: ColumnKind,
        values: &mut dyn Iterator<Item = Value<'a>>,
    ) -> Result<ArrayRef> {
        let (mut texts, mut lengths, mut nulls) = (Vec::new(), Vec::new(), NullBufferBuilder::new(0));
        for value in values {
            let elements = match value {
                Value::Text(array) => Some(array_text::elements(array).ok_or_else(|| self.not_a_list(field))?),
                _ => None,
            };
            nulls.append(elements.is_some());
            lengths.push(elements.as_ref().map_or(0, Vec::len));
            texts.extend(elements.into_iter().flatten());
        }
        let field = TargetField { source_kind: ColumnKind::Other, target_kind: element, ..field.clone() };
        let elements =
            self.scalars(&field, texts.iter().map(|text| text.as_deref().map_or(Value::Null, Value::Text)))?;
        let lists =
            ListArray::try_new(element_field(&elements), OffsetBuffer::from_lengths(lengths), elements, nulls.finish());
        Ok(Arc::new(lists.map_err(Error::internal)?))
    }
}

pub fn element_field(elements: &ArrayRef) -> FieldRef {
    Field::new(ELEMENT, elements.data_type().clone(), true).into()
}

/// Returns lists of `element` in their text form. Any other array is returned as it is.
pub fn lists_as_text(array: &ArrayRef, element: Option<ColumnKind>) -> ArrayRef {
    let Some((lists, element)) = array.as_list_opt::<i32>().zip(element) else { return array.clone() };
    let text = |row: usize| {
        let range = lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize;
        lists.is_valid(row).then(|| array_text::print(range.map(|at| print(element, cell(lists.values(), at)))))
    };
    Arc::new((0..lists.len()).map(text).collect::<StringArray>())
}
