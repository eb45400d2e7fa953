//! The commands.

mod act;
mod activity;
mod amend;
mod check;
mod crds;
mod examples;
mod in_pod;
mod logging;
mod logic;
mod manner;
mod pace;
mod progress;
mod remote;
mod run;
mod sample;
mod status;
mod subject;
mod teardown;
mod text;
mod verify;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    api::Problem,
    model::{Error, Reason},
    worker::{Files, Invalid, Workspace},
};

/// More would only cost memory on a large node.
const MOST_THREADS: usize = 8;
/// How long a command has to end by itself after a signal. Stopping at any point is safe.
const GRACE: Duration = Duration::from_secs(20);

/// Keeps a copy of a PostgreSQL database, by change data capture.
#[derive(Parser)]
#[command(name = "tailrace", version, after_help = "Exit status: 0 success, 1 failure, 2 a wrong call or manifest.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of the log on standard error. RUST_LOG sets its level
    #[arg(long, global = true, env = "TAILRACE_LOG_FORMAT", default_value = "text")]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Run Rivers here, with no cluster
    Run(run::Options),
    /// Show a River's position and tables
    Status(status::Options),
    /// Try source, File Zone and target, and change nothing
    Check(check::Options),
    /// Compare the target with the source, value by value
    Verify(verify::Options),
    /// Show a table's latest events, as they will be loaded
    Sample(sample::Options),
    /// Show what has happened to a River since it began
    Activity(activity::Options),
    /// Load all that is committed, whatever the schedule says
    RunNow(act::Options),
    /// Stop capture and load. The slot then holds WAL on the source
    Suspend(amend::OfRiver),
    /// Go on after a suspension
    Resume(amend::OfRiver),
    /// Leave tables out. What the target has of them stays
    Skip(amend::OfTables),
    /// Take tables in, and copy them
    Include(amend::OfTables),
    /// Steer the copy of tables' existing rows
    #[command(subcommand)]
    History(History),
    /// Load tables again from an earlier position, or pass over changes up to a later one
    Position(act::Position),
    /// Make tables as they once were, in another schema of the target
    Restore(act::Restore),
    /// Load what is captured, then remove the slot, the publication and the managed zone
    Teardown(ManifestOptions),
    /// Print the CustomResourceDefinitions
    Crds(crds::Options),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Run the operator. The chart starts this
    Operator(Box<crate::operator::Options>),
    /// Run one River of the pod's namespace. The operator starts this
    Worker {
        /// The River's name
        river: String,
    },
    /// Check a Target or tear a River down. The operator's Jobs run this
    #[command(hide = true)]
    Errand,
    /// Ask this pod's worker. The other commands run this through the API server
    #[command(hide = true)]
    Ask { question: String },
}

#[derive(Subcommand)]
enum History {
    /// Stop copying. Changes are still captured
    Pause(amend::OfTables),
    /// Go on from where it stopped
    Resume(amend::OfTables),
    /// Do without the existing rows, and load only changes
    Skip(amend::OfTables),
    /// Copy the existing rows after all
    Include(amend::OfTables),
    /// Copy them again, from the start
    Restart(act::Restart),
}

#[derive(Args)]
struct ManifestOptions {
    /// Act only on the River of this name
    river: Option<String>,
    /// Rivers, Targets and Secrets: a file, a folder, or - for standard input. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The folder for the managed File Zone and the status
    #[arg(long, value_name = "DIR", default_value = ".tailrace")]
    state_dir: PathBuf,
}

impl ManifestOptions {
    fn workspace(&self) -> Workspace {
        Workspace { files: Files::new(&self.files), state_dir: self.state_dir.clone(), only: self.river.clone() }
    }
}

/// Why a command ends with a status other than 0.
#[derive(Debug)]
enum Failure {
    Failed(String),
    WrongCall(String),
}

type Outcome = Result<(), Failure>;

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::WrongCall(invalid.0)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.reason {
            Reason::InvalidSpec => Self::WrongCall(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        let is_wrong_call = problem.reason == Reason::InvalidSpec.as_str();
        if is_wrong_call { Self::WrongCall(problem.message) } else { Self::Failed(problem.message) }
    }
}

pub fn main() -> ExitCode {
    let called = std::env::args_os().next().map(PathBuf::from);
    let is_plugin = called.is_some_and(|path| path.ends_with("kubectl-tailrace"));
    let command = examples::add_to(Cli::command()).bin_name(if is_plugin { "kubectl tailrace" } else { "tailrace" });
    let cli = Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    logging::start(cli.log_format);
    let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_THREADS);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // The allocator keeps memory for each thread that has handled a large file, so there are few of those too.
    let outcome = match runtime.worker_threads(threads).max_blocking_threads(threads + 1).enable_all().build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(Box::pin(dispatch(cli)));
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Failure::Failed(format!("cannot start threads: {error}"))),
    };
    let (code, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::WrongCall(message)) => (2, message),
    };
    logging::last_words(&message);
    ExitCode::from(code)
}

async fn dispatch(cli: Cli) -> Outcome {
    match cli.command {
        Command::Run(options) => run::run(options, stop_on_signal()?).await,
        Command::Status(options) => status::status(options).await,
        Command::Check(options) => check::check(options).await,
        Command::Verify(options) => verify::verify(options).await,
        Command::Sample(options) => sample::sample(options).await,
        Command::Activity(options) => activity::activity(options).await,
        Command::RunNow(options) => act::run_now(options).await,
        Command::Suspend(options) => amend::suspend(options, true).await,
        Command::Resume(options) => amend::suspend(options, false).await,
        Command::Skip(options) => amend::skip(options, true).await,
        Command::Include(options) => amend::skip(options, false).await,
        Command::History(History::Pause(options)) => amend::history(options, "Paused").await,
        Command::History(History::Skip(options)) => amend::history(options, "Skip").await,
        Command::History(History::Resume(options) | History::Include(options)) => {
            amend::history(options, "Include").await
        }
        Command::History(History::Restart(options)) => act::restart(options).await,
        Command::Position(options) => act::position(options).await,
        Command::Restore(options) => act::restore(options).await,
        Command::Teardown(options) => teardown::teardown(&options.workspace()).await,
        Command::Crds(options) => crds::crds(&options),
        Command::Operator(options) => in_pod::operator(*options, stop_on_signal()?).await,
        Command::Worker { river } => in_pod::worker(river, stop_on_signal()?).await,
        Command::Errand => in_pod::errand(stop_on_signal()?).await,
        Command::Ask { question } => in_pod::ask(&question).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tailrace", &mut script);
            print(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}

/// The first SIGTERM or SIGINT asks the command to stop. A second one ends the process.
fn stop_on_signal() -> Result<CancellationToken, Error> {
    let listen = |kind| signal(kind).map_err(Error::internal);
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        stopping.cancel();
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = tokio::time::sleep(GRACE) => {} }
        logging::last_words("stopped before the work in hand was finished. The next run takes it up again.");
        std::process::exit(1);
    });
    Ok(stop)
}

/// The author of a command that acts with no cluster.
fn user() -> String {
    let name = ["USER", "LOGNAME"].into_iter().find_map(|variable| std::env::var(variable).ok());
    name.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()))
}

/// Unlike `println!`, does not panic when the reader has gone, as `head` does.
fn print(text: impl std::fmt::Display) -> bool {
    writeln!(std::io::stdout(), "{text}").is_ok()
}
