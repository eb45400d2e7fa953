//! What one transaction does to one table, worked out in staging tables. Nothing here changes the table itself.
//!
//! Whatever depends on the table's present rows is computed before the commit, so that what is left for the commit
//! reads only staging tables and can be repeated.

use std::collections::BTreeSet;

use super::{
    Session, diverged,
    dml::GONE,
    form::{Form, SLICE, same},
    journal::{Segment, Step},
    stage::{Extra, Filling, Mark},
};
use crate::{
    model::{BackfillMode, ChangeMetadata, ChangeSet, MergeMethod, Op, Position, Result, TableName, Value},
    target::{
        plain::{Fill, Row},
        reload_plan::{Merge, Strategy},
    },
};

pub struct Load {
    session: Session,
    prefix: String,
    pub form: Form,
    now: i64,
    /// The table's present rows come before `logs`. Otherwise they go.
    keeps: bool,
    logs: Vec<String>,
    /// The stage of one of the logs, while rows can be added to it.
    pub filling: Option<Filling>,
    slice: i64,
    /// How many rows of the logs can have one key.
    layers: usize,
    /// A keyless table loses rows.
    cancels: bool,
    pub scratch: Vec<TableName>,
    /// Once it is worked out, what the commit must run, if anything.
    pub step: Option<Option<Step>>,
}

impl Load {
    pub fn new(session: &Session, prefix: &str, form: Form, now: i64) -> Self {
        Self {
            session: session.clone(),
            prefix: prefix.into(),
            form,
            now,
            keeps: true,
            logs: Vec::new(),
            filling: None,
            slice: 0,
            layers: 0,
            cancels: false,
            scratch: Vec::new(),
            step: None,
        }
    }

    pub async fn reload(&mut self, segments: &[Segment], strategy: Strategy, stamp: ChangeMetadata) -> Result<()> {
        match strategy {
            Strategy::Create | Strategy::Convert | Strategy::Empty | Strategy::UpdateInPlace => self.restart(None),
            Strategy::Merge(Merge::ReplaceLiveRows) => self.keep_only(&self.form.is_deleted(true)).await?,
            Strategy::Merge(Merge::SoftDeleteMissing) => self.mark_all_deleted(stamp).await?,
            Strategy::Merge(Merge::AppendToHistory) => {
                let (marks, zero) = (self.form.marks(Op::Truncate, stamp, self.now)?, self.form.number(0));
                self.logs.push(self.form.select(|at| marks[at].clone(), &zero, &zero, ""));
            }
            Strategy::Merge(Merge::KeepAdopted) => {
                let order = self.form.position(Fill::Order).unwrap_or_default();
                self.keep_only(&format!("{} IS NULL", same(order))).await?;
            }
            Strategy::Merge(Merge::Skip | Merge::Append | Merge::KeepMissing) => {}
        }
        if segments.is_empty() {
            return Ok(());
        }
        let form = &self.form;
        let parts: Option<Vec<_>> = segments.iter().map(|segment| form.segment(segment)).collect::<Result<_>>()?;
        let changed = || diverged(format!("A column of {} changed its type during the snapshot", form.table.name));
        let mut log = parts.ok_or_else(changed)?.join(" UNION ALL ");
        if segments.iter().any(|segment| segment.removes) {
            log = form.latest(&log);
        }
        (self.slice, self.layers) = (self.slice + 1, self.layers + 1);
        let (loaded_at, now) = self.loaded_at()?;
        let value = |at| if at == loaded_at { now.clone() } else { same(at) };
        let from = format!("FROM ({log}) q WHERE q.{GONE} = 0");
        self.logs.push(form.select(value, &form.number(self.slice), &form.number(0), &from));
        Ok(())
    }

    pub async fn merge(&mut self, delta: &ChangeSet) -> Result<()> {
        let (soft, keyless) = (self.form.table.has_soft_deletes(), self.form.key.is_empty());
        self.slice += 1;
        let completed = self.complete(delta, soft && !keyless).await?;
        match delta.truncate {
            Some(row) if soft => self.mark_all_deleted(delta.metadata(row)).await?,
            Some(_) => self.restart(None),
            None => {}
        }
        self.logs.extend(completed);
        self.layers += 1;

        let whole = delta.writes.iter().filter(|write| write.image.origin().is_none());
        self.add(delta, &whole.map(Row::from).collect::<Vec<_>>(), false)?;
        let copies =
            delta.removals.iter().flat_map(|removal| std::iter::repeat_n(removal.row, removal.copies as usize));
        let removed: Vec<_> = copies.map(Row::removed).collect();
        self.cancels |= keyless && !removed.is_empty();
        match (soft, keyless) {
            (false, _) => self.add(delta, &removed, true),
            (true, false) => Ok(()),
            // A live copy goes, and a marked one comes.
            (true, true) => {
                self.add(delta, &removed.iter().map(|&row| Row { op: Op::Update, ..row }).collect::<Vec<_>>(), true)?;
                self.add(delta, &removed, false)
            }
        }
    }

