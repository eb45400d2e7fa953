//! How a command reaches a running worker: one line of JSON each way, over a socket that only its user may open.

use std::{
    convert::Infallible,
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use super::desk::{Answer, Desk, Question};
use crate::api::Problem;

const LONGEST_QUESTION: u64 = 1 << 20;

pub struct Line(UnixStream);

impl Line {
    /// None if no worker listens.
    pub async fn open(socket: &Path) -> Option<Self> {
        UnixStream::connect(&Address::of(socket).ok()?.path).await.ok().map(Self)
    }

    pub async fn ask(mut self, question: &Question) -> Answer {
        let asked = async {
            self.0.write_all(format!("{}\n", serde_json::to_string(question)?).as_bytes()).await?;
            let mut answer = Vec::new();
            self.0.read_to_end(&mut answer).await?;
            Ok(serde_json::from_slice(&answer)?)
        };
        let lost =
            |_: io::Error| Problem::transient("WorkerStopped", "The worker stopped before it answered. Try again.");
        asked.await.map_err(lost)?
    }
}

/// The River runs on if the socket cannot be made.
pub async fn serve(desk: &Desk, socket: &Path) -> Infallible {
    let Err(error) = listen(desk, socket).await;
    tracing::warn!("Commands cannot reach this worker at {}: {error}", socket.display());
    std::future::pending().await
}

async fn listen(desk: &Desk, socket: &Path) -> io::Result<Infallible> {
    socket.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::remove_file(socket).ok();
    let listener = UnixListener::bind(&Address::of(socket)?.path)?;
    // Answers hold the source's rows.
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => calls.push(answer(desk, accepted?.0)),
            Some(answered) = calls.next() => answered.unwrap_or_else(|error| tracing::debug!("a command went away: {error}")),
        }
    }
}

async fn answer(desk: &Desk, mut stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(LONGEST_QUESTION)), String::new());
    reader.read_line(&mut line).await?;
    let answer = match serde_json::from_str(&line) {
        Ok(question) => tokio::select! {
            answer = desk.answer(&question) => answer,
            gone = reader.read_u8() => return gone.map(drop),
        },
        Err(error) => Err(Problem::versions_differ(error)),
    };
    writer.write_all(&serde_json::to_vec(&answer)?).await
}

/// A socket's address holds only about 100 bytes, so a longer path goes through its open folder.
struct Address {
    path: PathBuf,
    _folder: Option<File>,
}

impl Address {
    fn of(socket: &Path) -> io::Result<Self> {
        let Some((folder, name)) = socket.parent().zip(socket.file_name()).filter(|_| socket.as_os_str().len() > 100)
        else {
            return Ok(Self { path: socket.into(), _folder: None });
        };
        let folder = File::open(folder)?;
        Ok(Self {
            path: Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name),
            _folder: Some(folder),
        })
    }
}
