//! `/healthz`, `/readyz` and `/metrics`. None of them shows a row or the name of a table.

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

use super::Metrics;
use crate::api::pod::PORT;

const LONGEST_REQUEST: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

pub trait Observed: Send + Sync + 'static {
    /// False asks for a restart.
    fn is_alive(&self) -> bool;
    fn is_ready(&self) -> bool;
    fn measure(&self, metrics: &mut Metrics);
}

/// When a loop last came round.
pub struct Pulse(Mutex<Instant>);

impl Default for Pulse {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Pulse {
    pub fn beat(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub fn silence(&self) -> Duration {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }
}

/// Listens, and answers in the background for as long as the process lives.
pub async fn serve(observed: Arc<impl Observed>) -> io::Result<()> {
    let listener = match TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT)).await {
        Ok(both_families) => both_families,
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await?,
    };
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(tokio::time::timeout(PATIENCE, answer(stream, observed.clone())))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn answer(mut stream: TcpStream, observed: Arc<impl Observed>) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(LONGEST_REQUEST)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}

    let probe = |passes| (if passes { "200 OK" } else { "503 Service Unavailable" }, String::new());
    let (status, body) = match request.split([' ', '?']).nth(1) {
        Some("/healthz") => probe(observed.is_alive()),
        Some("/readyz") => probe(observed.is_ready()),
        Some("/metrics") => {
            let mut metrics = Metrics::default();
            observed.measure(&mut metrics);
            ("200 OK", metrics.into_text())
        }
        _ => ("404 Not Found", String::new()),
    };
    let headers = format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes()).await
}
