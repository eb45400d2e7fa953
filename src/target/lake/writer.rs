//! One Parquet file, built in memory.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{Field, Schema, SchemaRef};
use bytes::Bytes;
use parquet::{
    arrow::ArrowWriter,
    basic::Compression,
    errors::Result,
    file::{
        metadata::ParquetMetaData,
        properties::{EnabledStatistics, WriterProperties},
        statistics::Statistics,
    },
};

use super::{Bound, DataFile, Measure, Stored, arrays::data_type};
use crate::{
    model::{ColumnKind, FIELD_ID, metadata, testing},
    storage::parquet_writer,
};

/// A file is built in memory, so larger ones would take a worker past 256 MiB.
pub const FILE_BYTES: u64 = 48 << 20;
pub const FILE_ROWS: u32 = 2_000_000;
/// Of Arrow. It bounds what a writer and a reader hold.
const GROUP_BYTES: usize = 16 << 20;
/// More would make the table's metadata outgrow its use.
const MEASURED_COLUMNS: usize = 32;

pub struct Writer {
    parquet: ArrowWriter<Vec<u8>>,
    columns: Vec<Stored>,
    schema: SchemaRef,
    rows: u32,
    group_bytes: usize,
}

impl Writer {
    /// `first` are the rows that it is about to get.
    pub fn new(columns: &[Stored], compression: Compression, first: &[ArrayRef]) -> Result<Self> {
        let field = |column: &Stored| {
            let id = (column.id > 0).then(|| (FIELD_ID.to_owned(), column.id.to_string()));
            Field::new(&column.name, data_type(column.kind), true).with_metadata(HashMap::from_iter(id))
        };
        let schema = Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()));
        let mut properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_data_page_size_limit(256 << 10)
            .set_dictionary_page_size_limit(256 << 10);
        // Parquet would try a dictionary anew for each row group, which is most of the work on distinct values.
        for (column, _) in columns.iter().zip(first).filter(|(_, array)| !repeats(array)) {
            properties = properties.set_column_dictionary_enabled(column.name.as_str().into(), false);
        }
        let parquet = parquet_writer(schema.clone(), properties.build())?;
        Ok(Self { parquet, columns: columns.to_vec(), schema, rows: 0, group_bytes: 0 })
    }

    pub fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        self.group_bytes += arrays.iter().map(size).sum::<usize>();
        let batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        self.parquet.write(&batch)?;
        self.rows += batch.num_rows() as u32;
        if self.group_bytes >= GROUP_BYTES {
            self.group_bytes = 0;
            self.parquet.flush()?;
        }
        Ok(())
    }

    pub fn memory(&self) -> usize {
        self.parquet.bytes_written() + self.parquet.memory_size()
    }

    pub fn is_full(&self) -> bool {
        self.parquet.bytes_written() as u64 >= FILE_BYTES
            || u64::from(self.rows) >= testing::setting("FILE_ROWS").unwrap_or(FILE_ROWS.into())
    }

    pub fn finish(mut self, key: String) -> Result<(DataFile, Bytes)> {
        let footer = self.parquet.finish()?;
        let content = Bytes::from(std::mem::take(self.parquet.inner_mut()));
        let measured = self.columns.into_iter().enumerate();
        let measured =
            measured.filter(|(at, column)| *at < MEASURED_COLUMNS || metadata::RESERVED.contains(&&*column.name));
        let measures = measured.filter_map(|(at, column)| measure(&footer, at, column)).collect();
        Ok((DataFile { key, bytes: content.len() as u64, rows: self.rows, measures, ..DataFile::default() }, content))
    }
}

pub fn size(array: &ArrayRef) -> usize {
    array.to_data().get_slice_memory_size().unwrap_or(0)
}

/// Whether the first values suggest that a dictionary pays.
fn repeats(array: &ArrayRef) -> bool {
    let Ok(sample) = super::view(&[array.slice(0, array.len().min(512))]) else { return true };
    let key = |row| {
        let mut key = Vec::new();
        sample.value(0, row).write_key(&mut key);
        crc32fast::hash(&key)
    };
    (0..sample.len()).map(key).collect::<hashbrown::HashSet<_>>().len() <= 256
}

fn measure(footer: &ParquetMetaData, position: usize, column: Stored) -> Option<Measure> {
    let (mut nulls, mut bounds) = (0, Some(Vec::new()));
    for group in footer.row_groups() {
        let statistics = group.column(position).statistics()?;
        let group_nulls = statistics.null_count_opt()?;
        nulls += group_nulls;
        if group_nulls < group.num_rows() as u64 {
            bounds = bounds.zip(bounds_of(statistics, column.kind)).map(|(all, own)| [all, own.into()].concat());
        }
    }
    let bounds = bounds.and_then(|all| Some([all.iter().min()?.clone(), all.iter().max()?.clone()]));
    Some(Measure { column, nulls, bounds })
}

fn bounds_of(statistics: &Statistics, kind: ColumnKind) -> Option<[Bound; 2]> {
    Some(match (statistics, kind) {
        (_, ColumnKind::Decimal { .. }) => return None,
        (Statistics::Int32(of), _) => [of.min_opt()?, of.max_opt()?].map(|&number| Bound::Number(number.into())),
        (Statistics::Int64(of), _) => [of.min_opt()?, of.max_opt()?].map(|&number| Bound::Number(number)),
        (Statistics::ByteArray(of), ColumnKind::Text) => {
            [of.min_opt()?.as_utf8().ok()?, of.max_opt()?.as_utf8().ok()?].map(|text| Bound::Text(text.into()))
        }
        _ => return None,
    })
}
