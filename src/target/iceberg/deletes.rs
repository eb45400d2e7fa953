//! Position delete files: Parquet with a data file's URL and a row's number in each row.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use parquet::{
    basic::{Compression, ZstdLevel},
    file::properties::{EnabledStatistics, WriterProperties},
};
use roaring::RoaringBitmap;

use super::{LIMITS, manifest::File};
use crate::{
    model::{ColumnKind, Error, FIELD_ID, Result, TableName, Value},
    storage::parquet_writer,
    target::{
        lake::{Reader, Site, Stored, view},
        plain::Layout,
    },
};

const PATH_ID: i32 = 2_147_483_546;

fn columns() -> [Stored; 2] {
    let path = Stored { id: PATH_ID, name: "file_path".into(), kind: ColumnKind::Text };
    [path, Stored { id: PATH_ID - 1, name: "pos".into(), kind: ColumnKind::Int64 }]
}

/// For the data file with this key and URL.
pub async fn write(site: &Site, folder: &str, of: &str, url: String, rows: &RoaringBitmap) -> Result<File> {
    let content = encode(&url, rows).map_err(Error::internal)?;
    let (key, bytes) =
        (format!("{folder}/data/{}-deletes.parquet", uuid::Uuid::new_v4().simple()), content.len() as i64);
    site.store.put(&key, content.into()).await?;
    // Readers that are older than `referenced_data_file` go by the bounds.
    let bound = vec![(PATH_ID.into(), url.clone().into_bytes())];
    let (thins, referenced, bounds) = (vec![of.into()], Some(url), [bound.clone(), bound]);
    Ok(File { url: site.url(&key), key, rows: rows.len() as i64, bytes, thins, referenced, bounds, ..File::default() })
}

fn encode(url: &str, rows: &RoaringBitmap) -> parquet::errors::Result<Vec<u8>> {
    let field = |(column, data_type): (Stored, _)| {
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
    let (rows, most): (Vec<_>, _) = (rows.iter().map(i64::from).collect(), rows.len().min(8192) as usize);
    let urls = StringArray::from_iter_values(std::iter::repeat_n(url, most));
    for rows in rows.chunks(most.max(1)) {
        let arrays: Vec<ArrayRef> =
            vec![Arc::new(urls.slice(0, rows.len())), Arc::new(Int64Array::from(rows.to_vec()))];
        writer.write(&RecordBatch::try_new(schema.clone(), arrays)?)?;
    }
    writer.into_inner()
}

/// By the key of the data file.
pub async fn read(site: &Site, table: &TableName, file: &File) -> Result<HashMap<String, RoaringBitmap>> {
    let (file, mut by_url) = (file.data_file(), HashMap::<String, RoaringBitmap>::new());
    let converter = Layout { table: table.clone(), fields: Vec::new(), limits: LIMITS };
    let mut reader = Reader::open(site, &file, &columns(), file.all_rows(), converter).await?;
    while let Some(chunk) = reader.next().await? {
        let values = view(&chunk.arrays)?;
        for at in 0..values.len() {
            let (Value::Text(url), Value::Int64(row)) = (values.value(0, at), values.value(1, at)) else { continue };
            match by_url.get_mut(url) {
                Some(rows) => _ = rows.insert(row as u32),
                None => _ = by_url.insert(url.into(), [row as u32].into()),
            }
        }
    }
    by_url.into_iter().map(|(url, rows)| Ok((site.key(&url)?, rows))).collect()
}
