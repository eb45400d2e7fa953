//! A SQL session with Tailrace's session settings applied.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Weak, atomic::AtomicBool},
};

use tokio::io::AsyncReadExt;
use tokio_postgres::{
    Client, Config, SimpleQueryMessage,
    config::{SslMode, SslNegotiation},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Side,
    channel::{AlreadyNegotiated, Channel},
    errors::PgError,
    options::ConnectOptions,
    session_settings::{BackendProcess, ServerParameters},
    watchdog::ChannelMonitor,
};

/// Dropping this closes the socket, even in the middle of a statement.
pub struct Session {
    client: Client,
    version: u32,
    pid: i32,
    monitor: Weak<ChannelMonitor>,
    _connection: AbortOnDropHandle<()>,
}

impl Session {
    pub(super) async fn open(
        channel: Channel,
        options: &ConnectOptions,
        side: Side,
        application_name: &str,
    ) -> Result<(Self, BackendProcess), PgError> {
        let monitor = Arc::downgrade(&channel.monitor);
        let (client, connection) = config(options, application_name).connect_raw(channel, AlreadyNegotiated).await?;
        let [server_version, server_encoding] =
            ["server_version", "server_encoding"].map(|name| connection.parameter(name).unwrap_or_default().to_owned());
        let parameters = ServerParameters { server_version, server_encoding };
        // The result is ignored, because the client's next call reports that the connection has ended.
        let connection = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));

        let messages = client.simple_query(&parameters.setup_query(side)?).await?;
        let column = |index: usize| {
            messages.iter().find_map(|message| match message {
                SimpleQueryMessage::Row(row) => row.try_get(index).ok().flatten(),
                _ => None,
            })
        };
        let backend = BackendProcess::from_row(column(0), column(1))?;
        // Detect a pooler. It has not chosen a backend at login, so the process id that it reports there is invented.
        if side == Side::Source && pid_given_at_login(&client).await? != backend.pid {
            return Err(PgError::Pooler);
        }
        Ok((
            Self { client, version: parameters.major_version()?, pid: backend.pid, monitor, _connection: connection },
            backend,
        ))
    }

    /// Runs `work` with the role's default `search_path`, so that a user's SQL finds its functions and operators.
    pub async fn with_default_search_path<T>(&self, work: impl Future<Output = T>) -> T {
        // If either SET fails, the connection is lost or the transaction is aborted, and `work` reports that.
        self.batch_execute("SET search_path TO DEFAULT").await.ok();
        let outcome = work.await;
        self.batch_execute("SET search_path = pg_catalog").await.ok();
        outcome
    }

    /// Limits the rows that this session reads from here on. A large row waits for a permit. A row over the limit
    /// closes the connection and sets the returned flag.
    pub fn limit_large_rows(&self) -> Arc<AtomicBool> {
        self.monitor.upgrade().map(|monitor| monitor.limit_large_rows()).unwrap_or_default()
    }

    /// If this is true, drop the session soon: it holds a permit that other sessions need to read large rows.
    pub fn has_read_large_row(&self) -> bool {
        self.monitor.upgrade().is_some_and(|monitor| monitor.has_read_large_row())
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        self.version
    }
}

fn config(options: &ConnectOptions, application_name: &str) -> Config {
    let mut config = Config::new();
    config.user(&options.user).dbname(&options.database).application_name(application_name);
    // These two settings make tokio-postgres skip its own negotiation and call `AlreadyNegotiated`.
    config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    config.channel_binding(options.channel_binding);
    if let Some(password) = &options.password {
        config.password(password.expose());
    }
    if let Some(server_options) = &options.server_options {
        config.options(server_options);
    }
    config
}

/// tokio-postgres exposes this id only in a cancel request, so this writes such a request to memory and parses it.
async fn pid_given_at_login(client: &Client) -> Result<i32, PgError> {
    let (written, mut request) = tokio::io::duplex(1024);
    client.cancel_token().cancel_query_raw(Channel::plain(written), AlreadyNegotiated).await?;
    let _length_and_code = request.read_u64().await?;
    Ok(request.read_i32().await?)
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}
