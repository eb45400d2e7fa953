//! Builds one Parquet data file in memory, and collects its column statistics.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, cast::AsArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use parquet::{
    arrow::ArrowWriter,
    basic::Compression,
    file::{
        metadata::ParquetMetaData,
        properties::{EnabledStatistics, WriterProperties},
        statistics::Statistics,
    },
};

use super::{
    Bound, ColumnStats, DataFile, LakeColumn, Schema as LakeSchema,
    arrays::{data_type, with_elements},
};
use crate::{
    model::{ColumnKind, Error, FIELD_ID, Result, metadata, testing},
    storage::parquet_writer,
};

/// A file is built in memory, so larger ones would take a worker past 256 MiB.
pub const FILE_BYTES: u64 = 48 << 20;
pub const FILE_ROWS: u32 = 2_000_000;
/// The size of a row group, measured as Arrow data. It limits the memory that a writer or a reader needs.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// The size of a row group in a sorted run. It is small, because a merge reads many runs at once.
pub const RUN_GROUP_BYTES: usize = 512 << 10;
/// A run's files are built while its rows are in memory too, so they are small.
const RUN_FILE_BYTES: u64 = 3 << 20;
/// Only this many leading columns get statistics, besides the metadata columns and those of the layout. More would
/// bloat the table's metadata.
const MAX_STATS_COLUMNS: usize = 32;

pub struct DataFileWriter {
    parquet: ArrowWriter<Vec<u8>>,
    /// The columns that get statistics, each with its index.
    stats_columns: Vec<(usize, LakeColumn)>,
    schema: SchemaRef,
    rows: u32,
    group_bytes: usize,
    max_group_bytes: usize,
    max_bytes: u64,
}

impl DataFileWriter {
    /// `first` holds the first rows that will be written. They decide which columns use a dictionary.
    pub fn new(table: &LakeSchema, compression: Compression, first: &[ArrayRef]) -> Result<Self> {
        let columns = &table.columns;
        let with_id = |field: Field, id: i32| {
            field.with_metadata(HashMap::from_iter((id > 0).then(|| (FIELD_ID.to_owned(), id.to_string()))))
        };
        let field = |column: &LakeColumn| {
            let data_type = match data_type(column.kind) {
                DataType::List(element) => DataType::List(with_id((*element).clone(), column.element_id).into()),
                scalar => scalar,
            };
            with_id(Field::new(&column.name, data_type, true), column.id)
        };
        let schema = Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()));
        let mut properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_data_page_size_limit(256 << 10)
            .set_dictionary_page_size_limit(256 << 10);
        // Parquet would try a dictionary again in each row group, which is most of the work for distinct values.
        // And Spark with Iceberg 1.9 fails on UUIDs that have one.
        let is_plain = |(column, array): &(&LakeColumn, &ArrayRef)| {
            column.kind == ColumnKind::Uuid || !has_few_distinct_values(array)
        };
        for (column, _) in columns.iter().zip(first).filter(is_plain) {
            properties = properties.set_column_dictionary_enabled(column.name.as_str().into(), false);
        }
        let parquet = parquet_writer(schema.clone(), properties.build()).map_err(Error::internal)?;
        let has_stats = |(index, column): &(usize, LakeColumn)| {
            *index < MAX_STATS_COLUMNS
                || metadata::RESERVED.iter().chain(metadata::OF_VERSIONS).any(|name| *name == column.name)
                || table.layout.columns().any(|name| *name == column.name)
        };
        // Parquet's statistics for a list describe its elements.
        let scalars = columns.iter().cloned().enumerate().filter(|(_, column)| !column.kind.is_nested());
        let stats_columns = scalars.filter(has_stats).collect();
        Ok(Self {
            parquet,
            stats_columns,
            schema,
            rows: 0,
            group_bytes: 0,
            max_group_bytes: ROW_GROUP_BYTES,
            max_bytes: FILE_BYTES,
        })
    }

    /// Snappy needs no memory of its own to be read, while Zstd needs some for each column of each open file.
    pub fn for_run(table: &LakeSchema, first: &[ArrayRef]) -> Result<Self> {
        let writer = Self::new(table, Compression::SNAPPY, first)?;
        Ok(Self {
            stats_columns: Vec::new(),
            max_group_bytes: RUN_GROUP_BYTES / 2,
            max_bytes: RUN_FILE_BYTES,
            ..writer
        })
    }

    pub async fn write(mut self, mut arrays: Vec<ArrayRef>) -> Result<Self> {
        for (array, field) in arrays.iter_mut().zip(self.schema.fields()) {
            if let (Some(lists), DataType::List(element)) = (array.as_list_opt::<i32>(), field.data_type()) {
                *array = with_elements(lists, element.clone(), lists.values().clone())?;
            }
        }
        let written = tokio::task::spawn_blocking(move || self.encode(arrays).map(|()| self));
        written.await.map_err(Error::internal)?.map_err(Error::internal)
    }

    fn encode(&mut self, arrays: Vec<ArrayRef>) -> parquet::errors::Result<()> {
        self.group_bytes += arrays.iter().map(size).sum::<usize>();
        let batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        self.parquet.write(&batch)?;
        self.rows += batch.num_rows() as u32;
        if self.group_bytes >= self.max_group_bytes {
            self.group_bytes = 0;
            self.parquet.flush()?;
        }
        Ok(())
    }

    pub fn memory(&self) -> usize {
        self.parquet.bytes_written() + self.parquet.memory_size()
    }

    pub fn is_full(&self) -> bool {
        self.parquet.bytes_written() as u64 >= self.max_bytes || u64::from(self.rows) >= max_file_rows()
    }

    pub async fn finish(mut self, key: String) -> Result<(DataFile, Bytes)> {
        let finished = tokio::task::spawn_blocking(move || {
            let footer = self.parquet.finish().map_err(Error::internal)?;
            let content = Bytes::from(std::mem::take(self.parquet.inner_mut()));
            let stats = self.stats_columns.into_iter().filter_map(|(index, column)| stats_of(&footer, index, column));
            let (bytes, rows, column_stats) = (content.len() as u64, self.rows, stats.collect());
            Ok((DataFile { key, bytes, rows, column_stats, ..DataFile::default() }, content))
        });
        finished.await.map_err(Error::internal)?
    }
}

