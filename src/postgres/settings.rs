//! What the keywords of a connection mean. One that cannot be honoured is refused, never ignored.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use tokio_postgres::config::ChannelBinding;

use super::conninfo::{self, Keywords};
use crate::model::{Connection, Secret};

#[derive(Clone, Debug)]
pub struct Settings {
    pub addresses: Vec<Address>,
    pub user: String,
    pub database: String,
    pub password: Option<Secret>,
    pub options: Option<String>,
    pub ssl_mode: SslMode,
    /// Start TLS at once, without asking the server first.
    pub direct_tls: bool,
    pub send_server_name: bool,
    pub only_tls_1_3: bool,
    pub channel_binding: ChannelBinding,
    /// Pass over an address whose server is a standby.
    pub needs_primary: bool,
    pub connect_timeout: Duration,
    pub keepalive: Option<Keepalive>,
    pub tcp_user_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    /// `name` is what the certificate must show, and `host` where to connect.
    Tcp {
        name: String,
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
            Self::Unix(socket) => socket.display().fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const SSL_MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

const CHANNEL_BINDINGS: &[(&str, ChannelBinding)] =
    &[("disable", ChannelBinding::Disable), ("prefer", ChannelBinding::Prefer), ("require", ChannelBinding::Require)];

const SWITCH: &[(&str, bool)] = &[("0", false), ("1", true)];

/// Tailrace names its own sessions and pins their encoding.
const OVERRIDDEN: &[&str] = &["application_name", "fallback_application_name", "client_encoding"];

/// Keywords that name a file, each with the field that takes its place. Whoever may write a River must not be
/// able to make a worker read its own files.
const FILES: &[(&str, &str)] = &[
    ("sslrootcert", "tls.caFrom"),
    ("sslcert", "tls.certFrom"),
    ("sslkey", "tls.keyFrom"),
    ("passfile", "passwordFrom"),
];

#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
}

impl Settings {
    /// An error completes the sentence "The connection string …".
    pub fn read(connection: &Connection) -> Result<Self, String> {
        let mut unread = Unread(conninfo::parse(connection.url.expose())?);
        let system_roots = unread.0.get("sslrootcert").is_some_and(|roots| roots == "system");
        if system_roots {
            unread.text("sslrootcert");
        }
        let has_roots = system_roots || connection.ca.is_some();
        let given_user = connection.user.as_ref().map(|user| user.expose().to_owned());
        let user = given_user.or(unread.text("user")).ok_or("names no user, and there is no userFrom")?;
        let keepalive = Keepalive {
            idle: Duration::from_secs(unread.positive("keepalives_idle")?.unwrap_or(30)),
            interval: Duration::from_secs(unread.positive("keepalives_interval")?.unwrap_or(10)),
            count: unread.positive("keepalives_count")?.unwrap_or(3),
        };
        let sends_token = connection.aws_iam_region.is_some();
        let default_mode = match (has_roots, sends_token) {
            (true, _) => SslMode::VerifyFull,
            (false, true) => SslMode::Require,
            (false, false) => SslMode::Prefer,
        };
        let attributes = [("any", false), ("read-write", true), ("primary", true)];
        let settings = Self {
            addresses: unread.addresses()?,
            database: unread.text("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: connection.password.clone().or(unread.text("password").map(Secret::new)),
            options: unread.text("options"),
            ssl_mode: unread.choice("sslmode", SSL_MODES)?.unwrap_or(default_mode),
            direct_tls: unread.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?.unwrap_or(false),
            send_server_name: unread.choice("sslsni", SWITCH)?.unwrap_or(true),
            only_tls_1_3: unread
                .choice("ssl_min_protocol_version", &[("TLSv1.2", false), ("TLSv1.3", true)])?
                .unwrap_or(false),
            channel_binding: unread.choice("channel_binding", CHANNEL_BINDINGS)?.unwrap_or(ChannelBinding::Prefer),
            needs_primary: unread.choice("target_session_attrs", &attributes)?.unwrap_or(false),
            connect_timeout: Duration::from_secs(unread.positive("connect_timeout")?.unwrap_or(15)),
            keepalive: unread.choice("keepalives", SWITCH)?.unwrap_or(true).then_some(keepalive),
            tcp_user_timeout: Duration::from_millis(unread.positive("tcp_user_timeout")?.unwrap_or(300_000)),
        };
        unread.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
        unread.choice("load_balance_hosts", &[("disable", ())])?;
        unread.choice("sslcompression", &[("0", ())])?;
        unread.refuse_the_rest()?;

        if system_roots && settings.ssl_mode != SslMode::VerifyFull {
            return Err("has sslrootcert=system, which needs sslmode=verify-full".into());
        }
        if settings.ssl_mode == SslMode::VerifyCa && !has_roots {
            return Err("has sslmode=verify-ca, which needs tls.caFrom".into());
        }
        if sends_token && settings.ssl_mode < SslMode::Require {
            return Err("would send an awsIam token in the clear: it needs sslmode=require or stricter".into());
        }
        if settings.direct_tls && settings.ssl_mode < SslMode::Require {
            return Err("has sslnegotiation=direct, which needs sslmode=require or stricter".into());
        }
        Ok(settings)
    }
}

/// The keywords that nothing has taken yet.
struct Unread(Keywords);

impl Unread {
    fn text(&mut self, keyword: &str) -> Option<String> {
        self.0.remove(keyword)
    }

