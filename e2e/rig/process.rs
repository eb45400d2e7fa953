//! Programs, folders and ports, none of which outlives the tests.

use std::{
    env, fs,
    io::{Read, Seek, Write},
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Outcome, assert_says, eventually, holds};

pub fn tools() -> PathBuf {
    let folder = env::var_os("TAILRACE_TOOLS").map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools"), Into::into);
    folder.canonicalize().unwrap_or(folder)
}

/// A program with none of the caller's database or cloud settings.
pub fn program(name: impl AsRef<Path>) -> Command {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [tools().join("bin")].into_iter().chain(env::split_paths(&path));
    let mut command = Command::new(name.as_ref());
    command.env_clear().env("PATH", env::join_paths(folders).unwrap()).env("LC_ALL", "C");
    command
}

/// Runs a shell script when this process ends, however it ends, unless it is dropped first.
struct ExitHook(Child);

impl ExitHook {
    fn new(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut shell = program("sh");
        shell.args(["-c", &format!("read -r _ || {{ {script}; }}"), "sh"]).arg(argument).process_group(0);
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let _ = self.0.stdin.take().map(|mut stdin| stdin.write_all(b"\n"));
        let _ = self.0.wait();
    }
}

/// A folder that any user may enter, since PostgreSQL does not run as root.
pub fn scratch() -> TempDir {
    fn open_folder(parent: &Path, prefix: &str) -> TempDir {
        let folder = TempDir::with_prefix_in(prefix, parent).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        folder
    }
    static ROOT: LazyLock<(PathBuf, ExitHook)> = LazyLock::new(|| {
        let root = open_folder(&fastest_temp_folder(), "tailrace.").keep();
        (root.clone(), ExitHook::new(r#"sleep 1; rm -rf "$1""#, root))
    });
    open_folder(&ROOT.0, "")
}

/// Memory where there is plenty, since the tests make hundreds of databases. The benchmark needs a real disk.
fn fastest_temp_folder() -> PathBuf {
    let is_roomy = rustix::fs::statvfs("/dev/shm").is_ok_and(|memory| memory.f_bavail * memory.f_frsize > 6 << 30);
    if is_roomy && env!("CARGO_CRATE_NAME") != "bench" { "/dev/shm".into() } else { env::temp_dir() }
}

/// Below the range that the kernel gives to outgoing connections, so it is still free when a server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    let candidates = std::iter::repeat_with(|| 11_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16);
    candidates.take(1000).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).expect("a free port")
}

/// A program in the background, with its output in a log. It is ended when this is dropped.
pub struct Process {
    child: Child,
    stop_signal: Signal,
    log: PathBuf,
    exit_hook: Option<ExitHook>,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path, stop_signal: Signal) -> Self {
        let output = fs::File::options().create(true).append(true).open(log).unwrap();
        let child = spawn(command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output));
        let exit_hook = ExitHook::new(&format!(r#"kill -{} "$1""#, stop_signal.as_raw()), child.id().to_string());
        Self { child, stop_signal, log: log.to_owned(), exit_hook: Some(exit_hook) }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `VmRSS` is what it holds now, and `VmHWM` the most that it has held.
    pub fn memory_mib(&self, figure: &str) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        let line = status.lines().find(|line| line.starts_with(figure))?;
        Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.exited().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        // Its id may now become another process's.
        self.child.try_wait().unwrap().inspect(|_| self.exit_hook = None)
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(|| self.exited().ok_or("the process still runs".into()))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until `ready`, and fails at once if the process ends instead.
    #[track_caller]
    pub fn await_ready(&mut self, mut ready: impl FnMut() -> bool) {
        eventually(|| {
            assert!(self.exited().is_none(), "it ended before it was ready:\n{}", self.log());
            holds(ready(), format!("it is not ready:\n{}", self.log()))
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.stop_signal);
        let _ = self.child.wait();
    }
}

fn spawn(command: &mut Command) -> Child {
    let name = command.get_program().to_owned();
    command.spawn().unwrap_or_else(|error| panic!("cannot start {name:?}: {error}. Run e2e/tools/install."))
}

/// The exit status and output of a finished program.
#[derive(Debug)]
pub struct CommandOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
        let mut errors = tempfile::tempfile().unwrap();
        let child = spawn(command.stdin(stdin).stdout(Stdio::piped()).stderr(errors.try_clone().unwrap()));
        let (output, mut stderr) = (child.wait_with_output().unwrap(), Vec::new());
        errors.rewind().and_then(|()| errors.read_to_end(&mut stderr)).unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\n').to_owned();
        Self { status: output.status, stdout: text(&output.stdout), stderr: text(&stderr) }
    }

    pub fn said(&self) -> String {
        format!("{}\n{}", self.stdout, self.stderr)
    }

    /// Asserts the exit code, and that the output holds each of `words`.
    #[track_caller]
    pub fn expect(&self, code: i32, words: &[&str]) -> &Self {
        let said = self.said();
        assert_eq!(self.status.code(), Some(code), "{said}");
        assert_says(&said, words);
        self
    }
}

pub fn try_run(command: &mut Command, input: &str) -> Outcome<String> {
    let ran = CommandOutput::of(command, input);
    if ran.status.success() { Ok(ran.stdout) } else { Err(format!("{:?}: {}", command.get_program(), ran.said())) }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    try_run(command, "").unwrap()
}

pub fn is_listening(port: u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
}
