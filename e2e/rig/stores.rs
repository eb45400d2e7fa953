//! Places for a File Zone: MinIO, Azurite, and a small volume.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use rustix::process::{Signal, geteuid};
use serde_json::json;
use tempfile::TempDir;

use super::{Process, River, free_port, is_listening, program, run, scratch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cloud {
    S3,
    Azure,
}

pub const SECRET_KEY: &str = "ZHVtbXkta2V5";

/// A server with the bucket `lake`.
pub struct ObjectStore {
    cloud: Cloud,
    host: &'static str,
    pub port: u16,
    process: Option<Process>,
    folder: TempDir,
}

impl ObjectStore {
    pub fn start(cloud: Cloud) -> Self {
        Self::listening_on("127.0.0.1", cloud)
    }

    pub fn listening_on(host: &'static str, cloud: Cloud) -> Self {
        let mut store = Self { cloud, host, port: free_port(), process: None, folder: scratch() };
        fs::create_dir_all(store.folder.path().join("data/lake")).unwrap();
        store.resume();
        if cloud == Cloud::Azure {
            store.create_container();
        }
        store
    }

    pub fn resume(&mut self) {
        let (port, folder) = (self.port.to_string(), self.folder.path());
        let mut command = program(if self.cloud == Cloud::S3 { "minio" } else { "azurite-blob" });
        match self.cloud {
            Cloud::S3 => command
                .args(["server", "data", "--address", &format!("{}:{port}", self.host)])
                .envs([("MINIO_ROOT_USER", "dummy"), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
                .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]),
            Cloud::Azure => command
                .args(["--blobHost", self.host, "--blobPort", &port, "--inMemoryPersistence", "--disableTelemetry"])
                .env("AZURITE_ACCOUNTS", format!("dummy:{SECRET_KEY}")),
        };
        let mut process =
            Process::start(command.current_dir(folder).env("HOME", folder), &folder.join("log"), Signal::KILL);
        process.await_ready(|| is_listening(self.port) && (self.cloud == Cloud::Azure || self.is_healthy()));
        self.process = Some(process);
    }

    /// Whether MinIO holds anything under this prefix.
    pub fn has_folder(&self, prefix: &str) -> bool {
        self.folder.path().join("data/lake").join(prefix).is_dir()
    }

    pub fn crash(&mut self) {
        self.process = None;
    }

    fn is_healthy(&self) -> bool {
        self.request("GET /minio/health/cluster HTTP/1.0\nhost: 127.0.0.1").contains(" 200 ")
    }

    fn create_container(&self) {
        use base64::{Engine, prelude::BASE64_STANDARD};
        use ring::hmac;
        let headers =
            format!("x-ms-date:{}\nx-ms-version:2021-08-06", chrono::Utc::now().format("%a, %d %b %Y %T GMT"));
        let signed = format!("PUT{}{headers}\n/dummy/dummy/lake\nrestype:container", "\n".repeat(12));
        let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(SECRET_KEY).unwrap());
        let signature = BASE64_STANDARD.encode(hmac::sign(&key, signed.as_bytes()));
        let answer = self.request(&format!(
            "PUT /dummy/lake?restype=container HTTP/1.0\nhost: 127.0.0.1\n{headers}\nauthorization: SharedKey dummy:{signature}"
        ));
        assert!(answer.contains(" 201 "), "{answer}");
    }

    fn request(&self, head: &str) -> String {
        let (mut socket, mut answer) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), [0; 1024]);
        socket.write_all(format!("{head}\n\n").replace('\n', "\r\n").as_bytes()).unwrap();
        let length = socket.read(&mut answer).unwrap_or(0);
        String::from_utf8_lossy(&answer[..length]).into_owned()
    }

    pub fn host_zone_of(&self, river: &mut River) {
        let (url, path, user, key) = match self.cloud {
            Cloud::S3 => ("s3://lake/zone", "", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
            Cloud::Azure => ("az://lake/zone", "/dummy", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"),
        };
        river.secret(user, "dummy");
        river.secret(key, SECRET_KEY);
        let endpoint = format!("http://127.0.0.1:{}{path}", self.port);
        river.set_target("fileZone", json!({"url": url, "endpoint": endpoint, "credentialsFrom": {"name": "keys"}}));
    }
}

/// A small tmpfs, mounted in a namespace of its own and reached through the process that holds it.
pub struct Volume {
    pub path: PathBuf,
    _holder: Process,
    _folder: TempDir,
}

impl Volume {
    pub fn for_zone_of(river: &River, size: &str) -> Self {
        let folder = scratch();
        let mount = r#"mount -t tmpfs -o size="$1" tmpfs "$2" && mkdir "$2/zone" && exec sleep 3600"#;
        let mut unshare = program("unshare");
        unshare
            .arg(if geteuid().is_root() { "-m" } else { "-Urm" })
            .args(["sh", "-c", mount, "sh", size])
            .arg(folder.path());
        let mut holder = Process::start(&mut unshare, &folder.path().join("log"), Signal::KILL);
        let path = PathBuf::from(format!("/proc/{}/root{}/zone", holder.pid(), folder.path().display()));
        holder.await_ready(|| path.exists());
        fs::create_dir_all(river.path(".tailrace")).unwrap();
        symlink(&path, river.path(".tailrace/zone")).unwrap();
        Self { path, _holder: holder, _folder: folder }
    }
}

/// Every file below a folder, in order.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut all: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    all.sort();
    all
}

/// Runs a query in `folder` with DuckDB, which knows nothing of Tailrace.
pub fn duckdb(folder: &Path, query: &str) -> super::Outcome<String> {
    let options = ["-noheader", "-list", "-cmd", "SET autoinstall_known_extensions = false", "-c", query];
    super::try_run(program("duckdb").args(options).current_dir(folder).env("HOME", folder), "")
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    run(program("cp").arg("-Rp").arg(from).arg(to));
}
