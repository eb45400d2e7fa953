//! Reads the files that a `files` target has published for a trial's table, as a consumer of them would.

use std::io::Read;

use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::{check_failed, compare::text_rows, script::Row};
use crate::{
    model::{ColumnKind, Compression, FileFormat, FilesPlan, Location, Result, Table},
    storage,
    target::{
        lists_as_text,
        warehouse::{TextRow, cell, print},
    },
};

/// A column that an older file does not have is NULL in its rows.
pub async fn read(location: &Location, plan: &FilesPlan, table: &Table) -> Result<Vec<TextRow>> {
    let store = storage::open_target(location, &format!("{}/{}", table.target.schema, table.target.name))?;
    let mut rows = Vec::new();
    for object in store.list("", None).await? {
        let decoded = store.get(&object.key).await?.and_then(|file| match plan.format {
            FileFormat::Parquet => parquet_rows(file, table),
            FileFormat::Csv => csv_rows(&decompress(&file, plan.compression)?),
            FileFormat::JsonLines => json_rows(&decompress(&file, plan.compression)?),
        });
        rows.extend(decoded.ok_or_else(|| check_failed(&format!("The published file {} is invalid", object.key)))?);
    }
    for column in table.columns.iter().filter(|column| column.kind == ColumnKind::Bool) {
        // The text formats spell out `true` and `false`.
        rows.iter_mut().filter_map(|row| row.get_mut(&column.target)).for_each(|value| value.truncate(1));
    }
    Ok(text_rows(table, &rows))
}

fn parquet_rows(file: Bytes, table: &Table) -> Option<Vec<Row>> {
    let mut rows = Vec::new();
    for batch in ParquetRecordBatchReaderBuilder::try_new(file).ok()?.build().ok()? {
        let batch = batch.ok()?;
        for index in 0..batch.num_rows() {
            let values = table.columns.iter().filter_map(|column| {
                let value = batch.column_by_name(&column.target)?.slice(index, 1);
                let value = lists_as_text(&value, column.stored_kind().element());
                Some((column.target.clone(), print(column.kind, cell(&value, 0))?))
            });
            rows.push(values.collect());
        }
    }
    Some(rows)
}

fn decompress(file: &[u8], compression: Compression) -> Option<String> {
    let mut bytes = Vec::new();
    match compression {
        Compression::Gzip => drop(flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).ok()?),
        Compression::Zstd => bytes = zstd::decode_all(file).ok()?,
        Compression::None | Compression::Snappy => bytes = file.to_vec(),
    }
    String::from_utf8(bytes).ok()
}

/// A CSV library would not do, because only its quotes tell an empty text from NULL.
fn csv_rows(text: &str) -> Option<Vec<Row>> {
    let value = |field: &str| match field.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => Some(quoted.replace("\"\"", "\"")),
        None => (!field.is_empty()).then(|| field.to_owned()),
    };
    let lines = split(text.strip_suffix('\n')?, '\n', FileFormat::Csv);
    let (header, lines) = lines.split_first()?;
    let names = split(header, ',', FileFormat::Csv);
    let row = |line: &&str| {
        let fields = names.iter().zip(split(line, ',', FileFormat::Csv));
        fields.filter_map(|(name, field)| value(name).zip(value(field))).collect()
    };
    Some(lines.iter().map(row).collect())
}

/// Numbers are kept as they are written, because parsing them as JSON could round them.
fn json_rows(text: &str) -> Option<Vec<Row>> {
    let string = |json: &str| serde_json::from_str::<String>(json).ok();
    let row = |line: &str| {
        let mut row = Row::new();
        for field in split(line.strip_prefix('{')?.strip_suffix('}')?, ',', FileFormat::JsonLines) {
            let (name, value) = field.split_once(':')?;
            if value != "null" {
                row.insert(string(name)?, if value.starts_with('"') { string(value)? } else { value.into() });
            }
        }
        Some(row)
    };
    text.lines().map(row).collect()
}

/// Splits at each separator that is outside of quotes.
fn split(text: &str, separator: char, format: FileFormat) -> Vec<&str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_boundary = |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = format == FileFormat::JsonLines && character == '\\' && !is_escaped;
        character == separator && !is_quoted
    };
    text.split(is_boundary).collect()
}