pub fn max_file_rows() -> u64 {
    testing::setting("FILE_ROWS").unwrap_or(FILE_ROWS.into())
}

pub fn size(array: &ArrayRef) -> usize {
    let Some(lists) = array.as_list_opt::<i32>() else { return array.to_data().get_slice_memory_size().unwrap_or(0) };
    // A slice of lists still refers to the elements of all of them.
    let offsets = lists.value_offsets();
    let (first, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    size_of_val(offsets) + size(&lists.values().slice(first, end - first))
}

/// Returns whether the first values repeat enough for dictionary encoding to help.
fn has_few_distinct_values(array: &ArrayRef) -> bool {
    let Ok(sample) = super::as_rows(&[array.slice(0, array.len().min(512))]) else { return true };
    let key = |row| {
        let mut key = Vec::new();
        sample.value(0, row).write_key(&mut key);
        crc32fast::hash(&key)
    };
    (0..sample.len()).map(key).collect::<hashbrown::HashSet<_>>().len() <= 256
}

fn stats_of(footer: &ParquetMetaData, index: usize, column: LakeColumn) -> Option<ColumnStats> {
    let (mut nulls, mut bounds) = (0, Some(Vec::new()));
    for group in footer.row_groups() {
        let statistics = group.column(index).statistics()?;
        let group_nulls = statistics.null_count_opt()?;
        nulls += group_nulls;
        if group_nulls < group.num_rows() as u64 {
            bounds = bounds.zip(bounds_of(statistics, column.kind)).map(|(all, own)| [all, own.into()].concat());
        }
    }
    let bounds = bounds.and_then(|all| Some([all.iter().min()?.clone(), all.iter().max()?.clone()]));
    Some(ColumnStats { column, nulls, bounds })
}

fn bounds_of(statistics: &Statistics, kind: ColumnKind) -> Option<[Bound; 2]> {
    Some(match (statistics, kind) {
        (_, ColumnKind::Decimal { .. }) => return None,
        (Statistics::Int32(values), _) => {
            [values.min_opt()?, values.max_opt()?].map(|&number| Bound::Number(number.into()))
        }
        (Statistics::Int64(values), _) => [values.min_opt()?, values.max_opt()?].map(|&number| Bound::Number(number)),
        (Statistics::ByteArray(values), ColumnKind::Text) => {
            [values.min_opt()?.as_utf8().ok()?, values.max_opt()?.as_utf8().ok()?].map(|text| Bound::Text(text.into()))
        }
        _ => return None,
    })
}
