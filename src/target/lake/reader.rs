//! Reads selected columns and rows of a Parquet file, and fetches only the pages that hold them.

use std::{ops::Range, sync::Arc};

use arrow_array::ArrayRef;
use bytes::Bytes;
use parquet::{
    DecodeResult,
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderOptions, RowSelection, RowSelectionPolicy},
        push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder},
    },
    basic::LogicalType,
    file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder},
};
use roaring::RoaringBitmap;

use super::{
    DataFile, LakeColumn, LakeRoot,
    arrays::{as_rows, kind_of, nulls, with_usual_type},
    missing_file, unreadable,
};
use crate::{
    model::{ColumnKind, Result, Value},
    target::layout::{FieldSource, Layout, TargetField},
};

const TAIL_BYTES: u64 = 256 << 10;
const CHUNK_BYTES: i64 = 4 << 20;

pub struct Chunk {
    /// The row numbers in the file.
    pub rows: Vec<u32>,
    pub arrays: Vec<ArrayRef>,
}

pub struct DataFileReader {
    remote: RemoteFile,
    decoder: ParquetPushDecoder,
    /// Each requested column, with its index among the decoded columns if the file has it.
    columns: Vec<(LakeColumn, Option<usize>)>,
    partition_columns: Vec<(String, String)>,
    rows: roaring::bitmap::IntoIter,
    converter: Layout,
}

/// A file in the store. Its last bytes, which hold the footer, are cached.
struct RemoteFile {
    root: LakeRoot,
    key: String,
    tail_start: u64,
    tail: Bytes,
}

impl RemoteFile {
    async fn open(root: &LakeRoot, file: &DataFile) -> Result<(Self, ParquetMetaData)> {
        let mut remote = Self { root: root.clone(), key: file.key.clone(), tail_start: u64::MAX, tail: Bytes::new() };
        let tail = file.bytes.saturating_sub(TAIL_BYTES)..file.bytes;
        remote.tail = remote.fetch(std::slice::from_ref(&tail)).await?.pop().unwrap_or_default();
        remote.tail_start = tail.start;
        let read_error = |error| unreadable(&file.key, error);
        let mut decoder = ParquetMetaDataPushDecoder::try_new(file.bytes)
            .map_err(read_error)?
            .with_column_index_policy(PageIndexPolicy::Skip)
            .with_offset_index_policy(PageIndexPolicy::Optional);
        loop {
            match decoder.try_decode().map_err(read_error)? {
                DecodeResult::NeedsData(ranges) => {
                    let data = remote.fetch(&ranges).await?;
                    decoder.push_ranges(ranges, data).map_err(read_error)?;
                }
                DecodeResult::Data(metadata) => return Ok((remote, metadata)),
                DecodeResult::Finished => return Err(unreadable(&file.key, "it has no footer")),
            }
        }
    }

    async fn fetch(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let from_tail = |range: &Range<u64>| {
            let (start, end) = (range.start.checked_sub(self.tail_start)?, range.end.checked_sub(self.tail_start)?);
            (start <= end && end <= self.tail.len() as u64).then(|| self.tail.slice(start as usize..end as usize))
        };
        match ranges.iter().map(from_tail).collect() {
            Some(pieces) => Ok(pieces),
            None => self.root.store.get_ranges(&self.key, ranges).await?.ok_or_else(|| missing_file(&self.key)),
        }
    }
}

pub async fn count_rows(root: &LakeRoot, file: &DataFile) -> Result<i64> {
    Ok(RemoteFile::open(root, file).await?.1.file_metadata().num_rows())
}

pub async fn has_uuid_dictionary(root: &LakeRoot, file: &DataFile) -> Result<bool> {
    let (_, footer) = RemoteFile::open(root, file).await?;
    let mut columns = footer.row_groups().iter().flat_map(|group| group.columns());
    Ok(columns.any(|column| {
        column.column_descr().logical_type_ref() == Some(&LogicalType::Uuid)
            && column.dictionary_page_offset().is_some()
    }))
}

