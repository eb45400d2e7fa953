//! The commands that make a RiverAction.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    Failure, Outcome,
    manner::Manner,
    print,
    subject::{Subject, WhichTables},
    user,
};
use crate::{
    api::{API_VERSION, AUTHOR, Kind, RiverAction, validate, without_nulls},
    model::{ActionPhase, TablePattern},
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    pub tables: WhichTables,
    /// The action's name, under which it runs only once. The default is a new one
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    pub manner: Manner,
}

#[derive(clap::Args)]
pub struct Restart {
    #[command(flatten)]
    options: Options,
    /// Also remove AppendOnly history and soft-deleted rows
    #[arg(long)]
    discard_history: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("at").required(true))]
pub struct Position {
    #[command(flatten)]
    options: Options,
    /// A WAL position, such as 0/16B3700, or the number in a row's __lsn
    #[arg(long, group = "at")]
    lsn: Option<String>,
    /// A time with its zone, such as 2030-01-31T12:00:00Z
    #[arg(long, group = "at")]
    time: Option<String>,
    /// For a polled table, a value of its cursor. Repeat it for each column
    #[arg(long, group = "at", value_name = "COLUMN=VALUE", value_parser = assignment)]
    cursor: Vec<(String, Value)>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("at").required(true))]
pub struct Restore {
    #[command(flatten)]
    options: Options,
    /// A WAL position, such as 0/16B3700, or the number in a row's __lsn
    #[arg(long, group = "at")]
    lsn: Option<String>,
    /// A time with its zone, such as 2030-01-31T12:00:00Z
    #[arg(long, group = "at")]
    time: Option<String>,
    /// The schema in the target that gets the tables
    #[arg(long)]
    schema: String,
}

fn assignment(text: &str) -> Result<(String, Value), &'static str> {
    text.split_once('=').map(|(column, value)| (column.into(), value.into())).ok_or("write it as COLUMN=VALUE")
}

pub async fn run_now(options: Options) -> Outcome {
    if options.tables.are_none()
        && let Some(logic) = options.tables.which.logic_river().await?
    {
        let spec = json!({"logicRiver": {"name": logic.name()}, "runNow": {}});
        return logic.run_now(checked(&logic.name(), options.name, "run-now", spec)?, &options.manner).await;
    }
    options.act(options.tables.one().await?, "run-now", json!({"runNow": {}})).await
}

pub async fn restart(Restart { options, discard_history }: Restart) -> Outcome {
    let spec = json!({"restartHistoricalLoad": {"discardHistory": discard_history.then_some(true)}});
    options.act(options.tables.some().await?, "restart", spec).await
}

pub async fn position(Position { options, lsn, time, cursor }: Position) -> Outcome {
    let cursor = (!cursor.is_empty()).then(|| Value::from_iter(cursor));
    let spec = json!({"changePosition": {"lsn": lsn, "time": time, "cursor": cursor}});
    options.act(options.tables.some().await?, "position", spec).await
}

pub async fn restore(Restore { options, lsn, time, schema }: Restore) -> Outcome {
    options
        .act(options.tables.one().await?, "restore", json!({"restore": {"lsn": lsn, "time": time, "schema": schema}}))
        .await
}

impl Options {
    pub fn is_named(&self) -> bool {
        self.name.is_some()
    }

    pub async fn act(&self, (subject, tables): (Subject, Vec<TablePattern>), verb: &str, spec: Value) -> Outcome {
        let action = make(&subject, self.name.clone(), verb, &tables, spec)?;
        if self.manner.is_dry() {
            let namespace = subject.namespace_in_files().or(self.tables.which.namespace.clone());
            return self.manner.show(Kind::RiverAction, &action.name_any(), namespace.as_deref(), json!(action.spec));
        }
        subject.check_has_run()?;
        subject.check_tables(&tables).await?;
        if subject.river().await?.spec.suspend == Some(true) && !self.manner.no_wait {
            return Err(Failure::Failed(format!("River {} is suspended. Resume it first.", subject.name())));
        }
        if let (Subject::Cluster(remote), true) = (&subject, self.manner.no_wait) {
            let name = action.name_any();
            remote.submit(action).await?;
            print(format_args!("RiverAction {name} is made."));
            return Ok(());
        }
        let (message, details) = perform(&subject, action).await?;
        print(with_details(message, &details));
        Ok(())
    }
}

/// Under the rules of the CRD, so that a command and a manifest are refused alike.
pub fn make(
    subject: &Subject,
    name: Option<String>,
    verb: &str,
    tables: &[TablePattern],
    mut spec: Value,
) -> Result<RiverAction, Failure> {
    let river = subject.name();
    (spec["river"], spec["tables"]) = (json!({"name": river}), json!(Some(tables).filter(|tables| !tables.is_empty())));
    checked(&river, name, verb, spec)
}

fn checked(river: &str, name: Option<String>, verb: &str, spec: Value) -> Result<RiverAction, Failure> {
    let name = name.unwrap_or_else(|| {
        let (hint, time) = (river.replace('.', "-"), chrono::Utc::now().format("%Y%m%d-%H%M%S"));
        format!("{hint:.40}-{verb}-{time}-{:04x}", fastrand::u16(..))
    });
    let object = json!({"apiVersion": API_VERSION, "kind": "RiverAction", "metadata": {"name": name}, "spec": spec});
    if let Some(violation) = validate(Kind::RiverAction, &object).first() {
        return Err(Failure::WrongCall(format!("{}: {}", violation.field, violation.message)));
    }
    let action: RiverAction =
        serde_json::from_value(without_nulls(&object)).map_err(|error| Failure::WrongCall(error.to_string()))?;
    action.resolve().operation.map_err(Failure::WrongCall)?;
    Ok(action)
}

/// Its message and details, if it succeeds.
pub async fn perform(subject: &Subject, mut action: RiverAction) -> Result<(String, Vec<String>), Failure> {
    let (phase, message, details) = match subject {
        Subject::Local(local) => {
            action.annotations_mut().insert(AUTHOR.into(), user());
            let progress = local.perform(action).await?;
            (Some(progress.phase), progress.message, progress.details)
        }
        Subject::Cluster(remote) => {
            let name = action.name_any();
            remote.submit(action).await?;
            let status = remote.outcome(&name).await?;
            (status.phase, status.message.unwrap_or_default(), status.details)
        }
    };
    if phase == Some(ActionPhase::Succeeded) {
        return Ok((message, details));
    }
    Err(Failure::Failed(with_details(message, &details)))
}

fn with_details(message: String, details: &[String]) -> String {
    let further = details.iter().filter(|line| !message.ends_with(*line));
    further.fold(message.clone(), |text, line| format!("{text}\n  {line}"))
}
