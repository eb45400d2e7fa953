//! Makes one attempt at a task (a SQL, Python or River step) and stores its rows where `into` says.

use std::{collections::BTreeMap, fs, path::PathBuf};

use super::{
    Host, RunPlan, files,
    interpreter::Deadline,
    python::{self, ScriptOutput},
    run_store::TaskResult,
    scratch_failed,
    spool::{Spool, SpoolWriter},
    sql::{self, Receipt, RowSource, SqlEngine, TableWrite},
    step_failed,
    variable::{ResultLocation, Scope, Variable},
};
use crate::{
    api::logic::{Destination, FileFormat, PythonSpec, Task, is_safe_path, template},
    model::Result,
};

pub struct TaskAttempt<'a> {
    plan: &'a RunPlan,
    host: &'a dyn Host,
    step: &'a str,
    receipt: Receipt,
    scope: &'a Scope,
    folder: PathBuf,
    engine: Option<Box<dyn SqlEngine>>,
    output: Option<ScriptOutput<'a>>,
    result: TaskResult,
}

impl<'a> TaskAttempt<'a> {
    pub fn new(plan: &'a RunPlan, host: &'a dyn Host, step: &'a str, receipt: Receipt, scope: &'a Scope) -> Self {
        let folder = host.scratch().join(format!("{step}-{:08x}", fastrand::u32(..)));
        Self { plan, host, step, receipt, scope, folder, engine: None, output: None, result: TaskResult::default() }
    }

    /// Returns the result, and the output of a Python step whether or not it succeeded.
    pub async fn run(mut self, task: &Task, deadline: Option<Deadline>) -> (Result<TaskResult>, Option<String>) {
        let mut outcome = match deadline {
            Some(deadline) if deadline.at <= tokio::time::Instant::now() => Err(deadline.missed()),
            Some(deadline) => {
                let in_time = tokio::time::timeout_at(deadline.at, self.execute(task)).await;
                in_time.unwrap_or_else(|_| Err(deadline.missed()))
            }
            None => self.execute(task).await,
        };
        // After an error, a commit may have succeeded although its reply was lost, or a statement may still be running.
        if outcome.is_err()
            && let Some(engine) = &mut self.engine
            && let Ok(Some(rows)) = engine.settle().await
        {
            self.result.rows = Some(rows);
            outcome = Ok(());
        }
        let _ = fs::remove_dir_all(&self.folder);
        (outcome.map(|()| self.result), self.output.map(ScriptOutput::into_text))
    }

    async fn execute(&mut self, task: &Task) -> Result<()> {
        fs::create_dir_all(&self.folder).map_err(scratch_failed)?;
        match task {
            Task::River(name) => self.host.load_river(name).await,
            Task::Python(script, into) => self.python(script, into.as_ref()).await,
            Task::Sql(text, into) => {
                let lexer = sql::lexer(&self.plan.connector)?;
                let scope = self.scope;
                let text = sql::render(text, lexer, self.engine().await?.syntax(), Some(scope))?;
                let Some(into) = into else {
                    self.result.rows = self.engine().await?.script(&text).await?;
                    return Ok(());
                };
                self.store_rows(RowSource::Query(sql::sole_statement(&text, lexer)?), into).await
            }
        }
    }

