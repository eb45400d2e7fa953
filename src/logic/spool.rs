//! Rows on the local disk, so that a result of any size takes the memory of one row.
//!
//! A row is its number of cells, then each cell's length and its text as PostgreSQL prints it. The numbers are 32 bits,
//! big-endian. Python steps write the same.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    failed, scratch_failed,
    variable::{LARGEST, Variable, too_large},
};
use crate::model::{ColumnKind, Result};

/// In place of a length.
const NULL: u32 = u32::MAX;

pub type Row = Vec<Option<String>>;

#[derive(Clone, Debug, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: ColumnKind,
    /// A decimal with no fixed scale. Its kind is `Other`.
    #[serde(default)]
    pub numeric: bool,
}

impl Field {
    pub fn is_number(&self) -> bool {
        use ColumnKind::*;
        self.numeric || matches!(self.kind, Int16 | Int32 | Int64 | Float32 | Float64 | Decimal { .. })
    }
}

pub struct Spool {
    pub fields: Vec<Field>,
    pub rows: u64,
    pub path: PathBuf,
}

pub struct SpoolWriter {
    file: BufWriter<File>,
    spool: Spool,
    bytes: u64,
    /// The variable that the rows are for, which has a limit.
    variable: Option<String>,
}

impl SpoolWriter {
    pub fn new(path: &Path, variable: Option<&str>) -> Result<Self> {
        let file = BufWriter::new(File::create(path).map_err(scratch_failed)?);
        let spool = Spool { fields: Vec::new(), rows: 0, path: path.to_owned() };
        Ok(Self { file, spool, bytes: 0, variable: variable.map(Into::into) })
    }

    pub fn push(&mut self, cells: &[Option<&str>]) -> Result<()> {
        self.spool.rows += 1;
        self.bytes += cells.iter().map(|cell| cell.map_or(0, str::len) as u64 + 1).sum::<u64>();
        if let Some(variable) = self.variable.as_ref().filter(|_| self.bytes > LARGEST) {
            return Err(too_large(variable));
        }
        let mut put = |number: u32, text: &str| {
            self.file.write_all(&number.to_be_bytes()).and_then(|()| self.file.write_all(text.as_bytes()))
        };
        put(cells.len() as u32, "").map_err(scratch_failed)?;
        for cell in cells {
            put(cell.map_or(NULL, |text| text.len() as u32), cell.unwrap_or_default()).map_err(scratch_failed)?;
        }
        Ok(())
    }

    pub fn finish(mut self, fields: Vec<Field>) -> Result<Spool> {
        self.file.flush().map_err(scratch_failed)?;
        Ok(Spool { fields, ..self.spool })
    }
}

impl Spool {
    /// A row that ends early has NULL in the other columns.
    pub fn read(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let (mut file, width) = (BufReader::new(File::open(&self.path).map_err(scratch_failed)?), self.fields.len());
        Ok((0..self.rows).map(move |_| {
            let mut row = read_row(&mut file).map_err(scratch_failed)?;
            row.resize(width, None);
            Ok(row)
        }))
    }

    pub fn expect_distinct_names(&self) -> Result<()> {
        let mut names = std::collections::BTreeSet::new();
        match self.fields.iter().find(|field| !names.insert(&field.name)) {
            Some(field) => Err(failed(format!("Two columns are named {}", field.name), "Rename one with AS.")),
            None => Ok(()),
        }
    }

    pub fn named(&self, row: Row) -> Vec<(String, Variable)> {
        self.fields.iter().zip(row).map(|(field, cell)| (field.name.clone(), Variable::of_cell(field, cell))).collect()
    }

    pub fn variable(&self, name: &str, always_list: bool) -> Result<Variable> {
        self.expect_distinct_names()?;
        let (mut items, mut bytes) = (Vec::new(), 0);
        for row in self.read()? {
            let item = match <[_; 1]>::try_from(self.named(row?)) {
                Ok([(_, only)]) => only,
                Err(cells) => Variable::Row(cells),
            };
            bytes += item.json().len() as u64 + 1;
            if bytes > LARGEST {
                return Err(too_large(name));
            }
            items.push(item);
        }
        Ok(if items.len() == 1 && !always_list { items.remove(0) } else { Variable::List(items) })
    }

    /// For stores whose decimals have a fixed scale: the one that holds every value, or else text.
    pub fn fixed_kinds(&self) -> Result<Vec<ColumnKind>> {
        const DIGITS: usize = 38;
        let mut widths: Vec<_> = self.fields.iter().map(|field| field.numeric.then_some((0, 0))).collect();
        if widths.iter().any(Option::is_some) {
            for row in self.read()? {
                for (width, cell) in widths.iter_mut().zip(row?) {
                    let (Some((whole, scale)), Some(cell)) = (*width, cell) else { continue };
                    let (before, after) = cell.split_once('.').unwrap_or((&cell, ""));
                    let is_finite = cell.ends_with(|last: char| last.is_ascii_digit());
                    *width = is_finite.then_some((whole.max(before.len()), scale.max(after.len())));
                }
            }
        }
        let kind = |(field, width): (&Field, Option<(usize, usize)>)| match width {
            Some((whole, scale)) if whole + scale <= DIGITS => {
                ColumnKind::Decimal { precision: DIGITS as u8, scale: scale as u8 }
            }
            _ if field.kind == ColumnKind::Uuid => ColumnKind::Text,
            _ => field.kind,
        };
        Ok(self.fields.iter().zip(widths).map(kind).collect())
    }
}

fn read_row(file: &mut impl Read) -> io::Result<Row> {
    let number = |file: &mut dyn Read| {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| u32::from_be_bytes(bytes))
    };
    let cells = (0..number(file)?).map(|_| match number(file)? {
        NULL => Ok(None),
        length => {
            let mut bytes = vec![0; length as usize];
            file.read_exact(&mut bytes)?;
            String::from_utf8(bytes).map(Some).map_err(io::Error::other)
        }
    });
    cells.collect()
}
