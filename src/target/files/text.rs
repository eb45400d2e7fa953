//! Converts staged Parquet files to CSV or JSON Lines.

use std::io::{self, Write};

use super::PlainFiles;
use crate::{
    model::{ColumnKind, Compression, Error, FileFormat, FilesPlan, Result, Rows, TableName, Value},
    target::{
        lake::{DataFileReader, FILE_BYTES, LakeColumn, TableChange, TableFormat, as_rows},
        layout::Layout,
    },
};

pub fn extension(plan: &FilesPlan) -> String {
    let format = match plan.format {
        FileFormat::Parquet => return "parquet".into(),
        FileFormat::Csv => "csv",
        FileFormat::JsonLines => "jsonl",
    };
    match plan.compression {
        Compression::Gzip => format!("{format}.gz"),
        Compression::Zstd => format!("{format}.zst"),
        Compression::None | Compression::Snappy => format.into(),
    }
}

/// Converts the change's files to the published format if necessary. Returns the keys of the staged files to publish.
pub async fn convert_for_publishing(files: &PlainFiles, name: &TableName, change: &TableChange) -> Result<Vec<String>> {
    if files.plan.format == FileFormat::Parquet {
        return Ok(change.added.iter().map(|file| file.key.clone()).collect());
    }
    let formatter = std::sync::Arc::new(LineFormatter::new(&files.plan, change));
    let mut keys = Vec::new();
    let converter = Layout { table: name.clone(), fields: Vec::new(), limits: files.capabilities().limits };
    for file in &change.added {
        let rows = file.all_rows();
        let mut reader =
            DataFileReader::open(&files.root, file, &change.schema.columns, rows, converter.clone()).await?;
        let mut next = reader.next().await?;
        while next.is_some() {
            let mut compressor = Compressor::new(files.plan.compression).map_err(Error::internal)?;
            compressor.write(formatter.header().as_bytes()).map_err(Error::internal)?;
            while let Some(chunk) = next.take_if(|_| (compressor.len() as u64) < FILE_BYTES) {
                let (rows, formatter) = (as_rows(&chunk.arrays)?, formatter.clone());
                let compressed = tokio::task::spawn_blocking(move || {
                    compressor.write(formatter.format_rows(&rows).as_bytes()).map(|()| compressor)
                });
                compressor = compressed.await.map_err(Error::internal)?.map_err(Error::internal)?;
                next = reader.next().await?;
            }
            let key = format!("{}-{}.staged", file.key.trim_end_matches(".staged"), keys.len());
            files.root.store.put(&key, compressor.finish().map_err(Error::internal)?.into()).await?;
            keys.push(key);
        }
    }
    Ok(keys)
}

struct LineFormatter {
    is_csv: bool,
    escapes_formulas: bool,
    /// Each column, and whether it is text in the source. Only text is escaped, since a negative number is not a
    /// formula.
    columns: Vec<(LakeColumn, bool)>,
}

impl LineFormatter {
    fn new(plan: &FilesPlan, change: &TableChange) -> Self {
        let is_text = |stored: &LakeColumn| {
            let mut columns = change.load_state.checkpoints.values().flat_map(|checkpoint| &checkpoint.table.columns);
            columns.any(|column| column.target == stored.name && column.kind.is_text() && !column.is_numeric())
        };
        let columns = change.schema.columns.iter().map(|stored| (stored.clone(), is_text(stored))).collect();
        Self { is_csv: plan.format == FileFormat::Csv, escapes_formulas: plan.escape_formulas, columns }
    }

    fn header(&self) -> String {
        let mut line = String::new();
        for (i, (column, _)) in self.columns.iter().enumerate().filter(|_| self.is_csv) {
            quote(&column.name, self.escapes_formulas, &mut line);
            line.push(if i + 1 < self.columns.len() { ',' } else { '\n' });
        }
        line
    }

    fn format_rows(&self, rows: &Rows) -> String {
        let (mut out, mut printed) = (String::new(), String::new());
        let names: Vec<_> = self.columns.iter().map(|(column, _)| format!("{}:", json(&column.name))).collect();
        for row in 0..rows.len() {
            if !self.is_csv {
                out.push('{');
            }
            for (i, (column, is_text)) in self.columns.iter().enumerate() {
                if i > 0 {
                    out.push(',');
                }
                let value = rows.value(i, row);
                printed.clear();
                value.print(column.kind, &mut printed);
                if !self.is_csv {
                    out.push_str(&names[i]);
                }
                match value {
                    Value::Null if self.is_csv => {}
                    Value::Null => out.push_str("null"),
                    Value::Bool(value) => out.push_str(if value { "true" } else { "false" }),
                    _ if self.is_csv => quote(&printed, self.escapes_formulas && *is_text, &mut out),
                    // JSON has no numbers for NaN and the infinities, so those are written as strings.
                    _ if is_number(column.kind) && printed.ends_with(|last: char| last.is_ascii_digit()) => {
                        out.push_str(&printed)
                    }
                    _ => out.push_str(&json(&printed)),
                }
            }
            out.push_str(if self.is_csv { "\n" } else { "}\n" });
        }
        out
    }
}

pub fn is_number(kind: ColumnKind) -> bool {
    matches!(
        kind,
        ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 | ColumnKind::Float32 | ColumnKind::Float64
    )
}

fn json(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// Appends a CSV field, quoted if necessary. The empty string is quoted to distinguish it from NULL.
fn quote(text: &str, escapes_formula: bool, out: &mut String) {
    let is_formula =
        escapes_formula && (text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']));
    if !is_formula && !text.is_empty() && text.trim() == text && !text.contains(['"', ',', ';', '\t', '\n', '\r']) {
        out.push_str(text);
        return;
    }
    out.extend([if is_formula { "\"'" } else { "\"" }, &text.replace('"', "\"\""), "\""]);
}

enum Compressor {
    Plain(Vec<u8>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl Compressor {
    fn new(compression: Compression) -> io::Result<Self> {
        Ok(match compression {
            Compression::Gzip => Self::Gzip(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2))),
            Compression::Zstd => Self::Zstd(zstd::Encoder::new(Vec::new(), 1)?),
            Compression::None | Compression::Snappy => Self::Plain(Vec::new()),
        })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Plain(out) => out.write_all(bytes),
            Self::Gzip(out) => out.write_all(bytes),
            Self::Zstd(out) => out.write_all(bytes),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Plain(out) => out.len(),
            Self::Gzip(out) => out.get_ref().len(),
            Self::Zstd(out) => out.get_ref().len(),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Plain(out) => Ok(out),
            Self::Gzip(out) => out.finish(),
            Self::Zstd(out) => out.finish(),
        }
    }
}
