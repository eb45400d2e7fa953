//! Runs the steps of one case, and compares the target table with the expected rows after each load.

use std::sync::Arc;

use futures::TryStreamExt;

use super::{
    check_failed,
    compare::{as_stored, first_difference, text_rows},
    expected::Expected,
    loader::Loader,
    published,
    script::{Case, Row, Step, column, encode, row},
};
use crate::{
    model::{
        ChangeMetadata, ColumnId, Connector, Error, LakeFormat, LayoutRule, NameCase, Op, Reason, Result, Table,
        TableName,
    },
    target::{ReadBack, TableCheckpoint, TableRole, warehouse::TextRow},
};

struct Runner<'a> {
    connector: &'a Connector,
    loader: &'a mut Loader,
    /// The table as the source has it now.
    table: Table,
    /// `None` before the first snapshot.
    checkpoint: Option<TableCheckpoint>,
    expected: Expected,
    last_column_id: ColumnId,
}

pub async fn run(connector: &Connector, loader: &mut Loader, case: &Case, name: TableName) -> Result<()> {
    let table = case.table(name, connector);
    if table.keeps_versions() && connector.only_appends() {
        let cause = "The files connector cannot change a row that it has published";
        return Err(Error::new(Reason::InvalidSpec, cause, "Use AppendOnly."));
    }
    let expected = Expected::new(connector.only_appends());
    let last_column_id = table.columns.len() as ColumnId;
    let mut runner = Runner { connector, loader, table, checkpoint: None, expected, last_column_id };
    for (step, number) in case.steps.iter().zip(1..) {
        runner.step(*step).await.map_err(|error| match error.reason {
            reason if Some(reason) == case.may_refuse => error,
            // Their remedies say that a worker recovers by itself, which does not apply here.
            Reason::TargetDiverged | Reason::PositionMoved => at_step(number, *step, check_failed(&error.cause)),
            _ => at_step(number, *step, error),
        })?;
    }
    Ok(())
}

fn at_step(number: u32, step: Step, error: Error) -> Error {
    let what = if matches!(step, Step::Snapshot(_)) { "a snapshot" } else { "changes" };
    Error { cause: format!("The test table failed at step {number}, which loads {what}. {}", error.cause), ..error }
}

impl Runner<'_> {
    async fn step(&mut self, step: Step) -> Result<()> {
        let (interruption, changes) = match step {
            Step::Snapshot(rows) => {
                let rows: Vec<_> = rows.iter().map(|text| (Op::Snapshot, row(&self.table, text))).collect();
                self.checkpoint = Some(self.loader.snapshot(self.checkpoint.as_ref(), &mut self.table, &rows).await?);
                self.expected.snapshot(&self.table, &rows);
                return self.compare().await;
            }
            Step::Load(changes) => (None, changes),
            Step::Interrupted(interruption, changes) => (Some(interruption), changes),
            _ => return self.redefine(step),
        };
        let changes: Vec<_> = changes.iter().map(|(op, text)| (*op, row(&self.table, text))).collect();
        let old = self.checkpoint.take().ok_or_else(|| Error::internal("a case has changes before its snapshot"))?;
        self.checkpoint = Some(self.loader.load(&old, &self.table, &changes, interruption).await?);
        self.expected.load(&self.table, &changes);
        self.compare().await
    }

    fn redefine(&mut self, step: Step) -> Result<()> {
        let naming = self.connector.naming(NameCase::Native);
        let mut layout = LayoutRule::default();
        match step {
            Step::Add(definition, default) => {
                self.last_column_id += 1;
                let mut added = column(self.last_column_id, definition, naming);
                added.value_in_older_rows = default.map(String::from);
                self.expected.alter(&|row| row.extend(default.map(|text| (added.target.clone(), text.into()))));
                self.table.columns.push(added);
            }
            Step::Change(name, definition) => {
                for old in self.table.columns.iter_mut().filter(|column| column.name == name) {
                    let new = column(old.id, definition, naming);
                    self.expected.alter(&|row| rename(row, &old.target, &new.target));
                    *old = new;
                }
            }
            Step::Remove(name) => {
                self.table.columns.retain(|column| column.name != name);
                self.expected.alter(&|row| drop(row.remove(&naming.sanitize(name))));
            }
            Step::PartitionBy(field) => layout.partition_by = Some(vec![field.parse().map_err(Error::internal)?]),
            Step::ClusterBy(name) => layout.cluster_by = Some(vec![name.into()]),
            Step::Snapshot(_) | Step::Load(_) | Step::Interrupted(..) => {}
        }
        layout.check(self.connector).map_err(|problem| Error::new(Reason::InvalidRule, problem, ""))?;
        self.table.layout.override_with(&layout);
        Ok(())
    }

    async fn compare(&mut self) -> Result<()> {
        self.compare_rows(as_stored(&self.table), self.expected.rows.clone()).await?;
        if self.table.keeps_versions() {
            self.compare_rows(self.table.clone(), self.expected.source.clone()).await?;
        }
        Ok(())
    }

    async fn compare_rows(&mut self, stored: Table, rows: Vec<Row>) -> Result<()> {
        let stored = Arc::new(stored);
        let (expected, found) = if let Connector::Lake(lake) = self.connector
            && let LakeFormat::Files(files) = &lake.format
        {
            (text_rows(&stored, &rows), published::read(&lake.location, files, &stored).await?)
        } else {
            let ReadBack { layout, pages } = self.loader.connection(TableRole::Live).await?.read_back(&stored).await?;
            let found: Vec<TextRow> = pages.try_concat().await?;
            let rows: Vec<_> = rows.into_iter().map(|row| (Op::Snapshot, row)).collect();
            (layout.print_rows(encode(&stored.columns, &rows, ChangeMetadata::default())?)?, found)
        };
        first_difference(&stored, expected, found).map_or(Ok(()), |difference| Err(check_failed(&difference)))
    }
}

fn rename(row: &mut Row, from: &str, to: &str) {
    if let Some(value) = row.remove(from) {
        row.insert(to.into(), value);
    }
}
