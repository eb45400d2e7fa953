//! What can stand between a worker and its server.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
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

/// A proxy that can lose its connections without a word to either end, while TCP sees nothing wrong.
pub struct Link {
    pub url: String,
    state: Arc<Mutex<LinkState>>,
}

#[derive(Default)]
struct LinkState {
    outages: u32,
    fatal_words: Option<String>,
    /// All that clients have sent.
    heard: String,
}

impl Link {
    pub fn to(database: &Database) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let Database { server, name, user } = database;
        let url = format!("postgres://{user}@{}/{name}?sslmode=disable", listener.local_addr().unwrap());
        let (state, port) = (Arc::<Mutex<LinkState>>::default(), server.port);
        let link = Self { url, state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                let (born, asking, answering) = (state.lock().unwrap().outages, state.clone(), state.clone());
                relay(&client, &server, move |bytes| asking.lock().unwrap().hear(bytes, born));
                relay(&server, &client, move |_| answering.lock().unwrap().outages == born);
            }
        });
        link
    }

    /// The open connections carry nothing from now on, not even their end. New ones work.
    pub fn fall_silent(&self) {
        self.state.lock().unwrap().outages += 1;
    }

    /// Falls silent once, on the first message with these words. The server still gets that message.
    pub fn fall_silent_at(&self, words: &str) {
        self.state.lock().unwrap().fatal_words = Some(words.into());
    }

    pub fn times_heard(&self, words: &str) -> usize {
        self.state.lock().unwrap().heard.matches(words).count()
    }
}

impl LinkState {
    fn hear(&mut self, bytes: &[u8], born: u32) -> bool {
        let (text, is_alive) = (String::from_utf8_lossy(bytes), self.outages == born);
        self.outages += u32::from(self.fatal_words.take_if(|words| text.contains(&**words)).is_some());
        self.heard += &text;
        is_alive
    }
}

fn relay(from: &TcpStream, to: &TcpStream, carries: impl Fn(&[u8]) -> bool + Send + 'static) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 16384];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if carries(&buffer[..count]) && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if carries(&[]) {
            let _ = to.shutdown(Shutdown::Both);
        } else {
            std::mem::forget(to);
        }
    });
}
