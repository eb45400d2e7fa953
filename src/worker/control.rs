//! The control socket, through which a command reaches a running worker. Each connection carries one JSON request and
//! one JSON response.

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

use super::control_handler::{ControlHandler, Request, Response};
use crate::api::Problem;

const MAX_REQUEST_BYTES: u64 = 1 << 20;

pub struct ControlClient(UnixStream);

impl ControlClient {
    /// Returns `None` if no worker is listening.
    pub async fn connect(socket: &Path) -> Option<Self> {
        UnixStream::connect(&Address::of(socket).ok()?.path).await.ok().map(Self)
    }

    pub async fn send(mut self, request: &Request) -> Response {
        let exchange = async {
            self.0.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
            let mut response = Vec::new();
            self.0.read_to_end(&mut response).await?;
            Ok(serde_json::from_slice(&response)?)
        };
        let lost =
            |_: io::Error| Problem::transient("WorkerStopped", "The worker stopped before it answered. Try again.");
        exchange.await.map_err(lost)?
    }
}

/// Serves requests forever. If the socket fails, this only logs a warning, so that the River keeps running.
pub async fn serve(handler: &ControlHandler, socket: &Path) -> Infallible {
    let Err(error) = listen(handler, socket).await;
    tracing::warn!("Commands cannot reach this worker at {}: {error}", socket.display());
    std::future::pending().await
}

async fn listen(handler: &ControlHandler, socket: &Path) -> io::Result<Infallible> {
    socket.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::remove_file(socket).ok();
    let listener = UnixListener::bind(&Address::of(socket)?.path)?;
    // Responses contain source data, so only the worker's own user may connect.
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(serve_connection(handler, accepted?.0)),
            Some(served) = connections.next() => {
                served.unwrap_or_else(|error| tracing::debug!("a command disconnected: {error}"));
            }
        }
    }
}

async fn serve_connection(handler: &ControlHandler, mut stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(MAX_REQUEST_BYTES));
    let mut line = String::new();
    reader.read_line(&mut line).await?;
    let response = match serde_json::from_str(&line) {
        Ok(request) => tokio::select! {
            response = handler.handle(&request) => response,
            disconnected = reader.read_u8() => return disconnected.map(drop),
        },
        Err(error) => Err(Problem::versions_differ(error)),
    };
    writer.write_all(&serde_json::to_vec(&response)?).await
}

/// A socket's address holds only about 100 bytes, so a longer path is reached through a file descriptor of its folder.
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