impl DataFileReader {
    /// Opens a file. `converter` names the table in errors.
    pub async fn open(
        root: &LakeRoot,
        file: &DataFile,
        columns: &[LakeColumn],
        rows: RoaringBitmap,
        converter: Layout,
    ) -> Result<Self> {
        let (remote, metadata) = RemoteFile::open(root, file).await?;
        let read_error = |error| unreadable(&file.key, error);
        let schema = metadata.file_metadata().schema_descr_ptr();
        let field_index = |column: &LakeColumn| {
            schema.root_schema().get_fields().iter().map(|field| field.get_basic_info()).position(|field| {
                if column.id > 0 && field.has_id() { field.id() == column.id } else { field.name() == column.name }
            })
        };
        let field_indexes: Vec<_> = columns.iter().map(field_index).collect();
        let mut decoded: Vec<_> = field_indexes.iter().flatten().copied().collect();
        decoded.sort_unstable();
        decoded.dedup();
        let decoded_indexes = field_indexes.iter().map(|field_index| decoded.binary_search(field_index.as_ref()?).ok());
        let columns = columns.iter().cloned().zip(decoded_indexes).collect();

        let widest = metadata.row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
        let chunk_rows = (CHUNK_BYTES / widest.unwrap_or(1).max(1)).clamp(1, 8192) as usize;
        if metadata.file_metadata().num_rows() != i64::from(file.rows) {
            return Err(unreadable(&file.key, "its row count differs from the one in the table's metadata"));
        }
        let ranges = rows.iter().map(|row| row as usize..row as usize + 1);
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let decoder = ParquetPushDecoderBuilder::try_new_decoder_with_options(Arc::new(metadata), options)
            .map_err(read_error)?
            .with_projection(ProjectionMask::roots(&schema, decoded))
            .with_row_selection(RowSelection::from_consecutive_ranges(ranges, file.rows as usize))
            .with_row_selection_policy(RowSelectionPolicy::Selectors)
            .with_batch_size(chunk_rows)
            .build();
        let (decoder, partition_columns) = (decoder.map_err(read_error)?, file.partition_columns.clone());
        Ok(Self { remote, decoder, columns, partition_columns, rows: rows.into_iter(), converter })
    }

    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        // Decoding runs on this thread, so other tasks get a turn between chunks.
        tokio::task::yield_now().await;
        let read_error = |error| unreadable(&self.remote.key, error);
        let batch = loop {
            match self.decoder.try_decode().map_err(read_error)? {
                DecodeResult::NeedsData(ranges) => {
                    let data = self.remote.fetch(&ranges).await?;
                    self.decoder.push_ranges(ranges, data).map_err(read_error)?;
                }
                DecodeResult::Data(batch) => break batch,
                DecodeResult::Finished => return Ok(None),
            }
        };
        let array = |(column, decoded_index): &(LakeColumn, Option<usize>)| match decoded_index {
            Some(decoded_index) => {
                convert(&self.converter, with_usual_type(batch.column(*decoded_index).clone())?, column)
            }
            None => self.absent_column(column, batch.num_rows()),
        };
        let arrays = self.columns.iter().map(array).collect::<Result<_>>()?;
        Ok(Some(Chunk { rows: self.rows.by_ref().take(batch.num_rows()).collect(), arrays }))
    }

    /// A column that the file does not have reads as its partition's value, or else as NULL.
    fn absent_column(&self, column: &LakeColumn, rows: usize) -> Result<ArrayRef> {
        let Some((name, text)) = self.partition_columns.iter().find(|(name, _)| *name == column.name) else {
            return Ok(nulls(column.kind, rows));
        };
        let kind = column.kind;
        let text = match kind {
            ColumnKind::Bool => text.chars().take(1).collect(),
            ColumnKind::Timestamp | ColumnKind::TimestampTz => text.replace('T', " ").replace('Z', ""),
            _ => text.clone(),
        };
        let mut scratch = Vec::new();
        let value = Value::parse(kind, text.as_bytes(), &mut scratch)
            .map_err(|why| unreadable(&self.remote.key, format!("its partition column {name} has {why}")))?;
        let field =
            TargetField { name: name.clone(), source_kind: kind, target_kind: kind, source: FieldSource::Data(0) };
        self.converter.array(&field, std::iter::repeat_n(value, rows))
    }
}

/// Converts an array to the column's type. Fails if a value does not fit.
pub fn convert(converter: &Layout, array: ArrayRef, column: &LakeColumn) -> Result<ArrayRef> {
    let sent: ColumnKind = kind_of(array.data_type()).ok_or_else(|| {
        super::unsupported(&converter.table, &format!("stores the column {} as {}", column.name, array.data_type()))
    })?;
    if sent == column.kind {
        return Ok(array);
    }
    let values = as_rows(&[array])?;
    let field = TargetField {
        name: column.name.clone(),
        source_kind: sent,
        target_kind: column.kind,
        source: FieldSource::Data(0),
    };
    converter.array(&field, (0..values.len()).map(|row| values.value(0, row)))
}
