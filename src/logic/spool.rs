//! Spools a result to the local disk, so that a result of any size needs only the memory of one row.
//!
//! Each row is written as its number of cells, followed by each cell's length and its text as PostgreSQL prints it.
//! Counts and lengths are 32-bit big-endian integers. `tailrace.py` writes the same format.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    scratch_failed, step_failed,
    variable::{MAX_VARIABLE_BYTES, Variable, too_large},
};
use crate::model::{ColumnKind, Result};

/// The length that marks a NULL cell.
const NULL: u32 = u32::MAX;

pub type Row = Vec<Option<String>>;

#[derive(Clone, Debug, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: ColumnKind,
    /// Whether this is a decimal with no fixed scale. The kind of such a column is `Other`.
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
    /// The variable that will hold the rows, if any. Its size limit is enforced while the rows arrive.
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
        if let Some(variable) = &self.variable
            && self.bytes > MAX_VARIABLE_BYTES
        {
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
    /// Reads the rows back. A row with too few cells is padded with NULL.
    pub fn read(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let mut file = BufReader::new(File::open(&self.path).map_err(scratch_failed)?);
        let width = self.fields.len();
        Ok((0..self.rows).map(move |_| {
            let mut row = read_row(&mut file).map_err(scratch_failed)?;
            row.resize(width, None);
            Ok(row)
        }))
    }

    pub fn check_distinct_names(&self) -> Result<()> {
        let mut names = std::collections::BTreeSet::new();
        for Field { name, .. } in &self.fields {
            if !names.insert(name) {
                return Err(step_failed(format!("Two columns are named {name}"), "Rename one of them with AS."));
            }
        }
        Ok(())
    }

    pub fn named(&self, row: Row) -> Vec<(String, Variable)> {
        self.fields
            .iter()
            .zip(row)
            .map(|(field, cell)| (field.name.clone(), Variable::from_cell(field, cell)))
            .collect()
    }

    /// Returns the rows as the items of the variable `name`. A row with one column becomes a plain value.
    pub fn variable_items(&self, name: &str) -> Result<Vec<Variable>> {
        self.check_distinct_names()?;
        let mut items = Vec::new();
        let mut bytes = 0;
        for row in self.read()? {
            let item = match <[_; 1]>::try_from(self.named(row?)) {
                Ok([(_, only)]) => only,
                Err(cells) => Variable::Row(cells),
            };
            bytes += item.json().len() as u64 + 1;
            if bytes > MAX_VARIABLE_BYTES {
                return Err(too_large(name));
            }
            items.push(item);
        }
        Ok(items)
    }

    /// Returns the column kinds for a format whose decimals need a fixed scale. A decimal without one gets the smallest
    /// scale that holds all of its values, and stays text if there is none. A UUID becomes text.
    pub fn fixed_scale_kinds(&self) -> Result<Vec<ColumnKind>> {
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
