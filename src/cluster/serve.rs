//! Serves `/healthz`, `/readyz` and `/metrics`. No response contains a row or the name of a table.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::{Scrape, metrics::CONTENT_TYPE};
use crate::api::pod::PORT;

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A process that has health probes and metrics.
pub trait Monitored: Send + Sync + 'static {
    /// Answers the liveness probe. Kubernetes restarts the container if this stays false.
    fn is_alive(&self) -> bool;
    /// Answers the readiness probe.
    fn is_ready(&self) -> bool;
    /// Adds the current value of every metric to the scrape.
    fn collect(&self, scrape: &mut Scrape);
}

/// Records when something last happened, so that a probe can detect a stuck loop.
pub struct Heartbeat(Mutex<Instant>);

impl Default for Heartbeat {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Heartbeat {
    pub fn beat(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    /// Returns the time since the last beat.
    pub fn elapsed(&self) -> Duration {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }
}

/// Binds the port, then serves requests in the background until the process exits.
pub async fn serve(process: Arc<impl Monitored>) -> io::Result<()> {
    let listener = match TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT)).await {
        Ok(dual_stack) => dual_stack,
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await?,
    };
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(tokio::time::timeout(REQUEST_TIMEOUT, respond(stream, process.clone())));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn respond(mut stream: TcpStream, process: Arc<impl Monitored>) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}

    let probe = |passes| (if passes { "200 OK" } else { "503 Service Unavailable" }, String::new());
    let (status, body) = match request.split([' ', '?']).nth(1) {
        Some("/healthz") => probe(process.is_alive()),
        Some("/readyz") => probe(process.is_ready()),
        Some("/metrics") => {
            let mut scrape = Scrape::default();
            process.collect(&mut scrape);
            ("200 OK", scrape.encode().map_err(io::Error::other)?)
        }
        _ => ("404 Not Found", String::new()),
    };
    let headers = format!("Content-Type: {CONTENT_TYPE}\r\nContent-Length: {}", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes()).await
}
