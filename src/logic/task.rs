//! One try at a step that holds no others.

use std::{collections::BTreeMap, fs, path::PathBuf};

use super::{
    Host, Plan, failed, files,
    journal::Finished,
    python::{self, Output},
    scratch_failed,
    spool::{Spool, SpoolWriter},
    sql::{self, Engine, Receipt, Source, TableWrite},
    variable::{Kept, Scope},
    walk::Deadline,
};
use crate::{
    api::logic::{Destination, FileFormat, Python, Task, is_plain_path, template},
    model::Result,
};

pub struct Try<'a> {
    plan: &'a Plan,
    host: &'a dyn Host,
    step: &'a str,
    receipt: Receipt,
    scope: &'a Scope,
    folder: PathBuf,
    engine: Option<Box<dyn Engine>>,
    output: Option<Output<'a>>,
    finished: Finished,
}

impl<'a> Try<'a> {
    pub fn new(plan: &'a Plan, host: &'a dyn Host, step: &'a str, receipt: Receipt, scope: &'a Scope) -> Self {
        let folder = host.scratch().join(format!("{step}-{:08x}", fastrand::u32(..)));
        Self { plan, host, step, receipt, scope, folder, engine: None, output: None, finished: Finished::default() }
    }

    /// Also returns what a Python step printed, however it ended.
    pub async fn run(mut self, task: &Task, deadline: Option<Deadline>) -> (Result<Finished>, Option<String>) {
        let mut outcome = match deadline {
            Some(deadline) if deadline.at <= tokio::time::Instant::now() => Err(deadline.missed()),
            Some(it) => tokio::time::timeout_at(it.at, self.work(task)).await.unwrap_or_else(|_| Err(it.missed())),
            None => self.work(task).await,
        };
        // What looks like a failure may be a commit whose answer was lost, or a statement that still runs.
        if let Some(engine) = self.engine.as_mut().filter(|_| outcome.is_err())
            && let Ok(Some(rows)) = engine.settle().await
        {
            (self.finished.rows, outcome) = (Some(rows), Ok(()));
        }
        let _ = fs::remove_dir_all(&self.folder);
        (outcome.map(|()| self.finished), self.output.map(Output::into_text))
    }

    async fn work(&mut self, task: &Task) -> Result<()> {
        fs::create_dir_all(&self.folder).map_err(scratch_failed)?;
        match task {
            Task::River(name) => self.host.load_river(name).await,
            Task::Python(script, into) => self.python(script, into.as_ref()).await,
            Task::Sql(text, into) => {
                let (lexer, scope) = (sql::lexer(&self.plan.connector)?, self.scope);
                let text = sql::render(text, lexer, self.engine().await?.syntax(), Some(scope))?;
                let Some(into) = into else {
                    self.finished.rows = self.engine().await?.script(&text).await?;
                    return Ok(());
                };
                self.deliver(Source::Query(sql::sole_statement(&text, lexer)?), into).await
            }
        }
    }

    async fn engine(&mut self) -> Result<&mut Box<dyn Engine>> {
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => sql::connect(&self.plan.connector, self.receipt.clone()).await?,
        };
        Ok(self.engine.insert(engine))
    }

    async fn python(&mut self, script: &Python, into: Option<&Destination>) -> Result<()> {
        let mut inputs = BTreeMap::new();
        for step in script.inputs.iter().flatten() {
            inputs.insert(step.as_str(), self.fetch(step).await?);
        }
        let call = python::Call { plan: self.plan, step: self.step, script, folder: &self.folder, inputs };
        let output = self.output.insert(Output::new(self.step, &self.plan.secrets));
        let (changes, rows) = call.run(self.host, self.scope, output).await?;
        self.finished.changes.variables = changes;
        match (rows, into) {
            (Some(rows), Some(into)) => self.deliver(Source::Rows(&rows), into).await,
            (None, None) => Ok(()),
            (None, _) => Err(failed("The script returned no table", "Call tailrace.return_table(rows), or drop into.")),
            (_, None) => Err(failed("The script returned a table, which has nowhere to go", "Give the step an into.")),
        }
    }

    /// An earlier step's result as a local file.
    async fn fetch(&mut self, step: &str) -> Result<PathBuf> {
        let never_ran = || failed(format!("Step {step} has not run"), "Read it only in the branch that writes it.");
        let (scope, folder) = (self.scope, self.folder.clone());
        match scope.results.get(step).ok_or_else(never_ran)? {
            Kept::File(key) => {
                let path = folder.join(format!("{step}.input.{}", key.rsplit('.').next().unwrap_or_default()));
                self.plan.store.download(key, &path).await.map(|()| path)
            }
            Kept::Table(table) => {
                let query = format!("SELECT * FROM {}", self.engine().await?.syntax().table(table));
                let (spool, path) = (self.query(&query, None).await?, folder.join(format!("{step}.input.parquet")));
                files::write(&spool, FileFormat::Parquet, &path).await.map(|()| path)
            }
        }
    }

    async fn query(&mut self, query: &str, variable: Option<&str>) -> Result<Spool> {
        let writer = SpoolWriter::new(&self.folder.join("query.rows"), variable)?;
        self.engine().await?.query(query, writer).await
    }

    async fn deliver(&mut self, source: Source<'_>, into: &Destination) -> Result<()> {
        // A script may set the variables that name its table.
        let mut scope = self.scope.clone();
        scope.extend(self.finished.changes.clone());
        let queried;
        let spool = match (into, source) {
            (Destination::Table { name, mode, key }, source) => {
                let table = template::table_name(name, |slot| scope.text(slot))?;
                let table =
                    table.ok_or_else(|| failed(format!("{name} is not schema.table"), "Correct into.table."))?;
                self.keep(Kept::Table(table.clone()));
                let rows = self.engine().await?.write(source, &TableWrite { table, mode: *mode, key }).await?;
                self.finished.rows = Some(rows);
                return Ok(());
            }
            (_, Source::Rows(spool)) => spool,
            (_, Source::Query(query)) => {
                let variable = if let Destination::Variable { name, .. } = into { Some(name.as_str()) } else { None };
                queried = self.query(query, variable).await?;
                &queried
            }
        };
        self.finished.rows = Some(spool.rows);
        if let Destination::Variable { name, always_list } = into {
            self.finished.changes.set(name, spool.variable(name, *always_list)?);
        }
        if let Destination::File(path, format) = into {
            let (key, local) = (file_key(path, &scope)?, self.folder.join("result"));
            files::write(spool, *format, &local).await?;
            self.plan.store.upload(&key, &local).await?;
            self.keep(Kept::File(key));
        }
        Ok(())
    }

    fn keep(&mut self, result: Kept) {
        self.finished.changes.results.insert(self.step.to_owned(), result);
    }
}

/// A value stays within one part of the path.
fn file_key(path: &str, scope: &Scope) -> Result<String> {
    let escape = |text: String| text.replace('%', "%25").replace('/', "%2F").replace('\\', "%5C");
    let filled = template::fill(path, |slot| scope.text(slot).map(escape))?;
    is_plain_path(&filled).then(|| format!("files/{filled}")).ok_or_else(|| {
        let cause = format!("With its variables, a part of {path} is empty, too long, or begins with a dot");
        failed(cause, "Put a prefix before the variable, or give it another value.")
    })
}
