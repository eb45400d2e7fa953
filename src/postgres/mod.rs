//! Connections to PostgreSQL, for both ends: addresses, TLS, pinned sessions, replication, quoting and errors.

pub mod binary;
mod channel;
mod conninfo;
mod explain;
mod iam;
mod kinds;
mod login;
mod pinned;
mod quote;
mod replication;
mod row_gate;
mod server;
mod session;
mod settings;
mod tls;
mod traffic;
mod watchdog;
mod wire;

pub use explain::{Side, SqlContext};
pub use kinds::kind_of;
pub use quote::{ident, literal, qualified};
pub use replication::{Replication, WalMessage, WalReader, WalWriter};
pub use server::Server;
pub use session::Session;
pub use watchdog::silence_timeout;
