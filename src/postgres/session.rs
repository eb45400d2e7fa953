//! A pinned SQL session.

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
    channel::{Channel, Settled},
    explain::Failure,
    pinned::{Backend, Greeting},
    settings::Settings,
    watchdog::Pulse,
};

/// Dropping it closes the socket, also in the middle of a statement.
pub struct Session {
    client: Client,
    version: u32,
    pid: i32,
    pulse: Weak<Pulse>,
    _connection: AbortOnDropHandle<()>,
}

impl Session {
    pub(super) async fn open(
        channel: Channel,
        settings: &Settings,
        side: Side,
        application_name: &str,
    ) -> Result<(Self, Backend), Failure> {
        let pulse = Arc::downgrade(&channel.pulse);
        let (client, connection) = config(settings, application_name).connect_raw(channel, Settled).await?;
        let [server_version, server_encoding] =
            ["server_version", "server_encoding"].map(|name| connection.parameter(name).unwrap_or_default().to_owned());
        let greeting = Greeting { server_version, server_encoding };
        // However the connection ends, the client's next call reports it.
        let connection = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));

        let answer = client.simple_query(&greeting.pinning_query(side)?).await?;
        let column = |index: usize| {
            answer.iter().find_map(|message| match message {
                SimpleQueryMessage::Row(row) => row.try_get(index).ok().flatten(),
                _ => None,
            })
        };
        let backend = Backend::from_row(column(0), column(1))?;
        // A pooler makes up the process id that it gives at login, since it has not yet chosen a backend.
        if side == Side::Source && pid_given_at_login(&client).await? != backend.pid {
            return Err(Failure::Pooler);
        }
        Ok((
            Self { client, version: greeting.major_version()?, pid: backend.pid, pulse, _connection: connection },
            backend,
        ))
    }

    /// Runs work in which a user's SQL finds functions and operators as it does in the role's own sessions.
    pub async fn on_usual_path<T>(&self, work: impl Future<Output = T>) -> T {
        // If either fails, the connection is lost or the transaction will be rolled back, and the work says so.
        self.batch_execute("SET search_path TO DEFAULT").await.ok();
        let outcome = work.await;
        self.batch_execute("SET search_path = pg_catalog").await.ok();
        outcome
    }

    /// From now on a large row waits for its turn, and one beyond the limit closes the connection and sets the flag.
    pub fn gate_rows(&self) -> Arc<AtomicBool> {
        self.pulse.upgrade().map(|pulse| pulse.gate_rows()).unwrap_or_default()
    }

    /// If so, it must be dropped soon: other sessions' large rows wait until then.
    pub fn has_read_large_row(&self) -> bool {
        self.pulse.upgrade().is_some_and(|pulse| pulse.has_read_large_row())
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        self.version
    }
}

fn config(settings: &Settings, application_name: &str) -> Config {
    let mut config = Config::new();
    config.user(&settings.user).dbname(&settings.database).application_name(application_name);
    // These two make the library take the channel as it is, through `Settled`.
    config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    config.channel_binding(settings.channel_binding);
    if let Some(password) = &settings.password {
        config.password(password.expose());
    }
    if let Some(options) = &settings.options {
        config.options(options);
    }
    config
}

/// The library shows this id only in a cancel request, so have it write one into memory.
async fn pid_given_at_login(client: &Client) -> Result<i32, Failure> {
    let (written, mut request) = tokio::io::duplex(1024);
    client.cancel_token().cancel_query_raw(Channel::plain(written), Settled).await?;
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
