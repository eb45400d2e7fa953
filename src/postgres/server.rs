//! A PostgreSQL server as a manifest describes it, and the order in which its addresses are tried.

use std::sync::Arc;

use tokio_rustls::TlsConnector;

use super::{
    Replication, Session, Side,
    channel::{Channel, Encryption},
    explain::Failure,
    iam::Iam,
    pinned::Backend,
    settings::{Address, Settings, SslMode},
    tls,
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

    pub async fn connect(&self, application_name: &str) -> Result<Session> {
        self.reach("connect to", |channel, settings| async move {
            Session::open(channel, &settings, self.side, application_name).await
        })
        .await
    }

    pub async fn replicate(&self, application_name: &str) -> Result<Replication> {
        self.reach("replicate from", |channel, settings| async move {
            Replication::open(channel, &settings, application_name).await
        })
        .await
    }

    /// Like libpq, passes over an address that is down or of the wrong kind, but not one that refuses the login.
    async fn reach<T, F>(&self, verb: &str, log_in: impl Fn(Channel, Arc<Settings>) -> F) -> Result<T>
    where
        F: Future<Output = Result<(T, Backend), Failure>>,
    {
        let mut last = Error::internal("a connection has no address");
        for address in &self.settings.addresses {
            let settings = self.settings_for(address).await?;
            let log_in = |channel| log_in(channel, settings.clone());
            let patience = self.settings.connect_timeout;
            let failure = match tokio::time::timeout(patience, self.negotiate(address, &log_in)).await {
                Ok(Ok((_, backend))) if backend.standby && self.settings.needs_primary => {
                    Failure::Lost("it is a standby, and target_session_attrs asks for a primary".into())
                }
                Ok(Ok((connection, _))) => return Ok(connection),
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

/// 28000 is what pg_hba.conf answers when it has no line for this kind of connection.
fn is_about_encryption(failure: &Failure) -> bool {
    matches!(failure, Failure::Tls(_)) || matches!(failure, Failure::Refused(refusal) if refusal.code == "28000")
}
