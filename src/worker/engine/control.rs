//! How a command reaches a running worker: one line of JSON each way, over a socket in the state folder.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::watch,
};
use tokio_util::sync::CancellationToken;

use super::{Engine, Until, Verdict};
use crate::model::Plan;

#[derive(Serialize, Deserialize)]
enum Request {
    Verify { repair: bool },
}

/// The error is a message for a person.
type Answer = Result<Vec<Verdict>, String>;

/// Asks the running worker, since a second one would fence it. If none runs, one does for as long as this takes.
pub async fn verify(plan: Plan, socket: PathBuf, repair: bool) -> Answer {
    if let Ok(stream) = async { UnixStream::connect(&Address::of(&socket)?.path).await }.await {
        let lost = |error| format!("The worker stopped before it answered ({error}). Try again.");
        return ask(stream, &Request::Verify { repair }).await.map_err(lost)?;
    }
    let (engine, (_plans, plans)) = (Engine::new(), watch::channel(Arc::new(plan)));
    let verdicts = tokio::select! {
        ended = engine.run(plans, Until::Stopped, Some(socket), CancellationToken::new()) => ended.map(|()| Vec::new()),
        verdicts = engine.audit(repair) => verdicts,
    };
    verdicts.map_err(|error| error.to_string())
}

async fn ask(mut stream: UnixStream, request: &Request) -> io::Result<Answer> {
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).await?;
    Ok(serde_json::from_slice(&answer)?)
}

impl Engine {
    /// One request at a time. The River runs on if the socket cannot be made.
    pub(super) async fn serve(&self, socket: Option<PathBuf>) -> ! {
        if let Some(socket) = socket
            && let Err(error) = self.listen(&socket).await
        {
            tracing::warn!("Commands cannot reach this worker at {}: {error}", socket.display());
        }
        loop {
            std::future::pending::<()>().await;
        }
    }

    async fn listen(&self, socket: &Path) -> io::Result<()> {
        socket.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::remove_file(socket).ok();
        let listener = UnixListener::bind(&Address::of(socket)?.path)?;
        // Answers hold keys of the source's rows.
        fs::set_permissions(socket, Permissions::from_mode(0o600))?;
        loop {
            if let Err(error) = self.answer(listener.accept().await?.0).await {
                tracing::debug!("a command went away: {error}");
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> io::Result<()> {
        let (reader, mut writer) = stream.split();
        let (mut reader, mut line) = (BufReader::new(reader.take(1 << 16)), String::new());
        reader.read_line(&mut line).await?;
        let Request::Verify { repair } = serde_json::from_str(&line)?;
        let answer: Answer = tokio::select! {
            verdicts = self.audit(repair) => verdicts.map_err(|error| error.to_string()),
            gone = reader.read_u8() => return gone.map(drop),
        };
        writer.write_all(&serde_json::to_vec(&answer)?).await
    }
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
