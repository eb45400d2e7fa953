//! Rewrites a Parquet file without its hidden columns. Nothing here does I/O.
//!
//! The file's checksum is in a manifest, and the two cannot be replaced in one step. So a purged file's footer
//! holds two checksums: that of the file that it replaces, and its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow_array::{ArrayRef, RecordBatch, StringArray, cast::AsArray};
use arrow_schema::{Field, Schema};
use bytes::Bytes;
use parquet::{
    arrow::arrow_reader::ParquetRecordBatchReaderBuilder,
    errors::{ParquetError, Result},
    file::metadata::KeyValue,
};

use super::{PurgeRequest, parquet::compact_writer};
use crate::model::{ColumnId, FIELD_ID, Table, metadata};

/// The two checksums follow this text, as eight hex digits each.
const CHECKSUMS_PREFIX: &str = "tailrace-purged:";
/// Stands in the place of the file's own checksum while that is computed.
const PLACEHOLDER: &str = "00000000";
/// Few, because rows may be large.
const ROWS_AT_A_TIME: usize = 256;

pub struct HiddenColumns {
    pub ids: BTreeSet<ColumnId>,
    pub names: Vec<String>,
    pub requests: Vec<PurgeRequest>,
}

impl HiddenColumns {
    fn contains(&self, field: &Field) -> bool {
        let Some(id) = field.metadata().get(FIELD_ID).and_then(|id| id.parse().ok()) else { return false };
        self.ids.contains(&id) || self.names.iter().any(|name| name.eq_ignore_ascii_case(field.name()))
    }
}

/// Returns the checksum of the file that this one has replaced, if it is a purged file and is intact.
pub fn replaced_checksum(file: &[u8]) -> Option<u32> {
    let start = memchr::memmem::rfind(file, CHECKSUMS_PREFIX.as_bytes())? + CHECKSUMS_PREFIX.len();
    let number = |at: usize| u32::from_str_radix(str::from_utf8(file.get(at..at + 8)?).ok()?, 16).ok();
    let (replaced, own) = (number(start)?, number(start + 8)?);
    let mut hasher = crc32fast::Hasher::new();
    for piece in [&file[..start + 8], PLACEHOLDER.as_bytes(), &file[start + 16..]] {
        hasher.update(piece);
    }
    (hasher.finalize() == own).then_some(replaced)
}

/// Returns `None` if the file holds nothing that is hidden.
pub fn purge_file(file: Bytes, hidden: &HiddenColumns) -> Result<Option<Bytes>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(file.clone())?;
    let fields = reader.schema().fields().clone();
    let (removed, kept): (Vec<_>, Vec<_>) = (0..fields.len()).partition(|&index| hidden.contains(&fields[index]));
    let footer = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let mut description = footer.into_iter().find(|pair| pair.key == "tailrace").and_then(|pair| pair.value.clone());
    let had_defaults = description.as_mut().is_some_and(|description| scrub_description(description, hidden));
    if removed.is_empty() && !had_defaults {
        return Ok(None);
    }

    let removed: Vec<_> = removed.into_iter().map(|index| fields[index].name().as_str()).collect();
    let schema = Arc::new(Schema::new(kept.iter().map(|&index| fields[index].clone()).collect::<Vec<_>>()));
    let mut writer = compact_writer(schema.clone())?;
    for rows in reader.with_batch_size(ROWS_AT_A_TIME).build()? {
        let rows = rows?;
        let column = |&index: &usize| match fields[index].name() == metadata::OUT_OF_RANGE {
            true => without_values_of(&removed, rows.column(index)),
            false => Ok(rows.column(index).clone()),
        };
        writer.write(&RecordBatch::try_new(schema.clone(), kept.iter().map(column).collect::<Result<_>>()?)?)?;
    }
    if let Some(description) = description {
        writer.append_key_value_metadata(KeyValue::new("tailrace".into(), description));
    }
    let replaced = replaced_checksum(&file).unwrap_or_else(|| crc32fast::hash(&file));
    let checksums = format!("{CHECKSUMS_PREFIX}{replaced:08x}{PLACEHOLDER}");
    writer.append_key_value_metadata(KeyValue::new("tailrace.checksums".into(), checksums));
    let mut purged = writer.into_inner()?;
    let start = memchr::memmem::rfind(&purged, CHECKSUMS_PREFIX.as_bytes())
        .ok_or_else(|| ParquetError::General("the footer lacks its checksums".into()))?;
    let own = format!("{:08x}", crc32fast::hash(&purged));
    purged[start + CHECKSUMS_PREFIX.len() + 8..][..8].copy_from_slice(own.as_bytes());
    Ok(Some(purged.into()))
}

/// A snapshot's file describes its table. Returns whether that held the default value of a hidden column.
fn scrub_description(description: &mut String, hidden: &HiddenColumns) -> bool {
    let Ok(mut json) = serde_json::from_str::<serde_json::Value>(description) else { return false };
    let Ok(mut table) = serde_json::from_value::<Arc<Table>>(json["table"].take()) else { return false };
    let mut had_values = false;
    for request in &hidden.requests {
        had_values |= request.scrub(&mut table);
    }
    if had_values {
        json["table"] = serde_json::json!(table);
        *description = json.to_string();
    }
    had_values
}

/// Removes these columns from the JSON objects that hold each row's out-of-range values.
fn without_values_of(names: &[&str], objects: &ArrayRef) -> Result<ArrayRef> {
    let objects = objects.as_string_opt::<i32>().ok_or_else(|| ParquetError::General("not text".into()))?;
    let without = |json: Option<&str>| {
        let mut values: BTreeMap<String, String> = serde_json::from_str(json?).ok()?;
        values.retain(|name, _| !names.contains(&name.as_str()));
        serde_json::to_string(&values).ok().filter(|_| !values.is_empty())
    };
    Ok(Arc::new(objects.iter().map(without).collect::<StringArray>()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{ChangeMetadata, ColumnKind, Rows, RowsBuilder, Value},
        zone::{parquet::encode, parts::decode_checked},
    };

    #[test]
    fn a_file_that_is_purged_twice_passes_the_first_checksum_unless_it_is_damaged() {
        let table = Table::sample(&[ColumnKind::Date, ColumnKind::Text, ColumnKind::Date], 1);
        let mut rows = RowsBuilder::without_metadata(&table.columns);
        let values = [Value::OutOfRange("infinity"), Value::Text("secret"), Value::OutOfRange("-infinity")];
        values.into_iter().enumerate().for_each(|(index, value)| rows.push(index, value).unwrap());
        rows.end_row();
        let original = encode(&rows.finish().unwrap(), None).unwrap();
        let checksum = crc32fast::hash(&original);
        let without =
            |file, id| purge_file(file, &HiddenColumns { ids: [id].into(), names: vec![], requests: vec![] }).unwrap();

        let purged = without(without(original, 2).unwrap(), 3).unwrap();
        assert_eq!(without(purged.clone(), 2), None);
        let batch = decode_checked("k", purged.clone(), checksum).unwrap();
        assert!(!format!("{batch:?}").contains("-infinity"));
        let rows = Rows::new(&batch, &table.columns, ChangeMetadata::default()).unwrap();
        assert_eq!([0, 1, 2].map(|index| rows.value(index, 0)), [values[0], Value::Null, Value::Null]);

        assert!(decode_checked("k", purged.clone(), checksum + 1).is_err());
        for at in 0..purged.len() {
            let mut damaged = purged.to_vec();
            damaged[at] ^= 1;
            assert!(decode_checked("k", damaged.into(), checksum).is_err(), "byte {at}");
        }
    }
}