    pub async fn rewind(&mut self, lsn: Position) -> Result<()> {
        let position = self.form.position(Fill::Lsn).unwrap_or_default();
        self.keep_only(&format!("coalesce(q.c{position}, 0) < {}", lsn.0)).await
    }

    /// Works out [`Load::step`].
    pub async fn prepare(&mut self) -> Result<()> {
        if self.step.is_none() {
            self.step = Some(if self.keeps && self.logs.is_empty() { None } else { Some(self.last_step().await?) });
        }
        Ok(())
    }

    async fn last_step(&mut self) -> Result<Step> {
        let (method, keyed) = (self.form.method()?, !self.form.dml().key.is_empty());
        let shares = self.form.table.is_member();
        let overwrites = !self.keeps || self.cancels || keyed && method == MergeMethod::SwitchMerge;
        self.load_stage().await?;
        let mut rows = match self.logs.join(" UNION ALL ") {
            _ if overwrites && shares && keyed => self.replacing().await?,
            _ if overwrites => self.present().await?,
            log if keyed && self.layers > 1 => self.form.latest(&log),
            log => log,
        };
        let calculates = !self.form.table.shaping.calculated.is_empty();
        if calculates {
            rows = self.form.calculated(&rows);
        }
        // An expression must fail before the commit, and a statement that reads no staging table could not be fenced.
        if calculates
            || overwrites && (self.keeps || shares)
            || !self.scratch.iter().any(|table| rows.contains(&table.name))
        {
            rows = format!("SELECT * FROM {}", self.store(&rows).await?);
        }
        let spare = self.session.scratch(&self.prefix);
        let (dialect, table) = (&*self.session.dialect, self.form.dml());
        let own = self.form.is_own(|at| table.column(at));
        Ok(if overwrites && shares && !keyed {
            // It reads the staging table only so that it cannot outlive it.
            let delete = format!("DELETE FROM {} WHERE {own} AND (SELECT count(*) FROM ({rows}) q) >= 0", table.name());
            Step::rows(vec![delete, table.insert(&rows)])
        } else if overwrites && !shares {
            let statements = dialect.overwrite(&table, &rows, &spare);
            self.scratch.extend(statements.iter().any(|sql| sql.contains(&spare.name)).then_some(spare));
            Step::rows(statements)
        } else if keyed {
            Step::rows(table.upsert(method, &rows))
        } else {
            let (position, now) = self.loaded_at()?;
            dialect.append(&table, &rows, &format!("{} = {now} AND {own}", table.column(position)))
        })
    }