    /// Connects to the target on first use.
    async fn engine(&mut self) -> Result<&mut Box<dyn SqlEngine>> {
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => sql::connect(&self.plan.connector, self.receipt.clone()).await?,
        };
        Ok(self.engine.insert(engine))
    }

    async fn python(&mut self, script: &PythonSpec, into: Option<&Destination>) -> Result<()> {
        let mut inputs = BTreeMap::new();
        for step in script.inputs.iter().flatten() {
            inputs.insert(step.as_str(), self.fetch_input(step).await?);
        }
        let call = python::PythonCall { plan: self.plan, step: self.step, script, folder: &self.folder, inputs };
        let output = self.output.insert(ScriptOutput::new(self.step, &self.plan.secrets));
        let (changes, rows) = call.run(self.host, self.scope, output).await?;
        self.result.changes.variables = changes;
        match (rows, into) {
            (Some(rows), Some(into)) => self.store_rows(RowSource::Rows(&rows), into).await,
            (None, None) => Ok(()),
            (None, _) => Err(step_failed(
                "The step has `into`, but the script returned no table",
                "Call tailrace.return_table(rows), or remove `into`.",
            )),
            (_, None) => Err(step_failed(
                "The script returned a table, but the step has no `into`",
                "Add `into` to say where to store the rows.",
            )),
        }
    }

    /// Copies the result of an earlier step to a local file, and returns its path.
    async fn fetch_input(&mut self, step: &str) -> Result<PathBuf> {
        let never_ran = || {
            let remedy = "Use it as an input only in the branch that runs it.";
            step_failed(format!("Step {step} is an input of this script, but has not run"), remedy)
        };
        let scope = self.scope;
        let folder = self.folder.clone();
        match scope.results.get(step).ok_or_else(never_ran)? {
            ResultLocation::File(key) => {
                let path = folder.join(format!("{step}.input.{}", key.rsplit('.').next().unwrap_or_default()));
                self.plan.store.download(key, &path).await.map(|()| path)
            }
            ResultLocation::Table(table) => {
                let query = format!("SELECT * FROM {}", self.engine().await?.syntax().table(table));
                let spool = self.query(&query, None).await?;
                let path = folder.join(format!("{step}.input.parquet"));
                files::write(&spool, FileFormat::Parquet, &path).await.map(|()| path)
            }
        }
    }

    async fn query(&mut self, query: &str, variable: Option<&str>) -> Result<Spool> {
        let writer = SpoolWriter::new(&self.folder.join("query.rows"), variable)?;
        self.engine().await?.query(query, writer).await
    }

    async fn store_rows(&mut self, source: RowSource<'_>, into: &Destination) -> Result<()> {
        // A script may have set variables that the name of its own table or file uses.
        let mut scope = self.scope.clone();
        scope.extend(self.result.changes.clone());
        let queried;
        let spool = match (into, source) {
            (Destination::Table { name, mode, key }, source) => {
                let table = template::table_name(name, |placeholder| scope.text(placeholder))?;
                let table = table.ok_or_else(|| {
                    step_failed(format!("The table name {name} is not valid"), "Write into.table as schema.table.")
                })?;
                self.set_result_location(ResultLocation::Table(table.clone()));
                let rows = self.engine().await?.write(source, &TableWrite { table, mode: *mode, key }).await?;
                self.result.rows = Some(rows);
                return Ok(());
            }
            (_, RowSource::Rows(spool)) => spool,
            (_, RowSource::Query(query)) => {
                let variable = if let Destination::Variable { name, .. } = into { Some(name.as_str()) } else { None };
                queried = self.query(query, variable).await?;
                &queried
            }
        };
        self.result.rows = Some(spool.rows);
        if let Destination::Variable { name, always_list } = into {
            let mut items = spool.variable_items(name)?;
            let value = if items.len() == 1 && !always_list { items.remove(0) } else { Variable::List(items) };
            self.result.changes.set(name, value);
        }
        if let Destination::File(path, format) = into {
            let key = file_key(path, &scope)?;
            let local = self.folder.join("result");
            files::write(spool, *format, &local).await?;
            self.plan.store.upload(&key, &local).await?;
            self.set_result_location(ResultLocation::File(key));
        }
        Ok(())
    }

    fn set_result_location(&mut self, result: ResultLocation) {
        self.result.changes.results.insert(self.step.to_owned(), result);
    }
}

/// Fills in the variables of a file's path. Slashes in a value are escaped, so that it stays within one path segment.
fn file_key(path: &str, scope: &Scope) -> Result<String> {
    let escape = |text: String| text.replace('%', "%25").replace('/', "%2F").replace('\\', "%5C");
    let filled = template::fill(path, |placeholder| scope.text(placeholder).map(escape))?;
    if !is_safe_path(&filled) {
        let cause = format!(
            "With its variables filled in, a segment of the path {path} is empty, too long, or begins with a dot"
        );
        return Err(step_failed(cause, "Put a prefix before the variable, or give it another value."));
    }
    Ok(format!("files/{filled}"))
}
