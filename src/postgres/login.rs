//! Start-up and authentication of the replication connection.

use bytes::{Buf, Bytes};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::frontend,
};
use tokio_postgres::config::ChannelBinding;

use super::{
    explain::Failure,
    pinned::Greeting,
    settings::Settings,
    wire::{Inbox, Outbox, cut_short, strings},
};

const ACCEPTED: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub struct Login<'a> {
    pub inbox: &'a mut Inbox,
    pub outbox: &'a mut Outbox,
    pub settings: &'a Settings,
    pub binding: Option<Vec<u8>>,
}

impl Login<'_> {
    pub async fn run(mut self, application_name: &str) -> Result<Greeting, Failure> {
        let settings = self.settings;
        let mut parameters = vec![
            ("user", settings.user.as_str()),
            ("database", &settings.database),
            ("replication", "database"),
            ("application_name", application_name),
            ("client_encoding", "UTF8"),
        ];
        parameters.extend(settings.options.as_deref().map(|options| ("options", options)));
        self.outbox.send(|out| frontend::startup_message(parameters, out)).await?;
        self.authenticate().await?;
        self.greeting().await
    }

    async fn authenticate(&mut self) -> Result<(), Failure> {
        let (method, mut body) = self.request().await?;
        if method != SASL {
            self.allow_unbound()?;
        }
        match method {
            ACCEPTED => return Ok(()),
            CLEARTEXT => {
                let password = password(self.settings)?;
                self.outbox.send(|out| frontend::password_message(password, out)).await?;
            }
            MD5 => {
                let salt = body.try_get_u32().map_err(cut_short)?.to_be_bytes();
                let hash = md5_hash(self.settings.user.as_bytes(), password(self.settings)?, salt);
                self.outbox.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            SASL => self.scram(strings(&body).collect()).await?,
            _ => return Err(unsupported()),
        }
        self.expect(ACCEPTED).await.map(drop)
    }

    async fn scram(&mut self, offered: Vec<String>) -> Result<(), Failure> {
        let offers = |mechanism| offered.iter().any(|name| name == mechanism);
        let binding = self.binding.take().filter(|_| self.settings.channel_binding != ChannelBinding::Disable);
        let (mechanism, binding) = match binding {
            Some(hash) if offers(SCRAM_SHA_256_PLUS) => {
                (SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
            }
            _ if !offers(SCRAM_SHA_256) => return Err(unsupported()),
            // Saying that we could have bound lets the server notice an offer that was tampered with.
            Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
        };
        if mechanism != SCRAM_SHA_256_PLUS {
            self.allow_unbound()?;
        }
        let failed = |error| Failure::Login(format!("the SCRAM exchange failed: {error}"));
        let mut scram = ScramSha256::new(password(self.settings)?, binding);
        self.outbox.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        scram.update(&self.expect(SASL_CONTINUE).await?).map_err(failed)?;
        self.outbox.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        scram.finish(&self.expect(SASL_FINAL).await?).map_err(failed)
    }

    fn allow_unbound(&self) -> Result<(), Failure> {
        match self.settings.channel_binding {
            ChannelBinding::Require => Err(Failure::Login("the server did not use channel binding".into())),
            _ => Ok(()),
        }
    }

    async fn request(&mut self) -> Result<(u32, Bytes), Failure> {
        let mut frame = self.inbox.next().await?;
        match frame.tag {
            b'R' => Ok((frame.body.try_get_u32().map_err(cut_short)?, frame.body)),
            _ => Err(frame.unexpected()),
        }
    }

    async fn expect(&mut self, wanted: u32) -> Result<Bytes, Failure> {
        let (step, body) = self.request().await?;
        if step == wanted { Ok(body) } else { Err(Failure::garbled("a step of the login out of order")) }
    }

    async fn greeting(&mut self) -> Result<Greeting, Failure> {
        let mut greeting = Greeting::default();
        loop {
            let frame = self.inbox.next().await?;
            match frame.tag {
                b'S' => {
                    let mut parts = strings(&frame.body);
                    match (parts.next().as_deref(), parts.next()) {
                        (Some("server_version"), Some(value)) => greeting.server_version = value,
                        (Some("server_encoding"), Some(value)) => greeting.server_encoding = value,
                        _ => {}
                    }
                }
                b'K' => {}
                b'Z' => return Ok(greeting),
                _ => return Err(frame.unexpected()),
            }
        }
    }
}

fn password(settings: &Settings) -> Result<&[u8], Failure> {
    let password = settings.password.as_ref().map(|password| password.expose().as_bytes());
    password.ok_or_else(|| Failure::Login("the server asks for a password, and none is given".into()))
}

fn unsupported() -> Failure {
    Failure::Login("the server asks for a method other than SCRAM, MD5, a password or a certificate".into())
}
