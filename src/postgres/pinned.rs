//! The settings that every session of ours has, whatever the server, the database or the role say.

use super::{Side, explain::Failure};

/// Name, value, and the first major version that has the setting.
const SETTINGS: &[(&str, &str, u32)] = &[
    ("statement_timeout", "0", 0),
    ("lock_timeout", "0", 0),
    ("idle_in_transaction_session_timeout", "0", 10),
    ("idle_session_timeout", "0", 14),
    ("transaction_timeout", "0", 17),
    ("DateStyle", "ISO, YMD", 0),
    ("IntervalStyle", "postgres", 0),
    ("TimeZone", "UTC", 0),
    ("bytea_output", "hex", 0),
    ("extra_float_digits", "3", 0),
    ("lc_monetary", "C", 0),
    ("standard_conforming_strings", "on", 0),
    ("xmloption", "content", 0),
    ("array_nulls", "on", 0),
    ("search_path", "pg_catalog", 0),
    ("quote_all_identifiers", "off", 0),
    ("default_transaction_isolation", "read committed", 0),
    ("client_min_messages", "error", 0),
    ("jit", "off", 11),
    ("row_security", "off", 10),
];

/// What a server says about itself at login.
#[derive(Default)]
pub struct Greeting {
    pub server_version: String,
    pub server_encoding: String,
}

impl Greeting {
    pub fn major_version(&self) -> Result<u32, Failure> {
        let digits = self.server_version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        digits.parse().map_err(|_| Failure::garbled("no version"))
    }

    /// One statement, since old walsenders take no more. Its row starts with the backend's process id and whether
    /// the server is a standby.
    pub fn pinning_query(&self, side: Side) -> Result<String, Failure> {
        let version = self.major_version()?;
        // Asked for UTF-8, such a server fails on a bad byte without saying where it is.
        let raw = side == Side::Source && self.server_encoding == "SQL_ASCII";
        let encoding = ("client_encoding", if raw { "SQL_ASCII" } else { "UTF8" }, 0);
        let mut query = String::from("SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery()");
        for (name, value, _) in SETTINGS.iter().chain([&encoding]).filter(|&&(_, _, since)| since <= version) {
            query += &format!(", pg_catalog.set_config('{name}', '{value}', false)");
        }
        Ok(query)
    }
}

/// The process that answered the pinning query.
pub struct Backend {
    pub pid: i32,
    pub standby: bool,
}

impl Backend {
    pub fn from_row(pid: Option<&str>, standby: Option<&str>) -> Result<Self, Failure> {
        let pid = pid.and_then(|pid| pid.parse().ok()).ok_or_else(|| Failure::garbled("no process id"))?;
        Ok(Self { pid, standby: standby == Some("t") })
    }
}