    fn add(&mut self, delta: &ChangeSet, rows: &[Row], gone: bool) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut filling = self.filling.take().unwrap_or_else(|| {
            let name = self.new_name();
            self.logs.push(self.form.staged(&self.session.dialect.table(&name)));
            Filling::new(name)
        });
        filling.add(&self.form, delta, rows, Mark { slice: self.slice, gone, now: self.now }, &[])?;
        self.filling = Some(filling);
        Ok(())
    }

    /// A log of the rows that need values of their old rows: those with an unchanged large value, and with `marks`
    /// those that are deleted softly.
    async fn complete(&mut self, delta: &ChangeSet, marks: bool) -> Result<Option<String>> {
        let writes: Vec<_> = delta.writes.iter().filter_map(|write| Some((write, write.image.origin()?))).collect();
        let removals = if marks { &delta.removals[..] } else { &[] };
        if writes.is_empty() && removals.is_empty() {
            return Ok(None);
        }
        let cells =
            writes.iter().flat_map(|(write, _)| write.image.unchanged_toast.iter().flat_map(|carried| &carried.cells));
        let mut carried: BTreeSet<_> = cells.map(|cell| cell.0).collect();
        if !removals.is_empty() {
            carried.extend((0..self.form.table.columns.len()).filter(|at| !self.form.key.contains(at)));
        }
        let carried: Vec<_> = carried.into_iter().collect();
        let lacking = writes.iter().map(|&(write, origin)| {
            let lacks =
                carried.iter().map(|&at| if write.image.row_holding(at).is_none() { 'y' } else { 'n' }).collect();
            (Row::from(write), Extra { origin, lacks, needed: true })
        });
        let marked = removals.iter().map(|removal| {
            (Row::removed(removal.row), Extra { origin: removal.row, lacks: "y".repeat(carried.len()), needed: false })
        });
        let (rows, extras): (Vec<_>, Vec<_>) = lacking.chain(marked).unzip();

        let mut filling = Filling::new(self.new_name());
        filling.add(&self.form, delta, &rows, Mark { slice: self.slice, gone: false, now: self.now }, &extras)?;
        filling.load(&self.session).await?;
        self.load_stage().await?;
        let stage = self.session.dialect.table(&filling.stage.name);
        let completed = self.store(&self.form.completed(&stage, &self.history(), &carried)).await?;
        if !writes.is_empty() {
            let found = self.session.number(&format!("SELECT count(*) FROM {completed} WHERE tr_needed = 1")).await?;
            self.expect_all(writes.len() as i64 - found)?;
        }
        Ok(Some(self.form.pass(&format!("FROM {completed} q"))))
    }

    async fn mark_all_deleted(&mut self, stamp: ChangeMetadata) -> Result<()> {
        let present = self.present().await?;
        let (form, marks) = (&self.form, self.form.marks(Op::Truncate, stamp, self.now)?);
        let value = |at: usize| match form.layout.fields[at].fill {
            Fill::Data(_) => same(at),
            _ => format!("CASE WHEN {} THEN q.c{at} ELSE {} END", form.is_deleted(true), marks[at]),
        };
        let marked = form.select(value, &form.number(0), &format!("q.{GONE}"), &format!("FROM ({present}) q"));
        let stored = self.store(&marked).await?;
        self.restart(Some(stored));
        Ok(())
    }

    async fn keep_only(&mut self, condition: &str) -> Result<()> {
        let present = self.present().await?;
        let stored = self.store(&self.form.filter(&present, condition)).await?;
        self.restart(Some(stored));
        Ok(())
    }

    /// From here on, the table's rows are those of this staging table, or none.
    fn restart(&mut self, from: Option<String>) {
        self.logs = from.iter().map(|table| self.form.pass(&format!("FROM {table} q"))).collect();
        (self.keeps, self.filling, self.layers, self.cancels) = (false, None, self.logs.len(), false);
    }

    /// A log of the rows that the table would have if the transaction ended here.
    async fn present(&mut self) -> Result<String> {
        self.load_stage().await?;
        let (form, history) = (&self.form, self.history());
        if self.cancels {
            // A table that began blank lacks the older rows.
            if form.table.start != BackfillMode::Skipped {
                self.expect_all(self.session.number(&form.overdrawn(&history)).await?)?;
            }
            return Ok(form.uncancelled(&history));
        }
        let folds = !form.dml().key.is_empty() && self.layers + usize::from(self.keeps) > 1;
        Ok(form.filter(&if folds { form.latest(&history) } else { history }, &format!("q.{GONE} = 0")))
    }

    /// The same for a member with a key, and a removal of each of its other rows.
    async fn replacing(&mut self) -> Result<String> {
        let (present, form) = (self.present().await?, &self.form);
        let removals = form.select(same, &form.number(-1), &form.number(1), &format!("FROM ({}) q", form.installed()));
        Ok(form.latest(&format!("{removals} UNION ALL {present}")))
    }

    fn history(&self) -> String {
        let own = match self.keeps {
            true => Some(self.form.installed()),
            false => self.logs.is_empty().then(|| self.form.filter(&self.form.installed(), &format!("q.{SLICE} < 0"))),
        };
        own.into_iter().chain(self.logs.iter().cloned()).collect::<Vec<_>>().join(" UNION ALL ")
    }

    async fn load_stage(&mut self) -> Result<()> {
        match &mut self.filling {
            Some(filling) => filling.load(&self.session).await,
            None => Ok(()),
        }
    }

    /// Puts a query's result in a staging table, and returns its quoted name.
    async fn store(&mut self, query: &str) -> Result<String> {
        let name = self.new_name();
        self.session.execute(&self.session.dialect.create_as(&name, query)).await?;
        Ok(self.session.dialect.table(&name))
    }

    fn new_name(&mut self) -> TableName {
        let name = self.session.scratch(&self.prefix);
        self.scratch.push(name.clone());
        name
    }

    fn loaded_at(&self) -> Result<(usize, String)> {
        let position = self.form.position(Fill::LoadedAt).unwrap_or_default();
        Ok((position, self.form.literal(&self.form.layout.fields[position], Value::Int64(self.now))?))
    }

    fn expect_all(&self, missing: i64) -> Result<()> {
        if missing <= 0 {
            return Ok(());
        }
        let table = &self.form.table.target;
        Err(diverged(format!("{table} in the target lacks {missing} of the rows that the source has changed")))
    }
}
