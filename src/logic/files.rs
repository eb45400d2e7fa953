//! Writes a spooled result as a Parquet, CSV or JSON Lines file.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use arrow_array::{ArrayRef, RecordBatch};
use parquet::{
    arrow::ArrowWriter,
    basic::{Compression, ZstdLevel},
    file::properties::WriterProperties,
};
use tokio::task::coop::consume_budget;

use super::{scratch_failed, spool::Spool, step_failed, variable::Variable};
use crate::{
    api::logic::FileFormat,
    model::{CellsBuilder, ColumnKind, Error, Result, Value},
};

const BATCH_BYTES: usize = 1 << 20;
const ROW_GROUP_BYTES: usize = 8 << 20;

pub async fn write(spool: &Spool, format: FileFormat, path: &Path) -> Result<()> {
    spool.check_distinct_names()?;
    let mut file = BufWriter::new(File::create(path).map_err(scratch_failed)?);
    match format {
        FileFormat::Parquet => parquet(spool, &mut file).await?,
        FileFormat::Csv => csv(spool, &mut file).await?,
        FileFormat::JsonLines => {
            for row in spool.read()? {
                writeln!(file, "{}", Variable::Row(spool.named(row?)).json()).map_err(scratch_failed)?;
                consume_budget().await;
            }
        }
    }
    file.flush().map_err(scratch_failed)
}

/// Always quotes text, so that an empty string differs from NULL.
async fn csv(spool: &Spool, file: &mut impl Write) -> Result<()> {
    let cell = |value: Variable| match value {
        Variable::Null => String::new(),
        Variable::Text(text) => format!("\"{}\"", text.replace('"', "\"\"")),
        plain => plain.text(),
    };
    let mut line = |cells: Vec<String>| writeln!(file, "{}", cells.join(",")).map_err(scratch_failed);
    line(spool.fields.iter().map(|field| cell(Variable::Text(field.name.clone()))).collect())?;
    for row in spool.read()? {
        line(spool.fields.iter().zip(row?).map(|(field, text)| cell(Variable::from_cell(field, text))).collect())?;
        consume_budget().await;
    }
    Ok(())
}

async fn parquet(spool: &Spool, file: &mut (impl Write + Send)) -> Result<()> {
    if spool.fields.is_empty() {
        return Err(step_failed(
            "The result has no columns, and a Parquet file needs at least one",
            "Name the columns even when there are no rows.",
        ));
    }
    let kinds = spool.fixed_scale_kinds()?;
    let batch = |arrays: Vec<ArrayRef>| {
        let columns = spool.fields.iter().zip(arrays).map(|(field, array)| (&field.name, array, true));
        RecordBatch::try_from_iter_with_nullable(columns).map_err(Error::internal)
    };
    let schema = batch(kinds.iter().map(|&kind| CellsBuilder::new(kind).finish()).collect())?.schema();
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
    let mut writer = ArrowWriter::try_new(file, schema, Some(properties)).map_err(scratch_failed)?;
    for arrays in batches(spool, &kinds)? {
        writer.write(&batch(arrays?)?).map_err(scratch_failed)?;
        if writer.memory_size() >= ROW_GROUP_BYTES {
            writer.flush().map_err(scratch_failed)?;
        }
        tokio::task::yield_now().await;
    }
    writer.close().map(drop).map_err(scratch_failed)
}

/// Converts the rows to Arrow arrays of the given kinds, about `BATCH_BYTES` at a time.
pub fn batches(spool: &Spool, kinds: &[ColumnKind]) -> Result<impl Iterator<Item = Result<Vec<ArrayRef>>>> {
    let mut rows = spool.read()?.peekable();
    let mut scratch = Vec::new();
    let mut next = move || {
        if rows.peek().is_none() {
            return Ok(None);
        }
        let mut builders: Vec<_> = kinds.iter().map(|&kind| CellsBuilder::new(kind)).collect();
        let mut bytes = 0;
        while let Some(row) = rows.next_if(|_| bytes < BATCH_BYTES) {
            for (((cell, cells), &kind), field) in row?.iter().zip(&mut builders).zip(kinds).zip(&spool.fields) {
                bytes += cell.as_ref().map_or(0, String::len) + 8;
                let value =
                    cell.as_ref().map_or(Ok(Value::Null), |text| Value::parse(kind, text.as_bytes(), &mut scratch));
                let in_range = value.ok().filter(|value| !matches!(value, Value::OutOfRange(_)));
                in_range
                    .ok_or_else(|| out_of_range(&field.name))
                    .and_then(|value| cells.push(value).map_err(|_| out_of_range(&field.name)))?;
            }
        }
        Ok(Some(builders.iter_mut().map(CellsBuilder::finish).collect()))
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

fn out_of_range(column: &str) -> Error {
    let cause = format!("The column {column} has a value that its Parquet type cannot hold");
    step_failed(cause, "Cast the column to text, or leave out values such as infinity and NaN.")
}