    /// Zero asks for the default.
    fn positive<T: FromStr + Default + PartialEq>(&mut self, keyword: &str) -> Result<Option<T>, String> {
        let number = self.text(keyword).map(|text| text.parse()).transpose();
        Ok(number.map_err(|_| format!("has a {keyword} that is not a whole number"))?.filter(|n| *n != T::default()))
    }

    fn choice<T: Copy>(&mut self, keyword: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
        let Some(text) = self.text(keyword) else { return Ok(None) };
        choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| Some(value)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("has a {keyword} that is not one of: {}", names.join(", "))
        })
    }

    fn list(&mut self, keyword: &str) -> Vec<String> {
        self.text(keyword).map_or_else(Vec::new, |text| text.split(',').map(Into::into).collect())
    }

    fn addresses(&mut self) -> Result<Vec<Address>, String> {
        let (names, numeric, ports) = (self.list("host"), self.list("hostaddr"), self.list("port"));
        let names = if names.is_empty() { numeric.clone() } else { names };
        if names.is_empty() || names.iter().any(String::is_empty) {
            return Err("names no host".into());
        }
        if ![0, names.len()].contains(&numeric.len()) || ![0, 1, names.len()].contains(&ports.len()) {
            return Err("has lists of hosts and ports that differ in length".into());
        }
        let address = |(index, name): (usize, String)| {
            let port = match ports.get(index).or(ports.first()).filter(|port| !port.is_empty()) {
                Some(port) => port.parse().map_err(|_| "has a port that is not a number up to 65535")?,
                None => 5432,
            };
            Ok(match numeric.get(index).filter(|host| !host.is_empty()) {
                None if name.starts_with('/') => Address::Unix(format!("{name}/.s.PGSQL.{port}").into()),
                host => Address::Tcp { host: host.unwrap_or(&name).clone(), name, port },
            })
        };
        names.into_iter().enumerate().map(address).collect()
    }

    fn refuse_the_rest(self) -> Result<(), String> {
        let Some(keyword) = self.0.keys().find(|keyword| !OVERRIDDEN.contains(&keyword.as_str())) else {
            return Ok(());
        };
        Err(match FILES.iter().find(|(file, _)| file == keyword) {
            Some((_, field)) => format!("has {keyword}, but Tailrace reads no file that a URL names: use {field}"),
            None if keyword.chars().all(|c| c == '_' || c.is_ascii_lowercase()) => {
                format!("has the parameter {keyword}, which Tailrace does not support")
            }
            None => "has a parameter that is not one of libpq's".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connection(url: &str) -> Connection {
        Connection {
            url: Secret::new(url),
            user: None,
            password: None,
            aws_iam_region: None,
            ca: None,
            certificate: None,
            key: None,
        }
    }

    #[test]
    fn a_ca_makes_verify_full_the_default() {
        let mut connection = connection("postgres://me@db");
        assert_eq!(Settings::read(&connection).unwrap().ssl_mode, SslMode::Prefer);
        connection.ca = Some(Secret::new("pem"));
        assert_eq!(Settings::read(&connection).unwrap().ssl_mode, SslMode::VerifyFull);
    }

    #[test]
    fn secrets_win_over_the_url() {
        let mut connection = connection("postgres://me:old@db");
        (connection.user, connection.password) = (Some(Secret::new("you")), Some(Secret::new("new")));
        let settings = Settings::read(&connection).unwrap();
        assert_eq!((settings.user.as_str(), settings.database.as_str()), ("you", "you"));
        assert_eq!(settings.password, Some(Secret::new("new")));
    }

    #[test]
    fn pairs_hosts_with_ports() {
        let settings = Settings::read(&connection("user=me host=a,/run,::1 port=1,,3")).unwrap();
        let addresses: Vec<_> = settings.addresses.iter().map(Address::to_string).collect();
        assert_eq!(addresses, ["a:1", "/run/.s.PGSQL.5432", "[::1]:3"]);
    }

    #[test]
    fn refuses_by_name_and_without_the_password() {
        for (parameter, named) in [
            ("sslrootcert=/ca.pem", "tls.caFrom"),
            ("sslmode=hunter2", "verify-full"),
            ("sslmode=verify-ca", "tls.caFrom"),
            ("gssencmode=require", "gssencmode"),
            ("service=shop", "service"),
            ("port=hunter2", "port"),
            ("hunter2=x", "parameter"),
        ] {
            let complaint = Settings::read(&connection(&format!("postgres://me:hunter2@db?{parameter}"))).unwrap_err();
            assert!(complaint.contains(named) && !complaint.contains("hunter2"), "{complaint}");
        }
    }
}
