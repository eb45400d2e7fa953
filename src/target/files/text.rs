//! CSV and JSON Lines, made from the Parquet in which rows are staged.

use std::io::{self, Write};

use super::PlainFiles;
use crate::{
    model::{ColumnKind, Compression, Error, FileFormat, FilesPlan, Result, Rows, TableName, Value},
    target::{
        lake::{Change, FILE_BYTES, Format, Reader, Stored, view},
        plain::Layout,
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

/// The keys of staged files that hold the change's rows as they are to be published.
pub async fn in_final_form(files: &PlainFiles, name: &TableName, change: &Change) -> Result<Vec<String>> {
    if files.plan.format == FileFormat::Parquet {
        return Ok(change.added.iter().map(|file| file.key.clone()).collect());
    }
    let (lines, mut keys) = (std::sync::Arc::new(Lines::new(&files.plan, change)), Vec::new());
    let converter = Layout { table: name.clone(), fields: Vec::new(), limits: files.traits().limits };
    for file in &change.added {
        let rows = file.all_rows();
        let mut reader = Reader::open(&files.site, file, &change.schema.columns, rows, converter.clone()).await?;
        let mut next = reader.next().await?;
        while next.is_some() {
            let mut packer = Packer::new(files.plan.compression).map_err(Error::internal)?;
            packer.write(lines.header().as_bytes()).map_err(Error::internal)?;
            while let Some(chunk) = next.take_if(|_| (packer.len() as u64) < FILE_BYTES) {
                let (rows, lines) = (view(&chunk.arrays)?, lines.clone());
                let packed =
                    tokio::task::spawn_blocking(move || packer.write(lines.of(&rows).as_bytes()).map(|()| packer));
                packer = packed.await.map_err(Error::internal)?.map_err(Error::internal)?;
                next = reader.next().await?;
            }
            let key = format!("{}-{}.staged", file.key.trim_end_matches(".staged"), keys.len());
            files.site.store.put(&key, packer.finish().map_err(Error::internal)?.into()).await?;
            keys.push(key);
        }
    }
    Ok(keys)
}

struct Lines {
    is_csv: bool,
    escapes_formulas: bool,
    /// With whether it is text in the source. A negative number is no formula.
    columns: Vec<(Stored, bool)>,
}

impl Lines {
    fn new(plan: &FilesPlan, change: &Change) -> Self {
        let is_text = |stored: &Stored| {
            let mut columns = change.mark.records.values().flat_map(|loaded| &loaded.table.columns);
            columns.any(|column| column.target == stored.name && column.kind.is_text() && !column.is_numeric())
        };
        let columns = change.schema.columns.iter().map(|stored| (stored.clone(), is_text(stored))).collect();
        Self { is_csv: plan.format == FileFormat::Csv, escapes_formulas: plan.escape_formulas, columns }
    }

    fn header(&self) -> String {
        let mut line = String::new();
        for (at, (column, _)) in self.columns.iter().enumerate().filter(|_| self.is_csv) {
            quote(&column.name, self.escapes_formulas, &mut line);
            line.push(if at + 1 < self.columns.len() { ',' } else { '\n' });
        }
        line
    }

    fn of(&self, rows: &Rows) -> String {
        let (mut out, mut printed) = (String::new(), String::new());
        let names: Vec<_> = self.columns.iter().map(|(column, _)| format!("{}:", json(&column.name))).collect();
        for row in 0..rows.len() {
            out.extend((!self.is_csv).then_some('{'));
            for (at, (column, is_text)) in self.columns.iter().enumerate() {
                out.extend((at > 0).then_some(','));
                let value = rows.value(at, row);
                printed.clear();
                value.print(column.kind, &mut printed);
                if !self.is_csv {
                    out.push_str(&names[at]);
                }
                match value {
                    Value::Null if self.is_csv => {}
                    Value::Null => out.push_str("null"),
                    Value::Bool(value) => out.push_str(if value { "true" } else { "false" }),
                    _ if self.is_csv => quote(&printed, self.escapes_formulas && *is_text, &mut out),
                    // NaN and the infinities are not numbers to JSON.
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

/// The empty string is quoted, which keeps it apart from NULL.
fn quote(text: &str, escapes_formula: bool, out: &mut String) {
    let is_formula =
        escapes_formula && (text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']));
    if !is_formula && !text.is_empty() && text.trim() == text && !text.contains(['"', ',', ';', '\t', '\n', '\r']) {
        return out.push_str(text);
    }
    out.extend([if is_formula { "\"'" } else { "\"" }, &text.replace('"', "\"\""), "\""]);
}

enum Packer {
    Plain(Vec<u8>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl Packer {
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
