//! What can stand between a worker and its server.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Database, Process, free_port, is_listening, postgres::as_owner, program, scratch};

pub struct PgBouncer {
    pub url: String,
    _process: Process,
    _folder: TempDir,
}

impl PgBouncer {
    pub fn before(database: &Database, pool_mode: &str) -> Self {
        let (folder, port, Database { server, name, user }) = (scratch(), free_port(), database);
        let configuration = format!(
            "[databases]\n{name} = host={} port={} user={user}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {pool_mode}\n",
            server.host, server.port
        );
        let file = folder.path().join("pgbouncer.ini");
        fs::write(&file, configuration).unwrap();
        let mut process =
            Process::start(as_owner(program("pgbouncer")).arg(file), &folder.path().join("log"), Signal::KILL);
        process.await_ready(|| is_listening(port));
        Self { url: format!("postgres://{user}@127.0.0.1:{port}/{name}"), _process: process, _folder: folder }
    }
}

/// A network path that can lose its connections without a word to either end.
pub struct Link {
    pub url: String,
    outages: Arc<AtomicU32>,
}

impl Link {
    pub fn to(database: &Database) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("postgres://{}@{}/{}", database.user, listener.local_addr().unwrap(), database.name);
        let (outages, port) = (Arc::<AtomicU32>::default(), database.server.port);
        let link = Self { url, outages: outages.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                relay(&client, &server, &outages);
                relay(&server, &client, &outages);
            }
        });
        link
    }

    /// The open connections carry nothing from now on, not even their end. New ones work.
    pub fn fall_silent(&self) {
        self.outages.fetch_add(1, Ordering::SeqCst);
    }
}

fn relay(from: &TcpStream, to: &TcpStream, outages: &Arc<AtomicU32>) {
    let (mut from, mut to, outages) = (from.try_clone().unwrap(), to.try_clone().unwrap(), outages.clone());
    let born = outages.load(Ordering::SeqCst);
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 16384];
        let is_alive = || outages.load(Ordering::SeqCst) == born;
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if is_alive() && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if is_alive() {
            let _ = to.shutdown(Shutdown::Both);
        } else {
            std::mem::forget(to);
        }
    });
}
