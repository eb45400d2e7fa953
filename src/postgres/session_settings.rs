//! The settings that Tailrace sets in every session, overriding the defaults of the server, the database and the role.

use super::{Side, errors::PgError};

/// Each entry has the name, the value, and the first major version that has the setting.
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

/// The parameters that the server reports at login.
#[derive(Default)]
pub struct ServerParameters {
    pub server_version: String,
    pub server_encoding: String,
}

impl ServerParameters {
    pub fn major_version(&self) -> Result<u32, PgError> {
        let digits = self.server_version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        digits.parse().map_err(|_| PgError::protocol("no version"))
    }

    /// Returns the query that applies the settings. It is a single statement, because old walsenders accept only one.
    /// Its row starts with the backend's process id and whether the server is a standby.
    pub fn setup_query(&self, side: Side) -> Result<String, PgError> {
        let version = self.major_version()?;
        // If asked for UTF-8, a SQL_ASCII server fails on an invalid byte without saying where it is.
        let raw = side == Side::Source && self.server_encoding == "SQL_ASCII";
        let encoding = ("client_encoding", if raw { "SQL_ASCII" } else { "UTF8" }, 0);
        let mut query = String::from("SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery()");
        for (name, value, _) in SETTINGS.iter().chain([&encoding]).filter(|&&(_, _, since)| since <= version) {
            query += &format!(", pg_catalog.set_config('{name}', '{value}', false)");
        }
        Ok(query)
    }
}

/// The server process that ran the setup query.
pub struct BackendProcess {
    pub pid: i32,
    pub standby: bool,
}

impl BackendProcess {
    pub fn from_row(pid: Option<&str>, standby: Option<&str>) -> Result<Self, PgError> {
        let pid = pid.and_then(|pid| pid.parse().ok()).ok_or_else(|| PgError::protocol("no process id"))?;
        Ok(Self { pid, standby: standby == Some("t") })
    }
}
