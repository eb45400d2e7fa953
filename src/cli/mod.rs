//! The commands.

mod check;
mod crds;
mod in_pod;
mod logging;
mod progress;
mod run;
mod status;
mod teardown;
mod verify;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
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
    /// Load what is captured, then remove the slot, the publication and the managed zone
    Teardown(ManifestOptions),
    /// Print the CustomResourceDefinitions
    Crds(crds::Options),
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

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(cli.log_format);
    let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_THREADS);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // The allocator keeps memory for each thread that has handled a large file, so there are few of those too.
    let outcome = match runtime.worker_threads(threads).max_blocking_threads(threads + 1).enable_all().build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(dispatch(cli));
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
        Command::Teardown(options) => teardown::teardown(&options.workspace()).await,
        Command::Crds(options) => crds::crds(&options),
        Command::Operator(options) => in_pod::operator(*options, stop_on_signal()?).await,
        Command::Worker { river } => in_pod::worker(river, stop_on_signal()?).await,
        Command::Errand => in_pod::errand(stop_on_signal()?).await,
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

/// Unlike `println!`, does not panic when the reader has gone, as `head` does.
fn print(text: impl std::fmt::Display) -> bool {
    writeln!(std::io::stdout(), "{text}").is_ok()
}
