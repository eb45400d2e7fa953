//! The one table from what went wrong with a server to a reason and a remedy.

use std::{error::Error as _, fmt, io};

use super::ident;
use crate::model::{Error, Reason, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Source => "the source",
            Self::Target => "the target",
        })
    }
}

pub trait SqlContext<T> {
    /// `what` completes "Could not …", as in "read public.orders".
    fn context(self, side: Side, what: &str) -> Result<T>;
}

impl<T, E: Into<Failure>> SqlContext<T> for Result<T, E> {
    fn context(self, side: Side, what: &str) -> Result<T> {
        self.map_err(|error| error.into().explain(side, &format!("{what} on {side}"), None))
    }
}

#[derive(Debug)]
pub enum Failure {
    Refused(Refusal),
    Lost(String),
    Tls(String),
    /// A login that we ourselves could not or would not complete.
    Login(String),
    Garbled(String),
    Pooler,
    /// We and the server disagree about the types in a statement.
    Mismatch(String),
}

/// An error that the server sent.
#[derive(Debug, Default)]
pub struct Refusal {
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

const CHECK_NETWORK: &str = "Check that the server is running, and that its host and port are right and reachable.";
const CHECK_LOGIN: &str = "Check the user and password in the connection's Secret, and the server's pg_hba.conf.";
const CHECK_PROTOCOL: &str = "Check that the host and port are PostgreSQL's own, with nothing in between.";
const CONNECT_DIRECTLY: &str = "Use a direct connection to PostgreSQL, not a connection pooler such as PgBouncer.";

impl Failure {
    pub fn garbled(what: impl fmt::Display) -> Self {
        Self::Garbled(format!("the server sent {what}"))
    }

    pub fn explain(self, side: Side, what: &str, role: Option<&str>) -> Error {
        let (reason, cause, remedy) = match self {
            Self::Refused(refusal) => {
                let (reason, remedy) = refusal.judge(side, role);
                (reason, refusal.to_string(), remedy)
            }
            Self::Lost(cause) => (Reason::Unreachable, cause, CHECK_NETWORK.into()),
            Self::Tls(cause) => (
                Reason::TlsFailed,
                format!("TLS failed: {cause}"),
                "Check sslmode, that tls.caFrom holds the CA of the server's certificate, and that the certificate \
                 names this host."
                    .into(),
            ),
            Self::Login(cause) => (Reason::AuthenticationFailed, cause, CHECK_LOGIN.into()),
            Self::Garbled(cause) => (Reason::ProtocolViolation, cause, CHECK_PROTOCOL.into()),
            Self::Pooler => (Reason::PoolerInPath, "a connection pooler answered".into(), CONNECT_DIRECTLY.into()),
            Self::Mismatch(cause) => return Error::internal(format!("Could not {what}: {cause}")),
        };
        Error::new(reason, format!("Could not {what}: {cause}"), remedy)
    }
}

impl Refusal {
    /// A bad value, a limit of the server's, a failing function or damaged data. Trying again would not help.
    pub fn is_about_data(&self) -> bool {
        ["22", "54", "38", "39", "42", "P0", "XX"].iter().any(|class| self.code.starts_with(class))
    }

