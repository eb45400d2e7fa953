//! Position delete files. Each row of such a Parquet file holds a data file's URL and a row number in it.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use parquet::{
    basic::{Compression, ZstdLevel},
    file::properties::{EnabledStatistics, WriterProperties},
};
use roaring::RoaringBitmap;

use super::{LIMITS, manifest::ContentFile};
use crate::{
    model::{ColumnKind, Error, FIELD_ID, Result, TableName, Value},
    storage::parquet_writer,
    target::{
        lake::{DataFile, DataFileReader, LakeColumn, LakeRoot, as_rows},
        layout::Layout,
    },
};

const PATH_ID: i32 = 2_147_483_546;

fn columns() -> [LakeColumn; 2] {
    let path = LakeColumn::new(PATH_ID, "file_path", ColumnKind::Text);
    [path, LakeColumn::new(PATH_ID - 1, "pos", ColumnKind::Int64)]
}

/// Writes the delete file for the data file at this URL.
pub async fn write(
    root: &LakeRoot,
    folder: &str,
    data: &DataFile,
    url: String,
    rows: &RoaringBitmap,
) -> Result<ContentFile> {
    let content = encode(&url, rows).map_err(Error::internal)?;
    let key = format!("{folder}/data/{}-deletes.parquet", uuid::Uuid::new_v4().simple());
    let bytes = content.len() as i64;
    root.store.put(&key, content.into()).await?;
    // Readers that predate `referenced_data_file` find the data file from the bounds.
    let bound = vec![(PATH_ID.into(), url.clone().into_bytes())];
    Ok(ContentFile {
        url: root.url(&key),
        key,
        rows: rows.len() as i64,
        bytes,
        applies_to: vec![data.key.clone()],
        partition: data.partition.clone(),
        referenced: Some(url),
        bounds: [bound.clone(), bound],
        ..ContentFile::default()
    })
}

fn encode(url: &str, rows: &RoaringBitmap) -> parquet::errors::Result<Vec<u8>> {
    let field = |(column, data_type): (LakeColumn, _)| {
        let id = HashMap::from([(FIELD_ID.to_owned(), column.id.to_string())]);
        Field::new(column.name, data_type, false).with_metadata(id)
    };
    let types = [DataType::Utf8, DataType::Int64];
    let schema = Arc::new(Schema::new(columns().into_iter().zip(types).map(field).collect::<Vec<_>>()));
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_column_dictionary_enabled("pos".into(), false)
        .set_statistics_enabled(EnabledStatistics::None);
    let mut writer = parquet_writer(schema.clone(), properties.build())?;
    let batch_rows = rows.len().min(8192) as usize;
    let rows: Vec<_> = rows.iter().map(i64::from).collect();
    let urls = StringArray::from_iter_values(std::iter::repeat_n(url, batch_rows));
    for rows in rows.chunks(batch_rows.max(1)) {
        let arrays: Vec<ArrayRef> =
            vec![Arc::new(urls.slice(0, rows.len())), Arc::new(Int64Array::from(rows.to_vec()))];
        writer.write(&RecordBatch::try_new(schema.clone(), arrays)?)?;
    }
    writer.into_inner()
}

/// Returns the deleted rows that a delete file lists, by the key of their data file.
pub async fn read(root: &LakeRoot, table: &TableName, file: &ContentFile) -> Result<HashMap<String, RoaringBitmap>> {
    let file = file.data_file();
    let mut by_url = HashMap::<String, RoaringBitmap>::new();
    let converter = Layout { table: table.clone(), fields: Vec::new(), limits: LIMITS };
    let mut reader = DataFileReader::open(root, &file, &columns(), file.all_rows(), converter).await?;
    while let Some(chunk) = reader.next().await? {
        let values = as_rows(&chunk.arrays)?;
        for i in 0..values.len() {
            let (Value::Text(url), Value::Int64(row)) = (values.value(0, i), values.value(1, i)) else { continue };
            match by_url.get_mut(url) {
                Some(rows) => _ = rows.insert(row as u32),
                None => _ = by_url.insert(url.into(), [row as u32].into()),
            }
        }
    }
    by_url.into_iter().map(|(url, rows)| Ok((root.key(&url)?, rows))).collect()
}
