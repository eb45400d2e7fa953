//! A PostgreSQL server as a manifest describes it, and the order in which its addresses are tried.

use std::sync::Arc;

use futures::TryFutureExt;
use tokio_rustls::TlsConnector;

use super::{
    Replication, Session, Side,
    channel::{Channel, Encryption},
    explain::Failure,
    iam::Iam,
    pinned::Backend,
    settings::{Address, Settings, SslMode},
    tls,
    watchdog::Watchdog,
};
use crate::model::{Connection, Error, Reason, Result};

#[derive(Clone)]
pub struct Server {
    side: Side,
    settings: Arc<Settings>,
    tls: TlsConnector,
    iam: Option<Iam>,
}

impl Server {
    pub fn new(connection: &Connection, side: Side) -> Result<Self> {
        let settings = Settings::read(connection).map_err(|complaint| {
            let remedy = "Write it as postgres://user:password@host:5432/database, with punctuation in the password \
                          percent-encoded.";
            Error::new(Reason::InvalidSpec, format!("The connection string of {side} {complaint}"), remedy)
        })?;
        let tls = tls::configure(connection, &settings).map_err(|complaint| {
            Error::new(Reason::InvalidSpec, format!("For {side}, {complaint}"), "Correct the Secret that it names.")
        })?;
        let iam = connection.aws_iam_region.as_deref().map(Iam::new).transpose()?;
        Ok(Self { side, settings: Arc::new(settings), tls: Arc::new(tls).into(), iam })
    }

    pub fn user(&self) -> &str {
        &self.settings.user
    }

    pub fn database(&self) -> &str {
        &self.settings.database
    }

    pub(super) fn side(&self) -> Side {
        self.side
    }

    pub async fn connect(&self, application_name: &str) -> Result<Session> {
        self.open_session(application_name).await.map(watched)
    }

    pub(super) async fn connect_unwatched(&self, application_name: &str) -> Result<Session> {
        Ok(self.open_session(application_name).await?.0)
    }

    async fn open_session(&self, application_name: &str) -> Result<(Session, Watchdog)> {
        self.reach("connect to", application_name, |channel, settings| async move {
            Session::open(channel, &settings, self.side, application_name).await
        })
        .await
    }

    pub async fn replicate(&self, application_name: &str) -> Result<Replication> {
        self.reach("replicate from", application_name, |channel, settings| async move {
            Replication::open(channel, &settings, application_name).await
        })
        .await
        .map(watched)
    }

    /// Like libpq, passes over an address that is down or of the wrong kind, but not one that refuses the login.
    async fn reach<T, F>(
        &self,
        verb: &str,
        application_name: &str,
        log_in: impl Fn(Channel, Arc<Settings>) -> F,
    ) -> Result<(T, Watchdog)>
    where
        F: Future<Output = Result<(T, Backend), Failure>>,
    {
        let mut last = Error::internal("a connection has no address");
        for address in &self.settings.addresses {
            let settings = self.settings_for(address).await?;
            let log_in = |channel: Channel| {
                let pulse = Arc::downgrade(&channel.pulse);
                log_in(channel, settings.clone()).map_ok(|(connection, backend)| (connection, backend, pulse))
            };
            let patience = self.settings.connect_timeout;
            let failure = match tokio::time::timeout(patience, self.negotiate(address, &log_in)).await {
                Ok(Ok((_, backend, _))) if backend.standby && self.settings.needs_primary => {
                    Failure::Lost("it is a standby, and target_session_attrs asks for a primary".into())
                }
                Ok(Ok((connection, Backend { pid, .. }, pulse))) => {
                    let (server, application_name) = (self.clone(), application_name.into());
                    return Ok((connection, Watchdog { server, application_name, pid, pulse }));
                }
                Ok(Err(failure)) => failure,
                Err(_) => Failure::Lost(format!("no answer in {} s", patience.as_secs())),
            };
            last = failure.explain(self.side, &format!("{verb} {} at {address}", self.side), Some(self.user()));
            if last.reason != Reason::Unreachable {
                break;
            }
        }
        Err(last)
    }

    /// With IAM, the password depends on the address and the time.
    async fn settings_for(&self, address: &Address) -> Result<Arc<Settings>> {
        let (Some(iam), Address::Tcp { name, port, .. }) = (&self.iam, address) else {
            return Ok(self.settings.clone());
        };
        let password = Some(iam.token(name, *port, self.user()).await?);
        Ok(Arc::new(Settings { password, ..Settings::clone(&self.settings) }))
    }

    /// `allow` and `prefer` try the other way when the server turns down their first.
    async fn negotiate<T, F>(&self, address: &Address, log_in: &impl Fn(Channel) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let open = |encryption| Channel::open(address, encryption, &self.settings, &self.tls);
        let (first, second) = match self.settings.ssl_mode {
            SslMode::Disable => (Encryption::Off, None),
            SslMode::Allow => (Encryption::Off, Some(Encryption::Required)),
            SslMode::Prefer => (Encryption::IfOffered, Some(Encryption::Off)),
            SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => (Encryption::Required, None),
        };
        let (encrypted, outcome) = match open(first).await {
            Ok(channel) => (channel.encrypted, log_in(channel).await),
            Err(failure) => (true, Err(failure)),
        };
        let untried = second.filter(|&second| encrypted != (second == Encryption::Required));
        match (outcome, untried) {
            (Err(failure), Some(second)) if is_about_encryption(&failure) => match open(second).await {
                Ok(channel) => {
                    log_in(channel).await.map_err(|next| if is_about_encryption(&next) { failure } else { next })
                }
                Err(_) => Err(failure),
            },
            (outcome, _) => outcome,
        }
    }
}

fn watched<T>((connection, watchdog): (T, Watchdog)) -> T {
    watchdog.start();
    connection
}

/// 28000 is what pg_hba.conf answers when it has no line for this kind of connection.
fn is_about_encryption(failure: &Failure) -> bool {
    matches!(failure, Failure::Tls(_)) || matches!(failure, Failure::Refused(refusal) if refusal.code == "28000")
}