    /// PostgreSQL gives many things one SQLSTATE, so some rows look for a word that names the object.
    fn judge(&self, side: Side, role: Option<&str>) -> (Reason, String) {
        let says = |words: &str| self.message.contains(words);
        let role = role.map_or_else(|| "<role>".into(), ident);
        let (reason, remedy) = match self.code.as_str() {
            "42501" if says("WAL sender") || says("replication role") || says("replication slots") => (
                Reason::NoReplicationRight,
                &*format!("Run: ALTER ROLE {role} REPLICATION; or on Amazon RDS: GRANT rds_replication TO {role};"),
            ),
            "42501" if says("row-level security") => {
                (Reason::RowSecurity, &*format!("Let the role see every row: ALTER ROLE {role} BYPASSRLS;"))
            }
            "42501" => (Reason::PermissionDenied, &*format!("Grant that right to the role that connects to {side}.")),
            "55000" if says("wal_level") => (
                Reason::WalLevelNotLogical,
                "Run: ALTER SYSTEM SET wal_level = logical; and restart the server. On Amazon RDS, set \
                 rds.logical_replication to 1.",
            ),
            "53300" if says("max_wal_senders") => (
                Reason::NoFreeSlot,
                "Raise max_wal_senders and restart the server, or stop another replication client.",
            ),
            "53400" | "55000" if says("replication slots") => (
                Reason::NoFreeSlot,
                "Raise max_replication_slots and restart the server, or drop a slot that nothing uses with \
                 pg_drop_replication_slot().",
            ),
            "55006" if says("replication slot") => {
                (Reason::SlotActive, "Tailrace waits for that process. Stop it if it should not use this slot.")
            }
            // A confirmation can move the slot past a segment that the server is still reading for us.
            _ if says("WAL segment") && says("has already been removed") => {
                (Reason::ServerBusy, "Tailrace reads on from the slot, and says so if that is lost.")
            }
            "55000" | "42704" | "58P01" if says("replication slot") => (
                Reason::SlotLost,
                "Changes are missing. Set source.postgres.onSlotLost to Resnapshot to copy the tables again.",
            ),
            "42704" if says("publication") => (
                Reason::PublicationUnusable,
                "A publication must be older than its slot. Make the publication, drop the slot, and set \
                 source.postgres.onSlotLost to Resnapshot.",
            ),
            "08P01" if says("unsupported startup parameter") => (Reason::PoolerInPath, CONNECT_DIRECTLY),
            "08P01" if says("authentication failed") => (Reason::AuthenticationFailed, CHECK_LOGIN),
            "08P01" => (Reason::ProtocolViolation, CHECK_PROTOCOL),
            "28000" | "28P01" => (Reason::AuthenticationFailed, CHECK_LOGIN),
            "3D000" => (Reason::AuthenticationFailed, "Create that database, or correct its name in the connection."),
            "53300" => (Reason::ServerBusy, "Raise max_connections or the role's connection limit if this lasts."),
            "55P03" | "55006" | "40001" | "40P01" | "57014" => {
                (Reason::ServerBusy, "Tailrace tries again. If this lasts, look for a session that holds locks.")
            }
            "53200" if self.hint.as_ref().is_some_and(|hint| hint.contains("max_locks_per_transaction")) => {
                (Reason::StatementFailed, &*format!("Raise max_locks_per_transaction on {side} and restart it."))
            }
            "25006" => (Reason::StatementFailed, "Connect to the primary, with a role that may write."),
            code if code.starts_with("08") || code.starts_with("57P") => (Reason::Unreachable, CHECK_NETWORK),
            _ => (Reason::StatementFailed, &*format!("Mend that on {side}; Tailrace then carries on by itself.")),
        };
        (reason, remedy.to_owned())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The detail of a data or constraint error quotes the row.
        let quotes_rows = self.code.starts_with("22") || self.code.starts_with("23");
        f.write_str(&self.message)?;
        match &self.detail {
            Some(detail) if !quotes_rows => write!(f, " ({})", detail.trim_end_matches('.').replace('\n', "; ")),
            _ => Ok(()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::from(&error)
    }
}

impl From<&io::Error> for Failure {
    fn from(error: &io::Error) -> Self {
        match error.kind() {
            _ if error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => Self::Tls(error.to_string()),
            io::ErrorKind::UnexpectedEof => Self::Lost("the server closed the connection".into()),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => Self::Garbled(error.to_string()),
            _ => Self::Lost(error.to_string()),
        }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(refusal) = error.as_db_error() {
            return Self::Refused(Refusal {
                code: refusal.code().code().into(),
                message: refusal.message().into(),
                detail: refusal.detail().map(Into::into),
                hint: refusal.hint().map(Into::into),
            });
        }
        // The library shows the kind of an error only in its text.
        let kind = error.to_string();
        let cause = error.source().map_or_else(|| kind.clone(), |source| format!("{kind}: {source}"));
        match error.source().and_then(|source| source.downcast_ref::<io::Error>()) {
            _ if error.is_closed() => Self::Lost("the connection was lost".into()),
            _ if kind == "authentication error" || kind == "invalid configuration" => Self::Login(cause),
            _ if kind == "unexpected message from server" => Self::Garbled(cause),
            Some(io) => io.into(),
            None => Self::Mismatch(cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(code: &str, message: &str) -> Error {
        let refusal =
            Refusal { code: code.into(), message: message.into(), detail: Some("the detail".into()), hint: None };
        Failure::Refused(refusal).explain(Side::Source, "work", Some("app"))
    }

    #[test]
    fn one_sqlstate_can_have_several_reasons() {
        for (code, message, reason) in [
            ("42501", "permission denied to start WAL sender", Reason::NoReplicationRight),
            ("42501", "must be superuser or replication role to start walsender", Reason::NoReplicationRight),
            ("42501", "permission denied for table orders", Reason::PermissionDenied),
            ("55000", "logical decoding requires \"wal_level\" >= \"logical\"", Reason::WalLevelNotLogical),
            ("55000", "can no longer access replication slot \"s\"", Reason::SlotLost),
            ("XX000", "requested WAL segment 000000010000000000000002 has already been removed", Reason::ServerBusy),
            ("55000", "cannot update table \"t\"", Reason::StatementFailed),
            ("53400", "all replication slots are in use", Reason::NoFreeSlot),
            ("53400", "temporary file size exceeds temp_file_limit", Reason::StatementFailed),
            ("57P01", "terminating connection due to administrator command", Reason::Unreachable),
        ] {
            assert_eq!(explained(code, message).reason, reason, "{message}");
        }
    }

    #[test]
    fn a_detail_that_quotes_rows_is_left_out() {
        assert!(explained("2BP01", "cannot drop").cause.contains("the detail"));
        assert!(!explained("23505", "duplicate key").cause.contains("the detail"));
    }
}
